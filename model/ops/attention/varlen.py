"""Packed attention on CUDA, with the variable-length FlashAttention kernel in torch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model.ops import private_torch
from model.packed_batch import PackedBatch, to_device


@dataclass(frozen=True)
class VarlenPlan:
    """An `AttentionPlan` with one sequence per branch.

    Queries are the branch's tokens; keys also include its prefix.
    """

    # Cumulative sequence lengths, (branches + 1,).
    query_offsets: Tensor
    key_offsets: Tensor
    max_query_length: int
    max_key_length: int
    # The token index of each key. None if no prefix is shared, so that the keys are in order.
    key_indices: Tensor | None
    window: int | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        if self.key_indices is not None:
            key = gather_shared_rows(key, self.key_indices)
            value = gather_shared_rows(value, self.key_indices)
        return private_torch.run_flash_attention(
            query,
            key,
            value,
            self.query_offsets,
            self.key_offsets,
            self.max_query_length,
            self.max_key_length,
            self.window,
        )


def is_supported(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether FlashAttention supports such queries."""
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and head_dim % 8 == 0
        and head_dim <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def build_plan(packed: PackedBatch, window: int | None, device: torch.device) -> VarlenPlan:
    """Describe the branches of `packed` as variable-length sequences."""
    query_lengths, paths = zip(*packed.list_branches(), strict=True)
    key_lengths = [len(path) for path in paths]
    has_shared_prefix = sum(key_lengths) > len(packed)
    return VarlenPlan(
        query_offsets=to_device(np.cumsum([0, *query_lengths], dtype=np.int32), device),
        key_offsets=to_device(np.cumsum([0, *key_lengths], dtype=np.int32), device),
        max_query_length=max(query_lengths),
        max_key_length=max(key_lengths),
        key_indices=to_device(np.concatenate(paths), device) if has_shared_prefix else None,
        window=window,
    )


def gather_shared_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]`, such that the gradients of repeated rows accumulate in float32."""
    return x.float().index_select(0, indices).to(x.dtype)
