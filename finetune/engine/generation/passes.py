"""Runs the model on a generation cache. No function here waits for a GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from finetune.engine.generation.prefill import Prefill
from finetune.engine.generation.sampling import sample_tokens
from finetune.engine.generation.scheduler import COUNTER, FIRST_RANGE, POSITION, WRITE_SLOT
from model.config import MixerConfig, SoftmaxAttentionConfig
from model.generation_cache import GenerationCache, KeyValueCache, RecurrentCache
from model.layers.block import Block
from model.ops.attention import decode
from model.ops.attention.cached import (
    CachedPlan,
    LayerPlan,
    PromptPlan,
    SuffixPlan,
    to_additive_mask,
)
from model.ops.compilation import TrackedFunction
from model.ops.decoding import DecodingBackend, PrepackedGroup, PrepackedWeights
from model.ops.metadata import ForwardMetadata, Rotation
from model.packed_batch import PackedBatch, to_device
from model.transformer import Transformer

# RoPE's tensors for each distinct attention config.
Rotations = Mapping[MixerConfig, Rotation]
_BACKEND = DecodingBackend()


def _compute_block_output(
    block: Block, hidden: Tensor, cos: Tensor | None, sin: Tensor | None, metadata: ForwardMetadata
) -> Tensor:
    return block.compute_output(hidden, cos, sin, metadata, None)


_compiled_block = TrackedFunction(_compute_block_output)
_compiled_sampler = TrackedFunction(sample_tokens)


def _list_attentions(model: Transformer) -> list[SoftmaxAttentionConfig]:
    mixers = dict.fromkeys(model.config.mixers)
    return [mixer for mixer in mixers if isinstance(mixer, SoftmaxAttentionConfig)]


def _build_rotations(model: Transformer, packed: PackedBatch, device: torch.device) -> Rotations:
    return {
        mixer: _BACKEND.build_rotation(mixer, packed, device, model.dtype)
        for mixer in _list_attentions(model)
    }


def build_rotation_tables(model: Transformer, length: int, device: torch.device) -> Rotations:
    """Return the rotations of each position below `length`, as the last token of its sequence."""
    positions = np.arange(length)
    packed = PackedBatch(positions, positions, positions + 1, lengths=positions + 1)
    return _build_rotations(model, packed, device)


@dataclass(frozen=True)
class PassRunner:
    """The passes of one call. Each returns its logits and the result of `sample_tokens`.

    Attributes:
        rotation_tables: The result of `build_rotation_tables`.
        token_ids: The next input token of each row of `cache`.
        max_length: As in `decode.build_plan`.
        temperature: As in `sample_tokens`, and so is `top_p`.
    """

    model: Transformer
    prepacked: PrepackedWeights
    adapted: bool
    cache: GenerationCache
    rotation_tables: Rotations
    token_ids: Tensor
    max_length: int | None
    temperature: Tensor | None
    top_p: Tensor | None

    @cached_property
    def _attentions(self) -> list[SoftmaxAttentionConfig]:
        return _list_attentions(self.model)

    @cached_property
    def _prepacked_blocks(self) -> list[tuple[Block, tuple[PrepackedGroup, ...]]]:
        select_groups = self.prepacked.select_groups
        return [(block, select_groups(block.list_dense_groups())) for block in self.model.blocks]

    def run_prefill(
        self, prefill: Prefill, rows: Tensor, counters: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute and store prompts, and sample the first token of each."""
        device = self.cache.device
        new_tokens = prefill.new_tokens
        plans = {mixer: self._build_prefill_plan(prefill, mixer) for mixer in self._attentions}
        last_indices = to_device(prefill.last_indices, device)
        logits = self._compute_logits(
            to_device(new_tokens.tokens, device),
            _build_rotations(self.model, new_tokens, device),
            plans,
            lambda state: RecurrentCache(state, rows, last_indices),
            output_indices=last_indices,
        )
        return logits, sample_tokens(logits, counters, self.temperature, self.top_p)

    def _build_prefill_plan(self, prefill: Prefill, mixer: SoftmaxAttentionConfig) -> CachedPlan:
        device = self.cache.device
        dtype = self.model.dtype
        key_indices = to_device(prefill.key_indices, device)
        write_slots = to_device(prefill.write_slots, device)
        if not len(prefill.cached_indices):
            plan = _BACKEND.build_attention_plan(mixer, prefill.tree, device, dtype)
            return PromptPlan(plan, key_indices, write_slots)
        is_visible = prefill.tree.build_attention_mask(
            prefill.new_indices, prefill.key_order, mixer.window
        )
        mask = to_additive_mask(to_device(is_visible, device), dtype)
        return SuffixPlan(mask, to_device(prefill.read_slots, device), key_indices, write_slots)

    def run_decode_step(self, inputs: Tensor, is_compiled: bool = False) -> tuple[Tensor, Tensor]:
        """Sample the next token of each row. `inputs` is from `Scheduler.get_decode_inputs`."""
        row_count = len(inputs)
        positions = inputs[:, POSITION]
        rotations: Rotations = {
            mixer: (None, None) if cos is None or sin is None else (cos[positions], sin[positions])
            for mixer, (cos, sin) in self.rotation_tables.items()
        }
        ranges = decode.SlotRanges(
            starts=inputs[:, FIRST_RANGE::2],
            lengths=inputs[:, FIRST_RANGE + 1 :: 2],
            write_slots=inputs[:, WRITE_SLOT].contiguous(),
        )
        row_capacity = self.cache.layout.row_capacity
        plans = {
            mixer: decode.build_plan(ranges, mixer, self.model.dtype, row_capacity, self.max_length)
            for mixer in self._attentions
        }
        logits = self._compute_logits(
            self.token_ids[:row_count],
            rotations,
            plans,
            lambda state: RecurrentCache(state[:, :row_count]),
            is_compiled=is_compiled,
        )
        sample = _compiled_sampler if is_compiled else sample_tokens
        return logits, sample(logits, inputs[:, COUNTER], self.temperature, self.top_p)

    def _compute_logits(
        self,
        token_ids: Tensor,
        rotations: Rotations,
        plans: Mapping[SoftmaxAttentionConfig, CachedPlan],
        select_state: Callable[[Tensor], RecurrentCache],
        output_indices: Tensor | None = None,
        is_compiled: bool = False,
    ) -> Tensor:
        model = self.model
        last_block = model.layers[-1]
        hidden = model.embed_token_ids(token_ids)
        for (block, prepacked), mixer, layer_cache in zip(
            self._prepacked_blocks, model.config.mixers, self.cache.layers, strict=True
        ):
            attention_plans = {}
            recurrent_cache = None
            if isinstance(layer_cache, KeyValueCache):
                assert isinstance(mixer, SoftmaxAttentionConfig)
                attention_plans[mixer.window] = LayerPlan(plans[mixer], layer_cache)
            else:
                recurrent_cache = select_state(layer_cache)
            metadata = ForwardMetadata(
                _BACKEND,
                rotations=(),
                attention_plans=attention_plans,
                adapted=self.adapted,
                cache=recurrent_cache,
                prepacked=prepacked,
            )
            cos, sin = rotations.get(mixer, (None, None))
            if is_compiled:
                hidden = _compiled_block(block, hidden, cos, sin, metadata)
            else:
                indices = output_indices if block is last_block else None
                hidden = block(hidden, cos, sin, metadata, indices)
        hidden = model.norm(hidden, _BACKEND)
        if self.prepacked.output is None:
            return model.compute_logits(hidden)
        return self.prepacked.output(hidden).float()
