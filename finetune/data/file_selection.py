"""The rules that select the data files of a local directory or a glob pattern.

Every candidate is either selected, or skipped with a reason that the run's summary prints.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from finetune.core.cache import get_cached_file_hash
from finetune.core.hub_data_files import SPLIT_KEYWORDS
from finetune.core.run_directory import RunDirectory
from finetune.data.file_readers import DOCUMENT_FORMATS, get_file_format
from model.errors import ModelError
from model.formats.json_file import read_json

# The value of `:SPLIT` that selects the files of every split.
ALL_SPLITS = "all"
EVAL_DATA_REASON = "eval data"
# Files that other programs write next to data, and that have a data file's extension.
_METADATA_PATTERN = re.compile(
    r"(readme|licen[cs]e)\.(md|txt)|(dataset_(infos?|dict)|state|config)\.json"
)
# The start of a line that `check --dump` wrote.
_DUMP_PATTERN = re.compile(rb'\{"source": ".*", "row": \d+, "line": \d+, "to')
_SPLITS_BY_WORD = {
    keyword + suffix: split
    for split, keywords in SPLIT_KEYWORDS.items()
    for keyword in keywords
    for suffix in ("", "s", "set", "data")
} | {"holdout": "test", "heldout": "test"}


class SkippedFile(NamedTuple):
    """A file or an entire subdirectory that is not read. Summaries group them by `reason`."""

    path: Path
    reason: str


@dataclass(frozen=True)
class SelectionRules:
    """What a config entry asks for.

    Attributes:
        is_chat_source: Whether the entry has chats, which a plain text document cannot contain.
        is_eval: Whether the entry is evaluation data.
        eval_files: The files of the evaluation entries, which a training entry must not select.
    """

    is_chat_source: bool = False
    is_eval: bool = False
    eval_files: Collection[Path] = ()


class FileSelector:
    """Partitions the files under `root` into `files` and `skipped`, both sorted by path."""

    def __init__(self, root: Path, rules: SelectionRules) -> None:
        self._root = root
        self._rules = rules
        self._read_shard_names = cache(_read_shard_names)
        self.files: list[Path] = []
        self.skipped: list[SkippedFile] = []

    def select_directory(self, split: str | None) -> None:
        """Select the data files of `split`, or of the entry's default split, at any depth."""
        for directory, subdirectories, names in os.walk(self._root):
            self.files += [Path(directory, name) for name in names]
            for name in list(subdirectories):
                if reason := _get_directory_skip_reason(Path(directory, name)):
                    subdirectories.remove(name)
                    self.skipped.append(SkippedFile(Path(directory, name), reason))
        self._skip_other_files()
        if split != ALL_SPLITS:
            self._skip_held_out_files(self._find_other_splits(split))
        self.skipped.sort()

    def select_matches(self, matches: Iterable[Path]) -> None:
        """Select the data files among a pattern's `matches`, and one split if they have several."""
        self.files = [path for path in matches if not path.is_dir()]
        self._skip_other_files()
        splits = set(map(self._get_split, self.files)) - {None}
        has_several_splits = "train" in splits and len(splits) > 1
        self._skip_held_out_files(self._find_other_splits(None) if has_several_splits else {})
        self.skipped.sort()

    def _skip(self, reasons: Mapping[Path, str | None]) -> None:
        self.skipped += [SkippedFile(path, reason) for path, reason in reasons.items() if reason]
        self.files = sorted(path for path in self.files if not reasons.get(path))

    def _skip_other_files(self) -> None:
        self._skip({path: self._get_file_skip_reason(path) for path in self.files})

    def _get_file_skip_reason(self, path: Path) -> str | None:
        file_format = get_file_format(path.name)
        if path.name.startswith((".", "~$")):
            return "hidden"
        if _METADATA_PATTERN.fullmatch(path.name.lower()):
            return "metadata"
        if not path.is_file():
            return "not a regular file"
        if file_format is None:
            return "unsupported file type"
        if file_format in DOCUMENT_FORMATS and self._rules.is_chat_source:
            return "plain text, not chats"
        shard_names = self._read_shard_names(path.parent)
        if re.fullmatch(r"cache-.*\.arrow", path.name):
            return "cache of the datasets library"
        if shard_names and path.name not in shard_names:
            return "not listed in state.json"
        return "output of check --dump" if is_dump(path) else None

    def _get_split(self, path: Path) -> str | None:
        """Return the split that the outermost component of `path` with a split's name names."""
        parts = path.relative_to(self._root).parts
        is_document = get_file_format(path.name) in DOCUMENT_FORMATS
        if len(parts) > 1 and (self._root / "dataset_dict.json").is_file():
            return _find_split_name(parts[0], is_document=False) or parts[0]
        return next(filter(None, (_find_split_name(part, is_document) for part in parts)), None)

    def _find_other_splits(self, requested: str | None) -> dict[Path, str]:
        """Return the reason to skip each file that is outside the requested or default split."""
        splits = {path: self._get_split(path) for path in self.files}
        named_splits = set(splits.values()) - {None}
        selected: set[str | None]
        if requested:
            selected = {_SPLITS_BY_WORD.get(requested.lower(), requested)}
        elif "train" not in named_splits:
            # The entry `data/test` names the split of the file `data/test/test-00000.parquet`.
            own_split = _find_split_name(self._root.name, is_document=False)
            selected = {None, *named_splits} if self._rules.is_eval else {None, own_split}
        elif self._rules.is_eval:
            selected = {"validation" if "validation" in named_splits else "test"}
        else:
            # Beside a held-out split, a file without a split's name may contain all the splits.
            selected = {"train"} if len(named_splits) > 1 else {"train", None}
        return {
            path: f"{split} split" if split else "in no split"
            for path, split in splits.items()
            if split not in selected
        }

    def _skip_held_out_files(self, other_splits: dict[Path, str]) -> None:
        """Skip `other_splits`, and the evaluation files or their copies unless no file remains."""
        eval_files = self._rules.eval_files
        eval_sizes = {path.stat().st_size for path in eval_files}
        copies = [path for path in self.files if path.stat().st_size in eval_sizes]
        if copies:
            eval_hashes = set(map(get_cached_file_hash, eval_files))
            copies = [path for path in copies if get_cached_file_hash(path) in eval_hashes]
        reasons = other_splits | dict.fromkeys(copies, EVAL_DATA_REASON)
        self._skip(reasons if len(reasons) < len(self.files) else other_splits)


def has_data_file_name(path: Path) -> bool:
    """Return whether `path` has a supported format, and is neither hidden nor metadata."""
    is_hidden = any(part.startswith(".") for part in path.parts)
    is_metadata = _METADATA_PATTERN.fullmatch(path.name.lower())
    return bool(get_file_format(path.name)) and not is_hidden and not is_metadata


def is_dump(path: Path) -> bool:
    """Return whether `check --dump` wrote the file at `path`."""
    with path.open("rb") as file:
        return bool(_DUMP_PATTERN.match(file.read(8192)))


def _get_directory_skip_reason(directory: Path) -> str | None:
    if directory.name.startswith((".", "__")):
        return "hidden"
    if directory.is_symlink():
        return "symbolic link to a directory"
    run_dir = RunDirectory(directory)
    if run_dir.has_generated_args() or (run_dir.logs_directory / "train.log").is_file():
        return "output of a run"
    return None


def _read_shard_names(directory: Path) -> set[str]:
    """Return the data files that `Dataset.save_to_disk` wrote to `directory`, if it wrote any."""
    with suppress(OSError, ModelError, KeyError, TypeError):
        return {entry["filename"] for entry in read_json(directory / "state.json")["_data_files"]}
    return set()


def _find_split_name(name: str, is_document: bool) -> str | None:
    """Return the split that a word of the file or directory name `name` names, if there is one.

    A document's name is usually a title, such as `how-to-test.md`, so only dots separate its words.
    """
    if is_document:
        words = [re.sub(r"[-_ ]*\d+(-of-\d+)?$", "", word) for word in name.lower().split(".")]
    else:
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = [_SPLITS_BY_WORD[word] for word in words if word in _SPLITS_BY_WORD]
    # In `blood_test_train.csv` and `dev_chats_test.csv`, the first keyword is part of the title.
    return splits[-1] if splits else None
