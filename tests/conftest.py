"""The test environment, and the fixtures that all test packages share."""

import gc
import json
import logging
import os
import tempfile
from pathlib import Path

# Ranks are forked from this process, so it must have no OpenMP thread pool and no CUDA context.
os.environ["OMP_NUM_THREADS"] = "1"
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# HF_HOME would otherwise follow the temporary XDG_CACHE_HOME, and lose the downloaded models.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
_cache_directory = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache_directory.name

import pytest  # noqa: E402

from tests.support import tiny  # noqa: E402

# pytest would capture the compiler's trace, whose formatting takes longer than the tracing.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection.

    Each full collection would traverse them, and in a forked rank also copy their pages.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The directory of a tiny Llama model with grouped-query attention and tied embeddings."""
    return tiny.save_model(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """The path of a training file with 24 chats."""
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.make_chats(24))


@pytest.fixture(scope="session")
def eval_path(tmp_path_factory):
    """The path of an evaluation file with 5 chats."""
    return tiny.write_rows(
        tmp_path_factory.mktemp("data") / "eval.jsonl", tiny.make_chats(5, seed=1)
    )


@pytest.fixture
def config(base, chats, eval_path, tmp_path):
    """The config dict of a four-step run in `tmp_path / "run"`. A test may modify it."""
    return tiny.make_config(base, chats, eval_path, tmp_path / "run")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A fake Hub server on loopback, with the real `huggingface_hub` client configured for it."""
    from huggingface_hub import constants, hf_api

    from tests.support.fake_hub import FakeHub

    with FakeHub() as server:
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_only_for_tests")
        yield server
        server.commits_allowed.set()
        server.shutdown()


@pytest.fixture
def run_command(capsys):
    """A function that runs a `finetune` command and returns its captured output.

    The command runs in this process, which is much faster than a subprocess.
    """
    from finetune.cli.parser import parse_arguments
    from finetune.core.errors import translate_user_errors

    def run(*arguments):
        capsys.readouterr()
        with translate_user_errors():
            for call in parse_arguments(list(map(str, arguments))):
                call()
        return capsys.readouterr()

    return run


@pytest.fixture
def force_bfloat16(monkeypatch):
    """Compute in bfloat16 even if the CPU must emulate it, which is fast enough for tiny models."""
    monkeypatch.setattr("finetune.core.hardware.CPU_HAS_BFLOAT16", True)


@pytest.fixture
def config_file(config, tmp_path):
    """The path of a file that contains the `config` fixture."""
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps(config))
    return path
