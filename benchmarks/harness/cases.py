"""The GPU benchmarks' workloads: published architectures, with random weights and random tokens."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from model.formats.json_file import Json

IGNORED_LABEL = -100
# Chat templates start every sample with the same few tokens.
_TEMPLATE_PREFIX_TOKENS = 3
_MAX_TURN_TOKENS = {"chats": 200, "shared": 40}
_STEPS_PER_EPOCH = 32
_SIZE_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def build_hf_config(model_type: str, sizes: tuple[int, ...], **extra_fields: Any) -> Json:
    """Build a Hugging Face `config.json` dict. `sizes` has the values of `_SIZE_FIELDS`."""
    return {
        "model_type": model_type,
        "max_position_embeddings": 2**19,
        "dtype": "bfloat16",
        **dict(zip(_SIZE_FIELDS, sizes, strict=True)),
        **extra_fields,
    }


LLAMA_8B = build_hf_config("llama", (4096, 14336, 32, 32, 8, 128256))
_WINDOWED_8B = LLAMA_8B | {"model_type": "mistral", "sliding_window": 4096}
QWEN_06B = build_hf_config(
    "qwen3", (1024, 3072, 28, 16, 8, 151936), head_dim=128, tie_word_embeddings=True
)
QWEN_30B_A3B = build_hf_config(
    "qwen3_moe",
    (2048, 6144, 48, 32, 4, 151936),
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)


def shrink_hf_config(hf_config: Json) -> Json:
    """Return `hf_config` with sizes at which a CPU trains a step in milliseconds."""
    sizes = dict(zip(_SIZE_FIELDS, (64, 128, 2, 4, 2, 512), strict=True)) | {"head_dim": 16}
    if "num_experts" in hf_config:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return hf_config | sizes


def write_model_directory(directory: Path, hf_config: Json) -> Path:
    """Write `hf_config` and a one-token tokenizer, without weights, and return `directory`."""
    import tokenizers

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(hf_config))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"eos_token": "end", "tokenizer_class": "PreTrainedTokenizerFast"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory


@dataclass(frozen=True)
class TrainingCase:
    """LoRA of rank 16 on `batch_size` rows of `seq_len` tokens per step, with default settings.

    Attributes:
        sample_kind: `text` fills each row with one sample, all of which is trained. `chats` have
            about 200 tokens, half of them trained. A `shared` sample fills most of a row with a
            prompt that all samples have in common.
        overrides: Further config keys.
    """

    hf_config: Json
    sample_kind: Literal["text", "chats", "shared"]
    seq_len: int
    batch_size: int = 1
    overrides: Json = field(default_factory=dict)

    def shrink(self) -> "TrainingCase":
        """Return this case at a size for a CPU."""
        return replace(
            self,
            hf_config=shrink_hf_config(self.hf_config),
            seq_len=512,
            batch_size=min(self.batch_size, 2),
        )

    def generate_rows(self) -> Iterator[Json]:
        """Yield the same pretokenized rows in every process."""
        generator = np.random.RandomState(0)

        def draw_tokens(count: int) -> list[int]:
            return generator.randint(1, self.hf_config["vocab_size"], count).tolist()

        step_tokens = self.seq_len * self.batch_size
        remaining_tokens = max(min(_STEPS_PER_EPOCH * step_tokens, 2**19), step_tokens)
        if self.sample_kind == "text":
            for _ in range(remaining_tokens // self.seq_len):
                yield {"input_ids": draw_tokens(self.seq_len)}
            return
        max_turn_tokens = _MAX_TURN_TOKENS[self.sample_kind]
        is_shared = self.sample_kind == "shared"
        prefix_length = self.seq_len - 2 * max_turn_tokens if is_shared else _TEMPLATE_PREFIX_TOKENS
        prefix = draw_tokens(prefix_length)
        while remaining_tokens > 0:
            question_length, answer_length = generator.randint(8, max_turn_tokens, 2)
            prompt, answer = prefix + draw_tokens(question_length), draw_tokens(answer_length)
            remaining_tokens -= len(prompt) + len(answer)
            yield {"input_ids": prompt + answer, "labels": [IGNORED_LABEL] * len(prompt) + answer}


@dataclass(frozen=True)
class GenerationCase:
    """Greedy generation with an unmerged adapter of rank 16, for prompts that differ."""

    hf_config: Json
    prompt_count: int
    prompt_tokens: int = 128
    new_tokens: int = 256

    def shrink(self) -> "GenerationCase":
        """Return this case at a size for a CPU."""
        return GenerationCase(shrink_hf_config(self.hf_config), min(self.prompt_count, 4), 16, 16)

    def generate_prompts(self) -> list[list[int]]:
        """Return the same prompts in every process."""
        shape = (self.prompt_count, self.prompt_tokens)
        return np.random.RandomState(0).randint(1, self.hf_config["vocab_size"], shape).tolist()


Case = TrainingCase | GenerationCase
CASES: dict[str, Case] = {
    "0.6b-chats": TrainingCase(QWEN_06B, "chats", 2048),
    "8b": TrainingCase(LLAMA_8B, "text", 4096, 2),
    "8b-fp8": TrainingCase(LLAMA_8B, "text", 4096, 2, {"quantize": "fp8"}),
    "8b-nf4": TrainingCase(LLAMA_8B, "text", 4096, 2, {"quantize": "nf4"}),
    "8b-dropout": TrainingCase(LLAMA_8B, "text", 4096, 2, {"lora.dropout": 0.05}),
    "8b-shared": TrainingCase(LLAMA_8B, "shared", 1080, 64),
    "30b-chats": TrainingCase(QWEN_30B_A3B, "chats", 2048),
    "8b-long": TrainingCase(LLAMA_8B, "text", 400_000, 1, {"quantize": "nf4"}),
    # The same memory as `8b-long`, whose step spends six minutes on attention.
    "8b-long-window": TrainingCase(_WINDOWED_8B, "text", 400_000, 1, {"quantize": "nf4"}),
    "8b-generate": GenerationCase(LLAMA_8B, 1),
    "0.6b-generate": GenerationCase(QWEN_06B, 256),
}


def get_case(name: str, layer_count: int | None = None, tiny: bool = False) -> Case:
    """Return `CASES[name]`, shrunk if `tiny` is set, and with `layer_count` blocks if that is."""
    if name not in CASES:
        raise SystemExit(f"There is no case {name!r}. Choose from: {', '.join(CASES)}.")
    case = CASES[name].shrink() if tiny else CASES[name]
    if layer_count:
        return replace(case, hf_config=case.hf_config | {"num_hidden_layers": layer_count})
    return case
