"""Detects overfitting, incomplete convergence and spikes in a run's loss curves."""

from typing import NamedTuple

import numpy as np

from finetune.monitoring.report.history import RunHistory, Series

# Two losses differ if they are apart by both of these: a fraction of the first, and nats per token.
_MIN_RELATIVE_CHANGE = 0.02
_MIN_ABSOLUTE_CHANGE = 0.01
# The final slope is fitted to the points after this fraction of the cumulative learning rate.
_FINAL_PHASE_START = 0.55
_MIN_FINAL_PHASE_SPAN = 0.1
_MIN_TRAINING_POINTS = 5
# A loss has not converged if the last third of training has this fraction of its whole decrease,
# or lowers it by this fraction of its final value and by `_MIN_FINAL_DECREASE`.
_FINAL_DECREASE_FRACTION = 0.15
_MIN_FINAL_DECREASE = 0.05
# A loss that ends below this has converged, whatever its slope.
_CONVERGED_LOSS = 0.05
_MIN_SPIKE_WINDOW = 5
_MAX_SPIKE_WINDOW = 25


class FinalTrend(NamedTuple):
    """The decrease of a loss over the last third of the cumulative learning rate."""

    loss_name: str
    decrease: float
    is_still_falling: bool


def _compare_losses(before: float, after: float) -> int:
    """Return 1 if `after` is clearly lower than `before`, -1 if clearly higher, and else 0."""
    threshold = max(_MIN_RELATIVE_CHANGE * before, _MIN_ABSOLUTE_CHANGE)
    return int(before - after > threshold) - int(after - before > threshold)


def compare_eval_losses(run: RunHistory) -> int | None:
    """Compare the first eval loss with the last, or return None if there are not two."""
    losses = run.eval_losses.values
    return _compare_losses(losses[0], losses[-1]) if len(losses) > 1 else None


def compare_training_losses(run: RunHistory, step: int) -> int:
    """Compare the training loss just after `step` with the final one, as `_compare_losses` does.

    Each is a mean over a third of the remaining steps. A difference within noise gives 0.
    """
    steps, losses = run.get_train_series("loss")
    losses = losses[steps >= step]
    window_size = len(losses) // 3
    if window_size < 2:
        return 0
    first, last = losses[:window_size], losses[-window_size:]
    standard_error = np.sqrt((first.var(ddof=1) + last.var(ddof=1)) / window_size)
    if abs(first.mean() - last.mean()) < 2 * standard_error:
        return 0
    return _compare_losses(first.mean(), last.mean())


def find_minimum_before_rise(eval_losses: Series) -> int | None:
    """Return the index of the lowest loss, if the loss first fell to it and has since risen."""
    values = eval_losses.values
    if len(values) < 3:
        return None
    min_index = int(values.argmin())
    has_risen = _compare_losses(values[min_index], values[-1]) < 0
    return min_index if min_index > 0 and has_risen else None


def fit_final_trend(run: RunHistory) -> FinalTrend | None:
    """Return the trend at the end of training, or None if there are too few points to fit one.

    Progress is the cumulative learning rate, because a decaying schedule flattens every curve
    that is drawn against steps. The training loss substitutes for the eval loss only in the first
    epoch, in which each sample is new to the model.
    """
    rate_steps, rates = run.get_train_series("lr")
    if not rates.sum():
        return None
    cumulative_rates = np.cumsum(rates) / rates.sum()
    curves = [("eval loss", run.eval_losses, 2)]
    if run.train_records[-1].get("epoch", np.inf) <= 1:
        curves.append(("training loss", run.get_train_series("loss"), _MIN_TRAINING_POINTS))
    for loss_name, (steps, losses), min_point_count in curves:
        progress = np.interp(steps, rate_steps, cumulative_rates, left=0)
        is_final = progress >= _FINAL_PHASE_START
        if is_final.sum() < min_point_count or np.ptp(progress[is_final]) < _MIN_FINAL_PHASE_SPAN:
            continue
        slope, slope_error, final_loss = _fit_line(progress[is_final] - 1, losses[is_final])
        decrease = -slope / 3
        initial_loss = losses[: max(len(losses) // 50, 1)].mean()
        is_large = decrease > _FINAL_DECREASE_FRACTION * (initial_loss - final_loss) or (
            decrease > max(_FINAL_DECREASE_FRACTION * final_loss, _MIN_FINAL_DECREASE)
        )
        is_significant = decrease > _MIN_ABSOLUTE_CHANGE and -slope > 2 * slope_error
        is_still_falling = is_large and is_significant and final_loss > _CONVERGED_LOSS
        return FinalTrend(loss_name, decrease, bool(is_still_falling))
    return None


def _fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Return the least-squares slope, its standard error, and the intercept."""
    slope, intercept = np.polyfit(x, y, 1)
    residual_variance = np.square(y - slope * x - intercept).sum() / max(len(x) - 2, 1)
    return slope, np.sqrt(residual_variance / (len(x) * x.var())), intercept


def find_loss_spikes(steps: np.ndarray, losses: np.ndarray) -> list[int]:
    """Return the steps whose loss is far above the median of the preceding window.

    The excess must be above half of that median, 12 median absolute deviations, and 0.25.
    """
    window_size = min(_MAX_SPIKE_WINDOW, len(losses) // 2)
    if window_size < _MIN_SPIKE_WINDOW:
        return []
    windows = np.lib.stride_tricks.sliding_window_view(losses[:-1].astype(np.float32), window_size)
    medians = _compute_row_medians(windows)
    deviations = _compute_row_medians(np.abs(windows - medians[:, None]))
    # A window with unusually low variance must not lower the threshold.
    deviations = np.maximum(deviations, np.median(deviations))
    # The absolute minimum applies near zero, where noise alone can double the loss.
    thresholds = np.maximum(np.maximum(medians / 2, 12 * deviations), 0.25)
    is_spike = losses[window_size:] - medians > thresholds
    return steps[window_size:][is_spike].tolist()


def _compute_row_medians(windows: np.ndarray) -> np.ndarray:
    # Sorting short rows is several times faster than `np.median`.
    return np.sort(windows, axis=1)[:, windows.shape[1] // 2]
