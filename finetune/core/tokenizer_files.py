"""The files in a model directory that belong to its tokenizer."""

from pathlib import Path

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "prompt_config.json",
    "generation_config.json",
    "tokenizer.model*",
    "*.model.v[0-9]*",
    "tekken*.json",
)


def list_tokenizer_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that match a glob pattern in `TOKENIZER_FILES`."""
    return sorted({file for pattern in TOKENIZER_FILES for file in directory.glob(pattern)})
