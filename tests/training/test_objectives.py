"""The interfaces for a new loss: log-probabilities, sample groups and batch sources."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import finetune
from finetune.data.microbatches import split_microbatches
from finetune.data.sample_groups import SampleGroup
from finetune.data.samples import Sample
from finetune.engine.forward import run_forward
from finetune.training import builder
from finetune.training.objectives.base import LossOutput, Objective
from model.ops import cross_entropy
from tests.support import runs, tiny
from tests.support.ranks import SINGLE_RANK, train_on_ranks


def make_pairs(seed, pair_count=5):
    """Groups of two answers to one prompt, each with a margin."""
    random = np.random.RandomState(seed)

    def draw_tokens():
        return random.randint(tiny.VOCAB_SIZE, size=random.randint(2, 30)).tolist()

    groups = []
    for _ in range(pair_count):
        prompt = draw_tokens()
        samples = tuple(Sample.from_continuation(prompt, draw_tokens()) for _ in range(2))
        groups.append(SampleGroup(samples, {"margin": random.rand()}))
    return groups


class PairSource:
    depends_on_model = False

    def get_batch(self, step):
        return make_pairs(step)


def compute_pair_loss(chosen_logprob, rejected_logprob, margin):
    return -functional.logsigmoid(0.05 * (chosen_logprob - rejected_logprob) - margin)


class PairwiseObjective(Objective):
    def compute_normalizer(self, groups):
        return len(groups)

    def compute_loss(self, parallel_model, batch, microbatch):
        logprobs = run_forward(parallel_model, microbatch).compute_logprobs()
        loss = 0 * logprobs.sum()
        for sample_id in microbatch.sample_ids[::2]:
            chosen, rejected = (
                logprobs[microbatch.target_sample_ids == sample_id + offset].sum()
                for offset in (0, 1)
            )
            margin = batch.groups[sample_id // 2].fields["margin"]
            loss = loss + compute_pair_loss(chosen, rejected, margin)
        metrics = {"loss": batch.normalize(loss)}
        return LossOutput(loss / batch.normalizer, -logprobs.detach(), metrics)


@pytest.mark.parametrize(("world_size", "lora"), [(1, True), (2, True), (2, False)])
def test_a_pairwise_objective_trains_as_plain_autograd_does(
    world_size, lora, config, base, tmp_path, monkeypatch
):
    monkeypatch.setattr(builder, "build_objective", lambda *_: PairwiseObjective())
    monkeypatch.setattr(builder, "build_batch_source", lambda _: PairSource())
    adapter = runs.save_random_peft_adapter(base, tmp_path / "start") if lora else None
    config |= {"init_from": adapter, "max_steps": 2, "max_norm": 0}
    result = train_on_ranks(world_size, config, lora={"enable": lora})
    model = runs.load_reference_model(base, adapter)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = runs.create_reference_optimizer(parameters)

    def compute_logprob(sample):
        return -runs.compute_reference_loss(model, [sample]) * sample.mask.sum()

    for line in runs.read_metrics(result.run_dir):
        groups = make_pairs(line["step"])
        losses = [
            compute_pair_loss(*map(compute_logprob, group.samples), group.fields["margin"])
            for group in groups
        ]
        loss = sum(losses) / len(groups)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        expected = (loss.item(), norm.item())
        assert (line["loss"], line["grad_norm"]) == pytest.approx(expected, rel=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("seed", range(6))
def test_a_group_stays_in_one_microbatch_within_the_token_limit(seed):
    groups, world_size = make_pairs(seed, 20), 1 + seed % 3
    samples = [sample for group in groups for sample in group.samples]
    sample_ids = []
    for rank in range(world_size):
        for microbatch in split_microbatches(samples, 100, rank, world_size, None, [2] * 20):
            assert all(
                sample_id ^ 1 in microbatch.sample_ids for sample_id in microbatch.sample_ids
            )
            assert len(microbatch.packed) <= 110
            sample_ids += microbatch.sample_ids
    assert sorted(sample_ids) == list(range(40))


def test_logprobs_and_their_gradients_equal_those_of_the_full_logits(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", {"cpu": 1, "cuda": 1})
    torch.manual_seed(0)
    with SINGLE_RANK.device:
        hidden = torch.randn(600, 16, requires_grad=True)
        weight = torch.randn(90, 16, requires_grad=True)
        labels, upstream = torch.randint(90, (600,)), torch.randn(600)
    actual = cross_entropy.compute_logprobs(hidden, weight, labels)
    expected = -functional.cross_entropy(hidden @ weight.T, labels, reduction="none")
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(x, (hidden, weight), upstream) for x in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_training_restores_the_callers_thread_count_and_random_state(config, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    thread_counts = [1]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr("finetune.core.hardware.count_usable_cores", lambda: 7)
    random_state = torch.get_rng_state()
    finetune.train(config, lora={"dropout": 0.1})
    assert thread_counts == [1, 7, 1]
    assert torch.equal(torch.get_rng_state(), random_state)
