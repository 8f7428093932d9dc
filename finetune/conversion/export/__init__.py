"""Exports a model or an adapter for another program, and verifies it by reading it back.

To add a format, implement its file layout in `model.formats`, write an export function in a module
of this package, and add an entry to `EXPORT_FORMATS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from finetune.conversion.export import gguf_export, hf_export, mistral_export
from finetune.conversion.export.request import ExportRequest
from finetune.core import atomic
from finetune.core.errors import UserError
from finetune.core.hardware import DTYPES
from finetune.data.prompt_config import finish_export
from finetune.engine.merging import choose_merge_dtype, describe_merge, get_default_dtype
from finetune.engine.model_source import ModelSource


@dataclass(frozen=True)
class ExportFormat:
    """The implementation of one value of `--format`."""

    # Writes and verifies the files, and returns the instructions for loading them.
    write: Callable[[ExportRequest], str]
    # Returns the dtype for `--dtype auto`.
    choose_dtype: Callable[[ModelSource], torch.dtype]
    # Whether adapters are merged into the base weights.
    is_merged: bool = False
    # Whether the programs that load the export render its Jinja chat template.
    uses_chat_template: bool = False


EXPORT_FORMATS = {
    "peft": ExportFormat(hf_export.export_peft_adapter, get_default_dtype, uses_chat_template=True),
    "hf": ExportFormat(
        hf_export.export_merged_model, choose_merge_dtype, is_merged=True, uses_chat_template=True
    ),
    "mistral": ExportFormat(mistral_export.export_merged_model, choose_merge_dtype, is_merged=True),
    "mistral-lora": ExportFormat(
        mistral_export.export_adapter, mistral_export.choose_adapter_dtype
    ),
    "gguf-lora": ExportFormat(gguf_export.export_adapter, get_default_dtype),
}


def export_model(
    source: ModelSource, output_directory: Path, format_name: str, dtype_name: str
) -> str:
    """Export `source` atomically, and return the instructions for loading the result.

    `output_directory` must be new or empty. `format_name` is a key of `EXPORT_FORMATS`, and
    `dtype_name` is a key of `DTYPES` or "auto".
    """
    atomic.require_new_or_empty(output_directory)
    is_dtype_explicit = dtype_name != "auto"
    if is_dtype_explicit and dtype_name not in DTYPES:
        raise UserError(f"--dtype must be auto or one of {', '.join(DTYPES)}, got {dtype_name!r}.")
    export_format = EXPORT_FORMATS[format_name]
    dtype = DTYPES[dtype_name] if is_dtype_explicit else export_format.choose_dtype(source)
    with atomic.create_directory(output_directory) as staging_directory:
        request = ExportRequest(source, dtype, staging_directory, output_directory)
        instructions = export_format.write(request)
        notes = finish_export(
            source.tokenizer_directory, staging_directory, export_format.uses_chat_template
        )
    instructions = "\n".join([instructions, *notes])
    if export_format.is_merged and (note := describe_merge(source, dtype, is_dtype_explicit)):
        return f"# {note}\n{instructions}"
    return instructions
