"""Verification that the parts of a chat occur in its rendering."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from finetune.data.tokenization.control_tokens import ESCAPE_SEQUENCE
from finetune.data.tokenization.reasoning import match_inline_reasoning
from model.formats.json_file import Json

# Instructions to a template, which it removes from the text.
_FLAG_PATTERN = re.compile(r"/(?:no_?think|think|system_override)\b")
_DESCRIPTIVE_SCHEMA_KEYS = ("description", "enum", "default", "pattern", "format")


class RenderedText:
    """Text in which parts are searched. A search starts where the previous one ended."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def find_next(self, part: str) -> bool:
        """Whether `part` occurs after the previous match, as written or as a template quotes it."""
        part = part.strip()
        if self._advance(part):
            return True
        for variant in _list_quoted_variants(part):
            if self._advance(variant):
                return True
        # Templates may also change whitespace and letter case.
        return _normalize(_FLAG_PATTERN.sub("", part)) in _normalize(self._text[self._position :])

    def find_anywhere(self, part: str) -> bool:
        """Like `find_next`, but `part` may also precede the previous match."""
        if self._advance(part.strip()):
            return True
        self._position = 0
        return self.find_next(part)

    def _advance(self, part: str) -> bool:
        start = self._text.find(part, self._position)
        if start >= 0:
            self._position = start + len(part)
        return start >= 0


def _list_quoted_variants(part: str) -> list[str]:
    quoted_escape_sequence = ascii(ESCAPE_SEQUENCE)[1:-1]
    variants = [
        json.dumps(part, ensure_ascii=False)[1:-1],
        json.dumps(part)[1:-1],
        repr(part)[1:-1],
        repr(part + '"')[1:-2],  # With a double quote in the text, `repr` escapes single quotes.
        html.escape(part, quote=False),
        html.escape(part),
    ]
    return [variant.replace(quoted_escape_sequence, ESCAPE_SEQUENCE) for variant in variants]


def _normalize(text: str) -> str:
    return "".join(html.unescape(text.replace(ESCAPE_SEQUENCE, "")).casefold().split())


def _split_reasoning(message: Json) -> tuple[str, str]:
    """Return the reasoning of `message`, which may be empty, and the rest of its content."""
    content = message["content"]
    if "reasoning_content" in message:
        return message["reasoning_content"], content
    if message["role"] == "assistant" and (inline := match_inline_reasoning(content)):
        return inline["text"], content[inline.end() :]
    return "", content


def find_dropped_answer_part(message: Json, answer: str) -> str | None:
    """Describe the first part of the trained `message` that `answer` lacks."""
    if len(message) == 2 and message["content"] in answer:
        return None
    reasoning, content = _split_reasoning(message)
    rendered = RenderedText(answer)
    if not rendered.find_next(reasoning):
        return "reasoning"
    if not rendered.find_next(content):
        return _describe_content(message)
    return _find_dropped_call_part(message, RenderedText(answer))


def find_dropped_context_part(message: Json, prompt: RenderedText) -> str | None:
    """Describe the first part of `message`, other than its reasoning, that `prompt` lacks."""
    if not prompt.find_anywhere(_split_reasoning(message)[1]):
        return _describe_content(message)
    return _find_dropped_call_part(message, prompt)


def drops_reasoning(message: Json, prompt: RenderedText) -> bool:
    """Whether `message` has reasoning that `prompt` lacks."""
    return not prompt.find_anywhere(_split_reasoning(message)[0])


def _describe_content(message: Json) -> str:
    qualifier = " that also has tool calls" if "tool_calls" in message else ""
    return f"some or all text of a message from the {message['role']}{qualifier}"


def _find_dropped_call_part(message: Json, rendered: RenderedText) -> str | None:
    calls = message.get("tool_calls", ())
    for call_index, call in enumerate(calls):
        find_name = rendered.find_next if call_index else rendered.find_anywhere
        if not find_name(call["function"]["name"]):
            return "all but the first of a message's tool calls" if call_index else "tool calls"
    for call in calls:
        if not all(map(rendered.find_anywhere, _list_scalars(call["function"]["arguments"]))):
            return "arguments of tool calls"
    return None


def _list_scalars(value: Any) -> Iterator[str]:
    """Yield the keys, strings and numbers in a JSON value. Templates respell booleans and null."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _list_scalars(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def has_tool_names(tools: list[Json], prompt: RenderedText) -> bool:
    """Whether `prompt` has the name of each tool."""
    return all(prompt.find_anywhere(tool["function"]["name"]) for tool in tools)


def has_tool_details(schema: Any, prompt: RenderedText) -> bool:
    """Whether `prompt` has the parameter names, descriptions and listed values in `schema`."""
    if isinstance(schema, list):
        return all(has_tool_details(item, prompt) for item in schema)
    if not isinstance(schema, dict):
        return True
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            is_complete = all(
                prompt.find_anywhere(name) and has_tool_details(parameter, prompt)
                for name, parameter in value.items()
            )
        elif key in _DESCRIPTIVE_SCHEMA_KEYS:
            is_complete = all(map(prompt.find_anywhere, _list_scalars(value)))
        else:
            is_complete = isinstance(value, str) or has_tool_details(value, prompt)
        if not is_complete:
            return False
    return True
