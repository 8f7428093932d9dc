"""Each optimized kernel against the reference backend, on random prefix trees."""

from dataclasses import replace
from itertools import cycle, pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

from finetune.data.samples import Sample
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_lookup import open_source
from model.config import LoraConfig
from model.formats.lazy_tensors import LazyTensor
from model.ops import cross_entropy
from model.ops.attention import padded, tiled, varlen
from model.ops.reference import DensePlan
from model.packed_batch import PackedBatch
from tests.model.helpers import compute_gradients, compute_packed_loss, compute_unpacked_loss
from tests.support import runs, tiny
from tests.support.ranks import SINGLE_RANK

CPU = torch.device("cpu")


def make_random_tree(rng):
    """Return samples that branch from each other anywhere, including duplicates and prefixes."""
    sequences = [rng.randint(tiny.VOCAB_SIZE, size=rng.randint(2, 200))]
    for _ in range(rng.randint(0, 7)):
        parent = sequences[rng.randint(len(sequences))]
        prefix = parent[: rng.choice([0, len(parent), rng.randint(len(parent))])]
        suffix = rng.randint(tiny.VOCAB_SIZE, size=rng.choice([0, 3, 40, 150]))
        if len(prefix) + len(suffix) > 1:
            sequences.append(np.append(prefix, suffix))
    return [
        Sample(tokens, np.r_[False, rng.rand(len(tokens) - 2) < 0.5, True]) for tokens in sequences
    ]


def make_random_sequences(seed):
    return [sample.tokens for sample in make_random_tree(np.random.RandomState(seed))]


def build_parallel_model(base, rng, lora, dtype=torch.float32, windows=(None,)):
    """Build `base` for training, with random adapters. The layers cycle through `windows`."""
    source = open_source(str(base))
    layers = tuple(
        replace(layer, window=window) for layer, window in zip(source.config.layers, cycle(windows))
    )
    model_config = replace(source.config, layers=layers)
    weights = source.load_weights()
    if lora:
        for name, shape in lora.get_trainable_shapes(model_config).items():
            weights[name] = LazyTensor.from_tensor(torch.tensor(rng.randn(*shape) / 8))
    return build_model(model_config, weights, SINGLE_RANK, ParallelConfig(dtype), lora, train=True)


@pytest.mark.parametrize("seed", range(16))
def test_prefix_tree_matches_unpacked_samples(seed, base, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", {"cpu": 1, "cuda": 1})
    rng = np.random.RandomState(seed)
    lora = [None, LoraConfig(3, 0.7), LoraConfig(2, 2.0, ("wk", "w3"))][seed % 3]
    windows = [(None,), (5,), (70, None), (1,)][seed % 4]
    model = build_parallel_model(base, rng, lora, windows=windows).model
    model.blocks[0].recompute = seed % 2 == 0
    samples = make_random_tree(rng)
    loss = compute_packed_loss(model, samples)
    expected_loss = compute_unpacked_loss(model, samples)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    actual = compute_gradients(model, loss)
    expected = compute_gradients(model, expected_loss)
    assert runs.compute_relative_error(actual, expected) < 1e-5


def test_fast_backend_is_as_accurate_as_reference_in_bfloat16(base, force_bfloat16):
    samples = make_random_tree(np.random.RandomState(3))

    def compute_model_gradients(dtype, compute_loss):
        rng = np.random.RandomState(0)
        model = build_parallel_model(base, rng, LoraConfig(4, 2.0), dtype).model
        return compute_gradients(model, compute_loss(model, samples))

    expected = compute_model_gradients(torch.float32, compute_unpacked_loss)
    reference = compute_model_gradients(torch.bfloat16, compute_unpacked_loss)
    actual = compute_model_gradients(torch.bfloat16, compute_packed_loss)
    reference_error = runs.compute_relative_error(reference, expected)
    assert runs.compute_relative_error(actual, expected) < 1.3 * reference_error


def test_dropout_is_independent_of_backend_and_recomputation(base):
    lora = LoraConfig(4, 2.0, dropout=0.3)
    model = build_parallel_model(base, np.random.RandomState(0), lora).model
    packed = PackedBatch.from_sequences([range(40)])
    results = []
    for use_reference_backend, recompute in ((True, False), (False, False), (False, True)):
        model.use_reference_backend = use_reference_backend
        model.blocks[1].recompute = recompute
        torch.manual_seed(0)
        results.append(compute_gradients(model, model(packed).sum()))
    assert max(runs.compute_relative_error(result, results[0]) for result in results) < 1e-5
    unseeded_result = compute_gradients(model, model(packed).sum())
    assert runs.compute_relative_error(unseeded_result, results[0]) > 0.01


@pytest.mark.parametrize("seed", range(8))
def test_prefix_tree_contains_each_distinct_prefix_once(seed):
    sequences = make_random_sequences(seed)
    packed, paths = PackedBatch.from_prefix_tree(sequences)
    prefixes = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
    assert len(packed) == len(prefixes)
    for tokens, path in zip(sequences, paths, strict=True):
        assert packed.tokens[path].tolist() == tokens.tolist()
        visible = packed.build_attention_mask(path[-1:], np.arange(len(packed)), None)[0]
        assert np.flatnonzero(visible).tolist() == path.tolist()


def emulate_flash_attention(
    query, key, value, query_offsets, key_offsets, *_, window_size_left, **__
):
    """Emulate the CUDA kernel: sequences are independent, with masks aligned at their ends."""
    outputs = []
    for query_range, key_range in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        inputs = (query[slice(*query_range)], key[slice(*key_range)], value[slice(*key_range)])
        key_positions = torch.arange(len(inputs[1]))
        distances = key_positions[-len(inputs[0]) :, None] - key_positions
        mask = (distances >= 0) & ((distances <= window_size_left) | (window_size_left < 0))
        heads = (tensor.transpose(0, 1) for tensor in inputs)
        output = functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return (torch.cat(outputs),)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("seed", range(4))
def test_varlen_plan_matches_dense_attention(seed, window, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", emulate_flash_attention)
    packed, _ = PackedBatch.from_prefix_tree(make_random_sequences(seed))
    qkv = [torch.randn(len(packed), head_count, 8) for head_count in (4, 2, 2)]
    actual = varlen.build_plan(packed, window, CPU).attend(*qkv)
    expected = DensePlan.build(packed, window, CPU).attend(*qkv)
    assert runs.compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_padded_plan_matches_dense_attention(seed, monkeypatch):
    monkeypatch.setattr(padded, "LENGTH_MULTIPLE", 16)
    monkeypatch.setattr(padded, "_MIN_PADDED_LENGTH", 0)
    monkeypatch.setattr(padded, "_MAX_WORK_RATIO", {"cpu": np.inf})
    if seed == 0:  # This batch already has the padded layout.
        packed = PackedBatch.from_sequences([range(32)] * 3)
    else:
        packed, _ = PackedBatch.from_prefix_tree(make_random_sequences(seed))
    qkv = [torch.randn(len(packed), head_count, 8, requires_grad=True) for head_count in (4, 2, 2)]
    actual = padded.build_plan(packed, None, CPU).attend(*qkv)
    expected = DensePlan.build(packed, None, CPU).attend(*qkv)
    assert runs.compute_relative_error(actual, expected) < 1e-5
    actual_gradients = dict(enumerate(torch.autograd.grad(actual.square().sum(), qkv)))
    expected_gradients = dict(enumerate(torch.autograd.grad(expected.square().sum(), qkv)))
    assert runs.compute_relative_error(actual_gradients, expected_gradients) < 1e-5
    assert padded.build_plan(packed, 1, CPU) is None


def test_tiled_mask_memory_is_linear_in_length():
    def count_mask_elements(length):
        packed = PackedBatch.from_sequences([range(length)])
        plan = tiled.build_plan(packed, None, CPU, torch.float32)
        return sum(mask.numel() for batch in plan.batches for _, mask in batch.masks)

    assert count_mask_elements(16384) < 4.2 * count_mask_elements(4096)
