"""The config key `compile`."""

import math
import os
import shutil
import warnings

import numpy as np
import pytest
import torch

import finetune
from benchmarks.harness.cases import LLAMA_8B, QWEN_06B
from finetune.data.microbatches import Microbatch
from finetune.data.samples import Sample
from finetune.engine import compilation
from finetune.engine.parallel import ParallelConfig
from finetune.training import builder, compilation_plan, signals
from finetune.training.trainer import Trainer
from model.config import LoraConfig
from model.formats import hf
from model.ops.compilation import run_eagerly
from tests.support import runs, tiny
from tests.support.faults import before_step
from tests.support.ranks import run_on_ranks
from tests.support.recorded_graphs import install_recorded_graphs

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def test_generated_code_matches_eager_run_without_recompiling(config, tmp_path):
    config |= {"max_steps": 8, "checkpoint": True}
    config["lora"]["dropout"] = 0.2
    expected = finetune.train(config, run_dir=tmp_path / "eager")

    def train_compiled():
        warnings.filterwarnings("error", ".*uncompiled")
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        result = finetune.train(config, compile=True)
        return result, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    ((actual, graph_count),) = run_on_ranks(1, train_compiled)
    runs.assert_same_run(actual, expected)
    assert graph_count == 2  # The block and the loss.


@pytest.mark.parametrize("sharding", ["adapters", "full"])
def test_static_step_on_two_ranks_matches_eager_run(sharding, config, tmp_path, monkeypatch):
    config |= {"sharding": sharding, "max_steps": 5}
    if sharding == "full":  # Its layers differ, which the guards of shared code must notice.
        config["model_id_or_path"] = str(tiny.save_model(tmp_path / "base", "ministral"))
    expected = finetune.train(config, run_dir=tmp_path / "eager", num_microbatches=4)
    stand_in = install_recorded_graphs(monkeypatch)
    monkeypatch.setattr("finetune.engine.forward.compile_pointwise", run_eagerly)  # Saves time.
    # A slow microbatch polls for signals between its blocks, and is not captured.
    monkeypatch.setattr(signals, "_POLL_INTERVAL_SECONDS", math.inf)

    def train_compiled():
        warnings.filterwarnings("error", ".*(uncompiled|without graphs)")
        return finetune.train(config, compile=True), stand_in.replay_count

    (actual, replay_count), _ = run_on_ranks(2, train_compiled)
    runs.assert_same_run(actual, expected)
    assert (replay_count > 10) == (sharding == "adapters")


def test_step_reads_from_the_device_once(config):
    reads = []
    train_step = Trainer.train_step

    class ReadCounter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*arguments, **options or {})

    def count_reads(trainer):
        with ReadCounter():
            train_step(trainer, 4)
        raise ZeroDivisionError

    with before_step(4, count_reads), pytest.raises(ZeroDivisionError):
        finetune.train(config, compile=False)
    assert reads == ["cpu"]


def test_broken_compiler_on_one_rank_continues_uncompiled(config, tmp_path, monkeypatch):
    config["sharding"] = "full"
    expected = finetune.train(config, run_dir=tmp_path / "eager", num_microbatches=4)

    def train_with_broken_compiler():
        is_broken = os.environ["RANK"] == "1"
        monkeypatch.setattr("model.ops.compilation.BACKEND", "broken" if is_broken else "eager")
        with warnings.catch_warnings(record=True) as caught:
            result = finetune.train(config, compile=True)
        return result, any("continues uncompiled" in str(item.message) for item in caught)

    (actual, has_first_warned), (_, has_second_warned) = run_on_ranks(2, train_with_broken_compiler)
    assert has_second_warned and not has_first_warned
    runs.assert_same_run(actual, expected)


def test_compiler_is_required_only_if_compile_is_true(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not compilation.should_compile("auto", "cpu", saves_time=True)
    with pytest.raises(finetune.UserError, match="compiler"):
        compilation.should_compile(True, "cpu", saves_time=False)


def test_auto_counts_a_warm_cache_and_keeps_a_resumed_runs_choice(config, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    compiled_runs = []
    monkeypatch.setattr(builder, "enable_compilation", lambda *_: compiled_runs.append(True))

    def is_compiled(saved_seconds, name, stop_step=2):
        monkeypatch.setattr(compilation_plan, "_estimate_run_savings", lambda *_: saved_seconds)
        compiled_runs.clear()

        def stop(trainer):
            trainer.checkpointer.wait()
            raise ZeroDivisionError

        with before_step(stop_step, stop), pytest.raises(ZeroDivisionError):
            finetune.train(config, run_dir=tmp_path / name, ckpt_freq=1)
        return bool(compiled_runs)

    assert not is_compiled(20, "cold")
    assert is_compiled(100, "long")
    assert is_compiled(20, "warm")
    assert not is_compiled(20, "cold", stop_step=3)
    assert is_compiled(0, "warm", stop_step=3)


def test_gpu_savings_come_from_launches_in_small_steps_and_bytes_in_large_ones():
    def estimate(hf_config, token_count, quantize="none"):
        sample = Sample(np.arange(token_count), np.arange(token_count) > 0)
        return compilation_plan.estimate_gpu_savings(
            hf.parse_config(hf_config),
            LoraConfig(16, 2.0),
            ParallelConfig(torch.bfloat16, quantize=quantize),
            1,
            Microbatch.from_samples([sample], [0]),
            compilation_plan.DeviceSpeed(7e14, 2.8e12),
        )

    assert estimate(QWEN_06B, 256) > estimate(QWEN_06B, 2048) > 0.02
    assert estimate(LLAMA_8B, 16384) == pytest.approx(2 * estimate(LLAMA_8B, 8192), rel=0.01)
    assert estimate(LLAMA_8B, 8192, "fp8") > 3 * estimate(LLAMA_8B, 8192)
