"""`sweep.json`: the outcome of each trial, from which a sweep also resumes."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from finetune.checkpointing.state import is_lower_better
from finetune.core import atomic
from finetune.core.errors import UserError
from finetune.training.sweep.trials import format_overrides
from model.formats.json_file import Json

SWEEP_FILE = "sweep.json"
TrialStatus = Literal["pending", "finished", "stopped", "diverged"]


@dataclass
class TrialResult:
    """One trial's outcome.

    Attributes:
        status: `stopped` if it was losing, and `diverged` if a step was not finite.
        score: `best_metric` at `step`. None if the trial is pending or has diverged.
        eval_loss: The eval loss at `step`.
        step: That of the trial's `best` checkpoint, or else of its last evaluation.
    """

    run_dir: Path
    overrides: Json
    status: TrialStatus = "pending"
    score: float | None = None
    eval_loss: float | None = None
    step: int | None = None
    total_steps: int | None = None


@dataclass
class SweepResult:
    """What `finetune.sweep` returns. `trials` is in the order of the grid."""

    run_dir: Path
    best_metric: str
    trials: list[TrialResult]
    # The flattened config of the trials, without the keys that differ between them.
    config: Json

    @property
    def best(self) -> Path | None:
        """The winner's run directory, or None if no trial has finished."""
        winner = self.find_winner()
        return winner.run_dir if winner else None

    def rank_trials(self) -> list[TrialResult]:
        """Return the trials from best to worst. The eval loss decides between equal scores."""
        return sorted(
            self.trials, key=lambda trial: (self._get_cost(trial.score), trial.eval_loss or 0)
        )

    def _get_cost(self, score: float | None) -> float:
        if score is None:
            return math.inf
        return score if is_lower_better(self.best_metric) else -score

    def find_winner(self) -> TrialResult | None:
        """Return the trial with the best score."""
        return next((trial for trial in self.rank_trials() if trial.score is not None), None)

    def format_table(self) -> str:
        """Return a line for each trial, from best to worst."""
        rows = [("trial", self.best_metric, "step", "status")]
        for trial in self.rank_trials():
            score = "" if trial.score is None else f"{trial.score:.4f}"
            step = "" if trial.step is None else f"{trial.step}/{trial.total_steps}"
            rows.append((format_overrides(trial.overrides), score, step, trial.status))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def list_warnings(self, base_score: float | None) -> list[str]:
        """Return the reasons to doubt the winner, whose score at step 0 was `base_score`."""
        winner = self.rank_trials()[0]
        if base_score is not None and self._get_cost(winner.score) >= self._get_cost(base_score):
            return [f"No trial beats the base model, whose {self.best_metric} is {base_score:.4f}."]
        warnings = []
        for key, value in winner.overrides.items():
            values = [trial.overrides[key] for trial in self.trials]
            if all(type(item) in (int, float) for item in values) and len(set(values)) > 2:
                edge = {min(values): "lowest", max(values): "highest"}.get(value)
                if edge and value and key != "seed":
                    warnings.append(
                        f"{value} is the {edge} {key} that was tried. Add values beyond it to "
                        "`sweep` and run again; only the new trials are trained."
                    )
        return warnings

    def to_json(self) -> Json:
        """Return the content of `sweep.json`."""
        record = {"best": self.best, **asdict(self)}
        return json.loads(json.dumps(record, default=str))

    @classmethod
    def from_json(cls, record: Json, directory: Path) -> "SweepResult":
        """The inverse of `to_json`, for a sweep that is now in `directory`."""
        trials = [
            TrialResult(**trial | {"run_dir": directory / Path(trial["run_dir"]).name})
            for trial in record["trials"]
        ]
        return cls(directory, record["best_metric"], trials, record["config"])

    def write(self) -> None:
        """Atomically write `sweep.json`."""
        atomic.write_text(self.run_dir / SWEEP_FILE, json.dumps(self.to_json(), indent=1) + "\n")

    @classmethod
    def read(cls, directory: Path) -> "SweepResult | None":
        """Read `sweep.json`, or return None if it does not exist."""
        path = directory / SWEEP_FILE
        if not path.exists():
            return None
        try:
            return cls.from_json(json.loads(path.read_bytes()), directory)
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{path} was not written by `finetune sweep`, or is corrupt. Move it, or choose "
                "another run_dir."
            ) from None
