"""A group of linear layers, with their adapters, as one autograd function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model.layers.linear import LinearGroup, stack_weights
from model.layers.quantization import WeightQuantizer
from model.ops import matmul
from model.ops.weights import make_dependent, materialize_weight


class _AdapterLayout(NamedTuple):
    output_columns: slice  # in the group's concatenated output
    rank_columns: slice  # in the group's concatenated low-rank activations
    scaling: float
    masked: bool


class _ProjectionSpec(NamedTuple):
    """The arguments of a projection that receive no gradient."""

    quantizer: WeightQuantizer
    fused_weight: Tensor | None
    adapters: Sequence[_AdapterLayout]

    def get_parts(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the fewest tensors that store the rows of `weights`."""
        return weights if self.fused_weight is None else [self.fused_weight]


def project(x: Tensor, dropped_x: Tensor | None, group: LinearGroup, adapted: bool) -> Tensor:
    """Return the concatenated outputs of `group` for `x` (tokens, in_features).

    The adapters read `dropped_x` instead of `x`, unless it is None.
    """
    linears = group.linears
    adapted_linears = [linear for linear in linears if linear.lora and adapted]
    adapters = _build_adapter_layouts(group) if adapted else []
    spec = _ProjectionSpec(linears[0].quantizer, group.fused_weight, adapters)
    a_weights = [linear.lora_A.weight for linear in adapted_linears]
    b_weights = [linear.lora_B.weight for linear in adapted_linears]
    if not any(adapter.masked for adapter in adapters):
        output = _Projection.apply(x, dropped_x, spec, *group.weights, *a_weights, *b_weights)
    elif dropped_x is None:
        output = _MaskedProjection.apply(x, True, spec, *group.weights, *a_weights, *b_weights)
    else:
        base_spec = _ProjectionSpec(spec.quantizer, spec.fused_weight, [])
        output = _Projection.apply(x, None, base_spec, *group.weights)
        output = output + _MaskedProjection.apply(
            dropped_x, False, spec, *group.weights, *a_weights, *b_weights
        )
    biases = tuple(linear.bias for linear in linears if linear.bias is not None)
    if not biases:
        return output
    bias = torch.cat(biases).to(output.dtype)
    return output + bias if torch.compiler.is_compiling() else output.add_(bias)


def _build_adapter_layouts(group: LinearGroup) -> list[_AdapterLayout]:
    layouts = []
    output_start = rank_start = 0
    for linear in group.linears:
        if lora := linear.lora:
            output_columns = slice(output_start, output_start + linear.out_features)
            rank_columns = slice(rank_start, rank_start + lora.rank)
            layouts.append(
                _AdapterLayout(output_columns, rank_columns, lora.scaling, linear.masked)
            )
            rank_start += lora.rank
        output_start += linear.out_features
    return layouts


def _split_parameters(
    parameters: Sequence[Tensor], adapter_count: int
) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
    """Return the base weights, the LoRA A weights and the LoRA B weights."""
    a_start = len(parameters) - 2 * adapter_count
    b_start = a_start + adapter_count
    return parameters[:a_start], parameters[a_start:b_start], parameters[b_start:]


def _fuse_adapters(
    adapters: Sequence[_AdapterLayout],
    a_weights: Sequence[Tensor],
    b_weights: Sequence[Tensor],
    out_features: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return one pair (A, scaling × B), so that one pass over the activations serves all."""
    fused_a = stack_weights(a_weights).to(dtype)
    if len(adapters) == 1 and len(b_weights[0]) == out_features:
        return fused_a, (b_weights[0] * adapters[0].scaling).to(dtype)
    fused_b = fused_a.new_zeros(out_features, len(fused_a))
    for adapter, lora_b in zip(adapters, b_weights, strict=True):
        fused_b[adapter.output_columns, adapter.rank_columns] = lora_b * adapter.scaling
    return fused_a, fused_b


class _Projection(torch.autograd.Function):
    """Saves the base parameters and never a stacked copy of them, which FSDP could not free."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped_x: Tensor | None, spec: _ProjectionSpec, *parameters: Tensor
    ) -> Tensor:
        weights, a_weights, b_weights = _split_parameters(parameters, len(spec.adapters))
        adapter_input = low_rank = fused_a = fused_b = update = None
        if spec.adapters:
            out_features = sum(len(weight) for weight in weights)
            fused_a, fused_b = _fuse_adapters(
                spec.adapters, a_weights, b_weights, out_features, x.dtype
            )
            adapter_input = x if dropped_x is None else dropped_x
            low_rank = adapter_input @ fused_a.T
            update = (low_rank, fused_b.T)
        ctx.spec = spec
        ctx.has_dropout = dropped_x is not None
        saved_x = x if any(ctx.needs_input_grad[3 : 3 + len(weights)]) else None
        ctx.save_for_backward(saved_x, adapter_input, low_rank, fused_a, fused_b, *weights)
        output = matmul.compute_output(x, spec.get_parts(weights), spec.quantizer, update)
        # torch 2.11 traces a zero gradient for an output that an in-place operation returned.
        return output.view_as(output) if torch.compiler.is_compiling() else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, adapter_input, low_rank, fused_a, fused_b, *weights = ctx.saved_tensors
        spec = ctx.spec
        adapters = spec.adapters
        grads: list[Tensor | None] = [None] * len(weights)
        if x is not None:
            grads = list((grad.T @ x).split([len(weight) for weight in weights]))
        grad_x = grad_dropped_x = update = None
        if adapters:
            grad_low_rank = grad @ fused_b
            grad_a = grad_low_rank.T @ adapter_input
            grad_b = (grad.T @ low_rank).mul_(adapters[0].scaling)
            grads += [grad_a[adapter.rank_columns] for adapter in adapters]
            grads += [grad_b[adapter.output_columns, adapter.rank_columns] for adapter in adapters]
            if not ctx.has_dropout:
                update = (grad_low_rank, fused_a)
            elif ctx.needs_input_grad[1]:
                grad_dropped_x = grad_low_rank @ fused_a
        if ctx.needs_input_grad[0]:
            parts = spec.get_parts(weights)
            grad_x = matmul.compute_input_gradient(grad, parts, spec.quantizer, update)
        return grad_x, grad_dropped_x, None, *grads


def _materialize_masked_update(
    spec: _ProjectionSpec,
    parameters: Sequence[Tensor],
    dtype: torch.dtype,
    dependency: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the base weight W and `scaling × M ⊙ B A`, each (out_features, in_features).

    For `dependency`, see `make_dependent`.
    """
    weights, a_weights, b_weights = _split_parameters(parameters, len(spec.adapters))
    weight = materialize_weight(spec.get_parts(weights), spec.quantizer, dtype, dependency)
    weight = make_dependent(weight, dependency)
    update = make_dependent(torch.zeros_like(weight), dependency)
    for adapter, lora_a, lora_b in zip(spec.adapters, a_weights, b_weights, strict=True):
        rows = update[adapter.output_columns]
        lora_a = make_dependent(lora_a, dependency)
        rows.addmm_(lora_b.to(dtype), lora_a.to(dtype), alpha=adapter.scaling)
        if adapter.masked:
            rows.masked_fill_(weight[adapter.output_columns] == 0, 0)
    return weight, update


class _MaskedProjection(torch.autograd.Function):
    """A masked update is not low-rank, so each direction materializes it and none saves it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, includes_base: bool, spec: _ProjectionSpec, *parameters: Tensor
    ) -> Tensor:
        ctx.includes_base = includes_base
        ctx.spec = spec
        ctx.save_for_backward(x, *parameters)
        weight, update = _materialize_masked_update(spec, parameters, x.dtype)
        # The sum is rounded as in the merged model, so the loss is that of the saved weights.
        return x @ (update.add_(weight) if includes_base else update).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors
        adapters = ctx.spec.adapters
        weight, update = _materialize_masked_update(ctx.spec, parameters, x.dtype, grad)
        weights, a_weights, b_weights = _split_parameters(parameters, len(adapters))
        a_grads = []
        b_grads = []
        for adapter, lora_a, lora_b in zip(adapters, a_weights, b_weights, strict=True):
            grad_update = grad[:, adapter.output_columns].T @ x
            if adapter.masked:
                grad_update.masked_fill_(weight[adapter.output_columns] == 0, 0)
            a_grads.append((lora_b.to(x.dtype).T @ grad_update).mul_(adapter.scaling))
            b_grads.append((grad_update @ lora_a.to(x.dtype).T).mul_(adapter.scaling))
        grad_x = grad @ (update.add_(weight) if ctx.includes_base else update)
        return grad_x, None, None, *[None] * len(weights), *a_grads, *b_grads
