"""Reduces each answer's scores to a metric's value and its 95% confidence interval."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from model.formats.json_file import Json

_TAIL_PROBABILITY = 0.025
_RESAMPLE_COUNT = 1000


def summarize_predictions(predictions: list[Json], names: list[str]) -> Json:
    """Return the keys that an eval record gains. A metric without any score is left out."""
    metrics, intervals = {}, {}
    for name in names:
        scores = np.array([line[name] for line in predictions if line[name] is not None])
        if not len(scores):
            continue
        is_binary = bool(np.isin(scores, (0, 1)).all())
        statistic = _build_statistic(predictions, name, scores)
        metrics[name] = statistic(np.arange(len(scores)))
        # All resamples of equal scores are equal, so a bootstrap would claim certainty.
        if is_binary and (name != "macro_f1" or scores.min() == scores.max()):
            low, high = compute_wilson_interval(float(scores.mean()), len(scores))
        else:
            low, high = _compute_bootstrap_interval(statistic, len(scores))
        intervals[name] = {"low": low, "high": high, "count": len(scores)}
    return {"metrics": metrics, "metric_intervals": intervals, "answer_count": len(predictions)}


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Return the Wilson score interval of `proportion` among `count` trials."""
    z = NormalDist().inv_cdf(1 - _TAIL_PROBABILITY)
    center = proportion * count + z**2 / 2
    radius = z * math.sqrt(proportion * (1 - proportion) * count + z**2 / 4)
    low, high = (center - radius) / (count + z**2), (center + radius) / (count + z**2)
    return (0.0 if proportion == 0 else low), (1.0 if proportion == 1 else high)


def _build_statistic(
    predictions: list[Json], name: str, scores: np.ndarray
) -> Callable[[np.ndarray], float]:
    """Return the metric as a function of the indices of the answers to include."""
    if name != "macro_f1":
        return lambda indices: float(scores[indices].mean())
    labels = dict.fromkeys([None, *(line["expected_label"] for line in predictions)])
    label_indices = {label: index for index, label in enumerate(labels)}
    expected = np.array([label_indices[line["expected_label"]] for line in predictions])
    predicted = np.array([label_indices[line["predicted_label"]] for line in predictions])

    def compute_macro_f1(indices: np.ndarray) -> float:
        correct_counts = np.bincount(expected[indices], scores[indices], len(labels))
        expected_counts = np.bincount(expected[indices], minlength=len(labels))
        totals = expected_counts + np.bincount(predicted[indices], minlength=len(labels))
        is_present = expected_counts > 0
        return float(np.mean(2 * correct_counts[is_present] / totals[is_present]))

    return compute_macro_f1


def _compute_bootstrap_interval(
    statistic: Callable[[np.ndarray], float], count: int
) -> tuple[float, float]:
    generator = np.random.RandomState(0)
    values = [statistic(generator.randint(count, size=count)) for _ in range(_RESAMPLE_COUNT)]
    low, high = np.quantile(values, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return float(low), float(high)
