"""A run's output to the terminal and to `logs/train.log`, and shared text formatting."""

import logging
import shlex
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from finetune.core.escaping import escape_control_characters
from finetune.core.log_file import LogFileHandler
from finetune.core.progress import ProgressBar, open_progress_bar
from model.formats.json_file import Json


def format_size(byte_count: float) -> str:
    """Format a number of bytes in GiB, or in MiB if it is less than 1 GiB."""
    if byte_count >= 2**30:
        return f"{byte_count / 2**30:,.1f} GiB"
    return f"{byte_count / 2**20:,.1f} MiB"


def format_count(count: int, noun: str) -> str:
    """Format a count with a singular or plural noun: `1 row`, `1,024 rows`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Join the first `limit` of `names` with commas, and count the others."""
    text = ", ".join(names[:limit]) or "none"
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text


def print_escaped(text: str, file: TextIO | None = None) -> None:
    """Print `text`, which may contain users' data or file names, without terminal escapes."""
    print(escape_control_characters(text), file=file, flush=True)


def format_eval_result(result: Json) -> str:
    """Format the eval loss, each source's loss if there are several, and each score."""
    parts = []
    if result["eval_loss"] is not None:
        parts.append(f"loss {result['eval_loss']:.4f}")
    source_losses = result.get("sources", {})
    if len(source_losses) > 1:
        parts += [f"{name} {loss:.4f}" for name, loss in source_losses.items()]
    for name, score in result.get("metrics", {}).items():
        parts.append(f"{name} {score:.1%}" if 0 <= score <= 1 else f"{name} {score:.4g}")
    parts += [f"{name} {task['accuracy']:.1%}" for name, task in result.get("icl", {}).items()]
    return ", ".join(parts)


def format_generate_command(source: Path, is_chat_model: bool) -> str:
    """Return an example shell command that generates text from `source`."""
    if source.is_relative_to(Path.cwd()):
        source = source.relative_to(Path.cwd())
    options = '--prompt "Hello"' if is_chat_model else '--prompt "Once" --raw'
    return f"finetune generate {shlex.quote(str(source))} {options}"


class Console:
    """Writes messages to standard output and a log file, and shows a progress bar.

    With `log_path=None`, as on every rank except rank 0, it writes nothing. I/O errors are
    ignored, because a closed terminal, a closed pipe or a full disk must not end a run.
    """

    def __init__(self, log_path: Path | None) -> None:
        # The handler is attached to no logger. Runs in one process therefore share no state, and
        # the application's logging configuration can neither silence nor duplicate the log.
        self._log_handler = LogFileHandler(log_path) if log_path else None
        self._progress_bar: ProgressBar | None = None

    def log_info(self, text: str) -> None:
        """Write `text` to the log file and to standard output."""
        if not self._log_handler:
            return
        text = escape_control_characters(text)
        self.log_to_file(text)
        with suppress(OSError):
            if self._progress_bar:
                self._progress_bar.print_line(text)
            else:
                encoding = sys.stdout.encoding or "utf-8"
                print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def log_to_file(self, text: str) -> None:
        """Write `text` to the log file only. Thread-safe."""
        if self._log_handler:
            record = logging.makeLogRecord({"msg": escape_control_characters(text)})
            self._log_handler.handle(record)

    @contextmanager
    def log_warnings(self) -> Iterator[None]:
        """Also write each Python warning that is shown within the block to the log file."""
        show_warning = warnings.showwarning

        def show_and_log(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            self.log_to_file(f"warning: {message}")
            show_warning(message, *args, **kwargs)

        warnings.showwarning = show_and_log
        try:
            yield
        finally:
            warnings.showwarning = show_warning

    @contextmanager
    def show_progress(self, start_step: int, total_steps: int) -> Iterator[None]:
        """Enable `show_step` within the block. `start_step` steps are already complete."""
        self._start_step = start_step
        self._total_steps = total_steps
        self._start_time = time.monotonic()
        progress_bar = open_progress_bar(start_step, total_steps) if self._log_handler else None
        if progress_bar is None:
            yield
            return
        self._progress_bar = progress_bar
        try:
            yield
        finally:
            self._progress_bar = None
            with suppress(OSError):
                progress_bar.close()

    def show_step(self, metrics: Json) -> None:
        """Log a step's training metrics, and show them in the progress bar or on a new line."""
        text = self._format_step(metrics)
        if not self._progress_bar:
            self.log_info(text)
            return
        self.log_to_file(text)
        with suppress(OSError):
            self._progress_bar.show_step(metrics["step"], text)

    def _format_step(self, metrics: Json) -> str:
        step = metrics["step"]
        prefix = f"step {step}/{self._total_steps}"
        if metrics["loss"] is None:
            return f"{prefix}  skipped"
        seconds_per_step = (time.monotonic() - self._start_time) / (step - self._start_step)
        remaining_time = timedelta(seconds=round(seconds_per_step * (self._total_steps - step)))
        return (
            f"{prefix}  loss {metrics['loss']:.4f}  {metrics['wps']:,.0f} tokens/s  "
            f"{remaining_time} left"
        )
