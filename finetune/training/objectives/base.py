"""The interface between the trainer and a loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.data.microbatches import Microbatch
from finetune.data.sample_groups import SampleGroup, list_samples
from finetune.engine.parallel import ParallelModel


@dataclass(frozen=True)
class StepBatch:
    """One optimizer step's data."""

    # The groups of all ranks.
    groups: list[SampleGroup]
    # This rank's microbatches. Every rank has the same number.
    microbatches: list[Microbatch]
    # The result of `Objective.compute_normalizer`.
    normalizer: float

    def normalize(self, values: Tensor) -> Tensor:
        """Return the detached float64 sum of `values` over the normalizer, to use as a metric."""
        return values.detach().sum(dtype=torch.float64) / self.normalizer


@dataclass(frozen=True)
class LossOutput:
    """One microbatch's results. `loss` and `metrics` add up, over microbatches and ranks."""

    # A differentiable scalar.
    loss: Tensor
    # (targets,): each target's detached cross-entropy, to attribute the loss to rows and sources.
    target_losses: Tensor
    # Scalars for the metrics file, `loss` among them. The keys are the same in every microbatch.
    metrics: dict[str, Tensor]


class Objective(ABC):
    """A loss. The result of a step must not depend on how it is split into microbatches."""

    def compute_normalizer(self, groups: list[SampleGroup]) -> float:
        """Return what the step's summed loss is divided by: by default, its target count."""
        return sum(int(np.count_nonzero(sample.mask)) for sample in list_samples(groups))

    def prepare_step(self, batch: StepBatch) -> None:  # noqa: B027
        """Compute what needs the whole step, before `compute_loss`. Called on all ranks."""

    def raise_deferred_error(self) -> None:  # noqa: B027
        """Raise the error that made the step's loss NaN, if there is one. Called on all ranks."""

    @abstractmethod
    def compute_loss(
        self, parallel_model: ParallelModel, batch: StepBatch, microbatch: Microbatch
    ) -> LossOutput:
        """Run `microbatch` through `run_forward`, and return its part of the step's loss.

        Collective operation. A microbatch may have no samples; the loss must still depend on the
        model's output, so that every rank runs the backward pass.
        """
