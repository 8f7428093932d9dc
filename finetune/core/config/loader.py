"""Builds `TrainArgs` from a YAML file or a dict plus overrides, and serializes it again.

Loading flattens the input to dotted keys with string values, applies the overrides, restores the
nesting, and lets pydantic convert and validate each value by its declared type.
"""

import difflib
import json
import os
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, asdict, fields, is_dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from finetune.core.config.credentials import redact_credentials
from finetune.core.config.functions import CallableReference
from finetune.core.config.train_args import TrainArgs
from finetune.core.config.yaml_parser import check_expansion, parse_yaml, read_yaml
from finetune.core.errors import UserError
from finetune.core.relocation import Relocation
from finetune.core.run_directory import RunDirectory

_UNSET_VALUES = ("", "~", "null", "Null", "NULL", "None")
# Keys of mistral-finetune that are accepted and have no effect.
_IGNORED_KEYS = ("world_size", "wandb.key")
# Keys whose value is free text, which may start with a bracket.
_TEXT_KEYS = ("data.system", "data.prompt_template", "data.response_template")
# Maps keys of other trainers to the key that the unknown-key error suggests.
_KEY_SUGGESTIONS = {
    "learning_rate": "optim.lr",
    "r": "lora.rank",
    "alpha": "lora.scaling",
    "lora_alpha": "lora.scaling",
    "target_modules": "lora.targets",
    "model": "model_id_or_path",
    "output_dir": "run_dir",
    "gradient_accumulation_steps": "num_microbatches",
    "gradient_checkpointing": "checkpoint",
    "metric_for_best_model": "best_metric",
    "early_stopping_patience": "early_stopping_evals",
}
# Matches the split, the sampling weight or the glob pattern that may end a data path.
_DATA_PATH_SUFFIX_REGEX = re.compile(r"(:[\w.+-]+){1,2}$|[^/]*[*?[].*")


def parse_overrides(arguments: tuple[str, ...]) -> dict[str, Any]:
    """Parse `key=value` arguments. Lists, mappings and quoted strings are parsed as YAML."""
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise UserError(f"`{argument}` is not a valid override. Write it as key=value.")
        is_yaml = value.startswith(('"', "'") if key in _TEXT_KEYS else ("[", "{", '"', "'"))
        overrides[key] = parse_yaml(value, key) if is_yaml else value
    return overrides


def load_config(
    config: str | os.PathLike[str] | Mapping[str, Any], *overrides: Mapping[str, Any]
) -> TrainArgs:
    """Load `config`, a YAML file or a mapping, apply `overrides` in order, and validate it.

    Keys may be nested or dotted. Raises UserError for the first invalid key or value.
    """
    config_name = "the config" if isinstance(config, Mapping) else str(config)
    document = config if isinstance(config, Mapping) else read_yaml(Path(config))
    if not isinstance(document, Mapping):
        raise UserError(f"{config_name} is not a config: expected a YAML mapping of `key: value`")
    try:
        check_expansion(document)
        values = dict(_flatten_section(document, "", set()))
        if not isinstance(config, Mapping):
            values = _relocate_paths(values, Path(config))
        for override in overrides:
            check_expansion(override)
            values.update(_flatten_section(override, "", set()))
        tasks_path = values.get("icl_tasks")
        if isinstance(tasks_path, str) and tasks_path not in _UNSET_VALUES:
            values["icl_tasks"] = _read_icl_tasks(Path(tasks_path).expanduser())
        args = TypeAdapter(TrainArgs).validate_python(_nest_values(values))
        _reject_credentials(args)
        _validate_sweep_keys(args)
        return args
    except ValidationError as error:
        raise UserError(f"{config_name}: {_format_validation_error(error)}") from None
    except ValueError as error:
        raise UserError(f"{config_name}: {error}") from None


def _read_icl_tasks(path: Path) -> Any:
    """Read a file that contains a list of tasks, a single task, or an `icl_tasks` key."""
    document = read_yaml(path)
    if isinstance(document, dict):
        return document.get("icl_tasks", [document])
    return document


def _relocate_paths(values: dict[str, Any], config_path: Path) -> dict[str, Any]:
    """If `config_path` is the args.yaml of a moved run, remap the paths that moved with it."""
    run_dir = RunDirectory(config_path.resolve().parent)
    is_saved_config = config_path.name == run_dir.args_path.name and run_dir.has_generated_args()
    if not is_saved_config or not run_dir.list_checkpoint_steps():
        return values
    relocation = Relocation(Path(values.get("run_dir", run_dir.path)), run_dir.path)

    def relocate_value(value: Any) -> Any:
        if isinstance(value, list):
            return [relocate_value(item) for item in value]
        if isinstance(value, dict):
            return {key: relocate_value(item) for key, item in value.items()}
        relocated = relocation.apply(value)
        exists = Path(_DATA_PATH_SUFFIX_REGEX.sub("", relocated)).exists()
        return relocated if exists else value

    return {
        key: value if key in _TEXT_KEYS else relocate_value(value) for key, value in values.items()
    }


def iterate_config_keys(
    section: type = TrainArgs, prefix: str = ""
) -> Iterator[tuple[str, type, Field]]:
    """Yield every dotted key with its section class and dataclass field, in declaration order."""
    for field in fields(section):
        if isinstance(field.type, type) and is_dataclass(field.type):
            yield from iterate_config_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, section, field


_FIELDS_BY_KEY = {key: field for key, _, field in iterate_config_keys()}


def _flatten_section(
    section: Mapping[str, Any], prefix: str, seen_keys: set[str]
) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key and its stringified value. Reject unknown and duplicate keys."""
    for name, value in section.items():
        key = f"{prefix}{name}"
        parent_key = key.rpartition(".")[0]
        if key in seen_keys:
            raise ValueError(f"duplicate key `{key}`. Remove one of them.")
        if key in _IGNORED_KEYS:
            _reject_wandb_key(key, value)
        elif _is_dict_field(parent_key) or key.startswith("sweep."):
            yield key, _stringify_scalars(value)
        elif key in _FIELDS_BY_KEY:
            seen_keys.add(key)
            yield key, _stringify_scalars(value)
        else:
            child_keys = [child for child in _FIELDS_BY_KEY if child.startswith(f"{key}.")]
            if not child_keys:
                raise ValueError(f"unknown key `{key}`. {_format_key_suggestion(key)}")
            if isinstance(value, Mapping):
                yield from _flatten_section(value, f"{key}.", seen_keys)
            elif _stringify_scalars(value) not in _UNSET_VALUES:
                raise ValueError(
                    f"`{key}` is a section. Set a key in it, such as `{child_keys[0]}`."
                )


def _is_dict_field(key: str) -> bool:
    if key not in _FIELDS_BY_KEY:
        return False
    field_type = _FIELDS_BY_KEY[key].type
    if typing.get_origin(field_type) is typing.Annotated:
        field_type = typing.get_args(field_type)[0]
    return typing.get_origin(field_type) is dict


def _reject_wandb_key(key: str, value: Any) -> None:
    if key == "wandb.key" and _stringify_scalars(value) not in _UNSET_VALUES:
        raise ValueError(
            "`wandb.key` contains a secret, but configs are saved and uploaded. Remove it, and "
            "set the environment variable WANDB_API_KEY."
        )


def _validate_sweep_keys(args: TrainArgs) -> None:
    for key in args.sweep:
        if key not in _FIELDS_BY_KEY and not _is_dict_field(key.rpartition(".")[0]):
            raise ValueError(f"`sweep` has the unknown key `{key}`. {_format_key_suggestion(key)}")


def _reject_credentials(args: TrainArgs) -> None:
    for key, value in flatten_config(args).items():
        items = value if isinstance(value, list) else [value]
        if any(redact_credentials(item) is not item for item in items):
            raise ValueError(
                f"`{key}` is a URI that may contain credentials, but configs are saved and "
                "uploaded. Use a path or a Hub id, and put a Hub token in the environment "
                "variable HF_TOKEN."
            )


def _stringify_scalars(value: Any) -> Any:
    """Convert every scalar to a string, so that Python values are validated like YAML values.

    Otherwise `rank=True` would be accepted as the integer 1.
    """
    if isinstance(value, Mapping):
        return {key: _stringify_scalars(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stringify_scalars(item) for item in value]
    if isinstance(value, CallableReference):
        return value
    return CallableReference(value) if callable(value) else str(value)


def _format_key_suggestion(unknown_key: str) -> str:
    """Suggest a key with the same name, another trainer's equivalent, or a similar spelling."""
    name = unknown_key.rpartition(".")[2]
    candidates = [key for key in _FIELDS_BY_KEY if key.rpartition(".")[2] == name]
    if not candidates and name in _KEY_SUGGESTIONS:
        candidates = [_KEY_SUGGESTIONS[name]]
    if not candidates:
        sections = {key.rpartition(".")[0] for key in _FIELDS_BY_KEY} - {""}
        candidates = difflib.get_close_matches(unknown_key, [*_FIELDS_BY_KEY, *sections], n=1)
    if candidates:
        return f"Did you mean `{candidates[0]}`?"
    return "`finetune keys` lists all keys."


def _nest_values(values: dict[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to nested dicts.

    An explicitly unset value becomes None if its type allows that, and otherwise the default.
    """
    nested: dict[str, Any] = {}
    for key, field in _FIELDS_BY_KEY.items():
        value = values.get(key, "")
        # The entries of a dict field can also be set individually, as in `data.columns.text=body`.
        entries = {
            entry_key.removeprefix(f"{key}."): entry_value
            for entry_key, entry_value in values.items()
            if entry_key.startswith(f"{key}.")
        }
        if entries:
            value = (value | entries) if isinstance(value, dict) else entries
        if value in _UNSET_VALUES:
            if field.default is MISSING and field.default_factory is MISSING:
                raise ValueError(f"`{key}` is required, but it is missing or empty")
            is_nullable = type(None) in typing.get_args(field.type)
            if key not in values or not is_nullable:
                continue
            value = None
        *section_names, name = key.split(".")
        section = nested
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return nested


def _format_validation_error(error: ValidationError) -> str:
    """Describe the first invalid key, with the constraint of each type that the key accepts."""
    details_by_key: dict[str, list[Any]] = {}
    for detail in error.errors():
        path = ".".join(map(str, detail["loc"])) + "."
        # An error that `__post_init__` raises belongs to no single key.
        key = next((key for key in _FIELDS_BY_KEY if path.startswith(f"{key}.")), "")
        details_by_key.setdefault(key, []).append(detail)
    key, details = next(iter(details_by_key.items()))
    first_detail = details[0]
    if key == "icl_tasks" and len(first_detail["loc"]) > 2:
        _, task_index, field_name, *_ = first_detail["loc"]
        return f"`icl_tasks` entry {task_index + 1}, `{field_name}`: {first_detail['msg']}"
    constraints = ", or ".join(_format_constraint(detail["msg"]) for detail in details)
    if not key:
        return constraints
    return f"`{key}` cannot be {first_detail['input']!r}: {constraints}"


def _format_constraint(pydantic_message: str) -> str:
    message = pydantic_message.removeprefix("Value error, ").replace("Input should", "it should")
    return message.partition(", unable to")[0]


def flatten_config(args: TrainArgs) -> dict[str, Any]:
    """Return the value of each dotted key after a JSON round trip, so tuples become lists."""
    values = {key: attrgetter(key)(args) for key in _FIELDS_BY_KEY}
    return json.loads(json.dumps(values, default=asdict))


def format_config_yaml(args: TrainArgs) -> str:
    """Serialize `args` as YAML that `load_config` reads back to an equal value."""
    from simple_parsing.helpers.serialization import to_dict

    # The JSON round trip converts a `CallableReference` to a plain string.
    return yaml.safe_dump(
        json.loads(json.dumps(to_dict(args))), sort_keys=False, allow_unicode=True
    )
