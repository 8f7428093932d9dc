"""Counts the bytes and the arithmetic of torch's operators, and stands in for cuDNN."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.simulation.pricing import ATTENTION_FLOPS, FLOPS_BY_ITEM_SIZE, Kernel

# The index of the left operand among the arguments.
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_int_mm": 0}
_MATMULS |= dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm"), 0)
_GATHERS = ("embedding", "index", "index_select", "gather")
_SCATTERS = ("index_copy_", "index_put_", "index_add_", "scatter_", "scatter_add_", "index_fill_")
# These read no value of their first argument.
_OVERWRITES = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones")
# A matmul with a smaller dimension than this is bound by memory.
_MIN_WIDE_DIMENSION = 256
_library = torch.library.Library("aten", "IMPL")


def list_cuda_tensors(tree: Any) -> list[Tensor]:
    """Return the CUDA tensors in the nested containers of `tree`."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


def count_bytes(tensor: Tensor) -> int:
    """Return the size of the distinct elements of `tensor`, which may be broadcast."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def format_shapes(tensors: Sequence[Tensor]) -> str:
    """Describe the three largest of `tensors`, in their order."""
    indices = sorted(range(len(tensors)), key=lambda index: -count_bytes(tensors[index]))[:3]
    return " ".join(
        f"{str(tensors[index].dtype).removeprefix('torch.')}{list(tensors[index].shape)}"
        for index in sorted(indices)
    ).replace(", ", ",")


def estimate_pair_seconds(backend: str, query_width: int, is_backward: bool) -> float:
    """Return attention's time per query-key pair. `query_width` is `n_heads × head_dim`."""
    return (10 if is_backward else 4) * query_width / ATTENTION_FLOPS[backend]


def describe_operator(name: str, arguments: Any, result: Any, launch_count: int) -> Kernel:
    """Describe a call of the operator `name`, in which each tensor is read or written once."""
    inputs, outputs = list_cuda_tensors(arguments), list_cuda_tensors(result)
    read_sizes = [count_bytes(tensor) for tensor in inputs]
    written_bytes = sum(map(count_bytes, outputs))
    category, matmul_seconds, bytes_per_pair = "elementwise", 0.0, 0
    if name in _GATHERS:
        read_sizes[0] = written_bytes
    elif name in _SCATTERS:
        read_sizes[0] = written_bytes = max(read_sizes[1:], default=0)
    elif name in _OVERWRITES and outputs:
        read_sizes = read_sizes[1:]
    elif name.startswith(("_fused_adam", "_foreach")) and name.endswith("_"):
        # These return nothing. AdamW writes all that it reads, and the others their first list.
        written_bytes = sum(map(count_bytes, inputs if "adam" in name else arguments[0][0]))
    elif (left_index := _MATMULS.get(name.removesuffix("_"))) is not None:
        left, right = inputs[left_index : left_index + 2]
        is_thin = min(*left.shape[-2:], right.shape[-1]) < _MIN_WIDE_DIMENSION
        category = "thin matmul" if is_thin else "matmul"
        matmul_seconds = 2 * left.numel() * right.shape[-1] / FLOPS_BY_ITEM_SIZE[left.itemsize]
        if left_index and launch_count > 1:
            written_bytes *= 3  # The addend is first copied to the output.
    elif "attention" in name:
        is_backward = "backward" in name
        query = inputs[is_backward]
        head_count = query.shape[1] if "scaled_dot_product" in name else query.shape[-2]
        backend = "cudnn" if "cudnn" in name else "flash"
        category = "attention"
        matmul_seconds = estimate_pair_seconds(backend, head_count * query.shape[-1], is_backward)
        if arguments[1].get("seqused_k") is not None:  # It reads only the used part of the cache.
            bytes_per_pair = count_bytes(inputs[1][0]) + count_bytes(inputs[2][0])
            del read_sizes[1:3]
    byte_count = sum(read_sizes) + written_bytes
    shapes = format_shapes(inputs or outputs)
    return Kernel(name, shapes, category, byte_count, launch_count, matmul_seconds, bytes_per_pair)


def _allocate_like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _allocate_outputs(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    to_meta = partial(_allocate_like, device="meta")
    arguments, keywords = tree_map_only(Tensor, to_meta, (arguments, keywords))
    torch.zeros(1, device="cuda")  # This counts as the launch.
    result = operator(*arguments, **keywords)
    return tree_map_only(Tensor, partial(_allocate_like, device="cuda"), result)


def replace_cudnn_attention() -> None:
    """Make cuDNN's attention only allocate its outputs, because cuDNN needs a real driver."""
    for name in ("", "_backward"):
        operator = getattr(torch.ops.aten, f"_scaled_dot_product_cudnn_attention{name}").default
        with warnings.catch_warnings(action="ignore"):
            _library.impl(operator, partial(_allocate_outputs, operator), "CUDA")
