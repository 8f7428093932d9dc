"""Captured and compiled decode steps against eager ones. A CPU captures with a stand-in."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from finetune.engine.generation import GenerationEngine, Request, SamplingConfig, passes
from model.config import ExpertsConfig, LayerConfig
from model.layers.feed_forward import can_capture_experts
from model.ops import compilation, graphs, private_torch
from model.ops.attention import decode, varlen
from tests.inference.helpers import (
    CONFIG,
    FLOAT32,
    LORA,
    ROPE,
    assert_matches_uncached,
    assert_same_completions,
    build_random_model,
    has_ended_randomly,
    make_requests,
    record_token_counts,
)
from tests.support.ranks import SINGLE_RANK
from tests.support.recorded_graphs import RecordedGraphs, install_recorded_graphs

DEVICE = SINGLE_RANK.device
IS_GPU = DEVICE.type == "cuda"
SAMPLING = SamplingConfig(1.5, top_p=0.9)
REQUESTS = [Request([1, 2, 3], 12, 0), Request([4], 12, 1)]
pytestmark = pytest.mark.filterwarnings("error:.*(decode step|FlashAttention)")


class CountingPool:
    """Counts the captures and replays of a real pool or a stand-in, and can corrupt them."""

    def __init__(self):
        self.capture_count = 0
        self.replay_count = 0
        self.wrap_function = lambda function: function

    def capture(self, capture, pool, function):
        replay, result = capture(pool, self.wrap_function(function))
        self.capture_count += 1
        return partial(self._replay, replay), result

    def _replay(self, replay):
        self.replay_count += 1
        replay()


@pytest.fixture
def pool(monkeypatch):
    if not IS_GPU:
        install_recorded_graphs(monkeypatch)
        # The stand-in cannot record the functionalized form of a custom operator that mutates.
        monkeypatch.setattr(compilation, "BACKEND", "eager")
    pool_class = graphs.GraphPool if IS_GPU else RecordedGraphs
    counter = CountingPool()
    capture = partial(counter.capture, pool_class.capture)
    monkeypatch.setattr(pool_class, "capture", lambda *arguments: capture(*arguments))
    return counter


def generate_eagerly(parallel_model, *arguments):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(graphs, "create_pool", lambda device: None)
        return GenerationEngine(parallel_model).generate(*arguments)


def emulate_flash_decoding(query, key, value, query_offsets, key_offsets, key_lengths, max_length):
    """The semantics of the CUDA kernel with `seqused_k`."""
    assert query_offsets.tolist() == list(range(len(query) + 1))
    assert len(key_offsets) == len(query) + 1
    assert {query_offsets.dtype, key_offsets.dtype, key_lengths.dtype} == {torch.int32}
    assert 0 < key_lengths.min() <= key_lengths.max() <= max_length
    key, value = (
        item.repeat_interleave(query.shape[1] // key.shape[1], 1) for item in (key, value)
    )
    distances = torch.arange(len(key)) - key_offsets[:-1, None]
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    scores.masked_fill_((distances < 0) | (distances >= key_lengths[:, None]), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), value), scores.logsumexp(2)


@pytest.fixture
def emulated_flash(monkeypatch):
    """Make a CPU's decode steps use the FlashAttention plan."""
    if IS_GPU:
        pytest.skip("a GPU has the real kernel")
    supported = type("varlen", (), {"is_supported": staticmethod(lambda *_: True)})
    monkeypatch.setattr(decode, "varlen", supported)
    monkeypatch.setattr(private_torch, "run_flash_decoding", emulate_flash_decoding)
    decode.can_use_flash.cache_clear()
    yield
    decode.can_use_flash.cache_clear()


EXPERT_LAYERS = (LayerConfig(ROPE, experts=ExpertsConfig(4, 2, 16)), LayerConfig(None))
CASES = {
    "window": (CONFIG, FLOAT32),
    "gemma": (replace(CONFIG, qk_norm=True, embedding_scale=2.0, query_scale=0.5), FLOAT32),
    "experts": (replace(CONFIG, layers=EXPERT_LAYERS), FLOAT32),
    "nf4": (CONFIG, replace(FLOAT32, quantize="nf4")),
    "flash": (CONFIG, FLOAT32),
}


@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_match_eager_ones(case, pool, request):
    if case == "flash":
        request.getfixturevalue("emulated_flash")
    parallel_model = build_random_model(*CASES[case])
    requests = make_requests(np.random.RandomState(0), 14, max_tokens=16)
    expected = generate_eagerly(parallel_model, requests, SAMPLING, has_ended_randomly)
    engine = GenerationEngine(parallel_model, max_batch_size=6)
    assert_same_completions(engine.generate(requests, SAMPLING, has_ended_randomly), expected)
    assert_matches_uncached(parallel_model.model, requests, expected, temperature=1.5)
    if can_capture_experts(parallel_model.model.config, DEVICE, torch.float32):
        assert pool.replay_count > 3 * pool.capture_count > 0


@pytest.mark.parametrize("lora", [LORA, None])
def test_graphs_are_reused_unless_weights_move(lora, pool):
    parallel_model = build_random_model(lora=lora, train=True)
    engine = GenerationEngine(parallel_model)
    for temperature in (1.0, 2.0, 3.0):
        completions = engine.generate(REQUESTS, SamplingConfig(temperature))
        assert_matches_uncached(
            parallel_model.model, REQUESTS, completions, temperature=temperature
        )
        for parameter in parallel_model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    assert pool.capture_count == (1 if lora else 3)
    assert pool.replay_count > 30
    completions = engine.generate(REQUESTS, SamplingConfig(1.0), adapted=False)
    assert_matches_uncached(parallel_model.model, REQUESTS, completions, adapted=False)


def test_large_cache_is_freed_with_its_graphs(pool):
    engine = GenerationEngine(build_random_model(), max_idle_bytes=1000)
    assert engine.generate(REQUESTS) == engine.generate(REQUESTS)
    assert pool.capture_count == 2


def test_short_calls_are_not_captured(pool):
    GenerationEngine(build_random_model()).generate([Request([1], 3)])
    assert pool.capture_count == 0


@pytest.mark.parametrize("quantize", ["none", "nf4"] if IS_GPU else ["nf4"])
def test_layers_share_one_compiled_block(quantize, pool, monkeypatch):
    config = replace(CONFIG, layers=(LayerConfig(ROPE),) * 3)
    parallel_model = build_random_model(config, replace(FLOAT32, quantize=quantize))
    graph_identities = []
    compiled_block = passes._compiled_block

    def record_graph(*arguments):
        output = compiled_block(*arguments)
        graph_identities.append(compiled_block.last_graph)
        return output

    monkeypatch.setattr(passes, "_compiled_block", record_graph)
    actual = GenerationEngine(parallel_model, compile=True).generate(REQUESTS, SAMPLING)
    assert_same_completions(actual, generate_eagerly(parallel_model, REQUESTS, SAMPLING))
    assert len(set(graph_identities)) == 1


def corrupt_logits(function):
    logits, samples = function()
    return -logits, samples


def corrupt_tokens(function):
    logits, samples = function()
    return logits, samples + 1


def wait_for_device(function):
    logits, samples = function()
    return logits * logits.sum().item(), samples


@pytest.mark.parametrize("fault", [corrupt_logits, corrupt_tokens, wait_for_device])
def test_faulty_capture_warns_once_and_continues_eagerly(fault, pool):
    parallel_model = build_random_model()
    pool.wrap_function = lambda function: partial(fault, function)
    engine = GenerationEngine(parallel_model)
    with pytest.warns(UserWarning, match="capturing the decode step failed") as warnings:
        results = [engine.generate(REQUESTS[:count], SAMPLING) for count in (2, 1)]
    assert len(warnings) == 1
    expected = generate_eagerly(parallel_model, REQUESTS, SAMPLING)
    assert_same_completions(results[0] + results[1], expected + expected[:1])


def test_faulty_compilation_warns_and_still_captures(pool, monkeypatch):
    parallel_model = build_random_model()

    def compute_wrong_output(block, hidden, *arguments):
        return block(2 * hidden, *arguments)

    monkeypatch.setattr(passes, "_compiled_block", compute_wrong_output)
    monkeypatch.setattr(passes, "_compiled_sampler", passes.sample_tokens)
    with pytest.warns(UserWarning, match="compiling the decode step failed"):
        actual = GenerationEngine(parallel_model, compile=True).generate(REQUESTS, SAMPLING)
    assert_same_completions(actual, generate_eagerly(parallel_model, REQUESTS, SAMPLING))
    assert pool.replay_count > 10


def test_interrupted_capture_leaves_engine_usable(pool):
    parallel_model = build_random_model()
    engine = GenerationEngine(parallel_model)

    def interrupt(function):
        function()
        raise KeyboardInterrupt

    pool.wrap_function = lambda function: partial(interrupt, function)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(REQUESTS)
    pool.wrap_function = lambda function: function
    assert_same_completions(engine.generate(REQUESTS), generate_eagerly(parallel_model, REQUESTS))
    assert pool.replay_count > 10


def test_faulty_flash_kernel_is_not_used(emulated_flash, monkeypatch):
    def ignore_offsets(query, key, value, query_offsets, key_offsets, *arguments):
        return emulate_flash_decoding(query, key, value, query_offsets, 0 * key_offsets, *arguments)

    monkeypatch.setattr(private_torch, "run_flash_decoding", ignore_offsets)
    with pytest.warns(UserWarning, match="FlashAttention failed its check"):
        assert not decode.can_use_flash(DEVICE, torch.float32, 4, 2, 8)


@pytest.mark.usefixtures("force_bfloat16")
@pytest.mark.parametrize("quantize", ["none", "int8", "fp8"] if IS_GPU else ["none"])
@pytest.mark.parametrize("compile", [False, True] if IS_GPU else [False])
def test_bfloat16_steps_are_close_to_float32(compile, quantize, pool):
    """On a GPU, these steps use FlashAttention, the 8-bit kernels and real compilation."""
    config = replace(CONFIG, head_dim=32)
    parallel_config = replace(FLOAT32, quantize=quantize)
    parallel_model = build_random_model(config, replace(parallel_config, dtype=torch.bfloat16))
    requests = [Request([*range(150), index], 12, index) for index in range(4)]
    completions = GenerationEngine(parallel_model, compile=compile).generate(requests, SAMPLING)
    model = build_random_model(config, parallel_config).model
    tolerance = 1.0 if quantize == "fp8" else 0.3
    assert_matches_uncached(model, requests, completions, tolerance, temperature=1.5)
    assert pool.replay_count > 10
    if IS_GPU:
        assert decode.can_use_flash(DEVICE, torch.bfloat16, 4, 2, 32) == varlen.is_supported(
            DEVICE, torch.bfloat16, 32
        )


def test_next_step_is_launched_before_tokens_are_read(pool, monkeypatch):
    parallel_model = build_random_model()
    counts = record_token_counts(parallel_model.model, monkeypatch)
    updates = GenerationEngine(parallel_model).stream([Request([1, 2, 3], 2)])
    assert len(next(updates)[0].tokens) == 1
    assert counts == [3, 1]
