"""TRL's SFTTrainer with PEFT, configured for speed."""

import json
import time
from pathlib import Path
from typing import Any

import fire
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.harness.trial import TRAIN_METRICS_FILE
from finetune.core.hardware import choose_dtype
from finetune.core.threads import count_usable_cores


class MetricsCallback(TrainerCallback):
    """Appends each step's token count, time and peak memory to a file in finetune's format."""

    def __init__(self, metrics_path: Path) -> None:
        self._metrics_path = metrics_path
        self._logged_token_count = 0

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        """Write one record on rank 0, if `logs` belongs to a training step."""
        if not state.is_world_process_zero or "loss" not in logs:
            return
        peak_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        record = {
            "tokens": logs["num_tokens"] - self._logged_token_count,
            "time": time.time(),
            "peak_memory_gib": peak_bytes / 2**30,
        }
        self._logged_token_count = logs["num_tokens"]
        with self._metrics_path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _to_prompt_completion(row: dict[str, Any]) -> dict[str, Any]:
    """Split a chat before its last message, so that TRL trains only that message."""
    if "messages" not in row:
        return row
    return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}


def main(
    model: str,
    data_path: str,
    output_directory: str,
    seq_len: int,
    batch_size: int,
    accumulation_steps: int,
    use_lora: bool,
    prepare_only: bool = False,
) -> None:
    """Train for 1,000 steps, and log each step in `output_directory`.

    Args:
        model: A Hub id or a model directory. A name that contains "moe" gets LoRA on its experts.
        data_path: A JSONL file of `messages` or `text` rows.
        output_directory: Where to write the metrics file.
        seq_len: Tokens in a packed row.
        batch_size: Rows in a microbatch, on each rank.
        accumulation_steps: Microbatches in an optimizer step.
        use_lora: Train LoRA adapters of rank 16 instead of all weights.
        prepare_only: Print the seconds taken to load the model and prepare the data, and exit.
    """
    with Path(data_path).open(encoding="utf-8") as file:
        dataset = Dataset.from_list([_to_prompt_completion(json.loads(line)) for line in file])
    use_cuda = torch.cuda.is_available()
    use_bfloat16 = choose_dtype("auto", torch.device("cuda" if use_cuda else "cpu")) == "bfloat16"
    # Adapters are always float32. Full fine-tuning needs float32 weights, because bfloat16 would
    # round its updates away.
    dtype = torch.bfloat16 if use_lora and use_bfloat16 else torch.float32
    sft_config = SFTConfig(
        output_dir=output_directory,
        bf16=use_bfloat16,
        use_cpu=not use_cuda,
        dataset_num_proc=count_usable_cores() if prepare_only else None,
        packing=True,
        packing_strategy="wrapped" if "text" in dataset.column_names else "bfd",
        max_length=seq_len,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation_steps,
        gradient_checkpointing=False,
        ddp_find_unused_parameters=False,
        learning_rate=1e-4,
        max_steps=1000,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    lora_config = LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    if use_lora and "moe" in Path(model).name:
        lora_config.target_modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
        lora_config.target_parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    start_time = time.perf_counter()
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
        sft_config,
        train_dataset=dataset,
        peft_config=lora_config if use_lora else None,
        callbacks=[MetricsCallback(Path(output_directory) / TRAIN_METRICS_FILE)],
    )
    if prepare_only:
        print(f"{time.perf_counter() - start_time:.1f}")
    else:
        trainer.train()


if __name__ == "__main__":
    fire.Fire(main)
