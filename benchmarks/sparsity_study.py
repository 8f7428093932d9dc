"""Fine-tunes a model, prunes it, and compares three losses for recovering its accuracy.

Usage: `python -m benchmarks.sparsity_study TRAIN TEST`. The defaults take about an hour on two
CPU cores.
"""

import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import fire

import finetune
from benchmarks.harness.trial import SMOLLM2_135M
from finetune.conversion.pruning.methods import SparsityTarget
from finetune.conversion.pruning.sparsify import sparsify_model
from finetune.core.config.loader import load_config
from finetune.engine.source_lookup import open_source
from finetune.evaluation.standalone import evaluate_source

SPARSITY_TARGETS = {
    "50%": SparsityTarget(0.5),
    "70%": SparsityTarget(0.7),
    "2:4": SparsityTarget(0.5, 4),
}
# The `knowledge_distillation` keys of each recovery loss. None trains without a teacher.
LOSS_WEIGHTS = {
    "CE": None,
    "CE + KL": {"hardness_kldiv": 1, "hardness_squarehead": 0},
    "CE + SquareHead": {"hardness_squarehead": 1},
}


def main(
    train: str,
    test: str,
    steps: int = 60,
    eval_samples: int = 200,
    calibration: int = 128,
    model: str = SMOLLM2_135M,
) -> None:
    """Print a Markdown table of eval losses.

    Args:
        train: Chats to train and calibrate on, such as GSM8K's train.jsonl.
        test: Chats to evaluate on.
        steps: The number of steps in each training run, of 1,024 tokens each.
        eval_samples: The number of samples of `test` to evaluate on.
        calibration: The number of samples of `train` that SparseGPT calibrates on.
        model: The dense model to start from.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        dense_run_dir = directory / "dense"
        recovery_run_dir = directory / "recovered"
        config = {
            "model_id_or_path": model,
            "run_dir": dense_run_dir,
            "data": {"instruct_data": train, "eval_instruct_data": test},
            "lora": {"enable": False},
            "optim": {"lr": 2e-4},
            "seq_len": 1024,
            "max_steps": steps,
            "eval_max_samples": eval_samples,
            "eval_metrics": [],
            "eval_freq": 0,
            "num_state_keep": 0,
        }
        args = load_config(config, {})

        def compute_eval_loss(source: Path | str) -> float:
            outcome = evaluate_source(args, str(source))
            assert outcome
            eval_result, _ = outcome
            return eval_result["eval_loss"]

        def train_and_evaluate(**overrides: Any) -> float:
            with redirect_stdout(sys.stderr):
                result = finetune.train(config, no_eval=True, **overrides)
            return compute_eval_loss(result.run_dir)

        initial_loss = compute_eval_loss(model)
        dense_loss = train_and_evaluate()
        print(f"Dense: {initial_loss:.3f} before fine-tuning, and {dense_loss:.3f} after.\n")
        headers = ["sparsity", "one-shot", *LOSS_WEIGHTS]
        _print_table_row(headers)
        _print_table_row(["---"] * len(headers))

        dense_source = open_source(str(dense_run_dir))
        for index, (target_name, target) in enumerate(SPARSITY_TARGETS.items()):
            pruned_directory = directory / f"pruned_{index}"
            sparsify_model(
                args,
                dense_source,
                pruned_directory,
                "sparsegpt",
                target,
                calibration,
                lambda message: None,
            )
            losses = [compute_eval_loss(pruned_directory)]
            for loss_weights in LOSS_WEIGHTS.values():
                distillation = {}
                if loss_weights:
                    distillation = {"teacher_name_or_path": dense_source.name, **loss_weights}
                recovered_loss = train_and_evaluate(
                    model_id_or_path=pruned_directory,
                    run_dir=recovery_run_dir,
                    knowledge_distillation=distillation,
                    # A different seed, so that recovery does not repeat the dense run's samples.
                    seed=1,
                )
                losses.append(recovered_loss)
                shutil.rmtree(recovery_run_dir)
            _print_table_row([target_name, *(f"{loss:.3f}" for loss in losses)])


def _print_table_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
