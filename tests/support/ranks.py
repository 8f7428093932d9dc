"""Runs functions on real gloo ranks, forked from this process to avoid importing torch again."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch.distributed.fsdp  # Imported before the fork, so that the ranks inherit it.

import finetune
import finetune.training.job  # Likewise.
from finetune.core.distributed import DistributedContext

# `make gpu-check` sets TEST_DEVICE=cuda, and runs the tests that need only one process.
SINGLE_RANK = DistributedContext(torch.device(os.environ.get("TEST_DEVICE", "cpu")))
_RANK_TIMEOUT_SECONDS = 120


def skip_on_gpu():
    """Skip a test that starts other processes if TEST_DEVICE is `cuda`."""
    if SINGLE_RANK.device.type == "cuda":
        pytest.skip("CUDA cannot be used after a fork, and a second rank needs a second GPU")


def find_free_port():
    """Return a TCP port that is currently unused on loopback."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(predicate, timeout=180, interval=0.02):
    """Poll `predicate` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"condition still false after {timeout} s"
        time.sleep(interval)


def count_steps(run_dir):
    """Return the number of complete lines in a run's training metrics file."""
    path = Path(run_dir, "metrics.train.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def _run_rank(function, rank, world_size, port, result_path):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(rank))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        result = function()
    except (finetune.UserError, finetune.Stopped) as error:
        result = f"{type(error).__name__}: {error}"
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    result_path.write_bytes(pickle.dumps(result))
    os._exit(0)


def run_on_ranks(world_size, function, allow_crash=False):
    """Call `function` in `world_size` forked processes, and return their results in rank order.

    UserError and Stopped are returned as strings. If `allow_crash` is set, a rank that exits
    without a result gives None; otherwise it fails the test.
    """
    skip_on_gpu()
    port = find_free_port()
    fork_context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as directory:
        result_paths = [Path(directory, str(rank)) for rank in range(world_size)]
        processes = [
            fork_context.Process(target=_run_rank, args=(function, rank, world_size, port, path))
            for rank, path in enumerate(result_paths)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _RANK_TIMEOUT_SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung_processes = [process for process in processes if process.is_alive()]
        for process in hung_processes:
            process.kill()
        assert not hung_processes, f"a rank did not exit within {_RANK_TIMEOUT_SECONDS} s"
        assert allow_crash or all(path.exists() for path in result_paths), "a rank crashed"
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in result_paths]


def train_on_ranks(world_size, config, **overrides):
    """Train on `world_size` ranks, and return rank 0's result. One rank runs in this process."""
    if world_size == 1:
        return finetune.train(config, **overrides)
    result = run_on_ranks(world_size, lambda: finetune.train(config, **overrides))[0]
    assert not isinstance(result, str), result
    return result
