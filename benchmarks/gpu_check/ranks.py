"""The stage that compares two ranks with one. On a GPU they are NCCL ranks that share it."""

import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import fire
import torch
from safetensors.torch import load_file

import finetune
from benchmarks.gpu_check.measurement import Reporter
from benchmarks.gpu_check.source_text import VOCAB_SIZE, write_byte_rows
from benchmarks.harness.cases import build_hf_config, shrink_hf_config, write_model_directory
from benchmarks.harness.fallbacks import format_fallbacks, record_fallbacks
from benchmarks.harness.trial import TRAIN_METRICS_FILE
from finetune.core.metrics_files import read_metrics
from model.formats.json_file import Json

_MODEL = build_hf_config("llama", (256, 512, 2, 4, 2, VOCAB_SIZE))
_ROW_LENGTH = 256
# Ranks round differently in bfloat16. A missing or doubled reduction is far above this.
_TOLERANCE = 0.05
# For one scenario, including any startup.
_EAGER_TIMEOUT_SECONDS = 80
_COMPILED_TIMEOUT_SECONDS = 300
_SCENARIOS: dict[str, Json] = {
    "adapters": {"sharding": "adapters"},
    "full": {"sharding": "full"},
    "hybrid": {"sharding": "hybrid"},
    "resume": {"sharding": "full"},
    "nf4": {"sharding": "full", "quantize": "nf4"},
    "fp8": {"sharding": "full", "quantize": "fp8"},
    "int8": {"sharding": "adapters", "quantize": "int8"},
    "probe": {"sharding": "full", "learning_dynamics.enable": True, "learning_dynamics.freq": 4},
    "all-weights": {"sharding": "full", "lora.enable": False, "optim.lr": 1e-3},
    "offload": {"sharding": "full", "cpu_offload": True, "checkpoint": True},
    "compiled-adapters": {"sharding": "adapters", "compile": True},
    "compiled-full": {"sharding": "full", "compile": True},
}


def _build_config(directory: Path, name: str) -> Json:
    return {
        "model_id_or_path": str(directory / "model"),
        "run_dir": str(directory / name),
        "data.data": str(directory / "train.jsonl"),
        "data.eval_data": str(directory / "eval.jsonl"),
        "random_init": True,
        "seq_len": _ROW_LENGTH,
        "num_microbatches": 2,
        "max_steps": 4,
        "ckpt_freq": 2,
        "optim.lr": 3e-3,
        "compile": False,
        **_SCENARIOS[name],
    }


def run_rank(directory: str, *names: str) -> None:
    """Train the scenarios `names`. After each, rank 0 writes its fallbacks to `NAME.json`."""
    faulthandler.register(signal.SIGQUIT)
    for name in names:
        config = _build_config(Path(directory), name)
        with record_fallbacks() as fallbacks:
            if name == "resume":
                first = finetune.train(config, run_dir=f"{directory}/interrupted")
                config["resume_from"] = str(Path(first.run_dir, "checkpoints/checkpoint_000002"))
            finetune.train(config)
        if os.environ["RANK"] == "0":
            staging_path = Path(directory, "staging.json")
            staging_path.write_text(json.dumps(fallbacks))
            staging_path.rename(Path(directory, f"{name}.json"))


def _start_ranks(directory: Path, names: list[str]) -> list[subprocess.Popen[bytes]]:
    """Start two nodes of one rank each. NCCL accepts one GPU twice if their host ids differ."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
    }
    command = [sys.executable, "-m", "benchmarks.gpu_check.ranks", str(directory), *names]
    return [
        subprocess.Popen(command, env=environment | {"RANK": rank, "NCCL_HOSTID": f"node{rank}"})
        for rank in ("0", "1")
    ]


def _read_values(run_dir: Path) -> dict[str, torch.Tensor]:
    """Return the last two steps' metrics, the last eval loss, and the first probe's tensors."""
    lines = read_metrics(run_dir / TRAIN_METRICS_FILE)[-2:]
    values = {key: torch.tensor([line[key] for line in lines]) for key in ("loss", "grad_norm")}
    values["eval_loss"] = torch.tensor(
        read_metrics(run_dir / "metrics.eval.jsonl")[-1]["eval_loss"]
    )
    for probe_directory in sorted(run_dir.glob("learning_dynamics/step_*"))[:1]:
        for path in sorted(probe_directory.glob("*.safetensors")):
            tensors = [tensor.flatten().float() for _, tensor in sorted(load_file(path).items())]
            values[path.stem] = torch.cat(tensors)
    return values


def _compare_with_one_rank(directory: Path, name: str) -> Json:
    reference_directory = directory / f"{name}-reference"
    finetune.train(
        _build_config(directory, name),
        run_dir=str(reference_directory),
        num_microbatches=4,
        compile=False,
        cpu_offload=False,
    )
    actual = _read_values(directory / name)
    errors = {
        key: ((actual[key] - expected).norm() / expected.norm()).item()
        for key, expected in _read_values(reference_directory).items()
    }
    fallbacks = json.loads((directory / f"{name}.json").read_text())
    listed_errors = ", ".join(f"{key} {error:.0e}" for key, error in errors.items())
    return {
        "passed": all(error <= _TOLERANCE for error in errors.values()) and not fallbacks,
        "summary": f"{name}: relative errors {listed_errors}; {format_fallbacks(fallbacks)}",
    }


def compare_ranks(directory: Path, compiled: bool, tiny: bool, report: Reporter) -> None:
    """Report the eager or the compiled scenarios. After a failure, new ranks run the rest."""
    write_model_directory(directory / "model", shrink_hf_config(_MODEL) if tiny else _MODEL)
    write_byte_rows(directory / "train.jsonl", "json/*.py", _ROW_LENGTH, slice(32))
    write_byte_rows(directory / "eval.jsonl", "json/*.py", _ROW_LENGTH, slice(32, 37))
    names = [name for name, overrides in _SCENARIOS.items() if ("compile" in overrides) == compiled]
    processes: list[subprocess.Popen[bytes]] = []
    for index, name in enumerate(names):
        processes = processes or _start_ranks(directory, names[index:])
        timeout = _COMPILED_TIMEOUT_SECONDS if compiled else _EAGER_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        result_path = directory / f"{name}.json"
        while time.monotonic() < deadline and not result_path.exists():
            if any(process.poll() for process in processes):
                break
            time.sleep(0.1)
        if result_path.exists():
            report(_compare_with_one_rank(directory, name))
            continue
        statuses = [process.poll() for process in processes]
        outcome = f"exit statuses {statuses}" if any(statuses) else "timed out"
        report({"passed": False, "summary": f"{name}: {outcome}"})
        for process in processes:
            process.send_signal(signal.SIGQUIT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.kill()
        processes = []


if __name__ == "__main__":
    fire.Fire(run_rank)
