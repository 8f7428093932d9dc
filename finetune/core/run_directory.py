"""The layout of a run directory, and the lock that gives one job exclusive access to it."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from finetune.core import atomic
from finetune.core.console import print_escaped
from finetune.core.errors import UserError
from finetune.core.locks import acquire_lock

MANIFEST_FILE = "manifest.json"
DEPENDENCIES_DIRECTORY = "dependencies"
PROBES_DIRECTORY = "learning_dynamics"
PROBE_FILES = (
    "metrics.json",
    "weights.safetensors",
    *(
        f"{split}_{name}"
        for split in ("train", "val")
        for name in ("activations.safetensors", "gradients.safetensors", "data.jsonl")
    ),
)
_METADATA_PATTERNS = (
    "args.yaml",
    "metrics.train.jsonl",
    "metrics.eval.jsonl",
    "logs/train.log",
    "eval_results/step_*.json",
)
# Identifies an args.yaml that the trainer wrote. Existing runs depend on this exact text.
_ARGS_HEADER = "# Written by fsdp-finetune: this run's config"
_LOCK_FILE = ".run.lock"
# The workers of a killed launcher hold the lock until they detect that it has exited.
_LOCK_TIMEOUT_SECONDS = 2


def parse_checkpoint_step(directory: Path) -> int | None:
    """Return the step in a name such as `checkpoint_000100`, or None for any other name."""
    match = re.fullmatch(r"checkpoint_(\d{6,})", directory.name)
    return int(match[1]) if match else None


def _list_paths_by_step(directory: Path, name_regex: str) -> dict[int, Path]:
    """Return the matching entries in step order. Group 1 of `name_regex` captures the step."""
    entries = []
    for path in directory.glob("step_*"):
        if match := re.fullmatch(name_regex, path.name):
            entries.append((int(match[1]), path))
    return dict(sorted(entries))


@dataclass(frozen=True)
class RunDirectory:
    """The paths within a run directory. The directory itself need not exist."""

    path: Path

    @property
    def args_path(self) -> Path:
        """The run's saved config."""
        return self.path / "args.yaml"

    @property
    def logs_directory(self) -> Path:
        """The directory of `train.log` and profiler traces."""
        return self.path / "logs"

    @property
    def checkpoints_directory(self) -> Path:
        """The directory of the checkpoints, and of the links `latest` and `best`."""
        return self.path / "checkpoints"

    @property
    def save_request_path(self) -> Path:
        """The file whose creation requests a checkpoint from the running job."""
        return self.path / ".save-requested"

    @property
    def report_path(self) -> Path:
        """The run's HTML report."""
        return self.path / "report.html"

    @property
    def high_loss_rows_path(self) -> Path:
        """The training rows with the highest relative loss, and excerpts of their text."""
        return self.path / "high_loss_rows.json"

    def get_metrics_path(self, split: str) -> Path:
        """Return the metrics file of `split`, which is `train` or `eval`."""
        return self.path / f"metrics.{split}.jsonl"

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the checkpoint directory of `step`."""
        return self.checkpoints_directory / f"checkpoint_{step:06d}"

    def get_eval_result_path(self, step: int) -> Path:
        """Return the evaluation result file of `step`."""
        return self.path / "eval_results" / f"step_{step}.json"

    def list_eval_results(self) -> dict[int, Path]:
        """Return the existing evaluation result files by step, in ascending order."""
        return _list_paths_by_step(self.path / "eval_results", r"step_(\d+)\.json")

    def get_predictions_path(self, step: int) -> Path:
        """Return the file of the answers that were generated at `step`. It is never uploaded."""
        return self.path / "eval_results" / f"predictions_step_{step}.jsonl"

    def list_predictions(self) -> dict[int, Path]:
        """Return the existing predictions files by step, in ascending order."""
        return _list_paths_by_step(self.path / "eval_results", r"predictions_step_(\d+)\.jsonl")

    def get_probe_path(self, step: int) -> Path:
        """Return the probe directory of `step`."""
        return self.path / PROBES_DIRECTORY / f"step_{step:06d}"

    def list_probes(self) -> dict[int, Path]:
        """Return the existing probe directories by step, in ascending order."""
        return _list_paths_by_step(self.path / PROBES_DIRECTORY, r"step_(\d{6,})")

    def list_checkpoint_steps(self) -> list[int]:
        """Return the steps of the existing checkpoints, in ascending order.

        The order comes from directory names, because copying a run changes modification times.
        """
        directories = self.checkpoints_directory.glob("checkpoint_*")
        steps = (parse_checkpoint_step(path) for path in directories if not atomic.is_removed(path))
        return sorted(step for step in steps if step is not None)

    def list_dependencies(self) -> list[Path]:
        """Return the checkpoints of other runs that are linked into `dependencies/`."""
        directories = (self.path / DEPENDENCIES_DIRECTORY).glob("checkpoint_*")
        return sorted(path for path in directories if not atomic.is_removed(path))

    def read_best_step(self) -> int | None:
        """Return the step that `checkpoints/best` links to, or None if there is no valid link."""
        checkpoint = (self.checkpoints_directory / "best").resolve()
        return None if atomic.is_removed(checkpoint) else parse_checkpoint_step(checkpoint)

    def is_metadata_file(self, name: str) -> bool:
        """Return whether the relative path `name` is a config, metrics, log or eval result file."""
        # The leading slash anchors the pattern, since `Path.match` matches from the right.
        return any(Path("/", name).match(f"/{pattern}") for pattern in _METADATA_PATTERNS)

    def list_metadata_files(self) -> list[Path]:
        """Return the existing config, metrics, log and eval result files."""
        return sorted(file for pattern in _METADATA_PATTERNS for file in self.path.glob(pattern))

    def write_args(self, config_yaml: str, resolved_values: dict[str, object]) -> None:
        """Atomically write `args.yaml`.

        `resolved_values` has the value that each `auto` key resolved to. They are written as a
        comment, so that the keys themselves remain `auto`.
        """
        summary = ", ".join(f"{key}: {value}" for key, value in resolved_values.items())
        header = f"{_ARGS_HEADER}. It can be run again.\n# Last run with {summary}\n"
        atomic.write_text(self.args_path, header + config_yaml)

    def has_generated_args(self) -> bool:
        """Return whether `args.yaml` exists and was written by `write_args`."""
        if not self.args_path.is_file():
            return False
        return self.args_path.read_bytes().startswith(_ARGS_HEADER.encode())

    def is_locked(self) -> bool:
        """Return whether a running job holds the lock."""
        try:
            with acquire_lock(self.path / _LOCK_FILE, timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and hold its exclusive lock within the block.

        Raises UserError if another job holds the lock, or if a run would overwrite files that the
        trainer did not write.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        holder_path = self.path / ".run.holder"
        try:
            lock = acquire_lock(
                self.path / _LOCK_FILE, _LOCK_TIMEOUT_SECONDS, self._exit_after_takeover
            )
        except Timeout as error:
            holder = holder_path.read_text() if holder_path.is_file() else "an unknown process"
            raise UserError(
                f"another job is running in {self.path}: {holder} holds {error.lock_file}. "
                "Stop it, or choose another run_dir."
            ) from None
        with lock:
            self._reject_foreign_files()
            with suppress(OSError):
                holder_path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
            yield

    def _exit_after_takeover(self) -> None:
        """Exit immediately, because two jobs must never write to one run directory."""
        message = f"error: this job was suspended, and another job took the lock on {self.path}"
        print_escaped(message, sys.stderr)
        os._exit(1)

    def _reject_foreign_files(self) -> None:
        if self.has_generated_args():
            return
        if any(self.checkpoints_directory.glob(f"checkpoint_*/{MANIFEST_FILE}")):
            return
        output_paths = [
            self.args_path,
            self.get_metrics_path("train"),
            self.get_metrics_path("eval"),
            self.report_path,
            self.high_loss_rows_path,
            *self.list_probes().values(),
            *self.list_eval_results().values(),
            *self.list_predictions().values(),
            *map(self.get_checkpoint_path, self.list_checkpoint_steps()),
        ]
        for path in output_paths:
            if path.exists():
                raise UserError(
                    f"{path} was not written by this trainer, and a run would overwrite it. "
                    "Move it, or choose another run_dir."
                )
