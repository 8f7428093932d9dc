"""Task metrics in a run: predictions, users' functions, `best`, early stopping and `auto`."""

import json
import os
import signal
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

import finetune
from finetune import UserError
from finetune.core.config.loader import load_config
from finetune.evaluation import time_estimate
from finetune.training.evaluation_plan import plan_evaluation
from tests.evaluation.test_builtin_metrics import compute_f1
from tests.support import runs, tiny
from tests.support.ranks import train_on_ranks

LABELS = {"rope": "mast", "knot": "hull", "tide": "keel"}


def read_predictions(run_dir, step):
    text = (run_dir / f"eval_results/predictions_step_{step}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def make_scheduled_metric(scores):
    """Return a metric that gives the 7 eval answers the next of `scores` at each evaluation."""
    values = [value for value in scores for _ in range(7)]

    def score():
        return values.pop(0)

    return score


def test_scores_match_transformers_and_training_is_unchanged(config, base, tmp_path):
    rows = [tiny.make_chat(prompt, label) for prompt, label in LABELS.items()]
    eval_rows = [*rows, tiny.make_chat("rope", "hull"), tiny.make_chat("é", "a b", "knot", "hull")]
    config["data"] = {
        "instruct_data": tiny.write_rows(tmp_path / "train.jsonl", rows),
        "eval_instruct_data": tiny.write_rows(tmp_path / "eval.jsonl", eval_rows),
    }
    config |= {"max_steps": 16, "optim": {"lr": 0.03}, "num_microbatches": 1}
    config["lora"] |= {"dropout": 0.1, "train_embeddings": True}
    options = {"eval_metrics": ["exact_match", "f1"], "eval_max_tokens": 6}
    result = finetune.train(config, eval_freq=5, **options)
    runs.assert_same_run(result, finetune.train(config, run_dir=tmp_path / "plain"), tolerance=0)
    sharded = train_on_ranks(2, config, run_dir=tmp_path / "sharded", sharding="full", **options)

    tokenizer = AutoTokenizer.from_pretrained(base)
    chats = [row["messages"] for row in eval_rows]
    turns = [(chat[:i], chat[i]["content"]) for chat in chats for i in range(1, len(chat), 2)]
    for run, step in ((result, 0), (result, 16), (sharded, 0), (sharded, 16)):
        model = runs.load_reference_model(base, run.checkpoint / "peft" if step else None).eval()
        expected_lines = []
        for messages, expected in turns:
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            output = model.generate(
                **inputs, do_sample=False, max_new_tokens=6, eos_token_id=tokenizer.eos_token_id
            )
            text = tokenizer.decode(
                output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            ).strip()
            expected_lines.append(
                {"prompt": messages[-1]["content"], "expected": expected, "predicted": text}
                | {"exact_match": text == expected, "f1": pytest.approx(compute_f1(expected, text))}
            )
        lines = read_predictions(run.run_dir, step)
        assert [{key: line[key] for key in expected_lines[0]} for line in lines] == expected_lines
        assert [line["row"] for line in lines] == [1, 2, 3, 4, 5, 5]
        if step:
            accuracy = sum(line["exact_match"] for line in expected_lines) / len(turns)
            assert 0 < run.metrics["exact_match"] == accuracy < 1


def test_function_in_a_file_receives_the_fields_of_its_row(config, run_command, tmp_path):
    table = tmp_path / "eval.csv"
    table.write_text("A title\nprompt,response,Size\nrope,mast,3\nknot,hull,5\ntide,keel,0\n")
    source = "def weigh(expected, Size): return len(expected) * int(Size) or None"
    (tmp_path / "scores.py").write_text(source)
    config["data"]["eval_instruct_data"] = table
    received = []

    def record(**arguments):
        received.append(arguments)
        return torch.tensor(0.5)

    metrics = [f"{tmp_path}/scores.py:weigh", record]
    result = finetune.train(config, max_steps=1, eval_metrics=metrics)
    assert result.metrics == {"weigh": 16, "record": 0.5}
    first_line = read_predictions(result.run_dir, 0)[0]
    fields = {"prompt": "rope", "response": "mast", "size": "3", "expected": "mast"}
    assert received[0] == fields | {"predicted": first_line["predicted"]}
    output = run_command("evaluate", result.run_dir / "args.yaml", "--json").out
    assert json.loads(output)["metrics"] == {"weigh": 16}
    with pytest.raises(UserError, match=r"`record`, a function that was passed to finetune\.train"):
        finetune.train(result.run_dir / "args.yaml")


@pytest.mark.parametrize("interruption", ["exception", "signal"])
def test_interrupted_evaluation_saves_its_step_and_is_repeated(interruption, config, tmp_path):
    call_count = 0

    def score(predicted):
        nonlocal call_count
        call_count += 1
        if call_count == 8 and interruption == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        elif call_count == 8:
            (tmp_path / "missing").read_text()
        return len(predicted)

    config |= {"eval_freq": 2, "eval_metrics": [score], "eval_max_tokens": 2}
    with pytest.raises(finetune.Stopped if interruption == "signal" else OSError) as caught:
        finetune.train(config)
    assert interruption == "signal" or "score" in [entry.name for entry in caught.traceback]
    assert runs.list_saved_steps(config["run_dir"]) == [2]
    assert runs.read_column(finetune.train(config).run_dir, "step", "eval") == [0, 2, 4]


def test_early_stopping_counts_across_a_resume_and_keeps_the_best(config, capsys):
    config |= {"max_steps": 20, "eval_freq": 1, "eval_max_tokens": 1, "num_ckpt_keep": 1}
    config |= {"best_metric": "score", "early_stopping_evals": 3}
    with pytest.raises(IndexError):
        finetune.train(config, eval_metrics=[make_scheduled_metric([1, 0, 5, 4])])
    result = finetune.train(config, eval_metrics=[make_scheduled_metric([3, 2])])
    assert (result.step, result.metrics) == (5, {"score": 2})
    assert runs.list_saved_steps(result.run_dir) == [2, 5]
    assert (result.run_dir / "checkpoints/best").readlink().name == "checkpoint_000002"
    output = capsys.readouterr().out
    assert "at step 1, is worse than the base model: score is 0, and was 1" in output
    assert "stopped early at step 5" in output

    assert finetune.train(config, eval_metrics=[make_scheduled_metric([])]) == result
    config["early_stopping_evals"] = 4
    assert finetune.train(config, eval_metrics=[make_scheduled_metric([4])]).step == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eval_metrics": ["accuracy"]}, "`accuracy` is not one of"),
        ({"eval_metrics": [lambda: 0, lambda: 1]}, "two metrics are named `lambda`"),
        ({"eval_metrics": ["missing.py:score"]}, "missing.py does not exist"),
        ({"eval_metrics": [lambda size: 0]}, "`size`, but .* predicted, expected, prompt, messa"),
        ({"eval_metrics": [lambda: "1"]}, "returned '1' for .* row 1"),
        ({"eval_metrics": ["json_match"]}, "applies to none of the 7 expected answers"),
        ({"eval_metrics": ["f1"], "data.eval_instruct_data": ""}, "Set data.eval_instruct_data"),
        ({"eval_metrics": ["f1"], "best_metric": "f2"}, "Choose from eval_loss, f1"),
        ({"early_stopping_evals": 2, "data.eval_instruct_data": ""}, "needs evaluations"),
    ],
)
def test_invalid_metric_settings_are_rejected(overrides, message, config):
    with pytest.raises(UserError, match=message):
        finetune.train(config, eval_max_tokens=1, **overrides)


def test_auto_scores_fewer_samples_and_steps_as_generation_slows(config, monkeypatch, tmp_path):
    eval_rows = tiny.make_chats(600, seed=1)
    config["data"]["eval_instruct_data"] = tiny.write_rows(tmp_path / "eval.jsonl", eval_rows)
    config |= {"eval_metrics": "auto", "eval_freq": "auto", "device": "cpu"}
    preflight = runs.run_preflight_for(config, max_steps=1000)
    assert sum(map(preflight.schedule.should_evaluate, range(1001))) == 6

    def plan(flops, block_seconds, total_steps=1000, stored_plan=None):
        speed = time_estimate._SPEEDS["cpu"]._replace(flops=flops, block_seconds=block_seconds)
        monkeypatch.setitem(time_estimate._SPEEDS, "cpu", speed)
        schedule = replace(preflight.schedule, total_steps=total_steps)
        arguments = (preflight.base.config, preflight.tokenizer, stored_plan)
        evaluator = plan_evaluation(preflight.evaluator, schedule, *arguments)
        return evaluator, (evaluator.plan.sample_count, evaluator.plan.scores_every_evaluation)

    short, size = plan(1e11, 0)
    assert size == (64, True)
    assert plan(1e6, 0, total_steps=20_000)[1] == (512, True)
    assert plan(1e6, 0, total_steps=20_000, stored_plan=short.metric_plan)[1] == (64, True)
    assert plan(1e11, 0.1)[1] == (64, False)
    disabled, size = plan(1e11, 10)
    assert size == (0, False)
    assert "Set eval_metrics=[exact_match,f1]" in disabled.describe_metrics()


def test_init_holds_out_eval_data(base, run_command, tmp_path):
    for row_count, expected in ((60, 0.1), (5, 0)):
        data_path = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_chats(row_count))
        config_path = tmp_path / f"{row_count}.yaml"
        run_command("init", config_path, "--data", data_path, "--model", base)
        assert load_config(config_path).data.eval_fraction == expected
