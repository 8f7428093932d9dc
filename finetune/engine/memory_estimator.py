"""Estimates a run's memory per rank from its architecture and config.

All sizes are in bytes unless a name says otherwise.
"""

import math
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property

import torch

from finetune.core import hardware
from finetune.data.microbatches import get_token_capacity
from finetune.engine.activation_memory import ActivationCounter
from finetune.engine.parallel import ParallelConfig
from model.config import LoraConfig, ModelConfig, Shapes
from model.layers.quantization import QUANTIZERS, round_up
from model.ops.attention import flex
from model.ops.offloading import HOST_BUFFER_BYTES
from model.records import stored_as, to_record

GIB = 2**30
# On a CPU: Python, the tokenizer and torch, whose CUDA build is larger. On a GPU: the CUDA context
# and workspaces.
_PROCESS_OVERHEAD = {"cpu": (0.7 if torch.version.cuda else 0.4) * GIB, "cuda": 1.0 * GIB}
# The allocator's overhead on short-lived tensors.
_FRAGMENTATION_FACTOR = {"cpu": 1.3, "cuda": 1.03}
# Bytes per trainable parameter. A snapshot is the copy that a checkpoint is written from.
_FLOAT32_BYTES = 4
_OPTIMIZER_BYTES = 12  # the gradient and Adam's two moments
_SNAPSHOT_BYTES = 12  # the weight and Adam's two moments


def count_elements(shapes: Shapes) -> int:
    """Count the elements of all tensors in `shapes`."""
    return sum(map(math.prod, shapes.values()))


@dataclass(frozen=True)
class Workload:
    """The properties of a run that determine its memory, other than its `ParallelConfig`."""

    model: ModelConfig
    lora: LoraConfig | None
    device: str
    world_size: int
    local_world_size: int
    # The number of tokens in the longest sample.
    max_sample_length: int
    # Set only for a teacher that needs its own weights.
    teacher: ModelConfig | None = None
    squarehead: bool = False
    # Whether a snapshot is written while training continues.
    saves_during_training: bool = False
    # An upper bound on the tokens of one step, on all ranks together.
    max_step_tokens: float = math.inf
    # For these two, see `ActivationCounter`.
    key_copy_ratio: float = 0
    is_compiled: bool = False
    # The host memory that one GPU rank can use for offloaded block inputs.
    max_offloaded_bytes: float = math.inf
    # False for a job that only evaluates. Its `lora` is None, and all weights are frozen.
    is_training: bool = True

    @property
    def trainable_count(self) -> int:
        """The number of trainable elements."""
        return count_trainable_parameters(self.model, self.lora) if self.is_training else 0

    @cached_property
    def activation_counter(self) -> ActivationCounter:
        """The counter for `model` on `device`."""
        return ActivationCounter(
            self.model, self.lora, self.device, self.key_copy_ratio, self.is_compiled
        )

    @cached_property
    def as_compiled(self) -> "Workload":
        """This workload with compiled blocks, whose attention copies no keys."""
        return replace(self, key_copy_ratio=0, is_compiled=self.device == "cuda")

    @property
    def frozen_models(self) -> list[ModelConfig]:
        """The models whose base weights are loaded but not trained."""
        models = [self.model] if self.lora or not self.is_training else []
        if self.teacher:
            models.append(self.teacher)
        return models


@dataclass(frozen=True)
class MemoryEstimate:
    """The peak device memory of one rank, by category. `optimizer` includes the gradients."""

    weights: float = stored_as("weights")
    optimizer: float = stored_as("optimizer")
    activations: float = stored_as("activations")
    other: float = stored_as("other")

    @property
    def peak(self) -> float:
        """The sum of all categories."""
        return sum(astuple(self))

    def to_gib(self) -> dict[str, float]:
        """Return each category and the peak in GiB, by their JSON keys."""
        sizes = to_record(self) | {"peak": self.peak}
        return {name: round(size / GIB, 3) for name, size in sizes.items()}

    def __str__(self) -> str:
        sizes = self.to_gib()
        peak = sizes.pop("peak")
        breakdown = ", ".join(f"{name} {size:.1f}" for name, size in sizes.items())
        return f"{peak:.2f} GiB per rank ({breakdown})"


@cache
def count_trainable_parameters(config: ModelConfig, lora: LoraConfig | None) -> int:
    """Count the trainable elements: those of `lora`, or all weights if it is None."""
    return count_elements(lora.get_trainable_shapes(config) if lora else config.get_weight_shapes())


@cache
def _count_frozen_bytes(config: ModelConfig, quantize: str, itemsize: int) -> tuple[int, int]:
    """Return the size of all blocks, and the size of the embeddings and the output layer."""
    linear_shapes = config.get_linear_shapes()
    linear_bytes = sum(
        out_features * QUANTIZERS[quantize](in_features).count_row_bytes(itemsize)
        for out_features, in_features in linear_shapes.values()
    )
    embedding_count = count_elements(config.get_embedding_shapes())
    total_count = count_elements(config.get_weight_shapes())
    other_count = total_count - count_elements(linear_shapes) - embedding_count
    return linear_bytes + other_count * itemsize, embedding_count * itemsize


@cache
def _count_largest_matmul_weight(config: ModelConfig) -> int:
    """Count the elements of the largest fused weight: a gate and an up projection."""
    widths = [
        layer.experts.count * layer.experts.hidden_dim if layer.experts else config.hidden_dim
        for layer in config.layers
    ]
    return 2 * max(widths) * config.dim


def _estimate_temporary_weights(workload: Workload, parallel_config: ParallelConfig) -> float:
    """Estimate the gathered, dequantized and cast copies of weights, and of their gradients."""
    config = workload.model
    lora = workload.lora
    itemsize = parallel_config.dtype.itemsize
    compute_itemsize = hardware.get_compute_dtype(parallel_config.dtype, workload.device).itemsize
    is_base_sharded = parallel_config.is_base_sharded(workload.world_size)
    size = 0.0
    if is_base_sharded:
        for frozen in workload.frozen_models:
            block_bytes, embedding_bytes = _count_frozen_bytes(
                frozen, parallel_config.quantize, itemsize
            )
            # The embeddings stay gathered. A block is gathered into a buffer while its
            # predecessor is in use.
            size += embedding_bytes + max(3 * block_bytes / frozen.n_layers, embedding_bytes)
    if parallel_config.quantize != "none" or not lora:
        size += _count_largest_matmul_weight(config) * itemsize
    if parallel_config.chunk_tokens:
        # One block's gradients are summed over the chunks.
        size += _FLOAT32_BYTES * workload.trainable_count / config.n_layers
    if compute_itemsize != itemsize:
        size += config.vocab_size * config.dim * compute_itemsize
    if not workload.is_training:
        return size
    if not lora or lora.train_embeddings:
        size += config.vocab_size * config.dim * (_FLOAT32_BYTES + itemsize)
    if workload.world_size > 1 or is_base_sharded:
        gathered_count: float = workload.trainable_count
        if not lora:
            embedding_count = count_elements(config.get_embedding_shapes())
            block_count = (gathered_count - embedding_count) / config.n_layers
            gathered_count = embedding_count + 2 * block_count
        size += gathered_count * (2 * itemsize + _FLOAT32_BYTES)
    return size


def _estimate_activations(
    workload: Workload, parallel_config: ParallelConfig, token_count: int
) -> float:
    config, counter = workload.model, workload.activation_counter
    if workload.is_training:
        logit_copies = 2 if workload.teacher else 1
        element_count = counter.count_training_peak(parallel_config, token_count, logit_copies)
    else:
        element_count = counter.count_evaluation_peak(parallel_config, token_count)
    if workload.squarehead:
        element_count += 3 * token_count * config.n_layers * config.dim

    fragmentation = _FRAGMENTATION_FACTOR[workload.device]
    if workload.device == "cpu" and parallel_config.trades_speed_for_memory(workload.world_size):
        fragmentation = 1.0
    compute_dtype = hardware.get_compute_dtype(parallel_config.dtype, workload.device)
    return element_count * compute_dtype.itemsize * fragmentation


def count_peak_tokens(workload: Workload, max_tokens: int) -> int:
    """Count the tokens of the largest microbatch under the limit `max_tokens`."""
    if workload.device == "cpu":  # its fragmentation factor includes the overflow
        return max(max_tokens, workload.max_sample_length)
    filled_count = int(min(get_token_capacity(max_tokens), workload.max_step_tokens))
    return round_up(max(filled_count, workload.max_sample_length), flex.BLOCK_SIZE)


def estimate_memory(
    workload: Workload, parallel_config: ParallelConfig, max_tokens: int
) -> MemoryEstimate:
    """Estimate the device memory of one rank for the microbatch token limit `max_tokens`."""
    token_count = count_peak_tokens(workload, max_tokens)
    shard_count = parallel_config.count_shards(workload.world_size, workload.local_world_size)
    is_offloaded = parallel_config.cpu_offload and workload.device == "cuda"
    resident_fraction = 0 if is_offloaded else 1 / shard_count
    trainable_count = workload.trainable_count

    weights = _FLOAT32_BYTES * trainable_count * resident_fraction
    optimizer = _OPTIMIZER_BYTES * trainable_count * resident_fraction
    is_base_sharded = parallel_config.is_base_sharded(workload.world_size)
    for frozen in workload.frozen_models:
        frozen_bytes = sum(
            _count_frozen_bytes(frozen, parallel_config.quantize, parallel_config.dtype.itemsize)
        )
        weights += frozen_bytes * resident_fraction if is_base_sharded else frozen_bytes

    activations = _estimate_activations(workload, parallel_config, token_count)
    is_single_pass = workload.world_size == 1 and token_count >= workload.max_step_tokens
    if workload.device == "cuda" and is_single_pass and not is_offloaded:
        # The step has no gradients before its backward pass, which frees activations as it goes.
        recomputing = replace(parallel_config, recomputed_block_count=workload.model.n_layers)
        final_activations = _estimate_activations(workload, recomputing, token_count)
        activations -= min(_FLOAT32_BYTES * trainable_count, activations - final_activations)
    temporary_weights = _estimate_temporary_weights(workload, parallel_config)
    other = _PROCESS_OVERHEAD[workload.device] + temporary_weights
    if workload.device == "cpu":
        snapshot = _SNAPSHOT_BYTES * trainable_count / shard_count
        if not workload.saves_during_training:
            # The final save reuses the memory of the activations and the gradients.
            gradients = _FLOAT32_BYTES * trainable_count / shard_count
            snapshot = max(snapshot - (activations + temporary_weights + gradients), 0)
        other += snapshot
    return MemoryEstimate(weights, optimizer, activations, other)


def estimate_graph_pool(
    workload: Workload, parallel_config: ParallelConfig, token_count: int
) -> float:
    """Estimate what CUDA graphs reserve for microbatches of up to `token_count` tokens."""
    activations = _estimate_activations(workload.as_compiled, parallel_config, token_count)
    # They also keep the adapters' gradients, and return a copy of them.
    return activations + 2 * _FLOAT32_BYTES * workload.trainable_count


def estimate_offloaded_inputs(
    workload: Workload, parallel_config: ParallelConfig, max_tokens: int
) -> int:
    """Estimate the pinned host memory of one rank's offloaded block inputs."""
    dtype = hardware.get_compute_dtype(parallel_config.dtype, workload.device)
    input_bytes = count_peak_tokens(workload, max_tokens) * workload.model.dim * dtype.itemsize
    return parallel_config.offloaded_block_count * round_up(input_bytes, HOST_BUFFER_BYTES)


def estimate_host_state(workload: Workload, parallel_config: ParallelConfig, saves: bool) -> float:
    """Estimate one GPU rank's host memory for `cpu_offload` and, if it `saves`, for a snapshot."""
    trainable_count = workload.trainable_count
    size = _SNAPSHOT_BYTES * trainable_count if saves else 0
    if parallel_config.cpu_offload:
        size += (_FLOAT32_BYTES + _OPTIMIZER_BYTES) * trainable_count
        itemsize = parallel_config.dtype.itemsize
        for frozen in workload.frozen_models:
            size += sum(_count_frozen_bytes(frozen, parallel_config.quantize, itemsize))
    return size / parallel_config.count_shards(workload.world_size, workload.local_world_size)
