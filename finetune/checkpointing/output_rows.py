"""Rows of the frozen output layer that a LoRA run replaced before its first step."""

from pathlib import Path

import torch
from torch import Tensor

from finetune.core.manifest import CONSOLIDATED_DIRECTORY
from model.config import ModelConfig
from model.formats.json_file import read_json, write_json
from model.formats.lazy_tensors import LazyTensor, Tensors

# Maps a token id to its row.
type OutputRows = dict[int, list[float]]

_ROWS_FILE = Path(CONSOLIDATED_DIRECTORY, "output_rows.json")


def read_output_rows(checkpoint: Path) -> OutputRows:
    """Return the rows that `checkpoint` records. Most checkpoints have none."""
    path = checkpoint / _ROWS_FILE
    return {int(key): row for key, row in read_json(path).items()} if path.is_file() else {}


def write_output_rows(checkpoint: Path, rows: OutputRows) -> None:
    """Record `rows` without rounding, so that a resumed run has the same ones in any dtype."""
    if rows:
        write_json(checkpoint / _ROWS_FILE, {str(key): row for key, row in rows.items()})


def replace_output_rows(weights: Tensors, config: ModelConfig, rows: OutputRows) -> Tensors:
    """Return `weights` with `rows` in a float32 output layer, which may be the tied embeddings."""
    if not rows:
        return weights
    name = list(config.get_embedding_shapes())[-1]
    original = weights[name]

    def read_replaced() -> Tensor:
        weight = original.read().to(torch.float32, copy=True)
        weight[list(rows)] = torch.tensor(list(rows.values()))
        return weight

    return weights | {name: LazyTensor(original.shape, torch.float32, read_replaced)}
