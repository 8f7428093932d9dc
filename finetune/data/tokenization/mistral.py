"""Mistral's SentencePiece and Tekken tokenizers, through mistral-common."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.messages import AssistantMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import mistral
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

from finetune.core.cache import hash_file, hash_json
from finetune.core.errors import UserError
from finetune.data.messages import Chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.tokenization.base import Tokenizer, count_template_arguments
from finetune.data.tokenization.control_tokens import (
    ESCAPE_SEQUENCE,
    ControlTokenMode,
    ControlTokens,
    compile_alternatives,
)
from finetune.data.tokenization.turns import Turn, render_turns
from model.formats.json_file import Json


class MistralTokenizer(Tokenizer):
    """A tokenizer whose chat format is defined by the version of `file`, not by a template."""

    def __init__(self, file: Path, mode: ControlTokenMode) -> None:
        self.directory = file.parent
        try:
            self._chat_tokenizer: Any = mistral.MistralTokenizer.from_file(file)
        except (MistralCommonException, ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"{file} cannot be read as a Mistral tokenizer: {error}") from None
        self._instruct_tokenizer: Any = self._chat_tokenizer.instruct_tokenizer
        self._text_tokenizer: Any = self._instruct_tokenizer.tokenizer
        self._version = int(self._text_tokenizer.version.value.removeprefix("v"))
        self.bos_ids = [self._text_tokenizer.bos_id]
        self.eos_id = self._text_tokenizer.eos_id
        self.stop_ids = {self.eos_id}
        self.control_token_ids = frozenset(self._text_tokenizer.special_ids)
        self._answer_stop_id = self.eos_id
        self.fingerprint = hash_json(
            hash_file(file), self._version, version("mistral-common"), mode
        )

        get_spelling = self._text_tokenizer.id_to_piece
        self._ids_by_spelling = {get_spelling(index): index for index in self.control_token_ids}
        self._spelling_pattern = compile_alternatives(self._ids_by_spelling)
        self._control_tokens = ControlTokens(
            mode,
            self._ids_by_spelling,
            [get_spelling(self.eos_id)],
            plain_prompt=f"{get_spelling(self.bos_ids[0])}[INST][/INST]",
        )
        # mistral-common encodes all text of a chat through this method.
        self._encode_plain_text = self._text_tokenizer.encode
        self._adds_space = self.decode(self._encode_plain_text("a", False, False), True) != "a"
        self._text_tokenizer.encode = self._encode_with_delimiters  # type: ignore[method-assign]

    def decode(self, tokens: Sequence[int], keep_control_tokens: bool = False) -> str:
        # A model's vocabulary may be padded beyond its tokenizer's.
        valid_tokens = [int(token) for token in tokens if token < self._text_tokenizer.n_words]
        policy = SpecialTokenPolicy.KEEP if keep_control_tokens else SpecialTokenPolicy.IGNORE
        text = self._text_tokenizer.decode(valid_tokens, special_token_policy=policy)
        if keep_control_tokens:
            # With KEEP, mistral-common returns SentencePiece's raw spellings.
            return text.replace("▁", " ").replace("<0x0A>", "\n")
        return text

    def list_vocabulary(self) -> list[str]:
        return list(self._text_tokenizer.vocab())

    def _encode_with_delimiters(self, s: str, bos: bool, eos: bool) -> list[int]:
        return (
            (self.bos_ids if bos else []) + self._encode_escaped(s) + ([self.eos_id] if eos else [])
        )

    def _encode_escaped(self, text: str) -> list[int]:
        text.encode()  # This raises UnicodeError for an unpaired surrogate.
        tokens: list[int] = []
        start = 0
        for match in self._spelling_pattern.finditer(text):
            tokens += self._encode_plain_text(
                text[start : match.start()].replace(ESCAPE_SEQUENCE, ""), False, False
            )
            tokens.append(self._ids_by_spelling[match[0]])
            start = match.end()
            if self._adds_space and text.startswith(" ", start):  # SentencePiece restores it.
                start += 1
        return tokens + self._encode_plain_text(
            text[start:].replace(ESCAPE_SEQUENCE, ""), False, False
        )

    def _encode_escaped_prompt(self, chat: Chat) -> list[int]:
        _validate_unicode([chat.messages, chat.tools])
        if self._version == 1 and chat.uses_tools:
            raise InvalidRowError(
                "Mistral's v1 chat format does not support tools. Use a later model"
            )
        tools = [{"function": {"parameters": {}} | tool["function"]} for tool in chat.tools]
        with _translate_format_errors():
            messages = [_convert_message(message) for message in chat.messages]
            request: Any = ChatCompletionRequest.model_validate(
                {"messages": messages, "tools": tools or None}
            )
            return self._chat_tokenizer.encode_chat_completion(request).tokens

    def _encode_escaped_turns(self, chat: Chat, counts: Counter[str]) -> Iterable[Turn[list[int]]]:
        def encode_last_turn(messages: list[Json]) -> tuple[list[int], list[int]]:
            prompt = self._encode_escaped_prompt(Chat(messages[:-1], chat.tools, []))
            _validate_unicode(messages[-1])
            with _translate_format_errors():
                # The inference server generates call ids, so the model is not trained on them.
                fields = _convert_message(messages[-1], keep_call_ids=self._version >= 13)
                message = AssistantMessage.model_validate(fields)
                return prompt, self._instruct_tokenizer.encode_assistant_message(message, False)

        count_template_arguments(chat, (), counts)
        return render_turns(chat.messages, chat.trained_indices, encode_last_turn)


def _validate_unicode(value: Any) -> None:
    """Raise UnicodeError if a string in the JSON `value` has an unpaired surrogate."""
    json.dumps(value, ensure_ascii=False).encode()


@contextmanager
def _translate_format_errors() -> Iterator[None]:
    """Convert mistral-common's validation errors to InvalidRowError."""
    try:
        yield
    except UnicodeError:
        raise
    except (MistralCommonException, ValueError, AssertionError, NotImplementedError) as error:
        # The rest of the error quotes the message, which would prevent grouping rows by cause.
        reason = str(error).partition(" role=")[0].partition("\n")[0][:160]
        raise InvalidRowError(f"Mistral's chat format rejects the chat: {reason}") from None


def _convert_message(message: Json, keep_call_ids: bool = True) -> Json:
    """Return `message` in mistral-common's schema, in which the call id "null" means none."""
    converted = dict(message)
    if reasoning := converted.pop("reasoning_content", None):
        converted["content"] = [
            {"type": "thinking", "thinking": reasoning},
            {"type": "text", "text": message["content"]},
        ]
    if calls := message.get("tool_calls"):
        converted["content"] = converted["content"] or None
        converted["tool_calls"] = []
        for call in calls:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            converted["tool_calls"].append(
                {
                    "id": call["id"] if keep_call_ids else "null",
                    "function": call["function"] | {"arguments": arguments},
                }
            )
    return converted
