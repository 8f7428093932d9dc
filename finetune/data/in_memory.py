"""Rows that are passed from Python. They are saved as a file, which the one reader then reads."""

import hashlib
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from finetune.core import atomic
from finetune.core.config.sections import DataArgs
from finetune.core.errors import UserError
from finetune.data.column_inference import infer_columns
from finetune.data.file_readers import read_records
from finetune.data.row_fields import (
    MAX_NESTING_DEPTH,
    InvalidRowError,
    format_json,
    parse_json_text,
)
from finetune.data.row_schemas import match_schemas

ROWS_DIRECTORY = "data"
# Matches the files of `InMemoryRows.write`, relative to the run directory.
ROWS_FILE_PATTERN = f"{ROWS_DIRECTORY}/rows_{'[0-9a-f]' * 16}/*_data.*"
_ARROW_BATCH_ROWS = 1024
_INSPECTED_ROWS = 100


class _HashingSink(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return memoryview(data).nbytes


class InMemoryRows:
    """The value of the argument `name`, which is `train_data` or `eval_data`."""

    def __init__(self, name: str, rows: Any) -> None:
        self._name = name
        self._rows = rows
        is_dataset = _is_instance(rows, "datasets", "Dataset")
        # Arrow would convert a DataFrame's nested objects to one schema, and skip a transform.
        self._is_arrow = not _is_instance(rows, "pandas", "DataFrame") and (
            rows.format["type"] != "custom" if is_dataset else hasattr(rows, "__arrow_c_stream__")
        )
        is_list = isinstance(rows, Sequence) and not isinstance(rows, str | bytes)
        is_table = hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "shape")
        if not (is_list or is_dataset or is_table):
            raise UserError(
                f"{name} must be a list of dicts, a datasets.Dataset, a DataFrame or an Arrow "
                f"table, got {type(rows).__name__}. {_format_conversion_remedy(rows)}"
            )
        if not len(rows):
            raise UserError(f"{name} has no rows.")

    def compute_relative_path(self) -> str:
        """Return the file's path within a run directory. It contains a hash of the content."""
        sink = _HashingSink()
        self._serialize(cast(BinaryIO, sink))
        suffix = "arrow" if self._is_arrow else "jsonl"
        return f"{ROWS_DIRECTORY}/rows_{sink.hash.hexdigest()[:16]}/{self._name}.{suffix}"

    def write(self, path: Path) -> None:
        """Atomically write the rows to `path`, unless it exists."""
        if path.is_file():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with atomic.get_staging_path(path).open("wb") as file:
                self._serialize(file)
            atomic.commit_staged(path)
        finally:
            atomic.discard_staged(path)

    def _serialize(self, file: BinaryIO) -> None:
        if self._is_arrow:
            _write_arrow(self._rows, file)
            return
        is_frame = _is_instance(self._rows, "pandas", "DataFrame")
        for index, row in enumerate(self._iterate_frame() if is_frame else self._rows):
            try:
                file.write(_format_row(row).encode(errors="surrogatepass") + b"\n")
            except InvalidRowError as error:
                raise UserError(
                    f"{self._name}[{index}]: {error}. A row is a dict of text, numbers, "
                    "booleans, lists and dicts."
                ) from None

    def _iterate_frame(self) -> Iterator[dict[Any, Any]]:
        """Yield a DataFrame's rows without its index and its missing values."""
        frame = self._rows
        if len(duplicates := frame.columns[frame.columns.duplicated()]):
            raise UserError(f"{self._name} has the column `{duplicates[0]}` twice. Rename one.")
        # `array` preserves the scalar types, which `itertuples` and `to_dict` do not.
        columns = [zip(series.array, series.isna(), strict=True) for _, series in frame.items()]
        for cells in zip(*columns, strict=True):
            named_cells = zip(frame.columns, cells, strict=True)
            yield {name: value for name, (value, is_missing) in named_cells if not is_missing}


def names_rows_file(config_value: Any) -> bool:
    """Return whether a value of a flattened config is a list with a file of `InMemoryRows`."""
    entries = config_value if isinstance(config_value, list) else []
    return any(Path(str(entry)).match(ROWS_FILE_PATTERN) for entry in entries)


def is_plain_text(path: Path, data_args: DataArgs) -> bool:
    """Return whether the rows in `path` are documents, as under `data.data`, and not chats."""
    rows = []
    for record in islice(read_records(path, bool), _INSPECTED_ROWS):
        fields = parse_json_text(record.value, "the row").items()
        rows.append({name.strip().lower(): value for name, value in fields if value is not None})
    is_text = all(match_schemas(row, is_chat_source=False) for row in rows)
    is_chat = any(match_schemas(row, is_chat_source=True) for row in rows)
    if is_text and data_args.data and not data_args.instruct_data:
        return True
    roles = data_args.columns.keys() & {"prompt", "response", "messages"}
    if roles or data_args.prompt_template or data_args.response_template:
        return False
    if "text" in data_args.columns:
        return not is_chat
    # Text with a label is read as chats, whose error shows the mapping that the rows need.
    has_answers = "response" in infer_columns(rows, infers_from_values=False)
    return is_text and not has_answers and not is_chat


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, for a class of an optional package, which this does not import."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _format_conversion_remedy(rows: Any) -> str:
    if _is_instance(rows, "datasets", "DatasetDict"):
        return f"Pass one of its splits: {', '.join(map(str, rows))}."
    if isinstance(rows, str | Path):
        return "Name a file or a Hub dataset in the config's `data` section."
    if isinstance(rows, Mapping):
        return "Convert a dict of columns with pyarrow.table()."
    return "Convert an iterator with list()." if isinstance(rows, Iterable) else ""


def _write_arrow(rows: Any, file: BinaryIO) -> None:
    import pyarrow

    if _is_instance(rows, "datasets", "Dataset"):
        # Unlike `rows.data`, this applies `select`, `shuffle` and `filter`.
        formatted = rows.with_format("arrow", columns=rows.format["columns"])
        schema, tables = formatted[:0].schema, formatted.iter(_ARROW_BATCH_ROWS)
    else:
        table = pyarrow.table(rows)
        schema, tables = table.schema, [table]
    with pyarrow.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table, _ARROW_BATCH_ROWS)


def _format_row(row: Any) -> str:
    if not isinstance(row, Mapping):
        raise InvalidRowError(f"the row is a {type(row).__name__}")
    try:
        return json.dumps(row, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return format_json(_convert_to_builtins(row))


def _convert_to_builtins(value: Any, depth: int = 0) -> Any:
    """Convert arrays, tensors and NumPy scalars. `format_json` rejects what remains invalid."""
    if depth > MAX_NESTING_DEPTH:
        return value
    if isinstance(value, Mapping):
        return {key: _convert_to_builtins(item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.floating):
        return float(str(value))  # A float32 0.1 is otherwise 0.10000000149.
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_convert_to_builtins(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
