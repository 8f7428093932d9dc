"""Runs a case through the real trainer or generation engine, in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

import finetune
from benchmarks.harness.cases import GenerationCase, TrainingCase, write_model_directory
from benchmarks.harness.datasets import write_rows
from finetune.core import hardware
from finetune.core.distributed import DistributedContext
from finetune.engine.generation import GenerationEngine, Request
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig, ParallelModel
from finetune.training.trainer import Trainer
from model import initialization
from model.config import LoraConfig
from model.formats.json_file import Json
from model.formats.model_directory import ModelDirectory

# `compile: auto` depends on the length of the run, so it is that of a real one.
_CONFIGURED_STEPS = 50_000
# Takes the trainer, and a function that runs the next step and returns its metrics.
StepDriver = Callable[[Trainer, Callable[[], Json]], None]


class _DriverFinished(BaseException):
    """Unwinds `finetune.train` without the handling that an error gets."""


@contextmanager
def _generate_weights_on_device() -> Iterator[None]:
    """Generate random matrices on the device. The host takes a minute for 8 billion values."""

    def generate_weight(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
        weight = torch.empty(shape, dtype=torch.bfloat16, device=hardware.choose_device("auto"))
        return weight.normal_(0, 0.02)

    with patch.object(initialization, "_generate_normal_weight", generate_weight):
        yield


def run_training_case(case: TrainingCase, directory: Path, drive_steps: StepDriver) -> None:
    """Start `finetune.train` on `case` in `directory`, and let `drive_steps` run its steps."""

    def train(trainer: Trainer, pending_events: object) -> None:
        def run_step() -> Json:
            line = trainer.train_step(trainer.state.step + 1)
            trainer.metrics.log_train(line, True)
            return line

        drive_steps(trainer, run_step)
        raise _DriverFinished

    config = {
        "model_id_or_path": str(write_model_directory(directory / "model", case.hf_config)),
        "run_dir": str(directory / "run"),
        "data.data": str(write_rows(directory / "rows.jsonl", case.generate_rows())),
        "seq_len": case.seq_len,
        "batch_size": case.batch_size,
        "max_steps": _CONFIGURED_STEPS,
        "random_init": True,
        "no_ckpt": True,
    }
    with (
        _generate_weights_on_device(),
        patch.object(Trainer, "train", train),
        suppress(_DriverFinished),
    ):
        finetune.train(config | case.overrides)


def build_generation_model(case: GenerationCase, directory: Path) -> ParallelModel:
    """Return the model of `case` with an adapter, as `finetune.load` would build it."""
    config = ModelDirectory(write_model_directory(directory / "model", case.hf_config)).config
    lora = LoraConfig(rank=16, scaling=2.0)
    device = torch.device(hardware.choose_device("auto"))
    dtype = hardware.DTYPES[hardware.choose_dtype("auto", device)]
    shapes = config.get_weight_shapes() | lora.get_trainable_shapes(config)
    weights = initialization.initialize_weights(shapes, seed=0)
    with _generate_weights_on_device():
        return build_model(config, weights, DistributedContext(device), ParallelConfig(dtype), lora)


def list_requests(case: GenerationCase) -> list[Request]:
    """Return one request for each prompt of `case`."""
    return [Request(prompt, case.new_tokens) for prompt in case.generate_prompts()]


def start_decoding(engine: GenerationEngine, case: GenerationCase) -> Callable[[], int]:
    """Generate half of the tokens. Return a function that runs one step, and counts its tokens."""
    passes = engine.stream(list_requests(case))
    token_count = 0
    while token_count < case.prompt_count * case.new_tokens // 2:
        token_count += len(next(passes))
    return lambda: len(next(passes))
