"""Reads rows of a data file again, by the row numbers that its samples record."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from finetune.data.file_readers import NonDataLine, read_records
from finetune.data.row_parser import RowParser
from model.formats.json_file import Json


def read_raw_rows(
    path: Path, parser: RowParser, row_numbers: Collection[int]
) -> Iterator[tuple[int, Any]]:
    """Yield each of `row_numbers`, which count from 1, with the input of `parser.parse`."""
    remaining = set(row_numbers)
    values = (record.value for record in read_records(path, parser.is_header))
    rows = (value for value in values if not isinstance(value, NonDataLine))
    for row_number, value in enumerate(rows, 1):
        if row_number in remaining:
            remaining.remove(row_number)
            yield row_number, value
        if not remaining:
            return


def to_row_fields(raw_row: Any) -> Json:
    """Return the fields of a valid row, before any column mapping."""
    value = json.loads(raw_row, strict=False) if isinstance(raw_row, str) else raw_row
    return value if isinstance(value, dict) else {}
