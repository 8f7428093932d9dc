"""Selection of the Tokenizer implementation for a model directory."""

from collections.abc import Sequence
from pathlib import Path

from finetune.core.errors import UserError
from finetune.core.tokenizer_files import list_tokenizer_files
from finetune.data.tokenization.base import CONFIG_FILE, SETTINGS_KEY, Tokenizer, read_optional_json
from finetune.data.tokenization.control_tokens import ControlTokenMode
from model.formats.json_file import Json


def load_tokenizer(
    directory: Path,
    template: str | None = None,
    template_variables: Json | None = None,
    new_tokens: Sequence[str] = (),
    control_tokens: ControlTokenMode | None = None,
) -> Tokenizer:
    """Load the tokenizer in `directory`, importing only the library that it needs.

    `tokenizer.json` is preferred, unless it has no chat template and the directory also has a
    Mistral tokenizer file other than a plain `tokenizer.model`. Alone, a plain `tokenizer.model`
    has Mistral's first chat format only if there is no template.

    Args:
        template: Jinja source that replaces the model's chat template.
        template_variables: Default values for variables of the chat template.
        new_tokens: Control tokens to add to the vocabulary.
        control_tokens: What their spellings mean. If None, what they meant in training.
    """
    mistral_file = find_mistral_tokenizer(directory)
    settings = read_optional_json(directory / CONFIG_FILE).get(SETTINGS_KEY, {})
    mode = control_tokens or settings.get("control_tokens", "auto")
    json_file = directory / "tokenizer.json"
    is_versioned = mistral_file is not None and mistral_file.name != "tokenizer.model"
    if json_file.is_file() or (mistral_file and not is_versioned):
        from finetune.data.tokenization.hf import HFTokenizer, read_chat_template

        template = template or read_chat_template(directory)
        if template or (json_file.is_file() and not is_versioned):
            return HFTokenizer(
                json_file if json_file.is_file() else directory / "tokenizer.model",
                template,
                template_variables or {},
                new_tokens,
                settings.get("new_tokens", []),
                mode,
            )
    if not mistral_file:
        raise UserError(
            f"{directory} has no tokenizer: it needs tokenizer.json, tekken.json or "
            "tokenizer.model.v3"
        )
    if template or template_variables or new_tokens:
        raise UserError(
            "data.chat_template, data.chat_template_kwargs and new_tokens do not apply to "
            f"{mistral_file}, because a Mistral tokenizer has a built-in chat format. Remove them."
        )
    from finetune.data.tokenization.mistral import MistralTokenizer

    return MistralTokenizer(mistral_file, mode)


def find_mistral_tokenizer(directory: Path) -> Path | None:
    """Return the SentencePiece or Tekken file in `directory`, or None if there is none."""
    files = [
        file
        for file in list_tokenizer_files(directory)
        if ".model" in file.name or file.name.startswith("tekken")
    ]
    # A tokenizer.model often accompanies tokenizer.model.v3, and would be loaded as version 1.
    return max(files, key=lambda file: file.name != "tokenizer.model", default=None)
