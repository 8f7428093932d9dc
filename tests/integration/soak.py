"""Sends SIGKILL to a two-rank job at random times, and checks that it always resumes exactly.

Usage: `python -m tests.integration.soak [KILL_COUNT]`. Each kill takes about 6 seconds.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from benchmarks.harness.trial import REPOSITORY, build_python_command
from finetune.core.manifest import Manifest
from tests.support import runs, tiny

STEP_COUNT = 300
DEFAULT_KILL_COUNT = 200


def start_job(config_path, run_dir):
    command = [*build_python_command(2), "train.py", config_path, f"run_dir={run_dir}"]
    return psutil.Popen(
        command, cwd=REPOSITORY, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def kill_random_process(launcher, run_dir, rng):
    """Kill one process of a job. Return `launcher` or `rank`, or None if the job had finished."""
    log_path = run_dir / "logs/train.log"
    log_offset = log_path.stat().st_size if log_path.exists() else 0

    def has_logged_step():
        return log_path.exists() and b" loss " in log_path.read_bytes()[log_offset:]

    if rng.random() < 0.15:  # Kill the job while it is starting or resuming.
        time.sleep(rng.uniform(0, 6))
    else:
        while launcher.poll() is None and not has_logged_step():
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.5))
    if launcher.poll() is not None:
        assert launcher.returncode == 0, "the job failed before it was killed"
        return None
    processes = [launcher, *launcher.children()]
    target = rng.choice(processes)
    with suppress(psutil.NoSuchProcess):
        target.kill()
    deadline = time.monotonic() + 60
    while launcher.poll() is None or any(map(is_alive, processes)):
        assert time.monotonic() < deadline, "a process is still running 60 s after the kill"
        time.sleep(0.02)
    return "launcher" if target is launcher else "rank"


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_identical_runs(run_dir, expected_run_dir):
    for key, split in (("loss", "train"), ("eval_loss", "eval")):
        expected_losses = runs.read_column(expected_run_dir, key, split)
        assert runs.read_column(run_dir, key, split) == expected_losses
    actual = Manifest.read(run_dir / "checkpoints/latest").files
    expected = Manifest.read(expected_run_dir / "checkpoints/latest").files
    assert all(actual[name] == expected[name] for name in actual if "tensors" in name)


def write_config(directory):
    model_directory = tiny.save_model(directory / "base", "llama")
    train_path = tiny.write_rows(directory / "chats.jsonl", tiny.make_chats(100))
    eval_path = tiny.write_rows(directory / "eval.jsonl", tiny.make_chats(3))
    config = tiny.make_config(model_directory, train_path, eval_path, "unset")
    config.update(max_steps=STEP_COUNT, ckpt_freq=2, num_ckpt_keep=2, lora={"dropout": 0.1})
    config_path = directory / "config.yaml"
    config_path.write_text(yaml.safe_dump(config))
    return config_path


def run_soak_test(directory, kill_count):
    config_path = write_config(directory)
    expected_run_dir = directory / "uninterrupted"
    assert start_job(config_path, expected_run_dir).wait() == 0
    rng = random.Random(0)
    kills_by_role = Counter()
    run_dir = directory / "run"
    saved_step = 0
    run_count = 1
    while kills_by_role.total() < kill_count:
        role = kill_random_process(start_job(config_path, run_dir), run_dir, rng)
        if role:
            kills_by_role[role] += 1
        for checkpoint in run_dir.glob("checkpoints/checkpoint_*"):
            Manifest.read(checkpoint).verify(checkpoint)
        previous_step = saved_step
        saved_step = max(runs.list_saved_steps(run_dir), default=0)
        assert saved_step >= previous_step, f"the checkpoint of step {previous_step} was lost"
        print(f"{dict(kills_by_role)}, at step {saved_step}", flush=True)
        if saved_step == STEP_COUNT and kills_by_role.total() < kill_count:
            assert_identical_runs(run_dir, expected_run_dir)
            shutil.rmtree(run_dir)
            saved_step = 0
            run_count += 1
    assert start_job(config_path, run_dir).wait() == 0
    assert_identical_runs(run_dir, expected_run_dir)
    print(f"{dict(kills_by_role)}: {run_count} runs are bit-identical to the uninterrupted run")


def main():
    kill_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_KILL_COUNT
    with tempfile.TemporaryDirectory() as directory:
        run_soak_test(Path(directory), kill_count)


if __name__ == "__main__":
    main()
