"""The peers' models with random weights and LoRA of rank 16, each configured for speed.

Imports are local, because Unsloth must be imported before transformers, and patches it.
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_ATTENTION_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
_TARGETS = [*_ATTENTION_TARGETS, "gate_proj", "up_proj", "down_proj"]
_EXPERT_TARGETS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def _create_random_model(directory: Path | str, device: str, **options: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    config = AutoConfig.from_pretrained(directory)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def build_liger_model(directory: Path, seq_len: int, device: str) -> Any:
    """Return transformers + PEFT, with Liger's kernels on a GPU."""
    from peft import LoraConfig, get_peft_model

    model = _create_random_model(directory, device)
    if device == "cuda":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    config = LoraConfig(r=16, lora_alpha=32, target_modules=_TARGETS, task_type="CAUSAL_LM")
    if model.config.model_type.endswith("moe"):
        config.target_modules, config.target_parameters = _ATTENTION_TARGETS, _EXPERT_TARGETS
    model = get_peft_model(model, config)
    for module in model.modules():
        # Under autocast, PEFT's default would convert each input to float32 and back.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    return model.train()


def build_unsloth_model(directory: Path, seq_len: int, device: str) -> Any:
    """Return Unsloth's 16-bit model, without the recomputation that it enables by default."""
    from unsloth import FastLanguageModel  # isort: skip
    from transformers import AutoModelForCausalLM

    def create_model(name: str, *arguments: Any, **options: Any) -> Any:
        attention = options.get("attn_implementation")
        return _create_random_model(name, device, attn_implementation=attention)

    with patch.object(AutoModelForCausalLM, "from_pretrained", create_model):
        model, _ = FastLanguageModel.from_pretrained(
            str(directory),
            max_seq_length=seq_len,
            dtype=torch.bfloat16,
            load_in_4bit=False,
            use_gradient_checkpointing=False,
            fix_tokenizer=False,
        )
    model = FastLanguageModel.get_peft_model(
        model, r=16, lora_alpha=32, target_modules=_TARGETS, use_gradient_checkpointing=False
    )
    model.for_training(use_gradient_checkpointing=False)
    return model


def enable_recomputation(model: Any, peer: str) -> None:
    """Turn on gradient checkpointing in a model of `peer`."""
    model.gradient_checkpointing_enable()
    if peer == "unsloth":
        model.for_training(use_gradient_checkpointing=True)


BUILDERS = {"liger": build_liger_model, "unsloth": build_unsloth_model}
