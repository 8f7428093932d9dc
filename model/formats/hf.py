"""Hugging Face's model layout: config.json, and model.safetensors or its shards."""

import math
from collections.abc import Iterator
from pathlib import Path

from model.config import (
    FUSED_PROJECTIONS,
    LayerConfig,
    ModelConfig,
    RopeConfig,
    get_projection_name,
)
from model.errors import ModelError
from model.formats.families import FAMILIES, Family
from model.formats.json_file import Json, read_json, write_json
from model.formats.lazy_tensors import Tensors, concatenate_rows, get_dtype_name, write_tensors
from model.formats.names import to_hf_name, to_native_name

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TIED_EMBEDDINGS_KEY = "tie_word_embeddings"
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_SHARD_BYTES = 5 * 10**9

# Config fields that affect the computation, each with its only supported value other than null.
_SUPPORTED_VALUES: Json = {
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "router_jitter_noise": 0,
    "rope_interleaved": False,
    "truncate": True,
    "mscale": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "dual_chunk_attention_config": None,
    "quantization_config": None,
}


def parse_config(hf_config: Json) -> ModelConfig:
    """Convert the contents of config.json.

    Raises `ModelError` for an unsupported model, and `KeyError` for a missing required field.
    """
    model_type = hf_config.get("model_type")
    if model_type not in FAMILIES:
        raise ModelError(
            f"model_type={model_type!r} is not supported. Supported types: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    supported_architectures = {entry.architecture for entry in FAMILIES.values()}
    for architecture in hf_config.get("architectures") or ():
        if architecture not in supported_architectures:
            raise ModelError(
                f"The architecture {architecture} is not supported. Expected {family.architecture}."
            )
    hf_config = family.defaults | hf_config
    extra_fields = family.get_extra_fields(hf_config)
    head_count = hf_config["num_attention_heads"]
    if extra_fields.get("gelu"):
        # Gemma's configs may contain a `hidden_act` that transformers ignores.
        hf_config["hidden_act"] = None
    _reject_unsupported_values(hf_config)
    return ModelConfig(
        dim=hf_config["hidden_size"],
        n_heads=head_count,
        n_kv_heads=hf_config.get("num_key_value_heads") or head_count,
        head_dim=hf_config.get("head_dim") or hf_config["hidden_size"] // head_count,
        hidden_dim=hf_config["intermediate_size"],
        vocab_size=hf_config["vocab_size"],
        norm_eps=hf_config.get("rms_norm_eps", 1e-6),
        layers=tuple(
            _parse_layer_config(family, hf_config, layer_index)
            for layer_index in range(hf_config["num_hidden_layers"])
        ),
        max_positions=hf_config["max_position_embeddings"],
        family=model_type,
        tie_embeddings=hf_config.get(TIED_EMBEDDINGS_KEY, False),
        **extra_fields,
    )


def _reject_unsupported_values(fields: Json) -> None:
    for key, supported in _SUPPORTED_VALUES.items():
        if fields.get(key) not in (None, supported):
            raise ModelError(f"{key}={fields[key]!r} is not supported. Expected {supported!r}.")


def _parse_layer_config(family: Family, hf_config: Json, layer_index: int) -> LayerConfig:
    is_sliding = family.uses_sliding_window(hf_config, layer_index)
    if layer_types := hf_config.get("layer_types"):
        is_sliding = {"sliding_attention": True, "full_attention": False}[layer_types[layer_index]]
    rope_parameters = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    if "full_attention" in rope_parameters:
        rope_parameters = rope_parameters["sliding_attention" if is_sliding else "full_attention"]
    elif is_sliding and "rope_local_base_freq" in hf_config:
        rope_parameters = {"rope_theta": hf_config["rope_local_base_freq"]}
    rope = None
    if family.uses_rope(hf_config, layer_index):
        rope = _parse_rope_config(rope_parameters, hf_config)
    window = hf_config.get("sliding_window") if is_sliding else None
    return LayerConfig(rope, window, family.get_experts(hf_config, layer_index))


def _parse_rope_config(parameters: Json, hf_config: Json) -> RopeConfig:
    """Convert one layer's RoPE `parameters`. Older configs keep some of them at the top level."""
    _reject_unsupported_values(parameters)
    rope_type = parameters.get("rope_type") or parameters.get("type") or "default"
    if "long_factor" in parameters:
        rope_type = "longrope"
    theta = parameters.get("rope_theta") or hf_config.get("rope_theta") or 1e4
    rotary_fraction = (
        parameters.get("partial_rotary_factor") or hf_config.get("partial_rotary_factor") or 1.0
    )
    if rotary_fraction != 1 and hf_config["model_type"] != "phi3":
        raise ModelError(
            f"partial_rotary_factor={rotary_fraction} is not supported for "
            f"model_type={hf_config['model_type']!r}."
        )
    if rope_type == "default":
        return RopeConfig(theta, rotary_fraction, rope_type)
    if rope_type == "linear":
        return RopeConfig(theta, rotary_fraction, rope_type, parameters["factor"])

    max_positions = hf_config["max_position_embeddings"]
    original_context = (
        hf_config.get("original_max_position_embeddings")
        or parameters.get("original_max_position_embeddings")
        or max_positions
    )
    factor = parameters.get("factor") or max_positions / original_context
    if rope_type == "llama3":
        ramp = (parameters["low_freq_factor"], parameters["high_freq_factor"])
        return RopeConfig(theta, rotary_fraction, rope_type, factor, original_context, ramp)
    log_factor = math.log(max(factor, 1))
    attention_factor = parameters.get("attention_factor")
    if rope_type == "yarn":
        return RopeConfig(
            theta,
            rotary_fraction,
            rope_type,
            factor,
            original_context,
            ramp_rotations=(parameters.get("beta_slow") or 1, parameters.get("beta_fast") or 32),
            attention_factor=attention_factor or 1 + 0.1 * log_factor,
        )
    if rope_type == "longrope":
        if not attention_factor:
            attention_factor = math.sqrt(1 + log_factor / math.log(original_context))
        return RopeConfig(
            theta,
            rotary_fraction,
            rope_type,
            original_context=original_context,
            short_factors=tuple(parameters["short_factor"]),
            long_factors=tuple(parameters["long_factor"]),
            attention_factor=attention_factor,
        )
    raise ModelError(
        f"rope_type={rope_type!r} is not supported. "
        "Supported types: default, linear, llama3, yarn, longrope."
    )


def serialize_config(config: ModelConfig) -> Json:
    """Return the contents of config.json for a model that was loaded from Mistral's layout."""
    first_layer = config.layers[0]
    windows = [layer.window for layer in config.layers]
    hf_config = {
        "architectures": [FAMILIES[config.family].architecture],
        "model_type": config.family,
        "hidden_size": config.dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.hidden_dim,
        "vocab_size": config.vocab_size,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": first_layer.rope.theta if first_layer.rope else None,
        "max_position_embeddings": config.max_positions,
        "sliding_window": max(filter(None, windows), default=None),
        TIED_EMBEDDINGS_KEY: config.tie_embeddings,
        "bos_token_id": 1,
        "eos_token_id": 2,
        # `write_model` sets this value.
        "dtype": None,
    }
    if len(set(windows)) > 1:
        hf_config["layer_types"] = [
            "sliding_attention" if window else "full_attention" for window in windows
        ]
    if experts := first_layer.experts:
        hf_config |= {"num_local_experts": experts.count, "num_experts_per_tok": experts.top_k}
    if parse_config(hf_config).get_identity() != config.get_identity():
        raise ModelError(
            f"A Hugging Face config cannot represent sliding_window={windows}. "
            "Export with --format mistral."
        )
    return hf_config


def list_weight_files(directory: Path) -> list[Path]:
    """Return the paths of the weight file or its shards. The files may not exist."""
    index_path = directory / _INDEX_FILE
    if index_path.is_file() and not (directory / WEIGHTS_FILE).is_file():
        shard_names = set(read_json(index_path)["weight_map"].values())
        return [directory / name for name in sorted(shard_names)]
    return [directory / WEIGHTS_FILE]


def iterate_fused_layers(config: ModelConfig) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the name of each fused layer, with the row count of each native layer in it."""
    for fused_projection in FAMILIES[config.family].fused_projections:
        projections = FUSED_PROJECTIONS[fused_projection]
        for layer_index in range(config.n_layers):
            row_counts = {
                f"layers.{layer_index}.{name}": shape[0]
                for name, shape in config.get_block_linear_shapes(layer_index).items()
                if get_projection_name(name) in projections
            }
            parent_module = next(iter(row_counts)).rpartition(".")[0]
            yield f"{parent_module}.{fused_projection}", row_counts


def rename_from_stored(stored: Tensors, config: ModelConfig) -> Tensors:
    """Convert Hugging Face names to native names. Fused tensors remain fused."""
    overrides = FAMILIES[config.family].name_overrides
    return {
        to_native_name(name, overrides): tensor
        for name, tensor in stored.items()
        # Older checkpoints also store the RoPE frequencies, which are computed from the config.
        if "rotary_emb" not in name
    }


def rename_to_stored(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Convert native names to Hugging Face names, without fusing any tensors."""
    overrides = FAMILIES[config.family].name_overrides
    return {to_hf_name(name, overrides): tensor for name, tensor in tensors.items()}


def from_stored(stored: Tensors, config: ModelConfig) -> Tensors:
    """Convert stored tensors to native ones: rename them and split those that are fused."""
    tensors = rename_from_stored(stored, config)
    _split_stacked_experts(tensors)
    _split_fused_layers(tensors, config)
    return tensors


def _split_stacked_experts(tensors: Tensors) -> None:
    """Replace tensors of shape (experts, out_features, in_features) with one per expert."""
    gate_up_names = [name for name in tensors if name.endswith(".experts.gate_up_proj")]
    for name in gate_up_names:
        module = name.removesuffix(".gate_up_proj")
        gate_up = tensors.pop(name)
        down = tensors.pop(f"{module}.w2")
        hidden_dim = gate_up.shape[1] // 2
        for expert_index in range(gate_up.shape[0]):
            expert = f"{module}.{expert_index}"
            expert_gate_up = gate_up[expert_index]
            tensors[f"{expert}.w1.weight"] = expert_gate_up.slice_rows(0, hidden_dim)
            tensors[f"{expert}.w2.weight"] = down[expert_index]
            tensors[f"{expert}.w3.weight"] = expert_gate_up.slice_rows(hidden_dim, 2 * hidden_dim)


def _split_fused_layers(tensors: Tensors, config: ModelConfig) -> None:
    for fused_layer, row_counts in iterate_fused_layers(config):
        fused_weight = tensors.get(f"{fused_layer}.weight")
        if fused_weight is None or fused_weight.shape[0] != sum(row_counts.values()):
            continue  # `validate_shapes` reports the mismatch.
        del tensors[f"{fused_layer}.weight"]
        start = 0
        for layer, row_count in row_counts.items():
            tensors[f"{layer}.weight"] = fused_weight.slice_rows(start, start + row_count)
            start += row_count


def to_stored(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Invert `from_stored`, except that experts are not stacked.

    The order is preserved, so that the tensors of one block are still read consecutively.
    """
    fused_by_member: dict[str, tuple[str, list[str]]] = {}
    for fused_layer, row_counts in iterate_fused_layers(config):
        members = [f"{layer}.weight" for layer in row_counts]
        fused_by_member |= dict.fromkeys(members, (f"{fused_layer}.weight", members))
    stored: Tensors = {}
    for name, tensor in tensors.items():
        if name in fused_by_member:
            fused_name, members = fused_by_member[name]
            stored[fused_name] = concatenate_rows([tensors[member] for member in members])
        else:
            stored[name] = tensor
    return rename_to_stored(stored, config)


def write_model(directory: Path, hf_config: Json, stored: Tensors) -> None:
    """Write config.json and the result of `to_stored`, in shards of about 5 GB."""
    dtype_name = get_dtype_name(next(iter(stored.values())).dtype)
    # transformers loads in the config's dtype, and would round float32 weights to the base's.
    dtype_fields = {key: dtype_name for key in ("dtype", "torch_dtype") if key in hf_config}
    write_json(directory / CONFIG_FILE, hf_config | dtype_fields)
    shards: list[Tensors] = [{}]
    total_bytes = 0
    for name, tensor in stored.items():
        total_bytes += tensor.nbytes
        if shards[-1] and total_bytes > len(shards) * _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    if len(shards) == 1:
        write_tensors(directory / WEIGHTS_FILE, stored)
        return
    weight_map: dict[str, str] = {}
    for shard_number, shard in enumerate(shards, start=1):
        file_name = f"model-{shard_number:05d}-of-{len(shards):05d}.safetensors"
        write_tensors(directory / file_name, shard)
        weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(directory / _INDEX_FILE, index)
