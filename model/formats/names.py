"""Converts between native parameter names, which are Mistral's, and Hugging Face's.

The training config imports this module, so it must not import torch.
"""

from collections.abc import Mapping

_NATIVE_TO_HF = {
    "tok_embeddings": "model.embed_tokens",
    "layers": "model.layers",
    "norm": "model.norm",
    "output": "lm_head",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_HF_TO_NATIVE = {hf.removeprefix("model."): native for native, hf in _NATIVE_TO_HF.items()}


def to_hf_name(name: str, overrides: Mapping[str, str]) -> str:
    """Convert a dotted native name. `overrides` maps native components to a family's own."""
    components = name.split(".")
    return ".".join(overrides.get(part) or _NATIVE_TO_HF.get(part, part) for part in components)


def to_native_name(name: str, overrides: Mapping[str, str] | None = None) -> str:
    """Invert `to_hf_name` for the same `overrides`. Unknown components are unchanged."""
    hf_to_native = _HF_TO_NATIVE | {hf: native for native, hf in (overrides or {}).items()}
    components = name.removeprefix("model.").split(".")
    return ".".join(hf_to_native.get(part, part) for part in components)
