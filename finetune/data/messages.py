"""Normalization of chat messages in each trainer's convention to OpenAI's format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from finetune.data.field_audit import FieldAudit
from finetune.data.message_content import (
    CONTENT_NAMES,
    Turn,
    apply_train_detail,
    is_content_part,
    pop_train_flag,
    read_content,
)
from finetune.data.row_fields import (
    InvalidRowError,
    parse_flag,
    parse_json_text,
    pop_aliased_field,
    require_text,
)
from finetune.data.tool_calls import (
    assign_tool_call_ids,
    parse_tool,
    parse_tool_calls,
    split_call_content,
)
from model.formats.json_file import Json

MAX_MESSAGES = 2000

# The content of a message with one of these roles is a tool call.
_CALL_ROLES = ("function_call", "tool_call")
_ROLES_BY_ALIAS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function", "function_response"), "tool"),
}
_PLAIN_ROLES_BY_ALIAS = {
    alias: role
    for alias, role in _ROLES_BY_ALIAS.items()
    if role != "tool" and alias not in _CALL_ROLES
}
# The items of OpenAI's Responses API that have no role.
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
_PAIRED_TURN_NAMES = (
    ("human", "assistant"),
    ("user", "assistant"),
    ("human", "gpt"),
    ("input", "output"),
    ("question", "answer"),
    ("prompt", "response"),
    ("query", "response"),
)


@dataclass(frozen=True)
class Chat:
    """A conversation in OpenAI's format, with string content and tool arguments as objects.

    Attributes:
        trained_indices: The assistant messages whose tokens are targets, in ascending order.
        template_arguments: The row's template variables. They override
            `data.chat_template_kwargs`.
        masked_spans: For a message in `trained_indices`, the ascending, disjoint `(start, end)`
            character ranges of its `content` that are not targets.
    """

    messages: list[Json]
    tools: list[Json]
    trained_indices: list[int]
    template_arguments: Json = field(default_factory=dict)
    masked_spans: dict[int, list[tuple[int, int]]] = field(default_factory=dict)

    @property
    def uses_tools(self) -> bool:
        """Whether the chat has tool definitions or tool calls."""
        return bool(self.tools) or any("tool_calls" in message for message in self.messages)


def read_chat(messages: Any, tools: Any = None) -> Chat:
    """Normalize `messages` and `tools`, each a list or its JSON text, or raise InvalidRowError.

    Every assistant message is trained unless a flag masks it. Unknown fields are dropped.
    """
    builder = ChatBuilder(FieldAudit())
    builder.add_messages(_require_list(messages, "the messages"), "messages")
    return builder.build_chat(tools)


def is_message(value: Any) -> bool:
    """Distinguish a message, which has a known role and content, from an ordinary JSON object."""
    return all(_get_message_features(value))


def is_message_list(value: Any) -> bool:
    """Return whether `value` is a list that is meant as messages, even if they are invalid."""
    return isinstance(value, list) and any(any(_get_message_features(item)) for item in value)


def _get_message_features(value: Any) -> tuple[bool, bool]:
    """Return whether `value` has a known role, and whether it has the shape of a message."""
    if not isinstance(value, dict):
        return False, False
    fields = {name.strip().lower(): item for name, item in value.items()}
    # A message whose role has an unknown field name must be rejected, not trained as JSON.
    role = fields.get("role") or fields.get("from")
    role = role or next((item for item in fields.values() if item in ("user", "assistant")), None)
    if role is None:
        is_item = fields.get("type") in _ITEM_TYPES and any(
            name in fields for name in ("call_id", "summary", "arguments")
        )
        return is_item, is_item
    has_content = any(name in fields for name in (*CONTENT_NAMES, "tool_calls", "function_call"))
    return str(role).strip().lower() in _ROLES_BY_ALIAS, has_content or role in ("assistant", "gpt")


class ChatBuilder:
    """Accumulates the messages of one row, and reports their unused fields to `audit`."""

    def __init__(self, audit: FieldAudit) -> None:
        self._audit = audit
        # A message that has only a role and text is stored in its final form, as a dict.
        self._turns: list[Json | Turn] = []
        self._is_last_turn_open = False

    def add_messages(self, raw_messages: list[Any], path: str, is_context: bool = False) -> None:
        """Add the messages or paired turns in the field `path`. Context is never trained."""
        for raw_message in raw_messages:
            if len(self._turns) > MAX_MESSAGES:
                break
            # Most messages have only a role and text, and need none of the steps below.
            if type(raw_message) is dict and len(raw_message) == 2 and not is_context:
                alias = raw_message.get("role") or raw_message.get("from")
                text = raw_message.get("content") or raw_message.get("value")
                role = type(alias) is str and _PLAIN_ROLES_BY_ALIAS.get(alias)
                if role and type(text) is str and not (text.isspace() or self._is_last_turn_open):
                    self._turns.append({"role": role, "content": text})
                    continue
            for fields in self._expand_paired_turn(raw_message, path):
                turn = _parse_message(fields, self._audit, path)
                if is_context:
                    turn.is_trained = False
                self._add_turn(turn)

    def build_chat(self, tools: Any) -> Chat:
        """Validate the messages, and return them with `tools`, a list or its JSON text."""
        if len(self._turns) > MAX_MESSAGES:
            raise InvalidRowError(f"a chat may have at most {MAX_MESSAGES:,} messages")
        raw_tools = _require_list(tools, "the tools") if tools else []
        chat = Chat([], [parse_tool(tool, self._audit) for tool in raw_tools], [])
        for index, turn in enumerate(self._turns):
            if isinstance(turn, dict):
                chat.messages.append(turn)
                if turn["role"] == "assistant":
                    chat.trained_indices.append(index)
                continue
            chat.messages.append(_convert_turn(turn))
            if turn.role == "assistant" and turn.is_trained is not False:
                chat.trained_indices.append(index)
                if turn.masked_spans:
                    chat.masked_spans[index] = turn.masked_spans
        assign_tool_call_ids(chat.messages)
        return chat

    def _expand_paired_turn(self, raw_message: Any, path: str) -> Iterator[Json]:
        """Yield the fields of a message, or of both messages of a question and its answer."""
        if isinstance(raw_message, list) and len(raw_message) == 2:
            yield {"role": "user", "content": raw_message[0]}
            yield {"role": "assistant", "content": raw_message[1]}
            return
        fields = self._audit.read_fields(raw_message, f"an item of `{path}`", path)
        if "role" in fields or "from" in fields or fields.get("type") in _ITEM_TYPES:
            yield fields
            return
        # A prompt's last pair has no answer.
        pairs = [pair for pair in _PAIRED_TURN_NAMES if pair[0] in fields]
        if not pairs:
            raise InvalidRowError("a message has no `role`", ", ".join(fields)[:60])
        question_name, answer_name = max(pairs, key=lambda pair: pair[1] in fields)
        if system_prompt := fields.pop("system", None):
            yield {"role": "system", "content": system_prompt}
        message = {"role": "user", "content": fields.pop(question_name)}
        if answer_name in fields:
            yield message
            message = {"role": "assistant", "content": fields.pop(answer_name)}
        if fields.pop("content", None) is not None:
            self._audit.record_unused("content", path)
        yield fields | message

    def _add_turn(self, turn: Turn) -> None:
        previous = self._turns[-1] if self._turns else None
        if isinstance(previous, dict):
            previous = Turn(previous["role"], previous["content"])
        if previous and previous.role == turn.role == "assistant":
            has_only_calls = turn.tool_calls and not turn.text and not turn.reasoning
            is_parallel_call = previous.tool_calls and has_only_calls
            if previous.is_open or turn.is_continuation or is_parallel_call:
                self._turns.pop()
                turn = _merge_turns(previous, turn)
        self._turns.append(turn)
        self._is_last_turn_open = turn.is_open


def _require_list(value: Any, description: str) -> list[Any]:
    items = parse_json_text(value, f"the text of {description}")
    if not isinstance(items, list):
        raise InvalidRowError(f"{description} are not a list", type(items).__name__)
    return items


def _parse_message(fields: Json, audit: FieldAudit, path: str) -> Turn:
    """Parse a message with normalized `fields`, which are consumed."""
    role_alias = str(pop_aliased_field(fields, "role", "from") or "").strip().lower()
    if not role_alias and fields.get("type") in _ITEM_TYPES:
        return _parse_responses_item(fields, audit, path)
    if role_alias not in _ROLES_BY_ALIAS:
        raise InvalidRowError(
            "a message's role is not system, user, assistant or tool", repr(role_alias[:30])
        )
    turn = Turn(_ROLES_BY_ALIAS[role_alias])
    if fields.get("type") == "message":
        del fields["type"]
    turn.is_trained = pop_train_flag(fields, turn.role, audit, path)
    content = pop_aliased_field(fields, *CONTENT_NAMES)
    # torchtune marks a call with `ipython`, and a message that the next one continues with `eot`.
    is_call = parse_flag(fields.pop("ipython", False), "`ipython`") or role_alias in _CALL_ROLES
    ends_turn = parse_flag(fields.pop("eot", True), "`eot`")
    if turn.role == "tool":
        if "name" in fields:
            turn.result_fields["name"] = str(fields.pop("name"))
        if (call_id := pop_aliased_field(fields, "tool_call_id", "call_id")) is not None:
            turn.result_fields["tool_call_id"] = str(call_id)
    reasoning = pop_aliased_field(fields, "reasoning_content", "reasoning", "thinking")
    if reasoning:
        turn.reasoning = require_text(reasoning, "reasoning")
    raw_calls = pop_aliased_field(fields, "tool_calls", "function_call")
    turn.tool_calls = parse_tool_calls(raw_calls, audit, f"{path}.tool_calls")
    if content is None:
        content = fields.pop("refusal", None)

    if is_call and turn.role == "assistant":
        _read_call_content(turn, content, audit, path)
    else:
        read_content(turn, content, audit, f"{path}.content")
    turn.is_open = not ends_turn and not turn.tool_calls and turn.role != "tool"
    if train_detail := fields.pop("train_detail", None):
        apply_train_detail(turn, train_detail, audit, f"{path}.train_detail")
        if turn.role != "assistant" and turn.is_trained:
            reason = f"`train_detail` selects {turn.role} text, but only the assistant is trained"
            audit.reject_flag("train_detail", f"{path}.{turn.role}", reason)
    if fields.get("tools") or fields.get("functions"):
        raise InvalidRowError(
            "a message has tool definitions. Move them to the row's `tools`", is_skippable=False
        )
    audit.record_remainder(fields, path)
    return turn


def _read_call_content(turn: Turn, content: Any, audit: FieldAudit, path: str) -> None:
    """Parse `content` as tool calls, as ShareGPT, ms-swift and torchtune store them."""
    if isinstance(content, list) and any(map(is_content_part, content)):
        read_content(turn, content, audit, f"{path}.content")
        content, turn.text, turn.masked_spans = turn.text or None, "", []
    turn.text, raw_calls = split_call_content(content)
    turn.tool_calls += parse_tool_calls(raw_calls, audit, f"{path}.tool_calls")
    turn.is_continuation = True


def _parse_responses_item(fields: Json, audit: FieldAudit, path: str) -> Turn:
    item_type = fields.pop("type")
    if item_type == "function_call_output":
        if "content" not in fields:
            fields["content"] = fields.pop("output", "")
        return _parse_message(fields | {"role": "tool"}, audit, path)
    turn = Turn("assistant", is_continuation=item_type == "function_call")
    turn.is_trained = pop_train_flag(fields, turn.role, audit, path)
    if item_type == "function_call":
        turn.tool_calls = parse_tool_calls([fields], audit, path)
        return turn
    # The summary stands in for the reasoning if the provider withheld the full text.
    name = "content" if fields.get("content") else "summary"
    paragraphs = fields.pop(name, [])
    texts = []
    for paragraph in paragraphs if isinstance(paragraphs, list) else [paragraphs]:
        part = Turn("assistant")
        read_content(part, [paragraph], audit, f"{path}.{name}")
        texts.append(part.reasoning or part.text)
    turn.reasoning = "\n\n".join(texts)
    turn.is_open = True
    audit.record_remainder(fields, path)
    return turn


def _merge_turns(first: Turn, second: Turn) -> Turn:
    """Join two consecutive assistant messages that the model generates as one."""
    # A flag on the first of several calls, or on an answer after its reasoning, applies to both.
    if second.is_trained is None and (first.tool_calls or not first.text):
        second.is_trained = first.is_trained
    if first.is_trained is None and not first.text and not first.tool_calls:
        first.is_trained = second.is_trained
    is_trained = first.is_trained is not False or second.is_trained is not False
    for turn in (first, second):
        if is_trained and turn.is_trained is False:
            if turn.tool_calls or turn.reasoning:
                raise InvalidRowError(
                    "reasoning or a tool call is masked in a turn that is trained, and only "
                    "text can be"
                )
            turn.masked_spans = [(0, len(turn.text))] if turn.text else []
    offset = len(first.text)
    first.masked_spans += [(start + offset, end + offset) for start, end in second.masked_spans]
    first.text += second.text
    first.reasoning = "\n\n".join(filter(None, (first.reasoning, second.reasoning)))
    first.tool_calls += second.tool_calls
    first.is_trained = is_trained
    first.is_open = second.is_open
    return first


def _convert_turn(turn: Turn) -> Json:
    """Validate `turn`, and return it as an OpenAI message."""
    if turn.role != "assistant" and (turn.tool_calls or turn.reasoning):
        raise InvalidRowError(f"a {turn.role} message has tool calls or reasoning")
    if turn.role in ("user", "assistant") and not turn.tool_calls and not turn.text.strip():
        raise InvalidRowError(f"a message from the {turn.role} is empty")
    if turn.is_open:
        raise InvalidRowError("a message has `eot: false`, but no assistant message continues it")
    message: Json = {"role": turn.role, "content": turn.text, **turn.result_fields}
    if turn.tool_calls:
        message["tool_calls"] = turn.tool_calls
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    return message
