"""`data.columns` and the prompt and response templates, which select a row's standard fields."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from finetune.core.config.sections import DataArgs, split_template
from finetune.data.field_audit import FieldAudit
from finetune.data.row_fields import format_json, normalize_fields, require_text
from model.formats.json_file import Json

# A mapping applies to a row only if the row has the fields of these roles. The others are optional.
REQUIRED_ROLES = ("prompt", "response", "messages", "text")
_FOUND_PREFIX = "mapped_field_found:"
_MISSING_PREFIX = "mapped_field_missing:"


class RowMapping:
    """The source of each role, such as `prompt`: a dotted path, or a template of several.

    Attributes:
        templates: The text of each role's template.
        paths: The lowercase paths that each role reads.
    """

    def __init__(self, columns: Mapping[Any, str], templates: dict[str, str]) -> None:
        self.templates = templates
        self.paths: dict[str, list[str]] = {
            role: [_normalize_path(path)] for role, path in columns.items()
        }
        for role, template in templates.items():
            self.paths[role] = [_normalize_path(path) for path in _split_template(template)[1::2]]

    def list_paths(self, roles: tuple[str, ...]) -> list[str]:
        """Return the paths that `roles` read."""
        return [path for role in roles for path in self.paths.get(role, ())]

    def look_up_values(self, row: Json, counts: Counter[str]) -> Json:
        """Return the value at each path that `row` has. `counts` receives each path's outcome."""
        values = {}
        for paths in self.paths.values():
            for path in paths:
                value = get_nested_value(row, path)
                counts[(_MISSING_PREFIX if value is None else _FOUND_PREFIX) + path] += 1
                if value is not None:
                    values[path] = value
        return values

    def select_fields(self, values: Json) -> Json:
        """Return the value of each role whose paths are all in `values`."""
        fields = {}
        for role, paths in self.paths.items():
            if not all(path in values for path in paths):
                continue
            if role not in self.templates:
                fields[role] = values[paths[0]]
                continue
            pieces = list(_split_template(self.templates[role]))
            pieces[1::2] = [_format_value(values[path], path) for path in paths]
            fields[role] = "".join(pieces)
        return fields

    def get_config_key(self, role: str) -> str:
        """Return the config key that maps `role`."""
        return f"data.{role}_template" if role in self.templates else f"data.columns.{role}"


def list_mapping_errors(data_args: DataArgs, counts: Counter[str]) -> list[str]:
    """Return an error for each mapped field that no row has. `counts` sums over all sources."""
    mapping = RowMapping(data_args.columns, data_args.templates)
    unused_names = [
        f"`{key.removeprefix('unused_field:')}`"
        for key in counts
        if key.startswith("unused_field:")
    ]
    hint = f" The unused fields are {', '.join(unused_names[:12])}." if unused_names else ""
    return [
        f"{mapping.get_config_key(role)} names `{path}`, but no row has that field.{hint} "
        "Correct the name, or remove the setting."
        for role, paths in mapping.paths.items()
        for path in paths
        if counts[_MISSING_PREFIX + path] and not counts[_FOUND_PREFIX + path]
    ]


def get_nested_value(row: Json, path: str) -> Any:
    """Return the value at a lowercase dotted path such as `answers.0.text`, or None."""
    if path in row:
        return row[path]
    first_key, *keys = path.split(".")
    value = row.get(first_key)
    for key in keys:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict):
            value = normalize_fields(value, "a field").get(key)
        else:
            return None
    return value


def remove_mapped_fields(row: Json, paths: list[str], audit: FieldAudit) -> None:
    """Remove the fields at `paths` from `row`, and list the rest of a nested object as unused."""
    nested_paths = [path for path in paths if path not in row]
    for path in paths:
        row.pop(path, None)
    for name in dict.fromkeys(path.partition(".")[0] for path in nested_paths):
        if name in row:
            for parent, key in _find_siblings(row.pop(name), name, nested_paths):
                audit.record_unused(key, parent)


def _find_siblings(value: Any, path: str, used_paths: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the parent and the name of each field under `path` that contains no used path."""
    if path in used_paths or not isinstance(value, dict):
        return
    for name, item in normalize_fields(value, "a field").items():
        child_path = f"{path}.{name}"
        if any(f"{used_path}.".startswith(f"{child_path}.") for used_path in used_paths):
            yield from _find_siblings(item, child_path, used_paths)
        else:
            yield path, name


_split_template = cache(split_template)


def _normalize_path(path: str) -> str:
    return path.strip().lower()


def _format_value(value: Any, path: str) -> str:
    if isinstance(value, dict | list):
        return format_json(value)
    return require_text(value, f"`{path}`")
