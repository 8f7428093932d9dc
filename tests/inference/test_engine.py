"""The generation engine against transformers + PEFT, and against passes without a cache."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

import finetune
from finetune.core.distributed import initialize_distributed
from finetune.engine.generation import Conversation, GenerationEngine, Request, SamplingConfig
from finetune.engine.generation import engine as engine_module
from finetune.engine.generation.segments import count_segment_tokens, find_segments
from finetune.engine.parallel import get_local_shard
from model.config import LayerConfig, RopeConfig
from model.ops import decoding
from tests.inference.helpers import (
    CONFIG,
    FLOAT32,
    LORA,
    VOCAB_SIZE,
    assert_matches_uncached,
    assert_same_completions,
    build_random_model,
    has_ended_randomly,
    make_requests,
    record_token_counts,
)
from tests.support import runs, tiny
from tests.support.ranks import run_on_ranks

SAMPLING = SamplingConfig(1.5)


@pytest.fixture(scope="module")
def parallel_model():
    return build_random_model()


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_greedy_tokens_and_logprobs_match_peft(variant, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant)
    adapter = runs.save_random_peft_adapter(base, tmp_path / "adapter")
    reference_model = runs.load_reference_model(base, adapter).eval()
    rng = np.random.RandomState(0)
    shared = rng.randint(tiny.VOCAB_SIZE, size=260).tolist()
    # The last prompt crosses the LongRoPE threshold of phi4.
    requests = [Request(prompt, 4) for prompt in ([*shared, 1], [*shared, 2, 3], shared[5:23])]
    requests[-1] = replace(requests[-1], max_tokens=6)
    completions = finetune.load(adapter)._engine.generate(requests)
    for request, completion in zip(requests, completions, strict=True):
        assert len(completion.tokens) == request.max_tokens
        sequence = torch.tensor([[*request.prompt, *completion.tokens]])
        with torch.no_grad():
            if variant == "phi4":  # Its earlier tokens change with the length of the sequence.
                lengths = range(len(request.prompt), sequence.shape[1])
                logits = torch.cat(
                    [reference_model(sequence[:, :n]).logits[:, -1] for n in lengths]
                )
            else:
                logits = reference_model(sequence[:, :-1]).logits[0, -request.max_tokens :]
        logprobs, tokens = logits.log_softmax(1).max(1)
        assert completion.tokens == tokens.tolist()
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_completion_is_independent_of_schedule(seed, parallel_model, monkeypatch):
    rng = np.random.RandomState(seed)
    requests = make_requests(rng, 20)
    expected = GenerationEngine(parallel_model).generate(requests, SAMPLING, has_ended_randomly)
    assert_matches_uncached(parallel_model.model, requests, expected, temperature=1.5)
    for request, completion in zip(requests, expected, strict=True):
        stops = [token % 5 == 0 for token in completion.tokens]
        assert not any(stops[:-1])
        assert completion.finish_reason == ("stop" if stops[-1] else "length")
        assert stops[-1] or len(stops) == request.max_tokens

    engine = GenerationEngine(
        parallel_model,
        max_batch_size=int(rng.randint(2, 9)),
        max_cache_bytes=int(rng.choice([1, 300_000, 500_000])),
        max_prefill_tokens=int(rng.choice([1, 200, 2048])),
    )
    order = rng.permutation(len(requests))[:16]
    actual = engine.generate([requests[index] for index in order], SAMPLING, has_ended_randomly)
    assert_same_completions(actual, [expected[index] for index in order])


def test_long_completions_continue_in_later_rounds(parallel_model, monkeypatch):
    requests = [Request([index, 7], 11 + index, index) for index in range(3)]
    expected = GenerationEngine(parallel_model).generate(requests, SAMPLING)
    monkeypatch.setattr(engine_module, "_MIN_ROUND_TOKENS", 3)
    engine = GenerationEngine(parallel_model)
    assert_same_completions(engine.generate(requests, SAMPLING), expected)
    assert_same_completions(engine.generate(requests[:1], SAMPLING), expected[:1])


def test_context_length_ends_completion():
    engine = GenerationEngine(build_random_model(replace(CONFIG, max_positions=10)))
    completions = engine.generate([Request([1] * 7, 10**9), Request([1] * 9, 10**9)])
    assert [len(item.tokens) for item in completions] == [3, 1]
    assert {item.finish_reason for item in completions} == {"length"}


def test_requests_join_before_longest_one_ends(parallel_model):
    requests = [Request([index], 30 if index == 0 else 2) for index in range(12)]
    updates = GenerationEngine(parallel_model, max_batch_size=4).stream(requests)
    finished = [item.index for updated in updates for item in updated if item.finish_reason]
    assert finished == [*range(1, 12), 0]


def test_shared_prompt_is_computed_and_stored_once(parallel_model, monkeypatch):
    shared = list(range(290))
    requests = [Request([*shared, index], 1, index) for index in range(40)]
    counts = record_token_counts(parallel_model.model, monkeypatch)
    conversation = Conversation()
    GenerationEngine(parallel_model, max_batch_size=8).generate(requests, conversation=conversation)
    assert counts == [290 + 8, 8, 8, 8, 8]
    (workspace,) = conversation.idle_workspaces
    assert workspace.cache.layout.scratch_slot < 1.25 * (290 + 8)


def test_segments_are_equal_prefixes():
    rng = np.random.RandomState(0)
    level_counts = set()
    for _ in range(20):
        prompts = [np.array(request.prompt) for request in make_requests(rng, 40)]
        prompts.append(rng.randint(VOCAB_SIZE, size=900))
        users = {}
        for prompt, chain in zip(prompts, find_segments(prompts, None), strict=True):
            level_counts.add(len(chain))
            assert [0, *(item.stop for item in chain)][:-1] == [item.start for item in chain]
            assert 0 < len(prompt) - count_segment_tokens(chain) < 300
            for segment in chain:
                users.setdefault(segment, []).append(tuple(prompt[: segment.stop]))
        for segment, prefixes in users.items():
            assert prefixes == prefixes[:1] * segment.user_count
    assert level_counts == {0, 1, 2}


LONGROPE = RopeConfig(1e4, 1.0, "longrope", 1.0, 60, (1, 32), (1, 1, 2, 2), (2, 3, 5, 9))


@pytest.mark.parametrize("config", [CONFIG, replace(CONFIG, layers=(LayerConfig(LONGROPE),) * 2)])
def test_conversation_computes_only_new_tokens(config, monkeypatch):
    parallel_model = build_random_model(config)
    engine = GenerationEngine(parallel_model)
    conversation = Conversation()
    counts = record_token_counts(parallel_model.model, monkeypatch)
    rng = np.random.RandomState(0)
    history = []
    for reused_length, new_length in ((0, 30), (34, 100), (120, 1), (24, 0), (0, 9), (12, 4)):
        prompt = history[:reused_length] + rng.randint(VOCAB_SIZE, size=new_length).tolist()
        requests = [Request(prompt, 4)]
        counts.clear()
        completions = engine.generate(requests, SAMPLING, conversation=conversation)
        if not config.longrope_threshold or (len(prompt) > 60) == (len(history) > 60):
            assert counts[0] <= new_length + 1
        assert_matches_uncached(parallel_model.model, requests, completions, temperature=1.5)
        history = prompt + completions[0].tokens


@pytest.mark.parametrize("call_index", [0, 1, 3, 4, 6])
def test_interrupted_and_abandoned_calls_leave_engine_usable(call_index, monkeypatch):
    parallel_model = build_random_model()
    engine = GenerationEngine(parallel_model)
    conversation = Conversation()
    first = [Request(range(40), 6)]
    second = [Request([*range(30), *range(9)], 30)]
    expected = engine.generate(first, SAMPLING, conversation=conversation)
    apply_gate = decoding.DecodingBackend.apply_gate
    calls = iter(range(10**6))

    def interrupt(*arguments):
        if next(calls) == call_index:
            raise KeyboardInterrupt
        return apply_gate(*arguments)

    monkeypatch.setattr(decoding.DecodingBackend, "apply_gate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(second, SAMPLING, conversation=conversation)
    assert_same_completions(engine.generate(first, SAMPLING, conversation=conversation), expected)

    suspended = engine.stream(first, SAMPLING, conversation=conversation)
    *_, completions = islice(suspended, 2)
    next(engine.stream(second, SAMPLING, conversation=conversation))
    assert torch.is_grad_enabled()
    list(suspended)
    assert_same_completions(completions, expected)


@pytest.mark.parametrize("lora", [LORA, replace(LORA, train_embeddings=True, dropout=0.5), None])
def test_engine_sees_weight_updates(lora):
    parallel_model = build_random_model(lora=lora, train=True)
    engine = GenerationEngine(parallel_model)
    requests = [Request([1, 2, 3], 12), Request([4], 12)]
    for adapted in (True, True, False):
        parallel_model.train()
        completions = engine.generate(requests, adapted=adapted)
        assert_matches_uncached(parallel_model.eval().model, requests, completions, adapted=adapted)
        for parameter in parallel_model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)


@pytest.mark.usefixtures("force_bfloat16")
@pytest.mark.parametrize("quantize", ["nf4", "int8", "fp8"])
def test_quantized_base_does_not_mix_rows(quantize):
    parallel_config = replace(FLOAT32, dtype=torch.bfloat16, quantize=quantize)
    engine = GenerationEngine(build_random_model(parallel_config=parallel_config))
    request = Request([1, 2, 3], 5)
    results = []
    for first_token in (10, 100):
        neighbors = [Request([first_token + index] * 3, 5) for index in range(20)]
        results.append(engine.generate([request, *neighbors])[0])
    assert results[0] == results[1]


def test_non_finite_request_does_not_affect_later_ones():
    parallel_model = build_random_model()
    parallel_model.model.tok_embeddings.weight[9] = torch.nan
    requests = [Request([9] * 9, 2), Request(range(8), 12), Request([1], 3), Request([2], 3)]
    engine = GenerationEngine(parallel_model, max_batch_size=2, max_prefill_tokens=1)
    first, *others = engine.generate(requests)
    assert first.finish_reason == "non_finite"
    assert_matches_uncached(parallel_model.model, requests[1:], others)


def test_ranks_with_different_requests_match_one_rank():
    requests = make_requests(np.random.RandomState(0), 8)
    requests_by_rank = [requests[:7], requests[7:]]

    def scale_trainable_weights(parallel_model):
        for parameter in parallel_model.parameters():
            if parameter.requires_grad:
                get_local_shard(parameter).mul_(1.5)

    def generate(parallel_model, requests):
        engine = GenerationEngine(parallel_model, max_batch_size=3)
        poll = parallel_model.distributed.all_gather_json
        engine.generate(requests[1:2], poll=lambda: poll(0))  # Rank 1 has no request.
        scale_trainable_weights(parallel_model)
        return engine.generate(requests, SAMPLING, has_ended_randomly, poll=lambda: poll(0))

    def generate_on_rank():
        with initialize_distributed("cpu", 20) as distributed:
            configs = [replace(FLOAT32, sharding=sharding) for sharding in ("adapters", "full")]
            models = [build_random_model(CONFIG, item, LORA, distributed, True) for item in configs]
            return [generate(model, requests_by_rank[distributed.rank]) for model in models]

    results = run_on_ranks(2, generate_on_rank)
    expected = generate(build_random_model(train=True), requests)
    for first, second in zip(*results, strict=True):
        assert_same_completions(first + second, expected)
