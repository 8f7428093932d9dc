"""Validation and conversion of the JSON values in a data row.

A `description` parameter names the value in error messages, as in "a tool call".
"""

import json
import math
import re
from datetime import date, time
from decimal import Decimal
from typing import Any

from finetune.core.errors import UserError
from model.formats.json_file import Json

MAX_NESTING_DEPTH = 64
_NESTING_ERROR = f"the row is nested more than {MAX_NESTING_DEPTH} levels deep"
_FALSE_SPELLINGS = ("0", "0.0", "false", "no")
_TRUE_SPELLINGS = ("1", "1.0", "true", "yes")


class InvalidRowError(UserError):
    """An error in one row.

    Reports group rows by `cause`, so a value that differs between rows belongs in `detail`.
    `is_skippable` is false if the config misreads the file, so that the remaining rows would be
    wrong too: `data.bad_rows=skip` then neither applies nor is recommended.
    """

    def __init__(self, cause: str, detail: str = "", *, is_skippable: bool = True) -> None:
        super().__init__(f"{cause} ({detail})" if detail else cause)
        self.cause = cause
        self.detail = detail
        self.is_skippable = is_skippable


class SpelledFloat(float):
    """A float that retains its `spelling` in the file, such as `3.10`, for use as text."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def normalize_fields(value: Any, description: str) -> Json:
    """Return a JSON object's non-null fields, with stripped and lowercase names."""
    if not isinstance(value, dict):
        raise InvalidRowError(f"{description} is not a JSON object")
    fields = {key.strip().lower(): item for key, item in value.items() if item is not None}
    if len(fields) < len(value) and len(fields) < sum(item is not None for item in value.values()):
        raise InvalidRowError(f"{description} has two fields whose names differ only in case")
    return fields


def pop_aliased_field(fields: Json, *aliases: str) -> Any:
    """Remove a field that has several names. Return its value, or None if it is absent or "".

    Raises InvalidRowError if two aliases have different values.
    """
    result = None
    for alias in aliases:
        value = fields.pop(alias, None)
        if value is None or value == "":
            continue
        if result is None:
            result, first_alias = value, alias
        elif value != result:
            raise InvalidRowError(
                f"the row is ambiguous: `{first_alias}` and `{alias}` have different values. "
                "Remove one, or add it to data.ignore_fields"
            )
    return result


def require_text(value: Any, description: str) -> str:
    """Return a string unchanged, and a number or boolean as written. Reject NaN and other types."""
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, float) and 1e-20 < abs(value) < 1e-4:
        return format(Decimal(repr(value)), "f")
    if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
        return json.dumps(value)
    if isinstance(value, Decimal) and value.is_finite():
        return format(value, "f")
    if isinstance(value, date | time):
        return value.isoformat()
    raise InvalidRowError(f"{description} is not text", type(value).__name__)


def format_json(value: Any, depth: int = 0) -> str:
    """Serialize `value` like `json.dumps`, with each number as it is written in the file."""
    if depth > MAX_NESTING_DEPTH:
        raise InvalidRowError(_NESTING_ERROR)
    if isinstance(value, list):
        return "[" + ", ".join(format_json(item, depth + 1) for item in value) + "]"
    if isinstance(value, dict):
        fields = (f"{format_json(str(k))}: {format_json(v, depth + 1)}" for k, v in value.items())
        return "{" + ", ".join(fields) + "}"
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return json.dumps(value)
    text = require_text(value, "a value in an object")
    is_number = isinstance(value, int | float | Decimal)
    return text if is_number else json.dumps(text, ensure_ascii=False)


def parse_flag(value: Any, description: str) -> bool:
    """Parse 0, 1, true or false, given as a JSON value or as text."""
    spelling = str(value).strip().lower()
    if spelling in _TRUE_SPELLINGS:
        return True
    if spelling in _FALSE_SPELLINGS:
        return False
    raise InvalidRowError(f"{description} must be 0, 1, true or false", spelling[:20])


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise InvalidRowError("the row is ambiguous: an object has the same key twice")
    return fields


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys, parse_float=SpelledFloat)


def parse_json_text(value: Any, description: str) -> Any:
    """Parse `value` as JSON if it is a string, and otherwise return it unchanged.

    Tables and some exporters store lists and objects as JSON text.
    """
    if not isinstance(value, str):
        return value
    try:
        return _JSON_DECODER.decode(value)
    except RecursionError:
        raise InvalidRowError(_NESTING_ERROR) from None
    except ValueError as error:
        # The decoder's "line 1" is relative to `value`, and would contradict the file's line.
        detail = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
        raise InvalidRowError(f"{description} is not valid JSON", detail) from None


def drop_nulls(value: Any, keep: tuple[str, ...] | None = (), depth: int = 0) -> Any:
    """Recursively copy `value` without its null fields, and enforce `MAX_NESTING_DEPTH`.

    Null fields named in `keep` are retained. If `keep` is None, all of them are retained.
    """
    if depth > MAX_NESTING_DEPTH:
        raise InvalidRowError(_NESTING_ERROR)
    if isinstance(value, list):
        return [drop_nulls(item, keep, depth + 1) for item in value]
    if isinstance(value, dict):
        return {
            key: drop_nulls(item, keep, depth + 1)
            for key, item in value.items()
            if item is not None or keep is None or key in keep
        }
    return value
