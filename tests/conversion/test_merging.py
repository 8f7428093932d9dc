"""Merging into bfloat16 weights must preserve a small update."""

import pytest
import torch
from safetensors.torch import load_file

import finetune
from model.formats.lazy_tensors import LazyTensor
from model.rounding import round_stochastically
from tests.support import runs, tiny


@pytest.fixture
def config(config, tmp_path):
    """A run on a bfloat16 base, with a learning rate that gives a small update."""
    base = tiny.save_model(tmp_path / "base", "llama", hidden_size=128, intermediate_size=256)
    runs.load_reference_model(base).bfloat16().save_pretrained(base)
    config["data"]["eval_instruct_data"] = config["data"]["instruct_data"]
    return config | {"model_id_or_path": base, "dtype": "bfloat16", "optim": {"lr": 1e-4}}


@pytest.fixture(autouse=True)
def float32_compute(monkeypatch):
    """Compute in float32, because rounded activations would hide the effect of rounded weights."""
    monkeypatch.setattr("finetune.core.hardware._has_bfloat16_matmuls", lambda _: False)


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def compute_retained_fraction(base_weights, exact_weights, rounded_weights):
    """Return the projection of the rounded update on the exact one, relative to the latter."""

    def flatten_update(weights):
        updates = [weights[name].float() - base.float() for name, base in base_weights.items()]
        return torch.cat([update.flatten() for update in updates])

    exact_update = flatten_update(exact_weights)
    rounded_update = flatten_update(rounded_weights)
    return (rounded_update @ exact_update / (exact_update @ exact_update)).item()


def test_export_uses_float32_only_if_bfloat16_loses_update(config, run_command, tmp_path):
    result = finetune.train(config)
    base = config["model_id_or_path"]
    base_weights = load_weights(base)
    peft_model = runs.load_reference_model(base, result.checkpoint / "peft")
    exact_weights = peft_model.merge_and_unload().state_dict()

    auto_export = tmp_path / "auto"
    stdout = run_command("export", result.run_dir, auto_export, "--format=hf").out
    assert "Merged in float32" in stdout
    assert "--dtype float32" in stdout
    assert compute_retained_fraction(base_weights, exact_weights, load_weights(auto_export)) > 0.999
    assert runs.load_reference_model(auto_export).config.dtype == torch.float32

    rounded_export = tmp_path / "rounded"
    arguments = ["export", result.run_dir, rounded_export, "--format=hf", "--dtype=bfloat16"]
    stdout = run_command(*arguments).out
    retained = compute_retained_fraction(base_weights, exact_weights, load_weights(rounded_export))
    assert retained < 0.5
    assert f"loses {1 - retained:.0%} of the update" in stdout

    large_update = finetune.train(config, run_dir=tmp_path / "large_update", optim={"lr": 0.03})
    large_export = tmp_path / "large_export"
    run_command("export", large_update.run_dir, large_export, "--format=hf")
    assert {weight.dtype for weight in load_weights(large_export).values()} == {torch.bfloat16}


def test_merged_checkpoint_reproduces_eval_loss(config):
    result = finetune.train(config, save_adapters=False)
    samples = list(runs.run_preflight_for(config).dataset.eval)
    merged_model = runs.load_reference_model(result.checkpoint / "consolidated")
    loss = runs.compute_reference_loss(merged_model, samples).item()
    assert loss == pytest.approx(result.eval_loss, rel=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.01), ("bfloat16", 0.15)])
def test_child_run_starts_at_final_loss_of_parent_run(dtype, tolerance, config, tmp_path):
    parent = finetune.train(config, run_dir=tmp_path / "parent")
    initial_loss, final_loss = runs.read_column(parent.run_dir, "eval_loss", "eval")
    child = finetune.train(config, model_id_or_path=parent.run_dir, dtype=dtype, max_steps=1)
    child_initial_loss = runs.read_column(child.run_dir, "eval_loss", "eval")[0]
    retained_improvement = (initial_loss - child_initial_loss) / (initial_loss - final_loss)
    assert retained_improvement == pytest.approx(1, abs=tolerance)


def test_stochastic_rounding_is_unbiased_and_preserves_representable_values():
    def round_weight(tensor):
        return round_stochastically("w", LazyTensor.from_tensor(tensor)).read()

    torch.manual_seed(0)
    weight = torch.randn(512, 512).bfloat16().float() * (torch.rand(512, 512) > 0.3)
    assert torch.equal(round_weight(weight).float(), weight)
    updated = weight + 1e-4 * torch.randn_like(weight) * weight
    rounded = round_weight(updated)
    retained = compute_retained_fraction({"w": weight}, {"w": updated}, {"w": rounded})
    assert retained == pytest.approx(1, abs=0.1)


def test_mistral_adapter_export_uses_base_dtype(config, run_command, tmp_path):
    result = finetune.train(config, dtype="float32")
    exported = tmp_path / "exported"
    stdout = run_command("export", result.run_dir, exported, "--format=mistral-lora").out
    tensors = load_file(exported / "lora.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert "BASE --format mistral --dtype bfloat16" in stdout
