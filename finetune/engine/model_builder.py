"""Builds a model for training or inference, loading and sharding one block at a time."""

from collections.abc import Container, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from finetune.core import hardware
from finetune.core.distributed import DistributedContext
from finetune.engine.parallel import ParallelConfig, ParallelModel
from model.config import LoraConfig, ModelConfig, Shapes
from model.formats.lazy_tensors import LazyTensor, Tensors
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import Linear, stack_weights
from model.layers.quantization import QUANTIZERS, WeightQuantizer
from model.stacking import list_stored_names
from model.transformer import Transformer


def build_meta_model(
    config: ModelConfig,
    distributed: DistributedContext,
    parallel_config: ParallelConfig,
    lora: LoraConfig | None = None,
) -> ParallelModel:
    """Return an unsharded model whose parameters are on the meta device."""
    dtype = hardware.get_compute_dtype(parallel_config.dtype, distributed.device.type)
    with torch.device("meta"):
        return ParallelModel(Transformer(config, dtype, lora), distributed, parallel_config)


def _read_rows(parts: Sequence[LazyTensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the equal-sized `parts` concatenated by rows, reading one at a time."""
    if len(parts) == 1:
        return parts[0].read().to(device).to(dtype)
    stacked = torch.empty(len(parts), *parts[0].shape, dtype=dtype, device=device)
    for rows, part in zip(stacked, parts, strict=True):
        rows.copy_(part.read())
    return stacked.flatten(0, 1)


def _read_frozen_weight(
    parts: Sequence[LazyTensor],
    mask_flags: Sequence[bool],
    quantizer: WeightQuantizer,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Return `parts` concatenated by rows, in the format of `quantizer`."""
    if not quantizer.is_quantized:
        return _read_rows(parts, device, dtype)
    # One call quantizes all adjacent parts that it can treat alike.
    runs = groupby(zip(parts, mask_flags, strict=True), lambda pair: (pair[0].dtype, pair[1]))
    return stack_weights(
        [
            quantizer.quantize(
                _read_rows([part for part, _ in run], device, stored_dtype), dtype, flag
            )
            for (stored_dtype, flag), run in runs
        ]
    )


def load_module_weights(
    parallel_model: ParallelModel,
    prefix: str,
    weights: Tensors,
    trainable_names: Container[str] = (),
    masked_layers: Container[str] = (),
    loaded_weights: Mapping[str, Tensor] | None = None,
) -> None:
    """Replace the parameters of the submodule `prefix`, which must not be fused or sharded yet.

    All other arguments use stored names. Trainable parameters are float32. Frozen ones use the
    dtype and quantization of the model's `parallel_config`. `loaded_weights` has frozen parameters
    that are already in that format, by parameter name.
    """
    model, device = parallel_model.model, parallel_model.distributed.device
    dtype = parallel_model.parallel_config.dtype
    quantizer_class = QUANTIZERS[parallel_model.parallel_config.quantize]
    for module_name, module in model.get_submodule(prefix).named_modules(prefix=prefix):
        for attribute, _ in list(module.named_parameters(recurse=False)):
            stored_names = list_stored_names(model, f"{module_name}.{attribute}")
            parts = [weights[name] for name in stored_names]
            is_trainable = stored_names[0] in trainable_names
            tensor = (loaded_weights or {}).get(f"{module_name}.{attribute}")
            if is_trainable:
                tensor = _read_rows(parts, device, torch.float32)
            elif isinstance(module, Linear | ExpertLinear) and attribute == "weight":
                flags = [name.removesuffix(".weight") in masked_layers for name in stored_names]
                if isinstance(module, Linear):
                    [module.masked] = flags
                elif any(flags):
                    module.mask_flags = torch.tensor(flags, device=device)
                # A float32 run requests full precision, so its activations are not rounded.
                module.quantizer = quantizer_class(
                    module.quantizer.in_features, round_activations=dtype.itemsize == 2
                )
                if tensor is None:
                    tensor = _read_frozen_weight(parts, flags, module.quantizer, device, dtype)
            elif tensor is None:
                tensor = _read_rows(parts, device, dtype)
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=is_trainable))


def build_model(
    config: ModelConfig,
    weights: Tensors,
    distributed: DistributedContext,
    parallel_config: ParallelConfig,
    lora: LoraConfig | None = None,
    train: bool = False,
    masked: Container[str] = (),
    block_cache: dict[str, Tensor] | None = None,
) -> ParallelModel:
    """Load, quantize and shard a model. Collective operation if anything is sharded.

    Update the parameters of the result only in place, because unsharded base weights are views of
    fused tensors.

    Args:
        weights: The base weights and, with `lora`, the adapter weights.
        train: Whether the adapters, or all weights if there is no `lora`, require gradients.
        masked: The names of the projections whose zeros the adapters must preserve.
        block_cache: Shares the blocks' frozen, unsharded weights between calls that have the same
            base weights, dtype, quantization and masks. The first call fills it.
    """
    parallel_model = build_meta_model(config, distributed, parallel_config, lora)
    model = parallel_model.model
    trainable_shapes: Shapes = {}
    if train:
        trainable_shapes = lora.get_trainable_shapes(config) if lora else config.get_weight_shapes()
    shards_trainable = train and distributed.world_size > 1

    for name, child in model.named_children():
        if child is not model.layers:
            load_module_weights(parallel_model, name, weights, trainable_shapes)
    for index, block in enumerate(model.blocks):
        block.recompute = index < parallel_config.recomputed_block_count
        prefix = f"layers.{index}"
        load_module_weights(parallel_model, prefix, weights, trainable_shapes, masked, block_cache)
        if parallel_model.is_base_sharded:
            parallel_model.apply_fsdp(block)
        elif lora or not shards_trainable:
            # FSDP replaces the parameters that it manages, so only the others can be fused.
            block.fuse_weights()
            if block_cache is not None:
                parameters = block.named_parameters(prefix)
                block_cache |= {name: x.data for name, x in parameters if not x.requires_grad}

    if parallel_model.is_base_sharded:
        parallel_model.apply_fsdp(parallel_model)
    elif shards_trainable:
        frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
        parallel_model.apply_fsdp(parallel_model, frozen)
    return parallel_model.train(train)
