"""A chat template's work is bounded, and template errors are distinguished from row errors."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import finetune
from finetune import UserError
from finetune.data.row_fields import InvalidRowError
from finetune.data.tokenization import load_tokenizer
from finetune.data.tokenization.chat_template import ChatTemplate
from tests.support import tiny

MESSAGES = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]


def make_assignment_loop(initial_value, expression):
    return (
        f"{{% set ns = namespace(x={initial_value}) %}}{{% for _ in range(99) %}}"
        f"{{% set ns.x = {expression} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


UNBOUNDED_TEMPLATES = {
    "nested_loops": "{% for _ in range(99999) %}" * 2 + "{% endfor %}" * 2,
    "generator": "{% set r = range(9999) %}"
    "{% for a in r %}{% for b in r|select if false %}{% endfor %}{% endfor %}",
    "filter_in_loop": "{% set r = range(99999) %}{% for a in r %}{{ r|sum }}{% endfor %}",
    "recursive_loop": "{% for a in [1] recursive %}"
    "{{ loop(range(99999)) if loop.depth < 3 }}{% endfor %}",
    "macro": "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    "repeat": "{{ 'a' * 10**12 }}",
    "repeat_list": "{{ 10**5 * [[0] * 10**5] }}",
    "power": "{{ 9**(9**9) }}",
    "square": make_assignment_loop(3, "ns.x * ns.x"),
    "add": make_assignment_loop("'a'", "ns.x + ns.x"),
    "concat": make_assignment_loop("'a'", "ns.x ~ ns.x"),
    "add_lists": make_assignment_loop("[0]", "ns.x + ns.x"),
    "nest_lists": make_assignment_loop("[0]", "[ns.x, ns.x]"),
    "replace": make_assignment_loop("'aa'", "ns.x.replace('a', ns.x)"),
    "join": make_assignment_loop("'aaa'", "ns.x|join(ns.x)"),
    "escape": make_assignment_loop("'a'", "ns.x|tojson"),
    "set_block": "{% set ns = namespace(x='a') %}{% for _ in range(99) %}"
    "{% set x %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = x %}{% endfor %}",
    "output": "{% set x = 'a' * 900000 %}{% for _ in range(99999) %}{{ x }}{% endfor %}",
    "center": "{{ 'a'|center(1000000000000) }}",
    "ljust": "{{ 'a'.ljust(10**12) }}",
    "percent": "{{ '%1000000000000s' % 'a' }}",
    "format": "{{ '{:1000000000000}'.format('a') }}",
}
FAILING_TEMPLATES = {
    "ZeroDivisionError": "{{ 1 / 0 }}",
    "OverflowError": "{% for _ in range(10**9) %}{% endfor %}",
    "RecursionError": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "TypeError": "{{ 1 + 'a' }}",
    "undefined": "{{ missing.attribute }}",
}


@pytest.mark.parametrize("name", UNBOUNDED_TEMPLATES)
def test_unbounded_work_is_a_template_error(name):
    with pytest.raises(UserError, match="exceeds its work limit") as error:
        ChatTemplate(UNBOUNDED_TEMPLATES[name], {}).render(
            MESSAGES, [], add_generation_prompt=False
        )
    assert not isinstance(error.value, InvalidRowError)


@pytest.mark.parametrize("name", FAILING_TEMPLATES)
def test_exception_on_every_chat_is_a_template_error(name):
    with pytest.raises(UserError, match=f"minimal chat: .*{name}") as error:
        ChatTemplate(FAILING_TEMPLATES[name], {}).render(MESSAGES, [], add_generation_prompt=False)
    assert not isinstance(error.value, InvalidRowError)


def test_exception_on_one_chat_is_a_row_error():
    template = ChatTemplate("{{ 1 // (messages[0].content|length - 8) }}", {})
    with pytest.raises(InvalidRowError, match="ZeroDivisionError"):
        template.render(MESSAGES, [], add_generation_prompt=False)


@pytest.mark.parametrize(
    "source", ["{{" + "(" * 999 + "}}", "{% for a in b %}" * 50 + "{% endfor %}" * 50], ids=len
)
def test_template_nested_too_deeply_to_compile_is_rejected(source):
    with pytest.raises(UserError, match="not valid Jinja"):
        ChatTemplate(source, {})


def test_training_reports_a_failing_template_once(config, tmp_path):
    file = tmp_path / "failing.jinja"
    file.write_text(FAILING_TEMPLATES["ZeroDivisionError"])
    with pytest.raises(UserError, match=r"^the chat template fails .*ZeroDivisionError"):
        finetune.train(config, data={"chat_template": file})


def test_plain_text_is_encoded_despite_a_failing_template(tmp_path):
    directory = tiny.save_tokenizer(tmp_path, UNBOUNDED_TEMPLATES["power"])
    assert load_tokenizer(directory).encode("text")


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "mistral_nemo", "gptoss"])
def test_long_chat_fits_the_budget_and_matches_transformers(name):
    source = tiny.read_trl_template(name).replace('strftime_now("%Y-%m-%d")', '"today"')
    messages = [message | {"content": "word " * 300} for message in MESSAGES * 400]
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    (expected,), _ = render_jinja_template([messages], chat_template=source, **special_tokens)
    template = ChatTemplate(source, special_tokens)
    assert template.render(messages, [], add_generation_prompt=False) == expected
