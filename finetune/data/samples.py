"""Samples, and an indexed collection of them over any number of token files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from finetune.data.row_encoder import INDEX_DTYPE, TARGET_BIT
from finetune.data.token_cache import TokenFile

# A longer document is treated as a corpus: `split_for_eval` holds out its end, not all or none.
_CORPUS_THRESHOLD_TOKENS = 2**15
_COLLECTION_INDEX_DTYPE = np.dtype([*INDEX_DTYPE.descr, ("file", np.int32), ("source", np.int32)])


@dataclass(frozen=True)
class Sample:
    """One token sequence, and the row that it comes from.

    Attributes:
        tokens: Token ids, with shape (length,).
        mask: True where the token is a target, with shape (length,).
        source: The index into `Dataset.sources`.
        row: The row number in `file`, from 1.
        line: The line number in `file`, from 1, or 0 if the format has no lines.
    """

    tokens: np.ndarray
    mask: np.ndarray
    source: int = 0
    file: Path = Path()
    row: int = 0
    line: int = 0

    @classmethod
    def from_continuation(cls, context: list[int], targets: list[int]) -> "Sample":
        """Build the sample `context + targets`, in which only `targets` are trained or scored."""
        tokens = np.array(context + targets)
        return cls(tokens, np.arange(len(tokens)) >= len(context))

    @property
    def origin(self) -> str:
        """The file and the line or row, for messages."""
        return format_row_location(self.file, self.row, self.line)


def select_seeded_subset(total: int, count: int | None, seed: int) -> np.ndarray:
    """Return up to `count` random indices below `total` in ascending order; all if it is None."""
    if count is None or count >= total:
        return np.arange(total)
    return np.sort(np.random.RandomState(seed).permutation(total)[:count])


def format_row_location(file: Path, row: int, line: int) -> str:
    """Return `FILE line N`, or `FILE row N` if `line` is 0."""
    return f"{file} line {line}" if line else f"{file} row {row}"


@dataclass(frozen=True)
class SampleCollection:
    """An immutable sequence of samples, whose tokens are read from the token cache on access.

    `index` is a structured array with one entry per sample. It has the fields of `INDEX_DTYPE`,
    `file` (an index into `files`) and `source` (an index into `Dataset.sources`).
    """

    files: list[TokenFile]
    index: np.ndarray

    @classmethod
    def from_token_files(cls, files_by_source: list[list[TokenFile]]) -> "SampleCollection":
        """Concatenate the samples of all files, in the order given."""
        files = [file for source_files in files_by_source for file in source_files]
        index = np.zeros(sum(len(file.index) for file in files), _COLLECTION_INDEX_DTYPE)
        start = 0
        file_index = 0
        for source_index, source_files in enumerate(files_by_source):
            for file in source_files:
                entries = index[start : start + len(file.index)]
                entries[list(INDEX_DTYPE.names or ())] = file.index
                entries["file"] = file_index
                entries["source"] = source_index
                start += len(file.index)
                file_index += 1
        return cls(files, index)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, sample_index: int) -> Sample:
        entry = self.index[sample_index]
        file = self.files[entry["file"]]
        flagged_tokens = file.read_tokens(entry["start"], entry["length"])
        tokens = (flagged_tokens & ~TARGET_BIT).astype(np.int64)
        mask = flagged_tokens >= TARGET_BIT
        # A segment of a document may start with a flagged token, which nothing here predicts.
        mask[0] = False
        return Sample(
            tokens, mask, int(entry["source"]), file.path, int(entry["row"]), int(entry["line"])
        )

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        """The token count of each sample, with shape (len(self),)."""
        return self.index["length"]

    def select(self, selection: np.ndarray) -> "SampleCollection":
        """Return the samples that `selection`, a boolean mask or an array of indices, selects."""
        return replace(self, index=self.index[selection])

    def select_at_most(self, count: int | None, seed: int) -> "SampleCollection":
        """Return up to `count` random samples in their current order; all if it is None."""
        return self.select(select_seeded_subset(len(self), count, seed))

    def split_documents(self, seq_len: int) -> "SampleCollection":
        """Split each document into segments of at most `seq_len` tokens. Chats are unchanged.

        Segments overlap by one token, so every token but the first is a target exactly once.
        """
        stride = seq_len - 1
        target_counts = self.lengths - 1
        segment_counts = np.where(self.index["document"], (target_counts + stride - 1) // stride, 1)
        if not (segment_counts > 1).any():
            return self
        index = np.repeat(self.index, segment_counts)
        first_segment_indices = np.cumsum(segment_counts) - segment_counts
        segment_numbers = np.arange(len(index)) - np.repeat(first_segment_indices, segment_counts)
        offsets = segment_numbers * stride
        index["start"] += offsets
        is_document = index["document"]
        index["length"][is_document] = np.minimum(index["length"] - offsets, seq_len)[is_document]
        index["targets"][is_document] = index["length"][is_document] - 1
        return replace(self, index=index)

    def truncate_samples(self, max_length: int) -> "SampleCollection":
        """End each longer sample at its last target within `max_length` tokens.

        A sample that has no such target gets length 0, and the caller must remove it.
        """
        index = self.index.copy()
        for sample_index in np.flatnonzero(self.lengths > max_length).tolist():
            target_positions = np.flatnonzero(self[sample_index].mask[:max_length])
            index["length"][sample_index] = target_positions[-1] + 1 if len(target_positions) else 0
            index["targets"][sample_index] = len(target_positions)
        return replace(self, index=index)

    def split_for_eval(self, fraction: float) -> tuple["SampleCollection", "SampleCollection"]:
        """Return the training samples and the evaluation samples, about `fraction` of the data.

        Rows are assigned by `row_hash`, so all copies of a row are in the same split. Of a
        document above `_CORPUS_THRESHOLD_TOKENS`, the last `fraction` of the tokens is held out.
        """
        is_corpus = self.index["document"] & (self.lengths > _CORPUS_THRESHOLD_TOKENS)
        is_eval_row = self.index["row_hash"] / 2**64 < fraction
        train_index = self.index.copy()
        eval_index = self.index.copy()
        suffix_lengths = np.maximum((self.lengths[is_corpus] * fraction).astype(np.int64), 2)
        train_index["length"][is_corpus] -= suffix_lengths
        eval_index["start"][is_corpus] += train_index["length"][is_corpus]
        eval_index["length"][is_corpus] = suffix_lengths
        for index in (train_index, eval_index):
            index["targets"][is_corpus] = index["length"][is_corpus] - 1
        # With an equal hash, the end of a corpus would be reported as a duplicate of its start.
        eval_index["row_hash"][is_corpus] = ~eval_index["row_hash"][is_corpus]
        train_samples = replace(self, index=train_index[is_corpus | ~is_eval_row])
        eval_samples = replace(self, index=eval_index[is_corpus | is_eval_row])
        return train_samples, eval_samples
