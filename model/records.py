"""Converts dataclasses to and from JSON records whose keys do not depend on the field names."""

from dataclasses import MISSING, field, fields
from typing import Any


def stored_as(key: str, default: Any = MISSING, default_factory: Any = MISSING) -> Any:
    """Declare a dataclass field with its JSON key. The key is part of a released format."""
    return field(default=default, default_factory=default_factory, metadata={"key": key})


def to_record(instance: Any) -> dict[str, Any]:
    """Return the fields of `instance` by their keys. Nested dataclasses are not converted."""
    return {item.metadata["key"]: getattr(instance, item.name) for item in fields(instance)}


def from_record[T](record_class: type[T], record: dict[str, Any]) -> T:
    """Build `record_class` from `record`. Missing keys use defaults; unknown keys are ignored."""
    record_fields = fields(record_class)  # type: ignore[arg-type]
    field_names = {item.metadata["key"]: item.name for item in record_fields}
    arguments = {field_names[key]: value for key, value in record.items() if key in field_names}
    return record_class(**arguments)
