"""Compares the task scores of two evaluations, with a 95% confidence interval for the change."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune.core.config.sections import BUILTIN_METRICS
from finetune.monitoring.report.history import RunHistory, extract_series
from model.formats.json_file import Json

_Z_95 = 1.959964


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """The value of a task metric or of an in-context task in one evaluation."""

    run: RunHistory
    name: str
    step: int
    value: float
    # The number of scored answers.
    count: int
    interval: Interval | None
    # Whether the score is known to be in [0, 1]. A user's function has its own scale.
    is_fraction: bool

    def format_value(self, value: float | None = None) -> str:
        """Format `value`, which defaults to the score's own, on the scale of this score."""
        return format(self.value if value is None else value, ".1%" if self.is_fraction else ".4g")


@dataclass(frozen=True)
class ScoreChange:
    """Two values of a score. `before` is None if there is only one."""

    before: Score | None
    after: Score
    # Of `after.value - before.value`, or None if it cannot be computed.
    interval: Interval | None = None
    is_paired: bool = False

    @property
    def direction(self) -> int:
        """1 if the interval is above zero, -1 if it is below, and 0 otherwise."""
        return (self.interval.low > 0) - (self.interval.high < 0) if self.interval else 0

    def format_difference(self) -> str:
        """Return the change and its interval, such as `+25.0 points (95% CI +9.1 to +38.0)`."""
        if self.before is None:
            return ""
        scale, spec, unit = (100, "+.1f", " points") if self.after.is_fraction else (1, "+.3g", "")
        text = f"{(self.after.value - self.before.value) * scale:{spec}}{unit}"
        if self.interval is None:
            return text
        low, high = (format(bound * scale, spec) for bound in self.interval)
        return f"{text} (95% CI {low} to {high}{'' if self.is_paired else ', unpaired'})"


def list_score_changes(run: RunHistory) -> list[ScoreChange]:
    """Return each score's change from its first to its last value. The headline score is first."""
    records = run.comparable_eval_records
    changes = []
    for field, value_keys in (("metrics", ()), ("icl", ("accuracy",))):
        names: Json = next((record[field] for record in reversed(records) if record.get(field)), {})
        for name in names:
            steps = extract_series(records, field, name, *value_keys).steps.tolist()
            scores = [find_score(run, name, step) for step in sorted({*steps[:1], *steps[-1:]})]
            match scores:
                case [Score() as before, Score() as after]:
                    changes.append(compare_scores(before, after))
                case [Score() as after]:
                    changes.append(ScoreChange(None, after))
    return sorted(changes, key=lambda change: change.after.name != run.best_metric)


def find_score(run: RunHistory, name: str, step: int) -> Score | None:
    """Return the score `name` at `step`, or None if it was not evaluated there."""
    record = next((record for record in run.comparable_eval_records if record["step"] == step), {})
    if task := record.get("icl", {}).get(name):
        return Score(
            run, name, step, task["accuracy"], task.get("count", 0), None, is_fraction=True
        )
    value = record.get("metrics", {}).get(name)
    if value is None:
        return None
    details = record.get("metric_intervals", {}).get(name) or {}
    interval = Interval(details["low"], details["high"]) if details.get("low") is not None else None
    count: int = details.get("count") or record.get("answer_count", 0)
    return Score(run, name, step, value, count, interval, name in BUILTIN_METRICS)


def compare_scores(before: Score, after: Score) -> ScoreChange:
    """Compare the scores answer by answer if their predictions files exist, and else unpaired."""
    difference = after.value - before.value
    differences = _compute_row_differences(before, after)
    if differences is not None:
        low, high = compute_paired_interval(differences)
    elif after.is_fraction and before.count and after.count:
        low, high = _compute_unpaired_interval(before, after)
    else:
        return ScoreChange(before, after)
    if after.is_fraction:
        low, high = max(low, -1), min(high, 1)
    interval = Interval(min(low, difference), max(high, difference))
    return ScoreChange(before, after, interval, is_paired=differences is not None)


def compute_paired_interval(differences: np.ndarray) -> Interval:
    """Return the interval for the mean of `differences`, with shape (answers,).

    One pseudo-observation is added at each extreme, so that a few equal differences do not give
    an interval of zero width. For scores of 0 or 1, this is the Bonett-Price interval.
    """
    extreme = np.abs(differences).max() or 1.0
    adjusted = np.append(differences, [-extreme, extreme])
    mean, margin = float(adjusted.mean()), _Z_95 * math.sqrt(adjusted.var() / len(adjusted))
    return Interval(mean - margin, mean + margin)


def have_same_answers(first: Score, second: Score) -> bool:
    """Whether the predictions files of both scores have the same answers, in the same order."""
    return first.run.get_answer_keys(first.step) == second.run.get_answer_keys(second.step)


def _compute_row_differences(before: Score, after: Score) -> np.ndarray | None:
    """Return each answer's change, or None unless both evaluations scored the same answers."""
    if not have_same_answers(before, after):
        return None
    differences = _compute_row_scores(after) - _compute_row_scores(before)
    differences = differences[np.isfinite(differences)]
    return differences if len(differences) else None


def _compute_row_scores(score: Score) -> np.ndarray:
    """Return values whose mean is the score, with NaN for an answer that it does not apply to."""
    predictions = score.run.get_predictions(score.step)
    values = np.array([prediction.get(score.name) for prediction in predictions], float)
    is_scored = np.isfinite(values)
    if score.name == "macro_f1" and is_scored.any():
        scored = [predictions[index] for index in np.flatnonzero(is_scored)]
        values[is_scored] = score.value + _compute_macro_f1_influences(scored)
    return values


def _compute_macro_f1_influences(predictions: list[Json]) -> np.ndarray:
    """Return each answer's first-order effect on macro-F1, which is not a mean over answers."""
    pairs = [(row.get("expected_label"), row.get("predicted_label")) for row in predictions]
    expected_labels = {expected for expected, _ in pairs}
    totals = Counter(label for pair in pairs for label in pair)
    correct_counts = Counter(expected for expected, predicted in pairs if expected == predicted)
    # A label's F1 is 2 × correct / total. This is its decrease per unit of the total.
    slopes = {label: 2 * correct_counts[label] / total**2 for label, total in totals.items()}
    influences = [
        2 * (expected == predicted) / totals[expected] - slopes[expected] - slopes[predicted]
        for expected, predicted in pairs
    ]
    return np.array(influences) * len(pairs) / len(expected_labels)


def _compute_unpaired_interval(before: Score, after: Score) -> Interval:
    """Return the Agresti-Caffo interval, which is conservative for any score in [0, 1]."""
    counts = np.array([before.count, after.count])
    means = (np.array([before.value, after.value]) * counts + 1) / (counts + 2)
    difference = float(means[1] - means[0])
    margin = _Z_95 * math.sqrt((means * (1 - means) / (counts + 2)).sum())
    return Interval(difference - margin, difference + margin)
