"""Prepares the compiler, and selects the microbatches that a GPU runs as CUDA graphs."""

import importlib.util
import math
import os
import shutil
import sysconfig
from pathlib import Path

from finetune.core.cache import get_cache_root
from finetune.core.errors import UserError
from finetune.engine import flops
from finetune.engine.parallel import ParallelConfig, ParallelModel
from model.config import LoraConfig, ModelConfig
from model.layers.feed_forward import can_capture_experts
from model.ops import graphs
from model.static.runner import StaticConfig

# Beyond either limit a block takes the GPU several times as long as the host needs to launch it,
# so a graph would only reserve memory.
_MAX_CAPTURED_TOKENS = 8192
_MAX_CAPTURED_BLOCK_FLOPS = 3.7e12
# Graphs keep two more copies of the adapters' gradients.
_MAX_CAPTURED_ADAPTER_PARAMETERS = 2**28


def _find_missing_tool(device_type: str) -> str | None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's headers (python3-dev)"
    if device_type == "cuda":
        found = importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc"))
        return None if found else "Triton and a C compiler"
    return None if shutil.which(os.environ.get("CXX", "g++")) else "a C++ compiler"


def get_kernel_cache() -> Path:
    """Return the compiler's cache. torch's default is temporary, so a reboot would clear it."""
    configured = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    # Importing the compiler sets the variable to that default.
    if configured and not Path(configured).name.startswith("torchinductor_"):
        return Path(configured)
    return get_cache_root() / "kernels"


def should_compile(setting: bool | str, device_type: str, saves_time: bool) -> bool:
    """Decide on the config's `compile`. If it is yes, also point the compiler at our cache."""
    if setting is False or (setting == "auto" and not saves_time):
        return False
    if missing_tool := _find_missing_tool(device_type):
        if setting == "auto":
            return False
        raise UserError(
            f"compile is true, and that needs {missing_tool}. Install it, or set compile=auto."
        )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(get_kernel_cache())
    return True


def count_max_captured_tokens(
    config: ModelConfig, lora: LoraConfig | None, parallel_config: ParallelConfig, world_size: int
) -> int:
    """Return the size of the largest microbatch that a GPU runs as CUDA graphs. It may be 0."""
    if lora is None or parallel_config.trades_speed_for_memory(world_size):
        return 0
    adapter_size = sum(map(math.prod, lora.get_adapter_shapes(config).values()))
    if adapter_size > _MAX_CAPTURED_ADAPTER_PARAMETERS:
        return 0
    block_flops = flops.count_token_flops(config, lora) / config.n_layers
    return min(int(_MAX_CAPTURED_BLOCK_FLOPS / block_flops), _MAX_CAPTURED_TOKENS)


def enable_compilation(
    parallel_model: ParallelModel,
    max_sample_length: int,
    max_graph_tokens: int = _MAX_CAPTURED_TOKENS,
) -> None:
    """Compile the model's training passes, and capture those that gain from it.

    `max_graph_tokens` is the largest microbatch whose graphs fit in memory.
    """
    model, distributed = parallel_model.model, parallel_model.distributed
    max_captured_tokens = 0
    has_graphs = graphs.create_pool(distributed.device) is not None
    if has_graphs and can_capture_experts(model.config, distributed.device, model.dtype):
        max_captured_tokens = count_max_captured_tokens(
            model.config, model.lora, parallel_model.parallel_config, distributed.world_size
        )
        max_captured_tokens = min(max_captured_tokens, max_graph_tokens)
    is_sharded = bool(parallel_model.fsdp_modules)
    model.enable_compilation(StaticConfig(max_captured_tokens, max_sample_length, is_sharded))
