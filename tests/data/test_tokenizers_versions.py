"""tokenizers 1.x, which has a different API, gives the same results as 0.x.

transformers requires 0.x, so `make install` puts 1.x in a separate directory.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.test_chats import TEMPLATE_CASES, create_template_tokenizer, make_random_chat

TOKENIZERS_1_DIRECTORY = Path(sys.prefix, "tokenizers_1")
ENCODE_SCRIPT = """
import json, sys, tokenizers
from pathlib import Path
from finetune.data.messages import read_chat
from finetune.data.tokenization import load_tokenizer

print(tokenizers.__version__)
for directory, chats in json.load(sys.stdin).items():
    tokenizer = load_tokenizer(Path(directory), new_tokens=["<|new|>"])
    samples = [tokenizer.encode_chat(read_chat(*chat)) for chat in chats]
    first_tokens, _ = samples[0][0]
    print(samples, tokenizer.decode(first_tokens), tokenizer.bos_ids, tokenizer.list_vocabulary())
    output_directory = Path(directory, tokenizers.__version__)
    output_directory.mkdir()
    tokenizer.save(output_directory)
    print((output_directory / "tokenizer.json").read_text())
"""


def run_encode_script(chats_by_directory, **environment):
    """Return the version of tokenizers that the script imported, and the rest of its output."""
    output = subprocess.check_output(
        [sys.executable, "-c", ENCODE_SCRIPT],
        input=json.dumps(chats_by_directory),
        text=True,
        env=os.environ | environment,
    )
    return output.split("\n", 1)


@pytest.mark.skipif(not TOKENIZERS_1_DIRECTORY.is_dir(), reason="needs `make install`")
def test_both_versions_produce_the_same_tokens_and_files(tmp_path):
    rng = random.Random(0)
    chats_by_directory = {}
    for name, case in TEMPLATE_CASES.items():
        create_template_tokenizer(tmp_path / name, name)
        chats = [make_random_chat(rng, case.supports_tools) for _ in range(5)]
        first_messages, _ = chats[0]
        control_tokens = case.tokenizer_options["special"]
        first_messages[-1]["content"] += " ".join([*control_tokens, "<|new|> é漢"])
        chats_by_directory[str(tmp_path / name)] = chats

    old_version, expected = run_encode_script(chats_by_directory)
    new_version, actual = run_encode_script(
        chats_by_directory, PYTHONPATH=str(TOKENIZERS_1_DIRECTORY)
    )
    assert old_version.startswith("0")
    assert new_version.startswith("1")
    assert actual == expected
