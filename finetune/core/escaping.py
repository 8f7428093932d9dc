"""Escaping of the characters that a terminal would interpret instead of displaying."""

import json
import re
from typing import Any

# The C0 and C1 controls except tab and newline, and the bidirectional overrides and isolates.
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    r"""Replace each control character with its Python escape sequence, such as `\x1b`."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0]).strip("'"), text)


def format_json_line(value: Any) -> str:
    """Serialize `value` as JSON in which only control characters are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
