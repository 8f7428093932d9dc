"""The inputs and the outputs of the generation engine."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from finetune.core.errors import UserError
from model.initialization import derive_seed


@dataclass(frozen=True)
class Request:
    """A prompt to complete.

    Attributes:
        prompt: At least one token ID.
        max_tokens: The maximum length of the completion. The model's context length also limits it.
        seed: The only source of this request's randomness. Greedy decoding ignores it.
    """

    prompt: Sequence[int]
    max_tokens: int
    seed: int = 0

    def __post_init__(self) -> None:
        if not len(self.prompt):
            raise ValueError("prompt must have at least one token.")
        if self.max_tokens < 1:
            raise UserError(f"max_tokens must be at least 1, got {self.max_tokens}.")


@dataclass
class Completion:
    """The tokens that have been generated for a request so far.

    Attributes:
        index: The index of the request in its call.
        tokens: The token IDs, including the one that ended the completion.
        logprobs: Each token's log-probability, after the temperature and before `top_p`.
        finish_reason: "stop" if `has_ended` returned true, "length" if a limit was reached, and
            "non_finite" if the last token's distribution overflowed, so that the token is
            arbitrary. It is None while the request is running.
    """

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "non_finite"] | None = None


def derive_request_seed(seed: int | None, index: int) -> int:
    """Return the seed of request `index` of a list with one `seed`. None gives a random seed."""
    return secrets.randbits(56) if seed is None else derive_seed(int(seed), index)
