"""The two matmuls with a stored weight, `x Wᵀ` and `g W`, each by the fastest available kernel.

W is given as `parts`, which store its rows in the format of a `WeightQuantizer`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from model.layers.linear import stack_weights
from model.layers.quantization import Int8, WeightQuantizer
from model.ops import matmul_8bit, private_torch
from model.ops.matmul_8bit import LowRankUpdate, add_update
from model.ops.weights import materialize_weight

_CPU_CAPABILITIES = torch.cpu.get_capabilities()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and _CPU_CAPABILITIES.get("avx2", False)
# For float32 torch calls MKL, which does not use AVX-512 on AMD CPUs and is slow for an output as
# wide as a vocabulary.
_ONEDNN_MIN_OUT_FEATURES = 0 if _CPU_CAPABILITIES.get("avx512_f", False) else 2**14
# A CPU dequantizes a weight in chunks of this many elements, which stay in its cache.
_CHUNK_ELEMENTS = 2**22


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x Wᵀ`. The result may not be differentiable, so call it outside autograd."""
    is_large = min(x.shape) > 16 and len(weight) >= _ONEDNN_MIN_OUT_FEATURES
    if weight.is_mkldnn or (HAS_ONEDNN and is_large and x.is_cpu and x.dtype == torch.float32):
        return private_torch.run_onednn_linear(x, weight)
    return torch.mm(x, weight.T)


def compute_output(
    x: Tensor, parts: Sequence[Tensor], quantizer: WeightQuantizer, update: LowRankUpdate = None
) -> Tensor:
    """Return `x Wᵀ` plus `update`."""
    if isinstance(quantizer, Int8) and matmul_8bit.is_supported(x, parts, quantizer):
        return matmul_8bit.compute_output(x, parts, quantizer, update)
    chunk_rows = _choose_chunk_rows(x, parts, quantizer)
    if chunk_rows is None:
        return _multiply_and_add(x, materialize_weight(parts, quantizer, x.dtype), update)
    stored = stack_weights(parts)
    output = x.new_empty(len(x), len(stored))
    for chunk, columns in zip(stored.split(chunk_rows), output.split(chunk_rows, 1), strict=True):
        torch.mm(x, quantizer.dequantize(chunk, x.dtype).T, out=columns)
    return add_update(output, update)


def compute_input_gradient(
    grad: Tensor, parts: Sequence[Tensor], quantizer: WeightQuantizer, update: LowRankUpdate = None
) -> Tensor:
    """Return `grad W` plus `update`."""
    if isinstance(quantizer, Int8) and matmul_8bit.is_supported(grad, parts, quantizer):
        return matmul_8bit.compute_input_gradient(grad, parts, quantizer, update)
    chunk_rows = _choose_chunk_rows(grad, parts, quantizer)
    if chunk_rows is None:
        weight = materialize_weight(parts, quantizer, grad.dtype, dependency=grad)
        return _multiply_and_add(grad, weight.T, update)
    stored = stack_weights(parts)
    grad_input = grad.new_zeros(len(grad), quantizer.in_features)
    for chunk, columns in zip(stored.split(chunk_rows), grad.split(chunk_rows, 1), strict=True):
        grad_input.addmm_(columns, quantizer.dequantize(chunk, grad.dtype))
    return add_update(grad_input, update)


def _choose_chunk_rows(
    x: Tensor, parts: Sequence[Tensor], quantizer: WeightQuantizer
) -> int | None:
    """Return the number of weight rows to dequantize at a time, or None for all of them."""
    # In a 16-bit dtype, accumulating over chunks would round once per chunk.
    if not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return None
    if parts[0].dtype == x.dtype:
        return None
    chunk_rows = max(_CHUNK_ELEMENTS // quantizer.in_features, 256)
    return chunk_rows if sum(len(part) for part in parts) > chunk_rows else None


def _multiply_and_add(x: Tensor, weight: Tensor, update: LowRankUpdate) -> Tensor:
    multiply = _opaque_matmul if torch.compiler.is_compiling() else _multiply_in_place
    return multiply(x, weight, *update or (None, None))


def _multiply_in_place(
    x: Tensor, weight: Tensor, low_rank: Tensor | None, factor: Tensor | None
) -> Tensor:
    if low_rank is None or factor is None:
        return linear(x, weight)
    if x.is_cuda:
        # The large matmul reads the small one's result as it computes, saving a memory pass.
        return torch.mm(low_rank, factor).addmm_(x, weight.T)
    return linear(x, weight).addmm_(low_rank, factor)


# The compiler would replace the accumulation in place by two more passes over the output.
_opaque_matmul = torch.library.custom_op("finetune::matmul", _multiply_in_place, mutates_args=())
_opaque_matmul.register_fake(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
