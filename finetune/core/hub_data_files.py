"""Selects the files of a Hub data set's split, by the rules of `datasets.data_files`.

The selection differs from that library's in these ways:

- Files are sorted by name, and a file that matches two patterns is selected once.
- A subset that is not a config of the card is a directory, like the library's `data_dir`.
- Without `data_files` in the card, a nonstandard split name is looked up as a keyword.
- Without a config or a subset, a split that occurs in several directories is an error. The library
  concatenates the directories, which usually hold different subsets.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from finetune.core.console import format_names
from finetune.core.errors import UserError

# An entry of the card's `configs` list. The Hub's website calls it a subset.
type CardConfig = dict[str, Any]
# Maps a split's name to its files' relative paths.
type SplitFiles = dict[str, list[str]]

# The files that hold a card's metadata. Keys in a later file override those in an earlier one.
CARD_FILES = ("README.md", ".huggingface.yaml")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_DEFAULT_SPLIT = "train"
SPLIT_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_KEYWORD_SEPARATOR = "[-._ 0-9]"
# The names that `push_to_hub` writes. Some versions append a hash to the shard count.
_SHARD_NAME = re.compile(r"data/(?P<split>[^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
# These files are selected only by a pattern that ends with their exact name.
_METADATA_FILES = (
    "README.md",
    "config.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
)
# Maps an extension to its format. If extensions are equally frequent, the first one is used.
_FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "json",
    ".json": "json",
    ".csv": "csv",
    ".txt": "text",
    ".tsv": "tsv",
    ".ndjson": "json",
}


def read_card_configs(repo_id: str, card_paths: list[Path]) -> list[CardConfig]:
    """Return the `configs` that the files `card_paths`, a subsequence of `CARD_FILES`, declare."""
    metadata: dict[str, Any] = {}
    for path in card_paths:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if path.suffix == ".md":
            front_matter = _FRONT_MATTER.match(text)
            text = front_matter[1] if front_matter else ""
        try:
            content = yaml.safe_load(text)
        except yaml.YAMLError as error:
            detail = " ".join(str(error).split())
            raise _build_card_error(repo_id, f"{path.name} has invalid YAML ({detail})") from None
        if isinstance(content, dict):
            metadata |= content
    configs = metadata.get("configs") or []
    if not isinstance(configs, list) or not all(
        isinstance(config, dict) and "config_name" in config for config in configs
    ):
        problem = f"`configs` must be a list of entries with a `config_name`, got {configs!r}"
        raise _build_card_error(repo_id, problem)
    return configs


def select_split_files(
    repo_id: str, names: list[str], configs: list[CardConfig], subset: str | None, split: str
) -> list[str]:
    """Return the sorted paths of the files of `split`. Raises `UserError` if there are none.

    `names` are the relative paths of the repo's data files, and `configs` come from its card.
    """
    config = _find_config(repo_id, configs, subset)
    if config is not None:
        directories = [str(config.get("data_dir") or ".")]
    elif subset:
        directories = _find_subset_directories(repo_id, names, configs, subset)
    else:
        directories = ["."]

    selected: set[str] = set()
    available_splits: set[str] = set()
    for directory in map(posixpath.normpath, directories):
        prefix = "" if directory == "." else f"{directory}/"
        relative_names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        if config is not None and config.get("data_files") is not None:
            split_patterns = _parse_data_files(repo_id, config["data_files"])
            available_splits.update(split_patterns)
            files = _resolve_patterns(repo_id, relative_names, split_patterns.get(split, []))
        else:
            split_files = _infer_splits(relative_names, split)
            available_splits.update(split_files)
            files = _select_most_frequent_format(split_files.get(split, []))
        selected.update(prefix + name for name in files)

    if not selected:
        raise UserError(
            f"{repo_id} has no readable data files for the split `{split}`. Its splits: "
            f"{format_names(sorted(available_splits))}. Its data files: "
            f"{format_names(sorted(names))}. Append :SPLIT to select another split."
        )
    if config is None and not subset:
        _reject_multiple_subsets(repo_id, selected, split)
    return sorted(selected)


def _build_card_error(repo_id: str, problem: str) -> UserError:
    return UserError(
        f"the card of {repo_id} is invalid: {problem}. Download the data files, and use their path."
    )


def _find_config(repo_id: str, configs: list[CardConfig], subset: str | None) -> CardConfig | None:
    """Return the config named `subset`, or the default config if `subset` is None."""
    configs_by_name = {str(config["config_name"]): config for config in configs}
    if subset:
        return configs_by_name.get(subset)
    if not configs:
        return None
    defaults = [
        config
        for name, config in configs_by_name.items()
        if len(configs_by_name) == 1 or name == "default" or config.get("default")
    ]
    if len(defaults) != 1:
        raise UserError(
            f"{repo_id} has no single default among its subsets: "
            f"{format_names(sorted(configs_by_name))}. Name a subset, as in {repo_id}/SUBSET."
        )
    return defaults[0]


def _find_subset_directories(
    repo_id: str, names: list[str], configs: list[CardConfig], subset: str
) -> list[str]:
    directories = set()
    for name in names:
        parents = name.split("/")[:-1]
        if subset in parents:
            directories.add("/".join(parents[: parents.index(subset) + 1]))
    if not directories:
        config_names = {str(config["config_name"]) for config in configs}
        raise UserError(
            f"{repo_id} has no subset or directory `{subset}`. Its subsets: "
            f"{format_names(sorted(config_names))}. Its data files: {format_names(sorted(names))}."
        )
    return sorted(directories)


def _parse_data_files(repo_id: str, data_files: Any) -> dict[str, list[str]]:
    """Convert a config's `data_files` to a map from split names to glob patterns."""

    def parse_patterns(value: Any) -> list[str]:
        patterns = value if isinstance(value, list) else [value]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise _build_card_error(
                repo_id,
                "`data_files` must be a path, a list of paths, or a list of entries with `split` "
                f"and `path`, got {data_files!r}",
            )
        return patterns

    if not isinstance(data_files, list) or not all(
        isinstance(entry, dict) and "split" in entry for entry in data_files
    ):
        return {_DEFAULT_SPLIT: parse_patterns(data_files)}
    patterns = {str(entry["split"]): parse_patterns(entry.get("path")) for entry in data_files}
    if len(patterns) != len(data_files):
        raise _build_card_error(repo_id, f"`data_files` repeats a split: {data_files!r}")
    return patterns


def _resolve_patterns(repo_id: str, names: list[str], patterns: list[str]) -> list[str]:
    files = []
    for pattern in patterns:
        matches = _glob_names(names, pattern)
        if not matches and not re.search(r"[*?[]", pattern):
            problem = f"`data_files` lists {pattern}, which is missing or has an unsupported format"
            raise _build_card_error(repo_id, problem)
        files += matches
    return files


def _glob_names(names: list[str], pattern: str) -> list[str]:
    pattern_parts = posixpath.normpath(pattern).split("/")
    matches = []
    for name in names:
        parts = name.split("/")
        if _match_parts(parts, pattern_parts) and not _is_ignored(parts, pattern_parts):
            matches.append(name)
    return matches


def _match_parts(parts: list[str], pattern_parts: list[str]) -> bool:
    """Match a path by components, so that only `**` crosses directories."""
    if not parts or not pattern_parts:
        return not parts and not pattern_parts
    first_pattern, *other_patterns = pattern_parts
    if first_pattern != "**":
        return fnmatchcase(parts[0], first_pattern) and _match_parts(parts[1:], other_patterns)
    if not other_patterns:
        return True
    return any(_match_parts(parts[start:], other_patterns) for start in range(len(parts)))


def _is_ignored(parts: list[str], pattern_parts: list[str]) -> bool:
    """Return whether only a wildcard matched a metadata file, a `.` name or a `__` directory."""

    def count_special_parts(path_parts: list[str]) -> tuple[int, int]:
        hidden_count = sum(part.startswith(".") for part in path_parts)
        return hidden_count, sum(part.startswith("__") for part in path_parts[:-1])

    if parts[-1] in _METADATA_FILES and parts[-1] != pattern_parts[-1]:
        return True
    return count_special_parts(parts) != count_special_parts(pattern_parts)


def _compile_keyword_pattern(keywords: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that finds one of `keywords` as a word of a path component."""
    alternatives = "|".join(map(re.escape, keywords))
    return re.compile(f"(?:^|/|{_KEYWORD_SEPARATOR})(?:{alternatives})(?:$|/|{_KEYWORD_SEPARATOR})")


def _infer_splits(names: list[str], requested_split: str) -> SplitFiles:
    """Assign files to splits by their paths."""
    names = _glob_names(names, "**")
    split_files = (
        _group_shards(names) or _group_by_keyword(names, SPLIT_KEYWORDS) or {_DEFAULT_SPLIT: names}
    )
    if requested_split not in split_files and requested_split not in SPLIT_KEYWORDS:
        split_files |= _group_by_keyword(names, {requested_split: (requested_split,)})
    return split_files


def _group_shards(names: list[str]) -> SplitFiles:
    split_files: SplitFiles = {}
    for name in names:
        if match := _SHARD_NAME.fullmatch(name):
            split_files.setdefault(match["split"], []).append(name)
    return split_files


def _group_by_keyword(names: list[str], split_keywords: dict[str, tuple[str, ...]]) -> SplitFiles:
    """Group by keywords in directory names or, if no directory has one, in file names."""
    for get_searched_text in (posixpath.dirname, posixpath.basename):
        split_files = {}
        for split, keywords in split_keywords.items():
            pattern = _compile_keyword_pattern(keywords)
            if files := [name for name in names if pattern.search(get_searched_text(name))]:
                split_files[split] = files
        if split_files:
            return split_files
    return {}


def _select_most_frequent_format(names: list[str]) -> list[str]:
    """Keep the files of one format, because a repo may hold the same rows in several formats."""
    extensions = {name: PurePosixPath(name.lower()).suffixes for name in names}
    counts = Counter(extension for suffixes in extensions.values() for extension in suffixes)
    most_frequent = max(_FORMATS, key=counts.__getitem__)
    if not counts[most_frequent]:
        return names
    file_format = _FORMATS[most_frequent]
    return [name for name in names if file_format in map(_FORMATS.get, extensions[name])]


def _reject_multiple_subsets(repo_id: str, names: set[str], split: str) -> None:
    """Raise if the directories above the split's keyword differ in more than their digits."""
    pattern = _compile_keyword_pattern(SPLIT_KEYWORDS.get(split, (split,)))
    example_by_directory: dict[str, str] = {}
    for name in sorted(names):
        if match := pattern.search(name):
            directory = posixpath.dirname(name[: match.start() + 1])
            example_by_directory.setdefault(re.sub(r"\d+", "", directory), name)
    if len(example_by_directory) > 1:
        first, second, *_ = example_by_directory.values()
        raise UserError(
            f"{repo_id} has the split `{split}` in several directories, such as {first} and "
            f"{second}. Name a subset, as in {repo_id}/DIRECTORY:{split}, or download the files "
            "and use their path."
        )
