"""A user's loss function of one sample's target log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.core.errors import UserError
from finetune.core.user_code import UserCodeGuard
from finetune.data.microbatches import Microbatch
from finetune.data.sample_fields import SampleFields
from finetune.engine.forward import run_forward
from finetune.engine.parallel import ParallelModel
from finetune.training.objectives.base import LossOutput, Objective, StepBatch
from model.formats.json_file import Json


@dataclass(frozen=True)
class LossSample:
    """The second argument of a loss function.

    Attributes:
        fields: The row as it is in the data, without its null fields.
        tokens: The sample's token ids, with shape (length,).
        mask: True where the token is a target, with shape (length,).
        origin: The row's file and line, for messages.
    """

    fields: Json
    tokens: np.ndarray
    mask: np.ndarray
    origin: str


class CustomObjective(Objective):
    """The sum of `function(logprobs, sample)` over the samples, divided by the target count."""

    def __init__(
        self, function: Callable[..., Any], sample_fields: SampleFields, guard: UserCodeGuard
    ) -> None:
        self._function = function
        self._sample_fields = sample_fields
        self._guard = guard

    def compute_loss(
        self, parallel_model: ParallelModel, batch: StepBatch, microbatch: Microbatch
    ) -> LossOutput:
        logprobs = run_forward(parallel_model, microbatch).compute_logprobs()
        # The function is differentiated apart from the model. If it raises, the model's backward
        # pass and its collectives still run, and the NaN prevents the update on all ranks.
        losses, gradient = logprobs.new_full((1,), torch.nan), torch.zeros_like(logprobs)
        if not self._guard.has_failed:
            with self._guard.defer_errors("loss_function"):
                losses, gradient = self._differentiate(logprobs.detach(), microbatch)
        target_losses = -logprobs.detach()
        metrics = {"loss": batch.normalize(losses), "loss_ce": batch.normalize(target_losses)}
        return LossOutput((logprobs * gradient).sum() / batch.normalizer, target_losses, metrics)

    def raise_deferred_error(self) -> None:
        self._guard.raise_if_failed()

    def _differentiate(self, logprobs: Tensor, microbatch: Microbatch) -> tuple[Tensor, Tensor]:
        """Return each sample's loss, and the gradient of their sum with respect to `logprobs`."""
        logprobs.requires_grad_()
        target_counts = [int(np.count_nonzero(sample.mask)) for sample in microbatch.samples]
        losses = [0 * logprobs.sum()]
        for sample, values in zip(microbatch.samples, logprobs.split(target_counts), strict=True):
            fields = self._sample_fields.get_fields(sample)
            argument = LossSample(fields, sample.tokens.copy(), sample.mask.copy(), sample.origin)
            try:
                loss = self._function(values.clone(), argument)
            except Exception as error:
                error.add_note(f"loss_function was called for {sample.origin}")
                raise
            losses.append(_convert_loss(loss, sample.origin, logprobs.device))
        stacked_losses = torch.stack(losses)
        [gradient] = torch.autograd.grad(stacked_losses.sum(), logprobs)
        return stacked_losses.detach(), gradient


def _convert_loss(loss: Any, origin: str, device: torch.device) -> Tensor:
    """Return a float32 scalar. The only valid constant is 0, which skips the sample."""
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise UserError(
            f"loss_function returned a tensor of shape {tuple(loss.shape)} for {origin}. Return "
            "the sum over the sample's targets, such as -logprobs.sum()."
        )
    is_differentiable = isinstance(loss, Tensor) and loss.requires_grad
    if not is_differentiable and not (isinstance(loss, Tensor | int | float) and loss == 0):
        raise UserError(
            f"loss_function returned {loss!r} for {origin}, which has no gradient. Return a tensor "
            "that is computed from logprobs, without item() or detach()."
        )
    return torch.as_tensor(loss).to(device, torch.float32).reshape(())
