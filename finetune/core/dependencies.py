"""Hard links to the checkpoints of other runs that a run, a checkpoint or an export depends on.

The other run may delete its checkpoint at any time. The links preserve the files, and use no
additional disk space until then. Across file systems the files are copied instead.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from finetune.core import atomic
from finetune.core.locks import acquire_lock
from finetune.core.manifest import CONSOLIDATED_DIRECTORY, TRAINER_STATE_FILE, Manifest
from finetune.core.run_directory import DEPENDENCIES_DIRECTORY, MANIFEST_FILE


def list_dependency_files(manifest: Manifest) -> list[str]:
    """Return the relative paths of the files needed to load a checkpoint as a model."""
    model_files = [name for name in manifest.files if name.startswith(f"{CONSOLIDATED_DIRECTORY}/")]
    return [*model_files, TRAINER_STATE_FILE, MANIFEST_FILE]


def _link_checkpoint(checkpoint: Path, destination: Path) -> None:
    for name in list_dependency_files(Manifest.read(checkpoint)):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(checkpoint / name, destination / name)
        except OSError:
            shutil.copyfile(checkpoint / name, destination / name)


def pin_checkpoint(checkpoint: Path, run_dir: Path) -> Path:
    """Atomically link `checkpoint` into `run_dir/dependencies/`, and return its path there."""
    destination = run_dir / DEPENDENCIES_DIRECTORY / Manifest.read(checkpoint).dependency_name
    if not destination.is_dir():
        destination.parent.mkdir(exist_ok=True)
        with acquire_lock(destination.with_name(".pin.lock")):
            if not destination.is_dir():
                with atomic.create_directory(destination) as staging_path:
                    _link_checkpoint(checkpoint, staging_path)
    return destination


def link_dependencies(
    checkpoints: Iterable[Path], directory: Path
) -> dict[str, dict[str, int | str]]:
    """Link `checkpoints` into `directory/dependencies/`.

    Returns the manifest entries of the linked model files, so that they need not be hashed again.
    """
    entries = {}
    for checkpoint in checkpoints:
        manifest = Manifest.read(checkpoint)
        prefix = f"{DEPENDENCIES_DIRECTORY}/{manifest.dependency_name}"
        if not (directory / prefix).is_dir():
            _link_checkpoint(checkpoint, directory / prefix)
        for name in manifest.files.keys() & set(list_dependency_files(manifest)):
            entries[f"{prefix}/{name}"] = manifest.files[name]
    return entries
