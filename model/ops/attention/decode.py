"""The `CachedPlan`s of a decode step, in which each row's one query reads a few ranges of slots.

A shared prompt is one range that several rows read. Kernels attend to each range separately, and
the results are merged by their log-sum-exps.
"""

from dataclasses import dataclass
from functools import cache as cache_results
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model.config import SoftmaxAttentionConfig
from model.generation_cache import KeyValueCache
from model.ops import private_torch
from model.ops.attention import varlen
from model.ops.attention.cached import CachedPlan, to_additive_mask
from model.static.verification import MismatchError, assert_close, warn_about_fallback

_FLASH_TOLERANCE = 0.03


class SlotRanges(NamedTuple):
    """The slots that a decode step reads and writes.

    Attributes:
        starts: (rows, ranges), in the order of positions. The last range is in the row's own
            slots, and ends with the new token.
        lengths: (rows, ranges). All but the last may be 0.
        write_slots: (rows,).
    """

    starts: Tensor
    lengths: Tensor
    write_slots: Tensor

    def keep_window(self, window: int | None) -> "SlotRanges":
        """Return the ranges of each row's last `window` tokens."""
        if window is None:
            return self
        ends = self.lengths.cumsum(1)
        lengths = (ends - ends[:, -1:] + window).clamp(min=0).minimum(self.lengths)
        return SlotRanges(self.starts + self.lengths - lengths, lengths, self.write_slots)


def build_plan(
    ranges: SlotRanges,
    attention: SoftmaxAttentionConfig,
    dtype: torch.dtype,
    row_capacity: int,
    max_length: int | None,
) -> CachedPlan:
    """Select a kernel, and plan it.

    Args:
        row_capacity: The number of slots in each row of the cache.
        max_length: An upper bound of the sequence lengths. With it, the plan has static shapes and
            reads no value on the host. None selects the fastest plan for a CPU.
    """
    ranges = ranges.keep_window(attention.window)
    if max_length is None:
        return _build_cpu_plan(ranges, dtype, row_capacity)
    max_visible_length = min(max_length, attention.window or max_length)
    if can_use_flash(ranges.starts.device, dtype, *attention.head_counts[:2], attention.head_dim):
        return _FlashPlan.build(ranges, max_visible_length)
    if ranges.starts.shape[1] == 1:
        return _RowPlan.build(ranges, dtype, row_capacity, range(min(max_length, row_capacity)))
    return _GatherPlan.build(ranges, dtype, max_visible_length)


def _group_query(query: Tensor, cache: KeyValueCache) -> Tensor:
    """Return (n_kv_heads, rows, group, head_dim). A group's heads act as the query length."""
    row_count, _, head_dim = query.shape
    return query.view(row_count, cache.keys.shape[0], -1, head_dim).transpose(0, 1)


def _ungroup_output(output: Tensor) -> Tensor:
    return output.transpose(0, 1).flatten(1, 2)


def _merge_ranges(outputs: Tensor, logsumexps: Tensor, dimension: int) -> Tensor:
    """Combine the attention outputs of the ranges along `dimension`."""
    return (outputs * logsumexps.softmax(dimension)[..., None]).sum(dimension).to(outputs.dtype)


@dataclass(frozen=True)
class _GatherPlan:
    """Copies each row's keys. It runs on any device, and is the reference for the other plans."""

    write_slots: Tensor
    read_slots: Tensor
    mask: Tensor

    @classmethod
    def build(cls, ranges: SlotRanges, dtype: torch.dtype, max_length: int) -> "_GatherPlan":
        indices = torch.arange(max_length, device=ranges.starts.device)
        ends = ranges.lengths.cumsum(1)
        # Indices beyond a sequence's end repeat its last token, and are masked.
        clamped = indices.minimum(ends[:, -1:] - 1)
        range_indices = (clamped[..., None] >= ends[:, None]).sum(2)
        read_slots = clamped + (ranges.starts + ranges.lengths - ends).gather(1, range_indices)
        mask = to_additive_mask(indices == clamped, dtype)
        return cls(ranges.write_slots, read_slots, mask[None, :, None])

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache.store(self.write_slots, key, value)
        keys = cache.keys[:, self.read_slots]
        values = cache.values[:, self.read_slots]
        query = _group_query(query, cache)
        output = functional.scaled_dot_product_attention(query, keys, values, self.mask)
        return _ungroup_output(output)


@dataclass(frozen=True)
class _RowPlan:
    """Reads each row's own slots in place, from `first_offset` on. It ignores segments."""

    write_slots: Tensor
    mask: Tensor
    row_capacity: int
    first_offset: int

    @classmethod
    def build(
        cls, ranges: SlotRanges, dtype: torch.dtype, row_capacity: int, offsets: range
    ) -> "_RowPlan":
        indices = torch.arange(offsets.start, offsets.stop, device=ranges.starts.device)
        distances = indices - ranges.starts[:, -1:] % row_capacity
        mask = to_additive_mask((distances >= 0) & (distances < ranges.lengths[:, -1:]), dtype)
        return cls(ranges.write_slots, mask[None, :, None], row_capacity, offsets.start)

    def view_rows(self, tensor: Tensor) -> Tensor:
        """Return (n_kv_heads, rows, length, head_dim), in one operator call."""
        n_kv_heads, slot_count, head_dim = tensor.shape
        _, row_count, _, length = self.mask.shape
        strides = (slot_count * head_dim, self.row_capacity * head_dim, head_dim, 1)
        shape = (n_kv_heads, row_count, length, head_dim)
        return tensor.as_strided(shape, strides, self.first_offset * head_dim)

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache.store(self.write_slots, key, value)
        keys = self.view_rows(cache.keys)
        values = self.view_rows(cache.values)
        query = _group_query(query, cache)
        output = functional.scaled_dot_product_attention(query, keys, values, self.mask)
        return _ungroup_output(output)


class _SegmentRead(NamedTuple):
    """The rows that read one segment. `mask` is (rows × group, slots), for a sliding window."""

    slots: slice
    row_count: int
    mask: Tensor | None


@dataclass(frozen=True)
class _SegmentPlan:
    """One CPU kernel call for all rows' own slots, and one per segment for all of its readers.

    Attributes:
        reader_rows: The rows of all `reads`, concatenated.
        result_indices: For each range and row, the index of its result. The results are those of
            `reader_rows`, followed by those of the rows' own slots.
        bias: (ranges, rows, 1), which is negative infinity for an empty range.
    """

    row_plan: _RowPlan
    reads: list[_SegmentRead]
    reader_rows: Tensor
    result_indices: Tensor
    bias: Tensor

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        row_plan = self.row_plan
        cache.store(row_plan.write_slots, key, value)
        query = _group_query(query, cache)
        n_kv_heads, _, group_size, head_dim = query.shape
        readers = query.index_select(1, self.reader_rows).view(1, n_kv_heads, -1, head_dim)
        queries = readers.split([read.row_count * group_size for read in self.reads], dim=2)
        outputs = []
        logsumexps = []
        for (slots, _, mask), segment_query in zip(self.reads, queries, strict=True):
            output, logsumexp = private_torch.run_cpu_attention(
                segment_query,
                cache.keys[None, :, slots],
                cache.values[None, :, slots],
                None if mask is None else mask.repeat_interleave(group_size, 0),
            )
            outputs.append(output.view(n_kv_heads, -1, group_size, head_dim))
            logsumexps.append(logsumexp.view(n_kv_heads, -1, group_size))
        output, logsumexp = private_torch.run_cpu_attention(
            query, row_plan.view_rows(cache.keys), row_plan.view_rows(cache.values), row_plan.mask
        )
        output = torch.cat([*outputs, output], 1)[:, self.result_indices]
        logsumexp = torch.cat([*logsumexps, logsumexp], 1)[:, self.result_indices]
        return _ungroup_output(_merge_ranges(output, logsumexp + self.bias, 1))


def _build_cpu_plan(ranges: SlotRanges, dtype: torch.dtype, row_capacity: int) -> CachedPlan:
    starts = ranges.starts.numpy()
    lengths = ranges.lengths.numpy()
    own_starts = starts[:, -1] % row_capacity
    offsets = range(own_starts.min(), (own_starts + lengths[:, -1]).max())
    row_plan = _RowPlan.build(ranges, dtype, row_capacity, offsets)
    if not lengths[:, :-1].any():
        return row_plan
    # A window moves the start of a range, so its end identifies the segment.
    stops = np.where(lengths > 0, starts + lengths, 0)[:, :-1]
    reads = []
    reader_rows: list[int] = []
    result_indices = np.zeros_like(lengths)
    for stop in np.unique(stops[stops > 0]).tolist():
        rows, range_indices = np.nonzero(stops == stop)
        read_starts = starts[rows, range_indices]
        mask = None
        if read_starts.min() < read_starts.max():
            is_visible = np.arange(read_starts.min(), stop) >= read_starts[:, None]
            mask = to_additive_mask(torch.from_numpy(is_visible), dtype)
        reads.append(_SegmentRead(slice(int(read_starts.min()), stop), len(rows), mask))
        result_indices[rows, range_indices] = len(reader_rows) + np.arange(len(rows))
        reader_rows += rows.tolist()
    result_indices[:, -1] = len(reader_rows) + np.arange(len(lengths))
    bias = to_additive_mask(ranges.lengths.T > 0, torch.float32)[..., None]
    return _SegmentPlan(
        row_plan, reads, torch.tensor(reader_rows), torch.from_numpy(result_indices).T, bias
    )


@dataclass(frozen=True)
class _FlashPlan:
    """Variable-length FlashAttention on CUDA, with one sequence per range.

    Attributes:
        bias: (rows, ranges, 1), which is negative infinity for an empty range. None if each row
            has one range.
    """

    write_slots: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    key_lengths: Tensor
    bias: Tensor | None
    max_length: int

    @classmethod
    def build(cls, ranges: SlotRanges, max_length: int) -> "_FlashPlan":
        starts, lengths, write_slots = ranges
        # The log-sum-exp of no keys differs between kernels, so an empty range reads one slot.
        key_lengths = lengths.flatten().clamp(min=1).int()
        key_offsets = functional.pad(starts.flatten(), (0, 1)).int()
        query_offsets = torch.arange(len(key_offsets), dtype=torch.int32, device=starts.device)
        bias = to_additive_mask(lengths > 0, torch.float32)[..., None]
        has_segments = starts.shape[1] > 1
        return cls(
            write_slots,
            query_offsets,
            key_offsets,
            key_lengths,
            bias if has_segments else None,
            max_length,
        )

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache.store(self.write_slots, key, value)
        if self.bias is not None:
            query = query[:, None].expand(-1, self.bias.shape[1], -1, -1).flatten(0, 1)
        output, logsumexp = _attend_to_ranges(
            query,
            cache.keys,
            cache.values,
            self.query_offsets,
            self.key_offsets,
            self.key_lengths,
            self.max_length,
        )
        if self.bias is None:
            return output
        shape = self.bias.shape[:2]
        return _merge_ranges(
            output.unflatten(0, shape), logsumexp.T.unflatten(0, shape) + self.bias, 1
        )


# The compiler would otherwise copy the whole cache into the layout that it prefers for attention.
@torch.library.custom_op("finetune::attend_to_ranges", mutates_args=())
def _attend_to_ranges(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_lengths: Tensor,
    max_length: int,
) -> tuple[Tensor, Tensor]:
    output, logsumexp = private_torch.run_flash_decoding(
        query,
        keys.transpose(0, 1),
        values.transpose(0, 1),
        query_offsets,
        key_offsets,
        key_lengths,
        max_length,
    )
    return output.contiguous(), logsumexp.contiguous()


@_attend_to_ranges.register_fake
def _create_fake_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp


@cache_results
def can_use_flash(
    device: torch.device, dtype: torch.dtype, n_heads: int, n_kv_heads: int, head_dim: int
) -> bool:
    """Return whether FlashAttention is available, and equals the reference on a small example."""
    if not varlen.is_supported(device, dtype, head_dim):
        return False
    generator = torch.Generator().manual_seed(0)
    query, key, value, keys, values = (
        torch.randn(*shape, head_dim, generator=generator).to(device, dtype)
        for shape in [(3, n_heads), *[(3, n_kv_heads)] * 2, *[(n_kv_heads, 1024)] * 2]
    )
    cache = KeyValueCache(keys, values)
    starts = torch.tensor([[400, 0], [0, 100], [400, 300]], device=device)
    lengths = torch.tensor([[600, 90], [0, 7], [600, 1]], device=device)
    ranges = SlotRanges(starts, lengths, starts[:, -1] + lengths[:, -1] - 1)
    expected = _GatherPlan.build(ranges, dtype, 1024).attend(cache, query, key, value).float()
    try:
        actual = _FlashPlan.build(ranges, 1024).attend(cache, query, key, value).float()
        assert_close([actual], [expected], _FLASH_TOLERANCE, "the output")
    except (RuntimeError, MismatchError) as error:
        warn_about_fallback("FlashAttention failed its check", error, "decoding is slower")
        return False
    return True
