"""The `hf` and `peft` export formats, for transformers, PEFT and vLLM."""

from shlex import quote

import torch

from finetune.conversion.export.request import ExportRequest, get_adapter_and_base
from finetune.conversion.export.verification import verify_adapter, write_and_verify_weights
from finetune.engine.merging import merge_weights
from model.formats import hf, peft
from model.formats.lazy_tensors import Tensors
from model.rounding import MAX_LOST_FRACTION

# The values that vLLM accepts for --max-lora-rank.
_VLLM_MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_CHAT_TEMPLATE_FILE = "chat_template.jinja"


def export_merged_model(request: ExportRequest) -> str:
    """Write the merged model in Hugging Face's layout, and return the loading instructions."""
    source = request.source
    config = source.config
    directory = request.staging_directory
    if source.directory.layout is hf:
        hf_config = dict(source.directory.stored_config)
    else:
        hf_config = hf.serialize_config(config)
    hf_config |= {"vocab_size": config.vocab_size, hf.TIED_EMBEDDINGS_KEY: config.tie_embeddings}

    def write_weights(weights: Tensors) -> None:
        hf.write_model(directory, hf_config, hf.to_stored(weights, config))

    write_and_verify_weights(merge_weights(source, request.dtype), directory, write_weights)
    request.copy_tokenizer_files()

    output_path = str(request.output_directory)
    vllm_command = f"vllm serve {quote(output_path)}"
    if not (directory / "tokenizer.json").is_file():
        vllm_command += " --tokenizer-mode mistral"
    is_float32 = request.dtype == torch.float32
    if is_float32 and source.measure_lost_update(torch.bfloat16) > MAX_LOST_FRACTION:
        # By default, vLLM rounds float32 weights to 16 bits.
        vllm_command += " --dtype float32"
    return f"AutoModelForCausalLM.from_pretrained({output_path!r})\n{vllm_command}"


def export_peft_adapter(request: ExportRequest) -> str:
    """Write the adapter in PEFT's layout, and return the loading instructions."""
    adapter, base = get_adapter_and_base(request.source)
    config = request.source.config
    directory = request.staging_directory
    base_location = request.get_base_location(base)
    peft.write_adapter(directory, adapter.to(request.dtype), config, base_location, base.commit)
    verify_adapter(adapter, peft.read_adapter(directory, config, base.load_weights), directory)
    request.write_base_record(base)
    request.copy_tokenizer_files()

    lines = []
    if base.adapter or base.random_seed is not None or base.directory.layout is not hf:
        base_location = "BASE"
        lines.append(
            "# BASE is the base model in Hugging Face's layout: finetune export ... --format hf"
        )
    lines.append(f"model = AutoModelForCausalLM.from_pretrained({base_location!r})")
    if config.vocab_size != base.config.vocab_size:
        lines.append(f"model.resize_token_embeddings({config.vocab_size})")
    lines.append(f"model = PeftModel.from_pretrained(model, {str(request.output_directory)!r})")
    if adapter.config.train_embeddings or any(hf.iterate_fused_layers(config)):
        lines.append("# vLLM cannot serve this adapter. For vLLM, export with --format hf.")
    else:
        lines.append(_prepare_vllm_command(request, base_location, adapter.config.rank))
    return "\n".join(lines)


def _prepare_vllm_command(request: ExportRequest, base_location: str, rank: int) -> str:
    """Return the command that serves the adapter, and write the template file that it uses."""
    from finetune.data.tokenization.hf import read_chat_template

    output_directory = request.output_directory
    max_rank = next((limit for limit in _VLLM_MAX_LORA_RANKS if limit >= rank), rank)
    command = (
        f"vllm serve {quote(base_location)} --enable-lora "
        f"--lora-modules {quote(f'tuned={output_directory}')} --max-lora-rank {max_rank}"
    )
    if template := read_chat_template(request.staging_directory):
        (request.staging_directory / _CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")
        command += f" --chat-template {quote(str(output_directory / _CHAT_TEMPLATE_FILE))}"
    return command
