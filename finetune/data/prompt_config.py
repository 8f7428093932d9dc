"""`prompt_config.json`: the `data` settings with which a run built its prompts.

The file is saved beside the tokenizer, so every checkpoint and export of the run includes it.
"""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from finetune.core.config.sections import DataArgs
from finetune.core.errors import UserError
from finetune.data.messages import read_chat
from finetune.data.tokenization import load_tokenizer
from model.formats.json_file import Json, read_json, write_json

PROMPT_CONFIG_FILE = "prompt_config.json"
# These keys jointly map a row to a chat, so a run inherits all of them or none.
_MAPPING_KEYS = ("columns", "prompt_template", "response_template")
_KEYS = ("system", *_MAPPING_KEYS, "ignore_fields", "chat_template_kwargs")
_TEMPLATE_FILE = "chat_template.jinja"


def get_prompt_settings(data_args: DataArgs) -> Json:
    """Return the values of `data_args` that affect a prompt and are set."""
    return {key: value for key in _KEYS if (value := getattr(data_args, key))}


def has_mapping(data_args: DataArgs) -> bool:
    """Return whether `data_args` maps columns, or builds a prompt or an answer from them."""
    return any(getattr(data_args, key) for key in _MAPPING_KEYS)


def remove_unused_mapping(data_args: DataArgs, counts: Counter[str]) -> DataArgs:
    """Remove a mapping that no row used, so that inference does not apply it."""
    if any(key.startswith("mapped_field_found:") for key in counts):
        return data_args
    return replace(data_args, columns={}, prompt_template=None, response_template=None)


def read_prompt_config(directory: Path) -> DataArgs:
    """Return the settings stored in `directory`, or the defaults if it has none."""
    path = directory / PROMPT_CONFIG_FILE
    if not path.is_file():
        return DataArgs()
    values = {key: value for key, value in read_json(path).items() if key in _KEYS}
    try:
        return TypeAdapter(DataArgs).validate_python(values)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise UserError(f"{path}: `{key}` is invalid: {detail['msg']}") from None


def write_prompt_config(directory: Path, data_args: DataArgs) -> None:
    """Store the settings of `data_args`, replacing any that were copied with the tokenizer."""
    if settings := get_prompt_settings(data_args):
        write_json(directory / PROMPT_CONFIG_FILE, settings)
    else:
        (directory / PROMPT_CONFIG_FILE).unlink(missing_ok=True)


def inherit_prompt_config(data_args: DataArgs, directory: Path) -> DataArgs:
    """Return `data_args` with each unset prompt setting taken from the model in `directory`."""
    if not data_args.inherit_prompt_format:
        return data_args
    stored = read_prompt_config(directory)
    own_settings = get_prompt_settings(data_args)
    settings = get_prompt_settings(stored)
    if has_mapping(data_args):
        settings = {key: value for key, value in settings.items() if key not in _MAPPING_KEYS}
    settings |= own_settings
    settings["chat_template_kwargs"] = stored.chat_template_kwargs | data_args.chat_template_kwargs
    return replace(data_args, **settings)


def embed_system_prompt(directory: Path) -> bool:
    """Make the chat template in `directory` default to the stored system prompt, if there is one.

    Returns False, and changes nothing, if another program would not build the trained tokens from
    such a template. That is so if the prompt spells a control token, or the format is not Jinja.
    """
    from finetune.data.tokenization.hf import read_chat_template

    system = read_prompt_config(directory).system
    if not system:
        return True
    template = read_chat_template(directory)
    if template is None or not (directory / "tokenizer.json").is_file():
        return False
    system_message = {"role": "system", "content": system}
    user_message = {"role": "user", "content": "?"}
    # This JSON is also a Jinja literal, so the prompt's text is never evaluated.
    literal = json.dumps([system_message], ensure_ascii=False)
    new_template = (
        '{%- if not messages or messages[0]["role"] not in ["system", "developer"] %}'
        f"{{%- set messages = {literal} + messages %}}{{%- endif %}}{template}"
    )
    try:
        tokenizer = load_tokenizer(directory)
        expected = tokenizer.encode_prompt(read_chat([system_message, user_message]))
        if tokenizer.encode_prompt(read_chat([user_message])) == expected:
            return True
        actual = load_tokenizer(directory, new_template).encode_prompt(read_chat([user_message]))
    except UserError:
        return False
    if actual == expected:
        (directory / _TEMPLATE_FILE).write_text(new_template, encoding="utf-8")
    return actual == expected


def finish_export(tokenizer_directory: Path, directory: Path, uses_template: bool) -> list[str]:
    """Add the prompt settings of `tokenizer_directory` to the export in `directory`.

    `uses_template` says whether the export's consumers render its Jinja template. Returns comment
    lines about the settings that the caller of the exported model must apply.
    """
    from finetune.data.tokenization.hf import pin_template_date

    if uses_template:
        pin_template_date(directory)
    stored = read_prompt_config(tokenizer_directory)
    write_prompt_config(directory, stored)
    lines = []
    if stored.system and uses_template and embed_system_prompt(directory):
        lines.append("# The exported chat template defaults to the run's system prompt.")
    elif stored.system:
        lines.append(f"# Send the run's system prompt with every request: {stored.system!r}")
    if stored.prompt_template:
        lines.append(f"# Format each user message as in training: {stored.prompt_template!r}")
    return lines
