"""Benchmark datasets, read from a file or synthetic, as JSONL rows that any trainer accepts."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from finetune.data.file_readers import read_records
from finetune.data.messages import Chat
from finetune.data.row_parser import RowParser
from model.formats.json_file import Json

_ITEMS = ("apples", "tickets", "bricks", "stamps", "litres of water", "metres of rope", "coins")
_LOCATIONS = ("shop", "school", "farm", "museum", "workshop", "library", "bakery", "harbour")
_DOCUMENT_CHARACTERS = 2**17


def write_rows(path: Path, rows: Iterable[Json]) -> Path:
    """Write `rows` to `path` as JSONL, and return `path`."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def _make_chat(question: str, answer: str, system_prompt: str | None = None) -> Json:
    turns = {"system": system_prompt, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def generate_chats(row_count: int = 4000) -> Iterator[Json]:
    """Yield synthetic arithmetic word problems of about 200 tokens each, from a fixed seed."""
    generator = random.Random(0)
    for _ in range(row_count):
        item = generator.choice(_ITEMS)
        total = generator.randrange(50, 900)
        question = f"{total} {item} are kept at the {generator.choice(_LOCATIONS)}."
        answer = f"At first there are {total} {item}."
        for _ in range(generator.randrange(2, 7)):
            increment = generator.randrange(2, 99)
            question += f" The {generator.choice(_LOCATIONS)} sends {increment} more."
            answer += f"\nWith those there are {total} + {increment} = {total + increment} {item}."
            total += increment
        yield _make_chat(f"{question} How many are there now?", f"{answer}\nThe answer is {total}.")


def generate_shared_prompt_chats(row_count: int = 400) -> Iterator[Json]:
    """Yield short synthetic chats that share one system prompt of about 900 tokens."""
    generator = random.Random(0)
    orders = [(location, item) for location in _LOCATIONS for item in _ITEMS][:36]
    system_prompt = "\n".join(
        f"order_{index}(count): sends that many {item} to the {location}, and returns a receipt."
        for index, (location, item) in enumerate(orders)
    )
    for _ in range(row_count):
        index = generator.randrange(len(orders))
        location, item = orders[index]
        amount = generator.randrange(1, 999)
        question = f"Send {amount} {item} to the {location}."
        yield _make_chat(question, f"order_{index}({amount})", system_prompt)


def read_chats(path: Path) -> Iterator[Json]:
    """Yield the chats in `path` with only `role` and `content`, which any chat template accepts.

    Tool definitions are appended to the system message, and tool calls to the assistant's message.
    """
    parser = RowParser(is_chat_source=True, columns={})
    for record in read_records(path, parser.is_header):
        chat = parser.parse(record.value)
        assert isinstance(chat, Chat)
        messages = []
        for message in chat.messages[: chat.trained_indices[-1] + 1]:
            parts = [message["content"]]
            if chat.tools and message["role"] == "system":
                parts.append(json.dumps(chat.tools))
            parts.extend(json.dumps(call["function"]) for call in message.get("tool_calls", ()))
            messages.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
        yield {"messages": messages}


def load_chats(path: str | None) -> Iterator[Json]:
    """Return the chats in the file at `path`, or synthetic chats if `path` is None."""
    return read_chats(Path(path)) if path else generate_chats()


def load_documents(path: str | None) -> Iterator[Json]:
    """Yield `text` rows cut from the file at `path`, or from synthetic text if `path` is None."""
    if path:
        text = Path(path).read_text(encoding="utf-8")
    else:
        text = "\n".join(turn["content"] for row in generate_chats() for turn in row["messages"])
    for start in range(0, len(text), _DOCUMENT_CHARACTERS):
        yield {"text": text[start : start + _DOCUMENT_CHARACTERS]}
