"""TensorBoard event files in `run_dir/tb`."""

import time

from finetune.monitoring.loggers.base import Logger, MetricPoint


class TensorBoard(Logger):
    """Writes a new event file in each process, which supersedes steps that are trained again."""

    display_name = "TensorBoard"

    def connect(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        log_directory = self.run_dir / "tb"
        self._resumed = log_directory.is_dir()
        self._writer = EventFileWriter(str(log_directory))
        # Readers discard earlier events whose step is at least that of a START event.
        step = self.first_step if self._resumed else 0
        session_log = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=step, session_log=session_log))

    def is_logged(self, point: MetricPoint) -> bool:
        return self._resumed and point.from_history

    def send(self, points: list[MetricPoint]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for point in points:
            scalars = [{"tag": tag, "simple_value": value} for tag, value in point.values.items()]
            summary = Summary(value=scalars)
            self._writer.add_event(
                Event(wall_time=point.timestamp, step=point.step, summary=summary)
            )
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()

    def is_outage(self, error: Exception) -> bool:
        return False  # It only writes files.
