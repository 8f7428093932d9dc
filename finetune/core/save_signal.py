"""The handler for SIGUSR1, which requests a checkpoint.

The default action of SIGUSR1 terminates the process, so the handler is installed before the slow
imports at startup.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

save_requested = threading.Event()


def install_save_handler() -> None:
    """Make SIGUSR1 set `save_requested`. Must be called on the main thread."""
    signal.signal(signal.SIGUSR1, lambda *_: save_requested.set())


@contextmanager
def handle_save_signal() -> Iterator[None]:
    """Install the handler within the block. Does nothing outside the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.getsignal(signal.SIGUSR1)
    install_save_handler()
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
        save_requested.clear()
