"""Every model family against a tiny model of the transformers library."""

import json

import numpy as np
import pytest
import torch

import finetune
from finetune.data.samples import Sample
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_lookup import open_source
from model.formats import peft
from model.packed_batch import PackedBatch
from tests.model.helpers import compute_gradients, compute_packed_loss, split_by_stored_name
from tests.support import runs, tiny
from tests.support.ranks import SINGLE_RANK

TOKENS = np.random.RandomState(0).randint(tiny.VOCAB_SIZE, size=150).tolist()


def make_samples():
    """Return three samples, of which the first two share a prefix."""
    rng = np.random.RandomState(1)
    sequences = [TOKENS[:140], TOKENS[:30] + TOKENS[90:], TOKENS[5:12]]
    return [
        Sample(np.array(tokens), np.append(False, rng.rand(len(tokens) - 1) < 0.6))
        for tokens in sequences
    ]


def read_reference_gradients(reference_model, source, directory):
    """Convert PEFT's gradients to this project's names, by saving them as an adapter."""
    for parameter in reference_model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    reference_model.save_pretrained(directory)
    adapter = peft.read_adapter(directory, source.config, source.load_weights)
    return {name: gradient.read() for name, gradient in adapter.tensors.items()}


@pytest.mark.parametrize("use_reference_backend", [False, True])
@pytest.mark.parametrize("variant", [*tiny.VARIANTS, "mistral layout"])
def test_logits_loss_and_adapter_gradients(variant, use_reference_backend, tmp_path):
    hf_directory = tiny.save_model(tmp_path / "hf", variant.removesuffix(" layout"))
    source_directory = hf_directory
    if variant.endswith("layout"):
        source_directory = tiny.save_mistral_copy(hf_directory, tmp_path / "mistral")
    adapter_directory = runs.save_random_peft_adapter(hf_directory, tmp_path / "adapter")
    reference_model = runs.load_reference_model(hf_directory, adapter_directory)
    source = open_source(str(source_directory))
    adapter = peft.read_adapter(tmp_path / "adapter", source.config, source.load_weights)
    weights = source.load_weights() | adapter.tensors
    parallel_config = ParallelConfig(torch.float32)
    model = build_model(
        source.config, weights, SINGLE_RANK, parallel_config, adapter.config, train=True
    ).model
    model.use_reference_backend = use_reference_backend
    samples = make_samples()

    packed, paths = PackedBatch.from_prefix_tree(
        [sample.tokens for sample in samples], source.config.longrope_threshold
    )
    logits = model.compute_logits(model(packed))[paths[1]]
    expected_logits = reference_model(torch.tensor(samples[1].tokens)[None]).logits[0]
    assert runs.compute_relative_error(logits, expected_logits) < 1e-5

    target_count = sum(int(sample.mask.sum()) for sample in samples)
    loss = compute_packed_loss(model, samples) / target_count
    expected_loss = runs.compute_reference_loss(reference_model, samples)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)

    actual_gradients = split_by_stored_name(model, compute_gradients(model, loss))
    expected_loss.backward()
    gradients = read_reference_gradients(reference_model, source, tmp_path / "gradients")
    parameters = {name: adapter.tensors[name].read() for name in gradients}
    for matrix in (".lora_A.", ".lora_B."):
        expected = {name: gradient for name, gradient in gradients.items() if matrix in name}
        actual = {name: actual_gradients[name] for name in expected}
        if matrix == ".lora_A.":
            # Where PEFT has one A for a fused layer, its gradient is the sum over our copies of A.
            for name in actual:
                copies = [key for key, p in parameters.items() if torch.equal(p, parameters[name])]
                actual[name] = sum(actual_gradients[key] for key in copies)
        assert runs.compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_batched_generation_with_cache_matches_transformers(variant, tmp_path):
    directory = tiny.save_model(tmp_path, variant)
    model = finetune.load(directory)
    reference_model = runs.load_reference_model(directory)
    prompts = ["rope", "knot tide mast sail hull keel wind north buoy rope", "é"]
    stop_ids = list(model.tokenizer.stop_ids)
    expected = []
    for prompt in prompts:
        input_ids = torch.tensor([model.tokenizer.encode(prompt)])
        output_ids = reference_model.generate(
            input_ids, max_new_tokens=24, do_sample=False, eos_token_id=stop_ids
        )
        expected.append(model.tokenizer.decode(output_ids[0, input_ids.shape[1] :].tolist()))
    assert model.generate(prompts, max_tokens=24, raw=True) == expected
    assert "".join(model.stream(prompts[1], max_tokens=24, raw=True)) == expected[1]


def test_sampling_is_seeded(base):
    model = finetune.load(base)
    first, repeated, other = (model.generate("rope", temperature=1, seed=n) for n in (1, 1, 2))
    assert first == repeated != other
    assert model.generate("rope", temperature=1, top_p=1e-6) == model.generate("rope")


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"tie_word_embeddings": False}, "output.weight"),
        ({"intermediate_size": 51}, "shape"),
    ],
)
def test_unsupported_config_is_rejected_by_name(override, expected_message, tmp_path):
    config_path = tiny.save_model(tmp_path, "llama") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | override))
    with pytest.raises(finetune.UserError, match=expected_message):
        finetune.load(tmp_path)


def test_legacy_config_and_sharded_files_load(tmp_path):
    reference_model = runs.load_reference_model(tiny.save_model(tmp_path / "current", "llama3"))
    directory = tmp_path / "legacy"
    reference_model.save_pretrained(directory, max_shard_size="40KB")
    config_path = directory / "config.json"
    hf_config = json.loads(config_path.read_text())
    hf_config["rope_scaling"] = hf_config.pop("rope_parameters")
    hf_config["rope_theta"] = hf_config["rope_scaling"].pop("rope_theta")
    config_path.write_text(json.dumps(hf_config))
    expected = reference_model(torch.tensor([TOKENS])).logits[0]
    assert runs.compute_relative_error(finetune.load(directory).logits(TOKENS), expected) < 1e-5

    shard = next(directory.glob("model-00002*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(finetune.UserError, match=shard.name):
        finetune.load(directory)


def test_fingerprint_depends_on_weights_but_not_on_file_layout(tmp_path):
    original = tiny.save_model(tmp_path / "original", "mistral")
    converted = tiny.save_mistral_copy(original, tmp_path / "converted")
    other = tiny.save_model(tmp_path / "other", "mistral", seed=1)
    fingerprint = open_source(str(original)).fingerprint
    assert open_source(str(converted)).fingerprint == fingerprint
    assert open_source(str(other)).fingerprint != fingerprint
