"""Measures the cost of one feature: `python -m benchmarks.features NAME [--data CHATS]`."""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import distribution
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fire
import torch
from huggingface_hub.constants import HF_HOME

import finetune
from benchmarks.harness.datasets import load_chats, write_rows
from benchmarks.harness.trial import (
    BASELINE_ENVIRONMENT,
    REPOSITORY,
    SMOLLM2_135M,
    SMOLLM2_360M,
    WARMUP_STEPS,
    Trial,
    build_train_command,
    build_trl_command,
    extend_train_metrics,
    measure_finetune,
    measure_seconds,
    measure_steps,
    run_to_completion,
    write_config,
)
from finetune.checkpointing.checkpointer import Checkpointer
from finetune.core import hardware
from finetune.data.messages import read_chat
from finetune.data.tokenization import load_tokenizer
from finetune.engine.optimizer import Optimizer
from finetune.engine.source_lookup import open_source
from finetune.monitoring.probe.capture import Probe
from finetune.training.trainer import Trainer

_FINETUNE_COMMAND = [sys.executable, "-m", "finetune"]


@contextmanager
def _record_durations(owner: object, function: Callable[..., Any]) -> Iterator[list[float]]:
    """Patch `function` on its class or module `owner`, and yield the seconds of each call."""
    durations: list[float] = []

    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        result = function(*args, **kwargs)
        durations.append(time.perf_counter() - start_time)
        return result

    with patch.object(owner, function.__name__, call_and_record):
        yield durations


def _train_in_process(config: dict[str, Any]) -> float:
    """Train in this process with the output on stderr, and return the median seconds per step."""
    with (
        redirect_stdout(sys.stderr),
        _record_durations(Trainer, Trainer.train_step) as step_durations,
    ):
        finetune.train(config)
    return statistics.median(step_durations)


class FeatureBenchmarks:
    """The benchmarks, which share a temporary directory and one file of chats."""

    def __init__(self, data_path: str | None) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._directory = Path(self._temporary_directory.name)
        self._chats = list(load_chats(data_path))
        self._chats_path = write_rows(self._directory / "chats.jsonl", self._chats)
        self._log_path = self._directory / "log"

    def _prepare_run(self, run_name: str = "run", **overrides: Any) -> dict[str, Any]:
        """Delete any earlier run named `run_name`, and return the config of a new one."""
        run_dir = self._directory / run_name
        shutil.rmtree(run_dir, ignore_errors=True)
        config = {
            "model_id_or_path": SMOLLM2_135M,
            "run_dir": run_dir,
            "seq_len": 2048,
            "data": {"instruct_data": self._chats_path, "too_long": "skip"},
            "compile": False,
        }
        return config | overrides

    def measure_saving(self) -> None:
        """Print how long a checkpoint save blocks training, and how long it takes in total."""
        for use_lora in (True, False):
            config = self._prepare_run(max_steps=9, ckpt_freq=3, lora={"enable": use_lora})
            with (
                _record_durations(Checkpointer, Checkpointer.save) as blocking_durations,
                _record_durations(Checkpointer, Checkpointer._write_checkpoint) as write_durations,
            ):
                step_seconds = _train_in_process(config)
            blocking_seconds = statistics.median(blocking_durations)
            # No training step overlaps the last save, so it takes as long as a synchronous one.
            synchronous_seconds = blocking_durations[-1] + write_durations[-1]
            print(
                f"lora={use_lora}: training is blocked for {blocking_seconds:.3f} s, which is "
                f"{blocking_seconds / step_seconds:.1%} of a step and "
                f"{blocking_seconds / synchronous_seconds:.1%} of a synchronous save "
                f"({synchronous_seconds:.2f} s)"
            )

    def measure_probe(self) -> None:
        """Print the duration of a probe of one step's samples, in steps, and its extra memory."""
        baseline_peak = 0.0
        for overrides in ({"enable": False}, {"metrics": False}, {"metrics": True}):
            probe_config = {"enable": True, "eval_samples": 0, "freq": 4} | overrides
            config = self._prepare_run(max_steps=4, no_ckpt=True, learning_dynamics=probe_config)
            with _record_durations(Probe, Probe.record) as probe_durations:
                step_seconds = _train_in_process(config)
            peak = hardware.get_peak_memory(torch.device(hardware.choose_device("auto")))
            if not probe_config["enable"]:
                baseline_peak = peak
                continue
            print(
                f"{overrides}: {probe_durations[-1] / step_seconds:.1f} steps, "
                f"{peak / baseline_peak - 1:+.0%} peak memory"
            )

    def measure_report(self, steps: int = 100_000) -> None:
        """Print the duration of `finetune report` and its file size, for a run of `steps` steps."""
        config = self._prepare_run(max_steps=3, seq_len=512, no_ckpt=True)
        with redirect_stdout(sys.stderr):
            run_dir = finetune.train(config).run_dir
        extend_train_metrics(run_dir, steps)
        usage = run_to_completion([*_FINETUNE_COMMAND, "report", str(run_dir)], self._log_path)
        megabytes = (run_dir / "report.html").stat().st_size / 1e6
        print(f"{steps:,} steps: {usage.seconds:.1f} s, {megabytes:.1f} MB")

    def measure_masks(self) -> None:
        """Print the overhead of sparsity masks in a step of full fine-tuning."""
        config = self._prepare_run(max_steps=4, no_ckpt=True, lora={"enable": False})
        pruned_directory = self._directory / "pruned"
        command = [*_FINETUNE_COMMAND, "sparsify", str(write_config(config)), str(pruned_directory)]
        command += ["--method=magnitude", "--sparsity=0.5", "eval_max_samples=1"]
        run_to_completion(command, self._log_path)
        with _record_durations(Optimizer, Optimizer.mask_gradients) as mask_durations:
            step_seconds = _train_in_process(config | {"model_id_or_path": pruned_directory})
        mask_seconds = statistics.median(mask_durations)
        overhead = mask_seconds / (step_seconds - mask_seconds)
        print(f"masks take {mask_seconds:.3f} s of a {step_seconds:.2f} s step: {overhead:+.1%}")

    def measure_distillation(self, steps: int = 2) -> None:
        """Compare the speed and memory of distillation with a plain transformers implementation."""
        overrides: dict[str, Any] = {
            "lora": {"enable": False},
            "knowledge_distillation": {"teacher_name_or_path": SMOLLM2_135M, "hardness_kldiv": 1},
        }
        finetune_trial = measure_finetune(self._prepare_run(**overrides), steps)
        baseline_config = self._prepare_run("baseline", **overrides)
        command = [sys.executable, "-m", "benchmarks.baselines.transformers_distillation"]
        command.append(str(write_config(baseline_config)))
        baseline_trial = measure_steps(
            command, baseline_config["run_dir"], steps, 1, BASELINE_ENVIRONMENT
        )
        for label, trial in (("transformers", baseline_trial), ("fsdp-finetune", finetune_trial)):
            print(f"{label}: {trial.tokens_per_second:.0f} tokens/s, {trial.peak_gib:.2f} GiB")

    def measure_quantization(self, steps: int = 3, model: str = SMOLLM2_360M) -> None:
        """Compare int8 with bfloat16, in a run that is long enough for `compile: auto`."""
        for quantize in ("none", "int8"):
            config = self._prepare_run(
                model_id_or_path=model, dtype="bfloat16", quantize=quantize, compile="auto"
            )
            trial = measure_finetune(config, steps)
            print(f"{quantize}: {trial.tokens_per_second:.1f} tokens/s, {trial.peak_gib:.2f} GiB")

    def measure_merging(self, model: str = SMOLLM2_360M) -> None:
        """Compare `export --format hf` with PEFT's load, merge and save, excluding imports."""
        import peft
        from transformers import AutoModelForCausalLM

        from finetune.conversion.export import export_model

        config = self._prepare_run(model_id_or_path=model, max_steps=1, seq_len=256)
        with redirect_stdout(sys.stderr):
            checkpoint = finetune.train(config).checkpoint
        assert checkpoint

        def merge_with_finetune() -> None:
            source = open_source(str(checkpoint))
            export_model(source, self._directory / "merged_by_finetune", "hf", "bfloat16")

        def merge_with_peft() -> None:
            base_model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
            peft_model = peft.PeftModel.from_pretrained(base_model, checkpoint / "peft")
            peft_model.merge_and_unload().save_pretrained(self._directory / "merged_by_peft")

        finetune_seconds = measure_seconds(merge_with_finetune)
        peft_seconds = measure_seconds(merge_with_peft)
        print(f"fsdp-finetune {finetune_seconds:.1f} s, PEFT {peft_seconds:.1f} s")

        import_command = [sys.executable, "-c", f"import {export_model.__module__}"]
        import_usage = run_to_completion(import_command, self._log_path)
        output_directory = self._directory / "merged_by_command"
        export_command = [*_FINETUNE_COMMAND, "export", str(checkpoint), str(output_directory)]
        export_command += ["--format=hf", "--dtype=bfloat16"]
        export_usage = run_to_completion(export_command, self._log_path)
        extra_gib = export_usage.peak_gib - import_usage.peak_gib
        print(f"finetune export: {export_usage.seconds:.1f} s, {extra_gib:.2f} GiB above imports")

    def measure_experts(self, steps: int = 3) -> None:
        """Compare LoRA on a random Qwen3 mixture-of-experts model with TRL + PEFT."""
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        hf_config = AutoConfig.for_model(
            "qwen3_moe",
            vocab_size=49152,
            hidden_size=512,
            num_hidden_layers=4,
            moe_intermediate_size=256,
            num_attention_heads=8,
            num_experts=32,
            num_experts_per_tok=4,
        )
        # The TRL baseline puts LoRA on the experts if the directory's name contains "moe".
        model_directory = self._directory / "moe"
        AutoModelForCausalLM.from_config(hf_config).save_pretrained(model_directory)
        AutoTokenizer.from_pretrained(SMOLLM2_135M).save_pretrained(model_directory)
        trial = measure_finetune(self._prepare_run(model_id_or_path=model_directory), steps)
        trl_run_dir = self._directory / "trl"
        command = build_trl_command(
            model_directory,
            self._chats_path,
            trl_run_dir,
            seq_len=512,
            batch_size=1,
            accumulation_steps=4,
        )
        trl_trial = measure_steps(command, trl_run_dir, steps, WARMUP_STEPS, BASELINE_ENVIRONMENT)
        print(
            f"fsdp-finetune {trial.tokens_per_second:.0f} tokens/s, "
            f"TRL {trl_trial.tokens_per_second:.0f}"
        )

    def measure_data_preparation(self, rows: int = 1_000_000) -> None:
        """Time the tokenization and packing of `rows` chats, and compare with TRL on a tenth."""
        environment = {
            "XDG_CACHE_HOME": str(self._directory / "cache"),
            "HF_HOME": HF_HOME,
            # An install without transformers gets tokenizers 1, which TRL cannot use.
            "PYTHONPATH": f"{REPOSITORY}:{Path(sys.prefix, 'tokenizers_1')}",
        }

        def write_chats(row_count: int) -> Path:
            path = self._directory / f"{row_count}.jsonl"
            return write_rows(path, islice(cycle(self._chats), row_count))

        def measure_startup(data_path: Path) -> Trial:
            data = {"instruct_data": data_path, "too_long": "skip"}
            config = self._prepare_run(data=data, seq_len=512, no_ckpt=True)
            command = build_train_command(write_config(config))
            return measure_steps(command, config["run_dir"], 1, 1, environment)

        # A run on 20 chats with a warm cache gives the startup time that does not depend on data.
        minimal_path = write_chats(20)
        measure_startup(minimal_path)
        fixed_seconds = measure_startup(minimal_path).seconds_to_first_step
        data_paths = {}
        for row_count in (rows // 10, rows):
            data_paths[row_count] = write_chats(row_count)
            cold_trial = measure_startup(data_paths[row_count])
            warm_trial = measure_startup(data_paths[row_count])
            print(
                f"{row_count:,} chats: {cold_trial.seconds_to_first_step - fixed_seconds:.1f} s, "
                f"{cold_trial.peak_gib:.2f} GiB; "
                f"warm cache {warm_trial.seconds_to_first_step - fixed_seconds:+.1f} s",
                flush=True,
            )
        trl_command = build_trl_command(
            SMOLLM2_135M,
            data_paths[rows // 10],
            self._directory / "trl",
            seq_len=512,
            batch_size=1,
            accumulation_steps=1,
        )
        run_to_completion([*trl_command, "--prepare_only"], self._log_path)
        print(f"TRL, {rows // 10:,} chats: {self._log_path.read_text().split()[-1]} s")

    def measure_turn_scaling(self, repeats: int = 5) -> None:
        """Print the CPU time of tokenizing one chat, for 20, 200 and 2,000 messages."""
        directory = open_source(SMOLLM2_135M).tokenizer_directory
        qwen3_file = Path(str(distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")))
        messages = [message for chat in self._chats for message in chat["messages"][-2:]]
        for name, template in (("ChatML", None), ("Qwen3", qwen3_file.read_text())):
            for message_count in (20, 200, 2000):
                chat = read_chat(list(islice(cycle(messages), message_count)))
                durations = []
                for _ in range(repeats):
                    tokenizer = load_tokenizer(directory, template)  # Its caches are empty.
                    start_time = time.process_time()
                    samples = tokenizer.encode_chat(chat)
                    durations.append(time.process_time() - start_time)
                token_count = sum(len(tokens) for tokens, _ in samples)
                print(
                    f"{name}, {message_count:,} messages: {1000 * min(durations):.1f} ms "
                    f"for {token_count:,} tokens in {len(samples):,} samples"
                )


def build_commands(*, data: str | None = None) -> dict[str, Callable[..., None]]:
    """Return the benchmarks by their command names.

    Args:
        data: Chats in any supported format. The default is synthetic.
    """
    benchmarks = FeatureBenchmarks(data)
    return {
        "saving": benchmarks.measure_saving,
        "probe": benchmarks.measure_probe,
        "report": benchmarks.measure_report,
        "masks": benchmarks.measure_masks,
        "distillation": benchmarks.measure_distillation,
        "quantising": benchmarks.measure_quantization,
        "merging": benchmarks.measure_merging,
        "experts": benchmarks.measure_experts,
        "preparing": benchmarks.measure_data_preparation,
        "turns": benchmarks.measure_turn_scaling,
    }


if __name__ == "__main__":
    fire.Fire(build_commands)
