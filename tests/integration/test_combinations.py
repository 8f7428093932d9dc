"""Every pair of features against the reference backend on one rank, without prefix sharing."""

from itertools import combinations, product

import pytest

import finetune
from model.ops.reference import ReferenceBackend
from model.packed_batch import PrefixOrder
from model.transformer import Transformer
from tests.support import runs, tiny
from tests.support.faults import train_until_killed
from tests.support.ranks import skip_on_gpu, train_on_ranks

FEATURES = ("lora", "masks", "distill", "quantize", "experts", "recompute", "probe", "resume")
# A value of `sharding`, and the enabled features.
CASES = [
    ("adapters", "lora masks distill quantize experts recompute probe resume"),
    ("adapters", "lora"),
    ("full", "lora masks quantize recompute resume"),
    ("full", "masks distill quantize experts recompute probe"),
    ("hybrid", "lora distill quantize experts probe"),
    ("hybrid", "masks distill recompute probe resume"),
]


def test_cases_cover_every_pair_of_features():
    feature_sets = []
    for sharding, features in CASES:
        enabled = {sharding, *features.split()}
        if "lora" not in enabled:
            enabled.add("all weights")
        feature_sets.append(enabled)
    pairs = [*combinations(FEATURES, 2), *product(("adapters", "full", "hybrid"), FEATURES)]
    pairs += product(["all weights"], (*FEATURES[1:], "full", "hybrid"))
    uncovered = [pair for pair in pairs if not any(set(pair) <= case for case in feature_sets)]
    assert uncovered == []


def disable_optimizations(monkeypatch):
    """Select the reference backend, and turn off prefix sharing."""
    original_init = PrefixOrder.__init__

    def init_without_sharing(self, *args):
        original_init(self, *args)
        self.shared_lengths.fill(0)

    monkeypatch.setattr(PrefixOrder, "__init__", init_without_sharing)
    monkeypatch.setattr(Transformer, "select_backend", lambda *_: ReferenceBackend())


@pytest.mark.parametrize(("sharding", "features"), CASES)
def test_combined_features_match_reference_run(sharding, features, config, tmp_path, monkeypatch):
    skip_on_gpu()
    enabled = set(features.split())
    variant = "mixtral" if "experts" in enabled else "qwen2"
    student = tiny.save_model(tmp_path / "dense", variant)
    if "masks" in enabled:
        student = tiny.save_pruned_copy(student, tmp_path / "sparse")
    config |= {
        "model_id_or_path": student,
        "ckpt_freq": 2,
        "max_steps": 3,
        "quantize": "int8" if "quantize" in enabled else "none",
        "learning_dynamics": {"enable": "probe" in enabled, "freq": 3},
    }
    config["lora"]["enable"] = "lora" in enabled
    if "distill" in enabled:
        teacher = tiny.save_model(tmp_path / "teacher", variant, seed=1)
        config["knowledge_distillation"] = {"teacher_name_or_path": teacher, "hardness_kldiv": 1}
    with monkeypatch.context() as patches:
        disable_optimizations(patches)
        expected = finetune.train(config, run_dir=tmp_path / "reference", num_microbatches=4)

    world_size = 4 if sharding == "hybrid" else 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    config |= {
        "sharding": sharding,
        "checkpoint": "recompute" in enabled,
        "num_microbatches": 4 // world_size,
    }
    if "resume" in enabled:
        train_until_killed(3, config, world_size)
    actual = train_on_ranks(world_size, config)
    runs.assert_same_run(actual, expected)
    if "probe" in enabled:
        actual_gradients = finetune.probes(actual.run_dir).tensors(3, "val_gradients")
        expected_gradients = finetune.probes(expected.run_dir).tensors(3, "val_gradients")
        assert runs.compute_relative_error(actual_gradients, expected_gradients) < 1e-4
