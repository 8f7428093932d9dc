"""Compares the memory plan with the measured peak: `python -m benchmarks.memory_plan`."""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import fire

from benchmarks.harness.datasets import load_documents, write_rows
from benchmarks.harness.trial import (
    SMOLLM2_135M,
    SMOLLM2_360M,
    TRAIN_METRICS_FILE,
    build_train_command,
    read_planned_gib,
    run_to_completion,
    write_config,
)
from finetune.core.metrics_files import read_metrics

# Each case is a world size and config overrides.
CASES: list[tuple[int, dict[str, Any]]] = [
    (1, {"seq_len": 512}),
    (1, {"seq_len": 2048}),
    (1, {"seq_len": 2048, "checkpoint": True}),
    (1, {"seq_len": 1024, "dtype": "float32"}),
    (1, {"seq_len": 1024, "lora.enable": False}),
    (1, {"seq_len": 512, "model_id_or_path": SMOLLM2_360M, "quantize": "nf4"}),
    (2, {"seq_len": 512, "model_id_or_path": SMOLLM2_360M, "sharding": "full"}),
    (2, {"seq_len": 512, "lora.enable": False}),
    (1, {"seq_len": 1024, "knowledge_distillation.teacher_name_or_path": SMOLLM2_135M}),
]


def main(*case_indices: int) -> None:
    """Train each case for three steps, and print its planned and measured GiB per rank.

    Args:
        case_indices: Indices into `CASES`. The default is all of them.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        log_path = directory / "log"
        text_path = write_rows(directory / "text.jsonl", islice(load_documents(None), 1))
        for index in case_indices or range(len(CASES)):
            world_size, overrides = CASES[index]
            run_dir = directory / f"run_{index}"
            config = {
                "model_id_or_path": SMOLLM2_135M,
                "run_dir": run_dir,
                "no_ckpt": True,
                "data.data": text_path,
                "max_steps": 3,
                **overrides,
            }
            run_to_completion(build_train_command(write_config(config), world_size), log_path)
            planned_gib = read_planned_gib(log_path)
            measured_gib = read_metrics(run_dir / TRAIN_METRICS_FILE)[-1]["peak_memory_gib"]
            print(
                f"{planned_gib:.2f} planned, {measured_gib:.2f} measured, "
                f"{planned_gib / measured_gib - 1:+.0%}: {world_size} × {overrides}",
                flush=True,
            )


if __name__ == "__main__":
    fire.Fire(main)
