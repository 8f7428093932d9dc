"""The Hugging Face tokenizer format: `tokenizer.json`, with an optional Jinja chat template."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from finetune.core.cache import hash_file, hash_json
from finetune.core.errors import UserError
from finetune.data.messages import Chat
from finetune.data.tokenization.backend import (
    compile_backend,
    create_encode_function,
    get_added_tokens,
    load_backend,
    serialize_with_added_tokens,
)
from finetune.data.tokenization.base import (
    CONFIG_FILE,
    Tokenizer,
    count_template_arguments,
    read_optional_json,
)
from finetune.data.tokenization.chat_renderer import ChatRenderer
from finetune.data.tokenization.chat_template import (
    ChatTemplate,
    pin_date,
    prepend_variable_defaults,
)
from finetune.data.tokenization.control_tokens import (
    ESCAPE_SEQUENCE,
    ControlTokenMode,
    ControlTokens,
    compile_alternatives,
)
from finetune.data.tokenization.message_format import (
    ANSWER,
    QUESTION,
    REASONED_ANSWER,
    TOOL_CALL,
    MessageFormat,
)
from finetune.data.tokenization.text_chunks import encode_with_context
from finetune.data.tokenization.turns import Turn
from model.formats.json_file import Json, read_json, write_json

_TEMPLATE_FILE = "chat_template.jinja"
# How many preceding tokens are re-encoded as the context of a continuation.
_CONTEXT_TOKENS = 4
# Many vocabularies do not declare the markers of their chat format as special tokens.
_MARKER_PATTERN = re.compile(r"<.+>|\[.+\]")
_COMMON_MARKER_PATTERN = re.compile(r"</?(?:think|tool_call|tool_response)>")


def read_chat_template(directory: Path) -> str | None:
    """Return the Jinja source of the chat template in `directory`, or None if there is none.

    The named templates `default` and `tool_use` are combined into one that selects by `tools`.
    """
    if (directory / _TEMPLATE_FILE).is_file():
        return (directory / _TEMPLATE_FILE).read_text(encoding="utf-8-sig")
    stored_template = read_optional_json(directory / CONFIG_FILE).get("chat_template")
    if not isinstance(stored_template, list):
        return stored_template
    sources_by_name = {entry["name"]: entry["template"] for entry in stored_template}
    default_source = sources_by_name["default"]
    tool_use_source = sources_by_name.get("tool_use", default_source)
    return "{% if tools %}" + tool_use_source + "{% else %}" + default_source + "{% endif %}"


def pin_template_date(directory: Path) -> None:
    """Make the template in `directory` render the date of training, if it prints the date."""
    source = read_chat_template(directory)
    if source and pin_date(source) != source:
        (directory / _TEMPLATE_FILE).write_text(pin_date(source), encoding="utf-8")


def _read_special_tokens(directory: Path) -> dict[str, str]:
    """Return the spelling of each special token by its config key, such as `eos_token`."""
    settings = read_optional_json(directory / "special_tokens_map.json")
    settings |= read_optional_json(directory / CONFIG_FILE)
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, dict | str)
    }


class HFTokenizer(Tokenizer):
    """A tokenizer backed by the `tokenizers` library.

    Args:
        file: A `tokenizer.json`, or a SentencePiece model.
        template: Jinja source, or None.
        template_variables: Default values for variables of the template.
        new_tokens: Control tokens to add to the vocabulary.
        saved_new_tokens: Those that an earlier run added.
    """

    def __init__(
        self,
        file: Path,
        template: str | None,
        template_variables: Json,
        new_tokens: Sequence[str],
        saved_new_tokens: Sequence[str],
        mode: ControlTokenMode,
    ) -> None:
        # Files are tokenized in forked processes, and the library's thread pool is not fork-safe.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.directory = file.parent
        definition = None if file.suffix == ".json" else _convert_sentencepiece_file(file)
        editable_backend, backend = load_backend(file, new_tokens, definition)
        self._set_backend(backend)
        self._json_to_save = None
        if new_tokens or definition:
            self._json_to_save = serialize_with_added_tokens(
                definition or read_json(file), self._added_tokens
            )
        if new_tokens:
            self.extended_vocab_size = backend.get_vocab_size()
        special_tokens = _read_special_tokens(self.directory)
        if definition:
            special_tokens = {"bos_token": "<s>", "eos_token": "</s>"} | special_tokens
        self.bos_ids = self._find_bos_ids()

        source = template and prepend_variable_defaults(template, template_variables)
        self.has_chat_format = bool(source)
        self._template = ChatTemplate(source, special_tokens) if source else None
        self._default_arguments: Json = {}
        declared_stop_ids = self._read_declared_stop_ids(special_tokens)
        self.eos_id = self._answer_stop_id = declared_stop_ids[0]
        self.stop_ids = set(declared_stop_ids)
        plain_prompt = ""
        if self._template:
            added_spellings = {token.content for token in self._added_tokens.values()}
            message_format = MessageFormat(self._template, added_spellings)
            plain_prompt = message_format.try_render([QUESTION], add_generation_prompt=True)
            self._add_template_stop_ids(message_format)
        self.undeclared_stop_ids = frozenset(self.stop_ids - set(declared_stop_ids))
        self._stop_spellings = list(
            map(self._get_token_text, [self.eos_id, *sorted(self.stop_ids - {self.eos_id})])
        )
        self._stop_pattern = compile_alternatives(self._stop_spellings)
        self._renderer = self._template and ChatRenderer(
            self._template, message_format, self._stop_spellings, template_variables
        )

        self.control_token_ids = self._find_control_token_ids(source or "")
        self._control_tokens = ControlTokens(
            mode,
            [self._added_tokens[token_id].content for token_id in self.control_token_ids],
            self._stop_spellings,
            [*new_tokens, *saved_new_tokens],
            plain_prompt,
            self._template.searched_strings if self._template else (),
        )
        self._hidden_ids = {
            token_id
            for token_id, token in self._added_tokens.items()
            if token.special and token.content not in self._control_tokens.answer_tokens
        }
        self._enable_escaping(editable_backend)

        self._reencode_tokens_cached = lru_cache(maxsize=256)(self._reencode_tokens)
        # The first message is often a system prompt that every row repeats.
        self._encode_first_message_cached = lru_cache(maxsize=16)(self._encode_in_chunks)
        self.fingerprint = hash_json(
            hash_json(definition) if definition else hash_file(file),
            source,
            sorted(template_variables),
            special_tokens,
            sorted(self.stop_ids),
            [new_tokens, saved_new_tokens],
            mode,
        )

    def decode(self, tokens: Sequence[int], keep_control_tokens: bool = False) -> str:
        if not keep_control_tokens:
            tokens = [token for token in tokens if token not in self._hidden_ids]
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def list_vocabulary(self) -> list[str]:
        ids_by_spelling = self._backend.get_vocab(with_added_tokens=False)
        return sorted(ids_by_spelling, key=ids_by_spelling.__getitem__)

    def adopt_template_arguments(self, counts: Counter[str]) -> None:
        self._default_arguments = {}
        for key, row_count in counts.items():
            kind, _, assignment = key.partition(":")
            if kind == "template_argument" and 2 * row_count > counts["chats"]:
                name, _, value = assignment.partition("=")
                self._default_arguments[name] = json.loads(value)

    def save(self, directory: Path) -> None:
        """Also write the template as it was trained, a changed vocabulary and new stop tokens."""
        super().save(directory)
        if self._template:
            source = pin_date(
                prepend_variable_defaults(self._template.source, self._default_arguments)
            )
            if source != read_chat_template(self.directory):
                (directory / _TEMPLATE_FILE).write_text(source, encoding="utf-8")
        if self._json_to_save:
            (directory / "tokenizer.json").write_text(self._json_to_save, encoding="utf-8")
        if self.undeclared_stop_ids:
            file = directory / "generation_config.json"
            write_json(file, read_optional_json(file) | {"eos_token_id": sorted(self.stop_ids)})

    def _encode_escaped_prompt(self, chat: Chat) -> list[int]:
        chat = replace(chat, template_arguments=self._default_arguments | chat.template_arguments)
        return self._encode_in_chunks(self._require_renderer().render_prompt(chat))

    def _encode_escaped_turns(self, chat: Chat, counts: Counter[str]) -> Iterator[Turn[list[int]]]:
        renderer = self._require_renderer()
        chat = renderer.select_thinking_mode(chat)
        if self._template and chat.template_arguments:
            count_template_arguments(chat, self._template.variable_names, counts)
        # The previous turn's prompt and answer. Their tokens are reused as far as they are shared.
        text = ""
        tokens: list[int] = []
        is_answer_reusable = False
        for shared_length, prompt_suffix, answer_text in renderer.render_turns(chat, counts):
            if is_answer_reusable and prompt_suffix.startswith(text[shared_length:]):
                kept_characters = len(text)
                text += prompt_suffix[kept_characters - shared_length :]
            else:
                kept_characters = self._truncate_to_stop_token(tokens, text, shared_length)
                text = text[:shared_length] + prompt_suffix
            new_tokens = (
                self._encode_continuation(tokens, text[kept_characters:]) if tokens else None
            )
            if new_tokens is None:
                tokens = []
                new_tokens = self._encode_whole_prompt(text)
            shared_token_count = len(tokens)
            tokens += new_tokens
            answer = self._encode_continuation(tokens, answer_text)
            is_answer_reusable = bool(answer)
            # If a token would span the prompt and the answer, the answer is encoded alone, because
            # inference fixes the prompt's tokens.
            answer = answer or self._encode_in_chunks(answer_text)
            yield Turn(shared_token_count, new_tokens, answer)
            text += answer_text
            tokens += answer

    def _truncate_to_stop_token(self, tokens: list[int], text: str, max_length: int) -> int:
        """Truncate the `tokens` of `text` after the last stop token within `max_length` characters.

        Returns the length of the text of the remaining tokens.
        """
        if not max_length or not self.stop_ids <= self._added_tokens.keys():
            tokens.clear()
            return 0
        length = 0
        for spelling in self._stop_spellings:
            if (start := text.rfind(spelling, length, max_length)) >= 0:
                length = start + len(spelling)
        later_stop_count = len(self._stop_pattern.findall(text, length))
        while tokens and (later_stop_count or tokens[-1] not in self.stop_ids):
            later_stop_count -= tokens.pop() in self.stop_ids
        return length

    def _set_backend(self, backend: Any) -> None:
        self._backend = backend
        self._encode_with_backend = create_encode_function(backend)
        self._added_tokens = get_added_tokens(backend)

    def _read_declared_stop_ids(self, special_tokens: dict[str, str]) -> list[int]:
        """Return the EOS tokens that the model's configs name, with the tokenizer's own first."""
        eos_id = self._backend.token_to_id(special_tokens.get("eos_token", ""))
        stop_ids = [] if eos_id is None else [eos_id]
        for name in ("generation_config.json", "config.json"):
            value = read_optional_json(self.directory / name).get("eos_token_id")
            if value is None:
                continue
            token_ids = value if isinstance(value, list) else [value]
            # A config with a default `eos_token_id` may name an ordinary token of this vocabulary.
            stop_ids += [token_id for token_id in token_ids if token_id in self._added_tokens]
        if not stop_ids:
            raise UserError(
                f"{self.directory} defines no EOS token. Set eos_token in tokenizer_config.json."
            )
        return stop_ids

    def _add_template_stop_ids(self, message_format: MessageFormat) -> None:
        """Add the special tokens that end an answer and a tool call. Configs often omit them."""

        def list_special_ids(text: str) -> list[int]:
            return [
                token_id
                for token_id in self._encode_escaped(text)
                if token_id in self._added_tokens and self._added_tokens[token_id].special
            ]

        def render_answer(message: Json) -> str:
            return message_format.try_render([QUESTION, message]).partition("QUESTION")[2]

        # A token that also ends the reasoning does not end the turn.
        reasoning_end = render_answer(REASONED_ANSWER).partition("REASONING")[2]
        inner_ids = list_special_ids(reasoning_end.partition("ANSWER")[0])
        closing_ids = list_special_ids(render_answer(ANSWER).partition("ANSWER")[2])
        answer_stop_ids = [token_id for token_id in closing_ids if token_id not in inner_ids]
        if not answer_stop_ids:
            return
        self._answer_stop_id = answer_stop_ids[0]
        self.stop_ids.add(self._answer_stop_id)
        # With two calls, a token that only separates them occurs twice.
        two_calls = TOOL_CALL | {"tool_calls": TOOL_CALL["tool_calls"] * 2}
        call_ids = list_special_ids(render_answer(two_calls).partition("CALLED")[2])
        if call_ids and self.stop_ids.isdisjoint(call_ids) and call_ids.count(call_ids[-1]) == 1:
            self.stop_ids.add(call_ids[-1])

    def _find_control_token_ids(self, source: str) -> frozenset[int]:
        """Return the special tokens, and the other added tokens that the template `source` uses."""
        return frozenset(
            token_id
            for token_id, token in self._added_tokens.items()
            if token.special
            or token_id in self.stop_ids
            or _COMMON_MARKER_PATTERN.fullmatch(token.content)
            or (_MARKER_PATTERN.fullmatch(token.content) and token.content in source)
        )

    def _find_bos_ids(self) -> list[int]:
        """Return the tokens that the tokenizer's post-processor inserts before a text."""
        with_special_tokens = self._backend.encode("a").ids
        text_start = with_special_tokens.index(self._encode_escaped("a")[0])
        return with_special_tokens[:text_start]

    def _enable_escaping(self, editable_backend: Any) -> None:
        """Remove `ESCAPE_SEQUENCE` in the normalizer, which runs after tokens are matched."""
        for token_id in sorted(self.control_token_ids):
            token = self._added_tokens[token_id]
            # A `normalized` token would be matched after the escape sequence has been removed.
            if token.normalized:
                replacement = tokenizers.AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                editable_backend.add_special_tokens([replacement])
        normalizer_steps: list[Any] = [normalizers.Replace(ESCAPE_SEQUENCE, "")]
        if editable_backend.normalizer is not None:
            normalizer_steps.append(editable_backend.normalizer)
        editable_backend.normalizer = normalizers.Sequence(normalizer_steps)
        self._set_backend(compile_backend(editable_backend))

    def _get_token_text(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def _require_renderer(self) -> ChatRenderer:
        if not self._renderer:
            raise UserError(
                f"{self.directory} has no chat template, so it is probably a base model. Use its "
                "instruct version, or set data.chat_template to a Jinja file or to another model."
            )
        return self._renderer

    def _encode_escaped(self, text: str) -> list[int]:
        # This raises UnicodeError for an unpaired surrogate. The library's own error is unclear.
        text.encode()
        return self._encode_with_backend(text)

    def _encode_in_chunks(self, text: str) -> list[int]:
        return encode_with_context(self._encode_escaped, "", text)

    def _reencode_tokens(self, tokens: tuple[int, ...]) -> tuple[str, list[int]]:
        """Return the text of `tokens`, and the tokens that this text has when encoded alone."""
        text = self.decode(tokens, keep_control_tokens=True)
        return text, self._encode_escaped(text)

    def _encode_continuation(self, preceding_tokens: list[int], text: str) -> list[int] | None:
        """Return the tokens of `text` after `preceding_tokens`, or None if it would alter them."""
        context_text, context_tokens = self._reencode_tokens_cached(
            tuple(preceding_tokens[-_CONTEXT_TOKENS:])
        )
        joint_tokens = self._encode_in_chunks(context_text + text)
        if joint_tokens[: len(context_tokens)] != context_tokens:
            return None
        return joint_tokens[len(context_tokens) :]

    def _encode_whole_prompt(self, text: str) -> list[int]:
        if first_stop := self._stop_pattern.search(text):
            first_tokens = self._encode_first_message_cached(text[: first_stop.end()])
            remaining_tokens = self._encode_continuation(first_tokens, text[first_stop.end() :])
            if remaining_tokens is not None:
                return first_tokens + remaining_tokens
        return self._encode_in_chunks(text)


def _convert_sentencepiece_file(file: Path) -> Json:
    from finetune.data.tokenization.sentencepiece_conversion import convert_sentencepiece

    config = read_optional_json(file.with_name(CONFIG_FILE))
    return convert_sentencepiece(
        file, config, read_optional_json(file.with_name("added_tokens.json"))
    )
