"""Teaches a base model the token that ends an answer, if pre-training never used that token.

The output rows of unused tokens are almost equal, so no hidden state can single one of them out,
and LoRA cannot learn to stop. Training the row at the run's learning rate takes too many steps. It
is therefore fitted before the first step, by logistic regression on the model's hidden states.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.checkpointing.output_rows import OutputRows
from finetune.data.samples import Sample, SampleCollection
from finetune.data.tokenization import Tokenizer
from finetune.engine.forward import run_forward
from finetune.engine.model_source import ModelSource
from finetune.engine.parallel import ParallelModel, get_local_shard
from finetune.engine.scoring import Scorer

# The output rows of tokens that were never targets in pre-training converge to one direction.
_UNTRAINED_COSINE = 0.995
# Unused control tokens have ids near each other, and unused padding rows are the last ones.
_NEIGHBOR_COUNT = 256
# The limits of the subset of the training data that a row is fitted to.
_MAX_SAMPLES = 64
_MAX_TARGETS = 2**14
# A row is kept if its token already has this median probability at the end of an answer.
_TRAINED_PROBABILITY = 0.05
_LOGITS_CHUNK_ROWS = 128


def select_fitting_samples(samples: SampleCollection, seed: int) -> list[Sample]:
    """Return a seeded subset of the chats in `samples`, with a bounded number of targets."""
    chats = samples.select(~samples.index["document"])
    indices = np.random.RandomState(seed).permutation(len(chats))[:_MAX_SAMPLES]
    target_counts = chats.index["targets"][indices]
    preceding_counts = np.cumsum(target_counts) - target_counts
    return [chats[index] for index in indices[preceding_counts < _MAX_TARGETS]]


def find_untrained_stop_ids(
    base: ModelSource, tokenizer: Tokenizer, samples: Sequence[Sample]
) -> list[int]:
    """Return the stop tokens that end `samples`, and that `base` seems not to have learned."""
    if base.random_seed is not None:
        return []
    stop_ids = {int(sample.tokens[-1]) for sample in samples} & tokenizer.stop_ids
    return [
        token_id
        for token_id in sorted(stop_ids)
        if token_id in tokenizer.undeclared_stop_ids
        or (base.has_local_weights() and not _is_trained(base, token_id))
    ]


def fit_stop_rows(scorer: Scorer, samples: Sequence[Sample], stop_ids: list[int]) -> OutputRows:
    """Fit the output rows of `stop_ids`, and set them in the model. Collective operation.

    Returns the rows that were replaced.
    """
    parallel_model = scorer.parallel_model
    distributed = parallel_model.distributed
    hidden_parts, label_parts = [], []
    with scorer.eval_mode():
        for microbatch in parallel_model.split_microbatches(samples, scorer.max_microbatch_tokens):
            output = run_forward(parallel_model, microbatch)
            hidden_parts.append(output.hidden)
            label_parts.append(output.labels)
        hidden = torch.cat(distributed.all_gather(torch.cat(hidden_parts)))
        labels = torch.cat(distributed.all_gather(torch.cat(label_parts)))
        weight = output.output_weight.detach().to(hidden.dtype)
        fitted_rows = distributed.run_on_rank_zero(
            lambda: [_fit_row(hidden, labels == index, weight, index) for index in stop_ids]
        )
    rows = {index: row for index, row in zip(stop_ids, fitted_rows, strict=True) if row}
    _set_output_rows(parallel_model, rows)
    return rows


def _is_trained(base: ModelSource, token_id: int) -> bool:
    """Whether the token's output row is not near zero, and differs from the likely unused rows."""
    output_weight = base.load_weights()[list(base.config.get_embedding_shapes())[-1]]
    start = max(token_id - _NEIGHBOR_COUNT, 0)
    stop = min(token_id + _NEIGHBOR_COUNT, output_weight.shape[0])
    rows = output_weight.slice_rows(start, stop).read().float()
    last_start = max(output_weight.shape[0] - _NEIGHBOR_COUNT, stop)
    last_rows = output_weight.slice_rows(last_start, output_weight.shape[0]).read().float()
    rows = torch.cat([rows, last_rows])
    row = rows[token_id - start]
    similar_count = (torch.cosine_similarity(rows, row) > _UNTRAINED_COSINE).sum()
    return bool(similar_count == 1 and row.norm() > 0.05 * rows.norm(dim=1).median())


def _fit_row(hidden: Tensor, is_end: Tensor, weight: Tensor, token_id: int) -> list[float] | None:
    """Return the row that minimizes the cross-entropy, or None if the current one suffices.

    `hidden` is (targets, dim), and `is_end` marks the targets that are `token_id`. With the other
    rows fixed, the token's probability is `sigmoid(hidden @ row - log_normalizer)`.
    """
    log_normalizers = []
    end_probabilities = torch.zeros(len(weight), device=weight.device)
    for chunk, chunk_is_end in zip(
        hidden.split(_LOGITS_CHUNK_ROWS), is_end.split(_LOGITS_CHUNK_ROWS), strict=True
    ):
        logits = functional.linear(chunk, weight).float()
        logits[:, token_id] = -torch.inf
        log_normalizers.append(logits.logsumexp(1))
        end_probabilities += logits[chunk_is_end].softmax(1).sum(0) / is_end.sum()
    log_normalizer = torch.cat(log_normalizers)
    hidden = hidden.float()
    log_odds = hidden @ weight[token_id].float() - log_normalizer
    if log_odds[is_end].sigmoid().median() > _TRAINED_PROBABILITY:
        return None

    # The prior is the mean row of the tokens that the model predicts instead, such as a newline.
    # The penalty is the squared distance from it, relative to the distance between typical rows.
    prior = (end_probabilities.to(weight.dtype) @ weight).float()
    typical_rows = weight[:: max(len(weight) // 4096, 1)].float()
    scale = (typical_rows - typical_rows.mean(0)).norm(dim=1).median()
    offset = torch.zeros_like(prior, requires_grad=True)
    optimizer = torch.optim.LBFGS([offset], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        log_odds = hidden @ (prior + scale * offset) - log_normalizer
        loss_sum = functional.binary_cross_entropy_with_logits(
            log_odds, is_end.float(), reduction="sum"
        )
        loss = loss_sum / is_end.sum() + offset.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (prior + scale * offset).tolist()


def _set_output_rows(parallel_model: ParallelModel, rows: OutputRows) -> None:
    weight = parallel_model.model.output_weight
    shard = get_local_shard(weight)
    local_rows = range(len(weight))
    if len(shard) < len(weight):
        local_rows = parallel_model.get_local_rows(len(weight))
    for token_id, row in rows.items():
        if token_id in local_rows:
            shard[token_id - local_rows.start] = torch.tensor(row)
