"""Atomic file system operations: each takes effect completely or not at all, even on power loss.

A file or directory is written at a hidden staging path, and then renamed to its final path.
Removal is the reverse: it is renamed to the staging path, and then deleted.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from finetune.core.errors import UserError

STAGING_SUFFIX = ".unfinished"
# Marks a directory as removed although it still exists, because it contains a user's files.
# The marker holds a JSON list of the files to delete, and is emptied once they are deleted.
REMOVAL_MARKER = ".pruned"


def get_staging_path(path: Path) -> Path:
    """Return the hidden sibling that holds `path` while it is being written or removed."""
    return path.with_name(f".{path.name}{STAGING_SUFFIX}")


def sync_to_disk(path: Path) -> None:
    """Call fsync on a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_staged(path: Path) -> None:
    """Sync the staged file or directory of `path` to disk, and then rename it to `path`."""
    staging_path = get_staging_path(path)
    for entry in (*staging_path.rglob("*"), staging_path):
        sync_to_disk(entry)
    staging_path.replace(path)
    sync_to_disk(path.parent)


def discard_staged(path: Path) -> None:
    """Delete whatever an interrupted write or removal left at the staging path of `path`."""
    staging_path = get_staging_path(path)
    if staging_path.is_dir() and not staging_path.is_symlink():
        shutil.rmtree(staging_path)
    else:
        staging_path.unlink(missing_ok=True)


def require_new_or_empty(path: Path) -> None:
    """Raise UserError unless `path` is absent, or is an empty directory that can be replaced."""
    # A path without a name, such as `.`, has no staging path.
    if path.exists() and (not path.is_dir() or any(path.iterdir()) or not path.name):
        raise UserError(f"{path} already exists. Choose another path, or remove it.")


def create_staging_directory(path: Path) -> None:
    """Create an empty directory at the staging path of `path`, replacing any previous content."""
    discard_staged(path)
    get_staging_path(path).mkdir(parents=True)


@contextmanager
def create_directory(path: Path) -> Iterator[Path]:
    """Yield a staging directory, which becomes `path` unless the block raises an exception."""
    create_staging_directory(path)
    try:
        yield get_staging_path(path)
        commit_staged(path)
    finally:
        discard_staged(path)


def write_text(path: Path, text: str) -> None:
    """Atomically replace the content of `path` with `text`, encoded as UTF-8."""
    try:
        get_staging_path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
        commit_staged(path)
    finally:
        discard_staged(path)


def replace_symlink(path: Path, target: str) -> None:
    """Atomically make `path` a symbolic link to `target`."""
    discard_staged(path)
    get_staging_path(path).symlink_to(target)
    get_staging_path(path).replace(path)


def remove_path(path: Path) -> None:
    """Atomically remove a file or a directory tree."""
    discard_staged(path)
    path.rename(get_staging_path(path))
    sync_to_disk(path.parent)
    discard_staged(path)


def list_other_files(directory: Path, names: list[str]) -> list[str]:
    """Return the files and links under `directory` whose relative paths are not in `names`."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(directory).as_posix() for path in paths} - set(names))


def remove_files(directory: Path, names: list[str]) -> None:
    """Atomically remove the files `names`, and `directory` itself unless it contains other files.

    If the directory must remain, `REMOVAL_MARKER` is written first, so that readers treat it as
    removed before any file is deleted.
    """
    if directory.is_symlink() or not list_other_files(directory, names):
        remove_path(directory)
        return
    write_text(directory / REMOVAL_MARKER, json.dumps(names))
    finish_removal(directory)


def is_removed(directory: Path) -> bool:
    """Return whether `directory` is absent or contains `REMOVAL_MARKER`."""
    return not directory.is_dir() or (directory / REMOVAL_MARKER).exists()


def has_pending_removal(directory: Path) -> bool:
    """Return whether `remove_files` was interrupted before it deleted all its files."""
    marker = directory / REMOVAL_MARKER
    return marker.is_file() and marker.stat().st_size > 0


def finish_removal(directory: Path) -> None:
    """Delete the files that `REMOVAL_MARKER` lists, and any subdirectories that become empty."""
    marker = directory / REMOVAL_MARKER
    for name in json.loads(marker.read_bytes()):
        (directory / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # The directory is not empty.
                (directory / parent).rmdir()
    write_text(marker, "")
