"""Remaps the absolute paths that a run recorded, after the run was moved with its project."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from finetune.core.manifest import TRAINER_STATE_FILE


@dataclass(frozen=True)
class Relocation:
    """The `original` path of a directory when its files were written, and its `current` path."""

    original: Path
    current: Path

    @classmethod
    def from_checkpoint(cls, checkpoint: Path, run_dir: Path) -> "Relocation":
        """Map the run directory that `checkpoint` recorded to its current path, `run_dir`."""
        try:
            trainer_state = json.loads((checkpoint / TRAINER_STATE_FILE).read_bytes())
            original = trainer_state["config"]["run_dir"]
        except (OSError, ValueError, KeyError):
            original = run_dir  # Inference does not require a valid trainer state.
        return cls(Path(original), run_dir)

    def apply(self, path: str) -> str:
        """Return the new location of `path`, assuming that it moved along with the directory.

        Relative paths and Hub ids are returned unchanged.
        """
        if not Path(path).is_absolute():
            return path
        return os.path.normpath(self.current / os.path.relpath(path, self.original))

    def is_same_path(self, recorded_path: str | None, current_path: str | None) -> bool:
        """Return whether `recorded_path` equals `current_path`, before or after relocation."""
        if recorded_path == current_path:
            return True
        return recorded_path is not None and self.apply(recorded_path) == current_path
