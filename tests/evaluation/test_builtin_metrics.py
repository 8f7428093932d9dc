"""The built-in scores, their intervals, and the parsing of reasoning and tool calls."""

import random
import string

import numpy as np
import pytest
from scipy import stats

from benchmarks.templates import save_byte_tokenizer
from finetune.data.messages import read_chat
from finetune.data.tokenization import load_tokenizer
from finetune.evaluation.answer_decoding import decode_answer
from finetune.evaluation.builtin_metrics import SCORE_FUNCTIONS, select_metrics
from finetune.evaluation.metric_summary import summarize_predictions
from finetune.evaluation.tool_call_syntax import parse_generated_calls
from tests.data.test_chats import TOOLS, create_mistral_tokenizer, make_tool_call_message
from tests.support import tiny

ARGUMENTS = {"port": 'é 结, "a": {b}', "depth": -2.5, "open": True, "days": [1, 2]}


def make_tagged_call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def compute_f1(*texts):
    """SQuAD's F1, as the harmonic mean of precision and recall."""
    stripped = [text.lower().translate(str.maketrans("", "", string.punctuation)) for text in texts]
    first, second = ([w for w in text.split() if w not in ("a", "an", "the")] for text in stripped)
    overlap = sum(min(first.count(word), second.count(word)) for word in set(first))
    if not overlap:
        return float(first == second)
    return stats.hmean([overlap / len(first), overlap / len(second)])


def test_f1_matches_its_definition():
    rng = random.Random(0)
    words = ["The", "a", "an", "rope", "Rope,", "knot.", "it's", "3.5", "é", "-", "\n"]
    for _ in range(100):
        predicted, expected = (" ".join(rng.choices(words, k=rng.randrange(7))) for _ in range(2))
        actual = SCORE_FUNCTIONS["f1"](predicted, expected)
        assert actual == pytest.approx(compute_f1(expected, predicted))


@pytest.mark.parametrize(
    ("name", "predicted", "expected", "score"),
    [
        ("exact_match", " refund\n", "refund", 1),
        ("exact_match", "Refund.", "refund", 0),
        ("f1", "退款", "退货", 0.5),
        ("valid_json", '{"a": 1}', "{}", 1),
        ("valid_json", "null", "{}", 1),
        ("valid_json", '{"a": NaN}', "{}", 0),
        ("valid_json", '{"a": 1} done', "{}", 0),
        ("valid_json", "```json\n{}\n```", "{}", 0),
        ("json_match", '{"b": [1.0], "a": null}', '{"a":null,"b":[1]}', 1),
        ("json_match", "```\n[1]\n```", "```json\n[ 1 ]\n```", 1),
        ("json_match", "[true]", "[1]", 0),
        ("json_match", '["1"]', "[1]", 0),
        ("json_match", "[2, 1]", "[1, 2]", 0),
        ("json_match", "rope", "rope", None),
        ("numeric_match", "3 ropes cost $1,800.00.", "600 * 3\n#### 1800", 1),
        ("numeric_match", "18, or 180", "18", 0),
        ("numeric_match", "-$5", "5", 0),
        ("numeric_match", "10-5", "5", 1),
        ("numeric_match", "1,2", "2", 1),
        ("numeric_match", "1/2", ".5", 1),
        ("numeric_match", "3/2", "1/2", 0),
        ("numeric_match", "none", "0", 0),
        ("numeric_match", "1", "one", None),
        ("tool_call_match", "It is high.", "High.", 1),
        ("tool_call_match", make_tagged_call("a"), "High.", 0),
        ("tool_call_match", make_tagged_call("a") * 2, make_tagged_call("a"), 0),
        ("tool_call_match", make_tagged_call("a")[:-2], make_tagged_call("a"), 0),
        ("tool_call_match", make_tagged_call("a", '{"x": 1}'), make_tagged_call("a"), 0),
        ("tool_call_match", '{"name": "a", "arguments": {}}', make_tagged_call("a"), 0),
        (
            "tool_call_match",
            "Wait. " + make_tagged_call("b") + make_tagged_call("a", '{"y":2,"x":1}'),
            make_tagged_call("a", '{"x": 1, "y": 2}') + make_tagged_call("b"),
            1,
        ),
    ],
)
def test_score_of_one_answer(name, predicted, expected, score):
    assert SCORE_FUNCTIONS[name](predicted, expected) == score


def test_totals_and_intervals_match_scipy():
    rng = np.random.default_rng(0)
    expected = rng.choice(["a", "b", "c"], 200, p=[0.7, 0.2, 0.1])
    predicted = np.where(rng.random(200) < 0.6, expected, rng.choice(["a", "b", "?"], 200))
    lengths = rng.random(200)
    lines = [
        {"expected_label": label, "predicted_label": None if answer == "?" else answer}
        | dict.fromkeys(("exact_match", "macro_f1"), float(label == answer))
        | {"length": length, "unused": None}
        for label, answer, length in zip(expected, predicted, lengths, strict=True)
    ]
    summary = summarize_predictions(lines, ["exact_match", "macro_f1", "length", "unused"])

    def compute_label_f1(label):
        precision = np.mean(expected[predicted == label] == label)
        return stats.hmean([precision, np.mean(predicted[expected == label] == label)])

    assert summary["metrics"] == pytest.approx(
        {
            "exact_match": np.mean(predicted == expected),
            "macro_f1": np.mean([compute_label_f1(label) for label in "abc"]),
            "length": lengths.mean(),
        }
    )
    wilson = stats.binomtest(int(sum(predicted == expected)), 200).proportion_ci(method="wilson")
    normal = stats.norm.interval(0.95, lengths.mean(), stats.sem(lengths))
    for name, (low, high), tolerance in (("exact_match", wilson, 1e-9), ("length", normal, 0.005)):
        interval = {"low": low, "high": high, "count": 200}
        assert summary["metric_intervals"][name] == pytest.approx(interval, abs=tolerance)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["billing", "refund"] * 4, ["exact_match", "macro_f1"]),
        (['{"a": 1}', "[]"], ["json_match", "valid_json"]),
        ([make_tagged_call("a"), "It is high."], ["tool_call_match"]),
        (["She has 3 + 4 = 7 ropes, and then cuts two. #### 5"], ["numeric_match"]),
        (["12", "7.5 kg"], ["numeric_match", "exact_match"]),
        (["2024-01-05", "2023-02-05"], ["exact_match", "f1"]),
        (["Water it every second day, and keep it out of direct sun."], ["f1"]),
    ],
)
def test_auto_selects_by_the_expected_answers(answers, expected):
    assert select_metrics(answers, []) == expected


def encode_answer(tokenizer, message):
    """Return the prompt of `message`, and its tokens without the stop token."""
    chat = read_chat([{"role": "user", "content": "rope"}, message], TOOLS)
    [(tokens, [span])] = tokenizer.encode_chat(chat)
    return tokens[: span.start], tokens[span][:-1]


@pytest.mark.parametrize(
    "name",
    [
        *("llama3_1", "qwen2_5", "qwen3", "qwen3_coder", "smollm3", "mistral_medium_3_5"),
        *("gemma4", "gptoss", "glm5", "olmo3_instruct", "minicpm5", "lfm2_2_5_v4"),
        *("mistral_instruct_tokenizer_240323.model.v3", "tekken_240911.json"),
    ],
)
def test_rendered_tool_calls_are_parsed_back(name, tmp_path):
    if "." in name:
        tokenizer = create_mistral_tokenizer(tmp_path, name)
    else:
        tokenizer = load_tokenizer(save_byte_tokenizer(tmp_path, tiny.read_trl_template(name)))
    prompt, tokens = encode_answer(tokenizer, make_tool_call_message(ARGUMENTS))
    text = decode_answer(tokenizer, prompt, tokens).text
    assert parse_generated_calls(text).calls == [("tide", ARGUMENTS)]
    truncated_text = decode_answer(tokenizer, prompt, tokens[:-1]).text
    assert SCORE_FUNCTIONS["tool_call_match"](truncated_text, text) == 0


@pytest.mark.parametrize("name", ["qwen3", "glm5", "mistral_medium_3_5", "gemma4", "gptoss"])
def test_reasoning_is_not_part_of_the_answer(name, tmp_path):
    tokenizer = load_tokenizer(save_byte_tokenizer(tmp_path, tiny.read_trl_template(name)))
    message = {"role": "assistant", "content": "7", "reasoning_content": "maybe 12" * 9}
    prompt, tokens = encode_answer(tokenizer, message)
    assert decode_answer(tokenizer, prompt, tokens) == ("7", "maybe 12" * 9)
    assert decode_answer(tokenizer, prompt, tokens[:40]).text == ""
