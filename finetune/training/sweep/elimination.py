"""The rule that stops a trial which cannot win. docs/sweeps.md states it for users."""

import math
from dataclasses import dataclass

import numpy as np

from finetune.checkpointing.state import is_lower_better, read_score
from finetune.core.config.sections import OptimArgs
from finetune.engine.optimizer import compute_learning_rate
from model.formats.json_file import Json

_MIN_PROGRESS = 0.2
# Until then, a trial whose improvement is accelerating is not stopped.
_MAX_ACCELERATION_PROGRESS = 0.5
# A curve is flattening if its rate of improvement has fallen below this fraction of the previous.
_FLATTENING_RATIO = 0.75


@dataclass(frozen=True)
class LearningCurve:
    """One metric at each evaluation of a run.

    Attributes:
        progress: The fraction of the run's steps that is complete.
        lr_fractions: The fraction of the sum of all steps' learning rates that has been applied.
        costs: The metric, negated if higher is better.
    """

    progress: np.ndarray
    lr_fractions: np.ndarray
    costs: np.ndarray

    @classmethod
    def from_records(
        cls, records: list[Json], metric: str, optim: OptimArgs, total_steps: int
    ) -> "LearningCurve":
        """Build the curve from lines of `metrics.eval.jsonl`, without those that lack `metric`."""
        scores = {record["step"]: read_score(record, metric) for record in records}
        scores = {step: score for step, score in scores.items() if score is not None}
        steps = np.array(list(scores), np.int64)
        rates = [compute_learning_rate(optim, step + 1, total_steps) for step in range(total_steps)]
        lr_fractions = np.cumsum([0, *rates])[steps] / (math.fsum(rates) or 1)
        sign = 1 if is_lower_better(metric) else -1
        return cls(steps / total_steps, lr_fractions, sign * np.array(list(scores.values())))


def is_losing(trial: LearningCurve, leader: LearningCurve) -> bool:
    """Return whether `trial` is behind the finished `leader`, and too slow to reach its result."""
    if len(trial.costs) < 3 or not len(leader.costs) or trial.progress[-1] < _MIN_PROGRESS:
        return False
    progress, cost = trial.progress[-1], trial.costs[1:].min()
    if cost <= np.interp(progress, leader.progress, np.minimum.accumulate(leader.costs)):
        return False
    intervals = np.maximum(np.diff(trial.lr_fractions[-3:]), 1e-12)
    previous_rate, rate = -np.diff(trial.costs[-3:]) / intervals
    if rate > max(previous_rate, 0) and progress < _MAX_ACCELERATION_PROGRESS:
        return False
    remaining = 1 - trial.lr_fractions[-1]
    projected_cost = cost - max(rate, 0) * remaining
    if 0 < rate < _FLATTENING_RATIO * previous_rate and cost > 0:
        # A flattening loss falls by at most the same factor, not the same amount, in each interval.
        factor = trial.costs[-1] / trial.costs[-2]
        projected_cost = cost * factor ** (remaining / intervals[-1])
    return bool(projected_cost > leader.costs[-1])
