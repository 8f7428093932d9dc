"""Saving checkpoints: atomicity, failures, triggers and the retention policy."""

import errno
import os
import shutil
import sys
import threading
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

import finetune
from finetune import UserError
from finetune.checkpointing import checkpointer
from finetune.cli import commands
from finetune.core.manifest import Manifest
from finetune.evaluation.evaluator import Evaluator
from tests.support import runs
from tests.support.faults import before_step, train_until_killed
from tests.support.ranks import run_on_ranks

FILE_SYSTEM_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "fsync")


def inject_fault(operation_index, directory, fault):
    """Call `fault` at one file system change by a background thread of this process.

    Returns an event that is set once `fault` has been called.
    """
    operation_counter = count()
    was_injected = threading.Event()
    original_fsync = os.fsync

    def handle_audit_event(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = event in FILE_SYSTEM_EVENTS or (
            is_write and str(directory) in str(arguments[0])
        )
        is_background = threading.current_thread() is not threading.main_thread()
        if is_change and is_background and next(operation_counter) == operation_index:
            was_injected.set()
            fault()

    def fsync_with_audit(descriptor):
        sys.audit("fsync")
        original_fsync(descriptor)

    os.fsync = fsync_with_audit
    sys.addaudithook(handle_audit_event)
    return was_injected


def kill_process():
    os._exit(9)


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("fault", [kill_process, raise_disk_full])
def test_fault_at_any_operation_of_a_save_loses_no_checkpoint(fault, config, tmp_path):
    config |= {"max_steps": 3, "ckpt_freq": 1, "num_ckpt_keep": 1, "no_eval": True}
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted")
    expected = runs.load_saved_weights(uninterrupted.checkpoint)
    train_until_killed(3, config, run_dir=tmp_path / "start")
    run_dir = tmp_path / "run"

    def train_with_fault(operation_index):
        was_injected = inject_fault(operation_index, run_dir / "checkpoints", fault)
        finetune.train(config)
        return was_injected.is_set()

    observed_steps = set()
    for operation_index in count():
        shutil.rmtree(run_dir, ignore_errors=True)
        shutil.copytree(tmp_path / "start", run_dir, symlinks=True)
        (outcome,) = run_on_ranks(1, partial(train_with_fault, operation_index), allow_crash=True)
        if outcome is False:
            break
        assert outcome in (None, True) or "No space left" in outcome
        steps = runs.list_saved_steps(run_dir)
        observed_steps.add(tuple(steps))
        for step in steps:
            checkpoint = run_dir / f"checkpoints/checkpoint_{step:06d}"
            Manifest.read(checkpoint).verify(checkpoint)
        actual = runs.load_saved_weights(finetune.train(config).checkpoint)
        assert runs.compute_relative_error(actual, expected) == 0
        assert runs.read_column(run_dir, "step") == [1, 2, 3]
        assert not list(run_dir.glob("checkpoints/.*"))
    assert operation_index > 30
    assert observed_steps == {(2,), (2, 3), (3,)}


def test_failed_save_on_one_rank_stops_all_ranks(config, monkeypatch):
    def inject_write_failure(trainer):
        trainer.checkpointer.wait()
        if trainer.distributed.rank == 1:
            monkeypatch.setattr(checkpointer, "write_tensors", lambda *_: raise_disk_full())

    config |= {"max_steps": 500, "ckpt_freq": 10, "num_ckpt_keep": 1, "no_eval": True}
    with before_step(11, inject_write_failure):
        for message in run_on_ranks(2, lambda: finetune.train(config)):
            assert "checkpoint_000020 failed: No space left" in message
    assert runs.list_saved_steps(config["run_dir"]) == [10]
    assert len(runs.read_metrics(config["run_dir"])) < 30


def test_insufficient_disk_space_is_rejected_before_the_first_step(config, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with before_step(1, pytest.fail), pytest.raises(UserError, match=r"need .* free"):
        finetune.train(config)


def test_background_save_is_unaffected_by_later_steps(config, tmp_path, monkeypatch):
    config |= {"ckpt_freq": 3, "max_steps": 6, "optim": {"schedule": "constant", "lr": 0.01}}
    expected = finetune.train(config, run_dir=tmp_path / "short", max_steps=3).checkpoint
    may_write = threading.Event()
    original_write_tensors = checkpointer.write_tensors

    def write_tensors_after_delay(*arguments):
        assert may_write.wait(60)
        original_write_tensors(*arguments)

    monkeypatch.setattr(checkpointer, "write_tensors", write_tensors_after_delay)
    with before_step(6, lambda _: may_write.set()):
        actual = finetune.train(config).checkpoint.with_name(expected.name)
    weights = map(runs.load_saved_weights, (actual, expected))
    assert runs.compute_relative_error(*weights) == 0


@pytest.mark.parametrize(
    ("overrides", "expected_steps", "expected_state_steps"),
    [
        ({}, [2, 4, 5, 6], [2, 4, 5, 6]),
        ({"keep_best": False, "num_ckpt_keep": 2}, [5, 6], [5, 6]),
        ({"num_ckpt_keep": None, "num_state_keep": 2}, [1, 2, 3, 4, 5, 6], [5, 6]),
        ({"num_ckpt_keep": 1, "num_state_keep": 0}, [2, 6], []),
        ({"ckpt_freq": None, "num_microbatches": 4, "max_steps": 7}, [3, 6, 7], [3, 6, 7]),
        ({"no_ckpt": True}, [], []),
    ],
    ids=str,
)
def test_retention_policy_keeps_expected_checkpoints(
    overrides, expected_steps, expected_state_steps, config, tmp_path, monkeypatch
):
    losses = iter([9, 5, 1, 4, 3, 2, 6])
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: {"eval_loss": next(losses)})
    finetune.train(config | {"max_steps": 6, "ckpt_freq": 1} | overrides)
    state_directories = tmp_path.glob("run/checkpoints/checkpoint_*/state")
    assert runs.list_saved_steps(tmp_path / "run") == expected_steps
    assert (
        sorted(int(state.parent.name[-6:]) for state in state_directories) == expected_state_steps
    )
    assert 2 not in expected_steps or (tmp_path / "run/checkpoints/best").resolve().name.endswith(
        "02"
    )


def test_resume_rejects_checkpoint_without_optimizer_state(config):
    finetune.train(config, num_state_keep=0)
    with pytest.raises(UserError, match=r"weights only.*init_from"):
        finetune.train(config, max_steps=9)


def test_save_is_triggered_by_interval_and_by_request(config, tmp_path):
    result = finetune.train(config, run_dir=tmp_path / "timed", ckpt_minutes=1e-9, num_ckpt_keep=9)
    assert runs.list_saved_steps(result.run_dir) == [1, 2, 3, 4]
    with before_step(2, lambda _: commands.save(config["run_dir"])):
        assert runs.list_saved_steps(finetune.train(config).run_dir) == [2, 4]
    with pytest.raises(UserError, match="no job is running"):
        commands.save(config["run_dir"])
