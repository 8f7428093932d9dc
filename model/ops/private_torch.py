"""All calls to private or undocumented torch APIs. Review them at each torch upgrade.

None has an equivalent public API in all supported versions, which start at torch 2.11.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Compilation. Accessing `torch._dynamo` imports it, which is slow, so only functions do that.


def mark_dynamic(tensor: Tensor, dimensions: Sequence[int] = (0,)) -> None:
    """Let the compiler treat these dimensions of `tensor` as dynamic."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def compile_graph(backend: str, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a graph that `torch.compile` has traced, with the backend of that name."""
    if backend == "inductor":
        # The registered backend starts Triton's worker processes even for a CPU, which takes 1 GB.
        from torch._inductor.compile_fx import compile_fx

        return cast(Callable[..., Any], compile_fx(graph, inputs))
    return torch._dynamo.lookup_backend(backend)(graph, inputs)


def configure_compiler(min_recompile_limit: int) -> None:
    """Set the compiler's options for this process."""
    from torch._inductor import config as inductor_config

    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, min_recompile_limit)
    # All blocks share their compiled code, so its guards must tell sharded blocks apart too.
    config.skip_fsdp_guards = False
    # Otherwise timing decides the order of reductions, and a resumed run would differ.
    inductor_config.deterministic = True


def get_compiler_error_type() -> type[Exception]:
    """Return the base class of the errors that a failing compiler backend raises."""
    return torch._dynamo.exc.ShortenTraceback


# Lists of tensors, with one call for all of them.


def copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` to its destination."""
    torch._foreach_copy_(destinations, sources)


def unflatten_tensors(flat: Tensor, templates: list[Tensor]) -> Sequence[Tensor]:
    """Return consecutive views of `flat`, in the shapes of `templates`."""
    return torch._utils._unflatten_dense_tensors(flat, templates)


# Attention and gradients.


def run_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    window: int | None,
) -> Tensor:
    """Run causal variable-length FlashAttention on CUDA, with autograd.

    This is the operator under `varlen_attn`. It accepts grouped heads and windows from torch 2.11
    on, whereas the wrapper's arguments for them differ between versions. If a sequence has fewer
    queries than keys, the causal mask and the window are aligned at its end.
    """
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        query_offsets,
        key_offsets,
        max_query_length,
        max_key_length,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        window_size_left=-1 if window is None else window - 1,
        window_size_right=0,
    )
    return output


def run_flash_decoding(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_lengths: Tensor,
    max_key_length: int,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp (n_heads, queries), for one query per sequence.

    Query i attends to the `key_lengths[i]` keys from `key_offsets[i]` on. These ranges may overlap
    and be in any order, because with `seqused_k` the kernel reads only a sequence's first offset.
    Without a window it computes a group's heads together, and divides long ranges among blocks.
    """
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        query_offsets,
        key_offsets,
        1,
        max_key_length,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        seqused_k=key_lengths,
    )
    return output, logsumexp.reshape(query.shape[1], len(query))


def run_cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `scaled_dot_product_attention` with an additive `mask`, and the log-sum-exp."""
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask)


def compute_softmax_gradient(grad_output: Tensor, probabilities: Tensor) -> Tensor:
    """Return the gradient of the input of a softmax over the last dimension."""
    return torch._softmax_backward_data(grad_output, probabilities, -1, probabilities.dtype)


def compute_silu_into(output: Tensor, x: Tensor) -> Tensor:
    """Write `silu(x)` to `output`, and return `output`."""
    return torch.ops.aten.silu.out(x, out=output)


def apply_silu_gradient_in_place(grad: Tensor, x: Tensor) -> None:
    """Multiply `grad` by the derivative of SiLU at `x`."""
    torch.ops.aten.silu_backward.grad_input(grad, x, grad_input=grad)


# 8-bit matmuls.


def multiply_int8(left: Tensor, right: Tensor) -> Tensor:
    """Return the int32 product of two int8 matrices."""
    return torch._int_mm(left, right)


def multiply_fp8(left: Tensor, right: Tensor) -> Tensor:
    """Return the bfloat16 product of two fp8 matrices.

    `functional.scaled_mm` is not a wrapper of this operator: it calls `_scaled_mm_v2`.
    """
    one = torch.ones((), device=left.device)
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16)


def has_onednn_quantized_linear() -> bool:
    """Return whether this build supports `run_onednn_quantized_linear`."""
    return hasattr(torch.ops.onednn, "qlinear_pointwise")


def run_onednn_quantized_linear(
    x: Tensor, zero_point: int, codes: Tensor, scales: Tensor
) -> Tensor:
    """Return `(x − zero_point) codesᵀ × scales` in float32, for uint8 `x` and int8 `codes`."""
    weight = torch.ops.onednn.qlinear_prepack(codes.contiguous(), list(x.shape))
    zeros = torch.zeros(len(codes), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, zero_point, weight, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


# Floating-point matmuls on a CPU.


def run_onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x Wᵀ`. `weight` is dense, or a result of `reorder_onednn_weight`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def reorder_onednn_weight(weight: Tensor, batch_size: int) -> Tensor:
    """Return `weight` in oneDNN's blocked layout for inputs of about `batch_size` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, batch_size)


def has_fbgemm_float16() -> bool:
    """Return whether this build supports `prepack_fbgemm_float16`."""
    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    return has_fbgemm and hasattr(torch.ops.quantized, "linear_prepack_fp16")


def prepack_fbgemm_float16(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function for `x Wᵀ` that stores W in float16 and computes in float32."""
    packed_weight: Any = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed_weight)


# The optimizer and FSDP.


def run_fused_adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    exp_avg: list[Tensor],
    exp_avg_sq: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float,
    gradient_divisor: Tensor,
    is_skipped: Tensor,
) -> None:
    """Update `parameters` in place with the kernel behind `torch.optim.AdamW(fused=True)`.

    That class imports the compiler, which takes over a second, and would need another pass over
    the gradients to clip them. `gradient_divisor` and `is_skipped` are scalars on any device.
    """
    device = gradients[0].device
    torch._fused_adamw_(
        parameters,
        gradients,
        exp_avg,
        exp_avg_sq,
        [],
        [torch.full((), float(step), device=device)] * len(parameters),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
        grad_scale=gradient_divisor.to(device, torch.float32),
        found_inf=is_skipped.to(device, torch.float32),
    )


def set_allocator_settings(settings: str) -> None:
    """Apply a value of `PYTORCH_ALLOC_CONF` at run time. It first resets `max_split_size_mb`."""
    torch._C._accelerator_setAllocatorSettings(settings)


def enable_async_unshard(fsdp_module: Any) -> None:
    """Make FSDP's all-gathers asynchronous without CUDA streams."""
    fsdp_module._set_unshard_async_op(True)


class _FrozenIntegers(TorchFunctionMode):
    """Makes `requires_grad_` a no-op on an integer tensor, where it would raise."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **kwargs or {})


def _init_uncast_dtypes(parameter: Any, policy: Any) -> None:
    type(parameter).init_dtype_attrs(parameter, replace(policy, param_dtype=None))


def fully_shard_with_integers(module: torch.nn.Module, **options: Any) -> Any:
    """Call `fully_shard` so that integer parameters (quantized weights) are gathered uncast.

    A module with mixed dtypes is all-gathered as bytes. torch 2.11 needs two workarounds: it
    creates every shard with `requires_grad=True`, and it casts every parameter to `param_dtype`.
    """
    from torch.distributed.fsdp import fully_shard

    if torch.__version__ >= "2.13":
        return fully_shard(module, **options)
    with _FrozenIntegers():
        fsdp_module = fully_shard(module, **options)
    group: Any = fsdp_module._get_fsdp_state()._fsdp_param_group
    for parameter in group.fsdp_params if group else ():
        if not parameter.sharded_param.is_floating_point():
            parameter.init_dtype_attrs = partial(_init_uncast_dtypes, parameter)
    return fsdp_module
