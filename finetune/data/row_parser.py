"""Parsing of a row in any supported schema into a chat, a document or token ids."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from finetune.core.config.sections import DataArgs, split_template
from finetune.data.field_audit import FieldAudit, UnknownFlagError, reject_media
from finetune.data.message_content import is_content_part
from finetune.data.messages import Chat, ChatBuilder, is_message, is_message_list
from finetune.data.row_fields import (
    InvalidRowError,
    drop_nulls,
    format_json,
    parse_flag,
    parse_json_text,
    pop_aliased_field,
    require_text,
)
from finetune.data.row_mapping import REQUIRED_ROLES, RowMapping, remove_mapped_fields
from finetune.data.row_schemas import (
    MESSAGE_LIST_NAMES,
    PROMPT_NAMES,
    RESPONSE_NAMES,
    TOKEN_ID_SCHEMAS,
    Schema,
    build_preference_error,
    build_schema_error,
    find_schema,
    match_schemas,
)
from finetune.data.tokenization.text_chunks import TextChunk
from finetune.data.tokenized_rows import TokenizedRow, parse_tokenized_row
from model.formats.json_file import Json

# False or 0 in one of these excludes the row.
_ROW_FLAGS = ("weight", "train", "loss", "loss_weight", "kto_tag")
# The renderer sets these template variables itself.
_RESERVED_TEMPLATE_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


class PromptRow(NamedTuple):
    """A chat up to its final answer, and that assistant message if it is a valid reference."""

    prompt: Chat
    answer: Json | None


ParsedRow = Chat | TextChunk | TokenizedRow


@dataclass(frozen=True)
class RowParser:
    """Parses the rows of one data source. Its fields are part of the token cache's key.

    The attributes that are not listed here are the config's keys under `data`.

    Attributes:
        is_chat_source: True for a source of chats, and false for plain text. Both accept token ids.
        train_all_tool_turns: If false, a chat that uses tools trains only its last assistant turn.
    """

    is_chat_source: bool
    columns: dict[str, str] = field(default_factory=dict)
    train_all_tool_turns: bool = True
    system: str | None = None
    prompt_template: str | None = None
    response_template: str | None = None
    ignore_fields: tuple[str, ...] = ()

    @classmethod
    def from_args(cls, data_args: DataArgs, is_chat_source: bool) -> Self:
        """Return the parser of a source in the config's `data` section."""
        return cls(
            is_chat_source=is_chat_source,
            columns={str(name): path for name, path in data_args.columns.items()},
            train_all_tool_turns=data_args.instruct.dynamic_chunk_fn_call,
            system=data_args.system,
            prompt_template=data_args.prompt_template,
            response_template=data_args.response_template,
            ignore_fields=data_args.ignore_fields,
        )

    def is_header(self, names: list[str]) -> bool:
        """Return whether the lowercase column `names` match the mapping or any known schema."""
        return self._has_mapped_columns(names, REQUIRED_ROLES) or bool(
            match_schemas(names, is_chat_source=True) or match_schemas(names, is_chat_source=False)
        )

    def is_prompt_header(self, names: list[str]) -> bool:
        """Like `is_header`, for a table that may have no answers."""
        return self._has_mapped_columns(names, ("prompt", "messages")) or any(
            name in names for name in PROMPT_NAMES
        )

    def split_prompt_template(self) -> tuple[str, str] | None:
        """Return the text before and after the field, if `prompt_template` has exactly one."""
        pieces = split_template(self.prompt_template or "")
        return (pieces[0], pieces[2]) if len(pieces) == 3 else None

    def parse(self, raw_row: Any, counts: Counter[str] | None = None) -> ParsedRow | None:
        """Parse a dict or its JSON text, or raise InvalidRowError.

        Returns None if the row is marked as not to be trained. `counts` receives `excluded_rows`,
        `unused_field:<path>` for each unused field, and the input of `list_mapping_errors`.
        """
        counts = Counter() if counts is None else counts
        audit = FieldAudit(self._ignored_names, rejects_flags=True)
        row, schema = self._read_row(parse_json_text(raw_row, "the line"), audit, counts)
        is_chat = self.is_chat_source and schema not in TOKEN_ID_SCHEMAS
        parsed_row: ParsedRow | None
        if not _pop_row_flags(row, is_chat):
            counts["excluded_rows"] += 1
            return None
        if is_chat:
            parsed_row = self._parse_chat(row, schema, audit)
        elif schema in TOKEN_ID_SCHEMAS:
            parsed_row = parse_tokenized_row(row, tokens_field=schema[0])
        else:
            parsed_row = TextChunk(require_text(row.pop(schema[0]), f"`{schema[0]}`"))
            if not parsed_row.text.strip():
                raise InvalidRowError(f"`{schema[0]}` is empty")
        if not is_chat and row.pop("label", None) is not None:  # The class of a document.
            audit.record_unused("label", "")
        audit.record_remainder(row, "")
        for path in audit.unused_paths:
            counts[f"unused_field:{path}"] += 1
        if parsed_row is None:
            counts["excluded_rows"] += 1
        return parsed_row

    def parse_prompt(self, raw_row: Any) -> PromptRow:
        """Parse a chat row whose final answer is optional, or raise InvalidRowError.

        `raw_row` is a dict or a list of messages, or the JSON text of either or of a string.
        """
        value = parse_json_text(raw_row, "the line")
        audit = FieldAudit(self._ignored_names)
        row: Json
        schema: Schema
        if isinstance(value, str | list):
            schema = ("prompt",) if isinstance(value, str) else ("messages",)
            row = {schema[0]: value}
        else:
            row, schema = self._read_row(value, audit, Counter(), requires_answer=False)
        if schema in TOKEN_ID_SCHEMAS:
            raise InvalidRowError("the row has token ids, but a prompt must be text or messages")
        if len(schema) == 2 and row[schema[1]] == "":
            schema = schema[:1]
        is_rejected = any(str(row.get(name)).lower() == "false" for name in ("label", "kto_tag"))
        chat = self._read_chat(row, schema, audit)
        for name, item in row.items():
            reject_media(name, item, "")
        answer = None
        if chat.messages and chat.messages[-1]["role"] == "assistant":
            answer = chat.messages.pop()
            if is_rejected or len(chat.messages) not in chat.trained_indices:
                answer = None
        if not chat.messages:
            raise InvalidRowError("the row has no prompt")
        prompt = replace(chat, trained_indices=[], masked_spans={})
        return PromptRow(self._add_default_system_prompt(prompt), answer)

    @cached_property
    def _mapping(self) -> RowMapping:
        """`text` applies to plain text, `weight` to every source, and all other roles to chats."""
        if not self.is_chat_source:
            roles = ("text", "weight")
            return RowMapping({r: path for r, path in self.columns.items() if r in roles}, {})
        templates = {"prompt": self.prompt_template, "response": self.response_template}
        return RowMapping(
            {role: path for role, path in self.columns.items() if role != "text"},
            {role: template for role, template in templates.items() if template},
        )

    @cached_property
    def _ignored_names(self) -> frozenset[str]:
        return frozenset(name.strip().lower() for name in self.ignore_fields)

    def _has_mapped_columns(self, names: list[str], roles: tuple[str, ...]) -> bool:
        paths = self._mapping.list_paths(roles)
        return bool(paths) and all(path in names or path.split(".")[0] in names for path in paths)

    def _read_row(
        self, value: Any, audit: FieldAudit, counts: Counter[str], requires_answer: bool = True
    ) -> tuple[Json, Schema]:
        """Return the row's fields under their standard names, and its schema."""
        row = audit.read_fields(value, "the row", "")
        schema = None
        if self._mapping.paths:
            row, schema = self._apply_mapping(row, audit, counts, requires_answer)
        schema = schema or find_schema(row, self.is_chat_source)
        if schema is None and not requires_answer:
            schema = next(((name,) for name in PROMPT_NAMES if name in row), None)
        if schema:
            return row, schema
        for name, item in row.items():
            reject_media(name, item, "")
        if requires_answer:
            raise build_schema_error(row, self.is_chat_source)
        raise InvalidRowError(
            "the row has no prompt. Add a `prompt`, `question` or `messages` field",
            ", ".join(row)[:200],
        )

    def _apply_mapping(
        self, row: Json, audit: FieldAudit, counts: Counter[str], requires_answer: bool
    ) -> tuple[Json, Schema | None]:
        """Rename the mapped fields. The schema is None if the mapping does not select one."""
        mapping = self._mapping
        values = mapping.look_up_values(row, counts)
        fields = mapping.select_fields(values)
        roles = [role for role in REQUIRED_ROLES if role in mapping.paths]
        if not requires_answer and "response" not in fields:
            roles = [role for role in roles if role != "response"]
        missing_paths = [path for path in mapping.list_paths(tuple(roles)) if path not in values]
        if missing_paths:
            # The mapping applies to every file of a mix, and this file may use the standard names.
            template_paths = mapping.list_paths(tuple(r for r in roles if r in mapping.templates))
            is_partial = 0 < sum(path in values for path in template_paths) < len(template_paths)
            is_standard = match_schemas(row, self.is_chat_source) or (
                not requires_answer and any(name in row for name in PROMPT_NAMES)
            )
            if is_partial or not is_standard:
                role = next(role for role in roles if role not in fields)
                raise InvalidRowError(
                    f"the row has no `{missing_paths[0]}`, "
                    f"which {mapping.get_config_key(role)} names",
                    ", ".join(row)[:200],
                )
            fields = {role: item for role, item in fields.items() if role not in REQUIRED_ROLES}
        remove_mapped_fields(row, mapping.list_paths(tuple(fields)), audit)
        replaced_names = list(fields)
        if "prompt" in fields and "prompt" in mapping.templates:  # It builds the whole prompt.
            replaced_names += ["input", "context"]
        for name in replaced_names:
            if row.pop(name, None) is not None:
                audit.record_unused(name, "")
        row |= fields
        if missing_paths or not roles:
            return row, None
        if roles[0] in ("messages", "text"):
            return row, (roles[0],)
        prompt_name = "prompt" if "prompt" in fields else _find_nonempty_name(row, PROMPT_NAMES)
        response_name = (
            "response" if "response" in fields else _find_nonempty_name(row, RESPONSE_NAMES)
        )
        if prompt_name and response_name:
            return row, (prompt_name, response_name)
        if prompt_name and not requires_answer:
            return row, (prompt_name,)
        role = "response" if prompt_name else "prompt"
        raise InvalidRowError(
            f"the row has no {role}. Select it with data.columns.{role} or data.{role}_template",
            ", ".join(name for name in row if name not in fields)[:200],
        )

    def _parse_chat(self, row: Json, schema: Schema, audit: FieldAudit) -> Chat | None:
        """Return None if flags mask every answer."""
        raw_messages = row[schema[0]]
        chat = self._read_chat(row, schema, audit)
        roles = [message["role"] for message in chat.messages]
        if "chosen" in row and roles[-1:] != ["assistant"]:
            raise build_preference_error({schema[0]: raw_messages} | row)
        if "assistant" not in roles:
            cause = "the chat has no assistant turn to train"
            if name := _find_nonempty_name(row, (*RESPONSE_NAMES, "label")):
                cause += (
                    f". If `{name}` is its answer, set data.columns: "
                    f"{{prompt: {schema[0]}, response: {name}}}"
                )
            raise InvalidRowError(cause)
        if roles[-1] == "user" and (name := _find_nonempty_name(row, RESPONSE_NAMES)):
            raise InvalidRowError(
                f"the chat has no final answer, but the row has `{name}`. Set data.columns: "
                f"{{prompt: {schema[0]}, response: {name}}}, or add it to data.ignore_fields",
                is_skippable=False,
            )
        _validate_label(row)
        trained_indices = chat.trained_indices
        only_last = parse_flag(row.pop("only_last", 0) or 0, "`only_last`")
        if only_last or (not self.train_all_tool_turns and chat.uses_tools):
            del trained_indices[:-1]
            for index in set(chat.masked_spans).difference(trained_indices):
                del chat.masked_spans[index]
        if not trained_indices:
            return None
        if trained_indices[0] == 0:
            remedy = "Set weight: 0 on that message"
            if len(roles) == 1:
                remedy = (
                    "To train it as plain text, use data.data with data.columns: "
                    f"{{text: {schema[0]}.0.content}}"
                )
            raise InvalidRowError(
                f"the chat starts with an assistant message, which has no prompt. {remedy}"
            )
        return self._add_default_system_prompt(chat)

    def _read_chat(self, row: Json, schema: Schema, audit: FieldAudit) -> Chat:
        """Remove the messages, the system prompt, the tools and the template variables of `row`."""
        builder = ChatBuilder(audit)
        name = schema[0]
        prompt = row.pop(name)
        if name in MESSAGE_LIST_NAMES:
            prompt = parse_json_text(prompt, f"`{name}`")
            if not isinstance(prompt, list):
                raise InvalidRowError(f"`{name}` is not a list of messages")
        system_prompt = None
        if row:
            # In the Responses API, `instructions` is the system prompt of `input`.
            responses_names = ("instructions",) if name == "input" else ()
            system_prompt = pop_aliased_field(row, "system", "system_prompt", *responses_names)
        if system_prompt:
            builder.add_messages([{"role": "system", "content": system_prompt}], "system")
        if name in MESSAGE_LIST_NAMES or is_message_list(prompt):
            builder.add_messages(prompt, name, is_context=len(schema) == 2)
        else:
            builder.add_messages(_pop_history(row), "history")
            builder.add_messages([_build_question(prompt, row, name)], name)
        if len(schema) == 2:
            reasoning_name = "reasoning" if "reasoning" in self.columns else "reasoning_content"
            answers = _build_answers(row.pop(schema[1]), row, reasoning_name)
            builder.add_messages(answers, schema[1])

        chat = builder.build_chat(pop_aliased_field(row, "tools", "available_tools", "functions"))
        if system_prompt and len(chat.messages) > 1 and chat.messages[1]["role"] == "system":
            raise InvalidRowError(
                "the row is ambiguous: it has a system field and a system message. Remove one"
            )
        if row:
            chat.template_arguments.update(_pop_template_arguments(row))
        return chat

    def _add_default_system_prompt(self, chat: Chat) -> Chat:
        if not self.system or chat.messages[0]["role"] == "system":
            return chat
        return replace(
            chat,
            messages=[{"role": "system", "content": self.system}, *chat.messages],
            trained_indices=[index + 1 for index in chat.trained_indices],
            masked_spans={index + 1: spans for index, spans in chat.masked_spans.items()},
        )


def _find_nonempty_name(row: Json, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if row.get(name, "") != ""), None)


def _pop_row_flags(row: Json, is_chat: bool) -> bool:
    """Remove the flags of `row`, and return whether it is trained."""
    is_trained = True
    for name in _ROW_FLAGS:
        if name not in row:
            continue
        value = row.pop(name)
        try:
            is_trained &= value == "" or parse_flag(value, f"`{name}`")
        except InvalidRowError as error:
            raise UnknownFlagError(name, value, "", error.cause) from None
    if is_chat and "label" in row and str(row["label"]).strip().lower() in ("true", "false"):
        is_trained &= parse_flag(row.pop("label"), "`label`")
    return is_trained


def _validate_label(row: Json) -> None:
    """Reject a chat's `label` of 0, which may be a class index or mark an undesirable answer."""
    if "label" in row and str(row["label"]).strip() in ("0", "0.0"):
        raise UnknownFlagError("label", row["label"], "")


def _pop_history(row: Json) -> list[Any]:
    history = parse_json_text(row.pop("history", None) or [], "`history`")
    if not isinstance(history, list) or not all(
        isinstance(turn, dict) or (isinstance(turn, list) and len(turn) == 2) for turn in history
    ):
        raise InvalidRowError("`history` is not a list of [question, answer] pairs or of messages")
    return history


def _build_question(prompt: Any, row: Json, prompt_name: str) -> Json:
    """Return the user message of `prompt`, followed by the row's `input` or `context`."""
    content = _convert_to_content(prompt)
    extra_input = pop_aliased_field(row, "input", "context")
    if extra_input not in (None, [], {}):
        prompt_text = require_text(content, f"`{prompt_name}`")
        extra_text = require_text(_convert_to_content(extra_input), "`input` or `context`")
        content = f"{prompt_text}\n{extra_text}"
    return {"role": "user", "content": content}


def _build_answers(response: Any, row: Json, reasoning_name: str) -> list[Any]:
    if is_message_list(response):
        return response
    if is_message(response):
        return [response]
    answer = {"role": "assistant", "content": _convert_to_content(response)}
    if reasoning := row.pop(reasoning_name, None):
        answer["reasoning_content"] = reasoning
    return [answer]


def _convert_to_content(value: Any) -> Any:
    """Return an object or a list as JSON text, unless it is a list of content parts."""
    if isinstance(value, list) and any(
        is_content_part(item) or (isinstance(item, dict) and list(item) == ["text"])
        for item in value
    ):
        return value
    return format_json(value) if isinstance(value, dict | list) else value


def _pop_template_arguments(row: Json) -> Json:
    arguments = parse_json_text(row.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise InvalidRowError("`chat_template_kwargs` is not a JSON object")
    arguments = drop_nulls(arguments)
    for name in _RESERVED_TEMPLATE_ARGUMENTS:
        if name in arguments:
            raise InvalidRowError(f"`chat_template_kwargs` cannot set `{name}`. Remove it")
    for name in ("enable_thinking", "reasoning_effort"):
        values = [value for value in (row.pop(name, ""), arguments.get(name, "")) if value != ""]
        if name == "enable_thinking":  # A table stores it as text, and "false" is true in Jinja.
            values = [parse_flag(value, f"`{name}`") for value in values]
        if values and values[0] != values[-1]:
            raise InvalidRowError(
                f"the row is ambiguous: `{name}` and `chat_template_kwargs` differ. Remove one"
            )
        if values:
            arguments[name] = values[0]
    return arguments
