"""Compares greedy generation speed with transformers: `python -m benchmarks.generation`."""

import statistics
from functools import partial
from typing import Any, NamedTuple

import fire
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from benchmarks.harness.datasets import generate_chats
from benchmarks.harness.trial import SMOLLM2_135M, measure_seconds
from finetune.core import hardware

# transformers runs each batch until its longest answer ends, so it gets moderate batches.
_HF_BATCH_SIZE = 32


class Workload(NamedTuple):
    """Prompts whose answers end at a token ID that is a multiple of `stop_interval`, if set."""

    prompt_count: int
    stop_interval: int | None = None


WORKLOADS = {"single": Workload(1), "batch": Workload(16), "uneven": Workload(96, 16)}


def main(
    model: str = SMOLLM2_135M,
    tokens: int = 64,
    repeats: int = 3,
    workloads: str | tuple[str, ...] = tuple(WORKLOADS),
) -> None:
    """Print the median throughput of each workload.

    Args:
        model: A Hub id or a model directory.
        tokens: The maximum number of tokens to generate for each prompt.
        repeats: The number of timed calls, after one warmup call.
        workloads: Any of single (1 prompt), batch (16) and uneven (96, whose answers end early).
    """
    hardware.retain_freed_memory()
    finetune_model = finetune.load(model)
    device = hardware.choose_device("auto")
    hf_model = AutoModelForCausalLM.from_pretrained(model, dtype=finetune_model.dtype).to(device)
    hf_tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    for name in [workloads] if isinstance(workloads, str) else workloads:
        prompt_count, stop_interval = WORKLOADS[name]
        prompts = [chat["messages"][:1] for chat in generate_chats(prompt_count)]
        stop_ids = list(range(0, len(hf_tokenizer), stop_interval)) if stop_interval else []
        finetune_model.tokenizer.stop_ids = set(stop_ids)
        hf_durations = []
        durations = []
        lengths: list[int] = []
        generate_with_hf = partial(
            _generate_with_hf, hf_model, hf_tokenizer, prompts, tokens, stop_ids, lengths
        )
        for _ in range(1 + repeats):
            hf_durations.append(measure_seconds(generate_with_hf))
            durations.append(
                measure_seconds(partial(finetune_model.generate, prompts, max_tokens=tokens))
            )
        # Both decode greedily, so they generate the same tokens.
        hf_throughput = sum(lengths) / statistics.median(hf_durations[1:])
        throughput = sum(lengths) / statistics.median(durations[1:])
        print(
            f"{name}, {prompt_count} × {statistics.mean(lengths):.0f} tokens: "
            f"{throughput:.1f} tokens/s, "
            f"transformers {hf_throughput:.1f}: {throughput / hf_throughput:.2f}×"
        )


def _generate_with_hf(
    model: Any,
    tokenizer: Any,
    prompts: list[Any],
    max_tokens: int,
    stop_ids: list[int],
    lengths: list[int],
) -> None:
    """Generate in batches, and set `lengths` to the token count of each answer."""
    lengths.clear()
    for start in range(0, len(prompts), _HF_BATCH_SIZE):
        inputs = tokenizer.apply_chat_template(
            prompts[start : start + _HF_BATCH_SIZE],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        ).to(model.device)
        ending = {"eos_token_id": stop_ids} if stop_ids else {"min_new_tokens": max_tokens}
        output = model.generate(**inputs, **ending, max_new_tokens=max_tokens, do_sample=False)
        is_stop = np.isin(output[:, inputs.input_ids.shape[1] :].cpu(), stop_ids)
        is_stop[:, -1] = True
        lengths += (is_stop.argmax(1) + 1).tolist()


if __name__ == "__main__":
    fire.Fire(main)
