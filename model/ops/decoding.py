"""The backend for decoding, whose time is dominated by weight reads and operator overhead."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model.config import SoftmaxAttentionConfig
from model.layers.linear import LinearGroup, stack_weights
from model.ops import reference
from model.ops.fast import FastBackend
from model.ops.metadata import ForwardMetadata, Rotation
from model.ops.prepacking import PrepackedMatmul, prepack_quantized_weight, prepack_weight
from model.ops.reference import QKNormWeights
from model.packed_batch import PackedBatch

# With more rows, as in a prompt, the regular matmul is faster than one with a reordered weight.
_MAX_REORDERED_ROWS = 64


class PrepackedGroup(NamedTuple):
    """What a decode step reads in place of the parameters of `group`."""

    group: LinearGroup
    matmul: PrepackedMatmul
    is_reordered: bool
    bias: Tensor | None
    # The group's adapters as one pair (Aᵀ, Bᵀ), with their scalings multiplied into B.
    adapter: tuple[Tensor, Tensor] | None


class PrepackedWeights:
    """Weights converted once to a layout for many decoding steps.

    It holds copies. After the model's trainable parameters have changed, call
    `discard_trainable_weights`, `refresh_adapters` and `pack`.

    Args:
        reorders: Whether to use the CPU kernels' own layouts, which cannot be compiled.

    Attributes:
        is_complete: Whether `pack` has run since a weight was last discarded.
        version: Increases whenever a tensor is replaced.
    """

    def __init__(self, reorders: bool) -> None:
        self.output: PrepackedMatmul | None = None
        self.is_complete = False
        self.version = 0
        self._reorders = reorders
        self._groups: dict[LinearGroup, PrepackedGroup] = {}
        self._is_output_trainable = False

    def select_groups(self, groups: Iterable[LinearGroup]) -> tuple[PrepackedGroup, ...]:
        """Return the packed form of those of `groups` that have one."""
        return tuple(self._groups[group] for group in groups if group in self._groups)

    def pack(
        self, groups: Iterable[LinearGroup], output_weight: Tensor, dtype: torch.dtype
    ) -> None:
        """Pack `output_weight` and the `groups` without a mask, unless they are already packed."""
        missing = [group for group in groups if group not in self._groups and _can_prepack(group)]
        self.version += 1
        self._is_output_trainable = output_weight.requires_grad

        def pack_output() -> PrepackedMatmul:
            return self.output or prepack_weight(output_weight.detach().to(dtype), self._reorders)

        def pack_group(group: LinearGroup) -> PrepackedGroup:
            return _prepack_group(group, dtype, self._reorders)

        if self._reorders:  # Reordering one weight uses one core.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                try:
                    output_future = pool.submit(pack_output)
                    self._groups.update(zip(missing, pool.map(pack_group, missing), strict=True))
                    self.output = output_future.result()
                finally:
                    pool.shutdown(cancel_futures=True)  # An interrupt must not wait for the queue.
        else:
            self._groups.update({group: pack_group(group) for group in missing})
            self.output = pack_output()
        self.is_complete = True

    def discard_trainable_weights(self) -> None:
        """Free the copies of the trainable parameters, except those of adapters."""
        stale = [group for group in self._groups if group.linears[0].weight.requires_grad]
        if stale or self._is_output_trainable:
            self.is_complete = False
            self.version += 1
        for group in stale:
            del self._groups[group]
        if self._is_output_trainable:
            self.output = None

    def refresh_adapters(self) -> None:
        """Copy the trainable adapters again, in place, so that captured graphs stay valid."""
        for group, *_, adapter in self._groups.values():
            linears = group.linears
            if adapter and any(item.lora and item.lora_B.weight.requires_grad for item in linears):
                for target, source in zip(adapter, _fuse_adapters(group), strict=True):
                    target.copy_(source)


def _can_prepack(group: LinearGroup) -> bool:
    return not any(linear.masked for linear in group.linears)


@torch.no_grad()
def _prepack_group(group: LinearGroup, dtype: torch.dtype, reorders: bool) -> PrepackedGroup:
    quantizer = group.linears[0].quantizer
    if quantizer.is_quantized:
        parts = group.weights if group.fused_weight is None else [group.fused_weight]
        matmul = prepack_quantized_weight(parts, quantizer)
    else:
        matmul = prepack_weight(
            stack_weights(group.weights, group.fused_weight).to(dtype), reorders
        )
    biases = tuple(linear.bias for linear in group.linears if linear.bias is not None)
    bias = torch.cat(biases).to(dtype) if biases else None
    adapter = None
    if any(linear.lora for linear in group.linears):
        lora_a, lora_b = _fuse_adapters(group)
        adapter = (lora_a.to(dtype, copy=True), lora_b.to(dtype))
    return PrepackedGroup(group, matmul, reorders and not quantizer.is_quantized, bias, adapter)


def _fuse_adapters(group: LinearGroup) -> tuple[Tensor, Tensor]:
    a_weights = [linear.lora_A.weight for linear in group.linears if linear.lora]
    b_weights = []
    for linear in group.linears:
        if linear.lora:
            b_weights.append(linear.lora_B.weight * linear.lora.scaling)
        else:
            b_weights.append(a_weights[0].new_zeros(linear.out_features, 0))
    return stack_weights(a_weights).T, torch.block_diag(*b_weights).T


def _find_prepacked_group(
    group: LinearGroup, metadata: ForwardMetadata, dtype: torch.dtype
) -> PrepackedGroup | None:
    # With a dictionary, compiled code would depend on the identity of `group`, and so on the layer.
    for prepacked in metadata.prepacked:
        if prepacked.group is group:
            return prepacked
    if group.linears[0].quantizer.is_quantized and _can_prepack(group):
        # Training's kernels for 8-bit weights would make a row depend on its neighbors.
        return _prepack_group(group, dtype, reorders=False)
    return None


# The compiler would replace the accumulation in place by a copy and a matmul.
@torch.library.custom_op("finetune::add_product", mutates_args=["output"])
def _add_product_opaquely(output: Tensor, left: Tensor, right: Tensor) -> None:
    output.addmm_(left, right)


def _rotates_all_channels(attention: SoftmaxAttentionConfig) -> bool:
    return attention.rope is not None and attention.rope.rotary_fraction >= 1


@cache
def _get_norm_constants(width: int, eps: float) -> tuple[Tensor, Tensor]:
    return torch.tensor(width**0.5), torch.tensor((width * eps) ** 0.5)


class DecodingBackend(FastBackend):
    """Uses `metadata.prepacked` and few operator calls. Gradients must be disabled."""

    def _compute_projection(
        self, x: Tensor, group: LinearGroup, metadata: ForwardMetadata
    ) -> Tensor:
        prepacked = _find_prepacked_group(group, metadata, x.dtype)
        if prepacked is None or (prepacked.is_reordered and x.shape[0] > _MAX_REORDERED_ROWS):
            return super()._compute_projection(x, group, metadata)
        _, matmul, _, bias, adapter = prepacked
        output = matmul(x)
        if adapter and metadata.adapted:
            add_product = _add_product_opaquely if torch.compiler.is_compiling() else Tensor.addmm_
            add_product(output, x @ adapter[0], adapter[1])
        return output if bias is None else output.add_(bias)

    def apply_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
            return functional.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)
        # On a CPU, torch's `rms_norm` runs about 12 operators, and each Python scalar adds one.
        sqrt_width, min_norm = _get_norm_constants(x.shape[-1], eps)
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(min_norm)
        return (x * weight).div_(norm.div_(sqrt_width))

    def apply_gate(self, gate_and_up: Tensor, gelu: bool) -> Tensor:
        return reference.apply_gate(gate_and_up, gelu)

    def build_rotation(
        self,
        attention: SoftmaxAttentionConfig,
        packed: PackedBatch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Rotation:
        """If all channels rotate, expand to `head_dim` so that it is `x cos + roll(x) sin`."""
        rotation = super().build_rotation(attention, packed, device, dtype)
        if not _rotates_all_channels(attention):
            return rotation
        cos, sin = rotation
        assert cos is not None and sin is not None
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def split_heads(
        self,
        qkv: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        attention: SoftmaxAttentionConfig,
        norm_weights: QKNormWeights | None,
    ) -> Sequence[Tensor]:
        if not _rotates_all_channels(attention):
            return super().split_heads(qkv, cos, sin, attention, norm_weights)
        assert cos is not None and sin is not None
        n_heads, n_kv_heads, _ = attention.head_counts
        heads = qkv.view(qkv.shape[0], -1, attention.head_dim)
        query_and_key, value = heads.split([n_heads + n_kv_heads, n_kv_heads], dim=1)
        if norm_weights:
            query, key = query_and_key.split([n_heads, n_kv_heads], dim=1)
            query = self.apply_rms_norm(query, norm_weights[0], attention.norm_eps)
            key = self.apply_rms_norm(key, norm_weights[1], attention.norm_eps)
            query_and_key = torch.cat([query, key], dim=1)
        swapped_halves = query_and_key.roll(attention.head_dim // 2, -1)
        rotated = (query_and_key * cos).addcmul_(swapped_halves, sin)
        return rotated[:, :n_heads], rotated[:, n_heads:], value
