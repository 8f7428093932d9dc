"""Packed attention in tiles of queries, for any device and dtype.

A tile is multiplied only with keys that one of its queries attends to, and tiles with the same
number of keys share one batched matmul. The backward pass recomputes the scores, so memory is
linear in the length. On a CPU in bfloat16, this is two to three times as fast as SDPA.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.layers.quantization import round_up
from model.ops import private_torch
from model.packed_batch import PackedBatch, to_device

# Key counts are rounded up to a multiple of this, so that tiles can be batched and shapes repeat.
_KEY_BLOCK_SIZE = 64
# The limit on queries × keys per head in one batch. On a CPU, the scores should fit in the cache.
_MAX_BATCH_SCORES = {"cpu": 2**18, "cuda": 2**22}
# Consecutive indices are a slice, which is read in place. Other indices are gathered.
_Indices = slice | Tensor


class _Tile(NamedTuple):
    tile_index: int
    key_indices: np.ndarray


class _TileBatch(NamedTuple):
    tile_count: int
    tile_indices: _Indices
    key_indices: _Indices
    # Ranges of the keys, each with an additive mask (tiles, queries, 1, keys).
    masks: tuple[tuple[slice, Tensor], ...]


@dataclass(frozen=True)
class TiledPlan:
    """An `AttentionPlan` with tiles of `tile_size` queries."""

    tile_size: int
    batches: tuple[_TileBatch, ...]

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        return _TiledAttention.apply(query, key, value, self)


def build_plan(
    packed: PackedBatch, window: int | None, device: torch.device, dtype: torch.dtype
) -> TiledPlan:
    """Find the keys of each tile, and batch the tiles that have the same padded key count."""
    tile_size = _choose_tile_size(packed, window)
    tiles_by_key_count: dict[int, list[_Tile]] = defaultdict(list)
    for start in range(0, len(packed), tile_size):
        stop = start + tile_size
        visible = packed.visible_until[:stop] > start
        if window is not None:
            visible &= packed.positions[:stop] > packed.positions[start:stop].min() - window
        key_indices = np.flatnonzero(visible)
        key_count = round_up(len(key_indices), _KEY_BLOCK_SIZE)
        tiles_by_key_count[key_count].append(_Tile(start // tile_size, key_indices))

    batches = []
    for key_count, tiles in tiles_by_key_count.items():
        batch_size = max(_MAX_BATCH_SCORES[device.type] // (tile_size * key_count), 1)
        for start in range(0, len(tiles), batch_size):
            batch_tiles = tiles[start : start + batch_size]
            batches.append(
                _build_batch(packed, window, batch_tiles, tile_size, key_count, device, dtype)
            )
    return TiledPlan(tile_size, tuple(batches))


def _choose_tile_size(packed: PackedBatch, window: int | None) -> int:
    # A larger tile is more efficient, but computes more scores that the mask discards.
    mean_context = packed.positions.clip(0, window).mean()
    if mean_context < 300:
        return 64
    return 128 if mean_context < 900 else 256


def _build_batch(
    packed: PackedBatch,
    window: int | None,
    tiles: list[_Tile],
    tile_size: int,
    key_count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> _TileBatch:
    visible = np.zeros((len(tiles), tile_size, 1, key_count), bool)
    padded_keys = []
    for tile_mask, (tile_index, keys) in zip(visible, tiles, strict=True):
        # Padding queries repeat the last token, so that no softmax row is fully masked.
        start = tile_index * tile_size
        queries = np.arange(start, start + tile_size).clip(0, len(packed) - 1)
        tile_mask[:, 0, : len(keys)] = packed.build_attention_mask(queries, keys, window)
        padded_keys.append(np.append(keys, keys[-1] + 1 + np.arange(key_count - len(keys))))

    # In a long sequence most key blocks are fully visible. Masks for them would need quadratic
    # memory, so only the other blocks get one.
    needs_mask = ~visible.reshape(-1, key_count // _KEY_BLOCK_SIZE, _KEY_BLOCK_SIZE).all((0, 2))
    boundaries = np.flatnonzero(np.diff(needs_mask, prepend=False, append=False)) * _KEY_BLOCK_SIZE
    masks = []
    for start, stop in boundaries.reshape(-1, 2).tolist():
        bias = np.where(visible[..., start:stop], np.float32(0), np.float32("-inf"))
        masks.append((slice(start, stop), to_device(bias, device).to(dtype)))
    return _TileBatch(
        tile_count=len(tiles),
        tile_indices=_compress_indices(np.array([tile.tile_index for tile in tiles]), device),
        key_indices=_compress_indices(np.concatenate(padded_keys), device),
        masks=tuple(masks),
    )


def _compress_indices(indices: np.ndarray, device: torch.device) -> _Indices:
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return to_device(indices, device)


def _group_by_kv_head(x: Tensor, n_kv_heads: int, length: int) -> Tensor:
    """Convert (tokens, heads, head_dim) to a zero-padded (n_kv_heads, length, group, head_dim)."""
    grouped = x.unflatten(1, (n_kv_heads, -1)).transpose(0, 1)
    padded = x.new_empty(n_kv_heads, length, *grouped.shape[2:])
    padded[:, : len(x)] = grouped
    padded[:, len(x) :] = 0
    return padded


def _split_tiles(x: Tensor, n_kv_heads: int, tile_size: int) -> Tensor:
    """Convert (tokens, heads, head_dim) to (n_kv_heads, tiles, tile_size × group, head_dim)."""
    length = round_up(len(x), tile_size)
    grouped = _group_by_kv_head(x, n_kv_heads, length)
    return grouped.view(n_kv_heads, length // tile_size, -1, x.shape[2])


def _merge_tiles(x: Tensor, shape: torch.Size) -> Tensor:
    """Invert `_split_tiles`, whose input had `shape`."""
    token_count, n_heads, head_dim = shape
    grouped = x.view(len(x), -1, n_heads // len(x), head_dim)
    return grouped[:, :token_count].transpose(0, 1).reshape(shape)


def _gather(x: Tensor, indices: _Indices, tile_count: int) -> Tensor:
    """Return `x[:, indices]` as (n_kv_heads × tile_count, rows, head_dim)."""
    selected = x[:, indices] if isinstance(indices, slice) else x.index_select(1, indices)
    return selected.reshape(len(x) * tile_count, -1, x.shape[-1]).contiguous()


def _scatter(destination: Tensor, indices: _Indices, source: Tensor) -> None:
    source = source.view(len(destination), -1, *destination.shape[2:])
    if isinstance(indices, slice):
        destination[:, indices].copy_(source)
    else:
        destination.index_copy_(1, indices, source)


def _scatter_add(destination: Tensor, indices: _Indices, source: Tensor) -> None:
    source = source.view(len(destination), -1, *destination.shape[2:])
    if isinstance(indices, slice):
        destination[:, indices].add_(source)
    else:
        destination.index_add_(1, indices, source.to(destination.dtype))


def _multiply_scaled(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _compute_probabilities(query: Tensor, key: Tensor, batch: _TileBatch, tile_size: int) -> Tensor:
    scores = _multiply_scaled(query, key.mT, query.shape[-1] ** -0.5)
    group_size = query.shape[1] // tile_size
    scores_by_token = scores.view(-1, batch.tile_count, tile_size, group_size, key.shape[1])
    for key_range, mask in batch.masks:
        scores_by_token[..., key_range].add_(mask)
    return torch.softmax(scores, -1, out=scores)


def arrange_operands(query: Tensor, key: Tensor, value: Tensor, plan: TiledPlan) -> list[Tensor]:
    """Return the inputs in the layouts that `compute_output` and `compute_gradients` read."""
    token_count, n_kv_heads, _ = key.shape
    padded_length = token_count + _KEY_BLOCK_SIZE
    return [
        _split_tiles(query, n_kv_heads, plan.tile_size),
        _group_by_kv_head(key, n_kv_heads, padded_length)[:, :, 0],
        _group_by_kv_head(value, n_kv_heads, padded_length)[:, :, 0],
    ]


def compute_output(operands: list[Tensor], shape: torch.Size, plan: TiledPlan) -> Tensor:
    """Return the attention's output in `shape`, which is that of the original queries."""
    query, key, value = operands
    output = torch.empty_like(query)
    for batch in plan.batches:
        batch_query = _gather(query, batch.tile_indices, batch.tile_count)
        batch_key = _gather(key, batch.key_indices, batch.tile_count)
        batch_value = _gather(value, batch.key_indices, batch.tile_count)
        probabilities = _compute_probabilities(batch_query, batch_key, batch, plan.tile_size)
        _scatter(output, batch.tile_indices, probabilities @ batch_value)
    return _merge_tiles(output, shape)


def compute_gradients(grad: Tensor, operands: list[Tensor], plan: TiledPlan) -> list[Tensor]:
    """Return the gradients of the original queries, keys and values."""
    query, key, value = operands
    shape = grad.shape
    grad = _split_tiles(grad, len(query), plan.tile_size)
    grad_query = torch.empty_like(query)
    # Many tiles add to the gradient of one key, and bfloat16 would lose the small terms.
    grad_key, grad_value = key.new_zeros((2, *key.shape), dtype=torch.float32)
    scale = query.shape[-1] ** -0.5
    for batch in plan.batches:
        tile_count, tile_indices, key_indices, _ = batch
        batch_query = _gather(query, tile_indices, tile_count)
        batch_key = _gather(key, key_indices, tile_count)
        batch_value = _gather(value, key_indices, tile_count)
        batch_grad = _gather(grad, tile_indices, tile_count)
        probabilities = _compute_probabilities(batch_query, batch_key, batch, plan.tile_size)
        _scatter_add(grad_value, key_indices, probabilities.mT @ batch_grad)
        grad_scores = private_torch.compute_softmax_gradient(
            batch_grad @ batch_value.mT, probabilities
        )
        _scatter_add(grad_key, key_indices, _multiply_scaled(grad_scores.mT, batch_query, scale))
        _scatter(grad_query, tile_indices, _multiply_scaled(grad_scores, batch_key, scale))
    return [
        _merge_tiles(grad_query, shape),
        grad_key[:, : shape[0]].transpose(0, 1).to(key.dtype),
        grad_value[:, : shape[0]].transpose(0, 1).to(key.dtype),
    ]


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TiledPlan) -> Tensor:
        ctx.plan = plan
        operands = arrange_operands(query, key, value, plan)
        ctx.save_for_backward(*operands)
        return compute_output(operands, query.shape, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *compute_gradients(grad, list(ctx.saved_tensors), ctx.plan), None
