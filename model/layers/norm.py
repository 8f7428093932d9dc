"""Root-mean-square normalization."""

from torch import Tensor

from model.config import ModelConfig
from model.layers.linear import WeightModule
from model.ops.reference import ReferenceBackend


class RMSNorm(WeightModule):
    """Normalizes the last dimension, and multiplies by `weight + config.norm_offset`."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__(width)
        self.offset = config.norm_offset
        self.eps = config.norm_eps

    @property
    def effective_weight(self) -> Tensor:
        """`weight + offset`. The sum is in float32."""
        return self.weight.float() + self.offset if self.offset else self.weight

    def forward(self, hidden: Tensor, backend: ReferenceBackend) -> Tensor:
        """Normalize `hidden` (tokens, width)."""
        return backend.apply_rms_norm(hidden, self.effective_weight, self.eps)
