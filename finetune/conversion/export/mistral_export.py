"""The `mistral` and `mistral-lora` export formats, for mistral-inference."""

import shutil
from dataclasses import replace
from shlex import quote

import torch

from finetune.conversion.export.request import ExportRequest, get_adapter_and_base
from finetune.conversion.export.verification import verify_adapter, write_and_verify_weights
from finetune.core.errors import UserError
from finetune.data.tokenization import find_mistral_tokenizer
from finetune.engine.merging import choose_merge_dtype, merge_weights
from finetune.engine.model_source import ModelSource
from model.config import ModelConfig
from model.formats import mistral
from model.formats.adapter import LORA_FILE, Adapter
from model.formats.lazy_tensors import Tensors, get_dtype_name
from model.rounding import MAX_LOST_FRACTION


def _reject_unsupported_features(config: ModelConfig) -> None:
    if features := mistral.list_unsupported_features(config):
        raise UserError(
            f"Mistral's format does not support these features of the {config.family} model: "
            f"{', '.join(features)}. Export with --format hf or peft."
        )


def export_merged_model(request: ExportRequest) -> str:
    """Write the merged model in Mistral's layout, and return the loading instructions."""
    source = request.source
    directory = request.staging_directory
    _reject_unsupported_features(source.config)
    # A tied output layer is written as a copy of the embeddings.
    config = replace(source.config, tie_embeddings=False)
    merged = merge_weights(source, request.dtype)
    merged.setdefault("output.weight", merged["tok_embeddings.weight"])
    params = mistral.serialize_config(config)

    def write_weights(weights: Tensors) -> None:
        mistral.write_model(directory, params, mistral.to_stored(weights, config))

    write_and_verify_weights(merged, directory, write_weights)

    output_path = str(request.output_directory)
    if tokenizer_path := find_mistral_tokenizer(source.tokenizer_directory):
        # mistral-inference requires exactly one tokenizer file.
        shutil.copyfile(tokenizer_path, directory / tokenizer_path.name)
        return f"mistral-chat {quote(output_path)} --instruct"
    request.copy_tokenizer_files()
    return (
        f"Transformer.from_folder({output_path!r})  "
        "# mistral-inference; tokenize with tokenizer.json"
    )


def choose_adapter_dtype(source: ModelSource) -> torch.dtype:
    """Return the dtype of the base weights. mistral-inference asserts that an adapter has it."""
    _, base = get_adapter_and_base(source)
    return choose_merge_dtype(base)


def export_adapter(request: ExportRequest) -> str:
    """Write the adapter in Mistral's layout, and return the loading instructions."""
    source = request.source
    directory = request.staging_directory
    adapter, base = get_adapter_and_base(source)
    _reject_unsupported_features(source.config)
    if adapter.config.train_embeddings:
        raise UserError(
            "A Mistral adapter cannot contain trained embeddings. Export with --format mistral."
        )
    adapter.write(directory, source.config, request.dtype)
    verify_adapter(adapter, Adapter.read(directory / LORA_FILE, source.config), directory)
    request.write_base_record(base)
    request.copy_tokenizer_files()

    lines = []
    if base.adapter or base.random_seed is not None or base.directory.layout is not mistral:
        base_path = "BASE"
        lines.append(
            f"finetune export {quote(base.name)} BASE --format mistral "
            f"--dtype {get_dtype_name(request.dtype)}"
        )
    elif base.commit:
        base_path = str(base.directory.path)
    else:
        base_path = request.get_base_location(base)
    lost_fraction = source.measure_lost_update(request.dtype)
    if lost_fraction > MAX_LOST_FRACTION:
        lines.append(
            f"# mistral-inference merges in this dtype, which loses {lost_fraction:.0%} of the "
            "update. --format mistral preserves it."
        )
    adapter_path = str(request.output_directory / LORA_FILE)
    lines.append(f"mistral-chat {quote(base_path)} --instruct --lora_path {quote(adapter_path)}")
    return "\n".join(lines)
