"""Runs stages in separate process groups, each until it exits or reaches its deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.trial import REPOSITORY

_POLL_INTERVAL_SECONDS = 0.1
# This many exclusive jobs import their libraries while an earlier one has the GPU.
_PRELOADED_JOB_COUNT = 2


@dataclass
class Job:
    """A stage's process. It may import its libraries, but waits for the end of its input to run.

    Attributes:
        min_seconds: It is not started with less time left.
        stop_signal: Makes it print where it is. It is killed `stop_seconds` later.
        is_optional: The parallel phase does not wait for it.
    """

    name: str
    command: list[str]
    directory: Path
    environment: dict[str, str]
    core_count: int = 1
    min_seconds: float = 10
    timeout_seconds: float = 100
    stop_signal: signal.Signals = signal.SIGQUIT
    stop_seconds: float = 0.3
    is_optional: bool = False
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    start_time: float = field(default=0.0, init=False)

    @property
    def log_path(self) -> Path:
        """The file that receives the process's output."""
        return self.directory / "output.log"

    def preload(self) -> subprocess.Popen[bytes]:
        """Create the process, unless it exists."""
        if self.process is None:
            self.directory.mkdir(parents=True)
            with self.log_path.open("w") as log_file:
                self.process = subprocess.Popen(
                    self.command,
                    cwd=REPOSITORY,
                    env=os.environ | self.environment,
                    stdin=subprocess.PIPE,
                    stdout=log_file,
                    stderr=log_file,
                    process_group=0,
                )
        return self.process

    def start(self) -> None:
        """Let the process run its stage."""
        stdin = self.preload().stdin
        assert stdin
        stdin.close()
        self.start_time = time.monotonic()

    def poll(self) -> int | None:
        """Return the exit status, or None if the process has not exited."""
        return self.process.poll() if self.process else None

    def kill(self) -> None:
        """Kill the process and its descendants."""
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            # The GPU's memory is free only once the process is gone.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            self.process = None


# Takes a job that has ended, and why it failed or was skipped, or None if it succeeded.
FinishCallback = Callable[[Job, str | None], None]


def _finish_jobs(jobs: list[Job], on_finished: FinishCallback) -> None:
    unfinished = [job for job in jobs if job.poll() is None]
    for job in unfinished:
        job.preload().send_signal(job.stop_signal)
    deadline = time.monotonic() + max((job.stop_seconds for job in unfinished), default=0)
    while time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    for job in jobs:
        failure = f"exit status {job.poll()}" if job.poll() else None
        job.kill()
        on_finished(job, "timed out" if job in unfinished else failure)


def run_in_parallel(
    jobs: list[Job], core_count: int, deadline: float, on_finished: FinishCallback
) -> None:
    """Start `jobs` in order, whenever enough cores are free. They share the GPU."""
    pending = list(jobs)
    running: list[Job] = []
    while time.monotonic() < deadline and not all(job.is_optional for job in pending + running):
        used_cores = sum(job.core_count for job in running)
        if pending and (not running or used_cores + pending[0].core_count <= core_count):
            running.append(pending.pop(0))
            running[-1].start()
        time.sleep(_POLL_INTERVAL_SECONDS)
        finished = [job for job in running if job.poll() is not None]
        running = [job for job in running if job not in finished]
        _finish_jobs(finished, on_finished)
    _finish_jobs(running, on_finished)
    for job in pending:
        on_finished(job, "skipped: no time left")


def run_exclusively(jobs: list[Job], deadline: float, on_finished: FinishCallback) -> None:
    """Run `jobs` one at a time, so that each has the whole GPU."""
    for index, job in enumerate(jobs):
        if time.monotonic() + job.min_seconds > deadline:
            job.kill()
            on_finished(job, "skipped: no time left")
            continue
        job.start()
        for later_job in jobs[index + 1 : index + 1 + _PRELOADED_JOB_COUNT]:
            later_job.preload()
        job_deadline = min(deadline, job.start_time + job.timeout_seconds)
        while time.monotonic() < job_deadline and job.poll() is None:
            time.sleep(_POLL_INTERVAL_SECONDS)
        _finish_jobs([job], on_finished)
