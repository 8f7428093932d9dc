"""The built-in scores of an answer, and the choice among them for `eval_metrics: auto`.

Each takes the predicted and the expected text. It returns None if it does not apply to `expected`.
"""

import json
import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any, NoReturn

from finetune.evaluation.tool_call_syntax import parse_generated_calls

# ASCII's punctuation, and that of Chinese and Japanese.
_PUNCTUATION_PATTERN = re.compile(
    f"[{re.escape(string.punctuation)}\u3001-\u3003\u3008-\u3011\uff01\uff0c\uff1a\uff1b\uff1f]"
)
_ARTICLE_PATTERN = re.compile(r"\b(?:a|an|the)\b")
# Chinese and Japanese have no spaces, so each of their characters is a token.
_TOKEN_PATTERN = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\s\u3040-\u30ff\u4e00-\u9fff]+")
_NUMBER_PATTERN = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?"
    r"(?P<digits>\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<denominator>[1-9]\d*)(?!\.?\d))?"
)
_CODE_FENCE_PATTERN = re.compile(r"\s*```(?:json)?\n(.*)```\s*", re.DOTALL)

# The thresholds of `select_metrics`.
_MIN_TOOL_CALL_FRACTION = 0.1
_MIN_MAJORITY_FRACTION = 0.8
_MAX_SHORT_ANSWER_WORDS = 8
_MIN_ANSWERS_PER_LABEL = 3
_MAX_CHARACTERS_AFTER_NUMBER = 12


def score_exact_match(predicted: str, expected: str) -> float:
    """Whether the texts are equal, apart from leading and trailing whitespace."""
    return float(predicted.strip() == expected.strip())


def score_token_f1(predicted: str, expected: str) -> float:
    """SQuAD's F1 over words, which ignores case, punctuation and English articles."""
    predicted_counts, expected_counts = _count_words(predicted), _count_words(expected)
    total = predicted_counts.total() + expected_counts.total()
    return 2 * (predicted_counts & expected_counts).total() / total if total else 1.0


def score_valid_json(predicted: str, expected: str) -> float:
    """Whether `predicted` is JSON. It may be in a code fence only if `expected` is."""
    return float(_parse_json(predicted, expected) is not None)


def score_json_match(predicted: str, expected: str) -> float | None:
    """Whether both are the same JSON value, whatever their whitespace and their order of keys."""
    expected_value = _parse_json(expected, expected)
    if expected_value is None:
        return None
    return float(_parse_json(predicted, expected) == expected_value)


def score_numeric_match(predicted: str, expected: str) -> float | None:
    """Whether the last numbers of both texts have the same value."""
    expected_value = _find_last_number(expected)
    if expected_value is None:
        return None
    return float(_find_last_number(predicted) == expected_value)


def score_tool_call_match(predicted: str, expected: str) -> float | None:
    """Whether both make the same calls in the same syntax, in any order, or both make none."""
    actual_calls, expected_calls = map(parse_generated_calls, (predicted, expected))
    if expected_calls is None:
        return float(actual_calls is None)
    if None in expected_calls.calls:
        return score_exact_match(predicted, expected)
    if actual_calls is None or actual_calls.syntax != expected_calls.syntax:
        return 0.0
    actual_counts = Counter(map(_freeze_value, actual_calls.calls))
    return float(actual_counts == Counter(map(_freeze_value, expected_calls.calls)))


SCORE_FUNCTIONS: dict[str, Callable[[str, str], float | None]] = {
    "exact_match": score_exact_match,
    "f1": score_token_f1,
    # Its total is computed from all labels together, in `metric_summary`.
    "macro_f1": score_exact_match,
    "valid_json": score_valid_json,
    "json_match": score_json_match,
    "numeric_match": score_numeric_match,
    "tool_call_match": score_tool_call_match,
}


def select_metrics(answers: list[str], training_answers: list[str]) -> list[str]:
    """Return the metrics that suit the expected `answers`, with the most informative first.

    `training_answers` reveal a set of labels in which few of `answers` repeat.
    """

    def compute_fraction(predicate: Callable[[str], Any]) -> float:
        return statistics.fmean(bool(predicate(answer)) for answer in answers)

    if compute_fraction(parse_generated_calls) >= _MIN_TOOL_CALL_FRACTION:
        return ["tool_call_match"]
    if compute_fraction(_is_json_container) >= _MIN_MAJORITY_FRACTION:
        return ["json_match", "valid_json"]
    is_short = compute_fraction(_is_short) >= _MIN_MAJORITY_FRACTION
    all_answers = answers + training_answers
    if is_short and 1 < len(set(all_answers)) <= len(all_answers) / _MIN_ANSWERS_PER_LABEL:
        return ["exact_match", "macro_f1"]
    if compute_fraction(_ends_with_number) >= _MIN_MAJORITY_FRACTION:
        has_one_number = compute_fraction(lambda text: len(_NUMBER_PATTERN.findall(text)) == 1)
        if not is_short:
            return ["numeric_match"]
        if has_one_number >= _MIN_MAJORITY_FRACTION:  # A date or an ID has several.
            return ["numeric_match", "exact_match"]
    return ["exact_match", "f1"] if is_short else ["f1"]


def _count_words(text: str) -> Counter[str]:
    normalized = _ARTICLE_PATTERN.sub(" ", _PUNCTUATION_PATTERN.sub("", text.lower()))
    return Counter(_TOKEN_PATTERN.findall(normalized))


def _freeze_value(value: Any) -> Hashable:
    """Return a value that compares as JSON does: 1 equals 1.0, but not true. It is never None."""
    if isinstance(value, dict):
        return "object", frozenset((key, _freeze_value(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "array", tuple(map(_freeze_value, value))
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return ("number", value) if is_number else ("scalar", repr(value))


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _parse_json(text: str, expected: str) -> Any:
    """Return the result of `_freeze_value`, or None if `text` is invalid."""
    if _CODE_FENCE_PATTERN.fullmatch(expected) and (match := _CODE_FENCE_PATTERN.fullmatch(text)):
        text = match[1]
    try:
        return _freeze_value(json.loads(text, parse_constant=_reject_constant))
    except (ValueError, RecursionError):
        return None


def _find_last_number(text: str) -> Decimal | None:
    numbers = _NUMBER_PATTERN.findall(text)
    if not numbers:
        return None
    minus, digits, denominator = numbers[-1]
    value = Decimal(("-" if minus else "") + digits.replace(",", ""))
    return value / Decimal(denominator) if denominator else value


def _is_json_container(text: str) -> bool:
    value = _parse_json(text, text)
    return value is not None and value[0] in ("object", "array")


def _is_short(text: str) -> bool:
    return len(_TOKEN_PATTERN.findall(text)) <= _MAX_SHORT_ANSWER_WORDS


def _ends_with_number(text: str) -> bool:
    return any(character.isdigit() for character in text[-_MAX_CHARACTERS_AFTER_NUMBER:])
