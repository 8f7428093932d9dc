"""Run directories with chosen curves and answers, and the text of their reports."""

import math
import re
from html import unescape

import numpy as np

from finetune.core.run_directory import RunDirectory
from finetune.evaluation.metric_summary import summarize_predictions
from tests.support import tiny


def extract_visible_text(page):
    text = re.sub(r"<script.*?</script>|<style.*?</style>|<[^>]*>", " ", page, flags=re.S)
    return " ".join(unescape(text).split())


def make_predictions(expected_labels, predicted_labels):
    labels = set(expected_labels)
    return [
        {
            "row": index + 1,
            "file": "/data/eval.csv",
            "turn": 1,
            "prompt": f"prompt {index + 1}",
            "expected": expected,
            "predicted": predicted,
            "truncated": False,
            "exact_match": float(predicted == expected),
            "macro_f1": float(predicted == expected),
            "expected_label": expected,
            "predicted_label": predicted if predicted in labels else None,
        }
        for index, (expected, predicted) in enumerate(
            zip(expected_labels, predicted_labels, strict=True)
        )
    ]


def make_scored_predictions(correct_count, count=40):
    """Return predictions of four labels, of which the first `correct_count` are right."""
    expected = [f"label{index % 4}" for index in range(count)]
    return make_predictions(expected, expected[:correct_count] + ["?"] * (count - correct_count))


def write_fake_run(path, train_losses, eval_losses, predictions=(), config="seed: 0", epochs=1):
    """Write a run with a cosine schedule and evenly spaced evaluations.

    `predictions` has the answers of the first evaluation and of the last one.
    """
    run_dir = RunDirectory(path)
    (path / "eval_results").mkdir(parents=True)
    run_dir.args_path.write_text(config)
    step_count = len(train_losses)
    train_records = [
        {
            "step": index + 1,
            "loss": loss,
            "lr": 1e-4 * (1 + math.cos(math.pi * index / step_count)) / 2,
            "wps": 5,
            "epoch": epochs * (index + 1) / step_count,
        }
        for index, loss in enumerate(train_losses)
    ]
    tiny.write_rows(run_dir.get_metrics_path("train"), train_records)
    steps = np.linspace(0, step_count, len(eval_losses)).astype(int).tolist()
    eval_records = [
        {"step": step, "eval_loss": loss, "target_tokens": 100}
        for step, loss in zip(steps, eval_losses, strict=True)
    ]
    for index, lines in zip((0, -1), predictions, strict=False):
        eval_records[index] |= summarize_predictions(lines, ["exact_match", "macro_f1"])
        tiny.write_rows(run_dir.get_predictions_path(steps[index]), lines)
    tiny.write_rows(run_dir.get_metrics_path("eval"), eval_records)
    return run_dir
