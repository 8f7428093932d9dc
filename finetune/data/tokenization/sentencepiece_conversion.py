"""Conversion of a SentencePiece `tokenizer.model` to the content of a `tokenizer.json`."""

from pathlib import Path

import sentencepiece

from finetune.core.errors import UserError
from finetune.data.tokenization.backend import create_encode_function, load_backend
from model.formats.json_file import Json

_SPACE = "▁"
# Text on which another algorithm or normalization than Llama's gives other tokens.
_PROBE_TEXT = "Unbelievably,  the ﬁrst 1,024 tokenizers (née 结) disagreed:\n\tx = y ** 2  # 🙂"


def convert_sentencepiece(file: Path, config: Json, extra_tokens: Json) -> Json:
    """Return the BPE tokenizer that transformers builds from a Llama's `file`.

    Args:
        config: The content of `tokenizer_config.json`.
        extra_tokens: The content of `added_tokens.json`: ids by spelling.
    """
    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(file))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{file} cannot be read as a SentencePiece model: {error}") from None
    vocabulary = {processor.id_to_piece(index): index for index in range(len(processor))}
    special_ids = [
        index
        for index in vocabulary.values()
        if processor.is_control(index) or processor.is_unknown(index)
    ]
    entries: dict[int, Json] = {i: {"content": processor.id_to_piece(i)} for i in special_ids}
    entries |= {index: {"content": spelling} for spelling, index in extra_tokens.items()}
    entries |= {int(key): entry for key, entry in config.get("added_tokens_decoder", {}).items()}
    defaults = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)

    has_prefix = processor.encode("a", out_type=str)[0].startswith(_SPACE)
    prepend_scheme = "always" if config.get("legacy") else "first"
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    definition: Json = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "special": True, **defaults, **entry}
            for index, entry in sorted(entries.items())
        ],
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": prepend_scheme if has_prefix else "never",
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": _derive_merges(processor, vocabulary),
            "unk_token": processor.id_to_piece(processor.unk_id()),
            "fuse_unk": True,
            "byte_fallback": "<0x00>" in vocabulary,
        },
    }
    if config.get("add_bos_token", True) and processor.bos_id() >= 0:
        definition["post_processor"] = _define_bos_processor(
            processor.id_to_piece(processor.bos_id()), processor.bos_id()
        )
    _, backend = load_backend(file, (), definition)
    if create_encode_function(backend)(_PROBE_TEXT) != processor.encode(_PROBE_TEXT):
        raise UserError(
            f"{file} is not a BPE model with Llama's normalization, so it needs a tokenizer.json. "
            "Write one with transformers: AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)"
        )
    return definition


def _derive_merges(
    processor: sentencepiece.SentencePieceProcessor, vocabulary: dict[str, int]
) -> list[list[str]]:
    """SentencePiece merges the adjacent pair whose concatenation has the highest score."""
    merges = []
    for piece in sorted(vocabulary, key=lambda piece: -processor.get_score(vocabulary[piece])):
        if processor.is_control(vocabulary[piece]):
            continue
        for length in range(1, len(piece)):
            if piece[:length] in vocabulary and piece[length:] in vocabulary:
                merges.append([piece[:length], piece[length:]])
    return merges


def _define_bos_processor(spelling: str, token_id: int) -> Json:
    bos = {"SpecialToken": {"id": spelling, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {spelling: {"id": spelling, "ids": [token_id], "tokens": [spelling]}},
    }
