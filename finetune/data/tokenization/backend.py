"""Compatibility between tokenizers 1.x and 0.23, the version that transformers requires.

From 1.0, an editable tokenizer is compiled into a separate object that encodes. In 0.23, one
object has both roles.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from finetune.core.errors import UserError
from model.formats.json_file import Json

_HAS_COMPILE_API = hasattr(tokenizers.Tokenizer, "compile")
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def load_backend(
    file: Path, new_tokens: Sequence[str], definition: Json | None = None
) -> tuple[Any, Any]:
    """Load `tokenizer.json` with `new_tokens` added, and truncation and padding disabled.

    `definition` replaces the content of `file`, if that was converted from another format.
    Returns the editable tokenizer and its compiled form. After an edit, call `compile_backend`.
    """
    try:
        editable: Any
        if definition:
            editable = tokenizers.Tokenizer.from_str(json.dumps(definition))
        else:
            editable = tokenizers.Tokenizer.from_file(str(file))
        editable.add_special_tokens(list(new_tokens))
        if _HAS_COMPILE_API:
            editable.truncation = None
            editable.padding = None
        else:
            editable.no_truncation()
            editable.no_padding()
        return editable, compile_backend(editable)
    except Exception as error:  # tokenizers 0.23 raises a plain Exception.
        raise UserError(f"{file} cannot be read: {error}") from None


def compile_backend(editable: Any) -> Any:
    """Return the object that encodes and decodes with the current settings of `editable`."""
    return editable.compile() if _HAS_COMPILE_API else editable


def create_encode_function(backend: Any) -> Callable[[str], list[int]]:
    """Return a function from text to token ids, which adds no BOS or EOS."""
    if _HAS_COMPILE_API:
        return lambda text: backend.encode(text, add_special_tokens=False).ids
    return lambda text: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def get_added_tokens(backend: Any) -> dict[int, Any]:
    """Return each `AddedToken` by its id."""
    return backend.added_tokens if _HAS_COMPILE_API else backend.get_added_tokens_decoder()


def serialize_with_added_tokens(definition: Json, added_tokens: dict[int, Any]) -> str:
    """Return the JSON text of `definition` with only its `added_tokens` replaced.

    The library's serializer is not used, because transformers cannot read the output of 1.0.
    """
    entries = [
        {"id": token_id} | {name: getattr(token, name) for name in _ADDED_TOKEN_FIELDS}
        for token_id, token in sorted(added_tokens.items())
    ]
    return json.dumps(definition | {"added_tokens": entries}, ensure_ascii=False)
