"""Pads a microbatch to its size bucket, and runs it through the compiled or captured blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from model.config import SoftmaxAttentionConfig
from model.layers.quantization import round_up
from model.ops.attention import flex, padded
from model.ops.fast import CompiledBackend, FastBackend
from model.ops.metadata import AttentionPlan, ForwardMetadata
from model.packed_batch import PackedBatch
from model.static.captured_blocks import BlockGraphs
from model.static.compiled_blocks import BlockCompiler, mark_token_dimensions

if TYPE_CHECKING:
    from model.transformer import Transformer

# Padding for a graph adds at most one part in this many, except in the smallest buckets.
_BUCKETS_PER_DOUBLING = 8


@dataclass(frozen=True)
class StaticConfig:
    """Constants of a run. The kernels of a microbatch depend only on these and on its tokens.

    Attributes:
        max_captured_tokens: Microbatches up to this size are captured as CUDA graphs. It must be 0
            unless the base is resident and frozen, and no block is recomputed.
        row_length: The one sample length for which a GPU may use its dense attention kernel. Each
            further length would need its own compilation.
        copies_parameters: See `BlockGraphs`.
    """

    max_captured_tokens: int = 0
    row_length: int = 0
    copies_parameters: bool = False

    def choose_bucket(self, token_count: int, device: torch.device) -> int:
        """Return the padded size of a microbatch with `token_count` tokens."""
        is_captured = token_count <= self.max_captured_tokens
        # The compiler specializes on the size 1, of tokens and of FlexAttention's blocks.
        if device.type == "cpu" and not is_captured:
            return max(token_count, 2)
        multiple = flex.BLOCK_SIZE
        if is_captured:
            multiple = max(
                2 ** (token_count - 1).bit_length() // 2 // _BUCKETS_PER_DOUBLING, multiple
            )
        return max(round_up(token_count, multiple), 2 * flex.BLOCK_SIZE)


class StaticRunner:
    """Runs the blocks of `model` for forward passes with gradients."""

    def __init__(self, model: "Transformer", config: StaticConfig) -> None:
        self._model = model
        self._config = config
        self.compiler = BlockCompiler()
        self.graphs = BlockGraphs(model.layers, config.copies_parameters)

    def run(self, packed: PackedBatch, adapted: bool, block_outputs: list[Tensor] | None) -> Tensor:
        """Return the last block's output. See `Transformer.forward` for the arguments."""
        model = self._model
        token_count = len(packed)
        is_small = token_count <= self._config.max_captured_tokens
        device = model.tok_embeddings.weight.device
        pads_rows = not is_small and self._suits_dense_kernel(packed, device)
        if not pads_rows:
            packed = packed.pad(self._config.choose_bucket(token_count, device))
        # With a gradient, the first block's input is like the others', and shares their code.
        hidden = model.embed_tokens(packed).requires_grad_()
        metadata = CompiledBackend(pads_rows).build_metadata(
            model.config,
            packed,
            device,
            model.dtype,
            adapted=adapted,
            has_dropout=model.has_dropout and adapted,
        )
        mark_token_dimensions(metadata)

        @cache
        def get_eager_plans() -> Mapping[int | None, AttentionPlan]:
            backend = FastBackend()
            return backend.build_metadata(model.config, packed, device, model.dtype).attention_plans

        executor = partial(self.compiler.run_block, get_eager_plans)
        padded_outputs: list[Tensor] | None = None if block_outputs is None else []

        def run_blocks(hidden: Tensor, metadata: ForwardMetadata) -> Tensor:
            return model.run_blocks(hidden, metadata, padded_outputs, executor=executor)

        # A replay runs no Python code, so it could not call `before_block`.
        if is_small and block_outputs is None and model.before_block is None:
            hidden = self.graphs.run(hidden, metadata, run_blocks)
        else:
            hidden = run_blocks(hidden, metadata)
        if block_outputs is not None and padded_outputs is not None:
            block_outputs += [output[:token_count] for output in padded_outputs]
        return hidden[:token_count]

    def _suits_dense_kernel(self, packed: PackedBatch, device: torch.device) -> bool:
        if device.type == "cpu":
            return False
        branches = packed.list_branches()
        row_length = round_up(self._config.row_length, padded.LENGTH_MULTIPLE)
        return all(
            padded.is_supported(device, self._model.dtype, mixer.head_dim)
            and padded.choose_length(branches, mixer.window, device) == row_length
            for mixer in set(self._model.config.mixers)
            if isinstance(mixer, SoftmaxAttentionConfig)
        )
