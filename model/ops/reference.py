"""The reference backend: plain torch code that specifies what the other backends compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model.config import ModelConfig, RopeConfig, SoftmaxAttentionConfig
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import Linear, LinearGroup
from model.layers.rope import apply_rotation, compute_rotation
from model.ops.dropout import apply_dropout, apply_keep_mask, compute_keep_mask, draw_seeds
from model.ops.metadata import AttentionPlan, ForwardMetadata, Rotation
from model.ops.routing import Routing
from model.packed_batch import PackedBatch, to_device

# Receives a layer, its input, the output of its group, and the layer's columns of that output.
# It is not called for experts.
ActivationHook = Callable[[Linear, Tensor, Tensor, slice], None]
# The weights of the query norm and of the key norm.
QKNormWeights = tuple[Tensor, Tensor]


def apply_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension in float32, then multiply by `weight` in the dtype of `x`."""
    normalized = functional.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return normalized.to(x.dtype) * weight.to(x.dtype)


def apply_gate(gate_and_up: Tensor, gelu: bool) -> Tensor:
    """Return `activation(gate) × up` for `gate_and_up` (tokens, 2 × hidden_dim)."""
    gate, up = gate_and_up.chunk(2, dim=1)
    activation = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
    return activation * up


def split_heads(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    head_counts: tuple[int, int, int],
    norm_weights: QKNormWeights | None,
    eps: float,
) -> Sequence[Tensor]:
    """Split `qkv` into queries, keys and values, each (tokens, heads, head_dim).

    Queries and keys are normalized if `norm_weights` is given, and then rotated if `cos` is.
    """
    query, key, value = qkv.unflatten(1, (sum(head_counts), -1)).split(head_counts, dim=1)
    if norm_weights:
        query = apply_rms_norm(query, norm_weights[0], eps)
        key = apply_rms_norm(key, norm_weights[1], eps)
    if cos is not None and sin is not None:
        query = apply_rotation(query, cos, sin)
        key = apply_rotation(key, cos, sin)
    # A view of the values would keep all of `qkv` alive until the backward pass.
    return query, key, value.clone(memory_format=torch.contiguous_format)


def drop_adapter_input(x: Tensor, group: LinearGroup, metadata: ForwardMetadata) -> Tensor | None:
    """Return `x` after dropout, or None if there is none. The adapters of `group` share a mask."""
    if metadata.dropout_seed is not None:
        for linear in group.linears:
            if linear.dropout:
                return apply_dropout(x, linear.dropout, metadata.dropout_seed, linear.dropout_salt)
    return None


@dataclass(frozen=True)
class DensePlan:
    """An `AttentionPlan` with an explicit boolean mask, (tokens, tokens)."""

    mask: Tensor

    @classmethod
    def build(cls, packed: PackedBatch, window: int | None, device: torch.device) -> "DensePlan":
        """Build the mask of `packed`."""
        indices = np.arange(len(packed))
        return cls(to_device(packed.build_attention_mask(indices, indices, window), device))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        output = functional.scaled_dot_product_attention(
            query, key, value, self.mask, enable_gqa=True
        )
        return output[0].transpose(0, 1)


class ReferenceBackend:
    """The operations of a block, and the base class of the optimized backends.

    A backend has no state. Everything that depends on the batch is in `ForwardMetadata`.
    """

    def build_metadata(
        self,
        config: ModelConfig,
        packed: PackedBatch,
        device: torch.device,
        dtype: torch.dtype,
        *,
        adapted: bool = True,
        has_dropout: bool = False,
        hook: ActivationHook | None = None,
    ) -> ForwardMetadata:
        """Do all host-side planning for `packed`. `dtype` is that of the hidden states."""
        rotations_by_rope: dict[RopeConfig | None, Rotation] = {}
        rotations: list[Rotation] = []
        plans: dict[int | None, AttentionPlan] = {}
        for mixer in config.mixers:
            if not isinstance(mixer, SoftmaxAttentionConfig):
                rotations.append((None, None))
                continue
            rotation = rotations_by_rope.get(mixer.rope)
            if rotation is None:
                rotation = self.build_rotation(mixer, packed, device, dtype)
                rotations_by_rope[mixer.rope] = rotation
            rotations.append(rotation)
            if mixer.window not in plans:
                plans[mixer.window] = self.build_attention_plan(mixer, packed, device, dtype)
        dropout_seeds = None
        if has_dropout:
            dropout_seeds = to_device(draw_seeds(config.n_layers).numpy(), device)
        return ForwardMetadata(
            backend=self,
            rotations=tuple(rotations),
            attention_plans=plans,
            adapted=adapted,
            hook=hook,
            dropout_seed=dropout_seeds,
        )

    def build_rotation(
        self,
        attention: SoftmaxAttentionConfig,
        packed: PackedBatch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Rotation:
        """Return the `cos` and `sin` arguments of `split_heads`."""
        if attention.rope is None:
            return None, None
        return compute_rotation(attention.rope, attention.head_dim, packed, device, dtype)

    def build_attention_plan(
        self,
        attention: SoftmaxAttentionConfig,
        packed: PackedBatch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> AttentionPlan:
        """Select an attention kernel for `packed` and `attention.window`, and plan it."""
        return DensePlan.build(packed, attention.window, device)

    def project(self, x: Tensor, group: LinearGroup, metadata: ForwardMetadata) -> Tensor:
        """Return the concatenated outputs of `group`, and call `metadata.hook` for each layer."""
        output = self._compute_projection(x, group, metadata)
        if metadata.hook is not None:
            start = 0
            for linear in group.linears:
                stop = start + linear.out_features
                metadata.hook(linear, x, output, slice(start, stop))
                start = stop
        return output

    def _compute_projection(
        self, x: Tensor, group: LinearGroup, metadata: ForwardMetadata
    ) -> Tensor:
        dropped_x = drop_adapter_input(x, group, metadata)
        outputs = [linear(x, metadata.adapted, dropped_x) for linear in group.linears]
        return torch.cat(outputs, dim=1)

    def apply_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Compute the function `apply_rms_norm` for `x` (tokens, dim)."""
        return apply_rms_norm(x, weight, eps)

    def apply_gate(self, gate_and_up: Tensor, gelu: bool) -> Tensor:
        """Compute the function `apply_gate`."""
        return apply_gate(gate_and_up, gelu)

    def split_heads(
        self,
        qkv: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        attention: SoftmaxAttentionConfig,
        norm_weights: QKNormWeights | None,
    ) -> Sequence[Tensor]:
        """Compute the function `split_heads`, with `cos` and `sin` from `build_rotation`."""
        return split_heads(qkv, cos, sin, attention.head_counts, norm_weights, attention.norm_eps)

    def apply_feed_forward(
        self,
        x: Tensor,
        gate_up: LinearGroup,
        down: LinearGroup,
        gelu: bool,
        metadata: ForwardMetadata,
    ) -> Tensor:
        """Apply a gated feed-forward layer to `x` (tokens, dim)."""
        gated = self.apply_gate(self.project(x, gate_up, metadata), gelu)
        return self.project(gated, down, metadata)

    def apply_experts(
        self,
        x: Tensor,
        routing: Routing,
        routing_weights: Tensor,
        gate_up: ExpertLinear,
        down: ExpertLinear,
        gelu: bool,
        metadata: ForwardMetadata,
    ) -> Tensor:
        """Sum the experts' outputs for `x` (tokens, dim) by `routing_weights` (tokens, top_k)."""

        def project(rows: Tensor, linear: ExpertLinear) -> Tensor:
            dropped_rows = None
            if metadata.dropout_seed is not None and linear.dropout:
                keys = routing.compute_dropout_keys(metadata.dropout_seed, linear.dropout_salt)
                is_kept = compute_keep_mask(keys, rows.shape[1], linear.dropout)
                dropped_rows = apply_keep_mask(rows, is_kept, linear.dropout)
            return linear(rows, routing.end_offsets, metadata.adapted, dropped_rows)

        outputs = project(self.apply_gate(project(x[routing.token_indices], gate_up), gelu), down)
        return (outputs[routing.row_indices] * routing_weights[..., None]).sum(1)
