"""Parsing of rows that are already tokenized."""

from itertools import compress
from typing import NamedTuple

from finetune.data.row_fields import InvalidRowError, parse_json_text
from model.formats.json_file import Json

_MASK_FIELDS = ("mask", "completion_mask", "assistant_masks", "loss_mask")
_IGNORED_LABEL = -100


class TokenizedRow(NamedTuple):
    """A row of token ids. `mask` marks the targets; if it is None, the row is a document."""

    tokens: list[int]
    mask: list[bool] | None


def parse_tokenized_row(row: Json, tokens_field: str) -> TokenizedRow:
    """Remove the token ids and the masks from `row`, and combine them."""

    def parse_integers(name: str, expected_length: int | None = None) -> list[int]:
        values = parse_json_text(row.pop(name), f"`{name}`")
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise InvalidRowError(f"`{name}` is not a list of integers")
        if expected_length is not None and len(values) != expected_length:
            raise InvalidRowError(
                f"`{name}` and `{tokens_field}` have different lengths",
                f"{len(values):,} and {expected_length:,}",
            )
        return values

    tokens = parse_integers(tokens_field)
    mask = None
    if "labels" in row:
        labels = parse_integers("labels", len(tokens))
        pairs = zip(tokens, labels, strict=True)
        if any(label not in (token, _IGNORED_LABEL) for token, label in pairs):
            raise InvalidRowError("each label must equal its token or -100; do not shift `labels`")
        mask = [label != _IGNORED_LABEL for label in labels]
    # A token is a target only if every mask in the row selects it.
    for name in _MASK_FIELDS:
        if name not in row:
            continue
        flags = parse_integers(name, len(tokens))
        if mask is None:
            mask = [bool(flag) for flag in flags]
        else:
            mask = [is_target and bool(flag) for is_target, flag in zip(mask, flags, strict=True)]
    if "attention_mask" in row:
        attention_mask = parse_integers("attention_mask", len(tokens))
        tokens = list(compress(tokens, attention_mask))
        if mask is not None:
            mask = list(compress(mask, attention_mask))
    if len(tokens) < 2 or (mask is not None and not any(mask[1:])):
        raise InvalidRowError("the row has no target token")
    if min(tokens) < 0 or max(tokens) >= 2**31:
        raise InvalidRowError(
            "the row has a token id outside [0, 2**31), the range of a vocabulary"
        )
    return TokenizedRow(tokens, mask)
