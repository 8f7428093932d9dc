"""Run directories written by release 0.1.0. The files in `format_1_project` are never regenerated.

Each run was killed in step 5 of 6, under /project. `expected.json` has the uninterrupted results.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from finetune.engine.source_lookup import open_source
from tests.support import runs, tiny

PROJECT_DIRECTORY = Path(__file__).with_name("format_1_project")
EXPECTED_RESULTS = json.loads((PROJECT_DIRECTORY / "expected.json").read_text())
FINGERPRINTS = json.loads((PROJECT_DIRECTORY / "fingerprints.json").read_text())


@pytest.fixture
def moved_project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT_DIRECTORY, tmp_path / "moved", symlinks=True))


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_released_run_loads_and_resumes_in_a_moved_project(name, moved_project):
    expected = EXPECTED_RESULTS[name]
    logits = finetune.load(f"runs/{name}").logits([5, 6, 7])[-1, :8].tolist()
    assert logits == pytest.approx(expected["logits_at_step_3"], abs=1e-5)
    result = finetune.train(f"{name}.yaml")
    assert "from step 3" in (result.run_dir / "logs/train.log").read_text()
    assert runs.read_column(result.run_dir) == pytest.approx(expected["losses"], rel=1e-6)
    assert result.eval_loss == pytest.approx(expected["eval_loss"], rel=1e-6)


@pytest.mark.parametrize("variant", FINGERPRINTS)
def test_base_fingerprints_match_the_released_fingerprints(variant, tmp_path):
    weights_path = tiny.save_model(tmp_path / "base", variant) / "model.safetensors"
    weights = {}
    for name, weight in load_file(weights_path).items():
        values = (torch.arange(weight.numel()) * 37 + sum(name.encode())) % 251 / 256
        weights[name] = values.view(weight.shape)
    save_file(weights, weights_path)
    assert open_source(str(weights_path.parent)).fingerprint == FINGERPRINTS[variant]


def test_extending_a_released_run_keeps_the_checkpoint_that_its_child_needs(moved_project):
    finetune.train("parent.yaml", max_steps=9, num_ckpt_keep=1, keep_best=False)
    assert runs.list_saved_steps("runs/parent") == [3, 9]
    result = finetune.train("child.yaml")
    assert runs.read_column(result.run_dir) == pytest.approx(
        EXPECTED_RESULTS["child"]["losses"], rel=1e-6
    )
    expected = finetune.load(result.run_dir).logits([5, 6])
    finetune.train("parent.yaml", max_steps=12, num_ckpt_keep=1, keep_best=False)
    assert runs.list_saved_steps("runs/parent") == [12]
    assert torch.equal(finetune.load(result.run_dir).logits([5, 6]), expected)


def test_child_with_a_corrupt_newest_checkpoint_still_protects_its_base(moved_project):
    Path("runs/child/checkpoints/checkpoint_000004").mkdir()
    finetune.train("parent.yaml", max_steps=9, num_ckpt_keep=1, keep_best=False)
    assert runs.list_saved_steps("runs/parent") == [3, 9]


def test_args_file_of_a_moved_run_resumes_that_run(moved_project):
    result = finetune.train("runs/child/args.yaml")
    assert result.run_dir == Path("runs/child").resolve()
    assert runs.read_column(result.run_dir) == pytest.approx(
        EXPECTED_RESULTS["child"]["losses"], rel=1e-6
    )


def exclude_last_turns():
    """Add a flag that release 0.1.0 ignored, so the run's tokens are those it gave this file."""
    rows = [json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()]
    for row in rows:
        if len(row["messages"]) > 2:
            row["messages"][-1]["train"] = False
    tiny.write_rows(Path("chats.jsonl"), rows)
    return "chats.jsonl"


def split_into_directory():
    lines = Path("chats.jsonl").read_text().splitlines(keepends=True)
    Path("data").mkdir()
    Path("data/test.jsonl").write_text("".join(lines[:4]))
    Path("data/train.jsonl").write_text("".join(lines[4:]))
    return "data"


@pytest.mark.parametrize(
    ("write_data", "explanation"),
    [
        (exclude_last_turns, "honors flags that exclude"),
        (split_into_directory, r"this one skips test.jsonl \(test split\)"),
    ],
)
def test_misread_data_is_explained_and_the_remedy_keeps_the_weights(
    write_data, explanation, moved_project
):
    data = {"instruct_data": write_data()}
    with pytest.raises(finetune.UserError, match=f"release 0.1.0.*{explanation}") as error:
        finetune.train("parent.yaml", data=data)
    checkpoint = re.search("`init_from: (.*?)`", str(error.value))[1]
    result = finetune.train("parent.yaml", data=data, run_dir="new", init_from=checkpoint)
    initial_loss = runs.read_column(result.run_dir, "eval_loss", "eval")[0]
    assert initial_loss == pytest.approx(runs.read_column("runs/parent", "eval_loss", "eval")[-1])
