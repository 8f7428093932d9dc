"""Estimates the time of training and of generation, for the budget of `eval_metrics: auto`.

The speeds are nominal and not measured, so that the same config always scores the same rows.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune.core import hardware
from finetune.core.config.train_args import TrainArgs
from finetune.engine import flops
from finetune.engine.source_resolution import get_lora_config
from model.config import ModelConfig


class _DeviceSpeed(NamedTuple):
    flops: float
    bytes_per_weight: int
    # Bytes per second at which a decoding step reads its weights, or gathers sharded ones.
    memory_bandwidth: float
    gather_bandwidth: float
    # The fixed cost of each block in each decoding step, and of each call of the engine.
    block_seconds: float
    setup_seconds: float
    max_batch_size: int


_SPEEDS = {
    "cpu": _DeviceSpeed(1e11, 4, 8e9, 1e9, 3e-4, 0, 64),
    "cuda": _DeviceSpeed(3e14, 2, 1.5e12, 2e10, 6e-4, 1, 256),
}
# With `sharding: auto`, a frozen base above this size is assumed to be sharded.
_MAX_REPLICATED_BYTES = 40e9
# Before its first step, the engine copies the weights into its own layout.
_SETUP_STEPS = 8
# Training a full weight takes three matmuls, and a forward pass takes one.
_TRAINING_MATMULS = 3


@dataclass(frozen=True)
class TimeEstimator:
    """Estimates seconds for the model `config` on `world_size` ranks."""

    args: TrainArgs
    config: ModelConfig
    world_size: int

    @property
    def _speed(self) -> _DeviceSpeed:
        return _SPEEDS[hardware.choose_device("cpu" if self.args.device == "cpu" else "auto")]

    def estimate_training(self, token_count: float, target_count: float) -> float:
        """Return the time of the forward and backward passes over that many tokens and targets."""
        lora = get_lora_config(self.args)
        flop_count = token_count * flops.count_token_flops(self.config, lora)
        flop_count += target_count * flops.count_target_flops(self.config, lora)
        return flop_count / self._speed.flops / self.world_size

    def estimate_generation(self, prompt_lengths: np.ndarray, answer_lengths: np.ndarray) -> float:
        """Return the time to prefill the prompts and to decode the answers."""
        speed, config = self._speed, self.config
        token_flops = flops.count_token_flops(config, None) / _TRAINING_MATMULS
        logit_flops = flops.count_target_flops(config, None) / _TRAINING_MATMULS
        flop_count = prompt_lengths.sum() * token_flops
        flop_count += answer_lengths.sum() * (token_flops + logit_flops)
        full_batch_steps = answer_lengths.sum() / speed.max_batch_size / self.world_size
        step_count = _SETUP_STEPS + answer_lengths.max() + math.floor(full_batch_steps)
        compute_seconds = flop_count / speed.flops / self.world_size
        return float(speed.setup_seconds + compute_seconds + step_count * self._estimate_step())

    def _estimate_step(self) -> float:
        """Return the part of a decoding step's time that does not depend on its batch size."""
        args, config, speed = self.args, self.config, self._speed
        weight_count = config.vocab_size * config.dim + sum(
            math.prod(shape)
            for index in range(config.n_layers)
            for shape in config.get_block_linear_shapes(index).values()
        )
        weight_bytes = weight_count * speed.bytes_per_weight
        is_replicated = args.sharding == "adapters" or (
            args.sharding == "auto" and args.lora.enable and weight_bytes < _MAX_REPLICATED_BYTES
        )
        is_gathered = args.cpu_offload or (self.world_size > 1 and not is_replicated)
        bandwidth = speed.gather_bandwidth if is_gathered else speed.memory_bandwidth
        return weight_bytes / bandwidth + config.n_layers * speed.block_seconds
