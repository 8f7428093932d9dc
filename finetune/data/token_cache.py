"""The disk cache of tokenized data files. A file is tokenized once and then memory-mapped."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from finetune.core.cache import get_cached_directory, get_cached_file_hash, hash_file, hash_json
from finetune.data.file_readers import get_file_format
from finetune.data.row_encoder import INDEX_DTYPE, TARGET_BIT, RowIssue, encode_file
from finetune.data.row_parser import RowParser
from finetune.data.tokenization import Tokenizer

_TOKENS_FILE = "tokens.bin"
_INDEX_FILE = "index.bin"
_REPORT_FILE = "report.json"


class TokenFile:
    """The cached tokens of the data file `path`. The constructor tokenizes it on a cache miss.

    Attributes:
        index: An `INDEX_DTYPE` array, with one entry per chat sample and per unsplit document.
        row_issues: The invalid rows, which have no entry in `index`.
        counts: The numbers of `rows`, of `title_lines` and of `later_turns` (messages after a
            chat's last trained turn), and the counts of `RowParser.parse` and of the tokenizer.
        fingerprint: A hash of the tokens, so the same data in another format has the same value.
    """

    def __init__(self, path: Path, parser: RowParser, tokenizer: Tokenizer) -> None:
        key = hash_json(
            get_cached_file_hash(path),
            get_file_format(path.name),
            asdict(parser),
            tokenizer.fingerprint,
            _hash_package_source(),
        )
        directory = get_cached_directory(
            "tokens",
            key,
            lambda staging_path: _write_cache_entry(staging_path, path, parser, tokenizer),
        )
        report = json.loads((directory / _REPORT_FILE).read_bytes())
        self.path = path
        self.row_issues = [RowIssue(*values) for values in report["problems"]]
        self.counts: Counter[str] = Counter(report["counts"])
        self.max_token_id: int = report["largest_id"]
        self.fingerprint: str = report["fingerprint"]
        self.index = np.fromfile(directory / _INDEX_FILE, INDEX_DTYPE)
        self._tokens_path = directory / _TOKENS_FILE
        # An earlier run in this process may have mapped a file that has since been replaced.
        _map_tokens.cache_clear()

    def read_tokens(self, start: int, length: int) -> np.ndarray:
        """Return a read-only uint32 view of shape (length,), with `TARGET_BIT` set on targets."""
        return _map_tokens(self._tokens_path)[start : start + length]


# Each map holds a file descriptor, and a source may have thousands of files, so this is bounded.
@lru_cache(maxsize=128)
def _map_tokens(path: Path) -> np.ndarray:
    return np.memmap(path, np.uint32, "r").view(np.ndarray)


@cache
def _hash_package_source() -> str:
    """Hash this whole package, so that a change to the tokenization code invalidates the cache."""
    return hash_json([hash_file(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def _write_cache_entry(
    directory: Path, path: Path, parser: RowParser, tokenizer: Tokenizer
) -> None:
    entry_arrays = [np.empty(0, INDEX_DTYPE)]
    row_issues: list[RowIssue] = []
    counts: Counter[str] = Counter()
    content_hash = hashlib.sha256()
    max_token_id = 0
    with (directory / _TOKENS_FILE).open("wb") as file:
        for batch in encode_file(path, parser, tokenizer, counts):
            file.write(batch.tokens.data)
            content_hash.update(batch.tokens.data)
            max_token_id = max(max_token_id, int((batch.tokens & ~TARGET_BIT).max(initial=0)))
            entry_arrays.append(batch.entries)
            row_issues += batch.row_issues
    index = _build_index(np.concatenate(entry_arrays))
    index.tofile(directory / _INDEX_FILE)
    content_hash.update(index["length"].tobytes())
    report = {
        "problems": row_issues,
        "counts": counts,
        "largest_id": max_token_id,
        "fingerprint": content_hash.hexdigest(),
    }
    (directory / _REPORT_FILE).write_text(json.dumps(report))


def _build_index(entries: np.ndarray) -> np.ndarray:
    """Merge each continuation entry (see `EncodedBatch`) into its document, and compute `start`."""
    first_entry_indices = np.flatnonzero(entries["start"] == 0)
    index = entries[first_entry_indices]
    if len(index):
        for name in ("length", "targets"):
            index[name] = np.add.reduceat(entries[name], first_entry_indices)
    index["start"] = np.cumsum(index["length"]) - index["length"]
    return index
