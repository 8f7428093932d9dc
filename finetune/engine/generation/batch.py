"""The running batch: launches each pass, and hands its tokens to the completions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.engine.generation.passes import PassRunner
from finetune.engine.generation.prefill import plan_prefill
from finetune.engine.generation.scheduler import ScheduledSequence, Scheduler
from finetune.engine.generation.static_step import StaticStepRunner, round_up_batch_size
from finetune.engine.generation.workspace import Workspace
from model.packed_batch import to_device


class _LaunchedPass:
    """A pass whose samples are being copied to the host. `sequences` is by column of `samples`."""

    def __init__(self, sequences: dict[int, ScheduledSequence], samples: Tensor) -> None:
        self.sequences = sequences
        self._samples = samples.to("cpu", non_blocking=True, copy=True)
        self._event = None
        if samples.is_cuda:
            self._event = torch.cuda.current_stream(samples.device).record_event()

    def wait_for_samples(self) -> list[list[float]]:
        """Wait for this pass only, while later ones keep the device busy."""
        if self._event is not None:
            self._event.synchronize()
        return self._samples.tolist()


@dataclass(frozen=True)
class RunningBatch:
    """Runs sequences on one workspace, until each has ended or reached its `token_limit`.

    Attributes:
        static_steps: Runs the decode steps. Without it, they run eagerly and are not padded.
        append_token: Takes a sequence, a token and its log-probability, and updates the completion.
    """

    scheduler: Scheduler
    runner: PassRunner
    workspace: Workspace
    static_steps: StaticStepRunner | None
    max_prefill_tokens: int
    append_token: Callable[[ScheduledSequence, int, float], None]

    def run_passes(self) -> Iterator[list[ScheduledSequence]]:
        """Yield the sequences that have gained a token. Eager steps yield exactly once per pass."""
        if self.static_steps is None:
            while self.scheduler.has_work:
                yield self._collect_tokens(self._launch_pass())
            return
        # Tokens are fed back on the device, so a pass is launched before the host reads the
        # previous one. A sequence that has just ended computes one more token, which is ignored.
        launched: _LaunchedPass | None = self._launch_pass()
        while launched is not None:
            previous = launched
            launched = self._launch_pass() if self.scheduler.has_work else None
            yield self._collect_tokens(previous)

    def _launch_pass(self) -> _LaunchedPass:
        admitted = self.scheduler.admit_sequences(self.max_prefill_tokens)
        launched = self._launch_prefill(admitted) if admitted else self._launch_decode_step()
        self.scheduler.record_pass(list(launched.sequences.values()))
        return launched

    def _launch_prefill(self, sequences: Sequence[ScheduledSequence]) -> _LaunchedPass:
        cache = self.workspace.cache
        prefill = plan_prefill(sequences, cache.layout, self.runner.model.config)
        rows = to_device(np.array([sequence.row for sequence in sequences]), cache.device)
        counters = to_device(np.array([sequence.counter for sequence in sequences]), cache.device)
        _, samples = self.runner.run_prefill(prefill, rows, counters)
        self.workspace.token_ids.index_copy_(0, rows, samples[0].long())
        return _LaunchedPass(dict(enumerate(sequences)), samples)

    def _launch_decode_step(self) -> _LaunchedPass:
        scheduler = self.scheduler
        workspace = self.workspace
        batch_size = len(scheduler.running)
        if self.static_steps is not None:
            batch_size = min(round_up_batch_size(batch_size), workspace.cache.layout.row_count)
        if moves := scheduler.compact_rows(batch_size):
            workspace.move_rows(moves)
        inputs = to_device(scheduler.get_decode_inputs(batch_size), workspace.cache.device)
        if self.static_steps is None:
            _, samples = self.runner.run_decode_step(inputs)
        else:
            remaining_steps = scheduler.count_remaining_steps()
            samples = self.static_steps.run_step(
                self.runner, workspace.captured, inputs, remaining_steps
            )
        workspace.token_ids[:batch_size] = samples[0]
        return _LaunchedPass(dict(scheduler.running), samples)

    def _collect_tokens(self, launched: _LaunchedPass) -> list[ScheduledSequence]:
        tokens, logprobs = launched.wait_for_samples()
        if math.isnan(sum(logprobs)):
            self.workspace.cache.remove_non_finite_values()
        updated = []
        for index, sequence in launched.sequences.items():
            if sequence.completion.finish_reason is None:
                self.append_token(sequence, int(tokens[index]), logprobs[index])
                updated.append(sequence)
            if sequence.completion.finish_reason is not None:
                self.scheduler.release_sequence(sequence)
        return updated
