"""The training and evaluation samples of the config's `data` section, and their issues."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune.core.cache import hash_json
from finetune.core.config.sections import DataArgs
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.data.batch_sampler import SourceSampling, count_samples_per_epoch
from finetune.data.file_selection import SelectionRules
from finetune.data.locations import DataLocation, is_local_entry, rejoin_entries, resolve_location
from finetune.data.row_encoder import RowIssue
from finetune.data.row_mapping import list_mapping_errors
from finetune.data.row_parser import RowParser
from finetune.data.samples import SampleCollection, format_row_location
from finetune.data.token_cache import TokenFile
from finetune.data.tokenization import Tokenizer
from model.config import ModelConfig

TRAIN_KEYS = ("instruct_data", "data")
EVAL_KEYS = ("eval_instruct_data", "eval_data")
# `seq_len: auto` selects the first of these lengths that gives an epoch enough steps.
_AUTO_SEQ_LENS = (2048, 1024, 512, 256)
_AUTO_MIN_STEPS_PER_EPOCH = 50
_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True)
class DataSource:
    """One tokenized entry of `data.<key>`."""

    key: str
    location: DataLocation
    files: list[TokenFile]

    @property
    def fingerprint(self) -> str:
        """A hash of the source's tokens. Checkpoints store it, so it must remain stable."""
        return hash_json([file.fingerprint for file in self.files])


@dataclass
class DataIssue:
    """The rows of one file that have the same `cause`.

    `action` is what is done with them: `error`, `skip` or `truncate`.
    """

    file: Path
    cause: str
    action: str
    row_issues: list[RowIssue] = field(default_factory=list)

    def format_message(self, max_rows: int = 9) -> str:
        """Return a message with the cause and the locations of the first `max_rows` rows."""
        first = self.row_issues[0]
        detail = f" ({first.detail})" if first.detail else ""
        text = f"{format_row_location(self.file, first.row, first.line)}{detail}: {self.cause}."
        other_locations = [str(row.line or row.row) for row in self.row_issues[1:max_rows]]
        if not other_locations:
            return text
        if len(self.row_issues) > max_rows:
            other_locations.append("…")
        unit = "line" if first.line else "row"
        return (
            f"{text} The same applies to {unit} {', '.join(other_locations)}: "
            f"{len(self.row_issues):,} rows in total."
        )


class Dataset:
    """Tokenizes every data source, splits off the evaluation set, and applies the length limit.

    Invalid rows do not raise here. They are excluded and recorded in `issues`, so call
    `raise_on_errors` before using the samples. `rows_per_step` is the number of packed rows
    per step, over all ranks. With `requires_mapping`, a mapped field that no row has is an error.

    Attributes:
        sources: The training sources, followed by the evaluation sources.
        source_sampling: The sampling options of each training source.
        train: The training samples.
        eval: The evaluation samples.
        seq_len: `args.seq_len`, with `auto` resolved.
        counts: The sum of `TokenFile.counts` over all files.
    """

    def __init__(
        self,
        args: TrainArgs,
        tokenizer: Tokenizer,
        config: ModelConfig,
        rows_per_step: int,
        requires_mapping: bool = False,
    ) -> None:
        self._requires_mapping = requires_mapping
        self._args = args.data
        self._config = config
        self._requires_eval_samples = not args.no_eval and args.data.eval_fraction > 0
        self._issues: dict[tuple[Path, str], DataIssue] = {}
        self.rows_per_step = rows_per_step
        self.sources = _load_sources(args, tokenizer)
        self.source_sampling = [
            _get_source_sampling(source, args.data)
            for source in self.sources
            if source.key in TRAIN_KEYS
        ]

        samples = SampleCollection.from_token_files([source.files for source in self.sources])
        samples = self._drop_out_of_vocabulary_samples(samples)
        self.counts = sum((file.counts for file in samples.files), Counter())
        for file in samples.files:
            for row_issue in file.row_issues:
                action = args.data.bad_rows if row_issue.is_skippable else "error"
                self._record_row_issue(file.path, row_issue, action)

        train_samples, eval_samples = self._split_train_and_eval(samples)
        if args.seq_len == "auto":
            self.seq_len = self._select_auto_seq_len(train_samples)
            max_length = config.max_positions
        else:
            self.seq_len = args.seq_len
            max_length = args.seq_len
        self.train = self._apply_length_limit(train_samples, max_length)
        eval_samples = self._apply_length_limit(eval_samples, max_length)
        self.eval = eval_samples.select_at_most(args.eval_max_samples, args.seed)
        if args.no_eval:
            self.eval = self.eval.select(np.empty(0, np.int64))

    @property
    def issues(self) -> list[DataIssue]:
        """All invalid, skipped and truncated rows, grouped by file and cause."""
        return list(self._issues.values())

    @property
    def train_counts(self) -> Counter[str]:
        """The sum of `TokenFile.counts` over the training files."""
        train_sources = self.sources[: len(self.source_sampling)]
        return sum((file.counts for source in train_sources for file in source.files), Counter())

    @property
    def source_names(self) -> list[str]:
        """Each source's base name, or its full name if the base names are ambiguous."""
        full_names = [source.location.name for source in self.sources]
        base_names = [Path(name).name for name in full_names]
        return base_names if len(set(base_names)) == len(set(full_names)) else full_names

    @property
    def max_sample_length(self) -> int:
        """The token count of the longest training or evaluation sample."""
        return int(max(self.train.lengths.max(initial=0), self.eval.lengths.max(initial=0)))

    def list_errors(self, training: bool = True) -> list[str]:
        """Return the errors that prevent training, or evaluation if `training` is false."""
        errors = [issue.format_message() for issue in self.issues if issue.action == "error"]
        if errors or not training:
            return errors
        if not self.source_sampling:
            return ["there is no data: set data.instruct_data (chats) or data.data (text)."]
        if self._requires_mapping and (errors := list_mapping_errors(self._args, self.counts)):
            return errors
        sources_in_training = set(np.unique(self.train.index["source"]).tolist())
        for source_index, source in enumerate(self.sources):
            has_eval_rows = source.key in EVAL_KEYS and any(
                len(file.index) for file in source.files
            )
            if source_index not in sources_in_training and not has_eval_rows:
                message = f"data.{source.key}: {source.location.name} has no usable rows"
                if count := sum(file.counts["excluded_rows"] for file in source.files):
                    message += f", because the data marks {count:,} as not to be trained"
                errors.append(f"{message}.")
        if self._requires_eval_samples and not len(self.eval):
            errors.append(
                f"data.eval_fraction={self._args.eval_fraction} selects 0 of "
                f"{len(self.train):,} samples. Increase data.eval_fraction."
            )
        return errors

    def raise_on_errors(self, training: bool = True) -> None:
        """Raise a UserError with the first errors of `list_errors(training)`, if it has any."""
        errors = self.list_errors(training)
        if not errors:
            return
        lines = errors[:_MAX_REPORTED_ERRORS]
        if len(errors) > len(lines):
            lines.append(f"There are {len(errors) - len(lines)} more; `finetune check` lists them.")
        if self._args.bad_rows == "error" and self._can_skip_invalid_rows():
            lines.append("Correct these rows, or set data.bad_rows=skip to train without them.")
        raise UserError("\n".join(lines))

    def get_absolute_args(self) -> DataArgs:
        """Return the `data` section with an absolute path for each local source."""
        entries: dict[str, Any] = {
            key: tuple(
                source.location.absolute_entry for source in self.sources if source.key == key
            )
            for key in {source.key for source in self.sources}
        }
        return replace(self._args, **entries)

    def compute_eval_fingerprint(self) -> str:
        """Hash the evaluation samples. Checkpoints store the result, so it must remain stable."""
        return hash_json(self.eval.index[["row_hash", "length"]].tolist())

    def _can_skip_invalid_rows(self) -> bool:
        """If most rows of a file are invalid, the config probably misreads the others too."""
        files = [file for file in self.train.files if file.row_issues]
        return bool(files) and all(
            2 * len(file.row_issues) <= file.counts["rows"]
            and all(row_issue.is_skippable for row_issue in file.row_issues)
            for file in files
        )

    def _record_row_issue(self, file: Path, row_issue: RowIssue, action: str) -> None:
        issue = self._issues.setdefault(
            (file, row_issue.cause), DataIssue(file, row_issue.cause, action)
        )
        # A chat may have several consecutive samples, but its row is recorded once.
        if not issue.row_issues or issue.row_issues[-1].row != row_issue.row:
            issue.row_issues.append(row_issue)

    def _record_sample_issues(self, samples: SampleCollection, cause: str, action: str) -> None:
        entries = samples.index[["file", "row", "line", "length"]].tolist()
        for file_index, row, line, length in entries:
            row_issue = RowIssue(row, line, cause, f"{length:,} tokens")
            self._record_row_issue(samples.files[file_index].path, row_issue, action)

    def _drop_out_of_vocabulary_samples(self, samples: SampleCollection) -> SampleCollection:
        vocab_size = self._config.vocab_size
        affected_file_indices = [
            index for index, file in enumerate(samples.files) if file.max_token_id >= vocab_size
        ]
        if not affected_file_indices:
            return samples
        is_in_affected_file = np.isin(samples.index["file"], affected_file_indices)
        is_invalid = np.zeros(len(samples), bool)
        for sample_index in np.flatnonzero(is_in_affected_file).tolist():
            is_invalid[sample_index] = samples[sample_index].tokens.max() >= vocab_size
        cause = f"the row has a token id outside the model's vocabulary of {vocab_size:,} tokens"
        self._record_sample_issues(samples.select(is_invalid), cause, self._args.bad_rows)
        return samples.select(~is_invalid)

    def _split_train_and_eval(
        self, samples: SampleCollection
    ) -> tuple[SampleCollection, SampleCollection]:
        is_from_train_source = samples.index["source"] < len(self.source_sampling)
        train_samples = samples.select(is_from_train_source)
        eval_samples = samples.select(~is_from_train_source)
        if self._args.eval_fraction:
            train_samples, held_out_samples = train_samples.split_for_eval(self._args.eval_fraction)
            eval_index = np.concatenate([held_out_samples.index, eval_samples.index])
            eval_samples = replace(eval_samples, index=eval_index)
        return train_samples, eval_samples

    def _select_auto_seq_len(self, samples: SampleCollection) -> int:
        source_count = len(self.source_sampling)
        sample_counts = np.bincount(samples.index["source"], minlength=source_count)
        token_counts = np.bincount(samples.index["source"], samples.lengths, source_count)
        samples_per_epoch = count_samples_per_epoch(samples, self.source_sampling)
        passes_per_epoch = samples_per_epoch / np.maximum(sample_counts, 1)
        tokens_per_epoch = (token_counts * passes_per_epoch).sum()
        max_seq_len = tokens_per_epoch / self.rows_per_step / _AUTO_MIN_STEPS_PER_EPOCH
        candidates = [length for length in _AUTO_SEQ_LENS if length <= max_seq_len]
        seq_len = candidates[0] if candidates else _AUTO_SEQ_LENS[-1]
        return min(seq_len, self._config.max_positions)

    def _apply_length_limit(self, samples: SampleCollection, max_length: int) -> SampleCollection:
        """Split documents at `seq_len`, and apply `data.too_long` to chats above `max_length`."""
        samples = samples.split_documents(self.seq_len)
        is_too_long = samples.lengths > max_length
        if not is_too_long.any():
            return samples
        if max_length == self.seq_len:
            limit = f"seq_len={max_length}"
            remedy = "Increase seq_len, or set data.too_long to skip or truncate"
        else:
            limit = f"the model's context length of {max_length:,}"
            remedy = "Set data.too_long to skip or truncate"
        cause = f"the chat is longer than {limit}"
        action = self._args.too_long
        if action == "error":
            cause = f"{cause}. {remedy}"
        if action != "truncate":
            self._record_sample_issues(samples.select(is_too_long), cause, action)
            return samples.select(~is_too_long)
        truncated = samples.truncate_samples(max_length)
        has_no_targets = truncated.lengths == 0
        self._record_sample_issues(samples.select(is_too_long & ~has_no_targets), cause, "truncate")
        self._record_sample_issues(
            samples.select(has_no_targets), f"the prompt alone fills {limit}", "skip"
        )
        return truncated.select(~has_no_targets)


def _load_sources(args: TrainArgs, tokenizer: Tokenizer) -> list[DataSource]:
    # Resolve every entry first, so that a wrong path is reported before any tokenization.
    eval_locations = _resolve_eval_locations(args)
    eval_files = [path for _, location in eval_locations for path in location.files]
    locations = []
    for key in TRAIN_KEYS:
        rules = SelectionRules(is_chat_source="instruct" in key, eval_files=eval_files)
        for entry in rejoin_entries(getattr(args.data, key)):
            locations.append((key, resolve_location(entry, f"data.{key}", rules)))
    if not args.no_eval:
        locations += eval_locations
    sources = []
    for key, location in locations:
        parser = RowParser.from_args(args.data, is_chat_source="instruct" in key)
        files = [TokenFile(path, parser, tokenizer) for path in location.files]
        sources.append(DataSource(key, location, files))
    return sources


def _resolve_eval_locations(args: TrainArgs) -> list[tuple[str, DataLocation]]:
    """With `no_eval`, resolve only the valid local entries, whose files stay out of training."""
    locations = []
    for key in EVAL_KEYS:
        rules = SelectionRules(is_chat_source="instruct" in key, is_eval=True)
        for entry in rejoin_entries(getattr(args.data, key)):
            if args.no_eval and not is_local_entry(entry):
                continue
            try:
                locations.append((key, resolve_location(entry, f"data.{key}", rules)))
            except UserError:
                if not args.no_eval:
                    raise
    return locations


def _get_source_sampling(source: DataSource, args: DataArgs) -> SourceSampling:
    shuffle = args.shuffle if source.key == "data" else args.instruct.shuffle
    return SourceSampling(source.location.weight, shuffle)
