"""Times and profiles the steps of any trainer, in its own process."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType

from finetune.core import hardware
from model.formats.json_file import Json

# Takes one result of a stage. Its `summary` is a line of text, and `passed` is True by default.
Reporter = Callable[[Json], None]
_PROFILED_KERNEL_COUNT = 40
# Substrings of kernel names, in the order in which they are tried.
_KERNEL_CATEGORIES = {
    "attention": ("flash", "fmha", "sdpa", "attention", "triton_tem"),
    "matmul": ("gemm", "gemv", "nvjet", "cutlass", "cublas"),
    "triton": ("triton",),
    "copy": ("memcpy", "memset"),
}


def read_clock() -> float:
    """Wait for the device, and return a monotonic time in seconds."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_throughput(run_step: Callable[[], int], min_seconds: float, min_steps: int) -> float:
    """Return tokens/s over at least `min_steps` steps. `run_step` returns its token count."""
    start_time = read_clock()
    token_count = step_count = 0
    while step_count < min_steps or time.perf_counter() - start_time < min_seconds:
        token_count += run_step()
        step_count += 1
    return token_count / (read_clock() - start_time)


def get_peak_gib() -> tuple[float, float]:
    """Return this process's peak allocated and reserved memory. On a CPU both are its RSS."""
    allocated = hardware.get_peak_memory(torch.device(hardware.choose_device("auto")))
    return allocated / 2**30, max(torch.cuda.max_memory_reserved(), allocated) / 2**30


def _classify_kernel(name: str) -> str:
    for category, substrings in _KERNEL_CATEGORIES.items():
        if any(substring in name.lower() for substring in substrings):
            return category
    return "other"


def profile_step(run_step: Callable[[], object]) -> Json:
    """Profile one step. Return its `summary`, and its slowest kernels (or CPU operators)."""
    is_cuda = torch.cuda.is_available()
    read_clock()
    with torch.profiler.profile() as profile:
        run_step()
        read_clock()
    milliseconds: dict[str, float] = {}
    counts: Counter[str] = Counter()
    events = profile.events() or []
    for event in events:
        if is_cuda and (event.device_type != DeviceType.CUDA or event.is_user_annotation):
            continue
        duration = event.device_time_total if is_cuda else event.self_cpu_time_total
        milliseconds[event.name] = milliseconds.get(event.name, 0) + duration / 1e3
        counts[event.name] += 1
    by_category = dict.fromkeys([*_KERNEL_CATEGORIES, "other"], 0.0)
    for name, duration in milliseconds.items():
        by_category[_classify_kernel(name)] += duration
    graph_count = sum(event.name.startswith("cudaGraphLaunch") for event in events)
    parts = ", ".join(f"{name} {duration:.1f}" for name, duration in by_category.items())
    slowest = sorted(milliseconds, key=milliseconds.__getitem__, reverse=True)
    return {
        "summary": f"{counts.total():,} kernels, {graph_count} graph replays, "
        f"{sum(milliseconds.values()):.1f} ms busy ({parts})",
        "kernels": [
            f"{milliseconds[name]:9.3f} ms {counts[name]:6} × {name[:200]}"
            for name in slowest[:_PROFILED_KERNEL_COUNT]
        ],
    }
