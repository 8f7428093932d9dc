"""Uploads checkpoints to the Hub on a background thread. Training never waits for it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

import tenacity

from finetune.checkpointing.experiment import find_experiment_difference
from finetune.checkpointing.hub_branch import BranchListing, find_branch
from finetune.checkpointing.model_card import format_load_code, render_model_card
from finetune.checkpointing.retention import RetentionManager
from finetune.core import hub
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.manifest import Manifest
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import DEPENDENCIES_DIRECTORY, MANIFEST_FILE
from finetune.core.threads import run_in_background
from model.formats.json_file import Json

_MAX_RETRY_DELAY_SECONDS = 120
# After training has ended, the uploader stops after this many failed attempts.
_MAX_FINAL_ATTEMPTS = 5
_FIRST_FINAL_RETRY_DELAY_SECONDS = 0.5


class HubUploader:
    """Uploads the checkpoints that the run's branch lacks. Only rank 0 uses it.

    An outage is retried with exponential backoff. Any other error is retried only after the next
    save and at the end of training.
    """

    def __init__(
        self, args: TrainArgs, retention: RetentionManager, log: Callable[[str], None]
    ) -> None:
        self._args = args
        self._retention = retention
        self._run_dir = retention.run_dir
        self._log = log
        self._uploaded_steps: set[int] = set()
        self._newest_branch_step = 0
        self._last_uploaded_probe_step = -1
        self._is_connected = False
        self._is_in_collection = False
        self._is_finishing = False
        self._is_canceled = False
        self._is_failing = False
        # The number of attempts that started after `finish` was called.
        self._final_attempt_count = 0
        self._last_failure = "the upload did not finish in time."
        self._wake_event = threading.Event()

    def start(self, run_id: str) -> None:
        """Start the upload thread for the run `run_id`."""
        self._run_id = run_id
        self._future = run_in_background(self._run_upload_loop)

    def wake_upload_thread(self) -> None:
        """Wake the upload thread after a checkpoint was saved."""
        self._wake_event.set()

    def finish(self, timeout: float | None) -> None:
        """Wait until the remaining uploads succeed or fail, for at most `timeout` seconds."""
        self._is_finishing = True
        self._wake_event.set()
        wait([self._future], timeout)
        self._is_canceled = True
        if pending_steps := self._list_pending_steps():
            self._log(
                f"Step {pending_steps[-1]} is saved on disk but is not on the Hub. Run the same "
                "command again to upload it."
            )
        elif steps := self._run_dir.list_checkpoint_steps():
            code = format_load_code(self._run_dir.get_checkpoint_path(steps[-1]), self._branch)
            self._log(f"Step {steps[-1]} is on the Hub. Load it with:\n  {code}")

    def require_all_uploaded(self) -> None:
        """Raise `UserError` if a checkpoint is not on the Hub. Call it after `finish`."""
        if pending_steps := self._list_pending_steps():
            raise UserError(
                f"training has finished, but step {pending_steps[-1]} is not on the Hub: "
                f"{self._last_failure} Run the same command again to upload it."
            )

    def _list_pending_steps(self) -> list[int]:
        steps = self._run_dir.list_checkpoint_steps()
        return [step for step in steps if step not in self._uploaded_steps]

    def _run_upload_loop(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(hub.is_outage),
            wait=self._compute_retry_delay,
            sleep=self._sleep_before_retry,
            stop=lambda _: self._is_canceled or self._final_attempt_count >= _MAX_FINAL_ATTEMPTS,
        )
        while True:
            # The attempt has logged its error, and no upload error may stop training.
            with suppress(Exception):
                retrying(self._attempt_upload)
            if self._is_canceled or self._final_attempt_count:
                return
            self._wake_event.wait()

    def _compute_retry_delay(self, retry_state: tenacity.RetryCallState) -> float:
        if self._final_attempt_count:  # The backoff restarts, because the user is now waiting.
            return _FIRST_FINAL_RETRY_DELAY_SECONDS * 2 ** (self._final_attempt_count - 1)
        return tenacity.wait_exponential(max=_MAX_RETRY_DELAY_SECONDS)(retry_state)

    def _sleep_before_retry(self, seconds: float) -> None:
        if self._final_attempt_count:
            time.sleep(seconds)
        else:
            self._wake_event.wait(seconds)

    def _attempt_upload(self) -> None:
        # The event is cleared before the flag is read, so that no call of `finish` is missed.
        self._wake_event.clear()
        if self._is_finishing:
            self._final_attempt_count += 1
        try:
            self._upload_pending_checkpoints()
        except Exception as error:
            is_user_error = isinstance(error, UserError)
            self._last_failure = str(error) if is_user_error else hub.describe_failure(error)
            if not self._is_failing:
                self._log(f"An upload failed: {self._last_failure} Training continues.")
            self._is_failing = True
            self._is_connected = False
            raise
        self._is_failing = False

    def _upload_pending_checkpoints(self) -> None:
        while not self._is_canceled and (pending_steps := self._list_pending_steps()):
            if not self._is_connected:
                self._connect_to_branch()
                continue
            # The newest checkpoint goes first, because a replacement machine resumes from it.
            step = pending_steps[-1]
            with self._retention.protect_during_upload(step) as checkpoint_exists:
                if checkpoint_exists:
                    self._upload_checkpoint(step)
            self._uploaded_steps.add(step)
        slug = self._args.hub.collection_slug
        if slug and self._uploaded_steps and not self._is_in_collection:
            branch = self._branch
            branch.api.add_collection_item(slug, branch.repo_id, "model", exists_ok=True)
            self._is_in_collection = True

    def _connect_to_branch(self) -> None:
        """Find or claim the run's branch, and record which checkpoints it already has."""
        self._branch, listing = find_branch(self._args.hub, self._run_dir, self._run_id)
        if listing.owner is None:
            if not self._branch.try_claim(self._run_id):
                # This is retried like an outage, and the retry finds the next available branch.
                raise ConnectionError(f"another run claimed the branch {self._branch.name} first")
            self._log(f"Uploading to the branch {self._branch.name} of {self._branch.repo_id}.")
        self._reject_diverged_branch(listing)
        self._newest_branch_step = max(listing.steps, default=0)
        self._uploaded_steps |= {
            step for step in self._list_pending_steps() if self._is_on_branch(step, listing)
        }
        # A stop can defer a probe until after its step was uploaded, so that probe is sent again.
        self._last_uploaded_probe_step = max(
            self._last_uploaded_probe_step, max(self._uploaded_steps, default=0) - 1
        )
        self._is_connected = True

    def _reject_diverged_branch(self, listing: BranchListing) -> None:
        """Raise if a copy of this run directory has continued the branch with other settings."""
        stored_config = self._branch.read_config(listing)
        if stored_config is None:
            return
        difference = find_experiment_difference(self._args, stored_config, ignore_length=True)
        step = listing.steps[-1]
        if not difference or self._is_on_branch(step, listing):
            return
        if not self._has_same_metrics(step, listing):
            raise UserError(
                f"the branch {self._branch.name} of {self._branch.repo_id} has step {step} from "
                f"another copy of this run, and {difference}. Set hub.revision to a new name."
            )

    def _has_same_metrics(self, step: int, listing: BranchListing) -> bool:
        """Return whether the local run includes the branch's `step`, which may be pruned here."""

        def find_record(metrics_path: Path) -> Json | None:
            records = read_metrics(metrics_path)
            return next((record for record in records if record["step"] == step), None)

        local_path = self._run_dir.get_metrics_path("train")
        name = self._get_branch_path(local_path)
        if name not in listing.files:
            return False
        (branch_path,) = hub.download_files(self._branch.repo_id, [name], listing.commit)
        # The records are compared as text, because NaN does not equal itself.
        return repr(find_record(local_path)) == repr(find_record(branch_path))

    def _is_on_branch(self, step: int, listing: BranchListing) -> bool:
        if step not in listing.steps:
            return False
        manifest_path = self._run_dir.get_checkpoint_path(step) / MANIFEST_FILE
        content = self._branch.read_file(self._get_branch_path(manifest_path), listing.commit)
        return manifest_path.is_file() and content == manifest_path.read_bytes()

    def _get_branch_path(self, path: Path) -> str:
        return path.relative_to(self._run_dir.path).as_posix()

    def _upload_checkpoint(self, step: int) -> None:
        checkpoint = self._run_dir.get_checkpoint_path(step)
        paths = [*self._list_checkpoint_files(checkpoint), *self._list_probe_files(step)]
        files: dict[str, Path | bytes] = {self._get_branch_path(path): path for path in paths}
        # If another machine has trained further, its metrics and model card must not be replaced.
        if self._run_dir.list_checkpoint_steps()[-1] >= self._newest_branch_step:
            for path in self._run_dir.list_metadata_files():
                # The content is read now, because these files grow during the upload.
                files[self._get_branch_path(path)] = path.read_bytes()
            if step > max(self._uploaded_steps, default=0):
                files["README.md"] = render_model_card(checkpoint, self._branch).encode()
        self._branch.commit_files(files, f"Step {step}")
        self._last_uploaded_probe_step = max(self._last_uploaded_probe_step, step)

    def _list_checkpoint_files(self, checkpoint: Path) -> list[Path]:
        manifest = Manifest.read(checkpoint)
        names = manifest.list_expected_files(checkpoint)
        if not self._args.hub.private:
            # A public upload includes the base, which loading needs, and excludes the teacher.
            teacher_names = manifest.dependency_names - set(manifest.base.dependencies or ())
            prefixes = tuple(f"{DEPENDENCIES_DIRECTORY}/{name}/" for name in teacher_names)
            names = [name for name in names if not name.startswith(prefixes)]
        return [checkpoint / name for name in (*names, MANIFEST_FILE)]

    def _list_probe_files(self, step: int) -> list[Path]:
        """Return the files of the probes up to `step` that are not yet uploaded."""
        paths: list[Path] = []
        for probe_step, directory in self._run_dir.list_probes().items():
            if self._last_uploaded_probe_step < probe_step <= step:
                paths += directory.iterdir()
        if self._args.hub.private:
            return paths
        # The samples are the user's data, so they go only to a private repo.
        return [path for path in paths if not path.name.endswith("_data.jsonl")]
