"""Rotary position embeddings. Channel i of a head's rotated part pairs with channel i + pairs."""

import math

import torch
from torch import Tensor

from model.config import RopeConfig
from model.packed_batch import PackedBatch, to_device


def compute_rotation(
    rope: RopeConfig, head_dim: int, packed: PackedBatch, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for `packed.positions`, each (tokens, 1, pairs)."""
    rotary_dim = int(head_dim * rope.rotary_fraction)
    frequencies = 1.0 / rope.theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    if rope.kind == "longrope":
        factors = torch.tensor([rope.short_factors, rope.long_factors])
        is_long = to_device((packed.lengths > rope.original_context).astype("int64"), device)
        frequencies = to_device((frequencies / factors).numpy(), device)[is_long][:, None]
    else:
        ramp = _compute_ramp(rope, frequencies)
        scaled_frequencies = torch.lerp(frequencies / rope.factor, frequencies, ramp)
        frequencies = to_device(scaled_frequencies.numpy(), device)
    angles = to_device(packed.positions, device)[:, None, None].float() * frequencies
    cos = (angles.cos() * rope.attention_factor).to(dtype)
    sin = (angles.sin() * rope.attention_factor).to(dtype)
    return cos, sin


def _compute_ramp(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """Return each frequency's interpolation weight, from 0 (fully scaled) to 1 (not scaled)."""
    low, high = rope.ramp_rotations
    if rope.kind == "llama3":
        rotations = rope.original_context * frequencies / (2 * math.pi)
        return ((rotations - low) / (high - low)).clamp(0, 1)
    if rope.kind == "yarn":
        pair_count = len(frequencies)

        def find_pair_index(rotation_count: float) -> float:
            inverse_frequency = rope.original_context / (2 * math.pi * rotation_count)
            return pair_count * math.log(inverse_frequency, rope.theta)

        first = max(math.floor(find_pair_index(high)), 0)
        last = min(math.ceil(find_pair_index(low)), 2 * pair_count - 1)
        return 1 - ((torch.arange(pair_count) - first) / ((last - first) or 0.001)).clamp(0, 1)
    return torch.zeros_like(frequencies)


def apply_rotation(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first `2 × pairs` channels of `x` (tokens, heads, head_dim)."""
    pair_count = cos.shape[-1]
    first = x[..., :pair_count]
    second = x[..., pair_count : 2 * pair_count]
    unrotated = x[..., 2 * pair_count :]
    parts = [first * cos - second * sin, second * cos + first * sin]
    if unrotated.shape[-1]:
        parts.append(unrotated)
    return torch.cat(parts, dim=-1)
