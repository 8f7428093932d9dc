"""Encoding of long text in chunks, which bounds memory use without changing the tokens."""

import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

# Tokenizers allocate about 100 bytes for each character of one input.
CHUNK_CHARACTERS = 2**17
_CONTEXT_CHARACTERS = 16
# Matches up to the last position that has a letter before it, and a space and a letter after it.
_LAST_WORD_BOUNDARY_PATTERN = re.compile(r".*[^\W\d_](?= [^\W\d_])", re.DOTALL)


class TextChunk(NamedTuple):
    """A document, or a part of one. `context` is the end of the previous chunk, if there is one."""

    text: str
    context: str = ""
    is_last: bool = True


def read_text_chunks(file: TextIO) -> Iterator[TextChunk]:
    """Yield chunks of about `CHUNK_CHARACTERS`, split between words, where no token spans them."""
    text = file.read(CHUNK_CHARACTERS)
    context = ""
    while next_text := file.read(CHUNK_CHARACTERS):
        boundary = _LAST_WORD_BOUNDARY_PATTERN.match(text)
        end = boundary.end() if boundary else len(text)
        yield TextChunk(text[:end], context, is_last=False)
        context = text[max(end - _CONTEXT_CHARACTERS, 0) : end]
        text = text[end:] + next_text
    yield TextChunk(text, context)


def encode_with_context(encode: Callable[[str], list[int]], context: str, text: str) -> list[int]:
    """Return the tokens that `text` has when it follows `context`, which may be empty.

    Without the context, a tokenizer may add a leading space. If a token would span both strings,
    `text` is encoded alone. Long text is encoded in chunks.
    """
    if len(text) > 2 * CHUNK_CHARACTERS:
        tokens = []
        for chunk in read_text_chunks(io.StringIO(text, newline="")):
            tokens += encode_with_context(encode, chunk.context or context, chunk.text)
        return tokens
    if not context:
        return encode(text)
    context_tokens = encode(context)
    joint_tokens = encode(context + text)
    if joint_tokens[: len(context_tokens)] == context_tokens:
        return joint_tokens[len(context_tokens) :]
    return encode(text)
