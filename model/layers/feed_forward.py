"""The gated feed-forward layer, and a mixture of such layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.config import FUSED_PROJECTIONS, ExpertsConfig, LoraConfig, ModelConfig
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import LinearFactory, LinearGroup, WeightModule
from model.ops import grouped_matmul
from model.ops.metadata import ForwardMetadata
from model.ops.routing import Routing

# The salts of a block's `Linear` layers count from 0.
_DROPOUT_SALT = 256


class FeedForward(nn.Module):
    """Computes `w2(activation(w1(x)) × w3(x))`, where the activation is GELU or SiLU."""

    def __init__(self, prefix: str, gelu: bool, create_linear: LinearFactory) -> None:
        super().__init__()
        self.gelu = gelu
        self.w1 = create_linear(f"{prefix}.w1")
        self.w2 = create_linear(f"{prefix}.w2")
        self.w3 = create_linear(f"{prefix}.w3")
        self.gate_up_group = LinearGroup(
            getattr(self, name) for name in FUSED_PROJECTIONS["gate_up_proj"]
        )
        self.down_group = LinearGroup([self.w2])

    def forward(self, hidden: Tensor, metadata: ForwardMetadata) -> Tensor:
        """`hidden` and the result are (tokens, dim)."""
        return metadata.backend.apply_feed_forward(
            hidden, self.gate_up_group, self.down_group, self.gelu, metadata
        )

    def list_dense_groups(self) -> list[LinearGroup]:
        """Return the projections, grouped by their input."""
        return [self.gate_up_group, self.down_group]

    def fuse_weights(self) -> None:
        """Store the weights of each group in one contiguous tensor."""
        self.gate_up_group.fuse_weights()
        self.down_group.fuse_weights()


class Experts(nn.Module):
    """The feed-forward layers of all experts, with stacked parameters."""

    def __init__(self, config: ExpertsConfig, dim: int, lora: LoraConfig | None) -> None:
        super().__init__()
        gate_and_up = FUSED_PROJECTIONS["gate_up_proj"]
        self.gate_up = ExpertLinear(
            config.count, gate_and_up, config.hidden_dim, dim, lora, _DROPOUT_SALT
        )
        self.down = ExpertLinear(
            config.count, ["w2"], dim, config.hidden_dim, lora, _DROPOUT_SALT + 1
        )


class MixtureOfExperts(nn.Module):
    """Routes each token to `config.top_k` feed-forward layers, and sums their weighted outputs."""

    def __init__(
        self, config: ExpertsConfig, dim: int, gelu: bool, lora: LoraConfig | None
    ) -> None:
        super().__init__()
        self.config = config
        self.gelu = gelu
        self.gate = WeightModule(config.count, dim)
        self.experts = Experts(config, dim, lora)

    def forward(self, hidden: Tensor, metadata: ForwardMetadata) -> Tensor:
        """`hidden` and the result are (tokens, dim)."""
        router_logits = functional.linear(hidden, self.gate.weight.to(hidden.dtype))
        probabilities = router_logits.float().softmax(1)
        routing_weights, selected_experts = probabilities.topk(self.config.top_k, dim=1)
        if self.config.normalize_weights:
            routing_weights = routing_weights / routing_weights.sum(1, keepdim=True)
        return metadata.backend.apply_experts(
            hidden,
            Routing.build(selected_experts, self.config.count),
            routing_weights.to(hidden.dtype),
            self.experts.gate_up,
            self.experts.down,
            self.gelu,
            metadata,
        )

    def list_dense_groups(self) -> list[LinearGroup]:
        """Return no groups, because no expert processes every token."""
        return []

    def fuse_weights(self) -> None:
        """Do nothing, because the experts' weights are loaded stacked."""


def can_capture_experts(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a CUDA graph can capture all mixture layers of a model, if it has any.

    Otherwise they read the experts' row counts on the host. They can be compiled in either case.
    """
    return all(
        grouped_matmul.is_capturable(device, dtype, experts.count, (config.dim, experts.hidden_dim))
        for experts in {layer.experts for layer in config.layers}
        if experts
    )
