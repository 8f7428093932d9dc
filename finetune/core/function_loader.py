"""Imports the functions that a config names as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune.core.cache import hash_json
from finetune.core.config.functions import CALLABLE_LOCATION, CallableReference
from finetune.core.errors import UserCodeError, UserError


def load_functions(references: Iterable[str], key: str) -> dict[str, Callable[..., Any]]:
    """Return each function by its name. `key` is the config key, for errors. A file runs once."""
    functions = {}
    modules: dict[str, ModuleType] = {}
    for reference in references:
        location, _, name = reference.rpartition(":")
        if isinstance(reference, CallableReference):
            functions[name] = reference.function
            continue
        if location == CALLABLE_LOCATION:
            raise UserError(
                f"{key} has `{name}`, a function that was passed to finetune.train and is not in "
                f"the config file. Pass it again, or override {key}."
            )
        if not Path(location).is_file():
            raise UserError(f"{key}: {location} does not exist. Write it as path/file.py:{name}.")
        if location not in modules:
            modules[location] = _import_file(Path(location))
        functions[name] = getattr(modules[location], name, None)  # type: ignore[assignment]
        if not callable(functions[name]):
            raise UserError(f"{key}: {location} has no function `{name}`. Correct the name.")
    return functions


def _import_file(path: Path) -> ModuleType:
    # The unique name cannot replace an installed module.
    name = f"_finetune_user_{hash_json(str(path))[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import the files beside it.
    source = path.read_bytes()
    try:
        # Cached bytecode could be stale: it is validated by a timestamp in whole seconds.
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise UserCodeError(error) from None
    return module
