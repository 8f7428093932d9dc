"""Flattens nested dicts, such as a stored config or a record of metrics."""

from collections.abc import Iterator
from typing import Any

from model.formats.json_file import Json


def iterate_leaves(
    values: Json, prefix: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield `(key_path, value)` for each leaf, depth first. An empty dict counts as a leaf."""
    for key, value in values.items():
        key_path = (*prefix, key)
        if isinstance(value, dict) and value:
            yield from iterate_leaves(value, key_path)
        else:
            yield key_path, value
