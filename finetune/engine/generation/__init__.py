"""The generation engine, which serves inference, evaluation and rollouts.

A call goes from `engine` to `scheduler`, which decides on the host what runs, and to `passes` and
`static_step`, which run it on the device.
"""

from finetune.engine.generation.engine import Conversation, GenerationEngine
from finetune.engine.generation.requests import Completion, Request, derive_request_seed
from finetune.engine.generation.sampling import SamplingConfig

__all__ = [
    "Completion",
    "Conversation",
    "GenerationEngine",
    "Request",
    "SamplingConfig",
    "derive_request_seed",
]
