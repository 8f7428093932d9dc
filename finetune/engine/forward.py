"""One microbatch's forward pass, and the losses that can be taken from its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.data.microbatches import Microbatch
from finetune.engine.parallel import ParallelModel
from model.ops import cross_entropy
from model.ops.compilation import Compiler, compile_pointwise, run_eagerly
from model.ops.reference import ActivationHook
from model.packed_batch import to_device


@dataclass(frozen=True)
class ModelOutput:
    """A forward pass's result for a microbatch's targets. Logits are never held whole."""

    # (targets, dim), after the final norm.
    hidden: Tensor
    # (vocabulary, dim). Under FSDP it is valid until the backward pass or `reshard`.
    output_weight: Tensor
    # (targets,)
    labels: Tensor
    # If requested: each block's (tokens, dim) output, the last one after the final norm.
    block_outputs: list[Tensor]
    compiler: Compiler

    def compute_logprobs(self) -> Tensor:
        """Return each label's differentiable log-probability, (targets,) in float32."""
        return cross_entropy.compute_logprobs(self.hidden, self.output_weight, self.labels)

    def compute_cross_entropy(
        self, scale: float = 1.0, loss_weight: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the scaled sum of `-compute_logprobs()` and its detached terms, but faster."""
        return cross_entropy.compute_cross_entropy(
            self.hidden, self.output_weight, self.labels, scale, self.compiler, loss_weight
        )


def run_forward(
    parallel_model: ParallelModel,
    microbatch: Microbatch,
    *,
    keep_block_outputs: bool = False,
    adapted: bool = True,
    hook: ActivationHook | None = None,
) -> ModelOutput:
    """Run the model, without its adapters unless `adapted`. Collective operation."""
    hidden, block_outputs = parallel_model(microbatch, keep_block_outputs, adapted, hook)
    model = parallel_model.model
    return ModelOutput(
        hidden,
        # FSDP leaves the root module's own parameters all-gathered after a forward pass.
        model.output_weight,
        to_device(microbatch.labels, hidden.device),
        block_outputs,
        compile_pointwise if model.is_compiled else run_eagerly,
    )


def add_by_sample(totals: Tensor, microbatch: Microbatch, values: Tensor) -> None:
    """Add `values` (targets, ...) to the float64 `totals` (samples, ...) of their samples."""
    sample_indices = to_device(microbatch.target_sample_ids, totals.device)
    totals.index_add_(0, sample_indices, values.to(torch.float64))
