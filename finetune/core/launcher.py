"""Starts ranks under torchrun, and makes sure that none outlives its launcher."""

import logging
import os
import socket
import sys
import time
from concurrent.futures import wait
from pathlib import Path

from filelock import FileLock

from finetune.core.signal_forwarder import SignalForwarder
from finetune.core.threads import run_in_background

_POLL_INTERVAL_SECONDS = 0.1


def is_under_torchrun() -> bool:
    """Return whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this process once `parent_pid` is no longer its parent."""

    def monitor_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_INTERVAL_SECONDS)
        os._exit(1)

    run_in_background(monitor_parent)


def exit_with_launcher() -> None:
    """Terminate this worker when its torchrun agent exits, or now if it has already exited."""
    exit_with_parent(os.getppid())
    # If torchrun was killed while this process was starting, the process has already been
    # reparented. torchrun's store listens before any worker starts, so a refused connection
    # means that torchrun has exited.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            socket.create_connection(address, timeout=5).close()
        except ConnectionRefusedError:
            os._exit(1)
        except OSError:
            pass  # The rendezvous retries for longer, and reports a more detailed error.


def print_once(message: str) -> None:
    """Print `message` to standard error, unless another rank on this node has printed one."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        print(message, file=sys.stderr, flush=True)
        return
    marker_path = Path(error_file).parents[1] / "message_printed"
    # The lock blocks the other ranks until the message is printed. If one of them exited earlier,
    # torchrun would kill the rank that is printing.
    with FileLock(marker_path.with_suffix(".lock")):
        if not marker_path.exists():
            print(message, file=sys.stderr, flush=True)
            marker_path.touch()


def launch_ranks(world_size: int, arguments: list[str]) -> int:
    """Run `finetune` with `arguments` on `world_size` torchrun workers. Return the exit status."""
    # -P prevents a model.py in the working directory from shadowing the `model` package.
    command = [sys.executable, "-P", "-m", "finetune", *arguments]
    forwarder = SignalForwarder(command, world_size)
    with forwarder.install_handlers():
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        # A failing rank prints its own error, so torchrun's long failure report is suppressed.
        logging.disable(logging.ERROR)
        # torchrun runs on a background thread, where it installs no signal handlers. Its handlers
        # would SIGKILL the workers 30 s after SIGTERM, even during a save.
        options = ["--standalone", f"--nproc-per-node={world_size}", "--no-python"]
        agent = run_in_background(lambda: run.main([*options, "--", *command]))
        while not wait([agent], timeout=_POLL_INTERVAL_SECONDS).done:
            forwarder.forward_pending_signals()
    try:
        agent.result()
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        if forwarder.stop_signal:
            return 128 + forwarder.stop_signal
        print(
            f"error: rank {rank} was terminated by {failure.signal_name()}; SIGKILL often means "
            "that the host ran out of memory. Run the same command again to resume.",
            file=sys.stderr,
        )
        return 1
    return 0
