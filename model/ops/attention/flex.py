"""Attention over a prefix tree with FlexAttention, which copies no key. It must be compiled."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model.packed_batch import PackedBatch, to_device

# The token count must be a multiple of this.
BLOCK_SIZE = 128


@dataclass(frozen=True)
class FlexPlan:
    """An `AttentionPlan` whose tensors have shapes that depend only on the token count."""

    positions: Tensor
    visible_until: Tensor
    window: int | None
    # The tensor arguments of `BlockMask`: the counts and the indices of the partly and of the fully
    # visible blocks, first for each block of queries and then for each block of keys.
    block_lists: tuple[Tensor, ...]

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        # Imported here, because the module imports the compiler.
        from torch.nn.attention.flex_attention import BlockMask, flex_attention

        positions, visible_until, window = self.positions, self.visible_until, self.window

        def is_visible(_batch: Tensor, _head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            visible = (column <= row) & (row < visible_until[column])
            if window is None:
                return visible
            return visible & (positions[row] - positions[column] < window)

        lengths = (query.shape[0], key.shape[0])
        arguments = (lengths, *self.block_lists, (BLOCK_SIZE, BLOCK_SIZE), is_visible)
        # The compiler cannot know this of a dynamic length, and would check every bound.
        options: Any = {"IS_DIVISIBLE": True}
        output = flex_attention(
            query.transpose(0, 1)[None],
            key.transpose(0, 1)[None],
            value.transpose(0, 1)[None],
            block_mask=BlockMask(*arguments),  # type: ignore[arg-type]
            enable_gqa=True,
            kernel_options=options,
        )
        return output[0].transpose(0, 1)


def build_plan(packed: PackedBatch, window: int | None, device: torch.device) -> FlexPlan:
    """List the visible blocks of `packed`, whose length is a multiple of `BLOCK_SIZE`."""
    visible_until = packed.visible_until.reshape(-1, BLOCK_SIZE)
    key_starts = np.arange(0, len(packed), BLOCK_SIZE)
    query_starts = key_starts[:, None]
    # Both are (query blocks, key blocks). `is_visible` may include blocks with no visible element.
    is_visible = (key_starts <= query_starts) & (visible_until.max(1) > query_starts)
    is_full = (key_starts < query_starts) & (visible_until.min(1) >= query_starts + BLOCK_SIZE)
    if window is not None:
        positions = packed.positions.reshape(-1, BLOCK_SIZE)
        lowest, highest = positions.min(1), positions.max(1)
        is_visible &= lowest[:, None] - highest < window
        is_full &= highest[:, None] - lowest < window
    is_partial = is_visible & ~is_full
    arrays = [packed.positions, packed.visible_until]
    for blocks in (is_partial, is_full, is_partial.T, is_full.T):
        arrays += [blocks.sum(1)[None, None], np.argsort(~blocks, kind="stable")[None, None]]
    tensors = [to_device(np.ascontiguousarray(array, np.int32), device) for array in arrays]
    return FlexPlan(tensors[0], tensors[1], window, tuple(tensors[2:]))
