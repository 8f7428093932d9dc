"""Softmax attention, as a sequence mixer."""

from torch import Tensor

from model.config import FUSED_PROJECTIONS, ModelConfig, SoftmaxAttentionConfig
from model.layers.linear import LinearFactory, LinearGroup
from model.layers.mixer import SequenceMixer, select_rows
from model.layers.norm import RMSNorm
from model.ops.metadata import ForwardMetadata


class SoftmaxAttention(SequenceMixer):
    """Causal grouped-query attention, with optional RoPE, QK normalization and sliding window."""

    def __init__(self, layer_index: int, config: ModelConfig, create_linear: LinearFactory) -> None:
        super().__init__()
        mixer = config.mixers[layer_index]
        assert isinstance(mixer, SoftmaxAttentionConfig)
        self.config = mixer
        self.wq = create_linear("attention.wq")
        self.wk = create_linear("attention.wk")
        self.wv = create_linear("attention.wv")
        self.wo = create_linear("attention.wo")
        if mixer.qk_norm:
            self.q_norm = RMSNorm(mixer.head_dim, config)
            self.k_norm = RMSNorm(mixer.head_dim, config)
        self.qkv_group = LinearGroup(getattr(self, name) for name in FUSED_PROJECTIONS["qkv_proj"])
        self.output_group = LinearGroup([self.wo])

    def forward(
        self,
        hidden: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        metadata: ForwardMetadata,
        output_indices: Tensor | None,
    ) -> Tensor:
        config = self.config
        backend = metadata.backend
        norm_weights = None
        if config.qk_norm:
            query_weight = self.q_norm.effective_weight
            if config.query_scale != 1:
                query_weight = query_weight * config.query_scale
            norm_weights = (query_weight, self.k_norm.effective_weight)
        query, key, value = backend.split_heads(
            backend.project(hidden, self.qkv_group, metadata), cos, sin, config, norm_weights
        )

        output = metadata.attention_plans[config.window].attend(query, key, value)
        output = select_rows(output.flatten(1), output_indices)
        return backend.project(output, self.output_group, metadata)

    def list_dense_groups(self) -> list[LinearGroup]:
        return [self.qkv_group, self.output_group]

    def fuse_weights(self) -> None:
        self.qkv_group.fuse_weights()
