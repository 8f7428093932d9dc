"""Dropout whose mask is a hash of a seed and of each element's index.

It has no generator state, so it gives the same mask in eager mode, in a compiled kernel, in a CUDA
graph and in a recomputed block.
"""

import torch
from torch import Tensor

# Odd multipliers with good avalanche, as int32.
_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x7FEB352D)


def draw_seeds(count: int) -> Tensor:
    """Draw `count` seeds on the CPU from torch's default generator, as int32 (count, 4).

    Only the first element of a row is used. The others align each row to 16 bytes, without which a
    compiled kernel would copy it.
    """
    return torch.randint(2**30, (count, 4), dtype=torch.int32)


def apply_dropout(x: Tensor, probability: float, seed: Tensor, salt: int) -> Tensor:
    """Zero each element of `x` (rows, columns) with `probability`, and rescale the others.

    `seed` is a row of `draw_seeds`, and each `salt` gives an independent mask. Adding n to `seed`
    shifts the mask by n rows.
    """
    rows = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    is_kept = compute_keep_mask(compute_row_keys(rows, seed, salt), x.shape[1], probability)
    return apply_keep_mask(x, is_kept, probability)


def compute_row_keys(rows: Tensor, seed: Tensor, salt: Tensor | int) -> Tensor:
    """Return the values that determine the masks of the int32 indices `rows`."""
    return _hash_(_hash_(rows + seed[0]).add_(salt))


def compute_keep_mask(row_keys: Tensor, column_count: int, probability: float) -> Tensor:
    """Return (rows, columns) booleans, each of which is false with `probability`."""
    columns = torch.arange(column_count, dtype=torch.int32, device=row_keys.device)
    threshold = min(round(probability * 2**32), 2**32 - 1) - 2**31
    return _hash_(row_keys[:, None] + columns) >= threshold


def apply_keep_mask(x: Tensor, is_kept: Tensor, probability: float) -> Tensor:
    """Zero the elements of `x` that are not kept, and rescale the others."""
    return torch.where(is_kept, x, 0) * (1 / (1 - probability))


def _hash_(values: Tensor) -> Tensor:
    """Mix the bits of int32 `values` in place. The high bits of the result are the most uniform."""
    values.mul_(_MULTIPLIERS[0])
    for multiplier in _MULTIPLIERS[1:]:
        values.bitwise_xor_((values >> 15).bitwise_and_(0x1FFFF)).mul_(multiplier)
    return values
