"""The sampling distribution, and the seeds of `finetune.load`'s prompts."""

import json

import pytest
import torch

import finetune
from finetune import UserError
from finetune.engine.generation import GenerationEngine
from finetune.engine.generation.sampling import COUNTERS_PER_TOKEN, sample_tokens
from model.initialization import derive_seed
from tests.support.ranks import SINGLE_RANK

OPTIONS = {"max_tokens": 8, "temperature": 5.0, "seed": 0, "raw": True}


@pytest.fixture(scope="module")
def model(base):
    return finetune.load(base)


def test_samples_are_distinct_and_independent_of_batch_size(model, monkeypatch):
    completions = model.generate(["a"] * 64, **OPTIONS)
    assert len(set(completions)) == 64
    assert completions[0] == model.generate("a", **OPTIONS)
    assert completions[0] == "".join(model.stream("a", **OPTIONS))
    assert set(completions).isdisjoint(model.generate(["a"] * 8, **OPTIONS | {"seed": 1}))
    assert completions[60:] == model.generate(["a"] * 4, first_index=60, **OPTIONS)
    monkeypatch.setattr(model, "_engine", GenerationEngine(model._parallel_model, max_batch_size=7))
    assert model.generate(["a"] * 64, **OPTIONS) == completions


def test_generate_command_samples_match_api(model, base, run_command, tmp_path):
    prompts_path = tmp_path / "prompts.txt"
    prompts_path.write_text("a\n" * 64)
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    lines = run_command("generate", base, "--prompts", prompts_path, *flags).out.split("\n")[:-1]
    completions = [json.loads(line)["answer"] for line in lines]
    assert len(set(completions)) == 64
    assert completions == model.generate(["a"] * 64, **OPTIONS)


@pytest.mark.parametrize("top_p", [None, 0.7])
@pytest.mark.parametrize("varies", ["seed", "token_index"])
def test_sample_frequencies_match_probabilities(varies, top_p):
    # The likely tokens are spread over three blocks of the vocabulary, the last of them partial.
    tokens = torch.tensor([0, 1, 255, 256, 257, 512, 519])
    probabilities = torch.tensor([0.3, 0.04, 0.1, 0.25, 0.01, 0.08, 0.22])
    logits = torch.full((520,), -torch.inf).index_put((tokens,), 0.7 * probabilities.log() + 5)
    count = 8000
    counters = derive_seed(0) + COUNTERS_PER_TOKEN * torch.arange(count)
    if varies == "seed":
        counters = torch.tensor([derive_seed(seed) for seed in range(count)])
    with SINGLE_RANK.device:
        arguments = (logits.expand(count, -1), counters, torch.tensor(0.7))
        arguments = [tensor.to(SINGLE_RANK.device) for tensor in arguments]
        samples, logprobs = sample_tokens(*arguments, top_p and torch.tensor(top_p)).cpu()

    matches = samples[:, None] == tokens
    assert torch.allclose(logprobs.exp().float(), matches.float() @ probabilities)
    if top_p:
        probabilities = probabilities * (probabilities > 0.2) / 0.77
    # Successive draws are independent, so each pair has the product of the probabilities.
    pair_counts = matches[::2].T.float() @ matches[1::2].float()
    for actual, expected in (
        (matches.sum(0), count * probabilities),
        (pair_counts, count / 2 * probabilities.outer(probabilities)),
    ):
        assert ((actual - expected).abs() <= 4 * expected.sqrt()).all()


def test_unseeded_samples_differ(model):
    assert len(set(model.generate(["a"] * 4, **OPTIONS | {"seed": None}))) > 1


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_generate_rejects_temperature_that_overflows_logits(model, top_p):
    with pytest.raises(UserError, match="not finite"):
        model.generate("a", temperature=1e-44, top_p=top_p)
