"""The preallocated memory in which generation keeps each layer's keys, values or state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.config import MixerConfig, ModelConfig, SoftmaxAttentionConfig
from model.packed_batch import to_device


@dataclass(frozen=True)
class CacheLayout:
    """The division of a cache into slots, each of which holds one token.

    First come the rows, one per running sequence. Then come the segments, which are the parts of
    prompts that several sequences can share. The last slot receives the writes of padding.
    """

    row_count: int
    row_capacity: int
    segment_capacity: int

    @property
    def segment_slots(self) -> range:
        """The slots for segments."""
        start = self.row_count * self.row_capacity
        return range(start, start + self.segment_capacity)

    @property
    def scratch_slot(self) -> int:
        """The last slot, which is never read."""
        return self.segment_slots.stop

    def get_row_slots(self, row: int) -> range:
        """Return the slots of `row`."""
        return range(row * self.row_capacity, (row + 1) * self.row_capacity)

    def contains(self, other: "CacheLayout") -> bool:
        """Return whether no size of `other` exceeds the same size of this layout."""
        return (
            self.row_count >= other.row_count
            and self.row_capacity >= other.row_capacity
            and self.segment_capacity >= other.segment_capacity
        )

    def count_bytes(self, config: ModelConfig, dtype: torch.dtype) -> int:
        """Return the size of a cache with this layout."""
        shapes = [
            mixer.get_cache_shape(1, self.scratch_slot + 1)
            if isinstance(mixer, SoftmaxAttentionConfig)
            else mixer.get_cache_shape(self.row_count, 0)
            for mixer in config.mixers
        ]
        return sum(map(math.prod, shapes)) * dtype.itemsize


class KeyValueCache(NamedTuple):
    """The cache of one attention layer. Both tensors are (n_kv_heads, slots, head_dim)."""

    keys: Tensor
    values: Tensor

    def store(self, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Write `key` and `value`, each (tokens, n_kv_heads, head_dim), to `slots` (tokens,)."""
        self.keys.index_copy_(1, slots, key.transpose(0, 1))
        self.values.index_copy_(1, slots, value.transpose(0, 1))


class RecurrentCache(NamedTuple):
    """What a mixer other than attention receives as `metadata.cache`, and updates in place.

    Attributes:
        state: In the shape of `get_cache_shape`. Dimension 1 indexes the rows.
        rows: In a prefill pass, which contains whole prompts, the row of each prompt. It is None
            in a decode step, where token i continues row i.
        last_indices: In a prefill pass, the index of each prompt's last token.
    """

    state: Tensor
    rows: Tensor | None = None
    last_indices: Tensor | None = None


class GenerationCache:
    """Zero-initialized memory for all layers. Its tensors never move, so graphs can read them.

    Attributes:
        layers: For each block, its keys and values or its recurrent state.
    """

    def __init__(
        self, config: ModelConfig, layout: CacheLayout, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.layout = layout
        self.device = device
        self.layers = [self._allocate_layer(mixer, dtype) for mixer in config.mixers]

    def _allocate_layer(self, mixer: MixerConfig, dtype: torch.dtype) -> KeyValueCache | Tensor:
        if not isinstance(mixer, SoftmaxAttentionConfig):
            return self._allocate_zeros(mixer.get_cache_shape(self.layout.row_count, 0), dtype)
        shape = (mixer.n_kv_heads, self.layout.scratch_slot + 1, mixer.head_dim)
        return KeyValueCache(self._allocate_zeros(shape, dtype), self._allocate_zeros(shape, dtype))

    def _allocate_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # NumPy calls calloc, so the pages of slots that no token reaches cost nothing.
        return torch.from_numpy(np.zeros(shape, f"int{8 * dtype.itemsize}")).view(dtype)

    def copy_rows(self, source: "GenerationCache", moves: Sequence[tuple[int, int, int]]) -> None:
        """Make each (source row, target row, token count) copy. `source` may be this cache."""
        source_rows, target_rows, lengths = np.array(moves).T.copy()
        offsets = np.concatenate([np.arange(length) for length in lengths])

        def list_slots(rows: np.ndarray, layout: CacheLayout) -> Tensor:
            return to_device(np.repeat(rows * layout.row_capacity, lengths) + offsets, self.device)

        slots = (list_slots(source_rows, source.layout), list_slots(target_rows, self.layout))
        rows = (to_device(source_rows, self.device), to_device(target_rows, self.device))
        for (source_tensor, _), (tensor, has_slots) in zip(
            source._list_tensors(), self._list_tensors(), strict=True
        ):
            source_indices, target_indices = slots if has_slots else rows
            tensor.index_copy_(1, target_indices, source_tensor.index_select(1, source_indices))

    def read_state(self, slots: Tensor) -> list[Tensor]:
        """Return a copy of all that a decode step changes if it writes to `slots`."""
        return [
            tensor.index_select(1, slots) if has_slots else tensor.clone()
            for tensor, has_slots in self._list_tensors()
        ]

    def write_state(self, slots: Tensor, state: Sequence[Tensor]) -> None:
        """Restore the result of `read_state`."""
        for (tensor, has_slots), values in zip(self._list_tensors(), state, strict=True):
            if has_slots:
                tensor.index_copy_(1, slots, values)
            else:
                tensor.copy_(values)

    def remove_non_finite_values(self) -> None:
        """Make stale slots harmless. A mask does not hide a NaN from a matmul."""
        for tensor, _ in self._list_tensors():
            tensor.nan_to_num_(0, 0, 0)

    def _list_tensors(self) -> list[tuple[Tensor, bool]]:
        """Return each tensor, and whether its dimension 1 indexes slots as opposed to rows."""
        attention_layers = [layer for layer in self.layers if isinstance(layer, KeyValueCache)]
        tensors = [(tensor, True) for layer in attention_layers for tensor in layer]
        return tensors + [(state, False) for state in self.layers if isinstance(state, Tensor)]
