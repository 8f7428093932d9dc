"""What consecutive runs in one process share, so that they load their base model once."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from finetune.core.distributed import DistributedContext
from finetune.engine.parallel import ParallelConfig
from finetune.training.memory_plan import measure_budget
from finetune.training.preflight import PreflightResult
from model.formats.json_file import Json


class SharedBase:
    """Keeps the blocks' frozen weights on the device. The constructor is a collective operation.

    Embeddings are not kept, because a run may replace rows of them.

    Attributes:
        memory_budget: The memory that was free without the weights. With it, each run makes the
            plan that it would make alone.
        metric_plan: That of the first run, so that all runs score the same eval rows.
    """

    def __init__(self, distributed: DistributedContext) -> None:
        self.memory_budget = measure_budget(distributed)
        self.metric_plan: Json | None = None
        self._world_size = distributed.world_size
        self._block_cache: dict[str, Tensor] = {}
        self._settings: dict[str, Any] | None = None

    def get_block_cache(
        self, preflight: PreflightResult, config: ParallelConfig, log: Callable[[str], None]
    ) -> dict[str, Tensor] | None:
        """Return the `block_cache` for `build_model`, and log why the base must load again."""
        base, previous = preflight.base, self._settings
        self._settings = settings = {
            "the model": (base.fingerprint, base.random_seed),
            "dtype": config.dtype,
            "quantize": config.quantize,
            "sparsity": list(preflight.pruned_layers),
            "lora.enable": preflight.lora is not None,
            "sharding or cpu_offload": config.is_base_sharded(self._world_size),
        }
        reason = None
        if preflight.lora is None:
            reason = "lora.enable=false trains it"
        elif config.is_base_sharded(self._world_size):
            reason = "it is sharded or offloaded"
        is_cacheable = reason is None
        if previous and is_cacheable:
            changes = (f"{key} changed" for key in settings if settings[key] != previous[key])
            reason = next(changes, None)
        if reason:
            self._block_cache.clear()
            if previous:
                log(f"Loading the base model again, because {reason}.")
        return self._block_cache if is_cacheable else None
