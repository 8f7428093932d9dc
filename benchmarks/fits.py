"""Prints the calculated tables of docs/memory.md: `python -m benchmarks.fits`."""

from bisect import bisect_left
from dataclasses import replace

import torch

from benchmarks.harness.cases import LLAMA_8B, QWEN_06B, build_hf_config
from finetune.engine.memory_estimator import (
    GIB,
    Workload,
    count_elements,
    count_trainable_parameters,
)
from finetune.engine.memory_search import choose_parallel_config, get_max_sample_length
from finetune.engine.parallel import ParallelConfig
from model.config import LoraConfig
from model.formats import hf

HF_CONFIGS = {
    "Qwen3-0.6B": QWEN_06B,
    "Llama-3.1-8B": LLAMA_8B,
    "Qwen3-32B": build_hf_config("qwen3", (5120, 25600, 64, 64, 8, 151936), head_dim=128),
    "Llama-3.1-70B": build_hf_config("llama", (8192, 28672, 80, 64, 8, 128256)),
}
SEQ_LEN = 4096
LORA_CONFIG = LoraConfig(16, 2.0)
GPUS_PER_NODE = 8
GPU_SIZES_GIB = (24, 48, 80)
# What the plan offloads at most on a host with 128 GiB.
MAX_OFFLOADED_GIB = 107
# The columns of the communication table, as (sharding, world_size).
SHARDING_LAYOUTS = (("adapters", 8), ("full", 8), ("full", 64), ("hybrid", 64))
_BFLOAT16_BYTES = 2
_FLOAT32_BYTES = 4


def _find_min_gpu_count(workload: Workload, quantize: str, gpu_gib: int) -> int | None:
    """Return the smallest power of two up to 64 for which the plan fits, or None."""
    requested_config = ParallelConfig(torch.bfloat16, "auto", quantize)
    budget = 0.97 * gpu_gib * GIB
    for world_size in (1, 2, 4, 8, 16, 32, 64):
        candidate = replace(
            workload, world_size=world_size, local_world_size=min(world_size, GPUS_PER_NODE)
        )
        _, _, estimate = choose_parallel_config(
            candidate, requested_config, SEQ_LEN, "auto", budget
        )
        if estimate.peak <= budget:
            return world_size
    return None


def _format_gpu_counts(workload: Workload, quantize: str) -> str:
    counts = (_find_min_gpu_count(workload, quantize, gpu_gib) for gpu_gib in GPU_SIZES_GIB)
    return " / ".join(str(count or "more") for count in counts)


def _find_longest_sample(workload: Workload, gpu_gib: int) -> int:
    """Return the largest multiple of 1,000 tokens for which QLoRA fits in the plan's margin."""
    requested_config = ParallelConfig(torch.bfloat16, "auto", "nf4")
    budget = 0.97 * gpu_gib * GIB

    def is_too_long(length: int) -> bool:
        candidate = replace(
            workload,
            max_sample_length=length,
            max_step_tokens=length,
            max_offloaded_bytes=MAX_OFFLOADED_GIB * GIB,
        )
        _, _, estimate = choose_parallel_config(candidate, requested_config, length, "auto", budget)
        return estimate.peak > 0.95 * budget

    lengths = range(1000, int(get_max_sample_length(workload)), 1000)
    return 1000 * bisect_left(lengths, True, key=is_too_long)


def _compute_received_bytes(
    workload: Workload, sharding: str, world_size: int
) -> tuple[float, float]:
    """Return the bytes that a GPU receives within its shard group, and between shard groups.

    The step has one microbatch. In a ring collective, a rank receives all of a tensor except its
    own shard.
    """
    trainable_count = count_trainable_parameters(workload.model, workload.lora)
    shard_count = GPUS_PER_NODE if sharding == "hybrid" else world_size
    if sharding == "adapters":
        # The base is replicated, and the adapters are gathered once.
        gathered_count = trainable_count
    else:
        # Each block is gathered for the forward and the backward pass, and the embeddings once.
        frozen_count = count_elements(workload.model.get_weight_shapes()) if workload.lora else 0
        embedding_count = count_elements(workload.model.get_embedding_shapes())
        gathered_count = 2 * (frozen_count + trainable_count) - embedding_count
    gradient_bytes = _FLOAT32_BYTES * trainable_count
    within_group = (_BFLOAT16_BYTES * gathered_count + gradient_bytes) * (1 - 1 / shard_count)
    between_groups = 2 * gradient_bytes / shard_count * (1 - shard_count / world_size)
    return within_group, between_groups


def _format_received_gigabytes(workload: Workload, sharding: str, world_size: int) -> str:
    if sharding == "adapters" and not workload.lora:
        return ""
    within_group, between_groups = _compute_received_bytes(workload, sharding, world_size)
    if between_groups:
        return f"{within_group / 1e9:.1f} + {between_groups / 1e9:.2f}"
    return f"{within_group / 1e9:.1f}"


def main() -> None:
    """Print the Markdown rows of the tables of GPU counts, longest samples and communication."""
    lora_workloads = {
        name: Workload(hf.parse_config(hf_config), LORA_CONFIG, "cuda", 1, 1, SEQ_LEN)
        for name, hf_config in HF_CONFIGS.items()
    }
    for name, lora_workload in lora_workloads.items():
        cells = [
            _format_gpu_counts(lora_workload, "nf4"),
            _format_gpu_counts(lora_workload, "none"),
            _format_gpu_counts(replace(lora_workload, lora=None), "none"),
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    for name in ("Qwen3-0.6B", "Llama-3.1-8B"):
        lengths = [_find_longest_sample(lora_workloads[name], size) for size in GPU_SIZES_GIB]
        print(f"| {name} | {' | '.join(f'{length:,}' for length in lengths)} |")
    for name in ("Llama-3.1-8B", "Llama-3.1-70B"):
        for method, lora_config in (("LoRA", LORA_CONFIG), ("full fine-tuning", None)):
            workload = replace(lora_workloads[name], lora=lora_config)
            cells = [_format_received_gigabytes(workload, *layout) for layout in SHARDING_LAYOUTS]
            print(f"| {name}, {method} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
