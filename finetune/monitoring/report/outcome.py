"""Decides whether a run improved on its base model. The page and the terminal both show this."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from finetune.core.console import format_count, format_names
from finetune.core.escaping import escape_control_characters
from finetune.core.run_directory import RunDirectory
from finetune.monitoring.report import loss_curves
from finetune.monitoring.report.answers import count_label_pairs
from finetune.monitoring.report.history import RunHistory
from finetune.monitoring.report.scores import ScoreChange, find_score, list_score_changes

# With fewer answers than this, a normal approximation does not justify any conclusion.
_MIN_ANSWER_COUNT = 10
# A run with at least this score has learned its task, even if its loss is still falling.
_HIGH_SCORE = 0.9
_LOW_SCORE = 0.5
# `_LOW_SCORE` does not apply to token overlap, which is low even for a good paraphrase.
_OVERLAP_METRIC = "f1"
_MAX_LISTED_SPIKES = 6

Status = Literal["good", "inconclusive", "warning", "bad"]


@dataclass(frozen=True)
class Outcome:
    """A conclusion, and its evidence.

    Attributes:
        status: `good` only if a task score rose beyond noise, and no finding is a warning.
        findings: Sentences that qualify the title or say what to do next.
        changes: Every task score. The first one is the basis of the title.
        baseline: The name of the first evaluation's model.
    """

    status: Status
    title: str
    findings: list[str]
    changes: list[ScoreChange]
    baseline: str


class _Verdict(NamedTuple):
    """The comparison of the last evaluation with the first."""

    status: Status
    title: str
    # 1 if the model is better, -1 if it is worse, 0 if it is neither, and None if that is unknown.
    direction: int | None = None
    explanation: str = ""


class _Diagnosis(NamedTuple):
    """A problem with the training. `name` completes the title, as in `..., but overfitted`."""

    name: str
    explanation: str


def decide_outcome(run: RunHistory) -> Outcome:
    """Return the outcome of `run` at its last evaluation."""
    changes = list_score_changes(run)
    headline = changes[0] if changes and changes[0].before else None
    baseline = _name_baseline(run, headline)
    status, title, direction, explanation = _compare_with_baseline(run, headline, baseline)
    trend = loss_curves.fit_final_trend(run)
    diagnosis = None
    if len(run.eval_losses.values) > 1 and not _has_diverged(run):
        diagnosis = _diagnose_overfitting(run, headline) or _diagnose_undertraining(
            run, headline, direction, trend
        )
    warnings = _list_regressions(run, changes, direction, baseline)
    if diagnosis:
        title += f", {'but' if direction == 1 else 'and'} {diagnosis.name}"
        warnings.insert(0, diagnosis.explanation)
    elif direction == 1 and headline and _is_mostly_wrong(headline):
        title += ", but most answers are wrong"
        warnings.insert(0, "Read the wrong answers. More data or a larger model may be needed.")
    elif direction == -1:
        warnings.insert(0, "Decrease optim.lr or epochs, and check the training rows.")
    if warnings and status != "bad":
        status = "warning"
    notes = _list_notes(run, changes)
    if direction is not None and trend is None and not diagnosis:
        notes.insert(
            0,
            "There are too few evaluations late in the run to judge whether it is undertrained or "
            "overfitted. Set eval_freq to add some.",
        )
    findings = [text for text in (explanation, *warnings, *notes) if text]
    return Outcome(status, title, findings, changes, baseline)


def format_outcome(*run_dirs: RunDirectory) -> str:
    """Return each run's outcome as lines for a terminal, under its path if there are several."""
    blocks = []
    for run_dir in run_dirs:
        run = RunHistory(str(run_dir.path), run_dir)
        outcome = decide_outcome(run)
        lines = [f"{run.name}: {outcome.title}." if len(run_dirs) > 1 else f"{outcome.title}."]
        lines += [f"  {_format_change(change)}" for change in outcome.changes]
        if losses := format_eval_losses(run):
            lines.append(f"  Eval loss: {' -> '.join(losses)}")
        blocks.append("\n".join(lines + [f"  {finding}" for finding in outcome.findings]))
    return escape_control_characters("\n\n".join(blocks))


def format_eval_losses(run: RunHistory) -> list[str]:
    """Return the first and the last eval loss, or fewer if the run has fewer."""
    losses = [record.get("eval_loss") for record in run.comparable_eval_records]
    texts = [f"{loss:.4f}" for loss in losses if loss is not None]
    return texts[:1] + texts[1:][-1:]


def _format_change(change: ScoreChange) -> str:
    after = change.after
    answers = format_count(after.count, "answer")
    if change.before is None:
        return f"{after.name}: {after.format_value()} on {answers}, at step {after.step:,}"
    values = f"{change.before.format_value()} -> {after.format_value()}"
    return f"{after.name}: {values} on {answers}, {change.format_difference()}"


def _name_baseline(run: RunHistory, headline: ScoreChange | None) -> str:
    records = run.comparable_eval_records
    step = records[0]["step"] if records else 0
    if headline and headline.before:
        step = headline.before.step
    if step:
        return f"step {step:,}"
    return "the base model" if run.config.get("init_from", "null") == "null" else "init_from"


def _has_diverged(run: RunHistory) -> bool:
    loss = run.eval_records[-1].get("eval_loss") if run.eval_records else None
    return loss is not None and not math.isfinite(loss)


def _compare_with_baseline(
    run: RunHistory, headline: ScoreChange | None, baseline: str
) -> _Verdict:
    if not run.eval_records:
        explanation = (
            "The training loss does not show whether the model is better. Set data.eval_fraction "
            "or data.eval_instruct_data to evaluate it on held-out rows."
        )
        return _Verdict("inconclusive", "No evaluations to judge by", None, explanation)
    if _has_diverged(run):
        return _Verdict("bad", "Diverged", None, "The eval loss is not finite. Decrease optim.lr.")
    direction = loss_curves.compare_eval_losses(run)
    if (
        headline
        and headline.after.name == _OVERLAP_METRIC
        and (headline.direction, direction) == (0, 1)
    ):
        explanation = (
            "The change in f1 is within noise, but token overlap does not measure the quality of "
            "a paraphrase. Read the answers."
        )
        return _Verdict("inconclusive", f"Lower eval loss than {baseline}", 1, explanation)
    if headline:
        return _compare_scores(headline, baseline)
    if direction is None:
        explanation = "A comparison needs two evaluations on the same data."
        return _Verdict("inconclusive", "Too few evaluations to judge", None, explanation)
    explanation = "No task score can be compared, so this is the eval loss only."
    if direction == 1:
        explanation += " A lower loss does not show that the answers are right."
        return _Verdict("inconclusive", f"Lower eval loss than {baseline}", 1, explanation)
    title = f"{'Worse' if direction else 'No better'} than {baseline}"
    return _Verdict("bad", title, direction, explanation)


def _compare_scores(headline: ScoreChange, baseline: str) -> _Verdict:
    name, count = headline.after.name, headline.after.count
    if count < _MIN_ANSWER_COUNT:
        explanation = (
            f"{name} was scored on {format_count(count, 'answer')}, and a conclusion needs at "
            f"least {_MIN_ANSWER_COUNT}. Add eval rows."
        )
        return _Verdict("inconclusive", "Too few answers to judge", None, explanation)
    if headline.interval is None:
        explanation = f"Without the predictions files, the change in {name} has no interval."
        return _Verdict("inconclusive", "Too little evidence to judge", None, explanation)
    if headline.direction == 1:
        return _Verdict("good", f"Better than {baseline}", 1)
    if headline.direction == -1:
        return _Verdict("bad", f"Worse than {baseline}", -1)
    explanation = f"The change in {name} is within noise: its interval includes 0."
    if headline.before and headline.after.value == headline.before.value:
        explanation = f"{name} did not change."
    elif headline.before and headline.after.value > headline.before.value:
        explanation += " A gain of this size needs more eval rows to show."
    return _Verdict("bad", f"No better than {baseline}", 0, explanation)


def _diagnose_overfitting(run: RunHistory, headline: ScoreChange | None) -> _Diagnosis | None:
    min_index = loss_curves.find_minimum_before_rise(run.eval_losses)
    if min_index is None:
        return None
    steps, losses = run.eval_losses
    evidence = (
        f"The eval loss was lowest at step {steps[min_index]:,} ({losses[min_index]:.4f}), and "
        f"has risen to {losses[-1]:.4f}"
    )
    if headline and (score := find_score(run, headline.after.name, steps[min_index])):
        values = f"{score.format_value()} to {headline.after.format_value()}"
        evidence += f", while {score.name} went from {values}"
    if loss_curves.compare_training_losses(run, steps[min_index]) < 0:
        return _Diagnosis("unstable", f"{evidence}. The training loss rose too. Decrease optim.lr.")
    return _Diagnosis("overfitted", f"{evidence}. Decrease epochs, or add training data.")


def _diagnose_undertraining(
    run: RunHistory,
    headline: ScoreChange | None,
    direction: int | None,
    trend: loss_curves.FinalTrend | None,
) -> _Diagnosis | None:
    score = headline.after if headline and headline.after.is_fraction else None
    loss_direction = loss_curves.compare_eval_losses(run)
    if loss_direction == -1 or direction == -1 or (score and score.value >= _HIGH_SCORE):
        return None
    if trend and trend.is_still_falling:
        evidence = (
            f"The {trend.loss_name} was still falling: by {trend.decrease:.3f} in the last third "
            "of training."
        )
    elif headline and (label := _find_better_constant_label(headline)):
        evidence = f"The answers are no more accurate than always answering {label!r}."
    elif headline and direction == 0 and loss_direction == 1 and _is_mostly_wrong(headline):
        evidence = "The eval loss fell, but not enough to make the answers right."
    elif loss_direction == 0 and loss_curves.compare_training_losses(run, 0) == 0:
        evidence = "Neither the training loss nor the eval loss has changed."
    else:
        return None
    if run.total_steps and run.last_step < run.total_steps:
        return _Diagnosis("undertrained", evidence)
    remedy = "Increase optim.lr or epochs, or compare learning rates with finetune sweep."
    return _Diagnosis("undertrained", f"{evidence} {remedy}")


def _is_mostly_wrong(change: ScoreChange) -> bool:
    score = change.after
    return score.is_fraction and score.name != _OVERLAP_METRIC and score.value < _LOW_SCORE


def _find_better_constant_label(change: ScoreChange) -> str | None:
    """Return the most frequent label, if always answering it is as accurate as the model."""
    label_counts: Counter[str] = Counter()
    correct_count = 0
    for (expected, predicted), count in count_label_pairs(change.after).items():
        label_counts[expected] += count
        correct_count += count if predicted == expected else 0
    if label_counts.total() < _MIN_ANSWER_COUNT:
        return None
    label, count = label_counts.most_common(1)[0]
    return label if count >= correct_count else None


def _list_regressions(
    run: RunHistory, changes: list[ScoreChange], direction: int | None, baseline: str
) -> list[str]:
    """Return a warning for each measure that is worse, other than the one in the title."""
    warnings = [
        f"{change.after.name} is worse than for {baseline}."
        for change in changes[1:]
        if change.direction < 0
    ]
    if direction != -1 and loss_curves.compare_eval_losses(run) == -1:
        warnings.append("The eval loss is higher than at the start.")
    return warnings


def _list_notes(run: RunHistory, changes: list[ScoreChange]) -> list[str]:
    notes = []
    records = run.comparable_eval_records
    if run.total_steps and run.last_step < run.total_steps:
        notes.append(f"The run has trained {run.last_step:,} of {run.total_steps:,} steps.")
    if records:
        step = changes[0].after.step if changes and changes[0].before else records[-1]["step"]
        if step < run.last_step:
            notes.append(
                f"This is the outcome at step {step:,}; the last step is {run.last_step:,}."
            )
    if len(records) < len(run.eval_records):
        notes.append(f"Evaluations before step {records[0]['step']:,} used other eval data.")
    notes += _describe_best_checkpoint(run, changes)
    if spike_steps := loss_curves.find_loss_spikes(*run.get_train_series("loss")):
        step_list = format_names([f"{step:,}" for step in spike_steps], _MAX_LISTED_SPIKES)
        notes.append(f"The loss spiked at {format_count(len(spike_steps), 'step')}: {step_list}.")
    if skipped_count := int(run.get_train_series("skipped").values.sum()):
        notes.append(f"Skipped: {format_count(skipped_count, 'step')}.")
    return notes


def _describe_best_checkpoint(run: RunHistory, changes: list[ScoreChange]) -> list[str]:
    """Describe `best` if it is not the last step, or is worse than the start."""
    step = run.run_dir.read_best_step()
    if step is None:
        return []
    values = []
    is_worse = False
    if changes and (score := find_score(run, changes[0].after.name, step)):
        values.append(f"{score.name} {score.format_value()}")
        is_worse = changes[0].before is not None and score.value < changes[0].before.value
    steps, losses = run.eval_losses
    for loss in losses[steps == step][-1:]:
        values.append(f"eval loss {loss:.4f}")
        is_worse |= loss > losses[0] and run.best_metric == "eval_loss"
    if step == run.last_step and not is_worse:
        return []
    details = f" ({', '.join(values)})" if values else ""
    regression = ", but is worse than the model at the start" if is_worse else ""
    link = run.run_dir.checkpoints_directory / "best"
    ranking = f"the best saved checkpoint by {run.best_metric}"
    return [f"Step {step:,}{details} is {ranking}{regression}: {link}"]
