"""Matmuls with a frozen 8-bit weight, in which the other operand is also rounded to 8 bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model.layers.linear import stack_weights
from model.layers.quantization import UINT8_ZERO_POINT, Int8, quantize_rows
from model.ops import private_torch
from model.ops.weights import make_dependent

# Matrices (rows, rank) and (rank, columns), whose product is added to the result.
LowRankUpdate = tuple[Tensor, Tensor] | None
# A few activation channels of a trained model are so large that int8 would round the others to
# zero. This many are multiplied separately, unrounded (Dettmers et al., LLM.int8(), 2022).
_MAX_OUTLIER_CHANNELS = 32
_HAS_VNNI = torch.cpu.get_capabilities().get("avx512_vnni", False)
_HAS_AVX2_KERNEL = (
    torch.cpu.get_capabilities().get("avx2", False) and private_torch.has_onednn_quantized_linear()
)


def is_supported(x: Tensor, parts: Sequence[Tensor], quantizer: Int8) -> bool:
    """Return whether rounding `x` is allowed, and a fast kernel exists for these shapes."""
    return (
        quantizer.round_activations
        and sum(len(part) for part in parts) % 16 == 0
        and quantizer.in_features % 16 == 0
        and _has_fast_kernel(quantizer.code_dtype, x.device)
        and len(x) > 16
    )


def _has_fast_kernel(code_dtype: torch.dtype, device: torch.device) -> bool:
    if device.type == "cuda":
        min_capability = (8, 0) if code_dtype == torch.int8 else (8, 9)
        return torch.cuda.get_device_capability(device) >= min_capability
    # The AVX2 kernel packs the weight for each shape, which the compiler cannot trace.
    has_kernel = _HAS_VNNI or (_HAS_AVX2_KERNEL and not torch.compiler.is_compiling())
    return code_dtype == torch.int8 and has_kernel


def compute_output(
    x: Tensor, parts: Sequence[Tensor], quantizer: Int8, update: LowRankUpdate
) -> Tensor:
    """Return `x Wᵀ` plus `update`."""
    codes, scales = _stack_codes(parts, quantizer, None)
    codes = codes.view(quantizer.code_dtype)
    if quantizer.code_dtype != torch.int8:  # The exponent of fp8 covers the outliers.
        return _multiply_fp8(x, None, codes, scales, update)
    outlier_count = min(_MAX_OUTLIER_CHANNELS, x.shape[1] // 16)
    outliers = torch.maximum(x.amax(0), -x.amin(0)).topk(outlier_count).indices
    inlier_mask = scales.new_ones(x.shape[1]).index_fill_(0, outliers, 0)
    left, right = x[:, outliers], (codes[:, outliers].T * scales).to(x.dtype)
    if update:
        left, right = torch.cat([update[0], left], 1), torch.cat([update[1], right])
    return add_update(_multiply_int8(x, inlier_mask, codes, scales), (left, right))


def compute_input_gradient(
    grad: Tensor, parts: Sequence[Tensor], quantizer: Int8, update: LowRankUpdate
) -> Tensor:
    """Return `grad W` plus `update`."""
    codes, scales = _stack_codes(parts, quantizer, grad)
    # CUDA's 8-bit matmuls need a contiguous reduction dimension.
    codes = (codes.T.contiguous() if grad.is_cuda else codes.T).view(quantizer.code_dtype)
    # The weight's scales vary along the reduction dimension, so they are applied before rounding.
    if quantizer.code_dtype != torch.int8:
        return _multiply_fp8(grad, scales, codes, None, update)
    return add_update(_multiply_int8(grad, scales, codes, None), update)


def add_update(output: Tensor, update: LowRankUpdate) -> Tensor:
    """Add `update` to `output` in place."""
    return output.addmm_(*update) if update else output


def _stack_codes(
    parts: Sequence[Tensor], quantizer: Int8, dependency: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the codes as uint8, and the scales, (out_features,). See `make_dependent`."""
    pairs = [quantizer.split_stored(part) for part in parts]
    codes = stack_weights([make_dependent(codes, dependency) for codes, _ in pairs])
    return codes, stack_weights([scales[:, 0] for _, scales in pairs]).contiguous()


def _remove_row_padding(codes: Tensor) -> Tensor:
    """Return `codes` in a layout that the device accepts. oneDNN allows no padding between rows."""
    if not codes.is_cpu:
        return codes
    return codes.contiguous() if codes.stride(1) == 1 else codes.T.contiguous().T


def _multiply_int8(
    x: Tensor, input_scales: Tensor | None, codes: Tensor, output_scales: Tensor | None
) -> Tensor:
    """Return `((x × input_scales) codesᵀ) × output_scales` in the dtype of `x`."""
    if x.is_cpu and not _HAS_VNNI:
        # Without VNNI, torch's int8 matmul is an unoptimized loop, so use oneDNN's AVX2 kernel.
        x_codes, row_scales = quantize_rows(x, torch.uint8, input_scales)
        if output_scales is None:
            output_scales = torch.ones(len(codes))
        product = private_torch.run_onednn_quantized_linear(
            x_codes, UINT8_ZERO_POINT, codes, output_scales
        )
        return product.mul_(row_scales).to(x.dtype)
    x_codes, row_scales = quantize_rows(x, codes.dtype, input_scales)
    product = private_torch.multiply_int8(x_codes, _remove_row_padding(codes).T)
    return _apply_scales(product, row_scales, output_scales, x.dtype)


def _multiply_fp8(
    x: Tensor,
    input_scales: Tensor | None,
    codes: Tensor,
    output_scales: Tensor | None,
    update: LowRankUpdate,
) -> Tensor:
    """Return `((x × input_scales) codesᵀ) × output_scales + update` in the dtype of `x`.

    The kernel without scales is the fastest. The update is added to its unscaled product, so that
    compiled code applies the scales in the kernel that reads the result.
    """
    x_codes, row_scales = quantize_rows(x, codes.dtype, input_scales)
    left = right = None
    if update:
        left = (update[0] / row_scales).bfloat16()
        right = (update[1] if output_scales is None else update[1] / output_scales).bfloat16()
    multiply = _opaque_fp8_matmul if torch.compiler.is_compiling() else _multiply_fp8_codes
    product = multiply(x_codes, _remove_row_padding(codes), left, right)
    return _apply_scales(product, row_scales, output_scales, x.dtype)


def _multiply_fp8_codes(
    x_codes: Tensor, codes: Tensor, left: Tensor | None, right: Tensor | None
) -> Tensor:
    product = private_torch.multiply_fp8(x_codes, codes.T)
    return product if left is None or right is None else product.addmm_(left, right)


# The compiler would replace the accumulation in place by two more passes over the output.
_opaque_fp8_matmul = torch.library.custom_op(
    "finetune::fp8_matmul", _multiply_fp8_codes, mutates_args=()
)
_opaque_fp8_matmul.register_fake(
    lambda x, codes, *_: x.new_empty(x.shape[0], codes.shape[0], dtype=torch.bfloat16)
)


def _apply_scales(
    product: Tensor, row_scales: Tensor, column_scales: Tensor | None, dtype: torch.dtype
) -> Tensor:
    scaled = product * row_scales
    return (scaled if column_scales is None else scaled.mul_(column_scales)).to(dtype)
