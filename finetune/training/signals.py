"""Requests to stop or to save. A signal handler only sets a flag, which the ranks then reduce."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from finetune.core.distributed import DistributedContext
from finetune.core.errors import Stopped
from finetune.core.launcher import is_under_torchrun
from finetune.core.run_directory import RunDirectory
from finetune.core.save_signal import save_requested
from model.transformer import Transformer

# By default torchrun allows 30 seconds to stop. In a slow microbatch the ranks therefore also poll
# between blocks, at about this interval. Each poll makes them wait for each other.
_POLL_INTERVAL_SECONDS = 8.0


class SignalHandler:
    """Stops all ranks at the same point when any of them receives a stop signal."""

    def __init__(self, distributed: DistributedContext, run_dir: RunDirectory) -> None:
        self._distributed = distributed
        self._run_dir = run_dir
        self._received_signal = 0
        self._model: Transformer | None = None
        self._last_microbatch_time = 0.0

    @contextmanager
    def install(self, model: Transformer) -> Iterator[None]:
        """Handle the stop signals, and poll for them between the blocks of `model`."""
        with ExitStack() as stack:
            stop_signals = [signal.SIGTERM, signal.SIGINT]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
                stop_signals.append(signal.SIGHUP)
            if threading.current_thread() is threading.main_thread():
                for stop_signal in stop_signals:
                    previous_handler = signal.signal(stop_signal, self._handle_stop_signal)
                    stack.callback(signal.signal, stop_signal, previous_handler)
            self._model = model
            stack.callback(setattr, model, "before_block", None)
            stack.callback(setattr, self, "_model", None)
            yield

    def raise_if_stopped(self) -> None:
        """Call before each microbatch. Raises `Stopped` on all ranks. Collective operation."""
        previous_time = self._last_microbatch_time
        self._last_microbatch_time = time.monotonic()
        poll_count = 2**20  # the first microbatch is assumed to be slow
        if previous_time:
            poll_count = int((self._last_microbatch_time - previous_time) / _POLL_INTERVAL_SECONDS)
        signal_number, poll_count = self._distributed.all_reduce_max(
            self._received_signal, poll_count
        )
        if self._model is not None:
            blocks_per_poll = max(len(self._model.layers) // (poll_count + 1), 1)
            poll = partial(self._poll_before_block, blocks_per_poll)
            self._model.before_block = poll if poll_count else None
        _raise_for_signal(signal_number)

    def consume_save_request(self) -> bool:
        """Return whether this rank has a save request. Each request is returned once."""
        is_requested = save_requested.is_set()
        if is_requested:
            save_requested.clear()
        if self._distributed.is_rank_zero and self._run_dir.save_request_path.exists():
            self._run_dir.save_request_path.unlink()
            return True
        return is_requested

    def _handle_stop_signal(self, signal_number: int, _: object) -> None:
        # A second Ctrl-C exits at once. A scheduler and torchrun may both forward one signal.
        if self._received_signal == signal_number == signal.SIGINT and not is_under_torchrun():
            raise KeyboardInterrupt
        self._received_signal = signal_number

    def _poll_before_block(self, blocks_per_poll: int, index: int, hidden: Tensor) -> None:
        if (index + 1) % blocks_per_poll == 0:
            self._poll()
            if hidden.requires_grad:
                hidden.register_hook(self._poll)

    def _poll(self, _: Tensor | None = None) -> None:
        _raise_for_signal(self._distributed.all_reduce_max(self._received_signal)[0])


def _raise_for_signal(signal_number: int) -> None:
    if signal_number:
        raise Stopped(f"Stopped by {signal.Signals(signal_number).name}.", signal_number)
