"""An `ExpertLinear`, with its adapters and its permutation, as one autograd function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model.layers.expert_linear import ExpertLinear
from model.layers.quantization import WeightQuantizer, round_up
from model.ops import grouped_matmul
from model.ops.dropout import apply_keep_mask, compute_keep_mask
from model.ops.metadata import ForwardMetadata
from model.ops.routing import Routing
from model.ops.weights import make_dependent, materialize_weight


class _ProjectionSpec(NamedTuple):
    """The arguments of a projection that are not tensors."""

    # Whether the input has one row per token. Otherwise the output has.
    reads_tokens: bool
    quantizer: WeightQuantizer
    expert_count: int
    # For each projection of an expert, whether it has an adapter.
    adapter_flags: tuple[bool, ...]
    scaling: float
    dropout: float


def project_tokens(
    x: Tensor, routing: Routing, linear: ExpertLinear, metadata: ForwardMetadata
) -> Tensor:
    """Return the output for each row of `routing`, where `x` is (tokens, in_features)."""
    return _project(x, routing, linear, metadata, reads_tokens=True)


def project_rows(
    x: Tensor, routing: Routing, linear: ExpertLinear, metadata: ForwardMetadata
) -> Tensor:
    """Return the sum of each token's outputs, where `x` is (rows, in_features)."""
    return _project(x, routing, linear, metadata, reads_tokens=False)


def _project(
    x: Tensor, routing: Routing, linear: ExpertLinear, metadata: ForwardMetadata, reads_tokens: bool
) -> Tensor:
    lora = linear.lora if metadata.adapted else None
    spec = _ProjectionSpec(
        reads_tokens,
        linear.quantizer,
        linear.expert_count,
        tuple(name in linear.adapted_projections for name in linear.projections),
        lora.scaling if lora else 0.0,
        linear.dropout,
    )
    lora_a = lora_b = mask_flags = dropout_keys = None
    if lora:
        lora_a, lora_b, mask_flags = linear.lora_A.weight, linear.lora_B.weight, linear.mask_flags
        if metadata.dropout_seed is not None and linear.dropout:
            dropout_keys = routing.compute_dropout_keys(metadata.dropout_seed, linear.dropout_salt)
    stacked = [linear.weight, lora_a, lora_b, mask_flags]
    row_count = routing.token_indices.shape[0]
    if (
        spec.quantizer.is_quantized
        and not torch.is_grad_enabled()
        and 0 < row_count < spec.expert_count
    ):
        # A decoding step uses few experts, so only the expert of each row is dequantized.
        end_offsets = torch.arange(1, row_count + 1, dtype=torch.int32, device=x.device)
        experts = torch.searchsorted(routing.end_offsets, end_offsets)
        stacked = [
            None
            if tensor is None
            else tensor.unflatten(0, (spec.expert_count, -1)).index_select(0, experts).flatten(0, 1)
            for tensor in stacked
        ]
        routing = routing._replace(end_offsets=end_offsets)
        spec = spec._replace(expert_count=row_count)
    return _ExpertProjection.apply(x, *stacked, dropout_keys, *routing, spec)


def _materialize(
    stored: Tensor, spec: _ProjectionSpec, dtype: torch.dtype, dependency: Tensor | None = None
) -> Tensor:
    """Return (experts, projections × out_features, in_features)."""
    weight = materialize_weight([stored], spec.quantizer, dtype, dependency)
    return weight.unflatten(0, (spec.expert_count, -1))


def _fuse_adapters(
    lora_a: Tensor,
    lora_b: Tensor,
    spec: _ProjectionSpec,
    dtype: torch.dtype,
    dependency: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each expert's adapters as one pair (A, scaling × B), with a block-diagonal B.

    Their total rank is padded with zeros to the alignment of the grouped matmul. For `dependency`,
    see `make_dependent`.
    """
    rank, adapter_count = lora_b.shape[1], sum(spec.adapter_flags)
    fused_rank = round_up(adapter_count * rank, grouped_matmul.ALIGNMENT_BYTES // dtype.itemsize)
    padding = fused_rank - adapter_count * rank
    fused_a = lora_a.unflatten(0, (spec.expert_count, -1))
    if padding or fused_a.dtype != dtype:
        fused_a = make_dependent(fused_a, dependency).to(dtype)
    if padding:
        fused_a = functional.pad(fused_a, (0, 0, 0, padding))
    scaled_b = (make_dependent(lora_b, dependency) * spec.scaling).to(dtype)
    scaled_b = scaled_b.view(spec.expert_count, adapter_count, -1, rank)
    if not padding and len(spec.adapter_flags) == 1:
        return fused_a, scaled_b[:, 0]
    blocks = {
        index: functional.pad(lora_b, (columns.start, fused_rank - columns.stop))
        for (index, columns), lora_b in zip(
            _list_blocks(spec, rank), scaled_b.unbind(1), strict=True
        )
    }
    zeros = scaled_b.new_zeros(()).expand(spec.expert_count, scaled_b.shape[2], fused_rank)
    return fused_a, torch.cat(
        [blocks.get(index, zeros) for index in range(len(spec.adapter_flags))], 1
    )


def _list_blocks(spec: _ProjectionSpec, rank: int) -> list[tuple[int, slice]]:
    """Return each adapter's projection index, and its columns in the fused B."""
    indices = [index for index, is_adapted in enumerate(spec.adapter_flags) if is_adapted]
    return [(index, slice(n * rank, (n + 1) * rank)) for n, index in enumerate(indices)]


def _split_adapter_gradients(
    grad_a: Tensor, grad_b: Tensor, spec: _ProjectionSpec, rank: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Convert the gradients of the results of `_fuse_adapters` to those of its arguments."""
    blocks = _list_blocks(spec, rank)
    grad_b = grad_b.unflatten(1, (len(spec.adapter_flags), -1))
    grad_b = torch.stack([grad_b[:, index, :, columns] for index, columns in blocks], dim=1)
    grad_a = grad_a[:, : len(blocks) * rank]
    return grad_a.to(dtype).flatten(0, 1), grad_b.to(dtype).flatten(0, 2) * spec.scaling


def _mask_update(update: Tensor, weight: Tensor, mask_flags: Tensor) -> Tensor:
    """Zero `update` in place where `weight` is zero, in the matrices that `mask_flags` selects."""
    is_pruned = (weight == 0).view(mask_flags.shape[0], -1) & mask_flags[:, None]
    return update.masked_fill_(is_pruned.view(weight.shape), 0)


def _prepare_dropout(
    keys: Tensor | None, spec: _ProjectionSpec, dependency: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Return a function that applies the dropout mask of `keys`, if there are any."""
    if keys is None:
        return lambda rows: rows
    keys = make_dependent(keys, dependency)
    is_kept = compute_keep_mask(keys, spec.quantizer.in_features, spec.dropout)
    return lambda rows: apply_keep_mask(rows, is_kept, spec.dropout)


class _ExpertProjection(torch.autograd.Function):
    """Saves the parameters, the unpermuted input and the low-rank activations, and no copies."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        stored: Tensor,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        mask_flags: Tensor | None,
        dropout_keys: Tensor | None,
        token_indices: Tensor,
        row_indices: Tensor,
        end_offsets: Tensor,
        spec: _ProjectionSpec,
    ) -> Tensor:
        def multiply(rows: Tensor, weight: Tensor) -> Tensor:
            return grouped_matmul.multiply(rows, weight, end_offsets, transpose=True)

        routing = Routing(token_indices, row_indices, end_offsets)
        rows = routing.gather_tokens(x) if spec.reads_tokens else x
        weight = _materialize(stored, spec, x.dtype)
        low_rank = None
        if lora_a is None or lora_b is None:
            output = multiply(rows, weight)
        else:
            fused_a, fused_b = _fuse_adapters(lora_a, lora_b, spec, x.dtype)
            adapter_rows = _prepare_dropout(dropout_keys, spec)(rows)
            if mask_flags is None:
                low_rank = multiply(adapter_rows, fused_a)
                output = multiply(rows, weight).add_(multiply(low_rank, fused_b))
            else:
                update = _mask_update(fused_b @ fused_a, weight, mask_flags)
                if dropout_keys is not None:
                    output = multiply(rows, weight).add_(multiply(adapter_rows, update))
                else:
                    # The sum is rounded as in the merged model, whose loss this must be.
                    output = multiply(rows, update.add_(weight))
        ctx.spec = spec
        saved_x = x if any(ctx.needs_input_grad[1:4]) else None
        ctx.save_for_backward(
            saved_x, stored, lora_a, lora_b, mask_flags, dropout_keys, low_rank, *routing
        )
        # When torch 2.11 traces a function that returns the result of an in-place operation, that
        # result gets a zero gradient. A view of it gets the right one.
        return output.view_as(output) if spec.reads_tokens else routing.sum_rows(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, stored, lora_a, lora_b, mask_flags, dropout_keys, low_rank, *indices = ctx.saved_tensors
        spec, routing = ctx.spec, Routing(*indices)

        def multiply(rows: Tensor, weight: Tensor) -> Tensor:
            return grouped_matmul.multiply(rows, weight, routing.end_offsets)

        def compute_weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
            return grouped_matmul.compute_weight_gradient(grad, rows, routing.end_offsets)

        if not spec.reads_tokens:
            grad = routing.gather_tokens(grad)
        weight = _materialize(stored, spec, grad.dtype, grad)
        grad_rows = multiply(grad, weight)
        grad_weight = grad_a = grad_b = None
        if lora_a is not None:
            fused_a, fused_b = _fuse_adapters(lora_a, lora_b, spec, grad.dtype, grad)
            apply_dropout = _prepare_dropout(dropout_keys, spec, grad)
            if mask_flags is None:
                del weight
                grad_low_rank = multiply(grad, fused_b)
                grad_rows.add_(apply_dropout(multiply(grad_low_rank, fused_a)))
            else:
                update = _mask_update(fused_b @ fused_a, weight, mask_flags)
                grad_rows.add_(apply_dropout(multiply(grad, update)))
                del update
        grad_x = routing.sum_rows(grad_rows) if spec.reads_tokens else grad_rows
        del grad_rows

        if x is not None and spec.reads_tokens:
            x = x.index_select(0, make_dependent(routing.token_indices, grad))
        if ctx.needs_input_grad[1]:
            grad_weight = compute_weight_gradient(grad, x).flatten(0, 1).to(stored.dtype)
        if lora_a is not None and x is not None:
            if mask_flags is None:
                grad_a = compute_weight_gradient(grad_low_rank, apply_dropout(x))
                grad_b = compute_weight_gradient(grad, low_rank)
            else:
                grad_update = compute_weight_gradient(grad, apply_dropout(x))
                _mask_update(grad_update, weight, mask_flags)
                grad_a, grad_b = fused_b.mT @ grad_update, grad_update @ fused_a.mT
            grad_a, grad_b = _split_adapter_gradients(
                grad_a, grad_b, spec, lora_b.shape[1], lora_b.dtype
            )
        return grad_x, grad_weight, grad_a, grad_b, *[None] * 6
