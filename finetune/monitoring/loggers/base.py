"""The interface between `MetricsSender` and a logging client."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from finetune.core.config.train_args import TrainArgs
from model.formats.json_file import Json


class MetricPoint(NamedTuple):
    """The metrics of one split at one step. A step's "train" point precedes its "eval" point."""

    split: str
    step: int
    values: dict[str, float]
    # Fixed at creation, so that a retried request is identical to the original.
    timestamp: float
    # True if an earlier process produced it.
    from_history: bool = False


@dataclass
class Logger(ABC):
    """A logging client. `MetricsSender` calls it from a background thread."""

    display_name: ClassVar[str]

    args: TrainArgs
    run_id: str
    config: Json
    # The first step that this process trains. It may also evaluate the step before.
    first_step: int

    @property
    def run_dir(self) -> Path:
        """The run directory, under which clients write their local files."""
        return Path(self.args.run_dir)

    @abstractmethod
    def connect(self) -> None:
        """Create or resume the run. Called again after an outage, until it succeeds."""

    @abstractmethod
    def is_logged(self, point: MetricPoint) -> bool:
        """Whether an earlier process already logged `point`."""

    @abstractmethod
    def send(self, points: list[MetricPoint]) -> None:
        """Log `points`, which are in step order. After an outage they are passed again."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Flush and end the run. `finished` is False if training was interrupted or failed."""

    @abstractmethod
    def is_outage(self, error: Exception) -> bool:
        """Whether `error` is a network or server failure that a retry can resolve."""
