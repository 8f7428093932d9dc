"""Builds the report's tables of text: answers, confusion matrices and high-loss rows."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from finetune.monitoring.high_loss_rows import read_high_loss_file
from finetune.monitoring.report.history import RunHistory
from finetune.monitoring.report.scores import Score, ScoreChange, have_same_answers
from model.formats.json_file import Json

_MAX_ANSWERS = 200
_MAX_TEXT_LENGTH = 600
_MAX_MATRIX_LABELS = 16
_MAX_LABEL_LENGTH = 40
_MAX_HIGH_LOSS_ROWS = 30
# A row with a lower ratio of its loss to the median is not an outlier.
_MIN_LOSS_RATIO = 1.25


class Answer(NamedTuple):
    """One model's answer to a prompt."""

    text: str
    # None if the metric does not apply to this answer.
    score: float | None
    is_truncated: bool


class AnswerRow(NamedTuple):
    """A prompt and its answers. `base` is None if the first evaluation did not answer it."""

    location: str
    prompt: str
    expected: str
    base: Answer | None
    tuned: Answer


@dataclass(frozen=True)
class AnswerTable:
    """The answers with the lowest scores. The counts include the answers that are not in `rows`."""

    rows: list[AnswerRow]
    total_count: int
    # Whether every score is 0 or 1. Otherwise no answer is simply right or wrong.
    is_binary: bool
    wrong_count: int
    # The number of answers that score lower than in the first evaluation.
    regression_count: int
    truncated_count: int


@dataclass(frozen=True)
class ConfusionMatrix:
    """Counts by expected label (rows) and predicted label (columns)."""

    step: int
    row_labels: list[str]
    # `row_labels`, and then a column for the answers that are no label, if there are any.
    column_labels: list[str]
    counts: list[list[int]]
    omitted_label_count: int


def build_answer_table(change: ScoreChange) -> AnswerTable | None:
    """Return the answers in ascending order of score, with regressions first among equal ones."""
    before, after = change.before, change.after
    predictions = after.run.get_predictions(after.step)
    if not predictions:
        return None
    base_predictions: list[Json] = [{}] * len(predictions)
    if before and have_same_answers(before, after):
        base_predictions = before.run.get_predictions(before.step)
    scores = [prediction.get(after.name) for prediction in predictions]
    base_scores = [prediction.get(after.name) for prediction in base_predictions]
    sort_keys = [
        (score is None, score or 0, -(base_score or 0), index)
        for index, (score, base_score) in enumerate(zip(scores, base_scores, strict=True))
    ]
    rows = [
        _build_answer_row(base_predictions[index], predictions[index], after.name)
        for *_, index in sorted(sort_keys)[:_MAX_ANSWERS]
    ]
    return AnswerTable(
        rows,
        total_count=len(predictions),
        is_binary={*scores, *base_scores} <= {0, 1, None},
        wrong_count=scores.count(0),
        regression_count=sum(
            score is not None and base_score is not None and score < base_score
            for score, base_score in zip(scores, base_scores, strict=True)
        ),
        truncated_count=sum(bool(prediction.get("truncated")) for prediction in predictions),
    )


def count_label_pairs(score: Score) -> Counter[tuple[str, str | None]]:
    """Count the (expected, predicted) labels of an evaluation. It is empty if it has no labels."""
    return Counter(
        (prediction["expected_label"], prediction.get("predicted_label"))
        for prediction in score.run.get_predictions(score.step)
        if prediction.get("expected_label") is not None
    )


def build_confusion_matrices(change: ScoreChange) -> list[ConfusionMatrix]:
    """Return the matrices before and after. Of many labels, those with most errors are shown."""
    pair_counts = count_label_pairs(change.after)
    error_counts: Counter[str] = Counter()
    for (expected, predicted), count in pair_counts.items():
        for label in {expected, predicted or expected}:
            error_counts[label] += count if predicted != expected else 0
    labels = sorted(label for label, _ in error_counts.most_common(_MAX_MATRIX_LABELS))
    counts_by_step = {change.after.step: pair_counts}
    if change.before:
        counts_by_step[change.before.step] = count_label_pairs(change.before)
    return [
        _build_confusion_matrix(step, counts, labels)
        for step, counts in sorted(counts_by_step.items())
        if counts and labels
    ]


def list_high_loss_rows(run: RunHistory) -> list[Json]:
    """Return the outliers in `high_loss_rows.json`, each with a `location` added."""
    rows = read_high_loss_file(run.run_dir.high_loss_rows_path)["rows"]
    prompts = _remove_shared_lines([row["prompt"] for row in rows])
    return [
        row
        | {
            "location": _format_location(row),
            "prompt": _shorten_text(prompt),
            "answer": _shorten_text(row["answer"].strip()),
        }
        for row, prompt in zip(rows[:_MAX_HIGH_LOSS_ROWS], prompts, strict=False)
        if row["loss_ratio"] >= _MIN_LOSS_RATIO
    ]


def _build_answer_row(base: Json, tuned: Json, metric_name: str) -> AnswerRow:
    def build_answer(prediction: Json) -> Answer:
        text = _shorten_text(prediction["predicted"])
        return Answer(text, prediction.get(metric_name), bool(prediction.get("truncated")))

    return AnswerRow(
        _format_location(tuned),
        _shorten_text(tuned["prompt"]),
        _shorten_text(tuned["expected"]),
        build_answer(base) if base else None,
        build_answer(tuned),
    )


def _build_confusion_matrix(
    step: int, pair_counts: Counter[tuple[str, str | None]], labels: list[str]
) -> ConfusionMatrix:
    indices = {label: index for index, label in enumerate(labels)}
    other_index, unknown_index = len(labels), len(labels) + 1
    counts = [[0] * (len(labels) + 2) for _ in labels]
    for (expected, predicted), count in pair_counts.items():
        if expected in indices:
            column = unknown_index if predicted is None else indices.get(predicted, other_index)
            counts[indices[expected]][column] += count
    names = [_shorten_text(label, _MAX_LABEL_LENGTH) for label in labels]
    column_names = [*names, "(other label)", "(not a label)"]
    columns = [
        column
        for column in range(len(column_names))
        if column < len(labels) or any(row[column] for row in counts)
    ]
    return ConfusionMatrix(
        step,
        names,
        [column_names[column] for column in columns],
        [[row[column] for column in columns] for row in counts],
        omitted_label_count=len({expected for expected, _ in pair_counts} - indices.keys()),
    )


def _remove_shared_lines(prompts: list[str]) -> list[str]:
    """Remove the first and last lines that all prompts have, which come from the chat template."""
    line_lists = [prompt.splitlines() for prompt in prompts]
    chat_line_lists = [lines for lines in line_lists if lines]
    prefix_length = _count_shared_lines(chat_line_lists)
    suffix_length = _count_shared_lines([lines[::-1] for lines in chat_line_lists])
    return [
        "\n".join(lines[prefix_length : len(lines) - suffix_length] or lines).strip()
        for lines in line_lists
    ]


def _count_shared_lines(line_lists: list[list[str]]) -> int:
    aligned_lines = zip(*line_lists, strict=False)
    return len(list(takewhile(lambda lines: len(set(lines)) == 1, aligned_lines)))


def _format_location(record: Json) -> str:
    position = f"line {record['line']}" if record.get("line") else f"row {record['row']}"
    turn = f", turn {record['turn']}" if record.get("turn", 1) > 1 else ""
    return f"{Path(record.get('file', '')).name} {position}{turn}".strip()


def _shorten_text(text: object, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Keep both ends of a long text, since the final answer is often at its end."""
    text = str(text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} […] {text[-max_length // 2 :]}"
