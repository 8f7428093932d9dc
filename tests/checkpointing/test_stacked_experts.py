"""Checkpoints store one tensor per expert, however the stacked parameters were sharded.

Release 0.1.0 wrote `format_1_experts` on two ranks, and it is never regenerated. Its base has three
experts, so a shard ends inside one, and all but two of their projections are pruned.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import finetune
from finetune.checkpointing.state import StoredOptimizerState
from tests.support import runs
from tests.support.ranks import train_on_ranks

PROJECT_DIRECTORY = Path(__file__).with_name("format_1_experts")
RELEASED_CHECKPOINT = Path("runs/pruned_full_2/checkpoints/checkpoint_000003")


def read_state(checkpoint, kind):
    tensors = StoredOptimizerState(checkpoint).get_unsharded(kind)
    return {name: tensor.read().float() for name, tensor in tensors.items()}


def test_released_run_resumes_on_two_ranks_and_then_on_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT_DIRECTORY, tmp_path / "moved"))
    expected_losses = json.loads(Path("expected.json").read_text())["losses"][3:]
    options = {"resume_from": RELEASED_CHECKPOINT, "run_dir": "two_ranks", "ckpt_freq": 1}
    resumed = train_on_ranks(2, "pruned_full.yaml", **options)
    assert runs.read_column(resumed.run_dir) == pytest.approx(expected_losses, rel=1e-6)

    checkpoint = resumed.checkpoint.with_name("checkpoint_000004")
    resumed = finetune.train("pruned_full.yaml", resume_from=checkpoint, num_microbatches=2)
    assert runs.read_column(resumed.run_dir) == pytest.approx(expected_losses[1:], rel=1e-6)
    for kind in ("weights", "masks", "exp_avg", "exp_avg_sq"):
        actual, released = read_state(checkpoint, kind), read_state(RELEASED_CHECKPOINT, kind)
        assert {name: tensor.shape for name, tensor in actual.items()} == {
            name: tensor.shape for name, tensor in released.items()
        }
    trained = runs.load_saved_weights(resumed.checkpoint)
    for name, weight in load_file("models/pruned/model.safetensors").items():
        assert torch.equal(trained[name] == 0, weight == 0), name
