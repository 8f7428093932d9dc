"""The pruning methods and the `sparsify` command."""

import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import finetune
from finetune.conversion.pruning import methods
from finetune.conversion.pruning.methods import SparsityTarget
from tests.support import runs, tiny

IN_FEATURES = 160


def make_weight_and_inputs():
    """Return a random weight, and inputs whose features are correlated and differ in scale."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(IN_FEATURES, IN_FEATURES, generator=generator)
    mixing *= torch.rand(IN_FEATURES, generator=generator)
    inputs = torch.randn(600, IN_FEATURES, generator=generator) @ mixing
    return torch.randn(12, IN_FEATURES, generator=generator), inputs


@pytest.mark.parametrize(
    "target",
    [SparsityTarget(0.5), SparsityTarget(0.7), SparsityTarget(0.5, 4), SparsityTarget(0.6, 5)],
    ids=str,
)
def test_methods_reach_target_sparsity_with_decreasing_error(target):
    weight, inputs = make_weight_and_inputs()
    errors = {}
    for method in methods.METHODS:
        input_statistics = (
            None if method == "magnitude" else methods.compute_input_statistics(method, inputs)
        )
        pruned = methods.prune_weight(method, weight, input_statistics, target)
        zero_fractions = (
            (pruned == 0).reshape(-1, target.group_size or weight.numel()).float().mean(1)
        )
        assert (zero_fractions - target.sparsity).abs().max() < 0.002
        errors[method] = (inputs @ (pruned - weight).T).norm().item()
    assert errors["wanda"] < 0.95 * errors["magnitude"]
    assert errors["sparsegpt"] < 0.95 * errors["wanda"]


def test_sparsegpt_matches_optimal_brain_surgeon_updates():
    weight, inputs = make_weight_and_inputs()
    hessian = methods.compute_input_statistics("sparsegpt", inputs)
    pruned = methods.prune_weight("sparsegpt", weight, hessian, SparsityTarget(0.5))
    damped = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(IN_FEATURES)).double()
    expected = weight.double()
    for column in range(IN_FEATURES):
        inverse = damped[column:, column:].inverse()
        pruned_values = expected[:, column] * (pruned[:, column] == 0)
        expected[:, column:] -= pruned_values[:, None] * inverse[0] / inverse[0, 0]
    assert runs.compute_relative_error(pruned, expected) < 1e-4


def test_wanda_matches_reference_on_transformers(config, config_file, base, run_command, tmp_path):
    def record_input(recorded, module, inputs, output):
        recorded.append(inputs[0][0])

    output_directory = tmp_path / "pruned"
    run_command("sparsify", config_file, output_directory, "--method=wanda", "--sparsity=0.5")
    actual = load_file(output_directory / "model.safetensors")
    reference = runs.load_reference_model(base)
    samples = list(runs.run_preflight_for(config).dataset.train)
    for block_index, block in enumerate(reference.model.layers):
        linears = {
            name: module
            for name, module in block.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        recorded_inputs = {name: [] for name in linears}
        for name, linear in linears.items():
            linear.register_forward_hook(partial(record_input, recorded_inputs[name]))
        runs.compute_reference_loss(reference, samples)
        for name, linear in linears.items():
            scores = linear.weight.abs() * torch.cat(recorded_inputs[name]).norm(dim=0)
            linear.weight.data *= scores > scores.median(1, keepdim=True).values
            assert torch.equal(actual[f"model.layers.{block_index}.{name}.weight"], linear.weight)


def test_wanda_prunes_each_expert_by_its_own_tokens(config, config_file, run_command, tmp_path):
    dense = tiny.save_model(tmp_path / "dense", "mixtral", num_hidden_layers=1)
    flags = ["--source", dense, "--method=wanda", "--sparsity=0.5"]
    run_command("sparsify", config_file, tmp_path / "pruned", *flags)
    actual = load_file(tmp_path / "pruned/model.safetensors")
    reference = runs.load_reference_model(dense)
    experts = reference.model.layers[0].mlp.experts
    calls = []
    experts.register_forward_pre_hook(lambda module, arguments: calls.append(arguments))
    runs.compute_reference_loss(reference, list(runs.run_preflight_for(config).dataset.train))
    hidden, selected_experts, _ = (torch.cat(values) for values in zip(*calls, strict=True))
    for index, (gate_up, w2) in enumerate(
        zip(experts.gate_up_proj, experts.down_proj, strict=True)
    ):
        w1, w3 = gate_up.chunk(2)
        x = hidden[(selected_experts == index).any(1)]
        gated = torch.nn.functional.silu(x @ w1.T) * (x @ w3.T)
        for name, weight, inputs in (("w1", w1, x), ("w2", w2, gated), ("w3", w3, x)):
            scores = weight.abs() * inputs.norm(dim=0)
            expected = weight * (scores > scores.median(1, keepdim=True).values)
            pruned = actual[f"model.layers.0.block_sparse_moe.experts.{index}.{name}.weight"]
            assert torch.equal(pruned, expected)


@pytest.mark.parametrize(
    ("variant", "method"),
    [("llama", "magnitude"), ("phi3", "sparsegpt"), ("qwen3_moe", "sparsegpt")],
)
def test_pruned_model_has_reported_loss_in_transformers(
    variant, method, config, config_file, run_command, tmp_path
):
    dense = tiny.save_model(tmp_path / "dense", variant, intermediate_size=48)
    pruned = tmp_path / "pruned"
    flags = ["--source", dense, "--method", method, "--pattern", "2:4"]
    stdout = run_command("sparsify", config_file, pruned, *flags).out
    samples = list(runs.run_preflight_for(config).dataset.eval)
    expected_losses = [
        runs.compute_reference_loss(runs.load_reference_model(directory), samples).item()
        for directory in (dense, pruned)
    ]
    reported_losses = re.search(r"before: (.*), after: (\S*)\. ", stdout).groups()
    assert [float(loss) for loss in reported_losses] == pytest.approx(expected_losses, abs=1e-4)
    assert "wo 50.0%" in stdout
    for name, weight in load_file(pruned / "model.safetensors").items():
        expected_zero_count = 2 if "_proj" in name else 0
        assert set((weight == 0).view(-1, 4).sum(1).tolist()) == {expected_zero_count}
    with pytest.raises(finetune.UserError, match="already exists"):
        run_command("sparsify", config_file, pruned, *flags)


def test_sparsify_merges_adapter_of_source_run(config, config_file, run_command, tmp_path):
    result = finetune.train(config)
    flags = ["--source", result.run_dir, "--sparsity=0.6"]
    stdout = run_command("sparsify", config_file, tmp_path / "pruned", *flags).out
    assert f"before: {result.eval_loss:.4f}" in stdout


# 2:4 is invalid for this model, because 4 does not divide its intermediate size of 50.
@pytest.mark.parametrize(
    "flags", [[], ["--sparsity=50"], ["--pattern=4:2"], ["--pattern=2:4"]], ids=str
)
def test_sparsify_rejects_invalid_target(flags, config_file, run_command, tmp_path):
    with pytest.raises(finetune.UserError, match=r"--pattern|--sparsity"):
        run_command("sparsify", config_file, tmp_path / "pruned", *flags)
