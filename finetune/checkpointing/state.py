"""The state that resuming needs: the trainer's counters and the sharded optimizer state."""

import copy
import json
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.core.manifest import STATE_DIRECTORY, TRAINER_STATE_FILE, Manifest
from model.formats.json_file import Json
from model.formats.lazy_tensors import LazyTensor, Tensors, open_tensors
from model.records import from_record, stored_as, to_record


def is_lower_better(metric: str) -> bool:
    """Whether a lower value of `metric`, a value of `best_metric`, is an improvement."""
    return metric == "eval_loss"


def read_score(record: Json, metric: str) -> float | None:
    """Return the value of `metric` in a record of `metrics.eval.jsonl`, if it has a finite one."""
    score = record["eval_loss"] if metric == "eval_loss" else _read_task_scores(record).get(metric)
    return score if score is not None and math.isfinite(score) else None


def _read_task_scores(record: Json) -> dict[str, float]:
    accuracies = {name: task["accuracy"] for name, task in record.get("icl", {}).items()}
    return record.get("metrics", {}) | accuracies


@dataclass
class TrainerState:
    """The content of `training.json`.

    The data position, the learning rate and the random state are all derived from `step`.
    """

    run_id: str = stored_as("run_id")
    total_steps: int = stored_as("total_steps")
    rows_per_step: int = stored_as("rows")
    world_size: int = stored_as("ranks")
    seq_len: int = stored_as("seq_len")
    # The config, flattened to dotted keys.
    config: Json = stored_as("config")
    # The values that must not change when the run resumes, under the same keys.
    resume_invariants: Json = stored_as("meaning")
    # Eval losses are comparable only while this fingerprint of the eval samples is unchanged.
    eval_fingerprint: str = stored_as("eval_set")
    eval_losses: dict[int, float] = stored_as("eval_losses", default_factory=dict)
    step: int = stored_as("step", 0)
    update_count: int = stored_as("updates", 0)
    token_count: int = stored_as("tokens", 0)
    # For float16: the loss multiplier, and the update at which it last changed.
    loss_scale: float = stored_as("loss_scale", 2.0**16)
    last_rescale_update: int = stored_as("rescaled_at", 0)
    # Release 0.1.0 wrote none of the following, and the defaults are its behavior.
    # The best steps under eval data that has since been replaced.
    earlier_best_steps: list[int] = stored_as("earlier_best_steps", default_factory=list)
    # Whether weight decay also applies to norm weights and biases.
    decay_vectors: bool = stored_as("decay_vectors", True)
    # The teacher's serialized `BaseModelRecord`.
    teacher: Json | None = stored_as("teacher", None)
    # The serialized `MemoryBudget` that the memory plan was made for.
    memory_budget: Json | None = stored_as("memory_budget", None)
    # Whether the blocks were compiled.
    is_compiled: bool | None = stored_as("compiled", None)
    # The task metrics and in-context accuracies of each evaluated step.
    eval_scores: dict[int, dict[str, float]] = stored_as("eval_scores", default_factory=dict)
    # The serialized `MetricPlan`.
    metric_plan: Json | None = stored_as("metric_plan", None)

    def resume_from(
        self, stored: "TrainerState", is_same_run: bool, has_eval: bool
    ) -> "TrainerState":
        """Return a copy of this state with the counters of `stored`.

        With `is_same_run`, the copy also has the run id and the eval history of `stored`. The eval
        losses are dropped if `has_eval` is true and the eval samples have changed.
        """
        state = replace(
            self,
            step=stored.step,
            update_count=stored.update_count,
            token_count=stored.token_count,
            loss_scale=stored.loss_scale,
            last_rescale_update=stored.last_rescale_update,
            decay_vectors=stored.decay_vectors,
        )
        if is_same_run:
            state.run_id = stored.run_id
            state.earlier_best_steps = stored.earlier_best_steps
            if stored.eval_fingerprint == self.eval_fingerprint or not has_eval:
                state.eval_fingerprint = stored.eval_fingerprint
                state.eval_losses = stored.eval_losses
                if self._has_same_scored_samples(stored):
                    state.eval_scores = stored.eval_scores
        return state

    def _has_same_scored_samples(self, stored: "TrainerState") -> bool:
        plan, stored_plan = self.metric_plan, stored.metric_plan
        return not (plan and stored_plan) or plan["sample_count"] == stored_plan["sample_count"]

    def has_same_ranking(self, stored: "TrainerState") -> bool:
        """Whether this state, which resumes `stored`, ranks checkpoints by the same scores."""
        return (
            self.eval_fingerprint == stored.eval_fingerprint
            and self.best_metric == stored.best_metric
            and (self.best_metric == "eval_loss" or self._has_same_scored_samples(stored))
        )

    @property
    def best_metric(self) -> str:
        """The metric that ranks checkpoints."""
        return str(self.config.get("best_metric", "eval_loss"))

    def record_evaluation(self, record: Json) -> None:
        """Add the scores of `record`, a record of `metrics.eval.jsonl`."""
        if (loss := read_score(record, "eval_loss")) is not None:
            self.eval_losses[record["step"]] = loss
        if scores := _read_task_scores(record):
            self.eval_scores[record["step"]] = scores

    def get_score(self, step: int) -> float | None:
        """Return the value of `best_metric` at `step`, if it was evaluated."""
        if self.best_metric == "eval_loss":
            return self.eval_losses.get(step)
        return self.eval_scores.get(step, {}).get(self.best_metric)

    def _list_costs(self) -> dict[int, float]:
        """Return each evaluated step's score in step order, negated if higher is better."""
        sign = 1 if is_lower_better(self.best_metric) else -1
        scores = {step: self.get_score(step) for step in {*self.eval_losses, *self.eval_scores}}
        return {step: sign * score for step, score in sorted(scores.items()) if score is not None}

    @property
    def is_best_step(self) -> bool:
        """Whether the current step was evaluated, and is the best of those after step 0."""
        return self.step == self.find_best_step([step for step in self._list_costs() if step])

    @property
    def has_stopped_early(self) -> bool:
        """Whether the last `early_stopping_evals` evaluations have not improved `best_metric`."""
        limit = self.config.get("early_stopping_evals")
        costs = list(self._list_costs().values())
        if not (limit and costs) or self.step >= self.total_steps:
            return False
        return bool(len(costs) - 1 - costs.index(min(costs)) >= limit)

    def stops_after(self, record: Json) -> bool:
        """Return the value of `has_stopped_early` after `record_evaluation(record)`."""
        state = copy.deepcopy(self)
        state.record_evaluation(record)
        return state.has_stopped_early

    def describe_early_stop(self) -> str:
        """Return the message of a run for which `has_stopped_early` is true."""
        costs = self._list_costs()
        best_step = min(costs, key=costs.__getitem__)
        return (
            f"Training stopped early at step {self.step}: {self.best_metric} has not improved on "
            f"{self.get_score(best_step):.4g} at step {best_step}, and early_stopping_evals="
            f"{self.config['early_stopping_evals']}. Increase or unset that key to continue."
        )

    def describe_regression(self, step: int) -> str | None:
        """Return a warning if the best checkpoint, at `step`, scores worse than step 0."""
        costs = self._list_costs()
        if 0 not in costs or step not in costs or costs[step] <= costs[0]:
            return None
        return (
            f"The best checkpoint, at step {step}, is worse than the base model: "
            f"{self.best_metric} is {self.get_score(step):.4g}, and was {self.get_score(0):.4g} "
            "before training."
        )

    def find_best_step(self, saved_steps: list[int]) -> int | None:
        """Return the best of `saved_steps`, or else the previous best. The loss breaks a tie."""
        costs = self._list_costs()
        if evaluated_steps := [step for step in saved_steps if step in costs]:
            return min(
                evaluated_steps,
                key=lambda step: (costs[step], self.eval_losses.get(step, math.inf)),
            )
        return max(set(saved_steps) & set(self.earlier_best_steps), default=None)

    def write(self, checkpoint: Path) -> None:
        """Write `training.json` in the directory `checkpoint`."""
        (checkpoint / TRAINER_STATE_FILE).write_text(json.dumps(to_record(self), indent=1))

    @classmethod
    def read(cls, checkpoint: Path) -> "TrainerState":
        """Read `training.json` from the directory `checkpoint`."""
        record = json.loads((checkpoint / TRAINER_STATE_FILE).read_bytes())
        for key in ("eval_losses", "eval_scores"):
            record[key] = {int(step): value for step, value in record.get(key, {}).items()}
        return from_record(cls, record)


def get_shard_path(checkpoint: Path, rank: int) -> Path:
    """Return the path of the file that holds the optimizer state shard of `rank`."""
    return checkpoint / STATE_DIRECTORY / f"rank_{rank:05d}.safetensors"


class StoredOptimizerState:
    """Reads a checkpoint's shards as unsharded tensors, so that any world size can load them.

    Tensors are named `KIND/PARAMETER`, and are sharded along dimension 0. Pass `state_files`, the
    shards' relative paths in rank order, if the checkpoint has no manifest yet.
    """

    def __init__(self, checkpoint: Path, state_files: list[str] | None = None) -> None:
        names = state_files or Manifest.read(checkpoint).state_files
        self._shards = [open_tensors(checkpoint / name) for name in names]

    def read_rows(self, name: str, rows: range) -> Tensor:
        """Return `rows` of the unsharded tensor `name`, reading only the shards that hold them."""
        chunks = []
        offset = 0
        for shard in self._shards:
            tensor = shard[name]
            start = max(rows.start - offset, 0)
            stop = min(rows.stop - offset, tensor.shape[0])
            if start < stop:
                chunks.append(tensor.read()[start:stop])
            offset += tensor.shape[0]
        if not chunks:
            first_shard = self._shards[0][name]
            return torch.empty(0, *first_shard.shape[1:], dtype=first_shard.dtype)
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    def get_unsharded(self, kind: str) -> Tensors:
        """Return the lazy unsharded tensors of `kind`, such as "weights", by parameter name."""
        prefix = f"{kind}/"
        tensors = {}
        for name, first_shard in self._shards[0].items():
            if name.startswith(prefix):
                row_count = sum(shard[name].shape[0] for shard in self._shards)
                shape = (row_count, *first_shard.shape[1:])
                read = partial(self.read_rows, name, range(row_count))
                tensors[name.removeprefix(prefix)] = LazyTensor(shape, first_shard.dtype, read)
        return tensors
