"""Checks and times the CUDA path within a time budget: `python -m benchmarks.gpu [STAGE ...]`.

The correctness stages run first, in parallel, while the spare cores fill the compiler's cache.
Then each timing stage has the GPU to itself. Nothing is downloaded.
"""

import signal
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import fire
import torch

from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.scheduler import Job, run_exclusively, run_in_parallel
from benchmarks.simulation import cuda_stub
from finetune.core.cache import get_cache_root
from finetune.core.threads import count_usable_cores

_CORRECTNESS_STAGES = ("tests", "ranks", "quality", "ranks-compiled")
# Cases of `benchmarks.harness.cases`, alone or after a peer's name. The most informative are first.
_TIMING_STAGES = (
    "0.6b-chats",
    "8b",
    "8b-fp8",
    "liger:0.6b-chats",
    "8b-generate",
    "0.6b-generate",
    "30b-chats",
    "8b-shared",
    "8b-nf4",
    "8b-dropout",
    "unsloth:0.6b-chats",
    "liger:8b-shared",
    "liger:30b-chats",
    "liger:8b",
    "unsloth:8b",
    "unsloth:8b-shared",
    "8b-long-window",
    "unsloth:30b-chats",
    "8b-long",
)
# The expected seconds of the stages that take much longer than the others.
_LONG_STAGE_SECONDS = {"8b-long-window": 80, "8b-long": 450}
_PEER_PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth"}
_TEST_PATHS = (
    "tests/model",
    "tests/engine",
    "tests/inference",
    "tests/training",
    "tests/integration/test_combinations.py",
    "tests/monitoring/test_probe.py",
    "tests/evaluation",
    "tests/conversion",
)
_TINY_TEST_PATHS = ("tests/engine/test_flops.py",)
# The fraction of the budget for the parallel phase, if timing stages follow it.
_PARALLEL_FRACTION = 0.4
_SHUTDOWN_SECONDS = 8


def _select_stages(patterns: tuple[str, ...]) -> list[str]:
    stages = (*_CORRECTNESS_STAGES, *_TIMING_STAGES)
    selected = []
    for pattern in patterns or ("*",):
        matches = [stage for stage in stages if fnmatchcase(stage, pattern)]
        if not matches:
            sys.exit(f"No stage matches {pattern!r}. The stages are: {', '.join(stages)}.")
        selected += matches
    return list(dict.fromkeys(selected))


def _build_environment(tiny: bool, simulate: bool) -> dict[str, str]:
    environment = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "HF_HUB_OFFLINE": "1",
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(get_cache_root() / "gpu_check" / "unsloth"),
        "TORCHINDUCTOR_CACHE_DIR": str(get_cache_root() / "gpu_check" / "kernels"),
    }
    if simulate:
        return environment | cuda_stub.build_environment()
    if tiny:
        return environment | {"CUDA_VISIBLE_DEVICES": ""}
    return environment | {"TEST_DEVICE": "cuda"}


def _create_job(
    stage: str, root: Path, environment: dict[str, str], tiny: bool, simulate: bool
) -> Job:
    directory = root / stage.replace(":", "-")
    command = [sys.executable, "-m", "benchmarks.gpu_check.worker", f"--stage={stage!r}"]
    command += [f"--directory={directory}", f"--tiny={tiny}", f"--simulate={simulate}"]
    job = Job(stage, command, directory, environment, is_optional=stage.count(":") == 2)
    if stage not in _TIMING_STAGES:
        job.environment = environment | {"OMP_NUM_THREADS": "1"}
        job.environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    if stage in _LONG_STAGE_SECONDS and not tiny:
        job.min_seconds = _LONG_STAGE_SECONDS[stage]
        job.timeout_seconds = 2 * job.min_seconds
    if stage == "tests":
        job.core_count = max(count_usable_cores() // 3, 1)
        job.command = [sys.executable, "-m", "pytest", "--tb=short", "-v", "--durations=20"]
        job.command += [f"--numprocesses={job.core_count}"] if find_spec("xdist") else []
        job.command += _TINY_TEST_PATHS if tiny else _TEST_PATHS
        # At SIGINT, pytest prints the failures so far.
        job.stop_signal, job.stop_seconds = signal.SIGINT, 4
    return job


def main(
    *stages: str,
    output_directory: str = "runs/gpu-check",
    budget_seconds: float = 570,
    warm: bool = True,
    tiny: bool = False,
    simulate: bool = False,
) -> None:
    """Run the stages, and write their results to `output_directory` as they finish.

    Args:
        stages: Names or glob patterns, in the order to run them. The default is all stages.
        output_directory: Receives summary.txt, profiles.txt, results.jsonl and two logs.
        budget_seconds: The time limit. Stages that do not fit are skipped.
        warm: First compile each timing stage's kernels, in parallel.
        tiny: Use tiny models on the CPU, to test this command.
        simulate: Use the simulated GPU, which computes nothing, to test this command.
    """
    start_time = time.monotonic()
    deadline = start_time + budget_seconds - _SHUTDOWN_SECONDS
    selected = _select_stages(tuple(map(str, stages)))
    if not (tiny or simulate or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. Use --tiny to run every stage with tiny models on the CPU.")
    device = (
        "the simulated GPU" if simulate else "the CPU" if tiny else torch.cuda.get_device_name()
    )
    report = Report(Path(output_directory), f"torch {torch.__version__} on {device}")
    for peer, package in _PEER_PACKAGES.items():
        peer_stages = [stage for stage in selected if stage.startswith(f"{peer}:")]
        # On a CPU, the `liger` stages run transformers + PEFT alone.
        is_available = peer == "liger" if tiny and not simulate else find_spec(package)
        if peer_stages and not is_available:
            report.add_line(f"{peer}: skipped: it needs a GPU and the package {package}")
            selected = [stage for stage in selected if stage not in peer_stages]
    timing_stages = [stage for stage in selected if stage in _TIMING_STAGES]
    parallel_stages = [stage for stage in selected if stage in _CORRECTNESS_STAGES]
    if warm:
        # A long sample's memory plan, and so its kernels, depend on the number of blocks.
        warmed = [stage for stage in timing_stages if stage not in _LONG_STAGE_SECONDS]
        parallel_stages += [f"warm:{name}" for name in sorted(warmed, key=lambda name: ":" in name)]
    environment = _build_environment(tiny, simulate)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped by SIGTERM."))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        parallel_jobs, timing_jobs = (
            [_create_job(stage, Path(root), environment, tiny, simulate) for stage in names]
            for names in (parallel_stages, timing_stages)
        )
        parallel_deadline = start_time + _PARALLEL_FRACTION * budget_seconds
        try:
            run_in_parallel(
                parallel_jobs,
                count_usable_cores(),
                parallel_deadline if timing_jobs else deadline,
                report.add_job,
            )
            if parallel_jobs:
                # Kernels that were autotuned on a shared GPU must be tuned again.
                for path in Path(environment["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
                    path.unlink()
            run_exclusively(timing_jobs, deadline, report.add_job)
        finally:
            for job in parallel_jobs + timing_jobs:
                job.kill()
    report.add_comparisons()
    report.add_line(f"Finished in {time.monotonic() - start_time:.0f} s. See {output_directory}.")
    if report.failed_stages:
        sys.exit(f"These stages failed: {', '.join(report.failed_stages)}.")


if __name__ == "__main__":
    fire.Fire(main)
