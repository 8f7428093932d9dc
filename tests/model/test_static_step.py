"""Compiled blocks, padding and CUDA graphs, against the eager pass.

Without a GPU, blocks are traced but no code is generated, and a stand-in records the graphs.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from finetune.data.samples import Sample
from finetune.engine.model_builder import build_model
from finetune.engine.parallel import ParallelConfig
from model.config import LoraConfig
from model.formats import hf
from model.initialization import initialize_weights
from model.layers.quantization import QUANTIZERS
from model.ops import compilation, matmul_8bit
from model.ops.attention import flex, opaque
from model.ops.dropout import apply_dropout, draw_seeds
from model.ops.reference import DensePlan
from model.packed_batch import PackedBatch
from model.static.runner import StaticConfig
from tests.model.helpers import compute_gradients, compute_packed_loss
from tests.model.test_kernels import make_random_sequences, make_random_tree
from tests.support import runs, tiny
from tests.support.ranks import SINGLE_RANK
from tests.support.recorded_graphs import install_recorded_graphs

CPU = torch.device("cpu")
ON_GPU = SINGLE_RANK.device.type == "cuda"
LORA = LoraConfig(8, 1.5)
CAPTURE_ALL = StaticConfig(max_captured_tokens=8192)
cpu_only = pytest.mark.skipif(ON_GPU, reason="uses a stand-in for the GPU")
# A fallback would make every comparison with the eager pass succeed.
pytestmark = pytest.mark.filterwarnings("error:.*(uncompiled|without graphs)")


@pytest.fixture
def stand_in(monkeypatch):
    return None if ON_GPU else install_recorded_graphs(monkeypatch)


def build_tiny_model(variant="llama", lora=LORA, masked=(), layer_count=None, **parallel_options):
    model_type, overrides = tiny.VARIANTS[variant]
    hf_config = {"model_type": model_type, **tiny.BASE_CONFIG, "intermediate_size": 48, **overrides}
    model_config = hf.parse_config({"num_experts_per_tok": 2, **hf_config})
    if ON_GPU and not model_config.longrope_threshold:  # The minimum of FlexAttention.
        model_config = replace(model_config, head_dim=16)
    model_config = replace(model_config, layers=model_config.layers[:layer_count])
    shapes = model_config.get_weight_shapes()
    if lora:
        shapes |= lora.get_trainable_shapes(model_config)
    # The adapters are initialized under other names, so that no B matrix is zero.
    renamed_shapes = {name.replace("lora", "_"): shape for name, shape in shapes.items()}
    tensors = initialize_weights(renamed_shapes, 0, model_config.norm_offset).values()
    weights = dict(zip(shapes, tensors, strict=True))
    parallel_config = ParallelConfig(**{"dtype": torch.float32, **parallel_options})
    return build_model(
        model_config, weights, SINGLE_RANK, parallel_config, lora, True, masked
    ).model


def compute_results(model, samples, seed):
    torch.manual_seed(seed)
    loss = compute_packed_loss(model, samples)
    return loss.item(), compute_gradients(model, loss)


def assert_matches_eager(model, samples, tolerance=1e-5, seed=0):
    actual_loss, actual = compute_results(model, samples, seed)
    runner, model.static_runner = model.static_runner, None
    expected_loss, expected = compute_results(model, samples, seed)
    model.static_runner = runner
    assert actual_loss == pytest.approx(expected_loss, rel=tolerance)
    assert runs.compute_relative_error(actual, expected) < tolerance


def count_compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_each_family_compiles_whole_and_padding_changes_nothing(variant, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(compilation, "BACKEND", "eager")
    elif variant == "phi4":
        pytest.skip("its heads are too narrow for FlexAttention")
    model = build_tiny_model(variant)
    model.enable_compilation(CAPTURE_ALL)
    model.before_block = lambda *_: None  # Pads to a bucket, but captures nothing.
    assert_matches_eager(model, make_random_tree(np.random.RandomState(1)), 1e-4)


def test_varying_lengths_compile_once_for_all_layers(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(compilation, "BACKEND", "aot_eager")
    model = build_tiny_model(lora=LoraConfig(24, 1.0))  # No other test has this rank.
    model.enable_compilation(StaticConfig())
    rng = np.random.RandomState(0)
    initial_count = count_compilations()
    for length in [40, 1, 2, 16, 17, 32, *rng.randint(1, 600, 194)]:
        lengths = np.diff(np.unique([0, length, *rng.randint(length, size=3)]))
        model(PackedBatch.from_sequences([range(n) for n in lengths % 300 + 1])).sum().backward()
    assert count_compilations() == initial_count + 1


def test_replayed_graphs_match_eager_pass_on_new_inputs(stand_in):
    model = build_tiny_model("gemma3", replace(LORA, dropout=0.2))
    model.enable_compilation(CAPTURE_ALL)
    rng = np.random.RandomState(0)
    trees = sorted((make_random_tree(rng) for _ in range(8)), key=len)
    for seed, samples in enumerate(trees):
        assert_matches_eager(model, samples, 1e-4, seed)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
    assert model.static_runner.graphs._captures
    if stand_in:
        # Each capture is checked by one replay. Some of the others were on new inputs.
        assert stand_in.replay_count == stand_in.capture_count + 2 * len(trees)
        assert stand_in.capture_count < 2 * len(trees)


def test_two_forward_passes_before_one_backward_pass(stand_in):
    model = build_tiny_model()
    batches = [[Sample(np.arange(30) + offset, np.arange(30) > 3)] for offset in (0, 50)]

    def compute_summed_gradients():
        return compute_gradients(model, sum(compute_packed_loss(model, batch) for batch in batches))

    expected = compute_summed_gradients()
    model.enable_compilation(CAPTURE_ALL)
    assert runs.compute_relative_error(compute_summed_gradients(), expected) < 1e-4


@cpu_only
def test_value_baked_into_a_graph_is_not_replayed(stand_in):
    """The stand-in can fail: it keeps scalars and host arrays, and refuses to synchronize."""
    x, factors = torch.ones(3), [2.0]
    replay, output = stand_in.capture(lambda: x * factors[0])
    assert output.isnan().all()
    x += 1
    factors[0] = 5.0
    replay()
    assert output.tolist() == [4.0] * 3
    with pytest.raises(RuntimeError, match="waits for the device"):
        stand_in.capture(lambda: x.sum().item())


@cpu_only
@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_faulty_capture_continues_without_graphs(fault, stand_in, monkeypatch):
    capture = stand_in.capture
    faults = {"raises": lambda function: 1 / 0, "differs": lambda f: (lambda: None, capture(f)[1])}
    monkeypatch.setattr(stand_in, "capture", faults[fault])
    model = build_tiny_model()
    model.enable_compilation(CAPTURE_ALL)
    samples = make_random_tree(np.random.RandomState(1))
    with pytest.warns(UserWarning, match="continues without graphs"):
        assert_matches_eager(model, samples)
    assert model.is_compiled
    assert_matches_eager(model, samples)


@cpu_only
def test_wrong_compiled_gradient_continues_uncompiled(stand_in, monkeypatch):
    def compute_wrong_gradients(*arguments):
        query, key, value = compute_right_gradients(*arguments)
        return [query, key * 0, value]

    compute_right_gradients = opaque.tiled.compute_gradients
    monkeypatch.setattr(opaque.tiled, "compute_gradients", compute_wrong_gradients)
    monkeypatch.setattr("model.ops.fast.FastBackend.build_attention_plan", build_dense_plan)
    model = build_tiny_model()
    model.enable_compilation(CAPTURE_ALL)
    samples = make_random_tree(np.random.RandomState(1))
    with pytest.warns(UserWarning, match="continues uncompiled: .* gradient differs"):
        assert_matches_eager(model, samples)
    assert not model.is_compiled


def build_dense_plan(_, attention, packed, device, dtype):
    return DensePlan.build(packed, attention.window, device)


@pytest.mark.parametrize("quantize", [*QUANTIZERS, "masked"])
def test_compiled_block_saves_no_converted_weight(quantize, force_bfloat16, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(compilation, "BACKEND", "aot_eager_decomp_partition")
        monkeypatch.setattr(matmul_8bit, "_has_fast_kernel", lambda *_: True)
        monkeypatch.setattr(matmul_8bit, "_HAS_VNNI", True)
    # Unfused weights, as under FSDP, must be concatenated in each pass.
    monkeypatch.setattr("model.layers.block.Block.fuse_weights", lambda _: None)
    options = {"quantize": quantize}
    if quantize == "masked":
        options = {"masked": ["layers.0.feed_forward.w1"]}
    model = build_tiny_model(layer_count=1, dtype=torch.bfloat16, **options)
    model.enable_compilation(StaticConfig())
    samples = [Sample(np.arange(43), np.arange(43) > 3)]
    assert_matches_eager(model, samples, 0.15)

    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        model(PackedBatch.from_sequences([range(43)]))
    addresses = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    copies = [
        tensor.shape
        for tensor in saved_tensors
        if tensor.untyped_storage().data_ptr() not in addresses
        and not {43, 256} & set(tensor.shape)  # Activations have a row for each token.
        and tensor.ndim > 1
        and min(tensor.shape) > 3 * LORA.rank
    ]
    assert len(saved_tensors) > 10 and not copies


@pytest.mark.parametrize("window", [None, 9, 300])
@pytest.mark.parametrize("seed", range(3))
def test_flex_block_lists_cover_exactly_the_visible_pairs(seed, window):
    sequences = [np.append(np.arange(400), tokens) for tokens in make_random_sequences(seed)]
    packed, _ = PackedBatch.from_prefix_tree([*sequences, *make_random_sequences(seed + 9)])
    packed = packed.pad(StaticConfig().choose_bucket(len(packed), torch.device("cuda")))
    mask = DensePlan.build(packed, window, CPU).mask
    blocks = mask.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    lists = flex.build_plan(packed, window, CPU).block_lists
    listed = []
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        is_used = torch.arange(len(blocks)) < counts[0, 0, :, None]
        listed.append(torch.zeros_like(is_used).scatter_(1, indices[0, 0].long(), is_used))
    partial, full, partial_by_key, full_by_key = listed
    assert torch.equal(partial_by_key, partial.T) and torch.equal(full_by_key, full.T)
    assert torch.equal(full, blocks.all(2))
    assert not (partial & full).any() and not (blocks.any(2) & ~(partial | full)).any()
    if window is None:
        assert torch.equal(partial | full, blocks.any(2))


@cpu_only
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 9])
def test_flex_plan_matches_dense_attention(window):
    packed, _ = PackedBatch.from_prefix_tree(make_random_sequences(2))
    packed = packed.pad(StaticConfig().choose_bucket(len(packed), torch.device("cuda")))
    qkv = [torch.randn(len(packed), head_count, 16) for head_count in (4, 2, 2)]
    actual = flex.build_plan(packed, window, CPU).attend(*qkv)
    expected = DensePlan.build(packed, window, CPU).attend(*qkv)
    assert runs.compute_relative_error(actual, expected) < 1e-5


def test_buckets_are_few_and_waste_little():
    counts = np.arange(1, 8193)
    buckets = np.array([CAPTURE_ALL.choose_bucket(int(n), torch.device("cuda")) for n in counts])
    assert (buckets >= counts).all() and (buckets % flex.BLOCK_SIZE == 0).all()
    assert (buckets / counts)[1024:].max() < 1.125
    assert len(set(buckets[1024:2048])) == 8


def test_dropout_masks_are_uniform_and_independent():
    torch.manual_seed(0)
    first_seed, second_seed = draw_seeds(2)
    ones = torch.ones(512, 1024)
    output = apply_dropout(ones, 0.25, first_seed, 0)
    assert output.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert output.mean().item() == pytest.approx(1, abs=0.003)
    others = [apply_dropout(ones, 0.25, second_seed, 0), apply_dropout(ones, 0.25, first_seed, 1)]
    others += [output.roll(shift, dimension) for shift in (1, 2, 64) for dimension in (0, 1)]
    correlations = torch.corrcoef(torch.stack([output, *others]).flatten(1))[0, 1:]
    assert correlations.abs().max() < 0.006  # Four standard deviations.
    # The means of rows and of columns vary as those of independent samples do.
    for dimension, count in enumerate(ones.shape):
        assert output.mean(dimension).var().item() == pytest.approx(1 / 3 / count, rel=0.25)
    assert torch.equal(apply_dropout(ones[7:], 0.25, first_seed + 7, 0), output[7:])
