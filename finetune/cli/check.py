"""Implements `finetune check`, which reports what a config would train without loading weights."""

import json
import math
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import rich.console
import torch
from rich.text import Text

from finetune.checkpointing.resume import ResumeError, find_checkpoint_read_only
from finetune.core import hardware
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.escaping import escape_control_characters
from finetune.core.run_directory import RunDirectory
from finetune.data.file_selection import is_dump
from finetune.data.findings import DataFindings
from finetune.data.samples import Sample
from finetune.training import summary
from finetune.training.memory_plan import MemoryPlan, plan_memory
from finetune.training.preflight import RunInputs, build_trainer_state, read_dataset, read_inputs
from finetune.training.python_inputs import PythonInputs
from finetune.training.starting_point import open_starting_point
from model.formats.json_file import Json

_ASSUMED_RANKS_PER_NODE = 8
# A long span of text is truncated to _DISPLAYED_CHARACTERS, unless that would omit no more than
# _TRUNCATION_MARGIN characters.
_DISPLAYED_CHARACTERS = 600
_TRUNCATION_MARGIN = 100
_HISTOGRAM_WIDTH = 30


class ConfigCheck:
    """The result of the preflight for `world_size` ranks. Data errors are collected, not raised.

    Attributes:
        data_errors: The messages of the errors for which training would reject the data.
        resume_error: Why training would not resume the checkpoint in `run_dir`, or None.
        plan: The run's inputs and memory plan, or None if a data source has no samples.
    """

    def __init__(self, args: TrainArgs, world_size: int) -> None:
        run_dir = RunDirectory(Path(args.run_dir).expanduser().resolve())
        self.resume_error: str | None = None
        try:
            self._run_preflight(args, world_size, find_checkpoint_read_only(run_dir, args))
        except ResumeError as error:
            self.resume_error = str(error)
            self._run_preflight(args, world_size, None)

    def _run_preflight(self, args: TrainArgs, world_size: int, checkpoint: Path | None) -> None:
        """Run the stages of `run_preflight`, continuing after data errors so that all are shown."""
        starting_point = open_starting_point(args, checkpoint, pin=False)
        if checkpoint and starting_point.stored_state:
            PythonInputs().validate_resume(args, starting_point.stored_state, checkpoint)
        self.tokenizer = starting_point.tokenizer
        self.dataset = read_dataset(starting_point, world_size)
        self.data_errors = self.dataset.list_errors()
        self.plan: tuple[RunInputs, MemoryPlan] | None = None
        source_count = len(self.dataset.source_sampling)
        nonempty_source_count = len(np.unique(self.dataset.train.index["source"]))
        if source_count > 0 and nonempty_source_count == source_count:
            inputs = read_inputs(starting_point, self.dataset)
            if checkpoint and starting_point.base.has_local_weights():
                build_trainer_state(inputs, world_size)  # Called for its resume validation.
            self.plan = (inputs, _plan_device_memory(inputs, world_size))

    def raise_on_errors(self) -> None:
        """Raise `UserError` if the data is invalid or the run would exceed the device's memory."""
        if self.data_errors:
            raise UserError(f"Training would reject this data. First error: {self.data_errors[0]}")
        if self.plan:
            _, memory_plan = self.plan
            memory_plan.validate_device_memory()

    def write_dump(self, path: Path) -> None:
        """Write one JSON line per training sample. Only an earlier dump can be overwritten."""
        if path.exists() and any(path.samefile(file.path) for file in self.dataset.train.files):
            raise UserError(f"--dump {path} would overwrite the data. Choose another file.")
        if path.is_file() and path.stat().st_size and not is_dump(path):
            raise UserError(
                f"--dump {path} would overwrite a file that is not an earlier dump. "
                "Choose another file."
            )
        with path.open("w", encoding="utf-8") as file:
            for sample in self.dataset.train:
                record = {
                    "source": str(sample.file),
                    "row": sample.row,
                    "line": sample.line,
                    "tokens": sample.tokens.tolist(),
                    "mask": sample.mask.tolist(),
                }
                file.write(json.dumps(record) + "\n")

    def print_json(self) -> None:
        """Print the result as one JSON object."""
        dataset = self.dataset
        issues: list[Json] = [
            {
                "file": str(issue.file),
                "cause": issue.cause,
                "action": issue.action,
                "rows": [row_issue.row for row_issue in issue.row_issues],
                "lines": [row_issue.line for row_issue in issue.row_issues],
            }
            for issue in dataset.issues
        ]
        if not any(issue["action"] == "error" for issue in issues):
            issues += [{"cause": error, "action": "error"} for error in self.data_errors]
        result: Json = {
            "samples": len(dataset.train),
            "tokens": int(dataset.train.lengths.sum()),
            "target_tokens": int(dataset.train.index["targets"].sum()),
            "steps": 0,
            "seq_len": dataset.seq_len,
            "eval_samples": len(dataset.eval),
            **DataFindings(dataset).to_json(),
            "problems": issues,
            "resume_error": self.resume_error,
        }
        if self.plan:
            inputs, memory_plan = self.plan
            result |= {
                "steps": inputs.schedule.total_steps,
                "epochs": inputs.schedule.epochs,
                "pruned_layers": len(inputs.pruned_layers),
                **memory_plan.to_json(),
            }
        print(json.dumps(result))

    def print_text(self, sample_count: int) -> None:
        """Print up to `sample_count` evenly spaced training samples, then the summary table."""
        console = rich.console.Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        samples = self.dataset.train
        sample_count = min(max(sample_count, 0), len(samples))
        for index in np.unique(np.linspace(0, len(samples) - 1, sample_count, dtype=int)):
            sample = samples[index]
            origin = escape_control_characters(sample.origin)
            console.print(f"── {origin}; trained tokens are in ⟦ ⟧", style="bold")
            console.print(self._highlight_targets(sample), end="\n\n")
        console.print(summary.format_table(self._build_table_rows()))

    def _build_table_rows(self) -> list[tuple[str, str]]:
        rows = (
            summary.describe_plan(*self.plan)
            if self.plan
            else DataFindings(self.dataset).describe()
        )
        rows += _format_length_histogram(self.dataset.train.lengths)
        if self.resume_error:
            rows.append(("resume", f"training would refuse this run_dir: {self.resume_error}"))
        row_errors = [
            issue.format_message(max_rows=200)
            for issue in self.dataset.issues
            if issue.action == "error"
        ]
        rows += [("error", error) for error in row_errors or self.data_errors]
        return rows

    def _highlight_targets(self, sample: Sample) -> Text:
        """Decode `sample`, with each span of target tokens in brackets."""
        highlighted = Text()
        start = 0
        for is_target, span in groupby(sample.mask.tolist()):
            end = start + len(list(span))
            text = _truncate_middle(self._decode_with_marks(sample.tokens[start:end].tolist()))
            if is_target:
                highlighted.append(f"⟦{text}⟧", "green")
            else:
                highlighted.append(text, "dim")
            start = end
        return highlighted

    def _decode_with_marks(self, tokens: list[int]) -> str:
        """Decode `tokens` for a terminal, marking text that only spells a control token."""
        control_ids = self.tokenizer.control_token_ids
        spellings = [self.tokenizer.decode([token], True) for token in control_ids]
        # `(?!)` never matches.
        pattern = "|".join(map(re.escape, filter(None, spellings))) or "(?!)"
        texts = []
        for is_control, span in groupby(tokens, control_ids.__contains__):
            text = self.tokenizer.decode(list(span), keep_control_tokens=True)
            if not is_control:
                text = re.sub(pattern, r"«text:\g<0>»", text)
            texts.append(text)
        return escape_control_characters("".join(texts))


def _plan_device_memory(inputs: RunInputs, world_size: int) -> MemoryPlan:
    """Plan for the configured device. Free memory is unlimited if this machine lacks the device."""
    args = inputs.args
    local_world_size = min(world_size, _ASSUMED_RANKS_PER_NODE)
    device = torch.device(hardware.choose_device("auto") if args.device == "auto" else args.device)
    is_unavailable = device.type == "cuda" and not torch.cuda.is_available()
    free_bytes = math.inf if is_unavailable else hardware.get_free_memory(device, local_world_size)
    dtype = hardware.choose_dtype(args.dtype, device, inputs.base.config, args.quantize)
    return plan_memory(inputs, device, (world_size, local_world_size), dtype, free_bytes)


def _truncate_middle(text: str) -> str:
    omitted_count = len(text) - _DISPLAYED_CHARACTERS
    if omitted_count <= _TRUNCATION_MARGIN:
        return text
    half = _DISPLAYED_CHARACTERS // 2
    return f"{text[:half]} […{omitted_count:,} more characters…] {text[-half:]}"


def _format_length_histogram(lengths: np.ndarray) -> list[tuple[str, str]]:
    """Return one table row per non-empty power-of-two bucket of sample lengths."""
    counts = np.bincount(np.ceil(np.log2(lengths)).astype(int)).tolist()
    rows: list[tuple[str, str]] = []
    for exponent, count in enumerate(counts):
        if count:
            bar = "█" * math.ceil(_HISTOGRAM_WIDTH * count / max(counts))
            label = "" if rows else "lengths"
            rows.append((label, f"up to {2**exponent:>7,} tokens {count:>9,} {bar}"))
    return rows
