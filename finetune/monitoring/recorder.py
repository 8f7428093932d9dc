"""Writes training and eval metrics to the run's files, the console and the loggers."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from finetune.core import atomic, metrics_files
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import Console, format_eval_result
from finetune.core.run_directory import RunDirectory
from finetune.monitoring.loggers import MetricPoint, select_loggers
from finetune.monitoring.sender import MetricsSender, create_point
from model.formats.json_file import Json


class MetricsRecorder:
    """Records the metrics of a run. With `enabled=False`, as on ranks above 0, it does nothing."""

    def __init__(self, run_dir: RunDirectory, console: Console, enabled: bool) -> None:
        self._run_dir = run_dir
        self._console = console
        self._enabled = enabled
        self._senders: list[MetricsSender] = []

    @contextmanager
    def connect_loggers(
        self, args: TrainArgs, run_id: str, config: Json, first_step: int
    ) -> Iterator[None]:
        """Send metrics to the loggers that `args` enables until the context exits.

        Each logger first receives the points from the metrics files that it does not have. The
        loggers mark the run as finished only if the context exits without an exception.
        """
        logger_classes = select_loggers(args) if self._enabled else []
        if logger_classes:
            history = self._read_history(args.log_freq)
            self._senders = [
                MetricsSender(
                    logger_class(args, run_id, config, first_step), history, self._console.log_info
                )
                for logger_class in logger_classes
            ]
        finished = False
        try:
            yield
            finished = True
        finally:
            for sender in self._senders:
                sender.close(finished)

    def log_train(self, record: Json, should_log: bool) -> None:
        """Append a step's metrics to the file and, if `should_log`, print and send them."""
        if not self._enabled:
            return
        self._append_record("train", record)
        if should_log:
            self._send_record("train", record)
            self._console.show_step(record)

    def log_eval(self, record: Json, predictions: Sequence[Json] = ()) -> None:
        """Write an evaluation to `eval_results/`, the metrics file, the loggers and the console."""
        if not self._enabled:
            return
        result_path = self._run_dir.get_eval_result_path(record["step"])
        result_path.parent.mkdir(exist_ok=True)
        if predictions:
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in predictions)
            # `str.splitlines` would split a line at these characters.
            text = re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0])[1:-1], text)
            atomic.write_text(self._run_dir.get_predictions_path(record["step"]), text)
        atomic.write_text(result_path, json.dumps(record, indent=1))
        self._append_record("eval", record)
        self._send_record("eval", record)
        self._console.log_info(f"eval at step {record['step']}: {format_eval_result(record)}")

    def _read_history(self, log_freq: int) -> list[MetricPoint]:
        """Return the points of every evaluation and every `log_freq`-th step, sorted by step."""
        points = []
        # The sort is stable, so a step's "train" point stays before its "eval" point.
        for split in ("train", "eval"):
            for record in metrics_files.read_metrics(self._run_dir.get_metrics_path(split)):
                if split == "eval" or record["step"] % log_freq == 0:
                    points.append(create_point(split, record))
        return sorted(points, key=lambda point: point.step)

    def _append_record(self, split: str, record: Json) -> None:
        metrics_files.append_metrics(self._run_dir.get_metrics_path(split), record)

    def _send_record(self, split: str, record: Json) -> None:
        for sender in self._senders:
            sender.queue.append(create_point(split, record))
