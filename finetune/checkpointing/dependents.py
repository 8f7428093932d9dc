"""Finds runs from release 0.1.0 that need another run's checkpoint and have no link to it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from finetune.checkpointing.state import TrainerState
from finetune.core.errors import UserError
from finetune.core.manifest import Manifest
from finetune.core.relocation import Relocation
from finetune.core.run_directory import RunDirectory

_TEACHER_KEY = "knowledge_distillation.teacher_name_or_path"
_READ_ERRORS = (OSError, ValueError, KeyError, UserError)


def find_dependent_run(checkpoint: Path) -> Path | None:
    """Return a sibling of the checkpoint's run that uses `checkpoint` as its base or teacher.

    A run from 0.1.0 can only refer to a checkpoint from 0.1.0, so newer ones need no search.
    """
    manifest = Manifest.read(checkpoint)
    if manifest.base.dependencies is not None:
        return None
    for checkpoints_directory in checkpoint.parents[2].glob("*/checkpoints"):
        run_dir = RunDirectory(checkpoints_directory.parent)
        if manifest.dependency_name in (path.name for path in run_dir.list_dependencies()):
            continue
        if any(path.is_relative_to(checkpoint) for path in _iterate_model_paths(run_dir)):
            return run_dir.path
    return None


def _iterate_model_paths(run_dir: RunDirectory) -> Iterator[Path]:
    """Yield the paths of the run's base and teacher, both as recorded and as relocated.

    If a checkpoint is unreadable, the run resumes from an earlier one, so that one is read too.
    """
    for step in reversed(run_dir.list_checkpoint_steps()):
        checkpoint = run_dir.get_checkpoint_path(step)
        names: list[str | None] = []
        is_readable = False
        with suppress(*_READ_ERRORS):
            names.append(Manifest.read(checkpoint).base.name)
            names.append(TrainerState.read(checkpoint).config[_TEACHER_KEY])
            is_readable = True
        relocation = Relocation.from_checkpoint(checkpoint, run_dir.path)
        for name in filter(None, names):
            yield Path(name)
            yield Path(relocation.apply(name))
        if is_readable:
            return
