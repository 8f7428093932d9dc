"""The training rows with the highest relative loss."""

import json
from pathlib import Path

import numpy as np
import pytest

import finetune
from finetune.data.samples import Sample
from finetune.monitoring.high_loss_rows import HighLossTracker
from tests.support import tiny
from tests.support.faults import train_until_killed

STEP_COUNT = 100
SAMPLES_PER_STEP = 10
MISLABELLED_ROWS = {403, 655, 998}


def record_steps(path, steps):
    """Record losses that fall from about 6 to 0.05, except for those of `MISLABELLED_ROWS`."""
    tracker = HighLossTracker(path, str, steps[0] - 1)
    for step in steps:
        rng = np.random.RandomState(step)
        rows = range(SAMPLES_PER_STEP * (step - 1), SAMPLES_PER_STEP * step)
        target_counts = rng.randint(1, 50, SAMPLES_PER_STEP)
        samples = [
            Sample(np.arange(count + 2), np.arange(count + 2) > 1, file=Path("rows.csv"), row=row)
            for row, count in zip(rows, target_counts, strict=True)
        ]
        losses = (6 * np.exp(-step / 8) + 0.05) * rng.uniform(0.5, 1.5, SAMPLES_PER_STEP)
        losses[[row in MISLABELLED_ROWS for row in rows]] = 1.5
        tracker.record_step(step, samples, losses * target_counts)
    tracker.write_file()
    return json.loads(path.read_text())["rows"]


def test_mislabelled_rows_outrank_the_higher_losses_of_the_first_steps(tmp_path):
    rows = record_steps(tmp_path / "rows.json", range(1, STEP_COUNT + 1))
    assert {row["row"] for row in rows[:3]} == MISLABELLED_ROWS
    assert rows[0]["loss"] == pytest.approx(1.5)
    assert len(rows) == 100


def test_resume_discards_later_steps_and_tolerates_a_corrupt_file(tmp_path):
    path = tmp_path / "rows.json"
    record_steps(path, range(1, STEP_COUNT + 1))
    rows = record_steps(path, range(61, 71))
    assert {row["row"] for row in rows[:2]} == {403, 655}
    assert all(len(row["observations"]) == 1 and row["step"] <= 70 for row in rows)
    assert max(row["step"] for row in record_steps(path, range(1, 3))) <= 2
    path.write_text("{")
    assert record_steps(path, range(61, 71))[0]["row"] == 655


def test_killed_run_reports_the_mislabelled_row_like_an_uninterrupted_run(config, tmp_path):
    chats = [tiny.make_chat(f"number {index}", "yes") for index in range(24)]
    chats[6] = tiny.make_chat("number 6", "<i>no")
    config["data"] = {"instruct_data": str(tiny.write_rows(tmp_path / "rows.jsonl", chats))}
    config |= {"max_steps": 16, "ckpt_freq": 8}
    expected_path = finetune.train(config, run_dir=tmp_path / "expected").run_dir
    train_until_killed(11, config)
    actual_path = finetune.train(config).run_dir
    expected, actual = (
        json.loads((path / "high_loss_rows.json").read_text())
        for path in (expected_path, actual_path)
    )
    assert actual == expected
    assert (actual["rows"][0]["line"], actual["rows"][0]["answer"].strip()) == (7, "<i>no")
