"""Chooses the device and the dtype, and measures and tunes this machine's resources."""

import ctypes
import os
import platform
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from finetune.core.errors import UserError
from finetune.core.launcher import is_under_torchrun
from finetune.core.threads import count_usable_cores
from model.config import ModelConfig
from model.formats.families import FAMILIES
from model.ops import private_torch

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "float16": torch.float16}
# oneDNN caches a kernel for each shape, and a packed batch's length rarely repeats. A step needs
# about a hundred kernels; the default of 1,024 takes over half a gigabyte.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "192")
# With huge pages, a new tensor costs far fewer page faults.
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
CPU_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# glibc cannot report these options. Each has its environment variable, and the value at which
# glibc's own dynamic adjustment ends.
_MALLOC_DEFAULTS = {
    _M_TRIM_THRESHOLD: ("MALLOC_TRIM_THRESHOLD_", 2**26),
    _M_MMAP_THRESHOLD: ("MALLOC_MMAP_THRESHOLD_", 2**25),
    _M_MMAP_MAX: ("MALLOC_MMAP_MAX_", 2**16),
}
_CUDA_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def choose_device(requested: str) -> str:
    """Resolve the config's `device` to `cpu` or `cuda`."""
    if requested not in ("auto", "cpu", "cuda"):
        raise UserError(f"device cannot be {requested!r}: choose auto, cpu or cuda")
    if requested == "cuda" and not torch.cuda.is_available():
        raise UserError("device is cuda, and torch finds no GPU here. Set device=cpu.")
    return "cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu"


def _has_bfloat16_matmuls(device_type: str) -> bool:
    if device_type == "cpu":
        return CPU_HAS_BFLOAT16
    # `finetune check` also plans for GPUs that this machine does not have.
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)


def choose_dtype(
    requested: str, device: torch.device, model: ModelConfig | None = None, quantize: str = "none"
) -> str:
    """Resolve the config's `dtype` to a key of `DTYPES`, in which frozen weights are stored."""
    if requested in DTYPES:
        return requested
    if requested != "auto":
        raise UserError(f"dtype cannot be {requested!r}: choose from auto, {', '.join(DTYPES)}")
    if _has_bfloat16_matmuls(device.type):
        return "bfloat16"
    if device.type == "cpu":
        return "float32" if quantize == "none" else "bfloat16"
    # Such a GPU then stores the weights in bfloat16 and computes in float32.
    return "bfloat16" if model and FAMILIES[model.family].overflows_float16 else "float16"


def get_compute_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """Return the activations' dtype for weights in `dtype`. Emulated bfloat16 is very slow."""
    if dtype == torch.bfloat16 and not _has_bfloat16_matmuls(device_type):
        return torch.float32
    return dtype


def set_thread_count(local_world_size: int) -> None:
    """Divide this node's cores among its ranks, unless the user has set OMP_NUM_THREADS."""
    requested = os.environ.get("OMP_NUM_THREADS")
    # torchrun sets the variable to 1, which would leave most cores idle.
    is_from_torchrun = requested == "1" and is_under_torchrun() and local_world_size > 1
    if requested is None or is_from_torchrun:
        torch.set_num_threads(max(count_usable_cores() // local_world_size, 1))


def retain_freed_memory() -> None:
    """Stop glibc from unmapping large blocks, whose pages the next step would fault in again."""
    _set_malloc_options({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def release_freed_memory() -> None:
    """Make glibc unmap large blocks, so that short-lived tensors do not fragment the heap."""
    _set_malloc_options({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**21, _M_TRIM_THRESHOLD: 2**26})


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, min(value, 2**31 - 1))


@contextmanager
def preserve_process_state(device: torch.device) -> Iterator[None]:
    """Restore the thread count, the random state and the allocator's options after the block."""
    thread_count = torch.get_num_threads()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        # The call creates a thread pool that a forked child cannot use, so avoid it if possible.
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        _set_malloc_options(
            {
                option: int(os.environ.get(variable) or default)
                for option, (variable, default) in _MALLOC_DEFAULTS.items()
            }
        )


@contextmanager
def limit_split_size(byte_count: int) -> Iterator[None]:
    """Stop CUDA's caching allocator from splitting blocks of `byte_count` bytes or more.

    A long-lived tensor in a split block keeps the remainder from being released, which can waste a
    third of the device on long samples. The user's own allocator settings take precedence.
    """
    if any(map(os.environ.get, _CUDA_ALLOCATOR_VARIABLES)):
        yield
        return
    private_torch.set_allocator_settings(f"max_split_size_mb:{byte_count // 2**20}")
    try:
        yield
    finally:
        private_torch.set_allocator_settings("")


def get_free_memory(device: torch.device, local_world_size: int) -> int:
    """Return the bytes that one rank can use on `device`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # blocks cached by an earlier run in this process count as used
        return torch.cuda.mem_get_info(device)[0]
    used_by_ranks = psutil.Process().memory_info().rss * local_world_size
    free_bytes = psutil.virtual_memory().available + used_by_ranks
    with suppress(OSError, ValueError):
        free_bytes = min(free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free_bytes // local_world_size


def get_total_memory(device: torch.device, local_world_size: int) -> int:
    """Return one rank's part of the bytes that `device` has, whether or not they are free."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return psutil.virtual_memory().total // local_world_size


def reset_peak_memory(device: torch.device) -> None:
    """Forget a GPU's peak from an earlier run in this process. A CPU's cannot be reset."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def get_peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held on `device`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of 20 matmuls of a size that suits the device."""
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    peak_flops = 0.0
    for _ in range(20):
        start_time = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        peak_flops = max(peak_flops, 2 * size**3 / (time.perf_counter() - start_time))
    return peak_flops
