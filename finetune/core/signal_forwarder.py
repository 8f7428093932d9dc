"""Forwards the signals that the launcher receives to its worker processes."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil


class SignalForwarder:
    """Forwards stop signals and SIGUSR1 (save request) to the child processes that run `command`.

    `stop_signal` is the number of the latest stop signal, or 0 if none has been received.
    """

    def __init__(self, command: list[str], worker_count: int) -> None:
        self._command = command
        self._worker_count = worker_count
        self._pending_signals: set[int] = set()
        self.stop_signal = 0

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Queue the signals received within the block. Must be called on the main thread."""
        signal_numbers = [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN.
            signal_numbers.append(signal.SIGHUP)
        with ExitStack() as stack:
            for signal_number in signal_numbers:
                previous_handler = signal.signal(signal_number, self._handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
            yield

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number != signal.SIGUSR1:
            is_second_interrupt = signal_number == self.stop_signal == signal.SIGINT
            if is_second_interrupt or not self._find_workers():
                os._exit(128 + signal_number)  # Workers exit with their launcher.
            self.stop_signal = signal_number
        self._pending_signals.add(signal_number)

    def forward_pending_signals(self) -> None:
        """Send the queued signals. SIGUSR1 stays queued until every worker can handle it."""
        for signal_number in list(self._pending_signals):
            workers = self._find_workers()
            if signal_number == signal.SIGUSR1:
                # SIGUSR1 terminates a worker that has not installed its handler yet.
                ready_count = sum(_has_handler(worker, signal_number) for worker in workers)
                if ready_count < self._worker_count:
                    continue
            self._pending_signals.remove(signal_number)
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.send_signal(signal_number)

    def _find_workers(self) -> list[psutil.Process]:
        workers = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                # These three arguments are `-P -m finetune`.
                if child.cmdline()[1:4] == self._command[1:4]:
                    workers.append(child)
        return workers


def _has_handler(process: psutil.Process, signal_number: int) -> bool:
    """Return whether `process` catches the signal, or True if /proc is unavailable."""
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("SigCgt:"):
                caught_signal_mask = int(line.split()[1], 16)
                return bool(caught_signal_mask & (1 << (signal_number - 1)))
    return True
