import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from model.layers.quantization import NF4
from tests.support import runs, tiny
from tests.support.faults import train_until_killed
from tests.support.ranks import train_on_ranks


@pytest.fixture
def sparse(base, tmp_path):
    return tiny.save_pruned_copy(base, tmp_path / "sparse")


@pytest.mark.parametrize("lora", [True, False])
def test_zeros_stay_through_killing_resuming_saving_and_export(
    lora, config, sparse, run_command, tmp_path
):
    config |= {"model_id_or_path": sparse, "ckpt_freq": 2, "max_steps": 5, "num_microbatches": 1}
    config["lora"]["enable"] = lora
    uninterrupted = finetune.train(config, run_dir=tmp_path / "uninterrupted", num_microbatches=2)
    train_until_killed(4, config, 2, sharding="full")
    result = train_on_ranks(3, config)
    runs.assert_same_run(result, uninterrupted)
    assert "in 12 of 14 layers" in (result.run_dir / "logs/train.log").read_text()
    assert not (result.checkpoint / "peft").exists()
    run_command("export", result.run_dir, tmp_path / "out", "--format=hf", "--dtype=bfloat16")
    for saved in (
        runs.load_saved_weights(result.checkpoint),
        load_file(tmp_path / "out/model.safetensors"),
    ):
        for name, before in load_file(sparse / "model.safetensors").items():
            assert torch.equal(saved[name] == 0, before == 0)
            assert "proj" not in name or runs.compute_relative_error(saved[name], before) > 0.005
    samples = list(runs.run_preflight_for(config).dataset.eval)
    saved = runs.compute_reference_loss(
        runs.load_reference_model(result.checkpoint / "consolidated"), samples
    ).item()
    assert saved == pytest.approx(result.eval_loss, rel=1e-5)


def test_pruned_weights_do_not_count_in_the_gradient_norm(config, sparse):
    config |= {"model_id_or_path": sparse, "lora": {"enable": False}, "max_steps": 1}
    model = runs.load_reference_model(sparse)
    runs.compute_reference_loss(
        model,
        runs.run_preflight_for(config).schedule.sampler.get_samples(1),
    ).backward()
    norm = torch.nn.utils.get_total_norm([w.grad * (w != 0) for w in model.parameters()]).item()
    assert runs.read_column(finetune.train(config).run_dir, "grad_norm") == [
        pytest.approx(norm, rel=1e-5)
    ]


@pytest.mark.parametrize("setting", [{"keep": False}, {"min_fraction": 0.7}], ids=str)
def test_resume_rejects_changed_sparsity_settings(setting, config, sparse):
    config |= {"model_id_or_path": sparse, "lora": {"enable": False}}
    result = finetune.train(config, sparsity=setting)
    assert all(weight.all() for weight in runs.load_saved_weights(result.checkpoint).values())
    with pytest.raises(finetune.UserError, match="sparsity"):
        finetune.train(config, max_steps=9)


def quantize_groups(weight, levels):
    groups = weight.reshape(-1, 64)
    scales = groups.abs().amax(1, keepdim=True)
    nearest = (groups[..., None] / scales[..., None] - levels).abs().argmin(-1)
    return (levels[nearest] * scales).view(weight.shape)


def add_outliers(weight):
    return weight * (0.5 * torch.randn_like(weight)).exp()


def prune_by_magnitude(weight, fraction):
    return weight * (weight.abs() > weight.abs().quantile(fraction))


INT4 = torch.arange(-7, 8) / 7
ZERO_PATTERNS = {
    "zero-initialized": (torch.zeros_like, False),
    "int4": (lambda weight: quantize_groups(weight, INT4), False),
    "nf4": (
        lambda w: NF4(128).dequantize(NF4(128).quantize(add_outliers(w), w.dtype), w.dtype),
        False,
    ),
    "pruned": (lambda weight: prune_by_magnitude(weight, 0.15).bfloat16().float(), True),
    "pruned, then int4": (lambda w: quantize_groups(prune_by_magnitude(w, 0.5), INT4), True),
}


@pytest.mark.parametrize("pattern", ZERO_PATTERNS)
def test_only_zeros_from_pruning_are_masked(pattern, config, config_file, run_command, tmp_path):
    transform, is_pruned = ZERO_PATTERNS[pattern]
    base = tiny.save_model(tmp_path / "base", "llama", intermediate_size=128)
    weights, name = load_file(base / "model.safetensors"), "model.layers.1.mlp.down_proj.weight"
    weights[name] = transform(weights[name])
    assert (weights[name] == 0).float().mean() > 0.1
    save_file(weights, base / "model.safetensors")
    output = run_command("check", config_file, f"model_id_or_path={base}").out
    assert ("in 1 of 14 layers" in output) == is_pruned
    result = finetune.train(config, model_id_or_path=base, max_steps=1)
    assert (result.checkpoint / "peft").is_dir() != is_pruned
