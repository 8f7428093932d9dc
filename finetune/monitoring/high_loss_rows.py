"""Tracks the training rows whose loss is highest relative to the rows trained at the same time."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from finetune.core import atomic
from model.formats.json_file import Json

if TYPE_CHECKING:
    from finetune.data.samples import Sample

_MAX_TRACKED_ROWS = 100
# Later observations are ignored, because by then the model has memorized even a mislabelled row.
_MAX_OBSERVATIONS = 8
# A step with fewer samples of a source takes the median over this many of the most recent ones.
_MIN_MEDIAN_WINDOW = 32
# Added to both terms of a loss ratio, so that noise near zero does not produce a high ratio.
_LOSS_OFFSET = 0.1
_MAX_EXCERPT_TOKENS = 200

Decoder = Callable[[Sequence[int]], str]


class _Observation(NamedTuple):
    """A row's mean loss per target token in one step, and the median of its source at that step."""

    step: int
    loss: float
    median_loss: float

    @property
    def loss_ratio(self) -> float:
        return (self.loss + _LOSS_OFFSET) / (self.median_loss + _LOSS_OFFSET)


@dataclass
class _TrackedRow:
    # Replaced by its location and decoded text when the row is first written.
    content: "Sample | Json"
    observations: list[_Observation] = field(default_factory=list)
    # The mean over `observations`.
    loss_ratio: float = 0.0

    def add_observation(self, observation: _Observation) -> None:
        if len(self.observations) < _MAX_OBSERVATIONS:
            self.observations.append(observation)
            self.loss_ratio += (observation.loss_ratio - self.loss_ratio) / len(self.observations)


class HighLossTracker:
    """Ranks rows by the ratio of their loss to the median loss at the same step.

    The loss itself would select the rows of the first steps. The state is kept in `path` and not
    in a checkpoint, because it contains training text and checkpoints are uploaded. With
    `path=None`, as on every rank except rank 0, the tracker does nothing.
    """

    def __init__(self, path: Path | None, decode: Decoder, resumed_step: int) -> None:
        """Load the observations up to `resumed_step` from `path`, and discard any later ones."""
        self._path = path
        self._decode = decode
        self._rows: dict[tuple[str, int], _TrackedRow] = {}
        self._recent_losses: dict[int, list[float]] = defaultdict(list)
        if path and path.exists():
            if resumed_step:
                self._load_state(read_high_loss_file(path), resumed_step)
            self.write_file()

    def record_step(self, step: int, samples: list["Sample"], summed_losses: np.ndarray) -> None:
        """Record each sample's cross-entropy, summed over its targets, with shape (samples,)."""
        if not self._path:
            return
        losses_by_source: dict[int, list[tuple[Sample, float]]] = defaultdict(list)
        for sample, summed_loss in zip(samples, summed_losses.tolist(), strict=True):
            if target_count := int(np.count_nonzero(sample.mask)):
                losses_by_source[sample.source].append((sample, summed_loss / target_count))
        for source, sample_losses in losses_by_source.items():
            window = self._recent_losses[source]
            window += [loss for _, loss in sample_losses]
            median_loss = median(window[-max(len(sample_losses), _MIN_MEDIAN_WINDOW) :])
            del window[:-_MIN_MEDIAN_WINDOW]
            for sample, loss in sample_losses:
                key = (str(sample.file), sample.row)
                if key not in self._rows and loss > median_loss:
                    self._rows[key] = _TrackedRow(sample)
                if row := self._rows.get(key):
                    row.add_observation(_Observation(step, loss, median_loss))
        if len(self._rows) > _MAX_TRACKED_ROWS:
            ranked_keys = sorted(self._rows, key=lambda key: -self._rows[key].loss_ratio)
            for key in ranked_keys[_MAX_TRACKED_ROWS:]:
                del self._rows[key]

    def write_file(self) -> None:
        """Atomically write the rows in descending order. An I/O error must not end a run."""
        if not self._path:
            return
        records = []
        for row in sorted(self._rows.values(), key=attrgetter("loss_ratio"), reverse=True):
            if not isinstance(row.content, dict):
                row.content = self._describe_sample(row.content)
            peak = max(row.observations, key=attrgetter("loss_ratio"))
            statistics = {"loss_ratio": row.loss_ratio, "observations": row.observations}
            records.append(row.content | peak._asdict() | statistics)
        state = {"rows": records, "recent_losses": self._recent_losses}
        with suppress(OSError):
            atomic.write_text(self._path, json.dumps(state))

    def _load_state(self, state: Json, resumed_step: int) -> None:
        for source, losses in state["recent_losses"].items():
            self._recent_losses[int(source)] = losses
        for record in state["rows"]:
            row = _TrackedRow(record)
            for observation in map(_Observation._make, record["observations"]):
                if observation.step <= resumed_step:
                    row.add_observation(observation)
            if row.observations:
                self._rows[record["file"], record["row"]] = row

    def _describe_sample(self, sample: "Sample") -> Json:
        """Return the sample's location, and the text before and from its first target."""
        first_target = int(sample.mask.argmax())
        # The only context of a document is its first token.
        boundary = first_target if first_target > 1 else 0
        start, stop = max(boundary - _MAX_EXCERPT_TOKENS, 0), boundary + _MAX_EXCERPT_TOKENS
        prompt = self._decode(sample.tokens[start:boundary].tolist())
        answer = self._decode(sample.tokens[boundary:stop].tolist())
        return {
            "file": str(sample.file),
            "row": sample.row,
            "line": sample.line,
            "prompt": f"…{prompt}" if start else prompt,
            "answer": f"{answer}…" if stop < len(sample.tokens) else answer,
        }


def read_high_loss_file(path: Path) -> Json:
    """Return what `HighLossTracker.write_file` wrote; no rows if `path` is missing or corrupt."""
    with suppress(OSError, ValueError):
        state = json.loads(path.read_bytes())
        if isinstance(state, dict) and {"rows", "recent_losses"} <= state.keys():
            return state
    return {"rows": [], "recent_losses": {}}
