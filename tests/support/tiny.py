"""Tiny random models, a tokenizer for them, and synthetic data."""

import copy
import json
import random
import shutil
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["rope", "knot", "tide", "mast", "sail", "hull", "keel", "wind", "north", "buoy", "é", "结"]
VOCAB_SIZE = 352
BASE_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 900.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 900.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [2.0, 5.0, 9.0],
}
SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 11}
# Maps a variant to its transformers model type and its overrides of BASE_CONFIG.
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": 11, "head_dim": 16}),
    "ministral": (
        "ministral",
        {"sliding_window": 11, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 48, "sliding_window": 20}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], **SLIDING_WINDOW}),
    "qwen2": ("qwen2", {"max_window_layers": 1, **SLIDING_WINDOW}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": YARN_ROPE}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "sliding_window": 11,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 12,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 4.0},
            },
        },
    ),
    "phi3": ("phi3", {"sliding_window": 30}),
    "phi4": ("phi3", {"original_max_position_embeddings": 20, "rope_parameters": LONGROPE}),
}
# Substring replacements that convert a Hugging Face weight name, applied in this order.
MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def get_package_file(package, *parts):
    """Return the path of a file within an installed package, without importing the package."""
    return Path(find_spec(package).origin).parent.joinpath(*parts)


def read_trl_template(name):
    """Return the text of a real model's chat template, as TRL distributes it."""
    return get_package_file("trl", "chat_templates", f"{name}.jinja").read_text()


def save_tokenizer(
    directory, template=CHATML, special=("<|im_start|>", "<|im_end|>"), bos=None, eos=None
):
    """Save a byte-level BPE tokenizer that merges consecutive whitespace, as real ones do.

    `special` lists the special tokens, and `eos` defaults to the last of them.
    """
    directory.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special_tokens = list(special)
    if bos:
        special_tokens.append(bos)
    bpe_trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 12,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=special_tokens,
        show_progress=False,
    )
    corpus = [" ".join(WORDS[:10]) + " user assistant\n\n", "\n "]
    tokenizer.train_from_iterator(corpus, bpe_trainer)
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    tokenizer.save(str(directory / "tokenizer.json"))
    eos = eos or special[-1]
    tokenizer_config = {
        "eos_token": eos,
        "pad_token": eos,
        "bos_token": bos,
        "chat_template": template,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory


def save_model(directory, variant, seed=0, **overrides):
    """Save a random model of `VARIANTS[variant]` and a tokenizer, and return `directory`."""
    model_type, variant_config = VARIANTS[variant]
    torch.manual_seed(seed)
    config_values = copy.deepcopy(BASE_CONFIG | variant_config | overrides)
    config = transformers.AutoConfig.for_model(model_type, **config_values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        # Norm weights are initialized to 1 and biases to 0, which would hide a bug in their use.
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
    return save_tokenizer(directory)


def _interleave_rope_rows(weight, head_dim):
    """Reorder each head's rows from two halves (Hugging Face) to adjacent pairs (Mistral)."""
    indices = []
    for head_start in range(0, len(weight), head_dim):
        for index in range(head_start, head_start + head_dim // 2):
            indices += [index, index + head_dim // 2]
    return weight[indices]


def save_mistral_copy(source_directory, directory):
    """Save a copy of a model in Mistral layout, and return `directory`.

    This is independent of the package's own conversion, so that it can serve as a reference.
    """
    config = transformers.AutoConfig.from_pretrained(source_directory)
    tensors = {}
    for name, tensor in load_file(source_directory / "model.safetensors").items():
        for hf_name, mistral_name in MISTRAL_NAMES.items():
            name = name.replace(hf_name, mistral_name)
        if name.endswith(("wq.weight", "wk.weight")):
            tensor = _interleave_rope_rows(tensor, config.head_dim)
        tensors[name] = tensor
    directory.mkdir()
    save_file(tensors, directory / "consolidated.safetensors")
    params = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "head_dim": config.head_dim,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "rope_theta": config.rope_parameters["rope_theta"],
        "sliding_window": config.sliding_window,
    }
    (directory / "params.json").write_text(json.dumps(params))
    for path in source_directory.glob("tokenizer*"):
        shutil.copy(path, directory)
    return directory


def make_sentence(rng, max_words=8):
    """Return 1 to `max_words` random words. `rng` is a `random.Random`."""
    return " ".join(rng.choices(WORDS, k=rng.randint(1, max_words)))


def make_chat(*texts):
    """Return a chat row whose messages alternate between the user and the assistant."""
    roles = cycle(("user", "assistant"))
    return {"messages": [{"role": next(roles), "content": text} for text in texts]}


def make_chats(count, seed=0):
    """Return `count` random chat rows of 2 or 4 messages."""
    rng = random.Random(seed)
    chats = []
    for _ in range(count):
        message_count = rng.choice([2, 2, 4])
        chats.append(make_chat(*(make_sentence(rng) for _ in range(message_count))))
    return chats


def write_rows(path, rows):
    """Write `rows` as JSONL, and return `path`."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_config(model_directory, train_path, eval_path, run_dir):
    """Return the config dict of a four-step LoRA run in float32."""
    return {
        "model_id_or_path": str(model_directory),
        "run_dir": str(run_dir),
        "data": {"instruct_data": str(train_path), "eval_instruct_data": str(eval_path)},
        "dtype": "float32",
        "seq_len": 80,
        "num_microbatches": 2,
        "max_steps": 4,
        "ckpt_freq": 0,
        "eval_freq": 0,
        "eval_metrics": [],
        "tensorboard": False,
        "lora": {"rank": 4, "scaling": 1.5},
        "optim": {"lr": 0.003},
    }


def save_pruned_copy(source_directory, directory, sparsity=0.5):
    """Save a copy of a model with random zeros in every projection except `q_proj` and routers."""
    shutil.copytree(source_directory, directory)
    weights = load_file(directory / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        is_block_matrix = ".layers." in name and weight.ndim == 2
        if is_block_matrix and not name.endswith(("q_proj.weight", "gate.weight")):
            weight *= torch.rand(weight.shape, generator=generator) > sparsity
    save_file(weights, directory / "model.safetensors")
    return directory
