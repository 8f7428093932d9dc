"""The public callback interface. It imports no torch, so `finetune` can export it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class CallbackEvent:
    """The argument of each `Callback` method. A request from any rank applies to all ranks.

    Attributes:
        step: The number of completed steps.
        metrics: The step's line of `metrics.train.jsonl`. In `on_evaluate`, that of
            `metrics.eval.jsonl`, and in `on_save`, empty.
        checkpoint: In `on_save`, the checkpoint's directory.
    """

    step: int
    total_steps: int
    metrics: dict[str, Any]
    run_dir: Path
    rank: int
    checkpoint: Path | None = None
    is_stop_requested: bool = field(default=False, init=False)
    is_save_requested: bool = field(default=False, init=False)

    def request_stop(self) -> None:
        """Save this step and return from `finetune.train`. The same call resumes the run."""
        self.is_stop_requested = True

    def request_save(self) -> None:
        """Save a checkpoint of this step."""
        self.is_save_requested = True


class Callback:
    """Override any of the methods. Each is called on every rank, on the training thread."""

    def on_step_end(self, event: CallbackEvent) -> None:
        """Called after each step, before its evaluation and its checkpoint."""

    def on_evaluate(self, event: CallbackEvent) -> None:
        """Called after each evaluation, including that of step 0."""

    def on_save(self, event: CallbackEvent) -> None:
        """Called once a checkpoint is on disk. Training therefore waits for each save."""
