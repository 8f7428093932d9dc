"""Supervised fine-tuning: the mean cross-entropy of the step's targets."""

from finetune.data.microbatches import Microbatch
from finetune.engine.forward import run_forward
from finetune.engine.parallel import ParallelModel
from finetune.training.objectives.base import LossOutput, Objective, StepBatch


class SFTObjective(Objective):
    """The mean negative log-probability, through the fused cross-entropy."""

    def compute_loss(
        self, parallel_model: ParallelModel, batch: StepBatch, microbatch: Microbatch
    ) -> LossOutput:
        output = run_forward(parallel_model, microbatch)
        loss, target_losses = output.compute_cross_entropy(1 / batch.normalizer)
        return LossOutput(loss, target_losses, {"loss": batch.normalize(target_losses)})
