"""Distillation (cross-entropy + KL + SquareHead) on transformers, with every weight trained."""

import json
import time
from pathlib import Path
from typing import Any

import fire
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.harness.trial import TRAIN_METRICS_FILE
from finetune.core import hardware
from finetune.core.config.loader import load_config
from finetune.core.metrics_files import append_metrics
from finetune.training.preflight import run_preflight


def _compute_loss(
    student_output: Any,
    teacher_output: Any,
    token_ids: Tensor,
    target_mask: Tensor,
    token_mask: Tensor,
) -> Tensor:
    """Sum the three loss terms over a padded batch.

    `token_ids` and `token_mask` (false on padding) are [batch, length]. `target_mask` is
    [batch, length - 1], and is true at the positions that predict a target.
    """
    student_logprobs = student_output.logits[:, :-1][target_mask].float().log_softmax(1)
    teacher_logprobs = teacher_output.logits[:, :-1][target_mask].float().log_softmax(1)
    loss = functional.nll_loss(student_logprobs, token_ids[:, 1:][target_mask])
    loss += functional.kl_div(
        student_logprobs, teacher_logprobs, reduction="batchmean", log_target=True
    )
    for student_hidden, teacher_hidden in zip(
        student_output.hidden_states[1:], teacher_output.hidden_states[1:], strict=True
    ):
        student_hidden = student_hidden[token_mask].float()
        teacher_hidden = teacher_hidden[token_mask].float()
        squared_error = (student_hidden - teacher_hidden).square().mean()
        loss += squared_error / (teacher_hidden.square().mean() + 2**-7)
    return loss


def main(config_path: str) -> None:
    """Train on the samples that fsdp-finetune selects for each step, as one padded batch."""
    args = load_config(json.loads(Path(config_path).read_text()), {})
    sampler = run_preflight(args, 1, None).schedule.sampler
    dtype = hardware.DTYPES[hardware.choose_dtype("auto", torch.device("cpu"))]
    student: Any = AutoModelForCausalLM.from_pretrained(args.model_id_or_path, dtype=torch.float32)
    teacher: Any = AutoModelForCausalLM.from_pretrained(args.model_id_or_path, dtype=dtype)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-5, fused=True)
    Path(args.run_dir).mkdir()
    for step in range(1, 1000):
        samples = sampler.get_samples(step)
        token_ids = pad_sequence(
            [torch.tensor(sample.tokens) for sample in samples], batch_first=True
        )
        loss_mask = pad_sequence(
            [torch.tensor(sample.mask) for sample in samples], batch_first=True
        )
        lengths = torch.tensor([[len(sample.tokens)] for sample in samples])
        token_mask = torch.arange(token_ids.shape[1]) < lengths
        with torch.no_grad():
            teacher_output = teacher(token_ids, output_hidden_states=True, use_cache=False)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            student_output = student(token_ids, output_hidden_states=True, use_cache=False)
        target_mask = loss_mask[:, 1:]
        loss = _compute_loss(student_output, teacher_output, token_ids, target_mask, token_mask)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record = {"tokens": int(token_mask.sum()), "time": time.time()}
        append_metrics(Path(args.run_dir, TRAIN_METRICS_FILE), record)


if __name__ == "__main__":
    fire.Fire(main)
