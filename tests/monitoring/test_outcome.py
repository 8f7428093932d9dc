"""The outcome of a run, and the confidence interval of a change in score."""

import json
from pathlib import Path

import numpy as np
import pytest

from finetune.core.run_directory import RunDirectory
from finetune.monitoring.report import format_outcome, write_report
from finetune.monitoring.report.history import RunHistory
from finetune.monitoring.report.outcome import decide_outcome
from finetune.monitoring.report.scores import compute_paired_interval
from tests.monitoring.fake_runs import (
    extract_visible_text,
    make_predictions,
    make_scored_predictions,
    write_fake_run,
)
from tests.support import tiny
from tests.support.runs import read_metrics

CONVERGED = [4, 0.3, 0.11, 0.1, 0.1, 0.1]
# Linear in the cumulative learning rate of a cosine schedule, so flat over the last steps.
STILL_FALLING = [4, 3.23, 2.59, 2.19, 2.03, 2]
OVERFITTED = [4, 1, 0.8, 1.1, 1.3, 1.4]
FALLING = np.linspace(4, 0.1, 50).tolist()
FLAT = [4.0] * 50
RISING = [4.0, *np.linspace(0.5, 2, 49).tolist()]
BASE = "the base model"


def get_outcome(run_dir):
    return decide_outcome(RunHistory("run", run_dir))


@pytest.mark.parametrize(
    ("train_losses", "eval_losses", "correct_counts", "status", "title"),
    [
        (FALLING, CONVERGED, (2, 38), "good", f"Better than {BASE}"),
        (FALLING, STILL_FALLING, (2, 38), "good", f"Better than {BASE}"),
        (FALLING, STILL_FALLING, (2, 28), "warning", f"Better than {BASE}, but undertrained"),
        (FALLING, STILL_FALLING, (0, 0), "bad", f"No better than {BASE}, and undertrained"),
        (FALLING, CONVERGED, (0, 10), "warning", f"Better than {BASE}, but undertrained"),
        (FALLING, CONVERGED, (0, 15), "warning", f"Better than {BASE}, but most answers are wrong"),
        (FALLING, OVERFITTED, (2, 30), "warning", f"Better than {BASE}, but overfitted"),
        (RISING, OVERFITTED, (2, 30), "warning", f"Better than {BASE}, but unstable"),
        (FALLING, [1, 2], (2, 30), "warning", f"Better than {BASE}"),
        (FALLING, CONVERGED, (30, 32), "bad", f"No better than {BASE}"),
        (FALLING, CONVERGED, (30, 15), "bad", f"Worse than {BASE}"),
        (FALLING, CONVERGED, (), "inconclusive", f"Lower eval loss than {BASE}"),
        (FALLING, [4, 0.01, 0.001, 0.002], (), "inconclusive", f"Lower eval loss than {BASE}"),
        (FALLING, STILL_FALLING, (), "warning", f"Lower eval loss than {BASE}, but undertrained"),
        (FALLING, [4, 2], (), "warning", f"Lower eval loss than {BASE}, but undertrained"),
        (FALLING, [11, 1.3, 0.07, 0.02, 0, 0], (), "inconclusive", f"Lower eval loss than {BASE}"),
        (FLAT, [4, 3.99], (), "bad", f"No better than {BASE}, and undertrained"),
        (FALLING, [4, 5], (), "bad", f"Worse than {BASE}"),
        (FALLING, [4, 1, float("nan")], (), "bad", "Diverged"),
        (FALLING, [4], (2,), "inconclusive", "Too few evaluations to judge"),
        (FALLING, [], (), "inconclusive", "No evaluations to judge by"),
        ([], [], (), "inconclusive", "No evaluations to judge by"),
    ],
)
def test_outcome_follows_the_evidence(
    tmp_path, train_losses, eval_losses, correct_counts, status, title
):
    predictions = [make_scored_predictions(count) for count in correct_counts]
    run_dir = write_fake_run(tmp_path / "run", train_losses, eval_losses, predictions)
    outcome = get_outcome(run_dir)
    assert (outcome.status, outcome.title) == (status, title)
    terminal_text = format_outcome(run_dir)
    page_text = extract_visible_text(write_report([run_dir]).read_text())
    for sentence in (title, *outcome.findings):
        assert sentence in terminal_text
        assert sentence in page_text


def test_few_answers_and_few_evaluations_are_not_judged(tmp_path):
    predictions = [make_scored_predictions(0, 6), make_scored_predictions(6, 6)]
    few_answers = write_fake_run(tmp_path / "answers", FALLING, CONVERGED, predictions)
    assert get_outcome(few_answers).title == "Too few answers to judge"
    # After the first epoch, a falling training loss may be memorization.
    few_evaluations = write_fake_run(tmp_path / "evaluations", FALLING, [4, 2], epochs=5)
    text = format_outcome(few_evaluations)
    assert text.startswith(f"Lower eval loss than {BASE}.")
    assert "too few evaluations" in text


def test_unchanged_token_overlap_does_not_override_a_lower_eval_loss(tmp_path):
    run_dir = write_fake_run(tmp_path / "run", FALLING, CONVERGED)
    records = [
        record | {"metrics": {"f1": 0.3}, "answer_count": 40}
        for record in read_metrics(run_dir.path, "eval")
    ]
    tiny.write_rows(run_dir.get_metrics_path("eval"), records)
    outcome = get_outcome(run_dir)
    assert (outcome.status, outcome.title) == ("inconclusive", f"Lower eval loss than {BASE}")


def test_losses_on_replaced_eval_data_are_not_compared(tmp_path):
    run_dir = write_fake_run(tmp_path / "run", FALLING, [4, 3])
    with run_dir.get_metrics_path("eval").open("a") as file:
        file.write(json.dumps({"step": 60, "eval_loss": 0.1, "target_tokens": 7}) + "\n")
    assert get_outcome(run_dir).title == "Too few evaluations to judge"


def test_best_checkpoint_that_is_worse_than_the_start_is_reported(tmp_path):
    run_dir = write_fake_run(tmp_path / "run", FALLING, [1, 2, 3])
    run_dir.get_checkpoint_path(25).mkdir(parents=True)
    (run_dir.checkpoints_directory / "best").symlink_to(run_dir.get_checkpoint_path(25))
    expected = "Step 25 (eval loss 2.0000) is the best saved checkpoint by eval_loss, but is worse"
    assert expected in format_outcome(run_dir)


def test_pairing_detects_a_gain_that_unpaired_scores_do_not(tmp_path):
    predictions = [make_scored_predictions(100, 200), make_scored_predictions(112, 200)]
    run_dir = write_fake_run(tmp_path / "run", FALLING, CONVERGED, predictions)
    # Bonett and Price's interval for 12 and 0 discordant pairs among 200.
    gain, loss = 13 / 202, 1 / 202
    margin = 1.96 * np.sqrt((gain + loss - (gain - loss) ** 2) / 202)
    expected = (gain - loss - margin, gain - loss + margin)
    assert get_outcome(run_dir).changes[0].interval == pytest.approx(expected, abs=1e-5)
    assert get_outcome(run_dir).status == "good"
    run_dir.get_predictions_path(0).unlink()
    assert format_outcome(run_dir).startswith("No better than")
    assert "unpaired" in format_outcome(run_dir)


@pytest.mark.parametrize("count", [10, 32, 300])
def test_paired_interval_covers_the_true_change(count):
    samples = np.random.RandomState(0).choice([-1.0, 0, 1], (1000, count), p=[0.05, 0.75, 0.2])
    intervals = [compute_paired_interval(sample) for sample in samples]
    assert 0.93 < np.mean([low <= 0.15 <= high for low, high in intervals]) < 0.995


def test_macro_f1_interval_matches_a_paired_bootstrap(tmp_path):
    rng = np.random.RandomState(0)
    expected = rng.choice(3, 600, p=[0.8, 0.15, 0.05])
    before = np.where(rng.rand(600) < 0.6, expected, rng.randint(4, size=600))
    after = np.where(rng.rand(600) < 0.7, expected, before)

    def compute_macro_f1(predicted, indices):
        actual, true = predicted[indices, None] == range(3), expected[indices, None] == range(3)
        return np.mean(2 * (actual & true).sum(0) / (actual.sum(0) + true.sum(0)))

    differences = [
        compute_macro_f1(after, indices) - compute_macro_f1(before, indices)
        for indices in rng.randint(600, size=(1000, 600))
    ]
    predictions = [
        make_predictions(list(map(str, expected)), list(map(str, labels)))
        for labels in (before, after)
    ]
    run_dir = write_fake_run(
        tmp_path / "run", FALLING, [2, 1], predictions, "best_metric: macro_f1"
    )
    change = get_outcome(run_dir).changes[0]
    assert change.after.name == "macro_f1"
    assert change.interval == pytest.approx(np.quantile(differences, [0.025, 0.975]), abs=0.008)


def test_released_runs_have_an_outcome_and_a_comparison(tmp_path):
    released_runs = Path(__file__).parents[1] / "checkpointing/format_1_project/runs"
    run_dirs = [RunDirectory(path) for path in sorted(released_runs.iterdir())]
    write_report(run_dirs, tmp_path / "comparison.html")
    text = extract_visible_text(write_report(run_dirs[:1], tmp_path / "report.html").read_text())
    assert "eval loss only" in text
    assert "The run has trained 4 of 6 steps." in text
