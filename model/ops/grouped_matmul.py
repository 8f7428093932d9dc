"""Matmuls in which each range of rows has its own matrix. They are not differentiable.

`end_offsets` (groups,) is int32 and holds the end of each range. The last one is the row count.
"""

import torch
from torch import Tensor
from torch.nn import functional

# `grouped_mm` requires each row of an operand to start at a multiple of this many bytes.
ALIGNMENT_BYTES = 16
# The limits of torch's CUTLASS kernel. Outside them, `grouped_mm` loops over groups on the host.
_KERNEL_CAPABILITIES = (9, 10)
_KERNEL_MAX_GROUPS = 1023


def is_capturable(
    device: torch.device, dtype: torch.dtype, group_count: int, widths: tuple[int, ...]
) -> bool:
    """Return whether matmuls of these `widths` run on a GPU without waiting for it."""
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device)[0] in _KERNEL_CAPABILITIES
        and _is_supported(dtype, group_count, widths)
    )


def multiply(x: Tensor, weight: Tensor, end_offsets: Tensor, transpose: bool = False) -> Tensor:
    """Return `x W`, or with `transpose` `x Wᵀ`, for each range of rows and its W in `weight`."""
    # The first call of a custom operator imports the compiler, which takes over a second.
    function = _multiply_operator if torch.compiler.is_compiling() else _multiply
    return function(x, weight, end_offsets, transpose)


def compute_weight_gradient(grad: Tensor, x: Tensor, end_offsets: Tensor) -> Tensor:
    """Return `gradᵀ x` for each range of rows, as (groups, out_features, in_features)."""
    function = _contract_rows_operator if torch.compiler.is_compiling() else _contract_rows
    products = function(grad, x, end_offsets)
    # The kernel may leave the product of an empty range uninitialized.
    is_empty = torch.diff(end_offsets, prepend=end_offsets.new_zeros(1)) == 0
    return products.masked_fill_(is_empty[:, None, None], 0)


def _is_supported(dtype: torch.dtype, group_count: int, widths: tuple[int, ...]) -> bool:
    is_aligned = all(width * dtype.itemsize % ALIGNMENT_BYTES == 0 for width in widths)
    return is_aligned and dtype.itemsize <= 4 and group_count <= _KERNEL_MAX_GROUPS


def split_rows(x: Tensor, end_offsets: Tensor) -> tuple[Tensor, ...]:
    """Return the ranges of `x`. This waits for the device."""
    return x.tensor_split(end_offsets[:-1].tolist())


def _multiply(x: Tensor, weight: Tensor, end_offsets: Tensor, transpose: bool) -> Tensor:
    weight = weight.contiguous()
    if weight.is_cuda and weight.data_ptr() % ALIGNMENT_BYTES:  # a view of a flat buffer
        weight = weight.clone()
    if transpose:
        weight = weight.mT
    if len(x) and _is_supported(x.dtype, len(weight), weight.shape[1:]):
        return functional.grouped_mm(x.contiguous(), weight, offs=end_offsets)
    pairs = zip(split_rows(x, end_offsets), weight, strict=True)
    return torch.cat([rows @ matrix for rows, matrix in pairs])


def _contract_rows(left: Tensor, right: Tensor, end_offsets: Tensor) -> Tensor:
    if len(left) and _is_supported(left.dtype, len(end_offsets), (left.shape[1], right.shape[1])):
        # With row-major operands, the length of a range needs no alignment.
        return functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=end_offsets)
    pairs = zip(split_rows(left, end_offsets), split_rows(right, end_offsets), strict=True)
    return torch.stack([left_rows.T @ right_rows for left_rows, right_rows in pairs])


# The compiler sees opaque operators: torch 2.11 traces `grouped_mm` only in bfloat16, and the
# choice of a kernel would add guards on the row count.
_multiply_operator = torch.library.custom_op("finetune::grouped_mm", _multiply, mutates_args=())
_contract_rows_operator = torch.library.custom_op(
    "finetune::grouped_contract_rows", _contract_rows, mutates_args=()
)


@_multiply_operator.register_fake
def _allocate_product(x: Tensor, weight: Tensor, end_offsets: Tensor, transpose: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1 if transpose else 2])


@_contract_rows_operator.register_fake
def _allocate_contraction(left: Tensor, right: Tensor, end_offsets: Tensor) -> Tensor:
    return left.new_empty(end_offsets.shape[0], left.shape[1], right.shape[1])
