"""`finetune sweep`: its trials, its stopping rule and its resumption."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import finetune
from finetune.core.config.sections import OptimArgs
from finetune.engine import model_builder
from finetune.training.sweep.elimination import LearningCurve, is_losing
from finetune.training.sweep.trials import plan_trials
from tests.support import runs, tiny
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.usefixtures("skip_run_report")


def test_trials_cover_the_grid_with_distinct_directories(config):
    trials = plan_trials(config, {"optim": {"lr": 1e-3}})
    assert [trial.args.optim.lr for trial in trials] == [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
    assert min(trials, key=lambda trial: trial.priority).overrides == {"optim.lr": 1e-3}
    grid = {"lora.rank": [4, 16], "data.system": ["../a b", "../a/b"]}
    trials = plan_trials(config | {"sweep": grid}, {})
    assert len({trial.name for trial in trials}) == 4
    assert {Path(trial.args.run_dir).parent for trial in trials} == {Path(config["run_dir"])}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sweep": {"lora.rank": [4, 0]}}, "`sweep` has an invalid value.*`lora.rank` cannot be"),
        ({"sweep": {"run_dir": ["a", "b"]}}, "cannot vary `run_dir`"),
        ({"data": {"eval_instruct_data": None}}, "data.eval_fraction=0.1"),
    ],
)
def test_an_invalid_sweep_fails_before_any_trial(config, overrides, message, tmp_path):
    with pytest.raises(finetune.UserError, match=message):
        finetune.sweep(config, **overrides)
    assert not (tmp_path / "run").exists()


def find_stop_step(losses, leader_losses):
    """Return the first of ten evaluations at which the rule stops a trial, or None."""

    def build_curve(values):
        records = [{"step": step, "eval_loss": loss} for step, loss in enumerate(values)]
        return LearningCurve.from_records(records, "eval_loss", OptimArgs(schedule="constant"), 10)

    leader = build_curve(leader_losses)
    return next((s for s in range(10) if is_losing(build_curve(losses[: s + 1]), leader)), None)


def test_the_rule_stops_losers_and_keeps_slow_starters():
    steps = np.arange(11)
    leader = 1 + 3 * 0.4**steps
    assert find_stop_step(2 + 2 * 0.3**steps, leader) == 3  # It converges to a higher loss.
    assert find_stop_step(4 + 0.5 * steps, leader) == 2
    assert find_stop_step(4 - 0.01 * steps**2, leader) == 5
    assert find_stop_step(4 - 0.32 * steps, leader) is None  # It leads only at the last step.
    assert find_stop_step(0.8 + 3.2 / (1 + np.exp(1.5 * (steps - 5))), leader) is None
    assert find_stop_step(leader - 0.01, leader) is None


def test_trials_equal_separate_runs_and_load_the_base_once(
    config, config_file, run_command, monkeypatch, tmp_path
):
    read_frozen_weight, reads = model_builder._read_frozen_weight, []
    monkeypatch.setattr(
        model_builder, "_read_frozen_weight", lambda *a: reads.append(a) or read_frozen_weight(*a)
    )
    grid = "sweep={lora.rank: [4, 2], quantize: [none, nf4]}"
    output = run_command("sweep", config_file, grid, "max_steps=2").out
    sweep_read_count = len(reads)
    assert output.count("Loading the base model again, because quantize changed") == 1
    record = json.loads((tmp_path / "run/sweep.json").read_text())
    assert record["best"] == min(record["trials"], key=lambda trial: trial["score"])["run_dir"]
    assert "rank-2_quantize-nf4" in (tmp_path / "run/comparison.html").read_text()
    # These ran second, on the weights that a trial of another rank had loaded.
    for index, trial in enumerate(record["trials"][:2]):
        assert trial["overrides"] == {"lora.rank": 4, "quantize": ["none", "nf4"][index]}
        overrides = trial["overrides"] | {"run_dir": tmp_path / str(index), "max_steps": 2}
        alone = finetune.train(config, **overrides)
        assert trial["score"] == alone.eval_loss
        actual = runs.load_saved_weights(f"{trial['run_dir']}/checkpoints/latest")
        assert runs.compute_relative_error(actual, runs.load_saved_weights(alone.checkpoint)) == 0
    assert len(reads) == 2 * sweep_read_count


def test_a_killed_sweep_resumes_on_two_ranks_with_losing_trials(config, tmp_path):
    rows = tiny.make_chats(8)
    config |= {"max_steps": 6, "eval_freq": 1, "ckpt_freq": 2, "num_microbatches": 1}
    config |= {"sweep": {"optim.lr": [1e-6, 1e30, 0.01]}}

    class Killer(finetune.Callback):
        def on_save(self, event):
            if event.run_dir.name == "lr-1e-06":
                os.kill(os.getpid(), signal.SIGKILL)

    def run_sweep(**arguments):
        return finetune.sweep(config, train_data=rows, eval_data=rows[:3], **arguments)

    killed = run_on_ranks(2, lambda: run_sweep(callbacks=[Killer()]), allow_crash=True)
    assert killed == [None, None]
    winner_metrics = runs.read_metrics(tmp_path / "run/lr-0.01")
    result, other_result = run_on_ranks(2, run_sweep)
    assert result == other_result
    assert [trial.status for trial in result.trials] == ["stopped", "diverged", "finished"]
    assert result.best == tmp_path / "run/lr-0.01"
    assert runs.read_metrics(result.best) == winner_metrics
    assert runs.list_saved_steps(result.trials[0].run_dir)[-1] < 6

    with pytest.raises(finetune.UserError, match=r"`max_norm` was 1\.0 and is now 2\.0"):
        run_sweep(max_norm=2)
    rows[-1] = rows[0]
    with pytest.raises(finetune.UserError, match="train_data has other rows"):
        run_sweep()
