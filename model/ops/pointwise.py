"""RMSNorm, SwiGLU and RoPE with custom gradients, for fewer memory passes and saved tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model.ops import private_torch


class RMSNormFunction(torch.autograd.Function):
    """`reference.apply_rms_norm` for `x` (tokens, dim)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x_float = x.to(torch.float32, copy=True)
        norm = torch.linalg.vector_norm(x_float, dim=1, keepdim=True)
        inverse_rms = norm.square_().div_(x.shape[1]).add_(eps).rsqrt_()
        normalized = x_float.mul_(inverse_rms).to(x.dtype)
        ctx.save_for_backward(normalized, inverse_rms.to(x.dtype), weight)
        return normalized * weight.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        normalized, inverse_rms, weight = ctx.saved_tensors
        grad_weight = (grad * normalized).sum(0) if ctx.needs_input_grad[1] else None
        grad_normalized = grad * weight.to(grad.dtype)
        dot_product = (grad_normalized * normalized).sum(1, keepdim=True)
        grad_x = grad_normalized.addcmul_(normalized, dot_product, value=-1 / normalized.shape[1])
        return grad_x.mul_(inverse_rms), grad_weight, None


class SwiGLUFunction(torch.autograd.Function):
    """`reference.apply_gate` with SiLU."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=1)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        gate, up = gate_and_up.chunk(2, dim=1)
        grad_gate_and_up = torch.empty_like(gate_and_up)
        grad_gate, grad_up = grad_gate_and_up.chunk(2, dim=1)
        private_torch.compute_silu_into(grad_up, gate).mul_(grad)
        torch.mul(grad, up, out=grad_gate)
        private_torch.apply_silu_gradient_in_place(grad_gate, gate)
        return grad_gate_and_up


def _rotate_into(output: Tensor, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Write the rotation of `x` to `output`. A `direction` of -1 selects the inverse."""
    first, second = x.chunk(2, dim=-1)
    output_first, output_second = output.chunk(2, dim=-1)
    torch.mul(first, cos, out=output_first).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=output_second).addcmul_(first, sin, value=direction)
    return output


class SplitHeadsFunction(torch.autograd.Function):
    """`reference.split_heads` with RoPE in all channels and without QK normalization."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, n_heads: int, n_kv_heads: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        heads = qkv.unflatten(1, (n_heads + 2 * n_kv_heads, -1))
        query, key, value = heads.split([n_heads, n_kv_heads, n_kv_heads], dim=1)
        query = _rotate_into(query.new_empty(query.shape), query, cos, sin, direction=1)
        key = _rotate_into(key.new_empty(key.shape), key, cos, sin, direction=1)
        # A view of the values would keep all of `qkv` alive until the backward pass.
        return query, key, value.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grad_query, grad_key, grad_value = grads
        head_counts = [grad.shape[1] for grad in grads]
        grad_heads = grad_query.new_empty(len(grad_query), sum(head_counts), grad_query.shape[2])
        query_view, key_view, value_view = grad_heads.split(head_counts, dim=1)
        _rotate_into(query_view, grad_query, cos, sin, direction=-1)
        _rotate_into(key_view, grad_key, cos, sin, direction=-1)
        value_view.copy_(grad_value)
        return grad_heads.flatten(1), None, None, None, None
