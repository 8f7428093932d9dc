"""Config values that name a user's function: `file.py:function`, or a Python callable."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

# The part before the colon of a callable in a saved config.
CALLABLE_LOCATION = "<python>"


class CallableReference(str):
    """A callable in a config. It is saved and compared as the string `<python>:NAME`."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> Self:
        named = getattr(function, "func", function)  # A `functools.partial` has no name.
        name = getattr(named, "__name__", type(named).__name__).strip("<>")
        reference = super().__new__(cls, f"{CALLABLE_LOCATION}:{name}")
        reference.function = function
        return reference

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def get_function_name(reference: str) -> str:
    """Return the part of `reference` after its location. A built-in name has no location."""
    return reference.rpartition(":")[2]


def normalize_reference(value: Any, builtin_names: tuple[str, ...]) -> str:
    """Validate a built-in name or a function's reference, and make a file's path absolute."""
    if isinstance(value, str):
        location, _, name = value.rpartition(":")
        if value in builtin_names or location == CALLABLE_LOCATION:
            return value
        if location.endswith(".py") and name.isidentifier():
            return f"{Path(location).expanduser().absolute()}:{name}"
    raise ValueError(f"`{value}` is not one of {', '.join(builtin_names)}, or file.py:function")
