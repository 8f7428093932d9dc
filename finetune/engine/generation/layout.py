"""Sizes a generation cache from the requests and the memory that is free."""

import math
from collections.abc import Callable, Sequence

import psutil

from finetune.core import hardware
from finetune.core.distributed import DistributedContext
from finetune.engine.generation.scheduler import ScheduledSequence
from finetune.engine.generation.segments import count_segment_tokens
from model.generation_cache import CacheLayout


def measure_unused_memory(distributed: DistributedContext) -> int:
    """Return the bytes that this rank can allocate, in addition to those that it holds."""
    free_bytes = hardware.get_free_memory(distributed.device, distributed.local_world_size)
    if distributed.device.type == "cpu":  # That figure includes this process.
        free_bytes -= psutil.Process().memory_info().rss
    return free_bytes


def choose_layout(
    sequences: Sequence[ScheduledSequence], max_row_count: int, fits: Callable[[CacheLayout], bool]
) -> CacheLayout:
    """Return a layout with as many rows as `fits` accepts, or else the smallest that can run."""
    row_capacity = round_up_size(max(sequence.row_length for sequence in sequences))
    segments = {segment for sequence in sequences for segment in sequence.segments}
    total_length = sum(map(len, segments))
    longest_length = max(count_segment_tokens(sequence.segments) for sequence in sequences)
    row_count = min(max_row_count, len(sequences))
    while row_count > 1:
        # Twice the average demand covers fragmentation, and slow sequences that hold old segments.
        demand = longest_length + 2 * total_length * row_count // len(sequences)
        layout = CacheLayout(row_count, row_capacity, round_up_size(min(demand, total_length)))
        if fits(layout):
            return layout
        row_count -= math.ceil(row_count / 8)
    return CacheLayout(1, row_capacity, longest_length)


def round_up_size(size: int) -> int:
    """Round up by at most a quarter, so that similar calls can reuse a cache and its graphs."""
    step = 2 ** max(size.bit_length() - 3, 0)
    return math.ceil(size / step) * step
