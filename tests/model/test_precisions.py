"""The kernels of each precision against the float32 reference. A GPU runs different kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import finetune
from benchmarks.harness.cases import build_hf_config
from finetune.data.samples import Sample
from finetune.engine.compilation import enable_compilation
from finetune.engine.generation import GenerationEngine, Request
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from model.config import LoraConfig
from model.formats import hf
from model.initialization import initialize_weights
from model.packed_batch import PackedBatch
from tests.model.helpers import compute_gradients, compute_packed_loss, compute_unpacked_loss
from tests.support import runs, tiny
from tests.support.faults import before_step
from tests.support.ranks import SINGLE_RANK

pytestmark = pytest.mark.usefixtures("force_bfloat16")
requires_gpu = pytest.mark.skipif(SINGLE_RANK.device.type != "cuda", reason="needs a GPU")
SIZES = (128, 256, 2, 4, 2, 512)
LLAMA = build_hf_config("llama", SIZES)
BF16 = ParallelConfig(torch.bfloat16)
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# A Hugging Face config, a parallel config, and the tolerance relative to the float32 reference.
CASES = {
    "float32": (LLAMA, ParallelConfig(torch.float32), 1e-4),
    "bfloat16": (LLAMA, BF16, 0.05),
    "float16": (LLAMA, ParallelConfig(torch.float16), 0.02),
    "window": (build_hf_config("mistral", SIZES, sliding_window=9), BF16, 0.05),
    "gemma": (build_hf_config("gemma3_text", SIZES), replace(BF16, recomputed_block_count=1), 0.05),
    "experts": (build_hf_config("qwen3_moe", SIZES, **EXPERTS), BF16, 0.2),
    "nf4": (LLAMA, replace(BF16, quantize="nf4"), 0.05),
    "int8": (LLAMA, replace(BF16, quantize="int8"), 0.1),
    "fp8": (LLAMA, replace(BF16, quantize="fp8"), 0.2),
}


def build_random_model(hf_config, parallel_config):
    model_config = hf.parse_config(hf_config)
    lora = LoraConfig(16, 2.0)
    shapes = model_config.get_weight_shapes() | lora.get_trainable_shapes(model_config)
    # The adapters are initialized under other names, so that no B matrix is zero.
    renamed_shapes = {name.replace("lora", "_"): shape for name, shape in shapes.items()}
    tensors = initialize_weights(renamed_shapes, 0, model_config.norm_offset).values()
    weights = dict(zip(shapes, tensors, strict=True))
    return build_model(model_config, weights, SINGLE_RANK, parallel_config, lora, train=True)


def assert_matches_float32(
    case, compiled=False, prefix_lengths=(150, 150, 40, 0), suffix_length=90
):
    hf_config, parallel_config, tolerance = CASES[case]
    rng = np.random.RandomState(0)
    prefix = rng.randint(512, size=150)
    sequences = [
        np.append(prefix[:length], rng.randint(512, size=suffix_length))
        for length in prefix_lengths
    ]
    samples = [Sample(tokens, np.arange(len(tokens)) > 20) for tokens in sequences]
    parallel_model = build_random_model(hf_config, parallel_config)
    model = parallel_model.model
    if compiled:
        enable_compilation(parallel_model, suffix_length)
    float32_config = replace(parallel_config, dtype=torch.float32)
    reference_model = build_random_model(hf_config, float32_config).model

    actual = compute_gradients(model, compute_packed_loss(model, samples))
    expected = compute_gradients(reference_model, compute_unpacked_loss(reference_model, samples))
    assert runs.compute_relative_error(actual, expected) < tolerance

    # The float32 logit of each decoded token must be close to the float32 maximum.
    prompts = [tokens.tolist() for tokens in sequences]
    requests = [Request(prompt, 6) for prompt in prompts]
    completions = [item.tokens for item in GenerationEngine(parallel_model).generate(requests)]
    packed = PackedBatch.from_sequences([prompts[2] + completions[2]])
    logits = reference_model.compute_logits(reference_model(packed))[-7:-1]
    assert (logits.amax(1) - logits[range(6), completions[2]]).max() < tolerance


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_decoding_match_float32(case):
    assert_matches_float32(case)


@requires_gpu
@pytest.mark.parametrize("case", ["bfloat16", "gemma", "nf4", "int8", "fp8"])
def test_compiled_kernels_match_float32(case):
    assert_matches_float32(case, compiled=True)


@pytest.mark.parametrize(
    ("prefix_lengths", "suffix_length"), [((0, 0, 0), 1024), ((9, 9, 0), 1010)]
)
def test_long_samples_match_float32(prefix_lengths, suffix_length):
    case = "float32" if SINGLE_RANK.device.type == "cpu" else "bfloat16"
    assert_matches_float32(case, prefix_lengths=prefix_lengths, suffix_length=suffix_length)


@requires_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "features", ["lora", "", "lora offload", "offload", "lora masks distill probe", "masks distill"]
)
def test_resumed_gpu_run_matches_cpu_run(features, dtype, config, base, tmp_path):
    config["lora"]["enable"] = "lora" in features
    config |= {"ckpt_freq": 2, "learning_dynamics": {"enable": "probe" in features}}
    if "masks" in features:
        config["model_id_or_path"] = tiny.save_pruned_copy(base, tmp_path / "sparse")
    if "distill" in features:
        config["knowledge_distillation"] = {"teacher_name_or_path": base, "hardness_kldiv": 1}
    expected = finetune.train(config, device="cpu", run_dir=tmp_path / "cpu")
    config |= {"device": "cuda", "dtype": dtype, "cpu_offload": "offload" in features}
    with before_step(4, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        finetune.train(config)
    runs.assert_same_run(finetune.train(config), expected, 1e-4 if dtype == "float32" else 0.1)
