"""`finetune init` writes a config that trains the answers of a file in any column layout."""

import json

import pytest

from finetune.core.config.loader import load_config
from finetune.data.config_inference import infer_data_config
from tests.support import runs, tiny

SENTENCES = [f"the rope and the knot {index}" for index in range(8)]
TEAMS = ["deck", "mast"] * 4
CHAT = tiny.make_chat("rope", "knot")


def make_table(header, row_format):
    rows = (row_format.format(index=i, text=SENTENCES[i], team=TEAMS[i]) for i in range(8))
    return "\n".join([header, *rows]) + "\n"


def make_pair(prompt, response, **other_columns):
    return {"columns": {"prompt": prompt, "response": response, **other_columns}}


# Each case is a file's content, and the options that `init` should infer.
CHAT_FILES = {
    "labels.csv": (
        make_table("id,text,label", "{index},{text},{team}"),
        make_pair("text", "label"),
    ),
    "spelled_labels.csv": (
        make_table("text,label,label_text", "{text},0,{team}"),
        make_pair("text", "label_text") | {"ignore_fields": ("label",)},
    ),
    "export.csv": (
        make_table(
            "\ufeffTickets, March;;;\n\nTicket No;Created At;Customer Message;Assigned Team",
            "{index};2024-03-0{index};{text};{team}",
        ),
        make_pair("customer message", "assigned team"),
    ),
    "pandas.csv": (
        make_table(",Frage,Antwort", "{index},was {index},{text}"),
        make_pair("frage", "antwort"),
    ),
    "faq.tsv": (
        make_table("Q\tA\tSystem Message\tquestion_id", "{text}\tb{index}\tbe brief\t{index}"),
        make_pair("q", "a", system="system message"),
    ),
    "inference.csv": (
        make_table("premise,hypothesis,explanation,gold_label", "{text},{text},{text},{team}"),
        {
            "columns": {"response": "gold_label"},
            "prompt_template": "Premise: {premise}\nHypothesis: {hypothesis}",
        },
    ),
    "options.csv": (
        make_table("stem,A,B,answer", "{text},deck,mast,A"),
        {"columns": {"response": "answer"}, "prompt_template": "Stem: {stem}\nA: {a}\nB: {b}"},
    ),
    "nested.jsonl": (
        [{"meta": {"id": 1}, "data": {"problem": "rope", "solution": {"knots": 2}}}],
        make_pair("data.problem", "data.solution"),
    ),
    "translation.jsonl": (
        [{"translation": {"de": "das Seil", "en": "the rope"}}],
        make_pair("translation.de", "translation.en"),
    ),
    "squad.jsonl": (
        [{"context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}}],
        make_pair("question", "answers.text.0"),
    ),
    "renamed_chat.jsonl": ([{"dialog": CHAT["messages"]}], {"columns": {"messages": "dialog"}}),
    "classified_chat.jsonl": (
        [tiny.make_chat("rope") | {"label": 0}],
        make_pair("messages", "label"),
    ),
    "preference.jsonl": (
        [{"rejected": "b", "chosen": "a", "prompt": "q"}],
        make_pair("prompt", "chosen"),
    ),
    "binary_label.jsonl": (
        [CHAT | {"label": 0}, CHAT | {"label": 1}],
        {"columns": {"weight": "label"}},
    ),
    "timestamps.jsonl": (
        [{"messages": [message | {"timestamp": 5} for message in CHAT["messages"]]}],
        {"ignore_fields": ("messages.timestamp",)},
    ),
    "approved.jsonl": ([CHAT | {"approved": "no"}], {"columns": {"weight": "approved"}}),
    "skipped.jsonl": ([CHAT | {"skip": True}], {}),
    "products.csv": (
        make_table("description,weight,category", "{text},2.5,{team}"),
        make_pair("description", "category") | {"ignore_fields": ("weight",)},
    ),
}
TEXT_FILES = {
    "articles.csv": (make_table("title,content", "a {index},{text}"), {}),
    "crawl.csv": (make_table("url,source,text", "u{index},{team},{text}"), {}),
    "poems.csv": (make_table("id,poem", "{index},{text}"), {"columns": {"text": "poem"}}),
    "notes.txt": ("the rope and the knot", {}),
}


def write_file(path, content):
    if isinstance(content, list):
        return tiny.write_rows(path, content)
    path.write_text(content, encoding="utf-8")
    return path


@pytest.mark.parametrize("name", CHAT_FILES | TEXT_FILES)
def test_inferred_options_match_the_columns(name, tmp_path):
    content, expected_options = (CHAT_FILES | TEXT_FILES)[name]
    inferred = infer_data_config(str(write_file(tmp_path / name, content)))
    assert (inferred.is_chat_source, inferred.options) == (name in CHAT_FILES, expected_options)


def test_init_writes_the_mapping_and_the_keys_that_the_model_needs(base, run_command, tmp_path):
    rows = [{"Subject: #1": "rope", "Body": text, "Team": "deck"} for text in SENTENCES]
    rows += [rows[0] | {"Team": "mast", "Body": "tide " * 2000}, rows[0] | {"Team": ""}]
    data_path = tiny.write_rows(tmp_path / "a, b.jsonl", rows)
    config_path = tmp_path / "config.yaml"
    output = run_command("init", config_path, "--data", data_path, "--model", base).out
    assert "Resolve" not in output
    data_args = load_config(config_path, {}).data
    assert (data_args.too_long, data_args.bad_rows) == ("skip", "skip")

    config = {"run_dir": tmp_path / "run", "model_id_or_path": base, "data": vars(data_args).copy()}
    del config["data"]["instruct"]
    result = runs.run_preflight_for(config)
    sample = result.dataset.train[0]
    assert len(result.dataset.train) == len(SENTENCES)
    assert f"Subject: #1: rope\nBody: {SENTENCES[0]}" in result.tokenizer.decode(sample.tokens)
    assert result.tokenizer.decode(sample.tokens[sample.mask]) == "deck"


def test_init_reports_an_unknown_flag_instead_of_ignoring_it(base, run_command, tmp_path):
    data_path = tmp_path / "a.jsonl"
    data_path.write_text(json.dumps(CHAT | {"skip": True}))
    output = run_command("init", tmp_path / "config.yaml", "--data", data_path, "--model", base).out
    assert "Resolve this before training" in output
    assert "`skip`" in output


def test_init_parses_the_control_tokens_of_rendered_chats(base, run_command, tmp_path):
    text = "<|im_start|>user\nrope<|im_end|>\n<|im_start|>assistant\nknot<|im_end|>"
    data_path = tiny.write_rows(tmp_path / "a.jsonl", [{"text": text}])
    run_command("init", tmp_path / "config.yaml", "--data", data_path, "--model", base)
    data_args = load_config(tmp_path / "config.yaml", {}).data
    assert (data_args.data, data_args.control_tokens) == ((str(data_path),), "parse")
