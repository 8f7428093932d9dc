"""The supported model families, and how each differs from Llama in Hugging Face's format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from model.config import ExpertsConfig
from model.formats.json_file import Json


class GgufArchitecture(NamedTuple):
    """How llama.cpp stores a family."""

    name: str
    # Whether wq and wk have Mistral's interleaved RoPE row order.
    uses_mistral_row_order: bool


@dataclass(frozen=True)
class Family:
    """The properties of one `model_type`. Each callable receives config.json with `defaults`."""

    # The class name in transformers.
    architecture: str
    gguf: GgufArchitecture
    # The values that transformers uses for fields that config.json omits.
    defaults: Json = field(default_factory=dict)
    # Returns additional keyword arguments for `ModelConfig`.
    get_extra_fields: Callable[[Json], Json] = lambda hf_config: {}
    # The second argument of these three is a layer index.
    uses_sliding_window: Callable[[Json, int], bool] = lambda hf_config, layer_index: False
    uses_rope: Callable[[Json, int], bool] = lambda hf_config, layer_index: True
    get_experts: Callable[[Json, int], ExpertsConfig | None] = lambda hf_config, layer_index: None
    # Maps components of native names to this family's, where those differ from Llama's.
    name_overrides: dict[str, str] = field(default_factory=dict)
    # The keys of `config.FUSED_PROJECTIONS` that this family stores.
    fused_projections: tuple[str, ...] = ()
    # Whether the published models' activations exceed the range of float16.
    overflows_float16: bool = False


def _select_all_layers(hf_config: Json, layer_index: int) -> bool:
    return True


def _is_sliding_window_enabled(hf_config: Json) -> bool:
    return bool(hf_config.get("use_sliding_window"))


def _qwen_uses_sliding_window(hf_config: Json, layer_index: int) -> bool:
    first_sliding_index = hf_config.get("max_window_layers", 28)
    return _is_sliding_window_enabled(hf_config) and layer_index >= first_sliding_index


def _gemma3_uses_sliding_window(hf_config: Json, layer_index: int) -> bool:
    return (layer_index + 1) % hf_config.get("sliding_window_pattern", 6) != 0


def _smollm3_uses_sliding_window(hf_config: Json, layer_index: int) -> bool:
    return _is_sliding_window_enabled(hf_config) and not _smollm3_uses_rope(hf_config, layer_index)


def _smollm3_uses_rope(hf_config: Json, layer_index: int) -> bool:
    # Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE.
    if rope_flags := hf_config.get("no_rope_layers"):
        return bool(rope_flags[layer_index])
    return (layer_index + 1) % hf_config.get("no_rope_layer_interval", 4) != 0


def _get_mixtral_experts(hf_config: Json, layer_index: int) -> ExpertsConfig:
    return ExpertsConfig(
        count=hf_config["num_local_experts"],
        top_k=hf_config["num_experts_per_tok"],
        hidden_dim=hf_config["intermediate_size"],
    )


def _get_qwen3_experts(hf_config: Json, layer_index: int) -> ExpertsConfig | None:
    if layer_index in (hf_config.get("mlp_only_layers") or ()):
        return None
    if (layer_index + 1) % hf_config["decoder_sparse_step"] != 0:
        return None
    return ExpertsConfig(
        count=hf_config.get("num_experts") or hf_config["num_local_experts"],
        top_k=hf_config["num_experts_per_tok"],
        hidden_dim=hf_config["moe_intermediate_size"],
        normalize_weights=hf_config.get("norm_topk_prob", False),
    )


def _get_gemma3_fields(hf_config: Json) -> Json:
    return {
        "qk_norm": True,
        "query_scale": (hf_config["head_dim"] / hf_config["query_pre_attn_scalar"]) ** 0.5,
        "output_norms": True,
        "norm_offset": 1.0,
        "embedding_scale": hf_config["hidden_size"] ** 0.5,
        "gelu": True,
    }


_LLAMA_GGUF = GgufArchitecture("llama", uses_mistral_row_order=True)
_MISTRAL_DEFAULTS: Json = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN_DEFAULTS: Json = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}

# Keyed by the `model_type` in config.json.
FAMILIES = {
    "llama": Family(
        architecture="LlamaForCausalLM",
        gguf=_LLAMA_GGUF,
        defaults={"max_position_embeddings": 2048},
    ),
    "mistral": Family(
        architecture="MistralForCausalLM",
        gguf=_LLAMA_GGUF,
        defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
        uses_sliding_window=_select_all_layers,
    ),
    "ministral": Family(
        architecture="MinistralForCausalLM",
        gguf=_LLAMA_GGUF,
        defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
        uses_sliding_window=_select_all_layers,
    ),
    "mixtral": Family(
        architecture="MixtralForCausalLM",
        gguf=_LLAMA_GGUF,
        defaults=_MISTRAL_DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        uses_sliding_window=_select_all_layers,
        get_experts=_get_mixtral_experts,
        name_overrides={"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"},
    ),
    "smollm3": Family(
        architecture="SmolLM3ForCausalLM",
        gguf=GgufArchitecture("smollm3", uses_mistral_row_order=True),
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        uses_sliding_window=_smollm3_uses_sliding_window,
        uses_rope=_smollm3_uses_rope,
    ),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM",
        gguf=GgufArchitecture("qwen2", uses_mistral_row_order=False),
        defaults=_QWEN_DEFAULTS,
        get_extra_fields=lambda hf_config: {"biases": ("wq", "wk", "wv")},
        uses_sliding_window=_qwen_uses_sliding_window,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        gguf=GgufArchitecture("qwen3", uses_mistral_row_order=False),
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        get_extra_fields=lambda hf_config: {"qk_norm": True},
        uses_sliding_window=_qwen_uses_sliding_window,
    ),
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM",
        gguf=GgufArchitecture("qwen3moe", uses_mistral_row_order=False),
        defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 4, "decoder_sparse_step": 1},
        get_extra_fields=lambda hf_config: {"qk_norm": True},
        uses_sliding_window=lambda hf_config, layer_index: _is_sliding_window_enabled(hf_config),
        get_experts=_get_qwen3_experts,
    ),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        gguf=GgufArchitecture("gemma3", uses_mistral_row_order=False),
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "tie_word_embeddings": True,
        },
        get_extra_fields=_get_gemma3_fields,
        uses_sliding_window=_gemma3_uses_sliding_window,
        name_overrides={
            "attention_out_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "ffn_out_norm": "post_feedforward_layernorm",
        },
        overflows_float16=True,
    ),
    "phi3": Family(
        architecture="Phi3ForCausalLM",
        gguf=GgufArchitecture("phi3", uses_mistral_row_order=False),
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        uses_sliding_window=_select_all_layers,
        fused_projections=("qkv_proj", "gate_up_proj"),
    ),
}
