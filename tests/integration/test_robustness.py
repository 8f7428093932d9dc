"""Corrupt caches, limited file systems and unusual environments."""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml

import finetune
from finetune import UserError
from finetune.core import hardware, locks
from finetune.engine.source_lookup import open_source
from finetune.training import job
from tests.support import runs, tiny
from tests.support.faults import before_step, train_until_killed
from tests.support.ranks import run_on_ranks, skip_on_gpu

FINETUNE_COMMAND = [sys.executable, "-m", "finetune"]


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def truncate_to_half(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("corrupt_file", [zero_second_half, truncate_to_half, Path.unlink])
def test_corrupt_cache_file_is_rebuilt(corrupt_file, config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def read_inputs():
        preflight = runs.run_preflight_for(config)
        tokens = [sample.tokens.tolist() for sample in preflight.dataset.train]
        return tokens, preflight.pruned_layers

    expected = read_inputs()
    cache_files = list(tmp_path.glob("cache/*/*/*/*"))
    assert {"tokens.bin", "index.bin"} <= {path.name for path in cache_files}
    for path in cache_files:
        corrupt_file(path)
        assert read_inputs() == expected, path.name


def test_without_flock_stale_lease_expires_and_active_holder_is_reported(config, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "no flock")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.9)
    config["ckpt_freq"] = 1
    train_until_killed(3, config)
    lease_path = Path(config["run_dir"], ".run.lease")
    lease_path.write_text(lease_path.read_text().replace(os.uname().nodename, "another-node"))

    def start_second_job(_trainer):
        (message,) = run_on_ranks(1, lambda: finetune.train(config))
        assert f"process {os.getpid()} on {os.uname().nodename} holds {lease_path}" in message

    with before_step(3, start_second_job):
        assert runs.read_column(finetune.train(config).run_dir, "step") == [1, 2, 3, 4]


def test_sigusr1_during_startup_saves_and_ascii_output_is_escaped(config, tmp_path):
    skip_on_gpu()
    data_path = tiny.write_rows(tmp_path / "données.jsonl", tiny.make_chats(24))
    config["data"]["instruct_data"] = str(data_path)
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps(config))
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen([*FINETUNE_COMMAND, "train", config_path], env=environment) as process:
        while "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
            time.sleep(0.01)
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == 0
    assert runs.list_saved_steps(config["run_dir"]) == [1, 4]
    output = subprocess.check_output(
        [*FINETUNE_COMMAND, "check", config_path], env=environment, text=True
    )
    assert "donn\\xe9es.jsonl" in output


def test_full_disk_while_writing_report_does_not_fail_run(config, monkeypatch, capsys):
    disk_full_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(job, "write_report", Mock(side_effect=disk_full_error))
    assert finetune.train(config).checkpoint.is_dir()
    assert "not written (No space left on device). To write it later" in capsys.readouterr().out


def test_outputs_do_not_overwrite_inputs_or_other_outputs(
    config, config_file, run_command, tmp_path
):
    first_run_dir = finetune.train(config, run_dir=tmp_path / "a").run_dir
    second_run_dir = finetune.train(config, run_dir=tmp_path / "b").run_dir
    data_path = Path(config["data"]["instruct_data"])
    for path in (config_file, first_run_dir / "metrics.train.jsonl", data_path):
        original_content = path.read_bytes()
        with pytest.raises(UserError, match="would overwrite"):
            run_command("check", config_file, "--dump", path)
        assert path.read_bytes() == original_content
    for _ in range(2):
        run_command("check", config_file, "--dump", tmp_path / "dump.jsonl")
    report_path = first_run_dir / "report.html"
    original_report = report_path.read_bytes()
    comparison_path = Path(run_command("report", first_run_dir, second_run_dir).out.strip())
    assert report_path.read_bytes() == original_report
    assert comparison_path.read_bytes() != original_report


def test_args_file_preserves_auto_values(config):
    del config["seq_len"], config["dtype"]
    text = (finetune.train(config).run_dir / "args.yaml").read_text()
    keys = ("device", "dtype", "seq_len", "sharding", "compile", "checkpoint")
    assert [yaml.safe_load(text)[key] for key in keys] == ["auto"] * len(keys)
    assert "seq_len: 256" in text


def test_step_count_is_extrapolated_for_many_epochs(config_file, run_command):
    def count_steps(epochs):
        output = run_command(
            "check", config_file, "max_steps=null", f"epochs={epochs}", "--json"
        ).out
        return json.loads(output)["steps"]

    assert count_steps(10**6) == pytest.approx(10**4 * count_steps(100), rel=0.05)


def test_check_and_train_report_same_memory_for_self_distillation(config, run_command, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", hidden_size=512, intermediate_size=1024)
    config |= {"model_id_or_path": str(base), "max_steps": 1, "checkpoint": False}
    config["knowledge_distillation"] = {"teacher_name_or_path": str(base)}
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps(config))
    check_lines = run_command("check", config_path).out.splitlines()
    memory_plan_line = next(line for line in check_lines if "per rank (" in line)
    weights_gib = json.loads(run_command("check", config_path, "--json").out)["memory_gib"][
        "weights"
    ]
    assert memory_plan_line in run_command("train", config_path).out
    expected_bytes = (base / "model.safetensors").stat().st_size
    assert weights_gib * 2**30 == pytest.approx(expected_bytes, rel=0.1)


def test_check_reports_config_change_that_prevents_resume(config, config_file, run_command):
    finetune.train(config)
    assert "would refuse" not in run_command("check", config_file).out
    assert "`seed` was 0 and is now 1" in run_command("check", config_file, "seed=1").out


def test_different_data_across_ranks_is_rejected(config, tmp_path):
    data_paths = [
        tiny.write_rows(tmp_path / f"{rank}.jsonl", tiny.make_chats(9, seed=rank))
        for rank in range(2)
    ]

    def train_on_own_data():
        return finetune.train(config, data={"instruct_data": data_paths[int(os.environ["RANK"])]})

    messages = run_on_ranks(2, train_on_own_data)
    assert all("read another `data.instruct_data`" in message for message in messages)


@pytest.mark.parametrize(("variant", "expected"), [("gemma3", "float32"), ("llama", "float16")])
def test_auto_dtype_avoids_overflow_on_gpu_without_bfloat16(
    variant, expected, tmp_path, monkeypatch
):
    model_config = open_source(str(tiny.save_model(tmp_path / "base", variant))).config
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    dtype_name = hardware.choose_dtype("auto", torch.device("cuda"), model_config)
    compute_dtype = hardware.get_compute_dtype(hardware.DTYPES[dtype_name], "cuda")
    assert compute_dtype == hardware.DTYPES[expected]
