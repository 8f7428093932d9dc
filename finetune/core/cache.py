"""The on-disk cache that runs share, and content hashing. Any entry can be deleted at any time."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from finetune.core import atomic
from finetune.core.errors import UserError
from finetune.core.locks import acquire_lock

_CHECKSUMS_FILE = "checksums.json"
_READ_CHUNK_BYTES = 2**20
# Files with a smaller total size are hashed on every call.
_MIN_BYTES_TO_CACHE_HASH = 2**24


def get_cache_root() -> Path:
    """Return `fsdp-finetune/` in the user's cache directory, creating it if necessary."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fsdp-finetune"
    try:
        # The directory is private because it contains the user's tokenized data.
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{root}: {error.strerror}. Set XDG_CACHE_HOME to a writable directory."
        ) from None
    return root


def hash_json(*values: object) -> str:
    """Return the SHA-256 hex digest of `values`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_checksums(directory: Path) -> dict[str, int]:
    checksums = {}
    for path in sorted(set(directory.iterdir()) - {directory / _CHECKSUMS_FILE}):
        checksum = 0
        with path.open("rb") as file:
            while chunk := file.read(_READ_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
        checksums[path.name] = checksum
    return checksums


def _is_valid_entry(directory: Path) -> bool:
    try:
        expected = json.loads((directory / _CHECKSUMS_FILE).read_bytes())
        return _compute_checksums(directory) == expected
    except (OSError, ValueError):
        return False


def get_cached_directory(namespace: str, key: str, populate: Callable[[Path], object]) -> Path:
    """Return the directory of a cache entry whose checksums match.

    If the entry is missing or corrupt, `populate` is called with an empty directory to write it.
    Only the first process to request the entry does so, while the others wait on a lock.
    """
    directory = get_cache_root() / namespace / key[:32]
    if _is_valid_entry(directory):
        return directory
    directory.parent.mkdir(exist_ok=True)
    with acquire_lock(directory.with_suffix(".lock")):
        if not _is_valid_entry(directory):
            if directory.exists():
                atomic.remove_path(directory)
            with atomic.create_directory(directory) as staging_path:
                populate(staging_path)
                checksums = _compute_checksums(staging_path)
                (staging_path / _CHECKSUMS_FILE).write_text(json.dumps(checksums))
    return directory


def get_cached_hash(namespace: str, files: list[Path], compute_hash: Callable[[], str]) -> str:
    """Return `compute_hash()`, cached until the path, inode, size or times of a file change."""
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) < _MIN_BYTES_TO_CACHE_HASH:
        return compute_hash()
    key = hash_json(
        [str(file.resolve()) for file in files],
        [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats],
    )

    def write_hash(directory: Path) -> None:
        (directory / "hash").write_text(compute_hash())

    return (get_cached_directory(namespace, key, write_hash) / "hash").read_text()


def get_cached_file_hash(path: Path) -> str:
    """Return `hash_file(path)`, from the cache if the file is large and unchanged."""
    return get_cached_hash("files", [path], lambda: hash_file(path))
