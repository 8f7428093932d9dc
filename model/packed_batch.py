"""The model's input: several sequences packed into one, without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Branch(NamedTuple):
    """A maximal run of adjacent tokens with consecutive positions."""

    length: int
    # The indices of the branch's prefix, followed by its own `length` indices.
    path: np.ndarray


@dataclass(frozen=True)
class PackedBatch:
    """Host arrays of shape (tokens,).

    Token i attends to token j when `j <= i < visible_until[j]` and, with a sliding window,
    `positions[i] - positions[j] < window`.
    """

    tokens: np.ndarray
    positions: np.ndarray
    visible_until: np.ndarray
    # The length of a sequence that contains the token. LongRoPE selects frequencies by it.
    lengths: np.ndarray

    @classmethod
    def from_sequences(cls, sequences: Sequence[np.ndarray | Sequence[int]]) -> "PackedBatch":
        """Concatenate `sequences`. No sequence attends to another."""
        lengths = np.array([len(sequence) for sequence in sequences])
        ends = np.cumsum(lengths)
        return cls(
            tokens=np.concatenate(sequences).astype(np.int64),
            positions=np.arange(ends[-1]) - np.repeat(ends - lengths, lengths),
            visible_until=np.repeat(ends, lengths),
            lengths=np.repeat(lengths, lengths),
        )

    @classmethod
    def from_prefix_tree(
        cls, sequences: Sequence[np.ndarray], longrope_threshold: int | None = None
    ) -> tuple["PackedBatch", list[np.ndarray]]:
        """Pack the prefix tree of `sequences` depth first, so that a shared prefix occurs once.

        Returns the batch and, for each sequence, the indices of its tokens in the batch.
        """
        prefixes = PrefixOrder(sequences, longrope_threshold)
        token_count = prefixes.count_tokens(range(len(sequences)))
        tokens, positions, visible_until, lengths = np.empty((4, token_count), np.int64)
        paths = {}
        path = np.empty(0, np.int64)
        end = 0
        for index, shared_length in zip(
            prefixes.order, prefixes.shared_lengths.tolist(), strict=True
        ):
            sequence = sequences[index]
            start = end
            end = start + len(sequence) - shared_length
            tokens[start:end] = sequence[shared_length:]
            positions[start:end] = np.arange(shared_length, len(sequence))
            lengths[start:end] = len(sequence)
            path = np.concatenate([path[:shared_length], np.arange(start, end)])
            visible_until[path] = end
            paths[index] = path
        packed = cls(tokens, positions, visible_until, lengths)
        return packed, [paths[index] for index in range(len(sequences))]

    def __len__(self) -> int:
        return len(self.tokens)

    def pad(self, token_count: int) -> "PackedBatch":
        """Extend the batch to `token_count` tokens, with sequences of one token each."""
        ends = np.arange(len(self), token_count) + 1
        return PackedBatch(
            np.concatenate([self.tokens, np.zeros_like(ends)]),
            np.concatenate([self.positions, np.zeros_like(ends)]),
            np.concatenate([self.visible_until, ends]),
            np.concatenate([self.lengths, np.ones_like(ends)]),
        )

    def list_branches(self) -> list[Branch]:
        """Partition the tokens into branches, in order."""
        starts = np.flatnonzero(np.diff(self.positions, prepend=-2) != 1).tolist()
        branches = []
        path = np.empty(0, np.int64)
        for start, stop in pairwise([*starts, len(self)]):
            path = np.concatenate([path[: self.positions[start]], np.arange(start, stop)])
            branches.append(Branch(stop - start, path))
        return branches

    def build_attention_mask(
        self, query_indices: np.ndarray, key_indices: np.ndarray, window: int | None
    ) -> np.ndarray:
        """Return a boolean array (queries, keys) that is true where a query attends to a key."""
        queries = query_indices[:, None]
        keys = key_indices[None, :]
        visible = (keys <= queries) & (queries < self.visible_until[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        return visible


class PrefixOrder:
    """Sequences in lexicographic order, in which those with a common prefix are adjacent.

    A sequence longer than `longrope_threshold` shares no prefix with one that is not, because
    their tokens use different RoPE frequencies.

    Attributes:
        order: The original index of each sorted sequence.
        lengths: The length of each sorted sequence.
        shared_lengths: The prefix length that each sorted sequence shares with its predecessor.
    """

    def __init__(
        self, sequences: Sequence[np.ndarray], longrope_threshold: int | None = None
    ) -> None:
        threshold = longrope_threshold or np.inf
        # Big-endian bytes compare in the same order as the token IDs.
        sort_keys = [
            (len(sequence) > threshold, np.asarray(sequence, ">u4").tobytes())
            for sequence in sequences
        ]
        self.order = sorted(range(len(sequences)), key=sort_keys.__getitem__)
        sorted_sequences = [sequences[index] for index in self.order]
        self.lengths = np.array([len(sequence) for sequence in sorted_sequences])
        self.shared_lengths = np.zeros_like(self.lengths)
        for index, (previous, current) in enumerate(pairwise(sorted_sequences), 1):
            if (len(previous) > threshold) == (len(current) > threshold):
                length = min(len(previous), len(current))
                differs = previous[:length] != current[:length]
                first_difference = differs.tobytes().find(1)
                self.shared_lengths[index] = length if first_difference < 0 else first_difference

    def count_tokens(self, indices: Sequence[int]) -> int:
        """Count the tokens in the prefix tree of a subset, given by ascending sorted indices."""
        if len(indices) < 2:
            return int(self.lengths[list(indices)].sum())
        subset = np.array(indices)
        shared_lengths = np.minimum.reduceat(self.shared_lengths[: subset[-1] + 1], subset[:-1] + 1)
        return int(self.lengths[subset].sum() - shared_lengths.sum())


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. A CUDA copy uses pinned memory, so it does not block the host."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor
