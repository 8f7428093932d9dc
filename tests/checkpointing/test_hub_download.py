"""Downloads of models and data sets through the real Hub client, from a loopback server."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest

from finetune import UserError
from finetune.core import hub as hub_client
from tests.support import runs, tiny

HF_FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"hf"}
MISTRAL_FILES = {"params.json": b"{ }", "consolidated.safetensors": b"mistral"}
CARD = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: odd.*}\n---"


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def fetch_train_split(repo_id):
    return hub_client.fetch_dataset_files(
        repo_id, None, None, "train", lambda path: path.suffix == ".jsonl"
    )


@pytest.fixture
def no_client_retries(monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock())


def test_metadata_is_one_layout_at_a_pinned_commit_without_weights(hub, caplog):
    commit = hub.add_commit("me/base", HF_FILES | MISTRAL_FILES | {"onnx/config.json": b""})
    directory = hub_client.fetch_model_metadata("me/base", None)
    assert directory.name == commit
    assert list_names(directory) == ["config.json", "tokenizer.json"]
    assert "No files matched" not in caplog.text
    hub.add_commit("me/base", MISTRAL_FILES | {"config.json": b"{}"})
    assert list_names(hub_client.fetch_model_metadata("me/base", None)) == ["params.json"]
    hub_client.fetch_weights("me/base", [directory / "model.safetensors"])
    assert (directory / "model.safetensors").read_bytes() == b"hf"
    assert hub_client.fetch_model_metadata("me/base", commit) == directory


@pytest.mark.parametrize("has_cached_listing", [True, False])
@pytest.mark.parametrize("failure", [401, 503, "offline", "refused", "timeout"])
def test_cached_model_opens_without_the_hub(failure, has_cached_listing, hub, monkeypatch):
    commit = hub.add_commit("me/base", HF_FILES)
    if has_cached_listing:
        directory = hub_client.fetch_model_metadata("me/base", None)
    else:
        directory = Path(huggingface_hub.hf_hub_download("me/base", "config.json")).parent
    may_respond = threading.Event()
    if failure == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif failure == "refused":
        hub.shutdown()
        hub.server_close()
    elif failure == "timeout":
        monkeypatch.setattr(hub_client, "_CACHED_LISTING_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr(hub_client, "_LISTING_TIMEOUT_SECONDS", 0.1)
        hub.on_request = lambda _: may_respond.wait(60)
    else:
        hub.error_status = failure
    try:
        for revision in (None, commit):
            assert hub_client.fetch_model_metadata("me/base", revision) == directory
        with pytest.raises(UserError, match="rejected" if failure == 401 else "unreachable"):
            hub_client.fetch_model_metadata("me/other", None)
    finally:
        may_respond.set()


def test_layout_cached_by_another_program_opens_offline(hub, no_client_retries):
    hub.add_commit("me/base", HF_FILES | MISTRAL_FILES)
    directory = huggingface_hub.snapshot_download("me/base", allow_patterns=list(MISTRAL_FILES))
    hub.error_status = 503
    assert hub_client.fetch_model_metadata("me/base", None) == Path(directory)


def test_client_error_does_not_fall_back_to_the_cache(hub, monkeypatch):
    hub.add_commit("me/base", HF_FILES)
    hub_client.fetch_model_metadata("me/base", None)
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", Mock(side_effect=OverflowError))
    with pytest.raises(UserError, match="client failed on this machine"):
        hub_client.fetch_model_metadata("me/base", None)


def test_sigint_ends_the_process_during_a_stalled_download(hub, tmp_path):
    hub.add_commit("me/base", HF_FILES)
    is_downloading = threading.Event()
    may_respond = threading.Event()

    def stall_download(path):
        if "/resolve/" in path:
            is_downloading.set()
            may_respond.wait(300)

    hub.on_request = stall_download
    code = (
        "import signal; from finetune.core import hub; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "hub.fetch_model_metadata('me/base', None)"
    )
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_ETAG_TIMEOUT": "300",
    }
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as process:
        try:
            assert is_downloading.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        finally:
            process.kill()
            may_respond.set()


def test_data_set_is_selected_by_id_subset_and_split(config, hub):
    def encode_rows(row_count):
        return "".join(json.dumps(row) + "\n" for row in tiny.make_chats(row_count)).encode()

    def count_samples(train_entry, eval_entry):
        data = {"instruct_data": train_entry, "eval_instruct_data": eval_entry}
        dataset = runs.run_preflight_for(config, data=data).dataset
        return len(dataset.train), len(dataset.eval)

    shards = {"data/train-0.jsonl": encode_rows(3), "data/train-1.jsonl": encode_rows(4)}
    hub.add_commit("me/plain", shards | {"data/test-0.jsonl": encode_rows(2), "README.md": b"#"})
    assert count_samples("me/plain:2", "me/plain:test") == (7, 2)
    files = {
        "a/train.jsonl": encode_rows(1),
        "b/train.jsonl": encode_rows(5),
        "odd.jsonl": encode_rows(6),
    }
    hub.add_commit("me/two", files)
    assert count_samples("me/two/b", "me/two/a:train") == (5, 1)
    with pytest.raises(UserError, match="Name a subset"):
        count_samples("me/two", "")
    hub.add_commit("me/two", files | {"README.md": CARD})
    assert count_samples("me/two", "") == (6, 0)


def test_card_selects_the_same_files_offline(hub):
    hub.add_commit("me/data", {"README.md": CARD, "odd.jsonl": b"1", "train.jsonl": b"2"})
    huggingface_hub.snapshot_download("me/data", repo_type="dataset")
    hub.error_status = 503
    assert [path.name for path in fetch_train_split("me/data")] == ["odd.jsonl"]


def test_partially_cached_split_is_an_error_offline(hub, no_client_retries):
    hub.add_commit("me/data", {"train/0/a.jsonl": b"1", "train/1/a.jsonl": b"2"})
    shutil.rmtree(fetch_train_split("me/data")[1].parent)
    hub.error_status = 503
    with pytest.raises(UserError, match="unreachable"):
        fetch_train_split("me/data")
