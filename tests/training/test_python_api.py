"""`finetune.train` with rows in memory, callbacks and a loss function."""

import os
import traceback
import warnings
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import finetune
from finetune.core.config.loader import load_config
from finetune.training.preflight import run_preflight
from finetune.training.python_inputs import PythonInputs
from tests.support import runs, tiny
from tests.support.ranks import SINGLE_RANK, run_on_ranks, train_on_ranks

pytestmark = pytest.mark.usefixtures("skip_run_report")

ROWS = [row | {"scale": 0.5 + index % 3} for index, row in enumerate(tiny.make_chats(24))]
EVAL_ROWS = tiny.make_chats(5, seed=1)


def compute_focal_loss(logprobs, sample):
    """It is not a sum of per-token terms, so it also detects a sample that is split."""
    return sample.fields["scale"] * (logprobs.mean() ** 2 - (logprobs * (1 - logprobs.exp())).sum())


def get_rank():
    return int(os.environ.get("RANK", 0))


class StopAtStep(finetune.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, event):
        if event.step == self.step:
            event.request_stop()


def read_samples(config, rows):
    files = PythonInputs(rows).write_rows(Path(config["run_dir"]), SINGLE_RANK)
    samples = run_preflight(files.apply(load_config(config)), 1, None).dataset.train
    return [(sample.tokens.tolist(), sample.mask.tolist()) for sample in samples]


def test_each_kind_of_rows_gives_the_tokens_of_a_file(config, tmp_path):
    def read_file(rows, key="instruct_data"):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        return read_samples(config | {"data": {key: str(path)}}, None)

    rows = [*ROWS[:6], {"prompt": "a", "response": "b"}]
    expected = read_file(rows)
    frame = pd.DataFrame(rows, index=range(7, 0, -1))
    table = pa.Table.from_pandas(frame, preserve_index=False)
    dataset = datasets.Dataset(table)
    for value in (rows, frame, table, table.to_pandas(), dataset):
        assert read_samples(config, value) == expected
    assert read_samples(config, dataset.select([4, 1])) == [expected[4], expected[1]]
    features = datasets.Features(messages=datasets.List(datasets.Json()), scale=datasets.Json())
    assert read_samples(config, datasets.Dataset.from_list(rows[:2], features)) == expected[:2]
    transformed = dataset.with_transform(lambda batch: {"messages": batch["messages"][:1]})
    assert read_samples(config, transformed.select([3])) == [expected[3]]

    numbers = pd.DataFrame({"prompt": pd.array([7], "Int64"), "response": np.float32([0.1])})
    assert read_samples(config, numbers) == read_file([{"prompt": "7", "response": "0.1"}])
    decimals = [{"prompt": "a", "response": Decimal("3.10")}]
    assert read_samples(config, decimals) == read_file([{"prompt": "a", "response": "3.10"}])
    documents = [{"text": "one two three", "id": 1}]
    assert read_samples(config, documents) == read_file(documents, "data")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_data": []}, "train_data has no rows"),
        ({"train_data": "a.jsonl"}, "got str. Name a file"),
        ({"eval_data": datasets.DatasetDict(test=None)}, "eval_data must.*its splits: test"),
        ({"train_data": [ROWS[0], "text"]}, r"train_data\[1\]: the row is a str"),
        ({"train_data": [{"prompt": b"a"}]}, r"train_data\[0\].*bytes"),
        ({"train_data": [ROWS[0], {"prompt": "a"}]}, "train_data.jsonl line 2"),
        ({"train_data": [{"text": "a", "label": "b"}]}, "prompt: text, response: label"),
        ({"callbacks": [StopAtStep]}, r"callbacks\[0\] must be an instance"),
        ({"loss_function": lambda logprobs, _: -logprobs}, "returned a tensor of shape"),
        ({"loss_function": lambda logprobs, _: logprobs.sum().item()}, "has no gradient"),
        ({"sweep": {"optim.lr": [0.1]}}, "Run it with `finetune sweep`"),
    ],
)
def test_invalid_arguments_are_user_errors(config, arguments, message):
    with pytest.raises(finetune.UserError, match=message):
        finetune.train(config, **arguments)


@pytest.mark.parametrize(("world_size", "microbatch_count"), [(1, 2), (2, 1)])
def test_a_loss_function_trains_as_plain_autograd_does(
    world_size, microbatch_count, config, base, tmp_path
):
    adapter = runs.save_random_peft_adapter(base, tmp_path / "start")
    config["data"]["instruct_data"] = str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    config |= {"init_from": adapter, "max_steps": 2, "max_norm": 0, "no_eval": True}
    sampler = runs.run_preflight_for(config).schedule.sampler
    result = train_on_ranks(
        world_size, config, loss_function=compute_focal_loss, num_microbatches=microbatch_count
    )
    model = runs.load_reference_model(base, adapter)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = runs.create_reference_optimizer(parameters)
    for line in runs.read_metrics(result.run_dir):
        samples, loss = sampler.get_samples(line["step"]), 0
        for sample in samples:
            tokens = torch.tensor(sample.tokens)
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(1)
            logprobs = logprobs.gather(1, tokens[1:, None])[torch.tensor(sample.mask[1:]), 0]
            loss += compute_focal_loss(logprobs, SimpleNamespace(fields=ROWS[sample.row - 1]))
        loss /= sum(sample.mask.sum() for sample in samples)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        expected = (loss.item(), norm.item(), runs.compute_reference_loss(model, samples).item())
        actual = (line["loss"], line["grad_norm"], line["loss_ce"])
        assert actual == pytest.approx(expected, rel=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()


def test_callbacks_receive_each_event_and_a_durable_checkpoint(config):
    events = []

    class Recorder(finetune.Callback):
        def on_step_end(self, event):
            events.append(("step", event.step, event.metrics.pop("loss")))
            if event.step == 1:
                event.request_save()

        def on_evaluate(self, event):
            events.append(("eval", event.step, event.metrics["eval_loss"]))

        def on_save(self, event):
            events.append(("save", event.step, (event.checkpoint / "manifest.json").is_file()))

    result = finetune.train(config, callbacks=[Recorder()], max_steps=2, eval_freq=2)
    losses = runs.read_column(result.run_dir)
    assert events == [
        ("eval", 0, runs.read_column(result.run_dir, "eval_loss", "eval")[0]),
        ("step", 1, losses[0]),
        ("save", 1, True),
        ("step", 2, losses[1]),
        ("eval", 2, result.eval_loss),
        ("save", 2, True),
    ]


def test_a_run_resumes_exactly_and_only_with_its_rows_and_loss_function(
    config, run_command, tmp_path
):
    del config["data"]
    arguments = {"train_data": ROWS, "eval_data": EVAL_ROWS, "loss_function": compute_focal_loss}
    expected = finetune.train(config, **arguments, run_dir=tmp_path / "expected")
    stopped = finetune.train(config, **arguments, callbacks=[StopAtStep(2)])
    assert (stopped.step, runs.list_saved_steps(stopped.run_dir)) == (2, [2])

    with pytest.raises(finetune.UserError, match="with loss_function=compute_focal_loss"):
        run_command("train", stopped.run_dir / "args.yaml")
    assert "loss_function=" in run_command("check", stopped.run_dir / "args.yaml", "--json").out
    for change, message in [
        ({"train_data": ROWS[1:]}, "train_data has other rows"),
        ({"train_data": [row | {"scale": 1} for row in ROWS]}, "other fields"),
        ({"train_data": None}, "trained on train_data from Python"),
    ]:
        with pytest.raises(finetune.UserError, match=message):
            finetune.train(config, **arguments | change)

    actual = finetune.train(config, **arguments | {"train_data": pa.Table.from_pylist(ROWS)})
    runs.assert_same_run(actual, expected, tolerance=0)
    assert len(list(actual.run_dir.glob("data/*"))) == 2
    with pytest.raises(finetune.UserError, match=r"has finished.*compute_focal_loss -> lambda"):
        finetune.train(config, **arguments | {"loss_function": lambda logprobs, _: logprobs.sum()})


def test_one_rank_stops_or_fails_all_ranks_and_no_step_is_lost(config, tmp_path):
    config |= {"max_steps": 5, "lora": {"rank": 4, "dropout": 0.1}}
    arguments = {"train_data": ROWS, "loss_function": compute_focal_loss}

    class Failing(finetune.Callback):
        def on_step_end(self, event):
            raise FileNotFoundError(2, "no such file", "notes.txt")

    def compute_failing_loss(logprobs, sample):
        if get_rank() == 1 and len(runs.read_metrics(config["run_dir"])) == 3:
            return sample.fields["missing"]
        return compute_focal_loss(logprobs, sample)

    def attempt_training(**changes):
        try:
            outcome = finetune.train(config, **arguments | changes).step
        except Exception as error:
            outcome = "".join(traceback.format_exception(error))
        return outcome, runs.list_saved_steps(config["run_dir"])

    def run_rank():
        is_last = get_rank() == 1
        outcomes = [
            attempt_training(train_data=ROWS[get_rank() :]),
            attempt_training(callbacks=[StopAtStep(1)] * is_last),
            attempt_training(callbacks=[Failing()] * is_last),
            attempt_training(loss_function=compute_failing_loss),
        ]
        actual = finetune.train(config, **arguments)
        return outcomes, actual, finetune.train(config, **arguments, run_dir=tmp_path / "expected")

    (first, actual, expected), (last, _, _) = run_on_ranks(2, run_rank)
    assert "rank 1 has another train_data" in first[0][0]
    assert first[1] == last[1] == (1, [1])
    assert [steps for _, steps in first[2:]] == [[1, 2], [1, 2, 3]]
    assert "UserError: Failing.on_step_end raised FileNotFoundError" in first[2][0]
    assert "in on_step_end" in last[2][0] and "\nFileNotFoundError" in last[2][0]
    assert "UserCodeError" not in last[2][0]
    assert "loss_function raised KeyError('missing') on rank 1" in first[3][0]
    assert 'sample.fields["missing"]' in last[3][0] and "Step 3 is saved" in last[3][0]
    runs.assert_same_run(actual, expected, tolerance=0)


def test_warnings_are_shown_and_logged(config):
    class Warner(finetune.Callback):
        def on_save(self, event):
            warnings.warn("a slow path", stacklevel=1)

    with pytest.warns(UserWarning, match="a slow path"):
        result = finetune.train(config, callbacks=[Warner()], max_steps=1, no_eval=True)
    assert "warning: a slow path" in (result.run_dir / "logs/train.log").read_text()
