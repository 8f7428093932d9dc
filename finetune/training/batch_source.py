"""Where a step's samples come from."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from finetune.data.batch_sampler import BatchSampler
from finetune.data.sample_groups import SampleGroup


class BatchSource(Protocol):
    """Supplies each step's sample groups."""

    # If false, the trainer may request a step's groups before the previous step has ended.
    depends_on_model: ClassVar[bool]

    def get_batch(self, step: int) -> list[SampleGroup]:
        """Return the groups of `step`, counted from 1: the same on all ranks and after a resume."""


@dataclass(frozen=True)
class DatasetBatchSource:
    """The dataset's samples in the sampler's order, each as a group of its own."""

    depends_on_model: ClassVar[bool] = False
    sampler: BatchSampler

    def get_batch(self, step: int) -> list[SampleGroup]:
        return [SampleGroup((sample,)) for sample in self.sampler.get_samples(step)]
