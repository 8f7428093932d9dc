"""Reads and writes the JSON files of a model directory."""

import json
from pathlib import Path
from typing import Any

from model.errors import ModelError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    """Return the JSON object in `path`. Raises `ModelError` for any other content."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must contain a JSON object, got {type(value).__name__}.")
    return value


def write_json(path: Path, value: Json) -> None:
    """Write `value` to `path` as indented JSON. The write is not atomic."""
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
