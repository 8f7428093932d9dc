"""Plans the pass that computes the prompts of sequences that join the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finetune.engine.generation.scheduler import MAX_MASK_ELEMENTS, ScheduledSequence
from model.config import ModelConfig, SoftmaxAttentionConfig
from model.generation_cache import CacheLayout
from model.packed_batch import PackedBatch

# With this many new tokens per cached one, recomputing is faster than attention with a mask.
_MAX_NEW_TOKEN_RATIO = 8


@dataclass(frozen=True)
class Prefill:
    """Host arrays that describe a prefill pass.

    Attributes:
        tree: The prefix tree of the whole prompts.
        cached_indices: The tokens of `tree` whose keys are read from `read_slots`.
        new_indices: The tokens of `tree` that are computed.
        key_indices: For each of `write_slots`, the index of its key in `key_order`.
        last_indices: The index of each prompt's last token among the new tokens.
    """

    tree: PackedBatch
    cached_indices: np.ndarray
    read_slots: np.ndarray
    new_indices: np.ndarray
    key_indices: np.ndarray
    write_slots: np.ndarray
    last_indices: np.ndarray

    @property
    def key_order(self) -> np.ndarray:
        """The tokens of `tree`: first the cached ones, then the new ones."""
        return np.concatenate([self.cached_indices, self.new_indices])

    @property
    def new_tokens(self) -> PackedBatch:
        """The new tokens. Their `visible_until` is valid only if no token is cached."""
        indices = self.new_indices
        return replace(
            self.tree,
            tokens=self.tree.tokens[indices],
            positions=self.tree.positions[indices],
            visible_until=self.tree.visible_until[indices],
            lengths=self.tree.lengths[indices],
        )


def plan_prefill(
    sequences: Sequence[ScheduledSequence], layout: CacheLayout, config: ModelConfig
) -> Prefill:
    """Plan a pass in which each distinct prefix is computed at most once."""
    prompts = [sequence.prompt for sequence in sequences]
    tree, paths = PackedBatch.from_prefix_tree(prompts, config.longrope_threshold)
    token_slots = np.full(len(tree), -1)
    written_tokens = []
    written_slots = []
    for sequence, path in zip(sequences, paths, strict=True):
        ranges = sequence.list_ranges(layout)
        slots = np.concatenate([np.arange(item.start, item.stop) for item in ranges])
        cached_length = sequence.cached_length
        token_slots[path[:cached_length]] = slots[:cached_length]
        written_tokens.append(path[cached_length:])
        written_slots.append(slots[cached_length:])
    # Sequences that share a new segment list the same slots.
    write_slots, first_writes = np.unique(np.concatenate(written_slots), return_index=True)

    last_tokens = np.array([path[-1] for path in paths])
    is_cached = token_slots >= 0
    is_cached[last_tokens] = False  # Their logits are needed.
    if not _should_read_cache(int(is_cached.sum()), len(tree), config):
        is_cached[:] = False
    cached_indices = np.flatnonzero(is_cached)
    new_indices = np.flatnonzero(~is_cached)
    key_indices = np.argsort(np.concatenate([cached_indices, new_indices]))
    return Prefill(
        tree,
        cached_indices,
        token_slots[cached_indices],
        new_indices,
        key_indices[np.concatenate(written_tokens)[first_writes]],
        write_slots,
        key_indices[last_tokens] - len(cached_indices),
    )


def _should_read_cache(cached_count: int, token_count: int, config: ModelConfig) -> bool:
    new_count = token_count - cached_count
    return (
        # The cache has no recurrent state for the end of a prefix.
        all(isinstance(mixer, SoftmaxAttentionConfig) for mixer in config.mixers)
        and new_count <= _MAX_NEW_TOKEN_RATIO * cached_count
        and new_count * token_count <= MAX_MASK_ELEMENTS
    )
