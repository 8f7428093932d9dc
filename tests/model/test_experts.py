"""Stacked experts against plain autograd over one weight per expert."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from model.config import ExpertsConfig, LayerConfig, LoraConfig, ModelConfig
from model.formats.lazy_tensors import LazyTensor
from model.layers.feed_forward import can_capture_experts
from model.layers.quantization import QUANTIZERS
from model.ops import private_torch
from model.ops.fast import CompiledBackend
from model.ops.reference import ReferenceBackend
from model.packed_batch import PackedBatch
from tests.model.helpers import split_by_stored_name
from tests.support import runs
from tests.support.ranks import SINGLE_RANK

DEVICE = SINGLE_RANK.device
DIM = 32
EXPERTS = ExpertsConfig(count=6, top_k=2, hidden_dim=24)
PREFIX = "layers.0.feed_forward"
# The router never selects these for the inputs of `make_input`.
UNUSED_EXPERTS = (0, 3, 5)
MASKED_LAYERS = tuple(f"{PREFIX}.experts.{name}" for name in ("1.w1", "2.w3", "2.w2", "4.w1"))
LORA = LoraConfig(rank=3, scaling=1.5)
CASES = {
    "full": {"lora": None},
    "lora": {},
    "aligned rank": {"lora": replace(LORA, rank=8)},
    "one target": {"lora": replace(LORA, targets=("w3",))},
    "unaligned width": {"experts": replace(EXPERTS, hidden_dim=7, normalize_weights=False)},
    "masked": {"masked": MASKED_LAYERS},
    "nf4": {"quantize": "nf4", "masked": MASKED_LAYERS},
    "int8": {"quantize": "int8"},
}


def make_config(experts=EXPERTS):
    layers = (LayerConfig(rope=None, experts=experts),)
    return ModelConfig(DIM, 4, 2, 8, 48, 64, 1e-5, layers, 128, "mixtral")


def build_case(lora=LORA, experts=EXPERTS, masked=(), quantize="none", dtype=torch.float32):
    """Return a model, and the stored tensors that it was loaded from. All weights have zeros."""
    config = make_config(experts)
    shapes = config.get_weight_shapes() | (lora.get_adapter_shapes(config) if lora else {})
    torch.manual_seed(0)
    tensors = {
        name: torch.randn(shape) * (torch.rand(shape) < 0.7) / 4 for name, shape in shapes.items()
    }
    tensors[f"{PREFIX}.gate.weight"][UNUSED_EXPERTS, 0] = -20
    weights = {name: LazyTensor.from_tensor(tensor) for name, tensor in tensors.items()}
    parallel_config = ParallelConfig(dtype, quantize=quantize)
    model = build_model(config, weights, SINGLE_RANK, parallel_config, lora, True, masked).model
    return model, {name: tensor.to(DEVICE, copy=True) for name, tensor in tensors.items()}


def make_input(token_count, dtype=torch.float32):
    x = torch.randn(token_count, DIM, generator=torch.Generator().manual_seed(token_count))
    x[:, 0] = 1
    return x.to(DEVICE, dtype).requires_grad_()


def bind_layer(model, backend=None, first_token=0):
    """Return the mixture layer of `model` as a function of its input."""
    packed = PackedBatch.from_sequences([range(2)])
    metadata = model.select_backend().build_metadata(model.config, packed, DEVICE, model.dtype)
    seed = torch.full((4,), 1234 + first_token, dtype=torch.int32, device=DEVICE)
    metadata = replace(metadata, backend=backend or metadata.backend, dropout_seed=seed)
    return lambda x: model.blocks[0].feed_forward(x, metadata)


def count_saved_bytes(layer, model, token_count):
    """Return the memory that `layer` saves for the backward pass, besides the parameters."""
    sizes = {}

    def record_size(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        layer(make_input(token_count))
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for pointer, size in sizes.items() if pointer not in parameters)


def compute_results(function, x, parameters):
    """Return the output, and the gradients of the input and of `parameters`."""
    output = function(x)
    inputs = {"x": x} | parameters
    loss = output.float().sin().sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    return {"output": output.detach()} | dict(zip(inputs, gradients, strict=True))


def get_trainable_parameters(model):
    parameters = model.blocks[0].feed_forward.named_parameters(PREFIX)
    return {name: parameter for name, parameter in parameters if parameter.requires_grad}


def compute_expected_output(x, tensors, lora=LORA, experts=EXPERTS, masked=(), quantize="none"):
    """Apply every expert to every token, with merged weights."""

    def get_weight(layer):
        weight = tensors[f"{layer}.weight"]
        quantizer = QUANTIZERS[quantize](weight.shape[1])
        weight = quantizer.dequantize(quantizer.quantize(weight, x.dtype, layer in masked), x.dtype)
        if f"{layer}.lora_A.weight" not in tensors:
            return weight
        update = tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"]
        if layer in masked:
            update = update * (tensors[f"{layer}.weight"] != 0)
        return weight + lora.scaling * update

    scores = (x @ tensors[f"{PREFIX}.gate.weight"].T).softmax(1)
    scores = scores * (scores >= scores.topk(experts.top_k).values[:, -1:])
    assert not scores[:, UNUSED_EXPERTS].any()
    if experts.normalize_weights:
        scores = scores / scores.sum(1, keepdim=True)
    output = 0
    for index in range(experts.count):
        w1, w2, w3 = (get_weight(f"{PREFIX}.experts.{index}.w{n}") for n in (1, 2, 3))
        output += scores[:, index, None] * ((functional.silu(x @ w1.T) * (x @ w3.T)) @ w2.T)
    return output


def assert_results_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        if tensor.any():
            assert runs.compute_relative_error(actual[name], tensor) < tolerance, name
        else:
            assert not actual[name].any(), name


@pytest.mark.parametrize("use_reference_backend", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_autograd(case, use_reference_backend):
    model, tensors = build_case(**CASES[case])
    model.use_reference_backend = use_reference_backend
    x = make_input(19)
    actual = compute_results(bind_layer(model), x, get_trainable_parameters(model))
    actual = split_by_stored_name(model, actual)
    trained = {name: tensors[name].requires_grad_() for name in actual if name in tensors}
    expected = compute_results(
        lambda x: compute_expected_output(x, tensors, **CASES[case]), x, trained
    )
    assert_results_close(actual, expected)


@pytest.mark.parametrize("token_count", [1, 2])
def test_quantized_output_with_fewer_rows_than_experts(token_count):
    model, tensors = build_case(**CASES["nf4"])
    x = make_input(token_count)
    with torch.no_grad():
        actual = bind_layer(model)(x)
    expected = compute_expected_output(x, tensors, **CASES["nf4"])
    assert runs.compute_relative_error(actual, expected) < 1e-5


def test_no_tokens_give_zero_gradients():
    model, _ = build_case()
    results = compute_results(bind_layer(model), make_input(0), get_trainable_parameters(model))
    assert results["output"].shape == (0, DIM)
    assert not any(tensor.any() for tensor in results.values())


def test_parameter_count_is_independent_of_expert_count():
    model, _ = build_case()
    assert len(list(model.blocks[0].feed_forward.parameters())) == 7


@pytest.mark.parametrize(
    ("capability", "dtype", "hidden_dim", "expected"),
    [
        ((9, 0), torch.bfloat16, 24, True),
        ((8, 0), torch.bfloat16, 24, False),
        ((12, 0), torch.bfloat16, 24, False),
        ((9, 0), torch.float16, 24, False),
        ((9, 0), torch.bfloat16, 20, False),
    ],
)
def test_capture_needs_the_grouped_kernel(capability, dtype, hidden_dim, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config = make_config(replace(EXPERTS, hidden_dim=hidden_dim))
    assert can_capture_experts(config, torch.device("cuda"), dtype) == expected
    assert can_capture_experts(make_config(None), torch.device("cuda"), dtype)


@pytest.mark.parametrize("masked", [(), MASKED_LAYERS], ids=["unmasked", "masked"])
def test_dropout_matches_reference_and_depends_only_on_the_token(masked):
    model, _ = build_case(replace(LORA, dropout=0.3), masked=masked)
    x, parameters = make_input(19), get_trainable_parameters(model)
    actual = compute_results(bind_layer(model), x, parameters)
    assert_results_close(
        actual, compute_results(bind_layer(model, ReferenceBackend()), x, parameters)
    )
    chunk_output = bind_layer(model, first_token=7)(x[7:])
    assert runs.compute_relative_error(chunk_output, actual["output"][7:]) < 1e-5
    assert runs.compute_relative_error(bind_layer(model.eval())(x), actual["output"]) > 0.05


@pytest.mark.parametrize(
    "options",
    [{"lora": None}, {"lora": replace(LORA, dropout=0.3), "quantize": "int8"}],
    ids=["full", "quantized with dropout"],
)
def test_one_trace_serves_every_token_count_and_saves_no_copies(options):
    model, _ = build_case(**options)
    parameters = get_trainable_parameters(model)
    torch.compiler.reset()
    # This backend chooses what to save as the default one does, and generates no code.
    compiled = torch.compile(
        bind_layer(model, CompiledBackend()), backend="aot_eager_decomp_partition", fullgraph=True
    )
    for index, token_count in enumerate((19, 2, 32, 1000)):
        x = make_input(token_count)
        private_torch.mark_dynamic(x)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = compute_results(compiled, x, parameters)
        assert_results_close(actual, compute_results(bind_layer(model), x, parameters))

    for layer in (compiled, bind_layer(model)):
        small, large = (count_saved_bytes(layer, model, count) for count in (10, 20))
        assert 2 * small - large < 100  # the part that is independent of the token count
        row_width = 5 * EXPERTS.hidden_dim + DIM
        assert large - small < 10 * EXPERTS.top_k * row_width * 4
