"""Renders the config reference from the config dataclasses. docs/config.md is a copy of it."""

import json
from dataclasses import MISSING, Field
from typing import Any

from simple_parsing.docstring import get_attribute_docstring

from finetune.core.config.loader import iterate_config_keys

_HEADER = """\
# Config

A config is a YAML file. Any key can be overridden after the file name, as in `optim.lr=2e-4` or
`lora.targets=[wq,wv]`. Relative paths are resolved against the working directory. An unknown key, a
duplicate key or a value of the wrong type is rejected. `null`, `None` and `""` mean unset.
`finetune keys` prints this page.

| key | default | meaning |
| --- | --- | --- |
"""


def render_config_reference() -> str:
    """Return a Markdown page with the default and the docstring of every config key."""
    rows = []
    for key, section, field in iterate_config_keys():
        docstring = get_attribute_docstring(section, field.name).docstring_below
        description = " ".join(docstring.split())
        rows.append(f"| `{key}` | {_format_default(field)} | {description} |\n")
    return _HEADER + "".join(rows)


def _format_default(field: Field[Any]) -> str:
    if field.default is MISSING:
        return "required" if field.default_factory is MISSING else ""
    if field.default in (None, ()):
        return ""
    text = json.dumps(field.default).replace('"', "")
    return f"`{text}`"
