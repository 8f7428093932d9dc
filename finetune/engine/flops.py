"""Counts the matmul FLOPs of training. Recomputation and a teacher do not count as useful work."""

from collections import Counter
from functools import cache

from finetune.data.microbatches import Microbatch
from model.config import LoraConfig, ModelConfig, get_projection_name
from model.transformer import Transformer

# FLOPs per weight element and token: two matmuls for a frozen weight, three for a trainable one.
_FROZEN_WEIGHT_FLOPS = 4
_TRAINABLE_WEIGHT_FLOPS = 6


@cache
def count_token_flops(config: ModelConfig, lora: LoraConfig | None) -> float:
    """Count the forward and backward FLOPs per token in the projections of all blocks."""
    base_flops = _FROZEN_WEIGHT_FLOPS if lora else _TRAINABLE_WEIGHT_FLOPS
    total = 0.0
    for index, layer in enumerate(config.layers):
        for name, (out_features, in_features) in config.get_block_linear_shapes(index).items():
            flops = base_flops * out_features * in_features
            if lora and get_projection_name(name) in lora.targets:
                flops += _TRAINABLE_WEIGHT_FLOPS * lora.rank * (out_features + in_features)
            if layer.experts and ".experts." in name:
                total += flops * layer.experts.top_k / layer.experts.count
            else:
                total += flops
    return total


def count_target_flops(config: ModelConfig, lora: LoraConfig | None) -> float:
    """Count the forward and backward FLOPs per target token in the output layer."""
    is_frozen = lora is not None and not lora.train_embeddings
    flops_per_weight = _FROZEN_WEIGHT_FLOPS if is_frozen else _TRAINABLE_WEIGHT_FLOPS
    return flops_per_weight * config.vocab_size * config.dim


def count_microbatch_flops(model: Transformer, microbatches: list[Microbatch]) -> float:
    """Count the FLOPs of training on `microbatches`. A shared prefix counts once."""
    config = model.config
    layer_counts = Counter(config.mixers)
    total = 0.0
    for microbatch in microbatches:
        total += len(microbatch.packed) * count_token_flops(config, model.lora)
        total += len(microbatch.labels) * count_target_flops(config, model.lora)
        for mixer, layer_count in layer_counts.items():
            total += layer_count * mixer.count_mixing_flops(microbatch.packed.positions)
    return total
