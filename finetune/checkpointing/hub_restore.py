"""Finds a run's branch on the Hub before training, and downloads what `run_dir` lacks."""

import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tenacity

from finetune.checkpointing.experiment import find_experiment_difference
from finetune.checkpointing.hub_branch import (
    BranchListing,
    HubBranch,
    find_branch,
    iterate_branches,
)
from finetune.checkpointing.resume import ResumeError, find_checkpoint_read_only
from finetune.checkpointing.retention import rename_with_prefix
from finetune.checkpointing.state import TrainerState
from finetune.core import atomic, hub
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.manifest import TRAINER_STATE_FILE, CorruptCheckpointError, Manifest
from finetune.core.run_directory import PROBES_DIRECTORY, RunDirectory
from finetune.core.threads import run_in_background
from model.formats.json_file import Json

_LISTING_TIMEOUT_SECONDS = 30
_RETRY_DELAYS = (2, 8, 20, 30)
# Raises `ResumeError` if the config cannot resume the checkpoint at the given path.
type Validator = Callable[[Path], object]


class HubRestorer:
    """Updates `run_dir` from the run's branch. Only rank 0 uses it."""

    def __init__(self, args: TrainArgs, run_dir: RunDirectory, log: Callable[[str], None]) -> None:
        self._args = args
        self._run_dir = run_dir
        self._log = log

    def restore(self, validate: Validator) -> None:
        """Download this run's newest checkpoint, if the Hub has a newer one than `run_dir`.

        An unreachable Hub raises `UserError`, unless `run_dir` has a checkpoint to resume from.
        """
        has_checkpoints = bool(self._run_dir.list_checkpoint_steps())
        try:
            if has_checkpoints:
                self._fetch_newer_checkpoint(validate)
            else:
                self._fetch_run(validate)
        except UserError:
            raise
        except Exception as error:
            if has_checkpoints and hub.is_outage(error):
                detail = hub.format_error(error)
                self._log(f"The Hub is unreachable ({detail}). Uploads will be retried.")
                return
            raise UserError(
                f"cannot determine whether hub.repo_id={self._args.hub.repo_id} has checkpoints "
                f"of this run: {hub.describe_failure(error)} Nothing was trained. Run the same "
                "command again, or set hub.repo_id=null to train without the Hub."
            ) from None

    def _fetch_newer_checkpoint(self, validate: Validator) -> None:
        """Download the run's progress, if another machine has continued it."""
        checkpoint = find_checkpoint_read_only(self._run_dir, self._args)
        if checkpoint is None:
            return
        run_id = TrainerState.read(checkpoint).run_id
        future = run_in_background(lambda: find_branch(self._args.hub, self._run_dir, run_id))
        branch, listing = future.result(_LISTING_TIMEOUT_SECONDS)
        if max(listing.steps, default=0) <= self._run_dir.list_checkpoint_steps()[-1]:
            return
        stored_config = _require_config(branch, listing)
        if difference := find_experiment_difference(self._args, stored_config, ignore_length=True):
            raise UserError(
                f"the branch {branch.name} of {branch.repo_id} has this run at step "
                f"{listing.steps[-1]}, and {difference}. Restore that setting to resume it, or "
                "set hub.revision to a new name to continue from the local checkpoint."
            )
        self._download_run(branch, listing, validate)

    def _fetch_run(self, validate: Validator) -> None:
        """Download the first branch that holds the configured experiment, if there is one."""
        args = self._args
        conflicts: list[tuple[HubBranch, str]] = []
        *owned_branches, (available_branch, _) = self._list_branches()
        for branch, listing in owned_branches:
            if not listing.steps:
                continue
            stored_config = _require_config(branch, listing)
            stored_run_dir = RunDirectory(Path(stored_config["run_dir"]))
            is_requested = bool(args.hub.revision) or stored_run_dir == self._run_dir
            # A different length extends a run, unless that run is in another local directory.
            is_other_local_run = not is_requested and bool(stored_run_dir.list_checkpoint_steps())
            difference = find_experiment_difference(
                args, stored_config, ignore_length=not is_other_local_run
            )
            if not difference and not args.auto_resume:
                difference = "auto_resume is false"
            if not difference:
                try:
                    self._download_run(branch, listing, validate)
                    return
                except ResumeError as error:
                    difference = error.reason
            summary = (
                f"the branch {branch.name} of {branch.repo_id} holds another run: {difference}"
            )
            if is_requested:
                conflicts.append((branch, summary))
            else:
                self._log(f"Not resuming from the Hub, because {summary}.")
        if conflicts:
            branch, summary = conflicts[0]
            options = ["--revision", branch.name, "--local-dir", args.run_dir]
            command = shlex.join(["hf", "download", branch.repo_id, *options])
            raise UserError(
                f"{summary}. To start a new run, set hub.revision={available_branch.name}. To "
                f"resume that run with other settings, first run: {command}"
            )

    def _list_branches(self) -> list[tuple[HubBranch, BranchListing]]:
        def log_retry(retry_state: tenacity.RetryCallState) -> None:
            error = retry_state.outcome.exception() if retry_state.outcome else None
            detail = hub.format_error(error) if error else ""
            self._log(f"Waiting {retry_state.upcoming_sleep:g} s for the Hub ({detail}).")

        @tenacity.retry(
            retry=tenacity.retry_if_exception(hub.is_outage),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _RETRY_DELAYS)),
            stop=tenacity.stop_after_attempt(len(_RETRY_DELAYS) + 1),
            before_sleep=log_retry,
            reraise=True,
        )
        def list_branches() -> list[tuple[HubBranch, BranchListing]]:
            future = run_in_background(
                lambda: list(iterate_branches(self._args.hub, self._run_dir))
            )
            return future.result(_LISTING_TIMEOUT_SECONDS)

        return list_branches()

    def _download_run(self, branch: HubBranch, listing: BranchListing, validate: Validator) -> None:
        """Download the newest valid checkpoint, the best checkpoint, the metadata and probes."""
        download = _StagedDownload(branch, listing, self._run_dir)
        download.remove_unlisted_files()
        step, checkpoint = download.fetch_newest_valid_checkpoint()
        try:
            validate(checkpoint)
        except ResumeError:
            download.discard()
            raise
        best_step = TrainerState.read(checkpoint).find_best_step(listing.steps)
        paths = download.fetch_metadata_and_probes()
        if best_step is not None and best_step < step:
            with suppress(CorruptCheckpointError):
                paths.append(download.fetch_checkpoint(best_step))
        destination = self._run_dir.get_checkpoint_path(step)
        if destination.exists() and atomic.is_removed(destination):
            # It holds a user's files from a deleted checkpoint of this step.
            rename_with_prefix(destination, "files")
        # The newest checkpoint marks the download as complete, so it is moved last.
        for path in (*paths, checkpoint):
            download.move_to_run_directory(path)
        download.discard()
        self._log(f"Fetched step {step} from the branch {branch.name} of {branch.repo_id}.")


class _StagedDownload:
    """Files of one commit of a branch, in a staging directory within the run directory."""

    def __init__(self, branch: HubBranch, listing: BranchListing, run_dir: RunDirectory) -> None:
        self._branch = branch
        self._listing = listing
        self._run_dir = run_dir
        self._staging = RunDirectory(atomic.get_staging_path(run_dir.path / "download"))

    def remove_unlisted_files(self) -> None:
        """Remove the files that an interrupted download of another branch left."""
        for name in atomic.list_other_files(self._staging.path, self._listing.files):
            if not name.startswith(".cache/"):  # The client's records let it skip complete files.
                (self._staging.path / name).unlink()
        for path in sorted(self._staging.path.rglob("*"), reverse=True):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def fetch_checkpoint(self, step: int) -> Path:
        """Download and verify one checkpoint. Raises `CorruptCheckpointError`."""
        checkpoint = self._staging.get_checkpoint_path(step)
        self._fetch_directory(checkpoint.relative_to(self._staging.path).as_posix())
        Manifest.read(checkpoint).verify(checkpoint)
        return checkpoint

    def fetch_newest_valid_checkpoint(self) -> tuple[int, Path]:
        """Return the step and the staged path of the newest checkpoint that is not corrupt."""
        errors = []
        for step in reversed(self._listing.steps):
            try:
                return step, self.fetch_checkpoint(step)
            except CorruptCheckpointError as error:
                errors.append(str(error).replace(str(self._staging.path), self._branch.repo_id))
        heading = f"no checkpoint on the branch {self._branch.name} can be resumed:"
        raise UserError("\n".join([heading, *errors]))

    def fetch_metadata_and_probes(self) -> list[Path]:
        """Return the staged paths of the run's metadata files and probe directories."""
        names = [name for name in self._listing.files if self._staging.is_metadata_file(name)]
        self._fetch_files(names)
        self._fetch_directory(PROBES_DIRECTORY)
        metadata_paths = [self._staging.path / name for name in names]
        return [*metadata_paths, *self._staging.list_probes().values()]

    def move_to_run_directory(self, staged_path: Path) -> None:
        """Move a file or directory atomically. Only metrics files replace an existing path."""
        destination = self._run_dir.path / staged_path.relative_to(self._staging.path)
        if not destination.exists() or staged_path.name.startswith("metrics."):
            destination.parent.mkdir(parents=True, exist_ok=True)
            atomic.discard_staged(destination)
            staged_path.rename(atomic.get_staging_path(destination))
            atomic.commit_staged(destination)

    def discard(self) -> None:
        """Remove the staging directory."""
        shutil.rmtree(self._staging.path)

    def _fetch_directory(self, directory_name: str) -> None:
        prefix = f"{directory_name}/"
        self._fetch_files([name for name in self._listing.files if name.startswith(prefix)])

    def _fetch_files(self, names: list[str]) -> None:
        hub.download_files(
            self._branch.repo_id, names, self._listing.commit, local_dir=self._staging.path
        )


def _require_config(branch: HubBranch, listing: BranchListing) -> Json:
    stored_config = branch.read_config(listing)
    if stored_config is None:
        raise UserError(
            f"the branch {branch.name} of {branch.repo_id} has checkpoints without a readable "
            f"{TRAINER_STATE_FILE}. Choose another hub.revision."
        )
    return stored_config
