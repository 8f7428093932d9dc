"""Parses the tool calls in generated text, in the syntax of each chat template family."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from model.formats.json_file import Json

_PARSE_ERRORS = (ValueError, TypeError, KeyError, SyntaxError, RecursionError)


class ToolCall(NamedTuple):
    """A function's name and its arguments."""

    name: str
    arguments: Json


class ParsedCalls(NamedTuple):
    """The calls of an answer. `syntax` identifies their delimiters. None is a malformed call."""

    syntax: str
    calls: list[ToolCall | None]


def _parse_json_calls(body: str) -> list[ToolCall]:
    value = json.loads(body)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        arguments = call["arguments"] if "arguments" in call else call["parameters"]
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict) or not isinstance(call["name"], str):
            raise ValueError("a call needs a string as `name` and an object as `arguments`")
        calls.append(ToolCall(call["name"], arguments))
    return calls


def _split_body(pattern: str, body: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, body, re.DOTALL):
        return match.groups()
    raise ValueError(f"the call does not match {pattern}")


def _parse_tagged_arguments(pattern: str, text: str) -> Json:
    """Tags do not record a value's type, so a value is parsed as JSON if possible."""
    if re.sub(pattern, "", text, flags=re.DOTALL).strip():
        raise ValueError("the call has text outside its arguments")
    arguments: dict[str, Any] = {}
    for name, value in re.findall(pattern, text, re.DOTALL):
        arguments[name] = value
        with suppress(ValueError):
            # Some templates print a boolean as Python does.
            arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return arguments


def _parse_tool_call_tag(body: str) -> list[ToolCall]:
    if body.startswith(("{", "[")):  # Qwen, SmolLM3
        return _parse_json_calls(body)
    if body.startswith("<function="):  # Qwen3-Coder, Nemotron
        name, text = _split_body(r"<function=([^>]+)>(.*)</function>", body)
        pattern = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
    else:  # GLM
        name, text = _split_body(r"([\w.-]+)(.*)", body)
        pattern = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return [ToolCall(name, _parse_tagged_arguments(pattern, text))]


def _parse_minicpm_call(body: str) -> list[ToolCall]:
    name, text = _split_body(r'"([^"]+)">(.*)', body)
    return [ToolCall(name, _parse_tagged_arguments(r'<param name="([^"]+)">(.*?)</param>', text))]


def _parse_mistral_calls(body: str) -> list[ToolCall]:
    if body.startswith("["):
        return _parse_json_calls(body)
    name, arguments = _split_body(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", body)
    return [ToolCall(name, json.loads(arguments))]


def _parse_harmony_call(body: str) -> list[ToolCall]:
    name, arguments = _split_body(r"([\w.-]+).*?<\|message\|>(.*)", body)
    return [ToolCall(name, json.loads(arguments))]


def _parse_gemma_call(body: str) -> list[ToolCall]:
    """The arguments are JSON, except that keys have no quotes and strings have their own."""
    name, text = _split_body(r"call:([\w.-]+)(\{.*)", body)
    pieces = [
        json.dumps(piece) if index % 2 else re.sub(r"([{,])([^{}\[\],:]+):", r'\1"\2":', piece)
        for index, piece in enumerate(text.split('<|"|>'))
    ]
    return [ToolCall(name, json.loads("".join(pieces)))]


class _JsonConstants(ast.NodeTransformer):
    """Replaces `true`, `false` and `null` with Python's constants."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _parse_python_calls(body: str) -> list[ToolCall]:
    """Parse `[f(a=1), g()]`, or one call on each line. Nothing is executed."""
    calls = []
    for statement in ast.parse(body).body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        for node in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(node, ast.Call) or node.args:
                raise ValueError("expected a call with only keyword arguments")
            arguments = {
                str(keyword.arg): ast.literal_eval(_JsonConstants().visit(keyword.value))
                for keyword in node.keywords
            }
            calls.append(ToolCall(ast.unparse(node.func), arguments))
    return calls


# Maps an opening delimiter to its closing delimiter, if it has one, and to its body's parser.
_SYNTAXES: dict[str, tuple[str, Callable[[str], list[ToolCall]]]] = {
    "<tool_call>": ("</tool_call>", _parse_tool_call_tag),
    "[TOOL_CALLS]": ("", _parse_mistral_calls),
    "<|tool_call|>": ("<|/tool_call|>", _parse_json_calls),  # Phi-4-mini
    "<|tool_call>": ("<tool_call|>", _parse_gemma_call),
    "<|tool_call_start|>": ("<|tool_call_end|>", _parse_python_calls),  # LFM2
    "<function_calls>": ("</function_calls>", _parse_python_calls),  # OLMo 3
    "<function name=": ("</function>", _parse_minicpm_call),
    "to=functions.": ("", _parse_harmony_call),  # gpt-oss
}


def parse_generated_calls(text: str) -> ParsedCalls | None:
    """Return the calls in `text`, which includes control tokens, or None if it has none."""
    openings = [opening for opening in _SYNTAXES if opening in text]
    if not openings:
        # Llama 3 has no delimiters: the whole answer is the call.
        with suppress(*_PARSE_ERRORS):
            if json_calls := _parse_json_calls(text.strip().removeprefix("<|python_tag|>")):
                return ParsedCalls("json", [*json_calls])
        return None
    opening = min(openings, key=text.index)
    closing, parse_body = _SYNTAXES[opening]
    calls: list[ToolCall | None] = []
    for segment in text.split(opening)[1:]:
        try:
            body = segment[: segment.rindex(closing)]
            calls += parse_body(body.strip())
        except _PARSE_ERRORS:
            calls.append(None)
    return ParsedCalls(opening, calls)
