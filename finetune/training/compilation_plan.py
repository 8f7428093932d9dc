"""Resolves `compile: auto`, by comparing the time that compilation saves with the time it takes."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from finetune.core import hardware
from finetune.core.cache import hash_json
from finetune.core.distributed import DistributedContext
from finetune.data.microbatches import Microbatch, split_microbatches
from finetune.engine import compilation, flops
from finetune.engine.parallel import ParallelConfig
from finetune.training.memory_plan import MemoryPlan
from finetune.training.preflight import PreflightResult
from model.config import LoraConfig, ModelConfig

_SAMPLED_STEPS = 3
# Seconds for each kind of block, with an empty cache and with its kernels cached.
_COLD_SECONDS = 45
_WARM_SECONDS = 10
# An assumed value. It is small because a CPU's step is bound by matmuls, which are not compiled.
_CPU_SAVED_FRACTION = 0.03

# The GPU's constants approximate the counts of `benchmarks.estimate`. The time of a launch is
# assumed, and int8 is assumed to cost what fp8 does.
_LAUNCH_SECONDS = 15e-6
_COMPILED_LAUNCHES_PER_BLOCK = 60
# A compiled microbatch takes this multiple of the time of its projections at the peak rate.
_COMPILED_TIME_FACTOR = 1.4
# Bytes that the eager loss moves for each logit, and that eager NF4 moves for each weight.
_EAGER_BYTES_PER_LOGIT = 16
_EAGER_BYTES_PER_NF4_WEIGHT = 24
# For a plain eager block and for each option: the launches, and the passes over the projections'
# inputs and outputs that fusion avoids.
_EAGER_COSTS = {
    "block": (100, 5),
    "none": (0, 0),
    "nf4": (50, 0),
    "fp8": (110, 19),
    "int8": (110, 19),
    "dropout": (160, 20),
}


@dataclass(frozen=True)
class DeviceSpeed:
    """Measured FLOP/s of a matmul, and bytes/s that a copy reads and writes."""

    flops: float
    bandwidth: float


def resolve_compile(
    preflight: PreflightResult, plan: MemoryPlan, distributed: DistributedContext
) -> bool:
    """Return whether the run compiles, and record it in `preflight.state`. Collective operation."""
    args, stored, device = preflight.args, preflight.stored_state, distributed.device
    # Chunked blocks are not compiled. At their lengths, attention takes nearly all the time.
    setting = False if plan.parallel_config.chunk_tokens else args.compile

    def decide() -> bool:
        if setting != "auto":
            return setting is True
        if stored and stored.is_compiled is not None and not _is_extended(preflight):
            return stored.is_compiled  # Other kernels would round differently.
        is_warm = _get_marker_path(preflight, plan.parallel_config, device).exists()
        block_kind_count = len(set(preflight.base.config.layers))
        cost = block_kind_count * (_WARM_SECONDS if is_warm else _COLD_SECONDS)
        return _estimate_run_savings(preflight, plan, distributed) > cost

    # Ranks measure different speeds, and all wait for the slowest.
    saves_time = any(distributed.all_gather_json(distributed.run_on_all_ranks(decide)))

    def prepare() -> bool:
        if not compilation.should_compile(setting, device.type, saves_time):
            return False
        marker = _get_marker_path(preflight, plan.parallel_config, device)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        return True

    preflight.state.is_compiled = distributed.run_on_all_ranks(prepare)
    return preflight.state.is_compiled


def _is_extended(preflight: PreflightResult) -> bool:
    assert preflight.stored_state
    return preflight.schedule.total_steps > preflight.stored_state.total_steps


def _get_marker_path(
    preflight: PreflightResult, parallel_config: ParallelConfig, device: torch.device
) -> Path:
    """Return a file that exists if the cache has been given the kernels of such a run."""
    key = hash_json(
        torch.__version__,
        torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        preflight.base.config.get_identity(),
        repr((preflight.lora, parallel_config.dtype, parallel_config.quantize)),
        parallel_config.sharding,
    )
    return compilation.get_kernel_cache() / "runs" / key


def _estimate_run_savings(
    preflight: PreflightResult, plan: MemoryPlan, distributed: DistributedContext
) -> float:
    config, schedule, device = preflight.base.config, preflight.schedule, distributed.device
    parallel_config = plan.parallel_config
    steps = range(preflight.state.step + 1, schedule.total_steps + 1)
    microbatches = [
        microbatch
        for step in steps[:_SAMPLED_STEPS]
        for microbatch in split_microbatches(
            schedule.sampler.get_samples(step),
            plan.max_microbatch_tokens,
            distributed.rank,
            distributed.world_size,
            config.longrope_threshold,
        )
    ]
    dtype = hardware.get_compute_dtype(parallel_config.dtype, device.type)
    peak_flops = hardware.measure_peak_flops(device, dtype)
    if device.type == "cuda":
        speed = DeviceSpeed(peak_flops, _measure_bandwidth(device))
        seconds = sum(
            estimate_gpu_savings(
                config, preflight.lora, parallel_config, distributed.world_size, microbatch, speed
            )
            for microbatch in microbatches
        )
    elif parallel_config.quantize == "none":
        token_count = sum(len(microbatch.packed) for microbatch in microbatches)
        flop_count = token_count * flops.count_token_flops(config, preflight.lora)
        seconds = _CPU_SAVED_FRACTION * flop_count / peak_flops
    else:
        # The eager kernels dequantize within the CPU's cache, and compiled ones do not.
        seconds = 0
    return seconds * len(steps) / max(len(steps[:_SAMPLED_STEPS]), 1)


def estimate_gpu_savings(
    config: ModelConfig,
    lora: LoraConfig | None,
    parallel_config: ParallelConfig,
    world_size: int,
    microbatch: Microbatch,
    speed: DeviceSpeed,
) -> float:
    """Estimate the seconds that compilation saves on `microbatch`.

    A pass takes the longer of the host's time to launch its kernels and the GPU's time to run them.
    """
    token_count = len(microbatch.packed)
    options = ["block", parallel_config.quantize, *(["dropout"] if lora and lora.dropout else [])]
    launch_count = sum(_EAGER_COSTS[option][0] for option in options)
    pass_count = sum(_EAGER_COSTS[option][1] for option in options)
    shapes = config.get_block_linear_shapes(0)
    # Of the experts, a token passes through only a few.
    experts = config.layers[0].experts
    width = sum(
        sum(shape) * (experts.top_k / experts.count if experts and ".experts." in name else 1)
        for name, shape in shapes.items()
    )
    block_bytes = pass_count * token_count * width * parallel_config.dtype.itemsize
    if parallel_config.quantize == "nf4":
        block_bytes += _EAGER_BYTES_PER_NF4_WEIGHT * sum(a * b for a, b in shapes.values())
    logit_count = len(microbatch.labels) * config.vocab_size
    avoided_bytes = config.n_layers * block_bytes + _EAGER_BYTES_PER_LOGIT * logit_count

    flop_count = token_count * flops.count_token_flops(config, lora)
    gpu_seconds = _COMPILED_TIME_FACTOR * flop_count / speed.flops
    eager_seconds = max(
        gpu_seconds + avoided_bytes / speed.bandwidth,
        config.n_layers * launch_count * _LAUNCH_SECONDS,
    )
    compiled_seconds = gpu_seconds
    if token_count > compilation.count_max_captured_tokens(
        config, lora, parallel_config, world_size
    ):
        host_seconds = config.n_layers * _COMPILED_LAUNCHES_PER_BLOCK * _LAUNCH_SECONDS
        compiled_seconds = max(gpu_seconds, host_seconds)
    return eager_seconds - compiled_seconds


def _measure_bandwidth(device: torch.device) -> float:
    source, destination = torch.empty(2, 2**28, dtype=torch.uint8, device=device)
    durations = []
    for _ in range(5):
        start_time = time.perf_counter()
        destination.copy_(source)[0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * len(source) / min(durations)
