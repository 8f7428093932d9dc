"""The immutable inputs that all blocks of one forward pass share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from model.generation_cache import RecurrentCache
    from model.ops.decoding import PrepackedGroup
    from model.ops.reference import ActivationHook, ReferenceBackend

# RoPE's (cos, sin), or (None, None) for a block without RoPE.
Rotation = tuple[Tensor, Tensor] | tuple[None, None]


class AttentionPlan(Protocol):
    """A kernel with the indices and masks that it needs for one packed batch and one window."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return causal attention in the shape of `query`, (tokens, n_heads, head_dim).

        `key` and `value` are (tokens, n_kv_heads, head_dim).
        """


@dataclass(frozen=True)
class ForwardMetadata:
    """The result of `backend.build_metadata`, which runs before the first block.

    Attributes:
        backend: The implementation of the blocks' operations.
        rotations: One entry per block, in the layout that `backend.split_heads` expects. Blocks
            with equal `RopeConfig`s share their tensors.
        attention_plans: One plan per distinct window. In generation, it also updates the cache.
        adapted: Whether LoRA adapters are applied.
        hook: Is called for every projection.
        dropout_seed: The result of `draw_seeds`, of which `select_block` keeps one row. None
            disables dropout.
        cache: In generation, the state of this block's mixer, unless that is attention.
        prepacked: In generation, this block's weights for `DecodingBackend`.
    """

    backend: ReferenceBackend
    rotations: tuple[Rotation, ...]
    attention_plans: Mapping[int | None, AttentionPlan]
    adapted: bool
    hook: ActivationHook | None = None
    dropout_seed: Tensor | None = None
    cache: RecurrentCache | None = None
    prepacked: tuple[PrepackedGroup, ...] = ()

    def select_block(self, index: int) -> ForwardMetadata:
        """Return the metadata for the block `index`.

        All blocks share their compiled code, so a block must not select anything by its own index.
        """
        if self.dropout_seed is None:
            return self
        return replace(self, dropout_seed=self.dropout_seed[index])

    def skip_rows(self, row_count: int) -> ForwardMetadata:
        """Return one block's metadata for a feed-forward input that starts at row `row_count`."""
        if self.dropout_seed is None:
            return self
        return replace(self, dropout_seed=self.dropout_seed + row_count)
