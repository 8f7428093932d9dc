"""Splits a step's samples among ranks and microbatches. It never changes which they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.data.samples import Sample
from model.packed_batch import PackedBatch, PrefixOrder

# A microbatch may exceed its token limit by a tenth, up to this many tokens, to save every rank
# another microbatch.
_MAX_OVERFLOW_TOKENS = 1024
# Token ids from here on belong to no vocabulary.
_FIRST_PLACEHOLDER_ID = 2**31


@dataclass(frozen=True)
class Microbatch:
    """The samples of one forward pass, packed into one sequence with shared prefixes merged."""

    packed: PackedBatch
    samples: list[Sample]
    # For each sample: its index among those that were split, and its tokens' indices in `packed`.
    sample_ids: list[int]
    token_indices: list[np.ndarray]
    # For each target: the index in `packed` that predicts it, its token, and its sample's id.
    logit_indices: np.ndarray
    labels: np.ndarray
    target_sample_ids: np.ndarray

    @classmethod
    def from_samples(
        cls,
        all_samples: Sequence[Sample],
        sample_ids: Sequence[int],
        longrope_threshold: int | None = None,
    ) -> "Microbatch":
        """Pack the samples `sample_ids`. With none, it holds one token and no target."""
        if not sample_ids:
            # FSDP hangs unless every rank runs every forward pass.
            empty = np.empty(0, np.int64)
            return cls(PackedBatch.from_sequences([[0]]), [], [], [], empty, empty, empty)
        samples = [all_samples[sample_id] for sample_id in sample_ids]
        sequences = [sample.tokens for sample in samples]
        packed, token_indices = PackedBatch.from_prefix_tree(sequences, longrope_threshold)
        packed_indices = np.concatenate(token_indices)
        # A sample's first token is never a target, so each target's predecessor is in its sample.
        targets = np.flatnonzero(np.concatenate([sample.mask for sample in samples]))
        return cls(
            packed,
            samples,
            list(sample_ids),
            token_indices,
            logit_indices=packed_indices[targets - 1],
            labels=packed.tokens[packed_indices[targets]],
            target_sample_ids=np.repeat(sample_ids, list(map(len, sequences)))[targets],
        )


def get_token_capacity(max_tokens: int) -> int:
    """Return the most tokens in a microbatch for the limit `max_tokens`, if no sample is longer."""
    return max_tokens + min(max_tokens // 10, _MAX_OVERFLOW_TOKENS)


def split_microbatches(
    samples: Sequence[Sample],
    max_tokens: int,
    rank: int,
    world_size: int,
    longrope_threshold: int | None = None,
    group_sizes: Sequence[int] | None = None,
    counts_repeated_prefixes: bool = False,
) -> list[Microbatch]:
    """Return this rank's microbatches. Every rank gets the same count, the fewest that fit.

    `group_sizes` divides `samples` into consecutive groups, each of which stays in one microbatch.
    By default each sample is a group. With `counts_repeated_prefixes`, a shared prefix counts
    toward `max_tokens` once for each group, although it is computed only once.
    """
    capacity = get_token_capacity(max_tokens)
    if world_size == 1 and sum(len(sample.tokens) for sample in samples) <= capacity:
        return [Microbatch.from_samples(samples, range(len(samples)), longrope_threshold)]
    ends = np.cumsum(group_sizes or [1] * len(samples)).tolist()
    groups = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    sequences = [_represent_group(samples, group) for group in groups]
    prefixes = PrefixOrder(sequences, longrope_threshold)
    if counts_repeated_prefixes:
        prefixes.shared_lengths[:] = 0
    limit = max(capacity, int(prefixes.lengths.max()))
    count = math.ceil(prefixes.count_tokens(range(len(groups))) / (world_size * limit))
    parts = _partition(prefixes, count * world_size)
    while max(map(prefixes.count_tokens, parts)) > limit:
        count += max(count // 8, 1)
        parts = _partition(prefixes, count * world_size)
    # Ranks wait for each other in every microbatch, so parts of similar size run together.
    parts.sort(key=prefixes.count_tokens, reverse=True)
    microbatches = []
    for part in parts[rank::world_size]:
        sample_ids = [sample_id for index in part for sample_id in groups[prefixes.order[index]]]
        microbatches.append(Microbatch.from_samples(samples, sample_ids, longrope_threshold))
    return microbatches


def _represent_group(samples: Sequence[Sample], group: range) -> np.ndarray:
    """Return one sequence with the group's common prefix and as many tokens as its prefix tree."""
    first = samples[group.start].tokens
    if len(group) == 1:
        return first
    prefixes = PrefixOrder([samples[sample_id].tokens for sample_id in group])
    prefix = first[: prefixes.shared_lengths[1:].min()]
    remainder = prefixes.count_tokens(range(len(group))) - len(prefix)
    return np.concatenate([prefix, np.full(remainder, _FIRST_PLACEHOLDER_ID + group.start)])


def _partition(prefixes: PrefixOrder, part_count: int) -> list[list[int]]:
    """Cut the sorted sequences into parts, so that prefixes stay together, and balance those."""
    sequence_count = len(prefixes.order)
    if part_count >= sequence_count:
        return [[index] if index < sequence_count else [] for index in range(part_count)]
    added_tokens = prefixes.lengths - prefixes.shared_lengths
    # Every part holds the prefix that is common to all sequences.
    added_tokens[0] -= prefixes.shared_lengths[1:].min()
    midpoints = (np.cumsum(added_tokens) - added_tokens / 2) / max(int(added_tokens.sum()), 1)
    part_indices = np.minimum((midpoints * part_count).astype(np.int64), part_count - 1)
    boundaries = part_indices.searchsorted(range(1, part_count))
    parts = [part.tolist() for part in np.split(np.arange(sequence_count), boundaries)]
    _balance_parts(prefixes, parts)
    return parts


def _balance_parts(prefixes: PrefixOrder, parts: list[list[int]]) -> None:
    """Swap sequences between the largest and the smallest part, in place, while that helps."""
    sizes = [prefixes.count_tokens(part) for part in parts]
    shared_with_next = np.append(prefixes.shared_lengths[1:], 0)
    unshared_tokens = prefixes.lengths - np.maximum(prefixes.shared_lengths, shared_with_next)
    for _ in range(4 * len(parts)):
        largest, smallest = int(np.argmax(sizes)), int(np.argmin(sizes))
        if sizes[largest] <= 1.01 * sizes[smallest]:
            return
        # Swap one sequence for another, or for none, to move half of the difference.
        returned_tokens = np.append(unshared_tokens[parts[smallest]], 0)
        moved_tokens = unshared_tokens[parts[largest]][:, None] - returned_tokens
        error = np.abs(moved_tokens - (sizes[largest] - sizes[smallest]) / 2)
        row, column = np.unravel_index(error.argmin(), error.shape)
        removed = set(parts[largest][row : row + 1])
        added = set(parts[smallest][column : column + 1])
        new_largest = sorted({*parts[largest], *added} - removed)
        new_smallest = sorted({*parts[smallest], *removed} - added)
        new_sizes = prefixes.count_tokens(new_largest), prefixes.count_tokens(new_smallest)
        if max(new_sizes) >= sizes[largest]:
            return
        parts[largest], parts[smallest] = new_largest, new_smallest
        sizes[largest], sizes[smallest] = new_sizes
