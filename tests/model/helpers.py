"""The tests' only direct calls to the engine's loss and forward pass, and reference results."""

import numpy as np
import torch
from torch.nn import functional

from finetune.data.microbatches import Microbatch
from finetune.engine.forward import run_forward
from finetune.engine.parallel import ParallelConfig, ParallelModel
from model.packed_batch import PackedBatch
from model.stacking import list_stored_names
from tests.support.ranks import SINGLE_RANK


def compute_packed_loss(model, samples):
    """Return the summed cross-entropy of `samples` as one microbatch, as training computes it."""
    microbatch = Microbatch.from_samples(
        samples, range(len(samples)), model.config.longrope_threshold
    )
    parallel_model = ParallelModel(model, SINGLE_RANK, ParallelConfig(model.dtype))
    loss, _ = run_forward(parallel_model, microbatch).compute_cross_entropy()
    return loss


@torch.no_grad()
def compute_hidden_states(parallel_model, packed):
    """Return the final hidden states of a model that may be sharded."""
    indices = np.arange(len(packed))
    microbatch = Microbatch(packed, [], [], [], indices, packed.tokens, indices)
    return run_forward(parallel_model, microbatch).hidden


def compute_unpacked_loss(model, samples):
    """Return the summed cross-entropy from the reference backend, one sample at a time."""
    model.use_reference_backend = True
    total = 0
    for sample in samples:
        logits = model.compute_logits(model(PackedBatch.from_sequences([sample.tokens])))
        labels = torch.tensor(sample.tokens[sample.mask], device=logits.device)
        total += functional.cross_entropy(logits[:-1][sample.mask[1:]], labels, reduction="sum")
    model.use_reference_backend = False
    return total


def compute_gradients(model, loss):
    """Return the gradient of each trainable parameter, by name."""
    trainable = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    return dict(zip(trainable, torch.autograd.grad(loss, list(trainable.values())), strict=True))


def split_by_stored_name(model, tensors):
    """Convert tensors that have the names and shapes of parameters to one per stored tensor."""
    stored = {}
    for name, tensor in tensors.items():
        names = list_stored_names(model, name)
        stored |= zip(names, tensor.chunk(len(names)), strict=True)
    return stored
