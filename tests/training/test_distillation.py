from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

import finetune
from finetune import UserError
from finetune.training import builder
from finetune.training.memory_plan import MemoryPlan
from tests.support import runs, tiny
from tests.support.ranks import train_on_ranks

WEIGHTS = {
    "temperature": 2.0,
    "hardness_ce": 0.5,
    "hardness_kldiv": 0.7,
    "hardness_squarehead": 1.3,
}


@pytest.fixture
def config(config, tmp_path):
    teacher = tiny.save_model(
        tmp_path / "teacher", "llama3", seed=4, vocab_size=tiny.VOCAB_SIZE + 16
    )
    return config | {"knowledge_distillation": {"teacher_name_or_path": teacher} | WEIGHTS}


def compute_reference_terms(student, teacher, samples, temperature=2.0, squarehead=True):
    """Return CE, KL and SquareHead from transformers' models, single_rank sample at a time."""
    cross_entropy, divergence, student_states, teacher_states = 0, 0, [], []
    for sample in samples:
        tokens, mask = torch.tensor(sample.tokens), torch.tensor(sample.mask)
        outputs = [model(tokens[None], output_hidden_states=True) for model in (student, teacher)]
        logits = [output.logits[0, :-1][mask[1:]] for output in outputs]
        cross_entropy += functional.cross_entropy(logits[0], tokens[mask], reduction="sum")
        actual, expected = ((x[:, : tiny.VOCAB_SIZE] / temperature).log_softmax(1) for x in logits)
        divergence += temperature**2 * functional.kl_div(
            actual, expected.detach(), reduction="sum", log_target=True
        )
        student_states.append(torch.cat(outputs[0].hidden_states[1:]))
        teacher_states.append(torch.cat(outputs[1].hidden_states[1:]).detach())
    target_count = sum(sample.mask.sum() for sample in samples)
    squared_error = 0
    if squarehead:
        blocks = zip(torch.cat(student_states, 1), torch.cat(teacher_states, 1), strict=True)
        for actual, expected in blocks:
            squared_error += (actual - expected).square().mean() / (
                expected.square().mean() + 2**-7
            )
    return cross_entropy / target_count, divergence / target_count, squared_error


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("loss_weights", [(1, 0, 1), (0, 1, 0), (0.5, 0.7, 1.3)], ids=str)
def test_each_term_and_its_gradient_equal_the_reference(loss_weights, lora, config, base, tmp_path):
    adapter = runs.save_random_peft_adapter(base, tmp_path / "start") if lora else None
    config["knowledge_distillation"] |= dict(zip(list(WEIGHTS)[1:], loss_weights, strict=True))
    result = finetune.train(
        config, init_from=adapter, lora={"enable": lora}, max_steps=2, max_norm=0
    )
    student, teacher = (
        runs.load_reference_model(base, adapter),
        runs.load_reference_model(tmp_path / "teacher"),
    )
    trained = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer = runs.create_reference_optimizer(trained)
    for line in runs.read_metrics(result.run_dir):
        terms = compute_reference_terms(
            student,
            teacher,
            runs.run_preflight_for(config).schedule.sampler.get_samples(line["step"]),
        )
        for name, term, weight in zip(
            ("ce", "kldiv", "squarehead"), terms, loss_weights, strict=True
        ):
            assert not weight or line[f"loss_{name}"] == pytest.approx(term.item(), rel=1e-5)
        loss = sum(weight * term for weight, term in zip(loss_weights, terms, strict=True))
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in trained]).item()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("world_size", "sharding", "is_self_distillation", "lora"),
    [(2, "full", False, False), (3, "full", True, True), (2, "adapters", True, True)],
)
def test_distillation_does_not_depend_on_ranks_or_microbatches(
    world_size, sharding, is_self_distillation, lora, config, base, tmp_path, monkeypatch
):
    config["lora"]["enable"] = lora
    if is_self_distillation:
        config["knowledge_distillation"]["teacher_name_or_path"] = base
    single_rank = finetune.train(
        config, run_dir=tmp_path / "single_rank", batch_size=6, num_microbatches=1
    )
    monkeypatch.setattr(MemoryPlan, "max_cached_teacher_outputs", 1)
    runs.assert_same_run(
        train_on_ranks(world_size, config, num_microbatches=6 // world_size, sharding=sharding),
        single_rank,
    )


@pytest.mark.parametrize("lora", [True, False])
def test_a_student_that_is_its_own_teacher_starts_at_zero(lora, config, base, monkeypatch):
    build_model = Mock(wraps=builder.build_model)
    monkeypatch.setattr(builder, "build_model", build_model)
    config["knowledge_distillation"]["teacher_name_or_path"] = base
    first, *_, last = runs.read_metrics(finetune.train(config, lora={"enable": lora}).run_dir)
    assert (first["loss_kldiv"], first["loss_squarehead"]) == (0, 0) and build_model.call_count == (
        1 if lora else 2
    )
    assert min(last["loss_kldiv"], last["loss_squarehead"]) > 1e-5


def test_a_larger_teacher_serves_kl_and_is_refused_for_squarehead(config, base, tmp_path):
    larger = tiny.save_model(tmp_path / "larger", "qwen3", hidden_size=48, num_hidden_layers=3)
    config["knowledge_distillation"]["teacher_name_or_path"] = larger
    with pytest.raises(UserError, match="hardness_squarehead to 0"):
        runs.run_preflight_for(config)
    config["knowledge_distillation"]["hardness_squarehead"] = 0
    samples = runs.run_preflight_for(config).schedule.sampler.get_samples(1)
    teacher = runs.load_reference_model(larger)
    teacher.register_forward_hook(
        lambda _, __, out: out.__setattr__("hidden_states", [out.logits] * 2)
    )
    expected = compute_reference_terms(
        runs.load_reference_model(base), teacher, samples, squarehead=False
    )[1].item()
    assert runs.read_metrics(finetune.train(config).run_dir)[0]["loss_kldiv"] == pytest.approx(
        expected, rel=1e-5
    )
    with pytest.raises(UserError, match="both 0"):
        runs.run_preflight_for(config, knowledge_distillation={"hardness_kldiv": 0})
    tiny.save_tokenizer(larger, special=("<|other|>", "<|im_start|>", "<|im_end|>"))
    with pytest.raises(UserError, match="another tokenizer"):
        runs.run_preflight_for(config)
