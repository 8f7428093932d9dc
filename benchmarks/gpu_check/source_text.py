"""Real text that every machine has: the source of Python's standard library, as byte tokens."""

import sysconfig
from pathlib import Path

from benchmarks.harness.datasets import write_rows

VOCAB_SIZE = 256


def write_byte_rows(path: Path, pattern: str, row_length: int, rows: slice) -> str:
    """Cut the library's files that match `pattern` into rows, write `rows`, and return `path`."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))
    text = b"".join(file.read_bytes() for file in files)
    starts = range(0, len(text) - row_length, row_length)[rows]
    write_rows(path, ({"input_ids": list(text[start : start + row_length])} for start in starts))
    return str(path)
