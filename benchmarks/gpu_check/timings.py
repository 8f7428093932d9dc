"""The stages that time fsdp-finetune's training and generation."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.measurement import (
    Reporter,
    get_peak_gib,
    measure_throughput,
    profile_step,
    read_clock,
)
from benchmarks.harness import case_runner
from benchmarks.harness.cases import GenerationCase, TrainingCase
from benchmarks.harness.fallbacks import format_fallbacks, record_fallbacks
from benchmarks.harness.trial import measure_seconds, read_planned_gib
from finetune.engine.generation import GenerationEngine
from finetune.training.trainer import Trainer
from model.formats.json_file import Json

# A step with this many tokens takes so long that only the first one runs.
_SINGLE_STEP_TOKENS = 2**18


def time_training(
    case: TrainingCase, directory: Path, seconds: float, start_time: float, report: Reporter
) -> None:
    """Report the throughput over `seconds`, and a profile. The process began at `start_time`."""

    def drive_steps(trainer: Trainer, run_step: Callable[[], Json]) -> None:
        loaded_time = read_clock()
        lines = [run_step()]
        first_step_time = read_clock()

        def count_step_tokens() -> int:
            lines.append(run_step())
            return lines[-1]["tokens"]

        is_single_step = lines[0]["tokens"] >= _SINGLE_STEP_TOKENS or not seconds
        throughput = lines[0]["tokens"] / (first_step_time - loaded_time)
        if not is_single_step:
            measure_throughput(count_step_tokens, seconds / 2, 2)  # This captures other buckets.
            throughput = measure_throughput(count_step_tokens, seconds, 4)
        allocated_gib, reserved_gib = get_peak_gib()
        planned_gib = read_planned_gib(trainer.run_dir.logs_directory / "train.log")
        report(
            {
                "tokens_per_second": throughput,
                "passed": not fallbacks and lines[-1]["grad_norm"] > 0,
                "summary": f"{throughput:,.0f} tokens/s in steps of {lines[-1]['tokens']:,}; "
                f"first step after {first_step_time - start_time:.0f} s "
                f"({loaded_time - start_time:.0f} to load); {allocated_gib:.1f} GiB allocated, "
                f"{reserved_gib:.1f} reserved, {planned_gib:.1f} planned "
                f"({planned_gib / reserved_gib - 1:+.0%}); loss {lines[-1]['loss']:.2f}, "
                f"grad_norm {lines[-1]['grad_norm']:.2g}; compile={trainer.args.compile}, "
                f"checkpoint={trainer.args.checkpoint}; {format_fallbacks(fallbacks)}",
            }
        )
        if not is_single_step:
            report(profile_step(run_step))

    with record_fallbacks() as fallbacks:
        case_runner.run_training_case(case, directory, drive_steps)


def time_generation(
    case: GenerationCase, directory: Path, compiles: bool, report: Reporter
) -> None:
    """Time an engine's second call, prefill included: by default, and compiled if `compiles`."""
    model = case_runner.build_generation_model(case, directory)
    requests = case_runner.list_requests(case)
    for compile_setting in ("auto", True) if compiles else ("auto",):
        engine = GenerationEngine(model, compile=compile_setting)
        with record_fallbacks() as fallbacks:
            first_seconds = measure_seconds(partial(engine.generate, requests))
            seconds = measure_seconds(partial(engine.generate, requests))
        throughput = case.prompt_count * case.new_tokens / seconds
        report(
            {
                "passed": not fallbacks,
                "summary": f"compile={compile_setting}: {throughput:,.0f} tokens/s for "
                f"{case.prompt_count} × {case.new_tokens} tokens; the first call took "
                f"{first_seconds:.1f} s; {get_peak_gib()[1]:.1f} GiB reserved; "
                f"{format_fallbacks(fallbacks)}",
            }
        )
        report(profile_step(case_runner.start_decoding(engine, case)))
