"""Sends points to a logger on a background thread, so that its failures never stop training."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

from finetune.core import hub
from finetune.core.console import format_count
from finetune.core.errors import UserError
from finetune.core.threads import run_in_background
from finetune.monitoring.flatten import iterate_leaves
from finetune.monitoring.loggers import Logger, MetricPoint
from model.formats.json_file import Json

_POINTS_PER_BATCH = 50
_RETRY_DELAY_SECONDS = 2.0
_MAX_RETRY_DELAY_SECONDS = 120.0
_CLOSE_TIMEOUT_SECONDS = 20
_NON_METRIC_KEYS = ("step", "time", "count")


def create_point(split: str, record: Json) -> MetricPoint:
    """Convert a record of `metrics.<split>.jsonl` to a point with names like "train/loss"."""
    values = {}
    for key_path, value in iterate_leaves(record):
        if value not in (None, {}) and key_path[-1] not in _NON_METRIC_KEYS:
            values["/".join((split, *key_path))] = float(value)
    return MetricPoint(split, record["step"], values, time.time())


def _describe_error(error: Exception) -> str:
    message = str(error) if isinstance(error, UserError) else hub.format_error(error)
    return message.rstrip(".")


class MetricsSender:
    """Polls `queue` on a background thread and sends its points to one logger.

    An outage is retried with exponential backoff. Any other error disables the logger.
    """

    def __init__(
        self, logger: Logger, history: list[MetricPoint], log_info: Callable[[str], None]
    ) -> None:
        """The points of `history` that the logger does not have are sent first."""
        self._logger = logger
        self._log_info = log_info
        self.queue = deque(point._replace(from_history=True) for point in history)
        self._closing = threading.Event()
        self._finished = False
        self._connected = False
        self._last_error: str | None = None
        self._closed = False
        self._worker = run_in_background(self._run_worker)

    def close(self, finished: bool) -> None:
        """Wait a bounded time for the queue to drain, and report what was not sent."""
        self._finished = finished
        self._closing.set()
        timeout = _CLOSE_TIMEOUT_SECONDS if finished else _CLOSE_TIMEOUT_SECONDS / 4
        completed = wait([self._worker], timeout).done
        self._closed = True
        if completed and self._last_error is None:
            return
        # Before it connects, the logger cannot tell which points of the history it has.
        unsent_count = sum(
            not (self._logger.is_logged(point) if self._connected else point.from_history)
            for point in self.queue.copy()
        )
        name = self._logger.display_name
        if unsent_count:
            outcome = f"{format_count(unsent_count, 'point')} not sent to {name}"
        else:
            outcome = f"The last points may not have reached {name}"
        cause = self._last_error or f"timed out after {timeout:g} s"
        self._log_info(f"{outcome} ({cause}). All metrics are in metrics.*.jsonl in run_dir.")

    def _run_worker(self) -> None:
        name = self._logger.display_name
        retry_delay = _RETRY_DELAY_SECONDS
        while True:
            closing = self._closing.is_set()
            try:
                self._drain_queue()
                if closing:
                    self._logger.close(self._finished)
                self._last_error = None
                retry_delay = _RETRY_DELAY_SECONDS
            except Exception as error:  # Each client has its own exception hierarchy.
                if self._closed:
                    return  # `close` timed out and reported; the client may be shutting down.
                in_outage = self._last_error is not None
                self._last_error = _describe_error(error)
                if not self._is_outage(error):
                    self._log_info(
                        f"Logging to {name} is disabled by an error ({self._last_error}). "
                        "Training continues."
                    )
                    self._close_disabled_logger()
                    return
                if not in_outage and not closing:
                    self._log_info(
                        f"{name} is unavailable ({self._last_error}). "
                        "Training continues, and sending is retried."
                    )
                retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY_SECONDS)
            if closing:
                return
            self._closing.wait(retry_delay)

    def _drain_queue(self) -> None:
        if not self._connected:
            self._logger.connect()
            self._connected = True
        while batch_size := min(len(self.queue), _POINTS_PER_BATCH):
            batch = [self.queue[index] for index in range(batch_size)]
            if points := [point for point in batch if not self._logger.is_logged(point)]:
                self._logger.send(points)
            for _ in batch:
                self.queue.popleft()

    def _is_outage(self, error: Exception) -> bool:
        try:
            return self._logger.is_outage(error)
        except Exception:  # The classifier imports the client, which may be what failed.
            return False

    def _close_disabled_logger(self) -> None:
        """Set the run's final status, if the client still can, once training ends."""
        if self._connected:
            self._closing.wait()
            with suppress(Exception):
                self._logger.close(self._finished)
