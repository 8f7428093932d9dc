"""Parses command-line arguments into a call of one command."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial, wraps

import fire
from pydantic import TypeAdapter, ValidationError

from finetune.cli import commands
from finetune.core.errors import UserError

_Command = Callable[..., None]


def parse_arguments(arguments: list[str]) -> list[Callable[[], None]]:
    """Return the requested command with its arguments bound, or an empty list if there is none.

    fire calls a command before it detects an invalid flag. It therefore receives wrappers that only
    record the call, and the caller runs the command after parsing has succeeded.
    """
    calls: list[Callable[[], None]] = []

    def defer_command(command: _Command) -> _Command:
        @wraps(command)
        def record_call(*values: str, **options: str) -> None:
            calls.append(_bind_arguments(command, values, options))

        return record_call

    deferred = {name: defer_command(command) for name, command in commands.COMMANDS.items()}
    if arguments and arguments[0] in deferred:
        name = arguments[0]
        arguments = [name, *_quote_values(name, arguments[1:], deferred[name])]
    fire.Fire(deferred, arguments, "finetune")
    return calls


def _quote_values(command_name: str, arguments: list[str], command: _Command) -> list[str]:
    """Quote each value. Otherwise fire parses `1,2` as a tuple and the prompt `-5` as a flag."""
    parameters = inspect.signature(command).parameters
    quoted = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-h", "--help"):
            return ["--", "--help"]
        if not re.match("--?[a-z]", argument):
            quoted.append(repr(argument))
            continue
        flag, separator, inline_value = argument.partition("=")
        parameter = _resolve_flag(command_name, flag, parameters)
        value: str | None
        if separator:
            value = inline_value
        elif parameter.annotation is bool:
            value = "true"
        else:
            value = next(remaining, None)
        if value is None:
            raise UserError(f"{flag} requires a value. Pass it as {flag}=VALUE.")
        quoted.append(f"--{parameter.name}={value!r}")
    return quoted


def _resolve_flag(
    command_name: str, flag: str, parameters: Mapping[str, inspect.Parameter]
) -> inspect.Parameter:
    """Return the parameter that `flag` selects by its name or by an unambiguous first letter."""
    names = [
        name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_POSITIONAL
    ]
    requested_name = flag.lstrip("-").replace("-", "_")
    matches = [name for name in names if requested_name in (name, name[0])]
    if len(matches) == 1:
        return parameters[matches[0]]
    valid_flags = ", ".join(f"--{name}" for name in names) or "none"
    message = f"{command_name} has no option {flag}. Valid options: {valid_flags}."
    if "overrides" in parameters:
        message += " Set a config key as key=value."
    raise UserError(message)


def _bind_arguments(
    command: _Command, values: tuple[str, ...], options: dict[str, str]
) -> Callable[[], None]:
    """Convert each string to its parameter's annotated type, and bind the results to `command`."""
    signature = inspect.signature(command)
    bound = signature.bind(*values, **options)
    for name, value in bound.arguments.items():
        annotation = signature.parameters[name].annotation
        if isinstance(value, str) and annotation not in (str, str | None):
            try:
                bound.arguments[name] = TypeAdapter(annotation).validate_python(value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"]
                raise UserError(f"--{name} cannot be {value!r}: {reason}") from None
    return partial(command, *bound.args, **bound.kwargs)
