"""Knowledge distillation: cross-entropy, KL divergence from a teacher, and SquareHead."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from finetune.core.config.sections import DistillationArgs
from finetune.data.microbatches import Microbatch
from finetune.data.sample_groups import list_samples
from finetune.engine.forward import ModelOutput, run_forward
from finetune.engine.parallel import ParallelModel
from finetune.training.objectives.base import LossOutput, Objective, StepBatch
from model.ops.cross_entropy import TeacherTargets, compute_distillation_loss
from model.packed_batch import to_device

_SQUAREHEAD_EPSILON = 2**-7


class DistillationObjective(Objective):
    """`hardness_ce × CE + hardness_kldiv × KL + hardness_squarehead × SquareHead`."""

    def __init__(
        self,
        args: DistillationArgs,
        teacher: ParallelModel,
        max_cached_outputs: int,
        before_microbatch: Callable[[], None],
    ) -> None:
        """`teacher` runs without adapters, so it may be the student itself.

        SquareHead runs the teacher over the whole step first. The outputs of `max_cached_outputs`
        microbatches are kept, and the others are computed again.
        """
        self._args = args
        self._teacher = teacher
        self._max_cached_outputs = max_cached_outputs
        self._before_microbatch = before_microbatch
        # By the microbatch's `id`.
        self._cached_outputs: dict[int, ModelOutput] = {}
        # (blocks,): the denominators of SquareHead, if it is enabled.
        self._block_norms: Tensor | None = None

    def prepare_step(self, batch: StepBatch) -> None:
        if not self._args.hardness_squarehead:
            return
        self._cached_outputs = {}
        squares = []
        for microbatch in batch.microbatches:
            self._before_microbatch()
            output = self._run_teacher(microbatch)
            squares.append(_sum_squares(output.block_outputs, microbatch))
            if len(self._cached_outputs) < self._max_cached_outputs:
                self._cached_outputs[id(microbatch)] = output
            del output
        token_count = sum(len(sample.tokens) for sample in list_samples(batch.groups))
        epsilon = _SQUAREHEAD_EPSILON * token_count * self._teacher.model.config.dim
        summed = self._teacher.distributed.all_reduce_sum(torch.stack(squares).sum(0))
        self._block_norms = summed + epsilon

    def compute_loss(
        self, parallel_model: ParallelModel, batch: StepBatch, microbatch: Microbatch
    ) -> LossOutput:
        args, block_norms = self._args, self._block_norms
        teacher = self._cached_outputs.pop(id(microbatch), None) or self._run_teacher(microbatch)
        student = run_forward(
            parallel_model, microbatch, keep_block_outputs=block_norms is not None
        )
        loss, target_losses, divergences = self._compare_logits(student, teacher, batch)
        squarehead = torch.zeros_like(loss)
        if block_norms is not None:
            pairs = zip(student.block_outputs, teacher.block_outputs, strict=True)
            errors = [actual - expected for actual, expected in pairs]
            squarehead = (_sum_squares(errors, microbatch) / block_norms).sum()
            loss = loss + args.hardness_squarehead * squarehead
        terms = {
            "loss_ce": batch.normalize(target_losses),
            "loss_kldiv": batch.normalize(divergences),
            "loss_squarehead": squarehead.detach().double(),
        }
        total = (
            args.hardness_ce * terms["loss_ce"]
            + args.hardness_kldiv * terms["loss_kldiv"]
            + args.hardness_squarehead * terms["loss_squarehead"]
        )
        return LossOutput(loss, target_losses, {"loss": total, **terms})

    def _compare_logits(
        self, student: ModelOutput, teacher: ModelOutput, batch: StepBatch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weighted CE and KL loss, and each target's cross-entropy and divergence."""
        args, scale = self._args, 1 / batch.normalizer
        if not args.hardness_kldiv:
            loss, target_losses = student.compute_cross_entropy(scale, args.hardness_ce)
            return loss, target_losses, torch.zeros_like(target_losses)
        targets = TeacherTargets(
            teacher.hidden,
            teacher.output_weight.detach(),
            args.temperature,
            args.hardness_ce,
            args.hardness_kldiv,
        )
        return compute_distillation_loss(
            student.hidden, student.output_weight, student.labels, targets, scale, student.compiler
        )

    @torch.no_grad()
    def _run_teacher(self, microbatch: Microbatch) -> ModelOutput:
        keep = bool(self._args.hardness_squarehead)
        return run_forward(self._teacher, microbatch, keep_block_outputs=keep, adapted=False)


def _sum_squares(block_outputs: Sequence[Tensor], microbatch: Microbatch) -> Tensor:
    """Return each output's sum of squares. A token counts once for each sample that shares it."""
    indices = np.concatenate([np.empty(0, np.int64), *microbatch.token_indices])
    sample_counts = np.bincount(indices, minlength=len(microbatch.packed)).astype(np.float32)
    norms = [
        torch.linalg.vector_norm(output, dim=1, dtype=torch.float32) for output in block_outputs
    ]
    return (torch.stack(norms).square() * to_device(sample_counts, norms[0].device)).sum(1)
