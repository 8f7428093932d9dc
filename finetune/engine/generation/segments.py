"""Finds the parts of prompts that the cache stores once, and allocates their slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from model.packed_batch import PrefixOrder

# Each segment of a prompt adds attention work to every step, so short ones are not shared.
_MIN_SEGMENT_LENGTH = 32
_MIN_SAVED_TOKENS = 256
# Two levels cover a common system prompt, and below it the samples of one question.
_MAX_SHARED_LEVELS = 2


@dataclass(eq=False)
class Segment:
    """The positions from `start` to `stop` of one or more prompts that are equal up to `stop`.

    Attributes:
        user_count: The number of waiting or running sequences that contain the segment.
        first_slot: Its location in the cache, or None if it is not allocated.
        is_stored: Whether its keys and values have been written there.
    """

    start: int
    stop: int
    user_count: int
    first_slot: int | None = None
    is_stored: bool = False

    def __len__(self) -> int:
        return self.stop - self.start


def find_segments(
    prompts: Sequence[np.ndarray], longrope_threshold: int | None
) -> list[list[Segment]]:
    """Return consecutive segments from the start of each prompt. None has a prompt's last token."""
    prefixes = PrefixOrder(prompts, longrope_threshold)
    shorter_lengths = np.minimum(prefixes.lengths[:-1], prefixes.lengths[1:])
    shared_lengths = np.minimum(prefixes.shared_lengths[1:], shorter_lengths - 1).tolist()
    segments: list[list[Segment]] = [[] for _ in prompts]

    def share_prefixes(first: int, last: int, start: int, level_count: int) -> None:
        """Select disjoint groups of sorted prompts, those that save the most tokens first."""
        candidates = [
            ((stop - start) * (group_last - group_first), group_first, group_last, stop)
            for group_first, group_last, stop in _iterate_groups(shared_lengths, first, last)
            if stop - start >= _MIN_SEGMENT_LENGTH
        ]
        is_grouped = np.zeros(last + 1 - first, bool)
        for saved_tokens, group_first, group_last, stop in sorted(candidates, reverse=True):
            members = is_grouped[group_first - first : group_last + 1 - first]
            if saved_tokens < _MIN_SAVED_TOKENS or members.any():
                continue
            members[:] = True
            segment = Segment(start, stop, len(members))
            for index in prefixes.order[group_first : group_last + 1]:
                segments[index].append(segment)
            if level_count > 1:
                share_prefixes(group_first, group_last, stop, level_count - 1)

    share_prefixes(0, len(prompts) - 1, 0, _MAX_SHARED_LEVELS)
    _separate_long_suffixes(prompts, segments)
    return segments


def _iterate_groups(
    shared_lengths: list[int], first: int, last: int
) -> Iterator[tuple[int, int, int]]:
    """Yield (first index, last index, prefix length) of each maximal group with a common prefix.

    `shared_lengths[i]` is the length that the sorted prompts i and i + 1 share.
    """
    open_groups: list[tuple[int, int]] = []
    for index, length in enumerate([*shared_lengths[first:last], -1], first):
        group_first = index
        while open_groups and open_groups[-1][1] > length:
            group_first, group_length = open_groups.pop()
            yield group_first, index, group_length
        if not open_groups or open_groups[-1][1] < length:
            open_groups.append((group_first, length))


def _separate_long_suffixes(prompts: Sequence[np.ndarray], segments: list[list[Segment]]) -> None:
    """Give an unusually long prompt its own segment, because all rows have the same capacity."""
    starts = [count_segment_tokens(chain) for chain in segments]
    suffix_lengths = np.array([len(prompt) for prompt in prompts]) - starts
    is_long = suffix_lengths > 2 * np.median(suffix_lengths) + _MIN_SAVED_TOKENS
    for index in np.flatnonzero(is_long).tolist():
        segments[index].append(Segment(starts[index], len(prompts[index]) - 1, 1))


def count_segment_tokens(segments: Sequence[Segment]) -> int:
    """Return the number of tokens at the start of a prompt that its `segments` hold."""
    return segments[-1].stop if segments else 0


class SegmentAllocator:
    """Allocates contiguous parts of `slots`, first fit."""

    def __init__(self, slots: range) -> None:
        self._slots = slots
        self._allocated: set[Segment] = set()

    def allocate(self, segments: Sequence[Segment]) -> bool:
        """Allocate those of `segments` that have no slots, and return whether all have some."""
        for segment in segments:
            if segment.first_slot is None:
                segment.first_slot = self._find_free_slots(len(segment))
                if segment.first_slot is None:
                    return False
                self._allocated.add(segment)
        return True

    def _find_free_slots(self, length: int) -> int | None:
        start = self._slots.start
        used = sorted((segment.first_slot or 0, len(segment)) for segment in self._allocated)
        for used_start, used_length in [*used, (self._slots.stop, 0)]:
            if used_start - start >= length:
                return start
            start = used_start + used_length
        return None

    def release(self, segments: Sequence[Segment]) -> None:
        """Remove one user from each of `segments`, and free those that have none left."""
        for segment in segments:
            segment.user_count -= 1
            if not segment.user_count:
                self._allocated.discard(segment)

    def evict_all(self) -> None:
        """Free every segment. Those that are needed again will be recomputed."""
        for segment in self._allocated:
            segment.first_slot = None
            segment.is_stored = False
        self._allocated.clear()
