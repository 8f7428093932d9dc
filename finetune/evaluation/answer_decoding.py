"""Decodes an assistant turn, and separates its answer from its reasoning."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from finetune.data.tokenization import Tokenizer
from finetune.data.tokenization.reasoning import find_reasoning_block
from finetune.evaluation.tool_call_syntax import parse_generated_calls

# A pre-filled opening delimiter is within this many tokens of the prompt's end.
_PROMPT_TAIL_TOKENS = 16
_HARMONY_PATTERN = re.compile(
    r"(?:<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|><\|start\|>assistant|\Z))?"
    r"(?:<\|channel\|>final<\|message\|>)?",
    re.DOTALL,
)


class Answer(NamedTuple):
    """`text` has no control tokens, unless it has tool calls. `reasoning` may be empty."""

    text: str
    reasoning: str


def decode_answer(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int]) -> Answer:
    """Decode `tokens`, which follow `prompt` and have no stop token."""
    prompt_tail = _decode_with_control_tokens(tokenizer, prompt[-_PROMPT_TAIL_TOKENS:])
    full_text = _decode_with_control_tokens(tokenizer, tokens)
    reasoning, text = _split_reasoning(prompt_tail, full_text)
    if parse_generated_calls(text) is not None:
        return Answer(text.strip(), reasoning.strip())
    if text == full_text:
        return Answer(tokenizer.decode(tokens).strip(), "")
    for token in tokenizer.control_token_ids.intersection(tokens):
        text = text.replace(tokenizer.decode([token], True), tokenizer.decode([token]))
    return Answer(text.strip(), reasoning.strip())


def _decode_with_control_tokens(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """Text is decoded separately, because Mistral's tokenizers would spell out its raw bytes."""
    groups = groupby(tokens, tokenizer.control_token_ids.__contains__)
    return "".join(tokenizer.decode(list(group), is_control) for is_control, group in groups)


def _split_reasoning(prompt_tail: str, text: str) -> tuple[str, str]:
    """Return the reasoning and the answer. The answer is empty if the reasoning does not end."""
    if (match := _HARMONY_PATTERN.match(text)) and match[0]:
        return match[1] or "", text[match.end() :]
    block = find_reasoning_block(prompt_tail + text.lstrip()[:32], prompt_tail, "")
    if block is None:
        return "", text
    opening = block.opening.strip()
    # Any other tag at the end of a prompt may be a role's header, which the answer does not close.
    is_known = find_reasoning_block(block.opening, "", "") is not None
    is_prefilled = prompt_tail.rstrip().endswith(opening) and (is_known or block.closing in text)
    if not is_prefilled and not text.lstrip().startswith(opening):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(opening).partition(block.closing)
    return reasoning, answer
