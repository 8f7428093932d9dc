"""Selection of the samples of each training step.

Released checkpoints resume on the order that this module produces, so it must not change.
"""

import hashlib
import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from finetune.core.cache import get_cached_directory, hash_file, hash_json
from finetune.core.errors import UserError
from finetune.data import packing
from finetune.data.samples import Sample, SampleCollection

# Packing this many samples takes about 0.1 s, so the packing of a larger epoch is cached on disk.
_MIN_SAMPLES_TO_CACHE = 100_000
_MAX_SAMPLES_PER_EPOCH = 10**8


@dataclass(frozen=True)
class SourceSampling:
    """The sampling options of one training source. `weight` is None if the config gives none."""

    weight: float | None
    shuffle: bool


def count_samples_per_epoch(samples: SampleCollection, sources: list[SourceSampling]) -> np.ndarray:
    """Return how many samples an epoch draws from each source, with shape (len(sources),).

    Without weights, an epoch draws every sample once. With weights, the counts are proportional
    to the weights, and just large enough to cover every source once.
    """
    source_sizes = np.bincount(samples.index["source"], minlength=len(sources))
    if all(source.weight is None for source in sources):
        return source_sizes
    weights = np.array([source.weight or 1.0 for source in sources])
    sample_counts = np.maximum(np.rint(weights * (source_sizes / weights).max()), source_sizes)
    if sample_counts.sum() > max(_MAX_SAMPLES_PER_EPOCH, 10 * len(samples)):
        raise UserError(
            f"with the data weights {weights.tolist()}, an epoch would draw "
            f"{sample_counts.sum():.3g} samples, because it covers every source at least once. "
            "Reduce the ratio between the weights."
        )
    return sample_counts.astype(np.int64)


class BatchSampler:
    """Maps a step to its samples. Steps are numbered from 1, and epochs from 0.

    The result depends only on the constructor's arguments and the step. It does not depend on
    the world size or on earlier calls, so resuming needs no sampler state.
    """

    def __init__(
        self,
        samples: SampleCollection,
        sources: list[SourceSampling],
        seq_len: int,
        rows_per_step: int,
        seed: int,
    ) -> None:
        self.samples = samples
        self.sources = sources
        self.seq_len = seq_len
        self.rows_per_step = rows_per_step
        self.seed = seed
        self.samples_per_epoch = count_samples_per_epoch(samples, sources)
        self._indices_by_source = [
            np.flatnonzero(samples.index["source"] == source_index)
            for source_index in range(len(sources))
        ]
        self._get_packed_epoch = lru_cache(maxsize=2)(self._pack_epoch)
        # Entry `n` is the number of steps in the first `n` epochs. It is extended on demand.
        self._epoch_boundaries = [0]

    def count_steps(self, epochs: float, max_steps: float = math.inf) -> int:
        """Return the number of steps in `epochs` epochs, rounded up and limited to `max_steps`."""
        epoch_count = math.ceil(epochs)
        while len(self._epoch_boundaries) <= epoch_count and self._epoch_boundaries[-1] < max_steps:
            self._append_epoch_boundary()
        if len(self._epoch_boundaries) <= epoch_count:
            return int(max_steps)
        start_step, end_step = self._epoch_boundaries[epoch_count - 1 : epoch_count + 1]
        last_epoch_fraction = epochs - epoch_count + 1
        last_epoch_steps = math.ceil(round(last_epoch_fraction * (end_step - start_step), 6))
        return int(min(start_step + max(last_epoch_steps, 1), max_steps))

    def count_epochs(self, step: int) -> float:
        """Return the fractional number of epochs that are complete after `step`."""
        epoch = self._find_epoch(step)
        start_step, end_step = self._epoch_boundaries[epoch : epoch + 2]
        return epoch + (step - start_step) / (end_step - start_step)

    def get_samples(self, step: int) -> list[Sample]:
        """Return the samples of `step` for all ranks. An epoch's last step may have fewer rows."""
        epoch = self._find_epoch(step)
        sample_indices, row_starts = self._get_packed_epoch(epoch)
        start_row = (step - self._epoch_boundaries[epoch] - 1) * self.rows_per_step
        end_row = min(start_row + self.rows_per_step, len(row_starts) - 1)
        step_indices = sample_indices[row_starts[start_row] : row_starts[end_row]]
        return [self.samples[index] for index in step_indices]

    def _find_epoch(self, step: int) -> int:
        while self._epoch_boundaries[-1] < max(step, 1):
            self._append_epoch_boundary()
        return max(bisect_left(self._epoch_boundaries, step) - 1, 0)

    def _append_epoch_boundary(self) -> None:
        _, row_starts = self._get_packed_epoch(len(self._epoch_boundaries) - 1)
        step_count = math.ceil((len(row_starts) - 1) / self.rows_per_step)
        self._epoch_boundaries.append(self._epoch_boundaries[-1] + step_count)

    def _pack_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the epoch's sample indices in training order, and each row's start in them."""
        sample_indices = self._draw_epoch_indices(epoch)
        lengths = self.samples.lengths[sample_indices]
        keep_order = not all(source.shuffle for source in self.sources)
        if len(sample_indices) < _MIN_SAMPLES_TO_CACHE:
            order, row_starts = packing.pack_samples(lengths, self.seq_len, keep_order)
        else:
            order, row_starts = _get_cached_packing(lengths, self.seq_len, keep_order)
        return sample_indices[order], row_starts

    def _draw_epoch_indices(self, epoch: int) -> np.ndarray:
        indices_by_source = [
            self._draw_source_indices(source_index, epoch)
            for source_index in range(len(self.sources))
        ]
        sample_indices = np.concatenate(indices_by_source)
        if not any(source.weight or source.shuffle for source in self.sources):
            return sample_indices
        # Interleave evenly, so that any range of steps has the sources in the epoch's proportions.
        relative_positions = np.concatenate(
            [(np.arange(len(indices)) + 0.5) / len(indices) for indices in indices_by_source]
        )
        return sample_indices[np.argsort(relative_positions, kind="stable")]

    def _draw_source_indices(self, source_index: int, epoch: int) -> np.ndarray:
        """Slice the source's sequence of passes. A pass may continue across an epoch boundary."""
        indices = self._indices_by_source[source_index]
        sample_count = int(self.samples_per_epoch[source_index])
        first_pass, offset = divmod(epoch * sample_count, len(indices))
        pass_count = math.ceil((offset + sample_count) / len(indices))
        passes = []
        for pass_index in range(first_pass, first_pass + pass_count):
            if self.sources[source_index].shuffle:
                # RandomState's output is stable across NumPy versions, and a Generator's is not.
                rng = np.random.RandomState([self.seed, source_index, pass_index])
                passes.append(rng.permutation(indices))
            else:
                passes.append(indices)
        return np.concatenate(passes)[offset : offset + sample_count]


def _get_cached_packing(
    lengths: np.ndarray, seq_len: int, keep_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `pack_samples` from the disk cache, computing it on a miss."""

    def write_packing(directory: Path) -> None:
        order, row_starts = packing.pack_samples(lengths, seq_len, keep_order)
        np.savez(directory / "rows.npz", order, row_starts)

    code_hash = hash_file(Path(packing.__file__))
    key = hash_json(hashlib.sha256(lengths.data).hexdigest(), seq_len, keep_order, code_hash)
    with np.load(get_cached_directory("rows", key, write_packing) / "rows.npz") as arrays:
        return arrays["arr_0"], arrays["arr_1"]
