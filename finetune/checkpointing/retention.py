"""The retention policy. No other module deletes a run's results, and every deletion is logged."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from finetune.checkpointing.dependents import find_dependent_run
from finetune.checkpointing.state import TrainerState
from finetune.core import atomic, metrics_files
from finetune.core.config.train_args import TrainArgs
from finetune.core.dependencies import list_dependency_files
from finetune.core.errors import UserError
from finetune.core.manifest import STATE_DIRECTORY, Manifest, has_optimizer_state
from finetune.core.run_directory import MANIFEST_FILE, PROBE_FILES, RunDirectory


def rename_with_prefix(directory: Path, prefix: str) -> Path:
    """Rename `directory` to `PREFIX_NAME`, with a numeric suffix if that name exists."""
    for index in count(1):
        suffix = f"_{index}" if index > 1 else ""
        target = directory.with_name(f"{prefix}_{directory.name}{suffix}")
        if not target.exists():
            break
    return directory.rename(target)


class RetentionManager:
    """Deletes checkpoints and results. Only rank 0 uses it, from its main, save and upload threads.

    Only files that the trainer wrote are deleted, and checkpoints only after this process has
    saved a newer one.
    """

    def __init__(self, run_dir: RunDirectory, args: TrainArgs, log: Callable[[str], None]) -> None:
        self.run_dir = run_dir
        self._args = args
        self._log = log
        self._lock = threading.Lock()
        self._uploading_step: int | None = None
        self._last_saved_state: TrainerState | None = None
        self._logged_kept_paths: set[Path] = set()
        self._logged_regression: str | None = None

    def remove_incomplete_writes(self) -> None:
        """Remove the files that a crash left partially written or partially deleted."""
        checkpoints_directory = self.run_dir.checkpoints_directory
        for pattern in (".checkpoint_*", f"checkpoint_*/.{STATE_DIRECTORY}"):
            for path in list(checkpoints_directory.glob(pattern + atomic.STAGING_SUFFIX)):
                self._log_deletion(path, "left by an interrupted save or deletion")
                final_name = path.name.removeprefix(".").removesuffix(atomic.STAGING_SUFFIX)
                atomic.discard_staged(path.with_name(final_name))
        for pattern in ("checkpoint_*", f"checkpoint_*/{STATE_DIRECTORY}"):
            for directory in list(checkpoints_directory.glob(pattern)):
                if atomic.has_pending_removal(directory):
                    self._log_deletion(directory, "left by an interrupted deletion")
                    atomic.finish_removal(directory)

    def remove_results_after(self, step: int | None) -> None:
        """Remove the metrics, evaluations and probes after `step`; with None, all of them."""
        reason = f"the run continues from step {step or 0}, and computes it again"
        for split in ("train", "eval"):
            path = self.run_dir.get_metrics_path(split)
            if line_count := metrics_files.truncate_metrics(path, step):
                self._log(f"deleted the last {line_count:,} lines of {path.name}: {reason}")
        results = self.run_dir.list_eval_results(), self.run_dir.list_predictions()
        for result_step, path in (item for paths in results for item in paths.items()):
            if step is None or result_step > step:
                self._log_deletion(path, reason)
                atomic.remove_path(path)
        for probe_step, path in self.run_dir.list_probes().items():
            if step is None or probe_step > step:
                self._remove_files(path, list(PROBE_FILES), reason)
                if path.exists():
                    self._log(f"moved the other files to {rename_with_prefix(path, 'files').name}")

    def update_links(self, state: TrainerState) -> None:
        """Point `latest` and `best` at their checkpoints. Deletes nothing."""
        with self._lock:
            if steps := self.run_dir.list_checkpoint_steps():
                self._update_link("latest", steps[-1])
                best_step = state.find_best_step(steps)
                self._update_link("best", best_step)
                regression = state.describe_regression(best_step or 0)
                if regression and regression != self._logged_regression:
                    self._log(f"warning: {regression}")
                self._logged_regression = regression

    def record_save(self, state: TrainerState) -> None:
        """Apply the retention policy. Call it after the checkpoint of `state.step` is durable."""
        self.update_links(state)
        with self._lock:
            self._last_saved_state = state
            self._prune_checkpoints(state)
            self._prune_dependencies(state)

    @contextmanager
    def protect_during_upload(self, step: int) -> Iterator[bool]:
        """Protect the checkpoint of `step` from deletion, and yield whether it still exists."""
        with self._lock:
            self._uploading_step = step
        try:
            yield step in self.run_dir.list_checkpoint_steps()
        finally:
            with self._lock:
                self._uploading_step = None
                if self._last_saved_state:
                    self._prune_checkpoints(self._last_saved_state)

    def _prune_checkpoints(self, state: TrainerState) -> None:
        args = self._args
        steps = [step for step in self.run_dir.list_checkpoint_steps() if step <= state.step]
        best_steps = {state.find_best_step(steps), *state.earlier_best_steps}
        for age, step in enumerate(reversed(steps)):
            if step == self._uploading_step:
                continue
            checkpoint = self.run_dir.get_checkpoint_path(step)
            is_expired = args.num_ckpt_keep is not None and age >= args.num_ckpt_keep
            try:
                if is_expired and not (args.keep_best and step in best_steps):
                    self._remove_checkpoint(checkpoint)
                elif args.num_state_keep and age >= args.num_state_keep:
                    self._remove_optimizer_state(checkpoint)
            except UserError as error:
                # Only a valid manifest distinguishes the trainer's files from the user's.
                self._log_kept_checkpoint(checkpoint, str(error))

    def _remove_checkpoint(self, checkpoint: Path) -> None:
        names = [
            *Manifest.read(checkpoint).files,
            MANIFEST_FILE,
            f"{STATE_DIRECTORY}/{atomic.REMOVAL_MARKER}",
        ]
        if dependent_run := find_dependent_run(checkpoint):
            self._log_kept_checkpoint(checkpoint, f"the run {dependent_run} needs it")
            return
        self._remove_files(checkpoint, names, f"num_ckpt_keep={self._args.num_ckpt_keep}")

    def _remove_optimizer_state(self, checkpoint: Path) -> None:
        if has_optimizer_state(checkpoint):
            names = [Path(name).name for name in Manifest.read(checkpoint).state_files]
            reason = f"num_state_keep={self._args.num_state_keep}"
            self._remove_files(checkpoint / STATE_DIRECTORY, names, reason)

    def _prune_dependencies(self, state: TrainerState) -> None:
        """Keep only the newest checkpoint's dependencies. Earlier ones have their own links."""
        checkpoint = self.run_dir.get_checkpoint_path(state.step)
        required_names = Manifest.read(checkpoint).dependency_names
        for directory in self.run_dir.list_dependencies():
            if directory.name not in required_names:
                with suppress(UserError):
                    names = list_dependency_files(Manifest.read(directory))
                    self._remove_files(directory, names, "a link that this run no longer needs")

    def _remove_files(self, directory: Path, names: list[str], reason: str) -> None:
        if other_files := atomic.list_other_files(directory, names):
            reason += f"; kept {len(other_files):,} added files, such as {other_files[0]}"
        self._log_deletion(directory, reason)
        atomic.remove_files(directory, names)

    def _log_deletion(self, path: Path, reason: str) -> None:
        self._log(f"deleted {path.relative_to(self.run_dir.path)}: {reason}")

    def _log_kept_checkpoint(self, checkpoint: Path, reason: str) -> None:
        if checkpoint not in self._logged_kept_paths:
            self._logged_kept_paths.add(checkpoint)
            self._log(f"kept {checkpoint.relative_to(self.run_dir.path)}: {reason}")

    def _update_link(self, name: str, step: int | None) -> None:
        link = self.run_dir.checkpoints_directory / name
        if not link.is_symlink() and (link / MANIFEST_FILE).is_file():
            # Copying the run with symlinks followed created this directory, which would go stale.
            rename_with_prefix(link, "copied")
        # Nothing depends on the links, and a mounted bucket may not support them.
        with suppress(OSError):
            if step is not None:
                atomic.replace_symlink(link, self.run_dir.get_checkpoint_path(step).name)
            elif link.is_symlink():
                link.unlink()
