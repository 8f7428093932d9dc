"""Compiles and captures decode steps when that saves time, and checks each against eager code."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.engine.compilation import should_compile
from finetune.engine.generation.passes import PassRunner
from finetune.engine.generation.sampling import sample_tokens
from finetune.engine.generation.scheduler import COUNTER, WRITE_SLOT
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import Linear
from model.ops import graphs
from model.ops.prepacking import uses_fp8_kernel
from model.static.verification import (
    MismatchError,
    assert_close,
    choose_tolerance,
    warn_about_fallback,
)
from model.transformer import Transformer

# Up to the last size, a step costs little more than reading the weights, so few sizes suffice.
_SMALL_BATCH_SIZES = (1, 4, 16, 64)
# A capture and its check cost about this many eager steps.
_CAPTURE_COST_STEPS = 4
# Estimates for an H100: the time to compile one shape, and what fused kernels save in a step.
_COMPILE_SECONDS = 20
_SAVED_SECONDS_PER_BLOCK = 15e-6
_SAVED_SECONDS_PER_DEQUANTIZED_WEIGHT = 4e-12
_MAX_LOGPROB_ERROR = 1e-3


def round_up_batch_size(row_count: int) -> int:
    """Return the smallest static batch size that has `row_count` rows."""
    if row_count > _SMALL_BATCH_SIZES[-1]:
        return 2 ** (row_count - 1).bit_length()
    return next(size for size in _SMALL_BATCH_SIZES if size >= row_count)


class _CapturedStep(NamedTuple):
    replay: Callable[[], None]
    inputs: Tensor
    samples: Tensor
    is_compiled: bool


class CapturedSteps:
    """The graphs that read one cache and one set of weights, and the memory that they share."""

    def __init__(self, device: torch.device) -> None:
        self.pool = graphs.create_pool(device)
        self.by_shape: dict[Hashable, _CapturedStep] = {}


class StaticStepRunner:
    """Runs each decode step in the fastest form that has passed its check."""

    def __init__(self, model: Transformer, compile_setting: bool | str, device_type: str) -> None:
        self._can_capture = True
        self._can_compile: bool | None = None  # None until a step first needs the compiler.
        self._compile_setting = compile_setting
        self._device_type = device_type
        self._step_counts: Counter[Hashable] = Counter()
        self._compile_cost_steps = 0.0
        if compile_setting == "auto":
            self._compile_cost_steps = _COMPILE_SECONDS / _estimate_saved_seconds(model)

    def run_step(
        self, runner: PassRunner, captured: CapturedSteps, inputs: Tensor, remaining_steps: int
    ) -> Tensor:
        """Return the samples of `runner.run_decode_step`, which the next step may overwrite.

        `remaining_steps` is the most steps that the running sequences can still take.
        """
        options = (runner.adapted, runner.temperature is None, runner.top_p is None)
        shape = (inputs.shape, runner.cache.layout, runner.max_length, options)
        self._step_counts[shape] += 1
        # The steps so far predict later calls, and sequences often end before their limit.
        expected_steps = self._step_counts[shape] + remaining_steps / 2
        step = captured.by_shape.get(shape)
        if self._can_capture and expected_steps > _CAPTURE_COST_STEPS:
            is_compiled = expected_steps > self._compile_cost_steps and self._has_compiler()
            if step is None or (is_compiled and not step.is_compiled):
                step = self._capture_step(runner, captured, inputs, is_compiled)
        if step is None:
            return runner.run_decode_step(inputs)[1]
        captured.by_shape[shape] = step
        step.inputs.copy_(inputs)
        step.replay()
        return step.samples

    def _has_compiler(self) -> bool:
        if self._can_compile is None:
            self._can_compile = should_compile(self._compile_setting, self._device_type, True)
        return self._can_compile

    def _capture_step(
        self, runner: PassRunner, captured: CapturedSteps, inputs: Tensor, is_compiled: bool
    ) -> _CapturedStep | None:
        """Return a checked graph, or None. The cache is left as it was."""
        assert captured.pool is not None
        inputs = inputs.clone()
        checker = _StepChecker(runner, inputs)
        if not checker.is_finite:
            return None

        def run_step() -> tuple[Tensor, Tensor]:
            return runner.run_decode_step(inputs, is_compiled)

        try:
            if is_compiled:
                try:
                    with warnings.catch_warnings():
                        # The compiler reports a choice of kernel for the sampler's few long rows.
                        warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
                        results = captured.pool.warm_up(run_step)
                    checker.check(*results)
                except Exception as error:
                    warn_about_fallback(
                        "compiling the decode step failed", error, "it continues uncompiled"
                    )
                    self._can_compile = is_compiled = False
                    checker.restore_cache()
            if not is_compiled:
                captured.pool.warm_up(run_step)
                checker.restore_cache()
            replay, (logits, samples) = captured.pool.capture(run_step)
            replay()
            checker.check(logits, samples)
        except Exception as error:
            warn_about_fallback("capturing the decode step failed", error, "it runs without graphs")
            self._can_capture = False
            captured.by_shape.clear()
            checker.restore_cache()
            return None
        return _CapturedStep(replay, inputs, samples, is_compiled)


class _StepChecker:
    """Holds the eager result of a step, and undoes the step's writes to the cache."""

    def __init__(self, runner: PassRunner, inputs: Tensor) -> None:
        self._runner = runner
        self._counters = inputs[:, COUNTER]
        slots = inputs[:, WRITE_SLOT]
        self._slots = slots[slots != runner.cache.layout.scratch_slot]
        self._initial_state = runner.cache.read_state(self._slots)
        self._logits, _ = runner.run_decode_step(inputs)
        self._final_state = runner.cache.read_state(self._slots)
        self.is_finite = math.isfinite(self._logits.norm().item())
        self.restore_cache()

    def restore_cache(self) -> None:
        self._runner.cache.write_state(self._slots, self._initial_state)

    def check(self, logits: Tensor, samples: Tensor) -> None:
        """Raise an error unless a step that has just run equals the eager one. Undo the step."""
        runner = self._runner
        state = runner.cache.read_state(self._slots)
        self.restore_cache()
        tolerance = max(
            choose_tolerance(block, runner.model.dtype) for block in runner.model.blocks
        )
        assert_close([logits], [self._logits], tolerance, "the output")
        assert_close(state, self._final_state, tolerance, "the cache")
        # Rounding errors in the logits may change a token, so both sample from the same logits.
        expected_samples = sample_tokens(logits, self._counters, runner.temperature, runner.top_p)
        if (samples - expected_samples).nan_to_num().abs().max().item() > _MAX_LOGPROB_ERROR:
            raise MismatchError("the sampled tokens differ")


def _estimate_saved_seconds(model: Transformer) -> float:
    """Estimate how much shorter compilation makes one captured step."""
    dequantized_count = sum(
        len(module.weight) * module.quantizer.in_features
        for module in model.modules()
        if isinstance(module, Linear | ExpertLinear)
        and module.quantizer.is_quantized
        and not (isinstance(module, Linear) and uses_fp8_kernel([module.weight], module.quantizer))
    )
    block_seconds = model.config.n_layers * _SAVED_SECONDS_PER_BLOCK
    return block_seconds + dequantized_count * _SAVED_SECONDS_PER_DEQUANTIZED_WEIGHT
