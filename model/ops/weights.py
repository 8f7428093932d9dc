"""Converts stored weights to the operand of a matmul, such that no converted copy is ever saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model.layers.linear import stack_weights
from model.layers.quantization import WeightQuantizer


def make_dependent(tensor: Tensor, dependency: Tensor | None) -> Tensor:
    """Return the values of `tensor`, as a function of the matrix `dependency` when compiling.

    A backward pass gives its incoming gradient as `dependency`. The compiler could otherwise save
    what both passes derive from a weight, which would keep an unsharded or unquantized copy of
    every weight in memory. The addition fuses into the kernel that converts the weight.
    """
    if dependency is None or not torch.compiler.is_compiling():
        return tensor
    return tensor + (dependency[0, 0] > torch.inf).to(tensor.dtype)


def materialize_weight(
    parts: Sequence[Tensor],
    quantizer: WeightQuantizer,
    dtype: torch.dtype,
    dependency: Tensor | None = None,
) -> Tensor:
    """Return the weight in `dtype` whose rows `parts` store. It copies only if it must.

    For `dependency`, see `make_dependent`.
    """
    if len(parts) == 1 and parts[0].dtype == dtype:
        return parts[0]
    if not torch.compiler.is_compiling():
        return quantizer.dequantize(stack_weights(parts), dtype)
    weights = []
    for part in parts:
        codes, scales = quantizer.split_stored(part)
        weights.append(quantizer.decode_fusably(make_dependent(codes, dependency), scales, dtype))
    return stack_weights(weights)
