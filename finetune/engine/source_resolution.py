"""Resolves the model, LoRA settings and tokenizer that a training config requests."""

from dataclasses import replace
from pathlib import Path

from finetune.core import hub
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.data.tokenization import Tokenizer, load_tokenizer
from finetune.engine.model_source import ModelSource
from finetune.engine.source_lookup import LookupContext, open_source
from model.config import LoraConfig


def open_configured_base(args: TrainArgs, context: LookupContext) -> ModelSource:
    """Open `args.model_id_or_path`, with random weights if `args.random_init` is set."""
    random_seed = args.seed if args.random_init else None
    return open_source(args.model_id_or_path, random_seed=random_seed, context=context)


def open_requested_source(args: TrainArgs, name: str | None) -> ModelSource:
    """Open `name`, a command's `--source` value, or the config's base model if it is None."""
    return open_source(name) if name else open_configured_base(args, LookupContext())


def get_lora_config(args: TrainArgs) -> LoraConfig | None:
    """Return the LoRA settings of `args`, or None for full fine-tuning."""
    lora = args.lora
    if not lora.enable:
        return None
    return LoraConfig(lora.rank, lora.scaling, lora.targets, lora.dropout, lora.train_embeddings)


def load_source_tokenizer(source: ModelSource, args: TrainArgs) -> tuple[ModelSource, Tokenizer]:
    """Load the tokenizer of `source` with the configured chat template and `new_tokens`.

    Returns the source, with its vocabulary extended for any new tokens, and the tokenizer.
    """
    data = args.data
    template = _load_chat_template(data.chat_template) if data.chat_template else None
    tokenizer = load_tokenizer(
        source.tokenizer_directory,
        template,
        data.chat_template_kwargs,
        args.new_tokens,
        data.control_tokens,
    )
    if tokenizer.extended_vocab_size > source.config.vocab_size:
        source = replace(source, vocab_size=tokenizer.extended_vocab_size)
    return source, tokenizer


def _load_chat_template(name: str) -> str:
    """Return the template in the file, model directory or Hub repository `name`."""
    from finetune.data.tokenization.hf import read_chat_template

    path = Path(name).expanduser()
    if path.is_file():
        return path.read_text(encoding="utf-8-sig")
    # Only the template is read, so the model's architecture does not need to be supported.
    directory = hub.fetch_model_metadata(name, None) if hub.is_hub_id(name) else path
    template = read_chat_template(directory)
    if template is None:
        raise UserError(
            f"data.chat_template={name} is neither a file nor a model that has a chat template."
        )
    return template
