"""Renders the templates and writes the report."""

from importlib import resources
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from finetune.core import atomic
from finetune.core.cache import hash_json
from finetune.core.console import format_count, format_generate_command
from finetune.core.escaping import escape_control_characters
from finetune.core.run_directory import RunDirectory
from finetune.monitoring.report import answers, charts
from finetune.monitoring.report.history import RunHistory, identify_eval_data
from finetune.monitoring.report.outcome import Outcome, decide_outcome, format_eval_losses
from finetune.monitoring.report.scores import ScoreChange, compare_scores
from model.formats.json_file import Json


def write_report(run_dirs: list[RunDirectory], path: Path | None = None) -> Path:
    """Write the report to `path`, by default in the first run directory, and return its path.

    The default name of a comparison contains a hash of the other runs' paths, so that it
    overwrites neither `report.html` nor a different comparison.
    """
    if path is None:
        path = run_dirs[0].report_path
        if other_paths := [str(run_dir.path.resolve()) for run_dir in run_dirs[1:]]:
            path = path.with_name(f"comparison-{hash_json(other_paths)[:8]}.html")
    names = [run_dir.path.resolve().name for run_dir in run_dirs]
    if len(set(names)) < len(names):
        names = [str(run_dir.path) for run_dir in run_dirs]
    runs = [RunHistory(name, run_dir) for name, run_dir in zip(names, run_dirs, strict=True)]
    atomic.write_text(path, _render_page(runs))
    return path


def _render_page(runs: list[RunHistory]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "format_count": format_count,
        "format_eval_losses": format_eval_losses,
        "get_color": charts.get_color,
    }
    config_keys = dict.fromkeys(key for run in runs for key in run.config)
    config = {key: [_format_setting(run.config.get(key)) for run in runs] for key in config_keys}
    if len(runs) == 1:
        template_name, context = "run.html", _build_run_context(runs[0])
    else:
        template_name, context = "comparison.html", _build_comparison_context(runs, config)
    plotly_file = resources.files("plotly") / "package_data/plotly.min.js"
    return environment.get_template(template_name).render(
        context,
        runs=runs,
        curves=charts.build_curves(runs),
        heat_map_groups=[group for run in runs for group in charts.build_heat_maps(run, len(runs))],
        config=config,
        plotly_js=plotly_file.read_text(encoding="utf-8"),
    )


def _escape_text(value: object) -> object:
    """Spell out control characters. `Markup`, a subclass of `str`, is returned unchanged."""
    if type(value) is not str:
        return value
    return escape_control_characters(value.replace("\r\n", "\n"))


def _format_setting(value: object) -> str:
    return "" if value in (None, "null", {}) else str(value)


def _build_run_context(run: RunHistory) -> Json:
    outcome = decide_outcome(run)
    # An in-context task has no predictions file.
    metric_changes = [change for change in outcome.changes if _has_predictions(change)]
    answer_change = metric_changes[0] if metric_changes else None
    return {
        "run": run,
        "outcome": outcome,
        "statistics": _list_statistics(run),
        "generate_command": _format_generate_command(run),
        "answer_change": answer_change,
        "answers": answers.build_answer_table(answer_change) if answer_change else None,
        "matrices": answers.build_confusion_matrices(answer_change) if answer_change else [],
        "high_loss_rows": answers.list_high_loss_rows(run),
    }


def _has_predictions(change: ScoreChange) -> bool:
    score = change.after
    return any(score.name in line for line in score.run.get_predictions(score.step)[:1])


def _build_comparison_context(runs: list[RunHistory], config: dict[str, list[str]]) -> Json:
    outcomes = [decide_outcome(run) for run in runs]
    eval_data_ids = {identify_eval_data(run.eval_records[-1]) for run in runs if run.eval_records}
    return {
        "outcomes": outcomes,
        "changes_from_first": [_compare_runs(outcomes[0], outcome) for outcome in outcomes],
        "has_different_eval_data": len(eval_data_ids) > 1,
        "generate_commands": [_format_generate_command(run) for run in runs],
        "differing_keys": [
            key for key, values in config.items() if key != "run_dir" and len(set(values)) > 1
        ],
    }


def _compare_runs(first: Outcome, second: Outcome) -> ScoreChange | None:
    """Return the difference in the first run's headline score, if the same answers were scored."""
    if first is second or not first.changes:
        return None
    reference = first.changes[0].after
    for score in (change.after for change in second.changes):
        if score.name == reference.name and score.step and reference.step:
            change = compare_scores(reference, score)
            return change if change.is_paired else None
    return None


def _format_generate_command(run: RunHistory) -> str | None:
    """Return the command for the best checkpoint, or for the newest if none is the best."""
    run_dir = run.run_dir
    step = run_dir.read_best_step() or max(run_dir.list_checkpoint_steps(), default=None)
    if step is None:
        return None
    has_chat_data = bool(run.config.get("data.instruct_data"))
    return format_generate_command(run_dir.get_checkpoint_path(step).resolve(), has_chat_data)


def _list_statistics(run: RunHistory) -> list[tuple[str, str]]:
    """Return (label, formatted value) pairs."""
    statistics = []
    if eval_losses := format_eval_losses(run):
        statistics.append(("Eval loss", " → ".join(eval_losses)))
    train_losses = run.get_train_series("loss").values
    if len(train_losses):
        # The loss of one step depends mostly on its samples, so the last 10% are averaged.
        final_loss = train_losses[-max(len(train_losses) // 10, 1) :].mean()
        statistics.append(("Training loss", f"{train_losses[0]:.4f} → {final_loss:.4f}"))
    if (best_step := run.run_dir.read_best_step()) is not None:
        statistics.append(("Best checkpoint", f"step {best_step:,}"))
    statistics.append(("Steps", f"{run.last_step:,}"))
    throughputs = run.get_train_series("wps").values
    if len(throughputs):
        statistics.append(("Tokens per second", f"{np.median(throughputs):,.0f}"))
    return statistics
