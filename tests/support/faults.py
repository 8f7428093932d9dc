"""Fault injection for training runs and their files."""

import os
import signal
from contextlib import contextmanager
from unittest.mock import patch

import finetune
from finetune.training.trainer import Trainer
from tests.support.ranks import run_on_ranks


@contextmanager
def before_step(target_step, action):
    """Call `action(trainer)` before the step `target_step` of any run in the block."""
    train_step = Trainer.train_step

    def run_action_and_step(trainer, step):
        if step == target_step:
            action(trainer)
        return train_step(trainer, step)

    with patch.object(Trainer, "train_step", run_action_and_step):
        yield


def train_until_killed(step, config, world_size=1, **overrides):
    """Train in forked ranks, and SIGKILL them before `step`, once pending saves have finished."""

    def kill_rank(trainer):
        trainer.checkpointer.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    with before_step(step, kill_rank):
        results = run_on_ranks(
            world_size, lambda: finetune.train(config, **overrides), allow_crash=True
        )
    assert results == [None] * world_size, results


def flip_bit(path):
    """Corrupt a file by flipping one bit near its end."""
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)
