"""The arguments of `finetune.train` that a config cannot hold, and their rules for resuming."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.checkpointing.resume import ResumeError
from finetune.checkpointing.state import TrainerState
from finetune.core.callback import Callback
from finetune.core.config.functions import CallableReference, get_function_name
from finetune.core.config.train_args import TrainArgs
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.data.dataset import EVAL_KEYS, TRAIN_KEYS
from finetune.data.in_memory import ROWS_FILE_PATTERN, InMemoryRows, is_plain_text, names_rows_file
from finetune.training.preflight import PreflightResult

# The keys of `TrainerState.resume_invariants`. Runs without a loss function may lack them.
_FUNCTION_KEY = "loss_function"
_FIELDS_KEY = "sample.fields"


@dataclass(frozen=True)
class RowsFiles:
    """The files of `train_data` and `eval_data`, where those were passed."""

    train_path: Path | None
    eval_path: Path | None

    def apply(self, args: TrainArgs) -> TrainArgs:
        """Return `args` with each file as the only training or eval data."""
        for path, keys in ((self.train_path, TRAIN_KEYS), (self.eval_path, EVAL_KEYS)):
            if path:
                chat_key, text_key = keys
                entries: dict[str, Any] = dict.fromkeys(keys, ())
                entries[text_key if is_plain_text(path, args.data) else chat_key] = (str(path),)
                args = replace(args, data=replace(args.data, **entries))
        return args


@dataclass(frozen=True)
class PythonInputs:
    """All are absent in a run from the command line."""

    train_data: Any = None
    eval_data: Any = None
    callbacks: Sequence[Callback] = ()
    loss_function: Callable[..., Any] | None = None

    @property
    def loss_function_name(self) -> str | None:
        """The name that checkpoints record."""
        if self.loss_function is None:
            return None
        return get_function_name(CallableReference(self.loss_function))

    def validate(self, args: TrainArgs) -> None:
        """Raise UserError for an invalid callback or loss function."""
        if not isinstance(self.callbacks, list | tuple):
            raise UserError(f"callbacks must be a list, got {self.callbacks!r}.")
        for index, callback in enumerate(self.callbacks):
            if not isinstance(callback, Callback):
                raise UserError(
                    f"callbacks[{index}] must be an instance of a subclass of finetune.Callback, "
                    f"got {callback!r}."
                )
        if self.loss_function is None:
            return
        if not callable(self.loss_function):
            raise UserError(f"loss_function must be a function, got {self.loss_function!r}.")
        if args.knowledge_distillation.teacher_name_or_path:
            raise UserError(
                "loss_function and knowledge_distillation.teacher_name_or_path both define the "
                "loss. Remove one of them."
            )

    def write_rows(self, directory: Path, distributed: DistributedContext) -> RowsFiles:
        """Save the rows as files under `directory`. Collective operation."""
        return RowsFiles(
            _write_shared_file("train_data", self.train_data, directory, distributed),
            _write_shared_file("eval_data", self.eval_data, directory, distributed),
        )

    def validate_resume(self, args: TrainArgs, stored: TrainerState, checkpoint: Path) -> None:
        """Raise `ResumeError` if the run of `checkpoint` had other arguments than this call."""
        stored_name, name = stored.resume_invariants.get(_FUNCTION_KEY), self.loss_function_name
        if stored_name and not name:
            raise ResumeError(
                f"{checkpoint} was trained with loss_function={stored_name}, which only Python can "
                "pass. Resume with finetune.train(config, loss_function=...), or choose a new "
                f"run_dir and set `init_from: {checkpoint}` to continue without it."
            )
        if name and not stored_name:
            raise ResumeError(
                f"{checkpoint} was trained without a loss_function. Remove loss_function={name}, "
                f"or choose a new run_dir and set `init_from: {checkpoint}`."
            )
        had_rows = any(names_rows_file(stored.config[f"data.{key}"]) for key in TRAIN_KEYS)
        if had_rows and not any(getattr(args.data, key) for key in TRAIN_KEYS):
            raise ResumeError(
                f"{checkpoint} was trained on train_data from Python. Pass the same rows, or "
                f"resume with {checkpoint.parents[1] / 'args.yaml'}, which names their copy."
            )

    def record_invariants(
        self, state: TrainerState, stored: TrainerState | None, fields_fingerprint: str | None
    ) -> None:
        """Add the loss function and its fields to `state`, and validate them against `stored`."""
        name = self.loss_function_name
        state.resume_invariants |= {_FUNCTION_KEY: name, _FIELDS_KEY: fields_fingerprint}
        if not (name and stored):
            return
        if stored.resume_invariants[_FIELDS_KEY] != fields_fingerprint:
            raise ResumeError(
                "the training rows have other fields than when the run started, and loss_function "
                "receives them as sample.fields. Pass the same rows, or choose a new run_dir."
            )
        change = self.describe_change(stored)
        if change and stored.step >= state.total_steps:
            raise ResumeError(
                f"this run has finished, so the change `{change}` has no effect. Choose another "
                "run_dir, or increase max_steps or epochs to train further."
            )

    def describe_change(self, stored: TrainerState | None) -> str | None:
        """Describe a change of the loss function's name, such as after a correction."""
        name = self.loss_function_name
        stored_name = stored.resume_invariants.get(_FUNCTION_KEY) if stored else name
        return None if stored_name == name else f"loss_function: {stored_name} -> {name}"


def remove_unused_rows(
    preflight: PreflightResult, run_directory: Path, log: Callable[[str], None]
) -> None:
    """Delete the copies of rows that earlier calls wrote, and that this run does not use."""
    used_paths = {file.path.resolve() for file in preflight.dataset.train.files}
    # With `no_eval`, the dataset does not have the eval files.
    for key in EVAL_KEYS:
        used_paths |= {Path(entry).resolve() for entry in getattr(preflight.args.data, key)}
    for path in list(run_directory.glob(ROWS_FILE_PATTERN)):
        if path.resolve() not in used_paths:
            log(f"deleted {path.relative_to(run_directory)}: a copy of rows that are not in use")
            path.unlink()
            with suppress(OSError):  # The directory has other files.
                path.parent.rmdir()


def _write_shared_file(
    name: str, value: Any, run_directory: Path, distributed: DistributedContext
) -> Path | None:
    if value is None:
        return None
    rows = distributed.run_on_all_ranks(lambda: InMemoryRows(name, value))
    paths = distributed.all_gather_json(distributed.run_on_all_ranks(rows.compute_relative_path))
    for rank, relative_path in enumerate(paths):
        if relative_path != paths[0]:
            raise UserError(
                f"rank {rank} has another {name} than rank 0. Pass all rows in the same order on "
                "every rank, and seed any shuffle; the trainer divides them among the ranks."
            )
    path = run_directory / paths[0]
    distributed.run_on_rank_zero(lambda: rows.write(path))
    return path
