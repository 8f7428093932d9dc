"""The standard row schemas, and the error for a row that matches none of them."""

from collections.abc import Container

from finetune.data.column_inference import format_columns, infer_columns
from finetune.data.messages import is_message_list
from finetune.data.row_fields import InvalidRowError
from model.formats.json_file import Json

# A schema is the tuple of field names that a row must have.
Schema = tuple[str, ...]

MESSAGE_LIST_NAMES = ("messages", "conversations", "conversation", "interactions")
TOKEN_ID_SCHEMAS = (("input_ids",), ("tokens", "mask"))
# The names of a prompt or a response whose counterpart is mapped or absent, by priority.
PROMPT_NAMES = (
    *MESSAGE_LIST_NAMES,
    "prompt",
    "question",
    "instruction",
    "query",
    "input",
    "user",
    "text",
)
RESPONSE_NAMES = ("response", "completion", "answer", "output", "assistant")
_CHAT_SCHEMAS = (
    *((name,) for name in MESSAGE_LIST_NAMES),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("user", "assistant"),
    *TOKEN_ID_SCHEMAS,
)
_TEXT_SCHEMAS = (("text",), *TOKEN_ID_SCHEMAS)


def match_schemas(names: Container[str], is_chat_source: bool) -> list[Schema]:
    """Return the schemas of a chat source, or of a text source, whose fields are all in `names`."""
    candidates = _CHAT_SCHEMAS if is_chat_source else _TEXT_SCHEMAS
    schemas: list[Schema] = [
        schema for schema in candidates if schema[0] in names and schema[-1] in names
    ]
    if ("instruction", "output") in schemas:  # In Alpaca rows, `input` extends `instruction`.
        schemas = [schema for schema in schemas if schema != ("input", "output")]
    # These names are also common as metadata beside another schema.
    fallback = ("query", "response") if is_chat_source else ("content",)
    return schemas or ([fallback] if all(name in names for name in fallback) else [])


def find_schema(row: Json, is_chat_source: bool) -> Schema | None:
    """Return the schema of `row`, or None. Raises InvalidRowError if it has several."""
    schemas = match_schemas(row, is_chat_source)
    if len(schemas) > 1:
        # In a table that mixes schemas, a row has empty cells for the fields of the others.
        nonempty_names = [name for name, value in row.items() if value != ""]
        schemas = match_schemas(nonempty_names, is_chat_source) or schemas[:1]
    if len(schemas) > 1:
        matches = " and ".join(" + ".join(f"`{name}`" for name in schema) for schema in schemas)
        raise InvalidRowError(
            f"the row is ambiguous: it matches {matches}. Select one with data.columns"
        )
    if not schemas and is_chat_source and is_message_list(row.get("input")):
        return ("input",)  # A request of OpenAI's Responses API.
    return schemas[0] if schemas else None


def build_schema_error(row: Json, is_chat_source: bool) -> InvalidRowError:
    """Return the error for a row that has no schema, with the mapping that would fit it."""
    columns = infer_columns([row], infers_from_values=False)
    is_chat = "response" in columns or "messages" in columns
    names = ", ".join(f"`{name[:40]}`" for name in list(row)[:12]) or "none"
    remedy = "Map them with data.columns: {}, or run `finetune init --data FILE`"
    if not is_chat_source:
        if match_schemas(row, is_chat_source=True):
            return InvalidRowError(
                "the row is a chat, which belongs under data.instruct_data "
                "(or data.eval_instruct_data)"
            )
        example = format_columns(columns if "text" in columns else {"text": "FIELD"})
        return InvalidRowError(
            f"the row needs `text`, and its fields are {names}. {remedy.format(example)}"
        )
    if "chosen" in row:
        return build_preference_error(row)
    if not is_chat and len(row) == 1 and match_schemas(row, is_chat_source=False):
        return InvalidRowError(
            "the row is plain text, which belongs under data.data (or data.eval_data)"
        )
    example = format_columns(columns if is_chat else {"prompt": "FIELD", "response": "FIELD"})
    cause = (
        f"the row needs `messages`, or a prompt and its answer, and its fields are {names}. "
        + remedy.format(example)
    )
    if not is_chat and (text_schemas := match_schemas(row, is_chat_source=False)):
        cause += (
            f". If no field is an answer, `{text_schemas[0][0]}` is plain text, which belongs "
            "under data.data"
        )
    return InvalidRowError(cause)


def build_preference_error(row: Json) -> InvalidRowError:
    """Return the error for a row whose answer is in `chosen`."""
    cause = "the row is a preference pair, with its answers in `chosen` and `rejected`"
    columns = infer_columns([row], infers_from_values=False)
    if "chosen" in (columns.get("response"), columns.get("messages")):
        cause += f". To train on `chosen` alone, set data.columns: {format_columns(columns)}"
    return InvalidRowError(cause, is_skippable=False)
