"""The trials of a sweep: their settings, their directories and the order in which they run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from finetune.core.cache import hash_json
from finetune.core.config.loader import flatten_config, load_config
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from model.formats.json_file import Json

_LEARNING_RATE_FACTORS = (0.1, 0.3, 1, 3, 10)
_MAX_TRIALS = 1000
_MAX_NAME_LENGTH = 80
# With different values of these, trials would share an output or have incomparable scores.
_FIXED_KEY_PREFIXES = (
    *("run_dir", "sweep", "hub.", "device", "resume_from", "auto_resume"),
    *("best_metric", "no_eval", "eval_metrics", "eval_max_", "icl_tasks", "data.eval_"),
)
# Trials with the same values of these run consecutively, because they share the loaded base.
_BASE_KEYS = ("model_id_or_path", "init_from", "dtype", "quantize", "lora.enable")


@dataclass(frozen=True)
class Trial:
    """One combination of the swept values. Trials run in ascending order of `priority`."""

    overrides: Json
    args: TrainArgs
    priority: tuple[float, ...]

    @property
    def name(self) -> str:
        """The name of its run directory."""
        return Path(self.args.run_dir).name


def get_default_grid(args: TrainArgs) -> dict[str, tuple[Any, ...]]:
    """Return the grid of a config without `sweep`: five learning rates around its own."""
    return {"optim.lr": tuple(f"{args.optim.lr * factor:.3g}" for factor in _LEARNING_RATE_FACTORS)}


def plan_trials(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[Trial]:
    """Return a validated trial for each combination of `sweep`, in the order of the grid."""
    args = load_config(config, overrides)
    grid = args.sweep or get_default_grid(args)
    _validate_sweep(args, grid)
    directory = Path(args.run_dir).expanduser().resolve()
    trials: dict[str, Trial] = {}
    for indices in product(*(range(len(values)) for values in grid.values())):
        index_by_key = dict(zip(grid, indices, strict=True))
        values = {key: grid[key][index] for key, index in index_by_key.items()}
        try:
            trial_args = load_config(config, overrides, values)
        except UserError as error:
            raise UserError(f"`sweep` has an invalid value: {error}") from None
        flattened = flatten_config(trial_args)
        typed_values = {key: flattened.get(key, value) for key, value in values.items()}
        name = _format_trial_name(typed_values)
        trial_args = replace(trial_args, run_dir=str(directory / name), sweep={})
        priority = _compute_priority(grid, index_by_key)
        trials.setdefault(
            name, Trial(typed_values, _rename_outputs(trial_args, directory), priority)
        )
    return list(trials.values())


def format_overrides(overrides: Json) -> str:
    """Return `overrides` as they are written on the command line."""
    return " ".join(f"{key}={value}" for key, value in overrides.items())


def _validate_sweep(args: TrainArgs, grid: dict[str, tuple[Any, ...]]) -> None:
    for key in grid:
        if key.startswith(_FIXED_KEY_PREFIXES):
            raise UserError(
                f"`sweep` cannot vary `{key}`, which all trials must share. Set it outside `sweep`."
            )
    if (trial_count := prod(map(len, grid.values()))) > _MAX_TRIALS:
        raise UserError(
            f"`sweep` has {trial_count:,} combinations, and at most {_MAX_TRIALS:,} are supported. "
            "Remove keys or values."
        )


def _compute_priority(
    grid: dict[str, tuple[Any, ...]], index_by_key: dict[str, int]
) -> tuple[float, ...]:
    """Start in the middle of the grid: the better the early trials, the sooner others stop."""
    base_indices = [index for key, index in index_by_key.items() if key in _BASE_KEYS]
    offsets = [index - (len(grid[key]) - 1) / 2 for key, index in index_by_key.items()]
    return (*base_indices, sum(map(abs, offsets)), -sum(offsets))


def _format_trial_name(values: Json) -> str:
    """Return a name such as `lr-0.001_rank-4`, which is also a valid Hub branch."""
    name = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
    safe_name = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "-", name)[:_MAX_NAME_LENGTH].rstrip("-.")
    return name if safe_name == name else f"{safe_name}_{hash_json(values)[:8]}"


def _rename_outputs(args: TrainArgs, sweep_directory: Path) -> TrainArgs:
    """Give the trial its own Hub branch and W&B run, named after the sweep's."""
    hub, wandb, name = args.hub, args.wandb, Path(args.run_dir).name
    if hub.repo_id:
        hub = replace(hub, revision=f"{hub.revision or sweep_directory.name}-{name}")
    if wandb.project:
        wandb = replace(wandb, run_name=f"{wandb.run_name or sweep_directory.name}-{name}")
    return replace(args, hub=hub, wandb=wandb)
