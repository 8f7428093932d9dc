"""Resuming after crashes, signals, corruption and config changes."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

import finetune
from finetune import UserError
from tests.support import runs, tiny
from tests.support.faults import before_step, flip_bit, train_until_killed
from tests.support.ranks import run_on_ranks, train_on_ranks


@pytest.fixture
def config(config):
    """A run of almost three epochs."""
    return config | {"max_steps": 14, "ckpt_freq": 3, "eval_freq": 2}


def assert_runs_identical(actual, expected):
    """Assert that two runs have equal metrics, and bitwise equal weights and optimizer state."""
    runs.assert_same_run(actual, expected, tolerance=0)
    for split in ("train", "eval"):
        steps = runs.read_column(actual.run_dir, "step", split)
        assert steps == sorted(set(steps)) == runs.read_column(expected.run_dir, "step", split)
    for shard_path in (expected.checkpoint / "state").iterdir():
        assert (
            actual.checkpoint / "state" / shard_path.name
        ).read_bytes() == shard_path.read_bytes()


@pytest.mark.parametrize("seed", range(5))
def test_run_killed_twice_is_bitwise_identical_to_uninterrupted_run(seed, config, tmp_path):
    generator = random.Random(seed)
    world_size = 2 if seed < 2 else 1
    config["lora"] |= {"enable": seed % 3 != 1, "dropout": 0.2}
    config |= {"seed": seed, "dtype": generator.choice(["float32", "bfloat16"])}
    config["num_microbatches"] = 2 // world_size
    uninterrupted = train_on_ranks(world_size, config, run_dir=tmp_path / "uninterrupted")
    for step in (generator.randint(2, 6), generator.randint(8, 14)):
        train_until_killed(step, config, world_size)
    assert_runs_identical(train_on_ranks(world_size, config), uninterrupted)


@pytest.mark.parametrize(("world_size", "use_lora"), [(1, True), (3, True), (3, False)])
def test_resume_with_different_world_size(world_size, use_lora, config, tmp_path):
    config["lora"]["enable"] = use_lora
    config |= {"max_steps": 6, "num_microbatches": 1}
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted", num_microbatches=2)
    train_until_killed(5, config, 2)
    runs.assert_same_run(train_on_ranks(world_size, config, sharding="full"), uninterrupted)


CORRUPTIONS = {
    "flipped_bit": lambda path: flip_bit(path / "state/rank_00000.safetensors"),
    "truncated_file": lambda path: (path / "consolidated/lora.safetensors").write_bytes(b""),
    "missing_file": lambda path: (path / "training.json").unlink(),
    "missing_manifest": lambda path: (path / "manifest.json").unlink(),
    "missing_state": lambda path: shutil.rmtree(path / "state"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_is_renamed_and_skipped(corruption, config, tmp_path, capsys):
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted")
    train_until_killed(8, config)
    CORRUPTIONS[corruption](tmp_path / "run/checkpoints/checkpoint_000006")
    assert_runs_identical(finetune.train(config), uninterrupted)
    output = capsys.readouterr().out
    assert "from step 3" in output
    assert "renamed to damaged_checkpoint_000006" in output
    assert (tmp_path / "run/checkpoints/damaged_checkpoint_000006").is_dir()


def test_run_without_valid_checkpoint_does_not_restart(config, tmp_path):
    train_until_killed(8, config)
    for file in tmp_path.glob("run/checkpoints/checkpoint_*/training.json"):
        flip_bit(file)
    for _ in range(2):
        with pytest.raises(UserError, match=r"no checkpoint .* can be resumed"):
            finetune.train(config)
    assert runs.list_saved_steps(tmp_path / "run") == [3, 6]
    assert len(runs.read_metrics(tmp_path / "run")) == 7


def test_newer_format_version_is_not_treated_as_corruption(config, tmp_path):
    train_until_killed(8, config)
    file = tmp_path / "run/checkpoints/checkpoint_000006/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        finetune.train(config)


@pytest.mark.parametrize("symlinks", ["dropped", "followed"])
def test_copied_run_resumes_with_moved_model_and_data(symlinks, config, base, chats, tmp_path):
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted")
    train_until_killed(8, config)
    ignore = shutil.ignore_patterns("latest", "best") if symlinks == "dropped" else None
    config["run_dir"] = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=ignore)
    config["model_id_or_path"] = shutil.copytree(base, tmp_path / "base")
    config["data"]["instruct_data"] = shutil.copy(chats, tmp_path / "renamed.jsonl")
    resumed = finetune.train(config)
    assert_runs_identical(resumed, uninterrupted)
    assert (resumed.checkpoint.parent / "latest").resolve() == resumed.checkpoint


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"seed": 1}, "`seed` was 0 and is now 1"),
        ({"seq_len": 96}, "`seq_len` was 80"),
        ({"lora.rank": 8}, "`lora.rank`"),
        ({"lora.targets": "wq"}, "`lora.targets`"),
        ({"lora.enable": False}, "`lora.enable`"),
        ({"batch_size": 2}, "`batch_size`"),
        ({"data.instruct.shuffle": False}, "`data.instruct.shuffle`"),
        ({"data.eval_fraction": 0.2}, "`data.eval_fraction`"),
        ({"auto_resume": False}, "auto_resume"),
        ({"skip_steps": [2]}, "skip_steps"),
        ("data", "`data.instruct_data` yields different samples"),
        ("weights", "`model_id_or_path` has different weights"),
    ],
    ids=str,
)
def test_resume_rejects_changed_invariant(change, expected_message, config, base, tmp_path):
    data_path = tiny.write_rows(tmp_path / "chats.jsonl", tiny.make_chats(24))
    config["data"]["instruct_data"] = data_path
    config["model_id_or_path"] = shutil.copytree(base, tmp_path / "base")
    train_until_killed(5, config)
    if change == "data":
        tiny.write_rows(data_path, tiny.make_chats(24)[::-1])
    elif change == "weights":
        tiny.save_model(tmp_path / "base", "llama", seed=5)
    original_args = (tmp_path / "run/args.yaml").read_text()
    overrides = change if isinstance(change, dict) else {}
    with pytest.raises(UserError, match=expected_message):
        finetune.train(config, **overrides)
    assert (tmp_path / "run/args.yaml").read_text() == original_args


def test_other_config_changes_are_applied_and_logged(config, tmp_path):
    train_until_killed(5, config)
    finetune.train(
        config, optim={"lr": 0.5, "schedule": "constant"}, batch_size=2, num_microbatches=1
    )
    assert runs.read_column(tmp_path / "run", "lr")[3:] == [0.5] * 11
    assert "optim.lr: 0.003 -> 0.5" in (tmp_path / "run/logs/train.log").read_text()


def test_finished_run_is_reported_and_can_be_extended(config, capsys):
    first = finetune.train(config)
    assert finetune.train(first.run_dir / "args.yaml") == finetune.train(config) == first
    assert capsys.readouterr().out.count("already finished") == 2
    with pytest.raises(UserError, match=r"optim\.lr.* finished"):
        finetune.train(config, optim={"lr": 0.1})
    finetune.train(config, max_steps=16)
    assert runs.read_column(first.run_dir, "step") == list(range(1, 17))


def test_resume_from_copies_the_complete_state_to_a_new_run(config, tmp_path):
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted", num_ckpt_keep=None)
    forked = finetune.train(
        config, resume_from=uninterrupted.run_dir / "checkpoints/checkpoint_000006"
    )
    assert runs.read_column(forked.run_dir) == runs.read_column(uninterrupted.run_dir)[6:]
    actual = runs.load_saved_weights(forked.checkpoint)
    expected = runs.load_saved_weights(uninterrupted.checkpoint)
    assert runs.compute_relative_error(actual, expected) == 0


@pytest.mark.parametrize(
    ("source_uses_lora", "use_lora"), [(True, True), (True, False), (False, True)]
)
def test_init_from_starts_with_the_weights_of_another_run(
    source_uses_lora, use_lora, config, tmp_path
):
    source = finetune.train(config, run_dir=tmp_path / "first", lora={"enable": source_uses_lora})
    config |= {"init_from": source.run_dir, "lora": {"enable": use_lora, "rank": 4, "scaling": 3}}
    train_until_killed(5, config)
    result = finetune.train(config)
    first_record = runs.read_metrics(result.run_dir, "eval")[0]
    assert (first_record["step"], first_record["eval_loss"]) == (
        0,
        pytest.approx(source.eval_loss, rel=1e-5),
    )
    assert finetune.load(result.run_dir).logits([1, 2]).isfinite().all()


@pytest.mark.parametrize("world_size", [1, 2])
def test_signal_to_one_rank_saves_and_stops_all_ranks(world_size, config, tmp_path):
    config["lora"]["dropout"] = 0.1
    uninterrupted = train_on_ranks(world_size, config, run_dir=tmp_path / "uninterrupted")

    def interrupt_backward_pass(trainer):
        def register_signal_hook(module, inputs, output):
            output.register_hook(lambda _: os.kill(os.getpid(), signal.SIGTERM))

        trainer.signals._last_microbatch_time = 0  # Simulates slow microbatches.
        if trainer.distributed.rank == world_size - 1:
            trainer.parallel_model.model.blocks[-1].register_forward_hook(register_signal_hook)

    with before_step(5, interrupt_backward_pass):
        for message in run_on_ranks(world_size, lambda: finetune.train(config)):
            assert "Stopped by SIGTERM. Step 4 is saved" in message
    assert_runs_identical(train_on_ranks(world_size, config), uninterrupted)


def test_interrupted_evaluation_runs_on_resume(config, tmp_path, monkeypatch):
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted")

    def stop_after_update(trainer):
        original_step = trainer.optimizer.step

        def step_and_raise_signal(*arguments):
            original_step(*arguments)
            signal.raise_signal(signal.SIGINT)

        trainer.optimizer.step = step_and_raise_signal

    with before_step(14, stop_after_update), pytest.raises(finetune.Stopped):
        finetune.train(config)
    assert runs.read_column(config["run_dir"], "step", "eval")[-1] == 12
    assert_runs_identical(finetune.train(config), uninterrupted)


def test_concurrent_job_and_foreign_files_are_rejected(config, tmp_path):
    def start_second_job(trainer):
        trainer.checkpointer.wait()
        assert "another job is running" in run_on_ranks(1, lambda: finetune.train(config))[0]

    Path(config["run_dir"]).mkdir()
    foreign_file = tmp_path / "run/args.yaml"
    foreign_file.write_text("mine")
    with pytest.raises(UserError, match="not written by this trainer"):
        finetune.train(config)
    notes = foreign_file.rename(tmp_path / "run/notes.txt")
    with before_step(14, start_second_job):
        finetune.train(config)
    assert notes.read_text() == "mine"


def test_unresponsive_rank_ends_the_job(config):
    def stall_second_rank(trainer):
        if trainer.distributed.rank == 1:
            time.sleep(3)
            os._exit(0)

    with before_step(2, stall_second_rank):
        message, _ = run_on_ranks(
            2, lambda: finetune.train(config, dist_timeout=1.5), allow_crash=True
        )
    assert "silent for dist_timeout" in message and "Timed out" in message


def test_format_1_run_loads_and_resumes_with_expected_losses(tmp_path, monkeypatch):
    """Two ranks were killed in step 5. The fixture is never regenerated."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "old"))
    assert finetune.load("base", "run").logits([1, 2]).isfinite().all()
    result = finetune.train("config.yaml")
    expected = json.loads(Path("expected.json").read_text())
    assert "from step 3" in Path("run/logs/train.log").read_text()
    assert runs.read_column("run") == pytest.approx(expected["losses"], rel=1e-5)
    assert result.eval_loss == pytest.approx(expected["eval_loss"], rel=1e-5)
