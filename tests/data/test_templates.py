"""Pre-filled prompts, template arguments, dropped content, saved templates and long chats."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import finetune
from benchmarks.templates import Outcome, check_template, render_reference, save_byte_tokenizer
from finetune.data.messages import read_chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.row_parser import RowParser
from finetune.data.tokenization import load_tokenizer
from finetune.data.tokenization.chat_template import ChatTemplate
from finetune.data.tokenization.hf import read_chat_template
from tests.data.test_chats import TOOLS, make_tool_call_message
from tests.data.test_control_tokens import (
    encode_turns,
    load_template_tokenizer,
    make_chat,
)
from tests.support import tiny

QUESTION = {"role": "user", "content": "rope"}
ANSWER = {"role": "assistant", "content": "knot"}
REASONED_ANSWER = ANSWER | {"reasoning_content": "hmm"}
DEEPSEEK_STOP = "{<｜end▁of▁sentence｜>}"  # noqa: RUF001


def load_custom_tokenizer(directory, source):
    return load_tokenizer(save_byte_tokenizer(directory, source))


# `python -m benchmarks.templates` checks all templates.
@pytest.mark.parametrize(
    ("name", "rejected_chats"),
    [
        ("smollm3", set()),
        ("qwen3_thinking_2507", set()),
        ("qwen3_5_nothink", set()),
        ("qwen3_8", set()),
        ("gemma4_v8", set()),
        ("lfm2_2_5_v4", set()),
        ("olmo3_think", set()),
        ("nemotron_3_nano", set()),
        ("gptoss", {"parallel calls"}),
        ("lfm2", {"reasoning", "reasoning and tools"}),
        ("deepseek_r1_distill", {"tool call", "parallel calls", "reasoning and tools"}),
    ],
)
def test_answers_are_trained_whole_on_the_prompts_of_transformers(name, rejected_chats, tmp_path):
    for chat_name, outcome, text in check_template(tiny.read_trl_template(name), tmp_path):
        is_rejected = chat_name in rejected_chats
        expected = [Outcome.REJECTED] if is_rejected else [Outcome.TRAINED, Outcome.CONVERTED]
        assert outcome in expected, (chat_name, text)


@pytest.mark.parametrize(
    ("name", "message", "prefill", "expected"),
    [
        ("deepseek_r1_distill", ANSWER, "{<think>}\n", "\n{</think>}\n\nknot"),
        ("deepseek_r1_distill", REASONED_ANSWER, "{<think>}\n", "hmm\n{</think>}\n\nknot"),
        (
            "deepseek_r1_distill",
            ANSWER | {"content": "<think>\nknot\n</think>\nknot"},
            "{<think>}\n",
            "knot\n{</think>}\nknot",
        ),
        (
            "deepseekv3_v2",
            ANSWER | {"content": "<think>\nhmm\n</think>\n\nknot"},
            "Assistant｜>}",  # noqa: RUF001
            "{<think>}\nhmm\n{</think>}\n\nknot",
        ),
    ],
)
def test_answer_continues_the_prefilled_prompt(name, message, prefill, expected, tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, name)
    ((prompt, answer),) = encode_turns(tokenizer, read_chat([QUESTION, message]))
    assert prompt.endswith(prefill)
    assert answer == expected + DEEPSEEK_STOP


@pytest.mark.parametrize(("prefill", "expected"), [("Sure: ", "knot"), ("<plan>", "</plan>knot")])
def test_answer_continues_any_prefill(prefill, expected, tmp_path):
    source = tiny.CHATML.replace("assistant\n", f"assistant\n{prefill}")
    ((prompt, answer),) = encode_turns(
        load_custom_tokenizer(tmp_path, source), make_chat("a", "knot")
    )
    assert prompt.endswith(f"assistant\n{prefill}")
    assert answer == expected + "{<|im_end|>}"


def test_generation_prompt_with_another_header_is_rejected(tmp_path):
    tokenizer = load_custom_tokenizer(tmp_path, tiny.CHATML.replace("assistant\n", "bot\n"))
    with pytest.raises(InvalidRowError, match="generation prompt is not a prefix"):
        tokenizer.encode_chat(make_chat("rope", "knot"))


def test_smollm3_trains_calls_in_the_form_that_its_prompt_describes(tmp_path):
    chat = read_chat([QUESTION, make_tool_call_message({"port": "Ost"})], TOOLS)
    ((_, answer),) = encode_turns(load_template_tokenizer(tmp_path, "smollm3"), chat)
    call = '{"name": "tide", "arguments": {"port": "Ost"}}'
    assert answer == f"{{<tool_call>}}\n{call}\n{{</tool_call>}}{{<|im_end|>}}"


@pytest.mark.parametrize(
    "expression", ["m.content[:12]", "m.content.split('###')[0]", "m.content | replace('*', '')"]
)
@pytest.mark.parametrize("index", [0, 1])
def test_loss_that_depends_on_the_text_is_rejected(expression, index, tmp_path):
    tokenizer = load_custom_tokenizer(tmp_path, tiny.CHATML.replace("m.content", expression))
    texts = ["rope", "knot"]
    assert tokenizer.encode_chat(make_chat(*texts))
    texts[index] = "two * three ### is six"
    with pytest.raises(InvalidRowError, match=f"drops .*text .* {('user', 'assistant')[index]}"):
        tokenizer.encode_chat(make_chat(*texts))


def test_dropped_text_is_rejected_even_if_it_occurs_elsewhere(tmp_path):
    source = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
    chat = read_chat([{"role": "system", "content": "rope"}, QUESTION, ANSWER])
    with pytest.raises(InvalidRowError, match=r"drops .* system"):
        load_custom_tokenizer(tmp_path, source).encode_chat(chat)


def test_dropped_arguments_are_rejected_and_dropped_descriptions_are_counted(tmp_path):
    calls = (
        "{% for c in m.tool_calls %}{{ c.function.name }}"
        "({{ c.function.arguments.values()|first }}){% endfor %}"
    )
    source = "{{ tools|map(attribute='function.name')|join }}" + tiny.CHATML.replace(
        "<|im_end|>", calls + "<|im_end|>"
    )
    tokenizer = load_custom_tokenizer(tmp_path, source)
    with pytest.raises(InvalidRowError, match="drops arguments of tool calls"):
        tokenizer.encode_chat(
            read_chat([QUESTION, make_tool_call_message({"a": 1, "b": 2})], TOOLS)
        )
    counts = Counter()
    untrained = REASONED_ANSWER | {"weight": 0}
    tokenizer.encode_chat(read_chat([QUESTION, untrained, QUESTION, ANSWER], TOOLS), counts)
    assert sum(key.startswith("template_drops:") for key in counts) == 2


@pytest.mark.parametrize(
    "fields", [{"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_row_arguments_override_the_config(fields, tmp_path):
    tokenizer = load_template_tokenizer(
        tmp_path, "qwen3", template_variables={"enable_thinking": True}
    )
    chat = RowParser(is_chat_source=True).parse({"messages": [QUESTION, ANSWER]} | fields)
    ((prompt, answer),) = encode_turns(tokenizer, chat)
    assert prompt.endswith("assistant\n{<think>}\n\n{</think>}\n\n")
    assert answer == "knot{<|im_end|>}"
    with pytest.raises(InvalidRowError, match="has reasoning, but its prompt disables thinking"):
        tokenizer.encode_chat(replace(chat, messages=[QUESTION, REASONED_ANSWER]))


def test_arguments_that_the_template_does_not_read_are_reported(tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, "qwen2_5")
    chat = make_chat("rope", "knot")
    counts = Counter()
    tokenizer.encode_chat(replace(chat, template_arguments={"enable_thinking": False}), counts)
    assert counts["unused_template_argument:enable_thinking"] == 1
    with pytest.raises(InvalidRowError, match="does not read `documents`"):
        tokenizer.encode_chat(replace(chat, template_arguments={"documents": [{"text": "a"}]}))


@pytest.mark.parametrize(
    ("name", "variables", "message", "is_thinking"),
    [
        ("smollm3", {}, ANSWER, False),
        ("smollm3", {}, REASONED_ANSWER, True),
        ("smollm3", {"enable_thinking": True}, ANSWER, True),
        ("qwen3", {}, ANSWER, True),  # Its answer starts with an empty reasoning block.
        ("gemma4_v10", {}, ANSWER, False),
        ("gemma4_v10", {}, REASONED_ANSWER, True),
    ],
)
def test_thinking_mode_matches_the_row(name, variables, message, is_thinking, tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, name, template_variables=variables)
    ((tokens, (span,)),) = tokenizer.encode_chat(read_chat([QUESTION, message]))
    source = tiny.read_trl_template(name)
    expected = render_reference(source, [QUESTION], [], True, enable_thinking=is_thinking)
    assert tokenizer.decode(tokens[: span.start], True) == expected


def test_export_renders_the_mode_and_the_date_of_training(config, run_command, tmp_path):
    source = tiny.read_trl_template("smollm3")
    (tmp_path / "template.jinja").write_text(source)
    config["data"] = {
        "instruct_data": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_chats(2)),
        "chat_template": tmp_path / "template.jinja",
    }
    run_dir = finetune.train(config, max_steps=1, seq_len=512).run_dir
    run_command("export", run_dir, tmp_path / "export", "--format", "hf")
    actual = AutoTokenizer.from_pretrained(tmp_path / "export").apply_chat_template(
        [QUESTION], add_generation_prompt=True, tokenize=False
    )
    assert "26 July 2024" in actual
    assert actual == render_reference(source, [QUESTION], [], True, enable_thinking=False)
    tokenizer = finetune.load(run_dir).tokenizer
    assert tokenizer.decode(tokenizer.encode_prompt(read_chat([QUESTION])), True) == actual


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "muse_glimmer"])
def test_saved_template_has_the_date_of_training(name, tmp_path):
    load_template_tokenizer(tmp_path / "base", name).save(tmp_path)
    (actual,), _ = render_jinja_template(
        [[QUESTION]], chat_template=read_chat_template(tmp_path), bos_token="<s>", eos_token="</s>"
    )
    assert actual == render_reference(tiny.read_trl_template(name), [QUESTION], [], False)


def test_sentencepiece_model_uses_its_own_template(tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    (base / "tokenizer.model").symlink_to(
        tiny.get_package_file("mistral_common", "data", "tokenizer.model.v1")
    )
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": tiny.read_trl_template("tinyllama"),
    }
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    messages = tiny.make_chat("Brést or 结?\n\n 12", "Neither, sorry.")["messages"]
    tokenizer = load_tokenizer(base)
    ((tokens, (span,)),) = tokenizer.encode_chat(read_chat(messages))
    assert tokenizer.decode(tokens[span], True) == "Neither, sorry.</s>"
    text = "def f(x):\n        return  x"
    assert tokenizer.encode(text) == SentencePieceProcessor(str(base / "tokenizer.model")).encode(
        text
    )
    tokenizer.save(tmp_path)
    for directory in (base, tmp_path):
        expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(
            messages[:1], add_generation_prompt=True, return_dict=False
        )
        assert list(tokens[: span.start]) == expected


@pytest.mark.parametrize(
    ("masked_spans", "expected"),
    [([(0, 4)], ["é结 mast{<|im_end|>}"]), ([(5, 6), (7, 11)], ["tideé", " ", "{<|im_end|>}"])],
)
def test_masked_characters_are_not_targets(masked_spans, expected, tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, "qwen2_5")
    chat = replace(make_chat("rope", "tideé结 mast"), masked_spans={1: masked_spans})
    assert [target for _, target in encode_turns(tokenizer, chat)] == expected


def make_long_chat(rng, turn_count, uses_tools=False, has_reasoning=False):
    messages = [{"role": "system", "content": "north"}]
    for turn_index in range(turn_count):
        messages.append({"role": "user", "content": f"{tiny.make_sentence(rng)} {turn_index}"})
        while uses_tools and rng.random() < 0.6:
            messages.append(make_tool_call_message({"port": tiny.make_sentence(rng)}))
            messages.append({"role": "tool", "content": tiny.make_sentence(rng)})
        messages.append({"role": "assistant", "content": tiny.make_sentence(rng)})
    for message in messages:
        if has_reasoning and message["role"] == "assistant":
            message["reasoning_content"] = tiny.make_sentence(rng)
    return read_chat(messages, TOOLS if uses_tools else None)


def assert_prompts_match_transformers(tokenizer, source, chat):
    prompts = [
        tokenizer.decode(tokens[: span.start], True)
        for tokens, spans in tokenizer.encode_chat(chat)
        for span in spans
    ]
    assert prompts == [
        render_reference(source, chat.messages[:index], chat.tools, True)
        for index in chat.trained_indices
    ]


@pytest.mark.parametrize(
    ("name", "has_reasoning"),
    [("qwen3", True), ("gptoss", True), ("llama3_1", False), ("mistral_nemo", False)],
)
def test_every_prompt_of_a_long_chat_matches_transformers(name, has_reasoning, tmp_path):
    chat = make_long_chat(random.Random(0), 12, True, has_reasoning)
    tokenizer = load_template_tokenizer(tmp_path, name)
    assert_prompts_match_transformers(tokenizer, tiny.read_trl_template(name), chat)


@pytest.mark.parametrize(
    "statement",
    [
        "{{ messages|length }}",
        "{{ 'late' if messages|length == 44 }}",
        "{% set ns = namespace(on=false) %}{% for m in messages %}"
        "{% if '/brief' in m.content %}{% set ns.on = not ns.on %}{% endif %}{% endfor %}"
        "{{ ns.on }}",
    ],
)
def test_prompts_that_depend_on_distant_messages_are_exact(statement, tmp_path):
    source = tiny.CHATML.replace("assistant\n{% endif", f"assistant\n{statement}{{% endif")
    chat = make_long_chat(random.Random(0), 40)
    for index in (37, 57):
        chat.messages[index]["content"] += " /brief"
    assert_prompts_match_transformers(load_custom_tokenizer(tmp_path, source), source, chat)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_2", "gemma3"])
def test_rendering_work_is_proportional_to_the_turn_count(name, tmp_path, monkeypatch):
    tokenizer = load_template_tokenizer(tmp_path, name)
    message_counts = []
    render = ChatTemplate.render

    def count_and_render(template, messages, *args):
        message_counts[-1] += len(messages)
        return render(template, messages, *args)

    monkeypatch.setattr(ChatTemplate, "render", count_and_render)
    for turn_count in (12, 120):
        message_counts.append(0)
        tokenizer.encode_chat(make_long_chat(random.Random(0), turn_count))
    assert message_counts[1] < 15 * message_counts[0]
