"""Writes the weights of a checkpoint in the formats that inference libraries load."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from finetune.checkpointing.output_rows import OutputRows, replace_output_rows, write_output_rows
from finetune.core.config.sections import DataArgs
from finetune.core.hardware import DTYPES
from finetune.core.manifest import CONSOLIDATED_DIRECTORY
from finetune.data.prompt_config import embed_system_prompt, write_prompt_config
from finetune.data.tokenization import Tokenizer
from finetune.engine.memory_estimator import count_elements
from finetune.engine.model_source import ModelSource
from model.config import LoraConfig
from model.formats import peft
from model.formats.adapter import Adapter
from model.formats.lazy_tensors import Tensors
from model.rounding import MAX_LOST_FRACTION, measure_lost_fraction

PEFT_DIRECTORY = "peft"


@dataclass(frozen=True)
class WeightsWriter:
    """Writes `consolidated/` and, for an adapter, `peft/`."""

    base: ModelSource
    tokenizer: Tokenizer
    data_args: DataArgs
    lora: LoraConfig | None
    # Whether a LoRA run saves its adapter instead of the merged model.
    save_adapters: bool
    dtype_name: str
    # The layers whose pruned weights must remain zero after a merge.
    masked_layers: frozenset[str]
    # An adapter with these rows includes the embeddings, since other programs load no single rows.
    output_rows: OutputRows

    def estimate_size(self, will_replace_rows: bool = False) -> int:
        """Return the approximate number of bytes that `write` needs."""
        config = self.base.config
        element_size = DTYPES[self.dtype_name].itemsize
        if self.lora and self.save_adapters:
            # The adapter is written in two formats.
            shapes = self.lora.get_trainable_shapes(config)
            if self.output_rows or will_replace_rows:
                shapes |= config.get_embedding_shapes()
            return 2 * count_elements(shapes) * element_size
        if self.lora:  # A merged model may need float32.
            element_size = torch.float32.itemsize
        return count_elements(config.get_weight_shapes()) * element_size

    def write(self, checkpoint: Path, trained_weights: Tensors) -> str:
        """Round the float32 `trained_weights` once and write them. Returns the dtype's name."""
        directory = checkpoint / CONSOLIDATED_DIRECTORY
        directory.mkdir()
        self._save_tokenizer(directory)
        write_output_rows(checkpoint, self.output_rows)
        if self.lora and self.save_adapters:
            self._write_adapter(checkpoint, self._build_adapter(self.lora, trained_weights))
            return self.dtype_name
        dtype_name = self._write_model(directory, trained_weights)
        embed_system_prompt(directory)
        return dtype_name

    def _save_tokenizer(self, directory: Path) -> None:
        self.tokenizer.save(directory)
        write_prompt_config(directory, self.data_args)

    def _build_adapter(self, lora: LoraConfig, trained_weights: Tensors) -> Adapter:
        if not self.output_rows:
            return Adapter(lora, trained_weights)
        config = self.base.config
        base_weights = self.base.load_weights(DTYPES[self.dtype_name])
        weights = replace_output_rows(base_weights, config, self.output_rows)
        embeddings = {name: weights[name] for name in config.get_embedding_shapes()}
        return Adapter(replace(lora, train_embeddings=True), trained_weights | embeddings)

    def _write_adapter(self, checkpoint: Path, adapter: Adapter) -> None:
        base = self.base
        dtype = DTYPES[self.dtype_name]
        adapter.write(checkpoint / CONSOLIDATED_DIRECTORY, base.config, dtype)
        directory = checkpoint / PEFT_DIRECTORY
        directory.mkdir()
        peft.write_adapter(
            directory, adapter.to(dtype), base.config, base.pretrained_name_or_path, base.commit
        )
        self._save_tokenizer(directory)
        embed_system_prompt(directory)

    def _write_model(self, directory: Path, weights: Tensors) -> str:
        dtype_name = self.dtype_name
        if self.lora:
            base_weights = self.base.load_weights(DTYPES[dtype_name])
            base_weights = replace_output_rows(base_weights, self.base.config, self.output_rows)
            weights = Adapter(self.lora, weights).merge_into(base_weights, self.masked_layers)
            if measure_lost_fraction(base_weights, weights, DTYPES[dtype_name]) > MAX_LOST_FRACTION:
                dtype_name = "float32"
        names = self.base.config.get_weight_shapes()
        rounded_weights = {name: weights[name].to(DTYPES[dtype_name]) for name in names}
        self.base.directory.write(directory, rounded_weights)
        return dtype_name
