"""The inference commands as a user would write them on transformers + PEFT."""

import json
from pathlib import Path
from typing import Any

import fire
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer


class PeftBaseline:
    """A PEFT adapter on its base model. The public methods are timed, and discard their outputs."""

    def __init__(self, adapter: str, dtype: str) -> None:
        self._model: Any = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=dtype)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(adapter, padding_side="left")

    def _generate_completions(self, prompts: list[str], max_tokens: int) -> list[str]:
        inputs = self._tokenizer(prompts, padding=True, return_tensors="pt")
        output_ids = self._model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        completion_ids = output_ids[:, inputs.input_ids.shape[1] :]
        return self._tokenizer.batch_decode(completion_ids, skip_special_tokens=True)

    def complete_prompts(self, prompts_path: str, max_tokens: int) -> None:
        """Complete the lines of `prompts_path` greedily, in one batch."""
        self._generate_completions(Path(prompts_path).read_text().splitlines(), max_tokens)

    def run_chat(self, turns_path: str, max_tokens: int) -> None:
        """Answer the lines of `turns_path` as successive user turns of one conversation."""
        messages = []
        for turn in Path(turns_path).read_text().splitlines():
            messages.append({"role": "user", "content": turn})
            prompt = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            (answer,) = self._generate_completions([prompt], max_tokens)
            messages.append({"role": "assistant", "content": answer})

    @torch.no_grad()
    def compute_logits(self, token_ids: list[int]) -> None:
        """Run one forward pass over `token_ids`."""
        self._model(torch.tensor([token_ids]))

    def evaluate_chats(self, chats_path: str) -> None:
        """Run one forward pass over each chat in the JSONL file at `chats_path`."""
        for line in Path(chats_path).read_text().splitlines():
            encoding = self._tokenizer.apply_chat_template(json.loads(line)["messages"])
            self.compute_logits(encoding.input_ids)


if __name__ == "__main__":
    fire.Fire(PeftBaseline)
