"""Inference of the config's `data` section from the first rows of a data file."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from finetune.core.errors import UserError
from finetune.data.column_inference import infer_columns, infer_prompt_paths
from finetune.data.field_audit import UnknownFlagError, is_positive_flag_name
from finetune.data.file_readers import HeaderPredicate, read_records
from finetune.data.file_selection import SelectionRules
from finetune.data.locations import DataLocation, resolve_location
from finetune.data.messages import Chat
from finetune.data.row_fields import InvalidRowError, normalize_fields, parse_flag, parse_json_text
from finetune.data.row_parser import RowParser
from finetune.data.tokenization.text_chunks import TextChunk
from model.formats.json_file import Json

_SAMPLE_ROWS = 2000
_COLUMN_NAME_PATTERN = re.compile(r"[^;\t|]{1,60}")


@dataclass
class InferredData:
    """How to read a data entry.

    Attributes:
        options: Keys of the `data` section, which are also arguments of `RowParser`.
        needs_rich_template: Whether a chat has tools or reasoning, which some templates drop.
        has_eval_split: Whether the entry is a directory with a validation or test split.
    """

    is_chat_source: bool = True
    options: Json = field(default_factory=dict)
    needs_rich_template: bool = False
    has_eval_split: bool = False


def infer_data_config(entry: str) -> InferredData:
    """Return the settings under which most sample rows of `entry` parse, or raise UserError."""
    location = _resolve_training_files(entry)
    samples = []
    errors = []
    header_tests: list[Callable[[list[str]], bool]] = [RowParser(is_chat_source=True).is_header]
    header_tests += [partial(_has_column_names, min_count=count) for count in (2, 3)]
    for is_header in header_tests:
        try:
            samples.append(_read_sample(location, is_header))
        except UserError as error:
            errors.append(error)
    # A title line that is mistaken for the header gives fewer columns.
    for values in sorted(samples, key=_count_columns, reverse=True):
        if inferred := _infer_from_sample(values):
            inferred.has_eval_split = _has_eval_split(entry, location, inferred.is_chat_source)
            return inferred
    if errors:
        raise errors[0]
    raise UserError(
        f"no column mapping reads most rows of {entry}. `finetune check` shows the cause; "
        "then correct the rows or set data.columns."
    )


def _count_columns(values: list[Any]) -> int:
    return len(values[0]) if values and isinstance(values[0], dict) else 0


def _resolve_training_files(entry: str) -> DataLocation:
    try:
        return resolve_location(entry, "--data", SelectionRules(is_chat_source=True))
    except UserError:
        return resolve_location(entry, "--data", SelectionRules(is_chat_source=False))


def _has_eval_split(entry: str, location: DataLocation, is_chat_source: bool) -> bool:
    if not location.skipped:
        return False
    with suppress(UserError):
        rules = SelectionRules(is_chat_source=is_chat_source, is_eval=True)
        return set(resolve_location(entry, "--data", rules).files).isdisjoint(location.files)
    return False


def _has_column_names(names: list[str], min_count: int) -> bool:
    """Distinguish a header from a title line. Only an index column may have no name."""
    return len(names) >= min_count and all(map(_COLUMN_NAME_PATTERN.fullmatch, names[1:]))


def _read_sample(location: DataLocation, is_header: HeaderPredicate) -> list[Any]:
    rows_per_file = max(_SAMPLE_ROWS // len(location.files), 1)
    records = chain.from_iterable(
        islice(read_records(path, is_header), rows_per_file)
        for path in location.files[:_SAMPLE_ROWS]
    )
    return [record.value for record in records if isinstance(record.value, str | dict | TextChunk)]


def _infer_from_sample(values: list[Any]) -> InferredData | None:
    if any(isinstance(value, TextChunk) for value in values):
        return InferredData(is_chat_source=False)
    rows = []
    for value in values:
        with suppress(InvalidRowError):
            rows.append(normalize_fields(parse_json_text(value, "the line"), "the row"))
    for candidate in _iterate_candidates(rows) if rows else ():
        if 2 * _fit_candidate(candidate, rows) >= len(rows):
            return candidate
    return None


def _iterate_candidates(rows: list[Json]) -> Iterator[InferredData]:
    """Yield the standard chat schemas, the inferred mapping, and then plain text."""
    yield InferredData()
    columns = infer_columns(rows)
    if "prompt" in columns:
        paths = infer_prompt_paths(rows, columns)
        # The parser itself appends `input` or `context`.
        other_paths = set(paths) - {columns["prompt"], "input", "context"}
        if other_paths and not any(re.search(r'[{}"\n]', path) for path in paths):
            lines = (f"{path.replace('_', ' ').capitalize()}: {{{path}}}" for path in paths)
            other_columns = {role: path for role, path in columns.items() if role != "prompt"}
            yield InferredData(
                True, {"columns": other_columns, "prompt_template": "\n".join(lines)}
            )
    if columns and "text" not in columns:
        yield InferredData(True, {"columns": columns})
    elif columns:
        yield InferredData(is_chat_source=False)
        yield InferredData(False, {"columns": columns})


def _fit_candidate(candidate: InferredData, rows: list[Json]) -> int:
    """Add the options that the unknown flags of `rows` need, and count the rows that match."""
    parser = RowParser(candidate.is_chat_source, **candidate.options)
    matching_count = 0
    for row in rows:
        while True:
            try:
                parsed_row = parser.parse(row)
            except UnknownFlagError as error:
                if _resolve_flag(candidate.options, error, rows):
                    parser = RowParser(candidate.is_chat_source, **candidate.options)
                    continue
                matching_count += 1  # The schema matches, and the user must decide.
            except InvalidRowError:
                pass
            else:
                matching_count += 1
                if isinstance(parsed_row, Chat):
                    candidate.needs_rich_template |= parsed_row.uses_tools or any(
                        "reasoning_content" in message for message in parsed_row.messages
                    )
            break
    return matching_count


def _resolve_flag(options: Json, error: UnknownFlagError, rows: list[Json]) -> bool:
    """Map a flag to `weight` or ignore it, if its meaning is evident. Return whether it was."""
    path = error.field_path
    columns = options.get("columns", {})
    ignored_paths = options.get("ignore_fields", ())
    if path in ignored_paths or path == columns.get("weight"):
        return False
    try:
        for row in rows:
            parse_flag(row.get(path) or 0, path)
        is_binary = True
    except InvalidRowError:
        is_binary = False
    # In a table with its own column names, these are a class index and a measurement.
    is_table = "response" in columns
    is_class = path == "label" and (is_table or not is_binary)
    is_measurement = path == "weight" and is_table
    if error.is_probably_metadata or is_class or is_measurement:
        options["ignore_fields"] = (*ignored_paths, path)
        return True
    if is_binary and is_positive_flag_name(path) and "weight" not in columns:
        options["columns"] = columns | {"weight": path}
        return True
    return False
