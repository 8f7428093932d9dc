"""Attention that writes to a generation cache: the interface, and the plans for prompts."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from model.generation_cache import KeyValueCache
from model.ops.metadata import AttentionPlan


class CachedPlan(Protocol):
    """The indices and masks of one pass and one window, which the layers share."""

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store `key` and `value` in `cache`, and return the result of `AttentionPlan.attend`."""


class LayerPlan(NamedTuple):
    """An `AttentionPlan` that applies a `CachedPlan` to one layer's cache."""

    plan: CachedPlan
    cache: KeyValueCache

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        return self.plan.attend(self.cache, query, key, value)


@dataclass(frozen=True)
class PromptPlan:
    """A `CachedPlan` for whole prompts, which runs a training kernel.

    The key at `key_indices[i]` is stored in `write_slots[i]`.
    """

    plan: AttentionPlan
    key_indices: Tensor
    write_slots: Tensor

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `CachedPlan.attend`."""
        cache.store(self.write_slots, key[self.key_indices], value[self.key_indices])
        return self.plan.attend(query, key, value)


@dataclass(frozen=True)
class SuffixPlan:
    """A `CachedPlan` for prompts whose prefixes are already in the cache.

    The keys are those in `read_slots`, followed by the new ones. `key_indices`, which is as in
    `PromptPlan`, and the columns of the additive `mask` (new tokens, keys) use that order.
    """

    mask: Tensor
    read_slots: Tensor
    key_indices: Tensor
    write_slots: Tensor

    def attend(self, cache: KeyValueCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `CachedPlan.attend`."""
        key = torch.cat([cache.keys.transpose(0, 1)[self.read_slots], key])
        value = torch.cat([cache.values.transpose(0, 1)[self.read_slots], value])
        cache.store(self.write_slots, key[self.key_indices], value[self.key_indices])
        # CUDA's kernel with a mask has no grouped heads, so key heads become the batch dimension.
        query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
        key, value = (
            tensor.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)
            for tensor in (key, value)
        )
        output = functional.scaled_dot_product_attention(query, key, value, self.mask[None, None])
        return output.permute(2, 0, 1, 3).flatten(1, 2)


def to_additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `is_visible` is true, and negative infinity elsewhere."""
    return is_visible.to(dtype).log()
