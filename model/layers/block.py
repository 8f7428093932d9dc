"""One transformer block: a sequence mixer and a feed-forward layer, with residual connections."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.config import (
    LoraConfig,
    MixerConfig,
    ModelConfig,
    SoftmaxAttentionConfig,
    get_projection_name,
)
from model.layers.attention import SoftmaxAttention
from model.layers.feed_forward import FeedForward, MixtureOfExperts
from model.layers.linear import Linear, LinearFactory, LinearGroup
from model.layers.mixer import SequenceMixer, select_rows
from model.layers.norm import RMSNorm
from model.ops.chunking import BlockChunker, Sublayers
from model.ops.metadata import ForwardMetadata

MixerFactory = Callable[[int, ModelConfig, LinearFactory], SequenceMixer]
MIXER_MODULES: dict[type[MixerConfig], MixerFactory] = {SoftmaxAttentionConfig: SoftmaxAttention}
# Takes a block, `hidden`, `cos`, `sin` and the metadata, and returns the block's output.
BlockExecutor = Callable[["Block", Tensor, Tensor | None, Tensor | None, ForwardMetadata], Tensor]


class Block(nn.Module):
    """A pre-norm block. It does no planning on the host and runs no collective operation.

    Attributes:
        attention: The sequence mixer. The name is part of the checkpoint keys.
        recompute: Whether the backward pass recomputes the activations instead of saving them.
        chunker: Runs the block for long samples, in place of `recompute`. It is not compiled.
    """

    def __init__(self, layer_index: int, config: ModelConfig, lora: LoraConfig | None) -> None:
        super().__init__()
        shapes = config.get_block_linear_shapes(layer_index)
        dropout_salts = itertools.count()

        def create_linear(name: str) -> Linear:
            out_features, in_features = shapes[name]
            projection_name = get_projection_name(name)
            adapter = lora if lora and projection_name in lora.targets else None
            has_bias = projection_name in config.biases
            return Linear(out_features, in_features, adapter, has_bias, next(dropout_salts))

        self.recompute = False
        self.chunker: BlockChunker | None = None
        create_mixer = MIXER_MODULES[type(config.mixers[layer_index])]
        self.attention = create_mixer(layer_index, config, create_linear)
        self.feed_forward: FeedForward | MixtureOfExperts
        if experts := config.layers[layer_index].experts:
            self.feed_forward = MixtureOfExperts(experts, config.dim, config.gelu, lora)
        else:
            self.feed_forward = FeedForward("feed_forward", config.gelu, create_linear)
        self.attention_norm = RMSNorm(config.dim, config)
        self.ffn_norm = RMSNorm(config.dim, config)
        self.attention_out_norm = RMSNorm(config.dim, config) if config.output_norms else None
        self.ffn_out_norm = RMSNorm(config.dim, config) if config.output_norms else None

    def forward(
        self,
        hidden: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        metadata: ForwardMetadata,
        output_indices: Tensor | None = None,
        executor: BlockExecutor | None = None,
    ) -> Tensor:
        """Transform `hidden` (tokens, dim), and return the rows at `output_indices`, or all rows.

        `cos` and `sin` are this block's entry in `metadata.rotations`. An `executor` computes all
        rows in place of the eager code, while FSDP holds the parameters.
        """
        if executor is not None:
            return executor(self, hidden, cos, sin, metadata)
        # A hook receives all rows of a projection at once.
        if self.chunker is not None and metadata.hook is None:
            sublayers = Sublayers(
                lambda hidden: self._apply_mixer(hidden, cos, sin, metadata, output_indices),
                lambda rows, start: self._apply_feed_forward(rows, metadata.skip_rows(start)),
            )
            return self.chunker.run_block(sublayers, hidden, self.parameters())
        return self.run_with_recomputation(
            lambda hidden: self.compute_output(hidden, cos, sin, metadata, output_indices), hidden
        )

    def run_with_recomputation(
        self, function: Callable[[Tensor], Tensor], hidden: Tensor
    ) -> Tensor:
        """Return `function(hidden)`. If `recompute` is set, it saves only `hidden`."""
        if self.recompute and torch.is_grad_enabled():
            # Dropout does not use a generator.
            return checkpoint(function, hidden, use_reentrant=False, preserve_rng_state=False)
        return function(hidden)

    def compute_output(
        self,
        hidden: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        metadata: ForwardMetadata,
        output_indices: Tensor | None,
    ) -> Tensor:
        """Compute the block without module hooks and recomputation. This is what is compiled."""
        hidden = self._apply_mixer(hidden, cos, sin, metadata, output_indices)
        return self._apply_feed_forward(hidden, metadata)

    def _apply_mixer(
        self,
        hidden: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        metadata: ForwardMetadata,
        output_indices: Tensor | None,
    ) -> Tensor:
        backend = metadata.backend
        update = self.attention(
            self.attention_norm(hidden, backend), cos, sin, metadata, output_indices
        )
        residual = select_rows(hidden, output_indices)
        if self.attention_out_norm is not None:
            update = self.attention_out_norm(update, backend)
        return residual + update

    def _apply_feed_forward(self, hidden: Tensor, metadata: ForwardMetadata) -> Tensor:
        backend = metadata.backend
        update = self.feed_forward(self.ffn_norm(hidden, backend), metadata)
        if self.ffn_out_norm is not None:
            update = self.ffn_out_norm(update, backend)
        return hidden + update

    def list_dense_groups(self) -> list[LinearGroup]:
        """Return the projections that process every token, grouped by their input."""
        return self.attention.list_dense_groups() + self.feed_forward.list_dense_groups()

    def fuse_weights(self) -> None:
        """Fuse the weights that share a matmul. `LinearGroup.fuse_weights` states the contract."""
        self.attention.fuse_weights()
        self.feed_forward.fuse_weights()
