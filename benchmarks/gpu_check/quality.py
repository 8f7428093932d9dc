"""The stage that pretrains a small model, then fine-tunes it in bfloat16 and with `fp8`."""

from pathlib import Path

import finetune
from benchmarks.gpu_check.measurement import Reporter
from benchmarks.gpu_check.source_text import VOCAB_SIZE, write_byte_rows
from benchmarks.harness.cases import build_hf_config, shrink_hf_config, write_model_directory
from benchmarks.harness.fallbacks import format_fallbacks, record_fallbacks
from finetune.core.metrics_files import read_metrics

_MODEL = build_hf_config("llama", (512, 1536, 6, 4, 2, VOCAB_SIZE))
_MAX_LOSS_INCREASE = 0.01
_ROW_LENGTH = 512
_EVAL_ROW_COUNT = 64


def compare_fp8_loss(directory: Path, tiny: bool, report: Reporter) -> None:
    """Report the eval losses on text that pretraining did not see, before and after LoRA."""

    def write_data(name: str, pattern: str, rows: slice) -> str:
        return write_byte_rows(directory / f"{name}.jsonl", pattern, _ROW_LENGTH, rows)

    hf_config = shrink_hf_config(_MODEL) if tiny else _MODEL
    pretrained = finetune.train(
        {
            "model_id_or_path": str(write_model_directory(directory / "model", hf_config)),
            "run_dir": str(directory / "pretrained"),
            "data.data": write_data("pretraining", "*.py", slice(64 if tiny else None)),
            "random_init": True,
            "lora.enable": False,
            "seq_len": _ROW_LENGTH,
            "batch_size": 1 if tiny else 32,
            "max_steps": 10 if tiny else 500,
            "optim.lr": 1e-3,
            "compile": False,
            "ckpt_freq": 0,
            "log_freq": 50,
        }
    )
    config = {
        "model_id_or_path": str(pretrained.checkpoint),
        "data.data": write_data("train", "asyncio/*.py", slice(-_EVAL_ROW_COUNT)),
        "data.eval_data": write_data("eval", "asyncio/*.py", slice(-_EVAL_ROW_COUNT, None)),
        "seq_len": _ROW_LENGTH,
        "batch_size": 1 if tiny else 8,
        "max_steps": 4 if tiny else 100,
        "optim.lr": 1e-3,
        "no_ckpt": True,
        "log_freq": 50,
    }
    losses = {}
    # The reference is eager, so the comparison also covers the compiled path.
    for quantize, should_compile in (("none", False), ("fp8", not tiny)):
        with record_fallbacks() as fallbacks:
            run_dir = directory / quantize
            finetune.train(config, run_dir=str(run_dir), quantize=quantize, compile=should_compile)
        losses[quantize] = [
            line["eval_loss"] for line in read_metrics(run_dir / "metrics.eval.jsonl")
        ]
    expected, actual = losses["none"], losses["fp8"]
    increase = actual[-1] / expected[-1] - 1
    report(
        {
            "passed": increase <= _MAX_LOSS_INCREASE and not fallbacks,
            "summary": f"eval loss {expected[0]:.4f} to {expected[-1]:.4f} unquantized, and "
            f"{actual[0]:.4f} to {actual[-1]:.4f} with fp8 ({increase:+.2%}); "
            f"{format_fallbacks(fallbacks)}",
        }
    )
