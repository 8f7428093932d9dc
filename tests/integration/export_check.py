"""Tests exported models in llama.cpp and mistral-inference.

`make export-check` installs those programs and runs this file; `make test` does not collect it.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import finetune
from finetune.engine.source_lookup import open_source
from model.formats.families import FAMILIES
from tests.support import runs, tiny

PROMPT = "rope knot tide mast"
DEFAULT_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}}
GGUF_EXPERT_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"}


def convert_to_gguf(directory, output_path):
    """Convert a base model to GGUF. llama.cpp's package does not include its converter."""
    model_config = open_source(str(directory)).config
    architecture_name = FAMILIES[model_config.family].gguf.name
    writer = gguf.GGUFWriter(output_path, architecture_name)
    add_hyperparameters(writer, directory, model_config)
    add_tokenizer(writer, directory, model_config.vocab_size)
    add_weights(writer, directory, model_config, architecture_name)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output_path


def add_hyperparameters(writer, directory, model_config):
    hf_config = json.loads((directory / "config.json").read_text())
    writer.add_context_length(hf_config["max_position_embeddings"])
    writer.add_embedding_length(model_config.dim)
    writer.add_block_count(model_config.n_layers)
    writer.add_feed_forward_length(model_config.hidden_dim)
    writer.add_head_count(model_config.n_heads)
    writer.add_head_count_kv(model_config.n_kv_heads)
    writer.add_key_length(model_config.head_dim)
    writer.add_value_length(model_config.head_dim)
    writer.add_rope_dimension_count(model_config.head_dim)
    writer.add_layer_norm_rms_eps(model_config.norm_eps)
    writer.add_rope_freq_base(model_config.layers[0].rope.theta)
    experts = model_config.layers[0].experts
    if experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.top_k)
        writer.add_expert_feed_forward_length(experts.hidden_dim)


def add_tokenizer(writer, directory, vocab_size):
    tokenizer_json = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = tokenizer_json["model"]["vocab"]
    tokens_by_id = {token_id: token for token, token_id in vocabulary.items()}
    special_ids = {token["id"] for token in tokenizer_json["added_tokens"]}
    token_ids = range(vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens_by_id.get(token_id, f"[{token_id}]") for token_id in token_ids])
    writer.add_token_types(
        [
            int(gguf.TokenType.CONTROL if token_id in special_ids else gguf.TokenType.NORMAL)
            for token_id in token_ids
        ]
    )
    merges = tokenizer_json["model"]["merges"]
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    )
    writer.add_eos_token_id(vocabulary["<|im_end|>"])
    writer.add_add_bos_token(False)


def add_weights(writer, directory, model_config, architecture_name):
    architecture = next(
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_name
    )
    name_map = gguf.get_tensor_name_map(architecture, model_config.n_layers)
    uses_interleaved_rope = architecture_name in ("llama", "smollm3")
    expert_weights = {}
    for hf_name, tensor in sorted(load_file(directory / "model.safetensors").items()):
        if uses_interleaved_rope and hf_name.endswith(("q_proj.weight", "k_proj.weight")):
            head_halves = tensor.view(-1, 2, model_config.head_dim // 2, model_config.dim)
            tensor = head_halves.transpose(1, 2).flatten(0, 2)
        if ".experts." in hf_name:
            _, _, layer_index, _, _, _, projection, _ = hf_name.split(".")
            projection = GGUF_EXPERT_PROJECTIONS.get(projection, projection.removesuffix("_proj"))
            gguf_name = f"blk.{layer_index}.ffn_{projection}_exps.weight"
            expert_weights.setdefault(gguf_name, []).append(tensor)
        else:
            gguf_name = name_map.get_name(hf_name, (".weight", ".bias"))
            writer.add_tensor(gguf_name, tensor.float().numpy())
    for gguf_name, tensors in expert_weights.items():
        writer.add_tensor(gguf_name, torch.stack(tensors).numpy())


def train_adapter(variant, config, tmp_path, **model_overrides):
    """Train an adapter with large weights and a scaling of 1.5. Return (base, run) directories."""
    base_directory = tiny.save_model(tmp_path / "base", variant, **model_overrides)
    result = finetune.train(config, model_id_or_path=base_directory, optim={"lr": 0.03})
    return base_directory, result.run_dir


@pytest.mark.parametrize(
    ("variant", "model_overrides"),
    [
        ("llama", {}),
        ("mixtral", {}),
        ("qwen2", {}),
        ("qwen3", DEFAULT_ROPE),
        ("qwen3_moe", {"num_experts": 8, "norm_topk_prob": True}),
        ("phi3", {}),
    ],
)
def test_llama_cpp_logits_match(variant, model_overrides, config, run_command, tmp_path):
    base_directory, run_dir = train_adapter(variant, config, tmp_path, **model_overrides)
    run_command("export", run_dir, tmp_path / "out", "--format=gguf-lora")
    base_path = convert_to_gguf(base_directory, tmp_path / "base.gguf")
    arguments = ["llama-debug", "-m", base_path, "--lora", tmp_path / "out/adapter.gguf"]
    arguments += ["-p", PROMPT, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    arguments += ["--save-logits", "--logits-output-dir", tmp_path]
    subprocess.run(arguments, check=True, capture_output=True)
    actual = torch.tensor(np.fromfile(tmp_path / "llamacpp-base.bin", np.float32))
    base_model = finetune.load(base_directory)
    tokens = base_model.tokenizer.encode(PROMPT)
    assert runs.compute_relative_error(actual, finetune.load(run_dir).logits(tokens)[-1]) < 1e-4
    assert runs.compute_relative_error(actual, base_model.logits(tokens)[-1]) > 0.1


def test_llama_cpp_completions_match_for_demo_adapter(run_command, tmp_path):
    run_dir = finetune.train("example/demo.yaml", run_dir=tmp_path / "run", batch_size=2).run_dir
    run_command("export", run_dir, tmp_path / "out", "--format=gguf-lora")
    base_path = convert_to_gguf(open_source(str(run_dir)).directory.path, tmp_path / "base.gguf")
    model = finetune.load(run_dir)
    for question in (
        "Give the roses 7 minutes of water.",
        "Could you keep the melons at 19 degrees?",
    ):
        prompt = model.tokenizer.decode(
            model.prompt_builder.encode_prompt(question, None, None, False),
            keep_control_tokens=True,
        )
        arguments = ["llama-completion", "-m", base_path, "--lora", tmp_path / "out/adapter.gguf"]
        arguments += ["-p", prompt, "-n", "30", "--temp", "0", "-no-cnv", "--no-display-prompt"]
        output = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
        assert output.replace("[end of text]", "").strip() == model.generate(question)


@pytest.fixture
def compute_mistral_inference_logits(monkeypatch):
    """Return a function that computes logits with mistral-inference.

    mistral-inference imports xformers, which has no CPU build. A stub replaces it, and implements
    sliding-window attention for a single prompt.
    """

    def compute_attention(query, key, value, window_size):
        positions = torch.arange(query.shape[1])
        distances = positions[:, None] - positions
        mask = (distances >= 0) & (distances < window_size)
        output = torch.nn.functional.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask
        )
        return output.transpose(1, 2).contiguous()

    # The stub represents a mask by its window size.
    mask_stub = SimpleNamespace(from_seqlens=lambda _: SimpleNamespace(make_local_attention=int))
    xformers_stub = SimpleNamespace(
        memory_efficient_attention=compute_attention,
        BlockDiagonalCausalMask=mask_stub,
        AttentionBias=object,
        BlockDiagonalMask=object,
        BlockDiagonalCausalWithOffsetPaddedKeysMask=object,
    )
    for name in ("xformers", "xformers.ops", "xformers.ops.fmha", "xformers.ops.fmha.attn_bias"):
        monkeypatch.setitem(sys.modules, name, xformers_stub)
    from mistral_inference.cache import BufferCache
    from mistral_inference.transformer import Transformer

    def compute_logits(directory, tokens, lora_path=None):
        model = Transformer.from_folder(directory, device="cpu", dtype=torch.float32)
        if lora_path:
            model.load_lora(lora_path)
        args = model.args
        cache = BufferCache(
            args.n_layers, 1, 99, args.n_kv_heads, args.head_dim, args.sliding_window
        )
        cache.to(torch.device("cpu"), torch.float32).reset()
        return model.forward(torch.tensor(tokens), [len(tokens)], cache)

    return compute_logits


@pytest.mark.parametrize("variant", ["llama", "mistral", "mixtral"])
def test_mistral_inference_logits_match(
    variant, compute_mistral_inference_logits, config, run_command, tmp_path
):
    base_directory, run_dir = train_adapter(variant, config, tmp_path)
    tokens = list(range(3, 60))
    expected = finetune.load(run_dir).logits(tokens)
    exported_base = tmp_path / "exported_base"
    run_command("export", base_directory, exported_base, "--format=mistral")
    run_command("export", run_dir, tmp_path / "merged", "--format=mistral")
    run_command("export", run_dir, tmp_path / "lora", "--format=mistral-lora")
    actual = compute_mistral_inference_logits(tmp_path / "merged", tokens)
    assert runs.compute_relative_error(actual, expected) < 1e-5
    for lora_directory in (tmp_path / "lora", run_dir / "checkpoints/latest/consolidated"):
        lora_path = lora_directory / "lora.safetensors"
        actual = compute_mistral_inference_logits(exported_base, tokens, lora_path)
        assert runs.compute_relative_error(actual, expected) < 1e-5
