"""Streaming readers for each data file format. Memory use does not grow with the file size."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from finetune.core.errors import UserError
from finetune.data.row_fields import InvalidRowError, drop_nulls, parse_json_text
from finetune.data.tokenization.text_chunks import read_text_chunks

MAX_ROW_CHARACTERS = 2**26
# A file in one of these formats is one document of plain text.
DOCUMENT_FORMATS = (".txt", ".md")
_CODECS_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_DELIMITERS = (",", ";", "\t", "|")
_HEADER_SEARCH_LINES = 20
_ARROW_BATCH_ROWS = 256
# A UTF-16 byte-order mark as decoded by `surrogateescape`, or a NUL in the first two characters.
_UTF16_PATTERN = re.compile("\udcff\udcfe|\udcfe\udcff|.?\0")
# A byte that `surrogateescape` could not decode, or a NUL.
_NON_TEXT_PATTERN = re.compile("[\udc80-\udcff\0]")
_QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')

# Returns whether a list of stripped, lowercase cells is a table's header.
HeaderPredicate = Callable[[list[str]], bool]


class Record(NamedTuple):
    """One row of a file, or one chunk of a text file.

    Attributes:
        line: The number of its first line, from 1, or 0 if the format has no lines.
        value: Unparsed JSON text, a dict, a TextChunk, an InvalidRowError or a NonDataLine.
        size: Its approximate size in characters.
    """

    line: int
    value: Any
    size: int


class NonDataLine:
    """The value of a table line that is not data: a line above the header, or a repeated header."""


def get_file_format(name: str) -> str | None:
    """Return the file name's format, such as `.jsonl` for `a.JSONL.gz`, or None if unsupported."""
    path = Path(name.lower())
    suffix = Path(path.stem).suffix if path.suffix in _CODECS_BY_SUFFIX else path.suffix
    return suffix if suffix in _READERS_BY_FORMAT else None


def read_records(path: Path, is_header: HeaderPredicate) -> Iterator[Record]:
    """Yield the records of `path`. A file without an extension is read as JSONL.

    `is_header` locates the header of a CSV or TSV file. Raises UserError if the format is
    unsupported, or if an error prevents reading the rest of the file.
    """
    file_format = get_file_format(path.name)
    if file_format is None and path.suffix:
        raise UserError(
            f"{path}: {path.suffix} files are not supported. "
            f"Convert the file to one of {' '.join(_READERS_BY_FORMAT)}"
        )
    try:
        yield from _READERS_BY_FORMAT[file_format or ".jsonl"](path, is_header)
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _open_text(path: Path) -> TextIO:
    if codec := _CODECS_BY_SUFFIX.get(path.suffix.lower()):
        import pyarrow

        stream = pyarrow.input_stream(path, codec)
    else:
        stream = path.open("rb")
    # `surrogateescape` defers a decoding error to tokenization, which can report the row.
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _read_lines(file: TextIO) -> Iterator[str]:
    line_number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        line_number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(
                f"line {line_number}: a row may have at most {MAX_ROW_CHARACTERS:,} characters. "
                "Put long text in .txt files"
            )
        if line_number == 1 and _UTF16_PATTERN.match(line):
            raise ValueError("the file is UTF-16 or binary. Save it as UTF-8")
        yield line


def _read_json(path: Path, _: HeaderPredicate) -> Iterator[Record]:
    """Read JSONL, a JSON array or indented objects. The content decides, not the extension."""
    with _open_text(path) as file:
        prefix = file.read(4096)
    with _open_text(path) as file:
        if re.match(r"\s*(\[|\{\s*\n)", prefix):
            yield from _JsonValueReader(file)
        else:
            for line_number, line in enumerate(_read_lines(file), 1):
                if not line.isspace():
                    yield Record(line_number, line, len(line))


class _JsonValueReader:
    """Iterates over the items of a JSON array, or over consecutive indented objects."""

    _SEPARATOR_PATTERN = re.compile(r"[\s,]*")

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._buffer = ""
        self._offset = 0
        self._line_number = 1

    def __iter__(self) -> Iterator[Record]:
        decoder = json.JSONDecoder()
        in_array = False
        while character := self._skip_separators():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance_to(self._offset + 1)
                continue
            try:
                _, end = decoder.raw_decode(self._buffer, self._offset)
            except RecursionError:
                raise ValueError(f"line {self._line_number} is nested too deeply") from None
            except json.JSONDecodeError as error:
                error_line = self._line_number + self._buffer.count("\n", self._offset, error.pos)
                # The value may only be incomplete, so retry with more of the file.
                if self._extend_buffer():
                    continue
                raise ValueError(f"line {error_line} is not valid JSON ({error.msg})") from None
            yield Record(self._line_number, self._buffer[self._offset : end], end - self._offset)
            self._advance_to(end)
        if in_array:
            raise ValueError("the JSON array has no closing ], so the file is truncated")

    def _extend_buffer(self) -> bool:
        """Return False at the end of the file, or if the unread text exceeds the row limit."""
        unread_length = len(self._buffer) - self._offset
        if unread_length > MAX_ROW_CHARACTERS:
            return False
        text = self._file.read(max(unread_length, 2**20))
        self._buffer = self._buffer[self._offset :] + text
        self._offset = 0
        return bool(text)

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _skip_separators(self) -> str:
        """Skip whitespace and commas. Return the next character, or "" at the end of the file."""
        while True:
            separators = self._SEPARATOR_PATTERN.match(self._buffer, self._offset)
            assert separators is not None  # The pattern also matches the empty string.
            self._advance_to(separators.end())
            if self._offset < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._offset : self._offset + 1]


def _read_csv(path: Path, is_header: HeaderPredicate) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path) as file:
        lines = _read_lines(file)
        first_lines = list(islice(lines, _HEADER_SEARCH_LINES))
        if not first_lines:
            return
        header_index, delimiter = _find_header(first_lines, is_header)
        for line in first_lines[:header_index]:
            if line.strip(",;\t|\n "):
                yield Record(0, NonDataLine(), 0)
        is_literal = delimiter == "\t" and _has_literal_quotes(path, header_index)
        reader = csv.reader(
            chain(first_lines[header_index:], lines),
            delimiter=delimiter,
            # A space after a delimiter is formatting, not content, if the header also has one.
            skipinitialspace=f"{delimiter} " in first_lines[header_index],
            quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
            strict=True,
        )
        column_names = _normalize_cells(next(reader, []))
        for name in column_names:
            if name and column_names.count(name) > 1:
                raise ValueError(f"the header has the column `{name}` twice")
        line_number = header_index + reader.line_num + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    value = _convert_csv_row(column_names, cells)
                    if delimiter == "\t" and _has_merged_rows(cells, len(column_names)):
                        value = InvalidRowError(
                            "a quotation mark joins this line with the following ones, which look "
                            "like rows. Quote the entire cell, and double each mark within it"
                        )
                    yield Record(line_number, value, sum(map(len, cells)))
                line_number = header_index + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"the row on line {line_number} has an unbalanced quotation mark ({error}). "
                "Quote the entire cell, and double each mark within it"
            ) from None


def _is_tsv_row(line: str, column_count: int) -> bool:
    """Distinguish a row from a line of a multi-line cell, whose tabs are usually indentation."""
    return line.count("\t") == column_count - 1 > 0 and not line.startswith("\t")


def _has_literal_quotes(path: Path, header_index: int) -> bool:
    """Return whether the quotation marks of a tab-separated file are text, and not CSV quoting.

    They are text if every line is a complete row, and some mark is invalid as quoting.
    """
    has_invalid_opening = has_bare_mark = has_doubled_mark = False
    with _open_text(path) as file:
        lines = islice(_read_lines(file), header_index, None)
        header = next(lines)
        if '"' in header:
            return False
        column_count = header.count("\t") + 1
        for line in lines:
            if not line.isspace() and not _is_tsv_row(line, column_count):
                return False
            for cell in line.rstrip("\n").split("\t") if '"' in line else ():
                if _QUOTED_CELL_PATTERN.fullmatch(cell):
                    has_doubled_mark |= '""' in cell[1:-1]
                else:
                    has_invalid_opening |= cell.startswith('"')
                    has_bare_mark |= '"' in cell
    return has_invalid_opening or (has_bare_mark and not has_doubled_mark)


def _has_merged_rows(cells: list[str], column_count: int) -> bool:
    """Return whether a parsed row spans several lines, each of which is a complete row."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(_is_tsv_row(line, column_count) for line in lines)


def _normalize_cells(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _convert_csv_row(
    column_names: list[str], cells: list[str]
) -> dict[str, str] | NonDataLine | InvalidRowError:
    # A header that ends with delimiters has unnamed trailing columns, which must be empty.
    column_count = len(column_names)
    while column_count and not column_names[column_count - 1]:
        column_count -= 1
    if any(cell.strip() for cell in cells[column_count:]):
        return InvalidRowError(
            "the row has more cells than the header. Quote each cell that contains the delimiter"
        )
    if _normalize_cells(cells) == column_names:
        return NonDataLine()
    return {name: cell for name, cell in zip(column_names, cells, strict=False) if name}


def _find_header(lines: list[str], is_header: HeaderPredicate) -> tuple[int, str]:
    """Return the index of the header in `lines`, and the delimiter.

    If `is_header` accepts no line, the first line with several cells is used, so that the
    subsequent error can list its column names.
    """
    fallback = None
    for line_index, line in enumerate(lines):
        cell_counts = {}
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(_normalize_cells(cells)):
                return line_index, delimiter
            cell_counts[delimiter] = len(cells)
        best_delimiter = max(cell_counts, key=cell_counts.__getitem__)
        if fallback is None and cell_counts[best_delimiter] > 1:
            fallback = (line_index, best_delimiter)
    return fallback or (0, ",")


def _read_text(path: Path, _: HeaderPredicate) -> Iterator[Record]:
    """Read the file as one document, in chunks. A short file of whitespace has no records."""
    with _open_text(path) as file:
        line_number = 1
        for chunk in read_text_chunks(file):
            if invalid_character := _NON_TEXT_PATTERN.search(chunk.text):
                line_number += chunk.text.count("\n", 0, invalid_character.start())
                raise ValueError(f"line {line_number} is not UTF-8 text. Save the file as UTF-8")
            line_number += chunk.text.count("\n")
            if chunk.context or not chunk.is_last or chunk.text.strip():
                yield Record(1, chunk, len(chunk.text))


def _read_parquet(path: Path, _: HeaderPredicate) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        yield from _convert_arrow_batches(file.iter_batches(batch_size=_ARROW_BATCH_ROWS))


def _read_arrow(path: Path, _: HeaderPredicate) -> Iterator[Record]:
    """Read either Arrow IPC format: random access (Feather) or streaming."""
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_random_access:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from _convert_arrow_batches(batches)


def _convert_arrow_batches(batches: Iterable[Any]) -> Iterator[Record]:
    for batch in batches:
        mean_row_size = batch.nbytes // max(len(batch), 1)
        json_fields = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(batch), _ARROW_BATCH_ROWS):
            rows = _widen_floats(batch.slice(start, _ARROW_BATCH_ROWS))
            for row in rows.to_pylist(maps_as_pydicts="strict"):
                # An Arrow struct has the keys of all rows, with nulls for those that a row lacks.
                fields = _decode_json_fields(drop_nulls(row), json_fields)
                yield Record(0, fields, mean_row_size)


def _decode_json_fields(row: dict[str, Any], arrow_fields: Iterable[Any]) -> dict[str, Any]:
    """Parse the values of Arrow's JSON type, in which `datasets` stores objects of mixed form."""

    def decode_value(value: Any, arrow_type: Any) -> Any:
        if isinstance(value, list) and hasattr(arrow_type, "value_type"):
            return [decode_value(item, arrow_type.value_type) for item in value]
        if isinstance(value, dict) and hasattr(arrow_type, "fields"):
            return _decode_json_fields(value, arrow_type.fields)
        if getattr(arrow_type, "extension_name", None) == "arrow.json":
            with suppress(InvalidRowError):  # The parser reports the text, with its row number.
                return parse_json_text(value, "the value")
        return value

    for field in arrow_fields:
        if field.name in row:
            row[field.name] = decode_value(row[field.name], field.type)
    return row


def _widen_floats(batch: Any) -> Any:
    """Convert float32 values through their shortest spelling, so 0.1 is not 0.10000000149."""
    import pyarrow
    from pyarrow import types

    def replace_float32(field: Any, new_type: Any) -> Any:
        if types.is_float32(field.type):
            return field.with_type(new_type)
        if types.is_struct(field.type):
            children = [replace_float32(child, new_type) for child in field.type]
            return field.with_type(pyarrow.struct(children))
        if types.is_list(field.type):
            return field.with_type(pyarrow.list_(replace_float32(field.type.value_field, new_type)))
        return field

    text_schema, float64_schema = (
        pyarrow.schema([replace_float32(field, new_type) for field in batch.schema])
        for new_type in (pyarrow.string(), pyarrow.float64())
    )
    return batch if text_schema == batch.schema else batch.cast(text_schema).cast(float64_schema)


_READERS_BY_FORMAT: dict[str, Callable[[Path, HeaderPredicate], Iterator[Record]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
    **dict.fromkeys(DOCUMENT_FORMATS, _read_text),
}
