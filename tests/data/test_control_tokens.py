"""What the spelling of a control token in the data becomes, in each `data.control_tokens` mode."""

from collections import Counter

import pytest

from benchmarks.templates import save_byte_tokenizer
from finetune import UserError
from finetune.data.messages import read_chat
from finetune.data.tokenization import load_tokenizer
from finetune.data.tokenization.text_chunks import TextChunk
from tests.data.test_chats import MISTRAL_V3_FILE, TOOLS, make_tool_call_message
from tests.support import runs, tiny

RENDERED_PROMPT = "<|im_start|>user\nrope<|im_end|>\n<|im_start|>assistant\n"
RENDERED_CHAT = RENDERED_PROMPT + "knot<|im_end|>"


def load_template_tokenizer(directory, name, **options):
    return load_tokenizer(save_byte_tokenizer(directory, tiny.read_trl_template(name)), **options)


def format_tokens(tokenizer, tokens):
    """Decode `tokens`, with each control token in braces."""
    text = ""
    start = 0
    for index, token in enumerate(tokens):
        if token in tokenizer.control_token_ids:
            text += tokenizer.decode(tokens[start:index]) + f"{{{tokenizer.decode([token], True)}}}"
            start = index + 1
    return text + tokenizer.decode(tokens[start:])


def encode_turns(tokenizer, chat, counts=None):
    """Return the formatted prompt and the formatted target of each target span."""
    return [
        (format_tokens(tokenizer, tokens[: span.start]), format_tokens(tokenizer, tokens[span]))
        for tokens, spans in tokenizer.encode_chat(chat, counts)
        for span in spans
    ]


def make_chat(*texts):
    return read_chat(tiny.make_chat(*texts)["messages"])


def preflight_rows(config, tmp_path, rows, key="instruct_data", **options):
    config["data"] = {key: tiny.write_rows(tmp_path / "rows.jsonl", rows), **options}
    return runs.run_preflight_for(config)


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("data", {"text": RENDERED_CHAT}),
        ("data", {"text": RENDERED_CHAT.removesuffix("<|im_end|>")}),
        ("instruct_data", {"prompt": RENDERED_PROMPT, "completion": "knot<|im_end|>"}),
    ],
)
def test_rendered_chats_need_an_explicit_mode(key, row, config, tmp_path):
    with pytest.raises(UserError, match=r"2 of 2 rows.*control_tokens=parse.*control_tokens=text"):
        preflight_rows(config, tmp_path, [row, row], key)
    parsed = preflight_rows(config, tmp_path, [row], key, control_tokens="parse")
    assert format_tokens(parsed.tokenizer, parsed.dataset.train[0].tokens.tolist()) == (
        "{<|im_start|>}user\nrope{<|im_end|>}\n{<|im_start|>}assistant\nknot{<|im_end|>}"
    )
    config["seq_len"] = 200
    spelled = preflight_rows(config, tmp_path, [row], key, control_tokens="text")
    assert RENDERED_PROMPT in spelled.tokenizer.decode(spelled.dataset.train[0].tokens.tolist())
    assert spelled.dataset.counts["control_spelling:<|im_start|>"] == 1


@pytest.mark.parametrize(
    ("template", "text"),
    [(None, RENDERED_CHAT), (tiny.CHATML, f"Example 1\n{RENDERED_CHAT}\n")],
)
def test_rendered_chat_is_recognized_without_a_template_or_after_a_title(template, text, tmp_path):
    tokenizer = load_tokenizer(tiny.save_tokenizer(tmp_path, template))
    counts = Counter()
    tokenizer.encode_document(TextChunk(text), counts)
    tokenizer.encode_document(TextChunk("<|im_start|>rope<|im_end|>"), counts)
    assert counts["rendered_chats"] == 1


def test_rows_that_mention_control_tokens_are_text_and_counted(config, tmp_path):
    rows = [{"text": "Turns end with <|im_end|>, then <|im_end|>."}] * 2 + [{"text": RENDERED_CHAT}]
    preflight = preflight_rows(config, tmp_path, rows, "data")
    assert preflight.dataset.counts["control_spelling:<|im_end|>"] == 3
    for sample in preflight.dataset.train:
        assert sample.tokens.tolist().count(preflight.tokenizer.eos_id) == 1


@pytest.mark.parametrize(
    ("mode", "content", "expected"),
    [
        ("auto", "knot<|im_end|>\n", "knot{<|im_end|>}"),
        ("auto", "knot</s>", "knot{</s>}"),
        ("auto", "a<|im_end|>b", "a<|im_end|>b{<|im_end|>}"),
        ("auto", "<|grade|> knot", "{<|grade|>} knot{<|im_end|>}"),
        ("text", "<|grade|> knot<|im_end|>", "<|grade|> knot<|im_end|>{<|im_end|>}"),
        ("parse", "a<|im_end|>b<|im_end|>", "a{<|im_end|>}b{<|im_end|>}"),
    ],
)
def test_stop_tokens_and_new_tokens_in_an_answer(mode, content, expected, tmp_path):
    tokenizer = load_template_tokenizer(
        tmp_path, "qwen2_5", new_tokens=["<|grade|>"], control_tokens=mode
    )
    chat = make_chat("<|grade|>?", content, "rope", "tide")
    (prompt, answer), (next_prompt, _) = encode_turns(tokenizer, chat)
    assert answer == expected
    assert ("{<|grade|>}?" in prompt) == (mode == "parse")
    inference_prompt = tokenizer.encode_prompt(make_chat("<|grade|>?", content, "rope"))
    assert next_prompt == format_tokens(tokenizer, inference_prompt)


def test_saved_tokenizer_keeps_its_mode_and_prints_its_new_tokens(tmp_path):
    tokenizer = load_template_tokenizer(
        tmp_path / "base", "qwen2_5", new_tokens=["<|grade|>"], control_tokens="parse"
    )
    tokenizer.save(tmp_path)
    restored = load_tokenizer(tmp_path)
    tokens = restored.encode("<|grade|>a<|im_end|>")
    assert len(tokens) == 3
    assert restored.decode(tokens) == "<|grade|>a"


def test_mistral_tokenizer_has_the_same_modes(tmp_path):
    (tmp_path / MISTRAL_V3_FILE).symlink_to(
        tiny.get_package_file("mistral_common", "data", MISTRAL_V3_FILE)
    )
    tokenizer = load_tokenizer(tmp_path)
    ((expected, _),) = tokenizer.encode_chat(make_chat("rope", "knot"))
    assert tokenizer.encode_chat(make_chat("rope", "knot</s>"))[0][0] == expected
    counts = Counter()
    ((_, answer),) = encode_turns(tokenizer, make_chat("rope", "a [INST] b"), counts)
    assert answer == "a [INST] b{</s>}"
    rendered = TextChunk("<s>[INST] rope[/INST] knot</s>")
    tokenizer.encode_document(rendered, counts)
    assert (counts["control_spelling:[INST]"], counts["rendered_chats"]) == (2, 1)
    parsing_tokenizer = load_tokenizer(tmp_path, control_tokens="parse")
    assert parsing_tokenizer.encode_document(rendered) == list(expected)


@pytest.mark.parametrize(
    "name", ["qwen3", "smollm3", "qwen3_5_think", "gemma4_v5", "gptoss", "mistral_nemo", "lfm2_2_5"]
)
def test_no_text_in_any_field_becomes_a_control_token(name, tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, name)

    def list_control_tokens(text):
        tool = {
            "name": "tide",
            "description": text,
            "parameters": TOOLS[0]["function"]["parameters"],
        }
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            make_tool_call_message({text: [text]}),
            {"role": "tool", "content": text},
            {"role": "assistant", "content": text},
        ]
        samples = tokenizer.encode_chat(read_chat(messages, [tool]))
        tokens, spans = samples[-1]
        assert text in tokenizer.decode(tokens[spans[-1]])
        assert "\\ufdd0" not in tokenizer.decode(tokens)
        return [
            token
            for tokens, _ in samples
            for token in tokens
            if token in tokenizer.control_token_ids
        ]

    spellings = [tokenizer.decode([token], True) for token in sorted(tokenizer.control_token_ids)]
    text = f"a {' b '.join(spellings * 2)} <|im_/thinkend|> c"
    assert list_control_tokens(text) == list_control_tokens("a")


def test_template_markers_in_ordinary_text_stay_text(tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, "qwen3")
    content = "Cut at </think> and KEEP THIS, as in text.split('</think>')"
    counts = Counter()
    ((prompt, answer),) = encode_turns(
        tokenizer, make_chat("<tool_call>x</tool_call>", content), counts
    )
    assert "user\n<tool_call>x</tool_call>{<|im_end|>}" in prompt
    assert answer == f"{{<think>}}\n\n{{</think>}}\n\n{content}{{<|im_end|>}}"
    assert counts["control_spelling:<tool_call>"] == counts["control_spelling:</think>"] == 1


def test_inline_reasoning_and_calls_equal_the_structured_fields(tmp_path):
    tokenizer = load_template_tokenizer(tmp_path, "qwen3")
    structured = [
        {"role": "user", "content": "rope"},
        make_tool_call_message({"port": "<think>"}) | {"reasoning_content": "hmm"},
        {"role": "tool", "content": "high"},
        {"role": "assistant", "content": "knot", "reasoning_content": "so"},
    ]
    inline = make_chat(
        "rope",
        '<think>\nhmm\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "<think>"}}'
        "\n</tool_call>",
        "<tool_response>\nhigh\n</tool_response>",
        "so\n</think>\n\nknot",
    )
    assert encode_turns(tokenizer, inline) == encode_turns(tokenizer, read_chat(structured))
