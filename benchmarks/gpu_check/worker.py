"""Runs one stage, and appends its results to `results.jsonl` in its directory."""

import faulthandler
import importlib
import json
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import fire
import psutil
import torch

from benchmarks.gpu_check import peers, quality, ranks, timings
from benchmarks.harness.cases import TrainingCase, get_case
from model.formats.json_file import Json

_TIMED_SECONDS = 3.0
_TINY_TIMED_SECONDS = 0.1
_MODULES_BY_PEER = {"": "torch._inductor.compile_fx", "liger": "peft", "unsloth": "unsloth"}


def main(stage: str, directory: str, tiny: bool, simulate: bool) -> None:
    """Import what `stage` needs, wait until standard input closes, and then run it."""
    faulthandler.register(signal.SIGQUIT)  # The scheduler sends it at a timeout.
    is_warmup = stage.startswith("warm:")
    peer, _, name = stage.removeprefix("warm:").rpartition(":")
    if simulate:
        from benchmarks.simulation import operators, triton_kernels

        operators.replace_cudnn_attention()
        triton_kernels.replace_triton_launches(lambda kernel: None, should_compile=False)
    importlib.import_module(_MODULES_BY_PEER[peer])
    import_seconds = time.time() - psutil.Process().create_time()
    sys.stdin.read()
    start_time = time.perf_counter() - import_seconds
    path = Path(directory)

    def report(result: Json) -> None:
        with (path / "results.jsonl").open("a") as file:
            file.write(json.dumps(result) + "\n")

    if name in ("ranks", "ranks-compiled"):
        ranks.compare_ranks(path, name == "ranks-compiled", tiny, report)
        return
    if name == "quality":
        quality.compare_fp8_loss(path, tiny, report)
        return
    # Blocks share their compiled code, so one block fills the cache for the whole model.
    case = get_case(name, 1 if is_warmup else None, tiny)
    seconds = 0 if is_warmup else _TINY_TIMED_SECONDS if tiny else _TIMED_SECONDS
    if not isinstance(case, TrainingCase):
        timings.time_generation(case, path, torch.cuda.is_available(), report)
    elif peer:
        peers.time_peer(peer, case, path, seconds, report)
    else:
        if is_warmup and torch.cuda.is_available():
            case = replace(case, overrides=case.overrides | {"compile": True})
        timings.time_training(case, path, seconds, start_time, report)


if __name__ == "__main__":
    fire.Fire(main)
