"""Tiny models for the generation engine, and an oracle that uses no cache."""

import numpy as np
import pytest
import torch

from finetune.engine.generation import Request
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from model.config import LayerConfig, LoraConfig, ModelConfig, RopeConfig
from model.formats.lazy_tensors import LazyTensor
from model.packed_batch import PackedBatch
from tests.support.ranks import SINGLE_RANK

VOCAB_SIZE = 300
ROPE = RopeConfig(1e4)
# The window ends inside a shared segment at first, and later leaves it.
LAYERS = (LayerConfig(ROPE, window=12), LayerConfig(ROPE))
CONFIG = ModelConfig(32, 4, 2, 8, 48, VOCAB_SIZE, 1e-5, LAYERS, 1024, "llama")
LORA = LoraConfig(4, 2.0)
FLOAT32 = ParallelConfig(torch.float32)


def build_random_model(
    config=CONFIG, parallel_config=FLOAT32, lora=LORA, distributed=SINGLE_RANK, train=False
):
    """Return a model whose weights are large enough for every cached token to matter."""
    generator = torch.Generator().manual_seed(0)
    shapes = config.get_weight_shapes() | (lora.get_adapter_shapes(config) if lora else {})
    weights = {}
    for name, shape in shapes.items():
        tensor = 0.2 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        weights[name] = LazyTensor(shape, torch.float32, tensor.clone)
    return build_model(config, weights, distributed, parallel_config, lora, train)


def make_requests(rng, count, max_tokens=9):
    """Return requests whose prompts share a system prompt, a question, both or nothing."""

    def draw_tokens(low, high):
        return rng.randint(VOCAB_SIZE, size=rng.randint(low, high)).tolist()

    systems = [[], draw_tokens(130, 160), draw_tokens(130, 160)]
    requests = []
    while len(requests) < count:
        question = systems[rng.randint(3)] + draw_tokens(*rng.permutation([(1, 4), (90, 110)])[0])
        for _ in range(rng.choice([1, 1, 4])):
            prompt = question + draw_tokens(0, 3)
            requests.append(Request(prompt, rng.randint(1, max_tokens + 1), rng.randint(2**31)))
    return [requests[index] for index in rng.permutation(count)]


@torch.no_grad()
def compute_logprobs(model, prompt, tokens, temperature=1.0, adapted=True):
    """Return the distribution before each of `tokens`, from one pass without a cache."""
    packed = PackedBatch.from_sequences([[*prompt, *tokens[:-1]]])
    hidden = model(packed, np.arange(len(prompt) - 1, len(packed)), adapted=adapted)
    return (model.compute_logits(hidden) / temperature).log_softmax(1).cpu()


def assert_matches_uncached(model, requests, completions, tolerance=1e-4, **options):
    """Assert that each completion has the log-probabilities of a pass without a cache."""
    for request, completion in zip(requests, completions, strict=True):
        tokens = completion.tokens
        expected = compute_logprobs(model, request.prompt, tokens, **options)
        expected = expected[range(len(tokens)), tokens].tolist()
        assert completion.logprobs == pytest.approx(expected, abs=tolerance)


def assert_same_completions(actual, expected):
    """Assert equal tokens and finish reasons, and nearly equal log-probabilities."""
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert actual_item.tokens == expected_item.tokens
        assert actual_item.finish_reason == expected_item.finish_reason
        assert actual_item.logprobs == pytest.approx(expected_item.logprobs, abs=1e-4)


def has_ended_randomly(completion):
    """A stop condition that a fifth of the tokens meet."""
    return completion.tokens[-1] % 5 == 0


def record_token_counts(model, monkeypatch):
    """Return a list that receives the number of tokens of each eager pass."""
    counts = []
    embed_token_ids = model.embed_token_ids

    def count_and_embed(token_ids):
        counts.append(len(token_ids))
        return embed_token_ids(token_ids)

    monkeypatch.setattr(model, "embed_token_ids", count_and_embed)
    return counts
