"""Detects the pruned layers of a base model, whose zeros training must preserve."""

import json
from pathlib import Path

import torch
from torch import Tensor

from finetune.core.cache import get_cached_directory, hash_json
from finetune.core.config.sections import SparsityArgs
from finetune.engine.model_source import ModelSource

# Quantizers use one scale for a multiple of this many adjacent weights.
_GROUP_SIZE = 32
_SAMPLED_ROW_COUNT = 256
_CACHE_FILE = "zeros.json"


def _has_only_rounded_zeros(weight: Tensor) -> bool:
    """Return whether a quantizer's zero level explains the zeros of a dequantized `weight`.

    In a quantized group, zero is about as frequent as each of the two adjacent levels. Pruning
    produces many more zeros, and unquantized values almost never repeat.
    """
    row_stride = max(len(weight) // _SAMPLED_ROW_COUNT, 1)
    rows = weight[::row_stride].float()
    group_size = min(_GROUP_SIZE, rows.shape[1])
    groups = rows.unfold(1, group_size, group_size).flatten(0, 1)
    repeat_count = 0
    for values in (groups, -groups):
        smallest_positive = values.where(values > 0, torch.inf).amin(1, keepdim=True)
        repeat_count += int(((values == smallest_positive).sum(1) - 1).clamp(min=0).sum())
    return int((groups == 0).sum()) <= 2 * repeat_count


def _measure_sparsity(base: ModelSource) -> dict[str, tuple[float, bool]]:
    """Return each linear layer's fraction of zeros, and whether pruning caused them."""
    weights = base.load_weights()
    measurements = {}
    for layer in base.config.get_linear_shapes():
        weight = weights[f"{layer}.weight"].read()
        zero_fraction = 1 - int(weight.count_nonzero()) / weight.numel()
        # An all-zero layer is zero-initialized, not pruned.
        is_pruned = 0 < zero_fraction < 1 and not _has_only_rounded_zeros(weight)
        measurements[layer] = (zero_fraction, is_pruned)
    return measurements


def find_pruned_layers(
    base: ModelSource, args: SparsityArgs, stored_digest: str | None = None
) -> dict[str, float]:
    """Return each pruned layer's fraction of zeros. The measurement is cached.

    `stored_digest` identifies the masked layers of a resumed run. Release 0.1.0 masked every layer
    with at least `args.min_fraction` zeros, and such a run keeps its masks.
    """
    if not args.keep or base.random_seed is not None:
        return {}

    def write_measurements(directory: Path) -> None:
        (directory / _CACHE_FILE).write_text(json.dumps(_measure_sparsity(base)))

    directory = get_cached_directory("sparsity", hash_json(base.fingerprint), write_measurements)
    measurements = json.loads((directory / _CACHE_FILE).read_bytes())
    sparse_layers = {}
    pruned_layers = {}
    for layer, (zero_fraction, is_pruned) in measurements.items():
        if zero_fraction >= args.min_fraction:
            sparse_layers[layer] = zero_fraction
            if is_pruned:
                pruned_layers[layer] = zero_fraction
    if hash_json(list(sparse_layers)) == stored_digest:
        return sparse_layers
    return pruned_layers
