"""Each trainer's row conventions give the chat of an OpenAI row, or an error with the cause."""

import json
from collections import Counter

import pytest

from finetune import UserError
from finetune.core.config.loader import load_config, parse_overrides
from finetune.core.config.sections import DataArgs
from finetune.data.row_fields import InvalidRowError
from finetune.data.row_parser import RowParser
from tests.support import runs, tiny

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
OST_CALL = {"name": "tide", "arguments": {"port": "Ost"}}
WICK_CALL = {"name": "tide", "arguments": {"port": "Wick"}}


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_call_message(*calls, content="", **fields):
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return make_message("assistant", content, tool_calls=tool_calls, **fields)


def make_row(*messages, **fields):
    return {"messages": list(messages), **fields}


def make_text_part(text, **fields):
    return {"type": "text", "text": text, **fields}


def parse_row(row, counts=None, is_chat_source=True, **options):
    parser = RowParser.from_args(DataArgs(**options), is_chat_source)
    return parser.parse(row if isinstance(row, str) else json.dumps(row), counts)


def list_contents(chat):
    return [message["content"] for message in chat.messages]


def remove_call_ids(chat):
    """Return the chat's fields, with each call id replaced by the index of its call."""
    text = json.dumps([chat.messages, chat.tools, chat.trained_indices, chat.masked_spans])
    calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
    for index, call in enumerate(calls):
        text = text.replace(call["id"], str(index))
    return json.loads(text)


QUESTION = make_message("user", "q")
ANSWER = make_message("assistant", "a")
TWO_TURNS = tiny.make_chat("q1", "a1", "q2", "a2")
ONE_CALL = make_row(QUESTION, make_call_message(OST_CALL), make_message("tool", "2"), ANSWER)
RESULTS = (make_message("tool", "2"), make_message("tool", "3"))
TWO_CALLS = make_row(QUESTION, make_call_message(OST_CALL, WICK_CALL), *RESULTS, ANSWER)


def make_sharegpt_row(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


def make_responses_call(call_id, call):
    arguments = json.dumps(call["arguments"])
    return {"type": "function_call", "call_id": call_id, "name": "tide", "arguments": arguments}


# Each case is a row, and the OpenAI row that it means.
EQUIVALENT_ROWS = {
    "paired turns": (
        {"conversation": [{"human": "q1", "assistant": "a1"}, {"human": "q2", "assistant": "a2"}]},
        TWO_TURNS,
    ),
    "paired turn with a system prompt": (
        {"conversation": [{"system": "s", "input": "q", "output": "a"}]},
        make_row(make_message("system", "s"), QUESTION, ANSWER),
    ),
    "query and history": ({"query": "q2", "response": "a2", "history": [["q1", "a1"]]}, TWO_TURNS),
    "history of messages": (
        {"prompt": "q2", "response": "a2", "history": TWO_TURNS["messages"][:2]},
        TWO_TURNS,
    ),
    "parts with value and content": (
        make_row(
            make_message("user", [{"type": "text", "value": "q"}]),
            make_message("assistant", [{"type": "text", "content": "a"}]),
        ),
        make_row(QUESTION, ANSWER),
    ),
    "refusal": (
        make_row(QUESTION, make_message("assistant", None, refusal="a")),
        make_row(QUESTION, ANSWER),
    ),
    "message as the response": ({"prompt": "q", "response": ANSWER}, make_row(QUESTION, ANSWER)),
    "consecutive calls": (
        make_sharegpt_row(
            ("human", "q"),
            ("function_call", json.dumps(OST_CALL)),
            ("function_call", json.dumps(WICK_CALL)),
            ("observation", "2"),
            ("observation", "3"),
            ("gpt", "a"),
        ),
        TWO_CALLS,
    ),
    "tagged calls": (
        make_row(
            QUESTION,
            make_message(
                "function_call",
                "\n".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in (OST_CALL, WICK_CALL)),
            ),
            *RESULTS,
            ANSWER,
        ),
        TWO_CALLS,
    ),
    "tool_call and tool_response roles": (
        make_row(
            QUESTION,
            make_message("tool_call", json.dumps(OST_CALL)),
            make_message("tool_response", "2"),
            ANSWER,
        ),
        ONE_CALL,
    ),
    "text before a tool_call role": (
        make_row(QUESTION, ANSWER, make_message("tool_call", json.dumps(OST_CALL))),
        make_row(QUESTION, make_call_message(OST_CALL, content="a")),
    ),
    "reasoning before a call": (
        make_sharegpt_row(
            ("human", "q"), ("function_call", f"<think>\nr\n</think>\n\n{json.dumps(OST_CALL)}")
        ),
        make_row(QUESTION, make_call_message(OST_CALL, content="<think>\nr\n</think>")),
    ),
    "tool_call part": (
        make_row(
            QUESTION,
            make_message("assistant", [{"type": "tool_call", "value": json.dumps(OST_CALL)}]),
        ),
        make_row(QUESTION, make_call_message(OST_CALL)),
    ),
    "call with args": (
        make_row(QUESTION, make_call_message({"name": "tide", "args": {"port": "Ost"}})),
        make_row(QUESTION, make_call_message(OST_CALL)),
    ),
    "torchtune call": (
        make_row(
            make_message("user", "q", masked=True, ipython=False, eot=True),
            make_message("assistant", json.dumps(OST_CALL), masked=False, ipython=True, eot=False),
            make_message("ipython", "2", masked=True, eot=False),
            ANSWER,
        ),
        ONE_CALL,
    ),
    "torchtune continued answer": (
        make_row(QUESTION, make_message("assistant", "b", eot=False), ANSWER),
        tiny.make_chat("q", "ba"),
    ),
    "Responses request and output": (
        {
            "instructions": "s",
            "input": "q",
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
                make_message("assistant", [{"type": "output_text", "text": "a"}], type="message"),
            ],
        },
        make_row(make_message("system", "s"), QUESTION, ANSWER | {"reasoning_content": "r"}),
    ),
    "Responses items": (
        {
            "input": [
                QUESTION,
                make_responses_call("c1", OST_CALL),
                make_responses_call("c2", WICK_CALL),
                {"type": "function_call_output", "call_id": "c1", "output": "2"},
                {"type": "function_call_output", "call_id": "c2", "output": "3"},
                ANSWER,
            ]
        },
        TWO_CALLS,
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_ROWS)
def test_conventions_produce_the_equivalent_openai_chat(name):
    row, expected_row = EQUIVALENT_ROWS[name]
    counts = Counter()
    assert remove_call_ids(parse_row(row, counts)) == remove_call_ids(parse_row(expected_row))
    assert not counts


@pytest.mark.parametrize(
    "flag",
    [{"train": False}, {"loss": False}, {"loss_weight": 0.0}, {"masked": True}, {"Train": "false"}],
    ids=str,
)
def test_message_flags_mask_the_answer(flag):
    first_answer = make_message("assistant", "wrong", **flag)
    assert parse_row(make_row(QUESTION, first_answer, QUESTION, ANSWER)).trained_indices == [3]
    counts = Counter()
    assert parse_row(make_row(QUESTION, first_answer), counts) is None
    assert counts == {"excluded_rows": 1}


@pytest.mark.parametrize("flag", [{"label": False}, {"kto_tag": "False"}, {"weight": 0}], ids=str)
def test_row_flags_exclude_the_row(flag):
    counts = Counter()
    assert parse_row({"prompt": "q", "completion": "a"} | flag, counts) is None
    assert counts == {"excluded_rows": 1}


def test_document_label_is_a_class_and_weight_is_a_flag():
    counts = Counter()
    assert parse_row({"content": "t", "label": False}, counts, is_chat_source=False).text == "t"
    assert counts == {"unused_field:label": 1}
    assert parse_row({"text": "t", "weight": 0}, is_chat_source=False) is None
    assert parse_row({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}).mask == [False, False, True]


@pytest.mark.parametrize(
    "answer",
    [
        make_message("assistant", [make_text_part("No. ", train=False), make_text_part("Ten.")]),
        make_message(
            "assistant", [make_text_part("No. "), make_text_part("Ten.", weight=1)], train=False
        ),
        make_message(
            "assistant",
            "No. Ten.",
            train_detail=[{"begin_offset": 4, "end_offset": 7, "train": True}],
        ),
    ],
)
def test_part_flags_mask_a_span_after_the_default_system_prompt(answer):
    chat = parse_row(make_row(QUESTION, answer), system="s")
    assert list_contents(chat) == ["s", "q", "No. Ten."]
    assert (chat.trained_indices, chat.masked_spans) == ([2], {2: [(0, 4)]})


PREFERENCE_ROW = make_sharegpt_row(("human", "q1"), ("gpt", "a1"), ("human", "q2")) | {
    "chosen": {"from": "gpt", "value": "a2"},
    "rejected": {"from": "gpt", "value": "wrong"},
}
# Each case is a row that `bad_rows=skip` must not skip, and a pattern of its error.
MISREAD_ROWS = [
    (make_row(QUESTION, ANSWER | {"graded": False}), "`messages.graded`"),
    (
        make_row(QUESTION, make_message("assistant", [make_text_part("a", score=0)])),
        "content.score",
    ),
    (make_row(QUESTION, ANSWER, do_train=False), "`do_train`"),
    (make_row(QUESTION, ANSWER, sample_weight=0.5), "`sample_weight`"),
    (make_row(QUESTION, ANSWER, is_correct=0), "`is_correct`"),
    (make_row(QUESTION, ANSWER, label=0), r"\{weight: label\}"),
    (make_row(QUESTION, ANSWER, weight=2), "`weight` must be 0, 1"),
    (make_row(QUESTION | {"train": True}, ANSWER), "`messages.user.train`"),
    (make_row(make_message("system", "s", tools=TOOLS), QUESTION, ANSWER), "tool definitions"),
    (make_row(QUESTION, ANSWER, QUESTION, response="a"), "prompt: messages, response: response"),
    (PREFERENCE_ROW, "`chosen` and `rejected`.*prompt: conversations, response: chosen"),
    ({"prompt": "q", "chosen": "a", "rejected": "b"}, "prompt: prompt, response: chosen"),
    ({"prompt": "q", "chosen": [QUESTION, ANSWER], "rejected": []}, r"\{messages: chosen\}"),
]


@pytest.mark.parametrize(("row", "pattern"), MISREAD_ROWS, ids=[case[1] for case in MISREAD_ROWS])
def test_misread_row_is_an_error_that_cannot_be_skipped(row, pattern):
    with pytest.raises(InvalidRowError, match=pattern) as error:
        parse_row(row)
    assert not error.value.is_skippable


def test_proposed_preference_mapping_trains_only_the_chosen_answer():
    chat = parse_row(PREFERENCE_ROW, columns={"prompt": "conversations", "response": "chosen"})
    assert (list_contents(chat), chat.trained_indices) == (["q1", "a1", "q2", "a2"], [3])


def test_labeled_table_error_proposes_the_mapping():
    with pytest.raises(InvalidRowError, match=r"\{prompt: text, response: label\}") as error:
        parse_row({"id": "1", "text": "charged twice", "label": "billing"})
    assert "data.data" not in str(error.value)


def test_ignore_fields_silences_metadata_and_keeps_structural_fields():
    answer = make_message("assistant", [make_text_part("a")], score=0.5, name="bot")
    row = make_row(QUESTION | {"train": True}, answer, text="t", weight=72, source="web")
    counts = Counter()
    ignored_fields = ("Score", "text", "weight", "messages.user.train")
    chat = parse_row(row, counts, ignore_fields=ignored_fields)
    assert chat == parse_row(make_row(QUESTION, ANSWER))
    assert counts == {"unused_field:messages.name": 1, "unused_field:source": 1}


def test_column_mapping_keeps_the_meaning_of_other_fields():
    row = {"ask": "q2", "input": "c", "history": [["q1", "a1"]], "system": "s", "only_last": True}
    row |= {"extra": {"say": "a2", "id": 1}, "prompt": "replaced", "why": "r"}
    counts = Counter()
    columns = {"prompt": "ask", "response": "extra.say", "reasoning": "why"}
    chat = parse_row(row, counts, columns=columns, system="unused default")
    assert (list_contents(chat), chat.trained_indices) == (["s", "q1", "a1", "q2\nc", "a2"], [4])
    assert chat.messages[-1]["reasoning_content"] == "r"
    unused_keys = {key for key in counts if key.startswith("unused_field:")}
    assert unused_keys == {"unused_field:extra.id", "unused_field:prompt"}


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"system": "sys_promt"}},
        {"columns": {"prompt": "sys_promt", "response": "answer"}},
        {"prompt_template": "Q: {sys_promt}"},
    ],
)
def test_mapped_field_that_no_row_has_is_an_error(options, config, tmp_path):
    rows = [{"question": "q", "answer": "a"}, {"question": "q", "answer": "b", "sys_prompt": "s"}]
    config["data"] = {"instruct_data": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    with pytest.raises(UserError, match=r"`sys_promt`.*`sys_prompt`"):
        runs.run_preflight_for(config | {"data": config["data"] | options})
    config["data"]["columns"] = {"system": "sys_prompt"}
    assert len(runs.run_preflight_for(config).dataset.train) == 2


def test_templates_insert_values_as_text():
    row = '{"Text": "{label} {{x}}", "label": "a", "meta": {"price": 12.50}, "input": "i"}'
    counts = Counter()
    chat = parse_row(
        row,
        counts,
        prompt_template="Classify {{this}}: {text}",
        response_template='{"label": "{label}", "item": {"price": {meta.price}}}',
    )
    assert list_contents(chat) == [
        "Classify {this}: {label} {{x}}",
        '{"label": "a", "item": {"price": 12.50}}',
    ]
    assert counts["unused_field:input"] == 1
    with pytest.raises(InvalidRowError, match=r"`topic`.*data\.prompt_template"):
        parse_row({"question": "q", "answer": "a"}, prompt_template="{topic}: {question}")


def test_templates_are_text_in_overrides_and_need_a_field():
    config = {"model_id_or_path": "m", "run_dir": "r", "data": {"response_template": {"label": ""}}}
    data_args = load_config(config, parse_overrides(("data.prompt_template={a}: {b}",))).data
    assert data_args.templates == {"prompt": "{a}: {b}", "response": "{label}"}
    with pytest.raises(UserError, match="single braces"):
        load_config(config, {"data.prompt_template": "{{text}}"})
    with pytest.raises(UserError, match="both select the response"):
        load_config(config, {"data.columns.response": "label"})


@pytest.mark.parametrize(
    "answer",
    [
        "3.10",
        "0.00001",
        "1E3",
        '{"role": "chef", "city": "Zürich", "price": 12.50, "note": null}',
        '["billing", "refund"]',
        '[{"type": "PER", "text": "Bo"}]',
        "[]",
    ],
)
def test_numbers_and_objects_are_trained_as_written(answer):
    assert list_contents(parse_row(f'{{"question": "q", "answer": {answer}}}')) == ["q", answer]


def test_tool_arguments_remain_numbers():
    row = make_row(QUESTION, make_call_message({"name": "tide", "arguments": '{"depth": 3.10}'}))
    (call,) = parse_row(row).messages[1]["tool_calls"]
    assert json.dumps(call["function"]["arguments"]) == '{"depth": 3.1}'


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"enable_thinking": "False"},
        {"chat_template_kwargs": {"enable_thinking": False, "unset": None}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
    ],
)
def test_row_sets_template_arguments(fields):
    chat = parse_row(make_row(QUESTION, ANSWER, **fields))
    assert chat.template_arguments == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("row", "expected_contents", "expected_answer"),
    [
        ({"question": "q", "context": "c", "answer": "a"}, ["s", "q\nc"], "a"),
        ({"instruction": "q", "input": "c", "output": "", "system": "t"}, ["t", "q\nc"], None),
        ({"text": "q", "label": "a"}, ["s", "Classify: q"], "a"),
        ({"text": "q"}, ["s", "Classify: q"], None),
        ({"prompt": "q", "completion": "wrong", "label": False}, ["s", "q"], None),
        (TWO_TURNS, ["s", "q1", "a1", "q2"], "a2"),
        ([QUESTION | {"timestamp": 5}], ["s", "q"], None),
        ("q", ["s", "q"], None),
    ],
)
def test_parse_prompt_separates_the_final_answer(row, expected_contents, expected_answer):
    parser = RowParser(True, {"response": "label"}, system="s", prompt_template="Classify: {text}")
    if "completion" in row:
        parser = RowParser(True, system="s")
    prompt, answer = parser.parse_prompt(json.dumps(row))
    assert list_contents(prompt) == expected_contents
    assert (answer and answer["content"]) == expected_answer


def test_flags_select_the_target_tokens(config, tmp_path):
    parts = [make_text_part("rope", train=False), make_text_part(" tide")]
    rows = [
        make_row(QUESTION, make_message("assistant", "rope", loss=False), QUESTION, ANSWER),
        make_row(QUESTION, make_message("assistant", "rope"), label=False),
        make_row(QUESTION, make_message("assistant", parts)),
    ]
    config["data"] = {"instruct_data": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    result = runs.run_preflight_for(config)
    targets = [result.tokenizer.decode(s.tokens[s.mask]) for s in result.dataset.train]
    assert targets == ["a", " tide"]


def test_preference_row_is_never_skipped_or_recommended_for_skipping(config, tmp_path):
    rows = [PREFERENCE_ROW, *tiny.make_chats(20)]
    config["data"] = {"instruct_data": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    for bad_rows in ("error", "skip"):
        with pytest.raises(UserError, match="`chosen` and `rejected`") as error:
            runs.run_preflight_for(config | {"data": config["data"] | {"bad_rows": bad_rows}})
        assert "bad_rows" not in str(error.value)
