"""A model's weights and their origin: a Hub repository, a directory, a checkpoint or an adapter."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from finetune.core import hub
from finetune.core.cache import get_cached_hash, hash_json
from finetune.core.manifest import BaseModelRecord, Manifest
from finetune.core.threads import count_usable_cores
from model.config import LoraConfig, ModelConfig
from model.formats.adapter import Adapter
from model.formats.lazy_tensors import LazyTensor, Tensors, view_as_bytes
from model.formats.model_directory import ModelDirectory
from model.initialization import initialize_weights
from model.rounding import measure_lost_fraction, round_stochastically

_MAX_HASH_THREADS = 4


@dataclass(frozen=True)
class ModelSource:
    """A stored or random model, or an adapter on another source. `open_source` creates one."""

    # A Hub id or an absolute path. It is never a run directory, whose newest checkpoint changes.
    name: str
    # For an adapter, this is the directory of the innermost base model.
    directory: ModelDirectory
    tokenizer_directory: Path
    # The commit hash, if `name` is a Hub id.
    commit: str | None = None
    # If set, the weights are generated from this seed and not read from `directory`.
    random_seed: int | None = None
    # `adapter` applies to `base_source`. Both are set, or neither.
    adapter: Adapter | None = None
    base_source: "ModelSource | None" = None
    # The dtype of the run that saved this checkpoint.
    dtype: str | None = None
    # A message for the user that says which checkpoint of a run was selected.
    note: str | None = None
    # If this exceeds the stored vocabulary size, the embeddings are extended to it.
    vocab_size: int = 0
    # The checkpoint directories that this source reads: its own, followed by its base's.
    checkpoints: tuple[Path, ...] = ()
    # See `BaseModelRecord.exact_merge`.
    exact_merge: bool = True

    @property
    def config(self) -> ModelConfig:
        """The model config, including added tokens and an output layer that the adapter unties."""
        base_config = self.base_source.config if self.base_source else self.directory.config
        has_own_output = self.adapter is not None and "output.weight" in self.adapter.tensors
        return replace(
            base_config,
            vocab_size=max(base_config.vocab_size, self.vocab_size),
            tie_embeddings=base_config.tie_embeddings and not has_own_output,
        )

    @property
    def pretrained_name_or_path(self) -> str:
        """The Hub id or path to pass to `from_pretrained` in transformers."""
        return self.name if self.commit or self.adapter else str(self.directory.path)

    def has_local_weights(self) -> bool:
        """Return whether `load_weights` and `fingerprint` work without a download."""
        paths = self.directory.layout.list_weight_files(self.directory.path)
        return self.random_seed is not None or all(path.is_file() for path in paths)

    def load_weights(self, dtype: torch.dtype | None = None) -> Tensors:
        """Return lazy weights with any adapter merged in float32. Downloads them if needed.

        `dtype` is the dtype that the caller will cast them to. For bfloat16, a run's float32
        weights are rounded stochastically here, since a cast would remove a small update.
        """
        if self.adapter and self.base_source:
            base_weights = self.base_source.load_weights()
            weights = self.adapter.merge_into(base_weights)
            if not self.exact_merge:
                for name, base_weight in base_weights.items():
                    weights[name] = weights[name].to(base_weight.dtype)
        else:
            weights = self._load_stored_weights()
        is_trained = (self.adapter or self.checkpoints) and self.random_seed is None
        if dtype == torch.bfloat16 and is_trained and self.exact_merge:
            for name, weight in weights.items():
                if weight.dtype == torch.float32 and len(weight.shape) == 2:
                    weights[name] = round_stochastically(name, weight)
        for name in self.config.get_embedding_shapes():
            weights[name] = _extend_embeddings(weights[name], self.config.vocab_size)
        return {name: weights[name] for name in self.config.get_weight_shapes()}

    def load_unmerged_weights(
        self, dtype: torch.dtype | None = None
    ) -> tuple[Tensors, LoraConfig | None]:
        """Return the weights with the outermost adapter unmerged, and that adapter's config.

        `dtype` has the same meaning as in `load_weights`, and applies to the adapter's base.
        """
        if self.adapter and self.base_source:
            return self.base_source.load_weights(dtype) | self.adapter.tensors, self.adapter.config
        return self.load_weights(), None

    def measure_lost_update(self, dtype: torch.dtype) -> float:
        """Return the fraction of the adapters' update that rounding to `dtype` removes."""
        innermost_base = self
        while innermost_base.base_source:
            innermost_base = innermost_base.base_source
        if innermost_base is self:
            return 0.0
        original = innermost_base.load_weights()
        names = [f"{layer}.weight" for layer in self.config.get_linear_shapes()]
        projections = {name: original[name] for name in names}
        return measure_lost_fraction(projections, self.load_weights(), dtype)

    def _load_stored_weights(self) -> Tensors:
        if self.random_seed is not None:
            config = self.directory.config
            shapes = config.get_weight_shapes()
            return initialize_weights(shapes, self.random_seed, config.norm_offset)
        if self.commit:
            paths = self.directory.layout.list_weight_files(self.directory.path)
            hub.fetch_weights(self.name, paths)
        return self.directory.load_weights()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config and the weights that is independent of file layout and sharding.

        Checkpoints record it, so its value is part of a released format.
        """
        if self.adapter and self.base_source:
            adapter_identity = (_hash_tensors(self.adapter.tensors), self.adapter.config.scaling)
            return hash_json(self.base_source.fingerprint, adapter_identity)
        config_identity = self.directory.config.get_identity()
        if self.random_seed is not None:
            return hash_json(config_identity, self.random_seed)
        weights = self._load_stored_weights()
        paths = self.directory.list_weight_files()
        weights_hash = get_cached_hash("weights", paths, lambda: _hash_tensors(weights))
        return hash_json(config_identity, weights_hash)

    def to_base_record(self) -> BaseModelRecord:
        """Return the record with which a checkpoint or an export refers to this source."""
        dependencies = [Manifest.read(path).dependency_name for path in self.checkpoints]
        return BaseModelRecord(
            self.name,
            self.commit,
            self.random_seed,
            self.fingerprint,
            dependencies,
            self.exact_merge,
        )


def _extend_embeddings(embeddings: LazyTensor, vocab_size: int) -> LazyTensor:
    """Append rows up to `vocab_size`. Each is the mean row, which barely changes predictions."""
    if vocab_size <= embeddings.shape[0]:
        return embeddings

    def read_extended() -> torch.Tensor:
        stored = embeddings.read()
        mean_row = stored.mean(0, dtype=torch.float32).to(stored.dtype)
        return torch.cat([stored, mean_row.expand(vocab_size - len(stored), -1)])

    return LazyTensor((vocab_size, embeddings.shape[1]), embeddings.dtype, read_extended)


def _hash_tensor(lazy_tensor: LazyTensor) -> str:
    tensor = lazy_tensor.read()
    rounded = tensor.bfloat16()
    # A float32 copy of bfloat16 weights is the same model, so it must have the same hash.
    is_lossless = rounded is tensor or torch.equal(rounded.to(tensor.dtype), tensor)
    canonical = rounded if is_lossless else tensor.float()
    return hashlib.sha256(view_as_bytes(canonical)).hexdigest()


def _hash_tensors(tensors: Tensors) -> str:
    with ThreadPoolExecutor(min(count_usable_cores(), _MAX_HASH_THREADS)) as pool:
        hashes = pool.map(_hash_tensor, tensors.values())
        return hash_json(dict(zip(tensors, hashes, strict=True)))
