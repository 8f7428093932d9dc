"""The `finetune` commands, called with command-line arguments."""

import io
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

import finetune
from finetune.core.config.loader import load_config
from tests.data.test_chats import TOOLS
from tests.support import runs, tiny
from tests.support.faults import flip_bit
from tests.support.ranks import skip_on_gpu

REPOSITORY = Path(__file__).parents[2]
FINETUNE = str(Path(sys.executable).with_name("finetune"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TRAIN_PY = str(REPOSITORY / "train.py")


@pytest.fixture
def project_config(config, tmp_path, monkeypatch):
    """The name of a config file in a working directory that has its own model.py and train.py."""
    monkeypatch.chdir(tmp_path)
    for name in ("model.py", "train.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return "config.yaml"


def run_process(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=180)


def wait_for_step(step, process):
    path = Path("run/metrics.train.jsonl")
    while not path.exists() or path.read_text().count("\n") < step:
        assert process.poll() is None
        time.sleep(0.02)


def test_torchrun_launch_trains_in_any_directory_and_generate_reads_run(
    project_config, run_command
):
    process = run_process(FINETUNE, "train", project_config, "max_steps=3", "--nproc_per_node", "2")
    assert process.returncode == 0
    assert process.stdout.count("Finished at step 3") == 1
    assert "2 ranks" in process.stdout
    assert "leaked" not in process.stderr
    assert "finetune generate run --prompt" in process.stdout
    for prompt in ("1,2", "-5", "--x", "True"):
        output = run_command("generate", "run", "--prompt", prompt, "--max_tokens", 5)
        assert output.out == finetune.load("run").generate(prompt, max_tokens=5) + "\n"
        assert "step 3" in output.err


def test_torchrun_launch_prints_user_error_once(project_config):
    Path("bad.jsonl").write_text("\n{]\n")
    process = run_process(
        FINETUNE, "train", project_config, "data.instruct_data=bad.jsonl", "--nproc_per_node=2"
    )
    assert process.returncode == 1
    assert process.stderr.count("bad.jsonl line 2") == 1
    assert process.stderr.startswith("error: ")
    assert "Traceback" not in process.stderr


def test_help_and_config_errors_do_not_import_torch(project_config):
    for arguments, exit_status in (
        (["--help"], 0),
        (["train", "-h"], 0),
        (["train", project_config, "sed=1"], 1),
    ):
        process = run_process(
            sys.executable, "-P", "-X", "importtime", "-m", "finetune", *arguments
        )
        assert process.returncode == exit_status
        assert " torch\n" not in process.stderr
    assert "Did you mean `seed`" in process.stderr


def test_invalid_flag_is_rejected_before_command_runs(project_config, run_command):
    with pytest.raises(finetune.UserError, match="no option --max_steps"):
        run_command("train", project_config, "--max_steps", "1")
    with pytest.raises(finetune.UserError, match="--max_tokens cannot be"):
        run_command("generate", "run", "--prompt", "a", "--max_tokens", "many")
    assert not Path("run").exists()


def test_error_names_model_py_that_shadows_package(project_config):
    process = run_process(sys.executable, "-c", "import finetune; finetune.load('run')")
    assert "model.py hides the package `model`" in process.stderr


def test_torchrun_restarts_and_stops_without_orphaned_workers(project_config):
    skip_on_gpu()
    arguments = [*TORCHRUN, "--standalone", "--max-restarts=1", "--monitor-interval=0.1"]
    arguments += [TRAIN_PY, project_config, "max_steps=100000", "ckpt_freq=5", "no_eval=true"]
    with psutil.Popen(arguments) as launcher:
        wait_for_step(12, launcher)
        workers = launcher.children()
        workers[1].kill()
        psutil.wait_procs(workers, timeout=60)
        wait_for_step(len(runs.read_metrics("run")) + 10, launcher)
        launcher.send_signal(signal.SIGTERM)
    steps = runs.read_column("run", "step")
    assert steps == list(range(1, runs.list_saved_steps("run")[-1] + 1))
    with psutil.Popen(arguments) as launcher:
        wait_for_step(len(steps) + 1, launcher)
        workers = launcher.children()
        os.kill(launcher.pid, signal.SIGKILL)
    time.sleep(1.5)
    for worker in workers:
        assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_torchrun_on_two_nodes_matches_single_rank(project_config, config, tmp_path):
    skip_on_gpu()
    with socket.socket() as port_reservation:
        port_reservation.bind(("127.0.0.1", 0))
        port = port_reservation.getsockname()[1]
    rendezvous_flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = [TRAIN_PY, project_config, "sharding=hybrid", "num_microbatches=1"]
    launchers = [
        subprocess.Popen([*TORCHRUN, *rendezvous_flags, f"--node-rank={node_rank}", *arguments])
        for node_rank in range(2)
    ]
    assert [launcher.wait(180) for launcher in launchers] == [0, 0]
    single_rank = finetune.train(config, run_dir=tmp_path / "single_rank", num_microbatches=4)
    runs.assert_same_run(finetune.train(config), single_rank)


def test_worker_exits_if_launcher_died_during_startup(project_config, monkeypatch):
    # The socket is bound but does not listen, so connections to its port are refused.
    with socket.socket() as port_reservation:
        port_reservation.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(port_reservation.getsockname()[1]))
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "terminated")
        assert run_process(FINETUNE, "train", project_config).returncode == 1
    assert not Path("run").exists()


def test_checkpoints_lists_steps_and_verifies_checksums(config, run_command):
    result = finetune.train(config, ckpt_freq=2)
    entries = json.loads(run_command("checkpoints", "--json", result.run_dir).out)
    assert [(entry["step"], entry["ok"]) for entry in entries] == [(2, True), (4, True)]
    assert entries[1]["eval_loss"] == result.eval_loss
    flip_bit(result.checkpoint / "peft/adapter_model.safetensors")
    with pytest.raises(finetune.UserError, match="has the wrong checksum"):
        run_command("checkpoints", result.run_dir)


def test_check_matches_training_without_loading_weights(project_config, run_command, config, base):
    Path("no_weights").mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        Path("no_weights", name).write_bytes((base / name).read_bytes())
    # These rows are also in the eval data.
    leaked_rows = tiny.make_chats(2, seed=1)
    rows = [
        tiny.make_chat("rope\x1b[2J", "[red]knot"),
        *tiny.make_chats(9),
        *leaked_rows,
        *leaked_rows,
    ]
    tiny.write_rows(Path("data.jsonl"), rows)
    arguments = ["check", project_config, "model_id_or_path=no_weights"]
    arguments += ["data.instruct_data=data.jsonl", "max_steps=null"]
    output = run_command(*arguments).out
    assert "⟦[red]knot<|im_end|>⟧" in output
    assert "\x1b" not in output

    report = json.loads(run_command(*arguments, "--json", "--dump", "dump.jsonl").out)
    result = finetune.train(config, data={"instruct_data": "data.jsonl"}, max_steps=None)
    assert report["steps"] == result.step
    assert report["duplicates"] == 2
    assert report["eval_rows_in_training"] == 2
    records = [json.loads(line) for line in Path("dump.jsonl").read_text().splitlines()]
    assert [record["row"] for record in records] == list(range(1, 15))
    target_count = sum(runs.read_column(result.run_dir, "target_tokens"))
    assert report["target_tokens"] == target_count
    assert sum(sum(record["mask"]) for record in records) == target_count

    tiny.write_rows(Path("data.jsonl"), [*rows, {}])
    with pytest.raises(finetune.UserError, match="line 15"):
        run_command(*arguments)


@pytest.mark.parametrize(
    "example", sorted(REPOSITORY.glob("example/*.yaml")), ids=lambda path: path.name
)
def test_example_config_trains_with_tiny_model(example, base, tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    overrides = {"model_id_or_path": base, "run_dir": tmp_path, "max_steps": 1, "seq_len": 256}
    if load_config(example, {}).knowledge_distillation.teacher_name_or_path:
        overrides["knowledge_distillation.teacher_name_or_path"] = base
    assert finetune.train(example, **overrides).eval_loss > 0


def test_generate_reads_messages_tools_and_prompts_files(config, run_command, base, tmp_path):
    template_file = tmp_path / "qwen.jinja"
    template_file.write_text(tiny.read_trl_template("qwen2_5"))
    run_dir = finetune.train(
        config, optim={"lr": 0.05}, data={"chat_template": template_file}, seq_len=256
    ).run_dir
    model = finetune.load(run_dir)
    arguments = ["generate", run_dir, "--max_tokens", 6]

    messages = tiny.make_chat("rope", "knot", "tide")["messages"]
    messages_file = tmp_path / "messages.json"
    messages_file.write_text(json.dumps(messages, indent=1))
    tools_file = tmp_path / "tools.json"
    tools_file.write_text(json.dumps(TOOLS))
    output = run_command(*arguments, "--messages", messages_file, "--tools", tools_file).out
    assert output == model.generate(messages, max_tokens=6, tools=TOOLS) + "\n"
    assert output != model.generate(messages, max_tokens=6) + "\n"

    prompts_file = tmp_path / "prompts.txt"
    prompts_file.write_bytes(b"\xef\xbb\xbfrope\r\n\r\nknot\r\n")
    output = run_command(*arguments, "--prompts", prompts_file, "--compare", "--raw").out
    records = [json.loads(line) for line in output.strip().split("\n")]
    for record, prompt in zip(records, ("rope", "knot"), strict=True):
        assert record["answer"] == model.generate(prompt, max_tokens=6, raw=True)
        assert record["base"] == finetune.load(base).generate(prompt, max_tokens=6, raw=True)
        assert record["answer"] != record["base"]


def test_chat_keeps_history_until_reset(base, run_command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("rope\nknot\n/reset\nknot\n"))
    model = finetune.load(base)
    first_response = model.generate("rope", max_tokens=5)
    messages = tiny.make_chat("rope", first_response, "knot")["messages"]
    second_response = model.generate(messages, max_tokens=5)
    response_after_reset = model.generate("knot", max_tokens=5)
    expected = f"{first_response}\n{second_response}\n{response_after_reset}\n"
    assert run_command("chat", base, "--max_tokens", 5).out == expected


def test_init_writes_trainable_config_without_overwriting(
    base, chats, run_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run_command("init", "--data", chats, "--model", base)
    assert finetune.train("config.yaml").checkpoint.is_dir()
    with pytest.raises(finetune.UserError, match="exists"):
        run_command("init")


def test_config_reference_is_up_to_date(run_command):
    output = run_command("keys").out
    assert output == (REPOSITORY / "docs/config.md").read_text(), "run `make format`"
    assert "|  |\n" not in output, "a key has no docstring"


def test_readme_commands_run(base, chats, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^finetune (.*)", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
    for line in lines:
        arguments = shlex.split(line.replace("chats.jsonl", str(chats)), comments=True)
        if arguments[0] == "init":
            arguments += ["--model", base]
        run_command(*arguments)
    assert len(lines) > 4
    assert Path("adapter/adapter_model.safetensors").is_file()
