"""Converts a weight once to a layout for matmuls with few rows, which are memory-bound."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from model.layers.quantization import FP8, WeightQuantizer
from model.ops import matmul, matmul_8bit, private_torch

# Computes `x Wᵀ` for a fixed W.
PrepackedMatmul = Callable[[Tensor], Tensor]
# With fewer rows, `matmul.compute_output` would dequantize the weight and not round the input.
_MIN_FP8_ROWS = 32
_HAS_FBGEMM_FLOAT16 = private_torch.has_fbgemm_float16()
_HAS_AVX512_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


def prepack_weight(weight: Tensor, reorders: bool = True) -> PrepackedMatmul:
    """Return a function for `x Wᵀ`, without autograd. With `reorders` it may copy `weight`."""
    weight = weight.detach()
    if not reorders:
        return partial(functional.linear, weight=weight)
    if matmul.HAS_ONEDNN and weight.is_cpu:
        weight = weight.contiguous()
        if weight.dtype == torch.float32 and _HAS_FBGEMM_FLOAT16 and _fits_float16(weight):
            # This halves the bytes to read. Inputs and accumulation stay in float32.
            return private_torch.prepack_fbgemm_float16(weight)
        if weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and _HAS_AVX512_BF16):
            weight = private_torch.reorder_onednn_weight(weight, batch_size=16)
    return partial(matmul.linear, weight=weight)


def prepack_quantized_weight(
    parts: Sequence[Tensor], quantizer: WeightQuantizer
) -> PrepackedMatmul:
    """Return a function for `x Wᵀ` in which no row of the result depends on the other rows."""
    if uses_fp8_kernel(parts, quantizer):
        return partial(_multiply_padded, parts=parts, quantizer=quantizer)
    # The int8 kernel selects outlier channels from all rows.
    quantizer = replace(quantizer, round_activations=False)
    return partial(matmul.compute_output, parts=parts, quantizer=quantizer)


def uses_fp8_kernel(parts: Sequence[Tensor], quantizer: WeightQuantizer) -> bool:
    """Return whether decoding multiplies by these codes without dequantizing them."""
    rows = parts[0].new_empty(_MIN_FP8_ROWS, 0)
    return isinstance(quantizer, FP8) and matmul_8bit.is_supported(rows, parts, quantizer)


def _multiply_padded(x: Tensor, parts: Sequence[Tensor], quantizer: WeightQuantizer) -> Tensor:
    row_count = x.shape[0]
    if row_count < _MIN_FP8_ROWS:
        x = functional.pad(x, (0, 0, 0, _MIN_FP8_ROWS - row_count))
    return matmul.compute_output(x, parts, quantizer)[:row_count]


def _fits_float16(weight: Tensor) -> bool:
    """Return whether rounding to float16 loses only bits that a float32 sum would drop.

    That is normally true of weights that were stored in 16 bits.
    """
    return all(
        chunk.half().float().sub_(chunk).norm() <= 2**-23 * chunk.norm()
        for chunk in weight.view(-1).split(2**18)
    )
