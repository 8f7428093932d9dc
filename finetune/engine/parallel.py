"""Applies FSDP to the model from outside, so that the model has no distributed code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from finetune.core.distributed import DistributedContext
from finetune.data.microbatches import Microbatch, split_microbatches
from finetune.data.samples import Sample
from model.ops import private_torch
from model.ops.chunking import BlockChunker
from model.ops.offloading import TensorOffloader
from model.ops.reference import ActivationHook
from model.transformer import Transformer


@dataclass(frozen=True)
class ParallelConfig:
    """How a model's weights are stored and sharded. No field is `auto`."""

    dtype: torch.dtype
    sharding: str = "adapters"
    quantize: str = "none"
    cpu_offload: bool = False
    # The first this many blocks use gradient checkpointing.
    recomputed_block_count: int = 0
    # If set, every block is recomputed, with its feed-forward layer in chunks of this many rows.
    chunk_tokens: int | None = None
    # The first this many blocks save their input in host memory. It requires `chunk_tokens`.
    offloaded_block_count: int = 0

    def count_shards(self, world_size: int, local_world_size: int) -> int:
        """Return the number of shards of each sharded tensor."""
        return local_world_size if self.sharding == "hybrid" else world_size

    def is_base_sharded(self, world_size: int) -> bool:
        """Whether FSDP manages the base weights, and not only the adapters."""
        return self.cpu_offload or (self.sharding != "adapters" and world_size > 1)

    def trades_speed_for_memory(self, world_size: int) -> bool:
        """Whether the base is sharded or any block is recomputed."""
        return self.is_base_sharded(world_size) or self.recomputed_block_count > 0


@cache
def _get_device_mesh(device_type: str, world_size: int, shard_count: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    if shard_count == world_size:
        return init_device_mesh(device_type, (world_size,))
    shape = (world_size // shard_count, shard_count)
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


class ParallelModel(nn.Module):
    """The root FSDP module. FSDP all-gathers weights only for `forward` and `call_unsharded`."""

    def __init__(
        self, model: Transformer, distributed: DistributedContext, parallel_config: ParallelConfig
    ) -> None:
        super().__init__()
        self.model = model
        self.distributed = distributed
        self.parallel_config = parallel_config
        world_size = distributed.world_size
        self.shard_count = parallel_config.count_shards(world_size, distributed.local_world_size)
        self.is_base_sharded = parallel_config.is_base_sharded(world_size)
        # A plain list, so that its modules do not become children.
        self.fsdp_modules: list[Any] = []
        if parallel_config.chunk_tokens:
            offloader = TensorOffloader(distributed.device)
            for index, block in enumerate(model.blocks):
                offloads_input = index < parallel_config.offloaded_block_count
                block.chunker = BlockChunker(
                    parallel_config.chunk_tokens, offloader, offloads_input
                )

    def forward(
        self,
        microbatch: Microbatch,
        keep_block_outputs: bool,
        adapted: bool,
        hook: ActivationHook | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the targets' hidden states and the block outputs. Call it via `run_forward`."""
        block_outputs: list[Tensor] = []
        hidden = self.model(
            microbatch.packed,
            microbatch.logit_indices,
            block_outputs=block_outputs if keep_block_outputs else None,
            adapted=adapted,
            hook=hook,
        )
        return hidden, block_outputs

    def call_unsharded[T](self, function: Callable[[], T]) -> T:
        """Call `function` with the root's weights all-gathered. Collective operation.

        They stay all-gathered until `reshard`. A sharded block gathers its own when it is called.
        """
        return function()

    def apply_fsdp(self, module: nn.Module, unsharded: set[nn.Parameter] | None = None) -> None:
        """Shard a block, or last of all this root, except for the parameters in `unsharded`."""
        # Imported here, because the import takes half a second and one rank does not need it.
        from torch.distributed import fsdp

        device_type, config = self.distributed.device.type, self.parallel_config
        offload_policy = fsdp.OffloadPolicy()
        if config.cpu_offload:
            offload_policy = fsdp.CPUOffloadPolicy(pin_memory=device_type == "cuda")
        fsdp_module = private_torch.fully_shard_with_integers(
            module,
            mesh=_get_device_mesh(device_type, self.distributed.world_size, self.shard_count),
            mp_policy=fsdp.MixedPrecisionPolicy(
                config.dtype, torch.float32, cast_forward_inputs=False
            ),
            offload_policy=offload_policy,
            ignored_params=unsharded,
        )
        # The loss is already divided by the whole step's normalizer, so gradients are summed.
        fsdp_module.set_gradient_divide_factor(1.0)
        fsdp_module.set_force_sum_reduction_for_comms(True)
        if device_type == "cpu" and self.is_base_sharded:
            # On a GPU, streams prefetch the next block. On a CPU that must be requested.
            private_torch.enable_async_unshard(fsdp_module)
            if self.fsdp_modules and module is not self:
                self.fsdp_modules[-1].set_modules_to_forward_prefetch([fsdp_module])
        if module is self:
            fsdp.register_fsdp_forward_method(self, self.call_unsharded.__name__)
        self.fsdp_modules.append(fsdp_module)

    def split_microbatches(
        self, samples: Sequence[Sample], max_tokens: int, group_sizes: Sequence[int] | None = None
    ) -> list[Microbatch]:
        """Return this rank's microbatches of `samples`, which must be the same on every rank."""
        rank, world_size = self.distributed.rank, self.distributed.world_size
        threshold = self.model.config.longrope_threshold
        # A chunked block's GPU attention copies a shared prefix's keys for each of its samples.
        is_chunked = self.parallel_config.chunk_tokens is not None
        copies_prefixes = is_chunked and self.distributed.device.type == "cuda"
        return split_microbatches(
            samples, max_tokens, rank, world_size, threshold, group_sizes, copies_prefixes
        )

    def get_local_rows(self, row_count: int) -> range:
        """Return the rows that this rank holds of a sharded tensor with `row_count` rows."""
        shard_rows = -(-row_count // self.shard_count)
        shard_index = self.distributed.rank % self.shard_count
        return range(row_count)[shard_rows * shard_index : shard_rows * (shard_index + 1)]

    def all_gather_parameter(self, parameter: Tensor) -> Tensor:
        """All-gather `parameter` along dimension 0. Collective operation."""
        if not hasattr(parameter, "to_local"):
            return parameter.detach()
        shard = get_local_shard(parameter).to(self.distributed.device)
        return torch.cat(self.distributed.all_gather(shard)[: self.shard_count])

    def set_gradient_accumulation(self, has_more_microbatches: bool) -> None:
        """Keep the adapters all-gathered between microbatches, and reduce them once a step."""
        if self.fsdp_modules and not self.is_base_sharded:
            self.fsdp_modules[0].set_requires_gradient_sync(not has_more_microbatches)
            self.fsdp_modules[0].set_reshard_after_backward(not has_more_microbatches)

    def reshard(self) -> None:
        """Call after forward passes with no backward pass, or the weights miss the next update."""
        for fsdp_module in self.fsdp_modules:
            fsdp_module.reshard()


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's rows of `tensor`, detached and sharing their memory."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()
