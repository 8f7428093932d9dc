"""Chunked blocks and offloaded inputs, and the plan that selects them."""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.harness.cases import LLAMA_8B
from finetune import UserError
from finetune.data.microbatches import Microbatch
from finetune.data.samples import Sample
from finetune.engine import memory_search
from finetune.engine.forward import run_forward
from finetune.engine.memory_estimator import GIB, Workload, estimate_memory
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from finetune.training.memory_plan import MemoryPlan
from model.config import LoraConfig
from model.formats import hf
from model.initialization import initialize_weights
from model.ops import offloading
from tests.model.helpers import compute_gradients
from tests.model.test_blocks import MODEL_CONFIG
from tests.support import runs, tiny
from tests.support.ranks import SINGLE_RANK, skip_on_gpu, train_on_ranks

CHUNKED = {"chunk_tokens": 16, "offloaded_block_count": 2}
SAMPLES = [Sample(np.arange(start, 64) * 7 % 64, np.arange(64 - start) > 3) for start in (0, 29)]


@pytest.fixture(autouse=True)
def small_host_buffers(monkeypatch):
    """Divide each offloaded tensor among several buffers, of which the last is not full."""
    monkeypatch.setattr(offloading, "HOST_BUFFER_BYTES", 5000)


def build_parallel_model(lora=None, model_config=MODEL_CONFIG, **settings):
    shapes = model_config.get_weight_shapes()
    if lora:
        shapes |= lora.get_adapter_shapes(model_config)
    weights = initialize_weights(shapes, 0)
    parallel_config = ParallelConfig(torch.float32, **settings)
    parallel_model = build_model(model_config, weights, SINGLE_RANK, parallel_config, lora, True)
    torch.manual_seed(0)
    for name, parameter in parallel_model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return parallel_model


def compute_loss(parallel_model, sample_ids=(0, 1)):
    torch.manual_seed(1)
    output = run_forward(parallel_model, Microbatch.from_samples(SAMPLES, sample_ids))
    return output.compute_cross_entropy()[0]


def assert_same_loss_and_gradients(actual_model, expected_model):
    actual_loss, expected_loss = compute_loss(actual_model), compute_loss(expected_model)
    torch.testing.assert_close(actual_loss, expected_loss)
    actual = compute_gradients(actual_model, actual_loss)
    for name, expected in compute_gradients(expected_model, expected_loss).items():
        assert runs.compute_relative_error(actual[name], expected) < 1e-4, name


@pytest.mark.parametrize(
    "lora",
    [None, LoraConfig(4, 2.0, dropout=0.3), LoraConfig(4, 2.0, targets=("w2",))],
    ids=["full", "dropout", "frozen_mixer"],
)
def test_chunked_blocks_match_plain_autograd(lora):
    model_config = replace(MODEL_CONFIG, qk_norm=True, output_norms=True)
    assert_same_loss_and_gradients(
        build_parallel_model(lora, model_config, **CHUNKED),
        build_parallel_model(lora, model_config),
    )


def test_microbatch_without_targets_gives_every_parameter_a_gradient():
    parallel_model = build_parallel_model(LoraConfig(4, 2.0), **CHUNKED)
    gradients = compute_gradients(parallel_model, compute_loss(parallel_model, []))
    assert not any(gradient.any() for gradient in gradients.values())


def test_device_holds_no_offloaded_input_and_host_buffers_are_reused():
    parallel_model = build_parallel_model(**CHUNKED)
    blocks = parallel_model.model.blocks
    storages = []
    for block in blocks:
        block.register_forward_pre_hook(
            lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage()))
        )
    loss = compute_loss(parallel_model)
    assert [storage() is None for storage in storages] == [True, True, False, False]
    loss.backward()
    buffers = list(blocks[0].chunker.offloader._free_buffers)
    compute_loss(parallel_model).backward()
    assert set(blocks[0].chunker.offloader._free_buffers) == set(buffers) != set()


class DelayedStream:
    """A side stream whose copies run as late as they may: when another stream waits for it."""

    def __init__(self):
        self.pending_copies = []
        self.has_waited = False
        self.copy_count = 0

    def wait_stream(self, other):
        self.has_waited = True
        while other.pending_copies:
            torch.Tensor.copy_(*other.pending_copies.pop(0))

    @contextmanager
    def defer_copies(self):
        def enqueue(destination, source, non_blocking):
            assert self.has_waited, "the copy could precede the compute stream's kernels"
            destination.fill_(255)  # NaN in every floating-point dtype
            self.pending_copies.append((destination, source))
            self.copy_count += 1

        with patch.object(torch.Tensor, "copy_", enqueue):
            yield
        self.has_waited = False


def test_compute_stream_waits_for_each_copy(monkeypatch):
    skip_on_gpu()
    side_stream = DelayedStream()
    monkeypatch.setattr(torch.cpu, "Stream", lambda: side_stream)
    monkeypatch.setattr(torch.cpu, "current_stream", DelayedStream)
    monkeypatch.setattr(torch.cpu, "stream", DelayedStream.defer_copies)
    # The last block's input has no successor to prefetch it.
    offloaded = build_parallel_model(chunk_tokens=16, offloaded_block_count=MODEL_CONFIG.n_layers)
    assert_same_loss_and_gradients(offloaded, build_parallel_model())
    assert side_stream.copy_count == 2 * MODEL_CONFIG.n_layers * 3


def test_sharded_run_with_chunks_matches_the_plain_run(config, tmp_path, monkeypatch):
    config["model_id_or_path"] = str(tiny.save_model(tmp_path / "experts", "qwen3_moe"))
    config |= {"sharding": "full", "max_steps": 2, "num_microbatches": 1}
    config["lora"]["dropout"] = 0.2
    expected = train_on_ranks(2, config, run_dir=tmp_path / "plain")
    choose_plain_config = memory_search.choose_parallel_config

    def choose_chunked_config(*arguments):
        parallel_config, *rest = choose_plain_config(*arguments)
        return replace(parallel_config, chunk_tokens=16, offloaded_block_count=1), *rest

    monkeypatch.setattr(memory_search, "choose_parallel_config", choose_chunked_config)
    actual = train_on_ranks(2, config)
    log = (actual.run_dir / "logs/train.log").read_text()
    assert "feed-forward in chunks of 16 tokens, 1 block input in" in log
    runs.assert_same_run(actual, expected, tolerance=1e-4)


def plan_llama_8b(sample_length, host_gib=107, recompute="auto"):
    workload = Workload(
        hf.parse_config(LLAMA_8B),
        LoraConfig(16, 2.0),
        "cuda",
        1,
        1,
        sample_length,
        max_offloaded_bytes=host_gib * GIB,
    )
    requested = ParallelConfig(torch.bfloat16, "auto", "nf4")
    budget = 79 * GIB
    selection = memory_search.choose_parallel_config(
        workload, requested, sample_length, recompute, budget
    )
    return MemoryPlan(workload, requested, *selection, budget)


def test_plan_chunks_and_then_offloads_only_as_needed():
    short, medium, long = (plan_llama_8b(length) for length in (60_000, 170_000, 400_000))
    assert short.parallel_config.recomputed_block_count and not short.parallel_config.chunk_tokens
    assert medium.parallel_config.chunk_tokens and not medium.offloaded_bytes
    long.validate_device_memory()
    offloaded_count = long.parallel_config.offloaded_block_count
    input_bytes = 400_000 * 4096 * 2
    assert 1 < long.offloaded_bytes / (offloaded_count * input_bytes) < 1.02
    fewer = replace(long.parallel_config, offloaded_block_count=offloaded_count - 1)
    assert estimate_memory(long.workload, fewer, 400_000).peak > 0.95 * long.budget


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((400_000, 50), r"32 GiB more host memory .* seq_len=262144"),
        ((400_000, 107, False), "would fit: checkpoint=auto"),
        ((530_000, 1000), "32-bit offsets of GPU kernels allow 522,240"),
    ],
)
def test_sample_that_is_too_long_is_rejected_with_a_remedy(arguments, message):
    with pytest.raises(UserError, match=message):
        plan_llama_8b(*arguments).validate_device_memory()
