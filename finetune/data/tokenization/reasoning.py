"""Reasoning blocks: in an answer's content, and pre-filled at the end of a generation prompt."""

import re
from typing import NamedTuple

from model.formats.json_file import Json

# A block at the start of the content. Its opening tag is absent if a prompt pre-filled it, and the
# closing tag must then be alone on its line.
_INLINE_PATTERN = re.compile(
    r"(?:\s*<think>|(?=(?:(?!</?think>).)*\n</think>\n(?!.*</think>)))(?P<text>.*?)</think>\s*",
    re.DOTALL,
)
_MAX_PREFILL_CHARACTERS = 64


def match_inline_reasoning(content: str) -> re.Match[str] | None:
    """Match the `<think>` block that starts `content`. The group `text` is the reasoning."""
    return _INLINE_PATTERN.match(content) if "</think>" in content else None


class ReasoningBlock(NamedTuple):
    """A template's delimiters of reasoning. `separator` is between `closing` and the answer."""

    opening: str
    closing: str
    separator: str

    def find_prefill(self, prompt: str) -> str:
        """Return the delimiters, with their whitespace, at the end of `prompt`. It may be empty."""
        closing = re.escape(self.closing)
        pattern = rf"(?:{re.escape(self.opening)}\s*(?:{closing}\s*)?|{closing}\s*)\Z"
        match = re.search(pattern, prompt[-_MAX_PREFILL_CHARACTERS:])
        return match[0] if match else ""

    def remove_empty_block(self, answer: str) -> str:
        """Remove an empty block, or a lone delimiter, from the start of `answer`."""
        opening = re.escape(self.opening)
        closing = re.escape(self.closing)
        return re.sub(rf"\A\s*(?:{opening}(?:\s*{closing})?|{closing})\n*", "", answer)

    def split_message(self, message: Json) -> tuple[str | None, Json]:
        """Return the reasoning of `message`, or None, and the message without it."""
        if "reasoning_content" in message:
            remainder = dict(message)
            return remainder.pop("reasoning_content"), remainder
        if self == THINK_BLOCK and (inline := match_inline_reasoning(message["content"])):
            return inline["text"], message | {"content": message["content"][inline.end() :]}
        return None, message

    def complete_block(self, prefill: str, message: Json) -> str:
        """Return the text that a model generates between `prefill` and the answer of `message`.

        `prefill` is empty or opens a block. An inline block keeps its own whitespace.
        """
        reasoning, remainder = self.split_message(message)
        opening = "" if prefill else self.opening
        if reasoning is not None and "reasoning_content" not in message:
            block = message["content"].removesuffix(remainder["content"])
            block = block.lstrip().removeprefix(self.opening)
            return opening + (block.removeprefix("\n") if prefill.endswith("\n") else block)
        if opening and self.separator:
            opening += "\n"
        text = (reasoning or "").strip("\n")
        if not (prefill + opening).endswith("\n"):
            return opening + text + self.closing
        line_break = "\n" if text or self.separator else ""
        return opening + text + line_break + self.closing + self.separator


THINK_BLOCK = ReasoningBlock("<think>", "</think>", "\n\n")
_KNOWN_BLOCKS = (
    THINK_BLOCK,
    ReasoningBlock("<|channel>thought\n", "<channel|>", ""),  # Gemma 4
    ReasoningBlock("[THINK]", "[/THINK]", ""),  # Mistral
)


def find_reasoning_block(source: str, prompt: str, full_text: str) -> ReasoningBlock | None:
    """Return the delimiters that the template `source` uses, or None if it has none.

    `prompt` and `full_text` are a plain chat, rendered without and with its answer.
    """
    for block in _KNOWN_BLOCKS:
        if block.opening in source or block.closing in source:
            return block
    open_tag = re.search(r"<(\w+)>\s*\Z", prompt)
    if open_tag and f"<{open_tag[1]}>" not in full_text:
        return ReasoningBlock(f"<{open_tag[1]}>", f"</{open_tag[1]}>", THINK_BLOCK.separator)
    return None
