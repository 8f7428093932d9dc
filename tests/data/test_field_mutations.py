"""A property test: adding, removing or respelling a field changes the row, or is reported."""

import copy
import json
import random
from collections import Counter

import pytest

from finetune.data.row_fields import InvalidRowError
from finetune.data.row_parser import RowParser
from tests.data.test_rows import (
    ANSWER,
    EQUIVALENT_ROWS,
    ONE_CALL,
    QUESTION,
    TOOLS,
    make_message,
    make_row,
    make_text_part,
    remove_call_ids,
)

MUTATIONS_PER_ROW = 150
CHAT_PARSER = RowParser(is_chat_source=True)
MASKED_PARTS = [make_text_part("wrong ", train=False), make_text_part("right")]
TRAIN_DETAIL = [{"begin_offset": 1, "end_offset": 2, "train": True}]
FORMS = {name: (CHAT_PARSER, row) for name, (row, _) in EQUIVALENT_ROWS.items()} | {
    "OpenAI": (CHAT_PARSER, ONE_CALL | {"tools": TOOLS, "enable_thinking": False}),
    "flags": (
        CHAT_PARSER,
        make_row(
            *(QUESTION, ANSWER | {"weight": 0}),
            *(QUESTION, make_message("assistant", MASKED_PARTS)),
            *(QUESTION, make_message("assistant", "text", train_detail=TRAIN_DETAIL)),
        ),
    ),
    "Alpaca": (CHAT_PARSER, {"system": "s", "instruction": "q", "input": "c", "output": "a"}),
    "TRL": (CHAT_PARSER, {"prompt": [QUESTION], "completion": [ANSWER]}),
    "mistral-finetune": (
        CHAT_PARSER,
        {"system_prompt": "s", "interactions": [QUESTION, ANSWER] * 2, "only_last": True},
    ),
    "mapped": (
        RowParser(True, {"prompt": "ask", "response": "extra.say"}),
        {"ask": "q", "context": "c", "extra": {"say": "a"}},
    ),
    "templates": (
        RowParser(True, prompt_template="{title}: {body}", response_template="{team}."),
        {"title": "t", "body": "b", "team": "a"},
    ),
    "text": (RowParser(is_chat_source=False), {"text": "t"}),
    "tokens": (CHAT_PARSER, {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}),
}
# The values of these fields are data that is passed on as written, and not part of a schema.
OPAQUE_NAMES = ("arguments", "args", "tools")
# Removing one of these may have no effect: it is a default, a prompt's flag, or implied by order.
DEFAULT_FIELDS = [
    *(("type", value) for value in ("text", "output_text", "summary_text", "message", "function")),
    *(("masked", value) for value in (False, True)),
    *(("eot", value) for value in (False, True)),
    ("ipython", False),
    ("content", ""),
    ("call_id", "c1"),
    ("call_id", "c2"),
]
UNKNOWN_VALUES = ("note", True, False, 0, 0.5, ["note"], {"note": 1})
MISPLACED_FIELDS = {
    **dict.fromkeys(("system", "context", "input", "reasoning_content", "name", "text"), "note"),
    **dict.fromkeys(("response", "refusal", "instructions", "images"), "note"),
    "history": [["note", "note"]],
    "chat_template_kwargs": {"note": 1},
    "tool_calls": [{"name": "note"}],
}


def list_objects(value, path=()):
    """Return each object in a row whose fields belong to the row's schema, with its path."""
    if isinstance(value, list):
        return [found for item in value for found in list_objects(item, path)]
    if not isinstance(value, dict):
        return []
    children = [(name, item) for name, item in value.items() if name not in OPAQUE_NAMES]
    nested = [found for name, item in children for found in list_objects(item, (*path, name))]
    return [(value, path), *nested]


def parse_outcome(parser, row):
    """Return the parsed row, which determines its tokens, and the text of what is reported."""
    counts = Counter()
    try:
        parsed_row = parser.parse(json.dumps(row), counts)
    except InvalidRowError as error:
        return "error", str(error)
    if hasattr(parsed_row, "messages"):
        parsed_row = (remove_call_ids(parsed_row), parsed_row.template_arguments)
    return parsed_row, " ".join(key for key in counts if not key.startswith("mapped_field"))


@pytest.mark.parametrize("form", FORMS)
def test_field_mutation_changes_the_row_or_is_reported(form):
    parser, original_row = FORMS[form]
    expected, report = parse_outcome(parser, original_row)
    assert expected != "error"
    assert not report
    rng = random.Random(form)
    for _ in range(MUTATIONS_PER_ROW):
        row = json.loads(json.dumps(original_row))
        target, path = rng.choice(list_objects(row))
        name = rng.choice([name for name, value in target.items() if value is not None])
        mutation = rng.choice(("add", "misplace", "flag", "null", "case", "misspell", "remove"))
        if mutation == "add":
            value = target["zzz"] = rng.choice(UNKNOWN_VALUES)
            actual, report = parse_outcome(parser, row)
            is_flag = path not in ((), ("extra",)) and isinstance(value, int | float)
            assert actual == ("error" if is_flag else expected), row
            assert "zzz" in report, row
        elif mutation == "misplace":
            name = rng.choice([name for name in MISPLACED_FIELDS if name not in target])
            target[name] = copy.deepcopy(MISPLACED_FIELDS[name])
            actual, report = parse_outcome(parser, row)
            assert actual == "error" or "note" in str(actual) or name in report, row
        elif mutation == "flag":
            row[rng.choice(("weight", "train", "loss"))] = rng.choice((0, False, "false"))
            assert parse_outcome(parser, row) == (None, "excluded_rows"), row
        elif mutation == "null":
            target["zzz"] = None
            assert parse_outcome(parser, row) == (expected, ""), row
        elif mutation == "case":
            target[f" {name.upper()}"] = target.pop(name)
            assert parse_outcome(parser, row) == (expected, ""), row
        elif mutation == "misspell":
            target[f"{name}x"] = target.pop(name)
            actual, report = parse_outcome(parser, row)
            assert actual == "error" or f"{name}x" in report, row
        else:
            value = target.pop(name)
            actual, _ = parse_outcome(parser, row)
            assert actual != expected or (name, value) in DEFAULT_FIELDS, row
