"""What `finetune.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory


@dataclass(frozen=True)
class TrainingResult:
    """A run's last step, with its losses, checkpoint and task metrics where it has them."""

    run_dir: Path
    step: int
    loss: float | None
    eval_loss: float | None
    checkpoint: Path | None
    metrics: dict[str, float] = field(default_factory=dict)


def read_result(run_dir: RunDirectory, step: int) -> TrainingResult:
    """Read the result of the run in `run_dir`, whose last step is `step`."""
    train_lines = read_metrics(run_dir.get_metrics_path("train"))
    eval_lines = read_metrics(run_dir.get_metrics_path("eval"))
    evaluation = next((line for line in eval_lines if line["step"] == step), {})
    checkpoint = run_dir.get_checkpoint_path(step)
    return TrainingResult(
        run_dir.path,
        step,
        loss=train_lines[-1]["loss"] if train_lines else None,
        eval_loss=evaluation.get("eval_loss"),
        checkpoint=checkpoint if checkpoint.is_dir() else None,
        metrics=evaluation.get("metrics", {}),
    )
