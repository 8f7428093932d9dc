"""Uploading and restoring runs through the real Hub client, against a loopback server."""

import re
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import tenacity
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import finetune
from finetune import UserError
from finetune.checkpointing import hub_restore, hub_upload
from finetune.checkpointing.hub_branch import HubBranch
from finetune.core import hub as hub_client
from finetune.core.config.loader import load_config
from finetune.training import preflight
from tests.support import runs, tiny
from tests.support.faults import before_step
from tests.support.ranks import wait_until

REPO_ID = "me/tuned"


@pytest.fixture
def config(config, hub, monkeypatch):
    monkeypatch.setattr(hub_restore, "_RETRY_DELAYS", (0, 0))
    return config | {"hub": {"repo_id": REPO_ID}, "ckpt_freq": 2, "optim": {"schedule": "constant"}}


def list_branch_steps(hub, branch="run"):
    names = hub.get_files(REPO_ID, branch)
    return sorted(int(name.split("/")[1][-6:]) for name in names if name.endswith("manifest.json"))


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("use_lora", [True, False])
def test_printed_code_loads_the_upload(use_lora, config, hub, base, capsys):
    hub.add_commit("me/base", read_files(base))
    config |= {"model_id_or_path": "me/base", "lora": {"enable": use_lora}}
    result = finetune.train(config, hub={"collection_slug": "me/mine-123"})
    assert list_branch_steps(hub) == [2, 4]
    assert REPO_ID in hub.private_repos
    assert hub.collection_items == [("me/mine-123", REPO_ID)]
    uploaded = hub.get_files(REPO_ID, "run")
    assert {"args.yaml", "metrics.train.jsonl", "logs/train.log", "README.md"} <= uploaded.keys()
    assert not any(b"hf_only_for_tests" in content for content in uploaded.values())
    code = re.search(r"Load it with:\n  (.*)", capsys.readouterr().out)[1]
    model = eval(code, {"PeftModel": PeftModel, "AutoModelForCausalLM": AutoModelForCausalLM})
    expected = finetune.load(result.run_dir).logits([4, 5, 6])
    assert runs.compute_relative_error(model(torch.tensor([[4, 5, 6]])).logits[0], expected) < 1e-5


def test_empty_run_directory_resumes_from_the_branch(config, hub, tmp_path):
    uninterrupted = finetune.train(
        config | {"hub": {}}, run_dir=tmp_path / "uninterrupted", max_steps=8
    )
    shutil.rmtree(finetune.train(config, max_steps=6).run_dir)
    hub.get_files(REPO_ID, "run")["checkpoints/checkpoint_000006/training.json"] = b"corrupt"
    original_branches = dict(hub.repos[REPO_ID])
    for key, value in (("seed", 3), ("seq_len", 99), ("auto_resume", False), ("max_norm", 9)):
        with pytest.raises(UserError, match=f"holds another run: `?{key}.*hub.revision=run.2"):
            finetune.train(config | {key: value})
        assert not runs.list_saved_steps(config["run_dir"])
    assert hub.repos[REPO_ID] == original_branches
    runs.assert_same_run(finetune.train(config, max_steps=8), uninterrupted, tolerance=0)
    assert list_branch_steps(hub) == [2, 4, 6, 8]


def test_stalled_upload_protects_one_checkpoint_and_does_not_block_training(config, hub):
    hub.commits_allowed.clear()
    saved_steps = []

    def record_steps_and_unblock(trainer):
        trainer.checkpointer.wait()
        saved_steps.extend(runs.list_saved_steps(config["run_dir"]))
        hub.commits_allowed.set()

    with before_step(12, record_steps_and_unblock):
        finetune.train(config, max_steps=12, num_ckpt_keep=2, no_eval=True)
    assert len(saved_steps) <= 3 and saved_steps[-2:] == [8, 10]
    assert runs.list_saved_steps(config["run_dir"]) == [10, 12] == list_branch_steps(hub)[-2:]


def test_pending_uploads_are_an_error_and_the_next_command_uploads_them(config, hub, monkeypatch):
    monkeypatch.setattr(hub_upload, "_MAX_FINAL_ATTEMPTS", 1)
    outage = before_step(1, lambda _: setattr(hub, "error_status", 503))
    with outage, pytest.raises(UserError, match=r"step 4 is not on the Hub.*unreachable"):
        finetune.train(config)
    assert Path(config["run_dir"], "report.html").is_file()
    hub.error_status = None
    finetune.train(config)
    assert list_branch_steps(hub) == [2, 4]


def test_empty_run_directory_does_not_train_during_an_outage(config, hub):
    shutil.rmtree(finetune.train(config).run_dir)
    hub.error_status = 503
    with before_step(1, pytest.fail), pytest.raises(UserError, match="Nothing was trained"):
        finetune.train(config)


def test_run_with_local_checkpoints_resumes_during_an_outage(config, hub):
    finetune.train(config)
    hub.error_status = 503
    with before_step(5, lambda _: setattr(hub, "error_status", None)):
        finetune.train(config, max_steps=6)
    assert list_branch_steps(hub) == [2, 4, 6]


def test_restore_retries_during_a_short_outage(config, hub, monkeypatch, capsys):
    shutil.rmtree(finetune.train(config).run_dir)
    hub.error_status = 503
    fake_time = Mock(sleep=lambda _: setattr(hub, "error_status", None))
    monkeypatch.setattr(tenacity.nap, "time", fake_time)
    finetune.train(config, max_steps=5)
    assert "Fetched step 4" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["create_repo", "create_commit", "repo_info"])
def test_client_error_is_not_reported_or_retried_as_an_outage(
    method, config, hub, base, monkeypatch, capsys
):
    hub.add_commit("me/base", read_files(base))
    failure = Mock(side_effect=OverflowError("timeout is too large"))
    monkeypatch.setattr(huggingface_hub.HfApi, method, failure)
    with pytest.raises(UserError, match=r"client failed on this machine .OverflowError") as error:
        finetune.train(config, model_id_or_path="me/base", ckpt_freq=0)
    assert failure.call_count <= 3
    assert not re.search("network|unreachable", str(error.value) + capsys.readouterr().out)


def test_refused_connection_is_an_outage(config, hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match="the Hub is unreachable"):
        finetune.train(config)


@pytest.mark.parametrize("change", [{"optim.lr": 0.03}, {"max_steps": 6}, "data"], ids=str)
def test_experiments_with_the_same_name_resume_their_own_branches(change, config, hub, tmp_path):
    if change == "data":
        data = tiny.write_rows(tmp_path / "chats.jsonl", tiny.make_chats(24, seed=5))
        change = {"data.instruct_data": data}
    first = finetune.train(config, run_dir=tmp_path / "first/run")
    first_commit = hub.repos[REPO_ID]["run"]
    expected = finetune.train(config | {"hub": {}}, run_dir=tmp_path / "alone", **change)
    second = finetune.train(config, run_dir=tmp_path / "second/run", **change)
    runs.assert_same_run(second, expected, tolerance=0)
    assert (
        hub.repos[REPO_ID]["run"] == first_commit
        and list_branch_steps(hub, "run.2")[-1] == second.step
    )
    with before_step(1, pytest.fail):
        restored = finetune.train(config, run_dir=tmp_path / "new/run", **change)
        runs.assert_same_run(restored, expected, tolerance=0)
        restored = finetune.train(config, run_dir=tmp_path / "newer/run")
        runs.assert_same_run(restored, first, tolerance=0)


def test_stale_run_directory_fetches_newer_checkpoints(config, hub, tmp_path):
    stale = shutil.copytree(finetune.train(config).run_dir, tmp_path / "stale/run", symlinks=True)
    expected = finetune.train(config, max_steps=8)
    with pytest.raises(UserError, match=r"at step 8, and `optim.lr`"):
        finetune.train(config, run_dir=stale, max_steps=8, optim={"lr": 0.5})
    with before_step(5, pytest.fail):
        runs.assert_same_run(finetune.train(config, run_dir=stale, max_steps=8), expected, 0)


@pytest.mark.parametrize("private", [True, False])
def test_run_based_on_another_run_resumes_from_the_hub_alone(private, config, hub, tmp_path):
    local_config = config | {"hub": {}}
    parent = finetune.train(local_config, run_dir=tmp_path / "parent").run_dir
    teacher = finetune.train(local_config, run_dir=tmp_path / "teacher", seed=1).run_dir
    config |= {"model_id_or_path": parent, "knowledge_distillation.teacher_name_or_path": teacher}
    config["hub"]["private"] = private
    shutil.rmtree(finetune.train(config).run_dir)
    uploaded = {
        name.split("/")[3] for name in hub.get_files(REPO_ID, "run") if "dependencies" in name
    }
    assert len(uploaded) == (2 if private else 1)
    shutil.rmtree(parent)
    with before_step(1, pytest.fail):
        assert finetune.train(config, max_steps=5).step == 5


def test_unreachable_base_error_gives_a_working_command(
    config, hub, base, run_command, tmp_path, monkeypatch
):
    hub.add_commit("me/base", read_files(base))
    run_dir = finetune.train(config | {"model_id_or_path": "me/base", "hub": {}}).run_dir
    expected = run_command("generate", run_dir, "--prompt", "Hello").out
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="hf download me/base --revision") as error:
        finetune.load(run_dir)
    arguments = re.search("run: finetune (.*)", str(error.value))[1].replace("BASE", str(base))
    assert run_command(*arguments.split()).out == expected


def test_request_timeout_is_set_on_a_new_session(config):
    branch = HubBranch(load_config(config, {}).hub, "run")
    huggingface_hub.close_session()
    branch.fetch_listing()
    assert huggingface_hub.get_session().timeout.read == 120


def test_weights_download_overlaps_slow_data_preparation_but_follows_early_errors(
    config, hub, base, tmp_path, monkeypatch
):
    hub.add_commit("me/base", read_files(base))
    config |= {"model_id_or_path": "me/base", "hub": {}}
    invalid_data = tiny.write_rows(tmp_path / "invalid.jsonl", [{"messages": []}])
    monkeypatch.setattr(preflight, "_QUICK_DATA_SECONDS", 60)
    with pytest.raises(UserError, match="line 1"):
        finetune.train(config, data={"instruct_data": invalid_data})
    assert not list(tmp_path.glob("hub/**/*.safetensors"))
    download_started = threading.Event()
    original_fetch_weights = hub_client.fetch_weights
    original_dataset_class = preflight.Dataset

    def fetch_weights(*arguments):
        download_started.set()
        original_fetch_weights(*arguments)

    def build_dataset_slowly(*arguments):
        assert download_started.wait(30)
        return original_dataset_class(*arguments)

    monkeypatch.setattr(preflight, "_QUICK_DATA_SECONDS", 0)
    monkeypatch.setattr(hub_client, "fetch_weights", fetch_weights)
    monkeypatch.setattr(preflight, "Dataset", build_dataset_slowly)
    assert finetune.train(config).step == 4


def test_new_branch_does_not_inherit_the_run_on_main(config, hub, tmp_path):
    finetune.train(config, hub={"revision": "main"}, run_dir=tmp_path / "first", max_steps=6)
    finetune.train(config, seed=1)
    assert list_branch_steps(hub) == [2, 4] and list_branch_steps(hub, "main") == [2, 4, 6]


def test_public_repo_and_invalid_token_are_rejected_at_startup(config, hub):
    hub.add_commit(REPO_ID, {})
    with pytest.raises(UserError, match="is public"):
        finetune.train(config)
    hub.error_status = 401
    with pytest.raises(UserError, match="HF_TOKEN"):
        finetune.train(config)


def test_run_keeps_its_base_commit_when_the_repo_changes_or_is_deleted(config, hub, base, tmp_path):
    hub.add_commit("me/base", read_files(base))
    config |= {"model_id_or_path": "me/base", "hub": {}}
    expected = finetune.load(finetune.train(config).run_dir).logits([1, 2])
    hub.add_commit("me/base", read_files(tiny.save_model(tmp_path / "newer", "llama", seed=3)))
    assert torch.equal(finetune.load(config["run_dir"]).logits([1, 2]), expected)
    hub.error_status = 404
    assert finetune.train(config, max_steps=5).step == 5
    with pytest.raises(UserError, match="me/nothing is not a local path"):
        finetune.load("me/nothing")


def test_failed_upload_is_retried_before_the_next_save(config, hub):
    def fail_first_commit(path):
        if "/commit/" in path and not failed_paths:
            failed_paths.append(path)
            hub.error_status = 503
        else:
            hub.error_status = None

    def is_uploaded():
        return "run" in hub.repos[REPO_ID] and list_branch_steps(hub) == [2]

    failed_paths = []
    hub.on_request = fail_first_commit
    with before_step(3, lambda _: wait_until(is_uploaded, timeout=60)):
        finetune.train(config)
    assert failed_paths
    assert list_branch_steps(hub) == [2, 4]


def test_concurrent_runs_with_the_same_name_claim_different_branches(config, hub):
    """The second run claims the branch between the first run's listing and its first commit."""
    other_branch = HubBranch(load_config(config, {}).hub, "run")
    other_claims = []

    def claim_before_first_commit(path):
        if "/commit/" in path:
            hub.on_request = lambda _: None
            other_claims.append(other_branch.try_claim("other"))

    hub.on_request = claim_before_first_commit
    finetune.train(config)
    assert other_claims == [True]
    assert list(hub.get_files(REPO_ID, "run")) == ["run.json"]
    assert list_branch_steps(hub, "run.2") == [2, 4]


def test_copy_of_a_branch_is_never_cleared(config, hub, tmp_path):
    finetune.train(config)
    commit = hub.repos[REPO_ID]["backup"] = hub.repos[REPO_ID]["run"]
    with pytest.raises(UserError, match=r"backup .* holds another run"):
        finetune.train(config, run_dir=tmp_path / "new", hub={"revision": "backup"}, seed=1)
    assert hub.repos[REPO_ID]["backup"] == commit


def test_new_branch_does_not_inherit_files_of_another_program(config, hub):
    hub.add_commit(REPO_ID, {"checkpoints/last.pt": b"weights", "metrics.eval.jsonl": b"{}"})
    finetune.train(config, hub={"private": False}, no_eval=True)
    assert hub.repos[REPO_ID].keys() == {"main", "run"}
    assert "checkpoints/last.pt" not in hub.get_files(REPO_ID, "run")
    assert hub.get_files(REPO_ID, "run").get("metrics.eval.jsonl") != b"{}"


def test_diverged_copy_does_not_overwrite_the_branch(config, hub, tmp_path):
    stale = shutil.copytree(finetune.train(config).run_dir, tmp_path / "stale/run", symlinks=True)
    finetune.train(config, max_steps=6)
    commit = hub.repos[REPO_ID]["run"]
    config |= {"run_dir": stale, "max_steps": 8, "optim": {"schedule": "constant", "lr": 0.01}}
    finetune.train(config | {"hub": {}})
    with pytest.raises(UserError, match=r"step 6 from another copy.*`optim.lr`.*hub.revision"):
        finetune.train(config)
    assert hub.repos[REPO_ID]["run"] == commit
    finetune.train(config, hub={"revision": "fork"})
    assert list_branch_steps(hub, "fork")[-1] == 8


def test_changed_settings_upload_after_the_branch_head_was_pruned_locally(config, hub):
    finetune.train(config)
    config |= {"max_steps": 6, "num_ckpt_keep": 1, "keep_best": False, "max_norm": 9}
    finetune.train(config | {"hub": {}})
    finetune.train(config)
    assert list_branch_steps(hub) == [2, 4, 6]


def test_stale_copy_does_not_truncate_the_metrics_on_the_branch(config, hub, tmp_path):
    stale = shutil.copytree(finetune.train(config).run_dir, tmp_path / "stale/run", symlinks=True)
    expected = (finetune.train(config, max_steps=8).run_dir / "metrics.train.jsonl").read_bytes()
    hub.error_status = 503
    with before_step(5, lambda _: setattr(hub, "error_status", None)):
        finetune.train(config, run_dir=stale, max_steps=5)
    assert list_branch_steps(hub) == [2, 4, 5, 6, 8]
    assert hub.get_files(REPO_ID, "run")["metrics.train.jsonl"] == expected


def test_teachers_with_the_same_directory_name_are_different_experiments(
    config, hub, base, tmp_path
):
    teachers = {
        "a": shutil.copytree(base, tmp_path / "a/teacher"),
        "b": tiny.save_model(tmp_path / "b/teacher", "llama", seed=3),
    }
    for name, teacher in teachers.items():
        distillation = {"teacher_name_or_path": teacher}
        finetune.train(config, run_dir=tmp_path / name / "run", knowledge_distillation=distillation)
    assert list_branch_steps(hub) == list_branch_steps(hub, "run.2") == [2, 4]


def test_restore_ignores_an_interrupted_download_of_another_branch(config, hub):
    run_dir = finetune.train(config).run_dir
    shutil.rmtree(run_dir)
    other_probe = run_dir / ".download.unfinished/learning_dynamics/step_000002"
    other_probe.mkdir(parents=True)
    (other_probe / "metrics.json").write_text("{}")
    with before_step(1, pytest.fail):
        finetune.train(config)
    assert not (run_dir / "learning_dynamics").exists()
