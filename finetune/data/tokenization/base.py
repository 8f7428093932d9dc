"""The interface of all tokenizers."""

import json
import shutil
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from finetune.core.tokenizer_files import list_tokenizer_files
from finetune.data.messages import Chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.tokenization.control_tokens import ControlTokens
from finetune.data.tokenization.text_chunks import TextChunk, encode_with_context
from finetune.data.tokenization.turns import Turn, count_common_prefix
from model.formats.json_file import Json, read_json, write_json

CONFIG_FILE = "tokenizer_config.json"
# The key in `CONFIG_FILE` of the settings that inference needs from training.
SETTINGS_KEY = "finetune"
_MAX_COUNTED_ARGUMENT_CHARACTERS = 32


def read_optional_json(path: Path) -> Json:
    """Return the object in the file at `path`, or an empty one if the file does not exist."""
    return read_json(path) if path.is_file() else {}


class Tokenizer(ABC):
    """A model's vocabulary and chat format.

    The methods that encode raise InvalidRowError for a chat that the format cannot represent,
    and UnicodeError for text with an unpaired surrogate. They add numbers of rows to `counts`:
    `chats`, `rendered_chats`, `control_spelling:TOKEN`, `template_drops:DESCRIPTION`,
    `template_argument:NAME=JSON` and `unused_template_argument:NAME`.

    Attributes:
        directory: The directory that contains the tokenizer files.
        fingerprint: A hash of everything that affects the tokens, for the token cache's key.
        bos_ids: The tokens that start a document. It may be empty.
        eos_id: The token that ends a document.
        stop_ids: The tokens that end an answer.
        control_token_ids: The tokens that text does not produce, unless it is parsed.
        has_chat_format: False for a model without a chat template.
        undeclared_stop_ids: Stop tokens that the template uses and the model's configs omit.
        extended_vocab_size: The vocabulary size including `new_tokens`, or 0 if there are none.
    """

    directory: Path
    fingerprint: str
    bos_ids: list[int]
    eos_id: int
    stop_ids: set[int]
    control_token_ids: frozenset[int]
    has_chat_format: bool = True
    undeclared_stop_ids: frozenset[int] = frozenset()
    extended_vocab_size: int = 0
    _control_tokens: ControlTokens
    _answer_stop_id: int

    def encode(self, text: str) -> list[int]:
        """Encode plain text without BOS or EOS. Spellings are tokens only in the mode `parse`."""
        return self._encode_escaped(self._control_tokens.escape_text(text))

    @abstractmethod
    def decode(self, tokens: Sequence[int], keep_control_tokens: bool = False) -> str:
        """Decode `tokens`. Control tokens are omitted unless `keep_control_tokens` is true."""

    @abstractmethod
    def list_vocabulary(self) -> list[str]:
        """Return the spelling of each token except added tokens, ordered by id."""

    def encode_prompt(self, chat: Chat) -> list[int]:
        """Return the prompt from which the model generates the next assistant turn of `chat`."""
        escaped_chat, _ = self._control_tokens.escape_chat(chat, Counter())
        if self._is_prerendered(escaped_chat.messages):
            return self._encode_prerendered_prompt(escaped_chat)
        return self._encode_escaped_prompt(escaped_chat)

    def encode_document(self, chunk: TextChunk, counts: Counter[str] | None = None) -> list[int]:
        """Encode plain text, with BOS before a document's first chunk and EOS after its last."""
        if counts is not None:
            self._control_tokens.count_document(chunk, counts)
        tokens = encode_with_context(self.encode, chunk.context, chunk.text)
        is_parsed = self._control_tokens.mode == "parse"
        has_bos = is_parsed and tokens[: len(self.bos_ids)] == self.bos_ids
        has_eos = is_parsed and self._ends_with_eos(tokens)
        prefix = [] if chunk.context or has_bos else self.bos_ids
        suffix = [self.eos_id] if chunk.is_last and not has_eos else []
        return prefix + tokens + suffix

    def encode_chat(
        self, chat: Chat, counts: Counter[str] | None = None
    ) -> list[tuple[array[int], list[slice]]]:
        """Return the training samples of `chat`, each as its uint32 tokens and its target spans.

        A turn extends the previous sample if its prompt starts with that sample's tokens. It
        starts a new sample otherwise, as happens when a template rewrites earlier turns.
        """
        counts = Counter() if counts is None else counts
        escaped_chat, trailing_stops = self._control_tokens.escape_chat(chat, counts)
        if self._is_prerendered(escaped_chat.messages[:-1]):
            turns = self._encode_prerendered_turn(escaped_chat)
        else:
            turns = self._encode_escaped_turns(escaped_chat, counts)
        samples: list[tuple[array[int], list[slice]]] = []
        tokens = array("I")
        spans: list[slice] = []
        # The previous turn's stop token, if the data replaced it in `tokens`.
        rendered_stop = None
        for index, turn in zip(chat.trained_indices, turns, strict=True):
            suffix = array("I", turn.prompt_suffix)
            previous_tail = tokens[turn.shared_length :]
            if samples and rendered_stop is None and suffix[: len(previous_tail)] == previous_tail:
                tokens += suffix[len(previous_tail) :]
            else:
                if rendered_stop is not None:
                    tokens = tokens[:-1] + array("I", [rendered_stop])
                tokens = tokens[: turn.shared_length] + suffix
                spans = []
                samples.append((tokens, spans))
            start = len(tokens)
            tokens.fromlist(turn.answer)
            if index in chat.masked_spans:
                spans += self._find_unmasked_spans(chat, index, turn.answer, start)
            else:
                spans.append(slice(start, len(tokens)))
            rendered_stop = None
            if index in trailing_stops:
                stop_id = self._encode_escaped(trailing_stops[index])[-1]
                if stop_id != tokens[-1]:
                    rendered_stop = tokens[-1]
                    tokens[-1] = stop_id
        counts["chats"] += 1
        return samples

    def adopt_template_arguments(self, counts: Counter[str]) -> None:
        """Make the template arguments of most training chats the defaults of prompts and `save`.

        `counts` is the sum of `TokenFile.counts` over the training files.
        """
        return

    def save(self, directory: Path) -> None:
        """Write the files from which `load_tokenizer(directory)` restores this tokenizer."""
        for file in list_tokenizer_files(self.directory):
            shutil.copyfile(file, directory / file.name)
        settings: Json = {}
        if self._control_tokens.mode == "parse":
            settings["control_tokens"] = "parse"
        if self._control_tokens.answer_tokens:
            settings["new_tokens"] = sorted(self._control_tokens.answer_tokens)
        config = read_optional_json(directory / CONFIG_FILE)
        if settings != config.get(SETTINGS_KEY, {}):
            write_json(directory / CONFIG_FILE, config | {SETTINGS_KEY: settings})

    @abstractmethod
    def _encode_escaped(self, text: str) -> list[int]:
        """Encode `text`, in which each spelling that is not escaped is a control token."""

    @abstractmethod
    def _encode_escaped_prompt(self, chat: Chat) -> list[int]:
        """Encode the prompt of a chat from `ControlTokens.escape_chat`."""

    @abstractmethod
    def _encode_escaped_turns(self, chat: Chat, counts: Counter[str]) -> Iterable[Turn[list[int]]]:
        """Encode each trained turn of such a chat. An answer includes its stop token."""

    def _ends_with_eos(self, tokens: list[int]) -> bool:
        """A rendered chat often has a newline after its last token."""
        return tokens[-1:] == [self.eos_id] or (
            tokens[-2:-1] == [self.eos_id] and self.decode(tokens[-1:]).isspace()
        )

    def _is_prerendered(self, context: list[Json]) -> bool:
        """Whether `context` is one message that holds a rendered prompt, and needs no template."""
        return (
            self._control_tokens.mode == "parse"
            and len(context) == 1
            and self._control_tokens.is_rendered_prompt(context[0])
        )

    def _encode_prerendered_prompt(self, chat: Chat) -> list[int]:
        tokens = self._encode_escaped(chat.messages[0]["content"])
        return tokens if tokens[: len(self.bos_ids)] == self.bos_ids else self.bos_ids + tokens

    def _encode_prerendered_turn(self, chat: Chat) -> Iterable[Turn[list[int]]]:
        question, answer = chat.messages
        if chat.uses_tools or "reasoning_content" in answer:
            raise InvalidRowError(
                "the prompt is already rendered, so tools and reasoning must be a part of the text"
            )
        tokens = encode_with_context(self._encode_escaped, question["content"], answer["content"])
        return [Turn(0, self._encode_prerendered_prompt(chat), [*tokens, self._answer_stop_id])]

    def _find_unmasked_spans(
        self, chat: Chat, index: int, answer: list[int], offset: int
    ) -> list[slice]:
        """Return the spans of `answer`, shifted by `offset`, that overlap no masked characters."""
        message = chat.messages[index]
        content = message["content"]
        reasoning = message.get("reasoning_content", "").strip()
        for keep_control_tokens in (False, True):
            text = self.decode(answer, keep_control_tokens)
            reasoning_end = text.find(reasoning) + len(reasoning)
            if (content_start := text.find(content.strip(), reasoning_end)) >= 0:
                break
        else:
            raise InvalidRowError(
                "the chat template rewrites an answer that is only partly trained, so the parts "
                "cannot be located. Train the whole message, or none of it"
            )
        content_end = content_start + len(content.strip())
        shift = content_start - (len(content) - len(content.lstrip()))

        def count_characters(token_count: int) -> float:
            """A character whose bytes are incomplete counts as a half."""
            prefix = self.decode(answer[:token_count], keep_control_tokens)
            complete_count = count_common_prefix(prefix, text)
            return complete_count + (0.5 if len(prefix) > complete_count else 0)

        spans = []
        start = 0
        token_counts = range(len(answer))  # The stop token is always a target.
        for masked_start, masked_end in chat.masked_spans[index]:
            first_character = max(masked_start + shift, content_start)
            end_character = min(masked_end + shift, content_end)
            if first_character >= end_character:
                continue
            end = bisect_left(token_counts, first_character + 0.5, key=count_characters) - 1
            if end > start:
                spans.append(slice(offset + start, offset + end))
            start = min(
                bisect_left(token_counts, float(end_character), key=count_characters),
                len(answer) - 1,
            )
        return [*spans, slice(offset + start, offset + len(answer))]


def count_template_arguments(
    chat: Chat, variable_names: Container[str], counts: Counter[str]
) -> None:
    """Count the arguments of `chat`. Reject a list or an object that is not in `variable_names`."""
    for name, value in chat.template_arguments.items():
        if name in variable_names:
            text = json.dumps(value, ensure_ascii=False)
            if len(text) <= _MAX_COUNTED_ARGUMENT_CHARACTERS:
                counts[f"template_argument:{name}={text}"] += 1
        elif value and isinstance(value, list | dict):
            raise InvalidRowError(
                f"the model's chat format does not read `{name[:40]}`, so it would be dropped. "
                "Move it into a message, set data.chat_template, or list it in data.ignore_fields"
            )
        else:
            counts[f"unused_template_argument:{name}"] += 1
