"""The GGUF adapter format, which llama.cpp and Ollama read.

The `gguf` package is optional, so it is imported only by the functions that need it.
"""

import re
from pathlib import Path

import numpy as np

from model.config import ModelConfig
from model.errors import ModelError
from model.formats import mistral, peft
from model.formats.adapter import Adapter
from model.formats.families import FAMILIES

ADAPTER_FILE = "adapter.gguf"
_EXPERTS_SUFFIX = "_exps"
_GGUF_PROJECTION_NAMES = {
    "wq": "attn_q",
    "wk": "attn_k",
    "wv": "attn_v",
    "wo": "attn_output",
    "w1": "ffn_gate",
    "w2": "ffn_down",
    "w3": "ffn_up",
    "qkv_proj": "attn_qkv",
    "gate_up_proj": "ffn_up",
}


def convert_adapter(adapter: Adapter, config: ModelConfig) -> dict[str, np.ndarray]:
    """Return the adapter as float32 arrays by GGUF name.

    B is multiplied by the scaling. A block's experts are stacked along a new first dimension.
    """
    if adapter.config.train_embeddings:
        raise ModelError(
            "A GGUF adapter cannot contain trained embeddings. Export with --format hf, and "
            "convert the result with llama.cpp's convert_hf_to_gguf.py."
        )
    tensors = dict(adapter.with_scaling(1.0).tensors)
    if FAMILIES[config.family].gguf.uses_mistral_row_order:
        tensors = mistral.to_stored(tensors, config)
    pairs = peft.fuse_lora_pairs(peft.pop_lora_pairs(tensors), config)
    arrays_by_name: dict[str, list[np.ndarray]] = {}
    for layer in sorted(pairs, key=_parse_indices):
        for suffix, tensor in zip(("lora_a", "lora_b"), pairs[layer], strict=True):
            name = f"{_to_gguf_name(layer)}.weight.{suffix}"
            arrays_by_name.setdefault(name, []).append(tensor.float().numpy())
    return {
        name: np.stack(arrays) if _EXPERTS_SUFFIX in name else arrays[0]
        for name, arrays in arrays_by_name.items()
    }


def _parse_indices(layer: str) -> list[int]:
    """Return the block index in a native layer name, followed by the expert index if any."""
    return [int(index) for index in re.findall(r"\.(\d+)\.", layer)]


def _to_gguf_name(layer: str) -> str:
    _, block_index, *_, projection = layer.split(".")
    name = f"blk.{block_index}.{_GGUF_PROJECTION_NAMES[projection]}"
    return name + _EXPERTS_SUFFIX if ".experts." in layer else name


def write_adapter(path: Path, adapter: Adapter, config: ModelConfig) -> None:
    """Write the arrays of `convert_adapter` to the GGUF file `path`."""
    import gguf

    writer = gguf.GGUFWriter(path, FAMILIES[config.family].gguf.name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    # With alpha=0, llama.cpp uses a scaling of 1 regardless of a tensor's rank.
    writer.add_float32("adapter.lora.alpha", 0.0)
    for name, array in convert_adapter(adapter, config).items():
        writer.add_tensor(name, np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in the GGUF file `path` by name."""
    import gguf

    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
