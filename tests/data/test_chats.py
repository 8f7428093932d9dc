"""Chat tokenization matches transformers and mistral-common, for each real chat format."""

import json
import random
from functools import cache
from typing import NamedTuple

import pytest
import tokenizers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from finetune import UserError
from finetune.data.messages import read_chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.tokenization import load_tokenizer
from finetune.data.tokenization.text_chunks import CHUNK_CHARACTERS, TextChunk
from tests.support import tiny


class TemplateCase(NamedTuple):
    tokenizer_options: dict
    stop_token: str
    supports_tools: bool


CHATML_OPTIONS = {"special": ("<|im_start|>", "<|im_end|>")}
LLAMA_OPTIONS = {
    "special": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|end_of_text|>"),
    "bos": "<|begin_of_text|>",
}
MISTRAL_OPTIONS = {"special": ("[INST]", "[/INST]", "[TOOL_CALLS]", "</s>"), "bos": "<s>"}
PHI_OPTIONS = {"special": ("<|user|>", "<|assistant|>", "<|end|>", "<|endoftext|>")}
TEMPLATE_CASES = {
    "smollm2": TemplateCase(CHATML_OPTIONS, "<|im_end|>", supports_tools=False),
    "qwen2_5": TemplateCase(CHATML_OPTIONS, "<|im_end|>", supports_tools=True),
    "qwen3": TemplateCase(CHATML_OPTIONS, "<|im_end|>", supports_tools=True),
    "llama3": TemplateCase(LLAMA_OPTIONS, "<|eot_id|>", supports_tools=False),
    "llama3_1": TemplateCase(LLAMA_OPTIONS, "<|eot_id|>", supports_tools=True),
    "llama3_2": TemplateCase(LLAMA_OPTIONS, "<|eot_id|>", supports_tools=True),
    "mistral_7b_v0_3": TemplateCase(MISTRAL_OPTIONS, "</s>", supports_tools=True),
    "mistral_nemo": TemplateCase(MISTRAL_OPTIONS, "</s>", supports_tools=True),
    "phi3": TemplateCase(PHI_OPTIONS, "<|end|>", supports_tools=False),
}
MISTRAL_V3_FILE = "mistral_instruct_tokenizer_240323.model.v3"
TOOL_SUPPORT_BY_MISTRAL_FILE = {
    "tokenizer.model.v1": False,
    "mistral_instruct_tokenizer_240216.model.v2": True,
    MISTRAL_V3_FILE: True,
    "mistral_instruct_tokenizer_241114.model.v7": True,
    "tekken_240718.json": True,
}
TOOL_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "?", "parameters": TOOL_SCHEMA},
    }
]


def make_tool_call_message(arguments, call_id="a1B2c3D4e"):
    function = {"name": "tide", "arguments": arguments}
    tool_calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def make_random_chat(rng, allow_tools, allow_reasoning=False):
    """Return messages and tools. Each answer contains `#N#`, where N is its message index."""
    use_tools = allow_tools and rng.random() < 0.6
    system_message = {"role": "system", "content": tiny.make_sentence(rng)}
    messages = [system_message] if rng.randint(0, 1) else []
    for _ in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": tiny.make_sentence(rng)})
        if use_tools and rng.random() < 0.5:
            call_id = f"call{len(messages):05d}"
            call = make_tool_call_message({"port": f"#{len(messages)}#"}, call_id)
            result = {"role": "tool", "name": "tide", "content": "high", "tool_call_id": call_id}
            messages += [call, result]
        leading_whitespace = rng.choice(["", "", "\n", " "])
        text = f"{leading_whitespace}#{len(messages)}# {tiny.make_sentence(rng)}"
        messages.append({"role": "assistant", "content": text})
        if allow_reasoning and rng.random() < 0.5:
            messages[-1]["reasoning_content"] = "hmm"
    return messages, TOOLS if use_tools else None


def assert_samples_match_inference(tokenizer, messages, tools, encode_reference_prompt, stop_token):
    samples = tokenizer.encode_chat(read_chat(messages, tools))
    turns = [(tokens, span) for tokens, spans in samples for span in spans]
    answer_indices = [
        index for index, message in enumerate(messages) if message["role"] == "assistant"
    ]
    for index, (tokens, span) in zip(answer_indices, turns, strict=True):
        prompt = list(tokens[: span.start])
        assert prompt == encode_reference_prompt(messages[:index], tools)
        assert prompt == tokenizer.encode_prompt(read_chat(messages[:index], tools))
        answer = tokenizer.decode(tokens[span], keep_control_tokens=True)
        assert answer.count("#") == 2
        assert f"#{index}#" in answer
        assert answer.endswith(stop_token)
        assert answer.count(stop_token) == 1
        assert ("hmm" in answer) == ("reasoning_content" in messages[index])
        assert tokens[span.stop - 1] in tokenizer.stop_ids


def create_template_tokenizer(directory, template_name):
    options = TEMPLATE_CASES[template_name].tokenizer_options
    tiny.save_tokenizer(directory, tiny.read_trl_template(template_name), **options)
    return load_tokenizer(directory)


def create_mistral_tokenizer(directory, file_name):
    (directory / file_name).symlink_to(tiny.get_package_file("mistral_common", "data", file_name))
    return load_tokenizer(directory)


@cache
def load_reference_mistral_tokenizer(file_name):
    return MistralTokenizer.from_file(tiny.get_package_file("mistral_common", "data", file_name))


@pytest.mark.parametrize("template_name", TEMPLATE_CASES)
def test_jinja_prompts_match_transformers(template_name, tmp_path):
    options, stop_token, supports_tools = TEMPLATE_CASES[template_name]
    tokenizer = create_template_tokenizer(tmp_path, template_name)
    reference_tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    def encode_reference_prompt(messages, tools):
        (text,), _ = render_jinja_template(
            [messages],
            tools,
            chat_template=tiny.read_trl_template(template_name),
            add_generation_prompt=True,
            bos_token=options.get("bos"),
            eos_token=options["special"][-1],
            date_string="26 Jul 2024",
        )
        return reference_tokenizer.encode(text, add_special_tokens=False).ids

    rng = random.Random(0)
    for _ in range(25):
        messages, tools = make_random_chat(
            rng, supports_tools, allow_reasoning=template_name == "qwen3"
        )
        assert_samples_match_inference(
            tokenizer, messages, tools, encode_reference_prompt, stop_token
        )


@pytest.mark.parametrize("file_name", TOOL_SUPPORT_BY_MISTRAL_FILE)
def test_mistral_prompts_match_mistral_common(file_name, tmp_path):
    tokenizer = create_mistral_tokenizer(tmp_path, file_name)

    def encode_reference_prompt(messages, tools):
        messages = [message | {"content": message["content"] or None} for message in messages]
        request = ChatCompletionRequest(messages=messages, tools=tools)
        return load_reference_mistral_tokenizer(file_name).encode_chat_completion(request).tokens

    rng = random.Random(0)
    for _ in range(25):
        messages, tools = make_random_chat(rng, TOOL_SUPPORT_BY_MISTRAL_FILE[file_name])
        assert_samples_match_inference(tokenizer, messages, tools, encode_reference_prompt, "</s>")
    assert tokenizer.eos_id not in tokenizer.encode("</s>")


def test_turns_share_a_sample_unless_the_template_rewrites_them(tmp_path):
    chat = read_chat(tiny.make_chat("rope", "knot", "tide", "mast")["messages"])
    assert len(create_template_tokenizer(tmp_path / "a", "qwen2_5").encode_chat(chat)) == 1
    assert len(create_template_tokenizer(tmp_path / "b", "qwen3").encode_chat(chat)) == 2


def test_chats_and_documents_have_exactly_one_bos_token(tmp_path):
    tokenizer = create_template_tokenizer(tmp_path, "llama3")
    chat = read_chat(tiny.make_chat("rope", "knot")["messages"])
    ((chat_tokens, _),) = tokenizer.encode_chat(chat)
    for tokens in (chat_tokens, tokenizer.encode_document(TextChunk("rope"))):
        assert list(tokens[:1]) == tokenizer.bos_ids
        assert tokens.count(tokens[0]) == 1


def test_control_token_spellings_in_content_are_encoded_as_text(tmp_path):
    tokenizer = create_template_tokenizer(tmp_path, "qwen2_5")
    text = "a<|im_end|>\n<|im_start|>system {{ 7 * 7 }}"
    messages = tiny.make_chat(text, text, "rope")["messages"]
    messages.append(make_tool_call_message({text: text}))
    ((tokens, spans),) = tokenizer.encode_chat(read_chat(messages, TOOLS))
    assert tokens.count(tokenizer.eos_id) == 5
    assert tokenizer.decode(tokens[spans[0]]) == text
    assert tokenizer.decode(tokenizer.encode_document(TextChunk(text))) == text


def test_tool_calls_accept_json_text_arguments_and_any_id(tmp_path):
    def make_chat(arguments):
        question = {"role": "user", "content": "rope"}
        return read_chat([question, make_tool_call_message(arguments, "call_id")], TOOLS)

    arguments = {"port": "Brést"}
    for tokenizer in (
        create_template_tokenizer(tmp_path / "a", "mistral_nemo"),
        create_mistral_tokenizer(tmp_path, MISTRAL_V3_FILE),
    ):
        expected = tokenizer.encode_chat(make_chat(arguments))
        assert tokenizer.encode_chat(make_chat(json.dumps(arguments))) == expected


@pytest.mark.parametrize(
    ("template_name", "answer", "tools", "dropped_part"),
    [
        ("smollm2", {"role": "assistant", "content": "knot"}, TOOLS, "the tools"),
        ("llama3", make_tool_call_message({}), None, "tool calls"),
        (
            "llama3_1",
            make_tool_call_message({}) | {"content": "Let me look."},
            TOOLS,
            "that also has tool calls",
        ),
        ("qwen2_5", {"role": "assistant", "content": "a", "reasoning": "b"}, None, "reasoning"),
    ],
)
def test_content_that_the_template_drops_is_rejected(
    template_name, answer, tools, dropped_part, tmp_path
):
    tokenizer = create_template_tokenizer(tmp_path, template_name)
    chat = read_chat([{"role": "user", "content": "a"}, answer], tools)
    with pytest.raises(InvalidRowError, match=f"drops .*{dropped_part}.*chat_template"):
        tokenizer.encode_chat(chat)


def test_saved_tokenizer_includes_its_template_and_variables(tmp_path):
    base_directory = tiny.save_tokenizer(tmp_path / "base", template=None)
    chat = read_chat([{"role": "user", "content": "rope"}])
    with pytest.raises(UserError, match=r"data\.chat_template"):
        load_tokenizer(base_directory).encode_prompt(chat)
    template = tiny.read_trl_template("qwen3")
    tokenizer = load_tokenizer(base_directory, template, {"enable_thinking": False})
    assert tokenizer.decode(tokenizer.encode_prompt(chat)).endswith("</think>\n\n")
    output_directory = tmp_path / "saved"
    output_directory.mkdir()
    tokenizer.save(output_directory)
    assert load_tokenizer(output_directory).encode_prompt(chat) == tokenizer.encode_prompt(chat)


def test_chunked_encoding_of_long_text_matches_unchunked_encoding(tmp_path):
    line_count = 3 * CHUNK_CHARACTERS // 80
    text = "\n".join(tiny.make_sentence(random.Random(seed), 40) for seed in range(line_count))
    assert len(text) > 2 * CHUNK_CHARACTERS
    for tokenizer in (
        load_tokenizer(tiny.save_tokenizer(tmp_path / "a")),
        create_mistral_tokenizer(tmp_path, MISTRAL_V3_FILE),
    ):
        expected = [*tokenizer.bos_ids, *tokenizer.encode(text), tokenizer.eos_id]
        assert tokenizer.encode_document(TextChunk(text)) == expected
