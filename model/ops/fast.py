"""The optimized backends for training and scoring. Tests compare them with the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from model.config import SoftmaxAttentionConfig
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import LinearGroup
from model.ops import expert_projection, pointwise, projection
from model.ops.attention import flex, opaque, padded, tiled, varlen
from model.ops.metadata import AttentionPlan, ForwardMetadata
from model.ops.reference import QKNormWeights, ReferenceBackend, drop_adapter_input
from model.ops.routing import Routing
from model.packed_batch import PackedBatch


class FastBackend(ReferenceBackend):
    """Fused projections, packed attention kernels, and pointwise kernels with custom gradients."""

    def build_attention_plan(
        self,
        attention: SoftmaxAttentionConfig,
        packed: PackedBatch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> AttentionPlan:
        if padded.is_supported(device, dtype, attention.head_dim):
            plan = padded.build_plan(packed, attention.window, device)
            if plan is not None:
                return plan
        if varlen.is_supported(device, dtype, attention.head_dim):
            return varlen.build_plan(packed, attention.window, device)
        return tiled.build_plan(packed, attention.window, device, dtype)

    def _compute_projection(
        self, x: Tensor, group: LinearGroup, metadata: ForwardMetadata
    ) -> Tensor:
        dropped_x = drop_adapter_input(x, group, metadata)
        return projection.project(x, dropped_x, group, metadata.adapted)

    def apply_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.is_cuda:  # torch has a fused CUDA kernel.
            return functional.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)
        return pointwise.RMSNormFunction.apply(x, weight, eps)

    def apply_gate(self, gate_and_up: Tensor, gelu: bool) -> Tensor:
        if gelu:
            return super().apply_gate(gate_and_up, gelu)
        return pointwise.SwiGLUFunction.apply(gate_and_up)

    def split_heads(
        self,
        qkv: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        attention: SoftmaxAttentionConfig,
        norm_weights: QKNormWeights | None,
    ) -> Sequence[Tensor]:
        if not attention.uses_plain_rope:
            return super().split_heads(qkv, cos, sin, attention, norm_weights)
        return pointwise.SplitHeadsFunction.apply(
            qkv, cos, sin, attention.n_heads, attention.n_kv_heads
        )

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
        gate_and_up = expert_projection.project_tokens(x, routing, gate_up, metadata)
        # `down` is linear. With its input weighted, the backward pass does not need its output.
        weighted = (
            self.apply_gate(gate_and_up, gelu) * routing.sort_values(routing_weights)[:, None]
        )
        return expert_projection.project_rows(weighted, routing, down, metadata)


class CompiledBackend(FastBackend):
    """The operations of a block that is compiled whole. The compiler fuses the reference forms.

    With `pads_rows`, attention uses the dense kernel, for which the batch must be suitable.
    """

    apply_rms_norm = ReferenceBackend.apply_rms_norm
    apply_gate = ReferenceBackend.apply_gate
    split_heads = ReferenceBackend.split_heads

    def __init__(self, pads_rows: bool = False) -> None:
        self._pads_rows = pads_rows

    def build_attention_plan(
        self,
        attention: SoftmaxAttentionConfig,
        packed: PackedBatch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> AttentionPlan:
        if device.type == "cpu":
            return opaque.build_plan(packed, attention.window)
        if self._pads_rows:
            plan = padded.build_plan(packed, attention.window, device)
            assert plan is not None
            return plan
        return flex.build_plan(packed, attention.window, device)
