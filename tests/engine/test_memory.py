"""The memory estimator, the plan that it selects, and out-of-memory errors."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch

import finetune
from finetune import UserError
from finetune.core import hardware
from finetune.engine.memory_estimator import GIB, Workload, estimate_memory
from finetune.engine.memory_search import choose_parallel_config, count_graph_tokens, list_remedies
from finetune.engine.parallel import ParallelConfig
from finetune.training.memory_plan import MemoryPlan, plan_memory
from model.config import LoraConfig
from model.formats import hf
from tests.support import runs, tiny
from tests.support.faults import before_step

MISTRAL_7B = {
    "model_type": "mistral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32768,
}


def test_plan_trades_speed_for_memory_only_as_needed():
    single_gpu = Workload(
        hf.parse_config(MISTRAL_7B), LoraConfig(16, 2.0), "cuda", 1, 1, max_sample_length=4096
    )
    eight_gpus = replace(single_gpu, world_size=8, local_world_size=8)

    def choose_plan(workload, budget_gib):
        requested = ParallelConfig(torch.bfloat16, "auto")
        parallel_config, token_count, _ = choose_parallel_config(
            workload, requested, 16384, "auto", budget_gib * GIB
        )
        return parallel_config.sharding, parallel_config.recomputed_block_count, token_count

    assert choose_plan(single_gpu, 140) == ("adapters", 0, 16384)
    assert choose_plan(single_gpu, 80) == ("adapters", 0, 8192)
    assert 0 < choose_plan(single_gpu, 32)[1] < choose_plan(single_gpu, 24)[1] < 32
    assert choose_plan(eight_gpus, 32) == ("full", 0, 4096)


def plan_on_gpu(config, budget_gib, world_size=1, **overrides):
    inputs = runs.run_preflight_for(config, world_size, **overrides)
    sizes = (world_size, world_size)
    return plan_memory(inputs, torch.device("cuda"), sizes, "bfloat16", budget_gib * GIB)


def test_gpu_merges_the_microbatches_of_a_step_and_cpu_does_not(config):
    config["num_microbatches"] = 4
    assert plan_on_gpu(config, 80).max_microbatch_tokens == 4 * config["seq_len"]
    assert plan_on_gpu(config, 80, world_size=2).max_microbatch_tokens == 4 * config["seq_len"]
    inputs = runs.run_preflight_for(config)
    cpu_plan = plan_memory(inputs, torch.device("cpu"), (1, 1), "float32", 80 * GIB)
    assert cpu_plan.max_microbatch_tokens == config["seq_len"]


def test_gpu_plan_counts_a_shared_prompt_once(config, tmp_path):
    prompt = list(range(1, 301))
    rows = [{"input_ids": [*prompt, index + 1, 7, 8, 9]} for index in range(64)]
    config["data"] = {"data": str(tiny.write_rows(tmp_path / "shared.jsonl", rows))}
    plan = plan_on_gpu(config, 80, seq_len=304, num_microbatches=16)
    assert plan.max_microbatch_tokens == 384  # 300 + 16 × 4, rounded up
    assert plan.for_compiled_blocks().estimate.activations < plan.estimate.activations


def test_cuda_graphs_get_only_the_unused_memory():
    workload = Workload(hf.parse_config(MISTRAL_7B), LoraConfig(16, 2.0), "cuda", 1, 1, 512)
    config = ParallelConfig(torch.bfloat16)
    estimate = estimate_memory(workload.as_compiled, config, 2048)
    none, some, every = (
        count_graph_tokens(workload, config, 2048, (estimate.peak + spare_bytes) / 0.95)
        for spare_bytes in (0, estimate.activations / 2, 2 * estimate.activations)
    )
    assert none == 0 < some < 1024 < 2048 < every


def test_gpu_microbatch_grows_with_the_budget_and_never_causes_recomputation():
    workload = Workload(hf.parse_config(MISTRAL_7B), LoraConfig(16, 2.0), "cuda", 1, 1, 512)
    requested = ParallelConfig(torch.bfloat16, "auto")
    limits = []
    for budget_gib in [*range(18, 80, 2), 1000]:
        budget = budget_gib * GIB
        config, limit, _ = choose_parallel_config(workload, requested, 3 * 2**16, "auto", budget)
        assert config == choose_parallel_config(workload, requested, 2048, "auto", budget)[0]
        limits.append(limit)
    assert limits == sorted(limits)
    assert (limits[0], limits[-1]) == (2048, 3 * 2**13)


@pytest.mark.parametrize(
    ("free_fraction", "total_bytes", "is_plan_kept"),
    [(4, 2**40, True), (4, 2**41, False), (0.999, 2**40, True)],
    ids=["more_free_memory", "other_hardware", "less_free_memory"],
)
def test_resumed_run_keeps_its_plan_on_the_same_hardware(
    free_fraction, total_bytes, is_plan_kept, config, tmp_path, monkeypatch
):
    config |= {"batch_size": 4, "num_microbatches": 1, "ckpt_freq": 2}
    inputs = runs.run_preflight_for(config)
    plan = plan_memory(inputs, torch.device("cpu"), (1, 1), "float32", math.inf)
    # Half of the step fits exactly, after recomputation.
    recomputing = replace(plan.parallel_config, recomputed_block_count=plan.workload.model.n_layers)
    free_bytes = math.ceil(estimate_memory(plan.workload, recomputing, 160).peak / 0.95)
    monkeypatch.setattr(hardware, "get_total_memory", lambda *_: 2**40)
    monkeypatch.setattr(hardware, "get_free_memory", lambda *_: free_bytes)
    expected = finetune.train(config, device="cpu", run_dir=tmp_path / "unbroken")

    monkeypatch.setattr(hardware, "get_total_memory", lambda *_: total_bytes)
    monkeypatch.setattr(hardware, "get_free_memory", lambda *_: int(free_fraction * free_bytes))
    checkpoint = expected.run_dir / "checkpoints/checkpoint_000002"
    actual = finetune.train(config, device="cpu", resume_from=checkpoint)
    log = (actual.run_dir / "logs/train.log").read_text()
    assert ("microbatches of 160 tokens" in log) == is_plan_kept
    weights = [runs.load_saved_weights(result.checkpoint) for result in (actual, expected)]
    assert (runs.compute_relative_error(*weights) == 0) == is_plan_kept


def test_evaluation_shards_the_weights_only_if_they_do_not_fit():
    two_gpus = Workload(hf.parse_config(MISTRAL_7B), None, "cuda", 2, 2, 512, is_training=False)
    requested = ParallelConfig(torch.bfloat16, "auto")
    for budget_gib, quantize, sharding in (
        (24, "none", "adapters"),
        (14, "none", "full"),
        (14, "nf4", "adapters"),
    ):
        config, _, estimate = choose_parallel_config(
            two_gpus, replace(requested, quantize=quantize), 2048, "auto", budget_gib * GIB
        )
        assert config.sharding == sharding
        assert estimate.optimizer == 0
        assert estimate.peak < budget_gib * GIB


def test_run_above_budget_is_rejected_with_settings_that_fit(config_file, run_command, tmp_path):
    model_directory = tiny.save_tokenizer(tmp_path / "7b")
    (model_directory / "config.json").write_text(json.dumps(MISTRAL_7B))
    arguments = [
        config_file,
        f"model_id_or_path={model_directory}",
        "dtype=bfloat16",
        "device=cuda",
    ]
    plan = json.loads(run_command("check", *arguments, "memory_gib=24", "--json").out)
    assert 14 < plan["memory_gib_per_rank"] < 18
    assert 13.4 < plan["memory_gib"]["weights"] < 13.7

    with pytest.raises(UserError, match="would fit: quantize=nf4") as error:
        run_command("check", *arguments, "memory_gib=8")
    gpu_count = re.search(r"(\d+) GPUs", str(error.value))[1]
    for remedy in ("quantize=nf4", f"--ranks={gpu_count}"):
        run_command("check", *arguments, "memory_gib=8", remedy)
    with pytest.raises(UserError, match="would fit"):
        run_command("train", *arguments, "device=cpu", "memory_gib=8", "random_init=true")


def test_remedies_list_only_the_smallest_gpu_count():
    workload = Workload(hf.parse_config(MISTRAL_7B), None, "cuda", 1, 1, max_sample_length=512)
    remedies = list_remedies(workload, ParallelConfig(torch.bfloat16, "auto"), 512, 40 * GIB)
    assert [remedy.partition(" (")[0] for remedy in remedies if "GPUs" in remedy] == ["4 GPUs"]


def test_out_of_memory_error_suggests_remedy_and_keeps_checkpoints(config):
    with (
        before_step(3, lambda _: torch.empty(2**50)),
        pytest.raises(UserError, match="memory_gib="),
    ):
        finetune.train(config, ckpt_freq=2)
    assert runs.list_saved_steps(config["run_dir"]) == [2]


def test_gpu_run_is_rejected_if_snapshot_exceeds_host_memory():
    workload = Workload(hf.parse_config(MISTRAL_7B), None, "cuda", 8, 8, max_sample_length=512)
    requested = ParallelConfig(torch.bfloat16, "full")
    budget = 80 * GIB
    selection = choose_parallel_config(workload, requested, 512, "auto", budget)
    memory_plan = MemoryPlan(workload, requested, *selection, budget)
    # The weights and Adam's two moments take 12 bytes for each of 7.25e9 parameters, over 8 ranks.
    memory_plan.validate_host_memory(saves=True, free_bytes=10.2 * GIB)
    memory_plan.validate_host_memory(saves=False, free_bytes=GIB)
    with pytest.raises(UserError, match=r"10\.1 GiB of the host's"):
        memory_plan.validate_host_memory(saves=True, free_bytes=10 * GIB)
    offloaded_plan = replace(memory_plan, parallel_config=replace(requested, cpu_offload=True))
    with pytest.raises(UserError, match="cpu_offload=false"):
        offloaded_plan.validate_host_memory(saves=False, free_bytes=13 * GIB)
