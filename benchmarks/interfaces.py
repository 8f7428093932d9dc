"""Times every command and Python call: `python -m benchmarks.interfaces [SIZE ...]`.

Each is compared with a baseline: the same work in PEFT, or a lower bound such as importing torch.
"""

import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import fire

import finetune
from benchmarks.baselines.peft_inference import PeftBaseline
from benchmarks.harness.datasets import load_chats, write_rows
from benchmarks.harness.trial import (
    REPOSITORY,
    SMOLLM2_135M,
    SMOLLM2_360M,
    TRAIN_METRICS_FILE,
    extend_train_metrics,
    measure_seconds,
    write_config,
)
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory
from finetune.inference.model import Model
from model.formats.json_file import Json

# Each size is a model, and a multiplier for the LoRA rank and the size of every input.
SIZES = {"small": (SMOLLM2_135M, 1), "large": (SMOLLM2_360M, 3), "tenfold": (SMOLLM2_135M, 10)}
_COUNTING_PROMPT = "Count on to 900: 1, 2, 3, 4, 5, 6,"
_TOKENIZE_SCRIPT = (
    "import sys, torch, tokenizers; "
    "tokenizers.Tokenizer.from_file(sys.argv[1]).encode_batch_fast(list(open(sys.argv[2])))"
)


class Timing(NamedTuple):
    """The duration of one command or call, and that of its baseline."""

    name: str
    seconds: float
    baseline_name: str
    baseline_seconds: float


def _time_process(*arguments: object, expect_failure: bool = False, stdin: str = "") -> float:
    """Run a command, and return its seconds. Raises SystemExit on an unexpected exit status."""
    command = list(map(str, arguments))

    def run_command() -> None:
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, cwd=REPOSITORY
        )
        if bool(result.returncode) != expect_failure:
            raise SystemExit(
                f"{shlex.join(command)} exited with status {result.returncode}:\n"
                f"{result.stderr[-2000:]}"
            )

    return measure_seconds(run_command)


_time_python = partial(_time_process, sys.executable)
_time_finetune = partial(_time_python, "-m", "finetune")


class InterfaceBenchmark:
    """Times the commands and calls at one size, with its inputs and outputs in `directory`."""

    def __init__(self, directory: Path, model_name: str, scale: int, chats: list[Json]) -> None:
        self._directory = directory
        self._scale = scale
        self._run_dir = directory / "run"
        self._max_tokens = 24 * scale
        self._train_path = write_rows(directory / "train.jsonl", islice(cycle(chats), 5000 * scale))
        eval_stride = len(chats) // (10 * scale)
        self._eval_path = write_rows(directory / "eval.jsonl", chats[::eval_stride])
        self._prompt_path = self._write_lines("prompt.txt", [_COUNTING_PROMPT])
        self._config_path = write_config(
            {
                "model_id_or_path": model_name,
                "run_dir": self._run_dir,
                "lora": {"rank": 8 * scale},
                "data": {"instruct_data": self._train_path, "too_long": "skip"},
                "seq_len": 256,
                "max_steps": 2 * scale,
                "compile": False,
            }
        )
        self._python_startup_seconds = _time_python("-c", "")
        self._torch_import_seconds = _time_python("-c", "import torch")

    def measure_all(self) -> Iterator[Timing]:
        """Yield every timing. The training commands come first, because the rest use their run."""
        yield from self._measure_training_commands()
        model = finetune.load(self._run_dir)
        dtype_name = str(model.dtype).removeprefix("torch.")
        yield from self._measure_inference_commands(dtype_name)
        yield from self._measure_exports_and_reports()
        yield from self._measure_python_calls(model, dtype_name)

    @property
    def _checkpoint(self) -> Path:
        return (self._run_dir / "checkpoints/latest").resolve()

    def _write_lines(self, file_name: str, lines: list[str]) -> Path:
        path = self._directory / file_name
        path.write_text("\n".join(lines))
        return path

    def _compare_with_startup(self, name: str, seconds: float) -> Timing:
        return Timing(name, seconds, "starting Python", self._python_startup_seconds)

    def _measure_training_commands(self) -> Iterator[Timing]:
        yield self._compare_with_startup("--help", _time_finetune("--help"))
        seconds = _time_finetune("train", self._config_path, "max_steps=many", expect_failure=True)
        yield self._compare_with_startup("a config error", seconds)
        yield self._compare_with_startup("keys", _time_finetune("keys"))
        seconds = _time_finetune("init", self._directory / "new.yaml")
        yield self._compare_with_startup("init", seconds)

        check_seconds = _time_finetune("check", self._config_path)
        train_seconds = _time_finetune("train", self._config_path)
        tokenizer_path = self._checkpoint / "peft/tokenizer.json"
        tokenize_seconds = _time_python("-c", _TOKENIZE_SCRIPT, tokenizer_path, self._train_path)
        yield Timing("check", check_seconds, "importing torch, and tokenizing", tokenize_seconds)
        records = read_metrics(self._run_dir / TRAIN_METRICS_FILE)
        step_seconds = sum(record["tokens"] / record["wps"] for record in records)
        lower_bound = self._torch_import_seconds + step_seconds
        yield Timing("train", train_seconds, "importing torch, and its steps", lower_bound)
        seconds = _time_finetune("train", self._config_path)
        yield Timing("train, when finished", seconds, "importing torch", self._torch_import_seconds)

        # `finetune save` requires a running job, which it detects by the lock.
        with RunDirectory(self._run_dir).acquire_lock():
            yield self._compare_with_startup("save", _time_finetune("save", self._run_dir))
        checkpoint_files = filter(Path.is_file, self._checkpoint.rglob("*"))
        hash_seconds = _time_process("sha256sum", *checkpoint_files)
        seconds = _time_finetune("checkpoints", self._run_dir)
        yield Timing("checkpoints", seconds, "sha256sum", hash_seconds)

    def _measure_inference_commands(self, dtype_name: str) -> Iterator[Timing]:
        peft_flags = [f"--adapter={self._checkpoint / 'peft'}", f"--dtype={dtype_name}"]
        time_peft = partial(_time_python, "-m", "benchmarks.baselines.peft_inference", *peft_flags)
        time_generate = partial(_time_finetune, "generate", self._run_dir, "--raw")

        seconds = time_generate("--prompt", _COUNTING_PROMPT, "--max_tokens", self._max_tokens)
        peft_seconds = time_peft("complete_prompts", self._prompt_path, self._max_tokens)
        yield Timing("generate", seconds, "PEFT", peft_seconds)

        prompts = [f"{index}. {_COUNTING_PROMPT}" for index in range(6 * self._scale)]
        prompts_path = self._write_lines("prompts.txt", prompts)
        seconds = time_generate("--prompts", prompts_path, "--max_tokens", 16)
        peft_seconds = time_peft("complete_prompts", prompts_path, 16)
        yield Timing("generate --prompts", seconds, "PEFT", peft_seconds)

        turns = [f"Write a long story about the number {n}." for n in range(2 * self._scale)]
        turns_path = self._write_lines("turns.txt", turns)
        seconds = _time_finetune("chat", self._run_dir, "--max_tokens", 16, stdin="\n".join(turns))
        yield Timing("chat", seconds, "PEFT", time_peft("run_chat", turns_path, 16))

        eval_override = f"data.eval_instruct_data={self._eval_path}"
        forward_seconds = time_peft("evaluate_chats", self._eval_path)
        seconds = _time_finetune(
            "evaluate",
            self._config_path,
            eval_override,
            "eval_metrics=[]",
            "--source",
            self._run_dir,
        )
        yield Timing("evaluate", seconds, "PEFT", forward_seconds)

        sparsify_flags = ["--method=wanda", "--sparsity=0.5", f"--samples={10 * self._scale}"]
        pruned_directory = self._directory / "pruned"
        seconds = _time_finetune(
            "sparsify", self._config_path, pruned_directory, eval_override, *sparsify_flags
        )
        yield Timing("sparsify, Wanda", seconds, "one forward pass in PEFT", forward_seconds)

    def _measure_exports_and_reports(self) -> Iterator[Timing]:
        probed_run_dir = self._directory / "probed"
        _time_finetune(
            "train",
            self._config_path,
            f"run_dir={probed_run_dir}",
            f"max_steps={self._scale}",
            "learning_dynamics.enable=true",
            "learning_dynamics.eval_samples=4",
            "learning_dynamics.layers=[0,-1]",
        )
        for format_name in ("peft", "hf", "mistral", "mistral-lora", "gguf-lora", "pico"):
            source = probed_run_dir if format_name == "pico" else self._run_dir
            output_directory = self._directory / format_name
            seconds = _time_finetune("export", source, output_directory, "--format", format_name)
            copy_script = 'cp -r "$0" "$0.copy" && sync -f "$0"'
            copy_seconds = _time_process("sh", "-c", copy_script, output_directory)
            lower_bound = self._torch_import_seconds + copy_seconds
            baseline_name = "importing torch, and copying the output"
            yield Timing(f"export, {format_name}", seconds, baseline_name, lower_bound)

        extend_train_metrics(self._run_dir, 2000 * self._scale)
        yield self._compare_with_startup("report", _time_finetune("report", self._run_dir))

        cat_seconds = _time_process("cat", *probed_run_dir.glob("learning_dynamics/*/metrics.json"))
        seconds = measure_seconds(lambda: finetune.probes(probed_run_dir).table())
        yield Timing("probes().table()", seconds, "cat", cat_seconds)

    def _measure_python_calls(self, model: Model, dtype_name: str) -> Iterator[Timing]:
        load_baseline = partial(PeftBaseline, str(self._checkpoint / "peft"), dtype_name)
        baseline = load_baseline()
        token_ids = list(range(100 * self._scale))
        max_tokens = self._max_tokens
        generate_with_peft = partial(baseline.complete_prompts, str(self._prompt_path), max_tokens)
        calls: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
            "load()": (lambda: finetune.load(self._run_dir), load_baseline),
            "logits()": (
                lambda: model.logits(token_ids),
                lambda: baseline.compute_logits(token_ids),
            ),
            "generate()": (
                lambda: model.generate(_COUNTING_PROMPT, max_tokens=max_tokens, raw=True),
                generate_with_peft,
            ),
            "stream()": (
                lambda: list(model.stream(_COUNTING_PROMPT, max_tokens=max_tokens, raw=True)),
                generate_with_peft,
            ),
        }
        for name, (finetune_call, peft_call) in calls.items():
            yield Timing(name, measure_seconds(finetune_call), "PEFT", measure_seconds(peft_call))


def main(*sizes: str, data: str | None = None) -> None:
    """Print Markdown rows of seconds, with the baseline's seconds in parentheses.

    Args:
        sizes: Some of small, large and tenfold. The default is all three.
        data: Chats in any supported format. The default is synthetic.
    """
    chats = list(load_chats(data))
    table: dict[tuple[str, str], list[str]] = defaultdict(list)
    for size in sizes or SIZES:
        model_name, scale = SIZES[size]
        with tempfile.TemporaryDirectory() as directory:
            benchmark = InterfaceBenchmark(Path(directory), model_name, scale, chats)
            for timing in benchmark.measure_all():
                cell = f"{timing.seconds:.2f} ({timing.baseline_seconds:.2f})"
                table[timing.name, timing.baseline_name].append(cell)
                print(size, timing.name, cell, file=sys.stderr, flush=True)
    for (name, baseline_name), cells in table.items():
        print(f"| {' | '.join([name, *cells, baseline_name])} |")


if __name__ == "__main__":
    fire.Fire(main)
