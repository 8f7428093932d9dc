"""Implements `finetune init`, which writes a config that fits a data file."""

import errno
import os
from pathlib import Path
from textwrap import indent
from typing import Any

from finetune.core.config.loader import load_config
from finetune.core.config.yaml_parser import parse_yaml
from finetune.core.console import print_escaped
from finetune.core.errors import UserError, translate_user_errors
from finetune.data.column_inference import format_columns, format_yaml_string
from finetune.data.config_inference import InferredData, infer_data_config
from finetune.data.dataset import Dataset
from finetune.training.preflight import read_dataset
from finetune.training.starting_point import open_starting_point
from model.formats.json_file import Json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The chat template of DEFAULT_MODEL drops tools and reasoning.
DEFAULT_TOOL_MODEL = "Qwen/Qwen3-0.6B"
# More invalid rows than this suggest a wrong mapping or template, which skipping would hide.
_MAX_SKIPPED_FRACTION = 0.25
_MAX_REPORTED_ERRORS = 3
_EVAL_FRACTION = 0.1
_MAX_EVAL_SAMPLES = 1000
# A smaller file cannot spare any rows.
_MIN_SAMPLES_FOR_EVAL = 20
_COMMENTS = {
    "instruct_data": "chats; plain text goes under `data:` instead",
    "data": "plain text; chats go under `instruct_data:` instead",
    "columns": "inferred from the file",
    "prompt_template": "inferred from the file",
    "ignore_fields": "these look like metadata",
    "control_tokens": "the rows are rendered chats",
    "eval_fraction": "held out for the eval loss and the task metrics",
    "too_long": "some chats exceed the model's context length",
    "bad_rows": "`finetune check` lists the invalid rows",
}


def write_starter_config(path: Path, data: str, model: str | None) -> None:
    """Write a config for `data` to `path`, which must not exist, and print its `data` section.

    If the data or the model cannot be read, the config is still written, and the cause is printed.
    """
    if path.exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    problems = []
    try:
        inferred = infer_data_config(data)
    except UserError as error:
        inferred = InferredData()
        problems.append(str(error))
    model = model or (DEFAULT_TOOL_MODEL if inferred.needs_rich_template else DEFAULT_MODEL)
    key = "instruct_data" if inferred.is_chat_source else "data"
    section: Json = {key: data}
    if inferred.has_eval_split:
        section[f"eval_{key}"] = data
    section |= inferred.options
    dataset = None
    if not problems:
        dataset, problems = _fit_section_to_model(section, model)
    if not inferred.has_eval_split and (fraction := _choose_eval_fraction(section, model, dataset)):
        section["eval_fraction"] = fraction
    with path.open("x", encoding="utf-8") as file:
        file.write(_format_config(section, model))

    print_escaped(f"Wrote {path}, for {model}:\n\ndata:\n{_format_section(section)}\n")
    if problems:
        lines = indent("\n".join(problems[:_MAX_REPORTED_ERRORS]), "  ")
        print_escaped(f"Resolve this before training:\n{lines}\n")
    print_escaped(f"Next: finetune check {path}")


def _read_section(section: Json, model: str) -> Dataset:
    with translate_user_errors():
        args = load_config(parse_yaml(_format_config(section, model), "the config"), {})
        return read_dataset(open_starting_point(args, None, pin=False), world_size=1)


def _choose_eval_fraction(section: Json, model: str, dataset: Dataset | None) -> float | None:
    """Return the fraction to hold out, or None if the data is too small to split."""
    if dataset is None or not len(dataset.train):
        return _EVAL_FRACTION
    if len(dataset.train) < _MIN_SAMPLES_FOR_EVAL:
        return None
    fraction = min(_EVAL_FRACTION, float(f"{_MAX_EVAL_SAMPLES / len(dataset.train):.1g}"))
    # Equal rows and the parts of a document stay together, so the split can be very uneven.
    split = _read_section(section | {"eval_fraction": fraction}, model)
    return fraction if 0 < len(split.eval) <= len(split.train) / 2 else None


def _fit_section_to_model(section: Json, model: str) -> tuple[Dataset | None, list[str]]:
    """Add the keys that the data's errors call for. Return the data and the remaining errors."""
    while True:
        dataset = None
        try:
            dataset = _read_section(section, model)
            errors = dataset.list_errors()
        except UserError as error:
            errors = [str(error)]
        remedies = _find_remedies(errors, dataset, is_text="data" in section)
        if remedies.keys() <= section.keys():
            return dataset, errors
        section |= remedies


def _find_remedies(errors: list[str], dataset: Dataset | None, is_text: bool) -> Json:
    # In a chat, rendered text would be wrapped in the template again, so only text is parsed.
    if is_text and any("data.control_tokens" in error for error in errors):
        return {"control_tokens": "parse"}
    if dataset is None or not errors or not len(dataset.train):
        return {}
    remedies = {}
    if any("data.too_long" in error for error in errors):
        remedies["too_long"] = "skip"
    row_issues = [issue for file in dataset.train.files for issue in file.row_issues]
    is_minority = len(row_issues) <= _MAX_SKIPPED_FRACTION * dataset.counts["rows"]
    if row_issues and is_minority and all(issue.is_skippable for issue in row_issues):
        remedies["bad_rows"] = "skip"
    return remedies


def _format_config(section: Json, model: str) -> str:
    template = Path(__file__).with_name("starter.yaml").read_text(encoding="utf-8")
    return template.format(model=format_yaml_string(model), data=_format_section(section))


def _format_section(section: Json) -> str:
    lines = []
    for key, value in section.items():
        comment = _COMMENTS.get(key)
        if key == "columns" and "weight" in value:
            comment = f"{comment}; rows whose {value['weight']} is false or 0 are not trained"
        lines.append(f"  {key}: {_format_value(value)}" + (f" # {comment}" if comment else ""))
    return "\n".join(lines)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return format_columns(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_yaml_string, value))}]"
    return str(value) if isinstance(value, float) else format_yaml_string(value)
