"""Normalization of tool calls and tool definitions to OpenAI's format."""

import hashlib
import re
from typing import Any

from finetune.data.field_audit import FieldAudit
from finetune.data.row_fields import (
    InvalidRowError,
    drop_nulls,
    parse_json_text,
    pop_aliased_field,
)
from model.formats.json_file import Json

_REASONING_PREFIX_PATTERN = re.compile(r"\s*(<think>.*?</think>)", re.DOTALL)
_TAGGED_CALL_PATTERN = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|$)", re.DOTALL)


def parse_tool_calls(value: Any, audit: FieldAudit, path: str) -> list[Json]:
    """Parse a call, a list of calls, or the JSON text of either."""
    calls = parse_json_text(value, "a tool call")
    if not calls:
        return []
    raw_calls = calls if isinstance(calls, list) else [calls]
    return [_parse_tool_call(raw_call, audit, path) for raw_call in raw_calls]


def split_call_content(content: Any) -> tuple[str, Any]:
    """Split the content of a `function_call` message into its leading reasoning and its calls.

    As in LLaMA-Factory, the calls may follow `<think>…</think>` and be in `<tool_call>` tags.
    """
    if not isinstance(content, str):
        return "", content
    reasoning = ""
    if match := _REASONING_PREFIX_PATTERN.match(content):
        reasoning, content = match[1], content[match.end() :]
    tagged_calls = []
    offset = 0
    while match := _TAGGED_CALL_PATTERN.match(content, offset):
        tagged_calls.append(match[1])
        offset = match.end()
    return reasoning, tagged_calls if tagged_calls and offset == len(content) else content


def _parse_tool_call(raw_call: Any, audit: FieldAudit, path: str) -> Json:
    call = audit.read_fields(parse_json_text(raw_call, "a tool call"), "a tool call", path)
    # In the Responses API, `call_id` links a call to its result, and `id` identifies the item.
    call_id = call.pop("call_id" if "call_id" in call else "id", "")
    call.pop("type", None)
    if call.pop("index", None) is not None:  # Streamed responses number their calls.
        audit.record_unused("index", path)
    function, function_path = call, path
    if "function" in call:
        function_path = f"{path}.function"
        function = audit.read_fields(call.pop("function"), "a tool call's function", function_path)
        audit.record_remainder(call, path)
    name = function.pop("name", None)
    raw_arguments = pop_aliased_field(function, "arguments", "parameters", "args", "input")
    arguments = parse_json_text(raw_arguments or {}, "a tool call's `arguments`")
    # Without `arguments`, another object in the call probably holds them.
    has_misnamed_arguments = raw_arguments is None and any(
        isinstance(value, dict) or str(value).startswith("{")
        for value in (*call.values(), *function.values())
    )
    if not isinstance(name, str) or not isinstance(arguments, dict) or has_misnamed_arguments:
        raise InvalidRowError(
            "a tool call needs a string as `name` and an object as `arguments`",
            ", ".join(call | function)[:60],
        )
    audit.record_remainder(function, function_path)
    return {
        "id": str(call_id),
        "type": "function",
        "function": {"name": name, "arguments": drop_nulls(arguments, keep=None)},
    }


def parse_tool(raw_tool: Any, audit: FieldAudit) -> Json:
    """Parse a tool definition, with or without OpenAI's `function` wrapper."""
    # In a JSON schema, null is a meaningful value of `default` and of `const`.
    tool = drop_nulls(parse_json_text(raw_tool, "a tool"), keep=("default", "const"))
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRowError("a tool has no name")
    if function is not tool:
        for name in tool:
            if name not in ("type", "function"):
                audit.record_unused(name.lower(), "tools")
    definition = {key: value for key, value in function.items() if key != "type"}
    if isinstance(definition.get("parameters"), str):
        schema = parse_json_text(definition["parameters"], "a tool's schema")
        definition["parameters"] = drop_nulls(schema, keep=None)
    return {"type": "function", "function": definition}


def assign_tool_call_ids(messages: list[Json]) -> None:
    """Give each call and its result a unique id of nine letters or digits, as Mistral requires.

    `messages` is modified in place. An id that is already valid is kept.
    """
    used_ids: set[str] = set()
    # The latest calls that have no result yet, each with its id in the input.
    pending_calls: list[tuple[str, Json]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            pending_calls = [(call["id"], call) for call in calls]
            for call in calls:
                while call["id"] in used_ids or not re.fullmatch("[A-Za-z0-9]{9}", call["id"]):
                    salted_id = f"{call['id']!a} {len(used_ids)}"
                    call["id"] = hashlib.sha256(salted_id.encode()).hexdigest()[:9]
                used_ids.add(call["id"])
        elif message["role"] == "tool":
            call = _pop_matching_call(pending_calls, message)
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])


def _pop_matching_call(pending_calls: list[tuple[str, Json]], result: Json) -> Json:
    """Remove and return the first call with the id of `result`, preferring one with its name.

    A missing id matches any other id.
    """
    result_id = result.get("tool_call_id")
    indices = [
        index
        for index, (original_id, _) in enumerate(pending_calls)
        if not result_id or original_id in (result_id, "")
    ]
    if not indices:
        raise InvalidRowError("a tool result matches no preceding tool call")
    index = min(
        indices, key=lambda i: pending_calls[i][1]["function"]["name"] != result.get("name")
    )
    return pending_calls.pop(index)[1]
