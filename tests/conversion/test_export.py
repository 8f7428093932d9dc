"""Exports and imported adapters must give the same logits as transformers and PEFT."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import finetune
from finetune import UserError
from model.formats import hf
from tests.support import runs, tiny
from tests.support.ranks import train_on_ranks

TOKEN_IDS = list(range(3, 60))


def compute_logits(*paths):
    """Return this package's logits for a source and an optional adapter."""
    return finetune.load(*paths).logits(TOKEN_IDS)


def compute_reference_logits(*paths):
    """Return the logits of transformers for a model directory and an optional PEFT adapter."""
    return runs.load_reference_model(*paths)(torch.tensor([TOKEN_IDS])).logits[0]


def assert_logits_close(actual, expected):
    assert runs.compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_family_matches_on_two_ranks_and_after_export(variant, config, run_command, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant)
    config |= {"model_id_or_path": base, "optim": {"lr": 0.01}, "max_steps": 3}
    single_rank = finetune.train(config, run_dir=tmp_path / "single_rank")
    # Cover both sharding modes without running every variant twice.
    sharding = "full" if len(variant) % 2 else "adapters"
    two_ranks = train_on_ranks(2, config, num_microbatches=1, sharding=sharding)
    runs.assert_same_run(two_ranks, single_rank)

    expected = compute_logits(single_rank.run_dir)
    assert runs.compute_relative_error(compute_logits(base), expected) > 0.05
    assert_logits_close(compute_reference_logits(base, single_rank.checkpoint / "peft"), expected)
    for format_name in ("peft", "hf"):
        exported = tmp_path / format_name
        stdout = run_command("export", single_rank.run_dir, exported, "--format", format_name).out
        assert "from_pretrained" in stdout
        reference_paths = [base, exported] if format_name == "peft" else [exported]
        assert_logits_close(compute_reference_logits(*reference_paths), expected)
        assert_logits_close(compute_logits(exported), expected)


@pytest.mark.parametrize(("variant", "targets"), [("mixtral", "w1,wv"), ("phi3", "wq,wv,w3")])
def test_peft_loads_adapter_on_part_of_fused_layer(variant, targets, config, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant)
    config |= {"model_id_or_path": base}
    result = finetune.train(config, lora={"targets": targets}, optim={"lr": 0.03})
    actual = compute_reference_logits(base, result.checkpoint / "peft")
    assert_logits_close(actual, compute_logits(result.run_dir))


@pytest.mark.parametrize("use_lora", [True, False])
def test_expert_without_tokens_does_not_deadlock(use_lora, config, tmp_path):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe", num_experts=24, num_experts_per_tok=1)
    data_path = tiny.write_rows(tmp_path / "data.jsonl", [tiny.make_chat("rope", "knot")])
    config |= {"model_id_or_path": base, "max_steps": 2, "lora": {"enable": use_lora}}
    config["data"]["instruct_data"] = data_path
    single_rank = finetune.train(config, run_dir=tmp_path / "single_rank")
    runs.assert_same_run(train_on_ranks(2, config, sharding="full"), single_rank)


def test_load_supports_stacked_expert_weights(tmp_path):
    unstacked = tiny.save_model(tmp_path / "unstacked", "mixtral")
    stacked = tmp_path / "stacked"
    runs.load_reference_model(unstacked).save_pretrained(stacked, save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(stacked / "model.safetensors"))
    assert_logits_close(compute_logits(stacked), compute_reference_logits(unstacked))


@pytest.mark.parametrize("variant", ["llama", "mistral", "mixtral"])
def test_export_round_trips_between_hf_and_mistral_layouts(variant, run_command, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant)
    adapter = runs.save_random_peft_adapter(base, tmp_path / "adapter")
    expected = compute_reference_logits(base, adapter)
    mistral_model = tmp_path / "mistral_model"
    mistral_adapter = tmp_path / "mistral_adapter"
    hf_model = tmp_path / "hf_model"
    run_command("export", adapter, mistral_model, "--format=mistral")
    run_command("export", adapter, mistral_adapter, "--format=mistral-lora")
    run_command("export", mistral_model, hf_model, "--format=hf")
    assert "output.weight" in load_file(mistral_model / "consolidated.safetensors")
    assert_logits_close(compute_reference_logits(hf_model), expected)
    assert_logits_close(compute_logits(mistral_adapter), expected)
    with pytest.raises(UserError, match="already exists"):
        run_command("export", adapter, hf_model, "--format=hf")
    with pytest.raises(UserError, match="is a full model"):
        run_command("export", mistral_model, tmp_path / "rejected", "--format=peft")


@pytest.mark.parametrize(("variant", "feature"), [("llama3", "RoPE scaling"), ("qwen2", "biases")])
def test_mistral_export_rejects_unsupported_feature(variant, feature, run_command, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant)
    with pytest.raises(UserError, match=feature):
        run_command("export", base, tmp_path / "exported", "--format=mistral")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_export_is_removed_if_verification_fails(base, run_command, tmp_path, monkeypatch):
    write_tensors = hf.write_tensors

    def write_corrupt_tensors(path, tensors):
        write_tensors(path, tensors)
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))

    monkeypatch.setattr(hf, "write_tensors", write_corrupt_tensors)
    with pytest.raises(UserError, match="did not read back"):
        run_command("export", base, tmp_path / "exported", "--format=hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.0.mlp.up_proj": 31}},
        {"targets": ["q_proj", "down_proj"], "layers_to_transform": [1]},
    ],
    ids=str,
)
def test_load_supports_non_default_peft_options(options, base, tmp_path):
    adapter = runs.save_random_peft_adapter(base, tmp_path / "adapter", **options)
    expected = compute_reference_logits(base, adapter)
    for paths in ([adapter], [base, adapter], [base, adapter / "adapter_model.safetensors"]):
        assert_logits_close(compute_logits(*paths), expected)


def test_mistral_finetune_adapter_uses_stored_scaling(tmp_path):
    base = tiny.save_mistral_copy(tiny.save_model(tmp_path / "hf", "mistral"), tmp_path / "base")
    merged_weights = load_file(base / "consolidated.safetensors")
    lora_a = torch.randn(4, 32) / 5
    lora_b = torch.randn(64, 4) / 5
    adapter_tensors = {}
    for layer in ("layers.0.attention.wq", "layers.1.attention.wq"):
        adapter_tensors[f"{layer}.lora_A.weight"] = lora_a.clone()
        adapter_tensors[f"{layer}.lora_B.weight"] = lora_b.clone()
        name = f"{layer}.weight"
        merged_weights[name] = merged_weights[name] + 0.5 * lora_b @ lora_a
    checkpoint = tmp_path / "checkpoint_000100"
    directory = checkpoint / "consolidated"
    directory.mkdir(parents=True)
    save_file(adapter_tensors, directory / "lora.safetensors")
    (directory / "params.json").write_text(json.dumps({"lora": {"rank": 4, "scaling": 0.5}}))
    logits_from_file = compute_logits(base, directory / "lora.safetensors")
    logits_from_checkpoint = compute_logits(base, checkpoint)

    save_file(merged_weights, base / "consolidated.safetensors")
    expected = compute_logits(base)
    assert_logits_close(logits_from_file, expected)
    assert_logits_close(logits_from_checkpoint, expected)


def test_load_rejects_adapter_on_different_base(base, run_command, tmp_path):
    peft_adapter = runs.save_random_peft_adapter(base, tmp_path / "peft_adapter")
    mistral_adapter = tmp_path / "mistral_adapter"
    run_command("export", peft_adapter, mistral_adapter, "--format=mistral-lora")
    other_base = tiny.save_model(tmp_path / "other_base", "llama", seed=8)
    for adapter in (peft_adapter, mistral_adapter):
        with pytest.raises(UserError, match="incorrect outputs"):
            finetune.load(other_base, adapter)


def test_load_rejects_dora_adapter(base, tmp_path):
    adapter = runs.save_random_peft_adapter(base, tmp_path / "adapter", use_dora=True)
    with pytest.raises(UserError, match="use_dora=True"):
        finetune.load(adapter)


@pytest.mark.parametrize("variant", ["llama", "llama3"])
def test_base_model_learns_new_tokens_including_stop_token(variant, config, run_command, tmp_path):
    base = tiny.save_tokenizer(tiny.save_model(tmp_path / "base", variant), None, ("<eos>",))
    # Save the model again without spare embedding rows, so that new tokens must extend it.
    vocab_size = transformers.AutoTokenizer.from_pretrained(base).vocab_size
    tiny.save_tokenizer(tiny.save_model(base, variant, vocab_size=vocab_size), None, ("<eos>",))
    template_path = tmp_path / "chatml.jinja"
    template_path.write_text(tiny.CHATML)
    data_path = tiny.write_rows(tmp_path / "data.jsonl", [tiny.make_chat("rope", "north wind")])
    config |= {
        "model_id_or_path": base,
        "new_tokens": ["<|im_start|>", "<|im_end|>"],
        "data": {"instruct_data": data_path, "chat_template": template_path},
        "optim": {"lr": 0.03},
    }
    result = train_on_ranks(2, config, max_steps=40)
    model = finetune.load(result.run_dir)
    assert model.generate("rope") == "north wind"

    exported = tmp_path / "exported"
    run_command("export", result.run_dir, exported, "--format=hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "rope"}], add_generation_prompt=True, return_tensors="pt"
    )
    output_ids = runs.load_reference_model(exported).generate(**prompt, max_new_tokens=9)[0]
    assert tokenizer.decode(output_ids).endswith("assistant\nnorth wind<|im_end|>")

    resized_base = runs.load_reference_model(base)
    resized_base.resize_token_embeddings(vocab_size + 2)
    peft_model = peft.PeftModel.from_pretrained(resized_base, result.checkpoint / "peft")
    assert_logits_close(peft_model(torch.tensor([TOKEN_IDS])).logits[0], model.logits(TOKEN_IDS))


@pytest.mark.parametrize("variant", ["llama", "llama3"], ids=["tied", "untied"])
@pytest.mark.parametrize("modules", ["lm_head", "embed_tokens", "embed_tokens lm_head"])
def test_modules_to_save_match_peft_logits(modules, variant, config, run_command, tmp_path):
    base = tiny.save_model(tmp_path / "base", variant)
    peft_config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=modules.split())
    peft_model = peft.get_peft_model(runs.load_reference_model(base), peft_config)
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapter = tmp_path / "adapter"
    peft_model.save_pretrained(adapter)
    expected = compute_reference_logits(base, adapter)
    assert_logits_close(compute_logits(adapter), expected)

    run_command("export", adapter, tmp_path / "hf", "--format=hf")
    run_command("export", adapter, tmp_path / "peft", "--format=peft")
    config |= {"model_id_or_path": adapter, "max_steps": 1, "optim": {"lr": 0}}
    consolidated = finetune.train(config, lora={"enable": False}).checkpoint / "consolidated"
    for paths in ([tmp_path / "hf"], [base, tmp_path / "peft"], [consolidated]):
        assert_logits_close(compute_reference_logits(*paths), expected)
