"""The device memory that one call of the engine uses, and that a later call may reuse."""

from collections.abc import Hashable

import numpy as np
import torch

from finetune.engine.generation.passes import Rotations, build_rotation_tables
from finetune.engine.generation.static_step import CapturedSteps
from model.generation_cache import CacheLayout, GenerationCache
from model.packed_batch import to_device
from model.transformer import Transformer


class Workspace:
    """A cache, the other tensors that a decode step reads, and the graphs that depend on them.

    Attributes:
        token_ids: The next input token of each row.
        sampling_values: The temperature and `top_p`.
        max_length: The length of `rotation_tables`, which no sequence exceeds.
        cached_tokens: The tokens that row 0 holds, if the latest call had a single request.
    """

    def __init__(self, model: Transformer, layout: CacheLayout, device: torch.device) -> None:
        self.cache = GenerationCache(model.config, layout, device, model.dtype)
        self.token_ids = torch.zeros(layout.row_count, dtype=torch.int64, device=device)
        self.sampling_values = torch.zeros(2, device=device)
        self.max_length = 0
        self.rotation_tables: Rotations = {}
        self.captured = CapturedSteps(device)
        self.cached_tokens: list[int] = []
        self._model = model
        self._weight_addresses: Hashable = None

    def prepare(self, max_length: int, weight_addresses: Hashable) -> None:
        """Support sequences of `max_length`, and discard graphs that read memory that has moved."""
        if max_length > self.max_length or weight_addresses != self._weight_addresses:
            self.captured = CapturedSteps(self.cache.device)
            self._weight_addresses = weight_addresses
        if max_length > self.max_length:
            self.rotation_tables = build_rotation_tables(self._model, max_length, self.cache.device)
            self.max_length = max_length

    def move_rows(self, moves: list[tuple[int, int, int]]) -> None:
        """Make each (source row, target row, token count) copy."""
        self.cache.copy_rows(self.cache, moves)
        sources, targets, _ = to_device(np.array(moves), self.cache.device).unbind(1)
        self.token_ids[targets] = self.token_ids[sources]

    def keep_common_prefix(self, prompt: np.ndarray) -> None:
        """Truncate `cached_tokens` to what `prompt` can reuse. Its last token is never reused."""
        cached_tokens = self.cached_tokens
        threshold = self._model.config.longrope_threshold
        length = min(len(cached_tokens), len(prompt) - 1)
        if threshold and (len(cached_tokens) > threshold) != (len(prompt) > threshold):
            length = 0
        differs = np.array(cached_tokens[:length]) != prompt[:length]
        del cached_tokens[np.append(differs, True).argmax() :]
