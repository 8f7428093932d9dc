"""TensorBoard, Weights & Biases and MLflow. Each resumes its own run when training resumes."""

import importlib.util

from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import require_package
from finetune.monitoring.loggers.base import Logger, MetricPoint
from finetune.monitoring.loggers.mlflow_logger import MLflow
from finetune.monitoring.loggers.tensorboard_logger import TensorBoard
from finetune.monitoring.loggers.wandb_logger import WeightsAndBiases

__all__ = ["Logger", "MLflow", "MetricPoint", "TensorBoard", "WeightsAndBiases", "select_loggers"]


def select_loggers(args: TrainArgs) -> list[type[Logger]]:
    """Return the loggers that `args` enables. Raises `UserError` if a client is not installed."""
    auto_enabled = args.tensorboard == "auto" and importlib.util.find_spec("tensorboard")
    candidates: list[tuple[object, type[Logger], str]] = [
        (args.tensorboard is True or auto_enabled, TensorBoard, "tensorboard"),
        (args.wandb.project, WeightsAndBiases, "wandb"),
        (args.mlflow.tracking_uri or args.mlflow.experiment_name, MLflow, "mlflow"),
    ]
    for enabled, _, package in candidates:
        if enabled:
            require_package(package, f"logging to {package}")
    return [logger for enabled, logger, _ in candidates if enabled]
