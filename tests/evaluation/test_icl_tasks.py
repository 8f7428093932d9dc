"""In-context tasks: prompts, answer matching, and accuracies compared with transformers."""

import json
import random
import re

import pytest
import torch
import yaml
from transformers import AutoTokenizer

import finetune
from finetune import UserError
from finetune.core.distributed import initialize_distributed
from finetune.core.run_directory import RunDirectory
from finetune.engine.generation import GenerationEngine, Request
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_lookup import open_source
from finetune.training.signals import SignalHandler
from tests.support import runs, tiny
from tests.support.ranks import run_on_ranks, train_on_ranks


def write_task(directory, task_type, rows, **settings):
    """Write `rows` to a file, and return the entry of `icl_tasks` that refers to it."""
    file = tiny.write_rows(directory / f"{task_type}.jsonl", rows)
    return {"label": task_type, "dataset_uri": str(file), "icl_task_type": task_type} | settings


@pytest.fixture
def tasks_with_reference(base, tmp_path):
    """One task of each type, and by type whether transformers answers each row correctly."""
    rng = random.Random(0)
    reference_model = runs.load_reference_model(base)
    model = finetune.load(base)
    encode = model.tokenizer.encode

    def score_continuation(context, continuation):
        """Return the mean loss, and whether greedy decoding produces the continuation."""
        tokens = torch.tensor(encode(f"{context} {continuation}"))
        start = len(encode(context))
        logits = reference_model(tokens[None]).logits[0, start - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[start:])
        return loss.item(), torch.equal(logits.argmax(1), tokens[start:])

    def predict_option(options):
        losses = [score_continuation(*option)[0] for option in options]
        return losses.index(min(losses))

    def make_sentences(count):
        return [f"{index} {tiny.make_sentence(rng)}" for index in range(count)]

    rows_by_type = {
        "multiple_choice": [
            {"query": query, "choices": make_sentences(3), "gold": rng.randrange(3)}
            for query in make_sentences(11)
        ],
        "schema": [
            {"context_options": make_sentences(2), "continuation": continuation, "gold": 0}
            for continuation in make_sentences(11)
        ],
        "language_modeling": [
            {"context": context, "continuation": word}
            for context in make_sentences(40)
            for word in tiny.WORDS[1:10]
        ],
        "question_answering": [
            {"context": context, "answer": model.generate(context, max_tokens=1, raw=True)}
            for context in make_sentences(11)
        ],
    }
    correctness_by_type = {
        "multiple_choice": [
            predict_option((row["query"], choice) for choice in row["choices"]) == row["gold"]
            for row in rows_by_type["multiple_choice"]
        ],
        "schema": [
            predict_option((context, row["continuation"]) for context in row["context_options"])
            == row["gold"]
            for row in rows_by_type["schema"]
        ],
        "language_modeling": [
            score_continuation(row["context"], row["continuation"])[1]
            for row in rows_by_type["language_modeling"]
        ],
    }
    tasks = [write_task(tmp_path, task_type, rows) for task_type, rows in rows_by_type.items()]
    return tasks, correctness_by_type


def test_accuracy_matches_transformers_for_any_world_size(
    tasks_with_reference, config, config_file, run_command, tmp_path
):
    tasks, correctness_by_type = tasks_with_reference
    tasks_file = tmp_path / "tasks.yaml"
    tasks_file.write_text(yaml.safe_dump({"icl_tasks": tasks}))
    arguments = ["evaluate", config_file, f"icl_tasks={tasks_file}", "--json"]
    base_metrics = json.loads(run_command(*arguments).out)
    for task_type, correctness in correctness_by_type.items():
        assert 0 < sum(correctness) < len(correctness)
        expected = {"accuracy": sum(correctness) / len(correctness), "count": len(correctness)}
        assert base_metrics["icl"][f"{task_type}/0-shot"] == expected

    run_dir = train_on_ranks(3, config, icl_tasks=tasks, sharding="full", max_steps=1).run_dir
    initial_metrics = json.loads((run_dir / "eval_results/step_0.json").read_text())
    assert initial_metrics["icl"] == base_metrics["icl"]
    assert initial_metrics["eval_loss"] == pytest.approx(base_metrics["eval_loss"])

    final_metrics = json.loads((run_dir / "eval_results/step_1.json").read_text())
    checkpoint_metrics = json.loads(run_command(*arguments, "--source", run_dir).out)
    ignored_losses = {"eval_loss": 0, "perplexity": 0, "sources": 0}
    assert checkpoint_metrics | ignored_losses == final_metrics | ignored_losses


def test_generative_task_of_a_chat_run_uses_the_chat_template(config, base, tmp_path):
    rows = [{"context": "rope", "answer": "mast"}, {"context": "knot", "answer": "hull"}]
    task = write_task(tmp_path, "question_answering", rows, num_fewshot=[0, 1])
    config["data"]["system"] = "tide"
    chat_task = runs.run_preflight_for(config, icl_tasks=[task]).evaluator.tasks[1]
    messages = tiny.make_chat("knot", "hull", "rope")["messages"]
    expected_prompt = AutoTokenizer.from_pretrained(base).apply_chat_template(
        [{"role": "system", "content": "tide"}, *messages], add_generation_prompt=True
    )
    sample = chat_task.samples[0]
    assert sample.tokens[~sample.mask].tolist() == expected_prompt["input_ids"]

    chats = [tiny.make_chat(*row.values()) for row in rows]
    config["data"]["instruct_data"] = tiny.write_rows(tmp_path / "train.jsonl", chats)
    config |= {"max_steps": 25, "lora": {"enable": False}, "optim": {"lr": 0.02}}
    config |= {"icl_tasks": [task], "best_metric": "question_answering/0-shot"}
    records = runs.read_metrics(finetune.train(config).run_dir, "eval")
    assert [record["icl"][config["best_metric"]]["accuracy"] for record in records] == [0, 1]


@pytest.mark.parametrize("world_size", [1, 2])
def test_generation_accuracy_increases_after_training_on_answers(world_size, config, tmp_path):
    completions = {"rope": "so 18", "knot": "so 180", "tide": "so 7"}
    train_rows = [{"text": f"Q {question}\nA {text}\n"} for question, text in completions.items()]
    task_rows = [
        {"context": "rope", "answer": 18},
        {"context": "knot", "answer": 18},
        {"context": "tide", "answer": "7.0"},
    ]
    task = write_task(
        tmp_path,
        "generation_task_with_answers",
        task_rows,
        question_prelimiter="Q ",
        continuation_delimiter="\nA ",
        cot_delimiter="so ",
    )
    train_file = tiny.write_rows(tmp_path / "train.jsonl", train_rows)
    config |= {"data": {"data": train_file}, "max_steps": 60, "icl_tasks": [task]}
    result = train_on_ranks(world_size, config, lora={"enable": False}, optim={"lr": 0.02})
    accuracies = [
        record["icl"]["generation_task_with_answers/0-shot"]["accuracy"]
        for record in runs.read_metrics(result.run_dir, "eval")
    ]
    assert accuracies == [0, 2 / 3]
    page = (result.run_dir / "report.html").read_text()
    assert re.search(r">0.0%</span>\s*</td>\s*<td><span class=\"score\">66.7%<", page)


@pytest.mark.parametrize(
    ("answer", "generated_text", "expected"),
    [
        (18, " 18 dollars", True),
        (18, "180", False),
        (18, "1.8", False),
        (18, "18.5", False),
        (18, "-18", False),
        (1800, "$1,800.", True),
        ("The Hague", " hague.\nQuestion", True),
        ("York", "Yorkshire", False),
        ("York", "", False),
    ],
)
def test_answer_matches_whole_normalized_words(answer, generated_text, expected, config, tmp_path):
    tasks = [write_task(tmp_path, "question_answering", [{"context": "?", "answer": answer}])]
    (task,) = runs.run_preflight_for(config, icl_tasks=tasks).evaluator.tasks
    assert task.is_correct(0, generated_text) == expected


def test_few_shot_examples_precede_and_exclude_question(config, tmp_path):
    rows = [{"context": f"q{index}", "continuation": f"a{index}"} for index in range(4)]
    delimiters = {"prompt_string": "P:", "example_delimiter": "|", "continuation_delimiter": ""}
    tasks = [write_task(tmp_path, "language_modeling", rows, num_fewshot=[0, 3], **delimiters)]
    preflight = runs.run_preflight_for(config, icl_tasks=tasks, eval_max_samples=3)
    zero_shot_texts, three_shot_texts = (
        [preflight.tokenizer.decode(sample.tokens) for sample in task.samples]
        for task in preflight.evaluator.tasks
    )
    assert len(zero_shot_texts) == len(preflight.dataset.eval) == 3
    for zero_shot, three_shot in zip(zero_shot_texts, three_shot_texts, strict=True):
        assert three_shot.startswith("P:")
        assert three_shot.endswith("|" + zero_shot.removeprefix("P:"))
        entries = three_shot.removeprefix("P:").split("|")
        assert sorted(entries) == [f"q{index}a{index}" for index in range(4)]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (
            {"query": "a", "choices": ["b"]},
            {},
            "line 1: a multiple_choice row requires the field 'gold'",
        ),
        ({"query": "a", "choices": ["b"], "gold": 1}, {}, r"from 0 to 0 \(got 1\)"),
        (
            {"query": "a", "choices": ["b"], "gold": 0},
            {"num_fewshot": [1]},
            "too few rows for num_fewshot=1",
        ),
        ({"query": "a " * 2000, "choices": ["b"], "gold": 0}, {}, "context length is 1,024"),
        ({}, {"num_fewshots": [1]}, "entry 1, `num_fewshots`"),
    ],
)
def test_preflight_rejects_invalid_task(row, settings, message, config, tmp_path):
    tasks = [write_task(tmp_path, "multiple_choice", [row], **settings)]
    with pytest.raises(UserError, match=message):
        runs.run_preflight_for(config, icl_tasks=tasks)


@pytest.mark.parametrize("lengths", [(2, 6), (5, 0)])
def test_ranks_with_different_answer_lengths_run_same_collectives(lengths, base, tmp_path):
    def generate_with_stop_polling():
        with initialize_distributed("cpu", 10) as distributed:
            source = open_source(str(base))
            length = lengths[distributed.rank]
            parallel_model = build_model(
                source.config, source.load_weights(), distributed, ParallelConfig(torch.float32)
            )
            signals = SignalHandler(distributed, RunDirectory(tmp_path))
            requests = [Request([5, 6, 7], length)] if length else []
            with signals.install(parallel_model.model):
                completions = GenerationEngine(parallel_model).generate(
                    requests, poll=signals.raise_if_stopped
                )
            return distributed.all_gather_json(sum(len(item.tokens) for item in completions))

    assert run_on_ranks(2, generate_with_stop_polling) == [list(lengths)] * 2
