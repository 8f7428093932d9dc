"""Inference of a column mapping from the names and values of sample rows."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from finetune.data.messages import is_message_list
from finetune.data.row_mapping import get_nested_value
from model.formats.json_file import Json

# Each list is in order of priority.
_RESPONSE_WORDS = (
    *("chosen", "response", "completion", "answer", "answers", "output", "assistant", "reply"),
    *("target", "tgt", "solution", "gold", "truth", "label", "labels", "category", "class"),
    *("sentiment", "intent", "summary", "highlights", "translation", "sql", "continuation"),
    *("expected", "result", "a"),
)
_PROMPT_WORDS = (
    *("prompt", "question", "instruction", "query", "problem", "request", "input", "user"),
    *("text", "sentence", "utterance", "message", "review", "comment", "body", "content"),
    *("article", "document", "dialogue", "description", "context", "src", "q"),
)
_DOCUMENT_WORDS = ("text", "content", "body", "article", "document", "code")
# Columns that belong in a prompt beside its main column.
_CONTEXT_WORDS = (
    *("context", "passage", "choices", "options", "option", "subject", "title", "schema"),
    *("premise", "hypothesis", "body", "sentence", "question", "input"),
)
_METADATA_WORDS = (
    *("id", "idx", "index", "uuid", "unnamed", "url", "link", "date", "time", "timestamp", "at"),
    *("created", "updated", "author", "annotator", "lang", "language", "license", "split", "name"),
    *("length", "len", "count", "version", "model", "type", "meta", "metadata", "file", "path"),
    *("no", "number", "email", "dataset", "weight", "system", "history", "tools"),
)
# Columns that may reveal the answer, and so never join a prompt.
_EXPLANATION_WORDS = ("explanation", "rationale", "reasoning", "thought", "notes", "rejected")
_SYSTEM_NAME_PATTERN = re.compile(r"(system|sys)[ _-]?(prompt|message|msg|instructions?|text)")
_MAX_DEPTH = 3
_MIN_PROSE_WORDS = 3
_MAX_CLASSES = 100


@dataclass(eq=False)
class _Column:
    """The non-empty values at one dotted `path` of the sample rows."""

    path: str
    values: list[Any]

    @cached_property
    def words(self) -> list[str]:
        is_first_answer = self.path.startswith("answers.")
        return (
            ["answers"] if is_first_answer else re.findall("[a-z]+", self.path.rpartition(".")[2])
        )

    @cached_property
    def texts(self) -> list[str]:
        return [str(value) for value in self.values]

    @cached_property
    def mean_length(self) -> float:
        return sum(map(len, self.texts)) / len(self.texts)

    @property
    def is_metadata(self) -> bool:
        """The last word decides: `question_id` is metadata, and `model_answer` is not."""
        is_source = self.words[-1:] == ["source"] and not self.is_prose
        return is_source or (bool(self.words) and self.words[-1] in _METADATA_WORDS)

    @property
    def is_prose(self) -> bool:
        word_count = sum(len(text.split()) for text in self.texts)
        is_text = isinstance(self.values[0], str)
        return is_text and word_count >= _MIN_PROSE_WORDS * len(self.texts)

    @property
    def is_class(self) -> bool:
        """Whether a few values repeat, as labels do."""
        return 1 < len(set(self.texts)) <= min(_MAX_CLASSES, len(self.texts) / 2)

    @cached_property
    def roles(self) -> list[str]:
        """The roles of the first value's messages, if it is a list of messages or its JSON text."""
        value = self.values[0]
        if isinstance(value, str) and value.startswith("["):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return []
        if not is_message_list(value):
            return []
        messages = [message for message in value if isinstance(message, dict)]
        return [str(message.get("role") or message.get("from")).lower() for message in messages]

    @property
    def is_whole_chat(self) -> bool:
        is_prompt_role = [role in ("user", "human") for role in self.roles]
        return any(is_prompt_role) and not is_prompt_role[-1]

    def has_any_word(self, words: Iterable[str]) -> bool:
        return any(word in self.words for word in words)


def infer_columns(rows: list[Json], infers_from_values: bool = True) -> dict[str, str]:
    """Return `data.columns` for `rows`, which have normalized names, or {} if nothing fits.

    Names decide first. With `infers_from_values`, the longest text is otherwise the prompt, and
    the last column of labels or of text is the response.
    """
    columns = _collect_columns(rows)
    candidates = [column for column in columns if not column.is_metadata]
    mapping = _select_roles(candidates, infers_from_values)
    paths = {role: column.path for role, column in mapping.items()}
    system = next((c for c in columns if _SYSTEM_NAME_PATTERN.fullmatch(c.path)), None)
    if paths and "text" not in paths and system and system.path != "system_prompt":
        paths = {role: path for role, path in paths.items() if path != system.path}
        paths["system"] = system.path
    return paths


def infer_prompt_paths(rows: list[Json], columns: dict[str, str]) -> list[str]:
    """Return the prompt's column and those that the answer probably also depends on, in order."""
    all_columns = [column for column in _collect_columns(rows) if "." not in column.path]
    paths = [column.path for column in all_columns]
    prompt_path, response_path = columns["prompt"], columns["response"]
    if prompt_path not in paths or all_columns[paths.index(prompt_path)].roles:
        return [prompt_path]
    response_index = paths.index(response_path) if response_path in paths else 0

    def is_input(index: int, column: _Column) -> bool:
        if column.path in columns.values():
            return column.path == prompt_path
        if column.is_metadata or column.has_any_word(_EXPLANATION_WORDS) or column.roles:
            return False
        if any(column.path not in row for row in rows) or column.path == "system_prompt":
            return False
        if column.has_any_word(_CONTEXT_WORDS) or re.fullmatch("[a-e]", column.path):
            return True
        is_other_answer = column.has_any_word(set(_RESPONSE_WORDS) - {"continuation"})
        is_text = column.is_prose or column.path == "continuation"
        return is_text and index < response_index and not is_other_answer

    return [column.path for index, column in enumerate(all_columns) if is_input(index, column)]


def format_columns(columns: dict[str, str]) -> str:
    """Return `columns` as a YAML flow mapping."""
    items = (f"{role}: {format_yaml_string(path)}" for role, path in columns.items())
    return "{" + ", ".join(items) + "}"


def format_yaml_string(text: str) -> str:
    """Return `text` as a YAML scalar, which is quoted and escaped unless it is a plain name."""
    if re.fullmatch(r"\w[\w./-]*", text):
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _select_roles(columns: list[_Column], infers_from_values: bool) -> dict[str, _Column]:
    chats = [column for column in columns if column.is_whole_chat]
    response = _find_by_name(columns, _RESPONSE_WORDS)
    is_preference = response is not None and response.path == "chosen"
    if response in chats:
        return {"messages": response}
    if chats and not is_preference:
        return {"messages": chats[0]}
    others = [c for c in columns if c is not response and not c.has_any_word(("rejected",))]
    others = [column for column in others if not _SYSTEM_NAME_PATTERN.fullmatch(column.path)]
    prompt = next((column for column in others if column.roles), None)
    prompt = prompt or _find_by_name(others, _PROMPT_WORDS)
    if infers_from_values or response:
        texts = [column for column in others if isinstance(column.values[0], str | list)]
        prompt = prompt or max(texts, key=lambda column: column.mean_length, default=None)
    if prompt is None:
        return {}
    is_document = prompt.has_any_word(_DOCUMENT_WORDS)
    if response is None and infers_from_values:
        others = [column for column in others if column is not prompt]
        classes = [column for column in others if column.is_class]
        # Beside a document, a title or a heading is not an answer.
        texts = [
            column
            for column in others
            if isinstance(column.values[0], str | dict)
            and not is_document
            and not column.has_any_word(("title", "heading", "headline"))
        ]
        response = next(reversed(classes or texts), None)
        is_named = prompt.has_any_word(_PROMPT_WORDS)
        is_reversed = response is not None and columns.index(response) < columns.index(prompt)
        if response and is_reversed and not is_named and not classes:
            prompt, response = response, prompt
    if response:
        return {"prompt": prompt, "response": response}
    return {"text": prompt} if isinstance(prompt.values[0], str) else {}


def _find_by_name(columns: list[_Column], words: tuple[str, ...]) -> _Column | None:
    """Return the column named by the earliest of `words`, preferring exact and shallow names."""
    ranks = {}
    for index, column in enumerate(columns):
        # A one-letter word is a name only by itself, and `a` beside `b` is an option.
        is_option = column.path == "a" and any(other.path == "b" for other in columns)
        matches = [
            words.index(word)
            for word in column.words
            if word in words and (len(word) > 1 or (column.path == word and not is_option))
        ]
        if matches:
            # `label_text` spells out `label`.
            is_spelled = column.words[-2:] == ["label", "text"]
            word_count = 0 if is_spelled else len(column.words)
            is_modifier = column.words[-1] not in words and not is_spelled
            ranks[index] = (is_modifier, min(matches), word_count, column.path.count("."))
    return columns[min(ranks, key=ranks.__getitem__)] if ranks else None


def _collect_columns(rows: list[Json]) -> list[_Column]:
    """Return the columns that have a value in at least half of `rows`, in the file's order."""
    values_by_path: dict[str, list[Any]] = {}
    for row in rows:
        for path, value in _iterate_leaves(row, ""):
            values = values_by_path.setdefault(path, [])
            if value != "":
                values.append(value)
    return [
        _Column(path, values)
        for path, values in values_by_path.items()
        if 2 * len(values) >= len(rows)
    ]


def _iterate_leaves(fields: Json, prefix: str) -> Iterator[tuple[str, Any]]:
    """An object with the name of an answer is a leaf, because it is trained as JSON."""
    for key, value in fields.items():
        name = key.strip().lower()
        path = prefix + name
        is_answer = not set(re.findall("[a-z]+", name)).isdisjoint(_RESPONSE_WORDS)
        is_wrapper = isinstance(value, dict) and (not is_answer or len(fields) == 1)
        if path == "answers" and (first_answer := _find_first_answer(value)):
            yield first_answer
        elif is_wrapper and path.count(".") < _MAX_DEPTH - 1:
            yield from _iterate_leaves(value, f"{path}.")
        elif value is not None:
            yield path, value


def _find_first_answer(answers: Any) -> tuple[str, str] | None:
    """Return the path and the text of the first of several accepted answers, as SQuAD has."""
    for path in ("answers.text.0", "answers.0.text", "answers.0"):
        if isinstance(text := get_nested_value({"answers": answers}, path), str):
            return path, text
    return None
