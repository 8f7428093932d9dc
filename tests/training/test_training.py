import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from finetune.core.config.sections import OptimArgs
from finetune.engine.optimizer import compute_learning_rate
from model.formats import hf
from tests.support import runs, tiny
from tests.support.ranks import run_on_ranks, train_on_ranks

TOKENS = list(range(3, 60))


@pytest.mark.parametrize("lora", [True, False])
def test_a_run_equals_plain_adamw_on_transformers(lora, config, base, tmp_path):
    adapter = runs.save_random_peft_adapter(base, tmp_path / "start") if lora else None
    del config["max_steps"]
    config |= {"init_from": adapter, "max_norm": 0.7, "num_microbatches": 4}
    config["lora"]["enable"] = lora
    result = finetune.train(config)

    preflight, model = runs.run_preflight_for(config), runs.load_reference_model(base, adapter)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = runs.create_reference_optimizer(trained)
    lines = runs.read_metrics(result.run_dir)
    assert sum(line["samples"] for line in lines) == 24
    assert lines[-1]["tokens"] < 0.8 * lines[0]["tokens"], "the last step should be short"
    for line in lines:
        samples = preflight.schedule.sampler.get_samples(line["step"])
        loss = runs.compute_reference_loss(model, samples)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.7).item()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-5)
        assert line["tokens"] == sum(len(sample.tokens) for sample in samples)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    expected = runs.compute_reference_loss(model, list(preflight.dataset.eval)).item()
    assert result.eval_loss == pytest.approx(expected, rel=1e-5)
    assert runs.read_column(result.run_dir, "perplexity", "eval")[-1] == math.exp(result.eval_loss)
    logits = model(torch.tensor([TOKENS])).logits[0]
    assert runs.compute_relative_error(finetune.load(result.run_dir).logits(TOKENS), logits) < 2e-5


@pytest.mark.parametrize(
    ("world_size", "batch_size", "microbatches", "sharding", "lora"),
    [
        (1, 2, 3, "auto", True),
        (1, 6, 1, "auto", True),
        (2, 1, 3, "adapters", True),
        (2, 3, 1, "full", True),
        (3, 2, 1, "adapters", True),
        (3, 1, 2, "full", True),
        (2, 1, 3, "auto", False),
        (3, 2, 1, "full", False),
    ],
)
def test_every_split_of_a_step_trains_the_same_model(
    world_size, batch_size, microbatches, sharding, lora, config, tmp_path
):
    config["lora"]["enable"] = lora
    config |= {"eval_freq": 2, "max_steps": 5}
    single_rank = finetune.train(config, num_microbatches=6, run_dir=tmp_path / "single_rank")
    changes = {"batch_size": batch_size, "num_microbatches": microbatches, "sharding": sharding}
    runs.assert_same_run(
        train_on_ranks(world_size, config | changes, checkpoint=world_size == 3), single_rank
    )


@pytest.mark.parametrize("sharding", ["adapters", "full"])
def test_fewer_samples_than_ranks(sharding, config, tmp_path):
    single = str(tiny.write_rows(tmp_path / "one.jsonl", tiny.make_chats(1)))
    config |= {"data": {"instruct_data": single, "eval_instruct_data": single}, "lora": {"rank": 2}}
    single_rank = finetune.train(config, run_dir=tmp_path / "single_rank")
    runs.assert_same_run(train_on_ranks(3, config, sharding=sharding), single_rank)


def test_random_weights_depend_on_the_seed_alone(config, base, tmp_path):
    without_weights = tiny.save_tokenizer(tmp_path / "without_weights")
    shutil.copy(base / "config.json", without_weights)
    config |= {"model_id_or_path": without_weights, "random_init": True}
    single_rank = finetune.train(config, run_dir=tmp_path / "single_rank")
    two_ranks = train_on_ranks(2, config, num_microbatches=1, sharding="full")
    runs.assert_same_run(two_ranks, single_rank)
    model, samples = (
        finetune.load(two_ranks.run_dir),
        list(runs.run_preflight_for(config).dataset.eval),
    )

    def call_model(token_ids):
        return SimpleNamespace(logits=model.logits(token_ids))

    assert runs.compute_reference_loss(call_model, samples).item() == pytest.approx(
        single_rank.eval_loss, rel=1e-5
    )


@pytest.mark.parametrize("layout", ["hf", "mistral"])
def test_a_checkpoint_gives_the_same_logits_in_every_loader(layout, config, tmp_path, monkeypatch):
    directory = tiny.save_model(tmp_path / "hf", "mistral")
    stored = directory
    if layout == "mistral":
        stored = tiny.save_mistral_copy(directory, tmp_path / "mistral")
    config |= {"model_id_or_path": stored, "optim": {"lr": 0.03}, "num_microbatches": 1}
    checkpoint = train_on_ranks(2, config, sharding="full").checkpoint
    expected = runs.load_reference_model(directory, checkpoint / "peft")(
        torch.tensor([TOKENS])
    ).logits[0]
    assert runs.compute_relative_error(finetune.load(stored).logits(TOKENS), expected) > 0.1
    file = checkpoint / "consolidated/lora.safetensors"
    for arguments in (
        [checkpoint.parents[1]],
        [checkpoint],
        [file],
        [stored, file],
        [directory, file],
    ):
        assert (
            runs.compute_relative_error(finetune.load(*arguments).logits(TOKENS), expected) < 1e-5
        )

    monkeypatch.setattr(hf, "_SHARD_BYTES", 50_000)
    merged = finetune.train(config, run_dir=tmp_path / "m", num_microbatches=2, save_adapters=False)
    assert (
        runs.compute_relative_error(finetune.load(merged.run_dir).logits(TOKENS), expected) < 1e-4
    )
    if layout == "hf":
        logits = runs.load_reference_model(merged.checkpoint / "consolidated")(
            torch.tensor([TOKENS])
        ).logits[0]
        assert runs.compute_relative_error(logits, expected) < 1e-4
    else:
        assert (merged.checkpoint / "consolidated/consolidated.safetensors").is_file()


def test_an_adapter_is_refused_on_a_base_that_has_changed(config, tmp_path):
    config["model_id_or_path"] = tiny.save_model(tmp_path / "base", "llama")
    result = finetune.train(config)
    tiny.save_model(tmp_path / "base", "llama", seed=9)
    with pytest.raises(finetune.UserError, match="other base weights"):
        finetune.load(result.run_dir)


def test_a_model_learns_its_answer_and_to_stop(config, tmp_path):
    data = tiny.write_rows(tmp_path / "d.jsonl", [tiny.make_chat("rope", "north wind")])
    config |= {"data": {"instruct_data": data}, "max_steps": 60, "optim": {"lr": 0.02}}
    result = finetune.train(config, dtype="bfloat16", lora={"enable": False})
    assert finetune.load(result.run_dir).generate("rope") == "north wind"


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
@pytest.mark.parametrize("total_steps", [1, 2, 20, 200])
def test_the_learning_rate_warms_up_and_decays_at_any_length(total_steps, schedule):
    rates = [
        compute_learning_rate(OptimArgs(1.0, schedule=schedule), step + 1, total_steps)
        for step in range(total_steps)
    ]
    peak = rates.index(1.0)
    assert peak == {1: 0, 2: 0, 20: 1, 200: 10}[total_steps]
    assert min(rates) > 0 and rates[:peak] == sorted(rates[:peak])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert total_steps < 200 or (rates[-1] < 0.01) == (schedule != "constant")


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_step_that_is_not_finite_is_named_and_can_be_skipped(world_size, config, tmp_path):
    directory = tiny.save_model(tmp_path / "non_finite", "llama3")
    weights = load_file(directory / "model.safetensors")
    non_finite_id = json.loads((directory / "tokenizer.json").read_text())["model"]["vocab"]["@"]
    weights["model.embed_tokens.weight"][non_finite_id] = math.inf
    save_file(weights, directory / "model.safetensors")
    rows = tiny.make_chats(12)
    rows[8] = tiny.make_chat("@", "rope")
    data = {"instruct_data": tiny.write_rows(tmp_path / "d.jsonl", rows), "instruct.shuffle": False}
    config |= {"model_id_or_path": directory, "data": data, "ckpt_freq": 1, "max_steps": None}
    config["num_microbatches"] = 2 // world_size
    for message in run_on_ranks(world_size, lambda: finetune.train(config)):
        assert "d.jsonl line 9" in message and "resume_from" in message
    step = len(runs.read_metrics(config["run_dir"])) + 1
    assert (
        f"skip_steps=[{step}]" in message
        and runs.list_saved_steps(config["run_dir"])[-1] == step - 1
    )
    result = train_on_ranks(world_size, config, skip_steps=[step])
    assert all(
        tensor.isfinite().all() for tensor in runs.load_saved_weights(result.checkpoint).values()
    )
    assert runs.read_column(result.run_dir, "step") == list(range(1, result.step + 1))


def test_a_real_model_from_the_hub_has_transformers_loss_and_answers(config, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [tiny.make_chat("What is 12 + 30?", "12 + 30 = 42.")]
    data = str(tiny.write_rows(tmp_path / "d.jsonl", rows))
    config |= {"model_id_or_path": name, "max_steps": 1}
    config["data"] = {"instruct_data": data, "eval_instruct_data": data}
    result, preflight = finetune.train(config), runs.run_preflight_for(config)
    (sample,) = preflight.dataset.eval
    assert preflight.tokenizer.decode(sample.tokens[sample.mask], True) == "12 + 30 = 42.<|im_end|>"
    expected = runs.compute_reference_loss(runs.load_reference_model(name), [sample]).item()
    assert runs.read_column(result.run_dir, "eval_loss", "eval")[0] == pytest.approx(
        expected, rel=1e-4
    )
    answer = finetune.load(result.run_dir).generate("What is the capital of France?", max_tokens=12)
    assert "Paris" in answer
