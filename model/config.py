"""The architecture of a model and of its adapters, independent of the storage format.

This module must not import torch: the command line imports it to validate a config.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from model.errors import ModelError
from model.records import stored_as

if TYPE_CHECKING:
    import numpy as np

PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")
# Projections that share an input, in output order. The keys are Hugging Face's fused layer names.
FUSED_PROJECTIONS = {"qkv_proj": ("wq", "wk", "wv"), "gate_up_proj": ("w1", "w3")}
EMBEDDINGS = ("tok_embeddings.weight", "output.weight")
Shapes = dict[str, tuple[int, ...]]


def get_projection_name(name: str) -> str:
    """Return the last component of a layer name: "wq" for "layers.0.attention.wq"."""
    return name.rpartition(".")[2]


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embeddings (RoPE) and their frequency scaling."""

    theta: float = stored_as("theta")
    # The fraction of each head's channels that is rotated.
    rotary_fraction: float = stored_as("share", 1.0)
    # One of default, linear, llama3, yarn and longrope.
    kind: str = stored_as("kind", "default")
    factor: float = stored_as("factor", 1.0)
    original_context: int = stored_as("original_context", 0)
    # (low, high). A frequency with fewer than `low` rotations over `original_context` is fully
    # scaled, and one with more than `high` rotations is not scaled.
    ramp_rotations: tuple[float, float] = stored_as("turns", (1.0, 32.0))
    short_factors: tuple[float, ...] = stored_as("short_factors", ())
    long_factors: tuple[float, ...] = stored_as("long_factors", ())
    attention_factor: float = stored_as("magnitude", 1.0)


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture-of-experts layer that routes each token to `top_k` of `count` experts."""

    count: int = stored_as("count")
    top_k: int = stored_as("per_token")
    hidden_dim: int = stored_as("hidden_dim")
    normalize_weights: bool = stored_as("normalise", True)


@dataclass(frozen=True)
class LayerConfig:
    """The settings that can differ between blocks. None disables a feature."""

    rope: RopeConfig | None = stored_as("rope")
    window: int | None = stored_as("window", None)
    experts: ExpertsConfig | None = stored_as("experts", None)


class MixerConfig(ABC):
    """The parameters and costs of a sequence mixer: the sublayer that combines tokens.

    Subclasses are hashable. To add a mixer, return its config from `ModelConfig.mixers` and add
    its module to `model.layers.block.MIXER_MODULES`.
    """

    @abstractmethod
    def get_linear_shapes(self) -> Shapes:
        """Return (out_features, in_features) of each projection, by its name in the mixer."""

    @abstractmethod
    def get_other_weight_shapes(self) -> Shapes:
        """Return the shapes of the parameters that belong to no projection."""

    @abstractmethod
    def count_mixing_flops(self, positions: "np.ndarray") -> int:
        """Count forward and backward FLOPs outside the projections, for tokens at `positions`."""

    @abstractmethod
    def count_saved_activations(self) -> int:
        """Count the elements per token that are saved for the backward pass, besides the input."""

    @abstractmethod
    def get_cache_shape(self, sequence_count: int, capacity: int) -> tuple[int, ...]:
        """Return the shape of the decoding cache for sequences of up to `capacity` tokens.

        Dimension 1 must index the sequences.
        """


@dataclass(frozen=True)
class SoftmaxAttentionConfig(MixerConfig):
    """Causal grouped-query attention. The fields are those of `ModelConfig` and `LayerConfig`."""

    dim: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    qk_norm: bool
    query_scale: float
    norm_eps: float
    rope: RopeConfig | None
    window: int | None

    @property
    def head_counts(self) -> tuple[int, int, int]:
        """The numbers of query, key and value heads."""
        return self.n_heads, self.n_kv_heads, self.n_kv_heads

    @property
    def uses_plain_rope(self) -> bool:
        """Whether queries and keys are rotated in all their channels, and are not normalized."""
        return not self.qk_norm and self.rope is not None and self.rope.rotary_fraction >= 1

    def get_linear_shapes(self) -> Shapes:
        query_width = self.n_heads * self.head_dim
        key_width = self.n_kv_heads * self.head_dim
        return {
            "wq": (query_width, self.dim),
            "wk": (key_width, self.dim),
            "wv": (key_width, self.dim),
            "wo": (self.dim, query_width),
        }

    def get_other_weight_shapes(self) -> Shapes:
        if not self.qk_norm:
            return {}
        return {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}

    def count_mixing_flops(self, positions: "np.ndarray") -> int:
        # Two forward and four backward matmuls, at two FLOPs per multiply-add.
        query_key_pairs = int((positions + 1).clip(1, self.window).sum())
        return 12 * query_key_pairs * self.n_heads * self.head_dim

    def count_saved_activations(self) -> int:
        # Queries, keys, values and the output; QK normalization adds its intermediates.
        copy_count = 6 if self.qk_norm else 2
        return copy_count * (self.n_heads + self.n_kv_heads) * self.head_dim

    def get_cache_shape(self, sequence_count: int, capacity: int) -> tuple[int, ...]:
        return 2, sequence_count, self.n_kv_heads, capacity, self.head_dim


@dataclass(frozen=True)
class ModelConfig:
    """A decoder-only transformer. Weight names follow Mistral's convention in every family."""

    dim: int = stored_as("dim")
    n_heads: int = stored_as("n_heads")
    n_kv_heads: int = stored_as("n_kv_heads")
    head_dim: int = stored_as("head_dim")
    hidden_dim: int = stored_as("hidden_dim")
    vocab_size: int = stored_as("vocab_size")
    norm_eps: float = stored_as("norm_eps")
    layers: tuple[LayerConfig, ...] = stored_as("layers")
    max_positions: int = stored_as("context")
    # Selects the weight names in exported formats. It does not affect the computation.
    family: str = stored_as("family")
    tie_embeddings: bool = stored_as("tie_embeddings", False)
    # The names of the projections that have a bias.
    biases: tuple[str, ...] = stored_as("biases", ())
    # Each query and key head is normalized, and queries are then multiplied by `query_scale`.
    qk_norm: bool = stored_as("qk_norm", False)
    query_scale: float = stored_as("query_scale", 1.0)
    # The output of each sublayer is normalized before the residual addition.
    output_norms: bool = stored_as("output_norms", False)
    norm_offset: float = stored_as("norm_offset", 0.0)
    embedding_scale: float = stored_as("embedding_scale", 1.0)
    gelu: bool = stored_as("gelu", False)

    def __post_init__(self) -> None:
        sizes = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "vocab_size")
        for name in sizes:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ModelError(f"{name} must be a positive integer, got {value!r}")
        if self.n_heads % self.n_kv_heads:
            raise ModelError(
                f"n_heads={self.n_heads} must be a multiple of n_kv_heads={self.n_kv_heads}"
            )

    @property
    def n_layers(self) -> int:
        """The number of blocks."""
        return len(self.layers)

    @cached_property
    def mixers(self) -> tuple[MixerConfig, ...]:
        """The sequence mixer of each block. It is derived, and not part of the identity."""
        return tuple(
            SoftmaxAttentionConfig(
                dim=self.dim,
                n_heads=self.n_heads,
                n_kv_heads=self.n_kv_heads,
                head_dim=self.head_dim,
                qk_norm=self.qk_norm,
                query_scale=self.query_scale,
                norm_eps=self.norm_eps,
                rope=layer.rope,
                window=layer.window,
            )
            for layer in self.layers
        )

    @property
    def longrope_threshold(self) -> int | None:
        """The sequence length above which LongRoPE uses `long_factors` for all tokens, if any."""
        rope = self.layers[0].rope
        return rope.original_context if rope and rope.kind == "longrope" else None

    def get_identity(self) -> dict[str, Any]:
        """Return the fields that define the computation, by their stored keys.

        Defaults are omitted, so that adding a field does not change existing fingerprints.
        """
        record = _serialize_non_defaults(self)
        return {key: value for key, value in record.items() if key not in ("context", "family")}

    def get_block_linear_shapes(self, layer_index: int) -> Shapes:
        """Return (out_features, in_features) of each projection, by its name in the block."""
        shapes = _add_prefix("attention", self.mixers[layer_index].get_linear_shapes())
        experts = self.layers[layer_index].experts
        if experts:
            hidden_dim = experts.hidden_dim
            prefixes = [f"feed_forward.experts.{index}" for index in range(experts.count)]
        else:
            hidden_dim = self.hidden_dim
            prefixes = ["feed_forward"]
        for prefix in prefixes:
            shapes[f"{prefix}.w1"] = (hidden_dim, self.dim)
            shapes[f"{prefix}.w2"] = (self.dim, hidden_dim)
            shapes[f"{prefix}.w3"] = (hidden_dim, self.dim)
        return shapes

    def get_linear_shapes(self) -> Shapes:
        """Return the shapes of all projections, which excludes routers and the output layer."""
        shapes: Shapes = {}
        for index in range(self.n_layers):
            shapes |= _add_prefix(f"layers.{index}", self.get_block_linear_shapes(index))
        return shapes

    def get_block_weight_shapes(self, layer_index: int) -> Shapes:
        """Return the shapes of one block's base weights, by their names in the model."""
        shapes: Shapes = {}
        for name, shape in self.get_block_linear_shapes(layer_index).items():
            shapes[f"{name}.weight"] = shape
            if get_projection_name(name) in self.biases:
                shapes[f"{name}.bias"] = shape[:1]
        if experts := self.layers[layer_index].experts:
            shapes["feed_forward.gate.weight"] = (experts.count, self.dim)
        shapes |= _add_prefix("attention", self.mixers[layer_index].get_other_weight_shapes())
        norm_names = ["attention_norm", "ffn_norm"]
        if self.output_norms:
            norm_names += ["attention_out_norm", "ffn_out_norm"]
        for name in norm_names:
            shapes[f"{name}.weight"] = (self.dim,)
        return _add_prefix(f"layers.{layer_index}", shapes)

    def get_embedding_shapes(self) -> Shapes:
        """Return the shapes of the embeddings and, unless it is tied, of the output layer."""
        names = EMBEDDINGS[:1] if self.tie_embeddings else EMBEDDINGS
        return dict.fromkeys(names, (self.vocab_size, self.dim))

    def get_weight_shapes(self) -> Shapes:
        """Return the shapes of all base weights, with the blocks in order."""
        shapes = self.get_embedding_shapes()
        for index in range(self.n_layers):
            shapes |= self.get_block_weight_shapes(index)
        return shapes | {"norm.weight": (self.dim,)}


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters on the projections named in `targets`."""

    rank: int
    scaling: float
    targets: tuple[str, ...] = PROJECTIONS
    dropout: float = 0.0
    # The embeddings and the output layer are fully trained, in addition to the adapters.
    train_embeddings: bool = False

    def get_adapter_shapes(self, config: ModelConfig) -> Shapes:
        """Return the shapes of all `lora_A` and `lora_B` weights."""
        shapes: Shapes = {}
        for name, (out_features, in_features) in config.get_linear_shapes().items():
            if get_projection_name(name) in self.targets:
                shapes[f"{name}.lora_A.weight"] = (self.rank, in_features)
                shapes[f"{name}.lora_B.weight"] = (out_features, self.rank)
        return shapes

    def get_trainable_shapes(self, config: ModelConfig) -> Shapes:
        """Return the shapes of the adapters and, with `train_embeddings`, of the embeddings."""
        shapes = self.get_adapter_shapes(config)
        if self.train_embeddings:
            shapes |= config.get_embedding_shapes()
        return shapes


def _add_prefix(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _serialize_non_defaults(value: Any) -> Any:
    if is_dataclass(value):
        return {
            field.metadata["key"]: _serialize_non_defaults(getattr(value, field.name))
            for field in fields(value)
            if getattr(value, field.name) != field.default
        }
    if isinstance(value, tuple):
        return [_serialize_non_defaults(item) for item in value]
    return float(value) if isinstance(value, int) else value
