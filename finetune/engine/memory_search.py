"""Searches for the fastest settings that fit a memory budget in bytes, or for remedies."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from finetune.core import hardware
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.engine.memory_estimator import (
    GIB,
    MemoryEstimate,
    Workload,
    count_peak_tokens,
    estimate_graph_pool,
    estimate_memory,
    estimate_offloaded_inputs,
)
from finetune.engine.parallel import ParallelConfig
from model.config import LoraConfig, ModelConfig
from model.layers.quantization import round_up

# A microbatch with fewer tokens loses more time than recomputation does.
_MIN_EFFICIENT_TOKENS = 2048
# At this size a block's matmuls outlast its kernel launches, and the all-gather or the
# host-to-device copy of its weights.
_MAX_USEFUL_GPU_TOKENS = 32768
# The fraction of the budget that an estimate may reach. A GPU microbatch that is larger than
# necessary gains too little to risk running out of memory, so it leaves a wider margin.
_BUDGET_FRACTION = 0.95
_LARGE_BUDGET_FRACTION = 0.85
# With this many chunks, the feed-forward layer needs less memory than attention's backward pass.
_MIN_CHUNK_COUNT = 8
_MAX_CHUNK_TOKENS = 32768
# More than a microbatch's overflow and padding add to its longest sample.
_INDEX_MARGIN_TOKENS = 2048


class _Candidate(NamedTuple):
    parallel_config: ParallelConfig
    max_tokens: int
    budget_fraction: float = _BUDGET_FRACTION


def get_max_sample_length(workload: Workload) -> float:
    """Return the longest sample whose hidden states and queries a GPU can index with 32 bits.

    Beyond that, some of torch's attention and norm kernels overflow, and not all of them raise.
    """
    if workload.device != "cuda":
        return math.inf
    models = [workload.model, *workload.frozen_models]
    width = max(max(model.dim, model.n_heads * model.head_dim) for model in models)
    return 2**31 // width - _INDEX_MARGIN_TOKENS


def _list_shardings(workload: Workload, requested: ParallelConfig) -> list[str]:
    """Return the values of `sharding` to try, fastest first."""
    if requested.sharding != "auto":
        return [requested.sharding]
    if (workload.is_training and not workload.lora) or requested.cpu_offload:
        return ["full"]
    return ["adapters", "full"] if workload.world_size > 1 else ["adapters"]


def _list_token_limits(workload: Workload, max_tokens: int) -> list[int]:
    """Halve `max_tokens` down to the longest sample, without skipping `_MIN_EFFICIENT_TOKENS`."""
    limits = [max(max_tokens, workload.max_sample_length)]
    while limits[-1] > workload.max_sample_length:
        half = max(-(-limits[-1] // 2), workload.max_sample_length)
        is_efficient = limits[-1] > _MIN_EFFICIENT_TOKENS
        limits.append(max(half, _MIN_EFFICIENT_TOKENS) if is_efficient else half)
    if workload.device == "cuda":
        return [limit for limit in limits if limit <= _MAX_USEFUL_GPU_TOKENS] or limits[-1:]
    return limits


def _iterate_candidates(
    workload: Workload, requested: ParallelConfig, max_tokens: int, recompute: bool | str
) -> Iterator[_Candidate]:
    """Yield the settings to try, fastest first.

    Memory is reduced by smaller but still efficient microbatches, then by sharding the base, then
    by recomputation, then by microbatches as small as the longest sample, and last by the settings
    for long samples.
    """
    limits = _list_token_limits(workload, max_tokens)
    min_efficient = min(_MIN_EFFICIENT_TOKENS, limits[0])
    *large_limits, efficient_limit = [limit for limit in limits if limit >= min_efficient]
    large_fraction = _LARGE_BUDGET_FRACTION if workload.device == "cuda" else _BUDGET_FRACTION

    if recompute == "auto":
        recomputed_counts = list(range(workload.model.n_layers + 1))
    else:
        recomputed_counts = [workload.model.n_layers if recompute else 0]

    config = replace(requested, recomputed_block_count=recomputed_counts[0])
    for sharding in _list_shardings(workload, requested):
        config = replace(config, sharding=sharding)
        for limit in large_limits:
            yield _Candidate(config, limit, large_fraction)
        yield _Candidate(config, efficient_limit)
    for recomputed_count in recomputed_counts[1:]:
        config = replace(config, recomputed_block_count=recomputed_count)
        yield _Candidate(config, efficient_limit)
    for limit in limits[len(large_limits) + 1 :]:
        yield _Candidate(config, limit)
    if recompute and limits[-1] > _MIN_EFFICIENT_TOKENS:
        for chunked_config in _iterate_chunked_configs(workload, config, limits[-1]):
            yield _Candidate(chunked_config, limits[-1])


def _iterate_chunked_configs(
    workload: Workload, config: ParallelConfig, max_tokens: int
) -> Iterator[ParallelConfig]:
    """Yield `config` with chunks, and then with one more offloaded input at a time."""
    chunk_tokens = min(round_up(max_tokens // _MIN_CHUNK_COUNT, 128), _MAX_CHUNK_TOKENS)
    config = replace(config, chunk_tokens=chunk_tokens)
    yield config
    if workload.device != "cuda" or not workload.is_training:
        return
    # The backward pass always holds two inputs on the device: the current and the prefetched one.
    for offloaded_count in range(1, workload.model.n_layers - 1):
        config = replace(config, offloaded_block_count=offloaded_count)
        if estimate_offloaded_inputs(workload, config, max_tokens) > workload.max_offloaded_bytes:
            return
        yield config


def choose_parallel_config(
    workload: Workload,
    requested: ParallelConfig,
    max_tokens: int,
    recompute: bool | str,
    budget: float,
) -> tuple[ParallelConfig, int, MemoryEstimate]:
    """Return the fastest config and microbatch token limit that fit `budget`, with the estimate.

    If nothing fits, the result is the candidate that needs the least memory. The limit exceeds
    `max_tokens` only if a sample does. `recompute` is the value of the config key `checkpoint`.
    """
    for config, limit, fraction in _iterate_candidates(workload, requested, max_tokens, recompute):
        estimate = estimate_memory(workload, config, limit)
        if estimate.peak <= fraction * budget:
            break
    return config, limit, estimate


def count_graph_tokens(
    workload: Workload, parallel_config: ParallelConfig, max_tokens: int, budget: float
) -> int:
    """Return the largest microbatch whose CUDA graphs fit in the unused part of `budget`.

    Their memory stays reserved while other passes run: evaluation, larger microbatches, and the
    warm-up of each new shape.
    """
    peak = estimate_memory(workload.as_compiled, parallel_config, max_tokens).peak
    # A graph's padding adds up to an eighth.
    token_counts = range(128, count_peak_tokens(workload, max_tokens) + 128, 128)
    fitting_count = bisect_right(
        token_counts,
        _BUDGET_FRACTION * budget - peak,
        key=lambda count: estimate_graph_pool(workload, parallel_config, count + count // 8),
    )
    return 128 * fitting_count


def choose_evaluation_config(
    model: ModelConfig,
    requested: ParallelConfig,
    distributed: DistributedContext,
    max_sample_length: int,
    max_tokens: int,
    memory_gib: float | None,
) -> tuple[ParallelConfig, int]:
    """Return the config and microbatch token limit of a job without training.

    Collective operation. `memory_gib` overrides the free memory, as the config key does.
    """
    device, local_world_size = distributed.device, distributed.local_world_size
    workload = Workload(
        model,
        None,
        device.type,
        distributed.world_size,
        local_world_size,
        max_sample_length,
        is_training=False,
    )
    free_bytes = distributed.all_gather_json(hardware.get_free_memory(device, local_world_size))
    budget = memory_gib * GIB if memory_gib else min(free_bytes)
    config, limit, _ = choose_parallel_config(workload, requested, max_tokens, "auto", budget)
    return config, limit


class _Remedy(NamedTuple):
    description: str
    workload: Workload
    parallel_config: ParallelConfig


def _iterate_remedies(workload: Workload, requested: ParallelConfig) -> Iterator[list[_Remedy]]:
    """Yield each kind of remedy as a list of alternatives, from the smallest change upward."""
    auto_config = replace(requested, sharding="auto")
    yield [_Remedy("checkpoint=auto sharding=auto", workload, auto_config)]

    # LoRA, a 16-bit dtype and quantization are cumulative.
    overrides = []
    lora_workload = workload
    reduced_config = auto_config
    if not workload.lora:
        overrides.append("lora.enable=true")
        lora_workload = replace(workload, lora=LoraConfig(16, 2.0))
        yield [_Remedy(" ".join(overrides), lora_workload, reduced_config)]
    if requested.dtype == torch.float32:
        overrides.append("dtype=bfloat16")
        reduced_config = replace(auto_config, dtype=torch.bfloat16)
        yield [_Remedy(" ".join(overrides), lora_workload, reduced_config)]
    for quantize in ("int8", "nf4"):
        description = " ".join([*overrides, f"quantize={quantize}"])
        yield [_Remedy(description, lora_workload, replace(reduced_config, quantize=quantize))]

    if workload.device == "cuda":
        yield [_Remedy("cpu_offload=true", workload, replace(auto_config, cpu_offload=True))]
        world_sizes = [workload.world_size * 2**exponent for exponent in range(1, 7)]
        yield [
            _Remedy(
                f"{size} GPUs",
                replace(workload, world_size=size, local_world_size=size),
                auto_config,
            )
            for size in world_sizes
        ]
        if workload.max_sample_length > _MIN_EFFICIENT_TOKENS:
            yield [
                _Remedy(
                    f"{size} GiB more host memory for each rank",
                    replace(
                        workload, max_offloaded_bytes=workload.max_offloaded_bytes + size * GIB
                    ),
                    auto_config,
                )
                for size in (16, 32, 64, 128, 256, 512)
            ]
    yield [
        _Remedy(f"seq_len={length}", replace(workload, max_sample_length=length), auto_config)
        for length in (2**exponent for exponent in range(20, 7, -1))
        if length < workload.max_sample_length
    ]


def list_remedies(
    workload: Workload, requested: ParallelConfig, max_tokens: int, budget: float
) -> list[str]:
    """Describe the changes with which the run would fit in `budget`, each with its peak memory."""
    descriptions = []
    for alternatives in _iterate_remedies(workload, requested):
        for remedy in alternatives:
            _, _, estimate = choose_parallel_config(
                remedy.workload, remedy.parallel_config, max_tokens, "auto", budget
            )
            if estimate.peak <= budget:
                descriptions.append(f"{remedy.description} ({estimate.peak / GIB:.1f} GiB)")
                break
    return descriptions


def build_memory_error(
    workload: Workload,
    requested: ParallelConfig,
    max_tokens: int,
    estimate: MemoryEstimate,
    budget: float,
) -> UserError:
    """Return the error for an `estimate` above `budget`, with the remedies that would fit."""
    remedies = list_remedies(workload, requested, max_tokens, budget)
    advice = f"These would fit: {'; '.join(remedies)}." if remedies else "Choose a smaller model."
    return UserError(
        f"this run needs about {estimate}, but only {budget / GIB:.1f} GiB is available. {advice} "
        "Set memory_gib to override the available memory."
    )
