"""The training loop and the optimizer step."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.checkpointing.checkpointer import Checkpointer
from finetune.checkpointing.state import TrainerState
from finetune.core import hardware
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import Console
from finetune.core.distributed import DistributedContext
from finetune.core.errors import Stopped, UserCodeError, UserError
from finetune.core.run_directory import RunDirectory
from finetune.data.sample_groups import list_samples
from finetune.data.samples import Sample
from finetune.engine import flops
from finetune.engine.forward import add_by_sample
from finetune.engine.optimizer import Optimizer, compute_learning_rate
from finetune.engine.parallel import ParallelModel
from finetune.engine.scoring import compute_loss_by_source
from finetune.evaluation.evaluator import Evaluator
from finetune.monitoring.high_loss_rows import HighLossTracker
from finetune.monitoring.probe.capture import Probe
from finetune.monitoring.recorder import MetricsRecorder
from finetune.training.batch_source import BatchSource
from finetune.training.callbacks import CallbackRunner
from finetune.training.loss_scaling import LossScaler
from finetune.training.objectives.base import Objective, StepBatch
from finetune.training.schedule import Schedule
from finetune.training.signals import SignalHandler
from model.formats.json_file import Json
from model.initialization import derive_seed

Event = Literal["evaluation", "probe"]
_MAX_ROWS_IN_ERROR = 20


class DivergenceError(UserError):
    """A step's loss or gradient is not finite."""

    step: int


class _StepTotals(NamedTuple):
    """Sums over all ranks and microbatches."""

    metrics: dict[str, float]
    # (samples,): each sample's summed cross-entropy.
    sample_losses: np.ndarray
    gradient_norm: float


@dataclass(frozen=True)
class Trainer:
    """Trains a loaded model. Every rank has one, and all of its methods are collective."""

    # With every `auto` resolved.
    args: TrainArgs
    distributed: DistributedContext
    run_dir: RunDirectory
    console: Console
    schedule: Schedule
    state: TrainerState
    batch_source: BatchSource
    objective: Objective
    parallel_model: ParallelModel
    optimizer: Optimizer
    loss_scaler: LossScaler
    evaluator: Evaluator
    probe: Probe | None
    high_loss_rows: HighLossTracker
    checkpointer: Checkpointer
    metrics: MetricsRecorder
    signals: SignalHandler
    callbacks: CallbackRunner
    # Of the data sources, if training mixes several. Each then has its own loss in the metrics.
    mixed_source_names: list[str]
    max_microbatch_tokens: int
    peak_flops: float
    _prefetched_batches: dict[int, StepBatch] = field(default_factory=dict)

    def train(self, pending_events: Collection[Event]) -> None:
        """Train to the last step, or until a callback or early stopping ends the run.

        `pending_events` are due at the starting step and not done.
        """
        with self._save_when_stopped():
            if "evaluation" in pending_events:
                self.evaluate()
            if "probe" in pending_events:
                self.record_probe()
            while self.state.step < self.schedule.total_steps and not self._should_stop():
                step = self.state.step + 1
                with self._profile_step(step):
                    line = self.train_step(step)
                    self.metrics.log_train(line, self.schedule.should_log(step))
                self.callbacks.call("on_step_end", step, line)
                if self.schedule.should_evaluate(step):
                    self.evaluate()
                if self.schedule.should_probe(step):
                    self.record_probe()
                is_best = self.schedule.saves_best and self.state.is_best_step
                if self._is_save_requested() or self.schedule.should_save(step) or is_best:
                    self.save_checkpoint()
            self.save_checkpoint()
        self.checkpointer.wait()

    def train_step(self, step: int) -> Json:
        """Update the weights and `state`, and return the step's line for the metrics file."""
        start_time = time.perf_counter()
        lr = compute_learning_rate(self.args.optim, step, self.schedule.total_steps)
        line: Json = {"step": step, "loss": None, "lr": lr, "grad_norm": None}
        if step in self.args.skip_steps:
            self.state.step = step
            return line | {"tokens": 0, "target_tokens": 0, "wps": 0.0, "skipped": True}
        batch = self._prefetched_batches.pop(step, None) or self._load_batch(step)
        totals = self._attempt_update(step, batch, lr)
        while not math.isfinite(totals.metrics["loss"] + totals.gradient_norm):
            self.objective.raise_deferred_error()
            if self.loss_scaler.scale <= 1 or not math.isfinite(totals.metrics["loss"]):
                raise self._build_divergence_error(step, list_samples(batch.groups), totals)
            # A float16 gradient overflowed. The step is repeated, so that no sample is skipped.
            self.loss_scaler.record_overflow()
            totals = self._attempt_update(step, batch, lr)
        self.optimizer.update_count += 1
        self.state.step = step
        self.state.update_count = self.optimizer.update_count
        self.loss_scaler.record_update()
        self.high_loss_rows.record_step(step, list_samples(batch.groups), totals.sample_losses)
        line |= self._summarize_step(step, batch, totals, time.perf_counter() - start_time)
        self.state.token_count += line["tokens"]
        return line

    def evaluate(self) -> None:
        """Evaluate the current weights, and record the result."""
        record, predictions = self.evaluator.evaluate_with_answers(
            self.parallel_model,
            self.max_microbatch_tokens,
            self.signals.raise_if_stopped,
            self.state.step,
            lambda record: self.callbacks.is_stop_requested or self.state.stops_after(record),
        )
        self.state.record_evaluation(record)
        self.metrics.log_eval(record, predictions)
        self.callbacks.call("on_evaluate", self.state.step, record)

    def record_probe(self) -> None:
        """Probe the current weights on the last step's samples; at step 0, on the first step's."""
        if self.probe:
            step = self.state.step
            if runner := self.parallel_model.model.static_runner:
                runner.graphs.release()  # The probe's pass needs the memory that they reserve.
            self.probe.record(step, list_samples(self.batch_source.get_batch(max(step, 1))))
            self.console.log_info(f"probed step {step}")

    def save_checkpoint(self) -> None:
        """Start saving the current step, unless it is saved already or `no_ckpt` is set."""
        self.high_loss_rows.write_file()
        step = self.state.step
        if self.args.no_ckpt or step == self.checkpointer.last_saved_step:
            return
        self.checkpointer.save(self.optimizer, self.state)
        if self.callbacks.has_method("on_save"):
            self.checkpointer.wait()
            self.callbacks.call("on_save", step, {}, self.run_dir.get_checkpoint_path(step))

    def _should_stop(self) -> bool:
        return self.callbacks.is_stop_requested or self.state.has_stopped_early

    def _load_batch(self, step: int) -> StepBatch:
        groups = self.batch_source.get_batch(step)
        microbatches = self.parallel_model.split_microbatches(
            list_samples(groups),
            self.max_microbatch_tokens,
            [len(group.samples) for group in groups],
        )
        return StepBatch(groups, microbatches, self.objective.compute_normalizer(groups))

    def _attempt_update(self, step: int, batch: StepBatch, lr: float) -> _StepTotals:
        """Update the weights, unless the loss or the gradient is not finite.

        The host waits for the device once, after queueing the update and loading the next batch.
        """
        scale = self.loss_scaler.scale
        metric_names, totals = self._accumulate_gradients(step, batch)
        sample_count = len(totals) - len(metric_names) - 1
        gradient_norm = totals[-1].sqrt_().div_(scale)
        loss = totals[sample_count + metric_names.index("loss")]
        self.optimizer.step(lr, torch.where(loss.isfinite(), gradient_norm, torch.nan), scale)
        self._prefetch_batch(step + 1)
        values = totals.cpu().numpy()
        metrics = dict(zip(metric_names, values[sample_count:-1].tolist(), strict=True))
        return _StepTotals(metrics, values[:sample_count], float(values[-1]))

    def _prefetch_batch(self, step: int) -> None:
        is_trained = step <= self.schedule.total_steps and step not in self.args.skip_steps
        if is_trained and not self.batch_source.depends_on_model:
            self._prefetched_batches[step] = self._load_batch(step)

    def _accumulate_gradients(self, step: int, batch: StepBatch) -> tuple[list[str], Tensor]:
        """Run every microbatch, and leave the gradients multiplied by the loss scale.

        Returns the metrics' names, and the sums over all ranks of each sample's loss, of each
        metric and of the squared gradient norm.
        """
        device, scale = self.distributed.device, self.loss_scaler.scale
        if self.args.lora.dropout:
            seed = derive_seed(self.args.seed, step, self.distributed.rank)
            torch.default_generator.manual_seed(seed)
        sample_count = len(list_samples(batch.groups))
        sample_losses = torch.zeros(sample_count, dtype=torch.float64, device=device)
        metric_rows = []
        self.objective.prepare_step(batch)
        for microbatch in batch.microbatches:
            self.signals.raise_if_stopped()
            self.parallel_model.set_gradient_accumulation(microbatch is not batch.microbatches[-1])
            output = self.objective.compute_loss(self.parallel_model, batch, microbatch)
            (output.loss * scale).backward()
            add_by_sample(sample_losses, microbatch, output.target_losses)
            metric_rows.append(torch.stack(list(output.metrics.values())))
        self.optimizer.mask_gradients()
        squared_norm = sample_losses.new_zeros(1)
        squared_norm[0] = self.optimizer.compute_squared_gradient_norm()
        totals = torch.cat([sample_losses, torch.stack(metric_rows).sum(0), squared_norm])
        return list(output.metrics), self.distributed.all_reduce_sum(totals)

    def _summarize_step(
        self, step: int, batch: StepBatch, totals: _StepTotals, seconds: float
    ) -> Json:
        samples = list_samples(batch.groups)
        target_counts = np.array([np.count_nonzero(sample.mask) for sample in samples])
        token_count = sum(len(sample.tokens) for sample in samples)
        line: Json = {
            **totals.metrics,
            "grad_norm": totals.gradient_norm,
            "tokens": token_count,
            "target_tokens": int(target_counts.sum()),
        }
        if self.mixed_source_names:
            sources = np.array([sample.source for sample in samples])
            line["sources"] = compute_loss_by_source(
                totals.sample_losses, target_counts, sources, self.mixed_source_names
            )
        flop_count = flops.count_microbatch_flops(self.parallel_model.model, batch.microbatches)
        return line | {
            "samples": len(samples),
            "wps": round(token_count / seconds, 1),
            "mfu": round(flop_count / seconds / self.peak_flops, 4),
            "epoch": round(self.schedule.sampler.count_epochs(step), 4),
            "peak_memory_gib": round(hardware.get_peak_memory(self.distributed.device) / 2**30, 3),
            "time": round(time.time(), 3),
        }

    def _build_divergence_error(
        self, step: int, samples: list[Sample], totals: _StepTotals
    ) -> DivergenceError:
        non_finite = [samples[i] for i in np.flatnonzero(~np.isfinite(totals.sample_losses))]
        rows = list(dict.fromkeys(sample.origin for sample in non_finite or samples))
        self.console.log_to_file(f"rows of step {step}: {', '.join(rows)}")
        listed_rows = ", ".join(rows[:_MAX_ROWS_IN_ERROR])
        if len(rows) > _MAX_ROWS_IN_ERROR:
            listed_rows += f" and {len(rows) - _MAX_ROWS_IN_ERROR} more, listed in logs/train.log"
        skip_steps = ",".join(map(str, sorted({*self.args.skip_steps, step})))
        quantity = "gradient" if math.isfinite(totals.metrics["loss"]) else "loss"
        error = DivergenceError(
            f"the {quantity} is not finite at step {step}, so the "
            f"update was not applied. The rows: {listed_rows}. To skip the step, run again with "
            f"skip_steps=[{skip_steps}]. If the loss had been rising, lower optim.lr and set "
            "resume_from to an earlier checkpoint in a new run_dir."
        )
        error.step = step
        return error

    def _is_save_requested(self) -> bool:
        """Whether any rank has a request, is overdue, or has a failed save for `save` to report."""
        elapsed = time.monotonic() - self.checkpointer.last_save_time
        is_overdue = elapsed > self.schedule.save_interval_seconds
        request = self.signals.consume_save_request() or is_overdue or self.checkpointer.has_failed
        request |= self.callbacks.requested_save_step == self.state.step
        return bool(self.distributed.all_reduce_max(request)[0])

    def _save_last_step(self) -> str:
        """Save after an interruption, and describe the outcome. No callback is called."""
        self.high_loss_rows.write_file()
        if not self.args.no_ckpt:
            self.checkpointer.save(self.optimizer, self.state)
        self.checkpointer.wait()
        if self.args.no_ckpt or not self.state.step:
            return "Nothing was saved."
        return f"Step {self.state.step} is saved. Run the same command to resume."

    @contextmanager
    def _save_when_stopped(self) -> Iterator[None]:
        try:
            yield
        except Stopped as stop:
            raise Stopped(f"{stop} {self._save_last_step()}", stop.signal) from None
        except UserCodeError as error:
            try:
                outcome = self._save_last_step()
            except UserError as save_error:
                outcome = str(save_error)
            error.original.add_note(outcome)
            raise
        except Exception:
            self.checkpointer.wait_after_error()
            raise

    @contextmanager
    def _profile_step(self, step: int) -> Iterator[None]:
        if step not in self.args.profile_steps or not self.distributed.is_rank_zero:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        trace_path = self.run_dir.logs_directory / f"trace_step_{step}.json"
        profile.export_chrome_trace(str(trace_path))
        self.console.log_info(f"wrote {trace_path}; ui.perfetto.dev opens it")
