"""Readers for a run's output, and reference computations with transformers, PEFT and torch."""

import json
import math
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

from finetune.core.config.loader import load_config
from finetune.training.preflight import run_preflight


def read_metrics(run_dir, split="train"):
    """Return all records of a metrics file. Unlike the trainer's reader, fail on a partial line."""
    text = Path(run_dir, f"metrics.{split}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def read_column(run_dir, key="loss", split="train"):
    """Return the value of the metric `key` in each record."""
    return [record[key] for record in read_metrics(run_dir, split)]


def list_saved_steps(run_dir):
    """Return the steps of the run's checkpoint directories, in ascending order."""
    checkpoints = Path(run_dir).glob("checkpoints/checkpoint_*")
    return sorted(int(path.name.removeprefix("checkpoint_")) for path in checkpoints)


def load_saved_weights(checkpoint):
    """Return the tensors in a checkpoint's `consolidated/` directory, by name."""
    return load_file(next(Path(checkpoint, "consolidated").glob("*.safetensors")))


def compute_relative_error(actual, expected):
    """Return the relative L2 error between two tensors, or between two dicts of tensors."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        names = list(expected)
        actual = torch.cat([actual[name].flatten().cpu() for name in names])
        expected = torch.cat([expected[name].flatten().cpu() for name in names])
    assert actual.shape == expected.shape
    actual = actual.cpu().double()
    expected = expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def assert_same_run(actual, expected, tolerance=1e-5):
    """Assert that two training results have equal metrics and weights, to a relative tolerance."""
    for key in ("loss", "grad_norm", "tokens"):
        actual_values = read_column(actual.run_dir, key)
        expected_values = read_column(expected.run_dir, key)
        for actual_value, expected_value in zip(actual_values, expected_values, strict=True):
            assert math.isclose(actual_value, expected_value, rel_tol=tolerance), key
    assert math.isclose(actual.eval_loss, expected.eval_loss, rel_tol=tolerance)
    actual_weights = load_saved_weights(actual.checkpoint)
    expected_weights = load_saved_weights(expected.checkpoint)
    assert compute_relative_error(actual_weights, expected_weights) <= tolerance


def run_preflight_for(config, world_size=1, **overrides):
    """Return the preflight result of a new run with `config` and `overrides`."""
    return run_preflight(load_config(config, overrides), world_size, None)


def load_reference_model(directory, adapter=None):
    """Load a float32 transformers model, optionally with a trainable PEFT adapter."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def compute_reference_loss(model, samples):
    """Return the mean loss per target token, computed without packing or prefix sharing."""
    loss_sum = 0
    for sample in samples:
        tokens = torch.tensor(sample.tokens)
        mask = torch.tensor(sample.mask)
        logits = model(tokens[None]).logits[0, :-1]
        loss_sum += torch.nn.functional.cross_entropy(
            logits[mask[1:]], tokens[mask], reduction="sum"
        )
    return loss_sum / sum(sample.mask.sum() for sample in samples)


def save_random_peft_adapter(base_directory, directory, targets="all-linear", **lora_options):
    """Save a PEFT adapter with large random weights and a scaling other than 2 to `directory`."""
    torch.manual_seed(1)
    lora_options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | lora_options
    if "num_experts_per_tok" in Path(base_directory, "config.json").read_text():
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        lora_options["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = peft.get_peft_model(
        load_reference_model(base_directory),
        peft.LoraConfig(target_modules=targets, **lora_options),
    )
    model.save_pretrained(directory)
    return directory


def create_reference_optimizer(parameters):
    """Return torch's AdamW with the trainer's defaults, which apply weight decay to matrices."""
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))
