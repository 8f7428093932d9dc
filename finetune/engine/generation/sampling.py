"""Samples tokens on the device, from noise that is a pure function of a seed and a token index.

There is no generator state, so a CUDA graph can contain the sampling, and a request's tokens do
not depend on its row in the batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from finetune.core.errors import UserError

# Each token of a completion owns this many consecutive counter values.
COUNTERS_PER_TOKEN = 2**16
_BLOCK_SIZE = 256
# The constants of SplitMix64 (Steele et al., 2014), as signed integers.
_COUNTER_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_UNIFORM_BITS = 52


@dataclass(frozen=True)
class SamplingConfig:
    """How the next token is chosen. A temperature of 0 is greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"temperature must be at least 0, got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be in (0, 1], got {self.top_p}.")

    @property
    def is_random(self) -> bool:
        """Whether tokens are sampled, as opposed to chosen greedily."""
        return self.temperature > 0

    @property
    def uses_top_p(self) -> bool:
        """Whether sampling is restricted to the likeliest tokens."""
        return self.is_random and self.top_p < 1


def sample_tokens(
    logits: Tensor, counters: Tensor, temperature: Tensor | None, top_p: Tensor | None
) -> Tensor:
    """Return (2, rows) in float64, for one copy to the host: token IDs and log-probabilities.

    Args:
        logits: float32, (rows, vocabulary).
        counters: The first counter value of each row's noise, (rows,).
        temperature: A scalar, or None for greedy decoding.
        top_p: A scalar, or None to sample from all tokens.
    """
    if temperature is None:
        tokens = logits.max(1, keepdim=True).indices
        logprobs = logits.log_softmax(1).gather(1, tokens)
    else:
        probabilities = (logits / temperature).softmax(1)
        weights = probabilities if top_p is None else _keep_nucleus(probabilities, top_p)
        tokens = _draw_indices(weights, counters)
        logprobs = probabilities.gather(1, tokens).log()
    return torch.stack([tokens[:, 0].double(), logprobs[:, 0].double()])


def _keep_nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    ordered, order = probabilities.sort(dim=1, descending=True, stable=True)
    return probabilities.scatter(1, order, ordered * (ordered.cumsum(1) - ordered < top_p))


def _draw_indices(weights: Tensor, counters: Tensor) -> Tensor:
    """Return an index (rows, 1) for each row of `weights`, with a probability proportional to it.

    The maximum of weight / exponential noise is an exact sample which, unlike an inverted CDF,
    rarely changes with rounding errors. Drawing a block and then an index within it needs noise
    for hundreds of values instead of the whole vocabulary.
    """
    row_count, width = weights.shape
    blocks = functional.pad(weights, (0, -width % _BLOCK_SIZE)).view(row_count, -1, _BLOCK_SIZE)
    noise = _generate_exponential_noise(counters, _BLOCK_SIZE + blocks.shape[1])
    block_indices = (blocks.sum(2) / noise[:, _BLOCK_SIZE:]).argmax(1, keepdim=True)
    block = blocks.gather(1, block_indices[..., None].expand(-1, -1, _BLOCK_SIZE))[:, 0]
    offsets = (block / noise[:, :_BLOCK_SIZE]).argmax(1, keepdim=True)
    # The result is a valid index even if `weights` is NaN.
    return (block_indices * _BLOCK_SIZE + offsets).clamp(max=width - 1)


def _generate_exponential_noise(counters: Tensor, width: int) -> Tensor:
    """Return positive float64 values (rows, width), by hashing `width` counter values per row."""
    bits = (counters[:, None] + torch.arange(width, device=counters.device)) * _COUNTER_MULTIPLIER
    for shift, multiplier in _MIXING_ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    uniform = (_shift_right(bits, 64 - _UNIFORM_BITS).double() + 0.5) * 2.0**-_UNIFORM_BITS
    return -uniform.log()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """Shift int64 values without sign extension."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
