"""Chooses the sharding, gradient checkpointing and microbatch size that fit the memory."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from finetune.core import hardware
from finetune.core.console import format_count, format_size
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.engine import memory_estimator, memory_search
from finetune.engine.memory_estimator import GIB, MemoryEstimate, Workload
from finetune.engine.parallel import ParallelConfig
from finetune.training.preflight import PreflightResult, RunInputs
from model.formats.json_file import Json
from model.layers.quantization import round_up
from model.packed_batch import PrefixOrder
from model.records import from_record, stored_as, to_record

_SAMPLED_STEPS = 8
# Samples share prefixes if at most this fraction of a step's tokens are distinct.
_MAX_DISTINCT_FRACTION = 0.9
_HOST = torch.device("cpu")
# Pinned memory cannot be swapped, so offloading leaves a fraction of the host's free memory, and
# the bytes that CUDA's libraries and the data need later.
_PINNED_FRACTION = 0.9
_HOST_OVERHEAD = 4 * GIB
# Unsplit blocks cost more calls to cudaMalloc, which only a long microbatch amortizes.
_MIN_LONG_SAMPLE_TOKENS = 8192
_MAX_SPLIT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes of one rank, as measured before the weights load."""

    # Identifies the hardware.
    total_bytes: int = stored_as("total")
    free_bytes: int = stored_as("free")
    free_host_bytes: int = stored_as("free_host")


@dataclass(frozen=True)
class MemoryPlan:
    """The fastest settings that fit `budget` bytes a rank, or else the smallest."""

    workload: Workload
    # The config's settings, whose `sharding` may be `auto`.
    requested_config: ParallelConfig
    parallel_config: ParallelConfig
    max_microbatch_tokens: int
    estimate: MemoryEstimate
    budget: float
    # The largest microbatch that has memory for CUDA graphs, which `estimate` does not include.
    max_graph_tokens: int = 0

    def for_compiled_blocks(self) -> "MemoryPlan":
        """Return this plan with the estimate for compiled blocks. Eager ones still fit."""
        estimate = memory_estimator.estimate_memory(
            self.workload.as_compiled, self.parallel_config, self.max_microbatch_tokens
        )
        return replace(self, estimate=estimate)

    @property
    def max_cached_teacher_outputs(self) -> int:
        """How many microbatches' block outputs fit in half of the unused memory; at least one."""
        config = self.workload.model
        dtype = hardware.get_compute_dtype(self.parallel_config.dtype, self.workload.device)
        output_bytes = self.max_microbatch_tokens * config.n_layers * config.dim * dtype.itemsize
        return 1 + int(min(self.budget - self.estimate.peak, 2**40) / 2 / output_bytes)

    @property
    def offloaded_bytes(self) -> int:
        """The host memory of one rank's offloaded block inputs."""
        return memory_estimator.estimate_offloaded_inputs(
            self.workload, self.parallel_config, self.max_microbatch_tokens
        )

    def describe_settings(self) -> list[str]:
        """Return a phrase for each choice that the plan made about the activations."""
        config = self.parallel_config
        phrases = []
        if config.recomputed_block_count:
            phrases.append(f"recomputing {format_count(config.recomputed_block_count, 'block')}")
        if config.chunk_tokens:
            phrases.append(f"feed-forward in chunks of {config.chunk_tokens:,} tokens")
        if config.offloaded_block_count:
            inputs = format_count(config.offloaded_block_count, "block input")
            phrases.append(f"{inputs} in {format_size(self.offloaded_bytes)} of host memory")
        return [*phrases, f"microbatches of {self.max_microbatch_tokens:,} tokens"]

    def to_json(self) -> Json:
        """Return the plan's choices and its estimate, for `finetune check --json`."""
        memory_gib = self.estimate.to_gib()
        return {
            "memory_gib_per_rank": memory_gib["peak"],
            "memory_gib": memory_gib,
            "sharding": self.parallel_config.sharding,
            "microbatch_tokens": self.max_microbatch_tokens,
            "recomputed_blocks": self.parallel_config.recomputed_block_count,
            "chunk_tokens": self.parallel_config.chunk_tokens,
            "offloaded_blocks": self.parallel_config.offloaded_block_count,
            "offloaded_gib_per_rank": round(self.offloaded_bytes / GIB, 3),
        }

    def validate_device_memory(self) -> None:
        """Raise, with the settings that would fit, if the device cannot run the plan."""
        max_length = memory_search.get_max_sample_length(self.workload)
        if self.workload.max_sample_length > max_length:
            raise UserError(
                f"the longest sample has {self.workload.max_sample_length:,} tokens, and the "
                f"32-bit offsets of GPU kernels allow {max_length:,} for this model. Set "
                f"seq_len={max_length} or less, and data.too_long to skip or truncate."
            )
        if self.estimate.peak > self.budget:
            raise memory_search.build_memory_error(
                self.workload,
                self.requested_config,
                self.max_microbatch_tokens,
                self.estimate,
                self.budget,
            )

    def validate_host_memory(self, saves: bool, free_bytes: float) -> None:
        """Raise if a GPU job's host is too small. The system would kill it at its first save."""
        required = memory_estimator.estimate_host_state(self.workload, self.parallel_config, saves)
        if required <= free_bytes:
            return
        remedies = []
        if self.parallel_config.cpu_offload:
            remedies.append("cpu_offload=false")
        if not self.workload.lora:
            remedies.append("lora.enable=true")
        raise UserError(
            f"each rank needs {format_size(required)} of the host's memory, for snapshots and any "
            f"offloaded weights, and {format_size(free_bytes)} is available. These need less: "
            f"{', '.join([*remedies, 'more nodes'])}."
        )

    def configure_allocator(self) -> AbstractContextManager[None]:
        """Return a context in which long samples do not fragment a GPU's memory."""
        is_long = self.workload.max_sample_length >= _MIN_LONG_SAMPLE_TOKENS
        if (
            self.workload.device == "cuda"
            and is_long
            and self.parallel_config.recomputed_block_count
        ):
            return hardware.limit_split_size(_MAX_SPLIT_BYTES)
        return nullcontext()

    @contextmanager
    def translate_out_of_memory(self) -> Iterator[None]:
        """Turn an allocation failure in the block into a `UserError` with a smaller plan."""
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise UserError(self.describe_out_of_memory()) from None
        except RuntimeError as error:
            if "allocate memory" not in str(error):  # the CPU allocator's message
                raise
            raise UserError(self.describe_out_of_memory()) from None

    def describe_out_of_memory(self) -> str:
        """Return the message for running out of memory despite this plan."""
        lower_budget = 0.8 * self.estimate.peak
        remedies = memory_search.list_remedies(
            self.workload, self.requested_config, self.max_microbatch_tokens, lower_budget
        )
        message = (
            f"memory ran out, though the plan was {self.estimate}. Checkpoints are untouched. "
            f"Run again with memory_gib={lower_budget / GIB:.1f} to plan for less"
        )
        if remedies:
            message += f", which these would meet: {'; '.join(remedies)}"
        return f"{message}."


def _count_max_step_tokens(inputs: RunInputs) -> int:
    """Return an upper bound on the tokens of a step. A sample above `seq_len` has its own row."""
    dataset = inputs.dataset
    excess = dataset.train.lengths[dataset.train.lengths > dataset.seq_len] - dataset.seq_len
    largest_excess = int(np.sort(excess)[-dataset.rows_per_step :].sum())
    # A small dataset cannot fill every row.
    return min(dataset.rows_per_step * dataset.seq_len + largest_excess, inputs.tokens_per_epoch)


class _PrefixSharing(NamedTuple):
    # The tokens that one rank computes in a step.
    rank_tokens: int
    key_copy_ratio: float


def _measure_prefix_sharing(inputs: RunInputs, world_size: int) -> _PrefixSharing | None:
    """Measure a few steps of the first epoch. Return None if shared prefixes save little in one."""
    sampler = inputs.schedule.sampler
    # The last step may have fewer rows.
    steps = np.linspace(1, max(sampler.count_steps(1) - 1, 1), _SAMPLED_STEPS, dtype=int)
    rank_tokens, key_copy_ratio = 0, 0.0
    for step in np.unique(steps).tolist():
        sequences = [sample.tokens for sample in sampler.get_samples(step)]
        prefixes = PrefixOrder(sequences, inputs.base.config.longrope_threshold)
        total_count = int(prefixes.lengths.sum())
        distinct_count = prefixes.count_tokens(range(len(sequences)))
        if distinct_count > _MAX_DISTINCT_FRACTION * total_count:
            return None
        # Every rank may have to compute the longest shared prefix.
        repeated_count = (world_size - 1) * int(prefixes.shared_lengths.max())
        computed_count = min(distinct_count + repeated_count, total_count)
        rank_tokens = max(rank_tokens, math.ceil(computed_count / world_size))
        key_copy_ratio = max(key_copy_ratio, total_count / computed_count)
    return _PrefixSharing(round_up(rank_tokens, 128), key_copy_ratio)


def plan_memory(
    inputs: RunInputs,
    device: torch.device,
    world_sizes: tuple[int, int],
    dtype: str,
    free_bytes: float,
    free_host_bytes: float | None = None,
) -> MemoryPlan:
    """Plan for `free_bytes` a rank, or `memory_gib`. `world_sizes` is (global, on this node).

    `free_host_bytes` limits a GPU rank's offloading. By default it is measured, or unlimited if
    this machine has no GPU and the plan is therefore for another one.
    """
    args, teacher = inputs.args, inputs.teacher
    step_tokens = _count_max_step_tokens(inputs)
    workload = Workload(
        inputs.base.config,
        inputs.lora,
        device.type,
        *world_sizes,
        max_sample_length=inputs.evaluator.max_sample_length,
        teacher=teacher.config if teacher and not inputs.teacher_is_base else None,
        squarehead=bool(teacher and args.knowledge_distillation.hardness_squarehead),
        saves_during_training=not args.no_ckpt and inputs.schedule.count_saves_after(0) > 1,
        max_step_tokens=step_tokens,
    )
    requested = ParallelConfig(
        hardware.DTYPES[dtype], args.sharding, args.quantize, args.cpu_offload
    )
    max_tokens = min(args.batch_size * inputs.dataset.seq_len, step_tokens)
    if device.type == "cuda":
        max_tokens = math.ceil(step_tokens / workload.world_size)
        if shared := _measure_prefix_sharing(inputs, workload.world_size):
            max_tokens = min(max_tokens, shared.rank_tokens)
            workload = replace(workload, key_copy_ratio=shared.key_copy_ratio)
        if free_host_bytes is None:
            free_host_bytes = math.inf
            if torch.cuda.is_available():
                free_host_bytes = hardware.get_free_memory(_HOST, workload.local_world_size)
        host_state = memory_estimator.estimate_host_state(workload, requested, not args.no_ckpt)
        offloaded_bytes = _PINNED_FRACTION * free_host_bytes - _HOST_OVERHEAD - host_state
        workload = replace(workload, max_offloaded_bytes=max(offloaded_bytes, 0))
    budget = args.memory_gib * GIB if args.memory_gib else free_bytes
    config, max_tokens, estimate = memory_search.choose_parallel_config(
        workload, requested, max_tokens, args.checkpoint, budget
    )
    graph_tokens = memory_search.count_graph_tokens(workload, config, max_tokens, budget)
    return MemoryPlan(workload, requested, config, max_tokens, estimate, budget, graph_tokens)


def plan_job_memory(
    preflight: PreflightResult,
    distributed: DistributedContext,
    dtype: str,
    available: MemoryBudget | None = None,
) -> MemoryPlan:
    """Return a validated plan, and record its budget in `preflight.state`. Collective operation.

    The plan determines the order of floating-point sums. So a run that resumes on the same hardware
    plans with its stored budget, and not with the free memory, for as long as that plan fits.
    `available` replaces the measurement, for a process that already holds the base weights.
    """
    device = distributed.device
    world_sizes = (distributed.world_size, distributed.local_world_size)

    def plan_for(budget: MemoryBudget) -> MemoryPlan:
        return plan_memory(
            preflight, device, world_sizes, dtype, budget.free_bytes, budget.free_host_bytes
        )

    budget = available = available or measure_budget(distributed)
    plan = plan_for(available)
    if preflight.stored_state and preflight.stored_state.memory_budget:
        stored_budget = from_record(MemoryBudget, preflight.stored_state.memory_budget)
        stored_plan = plan_for(stored_budget)
        if (
            stored_budget.total_bytes == available.total_bytes
            and stored_plan.estimate.peak <= min(plan.budget, stored_plan.budget)
            and stored_plan.offloaded_bytes <= plan.workload.max_offloaded_bytes
        ):
            budget = stored_budget
            plan = replace(stored_plan, budget=plan.budget)
    plan.validate_device_memory()
    if device.type == "cuda":
        plan.validate_host_memory(not preflight.args.no_ckpt, available.free_host_bytes)
    preflight.state.memory_budget = to_record(budget)
    return plan


def measure_budget(distributed: DistributedContext) -> MemoryBudget:
    """Return the minimum of each value over all ranks. Collective operation."""
    device, local_world_size = distributed.device, distributed.local_world_size
    local_sizes = [
        hardware.get_total_memory(device, local_world_size),
        hardware.get_free_memory(device, local_world_size),
        hardware.get_free_memory(_HOST, local_world_size),
    ]
    return MemoryBudget(*map(min, zip(*distributed.all_gather_json(local_sizes), strict=True)))
