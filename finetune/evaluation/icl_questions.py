"""Reads and validates the rows of an in-context task."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.core.config.sections import TaskArgs
from finetune.core.errors import UserError
from finetune.data.file_readers import NonDataLine, read_records
from finetune.data.row_fields import (
    InvalidRowError,
    normalize_fields,
    parse_json_text,
    require_text,
)
from finetune.data.samples import format_row_location
from model.formats.json_file import Json


@dataclass(frozen=True)
class Question:
    """One row of a task, as text. All task types share this representation."""

    # The file and the line or row number, for error messages.
    location: str
    # One (context, continuation) pair per option.
    options: list[tuple[str, str]]
    # The index of the correct option.
    gold_index: int
    # The accepted answers of a generation task. It is empty for the other task types.
    answers: list[str]


def read_questions(args: TaskArgs) -> list[Question]:
    """Read `args.dataset_uri`. Raises `UserError` for an invalid row or too few rows."""
    path = Path(args.dataset_uri).expanduser()
    if not path.is_file():
        raise UserError(
            f"icl_tasks entry {args.label}: dataset_uri={path} does not exist or is not a file. "
            "Set it to the path of a local file."
        )
    questions: list[Question] = []
    for line_number, value, _ in read_records(path, _is_header):
        location = format_row_location(path, len(questions) + 1, line_number)
        try:
            if isinstance(value, InvalidRowError):
                raise value
            if not isinstance(value, NonDataLine):
                row = normalize_fields(parse_json_text(value, "the line"), "the row")
                questions.append(_parse_question(row, args, location))
        except KeyError as missing_field:
            raise UserError(
                f"{location}: a {args.icl_task_type} row requires the field {missing_field}."
            ) from None
        except InvalidRowError as error:
            raise UserError(f"{location}: {error}") from None
    max_shot_count = max(args.num_fewshot, default=0)
    if len(questions) <= max_shot_count:
        raise UserError(
            f"icl_tasks entry {args.label}: {path} has too few rows for "
            f"num_fewshot={max_shot_count}: expected at least {max_shot_count + 1}, got "
            f"{len(questions)}. Add rows or decrease num_fewshot."
        )
    return questions


def _is_header(columns: Container[str]) -> bool:
    return "context" in columns or "gold" in columns


def _parse_question(row: Json, args: TaskArgs, location: str) -> Question:
    """Raises `KeyError` for a missing field, and `InvalidRowError` for an invalid value."""
    if args.icl_task_type == "language_modeling":
        option = (_get_text(row, "context"), _get_text(row, "continuation"))
        return Question(location, [option], gold_index=0, answers=[])
    if args.icl_task_type == "multiple_choice":
        choices = _get_text_list(row, "choices")
        options = [(_get_text(row, "query"), choice) for choice in choices]
    elif args.icl_task_type == "schema":
        contexts = _get_text_list(row, "context_options")
        options = [(context, _get_text(row, "continuation")) for context in contexts]
    else:
        return _parse_generation_question(row, args.cot_delimiter, location)
    if str(row["gold"]) not in map(str, range(len(options))):
        raise InvalidRowError(
            f"`gold` must be an index from 0 to {len(options) - 1}", f"got {row['gold']!r}"
        )
    return Question(location, options, gold_index=int(row["gold"]), answers=[])


def _parse_generation_question(row: Json, cot_delimiter: str, location: str) -> Question:
    """The continuation includes the row's chain of thought only if `cot_delimiter` is set."""
    reasoning = _get_text(row, "chain_of_thought") if row.get("chain_of_thought") else ""
    answer = _get_text(row, "answer")
    aliases = _get_text_list(row, "aliases") if row.get("aliases") else []
    continuation = reasoning + cot_delimiter + answer if cot_delimiter else answer
    option = (_get_text(row, "context"), continuation)
    return Question(location, [option], gold_index=0, answers=[answer, *aliases])


def _get_text(row: Json, field: str) -> str:
    return _require_utf8_text(row[field], f"`{field}`")


def _get_text_list(row: Json, field: str) -> list[str]:
    values = parse_json_text(row[field], f"`{field}`")
    if not isinstance(values, list):
        raise InvalidRowError(f"`{field}` must be a list", f"got {type(values).__name__}")
    return [_require_utf8_text(value, f"an entry of `{field}`") for value in values]


def _require_utf8_text(value: Any, description: str) -> str:
    text = require_text(value, description)
    # The file readers decode invalid bytes to surrogate code points.
    if any("\ud800" <= character <= "\udfff" for character in set(text)):
        raise InvalidRowError(f"{description} has bytes that are not UTF-8. Save the file as UTF-8")
    return text
