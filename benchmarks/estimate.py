"""Estimates a step on an H100, without a GPU: `python -m benchmarks.estimate [CASE ...]`.

The real trainer, allocator and compiler run on a simulated device that launches nothing. Launches,
bytes and memory are counted, and times are estimated by `benchmarks.simulation.pricing`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import fire
import yaml

from benchmarks.harness.cases import CASES
from benchmarks.harness.fallbacks import format_fallbacks
from benchmarks.harness.trial import REPOSITORY
from benchmarks.simulation.cuda_stub import build_environment
from model.formats.json_file import Json

_CATEGORIES = ("matmul", "thin matmul", "attention", "elementwise")
_MAX_SHARED_BYTES = 232_448
_HEADER = (
    f"{'':26}{'':25}{'GB':>10}{'estimated ms':>45}{'estimated':>11}{'peak GiB':>27}\n"
    f"{'case':26}{'launches':>9}{'calls':>8}{'syncs':>8}{'moved':>10}"
    f"{'matmul':>9}{'thin':>9}{'attention':>10}{'other':>8}{'step':>9}{'tokens/s':>11}"
    f"{'allocated':>11}{'reserved':>9}{'plan':>7}"
)


def estimate_case(
    name: str, overrides: Json, verbose: bool = False, **options: object
) -> Json | None:
    """Return the estimate of the case `name`. If it fails, print its output and return None.

    `options` are further arguments of `benchmarks.simulation.worker.main`.
    """
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "benchmarks.simulation.worker", name, directory]
        command.append(f"--overrides={overrides!r}")
        command += [f"--{key}={value!r}" for key, value in options.items()]
        process = subprocess.run(
            command,
            cwd=REPOSITORY,
            env=os.environ | build_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if verbose or process.returncode:
            print(process.stdout)
        if process.returncode:
            return None
        return json.loads(Path(directory, "estimate.json").read_text()) | {
            "planned_gib": next(iter(re.findall(r"memory +(\S+) GiB", process.stdout)), "")
        }


def _print_row(label: str, estimate: Json) -> None:
    kernels = estimate["kernels"]
    matmul, thin, attention, other = (
        1e3 * sum(kernel["seconds"] for kernel in kernels if kernel["category"] == category)
        for category in _CATEGORIES
    )
    print(
        f"{label:26}{sum(kernel['launch_count'] for kernel in kernels):9,}"
        f"{estimate['host_call_count']:8,}{estimate['synchronization_count']:8,}"
        f"{sum(kernel['byte_count'] for kernel in kernels) / 1e9:10,.1f}"
        f"{matmul:9.1f}{thin:9.1f}{attention:10.1f}{other:8.1f}{1e3 * estimate['seconds']:9.1f}"
        f"{estimate['token_count'] / estimate['seconds']:11,.0f}"
        f"{estimate['allocated_gib']:11.1f}{estimate['reserved_gib']:9.1f}"
        f"{estimate['planned_gib']:>7}",
        flush=True,
    )


def _print_kernels(kernels: list[Json], count: int) -> None:
    for kernel in sorted(kernels, key=lambda kernel: -kernel["seconds"])[:count]:
        print(
            f"{1e3 * kernel['seconds']:10.2f} ms (estimated){kernel['launch_count']:6} ×"
            f"{kernel['byte_count'] / kernel['launch_count'] / 1e6:9.2f} MB"
            f"  {kernel['name'][:70]} {kernel['shapes']}"
        )


def _check_resources(resources: list[Json]) -> bool:
    """Print the kernels that spill or use shared memory heavily. Return whether all can run."""
    config_counts = Counter(entry["name"] for entry in resources)
    runnable = {entry["name"] for entry in resources if entry["shared_bytes"] <= _MAX_SHARED_BYTES}
    print(f"    compiled {len(resources)} configurations of {len(config_counts)} kernels for sm_90")
    for entry in resources:
        if entry["stack_bytes"] or entry["shared_bytes"] > _MAX_SHARED_BYTES // 4:
            print(
                f"    {entry['name']}: {entry['register_count']} registers, {entry['stack_bytes']} "
                f"bytes spilled, {entry['shared_bytes']} of {_MAX_SHARED_BYTES} shared bytes"
                f" (1 of {config_counts[entry['name']]} configurations)"
            )
    return runnable == set(config_counts)


def main(
    *arguments: str,
    layers: int | None = None,
    kernels: int = 0,
    compile_kernels: bool = False,
    warmup_steps: int = 4,
    verbose: bool = False,
) -> None:
    """Print the estimate of one training or decoding step of each case.

    Args:
        arguments: Case names, by default all of them, and config keys as key=value. Without
            `compile=`, each case runs both uncompiled and compiled.
        layers: Use this many blocks instead of the model's own number.
        kernels: List this many of the kernels that take the longest.
        compile_kernels: Compile each Triton kernel for sm_90, and check its resource usage.
        warmup_steps: The number of training steps before the recorded one.
        verbose: Print the trainer's output.
    """
    assignments = [argument.split("=", 1) for argument in arguments if "=" in argument]
    overrides = {key: yaml.safe_load(value) for key, value in assignments}
    names = [argument for argument in arguments if "=" not in argument] or list(CASES)
    runs: list[tuple[str, str, Json]] = []
    for name in names:
        if "compile" not in overrides:
            runs.append((name, f"{name}, uncompiled", overrides | {"compile": False}))
            runs.append((name, f"{name}, compiled", overrides | {"compile": True}))
        else:
            runs.append((name, name, overrides))
    print(f"Estimates for an H100. No kernel runs, so no time is a measurement.\n{_HEADER}")
    failed_labels = []
    for name, label, run_overrides in runs:
        estimate = estimate_case(
            name,
            run_overrides,
            verbose,
            layer_count=layers,
            warmup_steps=warmup_steps,
            compile_kernels=compile_kernels,
        )
        if estimate is None:
            failed_labels.append(label)
            continue
        _print_row(label, estimate)
        _print_kernels(estimate["kernels"], kernels)
        if estimate["fallbacks"]:
            print(f"    {format_fallbacks(estimate['fallbacks'])}")
        can_run = not compile_kernels or _check_resources(estimate["resources"])
        if estimate["fallbacks"] or not can_run:
            failed_labels.append(label)
    if failed_labels:
        sys.exit(f"These cases failed: {'; '.join(failed_labels)}.")


if __name__ == "__main__":
    fire.Fire(main)
