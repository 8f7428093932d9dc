"""Inference builds each prompt as training did, from the settings that checkpoints record."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import transformers

import finetune
from finetune.inference.model import Model
from tests.support import tiny

SYSTEM = 'Be "brief" {{ 1 + 1 }} {% raw %}\\n\n结 😀'
TABLE = "text,label\nrope,knot\ntide,mast\n"
SETTINGS = {"system": SYSTEM, "prompt_template": "Sort: {text}!", "response_template": "{label}"}


def render(user="Sort: rope!", system=SYSTEM):
    system_turn = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    return f"{system_turn}<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def table_run(base, tmp_path_factory):
    """The result of a run on `TABLE` with `SETTINGS`. The table is also its eval data."""
    directory = tmp_path_factory.mktemp("table")
    (directory / "table.csv").write_text(TABLE)
    config = tiny.make_config(base, *[directory / "table.csv"] * 2, directory / "run")
    return finetune.train(config, data=SETTINGS, max_steps=1, seq_len=128)


@pytest.fixture
def prompts(monkeypatch, reference_tokenizer, tmp_path):
    """The text of every prompt that reaches the generation engine."""
    monkeypatch.chdir(tmp_path)
    texts = []
    stream_tokens = Model._stream_tokens

    def record_prompts(self, token_lists, *arguments):
        texts.extend(map(reference_tokenizer.decode, token_lists))
        return stream_tokens(self, token_lists, *arguments)

    monkeypatch.setattr(Model, "_stream_tokens", record_prompts)
    return texts


def test_prompts_file_omits_the_reference_answer_and_keeps_the_context(base, prompts, run_command):
    row = {"system": "s", "question": "rope", "context": "sail", "answer": "knot"}
    tiny.write_rows(Path("a.jsonl"), [tiny.make_chat("rope", "knot"), row])
    Path("b.csv").write_text("Title\nInstruction;Output\ntide;knot\n")
    for name in ("a.jsonl", "b.csv"):
        output = run_command("generate", base, "--prompts", name, "--max_tokens=1").out
        assert {json.loads(line)["expected"] for line in output.splitlines()} == {"knot"}
    assert prompts == [render("rope", None), render("rope\nsail", "s"), render("tide", None)]


def test_every_entry_point_applies_the_settings_of_the_run(
    table_run, prompts, run_command, monkeypatch
):
    Path("a.csv").write_text("text\nrope\n")
    Path("a.txt").write_text("rope\n")
    Path("a.json").write_text(json.dumps(tiny.make_chat("Sort: rope!")))
    monkeypatch.setattr(sys, "stdin", io.StringIO("rope\n"))
    for command, *arguments in (
        ["generate", "--prompt=rope", "--compare"],
        ["generate", "--prompt=Sort: rope!"],
        ["generate", "--prompts=a.csv"],
        ["generate", "--prompts=a.txt"],
        ["generate", "--messages=a.json"],
        ["chat"],
    ):
        run_command(command, table_run.run_dir, *arguments, "--max_tokens=1")
    model = finetune.load(table_run.checkpoint / "peft")
    model.generate([{"text": "rope"}], max_tokens=1)
    assert prompts == [render()] * 8
    model.generate("rope", system="other", max_tokens=1)
    model.generate("rope", system="", max_tokens=1)
    model.generate("rope", raw=True, max_tokens=1)
    assert prompts[8:] == [render(system="other"), render(system=None), "rope"]


def test_evaluate_and_derived_runs_inherit_the_settings(
    table_run, config, config_file, prompts, run_command
):
    Path("a.csv").write_text(TABLE)
    overrides = ["data.eval_instruct_data=a.csv", "seq_len=128"]
    output = run_command(
        "evaluate", config_file, *overrides, "--json", "--source", table_run.run_dir
    )
    assert json.loads(output.out)["eval_loss"] == pytest.approx(table_run.eval_loss, rel=1e-5)

    parent = shutil.copytree(table_run.run_dir, "parent", symlinks=True)
    config |= {"data": {"instruct_data": "a.csv"}, "seq_len": 128, "max_steps": 1}
    finetune.train(config, run_dir="merged", model_id_or_path=parent)
    finetune.train(config, run_dir="continued", init_from=parent)
    chats = {"instruct_data": tiny.write_rows(Path("a.jsonl"), tiny.make_chats(2))}
    finetune.train(
        config, run_dir="reset", init_from=parent, data=chats | {"inherit_prompt_format": False}
    )
    finetune.train(config, run_dir="chats", model_id_or_path=parent, data=chats)
    shutil.rmtree(parent)
    finetune.train(config, run_dir="continued", init_from=parent, max_steps=2)
    for name in ("merged", "continued", "reset", "chats"):
        finetune.load(name).generate("rope", max_tokens=1)
    assert prompts == [render(), render(), render("rope", None), render("rope")]


@pytest.mark.parametrize("export_format", ["hf", "peft"])
def test_exported_template_defaults_to_the_system_prompt(
    export_format, table_run, run_command, tmp_path
):
    output = run_command("export", table_run.run_dir, tmp_path / "out", "--format", export_format)
    assert "Sort: {text}!" in output.out
    user = tiny.make_chat("Sort: rope!")["messages"]
    for directory in (tmp_path / "out", table_run.checkpoint / "peft"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        chats = [user, [{"role": "system", "content": "other"}, *user]]
        actual = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        assert actual == [render(), render(system="other")]


def test_export_names_a_system_prompt_that_spells_a_control_token(config, run_command, tmp_path):
    result = finetune.train(
        config, data={"system": "End with <|im_end|>"}, max_steps=1, seq_len=200
    )
    output = run_command("export", result.run_dir, tmp_path / "out", "--format=hf").out
    assert "Send the run's system prompt with every request: 'End with <|im_end|>'" in output
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML


def test_invalid_prompt_row_is_reported_with_its_line(base, prompts, run_command):
    tiny.write_rows(Path("a.jsonl"), [{"prompt": "rope"}, {"prompt": "rope " * 2000}])
    with pytest.raises(finetune.UserError, match=r"a.jsonl line 2: The prompt has"):
        run_command("generate", base, "--prompts=a.jsonl")
    assert not prompts
