"""The meaning of a control token's spelling in the data, as `data.control_tokens` selects it."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import replace
from typing import Any, Literal

from finetune.data.messages import Chat
from finetune.data.tokenization.reasoning import match_inline_reasoning
from finetune.data.tokenization.text_chunks import TextChunk
from model.formats.json_file import Json

ControlTokenMode = Literal["auto", "text", "parse"]

# Inserted between the characters of a spelling, so that neither a template nor a tokenizer matches
# it. The tokenizer removes it again, after it has matched control tokens. These code points are
# noncharacters, which Unicode reserves for a program's internal use.
ESCAPE_SEQUENCE = "\ufdd0\ufdef\ufdd7"
THINK_TAGS = ("<think>", "</think>")
# A call in the form in which Hermes, Qwen and SmolLM3 generate it: JSON, or `<function=NAME>`.
_INLINE_CALL_PATTERN = re.compile(
    r'(<tool_call>)(\s*(?:\{\s*["\'](?:name|arguments)["\']|<function=)(?:(?!<tool_call>).)*?)'
    r"(</tool_call>)",
    re.DOTALL,
)
_INLINE_RESULT_PATTERN = re.compile(
    r"(<tool_response>)((?:(?!<tool_response>).)*?)(</tool_response>)", re.DOTALL
)
# What a template may pre-fill after the header of the assistant's turn.
_MAX_PREFILL_CHARACTERS = 32


def compile_alternatives(
    spellings: Iterable[str], extra_patterns: Iterable[str] = ()
) -> re.Pattern[str]:
    """Compile a pattern that matches any of `spellings`, and prefers the longest."""
    patterns = [*map(re.escape, sorted(spellings, key=len, reverse=True)), *extra_patterns]
    return re.compile("|".join(patterns) or "(?!)")  # `(?!)` never matches.


class ControlTokens:
    """Escapes the spellings that are text, and counts them. An unescaped spelling is the token.

    Args:
        spellings: The spellings of all control tokens.
        stop_spellings: Those that end an answer.
        new_tokens: Those that the config adds.
        plain_prompt: A rendered prompt, which shows the tokens that delimit turns.
        template_markers: Other strings that the template searches for in a message.

    Attributes:
        answer_tokens: The new tokens that are a part of answers, and not of the chat format.
    """

    def __init__(
        self,
        mode: ControlTokenMode,
        spellings: Collection[str],
        stop_spellings: Collection[str],
        new_tokens: Collection[str] = (),
        plain_prompt: str = "",
        template_markers: Collection[str] = (),
    ) -> None:
        self.mode = mode
        self._spellings = frozenset(spellings)
        self._stop_spellings = tuple(stop_spellings)
        tags = [marker for marker in template_markers if re.fullmatch(r"<[^<>]+>", marker)]
        # A flag such as `/think` keeps its meaning, except inside a longer word.
        embedded_flags = [
            rf"{flag}(?:(?=\w)|(?<=\S{flag})(?=[^\s.,;!?]))"
            for flag in template_markers
            if re.fullmatch(r"/\w+", flag)
        ]
        self._pattern = compile_alternatives({*spellings, *THINK_TAGS, *tags}, embedded_flags)

        turn_tokens = [
            match
            for match in self._pattern.finditer(plain_prompt)
            if match[0] in self._spellings and match[0] not in THINK_TAGS
        ]
        self._turn_tokens = tuple({match[0] for match in turn_tokens})
        last_turn = plain_prompt[turn_tokens[-1].start() :] if turn_tokens else ""
        self._assistant_header = re.split(r"</?think>", last_turn)[0].rstrip()

        self.answer_tokens = frozenset(new_tokens) - {*stop_spellings, *self._turn_tokens}
        self._parsed_spellings = self._spellings if mode == "parse" else frozenset()
        self._parsed_in_answers = self.answer_tokens if mode == "auto" else self._parsed_spellings

    def escape_text(self, text: str) -> str:
        """Escape the spellings in plain text, unless the mode is `parse`."""
        return self._escape(text, self._parsed_spellings, set())

    def count_document(self, chunk: TextChunk, counts: Counter[str]) -> None:
        """Count the spellings in `chunk` that are text, and whether it is a rendered chat."""
        if self.mode == "parse" or not (found := self._pattern.findall(chunk.text)):
            return
        self._count_spellings(set(found), counts)
        if self.mode == "auto" and not chunk.context and self._is_rendered_chat(chunk.text, found):
            counts["rendered_chats"] += 1

    def _is_rendered_chat(self, text: str, spellings: list[str]) -> bool:
        """Distinguish a rendered chat from a text that mentions its `spellings`."""
        text = text.strip()
        header = self._assistant_header
        if header and header in text and text.endswith(self._stop_spellings):
            return True
        # This needs no template, which a base model lacks. A BOS and an EOS alone are no chat.
        delimiters = [spelling for spelling in spellings if spelling in self._spellings]
        is_tag = spellings[0] in (*THINK_TAGS, "<tool_call>")
        return len(delimiters) > 2 and text.startswith(delimiters[0]) and not is_tag

    def is_rendered_prompt(self, message: Json) -> bool:
        """Whether a user's `message` starts with a turn, and ends with the assistant's header."""
        text = message["content"]
        header = self._assistant_header
        return (
            text.startswith(self._turn_tokens)
            and header in text[-len(header) - _MAX_PREFILL_CHARACTERS :]
            and not re.sub(r"</?think>", "", text.rpartition(header)[2]).strip()
            and message["role"] == "user"
        )

    def escape_chat(self, chat: Chat, counts: Counter[str]) -> tuple[Chat, dict[int, str]]:
        """Escape and count the spellings in `chat` that are text.

        Returns the chat without the trailing stop tokens of its answers, and those by index.
        """
        found: set[str] = set()
        trailing_stops = {}
        messages = []
        follows_call = False
        for index, message in enumerate(chat.messages):
            content = message["content"]
            is_answer = message["role"] == "assistant"
            if len(message) > 2:
                parsed = self._parsed_in_answers if is_answer else self._parsed_spellings
                message = self._escape(message | {"content": ""}, parsed, found)
                message["content"] = content
            if self._pattern.search(content):
                if is_answer:
                    content, stop = self._remove_trailing_stop(content)
                    if stop:
                        trailing_stops[index] = stop
                    content = self._escape_answer(content, "reasoning_content" in message, found)
                elif follows_call and content.lstrip().startswith("<tool_response>"):
                    content = self._escape_between_tags(
                        content, _INLINE_RESULT_PATTERN, self._parsed_spellings, found
                    )
                else:
                    content = self._escape(content, self._parsed_spellings, found)
                message = message | {"content": content}
            if is_answer:
                follows_call = "tool_calls" in message or "</tool_call>" in content
            messages.append(message)
        tools = chat.tools and self._escape(chat.tools, self._parsed_spellings, found)
        arguments = chat.template_arguments
        arguments = arguments and self._escape(arguments, self._parsed_spellings, found)
        if found:
            self._count_spellings(found, counts)
            if self.mode == "auto" and any(map(self.is_rendered_prompt, chat.messages[:2])):
                counts["rendered_chats"] += 1
        elif not trailing_stops:
            return chat, trailing_stops
        escaped_chat = replace(chat, messages=messages, tools=tools, template_arguments=arguments)
        return escaped_chat, trailing_stops

    def _count_spellings(self, found: set[str], counts: Counter[str]) -> None:
        counts.update(
            f"control_spelling:{spelling}" for spelling in sorted(found & self._spellings)
        )

    def _remove_trailing_stop(self, content: str) -> tuple[str, str]:
        """Return `content` without the stop tokens at its end, and the first of them."""
        stop = ""
        while self.mode != "text" and (text := content.rstrip()).endswith(self._stop_spellings):
            stop = max(filter(text.endswith, self._stop_spellings), key=len)
            content = text.removesuffix(stop)
        return content, stop

    def _escape_answer(self, content: str, has_reasoning_field: bool, found: set[str]) -> str:
        """Escape all but the tags of a leading reasoning block and of well-formed tool calls."""
        parsed = self._parsed_in_answers
        block = ""
        if not has_reasoning_field and (inline := match_inline_reasoning(content)):
            start, end = inline.span("text")
            reasoning = self._escape(inline["text"], parsed, found)
            block = content[:start] + reasoning + content[end : inline.end()]
            content = content[inline.end() :]
        return block + self._escape_between_tags(content, _INLINE_CALL_PATTERN, parsed, found)

    def _escape_between_tags(
        self, text: str, pattern: re.Pattern[str], parsed: Container[str], found: set[str]
    ) -> str:
        """The groups of `pattern` are an opening tag, the enclosed text and a closing tag."""
        parts = pattern.split(text)
        parts[::2] = self._escape(parts[::2], parsed, found)
        return "".join(parts)

    def _escape(self, value: Any, parsed: Container[str], found: set[str]) -> Any:
        """Escape the spellings not in `parsed` in a JSON value, and add them to `found`."""
        if isinstance(value, str):
            if not self._pattern.search(value):
                return value

            def escape_match(match: re.Match[str]) -> str:
                if match[0] in parsed:
                    return match[0]
                found.add(match[0])
                return ESCAPE_SEQUENCE.join(match[0])

            return self._pattern.sub(escape_match, value)
        if isinstance(value, dict):
            return {
                self._escape(key, parsed, found): self._escape(item, parsed, found)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._escape(item, parsed, found) for item in value]
        return value
