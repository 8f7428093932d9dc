"""Background threads, and the number of cores that they can use."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread. An executor's threads would block interpreter exit."""
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


@contextmanager
def run_after_delay(function: Callable[[], object], delay_seconds: float) -> Iterator[None]:
    """Call `function` in the background if the block is still running after `delay_seconds`.

    On exit, wait for a call that has started, unless the block raised an exception.
    """
    block_exited = threading.Event()

    def call_unless_exited() -> None:
        if not block_exited.wait(delay_seconds):
            function()

    future = run_in_background(call_unless_exited)
    try:
        yield
    finally:
        block_exited.set()
    future.result()


def count_usable_cores() -> int:
    """Return the number of physical cores, limited by the CPU affinity and the cgroup quota."""
    core_count = psutil.cpu_count(logical=False) or 1
    with suppress(AttributeError):  # macOS has no sched_getaffinity.
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # There is no cgroup, or its quota is `max`.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        core_count = min(core_count, max(quota // period, 1))
    return core_count
