"""A LoRA adapter that is not attached to a model, and its file in Mistral's layout."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from model.config import EMBEDDINGS, PROJECTIONS, LoraConfig, ModelConfig
from model.errors import ModelError
from model.formats import mistral
from model.formats.json_file import read_json, write_json
from model.formats.lazy_tensors import (
    LazyTensor,
    Tensors,
    open_tensors,
    validate_shapes,
    write_tensors,
)
from model.formats.model_directory import drop_tied_output
from model.layers.linear import merge_lora_weight

LORA_FILE = "lora.safetensors"
# mistral-inference scales every adapter by this value and ignores the one in params.json.
_STORED_SCALING = 2.0


@dataclass(frozen=True)
class Adapter:
    """The trained tensors of a LoRA run, with native names.

    Each adapted layer has `lora_A.weight` of shape (rank, in_features) and `lora_B.weight` of shape
    (out_features, rank); its update is `config.scaling * B @ A`. With `config.train_embeddings`,
    `tensors` also has the embeddings and any untied output layer.
    """

    config: LoraConfig
    tensors: Tensors

    @classmethod
    def from_tensors(
        cls, tensors: Tensors, scaling: float, model_config: ModelConfig, path: Path
    ) -> "Adapter":
        """Infer the rank and the targets from `tensors`, and validate them against the model.

        A tied output layer is removed from `tensors` in place. `path` is used in error messages.
        """
        lora_a_names = [name for name in tensors if name.endswith(".lora_A.weight")]
        if not lora_a_names:
            raise ModelError(f"{path} contains no LoRA tensors.")
        rank = tensors[lora_a_names[0]].shape[0]
        adapted_projections = {name.split(".")[-3] for name in lora_a_names}
        targets = tuple(name for name in PROJECTIONS if name in adapted_projections)
        if model_config.tie_embeddings and all(name in tensors for name in EMBEDDINGS):
            is_tied = torch.equal(*(tensors[name].read() for name in EMBEDDINGS))
            model_config = replace(model_config, tie_embeddings=is_tied)
        embeddings = drop_tied_output(tensors, model_config, path).get("tok_embeddings.weight")
        if embeddings is not None:
            # The run may have added tokens to the vocabulary.
            vocab_size = max(embeddings.shape[0], model_config.vocab_size)
            model_config = replace(model_config, vocab_size=vocab_size)
        config = LoraConfig(rank, scaling, targets, train_embeddings=embeddings is not None)
        expected_shapes = config.get_trainable_shapes(model_config)
        return cls(config, validate_shapes(tensors, expected_shapes, path))

    @classmethod
    def read(cls, path: Path, model_config: ModelConfig) -> "Adapter":
        """Open a `lora.safetensors` file. A params.json in its directory gives the scaling."""
        params_path = path.with_name(mistral.CONFIG_FILE)
        params = read_json(params_path) if params_path.is_file() else {}
        scaling = (params.get("lora") or {}).get("scaling", _STORED_SCALING)
        tensors = mistral.from_stored(open_tensors(path), model_config)
        return cls.from_tensors(tensors, scaling, model_config, path)

    def write(self, directory: Path, model_config: ModelConfig, dtype: torch.dtype) -> None:
        """Write `lora.safetensors` and params.json, rescaled for mistral-inference."""
        tensors = self.with_scaling(_STORED_SCALING).to(dtype).tensors
        write_tensors(directory / LORA_FILE, mistral.to_stored(tensors, model_config))
        params = mistral.serialize_config(model_config)
        params["lora"] = {"rank": self.config.rank, "scaling": _STORED_SCALING}
        write_json(directory / mistral.CONFIG_FILE, params)

    def to(self, dtype: torch.dtype) -> "Adapter":
        """Return the adapter with every tensor cast to `dtype`."""
        tensors = {name: tensor.to(dtype) for name, tensor in self.tensors.items()}
        return Adapter(self.config, tensors)

    def with_scaling(self, scaling: float) -> "Adapter":
        """Return an adapter with `scaling` and the same update. B is rescaled to compensate."""
        factor = self.config.scaling / scaling
        tensors = dict(self.tensors)
        for name, tensor in self.tensors.items():
            if name.endswith(".lora_B.weight"):
                tensors[name] = tensor.map(lambda lora_b: lora_b * factor)
        return Adapter(replace(self.config, scaling=scaling), tensors)

    def merge_into(self, weights: Tensors, masked_layers: Container[str] = ()) -> Tensors:
        """Return `weights` with the update added. Each changed tensor is float32.

        In `masked_layers`, weights that are zero remain zero.
        """
        merged = dict(weights)
        for name, weight in weights.items():
            layer = name.removesuffix(".weight")
            if f"{layer}.lora_A.weight" in self.tensors:
                read = partial(self._read_merged_weight, layer, weight, layer in masked_layers)
                merged[name] = LazyTensor(weight.shape, torch.float32, read)
        for name in EMBEDDINGS:
            if name in self.tensors:
                merged[name] = self.tensors[name].to(torch.float32)
        return merged

    def _read_merged_weight(self, layer: str, weight: LazyTensor, is_masked: bool) -> Tensor:
        lora_a = self.tensors[f"{layer}.lora_A.weight"].read()
        lora_b = self.tensors[f"{layer}.lora_B.weight"].read()
        return merge_lora_weight(weight.read(), lora_a, lora_b, self.config.scaling, is_masked)
