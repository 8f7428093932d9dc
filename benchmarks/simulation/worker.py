"""Runs one case on the simulated GPU. `benchmarks.estimate` starts it with the stub preloaded."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fire
import torch

from benchmarks.harness import case_runner
from benchmarks.harness.cases import GenerationCase, TrainingCase, get_case
from benchmarks.harness.fallbacks import record_fallbacks
from benchmarks.simulation.operators import replace_cudnn_attention
from benchmarks.simulation.pricing import (
    AttentionPairs,
    Call,
    estimate_elapsed_seconds,
    estimate_kernel_seconds,
)
from benchmarks.simulation.recorder import Recorder
from benchmarks.simulation.triton_kernels import replace_triton_launches
from finetune.core import hardware
from finetune.engine.generation import GenerationEngine
from finetune.training import signals
from finetune.training.trainer import Trainer
from model.formats.json_file import Json

_HOST_FREE_BYTES = 124 * 2**30


def _replace_host_memory() -> None:
    """Report the host of an H100 machine. Offloaded tensors are never written, so they fit."""
    get_free_memory = hardware.get_free_memory
    hardware.get_free_memory = lambda device, local_world_size: (
        _HOST_FREE_BYTES if device.type == "cpu" else get_free_memory(device, local_world_size)
    )


def _summarize_step(calls: list[tuple[Call, AttentionPairs]], token_count: int) -> Json:
    totals: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0, 0, 0.0])
    for call, pairs in calls:
        for kernel in call.kernels:
            total = totals[kernel.category, kernel.name, kernel.shapes]
            total[0] += kernel.launch_count
            total[1] += kernel.count_bytes(pairs)
            total[2] += estimate_kernel_seconds(kernel, pairs)
    fields = ("category", "name", "shapes", "launch_count", "byte_count", "seconds")
    return {
        "token_count": token_count,
        "seconds": estimate_elapsed_seconds(calls),
        "host_call_count": len(calls),
        "synchronization_count": sum(call.synchronizes for call, _ in calls),
        "allocated_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "kernels": [dict(zip(fields, (*key, *totals[key]), strict=True)) for key in totals],
    }


def _simulate_training(
    case: TrainingCase, directory: Path, recorder: Recorder, warmup_steps: int
) -> Json:
    summary: Json = {}

    def drive_steps(trainer: Trainer, run_step: Callable[[], Json]) -> None:
        for _ in range(warmup_steps):
            run_step()
            # The measured step repeats this batch, so that it needs no further capture.
            trainer.state.step -= 1
        window = case.hf_config.get("sliding_window")
        compute_loss = trainer.objective.compute_loss

        def count_pairs_and_compute_loss(model: Any, batch: Any, microbatch: Any) -> Any:
            recorder.pairs = AttentionPairs.from_mask(microbatch.packed.visible_until, window)
            return compute_loss(model, batch, microbatch)

        with (
            patch.object(trainer.objective, "compute_loss", count_pairs_and_compute_loss),
            recorder.record() as calls,
        ):
            token_count = run_step()["tokens"]
        summary.update(_summarize_step(calls, token_count))

    case_runner.run_training_case(case, directory, drive_steps)
    return summary


def _simulate_generation(
    case: GenerationCase, directory: Path, recorder: Recorder, compile_setting: bool | str
) -> Json:
    model = case_runner.build_generation_model(case, directory)
    # The engine's self-check compares on the device, where every comparison reads as False.
    with patch.object(torch.testing, "assert_close"):
        engine = GenerationEngine(model, compile=compile_setting)
        run_step = case_runner.start_decoding(engine, case)
    recorder.pairs = AttentionPairs(case.prompt_count * (case.prompt_tokens + case.new_tokens // 2))
    with recorder.record() as calls:
        token_count = run_step()
    return _summarize_step(calls, token_count)


def main(
    name: str,
    directory: str,
    overrides: Json,
    layer_count: int | None,
    warmup_steps: int,
    compile_kernels: bool = False,
) -> None:
    """Write the estimate of one step of the case `name` to `directory/estimate.json`."""
    recorder = Recorder()
    replace_cudnn_attention()
    resources = replace_triton_launches(recorder.add_kernel, compile_kernels)
    _replace_host_memory()
    # The trainer avoids graphs after a slow step, and a simulated step's duration means nothing.
    signals._POLL_INTERVAL_SECONDS = math.inf
    case = get_case(name, layer_count)
    with record_fallbacks() as fallbacks:
        if isinstance(case, TrainingCase):
            case = replace(case, overrides=case.overrides | overrides)
            summary = _simulate_training(case, Path(directory), recorder, warmup_steps)
        else:
            summary = _simulate_generation(case, Path(directory), recorder, overrides["compile"])
    summary["fallbacks"] = fallbacks
    summary["resources"] = [entry._asdict() for entry in resources]
    Path(directory, "estimate.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    fire.Fire(main)
