"""The linear layer, with optional bias, adapter, sparsity mask and quantization, and its groups."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.config import LoraConfig
from model.layers.quantization import WeightQuantizer


class WeightModule(nn.Module):
    """A module with one parameter, `weight`, which is uninitialized until it is loaded."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Linear(WeightModule):
    """Computes `x Wᵀ + b + scaling × dropout(x) (M ⊙ B A)ᵀ` in the dtype of x.

    Attributes:
        quantizer: The storage format of `weight`.
        masked: Whether the sparsity mask M applies. M is `W != 0`, so it needs no memory.
        dropout_salt: Distinguishes this layer's dropout mask from the others in its block.
    """

    def __init__(
        self,
        out_features: int,
        in_features: int,
        lora: LoraConfig | None = None,
        bias: bool = False,
        dropout_salt: int = 0,
    ) -> None:
        super().__init__(out_features, in_features)
        self.out_features = out_features
        self.lora = lora
        self.quantizer = WeightQuantizer(in_features)
        self.masked = False
        self.dropout_salt = dropout_salt
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        if lora:
            self.lora_A = WeightModule(lora.rank, in_features)
            self.lora_B = WeightModule(out_features, lora.rank)

    @property
    def dropout(self) -> float:
        """The dropout probability of the adapter's input, which is 0 in eval mode."""
        return self.lora.dropout if self.lora and self.training else 0.0

    def forward(self, x: Tensor, adapted: bool = True, dropped_x: Tensor | None = None) -> Tensor:
        """Apply the reference implementation to `x` (tokens, in_features).

        `dropped_x` is `x` after dropout, if there is any.
        """
        bias = None if self.bias is None else self.bias.to(x.dtype)
        output = functional.linear(x, self.quantizer.dequantize(self.weight, x.dtype), bias)
        if self.lora and adapted:
            return output + self._compute_adapter_output(x if dropped_x is None else dropped_x)
        return output

    def _compute_adapter_output(self, x: Tensor) -> Tensor:
        assert self.lora
        lora_a = self.lora_A.weight.to(x.dtype)
        lora_b = self.lora_B.weight.to(x.dtype)
        if self.masked:
            mask = self.quantizer.dequantize(self.weight, x.dtype) != 0
            return functional.linear(x, (lora_b * self.lora.scaling) @ lora_a * mask)
        return functional.linear(functional.linear(x, lora_a) * self.lora.scaling, lora_b)


# Creates the projection that has the given name in a block, such as "attention.wq".
LinearFactory = Callable[[str], Linear]


class LinearGroup:
    """Linear layers that share an input, so that one matmul computes their concatenated outputs.

    A group is not a module: each layer keeps its own parameters and names.

    Attributes:
        fused_weight: The weights stacked by rows, or None before `fuse_weights` is called.
    """

    def __init__(self, linears: Iterable[Linear]) -> None:
        self.linears = tuple(linears)
        self.fused_weight: Tensor | None = None

    @property
    def weights(self) -> list[Tensor]:
        """The weight parameter of each layer."""
        return [linear.weight for linear in self.linears]

    def fuse_weights(self) -> None:
        """Make the loaded weights views of `fused_weight`, so that a matmul needs no copy.

        Afterwards they may be updated in place, but not replaced, moved or sharded:
        `fused_weight` would keep the old values.
        """
        self.fused_weight = torch.cat([weight.data for weight in self.weights])
        views = self.fused_weight.split([len(weight) for weight in self.weights])
        for weight, view in zip(self.weights, views, strict=True):
            weight.data = view


def stack_weights(weights: Sequence[Tensor], fused_weight: Tensor | None = None) -> Tensor:
    """Return `weights` stacked by rows. This copies only if there is no `fused_weight` of them."""
    if fused_weight is not None:
        return fused_weight
    return weights[0] if len(weights) == 1 else torch.cat(tuple(weights))


def merge_lora_weight(
    weight: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float, masked: bool = False
) -> Tensor:
    """Return `W + scaling × M ⊙ B A` in float32, so that the caller rounds only once."""
    merged = weight.to(torch.float32, copy=True)
    merged.addmm_(lora_b.float(), lora_a.float(), alpha=scaling)
    return merged.masked_fill_(weight == 0, 0) if masked else merged
