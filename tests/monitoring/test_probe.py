"""The learning-dynamics probe, compared with transformers, NumPy and SciPy."""

import json

import numpy as np
import pytest
import scipy
import torch
import yaml

import finetune
from finetune import UserError
from finetune.data.samples import Sample
from finetune.monitoring.probe.metrics import compute_cka, compute_pwcca
from model.formats.names import to_hf_name
from tests.checkpointing.test_resume import assert_runs_identical
from tests.support import runs, tiny
from tests.support.faults import train_until_killed
from tests.support.ranks import train_on_ranks


@pytest.fixture
def config(config):
    probe_config = {"enable": True, "freq": 2, "batch_size": 1}
    return config | {"learning_dynamics": probe_config, "max_steps": 2, "optim": {"lr": 0.02}}


def capture_reference_tensors(model, rows, layer_names, sequence_index):
    """Return the activations, weights and gradients of a merged transformers model."""
    modules = {name: model.get_submodule(to_hf_name(name, {})) for name in layer_names}
    activations = {name: [] for name in layer_names}
    for name, module in modules.items():

        def record_output(_module, _inputs, output, name=name):
            activations[name].append(output[0, sequence_index])

        module.weight.requires_grad_()
        module.weight.grad = None
        module.register_forward_hook(record_output)
    samples = [Sample(np.array(row["input_ids"]), np.array(row["mask"])) for row in rows]
    runs.compute_reference_loss(model, samples).backward()
    return {
        "activations": {name: torch.stack(outputs) for name, outputs in activations.items()},
        "weights": {name: module.weight for name, module in modules.items()},
        "gradients": {name: module.weight.grad for name, module in modules.items()},
    }


@pytest.mark.parametrize(
    ("world_size", "overrides"),
    [
        (1, {"lora.targets": "w2"}),
        (1, {"lora.enable": False, "learning_dynamics.sequence_idx": 3, "checkpoint": True}),
        (2, {"learning_dynamics.layer_suffixes": "k_proj,swiglu.w_0,attention.wo"}),
        (3, {"sharding": "full", "checkpoint": True}),
        (2, {"lora.enable": False}),
    ],
    ids=str,
)
def test_tensors_match_forward_hooks_and_autograd(world_size, overrides, config, base):
    result = train_on_ranks(world_size, config, **overrides)
    probes = finetune.probes(result.run_dir)
    sequence_index = overrides.get("learning_dynamics.sequence_idx", -1)
    step_samples = runs.run_preflight_for(config, world_size).schedule.sampler.get_samples(2)
    expected_ids = [sample.tokens.tolist() for sample in step_samples]
    assert [row["input_ids"] for row in probes.samples(2, "train")] == expected_ids
    assert probes.steps == [0, 2]
    assert probes.samples(0) == probes.samples(2)
    assert len(probes.samples(0)) == 5
    assert probes.samples(0)[0]["text"].startswith("<|im_start|>")
    layer_names = list(probes.tensors(2, "weights"))
    for split in ("train", "val"):
        if overrides.get("lora.enable", True):
            model = runs.load_reference_model(base, result.checkpoint / "peft").merge_and_unload()
        else:
            model = runs.load_reference_model(result.checkpoint / "consolidated")
        rows = probes.samples(2, split)
        reference = capture_reference_tensors(model, rows, layer_names, sequence_index)
        for kind, expected in reference.items():
            actual = probes.tensors(2, kind if kind == "weights" else f"{split}_{kind}")
            assert len(actual) == 6
            for name in layer_names:
                error = runs.compute_relative_error(actual[name], expected[name])
                assert error < 1e-5, (kind, name)


@pytest.mark.parametrize(("world_size", "use_lora"), [(1, True), (2, True), (2, False)])
def test_probe_leaves_training_bit_identical_across_resume(world_size, use_lora, config, tmp_path):
    config |= {"max_steps": 5, "ckpt_freq": 3, "num_ckpt_keep": 1}
    config["lora"] |= {"enable": use_lora, "dropout": 0.2}
    baseline = train_on_ranks(
        world_size, config, run_dir=tmp_path / "baseline", learning_dynamics={"enable": False}
    )
    train_until_killed(5, config, world_size)
    gradients_before_resume = finetune.probes(config["run_dir"]).tensors(4, "val_gradients")
    result = train_on_ranks(world_size, config)
    assert_runs_identical(result, baseline)
    probes = finetune.probes(result.run_dir)
    assert probes.steps == [0, 2, 4, 5]
    gradients = probes.tensors(4, "val_gradients")
    assert runs.compute_relative_error(gradients, gradients_before_resume) == 0


def compute_reference_metrics(matrix, rank=None):
    singular_values = scipy.linalg.svdvals(matrix)[:rank]
    magnitudes = np.abs(matrix).ravel()
    sqrt_count = len(magnitudes) ** 0.5
    return {
        "norm": np.linalg.norm(matrix),
        "spectral_norm": singular_values[0],
        "nuclear_norm": singular_values.sum(),
        "gini": np.abs(magnitudes[:, None] - magnitudes).mean() / (2 * magnitudes.mean()),
        "hoyer": (sqrt_count - magnitudes.sum() / np.linalg.norm(magnitudes)) / (sqrt_count - 1),
        "condition_number": singular_values[0] / singular_values[-1],
        "effective_rank": np.exp(scipy.stats.entropy(singular_values)) / len(singular_values),
    }


def compute_reference_cka(x, y):
    """Székely and Rizzo's U-centering is an independent derivation of the same estimator."""

    def compute_u_centered_gram(matrix):
        n = len(matrix)
        gram = matrix @ matrix.T
        np.fill_diagonal(gram, 0)
        marginal_term = (gram.sum(0) + gram.sum(1)[:, None]) / (n - 2)
        centered = gram - marginal_term + gram.sum() / (n - 1) / (n - 2)
        return centered[~np.eye(n, dtype=bool)]

    return 1 - scipy.spatial.distance.cosine(compute_u_centered_gram(x), compute_u_centered_gram(y))


def compute_reference_pwcca(x, y):
    def project_on_principal_directions(matrix):
        return matrix @ scipy.linalg.svd(matrix)[2][: len(matrix) // 4].T

    x = x - x.mean(0)
    y = y - y.mean(0)
    a = project_on_principal_directions(x)
    b = project_on_principal_directions(y)
    squared_correlations, directions = scipy.linalg.eigh(
        a.T @ b @ np.linalg.inv(b.T @ b) @ b.T @ a, a.T @ a
    )
    weights = np.abs((a @ directions).T @ x).sum(1)
    return np.average(np.sqrt(squared_correlations), weights=weights)


def test_metrics_match_numpy_and_scipy(config, tmp_path):
    val_rows = [{"text": f"{index} rope {index * index}"} for index in range(16)]
    val_file = tiny.write_rows(tmp_path / "val.jsonl", val_rows)
    result = finetune.train(config, learning_dynamics={"eval_data": val_file, "batch_size": 8})
    probes = finetune.probes(result.run_dir)
    metrics_path = result.run_dir / "learning_dynamics/step_000002/metrics.json"
    metrics = json.loads(metrics_path.read_text())["layers"]
    wv = "layers.1.attention.wv"
    wo = "layers.1.attention.wo"

    def read_array(step, kind, name):
        return probes.tensors(step, kind)[name].double().numpy()

    for kind in ("weights", "train_gradients"):
        expected = compute_reference_metrics(read_array(2, kind, wv))
        assert metrics[wv][kind] == pytest.approx(expected, rel=1e-5)

    initial, current = (read_array(step, "val_activations", wo) for step in (0, 2))
    expected = compute_reference_metrics(current) | {
        "cka": compute_reference_cka(initial, current),
        "pwcca": compute_reference_pwcca(initial, current),
    }
    assert metrics[wo]["val_activations"] == pytest.approx(expected, rel=1e-5)

    update = read_array(2, "weights", wo) - read_array(0, "weights", wo)
    expected = {
        "update_ratio": np.linalg.norm(update) / np.linalg.norm(read_array(0, "weights", wo)),
        "rank_used": compute_reference_metrics(update, rank=4)["effective_rank"],
    }
    assert metrics[wo]["lora"] == pytest.approx(expected, rel=1e-4)

    # With 4 query heads and 2 value heads of size 8, query head 2 uses value head 1.
    query_head = slice(16, 24)
    value_head = slice(8, 16)
    circuit_metrics = metrics["layers.1.attention.ov.2"]
    circuit = read_array(2, "weights", wo)[:, query_head] @ read_array(2, "weights", wv)[value_head]
    expected = compute_reference_metrics(circuit, rank=8)
    assert circuit_metrics["weights"] == pytest.approx(expected, rel=1e-5)
    initial, current = (
        read_array(step, "val_activations", wv)[:, value_head]
        @ read_array(step, "weights", wo)[:, query_head].T
        for step in (0, 2)
    )
    expected = compute_reference_cka(initial, current)
    assert circuit_metrics["val_activations"]["cka"] == pytest.approx(expected, rel=1e-5)

    row = {"step": 2, "layer": wo, "tensor": "lora", "metric": "rank_used"}
    assert row | {"value": metrics[wo]["lora"]["rank_used"]} in probes.table().to_pylist()


def test_similarity_is_low_for_independent_noise_and_scale_invariant():
    x, y = torch.randn(2, 64, 4000, generator=torch.Generator().manual_seed(0))
    assert abs(compute_cka(x, y)) < 0.1
    assert compute_pwcca(x, y) < 0.6
    assert compute_cka(x, 3 * x) == pytest.approx(1)
    assert compute_pwcca(x, 3 * x) == pytest.approx(1)


@pytest.mark.parametrize(
    ("probe_config", "message"),
    [
        ({"layer_suffixes": "attention.wx"}, "wx matches none of attention.wq"),
        ({"layers": [2]}, "has 2 blocks"),
        ({"sequence_idx": 40}, r"line \d+ gives a sample of \d+ tokens"),
        ({"eval_data": "absent.jsonl"}, "absent.jsonl does not exist"),
    ],
)
def test_preflight_rejects_invalid_probe_config(probe_config, message, config):
    with pytest.raises(UserError, match=message):
        runs.run_preflight_for(config, learning_dynamics=probe_config)


def test_only_requested_tensors_are_saved_and_size_matches_estimate(config, capsys):
    config["learning_dynamics"] |= {"save": ["weights", "gradients"], "layers": [-1]}
    result = finetune.train(config)
    preflight = runs.run_preflight_for(config)
    assert "3 layers, 2 times" in capsys.readouterr().out
    files = list(result.run_dir.glob("learning_dynamics/step_000002/*.safetensors"))
    assert sorted(file.stem for file in files) == ["train_gradients", "val_gradients", "weights"]
    actual_size = sum(file.stat().st_size for file in files)
    assert actual_size == pytest.approx(preflight.probe.estimate_size(5), rel=0.05)


def test_pico_export_writes_config_and_renamed_tensors(config, run_command, tmp_path):
    result = finetune.train(config)
    output_directory = tmp_path / "pico"
    run_command("export", result.run_dir, output_directory, "--format", "pico")
    pico_config = yaml.safe_load((output_directory / "training_config.yaml").read_text())
    expected_sizes = {"d_model": 32, "attention_n_heads": 4, "attention_n_kv_heads": 2}
    assert pico_config["checkpointing"]["run_name"] == "run"
    assert expected_sizes.items() <= pico_config["model"].items()
    step_directory = output_directory / "checkpoints/step_2/learning_dynamics"
    assert len(list(step_directory.glob("*.pt"))) == 6
    exported = torch.load(step_directory / "val_gradients.pt", weights_only=True)
    original = finetune.probes(result.run_dir).tensors(2, "val_gradients")
    assert torch.equal(exported["model.layers.1.swiglu.w_2"], original["layers.1.feed_forward.w2"])
    assert {"model.layers.0.attention.v_proj", "model.layers.0.attention.o_proj"} < exported.keys()


@pytest.mark.parametrize(("private", "expected_file_count"), [(True, 8), (False, 6)])
def test_samples_are_uploaded_only_to_private_repo(
    private, expected_file_count, config, hub, tmp_path
):
    config["hub"] = {"repo_id": "me/probed", "private": private, "revision": "run"}
    finetune.train(config)
    file_names = [name for name in hub.get_files("me/probed", "run") if "step_000000/" in name]
    assert len(file_names) == expected_file_count
    assert any("_data" in name for name in file_names) == private
    resumed = finetune.train(config, run_dir=tmp_path / "new", max_steps=4)
    assert finetune.probes(resumed.run_dir).steps == [0, 2, 4]
