"""Selects the checkpoint that a run resumes from, and validates the config against it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from finetune.checkpointing.retention import rename_with_prefix
from finetune.checkpointing.state import TrainerState
from finetune.core.cache import hash_json
from finetune.core.config.loader import flatten_config
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.manifest import (
    STATE_DIRECTORY,
    TRAINER_STATE_FILE,
    CorruptCheckpointError,
    Manifest,
    has_optimizer_state,
)
from finetune.core.relocation import Relocation
from finetune.core.run_directory import RunDirectory
from finetune.data.dataset import TRAIN_KEYS, Dataset
from finetune.data.in_memory import names_rows_file
from model.formats.json_file import Json

# Changing these settings has no effect on a finished run.
_TRAINING_KEY_PREFIXES = (
    "optim.",
    "max_norm",
    "lora.dropout",
    "skip_steps",
    "save_adapters",
    "knowledge_distillation.",
    "learning_dynamics.enable",
)
# These invariants are fingerprints, so an error describes the change instead of printing them.
_FINGERPRINT_CHANGES = {
    "model_id_or_path": "has different weights",
    "data.instruct_data": "yields different samples or sampling weights",
    "data.data": "yields different samples or sampling weights",
    "sparsity.keep": "or `sparsity.min_fraction` masks different layers",
}
_ROW_CHANGES = (
    "If the files are unchanged, that release misread them: this one honors flags that exclude a "
    "row or a turn, keeps the context beside mapped columns, keeps numbers and TSV quotation marks "
    "as written, distinguishes control tokens from their spelling, and renders each row in its own "
    "thinking mode"
)


class ResumeError(UserError):
    """The config describes a different run than the one that a checkpoint belongs to.

    `reason` is the difference without the remedy, if the message separates the two.
    """

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message


def find_checkpoint(
    run_dir: RunDirectory, args: TrainArgs, log: Callable[[str], None]
) -> Path | None:
    """Return the newest valid checkpoint of `run_dir`, else that of `resume_from`, else None.

    Corrupt checkpoints that are newer than the result are renamed, and each rename is logged.
    """
    steps = run_dir.list_checkpoint_steps()
    if not steps:
        return _find_requested_checkpoint(args)
    if not args.auto_resume:
        raise UserError(
            f"auto_resume is false, and {run_dir.path} has checkpoints. Choose another "
            "run_dir, or set auto_resume=true to resume from them."
        )
    return _find_newest_valid_checkpoint(run_dir, steps, log)


def find_checkpoint_read_only(run_dir: RunDirectory, args: TrainArgs) -> Path | None:
    """Like `find_checkpoint`, but rename nothing and verify only the trainer state."""
    for step in reversed(run_dir.list_checkpoint_steps()):
        with suppress(CorruptCheckpointError):
            checkpoint = run_dir.get_checkpoint_path(step)
            Manifest.read(checkpoint).verify(checkpoint, prefix=TRAINER_STATE_FILE)
            return checkpoint
    return _find_requested_checkpoint(args)


def _find_requested_checkpoint(args: TrainArgs) -> Path | None:
    if not args.resume_from:
        return None
    path = Path(args.resume_from).expanduser().resolve()
    if steps := RunDirectory(path).list_checkpoint_steps():
        path = RunDirectory(path).get_checkpoint_path(steps[-1])
    if not path.is_dir():
        raise UserError(
            f"resume_from: {args.resume_from} does not exist. Set it to a run directory or a "
            "checkpoint directory."
        )
    Manifest.read(path).verify(path)
    return path


def _find_newest_valid_checkpoint(
    run_dir: RunDirectory, steps: list[int], log: Callable[[str], None]
) -> Path:
    errors: dict[Path, str] = {}
    any_has_state = any(has_optimizer_state(run_dir.get_checkpoint_path(step)) for step in steps)
    for step in reversed(steps):
        checkpoint = run_dir.get_checkpoint_path(step)
        try:
            _verify_checkpoint(checkpoint, step, require_state=any_has_state)
        except CorruptCheckpointError as error:
            errors[checkpoint] = str(error)
            continue
        for corrupt_checkpoint, message in errors.items():
            new_path = rename_with_prefix(corrupt_checkpoint, "damaged")
            log(f"{message}. It was renamed to {new_path.name}.")
        return checkpoint
    heading = f"no checkpoint in {run_dir.path} can be resumed:"
    remedy = "Nothing was changed. Restore a checkpoint from a backup, or choose another run_dir."
    raise UserError("\n".join([heading, *errors.values(), remedy]))


def _verify_checkpoint(checkpoint: Path, step: int, require_state: bool) -> None:
    """With `require_state`, a missing `state/` that the manifest lists counts as corruption."""
    manifest = Manifest.read(checkpoint)
    manifest.verify(checkpoint)
    if manifest.step != step:
        raise CorruptCheckpointError(f"{checkpoint} is misnamed: it holds step {manifest.step}")
    if require_state and manifest.state_files and not has_optimizer_state(checkpoint):
        raise CorruptCheckpointError(f"{checkpoint} has no {STATE_DIRECTORY}/")


def reject_ignored_start(args: TrainArgs, stored_state: TrainerState, checkpoint: Path) -> None:
    """Raise if `resume_from` or `init_from` is new, since a run's own checkpoint takes precedence.

    `args` has absolute paths, and `checkpoint` is the newest one in `args.run_dir`.
    """
    relocation = Relocation(Path(stored_state.config["run_dir"]), Path(args.run_dir))
    for key in ("resume_from", "init_from"):
        requested = getattr(args, key)
        recorded = stored_state.config[key]
        if requested is None or relocation.is_same_path(recorded, requested):
            continue
        path = Path(requested).resolve()
        if key == "resume_from" and path in (checkpoint, Path(args.run_dir)):
            continue
        was_moved = recorded and Path(recorded).is_absolute() and not Path(recorded).exists()
        if not was_moved or path.is_relative_to(args.run_dir):
            raise ResumeError(
                f"{key}={requested} would be ignored: run_dir {args.run_dir} already has a "
                f"checkpoint at step {stored_state.step}. Choose a new run_dir to start from "
                f"{key}, or remove {key} to resume."
            )


def require_optimizer_state(checkpoint: Path) -> None:
    """Raise `UserError` if `checkpoint` has no optimizer state."""
    if not has_optimizer_state(checkpoint):
        raise UserError(
            f"{checkpoint} holds weights only (see num_state_keep), so it cannot be resumed "
            f"exactly. To continue training, {_format_new_run_remedy(checkpoint)}."
        )


def _format_new_run_remedy(checkpoint: Path) -> str:
    return f"choose a new run_dir and set `init_from: {checkpoint}` to start from its weights"


def compute_resume_invariants(
    args: TrainArgs, base_fingerprint: str, dataset: Dataset, pruned_layers: list[str]
) -> Json:
    """Return the values that must not change when a run resumes, by config key.

    A data file is identified by its tokens and a model by its weights, so both may be moved.
    """
    invariants: Json = {
        "lora.enable": args.lora.enable,
        "random_init": args.random_init,
        "seed": args.seed,
    }
    if args.lora.enable:
        invariants |= {
            "lora.rank": args.lora.rank,
            "lora.scaling": args.lora.scaling,
            "lora.targets": list(args.lora.targets),
            "lora.train_embeddings": args.lora.train_embeddings,
            "quantize": args.quantize,
        }
    invariants |= {
        "new_tokens": list(args.new_tokens),
        "model_id_or_path": base_fingerprint,
        "seq_len": dataset.seq_len,
        "sparsity.keep": hash_json(pruned_layers),
    }
    for key in TRAIN_KEYS:
        invariants[f"data.{key}"] = [
            [source.fingerprint, source.location.weight]
            for source in dataset.sources
            if source.key == key
        ]
    return invariants | {
        "data.shuffle": args.data.shuffle or not args.data.data,
        "data.instruct.shuffle": args.data.instruct.shuffle or not args.data.instruct_data,
        "data.eval_fraction": args.data.eval_fraction,
        "data.too_long": [len(dataset.train), int(dataset.train.lengths.sum())],
    }


def list_changed_keys(previous: Json, current: Json) -> list[str]:
    """Return the keys that both dicts have with different values, in the order of `current`."""
    return [key for key in current if key in previous and previous[key] != current[key]]


def validate_resume(
    stored: TrainerState, current: TrainerState, checkpoint: Path, dataset: Dataset
) -> None:
    """Raise `ResumeError` unless `current` can continue from `stored`, read from `checkpoint`."""
    is_from_first_release = "data.system" not in stored.config
    # A key that is newer than the checkpoint had its default value.
    defaults = flatten_config(TrainArgs(model_id_or_path="", run_dir=""))
    stored = replace(stored, config=defaults | stored.config)
    if is_from_first_release and (reason := _describe_reader_change(stored, current, dataset)):
        raise ResumeError(
            f"{reason}. The run cannot resume exactly. Review the data with `finetune check`. Then "
            f"train in a new run_dir, from the start or with `init_from: {checkpoint}`.",
            reason,
        )
    reason = _describe_invariant_change(stored, current) or _describe_batch_change(stored, current)
    if reason:
        raise ResumeError(
            f"{reason}, so this is not the run that {checkpoint} belongs to. Revert the change, "
            f"or {_format_new_run_remedy(checkpoint)}.",
            reason,
        )
    has_same_limit = stored.config["early_stopping_evals"] == current.config["early_stopping_evals"]
    if stored.step >= current.total_steps or (stored.has_stopped_early and has_same_limit):
        for key in list_changed_keys(stored.config, current.config):
            if key.startswith(_TRAINING_KEY_PREFIXES):
                raise ResumeError(
                    f"{_describe_change(key, stored, current)}, but this run has finished, so the "
                    "change has no effect. Choose another run_dir, or increase max_steps or "
                    "epochs to train further."
                )
    new_skip_steps = set(current.config["skip_steps"]) - set(stored.config["skip_steps"])
    if new_skip_steps and min(new_skip_steps) <= stored.step:
        raise ResumeError(
            f"`skip_steps` includes step {min(new_skip_steps)}, which {checkpoint} has already "
            "trained on. Choose a new run_dir, and set resume_from to an earlier checkpoint."
        )


def _describe_change(key: str, stored: TrainerState, current: TrainerState) -> str:
    return f"`{key}` was {stored.config[key]} and is now {current.config[key]}"


def _list_changed_data_keys(stored: TrainerState, current: TrainerState) -> list[str]:
    """Return the changed config keys that can change the training samples."""
    return [
        key
        for key in list_changed_keys(stored.config, current.config)
        if key.startswith(("data.", "seq_len")) and "eval_" not in key
    ]


def _describe_reader_change(
    stored: TrainerState, current: TrainerState, dataset: Dataset
) -> str | None:
    """Explain why the data of a run from release 0.1.0 yields other samples, if it does."""
    changed_invariants = list_changed_keys(stored.resume_invariants, current.resume_invariants)
    keys = [key for key in TRAIN_KEYS if f"data.{key}" in changed_invariants]
    if not keys:
        return None
    stored_sample_count, stored_token_count = stored.resume_invariants["data.too_long"]
    sample_count, token_count = current.resume_invariants["data.too_long"]
    parts = [
        f"`data.{keys[0]}` yields different samples than in release 0.1.0, which started this run: "
        f"{stored_sample_count:,} with {stored_token_count:,} tokens then, and {sample_count:,} "
        f"with {token_count:,} tokens now"
    ]
    parts += [
        _describe_change(key, stored, current) for key in _list_changed_data_keys(stored, current)
    ]
    skipped_files = [
        text
        for source in dataset.sources
        if source.key in keys
        for text in source.location.describe_skipped_files()
    ]
    if skipped_files:
        parts.append(
            "That release trained every data file of a directory or a pattern, and this one skips "
            + "; ".join(skipped_files)
        )
    else:
        parts.append(_ROW_CHANGES)
    return ". ".join(parts)


def _describe_invariant_change(stored: TrainerState, current: TrainerState) -> str | None:
    """Describe the first changed invariant, and the changed settings that may have caused it."""
    changed_invariants = list_changed_keys(stored.resume_invariants, current.resume_invariants)
    if not changed_invariants:
        return None
    invariant = changed_invariants[0]
    changed_keys = list_changed_keys(stored.config, current.config)
    # A setting that changes the tokens or the weights is detected through their fingerprint.
    if invariant.startswith("data."):
        causes = _list_changed_data_keys(stored, current)
    else:
        causes = [key for key in changed_keys if key in (invariant, "init_from")]
    if invariant in changed_keys and invariant not in causes:
        causes.append(invariant)
    descriptions = [_describe_change(key, stored, current) for key in causes]
    if causes == [invariant] and names_rows_file(current.config[invariant]):
        return "train_data has other rows than when the run started"
    if invariant in _FINGERPRINT_CHANGES or not descriptions:
        effect = _FINGERPRINT_CHANGES.get(invariant, "yields different samples")
        descriptions.insert(0, f"`{invariant}` {effect}")
    return "; ".join(descriptions)


def _describe_batch_change(stored: TrainerState, current: TrainerState) -> str | None:
    """Describe a change of the rows per step that no change of the world size accounts for."""
    stored_rows_per_rank = stored.config["batch_size"] * stored.config["num_microbatches"]
    rows_per_rank = current.config["batch_size"] * current.config["num_microbatches"]
    if (
        current.world_size != stored.world_size
        or rows_per_rank == stored_rows_per_rank
        or rows_per_rank * current.world_size == stored.rows_per_step
    ):
        return None
    changes = "; ".join(
        _describe_change(key, stored, current)
        for key in ("batch_size", "num_microbatches")
        if stored.config[key] != current.config[key]
    )
    return f"{changes}, which changes the {stored.rows_per_step} rows per step"
