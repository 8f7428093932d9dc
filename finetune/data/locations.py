"""Resolution of a data entry, such as `chats/*.jsonl:2`, to files and a weight."""

import glob
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product, takewhile
from pathlib import Path

from finetune.core import hub
from finetune.core.console import format_names
from finetune.core.errors import UserError
from finetune.data.file_readers import get_file_format
from finetune.data.file_selection import (
    FileSelector,
    SelectionRules,
    SkippedFile,
    has_data_file_name,
)

# owner/name[/subset][@revision][:split]
_HUB_DATASET_PATTERN = re.compile(
    r"(?:hf://)?(\w[\w.-]*/[\w.-]+)(?:/([\w.-]+))?(?:@([\w./-]+))?(?::(\w+))?"
)
_GLOB_PATTERN = re.compile(r"[*?[]")
_MAX_COMMAS_IN_PATH = 4
_DEFAULT_RULES = SelectionRules()


@dataclass(frozen=True)
class DataLocation:
    """A resolved data entry. `name` is its path, glob pattern or Hub id, without the weight."""

    name: str
    weight: float | None
    files: list[Path]
    is_local: bool
    skipped: list[SkippedFile] = field(default_factory=list)

    @property
    def root(self) -> Path:
        """The directory that summaries name the files relative to."""
        paths = [*self.files, *(file.path for file in self.skipped)]
        return Path(os.path.commonpath([path.parent for path in paths]))

    @property
    def absolute_entry(self) -> str:
        """The config entry in a form that does not depend on the working directory."""
        name = str(Path(self.name).expanduser().absolute()) if self.is_local else self.name
        return name if self.weight is None else f"{name}:{self.weight}"

    def describe_skipped_files(self) -> list[str]:
        """Return one line for each reason, such as `test.jsonl (test split)`."""
        if not self.skipped:
            return []
        root = self.root
        names_by_reason: dict[str, list[str]] = {}
        for path, reason in self.skipped:
            names_by_reason.setdefault(reason, []).append(str(path.relative_to(root)))
        return [f"{format_names(names)} ({reason})" for reason, names in names_by_reason.items()]


def rejoin_entries(entries: Sequence[str]) -> list[str]:
    """Undo the config's split at a comma that is part of an existing path, as in `a, b.csv`."""
    joined_entries = []
    start = 0
    while start < len(entries):
        entry, part_count = _find_joined_path(entries[start : start + _MAX_COMMAS_IN_PATH + 1])
        joined_entries.append(entry)
        start += part_count
    return joined_entries


def resolve_location(
    entry: str, config_key: str, rules: SelectionRules = _DEFAULT_RULES
) -> DataLocation:
    """Resolve a file, directory, glob pattern or Hub dataset, with an optional `:weight` suffix.

    A Hub dataset is downloaded. `config_key` names the entry in error messages.
    """
    name, weight = _split_weight(entry, config_key)
    path = Path(name).expanduser()
    if path.is_file():
        return DataLocation(name, weight, [path], is_local=True)
    directory, split = _split_directory_name(path)
    hub_match = _HUB_DATASET_PATTERN.fullmatch(name)
    if directory.is_dir():
        selector = FileSelector(directory, rules)
        selector.select_directory(split)
    elif _GLOB_PATTERN.search(name):
        root = Path(*takewhile(lambda part: not _GLOB_PATTERN.search(part), path.parts))
        selector = FileSelector(root, rules)
        selector.select_matches(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    elif hub_match and not get_file_format(name) and not path.parent.is_dir():
        repo, subset, revision, split = hub_match.groups()
        split = split or "train"
        files = hub.fetch_dataset_files(repo, subset, revision, split, has_data_file_name)
        return DataLocation(name, weight, files, is_local=False)
    else:
        raise UserError(
            f"{config_key}: {name} does not exist (the working directory is {Path.cwd()})"
        )
    location = DataLocation(name, weight, selector.files, True, selector.skipped)
    if not location.files:
        message = f"{config_key}: {name} contains no data files"
        if location.skipped:
            skipped = "; ".join(location.describe_skipped_files())
            message += f" for this key. Skipped: {skipped}. A file that is named directly is read."
        raise UserError(message)
    return location


def _split_directory_name(path: Path) -> tuple[Path, str | None]:
    """Return the directory and the split of `DIRECTORY:SPLIT`, or `path` itself and None."""
    match = re.fullmatch(r"(.+):(\w+)", str(path))
    return (Path(match[1]), match[2]) if match and not path.exists() else (path, None)


def is_local_entry(entry: str) -> bool:
    """Return whether `entry`, without its weight and its split, matches a local path."""
    name = os.path.expanduser(entry)  # noqa: PTH111
    candidates = (name, re.sub(r"(:[\w.+-]+){1,2}$", "", name))
    return any(
        os.path.exists(candidate) or any(glob.iglob(candidate, recursive=True))  # noqa: PTH110, PTH207
        for candidate in candidates
    )


def _find_joined_path(parts: Sequence[str]) -> tuple[str, int]:
    """Return the first entry of `parts`, and the number of parts that it consists of."""
    for part_count in range(len(parts), 1, -1):
        if all(map(is_local_entry, parts[:part_count])):
            break
        for separators in product((",", ", "), repeat=part_count - 1):
            entry = parts[0] + "".join(map(str.__add__, separators, parts[1:]))
            if is_local_entry(entry):
                return entry, part_count
    return parts[0], 1


def _split_weight(entry: str, config_key: str) -> tuple[str, float | None]:
    name, separator, suffix = entry.rpartition(":")
    if not separator or Path(entry).expanduser().exists():
        return entry, None
    try:
        weight = float(suffix)
    except ValueError:
        return entry, None
    if not 0 < weight < math.inf:
        raise UserError(
            f"{config_key}: the weight in {entry} must be a finite number above 0, got {suffix}"
        )
    return name.strip(), weight
