"""The engine's interface, and what a call does around its running batches."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.core import hardware
from finetune.engine.generation.batch import RunningBatch
from finetune.engine.generation.layout import choose_layout, measure_unused_memory, round_up_size
from finetune.engine.generation.passes import PassRunner
from finetune.engine.generation.requests import Completion, Request
from finetune.engine.generation.sampling import COUNTERS_PER_TOKEN, SamplingConfig
from finetune.engine.generation.scheduler import ScheduledSequence, Scheduler
from finetune.engine.generation.segments import find_segments
from finetune.engine.generation.static_step import StaticStepRunner
from finetune.engine.generation.workspace import Workspace
from finetune.engine.parallel import ParallelModel
from model.generation_cache import CacheLayout
from model.initialization import derive_seed
from model.layers.feed_forward import can_capture_experts
from model.ops import graphs
from model.ops.decoding import PrepackedWeights

# cuDNN is left out: it builds a kernel for each sequence length.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_BATCH_SIZES = {"cpu": 64, "cuda": 256}
# The rest of the free memory is for activations.
_CACHE_MEMORY_FRACTION = 0.5
# A row's logits and the temporaries of sampling, per token of the vocabulary.
_SAMPLING_BYTES_PER_TOKEN = 32
# A generous `max_tokens` must not shrink the batch, so the cache reserves at most this many new
# tokens, or the sequence's length. A sequence that needs more continues in the next round.
_MIN_ROUND_TOKENS = 2048
_POLL_INTERVAL_SECONDS = 0.5
_GREEDY = SamplingConfig()


@dataclass
class Conversation:
    """Keeps a cache between calls, so that a single prompt computes only its new tokens.

    The weights and `adapted` must be the same in all of those calls.
    """

    idle_workspaces: list[Workspace] = field(default_factory=list)


@dataclass
class _Call:
    """The arguments of `GenerationEngine.stream`, and the workspace that only this call uses."""

    requests: Sequence[Request]
    sampling: SamplingConfig
    has_ended: Callable[[Completion], bool] | None
    adapted: bool
    workspace: Workspace | None
    unfinished_count: int


class GenerationEngine:
    """Generates tokens for many requests, which join and leave a running batch.

    An engine may outlive weight updates: each call first refreshes its copies of the trainable
    parameters. Calls may be interleaved or abandoned, because each has its own cache.

    Args:
        max_batch_size: The most sequences that run together. The default depends on the device.
        max_cache_bytes: The default is half of the free memory. One sequence runs in any case.
        max_idle_bytes: A larger cache is freed after its call, with its graphs.
        max_prefill_tokens: The most prompt tokens in one pass, unless one prompt is longer.
        compile: Whether to compile captured steps. "auto" does so once that saves time.
    """

    def __init__(
        self,
        parallel_model: ParallelModel,
        *,
        max_batch_size: int | None = None,
        max_cache_bytes: int | None = None,
        max_idle_bytes: float = math.inf,
        max_prefill_tokens: int = 2048,
        compile: bool | str = "auto",
    ) -> None:
        self._parallel_model = parallel_model
        self._model = model = parallel_model.model
        self._device = device = parallel_model.distributed.device
        self._max_batch_size = max_batch_size or _MAX_BATCH_SIZES[device.type]
        self._max_cache_bytes = max_cache_bytes
        self._max_idle_bytes = max_idle_bytes
        self._max_prefill_tokens = max_prefill_tokens
        self._static_steps = None
        if (
            not parallel_model.is_base_sharded
            and graphs.create_pool(device) is not None
            and can_capture_experts(model.config, device, model.dtype)
        ):
            self._static_steps = StaticStepRunner(model, compile, device.type)
        self._uses_cpu_kernels = device.type == "cpu" and self._static_steps is None
        self._prepacked = PrepackedWeights(self._uses_cpu_kernels)
        self._idle_workspaces: list[Workspace] = []

    def generate(
        self, requests: Sequence[Request], *arguments: Any, **options: Any
    ) -> list[Completion]:
        """Return the completions in the order of `requests`. The arguments are as in `stream`."""
        completions: dict[int, Completion] = {}
        with closing(self.stream(requests, *arguments, **options)) as updates:
            for updated in updates:
                completions.update((item.index, item) for item in updated if item.finish_reason)
        return [completions[index] for index in range(len(requests))]

    def stream(
        self,
        requests: Sequence[Request],
        sampling: SamplingConfig = _GREEDY,
        has_ended: Callable[[Completion], bool] | None = None,
        *,
        adapted: bool = True,
        conversation: Conversation | None = None,
        poll: Callable[[], None] | None = None,
    ) -> Generator[list[Completion]]:
        """After each pass, yield the completions that have gained a token.

        Collective operation. Ranks may pass different requests, or none.

        Args:
            has_ended: Is called after each token, and returns whether that was the last.
            adapted: Whether LoRA adapters are applied.
            poll: Is called on all ranks together, at least twice a second. It may raise to stop.
        """
        idle_workspaces = conversation.idle_workspaces if conversation else self._idle_workspaces
        call = _Call(requests, sampling, has_ended, adapted, None, len(requests))
        with suppress(IndexError):
            call.workspace = idle_workspaces.pop()
            if conversation is None:
                call.workspace.cached_tokens.clear()
        try:
            self._refresh_weights()
            with closing(self._run_rounds(call)) as passes:
                yield from self._run_with_other_ranks(call, passes, poll)
        finally:
            self._parallel_model.reshard()
            if call.workspace is not None and (conversation or self._should_keep(call.workspace)):
                idle_workspaces[:] = [call.workspace]

    def release_memory(self) -> None:
        """Free the cache, the graphs and the copies of trainable weights, for use by training."""
        self._idle_workspaces.clear()
        self._prepacked.discard_trainable_weights()

    def _should_keep(self, workspace: Workspace) -> bool:
        """A cache is cheap to allocate again, unless graphs depend on it."""
        is_small = self._count_bytes(workspace.cache.layout) <= self._max_idle_bytes
        return self._static_steps is not None and is_small

    def _refresh_weights(self) -> None:
        if self._parallel_model.is_base_sharded:
            return
        self._prepacked.discard_trainable_weights()
        # Weights that FSDP all-gathered in inference mode could not be trained afterwards.
        with torch.inference_mode(False), torch.no_grad():
            self._parallel_model.call_unsharded(self._prepack_weights)

    def _prepack_weights(self) -> None:
        model = self._model
        self._prepacked.refresh_adapters()
        if self._prepacked.is_complete:
            return
        # Quantized weights are never copied, and on a GPU no frozen weight is.
        copied_count = sum(
            parameter.numel()
            for parameter in model.parameters()
            if parameter.is_floating_point()
            and (parameter.is_cpu or parameter.requires_grad or parameter.dtype != model.dtype)
        )
        distributed = self._parallel_model.distributed
        free_bytes = hardware.get_free_memory(self._device, distributed.local_world_size)
        if 4 * copied_count * model.dtype.itemsize < free_bytes:
            groups = [group for block in model.blocks for group in block.list_dense_groups()]
            self._prepacked.pack(groups, model.output_weight, model.dtype)

    def _run_with_other_ranks(
        self, call: _Call, passes: Iterator[list[Completion]], poll: Callable[[], None] | None
    ) -> Iterator[list[Completion]]:
        """Advance `passes` until no rank has work. A sharded base makes each pass a collective."""
        parallel_model = self._parallel_model
        is_sharded = parallel_model.is_base_sharded
        idle_passes = self._run_idle_passes()
        poll_time = 0.0
        while True:
            if is_sharded or not call.unfinished_count or time.monotonic() > poll_time:
                if poll is not None:
                    poll()
                if not parallel_model.distributed.all_reduce_max(call.unfinished_count)[0]:
                    return
                poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
            updated: list[Completion] = []
            with self._select_torch_modes():
                if is_sharded:
                    source = passes if call.unfinished_count else idle_passes
                    updated = parallel_model.call_unsharded(partial(next, source))
                elif call.unfinished_count:
                    updated = next(passes)
            if updated:
                yield updated

    @contextmanager
    def _select_torch_modes(self) -> Iterator[None]:
        """Set the modes for one pass. They must not stay set while the caller's code runs."""
        # Inference mode shortens each operator call, but FSDP and the compiler need plain tensors.
        is_plain = self._parallel_model.is_base_sharded or not self._uses_cpu_kernels
        kernels = nullcontext() if self._uses_cpu_kernels else sdpa_kernel(_ATTENTION_BACKENDS)
        with torch.inference_mode(not is_plain), torch.no_grad(), kernels:
            yield

    def _run_idle_passes(self) -> Iterator[list[Completion]]:
        """Yield after each pass, whose purpose is to take part in the other ranks' all-gathers."""
        call = _Call([Request([0], 1)], _GREEDY, None, False, None, 1)
        while True:
            next(self._run_rounds(call))
            yield []

    def _run_rounds(self, call: _Call) -> Generator[list[Completion]]:
        """Yield after each pass. A round plans a cache for all unfinished requests, and runs."""
        completions = [Completion(index) for index in range(len(call.requests))]
        while completions:
            sequences = [self._create_sequence(call, completion) for completion in completions]
            prompts = [sequence.prompt for sequence in sequences]
            segments = find_segments(prompts, self._model.config.longrope_threshold)
            for sequence, chain in zip(sequences, segments, strict=True):
                sequence.segments = chain
            for updated in self._create_batch(call, sequences).run_passes():
                yield [sequence.completion for sequence in updated]
            completions = [item for item in completions if item.finish_reason is None]

    def _count_max_tokens(self, request: Request) -> int:
        free_positions = self._model.config.max_positions - len(request.prompt)
        return int(max(min(request.max_tokens, free_positions), 1))

    def _create_sequence(self, call: _Call, completion: Completion) -> ScheduledSequence:
        request = call.requests[completion.index]
        prompt = np.array([*request.prompt, *completion.tokens], np.int64)
        token_limit = self._count_max_tokens(request) - len(completion.tokens)
        token_limit = min(token_limit, max(len(prompt), _MIN_ROUND_TOKENS))
        threshold = self._model.config.longrope_threshold
        if threshold and len(prompt) <= threshold:
            # Above the LongRoPE threshold, the earlier tokens get other frequencies too.
            token_limit = min(token_limit, threshold + 1 - len(prompt))
        counter = derive_seed(int(request.seed)) + len(completion.tokens) * COUNTERS_PER_TOKEN
        return ScheduledSequence(completion, prompt, token_limit, counter)

    def _create_batch(self, call: _Call, sequences: list[ScheduledSequence]) -> RunningBatch:
        if call.workspace is not None and len(sequences) == 1:
            call.workspace.keep_common_prefix(sequences[0].prompt)
            sequences[0].reused_length = len(call.workspace.cached_tokens)
        elif call.workspace is not None:
            call.workspace.cached_tokens.clear()
        workspace = self._reserve_workspace(call, sequences)
        max_length = max(len(sequence.prompt) + sequence.token_limit for sequence in sequences)
        workspace.prepare(round_up_size(max_length), self._list_weight_addresses())
        sampling = call.sampling
        temperature, top_p = workspace.sampling_values
        runner = PassRunner(
            self._model,
            self._prepacked,
            call.adapted,
            workspace.cache,
            workspace.rotation_tables,
            workspace.token_ids,
            max_length=None if self._uses_cpu_kernels else workspace.max_length,
            temperature=temperature.fill_(sampling.temperature) if sampling.is_random else None,
            top_p=top_p.fill_(sampling.top_p) if sampling.uses_top_p else None,
        )
        return RunningBatch(
            Scheduler(sequences, workspace.cache.layout),
            runner,
            workspace,
            self._static_steps,
            self._max_prefill_tokens,
            partial(self._append_token, call, len(sequences) == 1),
        )

    def _list_weight_addresses(self) -> tuple[int, ...]:
        """Return a value that changes whenever a graph would read weights that have moved."""
        if self._static_steps is None:
            return ()
        addresses = [parameter.data_ptr() for parameter in self._model.parameters()]
        return self._prepacked.version, *addresses

    def _reserve_workspace(self, call: _Call, sequences: list[ScheduledSequence]) -> Workspace:
        """Keep the call's workspace if it is large enough, or else replace it."""
        layout = choose_layout(sequences, self._max_batch_size, fits=lambda _: True)
        if call.workspace is not None and call.workspace.cache.layout.contains(layout):
            return call.workspace
        held_bytes = self._count_bytes(call.workspace.cache.layout) if call.workspace else 0
        max_bytes = self._max_cache_bytes or _CACHE_MEMORY_FRACTION * (
            held_bytes + measure_unused_memory(self._parallel_model.distributed)
        )
        layout = choose_layout(
            sequences, self._max_batch_size, lambda layout: self._count_bytes(layout) <= max_bytes
        )
        if call.workspace is not None and call.workspace.cache.layout.contains(layout):
            return call.workspace
        # The old cache is freed first, unless it has a prefix to copy.
        previous = call.workspace if sequences[0].reused_length else None
        call.workspace = None
        workspace = Workspace(self._model, layout, self._device)
        if previous is not None:
            workspace.cache.copy_rows(previous.cache, [(0, 0, len(previous.cached_tokens))])
            workspace.cached_tokens = previous.cached_tokens
        call.workspace = workspace
        return workspace

    def _count_bytes(self, layout: CacheLayout) -> int:
        config = self._model.config
        sampling_bytes = layout.row_count * config.vocab_size * _SAMPLING_BYTES_PER_TOKEN
        return layout.count_bytes(config, self._model.dtype) + sampling_bytes

    def _append_token(
        self, call: _Call, is_alone: bool, sequence: ScheduledSequence, token: int, logprob: float
    ) -> None:
        completion = sequence.completion
        if is_alone and call.workspace is not None:
            # The cache now holds all tokens before this one.
            cached_tokens = call.workspace.cached_tokens
            if len(cached_tokens) < len(sequence.prompt):
                cached_tokens[:] = sequence.prompt.tolist()
            else:
                cached_tokens.append(completion.tokens[-1])
        completion.tokens.append(token)
        completion.logprobs.append(logprob)
        if math.isnan(logprob):
            completion.finish_reason = "non_finite"
        elif call.has_ended is not None and call.has_ended(completion):
            completion.finish_reason = "stop"
        elif len(completion.tokens) == self._count_max_tokens(call.requests[completion.index]):
            completion.finish_reason = "length"
        if completion.finish_reason is not None:
            call.unfinished_count -= 1
