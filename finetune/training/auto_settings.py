"""Resolves each `auto` of the config for the hardware that the job runs on."""

from dataclasses import replace
from typing import Any

from finetune.core import hardware
from finetune.core.config.train_args import TrainArgs
from finetune.core.distributed import DistributedContext
from finetune.training.compilation_plan import resolve_compile
from finetune.training.memory_plan import MemoryBudget, MemoryPlan, plan_job_memory
from finetune.training.preflight import PreflightResult

RESOLVED_KEYS = ("device", "dtype", "seq_len", "sharding", "checkpoint", "compile")


def resolve_auto_settings(
    inputs: PreflightResult, distributed: DistributedContext, budget: MemoryBudget | None = None
) -> tuple[TrainArgs, MemoryPlan]:
    """Return the config with `RESOLVED_KEYS` set, and its memory plan. Collective operation.

    `checkpoint` stays `auto` if only some blocks are recomputed. Raises if the run does not fit.
    """
    args, config, device = inputs.args, inputs.base.config, distributed.device
    local_dtype = hardware.choose_dtype(args.dtype, device, config, args.quantize)
    dtype = distributed.all_gather_json(local_dtype)[0]
    plan = plan_job_memory(inputs, distributed, dtype, budget)
    recomputed_count = plan.parallel_config.recomputed_block_count
    resolved: dict[str, Any] = {
        "device": device.type,
        "dtype": dtype,
        "seq_len": inputs.dataset.seq_len,
        "sharding": plan.parallel_config.sharding,
        "checkpoint": {0: False, config.n_layers: True}.get(recomputed_count, "auto"),
        "compile": resolve_compile(inputs, plan, distributed),
    }
    return replace(args, **resolved), plan.for_compiled_blocks() if resolved["compile"] else plan
