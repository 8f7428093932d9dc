"""Counts the activations that a microbatch holds at its peak, in elements of the compute dtype."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from finetune.engine.parallel import ParallelConfig
from model.config import LoraConfig, ModelConfig
from model.ops.cross_entropy import CHUNK_ELEMENTS


class _SublayerCounts(NamedTuple):
    """Elements per token: those saved for the backward pass, and that pass's temporaries."""

    saved: int
    temporary: int


@dataclass(frozen=True)
class ActivationCounter:
    """Counts for one model. With `is_compiled`, they are those of compiled blocks on a GPU."""

    config: ModelConfig
    lora: LoraConfig | None
    device: str
    # Eager GPU attention copies a shared prefix's keys and values for each sample. This is the
    # number of copies for each token of a microbatch.
    key_copy_ratio: float = 0
    is_compiled: bool = False

    def count_training_peak(
        self, parallel_config: ParallelConfig, token_count: int, logit_copies: int
    ) -> float:
        """Count the most elements of a forward and backward pass over `token_count` tokens."""
        config = self.config
        blocks = self._block_counts
        if parallel_config.chunk_tokens:
            # The device holds at least the current input and the prefetched one.
            input_count = max(config.n_layers - parallel_config.offloaded_block_count, 2)
            kept_blocks = []
        else:
            input_count = parallel_config.recomputed_block_count
            kept_blocks = blocks[input_count:]
        chunk_fraction = min((parallel_config.chunk_tokens or token_count) / token_count, 1)
        block_peak = max(
            mixer.saved + max(mixer.temporary, chunk_fraction * sum(feed_forward))
            for mixer, feed_forward in set(blocks)
        )
        # The gradients of a block's output and of its residual stream.
        block_peak += 2 * config.dim
        saved_counts = [mixer.saved + feed_forward.saved for mixer, feed_forward in kept_blocks]
        # The loss holds the final hidden states, their norm and its gradient, also in float32.
        logit_count = logit_copies * self._count_logits(token_count) / token_count
        loss_peak = 5 * config.dim + logit_count
        if self.device == "cpu":  # The heap does not return the logits' memory.
            block_peak += logit_count
        # The recomputed blocks come first, so the others are freed before one of them runs again.
        peak = max(sum(saved_counts) + loss_peak, sum(saved_counts[:-1]) + block_peak)
        return token_count * (input_count * config.dim + peak)

    def count_evaluation_peak(self, parallel_config: ParallelConfig, token_count: int) -> float:
        """Count the most elements of a forward pass without gradients."""
        chunk_tokens = min(parallel_config.chunk_tokens or token_count, token_count)
        block_peak = max(
            token_count * 2 * mixer.saved + chunk_tokens * sum(feed_forward)
            for mixer, feed_forward in set(self._block_counts)
        )
        return block_peak + self._count_logits(token_count)

    @property
    def _has_dropout(self) -> bool:
        return bool(self.lora and self.lora.dropout)

    @cached_property
    def _block_counts(self) -> list[tuple[_SublayerCounts, _SublayerCounts]]:
        indices = range(self.config.n_layers)
        return [(self._count_mixer(index), self._count_feed_forward(index)) for index in indices]

    def _count_logits(self, token_count: int) -> int:
        """Count one chunk of logits, with the float32 temporaries of a GPU's eager loss."""
        chunk_elements = max(CHUNK_ELEMENTS[self.device], 256 * self.config.vocab_size)
        logit_count = min(chunk_elements, token_count * self.config.vocab_size)
        return 3 * logit_count if self.device == "cuda" and not self.is_compiled else logit_count

    def _count_mixer(self, layer_index: int) -> _SublayerCounts:
        """Count for the sequence mixer of the block `layer_index`, with its norms."""
        config = self.config
        query_width = config.n_heads * config.head_dim
        key_width = config.n_kv_heads * config.head_dim
        saved = self._count_norms() + config.mixers[layer_index].count_saved_activations()
        if config.qk_norm and self.device == "cuda":
            # The fused norm saves its float32 input, and its result only if its weight is trained.
            # A compiled one saves a 16-bit input.
            saved -= (3 if self.is_compiled else 2 if self.lora else 1) * (query_width + key_width)
        if self._has_dropout:
            # The attention output after dropout, and two masks.
            saved += query_width + self._count_mask(config.dim + query_width)
        # The gradients of the output and the inputs, and the residual stream's.
        temporary = 2 * (query_width + key_width) + config.dim
        if self.device == "cuda":
            # The kernels accumulate the queries' gradient in float32, and compute those of the keys
            # and values for each query head.
            temporary += 4 * query_width
            saved += round(self.key_copy_ratio * 2 * key_width)
            temporary += round(self.key_copy_ratio * 2 * (query_width + key_width))
        else:
            # The scores of a tile of 256 queries, their softmax and its gradient.
            temporary += 3 * 256 * config.n_heads
        return _SublayerCounts(saved, temporary)

    def _count_feed_forward(self, layer_index: int) -> _SublayerCounts:
        """Count for the feed-forward layer of the block `layer_index`, with its norms."""
        config = self.config
        experts = config.layers[layer_index].experts
        width = experts.top_k * experts.hidden_dim if experts else config.hidden_dim
        # The gate and up projections, their product, and GELU's result.
        saved = self._count_norms() + (4 if config.gelu else 3) * width
        temporary = (3 if config.gelu else 2) * width
        if experts:
            # The product times the routing weights, and the permuted copies of each token.
            saved += 0 if self.is_compiled else width
            temporary += (5 if self._has_dropout else 3) * experts.top_k * config.dim
        elif self._has_dropout:
            saved += self._count_mask(config.dim + width)
        return _SublayerCounts(saved, temporary)

    def _count_mask(self, width: int) -> int:
        """Count a dropout mask of one byte per element. Compiled blocks save much less."""
        return 0 if self.is_compiled else width // 2

    def _count_norms(self) -> int:
        return (3 if self.config.output_norms else 2) * self.config.dim
