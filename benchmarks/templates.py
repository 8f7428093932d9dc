"""Checks every chat template that TRL ships against transformers: `python -m benchmarks.templates`.

Each template is combined with each of `CHATS`, and the outcome is one of `Outcome`.
"""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import fire
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from finetune.core.errors import UserError
from finetune.data.messages import read_chat
from finetune.data.tokenization import load_tokenizer
from model.formats.json_file import Json

_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_SPECIAL_TOKEN_PATTERN = re.compile(
    r'<\|"\|>|<[|｜][\w/▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]'  # noqa: RUF001
)
# As in Qwen3's vocabulary, these are added tokens that are not special.
_MARKERS = [
    f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")
]
# Each part of a chat is a word of this form, which occurs once.
_PART_PATTERN = re.compile(r"zq\w+")
_THINKING_MODES: list[Json] = [
    {"enable_thinking": False},
    {"enable_thinking": True},
    {"thinking": True},
    {"reasoning_effort": "high"},
]


def _make_message(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def _make_tool_turns(*names: str, **fields: Any) -> list[Json]:
    calls = []
    results = []
    for name in names:
        call_id = name.rjust(9, "0")
        function = {"name": "tide", "arguments": {"port": f"zqport{name}"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(_make_message("tool", f"zqresult{name}", name="tide", tool_call_id=call_id))
    return [_make_message("assistant", "", tool_calls=calls, **fields), *results]


_SYSTEM = _make_message("system", "zqsystem")
_QUESTIONS = [_make_message("user", f"zqquestion{index}?") for index in range(2)]
_ANSWERS = [_make_message("assistant", f'zqanswer{index} is "it".') for index in range(2)]
_REASONED = [answer | {"reasoning_content": f"zqreason{i}"} for i, answer in enumerate(_ANSWERS)]
_SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A name."}},
    "required": ["port"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "zqtool", "parameters": _SCHEMA},
    }
]
CHATS: dict[str, tuple[list[Json], list[Json]]] = {
    "plain": ([_QUESTIONS[0], _ANSWERS[0]], []),
    "system": ([_SYSTEM, _QUESTIONS[0], _ANSWERS[0]], []),
    "multi-turn": ([_SYSTEM, _QUESTIONS[0], _ANSWERS[0], _QUESTIONS[1], _ANSWERS[1]], []),
    "tool call": ([_QUESTIONS[0], *_make_tool_turns("a"), _ANSWERS[0]], _TOOLS),
    "parallel calls": ([_SYSTEM, _QUESTIONS[0], *_make_tool_turns("a", "b"), _ANSWERS[0]], _TOOLS),
    "reasoning": ([_QUESTIONS[0], _REASONED[0], _QUESTIONS[1], _REASONED[1]], []),
    "inline reasoning": (
        [_QUESTIONS[0], _make_message("assistant", "<think>\nzqreason\n</think>\n\nzqanswer")],
        [],
    ),
    "reasoning and tools": (
        [_QUESTIONS[0], *_make_tool_turns("a", reasoning_content="zqplan"), _REASONED[0]],
        _TOOLS,
    ),
}


class Outcome(StrEnum):
    """What becomes of a chat. The last two are faults."""

    TRAINED = "trained on transformers' prompts"
    CONVERTED = "trained in another form, because transformers fails or drops a part"
    REJECTED = "rejected, and transformers fails or drops a part"
    WRONGLY_REJECTED = "rejected, although transformers renders every part"
    WRONGLY_TRAINED = "trained on a wrong prompt or answer"


def list_template_files() -> list[Path]:
    """Return the chat templates in the installed TRL package."""
    return sorted(Path(str(distribution("trl").locate_file("trl/chat_templates"))).glob("*.jinja"))


def save_byte_tokenizer(directory: Path, source: str) -> Path:
    """Save a tokenizer of single bytes, with the template `source` and its control tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special_tokens = {*_SPECIAL_TOKENS.values(), *_SPECIAL_TOKEN_PATTERN.findall(source)}
    backend.add_special_tokens(sorted(special_tokens))
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in _MARKERS])
    directory.mkdir(exist_ok=True)
    backend.save(str(directory / "tokenizer.json"))
    config = _SPECIAL_TOKENS | {"chat_template": source}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


def render_reference(
    source: str,
    messages: list[Json],
    tools: list[Json],
    add_generation_prompt: bool,
    **variables: Any,
) -> str:
    """Return transformers' rendering on the date that training uses, or "" if it fails."""
    clock = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
    try:
        with patch("transformers.utils.chat_template_utils.datetime", clock):
            (text,), _ = render_jinja_template(
                [messages],
                tools or None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                **_SPECIAL_TOKENS,
                **variables,
            )
    except Exception:
        return ""
    return text


def _list_parts(value: Any) -> list[str]:
    return _PART_PATTERN.findall(json.dumps(value))


def check_template(source: str, directory: Path) -> Iterator[tuple[str, Outcome, str]]:
    """Yield the name of each chat, its outcome, and the error or the decoded samples."""
    tokenizer = load_tokenizer(save_byte_tokenizer(directory, source))
    backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    for name, (messages, tools) in CHATS.items():
        chat = read_chat(messages, tools)
        indices = chat.trained_indices
        prompts = [render_reference(source, messages[:index], tools, True) for index in indices]
        full_texts = [render_reference(source, messages[: i + 1], tools, False) for i in indices]
        expected_parts = set(_list_parts([messages, tools]))
        is_renderable = all(prompts + full_texts) and expected_parts <= set(
            _PART_PATTERN.findall(" ".join(prompts + full_texts))
        )
        try:
            samples = tokenizer.encode_chat(chat)
        except UserError as error:
            yield name, Outcome.WRONGLY_REJECTED if is_renderable else Outcome.REJECTED, str(error)
            continue
        turns = [
            (list(tokens[: span.start]), list(tokens[span]))
            for tokens, spans in samples
            for span in spans
        ]
        texts = [
            [backend.decode(part, skip_special_tokens=False) for part in turn] for turn in turns
        ]
        is_correct = len(turns) == len(indices) and expected_parts <= set(
            _PART_PATTERN.findall(" ".join(map(" ".join, texts)))
        )
        has_reference_prompts = True
        for index, (prompt, answer), (prompt_text, answer_text) in zip(
            indices, turns, texts, strict=False
        ):
            stop_flags = [token in tokenizer.stop_ids for token in answer]
            # A block that the prompt or the answer opens is closed, and there is at most one.
            last_turn = re.split(r"zq(?:question|result)", prompt_text)[-1] + answer_text
            is_correct &= (
                sorted(_PART_PATTERN.findall(answer_text)) == sorted(_list_parts(messages[index]))
                and messages[index]["content"].rpartition("\n")[2] in answer_text
                and not re.search(r"""["']type["']: ["']text""", answer_text)
                and sum(stop_flags) == stop_flags[-1] == 1
                and last_turn.count("<think>") <= last_turn.count("</think>") <= 1
            )
            has_reference_prompts &= any(
                prompt
                == backend.encode(
                    render_reference(source, messages[:index], tools, True, **mode)
                ).ids
                for mode in [{}, *_THINKING_MODES]
            )
        if not is_correct or (is_renderable and not has_reference_prompts):
            outcome = Outcome.WRONGLY_TRAINED
        else:
            outcome = Outcome.TRAINED if has_reference_prompts else Outcome.CONVERTED
        yield (
            name,
            outcome,
            "\n".join(f"{prompt[-80:]!r} -> {answer!r}" for prompt, answer in texts),
        )


def check_all_templates(pattern: str = "", verbose: bool = False) -> None:
    """Print the faults, and the number of cases with each outcome.

    Args:
        pattern: A regular expression that selects templates by name.
        verbose: Print every case.
    """
    counts: Counter[Outcome] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        for file in list_template_files():
            if not re.search(pattern, file.stem):
                continue
            for name, outcome, text in check_template(file.read_text(), Path(directory)):
                counts[outcome] += 1
                if verbose or outcome in (Outcome.WRONGLY_REJECTED, Outcome.WRONGLY_TRAINED):
                    print(f"{file.stem}, {name}: {outcome.name}\n{text}")
    for outcome in Outcome:
        print(f"{counts[outcome]:6,} {outcome}")


if __name__ == "__main__":
    fire.Fire(check_all_templates)
