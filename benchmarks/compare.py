"""Compares training speed and memory with TRL + PEFT, in one run on one machine: `make bench`."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import fire
import torch

from benchmarks.harness import datasets
from benchmarks.harness.trial import (
    BASELINE_ENVIRONMENT,
    SMOLLM2_135M,
    SMOLLM2_360M,
    WARMUP_STEPS,
    Trial,
    build_trl_command,
    compute_median,
    measure_finetune,
    measure_steps,
)


@dataclass(frozen=True)
class Workload:
    """A dataset, model and training method, which both trainers run."""

    dataset_name: str = "chats"
    model: str = SMOLLM2_135M
    use_lora: bool = True
    tokens_per_step: int = 2048
    finetune_seq_len: int = 2048
    # TRL is fastest with the shortest rows that hold the samples.
    trl_seq_len: int = 512
    finetune_world_sizes: tuple[int, ...] = (1,)


WORKLOADS = {
    "chats": Workload(finetune_world_sizes=(1, 2)),
    "shared": Workload("shared", tokens_per_step=16 * 1280, trl_seq_len=1280),
    "text": Workload("text", trl_seq_len=2048),
    "360M": Workload(model=SMOLLM2_360M),
    "full": Workload(use_lora=False),
}


class TrlLayout(NamedTuple):
    """How TRL divides a step. Gradient accumulation covers the remaining rows."""

    world_size: int
    batch_size: int

    def __str__(self) -> str:
        return f"TRL, {self.world_size} ranks, batch {self.batch_size}"


class TrialRunner:
    """Measures either trainer on the datasets in `directory`, in a new run directory each time."""

    def __init__(self, directory: Path, timed_steps: int, overrides: Sequence[str]) -> None:
        self._directory = directory
        self._timed_steps = timed_steps
        self._overrides = overrides
        self._run_dirs = (directory / f"trial_{index}" for index in count())

    def measure_finetune(self, workload: Workload, world_size: int) -> Trial:
        """Measure fsdp-finetune on `world_size` ranks."""
        if workload.dataset_name == "shared":
            # Each row holds one sample, as in TRL.
            seq_len = workload.trl_seq_len
            batch_size = workload.tokens_per_step // seq_len
        else:
            batch_size = max(workload.tokens_per_step // workload.finetune_seq_len // world_size, 1)
            seq_len = workload.tokens_per_step // batch_size // world_size
        data_key = "data" if workload.dataset_name == "text" else "instruct_data"
        config = {
            "model_id_or_path": workload.model,
            "run_dir": str(next(self._run_dirs)),
            "data": {data_key: str(self._get_data_path(workload))},
            "lora": {"enable": workload.use_lora},
            "seq_len": seq_len,
            "batch_size": batch_size,
        }
        return measure_finetune(config, self._timed_steps, world_size, self._overrides)

    def measure_trl(self, workload: Workload, layout: TrlLayout) -> Trial:
        """Measure TRL with `layout`."""
        run_dir = next(self._run_dirs)
        rows_per_step = workload.tokens_per_step // workload.trl_seq_len
        command = build_trl_command(
            workload.model,
            self._get_data_path(workload),
            run_dir,
            seq_len=workload.trl_seq_len,
            batch_size=layout.batch_size,
            accumulation_steps=rows_per_step // layout.world_size // layout.batch_size,
            use_lora=workload.use_lora,
            world_size=layout.world_size,
        )
        if workload.dataset_name == "shared":
            # A step takes TRL a minute, and has enough microbatches for one step to warm it up.
            timed_steps = warmup_steps = 1
        else:
            timed_steps = self._timed_steps
            warmup_steps = WARMUP_STEPS
        return measure_steps(command, run_dir, timed_steps, warmup_steps, BASELINE_ENVIRONMENT)

    def _get_data_path(self, workload: Workload) -> Path:
        return self._directory / f"{workload.dataset_name}.jsonl"


def _list_trl_layouts(workload: Workload, max_world_size: int) -> list[TrlLayout]:
    """List the layouts to try: one and two ranks, each with batched and with accumulated rows."""
    rows_per_step = workload.tokens_per_step // workload.trl_seq_len
    layouts = {
        TrlLayout(world_size, batch_size)
        for world_size in (1, 2)
        for batch_size in (1, min(rows_per_step, 4) // world_size)
        if batch_size and world_size <= min(rows_per_step, max_world_size)
    }
    return sorted(layouts)


def _print_trial(
    name: str, trainer_label: str, trial: Trial, baseline: Trial | None = None
) -> None:
    line = f"{name:8}{trainer_label:26}{trial.tokens_per_step:9,.0f}"
    line += f"{trial.tokens_per_second:10,.0f}{trial.peak_gib:10.2f}"
    line += f"{trial.seconds_to_first_step:12.1f}"
    if baseline:
        startup_ratio = trial.seconds_to_first_step / baseline.seconds_to_first_step
        line += f"   {trial.tokens_per_second / baseline.tokens_per_second:.2f}× the speed,"
        line += f" {trial.peak_gib / baseline.peak_gib:.2f}× the memory,"
        line += f" {startup_ratio:.2f}× the time to the first step"
    print(line, flush=True)


def _compare_trainers(
    runner: TrialRunner, name: str, workload: Workload, repeats: int, trl_layout: TrlLayout | None
) -> None:
    """Print both trainers' medians on `workload`. Without `trl_layout`, use TRL's fastest."""
    max_world_size = torch.cuda.device_count() or 2
    layout_trials = {}
    for layout in [trl_layout] if trl_layout else _list_trl_layouts(workload, max_world_size):
        layout_trials[layout] = runner.measure_trl(workload, layout)
        _print_trial(name, f"({layout})", layout_trials[layout])
    best_layout = max(layout_trials, key=lambda layout: layout_trials[layout].tokens_per_second)

    # The layout search provides TRL's first repeat. After that the trainers alternate.
    trl_trials = [layout_trials[best_layout]]
    finetune_trials: dict[int, list[Trial]] = {
        world_size: []
        for world_size in workload.finetune_world_sizes
        if world_size <= max_world_size
    }
    for repeat_index in range(repeats):
        if repeat_index > 0:
            trl_trials.append(runner.measure_trl(workload, best_layout))
        for world_size, trials in finetune_trials.items():
            trials.append(runner.measure_finetune(workload, world_size))

    trl_median = compute_median(trl_trials)
    _print_trial(name, str(best_layout), trl_median)
    for world_size, trials in finetune_trials.items():
        _print_trial(name, f"fsdp-finetune, {world_size} ranks", compute_median(trials), trl_median)


def _parse_workload_names(works: str | tuple[str, ...]) -> Sequence[str]:
    if works == "all":
        return list(WORKLOADS)
    return works.split(",") if isinstance(works, str) else works


def main(
    *overrides: str,
    data: str | None = None,
    shared_data: str | None = None,
    text_data: str | None = None,
    works: str | tuple[str, ...] = "chats",
    repeats: int = 3,
    steps: int = 4,
    seq_len: int = 2048,
    peer: tuple[int, int] | None = None,
) -> None:
    """Print the median of `repeats` runs of each trainer, with TRL in its fastest layout.

    Args:
        overrides: Config keys for fsdp-finetune, as key=value.
        data: Short chats, in any supported format. The default is synthetic.
        shared_data: Chats that share one long prompt. The default is synthetic.
        text_data: A text file. The default is synthetic.
        works: The workloads: `all`, or some of chats,shared,text,360M,full.
        repeats: The number of runs of each trainer.
        steps: The number of timed steps, after two warmup steps.
        seq_len: Tokens per step, in every workload except `shared`.
        peer: TRL's layout as ranks,batch_size, which skips the search for the fastest.
    """
    if shared_data:
        shared_prompt_chats = datasets.read_chats(Path(shared_data))
    else:
        shared_prompt_chats = datasets.generate_shared_prompt_chats()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        datasets.write_rows(directory / "chats.jsonl", datasets.load_chats(data))
        datasets.write_rows(directory / "shared.jsonl", shared_prompt_chats)
        datasets.write_rows(directory / "text.jsonl", datasets.load_documents(text_data))
        runner = TrialRunner(directory, steps, overrides)
        print(f"{'work':8}{'trainer':24}tokens/step  tokens/s  peak GiB  first step", flush=True)
        for name in _parse_workload_names(works):
            workload = WORKLOADS[name]
            if name != "shared":
                workload = replace(workload, tokens_per_step=seq_len, finetune_seq_len=seq_len)
            if name == "text":
                workload = replace(workload, trl_seq_len=seq_len)
            _compare_trainers(runner, name, workload, repeats, TrlLayout(*peer) if peer else None)


if __name__ == "__main__":
    fire.Fire(main)
