"""Compares the eval loss at each precision with transformers + PEFT in float32.

Usage: `python -m benchmarks.accuracy quantised|bfloat16 TRAIN TEST`.
"""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any

import fire
import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM

import finetune
from benchmarks.harness.trial import SMOLLM2_135M, SMOLLM2_360M
from finetune.core import hardware
from finetune.core.config.loader import load_config
from finetune.data.samples import Sample
from finetune.engine.optimizer import compute_learning_rate
from finetune.training.preflight import run_preflight


class _Bfloat16MatmulEmulation(TorchDispatchMode):
    """Emulates bfloat16 matmuls on a CPU that lacks them: accumulate in float32, round once."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator_name = func.overloadpacket.__name__
        if operator_name.rstrip("_") not in ("mm", "addmm", "bmm", "baddbmm") or "out" in kwargs:
            return func(*args, **kwargs)
        float32_result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        if operator_name.endswith("_"):
            return args[0].copy_(float32_result)
        return float32_result.to(args[0].dtype)


def _build_config(train: str, test: str, steps: int, seq_len: int, model: str) -> dict[str, Any]:
    return {
        "model_id_or_path": model,
        "data": {"instruct_data": train, "eval_instruct_data": test, "too_long": "skip"},
        "seq_len": seq_len,
        "max_steps": steps,
        "eval_max_samples": 30,
        "eval_metrics": [],
        "eval_freq": 0,
        "no_ckpt": True,
        "optim": {"lr": 2e-4},
    }


def _compute_mean_loss(model: Any, samples: Sequence[Sample]) -> torch.Tensor:
    """Return a transformers model's cross-entropy, averaged over the targets of `samples`."""
    loss_sum = torch.zeros(())
    for sample in samples:
        token_ids = torch.tensor(sample.tokens)[None]
        labels = token_ids.where(torch.tensor(sample.mask), -100)
        loss_sum = loss_sum + model(token_ids, labels=labels).loss * int(sample.mask.sum())
    return loss_sum / sum(int(sample.mask.sum()) for sample in samples)


def _round_to_nf4(model: Any) -> None:
    """Round the projection weights to bitsandbytes' NF4 in place.

    Dequantizing once gives the same values as dequantizing for every matmul.
    """
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in model.named_parameters():
        if "proj" in name:
            quantized = quantize_4bit(weight.data, quant_type="nf4")
            weight.data = dequantize_4bit(*quantized).view_as(weight)


def _train_with_peft(config: dict[str, Any], use_nf4: bool) -> float:
    """Train with PEFT on finetune's samples and learning rates, and return the eval loss."""
    args = load_config(config, {"run_dir": "unused"})
    preflight = run_preflight(args, 1, None)
    schedule = preflight.schedule
    base_model = AutoModelForCausalLM.from_pretrained(args.model_id_or_path, dtype=torch.float32)
    if use_nf4:
        _round_to_nf4(base_model)
    lora_config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base_model, lora_config)
    trainable_weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        trainable_weights, betas=args.optim.betas, weight_decay=args.optim.weight_decay
    )
    for step in range(1, schedule.total_steps + 1):
        learning_rate = compute_learning_rate(args.optim, step, schedule.total_steps)
        optimizer.param_groups[0]["lr"] = learning_rate
        _compute_mean_loss(model, schedule.sampler.get_samples(step)).backward()
        torch.nn.utils.clip_grad_norm_(trainable_weights, args.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    eval_set = preflight.dataset.eval
    with torch.no_grad():
        return _compute_mean_loss(model, [eval_set[index] for index in range(len(eval_set))]).item()


def _train_with_finetune(config: dict[str, Any], quantize: str = "none") -> float | None:
    """Train with fsdp-finetune in bfloat16, and return the eval loss."""
    with tempfile.TemporaryDirectory() as run_dir, redirect_stdout(sys.stderr):
        result = finetune.train(config, run_dir=run_dir, dtype="bfloat16", quantize=quantize)
    return result.eval_loss


def compare_quantization(
    train: str, test: str, steps: int = 60, seq_len: int = 192, model: str = SMOLLM2_360M
) -> None:
    """Print the eval loss for each `quantize` value, and for PEFT on bitsandbytes' NF4.

    Requires `pip install bitsandbytes`. Chats longer than `seq_len` are skipped.
    """
    config = _build_config(train, test, steps, seq_len, model)
    for quantize in ("none", "int8", "nf4"):
        print(f"{quantize}: {_train_with_finetune(config, quantize):.4f}", flush=True)
    print(f"PEFT on bitsandbytes' NF4: {_train_with_peft(config, use_nf4=True):.4f}")


def compare_bfloat16(
    train: str, test: str, steps: int = 100, seq_len: int = 384, model: str = SMOLLM2_135M
) -> None:
    """Print the eval loss with bfloat16 activations, and for transformers + PEFT in float32.

    Activations are bfloat16 even on a CPU where a run would compute in float32.
    """
    config = _build_config(train, test, steps, seq_len, model)
    has_native_bfloat16 = hardware.CPU_HAS_BFLOAT16 or torch.cuda.is_available()
    hardware.CPU_HAS_BFLOAT16 = True
    with nullcontext() if has_native_bfloat16 else _Bfloat16MatmulEmulation():
        print(f"bfloat16: {_train_with_finetune(config):.4f}", flush=True)
    print(f"transformers + PEFT in float32: {_train_with_peft(config, use_nf4=False):.4f}")


if __name__ == "__main__":
    fire.Fire({"quantised": compare_quantization, "bfloat16": compare_bfloat16})
