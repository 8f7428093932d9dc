"""Deterministic random initialization of weights.

Each weight is generated unsharded from its name and the seed, so its values do not depend on the
rank that reads it, the world size or the thread count.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from model.formats.lazy_tensors import LazyTensor, Tensors

# A generator is single-threaded, so a large weight uses one per chunk of this many elements.
# Changing the value changes the weights that a seed produces.
_CHUNK_SIZE = 2**20
_NORMAL_STD = 0.02


def initialize_weights(
    shapes: dict[str, tuple[int, ...]], seed: int, norm_offset: float = 0
) -> Tensors:
    """Return a lazy float32 tensor for each entry of `shapes`.

    LoRA A is uniform in ±1/sqrt(in_features). LoRA B and biases are zero, norm weights are
    `1 - norm_offset`, and other matrices are normal with a standard deviation of 0.02.
    """
    return {
        name: LazyTensor(
            shape, torch.float32, partial(_generate_weight, name, shape, seed, norm_offset)
        )
        for name, shape in shapes.items()
    }


def derive_seed(*parts: object) -> int:
    """Return a 56-bit seed that depends only on `repr(parts)`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def _create_generator(*seed_parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*seed_parts))


def _generate_weight(name: str, shape: tuple[int, ...], seed: int, norm_offset: float) -> Tensor:
    if name.endswith(".lora_B.weight"):
        return torch.zeros(shape)
    if name.endswith(".lora_A.weight"):
        bound = shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=_create_generator(seed, name))
    if len(shape) == 1:
        return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0 - norm_offset)
    return _generate_normal_weight(name, shape, seed)


def _generate_normal_weight(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    def fill_chunk(chunk: Tensor, generator: torch.Generator) -> None:
        chunk.normal_(0, _NORMAL_STD, generator=generator)

    weight = torch.empty(shape)
    chunks = weight.view(-1).split(_CHUNK_SIZE)
    generators = [_create_generator(seed, name)]
    generators += [_create_generator(seed, name, index) for index in range(1, len(chunks))]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # Consuming the results propagates any exception.
        list(pool.map(fill_chunk, chunks, generators))
    return weight
