"""Computes the loss on held-out samples."""

import math

from finetune.data.samples import SampleCollection
from finetune.engine.scoring import Scorer, compute_loss_by_source
from model.formats.json_file import Json

# `math.exp` overflows above approximately 709.
_MAX_EXPONENT = 700


def compute_eval_loss(scorer: Scorer, samples: SampleCollection, source_names: list[str]) -> Json:
    """Return the mean loss per target token, in total and by source. Collective operation."""
    losses = scorer.score_samples(samples, samples.lengths)[:, 0]
    target_counts = samples.index["targets"]
    source_indices = samples.index["source"]
    mean_loss = float(losses.sum() / target_counts.sum())
    return {
        "eval_loss": mean_loss,
        "perplexity": math.exp(min(mean_loss, _MAX_EXPONENT)),
        "target_tokens": int(target_counts.sum()),
        "sources": compute_loss_by_source(losses, target_counts, source_indices, source_names),
    }
