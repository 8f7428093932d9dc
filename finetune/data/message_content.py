"""Parsing of a message's content parts, and of the flags that select its targets."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from finetune.data.field_audit import FieldAudit
from finetune.data.row_fields import (
    InvalidRowError,
    format_json,
    parse_flag,
    parse_json_text,
    pop_aliased_field,
    require_text,
)
from finetune.data.tool_calls import parse_tool_calls
from model.formats.json_file import Json

CONTENT_NAMES = ("content", "value", "text")
# Maps each trainer's flag to the value that means "train".
TRAIN_FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_scale", "loss_weight"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask"), True),
    "masked": False,
}
# OpenAI and ms-swift define these for assistant messages only.
_ASSISTANT_ONLY_FLAGS = ("weight", "loss", "loss_scale")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_PART_TYPES = ("thinking", "reasoning", "reasoning_text", "summary_text")
_MEDIA_PART_TYPES = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "video",
    "audio_url",
    "video_url",
    "input_file",
)
_PART_TYPES = (*_TEXT_PART_TYPES, *_REASONING_PART_TYPES, *_MEDIA_PART_TYPES, "tool_call")


@dataclass(slots=True)
class Turn:
    """A message while it is parsed.

    Attributes:
        is_trained: The message's flag, or None if it has none.
        masked_spans: The `(start, end)` ranges of `text` that are not targets.
        is_open: Whether the next assistant message continues this one.
        is_continuation: Whether this message continues a preceding assistant message.
        result_fields: The `name` and `tool_call_id` of a tool result.
    """

    role: str
    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    is_trained: bool | None = None
    masked_spans: list[tuple[int, int]] = field(default_factory=list)
    is_open: bool = False
    is_continuation: bool = False
    result_fields: Json = field(default_factory=dict)


def pop_train_flag(fields: Json, role: str, audit: FieldAudit, path: str) -> bool | None:
    """Remove the `TRAIN_FLAGS` of a message or a part. Return their value, or None if absent."""
    values = {}
    for name in [name for name in fields if name in TRAIN_FLAGS]:
        value = fields.pop(name)
        if value != "":
            values[name] = parse_flag(value, f"`{path}.{name}`") == TRAIN_FLAGS[name]
    if role != "assistant":
        for name in [name for name, is_trained in values.items() if is_trained]:
            if name in _ASSISTANT_ONLY_FLAGS:
                audit.record_unused(name, f"{path}.{role}")
            else:
                reason = f"`{name}` selects a {role} message, but only the assistant is trained"
                audit.reject_flag(name, f"{path}.{role}", reason)
        return None
    if len(set(values.values())) > 1:
        names = " and ".join(f"`{name}`" for name in values)
        raise InvalidRowError(f"the row is ambiguous: {names} contradict each other. Remove one")
    return next(iter(values.values()), None)


def is_content_part(value: Any) -> bool:
    """Return whether `value` is an object with the `type` of a content part, and its payload."""
    if not isinstance(value, dict):
        return False
    fields = {name.strip().lower(): item for name, item in value.items()}
    part_type = fields.get("type")
    return part_type in _MEDIA_PART_TYPES or (
        part_type in _PART_TYPES and any(name in fields for name in (*CONTENT_NAMES, part_type))
    )


def read_content(turn: Turn, content: Any, audit: FieldAudit, path: str) -> None:
    """Add a string, a list of content parts, or any other JSON value as text, to `turn`."""
    if isinstance(content, list) and _is_part_list(content, turn.role):
        _read_parts(turn, content, audit, path)
    elif turn.role != "tool" and is_content_part(content):
        _read_parts(turn, [content], audit, path)
    elif isinstance(content, dict | list):
        turn.text = format_json(content)
    elif content is not None:
        turn.text = require_text(content, "content")


def _is_part_list(content: list[Any], role: str) -> bool:
    """Distinguish content parts from a tool result or an answer that is an ordinary JSON list."""
    if role == "tool":
        return any(map(is_content_part, content))
    part_keys = ("type", *CONTENT_NAMES, *_REASONING_PART_TYPES, *_MEDIA_PART_TYPES)
    return all(isinstance(part, str) for part in content) or any(
        isinstance(part, dict) and any(name.strip().lower() in part_keys for name in part)
        for part in content
    )


def _read_parts(turn: Turn, parts: list[Any], audit: FieldAudit, path: str) -> None:
    """A part without a flag has the flag of its message."""
    # Whether each reasoning part and each tool call is trained.
    markup_flags = {turn.is_trained is not False} if turn.reasoning or turn.tool_calls else set()
    has_trained_text = False
    for part in parts:
        fields = {"text": part} if isinstance(part, str) else part
        fields = audit.read_fields(fields, "a content part", path)
        flag = pop_train_flag(fields, turn.role, audit, path)
        is_trained = turn.is_trained is not False if flag is None else flag
        default_type = "text" if "text" in fields else next(iter(fields), "nothing")
        part_type = fields.pop("type", default_type)
        if part_type not in _PART_TYPES or part_type in _MEDIA_PART_TYPES:
            raise InvalidRowError(
                "a message has an image or another content part that is not text",
                str(part_type)[:30],
            )
        payload_names = dict.fromkeys((part_type, *CONTENT_NAMES))
        if payload_names.keys().isdisjoint(fields):
            raise InvalidRowError("a content part has no `text`", ", ".join(fields)[:60])
        payload = pop_aliased_field(fields, *payload_names)
        audit.record_remainder(fields, path)
        if payload is None:
            continue
        if part_type in _TEXT_PART_TYPES:
            start = len(turn.text)
            turn.text += require_text(payload, "a content part")
            has_trained_text |= is_trained
            if not is_trained:
                turn.masked_spans.append((start, len(turn.text)))
            continue
        markup_flags.add(is_trained)
        if part_type == "tool_call":
            turn.tool_calls += parse_tool_calls(payload, audit, path)
        else:
            turn.reasoning += require_text(payload, "reasoning")
    is_trained = has_trained_text or True in markup_flags
    if is_trained and False in markup_flags:
        raise InvalidRowError(
            "reasoning or a tool call is masked in a message that is trained, and only text can be"
        )
    if is_trained != (turn.is_trained is not False) and (turn.text or markup_flags):
        turn.is_trained = is_trained


def apply_train_detail(turn: Turn, value: Any, audit: FieldAudit, path: str) -> None:
    """Apply Axolotl's `train_detail`: only the inclusive ranges with `train: true` are targets."""
    entries = parse_json_text(value, "`train_detail`")
    if not isinstance(entries, list):
        raise InvalidRowError("`train_detail` is not a list")
    is_target = [False] * len(turn.text)
    for entry in entries:
        fields = audit.read_fields(entry, "an entry of `train_detail`", path)
        start, last = fields.pop("begin_offset", None), fields.pop("end_offset", None)
        flag = pop_train_flag(fields, "assistant", audit, path)
        audit.record_remainder(fields, path)
        is_range = isinstance(start, int) and isinstance(last, int) and 0 <= start <= last
        if flag is None or not is_range or start >= len(turn.text):
            raise InvalidRowError(
                "an entry of `train_detail` needs `train`, and `begin_offset` and `end_offset` "
                "that are a range of the content"
            )
        is_target[start : last + 1] = [flag] * len(is_target[start : last + 1])
    turn.is_trained = any(is_target)
    for start, end in turn.masked_spans:
        is_target[start:end] = [False] * (end - start)
    turn.masked_spans = []
    start = 0
    for is_selected, group in groupby(is_target):
        end = start + len(list(group))
        if not is_selected:
            turn.masked_spans.append((start, end))
        start = end
