"""Attention for long sequences of similar length, as one padded batch for torch's dense kernels.

On Hopper and later GPUs that kernel is cuDNN's. On a CPU it is slightly faster than the tiled
kernel, but only in float32.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.layers.quantization import round_up
from model.ops.attention import varlen
from model.packed_batch import Branch, PackedBatch, to_device

# cuDNN builds a kernel for each shape, so padded lengths are multiples of this value.
LENGTH_MULTIPLE = 256
_MIN_PADDED_LENGTH = 1024
# The ratio of padded to unpadded FLOPs up to which this kernel is faster than the alternative.
_MAX_WORK_RATIO = {"cpu": 1.05, "cuda": 1.25}
_SDPA_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


@dataclass(frozen=True)
class PaddedPlan:
    """An `AttentionPlan` with one padded sequence per branch, including its prefix.

    Both index tensors are None if the packed batch already has the padded layout.
    """

    padded_length: int
    # For each element of the flattened padded batch, the index of its token.
    key_indices: Tensor | None
    # For each token, the index of its query in the flattened padded batch.
    query_indices: Tensor | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        if self.key_indices is not None and self.query_indices is not None:
            query = _scatter_rows(query, self.query_indices, len(self.key_indices))
            key = varlen.gather_shared_rows(key, self.key_indices)
            value = varlen.gather_shared_rows(value, self.key_indices)
        total_key_heads = len(key) // self.padded_length * key.shape[1]
        if query.is_cpu and total_key_heads % torch.get_num_threads():
            # The CPU backward pass assigns whole key heads to threads, so some would be idle.
            group_size = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(group_size, 1)
            value = value.repeat_interleave(group_size, 1)
        query, key, value = (
            tensor.unflatten(0, (-1, self.padded_length)).transpose(1, 2)
            for tensor in (query, key, value)
        )
        with sdpa_kernel(_SDPA_BACKENDS, set_priority=True):
            output = functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        output = output.transpose(1, 2).flatten(0, 1)
        if self.query_indices is None:
            return output
        return _GatherUniqueRows.apply(output, self.query_indices)


def is_supported(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether a fast dense kernel exists for such queries."""
    if device.type == "cpu":
        return dtype == torch.float32
    return (
        torch.cuda.get_device_capability(device) >= (9, 0)
        and varlen.is_supported(device, dtype, head_dim)
        and head_dim <= 128
    )


def choose_length(branches: list[Branch], window: int | None, device: torch.device) -> int | None:
    """Return the padded length, or None if padding would be slower or a path exceeds `window`."""
    max_length = max(len(branch.path) for branch in branches)
    padded_length = round_up(max_length, LENGTH_MULTIPLE)
    if padded_length < _MIN_PADDED_LENGTH or (window and max_length > window):
        return None
    required_work = sum(len(path) ** 2 - (len(path) - length) ** 2 for length, path in branches)
    if len(branches) * padded_length**2 > _MAX_WORK_RATIO[device.type] * required_work:
        return None
    return padded_length


def build_plan(packed: PackedBatch, window: int | None, device: torch.device) -> PaddedPlan | None:
    """Return a plan, or None if `choose_length` finds no length."""
    branches = packed.list_branches()
    padded_length = choose_length(branches, window, device)
    if padded_length is None:
        return None
    if len(branches) * padded_length == len(packed):
        return PaddedPlan(padded_length, None, None)
    # Padding is at the end of each sequence, where the causal mask excludes it.
    key_indices = np.concatenate([np.resize(branch.path, padded_length) for branch in branches])
    sequence_starts = np.arange(len(branches)) * padded_length
    branch_lengths = [branch.length for branch in branches]
    query_indices = np.repeat(sequence_starts, branch_lengths) + packed.positions
    return PaddedPlan(
        padded_length, to_device(key_indices, device), to_device(query_indices, device)
    )


def _scatter_rows(x: Tensor, indices: Tensor, row_count: int) -> Tensor:
    # `index_copy_` would save `x` for the backward pass.
    return x.new_zeros(row_count, *x.shape[1:]).index_put_((indices,), x)


class _GatherUniqueRows(torch.autograd.Function):
    """`index_select` with unique indices, whose gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> Tensor:
        ctx.indices = indices
        ctx.row_count = len(x)
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _scatter_rows(grad, ctx.indices, ctx.row_count), None
