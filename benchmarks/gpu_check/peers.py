"""The stages that time the peers, in a bare training loop and in their fastest batch layout."""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.baselines import lora_models
from benchmarks.gpu_check.measurement import (
    Reporter,
    get_peak_gib,
    measure_throughput,
    profile_step,
)
from benchmarks.harness.cases import IGNORED_LABEL, TrainingCase, write_model_directory
from finetune.core import hardware
from model.formats.json_file import Json

# A longer step only repeats its microbatches, so it is cut to save time.
_MAX_STEP_TOKENS = 9000
_DISTINCT_STEPS = 4


class _Layout(NamedTuple):
    row_tokens: int
    rows_per_microbatch: int


def _list_layouts(case: TrainingCase) -> list[_Layout]:
    if case.sample_kind == "chats":
        # Masked attention costs the square of the row's length, and short rows need padding.
        return [_Layout(case.seq_len, 1), _Layout(max(case.seq_len // 4, 512), 4)]
    row_count = min(case.batch_size, _MAX_STEP_TOKENS // case.seq_len)
    return [_Layout(case.seq_len, row_count), _Layout(case.seq_len, row_count // 2)]


def _pack_rows(case: TrainingCase, row_tokens: int) -> list[list[Json]]:
    """Pack the samples by first-fit decreasing, and return the rows in an interleaved order."""
    rows: list[list[Json]] = []
    free_counts: list[int] = []
    for sample in sorted(case.generate_rows(), key=lambda sample: -len(sample["input_ids"])):
        length = len(sample["input_ids"])
        index = next((index for index, free in enumerate(free_counts) if free >= length), len(rows))
        if index == len(rows):
            rows.append([])
            free_counts.append(row_tokens)
        rows[index].append(sample)
        free_counts[index] -= length
    return [row for offset in range(8) for row in rows[offset::8]]


def _collate_rows(rows: tuple[list[Json], ...], peer: str, device: str) -> dict[str, Tensor]:
    """Pad `rows` to one length. Positions, which restart in each sample, give the boundaries."""
    shape = (len(rows), max(sum(len(sample["input_ids"]) for sample in row) for row in rows))
    batch = {key: torch.zeros(shape, dtype=torch.int64) for key in ("input_ids", "position_ids")}
    batch["labels"] = torch.full(shape, IGNORED_LABEL)
    for index, row in enumerate(rows):
        start = 0
        for sample in row:
            token_ids = sample["input_ids"]
            end = start + len(token_ids)
            batch["input_ids"][index, start:end] = torch.tensor(token_ids)
            batch["position_ids"][index, start:] = torch.arange(shape[1] - start)
            labels = (sample.get("labels") or token_ids)[1:]
            batch["labels"][index, start + 1 : end] = torch.tensor(labels)
            start = end
    if max(map(len, rows)) == 1:
        del batch["position_ids"]  # Causal attention then needs no mask.
    elif peer == "unsloth":
        # Its padding-free mode takes one row, with the lengths of its samples.
        batch = {key: tensor.view(1, -1) for key, tensor in batch.items()}
        starts = (batch["position_ids"][0] == 0).nonzero()[:, 0]
        end_offset = torch.tensor([shape[0] * shape[1]])
        batch["packed_seq_lengths"] = starts.diff(append=end_offset).int()
    return {key: tensor.to(device) for key, tensor in batch.items()}


def _cycle_steps(
    case: TrainingCase, layout: _Layout, peer: str, device: str
) -> Iterator[tuple[list[dict[str, Tensor]], int]]:
    """Return each step's microbatches, which are already on the device, and its token count."""
    rows_per_step = min(case.seq_len * case.batch_size, _MAX_STEP_TOKENS) // layout.row_tokens
    steps = []
    for rows in islice(
        batched(_pack_rows(case, layout.row_tokens), rows_per_step), _DISTINCT_STEPS
    ):
        parts = batched(rows, layout.rows_per_microbatch)
        token_count = sum(len(sample["input_ids"]) for row in rows for sample in row)
        steps.append(([_collate_rows(part, peer, device) for part in parts], token_count))
    return cycle(steps)


def time_peer(
    peer: str, case: TrainingCase, directory: Path, seconds: float, report: Reporter
) -> None:
    """Report the best throughput of `peer`, recomputing activations only if nothing else fits."""
    device = hardware.choose_device("auto")
    model_directory = write_model_directory(directory / "model", case.hf_config)
    model: Any = lora_models.BUILDERS[peer](model_directory, case.seq_len, device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    gradient_norms = []

    def create_step_function(layout: _Layout) -> Callable[[], int]:
        steps = _cycle_steps(case, layout, peer, device)

        def run_step() -> int:
            microbatches, token_count = next(steps)
            for microbatch in microbatches:
                with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                    loss = model(**microbatch, use_cache=False).loss
                (loss / len(microbatches)).backward()
            gradient_norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0))
            optimizer.step()
            optimizer.zero_grad()
            return token_count

        return run_step

    throughputs: dict[_Layout, float] = {}
    for recomputes in (False, True):
        if recomputes:
            lora_models.enable_recomputation(model, peer)
        for layout in _list_layouts(case):
            with suppress(torch.OutOfMemoryError):
                run_step = create_step_function(layout)
                # Short steps differ in shape, and each shape may compile kernels.
                measure_throughput(run_step, 0, _DISTINCT_STEPS if case.batch_size == 1 else 1)
                throughputs[layout] = measure_throughput(run_step, seconds / 2, 2)
            optimizer.zero_grad()
            gc.collect()
        if throughputs:
            break
    else:
        raise SystemExit(f"{peer} runs out of memory in every layout.")
    best = max(throughputs, key=throughputs.__getitem__)
    report(
        {
            "tokens_per_second": throughputs[best],
            "passed": gradient_norms[-1].item() > 0,
            "summary": f"{throughputs[best]:,.0f} tokens/s with {best.rows_per_microbatch} rows "
            f"of {best.row_tokens}; {get_peak_gib()[1]:.1f} GiB reserved; "
            f"{sum(parameter.numel() for parameter in parameters):,} trainable weights; "
            f"grad_norm {gradient_norms[-1].item():.2g}; checkpoint={recomputes}",
        }
    )
    report(profile_step(create_step_function(best)))
