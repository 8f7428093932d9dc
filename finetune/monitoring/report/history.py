"""Reads the metrics, predictions, config and probes of a run for the report."""

import json
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from finetune.core.config.credentials import redact_credentials
from finetune.core.config.yaml_parser import read_yaml
from finetune.core.errors import UserError
from finetune.core.manifest import TRAINER_STATE_FILE
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory
from finetune.monitoring.flatten import iterate_leaves
from finetune.monitoring.probe.reader import ProbeReader
from model.formats.json_file import Json


class Series(NamedTuple):
    """The values of one metric and their steps, as two 1-D arrays of equal length."""

    steps: np.ndarray
    values: np.ndarray


def extract_series(records: list[Json], *key_path: str) -> Series:
    """Return the metric at `key_path`, omitting records in which it is missing or not finite."""
    steps = np.array([record["step"] for record in records], int)
    return _select_finite(steps, _extract_values(records, key_path))


def _extract_values(records: list[Json], key_path: tuple[str, ...]) -> np.ndarray:
    entries: list[Any] = records
    for key in key_path:
        entries = [entry.get(key) if entry else None for entry in entries]
    return np.array(entries, float)


def _select_finite(steps: np.ndarray, values: np.ndarray) -> Series:
    is_finite = np.isfinite(values)
    return Series(steps[is_finite], values[is_finite])


class RunHistory:
    """The contents of a run directory. Training may still be in progress.

    Attributes:
        name: The name that the report displays.
        train_records, eval_records: The lines of the metrics files.
        config: The values of `args.yaml` by dotted key, with credentials redacted.
    """

    def __init__(self, name: str, run_dir: RunDirectory) -> None:
        if (
            not run_dir.args_path.is_file()
            and not run_dir.get_metrics_path("train").is_file()
            and not run_dir.list_checkpoint_steps()
        ):
            raise UserError(
                f"{run_dir.path} is not a run directory: it has no args.yaml, metrics or "
                "checkpoints. Pass the run_dir of a training run."
            )
        self.name = name
        self.run_dir = run_dir
        self.train_records = read_metrics(run_dir.get_metrics_path("train"))
        self.eval_records = read_metrics(run_dir.get_metrics_path("eval"))
        self.config = _read_flat_config(run_dir)
        self.probes = ProbeReader(run_dir.path)
        self._train_steps = np.array([record["step"] for record in self.train_records], int)
        self.get_train_series = cache(self._extract_train_series)
        self.get_predictions = cache(self._read_predictions)
        self.get_answer_keys = cache(self._list_answer_keys)

    @property
    def last_step(self) -> int:
        """The last step that was trained."""
        return self.train_records[-1]["step"] if self.train_records else 0

    @property
    def best_metric(self) -> str:
        """The metric that decides the best checkpoint."""
        return self.config.get("best_metric", "eval_loss")

    @cached_property
    def total_steps(self) -> int | None:
        """The planned length of the run, or None if no checkpoint or `max_steps` gives it."""
        if self.config.get("epochs", "null") == "null":
            with suppress(KeyError, ValueError):
                return int(self.config["max_steps"])
        for step in self.run_dir.list_checkpoint_steps()[-1:]:
            state_path = self.run_dir.get_checkpoint_path(step) / TRAINER_STATE_FILE
            with suppress(OSError, KeyError, ValueError):
                return json.loads(state_path.read_bytes())["total_steps"]
        return None

    @cached_property
    def comparable_eval_records(self) -> list[Json]:
        """The evaluations since the eval data last changed, which a resumed run may do."""
        records = self.eval_records
        start = len(records)
        while start and identify_eval_data(records[start - 1]) == identify_eval_data(records[-1]):
            start -= 1
        return records[start:]

    @cached_property
    def eval_losses(self) -> Series:
        """The finite eval losses of `comparable_eval_records`."""
        return extract_series(self.comparable_eval_records, "eval_loss")

    def _extract_train_series(self, *key_path: str) -> Series:
        return _select_finite(self._train_steps, _extract_values(self.train_records, key_path))

    def _read_predictions(self, step: int) -> list[Json]:
        return read_metrics(self.run_dir.get_predictions_path(step))

    def _list_answer_keys(self, step: int) -> list[tuple[Any, ...]]:
        """Return what identifies each answer. The path is omitted, since a file may be moved."""
        return [
            (prediction["row"], prediction["prompt"], prediction["expected"])
            for prediction in self.get_predictions(step)
        ]


def identify_eval_data(record: Json) -> int | None:
    """Return the eval data's count of targets, which is all that a record has to identify it."""
    return record.get("target_tokens")


def _read_flat_config(run_dir: RunDirectory) -> Json:
    if not run_dir.args_path.is_file():
        return {}
    config = {}
    for key_path, value in iterate_leaves(read_yaml(run_dir.args_path)):
        if isinstance(value, list):
            value = ", ".join(map(str, value))
        config[".".join(key_path)] = redact_credentials(value)
    return config
