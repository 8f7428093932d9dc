"""Mistral's model layout: params.json and consolidated.safetensors.

Its tensor names are the native ones, but the rows of wq and wk are ordered differently. Mistral's
RoPE pairs adjacent rows of a head, and the native RoPE pairs row i with row i + head_dim / 2.
"""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from model.config import ExpertsConfig, LayerConfig, ModelConfig, RopeConfig
from model.errors import ModelError
from model.formats.json_file import Json, write_json
from model.formats.lazy_tensors import Tensors, write_tensors

CONFIG_FILE = "params.json"
WEIGHTS_FILE = "consolidated.safetensors"
TIED_EMBEDDINGS_KEY = "tied_embeddings"

# Required keys of params.json that are also field names of `ModelConfig`.
_COPIED_KEYS = ("dim", "n_heads", "n_kv_heads", "hidden_dim", "vocab_size", "norm_eps")
_PARSED_KEYS = ("n_layers", "head_dim", "rope_theta", "sliding_window", TIED_EMBEDDINGS_KEY, "moe")
_MAX_POSITIONS_KEYS = ("max_position_embeddings", "max_seq_len")
_IGNORED_KEYS = ("max_batch_size", "model_type", "lora")
_KNOWN_KEYS = _COPIED_KEYS + _PARSED_KEYS + _MAX_POSITIONS_KEYS + _IGNORED_KEYS
# Most params.json files have no context length. This is the longest among Mistral's models.
_DEFAULT_MAX_POSITIONS = 131072
# The tensors whose row order depends on the RoPE convention.
_ROPE_TENSOR_SUFFIXES = (".wq.weight", ".wq.lora_B.weight", ".wk.weight", ".wk.lora_B.weight")


def parse_config(params: Json) -> ModelConfig:
    """Convert the contents of params.json.

    Raises `ModelError` for an unsupported field, and `KeyError` for a missing required field.
    """
    for key, value in params.items():
        if value and key not in _KNOWN_KEYS and not key.startswith("_"):
            raise ModelError(f"The field {key}={value!r} is not supported.")
    # A list of window sizes repeats over the layers.
    windows = params.get("sliding_window") or params.get("_sliding_window")
    if not isinstance(windows, list):
        windows = [windows]
    rope = RopeConfig(params.get("rope_theta") or 1e6)
    experts = None
    if moe := params.get("moe"):
        family = "mixtral"
        experts = ExpertsConfig(
            moe["num_experts"], moe["num_experts_per_tok"], params["hidden_dim"]
        )
    elif len(set(windows)) > 1:
        family = "ministral"
    else:
        family = "mistral"
    layers = tuple(
        LayerConfig(rope, windows[layer_index % len(windows)], experts)
        for layer_index in range(params["n_layers"])
    )
    max_positions = next(
        (params[key] for key in _MAX_POSITIONS_KEYS if params.get(key)), _DEFAULT_MAX_POSITIONS
    )
    return ModelConfig(
        **{key: params[key] for key in _COPIED_KEYS},
        head_dim=params.get("head_dim") or params["dim"] // params["n_heads"],
        layers=layers,
        max_positions=max_positions,
        family=family,
        tie_embeddings=params.get(TIED_EMBEDDINGS_KEY, False),
    )


def serialize_config(config: ModelConfig) -> Json:
    """Return the contents of params.json, omitting what `list_unsupported_features` reports."""
    first_layer = config.layers[0]
    windows = [layer.window for layer in config.layers]
    params = {key: getattr(config, key) for key in (*_COPIED_KEYS, "n_layers", "head_dim")}
    params["rope_theta"] = first_layer.rope.theta if first_layer.rope else None
    if any(windows):
        params["sliding_window"] = windows if len(set(windows)) > 1 else windows[0]
    if experts := first_layer.experts:
        params["moe"] = {"num_experts": experts.count, "num_experts_per_tok": experts.top_k}
    return params


def list_unsupported_features(config: ModelConfig) -> list[str]:
    """Return the features of `config` that mistral-inference would compute differently.

    Tied embeddings are not listed, because the output layer can be written as a copy.
    """
    round_tripped = parse_config(serialize_config(config))
    expected = replace(config, tie_embeddings=False).get_identity()
    actual = round_tripped.get_identity()
    features = [key for key in expected if key != "layers" and expected[key] != actual.get(key)]
    layer_pairs = list(zip(config.layers, round_tripped.layers, strict=True))
    if any(original.rope != parsed.rope for original, parsed in layer_pairs):
        features.append("RoPE scaling")
    if any(original.experts != parsed.experts for original, parsed in layer_pairs):
        features.append("experts")
    return features


def list_weight_files(directory: Path) -> list[Path]:
    """Return the path of the single weight file. The file may not exist."""
    return [directory / WEIGHTS_FILE]


def _permute_rope_rows(tensors: Tensors, head_shape: tuple[int, int]) -> Tensors:
    """View the rows of each query and key head as `head_shape`, and transpose them."""

    def permute_rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, *head_shape)).transpose(1, 2).flatten(0, 2)

    return {
        name: tensor.map(permute_rows) if name.endswith(_ROPE_TENSOR_SUFFIXES) else tensor
        for name, tensor in tensors.items()
    }


def from_stored(stored: Tensors, config: ModelConfig) -> Tensors:
    """Convert model or adapter tensors from Mistral's row order to the native one."""
    return _permute_rope_rows(stored, (config.head_dim // 2, 2))


def to_stored(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Invert `from_stored`."""
    return _permute_rope_rows(tensors, (2, config.head_dim // 2))


def write_model(directory: Path, params: Json, stored: Tensors) -> None:
    """Write params.json without its `lora` section, and the result of `to_stored`."""
    model_params = {key: value for key, value in params.items() if key != "lora"}
    write_json(directory / CONFIG_FILE, model_params)
    write_tensors(directory / WEIGHTS_FILE, stored)
