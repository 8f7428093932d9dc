"""Compares a multiple-choice task with lm-eval: `python -m benchmarks.tasks DATA`.

Requires `pip install lm-eval`.
"""

import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import fire
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedTokenizerFast

from benchmarks.harness.datasets import write_rows
from benchmarks.harness.trial import SMOLLM2_135M
from finetune.core import hardware
from finetune.core.config.loader import load_config
from finetune.core.distributed import DistributedContext
from finetune.data.tokenization import load_tokenizer
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from finetune.engine.scoring import Scorer
from finetune.engine.source_lookup import open_source
from finetune.evaluation.icl_tasks import load_tasks
from model.formats.json_file import Json


def _score_with_finetune(
    questions: list[Json], model: str, dtype: str, device: torch.device
) -> tuple[list[float], float]:
    """Return the log-probability of every choice, and the seconds taken after the model loads."""
    source = open_source(model)
    parallel_model = build_model(
        source.config,
        source.load_weights(),
        DistributedContext(device),
        ParallelConfig(hardware.DTYPES[dtype]),
    )
    tokenizer = load_tokenizer(source.tokenizer_directory)
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        task_config = {
            "label": "task",
            "icl_task_type": "multiple_choice",
            "dataset_uri": str(write_rows(Path(directory, "task.jsonl"), questions)),
        }
        config = {"model_id_or_path": model, "run_dir": directory, "icl_tasks": [task_config]}
        args = load_config(config, {})
        start_time = time.perf_counter()
        (task,) = load_tasks(args, tokenizer, source.config.max_positions)
        logprobs = -task.score_samples(Scorer(parallel_model, 2048, lambda: None))[:, 0]
        return logprobs.tolist(), time.perf_counter() - start_time


def _score_with_lm_eval(
    questions: list[Json], model: str, dtype: str, device: torch.device
) -> tuple[list[float], float]:
    """Return the log-probability of every choice, and the seconds taken after the model loads."""
    # AutoTokenizer would rebuild the tokenizer, and drop SmolLM2's splitting of digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(open_source(model).tokenizer_directory)
    baseline = HFLM(model, tokenizer=tokenizer, dtype=dtype, device=device.type, batch_size=16)
    requests = [
        Instance("loglikelihood", {}, (question["query"], f" {choice}"), 0)
        for question in questions
        for choice in question["choices"]
    ]
    start_time = time.perf_counter()
    results = baseline.loglikelihood(requests, True)
    return [logprob for logprob, _ in results], time.perf_counter() - start_time


def main(data: str, rows: int = 200, model: str = SMOLLM2_135M, dtype: str = "float32") -> None:
    """Print both durations, and the largest difference between the log-probabilities.

    Args:
        data: A JSONL file of `query`, `choices` and `gold` rows.
        rows: The number of rows to score, from the start of `data`.
        model: A Hub id or a model directory.
        dtype: bfloat16, float16 or float32.
    """
    hardware.retain_freed_memory()
    with Path(data).open(encoding="utf-8") as file:
        questions = [json.loads(line) for line in islice(file, rows)]
    device = torch.device(hardware.choose_device("auto"))
    actual_logprobs, finetune_seconds = _score_with_finetune(questions, model, dtype, device)
    expected_logprobs, lm_eval_seconds = _score_with_lm_eval(questions, model, dtype, device)
    max_difference = max(
        abs(actual - expected)
        for actual, expected in zip(actual_logprobs, expected_logprobs, strict=True)
    )
    print(f"fsdp-finetune {finetune_seconds:.1f} s, lm-eval {lm_eval_seconds:.1f} s")
    print(f"largest log-probability difference: {max_difference:.1e}")


if __name__ == "__main__":
    fire.Fire(main)
