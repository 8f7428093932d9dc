"""What a user should know about a dataset that is valid. `check` and `train` both print it."""

from pathlib import Path

import numpy as np

from finetune.core.cache import get_cached_file_hash
from finetune.core.console import format_count, format_names
from finetune.data.dataset import EVAL_KEYS, Dataset
from finetune.data.file_selection import EVAL_DATA_REASON
from finetune.data.samples import SampleCollection
from model.formats.json_file import Json

_OMITTED_COUNTS = {
    "excluded_rows": "rows that the data marks as not to be trained",
    "later_turns": "messages after a chat's last trained turn",
    "title_lines": "title lines",
}
# Maps the prefix of a key of `Dataset.counts` to its label, its description and its JSON key.
_ROW_COUNTS = {
    "unused_field:": ("unused", "fields", "unused_fields"),
    "unused_template_argument:": (
        "unused",
        "variables that the chat template does not read",
        "unused_template_arguments",
    ),
    "control_spelling:": (
        "spelled",
        "control tokens that are encoded as text",
        "control_spellings",
    ),
    "template_argument:": ("template", "rendered with", "template_arguments"),
    "template_drops:": ("template", "omits", "template_omissions"),
}
_ACTION_LABELS = {"skip": "skipped", "truncate": "truncated"}
_MAX_LISTED_NAMES = 20
_MAX_NAME_LENGTH = 100


class DataFindings:
    """The files, rows and fields of `dataset` that are unused, repeated or easily misread.

    Attributes:
        duplicate_rows: The training rows that equal an earlier training row.
        leaked_rows: The eval rows that are also training rows.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        train_rows = _select_one_sample_per_row(dataset.train)
        eval_rows = _select_one_sample_per_row(dataset.eval)
        train_hashes = train_rows.index["row_hash"]
        _, first_indices = np.unique(train_hashes, return_index=True)
        is_duplicate = np.ones(len(train_rows), bool)
        is_duplicate[first_indices] = False
        self.duplicate_rows = train_rows.select(is_duplicate)
        self.leaked_rows = eval_rows.select(np.isin(eval_rows.index["row_hash"], train_hashes))

    def describe(self) -> list[tuple[str, str]]:
        """Return the rows of a summary table, each a label and a text."""
        dataset = self._dataset
        rows = self._describe_files()
        if row_count := self._count_held_out_rows():
            rows.append(("left out", f"eval rows among the training files: {row_count:,}"))
        for key, description in _OMITTED_COUNTS.items():
            if dataset.counts[key]:
                rows.append(("left out", f"{description}: {dataset.counts[key]:,}"))
        for prefix, (label, description, _) in _ROW_COUNTS.items():
            if row_counts := self._get_row_counts(prefix):
                rows.append((label, f"{description}: {_format_row_counts(row_counts)}"))
        for issue in dataset.issues:
            if issue.action in _ACTION_LABELS:
                rows.append((_ACTION_LABELS[issue.action], issue.format_message()))
        for label, samples, description in (
            ("repeated", self.duplicate_rows, "the same as an earlier one"),
            ("leaked", self.leaked_rows, "in both the eval and the training data"),
        ):
            if len(samples):
                count = format_count(len(samples), "row")
                rows.append((label, f"{count} {description}, such as {samples[0].origin}"))
        return rows

    def to_json(self) -> Json:
        """Return the findings as fields of `check --json`, with complete lists."""
        sources = self._dataset.sources
        return {
            "files": [
                {"key": f"data.{source.key}", "file": str(file.path), "rows": file.counts["rows"]}
                for source in sources
                for file in source.files
            ],
            "skipped_files": [
                {"key": f"data.{source.key}", "file": str(path), "reason": reason}
                for source in sources
                for path, reason in source.location.skipped
            ],
            "duplicates": len(self.duplicate_rows),
            "eval_rows_in_training": len(self.leaked_rows),
            "eval_rows_held_out": self._count_held_out_rows(),
            "excluded_rows": self._dataset.counts["excluded_rows"],
            **{key: self._get_row_counts(prefix) for prefix, (_, _, key) in _ROW_COUNTS.items()},
        }

    def _get_row_counts(self, prefix: str) -> dict[str, int]:
        return {
            key.removeprefix(prefix): count
            for key, count in self._dataset.counts.most_common()
            if key.startswith(prefix)
        }

    def _describe_files(self) -> list[tuple[str, str]]:
        rows = []
        for source in self._dataset.sources:
            location = source.location
            if location.files == [Path(location.name).expanduser()]:
                continue
            root = location.root
            names = [str(path.relative_to(root)) for path in location.files]
            purpose = "eval" if source.key in EVAL_KEYS else "training"
            rows.append(("files", f"{location.name}, for {purpose}: {format_names(names)}"))
            rows += [("", f"skipped {text}") for text in location.describe_skipped_files()]
        return rows

    def _count_held_out_rows(self) -> int:
        """Count the rows of the eval files that a training directory or pattern also contains."""
        sources = self._dataset.sources
        skipped_hashes = {
            get_cached_file_hash(path)
            for source in sources
            for path, reason in source.location.skipped
            if reason == EVAL_DATA_REASON
        }
        eval_files = [
            file for source in sources if source.key in EVAL_KEYS for file in source.files
        ]
        return sum(
            file.counts["rows"]
            for file in eval_files
            if skipped_hashes and get_cached_file_hash(file.path) in skipped_hashes
        )


def _format_row_counts(counts: dict[str, int]) -> str:
    items = [
        f"`{name[:_MAX_NAME_LENGTH]}` ({format_count(count, 'row')})"
        for name, count in counts.items()
    ]
    return format_names(items, _MAX_LISTED_NAMES)


def _select_one_sample_per_row(samples: SampleCollection) -> SampleCollection:
    """Select the first sample of each data row. A row can produce several samples."""
    row_keys = (samples.index["file"].astype(np.int64) << 40) | samples.index["row"]
    _, first_indices = np.unique(row_keys, return_index=True)
    return samples.select(first_indices)
