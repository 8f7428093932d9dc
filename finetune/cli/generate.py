"""Implements `finetune generate`: reads its input files and prints the completions."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from finetune.core.console import print_escaped
from finetune.core.errors import UserError
from finetune.core.escaping import escape_control_characters, format_json_line
from finetune.data.file_readers import (
    DOCUMENT_FORMATS,
    HeaderPredicate,
    NonDataLine,
    get_file_format,
    read_records,
)
from finetune.data.file_selection import SelectionRules
from finetune.data.locations import resolve_location
from finetune.data.messages import Chat
from finetune.data.row_fields import InvalidRowError, parse_json_text
from finetune.data.samples import format_row_location
from finetune.inference.model import Model
from finetune.inference.prompts import PromptBuilder, is_single_prompt
from model.formats.json_file import Json


class FilePrompt(NamedTuple):
    """A row of `--prompts`, and the fields that its line of output starts with."""

    prompt: str | Chat
    fields: Json


def read_tools(file_name: str) -> list[Any]:
    """Return the items of a JSON array or of a JSONL file."""
    return [value for _, value in _read_values(Path(file_name), lambda _: False)]


def read_conversation(file_name: str, builder: PromptBuilder) -> Chat:
    """Parse a file that contains a list of messages, or one data row."""
    values = [value for _, value in _read_values(Path(file_name), builder.parser.is_prompt_header)]
    is_message_list = is_single_prompt(values)
    if not is_message_list and len(values) != 1:
        raise UserError(
            f"--messages {file_name} must contain one conversation, got {len(values):,} rows. "
            "Use --prompts for several."
        )
    try:
        return builder.parser.parse_prompt(values if is_message_list else values[0]).prompt
    except InvalidRowError as error:
        raise UserError(f"{file_name}: {error}") from None


def read_prompts(entry: str, builder: PromptBuilder, options: Json) -> list[FilePrompt]:
    """Read and validate the rows of a data entry. `options` are those of `Model.generate`."""
    location = resolve_location(entry, "--prompts", SelectionRules(is_eval=True))
    for text in location.describe_skipped_files():
        print_escaped(f"skipped {text}", sys.stderr)
    prompts = []
    for path in location.files:
        for origin, value in _read_values(path, builder.parser.is_prompt_header):
            try:
                row = _parse_prompt_row(value, builder, options["raw"])
                builder.encode_prompt(
                    row.prompt, options["system"], options["tools"], options["raw"]
                )
            except UserError as error:
                raise UserError(f"{origin}: {error}") from None
            except UnicodeError:
                raise UserError(f"{origin} is not UTF-8 text. Save the file as UTF-8.") from None
            prompts.append(row)
    return prompts


def warn_of_unapplied_template(builder: PromptBuilder) -> None:
    """Call this if the prompt is text, which cannot fill a template that has several fields."""
    template = builder.parser.prompt_template
    if template and not builder.parser.split_prompt_template():
        message = f"The run's prompts had the form {template!r}. Text is sent as it is written."
        print_escaped(message, sys.stderr)


def print_stream(stream: Iterator[str]) -> str:
    """Print each chunk of `stream` as it arrives, and return the complete text.

    Control characters are escaped on a terminal, and unchanged in a pipe or a file.
    """
    chunks = []
    for chunk in stream:
        text = escape_control_characters(chunk) if sys.stdout.isatty() else chunk
        print(text, end="", flush=True)
        chunks.append(chunk)
    print()
    return "".join(chunks)


def print_json_completions(models: dict[str, Model], rows: list[FilePrompt], options: Json) -> None:
    """Print one JSON line per row, as soon as it is ready. The keys of `models` are its keys."""
    prompts = [row.prompt for row in rows]
    completions = [model.iterate_completions(prompts, **options) for model in models.values()]
    for row, *texts in zip(rows, *completions, strict=True):
        print(format_json_line(row.fields | dict(zip(models, texts, strict=True))), flush=True)


def _read_values(path: Path, is_header: HeaderPredicate) -> Iterator[tuple[str, Any]]:
    """Yield the location and the value of each row, or of each non-blank line of a text file."""
    records = read_records(path, is_header)
    if get_file_format(path.name) in DOCUMENT_FORMATS:
        lines = "".join(record.value.text for record in records).split("\n")
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                yield format_row_location(path, line_number, line_number), line
        return
    for row_number, (line_number, value, _) in enumerate(records, 1):
        origin = format_row_location(path, row_number, line_number)
        try:
            if isinstance(value, InvalidRowError):
                raise value
            if not isinstance(value, NonDataLine):
                yield origin, parse_json_text(value, "the line")
        except InvalidRowError as error:
            raise UserError(f"{origin}: {error}") from None


def _parse_prompt_row(value: Any, builder: PromptBuilder, raw: bool) -> FilePrompt:
    if isinstance(value, str):
        return FilePrompt(value, {"prompt": value})
    chat, answer = builder.parser.parse_prompt(value)
    prompt: str | Chat = chat
    fields: Json = {"prompt": chat.messages}
    if len(chat.messages) == 1 and isinstance(value, dict) and "messages" not in value:
        fields["prompt"] = chat.messages[0]["content"]
        if raw or not builder.tokenizer.has_chat_format:
            prompt = fields["prompt"]
    if answer:
        fields["expected"] = answer if "tool_calls" in answer else answer["content"]
    return FilePrompt(prompt, fields)
