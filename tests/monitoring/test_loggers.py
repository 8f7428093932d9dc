"""Each logger through its real client, on local files or a loopback server."""

import importlib.util
import json
import shutil
import time

import pytest

import finetune
from finetune.core.config.loader import load_config
from finetune.monitoring import loggers, sender
from tests.support import runs
from tests.support.fake_wandb import API_KEY, FakeWandb
from tests.support.faults import before_step


def raise_error(*_):
    raise ZeroDivisionError


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def crash_and_resume(config):
    """Crash two steps after a checkpoint, so that steps 4 and 5 are trained twice."""
    config |= {"max_steps": 8, "ckpt_freq": 3}
    with before_step(6, raise_error), pytest.raises(ZeroDivisionError):
        finetune.train(config)
    return finetune.train(config)


def read_expected(run_dir, split="train"):
    key = "loss" if split == "train" else "eval_loss"
    return [(line["step"], pytest.approx(line[key])) for line in runs.read_metrics(run_dir, split)]


def make_point(split, step, **values):
    return sender.create_point(split, {"step": step, "loss": step / 2} | values)


@pytest.fixture
def start_sender(config, tmp_path):
    """Starts a sender as a training process does; its messages go to `start_sender.messages`."""

    def start(logger_class, history=(), first_step=0, params=None, **overrides):
        (tmp_path / "run").mkdir(exist_ok=True)
        logger = logger_class(load_config(config, overrides), "id", params or {}, first_step)
        return sender.MetricsSender(logger, list(history), start.messages.append)

    start.messages = []
    return start


def send_points(active_sender, points, finished=True):
    active_sender.queue.extend(points)
    active_sender.close(finished)


@pytest.fixture(autouse=True)
def short_retry_delay(monkeypatch):
    monkeypatch.setattr(sender, "_RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(sender, "_MAX_RETRY_DELAY_SECONDS", 0.05)


@pytest.fixture
def server():
    with FakeWandb() as server:
        yield server
        server.shutdown()


def read_tensorboard(run_dir, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / "tb")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_tensorboard_resumes_without_duplicate_steps(config):
    run_dir = crash_and_resume(config | {"tensorboard": "auto"}).run_dir
    assert read_tensorboard(run_dir, "train/loss") == read_expected(run_dir)
    assert [step for step, _ in read_tensorboard(run_dir, "eval/eval_loss")] == [0, 3, 6, 8]


def interrupt_evaluation_and_resume(start_sender, logger_class, **overrides):
    """The first process stops between training step 2 and evaluating it."""
    history = [make_point("eval", 0), make_point("train", 1), make_point("train", 2)]
    send_points(start_sender(logger_class, **overrides), history, finished=False)
    resumed = start_sender(logger_class, history, first_step=3, **overrides)
    send_points(resumed, [make_point("eval", 2), make_point("train", 3)])
    assert start_sender.messages == []
    return {"train/loss": [(1, 0.5), (2, 1), (3, 1.5)], "eval/loss": [(0, 0), (2, 1)]}


def test_tensorboard_logs_interrupted_evaluation(start_sender, tmp_path):
    expected = interrupt_evaluation_and_resume(start_sender, loggers.TensorBoard)
    assert {tag: read_tensorboard(tmp_path / "run", tag) for tag in expected} == expected


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow_args(mlflow_uri, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return {"tracking_uri": mlflow_uri, "experiment_name": request.node.name}


@pytest.fixture
def mlflow_client(mlflow_args):
    import mlflow

    return mlflow.MlflowClient(mlflow_args["tracking_uri"])


def get_mlflow_run(client, mlflow_args):
    experiment = client.get_experiment_by_name(mlflow_args["experiment_name"])
    (run,) = client.search_runs([experiment.experiment_id])
    return run


def read_mlflow(client, run, key):
    history = client.get_metric_history(run.info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def test_mlflow_resumes_without_duplicate_steps(config, mlflow_client, mlflow_args):
    run_dir = crash_and_resume(config | {"mlflow": mlflow_args}).run_dir
    run = get_mlflow_run(mlflow_client, mlflow_args)
    assert read_mlflow(mlflow_client, run, "train/loss") == read_expected(run_dir)
    assert read_mlflow(mlflow_client, run, "eval/eval_loss") == read_expected(run_dir, "eval")
    assert (run.info.status, run.data.params["lora.rank"]) == ("FINISHED", "4")


def test_mlflow_logs_interrupted_evaluation(start_sender, mlflow_client, mlflow_args):
    expected = interrupt_evaluation_and_resume(start_sender, loggers.MLflow, mlflow=mlflow_args)
    run = get_mlflow_run(mlflow_client, mlflow_args)
    assert {key: read_mlflow(mlflow_client, run, key) for key in expected} == expected


def test_mlflow_accepts_paths_in_metric_names_and_uri_from_environment(
    start_sender, mlflow_client, mlflow_args, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_args.pop("tracking_uri"))
    sources = {"../a.jsonl": 1, "/data/./b*": 2, "x" * 300 + "c": 3, "x" * 300 + "d": 4}
    point = make_point("eval", 0, sources=sources)
    send_points(start_sender(loggers.MLflow, mlflow=mlflow_args), [point])
    metrics = get_mlflow_run(mlflow_client, mlflow_args).data.metrics
    assert (metrics["eval/sources/__/a.jsonl"], metrics["eval/sources/data/_/b_"]) == (1, 2)
    assert sorted(metrics.values()) == [0, 1, 2, 3, 4]


def test_mlflow_retries_partial_batches_without_loss_or_duplicates(
    start_sender, mlflow_client, mlflow_args, monkeypatch
):
    from mlflow.exceptions import RestException

    store_class = type(mlflow_client._tracking_client.store)
    log_batch = store_class.log_batch
    request_sizes = []

    def fail_second_request_of_each_kind(store, run_id, metrics, params, tags):
        request_sizes.append(len(metrics) + len(params) + len(tags))
        if len(request_sizes) in (2, 5):
            raise RestException({"error_code": "TEMPORARILY_UNAVAILABLE"})
        return log_batch(store, run_id, metrics, params, tags)

    monkeypatch.setattr(store_class, "log_batch", fail_second_request_of_each_kind)
    params = {f"param{index}": str(index) for index in range(150)}
    values = {f"metric{index}": index for index in range(24)}
    history = [make_point("train", step, **values) for step in range(50)]
    active_sender = start_sender(loggers.MLflow, history, params=params, mlflow=mlflow_args)
    wait_until(lambda: not active_sender.queue)
    active_sender.close(True)
    assert request_sizes == [100, 50, 50, 998, 254, 998, 254]
    run = get_mlflow_run(mlflow_client, mlflow_args)
    assert run.data.params == params
    assert read_mlflow(mlflow_client, run, "train/loss") == [(n, n / 2) for n in range(50)]


def test_mlflow_reports_deleted_experiment(start_sender, mlflow_client, mlflow_args):
    experiment_id = mlflow_client.create_experiment(mlflow_args["experiment_name"])
    mlflow_client.delete_experiment(experiment_id)
    send_points(start_sender(loggers.MLflow, mlflow=mlflow_args), [make_point("train", 1)])
    error_message, final_message = start_sender.messages
    assert f"mlflow experiments restore -x {experiment_id}" in error_message
    assert final_message.startswith("1 point not sent to MLflow")


@pytest.mark.parametrize(
    ("status", "is_outage"),
    [(0, True), (429, True), (500, True), (503, True), (401, False), (403, False), (404, False)],
)
def test_mlflow_classifies_http_errors(start_sender, server, monkeypatch, status, is_outage):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    server.error_status = status
    active_sender = start_sender(loggers.MLflow, mlflow={"tracking_uri": server.url})
    wait_until(lambda: start_sender.messages)
    active_sender.close(True)
    expected = "MLflow is unavailable" if is_outage else "Logging to MLflow is disabled"
    assert start_sender.messages[0].startswith(expected)


@pytest.fixture
def wandb_server(server, monkeypatch, tmp_path):
    """Points the real client at `server`, with telemetry off and all its files in `tmp_path`."""
    environment = {
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": API_KEY,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "NETRC": str(tmp_path / "netrc"),
    } | {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    import wandb

    yield server
    wandb.teardown()
    contents = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(API_KEY.encode() in content for content in [*contents, *server.uploads.values()])


def assert_wandb_matches(server, run_dir, step_count):
    (run,) = server.runs.values()
    steps = [json.loads(line)["_step"] for line in run.get_lines("history.jsonl")]
    assert steps == list(range(step_count + 1))
    assert run.get_history("train/loss") == read_expected(run_dir)
    assert run.get_history("eval/eval_loss") == read_expected(run_dir, "eval")
    assert run.exit_code == 0
    return run


def test_wandb_online_logs_every_point_and_extends_finished_run(config, wandb_server, capfd):
    config |= {"wandb": {"project": "p"}}
    run = assert_wandb_matches(wandb_server, finetune.train(config).run_dir, 4)
    assert (run.project, run.display_name) == ("p", "run")
    assert [step for step, _ in run.get_history("eval/eval_loss")] == [0, 4]
    assert json.loads(run.config)["lora.rank"] == {"value": 4}
    assert_wandb_matches(wandb_server, finetune.train(config, max_steps=6).run_dir, 6)
    assert json.loads(run.config)["max_steps"] == {"value": 6}
    assert "WARNING" not in capfd.readouterr().err


@pytest.mark.parametrize("new_machine", [False, True])
def test_wandb_online_resumes_same_run(config, wandb_server, tmp_path, new_machine):
    import wandb

    config |= {"wandb": {"project": "p"}, "max_steps": 8, "ckpt_freq": 3}
    with before_step(6, raise_error), pytest.raises(ZeroDivisionError):
        finetune.train(config)
    (run,) = wandb_server.runs.values()
    assert (run.exit_code, run.get_history("train/loss")[-1][0]) == (1, 4)
    if new_machine:
        wandb.teardown()
        shutil.rmtree(tmp_path / "run" / "wandb")
        config["run_dir"] = str((tmp_path / "run").rename(tmp_path / "moved"))
    assert_wandb_matches(wandb_server, finetune.train(config).run_dir, 8)


def test_wandb_logs_interrupted_evaluation(start_sender, wandb_server):
    expected = interrupt_evaluation_and_resume(
        start_sender, loggers.WeightsAndBiases, wandb={"project": "p"}
    )
    assert {key: wandb_server.runs["p/id"].get_history(key) for key in expected} == expected


def test_wandb_resumes_without_step_in_summary(start_sender, wandb_server):
    points = [make_point("train", step) for step in range(1, 7)]
    send_points(start_sender(loggers.WeightsAndBiases, wandb={"project": "p"}), points[:4])
    run = wandb_server.runs["p/id"]
    del run.streams["wandb-summary.json"]
    send_points(start_sender(loggers.WeightsAndBiases, wandb={"project": "p"}), points)
    assert run.get_history("train/loss") == [(step, step / 2) for step in range(1, 7)]


@pytest.mark.parametrize("status", [0, 503])
def test_wandb_connects_after_outage(start_sender, wandb_server, monkeypatch, status):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    wandb_server.error_status = status
    active_sender = start_sender(loggers.WeightsAndBiases, wandb={"project": "p"})
    active_sender.queue.append(make_point("train", 1))
    wait_until(lambda: start_sender.messages)
    wandb_server.error_status = None
    wait_until(lambda: not active_sender.queue)
    send_points(active_sender, [make_point("train", 2)])
    assert wandb_server.runs["p/id"].get_history("train/loss") == [(1, 0.5), (2, 1)]
    (message,) = start_sender.messages
    assert message.startswith("Weights & Biases is unavailable (CommError: ")


def test_wandb_reports_outage_at_close_and_resume_sends_points(
    start_sender, wandb_server, monkeypatch
):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    wandb_server.error_status = 503
    wandb_server.error_path = "/file_stream"
    points = [make_point("train", 1), make_point("train", 2)]
    send_points(start_sender(loggers.WeightsAndBiases, wandb={"project": "p"}), points)
    (message,) = start_sender.messages
    assert message.startswith("The last points may not have reached Weights & Biases (TimeoutError")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "15")
    wandb_server.error_status = None
    start_sender(loggers.WeightsAndBiases, points, 3, wandb={"project": "p"}).close(True)
    assert wandb_server.runs["p/id"].get_history("train/loss") == [(1, 0.5), (2, 1)]


@pytest.mark.parametrize(
    ("api_key", "expected"),
    [(None, "No API key is configured"), ("f" * 40, "rejected the API key")],
)
def test_wandb_reports_bad_api_key_without_prompt(
    start_sender, wandb_server, monkeypatch, api_key, expected
):
    monkeypatch.setattr("wandb.sdk.lib.wbauth.prompt.prompt_and_save_api_key", raise_error)
    monkeypatch.delenv("WANDB_API_KEY")
    if api_key:
        monkeypatch.setenv("WANDB_API_KEY", api_key)
    active_sender = start_sender(loggers.WeightsAndBiases, wandb={"project": "p"})
    send_points(active_sender, [make_point("train", 1), make_point("train", 2)])
    error_message, final_message = start_sender.messages
    assert expected in error_message and "WANDB_API_KEY" in error_message
    assert final_message.startswith("2 points not sent to Weights & Biases")
    assert wandb_server.runs == {}


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandb_mode_from_environment_needs_no_api_key(
    start_sender, wandb_server, monkeypatch, mode
):
    monkeypatch.setenv("WANDB_MODE", mode)
    monkeypatch.delenv("WANDB_API_KEY")
    active_sender = start_sender(loggers.WeightsAndBiases, wandb={"project": "p"})
    send_points(active_sender, [make_point("train", 1)])
    assert (start_sender.messages, wandb_server.runs) == ([], {})


def read_wandb_file(file):
    from wandb.proto import wandb_internal_pb2

    # A 7-byte header, then chunks prefixed with a checksum, a length and a type, in 32 KiB blocks.
    data = file.read_bytes()
    offset = 7
    payload = b""
    while offset + 7 <= len(data):
        if (padding := -offset % 32768) and padding < 7:
            offset += padding
        size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        chunk_type = data[offset + 6]
        payload += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if chunk_type in (1, 4):
            record = wandb_internal_pb2.Record.FromString(payload)
            payload = b""
            if items := record.history.item:
                yield {"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items}


def test_wandb_offline_resumes_same_run(config, wandb_server):
    import wandb

    run_dir = crash_and_resume(config | {"wandb": {"project": "p", "offline": True}}).run_dir
    wandb.teardown()
    files = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1 and wandb_server.runs == {}
    rows = [row for file in files for row in read_wandb_file(file) if "train/loss" in row]
    expected = read_expected(run_dir)
    assert [(row["_step"], row["train/loss"]) for row in rows] == expected[:5] + expected[3:]


def test_wandb_does_not_use_or_finish_user_run(config, wandb_server, tmp_path):
    import wandb

    with wandb.init(mode="offline", dir=tmp_path) as user_run:
        result = finetune.train(config, wandb={"project": "p"})
        assert wandb.run is user_run
    assert_wandb_matches(wandb_server, result.run_dir, 4)


def test_outage_is_reported_once_and_loses_no_points(config, monkeypatch, capsys):
    received_steps = []
    attempts = []

    def send(_, points):
        attempts.append(points)
        if len(attempts) <= 3:
            raise ConnectionError("down at https://host/path?token=secret")
        received_steps.extend(point.step for point in points if point.split == "train")

    monkeypatch.setattr(loggers.TensorBoard, "send", send)
    monkeypatch.setattr(loggers.TensorBoard, "is_outage", lambda *_: True)
    with before_step(10, lambda _: wait_until(lambda: received_steps)):
        finetune.train(config, tensorboard=True, max_steps=10, log_freq=5)
    output = capsys.readouterr().out
    assert received_steps == [5, 10] and output.count("TensorBoard is unavailable") == 1
    assert "secret" not in output and "not sent" not in output


def test_other_errors_are_reported_with_type_and_not_retried(config, monkeypatch, capsys):
    attempts = []

    def send(_, points):
        attempts.append(points)
        raise AttributeError("no such attribute")

    monkeypatch.setattr(loggers.TensorBoard, "send", send)
    result = finetune.train(config, tensorboard=True)
    output = capsys.readouterr().out
    assert runs.read_column(result.run_dir, "step") == [1, 2, 3, 4] and len(attempts) == 1
    assert "TensorBoard is disabled by an error (AttributeError: no such attribute)" in output
    assert "6 points not sent to TensorBoard" in output and "unavailable" not in output


def test_close_reports_timeout_of_blocked_logger(start_sender, monkeypatch):
    monkeypatch.setattr(sender, "_CLOSE_TIMEOUT_SECONDS", 0.05)

    def fail_after_close(*_):
        wait_until(lambda: start_sender.messages)
        raise RuntimeError

    monkeypatch.setattr(loggers.TensorBoard, "send", fail_after_close)
    active_sender = start_sender(loggers.TensorBoard)
    send_points(active_sender, [make_point("train", 1)])
    active_sender._worker.result(30)
    (message,) = start_sender.messages
    assert message.startswith("1 point not sent to TensorBoard (timed out after 0.05 s)")


def test_missing_package_is_reported_before_weights_load(config, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "wandb" else find_spec(name)
    )
    with pytest.raises(finetune.UserError, match="pip install wandb"):
        runs.run_preflight_for(config, wandb={"project": "p"})
