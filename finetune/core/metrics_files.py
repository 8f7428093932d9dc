"""Reads and writes `metrics.train.jsonl` and `metrics.eval.jsonl`: one JSON record per step."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import from_json

from finetune.core import atomic
from model.formats.json_file import Json


def _iterate_valid_lines(path: Path) -> Iterator[tuple[str, Json]]:
    """Yield each valid line and its record. A crash or a running job may leave a partial line."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            if not line.endswith("\n"):
                continue
            try:
                record = json.loads(line)
            except ValueError:
                continue
            yield line, record


def read_metrics(path: Path) -> list[Json]:
    """Return the valid records in `path`, or an empty list if the file does not exist."""
    if not path.is_file():
        return []
    complete_lines = path.read_bytes().rpartition(b"\n")[0]
    try:
        # For 100,000 records, this is four times faster than parsing each line with `json`.
        return from_json(b"[%b]" % complete_lines.replace(b"\n", b","))
    except ValueError:
        return [record for _, record in _iterate_valid_lines(path)]


def append_metrics(path: Path, record: Json) -> None:
    """Append `record` to `path` as one line."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def truncate_metrics(path: Path, step: int | None) -> int:
    """Atomically delete the records after `step`, or all if it is None. Return their count."""
    if not path.exists():
        return 0
    lines = list(_iterate_valid_lines(path))
    kept_lines = [line for line, record in lines if step is not None and record["step"] <= step]
    atomic.write_text(path, "".join(kept_lines))
    return len(lines) - len(kept_lines)
