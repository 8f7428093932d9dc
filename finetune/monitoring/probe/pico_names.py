"""The layer names of pico, whose tool pico-analyze reads exported probes."""

from model.formats.names import to_hf_name, to_native_name

# The components of a native layer name that pico names differently from Hugging Face.
_PICO_NAMES = {
    "attention": "attention",
    "feed_forward": "swiglu",
    "w1": "w_0",
    "w3": "w_1",
    "w2": "w_2",
}


def to_pico_name(native_name: str) -> str:
    """Convert a name such as `layers.0.attention.wv` to `model.layers.0.attention.v_proj`."""
    return to_hf_name(native_name, _PICO_NAMES)


def normalize_layer_name(name: str) -> str:
    """Convert a pico, Hugging Face or native layer name, or a suffix of one, to the native name."""
    return to_native_name(name, _PICO_NAMES)
