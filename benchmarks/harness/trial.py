"""Runs a trainer in a subprocess, and measures its throughput and memory from outside."""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness.datasets import write_rows
from finetune.core.metrics_files import read_metrics

REPOSITORY = Path(__file__).parents[2]
TRAIN_METRICS_FILE = "metrics.train.jsonl"
# The number of steps that run before timing starts.
WARMUP_STEPS = 2
SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Makes glibc retain freed memory in a baseline, as `hardware.retain_freed_memory` does in finetune.
BASELINE_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


@dataclass(frozen=True)
class Trial:
    """The measurements of one training run.

    `peak_gib` is rank 0's peak device memory on a GPU, and the peak RSS of all ranks on a CPU.
    """

    tokens_per_second: float
    peak_gib: float
    seconds_to_first_step: float
    tokens_per_step: float


class ProcessUsage(NamedTuple):
    """The wall-clock time of a command, and the peak RSS of all its processes."""

    seconds: float
    peak_gib: float


def compute_median(trials: list[Trial]) -> Trial:
    """Return the median of each field of `trials`."""
    columns = zip(*map(astuple, trials), strict=True)
    return Trial(*map(statistics.median, columns))


def build_python_command(world_size: int = 1) -> list[str]:
    """Return the command prefix that runs a script or module on `world_size` local ranks."""
    if world_size <= 1:
        return [sys.executable]
    torchrun_options = ["--standalone", f"--nproc-per-node={world_size}"]
    return [sys.executable, "-m", "torch.distributed.run", *torchrun_options]


def write_config(config: dict[str, Any]) -> Path:
    """Write `config` to a YAML file beside its `run_dir`, and return the file's path."""
    path = Path(config["run_dir"]).with_suffix(".yaml")
    path.write_text(json.dumps(config, default=str))
    return path


def build_train_command(config_path: Path, world_size: int = 1) -> list[str]:
    """Return the command that trains the config at `config_path` on `world_size` ranks."""
    return [*build_python_command(world_size), "train.py", str(config_path)]


def build_trl_command(
    model: str | Path,
    data_path: Path,
    output_directory: Path,
    *,
    seq_len: int,
    batch_size: int,
    accumulation_steps: int,
    use_lora: bool = True,
    world_size: int = 1,
) -> list[str]:
    """Return the command that runs `benchmarks.baselines.trl_sft` with these arguments."""
    arguments = [model, data_path, output_directory]
    arguments += map(str, (seq_len, batch_size, accumulation_steps, use_lora))
    prefix = [*build_python_command(world_size), "-m", "benchmarks.baselines.trl_sft"]
    return [*prefix, *map(str, arguments)]


def run_and_monitor(
    command: list[str], log_path: Path, should_stop: Callable[[], bool], environment: dict[str, str]
) -> float:
    """Run `command` until it exits or `should_stop()` is true, then kill its process tree.

    Returns the peak RSS of all its processes in GiB. Raises SystemExit if the command fails.
    """
    with log_path.open("w") as log_file:
        process = psutil.Popen(
            command, stdout=log_file, stderr=log_file, cwd=REPOSITORY, env=os.environ | environment
        )
    peak_bytes = 0
    while process.poll() is None and not should_stop():
        with suppress(psutil.Error):
            workers = process.children(recursive=True)
            # The torchrun agent is the same for every trainer, so its memory is excluded.
            if "torch.distributed.run" not in command:
                workers.append(process)
            peak_bytes = max(peak_bytes, sum(worker.memory_info().rss for worker in workers))
        time.sleep(0.1)
    if exit_status := process.poll():
        log_tail = log_path.read_text()[-3000:]
        raise SystemExit(f"{' '.join(command)} exited with status {exit_status}:\n{log_tail}")
    with suppress(psutil.Error):
        process_tree = [*process.children(recursive=True), process]
        for member in process_tree:
            member.kill()
        psutil.wait_procs(process_tree, timeout=5)
    return peak_bytes / 2**30


def measure_steps(
    command: list[str],
    run_dir: Path,
    timed_steps: int,
    warmup_steps: int,
    environment: dict[str, str],
) -> Trial:
    """Run a trainer that logs its steps in `run_dir`, and time those after the warmup.

    The trainer is configured for a full-length job, and is killed after the timed steps. Its
    output goes to a `.log` file beside `run_dir`.
    """
    metrics_path = run_dir / TRAIN_METRICS_FILE
    total_steps = warmup_steps + timed_steps
    start_time = time.time()
    peak_gib = run_and_monitor(
        command,
        run_dir.with_suffix(".log"),
        lambda: len(read_metrics(metrics_path)) >= total_steps,
        environment,
    )
    records = read_metrics(metrics_path)[:total_steps]
    timed_records = records[warmup_steps:]
    token_count = sum(record["tokens"] for record in timed_records)
    if _is_cuda_available():
        peak_gib = max(record["peak_memory_gib"] for record in records)
    return Trial(
        tokens_per_second=token_count / (records[-1]["time"] - records[warmup_steps - 1]["time"]),
        peak_gib=peak_gib,
        seconds_to_first_step=records[0]["time"] - start_time,
        tokens_per_step=token_count / len(timed_records),
    )


def measure_finetune(
    config: dict[str, Any], timed_steps: int, world_size: int = 1, overrides: Sequence[str] = ()
) -> Trial:
    """Measure fsdp-finetune on `config`, with the `key=value` strings in `overrides` applied."""
    config_path = write_config({"max_steps": 1000, "ckpt_freq": 0} | config)
    command = [*build_train_command(config_path, world_size), *overrides]
    return measure_steps(command, Path(config["run_dir"]), timed_steps, WARMUP_STEPS, {})


def run_to_completion(command: list[str], log_path: Path) -> ProcessUsage:
    """Run `command` until it exits, and return its duration and peak memory."""
    start_time = time.perf_counter()
    peak_gib = run_and_monitor(command, log_path, lambda: False, {})
    return ProcessUsage(time.perf_counter() - start_time, peak_gib)


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function` once, and return the wall-clock seconds that it took."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def read_planned_gib(log_path: Path) -> float:
    """Return the memory plan's peak from the start summary in a trainer's output."""
    return float(re.findall(r"memory +(\S+) GiB", log_path.read_text())[0])


def extend_train_metrics(run_dir: Path, step_count: int) -> None:
    """Repeat the training metrics in `run_dir` until they cover `step_count` steps."""
    metrics_path = run_dir / TRAIN_METRICS_FILE
    records = islice(cycle(read_metrics(metrics_path)), step_count)
    write_rows(metrics_path, [record | {"step": step} for step, record in enumerate(records, 1)])


def _is_cuda_available() -> bool:
    import torch

    return torch.cuda.is_available()
