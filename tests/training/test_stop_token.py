"""A base model whose stop token was never trained learns to stop with the default settings."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from tests.support import runs, tiny
from tests.support.ranks import run_on_ranks

STOP_ID = 1


def save_base(directory, variant="llama"):
    """Save a model whose last 12 tokens have the stop token's output row, as unused tokens do."""
    weights_path = tiny.save_model(directory, variant) / "model.safetensors"
    weights = load_file(weights_path)
    output_weight = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    output_weight[-12:] = output_weight[STOP_ID]
    save_file(weights, weights_path, {"format": "pt"})
    return str(directory)


def assert_same_logits(reference_model, model):
    token_ids = [0, 5, STOP_ID, 7]
    expected = reference_model(torch.tensor([token_ids])).logits[0]
    assert runs.compute_relative_error(model.logits(token_ids), expected) < 1e-5


@pytest.mark.parametrize("variant", ["llama", "llama3"], ids=["tied", "untied"])
def test_lora_run_learns_to_stop_in_every_export(variant, config, run_command, tmp_path):
    base = save_base(tmp_path / "base", variant)
    rows = [tiny.make_chat(word, "north wind") for word in tiny.WORDS]
    data = {"instruct_data": str(tiny.write_rows(tmp_path / "a.jsonl", rows))}
    config |= {"model_id_or_path": base, "data": data, "max_steps": 25, "optim": {"lr": 0.02}}
    result = finetune.train(config)
    model = finetune.load(result.run_dir)
    token_ids = runs.run_preflight_for(config).dataset.train[0].tokens
    # With the original row, 13 tokens share the probability.
    assert model.logits(token_ids)[-2].softmax(0)[STOP_ID] > 0.5
    assert model.generate("rope") == "north wind"

    run_command("export", result.run_dir, tmp_path / "hf", "--format=hf")
    assert_same_logits(runs.load_reference_model(tmp_path / "hf"), model)
    assert_same_logits(runs.load_reference_model(base, result.checkpoint / "peft"), model)
    assert_same_logits(runs.load_reference_model(base), model.base())


def test_fitted_row_survives_resuming_merging_and_init_from(config, tmp_path):
    config |= {"model_id_or_path": save_base(tmp_path / "base"), "ckpt_freq": 2}
    expected = finetune.train(config)
    copy = shutil.copytree(expected.run_dir, tmp_path / "copy", symlinks=True)
    shutil.rmtree(copy / "checkpoints/checkpoint_000004")
    runs.assert_same_run(finetune.train(config, run_dir=copy, save_adapters=True), expected, 0)

    merged = finetune.train(config, run_dir=tmp_path / "merged", save_adapters=False)
    reference_model = runs.load_reference_model(merged.checkpoint / "consolidated")
    assert_same_logits(reference_model, finetune.load(expected.run_dir))

    child = finetune.train(config, run_dir=tmp_path / "child", init_from=expected.run_dir)
    initial_loss = runs.read_column(child.run_dir, "eval_loss", "eval")[0]
    assert initial_loss == pytest.approx(expected.eval_loss, rel=1e-5)


def test_sharded_base_fits_the_same_row(config, tmp_path):
    config |= {"model_id_or_path": save_base(tmp_path / "base"), "max_steps": 1}
    expected = finetune.train(config, run_dir=tmp_path / "single")
    config |= {"sharding": "full", "num_microbatches": 1}
    run_on_ranks(2, lambda: finetune.train(config))
    actual_losses = runs.read_column(config["run_dir"], "eval_loss", "eval")
    expected_losses = runs.read_column(expected.run_dir, "eval_loss", "eval")
    assert actual_losses == pytest.approx(expected_losses, rel=1e-4)


def test_check_reports_only_an_untrained_stop_token(config_file, run_command, tmp_path):
    assert "never" not in run_command("check", config_file).out
    arguments = ["check", config_file, f"model_id_or_path={save_base(tmp_path / 'base')}"]
    assert "trained on <|im_end|>, which ends each answer. Its" in run_command(*arguments).out
    assert "may not learn to stop" in run_command(*arguments, "fit_stop_token=false").out
