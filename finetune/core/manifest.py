"""`manifest.json`: a checkpoint's metadata, and the sizes and checksums of its files."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from finetune.core import atomic
from finetune.core.cache import hash_file, hash_json
from finetune.core.errors import UserError
from finetune.core.run_directory import DEPENDENCIES_DIRECTORY, MANIFEST_FILE
from model.records import from_record, stored_as, to_record

FORMAT_VERSION = 1
STATE_DIRECTORY = "state"
CONSOLIDATED_DIRECTORY = "consolidated"
TRAINER_STATE_FILE = "training.json"
_HASH_THREAD_COUNT = 4


class CorruptCheckpointError(UserError):
    """A checkpoint's manifest is unreadable, or its files do not match the manifest."""


@dataclass(frozen=True)
class BaseModelRecord:
    """Locates a run's base model, and identifies its weights by `fingerprint`."""

    name: str = stored_as("name")
    commit: str | None = stored_as("commit")
    random_seed: int | None = stored_as("random_seed")
    fingerprint: str = stored_as("fingerprint")
    # Release 0.1.0 wrote neither of the following fields.
    # The directories in `dependencies/` that the base model needs. If the base model is a
    # checkpoint, its own directory is first.
    dependencies: list[str] | None = stored_as("dependencies", None)
    # False if the base model is an adapter whose merge was rounded to the nearest stored value.
    exact_merge: bool = stored_as("exact_merge", False)


def has_optimizer_state(checkpoint: Path) -> bool:
    """Return whether `checkpoint` has the `state/` directory that resuming requires."""
    return not atomic.is_removed(checkpoint / STATE_DIRECTORY)


def hash_files(directory: Path, files: list[Path]) -> dict[str, dict[str, int | str]]:
    """Return the manifest entries (`size`, `sha256`) of `files`, by path within `directory`."""
    with ThreadPoolExecutor(_HASH_THREAD_COUNT) as executor:
        return {
            str(file.relative_to(directory)): {"size": file.stat().st_size, "sha256": checksum}
            for file, checksum in zip(files, executor.map(hash_file, files), strict=True)
        }


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`. `files` has the format that `hash_files` returns."""

    step: int = stored_as("step")
    base: BaseModelRecord = stored_as("base")
    dtype: str = stored_as("dtype")
    eval_loss: float | None = stored_as("eval_loss")
    files: dict[str, dict[str, int | str]] = stored_as("files")

    def write(self, directory: Path) -> None:
        """Write `manifest.json` to `directory`, including a checksum of its own content."""
        content = {
            "format_version": FORMAT_VERSION,
            **to_record(self),
            "base": to_record(self.base),
        }
        (directory / MANIFEST_FILE).write_text(
            json.dumps(content | {"sha256": hash_json(content)}, indent=1)
        )

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        """Read the manifest in `directory`, without verifying the files that it lists.

        Raises CorruptCheckpointError if it is invalid, and UserError if its format is too new.
        """
        try:
            content = json.loads((directory / MANIFEST_FILE).read_bytes())
            version = int(content["format_version"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise CorruptCheckpointError(
                f"{directory} is corrupt: {MANIFEST_FILE} is missing or unreadable"
            ) from None
        if version > FORMAT_VERSION:
            raise UserError(
                f"{directory} has format version {version}, but this release reads only up to "
                f"version {FORMAT_VERSION}. Upgrade fsdp-finetune."
            )
        expected_checksum = content.pop("sha256", None)
        if hash_json(content) != expected_checksum:
            raise CorruptCheckpointError(
                f"{directory} is corrupt: {MANIFEST_FILE} does not match its own checksum"
            )
        return from_record(cls, content | {"base": from_record(BaseModelRecord, content["base"])})

    @property
    def state_files(self) -> list[str]:
        """The relative paths of the optimizer state shards, in rank order."""
        return sorted(name for name in self.files if name.startswith(f"{STATE_DIRECTORY}/"))

    @property
    def dependency_name(self) -> str:
        """The name of this checkpoint when it is linked into a `dependencies/` directory."""
        return f"checkpoint_{self.step:06d}-{hash_json(self.files)[:12]}"

    @property
    def dependency_names(self) -> set[str]:
        """The names of the checkpoints in this checkpoint's `dependencies/` directory."""
        return {
            name.split("/")[1]
            for name in self.files
            if name.startswith(f"{DEPENDENCIES_DIRECTORY}/")
        }

    def list_expected_files(self, directory: Path) -> list[str]:
        """Return the relative paths of the files that must exist in `directory`.

        `state/` and each dependency are optional: their files are omitted if the entire
        subdirectory has been removed.
        """
        optional_directories = [
            STATE_DIRECTORY,
            *(f"{DEPENDENCIES_DIRECTORY}/{name}" for name in self.dependency_names),
        ]
        removed_prefixes = tuple(
            f"{name}/" for name in optional_directories if atomic.is_removed(directory / name)
        )
        return [name for name in self.files if not name.startswith(removed_prefixes)]

    def verify(self, directory: Path, prefix: str = "") -> None:
        """Raise CorruptCheckpointError if a file is missing or has the wrong size or checksum.

        Only files whose relative path starts with `prefix` are verified.
        """
        names = [name for name in self.list_expected_files(directory) if name.startswith(prefix)]
        for name in names:
            if not (directory / name).is_file():
                raise CorruptCheckpointError(f"{directory} is corrupt: {name} is missing")
        for name, actual in hash_files(directory, [directory / name for name in names]).items():
            expected = self.files[name]
            if actual != expected:
                attribute = "checksum" if actual["size"] == expected["size"] else "size"
                raise CorruptCheckpointError(
                    f"{directory} is corrupt: {name} has the wrong {attribute}"
                )
