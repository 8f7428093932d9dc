"""The HTML report: its summary, its charts, and its rendering in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import finetune
from finetune.evaluation.metric_summary import summarize_predictions
from finetune.monitoring.report import format_outcome, write_report
from finetune.monitoring.report.loss_curves import find_loss_spikes
from tests.monitoring.fake_runs import (
    extract_visible_text,
    make_predictions,
    make_scored_predictions,
    write_fake_run,
)
from tests.support import tiny
from tests.support.faults import before_step

# It has no slash, so it is also a valid file name.
SCRIPT_MARKUP = "<script>alert(1)<script>"


def test_report_summarizes_run_during_and_after_training(config, run_command, capsys):
    def assert_report_shows_two_steps(trainer):
        run_command("report", config["run_dir"])
        text = extract_visible_text(trainer.run_dir.report_path.read_text())
        assert re.search(r"Steps\s+2", text)

    with before_step(3, assert_report_shows_two_steps):
        result = finetune.train(config)
    text = extract_visible_text((result.run_dir / "report.html").read_text())
    assert f"→ {result.eval_loss:.4f}" in text
    assert f"finetune generate {result.checkpoint}" in text
    assert "optim.lr" in text
    closing_lines = capsys.readouterr().out
    outcome = run_command("report", result.run_dir, "--text").out
    assert outcome in closing_lines
    assert outcome.splitlines()[0].removesuffix(".") in text


def test_comparison_marks_spike_and_downsampling_keeps_spike(run_command, tmp_path):
    losses = (1 + np.random.RandomState(0).rand(10_000) / 5).tolist()
    losses[2_344] = 7.0
    first_run = write_fake_run(tmp_path / "first", losses, [2.0, 1.0, 1.3])
    with first_run.get_metrics_path("train").open("a") as file:
        file.write('{"step": 10001, "lo')  # A running job has written part of a line.
    second_run = write_fake_run(tmp_path / "second", [1, None, float("nan")], [])
    run_command("report", first_run.path, second_run.path)
    page = next(first_run.path.glob("comparison-*.html")).read_text()
    text = extract_visible_text(page)
    assert "lowest at step 5,000 (1.0000), and has risen to 1.3000" in text
    assert "1 step: 2,345" in text
    traces = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert [trace["name"] for trace in traces] == ["first", "second"]
    assert len(traces[0]["y"]) <= 1000
    assert max(traces[0]["y"]) == 7


def test_comparison_shows_scores_and_only_the_differing_settings(tmp_path):
    run_dirs = [
        write_fake_run(
            tmp_path / name,
            [1] * 4,
            [2, 1],
            [make_scored_predictions(0), make_scored_predictions(correct_count)],
            f"{{run_dir: {name}, seed: 7, optim: {{lr: {lr}}}}}",
        )
        for name, lr, correct_count in [("high", "1e-3", 38), ("low", "1e-4", 10)]
    ]
    run_dirs.append(write_fake_run(tmp_path / "diverged", [], [2], config="seed: 7"))
    page = write_report(run_dirs, tmp_path / "sweep.html").read_text()
    text = extract_visible_text(page)
    assert "high exact_match 0.0% → 95.0%" in text
    assert re.search(r"low exact_match 0.0% → 25.0% .*? -70.0 points \(95% CI -\S+ to -\S+\)", text)
    assert "Settings that differ Run optim.lr high 1e-3 low 1e-4 diverged Curves" in text
    assert "Shared settings seed 7" in text


def test_report_lists_regressions_then_wrong_answers_and_counts_labels(tmp_path):
    expected = ["cat", "dog", "cat", "dog"]
    before = make_predictions(expected, ["A cat.", "A dog.", "cat", "dog"])
    after = make_predictions(expected, ["cat", "cat", "bird", "dog"])
    run_dir = write_fake_run(tmp_path / "run", [1] * 4, [2, 1], [before, after])
    text = extract_visible_text(write_report([run_dir]).read_text())
    assert re.findall(r"prompt (\d)", text) == ["3", "2", "4", "1"]
    assert "prompt 3 eval.csv row 3 cat ✓ cat ✗ bird" in text
    assert "2 of 4 wrong by exact_match" in text
    assert "After, at step 4 cat dog (not a label) cat 1 · 1 dog 1 1 ·" in text


def test_report_shows_in_context_tasks_and_a_function_with_its_own_scale(tmp_path):
    run_dir = write_fake_run(tmp_path / "run", [1] * 4, [], config="best_metric: piqa/0-shot")
    records = []
    for step, accuracy, lengths in [(0, 0.5, [3, 4, None]), (4, 0.8, [9, 2.5, None])]:
        predictions = make_predictions(["a"] * 3, ["b"] * 3)
        for line, length in zip(predictions, lengths, strict=True):
            line["length"] = length
        tiny.write_rows(run_dir.get_predictions_path(step), predictions)
        task = {"piqa/0-shot": {"accuracy": accuracy, "count": 100}}
        scores = summarize_predictions(predictions, ["length"])
        records.append({"step": step, "eval_loss": None, "icl": task, **scores})
    tiny.write_rows(run_dir.get_metrics_path("eval"), records)
    text = extract_visible_text(write_report([run_dir]).read_text())
    assert "Better than the base model" in text
    assert re.search(
        r"piqa/0-shot 50.0% 80.0% \+30.0 points \(.*?, unpaired\) 100 length 3.5 ", text
    )
    assert re.findall(r"prompt (\d)", text) == ["2", "1", "3"]
    assert "a b score 4 b score 2.5" in text


def test_report_size_is_bounded_and_the_command_does_not_import_torch(tmp_path):
    expected = [f"{index % 50} {'<' * 2000}" for index in range(300)]
    predictions = make_predictions(expected, expected[1:] + expected[:1])
    for line in predictions:
        line["prompt"] = "'" * 2000
    run_dir = write_fake_run(tmp_path / "run", [1] * 4, [2, 1], [predictions, predictions])
    script = "import sys, finetune.cli; finetune.cli.main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "report", run_dir.path], check=True)
    assert run_dir.report_path.stat().st_size < 8e6
    assert "34 labels with fewer errors omitted" in run_dir.report_path.read_text()


def test_answers_and_labels_stay_text_in_the_page_and_the_terminal(tmp_path):
    label = "</td><b>x\x1b[2J\u202e\ud800"
    predictions = make_predictions([label] * 11 + ["other"], [label] * 12)
    before = make_predictions([label] * 11 + ["other"], [SCRIPT_MARKUP] * 12)
    run_dir = write_fake_run(
        tmp_path / "run", [1] * 4, [2, 1], [before, predictions], "best_metric: macro_f1"
    )
    page = write_report([run_dir]).read_text()
    spelled_label = r"</td><b>x\x1b[2J\u202e\ud800"
    assert "<b>x" not in page
    assert "<script>alert" not in page
    assert f"✓ {spelled_label}" in extract_visible_text(page)
    assert spelled_label in format_outcome(run_dir)


def test_find_loss_spikes_ignores_noise():
    rng = np.random.RandomState(0)
    losses = 3 * np.exp(-np.arange(5000) / 300) + rng.gamma(9, 0.04, 5000)
    assert find_loss_spikes(np.arange(5000), losses) == []


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_renders_charts_without_errors_and_markup_is_escaped(config, tmp_path):
    data_file = tiny.write_rows(tmp_path / f"{SCRIPT_MARKUP}.jsonl", [{"text": SCRIPT_MARKUP}])
    config["run_dir"] = tmp_path / SCRIPT_MARKUP
    config["learning_dynamics"] = {"enable": True, "freq": 2}
    report = finetune.train(config, data={"data": data_file}).run_dir / "report.html"
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic", "--dump-dom"]
    flags += ["--enable-logging=stderr", f"--user-data-dir={tmp_path / 'browser'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    browser = subprocess.run(
        ["chromium", *flags, report.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert ":CONSOLE" not in browser.stderr
    assert browser.stdout.count('class="chart js-plotly-plot"') == 6 + 6
    assert "<h1>&lt;script&gt;alert(1)" in browser.stdout
    assert re.search(r'class="legendtext"[^<]*>&lt;script&gt;alert\(1\)', browser.stdout)
    assert not re.search(r"<(script|link|img)[^>]*(src|href)=.https?:", report.read_text()[:9000])
