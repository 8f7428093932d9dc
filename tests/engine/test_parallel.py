"""Training in float16, with CPU offloading, and on several nodes."""

import json
import os

import pytest

import finetune
from finetune.training import rank_checks
from tests.support import runs
from tests.support.faults import before_step, train_until_killed
from tests.support.ranks import run_on_ranks, train_on_ranks


def test_float16_lowers_loss_scale_without_skipping_steps(config, tmp_path):
    expected = finetune.train(config, run_dir=tmp_path / "float32")
    with before_step(2, lambda trainer: setattr(trainer.state, "loss_scale", 2.0**24)):
        actual = train_on_ranks(2, config, dtype="float16", num_microbatches=1)
    runs.assert_same_run(actual, expected, tolerance=0.03)
    state = json.loads((actual.checkpoint / "training.json").read_text())
    assert 2**10 < state["loss_scale"] < 2**24


@pytest.mark.parametrize(("world_size", "lora"), [(1, True), (2, False)])
def test_cpu_offload_does_not_change_results(world_size, lora, config, tmp_path):
    config["lora"]["enable"] = lora
    expected = finetune.train(config, run_dir=tmp_path / "reference")
    overrides = {"cpu_offload": True, "num_microbatches": 2 // world_size}
    results = run_on_ranks(world_size, lambda: finetune.train(config, **overrides))
    runs.assert_same_run(results[0], expected)


@pytest.mark.parametrize("lora", [True, False])
def test_two_node_run_resumed_on_one_rank_matches_single_rank(lora, config, tmp_path, monkeypatch):
    config |= {"ckpt_freq": 2, "num_microbatches": 4}
    config["lora"]["enable"] = lora
    expected = finetune.train(config, run_dir=tmp_path / "reference")
    with monkeypatch.context() as patches:
        patches.setenv("LOCAL_WORLD_SIZE", "2")
        train_until_killed(4, config, 4, sharding="hybrid", num_microbatches=1)
    assert len(list(tmp_path.glob("run/checkpoints/checkpoint_000002/state/*"))) == 2
    runs.assert_same_run(finetune.train(config), expected)


def test_unshared_run_dir_is_rejected_at_startup(config, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setattr(rank_checks, "_VISIBILITY_TIMEOUT_SECONDS", 0.1)
    errors = run_on_ranks(2, lambda: finetune.train(config, run_dir=tmp_path / os.environ["RANK"]))
    for error in errors:
        assert "is not shared: rank 1" in error
