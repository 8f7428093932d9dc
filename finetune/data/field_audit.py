"""Accounting for the fields that the row parser does not use.

The parser removes each field that it uses from a copy of its object. A `FieldAudit` receives the
remainder, so no field is dropped without being listed or rejected.
"""

import re
from collections.abc import Collection
from typing import Any

from finetune.data.row_fields import InvalidRowError, normalize_fields
from model.formats.json_file import Json

MAX_NAME_LENGTH = 60
# A name in `data.ignore_fields` does not remove these from a message, a part or a tool call, so
# ignoring a row's `id` or `text` leaves its messages intact.
_STRUCTURAL_NAMES = frozenset(
    {"role", "from", "content", "value", "text", "type", "output"}
    | {"id", "call_id", "tool_call_id", "function", "name", "arguments", "parameters"}
)
_MEDIA_NAMES = frozenset({"image", "images", "image_url", "audio", "audios", "video", "videos"})
_BOOLEAN_SPELLINGS = ("true", "false", "yes", "no")
_WORD_START = "(?<![a-z])(?:un|in|no|do|is|should|for|sample)?"
_MASK_WORDS = "train|loss|mask|weight|skip|ignor|exclu|keep"
_VERDICT_WORDS = (
    "includ|drop|discard|delet|reject|accept|approv|correct|valid|enabled|disabled|active|"
    "good|bad|wrong|desir|prefer|chosen|use|usable|learn|supervis|flag|label"
)
_MASK_NAME_PATTERN = re.compile(f"{_WORD_START}(?:{_MASK_WORDS})(?!.*(?:id|idx|index|count)$)")
_VERDICT_NAME_PATTERN = re.compile(f"{_WORD_START}(?:{_VERDICT_WORDS})(?!r(?![a-z]))")
_POSITIVE_NAME_PATTERN = re.compile(
    "(?:(?:is|do|should|use|use_for|for)[ _-]?)?"
    "(?:train|trainable|training|keep|included?|accepted|approved|correct|valid|good|usable|label)"
)
_PREDICATE_NAME_PATTERN = re.compile("(?:is|do|should|use)[ _-]|(?:in)?(?:correct|valid)$")


class FieldAudit:
    """Collects the unused fields of one row.

    A `path` locates an object in the row, as in `messages.content`, and is "" for the row itself.

    Attributes:
        ignored: The lowercase names and paths in `data.ignore_fields`.
        rejects_flags: Whether a field that may select the targets is an error, or only unused.
        unused_paths: The paths of the unused fields, as the keys of a dict for a stable order.
    """

    __slots__ = ("ignored", "rejects_flags", "unused_paths")

    def __init__(self, ignored: Collection[str] = (), rejects_flags: bool = False) -> None:
        self.ignored = ignored
        self.rejects_flags = rejects_flags
        self.unused_paths: dict[str, None] = {}

    def read_fields(self, value: Any, description: str, path: str) -> Json:
        """Return a copy of the object `value` with normalized names, without ignored fields."""
        fields = normalize_fields(value, description)
        if not self.ignored:
            return fields
        return {
            name: item
            for name, item in fields.items()
            if (path and name in _STRUCTURAL_NAMES) or not self._is_ignored(name, path)
        }

    def record_unused(self, name: str, path: str) -> None:
        """List the field `name` as unused, whatever its value."""
        if not self._is_ignored(name, path):
            self.unused_paths[_join_path(path, name[:MAX_NAME_LENGTH])] = None

    def record_remainder(self, fields: Json, path: str) -> None:
        """List `fields` as unused. Raises InvalidRowError for media or for a possible flag."""
        for name, value in fields.items():
            if self._is_ignored(name, path):
                continue
            reject_media(name, value, path)
            is_flag = may_select_targets(name, value) or (path and _is_boolean_or_number(value))
            if is_flag and self.rejects_flags:
                raise UnknownFlagError(name, value, path)
            self.record_unused(name, path)

    def reject_flag(self, name: str, path: str, reason: str) -> None:
        """Raise InvalidRowError for a flag that cannot be honored, unless it is ignored."""
        if self.rejects_flags and not self._is_ignored(name, path):
            raise InvalidRowError(
                f"{reason}. Set it to false, or add `{path}.{name}` to data.ignore_fields",
                is_skippable=False,
            )

    def _is_ignored(self, name: str, path: str) -> bool:
        return name in self.ignored or _join_path(path, name) in self.ignored


class UnknownFlagError(InvalidRowError):
    """A field that may mark what is trained, but has an unknown name or an invalid value.

    Attributes:
        field_path: The entry of `data.ignore_fields` that ignores the field.
        is_probably_metadata: Whether it is a number whose name does not suggest a flag.
    """

    def __init__(self, name: str, value: Any, path: str, cause: str = "") -> None:
        self.field_path = _join_path(path, name)
        is_boolean = str(value).lower() in _BOOLEAN_SPELLINGS
        has_flag_name = _MASK_NAME_PATTERN.search(name) or _VERDICT_NAME_PATTERN.search(name)
        self.is_probably_metadata = not is_boolean and not has_flag_name
        if not cause:
            shown_path = _join_path(path, name[:MAX_NAME_LENGTH])
            cause = f"the unknown field `{shown_path}` may mark what is trained. If it does, "
            cause += "replace it with `train` (true or false)"
            if not path and is_positive_flag_name(name):
                cause += f", or set data.columns: {{weight: {shown_path}}}"
        super().__init__(
            f"{cause}. If it is metadata, add it to data.ignore_fields",
            str(value)[:20],
            is_skippable=False,
        )


def is_positive_flag_name(name: str) -> bool:
    """Return whether true in the field `name` evidently means that the row should be trained."""
    return bool(_POSITIVE_NAME_PATTERN.fullmatch(name))


def reject_media(name: str, value: Any, path: str) -> None:
    """Raise InvalidRowError if the field `name` holds an image, audio or a video."""
    if value and name in _MEDIA_NAMES:
        raise InvalidRowError(
            "the row has an image or other media, and only text is supported",
            _join_path(path, name),
        )


def may_select_targets(name: str, value: Any) -> bool:
    """Return whether a field's name and value together look like a flag, a weight or a mask."""
    if isinstance(value, str):
        if len(value) > 5:
            return False
        is_boolean = value.lower() in _BOOLEAN_SPELLINGS
        is_numeric = value.replace(".", "", 1).isdecimal()
    else:
        is_boolean = isinstance(value, bool)
        first_item = value[0] if isinstance(value, list) and value else value
        is_numeric = isinstance(first_item, int | float)
    if not is_boolean and not is_numeric:
        return False
    if _MASK_NAME_PATTERN.search(name):
        return True
    is_predicate = is_boolean or (value in (0, 1, "0", "1") and _PREDICATE_NAME_PATTERN.match(name))
    return bool(is_predicate and _VERDICT_NAME_PATTERN.search(name))


def _is_boolean_or_number(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in ("true", "false")
    return isinstance(value, int | float)


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
