"""The interfaces of a block: forward metadata, fused weights and sequence mixers."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import model as model_package
from finetune.data.microbatches import Microbatch
from finetune.data.samples import Sample
from finetune.engine import flops, memory_estimator
from finetune.engine.generation import GenerationEngine, Request
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig, ParallelModel
from model.config import (
    ExpertsConfig,
    LayerConfig,
    LoraConfig,
    MixerConfig,
    ModelConfig,
    RopeConfig,
)
from model.initialization import initialize_weights
from model.layers.block import MIXER_MODULES
from model.layers.linear import LinearGroup
from model.layers.mixer import SequenceMixer, select_rows
from model.ops.fast import FastBackend
from model.packed_batch import PackedBatch
from tests.inference.helpers import assert_matches_uncached
from tests.support import runs
from tests.support.ranks import SINGLE_RANK

LOCAL_LAYER = LayerConfig(RopeConfig(1e4), window=5)
EXPERT_LAYER = LayerConfig(RopeConfig(1e6), experts=ExpertsConfig(4, 2, 16))
MODEL_CONFIG = ModelConfig(
    dim=32,
    n_heads=4,
    n_kv_heads=2,
    head_dim=8,
    hidden_dim=48,
    vocab_size=64,
    norm_eps=1e-5,
    layers=(LOCAL_LAYER, EXPERT_LAYER, LOCAL_LAYER, LayerConfig(rope=None)),
    max_positions=128,
    family="llama",
)
PACKED = PackedBatch.from_sequences([range(20)])


def build_random_model(model_config, lora=None):
    shapes = model_config.get_weight_shapes()
    if lora:
        shapes |= lora.get_adapter_shapes(model_config)
    weights = initialize_weights(shapes, 0)
    parallel_config = ParallelConfig(torch.float32)
    return build_model(model_config, weights, SINGLE_RANK, parallel_config, lora, train=True).model


def test_model_config_does_not_import_torch():
    script = "import sys, model.config; assert 'torch' not in sys.modules"
    project_root = Path(model_package.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], cwd=project_root, check=True)


def test_metadata_has_one_rotation_per_rope_and_one_plan_per_window():
    metadata = FastBackend().build_metadata(MODEL_CONFIG, PACKED, SINGLE_RANK.device, torch.float32)
    local, expert, second_local, without_rope = metadata.rotations
    assert local is second_local
    assert not torch.equal(local[0], expert[0])
    assert without_rope == (None, None)
    assert set(metadata.attention_plans) == {5, None}


@pytest.mark.parametrize("lora", [None, LoraConfig(4, 2.0)])
def test_fused_weights_reflect_in_place_updates(lora):
    model = build_random_model(MODEL_CONFIG, lora)
    assert model.blocks[0].attention.qkv_group.fused_weight is not None
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    actual = model(PACKED)
    # The reference backend reads only the parameters.
    model.use_reference_backend = True
    expected = model(PACKED)
    assert runs.compute_relative_error(actual, expected) < 1e-5


@dataclass(frozen=True)
class RunningSumConfig(MixerConfig):
    dim: int
    saved_activation_count: int

    def get_linear_shapes(self):
        return {"projection": (self.dim, self.dim)}

    def get_other_weight_shapes(self):
        return {}

    def count_mixing_flops(self, positions):
        return self.dim * len(positions)

    def count_saved_activations(self):
        return self.saved_activation_count

    def get_cache_shape(self, sequence_count, capacity):
        return 1, sequence_count, self.dim


class RunningSum(SequenceMixer):
    """A recurrent mixer for one prompt at a time, with a cache of constant size."""

    def __init__(self, layer_index, model_config, create_linear):
        super().__init__()
        self.projection = create_linear("attention.projection")
        self.group = LinearGroup([self.projection])

    def forward(self, hidden, cos, sin, metadata, output_indices):
        values = metadata.backend.project(hidden, self.group, metadata)
        sums = values.cumsum(0)
        if metadata.cache is not None and metadata.cache.rows is None:
            sums = metadata.cache.state[0].add_(values).clone()
        elif metadata.cache is not None:
            state, rows, last_indices = metadata.cache
            state[0, rows] = sums[last_indices]
        return select_rows(sums, output_indices)

    def list_dense_groups(self):
        return [self.group]

    def fuse_weights(self):
        self.group.fuse_weights()


@dataclass(frozen=True)
class RunningSumModelConfig(ModelConfig):
    saved_activation_count: int = 0

    @property
    def mixers(self):
        return (RunningSumConfig(self.dim, self.saved_activation_count),) * self.n_layers


def test_custom_mixer_defines_parameters_costs_and_cache(monkeypatch):
    monkeypatch.setitem(MIXER_MODULES, RunningSumConfig, RunningSum)
    model_config = RunningSumModelConfig(32, 4, 2, 8, 48, 64, 1e-5, (LOCAL_LAYER,), 128, "llama")
    model = build_random_model(model_config)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert shapes == model_config.get_weight_shapes()
    assert "layers.0.attention.projection.weight" in shapes

    microbatch = Microbatch.from_samples([Sample(np.arange(20), np.arange(20) > 0)], [0])
    block_flops = 6 * (32 * 32 + 3 * 32 * 48) + 32
    assert flops.count_microbatch_flops(model, [microbatch]) == 20 * block_flops + 19 * 6 * 64 * 32

    def estimate_activations(saved_activation_count):
        changed_config = replace(model_config, saved_activation_count=saved_activation_count)
        workload = memory_estimator.Workload(changed_config, None, "cpu", 1, 1, 20)
        estimate = memory_estimator.estimate_memory(workload, ParallelConfig(torch.float32), 20)
        return estimate.activations

    assert estimate_activations(1000) > estimate_activations(0)

    # Each prompt has its own prefill pass. The last row moves when the others have ended.
    requests = [Request(range(index, 19), 8 if index == 4 else 5) for index in range(5)]
    parallel_model = ParallelModel(model, SINGLE_RANK, ParallelConfig(torch.float32))
    completions = GenerationEngine(parallel_model, max_prefill_tokens=1).generate(requests)
    assert_matches_uncached(model, requests, completions)
