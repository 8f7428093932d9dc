"""Retention never deletes a user's files, or files that other runs and exports need."""

import json
import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import finetune
from finetune import UserError
from finetune.core import atomic
from finetune.evaluation.evaluator import Evaluator
from tests.support import runs, tiny
from tests.support.faults import before_step, flip_bit

TOKENS = [3, 4, 5]


def list_files(directory):
    return {path for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def config(config):
    return config | {"ckpt_freq": 1, "optim": {"lr": 0.01, "schedule": "constant"}}


@pytest.fixture
def best_at_step_2(monkeypatch):
    losses = iter([9, 5, 1, *[4] * 20])
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: {"eval_loss": next(losses)})


@pytest.mark.parametrize("seed", range(4))
def test_every_run_generates_and_resumes_after_random_commands(seed, config, run_command, tmp_path):
    generator = random.Random(seed)
    config |= {"num_ckpt_keep": 1, "keep_best": False, "max_steps": 1}
    configs = []
    expected_logits = {}

    def train_and_record(run_config):
        run_dir = finetune.train(run_config).run_dir
        expected_logits[run_dir] = finetune.load(run_dir).logits(TOKENS)

    def start_run(**changes):
        name = f"run{len(configs)}"
        lora = {"enable": generator.random() < 0.7, "rank": 2}
        configs.append(config | {"run_dir": tmp_path / name / "run", "lora": lora} | changes)
        train_and_record(configs[-1])

    start_run()
    actions = ["train", "extend", "extend", "rerun", "export", "base", "base", "teacher", "random"]
    for index, action in enumerate(generator.sample(actions, len(actions))):
        selected_config = generator.choice(configs)
        source = generator.choice(
            [selected_config["run_dir"], selected_config["run_dir"] / "checkpoints/latest"]
        )
        if action == "train":
            start_run(seed=index)
        elif action == "extend":
            selected_config["max_steps"] += 2
            train_and_record(selected_config)
        elif action == "rerun":
            original_files = list_files(selected_config["run_dir"])
            finetune.train(selected_config, no_eval=True, num_state_keep=1)
            assert original_files <= list_files(selected_config["run_dir"])
        elif action == "export":
            output = tmp_path / f"export{index}"
            export_format = "peft" if selected_config["lora"]["enable"] else "hf"
            run_command("export", source, output, "--format", export_format)
            expected_logits[output] = expected_logits[selected_config["run_dir"]]
        elif action == "teacher":
            start_run(knowledge_distillation={"teacher_name_or_path": source})
        elif action == "base":
            start_run(model_id_or_path=source)
        else:
            start_run(model_id_or_path=source, random_init=True)
        for path, expected in expected_logits.items():
            actual = finetune.load(path).logits(TOKENS)
            assert runs.compute_relative_error(actual, expected) < 1e-5, action
        for run_config in configs:
            assert finetune.train(run_config).step == run_config["max_steps"]
    for run_config in configs:
        with before_step(1, pytest.fail):
            result = finetune.train(run_config, max_steps=run_config["max_steps"] + 1)
        assert isinstance(finetune.load(result.run_dir).generate("rope", max_tokens=2), str)


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("parent_uses_lora", [True, False])
def test_checkpoint_includes_its_base_and_teacher_runs(
    parent_uses_lora, hard_links, config, tmp_path, monkeypatch
):
    parent = finetune.train(config, run_dir=tmp_path / "a", lora={"enable": parent_uses_lora})
    teacher = finetune.train(config, run_dir=tmp_path / "b", seed=1)
    config |= {"model_id_or_path": parent.run_dir, "num_ckpt_keep": None}
    config["knowledge_distillation"] = {"teacher_name_or_path": teacher.run_dir}
    expected = finetune.train(config, run_dir=tmp_path / "uninterrupted", max_steps=6)
    if not hard_links:
        monkeypatch.setattr("os.link", Mock(side_effect=OSError("cross-device link")))

    def delete_source_runs(_):
        shutil.rmtree(parent.run_dir)
        shutil.rmtree(teacher.run_dir)

    with before_step(1, delete_source_runs):
        checkpoint = finetune.train(config).checkpoint
    checkpoint_copy = shutil.copytree(checkpoint, tmp_path / "alone")
    assert torch.equal(
        finetune.load(checkpoint_copy).logits(TOKENS), finetune.load(checkpoint).logits(TOKENS)
    )
    runs.assert_same_run(finetune.train(config, max_steps=6), expected, tolerance=0)


@pytest.mark.parametrize("change", [{}, {"no_eval": True}, {"num_state_keep": 1}], ids=str)
def test_command_that_saves_nothing_deletes_nothing(change, config, best_at_step_2):
    run_dir = finetune.train(config, max_steps=6, num_ckpt_keep=None).run_dir
    original_files = list_files(run_dir)
    finetune.train(config, max_steps=6, **change)
    assert list_files(run_dir) == original_files
    assert (run_dir / "checkpoints/best").resolve().name == "checkpoint_000002"


@pytest.mark.parametrize("change", [{"no_eval": True}, {"eval_max_samples": 2}], ids=str)
def test_best_checkpoint_is_kept_after_evaluation_changes(change, config, best_at_step_2):
    run_dir = finetune.train(config, num_ckpt_keep=1).run_dir
    for step_count in (6, 7):
        finetune.train(config, num_ckpt_keep=1, max_steps=step_count, **change)
    assert 2 in runs.list_saved_steps(run_dir)
    log = (run_dir / "logs/train.log").read_text()
    for step in set(range(1, 8)) - set(runs.list_saved_steps(run_dir)):
        assert f"deleted checkpoints/checkpoint_{step:06d}: num_ckpt_keep=1" in log


@pytest.mark.parametrize("policy", [{"num_ckpt_keep": 1}, {"num_state_keep": 1}], ids=str)
def test_files_added_to_a_checkpoint_are_never_deleted(policy, config, run_command):
    config |= {"no_eval": True, "num_ckpt_keep": None}
    checkpoint = finetune.train(config, max_steps=1).checkpoint
    run_command("export", checkpoint, checkpoint / "merged", "--format=hf")
    for name in ("notes.txt", "peft/README.md", "state/rank_00001.safetensors"):
        (checkpoint / name).write_text("mine")
    added_files = list_files(checkpoint / "merged") | {
        checkpoint / "notes.txt",
        checkpoint / "peft/README.md",
    }
    run_dir = finetune.train(config, max_steps=3, **policy).run_dir
    assert added_files | {checkpoint / "state/rank_00001.safetensors"} <= list_files(checkpoint)
    assert not (checkpoint / "state/rank_00000.safetensors").exists()
    entries = json.loads(run_command("checkpoints", run_dir, "--json").out)
    assert [entry["step"] for entry in entries if entry["resumable"]] == [3]
    assert finetune.train(config, max_steps=4, num_ckpt_keep=1).step == 4
    assert added_files <= list_files(checkpoint) and not (checkpoint / "manifest.json").exists()


def test_interrupted_deletion_with_added_files_is_completed(config, monkeypatch):
    config |= {"no_eval": True, "num_ckpt_keep": 1}
    checkpoint = finetune.train(config, max_steps=1).checkpoint
    (checkpoint / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "finish_removal", lambda _: None)
        finetune.train(config, max_steps=2)
    finetune.train(config, max_steps=2)
    assert {path.name for path in checkpoint.iterdir()} == {"notes.txt", ".pruned"}


def test_checkpoint_with_corrupt_manifest_is_kept(config):
    config |= {"no_eval": True}
    run_dir = finetune.train(config, max_steps=2).run_dir
    flip_bit(run_dir / "checkpoints/checkpoint_000001/manifest.json")
    finetune.train(config, num_ckpt_keep=1)
    assert runs.list_saved_steps(run_dir) == [1, 4]


@pytest.mark.parametrize("key", ["resume_from", "init_from"])
def test_ignored_starting_checkpoint_is_rejected(key, config, tmp_path):
    run_dir = finetune.train(config).run_dir
    other_run_dir = finetune.train(config, run_dir=tmp_path / "other").run_dir
    for start in (run_dir / "checkpoints/checkpoint_000002", other_run_dir):
        with pytest.raises(UserError, match=f"{key}=.* would be ignored"):
            finetune.train(config, max_steps=9, **{key: start})
    assert runs.list_saved_steps(run_dir)[-3:] == [2, 3, 4]
    fork_config = config | {"run_dir": tmp_path / "fork", key: other_run_dir}
    assert [finetune.train(fork_config, max_steps=steps).step for steps in (5, 6)] == [5, 6]


def test_export_loads_after_its_project_is_moved(config, base, run_command, tmp_path):
    project = tmp_path / "project"
    config |= {"model_id_or_path": shutil.copytree(base, project / "base")}
    run_dir = finetune.train(config, run_dir=project / "run").run_dir
    run_command("export", run_dir, project / "adapter", "--format=peft")
    expected = finetune.load(run_dir).logits(TOKENS)
    moved = project.rename(tmp_path / "moved")
    tiny.save_model(project / "base", "llama", seed=9)
    for name in ("run", "adapter"):
        actual = finetune.load(moved / name).logits(TOKENS)
        assert runs.compute_relative_error(actual, expected) < 1e-6
