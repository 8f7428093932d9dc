"""Frozen weights that are stored in fewer bits than the compute dtype has."""

import pytest
import torch

import finetune
from finetune.core import hardware
from finetune.core.distributed import DistributedContext, initialize_distributed
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_lookup import open_source
from model.layers.quantization import QUANTIZERS
from model.ops import matmul, matmul_8bit, prepacking, private_torch
from model.packed_batch import PackedBatch
from tests.model.helpers import compute_hidden_states
from tests.support import runs, tiny
from tests.support.faults import before_step, train_until_killed
from tests.support.ranks import SINGLE_RANK, run_on_ranks


def force_8bit_matmuls(quantize, monkeypatch):
    if quantize == "fp8" and torch.__version__ < "2.13":
        pytest.skip("this torch has row-wise fp8 scaling only on a GPU; see test_precisions")
    monkeypatch.setattr(matmul_8bit, "_has_fast_kernel", lambda *_: True)


def build_base_model(base, distributed, parallel_config):
    source = open_source(str(base))
    return build_model(source.config, source.load_weights(), distributed, parallel_config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("quantize", "max_error", "max_bits"),
    [("int8", 0.011, 8.2), ("fp8", 0.03, 8.2), ("nf4", 0.095, 4.6)],
)
def test_quantization_bounds_size_and_error_and_preserves_zeros(
    quantize, max_error, max_bits, dtype
):
    weight = torch.randn(70, 1024, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    quantizer = QUANTIZERS[quantize](1024)
    stored = quantizer.quantize(weight, dtype)
    assert stored.nbytes * 8 / weight.numel() < max_bits
    assert runs.compute_relative_error(quantizer.dequantize(stored, dtype), weight) < max_error

    sparse_weight = weight**3 * (weight > -0.5)
    stored = quantizer.quantize(sparse_weight, dtype, keep_nonzero=True)
    assert torch.equal(quantizer.dequantize(stored, dtype) == 0, sparse_weight == 0)


def test_compilable_nf4_decoder_matches_table_lookup():
    quantizer = QUANTIZERS["nf4"](192)
    stored = quantizer.quantize(torch.randn(9, 192), torch.bfloat16)
    actual = quantizer.decode_fusably(*quantizer.split_stored(stored), torch.float32)
    assert torch.equal(actual, quantizer.dequantize(stored, torch.float32))


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_8bit_matmuls_approximate_float32(quantize, monkeypatch):
    force_8bit_matmuls(quantize, monkeypatch)
    torch.manual_seed(0)
    quantizer = QUANTIZERS[quantize](64, round_activations=True)
    x = torch.randn(40, 64).bfloat16()
    grad = torch.randn(40, 48).bfloat16()
    stored = quantizer.quantize(torch.randn(48, 64) * torch.rand(48, 1), torch.bfloat16)
    weight = quantizer.dequantize(stored, torch.float32)
    output = matmul.compute_output(x, [stored], quantizer)
    assert 0.004 < runs.compute_relative_error(output, x.float() @ weight.T) < 0.04
    grad_input = matmul.compute_input_gradient(grad, [stored], quantizer)
    assert runs.compute_relative_error(grad_input, grad.float() @ weight) < 0.04


@pytest.mark.parametrize("quantize", QUANTIZERS)
def test_cuda_matmul_branches_match_cpu_branches(quantize, monkeypatch):
    force_8bit_matmuls(quantize, monkeypatch)
    torch.manual_seed(0)
    quantizer = QUANTIZERS[quantize](64, round_activations=True)
    stored = quantizer.quantize(torch.randn(64, 64), torch.bfloat16)
    x = torch.randn(40, 64).bfloat16()
    update = (torch.randn(40, 4).bfloat16(), torch.randn(4, 64).bfloat16())
    functions = (matmul.compute_output, matmul.compute_input_gradient)
    expected = [function(x, [stored], quantizer) + update[0] @ update[1] for function in functions]

    multiply_fp8 = private_torch.multiply_fp8

    def multiply_aligned_fp8(x_codes, weight_codes, *scales):
        assert x_codes.is_contiguous() and weight_codes.stride(0) == 1
        assert weight_codes.stride(1) % 16 == 0
        return multiply_fp8(x_codes, weight_codes, *scales)

    monkeypatch.setattr(private_torch, "multiply_fp8", multiply_aligned_fp8)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    if quantize == "fp8":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    actual = [function(x, [stored], quantizer, update) for function in functions]
    assert max(map(runs.compute_relative_error, actual, expected)) < 0.01


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_quantized_run_matches_run_on_dequantized_weights(
    quantize, config, base, run_command, tmp_path
):
    model = runs.load_reference_model(base)
    for name, weight in model.named_parameters():
        if "proj" in name:
            quantizer = QUANTIZERS[quantize](weight.shape[1])
            stored = quantizer.quantize(weight.data, weight.dtype)
            weight.data = quantizer.dequantize(stored, weight.dtype)
    dequantized = tiny.save_tokenizer(tmp_path / "dequantized")
    model.save_pretrained(dequantized)
    config |= {"ckpt_freq": 2, "sparsity": {"keep": False}}
    expected = finetune.train(config, model_id_or_path=dequantized, run_dir=tmp_path / "reference")
    train_until_killed(4, config, 2, quantize=quantize, sharding="full", num_microbatches=1)
    actual = finetune.train(config, quantize=quantize)
    runs.assert_same_run(actual, expected)

    run_command("export", actual.run_dir, tmp_path / "exported", "--format=hf")
    exported = runs.load_reference_model(tmp_path / "exported")
    merged = runs.load_reference_model(base, actual.checkpoint / "peft").merge_and_unload()
    assert runs.compute_relative_error(exported.state_dict(), merged.state_dict()) < 1e-6


def copy_with_canonical_nans(destinations, sources):
    """Emulate CUDA's `torch._foreach_copy_`, which does not preserve the bits of a NaN."""
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
        if destination.is_floating_point():
            destination.masked_fill_(destination.isnan(), torch.nan)


@pytest.mark.parametrize("cpu_offload", [False, True])
@pytest.mark.parametrize("quantize", ["int8", "fp8", "nf4"])
def test_all_gather_preserves_quantized_weights(quantize, cpu_offload, base, monkeypatch):
    monkeypatch.setattr(torch, "_foreach_copy_", copy_with_canonical_nans)
    packed = PackedBatch.from_sequences([range(40)])

    def compare_with_unsharded():
        with initialize_distributed("cpu", 60) as distributed:
            single_rank = DistributedContext(distributed.device)
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                unsharded_config = ParallelConfig(dtype, "adapters", quantize)
                sharded_config = ParallelConfig(dtype, "full", quantize, cpu_offload)
                unsharded = build_base_model(base, single_rank, unsharded_config)
                sharded = build_base_model(base, distributed, sharded_config)
                assert torch.equal(
                    compute_hidden_states(sharded, packed), compute_hidden_states(unsharded, packed)
                )
                actual = sharded.model.blocks[0].attention.wq.weight
                expected = unsharded.model.blocks[0].attention.wq.weight
                assert actual.dtype == torch.uint8
                assert torch.equal(sharded.all_gather_parameter(actual), expected)

    assert run_on_ranks(2, compare_with_unsharded) == [None, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_16bit_runs_use_8bit_matmuls(dtype, base, monkeypatch):
    force_8bit_matmuls("int8", monkeypatch)
    monkeypatch.setattr(hardware, "CPU_HAS_BFLOAT16", False)
    model = build_base_model(base, SINGLE_RANK, ParallelConfig(dtype, quantize="int8")).model
    linear = model.blocks[0].attention.wq
    x = torch.zeros(40, linear.quantizer.in_features, dtype=model.dtype)
    assert matmul_8bit.is_supported(x, [linear.weight], linear.quantizer) == (
        dtype != torch.float32
    )


@pytest.mark.parametrize("has_vnni", [False, True])
def test_outlier_channels_do_not_reduce_int8_accuracy(has_vnni, monkeypatch):
    force_8bit_matmuls("int8", monkeypatch)
    monkeypatch.setattr(matmul_8bit, "_HAS_VNNI", has_vnni)
    torch.manual_seed(0)
    quantizer = QUANTIZERS["int8"](256, round_activations=True)
    x = torch.randn(40, 256)
    weight = torch.randn(48, 256)
    x[:, [3, 200]] *= -500
    weight[:, [3, 200]] /= 50
    stored = quantizer.quantize(weight, torch.bfloat16)
    update = (torch.randn(40, 4), torch.randn(4, 48))
    actual = matmul.compute_output(x, [stored], quantizer, update)
    expected = x @ quantizer.dequantize(stored, x.dtype).T + update[0] @ update[1]
    assert 0.001 < runs.compute_relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_chunked_dequantization_gives_same_products(quantize, monkeypatch):
    monkeypatch.setattr(matmul, "_CHUNK_ELEMENTS", 1)
    quantizer = QUANTIZERS[quantize](64)
    x = torch.randn(5, 64)
    grad = torch.randn(5, 600)
    stored = quantizer.quantize(torch.randn(600, 64), torch.bfloat16)
    weight = quantizer.dequantize(stored, x.dtype)
    output = matmul.compute_output(x, [stored], quantizer)
    assert runs.compute_relative_error(output, x @ weight.T) < 1e-6
    grad_input = matmul.compute_input_gradient(grad, [stored], quantizer)
    assert runs.compute_relative_error(grad_input, grad @ weight) < 1e-6


@pytest.mark.parametrize("scale", [1e-9, 1, 1e6])
@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
def test_prepacking_preserves_precision(stored_dtype, scale):
    weight = (torch.randn(70, 90) * scale).to(stored_dtype).float()
    x = torch.randn(3, 90)
    assert runs.compute_relative_error(prepacking.prepack_weight(weight)(x), x @ weight.T) < 1e-6


def test_cpu_without_bfloat16_stores_bfloat16_and_computes_in_float32(
    config, base, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "CPU_HAS_BFLOAT16", False)
    model_directory = tiny.save_tokenizer(tmp_path / "bfloat16")
    runs.load_reference_model(base).bfloat16().save_pretrained(model_directory)
    config |= {"model_id_or_path": model_directory, "device": "cpu"}
    expected = finetune.train(config, dtype="float32", run_dir=tmp_path / "reference")
    stored_dtypes = set()

    def record_dtype(trainer):
        stored_dtypes.add(trainer.parallel_model.model.output_weight.dtype)

    with before_step(1, record_dtype):
        actual = finetune.train(config, dtype="bfloat16")
    assert stored_dtypes == {torch.bfloat16}
    assert actual.eval_loss == pytest.approx(expected.eval_loss, rel=1e-5)
