"""Fast LoRA and full fine-tuning of language models under FSDP.

The functions here import torch lazily, so that importing the package stays fast.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.core.callback import Callback, CallbackEvent
from finetune.core.errors import Stopped, UserError, translate_user_errors, unwrap_user_code_errors
from finetune.core.save_signal import handle_save_signal

if TYPE_CHECKING:
    from finetune.inference.model import Model
    from finetune.monitoring.probe.reader import ProbeReader
    from finetune.training.result import TrainingResult
    from finetune.training.sweep.results import SweepResult

__all__ = ["Callback", "CallbackEvent", "Stopped", "UserError", "load", "probes", "sweep", "train"]


def train(
    config: str | PathLike[str] | dict[str, Any],
    *,
    train_data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Callback] | None = None,
    loss_function: Callable[..., Any] | None = None,
    **overrides: Any,
) -> "TrainingResult":
    """Train a model, or resume the run in `run_dir`. Under torchrun, every rank must call it.

    Args:
        config: The path of a YAML file, or a dict with the same keys.
        train_data: Rows that replace the config's training data: a list of dicts, a
            `datasets.Dataset`, a DataFrame or an Arrow table. Every rank passes all rows.
        eval_data: Rows that replace the config's eval data.
        callbacks: Called after each step, evaluation and save.
        loss_function: Takes one sample's target log-probabilities and the sample, whose `fields`
            are its row, and returns the sample's summed loss.
        overrides: Values that replace those of `config`: `max_steps=9` or `optim={"lr": 1e-4}`.

    Raises:
        UserError: The config, the data or the environment is invalid.
        Stopped: A signal stopped the run.
    """
    with unwrap_user_code_errors(), translate_user_errors(), handle_save_signal():
        from finetune.core.config.loader import load_config

        args = load_config(config, overrides)
        # This imports torch, so it follows config validation.
        from finetune.training.job import run_training
        from finetune.training.python_inputs import PythonInputs

        inputs = PythonInputs(train_data, eval_data, callbacks or (), loss_function)
        return run_training(args, inputs)


def sweep(
    config: str | PathLike[str] | dict[str, Any],
    *,
    train_data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Callback] | None = None,
    loss_function: Callable[..., Any] | None = None,
    stop_early: bool = True,
    **overrides: Any,
) -> "SweepResult":
    """Train a run for each combination of the config's `sweep`, or resume doing so.

    Without `sweep`, it tries five learning rates. `stop_early=False` trains losing trials to
    their end. The other arguments and the exceptions are those of `train`.
    """
    with unwrap_user_code_errors(), translate_user_errors(), handle_save_signal():
        from finetune.training.sweep.trials import plan_trials

        trials = plan_trials(config, overrides)
        from finetune.training.python_inputs import PythonInputs
        from finetune.training.sweep.runner import run_sweep

        inputs = PythonInputs(train_data, eval_data, callbacks or (), loss_function)
        return run_sweep(trials, inputs, stop_early)


def load(
    source: str | PathLike[str],
    lora_path: str | PathLike[str] | None = None,
    *,
    device: str = "auto",
    dtype: str = "auto",
) -> "Model":
    """Load a model for inference.

    Args:
        source: A Hub id, a model directory, a run directory, a checkpoint or a `lora.safetensors`.
        lora_path: A LoRA adapter to apply to `source`.
        device: `cpu`, `cuda` or `auto`.
        dtype: `bfloat16`, `float16`, `float32` or `auto`.
    """
    with translate_user_errors():
        from finetune.inference.model import Model, open_adapted_source

        model_source = open_adapted_source(str(source), str(lora_path) if lora_path else None)
        return Model(model_source, device, dtype)


def probes(run_dir: str | PathLike[str]) -> "ProbeReader":
    """Return a reader for the tensors and metrics that the learning-dynamics probe recorded."""
    from finetune.monitoring.probe.reader import ProbeReader

    reader = ProbeReader(Path(run_dir))
    if not reader.steps:
        raise UserError(f"{run_dir} has no probes. Train with learning_dynamics.enable=true.")
    return reader
