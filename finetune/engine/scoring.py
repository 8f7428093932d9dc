"""Computes the loss on samples without training on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from finetune.data.samples import Sample, SampleCollection
from finetune.engine.forward import add_by_sample, run_forward
from finetune.engine.parallel import ParallelModel
from model.ops.cross_entropy import score_labels

# Samples are split this many microbatches at a time: prefixes are shared, and memory is bounded.
_MICROBATCHES_PER_SPLIT = 16


@dataclass(frozen=True)
class Scorer:
    """A model with the microbatch size to evaluate it at."""

    parallel_model: ParallelModel
    max_microbatch_tokens: int
    # Called on every rank before each microbatch. It may raise to stop.
    before_microbatch: Callable[[], None]

    @contextmanager
    def eval_mode(self, gradients: bool = False) -> Iterator[None]:
        """Disable dropout for the block, and gradients too unless `gradients` is true."""
        was_training = self.parallel_model.training
        self.parallel_model.eval()
        with torch.set_grad_enabled(gradients):
            yield
        self.parallel_model.reshard()
        self.parallel_model.train(was_training)

    def score_samples(
        self, samples: SampleCollection | Sequence[Sample], lengths: np.ndarray
    ) -> np.ndarray:
        """Return (samples, 2): the summed loss, and how many targets were not the likeliest token.

        Collective operation. Every rank passes all the samples, and gets all the results.
        """
        parallel_model, max_tokens = self.parallel_model, self.max_microbatch_tokens
        distributed = parallel_model.distributed
        totals = torch.zeros(len(samples), 2, dtype=torch.float64, device=distributed.device)
        split_tokens = max_tokens * distributed.world_size * _MICROBATCHES_PER_SPLIT
        boundaries = np.flatnonzero(np.diff(np.cumsum(lengths) // split_tokens)) + 1
        for indices in np.split(np.arange(len(samples)), boundaries):
            selected = [samples[index] for index in indices.tolist()]
            for microbatch in parallel_model.split_microbatches(selected, max_tokens):
                self.before_microbatch()
                output = run_forward(parallel_model, microbatch)
                logprobs, highest = score_labels(output.hidden, output.output_weight, output.labels)
                scores = torch.stack([-logprobs, (highest > logprobs).float()], dim=1)
                add_by_sample(totals[indices[0] :], microbatch, scores)
        return distributed.all_reduce_sum(totals).cpu().numpy()


def compute_loss_by_source(
    losses: np.ndarray, target_counts: np.ndarray, sources: np.ndarray, source_names: list[str]
) -> dict[str, float]:
    """Return each source's mean loss, from each sample's summed loss, target count and source."""
    loss_sums = np.bincount(sources, losses)
    counts = np.bincount(sources, target_counts)
    return {
        source_names[source]: loss_sums[source] / counts[source]
        for source in np.flatnonzero(counts)
    }
