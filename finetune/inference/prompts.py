"""Builds a prompt's tokens with the row parser and the chat format that training uses."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from finetune.core.errors import UserError
from finetune.data.messages import Chat, read_chat
from finetune.data.prompt_config import read_prompt_config
from finetune.data.row_parser import RowParser
from finetune.data.tokenization import Tokenizer, load_tokenizer
from finetune.engine.model_source import ModelSource
from model.formats.json_file import Json

# Text, a list of messages, a data row, or a row that has been parsed.
Prompt = str | list[Json] | Json | Chat


def is_single_prompt(value: Any) -> bool:
    """Distinguish one prompt, which may be a list of messages, from a sequence of prompts."""
    if isinstance(value, str | dict | Chat):
        return True
    first = value[0] if value else None
    return isinstance(first, dict) and any(key.lower() in ("role", "from") for key in first)


class PromptBuilder:
    """Applies the settings that `source` was trained with. It loads no weights.

    Attributes:
        parser: Parses rows with the run's column mapping and prompt template.
        default_system: The run's `data.system`, or None.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        stored = read_prompt_config(source.tokenizer_directory)
        self.default_system = stored.system
        self.parser = RowParser.from_args(replace(stored, system=None), is_chat_source=True)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The source's tokenizer, which is loaded on first use."""
        return load_tokenizer(self._source.tokenizer_directory)

    def format_user_message(self, text: str) -> Json:
        """Return the message for `text`, inserted into a prompt template that has one field.

        Text that already has the template's form is unchanged.
        """
        parts = self.parser.split_prompt_template()
        if parts and not (text.startswith(parts[0]) and text.endswith(parts[1])):
            text = parts[0] + text + parts[1]
        return {"role": "user", "content": text}

    def encode_prompt(
        self, prompt: Prompt, system: str | None, tools: list[Json] | None, raw: bool
    ) -> list[int]:
        """Return the tokens of `prompt`. The arguments are as in `Model.generate`."""
        tokenizer = self.tokenizer
        is_continuation = raw or not (tokenizer.has_chat_format or system or tools)
        if isinstance(prompt, str) and is_continuation:
            # Generation needs at least one token, so an empty prompt becomes the EOS token.
            token_ids = (tokenizer.bos_ids + tokenizer.encode(prompt)) or [tokenizer.eos_id]
        else:
            token_ids = tokenizer.encode_prompt(self._build_chat(prompt, system, tools))
        max_positions = self._source.config.max_positions
        if len(token_ids) >= max_positions:
            raise UserError(
                f"The prompt has {len(token_ids):,} tokens, but must be shorter than the model's "
                f"context length of {max_positions:,}."
            )
        return token_ids

    def _build_chat(self, prompt: Prompt, system: str | None, tools: list[Json] | None) -> Chat:
        if isinstance(prompt, str):
            prompt = [self.format_user_message(prompt)]
        chat = prompt if isinstance(prompt, Chat) else self.parser.parse_prompt(prompt).prompt
        if tools:
            chat = replace(chat, tools=read_chat([], tools).tools)
        has_system = chat.messages[0]["role"] == "system"
        if system is None:
            if has_system:
                return chat
            system = self.default_system
        messages = chat.messages[1:] if has_system else chat.messages
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        return replace(chat, messages=messages)
