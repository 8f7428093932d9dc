"""Each file format and row schema gives the expected tokens, or an error that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from pyarrow import feather, parquet

from finetune import UserError
from finetune.data import file_readers, row_encoder, token_cache
from finetune.data.tokenization.text_chunks import CHUNK_CHARACTERS
from tests.data.test_chats import TOOLS, make_tool_call_message
from tests.support import runs, tiny

PAIRS = [("rope; knot", 'a "tide",\nnorth'), ("é 结", "42")]
CHAT_ROWS = [tiny.make_chat(*pair) for pair in PAIRS]
QUESTION_ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


@pytest.fixture
def load_samples(config, tmp_path):
    """Return a function that writes a data file, and returns each sample's tokens and mask.

    Its `content` is a list of rows, text, bytes, or None to write nothing.
    """

    def load_samples(name, content, key="instruct_data", **data_options):
        path = tmp_path / name
        if isinstance(content, list):
            tiny.write_rows(path, content)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        overrides = {"data": {key: path} | data_options, "seq_len": "auto"}
        dataset = runs.run_preflight_for(config | overrides).dataset
        return [(sample.tokens.tolist(), sample.mask.tolist()) for sample in dataset.train]

    return load_samples


@pytest.fixture
def qwen_template(tmp_path):
    file = tmp_path / "qwen.jinja"
    file.write_text(tiny.read_trl_template("qwen2_5"))
    return file


def serialize_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def serialize_csv(delimiter=",", header=("question", "answer")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([header, *PAIRS])
    return buffer.getvalue()


def serialize_arrow(write_table, rows=CHAT_ROWS):
    buffer = io.BytesIO()
    write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def write_arrow_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


# Each of these files contains the chats of CHAT_ROWS.
EQUIVALENT_FILES = {
    "windows.jsonl": "\ufeff\r\n" + serialize_jsonl(CHAT_ROWS).replace("\n", "\r\n  \r\n"),
    "array.json": json.dumps(CHAT_ROWS, indent=2),
    "array.jsonl": json.dumps(CHAT_ROWS),
    "lines.json": serialize_jsonl(CHAT_ROWS).strip(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in CHAT_ROWS),
    "a.jsonl.gz": gzip.compress(serialize_jsonl(CHAT_ROWS).encode()),
    "a.csv.zst": pyarrow.compress(serialize_csv().encode(), "zstd", asbytes=True),
    "a.csv": serialize_csv(),
    "spaced.csv": 'question, answer\nrope; knot, "a ""tide"",\nnorth"\né 结, 42',
    "a.tsv": serialize_csv("\t"),
    "EXCEL.CSV": "\ufeffMy data;\r\n\r\n" + serialize_csv(";", (" Question", "ANSWER")) + ";\r\n",
    "a.parquet": serialize_arrow(parquet.write_table),
    "file.arrow": serialize_arrow(feather.write_feather),
    "stream.arrow": serialize_arrow(write_arrow_stream),
    "numbers.jsonl": [QUESTION_ROWS[0], {"question": "é 结", "answer": 42, "system": None}],
    "completion.jsonl": [{"Prompt": question, "Completion": answer} for question, answer in PAIRS],
    "alpaca.jsonl": [
        {"instruction": question, "input": "", "output": answer, "text": "x"}
        for question, answer in PAIRS
    ],
    "lists.jsonl": [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHAT_ROWS
    ],
    "sharegpt.jsonl": [
        {"conversations": [{"from": "Human", "value": question}, {"from": "GPT", "value": answer}]}
        for question, answer in PAIRS
    ],
    "mistral.jsonl": [
        {
            "interactions": [
                {"role": "user", "text": question},
                {"role": "assistant", "text": answer},
            ]
        }
        for question, answer in PAIRS
    ],
    "parts.jsonl": [
        tiny.make_chat(
            [{"type": "text", "text": "rope;"}, {"type": "text", "text": " knot"}], PAIRS[0][1]
        ),
        tiny.make_chat(*PAIRS[1], "an unanswered question"),
    ],
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_produce_the_same_samples(name, load_samples):
    assert load_samples(name, EQUIVALENT_FILES[name]) == load_samples("expected.jsonl", CHAT_ROWS)


def test_columns_select_nested_and_renamed_fields(load_samples):
    rows = [
        {"ask": question, "more": {"answers": [answer]}, "question": "?", "answer": "!"}
        for question, answer in PAIRS
    ]
    actual = load_samples("a.jsonl", rows, columns={"prompt": "ask", "response": "more.answers.0"})
    assert actual == load_samples("expected.jsonl", CHAT_ROWS)

    table = serialize_csv(header=("a", "body"))
    actual = load_samples("a.csv", table, "data", columns={"text": "body"})
    assert actual == load_samples("text.jsonl", [{"text": answer} for _, answer in PAIRS], "data")


def test_alpaca_row_supports_system_input_and_history(load_samples):
    row = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}
    messages = [
        {"role": "system", "content": "s"},
        *tiny.make_chat("a", "b", "c\nd", "e")["messages"],
    ]
    assert load_samples("a.jsonl", [row]) == load_samples("b.jsonl", [{"messages": messages}])


def test_message_weight_and_only_last_select_the_trained_turns(load_samples):
    row = tiny.make_chat("a", "rope", "c", "knot")
    ((tokens, full_mask),) = load_samples("a.jsonl", [row])
    ((last_turn_tokens, last_turn_mask),) = load_samples("b.jsonl", [row | {"only_last": True}])
    assert last_turn_tokens == tokens
    assert 0 < sum(last_turn_mask) < sum(full_mask)
    assert last_turn_mask[-1]
    row["messages"][1]["weight"] = 0
    assert load_samples("c.jsonl", [row]) == [(tokens, last_turn_mask)]


def test_tool_chats_match_across_formats_and_can_train_only_the_last_turn(
    load_samples, qwen_template
):
    def make_row(arguments):
        question, answer = tiny.make_chat("rope", "knot")["messages"]
        result = {"role": "tool", "content": "high"}
        messages = [question, make_tool_call_message(arguments), result, answer]
        return {"messages": messages, "tools": TOOLS}

    rows = [make_row({"port": "Brest"}), make_row({"day": 3})]
    expected = load_samples("a.jsonl", rows, chat_template=qwen_template)
    parquet_content = serialize_arrow(parquet.write_table, rows)
    assert load_samples("a.parquet", parquet_content, chat_template=qwen_template) == expected

    sharegpt_row = {
        "conversations": [
            {"from": "human", "value": "rope"},
            {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
            {"from": "observation", "value": "high"},
            {"from": "gpt", "value": "knot"},
        ],
        "tools": json.dumps([TOOLS[0]["function"]]),
    }
    assert load_samples("b.jsonl", [sharegpt_row], chat_template=qwen_template) == expected[:1]

    last_turn_samples = load_samples(
        "a.jsonl", rows, instruct={"dynamic_chunk_fn_call": False}, chat_template=qwen_template
    )
    _, last_turn_mask = last_turn_samples[0]
    _, full_mask = expected[0]
    assert sum(last_turn_mask) < sum(full_mask) / 2


def test_tokenized_rows_apply_attention_mask_and_labels(load_samples):
    rows = [
        {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, -100]},
    ]
    assert load_samples("a.jsonl", rows) == [
        ([5, 6, 7], [False, True, True]),
        ([5, 6, 7], [False, False, True]),
    ]


def test_directories_and_globs_select_only_data_files(load_samples, tmp_path):
    directory = tmp_path / "dataset" / "nested"
    directory.mkdir(parents=True)
    for name, row in (("a.jsonl", CHAT_ROWS[0]), ("b.jsonl", CHAT_ROWS[1]), ("._a.jsonl", {})):
        tiny.write_rows(directory / name, [row])
    (directory / "README.md").write_text("About")
    expected = load_samples("expected.jsonl", CHAT_ROWS)
    assert load_samples("dataset", None) == expected
    assert load_samples("dataset/*/*.jsonl", None) == expected


def test_text_file_of_several_chunks_is_one_document(load_samples):
    text = "rope knot tide " * (CHUNK_CHARACTERS // 4)
    assert load_samples("a.txt", text, "data") == load_samples("a.jsonl", [{"text": text}], "data")


VALID_LINE = serialize_jsonl(QUESTION_ROWS[:1])
DEEPLY_NESTED_LINE = VALID_LINE[:-2] + ', "tools": [' + '{"a":' * 99 + "1" + "}" * 99 + "]}"
# Each case is a file name, its content, and a pattern that the error message must match.
INVALID_FILES = [
    ("a.jsonl", VALID_LINE + "\n{'question': 1}\n", "line 3.*not valid JSON"),
    ("a.json", "[\n" + VALID_LINE + ',\n{"question": }]', "line 4 is not valid JSON"),
    ("a.json", "[" + VALID_LINE + ",", "file is truncated"),
    (
        "a.jsonl",
        VALID_LINE.encode() + '{"question": "é", "answer": "a"}'.encode("cp1252"),
        "line 2.*UTF-8",
    ),
    ("a.jsonl", VALID_LINE.encode("utf-16"), "UTF-16"),
    ("a.jsonl", '{"question": "a", "answer": "b", "answer": "c"}', "same key twice"),
    ("a.jsonl", [QUESTION_ROWS[0] | {"prompt": "a", "completion": "b"}], "ambiguous.*data.columns"),
    ("a.jsonl", [tiny.make_chat([{"type": "image_url", "image_url": {}}], "a")], "image"),
    ("a.jsonl", [{"ask": "a", "say": "b"}], "`ask`, `say`.*data.columns"),
    ("a.jsonl", [{"text": "a"}], "belongs under data.data"),
    ("a.jsonl", [tiny.make_chat("a")], "no assistant turn"),
    ("a.jsonl", [tiny.make_chat("a", " ")], "assistant is empty"),
    ("a.jsonl", [{"messages": [{"role": "robot", "content": "a"}]}], "robot"),
    ("a.jsonl", [{"input_ids": [1, 2], "labels": [2, 3]}], "do not shift"),
    ("a.jsonl", [{"input_ids": [1, 9999]}], "vocabulary"),
    ("a.jsonl", VALID_LINE + DEEPLY_NESTED_LINE, "nested"),
    ("a.jsonl", VALID_LINE + "x" * 200_000, "line 2: a row may have at most"),
    ("a.jsonl", "\n", "no usable rows"),
    ("a.csv", "question,answer\na,b\nc,d,e\n", "line 3.*more cells"),
    ("a.csv", 'question,answer\na,b\nc,"d\ne,f\n', "line 3.*quotation"),
    ("a.csv", 'ask,say\na,"b\nc, d, e, f"\n', "line 2.*`ask`, `say`"),
    ("a.csv", "question,answer,Answer\na,b,c\n", "twice"),
    (
        "a.jsonl.gz",
        gzip.compress(serialize_jsonl(QUESTION_ROWS * 50).encode())[:-20],
        "cannot be read",
    ),
    ("a.parquet", "not parquet", "cannot be read"),
    ("a.xlsx", "", r"\.xlsx files are not supported"),
    ("missing.jsonl", None, "does not exist"),
]


@pytest.mark.parametrize(
    ("name", "content", "error_pattern"),
    INVALID_FILES,
    ids=[error_pattern for _, _, error_pattern in INVALID_FILES],
)
def test_invalid_file_is_rejected_with_its_name_and_cause(
    name, content, error_pattern, load_samples, monkeypatch
):
    monkeypatch.setattr(file_readers, "MAX_ROW_CHARACTERS", 100_000)
    with pytest.raises(UserError, match=error_pattern) as error:
        load_samples(name, content)
    assert name in str(error.value)


@pytest.mark.parametrize(("name", "prefix"), [("a.jsonl", ""), ("a.json", "[")])
def test_row_that_exceeds_the_recursion_limit_is_rejected(name, prefix, load_samples):
    with pytest.raises(UserError, match="nested"):
        load_samples(name, prefix + '{"a":' * 2_000_000)


def test_bad_rows_skip_omits_invalid_rows(load_samples):
    actual = load_samples("a.jsonl", [CHAT_ROWS[0], {}, CHAT_ROWS[1]], bad_rows="skip")
    assert actual == load_samples("expected.jsonl", CHAT_ROWS)


def test_token_cache_key_depends_on_content_template_and_tokenizer(
    load_samples, qwen_template, config, tmp_path, monkeypatch
):
    write_calls = []
    write_cache_entry = token_cache._write_cache_entry

    def record_write(*args):
        write_calls.append(args)
        write_cache_entry(*args)

    monkeypatch.setattr(token_cache, "_write_cache_entry", record_write)
    rows = tiny.make_chats(3, seed=77)
    results = [load_samples("a.jsonl", rows)]
    assert load_samples("moved.jsonl", rows) == results[0]
    assert len(write_calls) == 1

    results.append(load_samples("a.jsonl", rows[::-1]))
    results.append(load_samples("a.jsonl", rows, chat_template=qwen_template))
    other_model = tiny.save_model(tmp_path / "other", "llama")
    tiny.save_tokenizer(other_model, special=("<|new|>", "<|im_start|>", "<|im_end|>"))
    config["model_id_or_path"] = other_model
    results.append(load_samples("a.jsonl", rows))
    assert len({str(result) for result in results}) == 4


def test_worker_processes_produce_the_same_samples_as_one_process(load_samples, monkeypatch):
    rows = tiny.make_chats(60, seed=78)
    expected = load_samples("a.jsonl", rows)
    monkeypatch.setattr(row_encoder, "_BATCH_CHARACTERS", 500)
    monkeypatch.setattr(row_encoder, "count_usable_cores", lambda: 3)
    assert load_samples("a.json", json.dumps(rows)) == expected
