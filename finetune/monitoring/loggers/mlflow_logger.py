"""MLflow, through a tracking server or directly to its database."""

import hashlib
import re
import traceback
from itertools import batched

from finetune.core.errors import UserError
from finetune.monitoring.loggers.base import Logger, MetricPoint

_RUN_ID_TAG = "fsdp_finetune_run"
_LAST_STEP_TAGS = {"train": "last_step", "eval": "last_eval_step"}
# A request holds at most 1000 metrics and tags in total.
_METRICS_PER_REQUEST = 1000 - len(_LAST_STEP_TAGS)
_MAX_KEY_LENGTH = 250
_MAX_PARAM_LENGTH = 500
_OUTAGE_ERROR_CODES = (
    "DEADLINE_EXCEEDED",
    "REQUEST_LIMIT_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "TEMPORARILY_UNAVAILABLE",
)


def sanitize_key(name: str) -> str:
    """MLflow requires a normalized relative path, and metric names can contain dataset paths."""
    segments = re.sub(r"[^\w./ -]", "_", name).split("/")
    key = "/".join("_" * len(part) if part in (".", "..") else part for part in segments if part)
    if len(key) <= _MAX_KEY_LENGTH:
        return key
    return f"{key[: _MAX_KEY_LENGTH - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _get_http_status(error: Exception) -> int | None:
    """MLflow's exceptions omit the status: a proxy's 401 and 503 both become INTERNAL_ERROR."""
    from requests import Response

    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(response := frame.f_locals.get("response"), Response):
            return response.status_code
    return None


class MLflow(Logger):
    """Finds its run by a tag, and stores the last logged step of each split in further tags."""

    display_name = "MLflow"

    def connect(self) -> None:
        from mlflow.entities import Param
        from mlflow.tracking import MlflowClient

        self._client = client = MlflowClient(self.args.mlflow.tracking_uri)
        experiment_id = self._get_or_create_experiment()
        if matches := client.search_runs([experiment_id], f"tags.{_RUN_ID_TAG} = '{self.run_id}'"):
            run = matches[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = client.create_run(
                experiment_id, tags={_RUN_ID_TAG: self.run_id}, run_name=self.run_dir.name
            )
        self._mlflow_run_id: str = run.info.run_id
        # Runs written by 0.1.0 have only `last_step`, which covers both splits.
        default_step = run.data.tags.get(_LAST_STEP_TAGS["train"], -1)
        self._last_steps = {
            split: int(run.data.tags.get(tag, default_step))
            for split, tag in _LAST_STEP_TAGS.items()
        }
        # Params are immutable, and an outage may have interrupted an earlier attempt to log them.
        params = [
            Param(key, str(value)[:_MAX_PARAM_LENGTH])
            for name, value in self.config.items()
            if (key := sanitize_key(name)) not in run.data.params
        ]
        client.log_batch(self._mlflow_run_id, params=params, synchronous=True)

    def _get_or_create_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.args.mlflow.experiment_name or "fsdp-finetune"
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                # Another job may have created it since the lookup.
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            raise UserError(
                f"Experiment {name!r} is deleted. Change mlflow.experiment_name, or run "
                f"`mlflow experiments restore -x {experiment.experiment_id}`."
            )
        return experiment.experiment_id

    def is_logged(self, point: MetricPoint) -> bool:
        return point.step <= self._last_steps[point.split]

    def send(self, points: list[MetricPoint]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [
            Metric(sanitize_key(name), value, int(point.timestamp * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        last_steps = self._last_steps | {point.split: point.step for point in points}
        tags = [RunTag(_LAST_STEP_TAGS[split], str(step)) for split, step in last_steps.items()]
        # The tags mark the points as logged, so they go in the last request. The client's own
        # batching would put them in the first.
        batches = list(batched(metrics, _METRICS_PER_REQUEST))
        for count, batch in enumerate(batches, 1):
            batch_tags = tags if count == len(batches) else []
            self._client.log_batch(self._mlflow_run_id, batch, tags=batch_tags, synchronous=True)
        self._last_steps = last_steps

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._mlflow_run_id, "FINISHED" if finished else "KILLED")

    def is_outage(self, error: Exception) -> bool:
        from mlflow.exceptions import MlflowException
        from requests import exceptions

        if not isinstance(error, MlflowException) or "CERTIFICATE_VERIFY_FAILED" in str(error):
            return False
        if (status := _get_http_status(error)) is not None:
            return status in (408, 429) or status >= 500
        network_errors = (
            exceptions.ChunkedEncodingError,
            exceptions.ConnectionError,
            exceptions.RetryError,
            exceptions.Timeout,
        )
        cause = error.__cause__ or error.__context__
        return isinstance(cause, network_errors) or error.error_code in _OUTAGE_ERROR_CODES
