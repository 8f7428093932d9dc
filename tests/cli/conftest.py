"""Fixtures for tests that use only the commands and their output."""

import json
from pathlib import Path

import pytest
import transformers


@pytest.fixture
def check_data(config, run_command, tmp_path, monkeypatch):
    """A function that runs `check` in `tmp_path`, with only the `data` keys that it is given.

    It takes further command-line arguments, and returns the command's output.
    """
    monkeypatch.chdir(tmp_path)

    def check(*arguments, **data):
        Path("check.yaml").write_text(json.dumps(config | {"data": data, "seq_len": "auto"}))
        return run_command("check", "check.yaml", *arguments).out

    return check


@pytest.fixture(scope="session")
def reference_tokenizer(base):
    """The tokenizer of the `base` model, loaded by transformers."""
    return transformers.AutoTokenizer.from_pretrained(base)


@pytest.fixture
def list_answers(check_data, reference_tokenizer):
    """A function that returns the text of each training sample's targets, for some `data` keys."""

    def list_answers(*arguments, **data):
        check_data("--dump=dump.jsonl", *arguments, **data)
        answers = []
        for record in map(json.loads, Path("dump.jsonl").read_text().splitlines()):
            pairs = zip(record["tokens"], record["mask"], strict=True)
            targets = [token for token, is_target in pairs if is_target]
            answers.append(reference_tokenizer.decode(targets, skip_special_tokens=True))
        return answers

    return list_answers
