"""Builds the report's charts. A chart is a dict with a `title` and Plotly traces in `data`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from html import escape

import numpy as np

from finetune.core.escaping import escape_control_characters
from finetune.monitoring.report.history import RunHistory, Series, extract_series
from model.formats.json_file import Json

_COLORS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#475569")
_MAX_CURVE_POINTS = 2000
# A comparison divides the limits on points and steps by its run count, up to this divisor.
_MAX_LIMIT_DIVISOR = 10
# A training curve with at least this many points is drawn without markers.
_MIN_POINTS_WITHOUT_MARKERS = 12
_MAX_HEAT_MAP_STEPS = 100
# The training metrics that have a chart of their own.
_TRAIN_METRIC_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "wps": "Tokens per second",
    "peak_memory_gib": "Peak memory (GiB)",
}
_DISTILLATION_TERM_LABELS = {
    "loss_ce": "cross-entropy",
    "loss_kldiv": "KL",
    "loss_squarehead": "SquareHead",
}
# The keys are (tensor kind, metric) pairs of the probe, in display order.
_HEAT_MAP_TITLES = {
    ("lora", "update_ratio"): "LoRA update norm relative to the base weight",
    ("val_activations", "cka"): "Activation similarity to step 0 (CKA)",
    ("train_gradients", "norm"): "Gradient norm",
    ("lora", "rank_used"): "Fraction of the LoRA rank in use",
    ("val_gradients", "effective_rank"): "Gradient effective rank",
    ("weights", "effective_rank"): "Weight effective rank",
    ("weights", "norm"): "Weight norm",
    ("val_activations", "norm"): "Activation norm",
}
# The values of one heat map, by (block index, step).
_HeatMapCells = dict[tuple[int, int], float]


def get_color(index: int) -> str:
    """Return the color of a chart's trace, or of a comparison's run, at `index`."""
    return _COLORS[index % len(_COLORS)]


def build_curves(runs: list[RunHistory]) -> list[Json]:
    """Return the line charts. Each has the traces of all `runs`."""
    is_comparison = len(runs) > 1
    max_points = _MAX_CURVE_POINTS // min(len(runs), _MAX_LIMIT_DIVISOR)
    traces_by_title: dict[str, list[Json]] = defaultdict(list)
    for run_index, run in enumerate(runs):
        for title, label, series in _iterate_series(run):
            if not len(series.steps):
                continue
            has_markers = label == "eval" or len(series.steps) < _MIN_POINTS_WITHOUT_MARKERS
            if is_comparison:
                # Each label has its own chart, so that a color identifies a run.
                title, label = f"{title}: {label}" if label else title, run.name
            traces = traces_by_title[title]
            steps, values = _downsample_series(series, max_points)
            traces.append(
                {
                    # Plotly parses trace names as HTML.
                    "name": escape(escape_control_characters(label), quote=False),
                    "showlegend": bool(label) and not is_comparison,
                    "mode": "lines+markers" if has_markers else "lines",
                    "line": {
                        "color": get_color(run_index if is_comparison else len(traces)),
                        "width": 2.5 if has_markers else 1.3,
                    },
                    "x": steps.tolist(),
                    "y": [float(f"{value:.5g}") for value in values.tolist()],
                }
            )
    return [{"title": title, "data": traces} for title, traces in traces_by_title.items()]


def build_heat_maps(run: RunHistory, run_count: int) -> list[Json]:
    """Return one group per probe metric, as a dict with a `title` and `charts`.

    A group has one heat map of blocks against steps for each layer suffix, such as `attention.wv`.
    """
    all_steps = run.probes.steps
    stride = len(all_steps) * min(run_count, _MAX_LIMIT_DIVISOR) // _MAX_HEAT_MAP_STEPS + 1
    steps = sorted({*all_steps[::stride], *all_steps[-1:]})
    cells_by_metric: dict[tuple[str, str], dict[str, _HeatMapCells]] = defaultdict(dict)
    for row in run.probes.iterate_metrics(steps):
        _, block, suffix = row["layer"].split(".", 2)
        metric_key = (row["tensor"], row["metric"])
        if metric_key in _HEAT_MAP_TITLES and ".ov." not in suffix:
            cells = cells_by_metric[metric_key].setdefault(suffix, {})
            cells[int(block), row["step"]] = row["value"]
    groups = []
    for metric_key, title in _HEAT_MAP_TITLES.items():
        if metric_key not in cells_by_metric:
            continue
        charts = [
            {"title": suffix, "data": [_build_heat_map_trace(cells, steps)]}
            for suffix, cells in sorted(cells_by_metric[metric_key].items())
        ]
        group_title = f"{run.name}: {title}" if run_count > 1 else title
        groups.append({"title": group_title, "charts": charts})
    return groups


def _build_heat_map_trace(cells: _HeatMapCells, steps: list[int]) -> Json:
    blocks = sorted({block for block, _ in cells})
    return {
        "type": "heatmap",
        "x": steps,
        "y": blocks,
        "z": [[cells.get((block, step)) for step in steps] for block in blocks],
        "colorscale": "Viridis",
        "colorbar": {"thickness": 10},
    }


def _iterate_series(run: RunHistory) -> Iterator[tuple[str, str, Series]]:
    """Yield `(chart title, trace label, series)` for each curve. A series may be empty."""
    yield "Loss", "training", run.get_train_series("loss")
    yield "Loss", "eval", extract_series(run.eval_records, "eval_loss")
    for metric in _list_nested_keys(run.eval_records, "metrics"):
        yield "Task score", metric, extract_series(run.eval_records, "metrics", metric)
    for task in _list_nested_keys(run.eval_records, "icl"):
        yield "Task accuracy", task, extract_series(run.eval_records, "icl", task, "accuracy")
    if run.train_records and "loss_ce" in run.train_records[-1]:
        for key, label in _DISTILLATION_TERM_LABELS.items():
            yield "Distillation terms", label, run.get_train_series(key)
    for key, title in _TRAIN_METRIC_TITLES.items():
        yield title, "", run.get_train_series(key)
    for split, records in (("Training", run.train_records), ("Eval", run.eval_records)):
        sources = _list_nested_keys(records, "sources")
        if len(sources) > 1:
            for source in sources:
                yield f"{split} loss by source", source, extract_series(records, "sources", source)


def _list_nested_keys(records: list[Json], field: str) -> list[str]:
    """Return the keys of `record[field]` over all records, in order of first appearance."""
    return list({key: None for record in records if field in record for key in record[field]})


def _downsample_series(series: Series, max_points: int) -> Series:
    """Keep the minimum and the maximum of each bucket of steps, which preserves every spike."""
    steps, values = series
    if len(steps) <= max_points:
        return series
    bucket_size = math.ceil(len(steps) / (max_points // 2))
    buckets = np.pad(values, (0, -len(values) % bucket_size), "edge").reshape(-1, bucket_size)
    offsets = np.arange(0, len(values), bucket_size)
    indices = sorted(
        {*(offsets + buckets.argmin(1)).tolist(), *(offsets + buckets.argmax(1)).tolist()}
    )
    return Series(steps[indices], values[indices])
