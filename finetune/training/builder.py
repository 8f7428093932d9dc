"""Loads the weights and builds a `Trainer`. The objective and the batch source are chosen here."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from finetune.checkpointing.checkpointer import Checkpointer
from finetune.checkpointing.retention import RetentionManager
from finetune.checkpointing.state import StoredOptimizerState
from finetune.checkpointing.weights_writer import WeightsWriter
from finetune.core import hardware
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import Console
from finetune.core.distributed import DistributedContext
from finetune.core.user_code import UserCodeGuard
from finetune.data.sample_fields import SampleFields
from finetune.engine.compilation import enable_compilation
from finetune.engine.model_builder import build_model
from finetune.engine.optimizer import Optimizer
from finetune.engine.parallel import ParallelModel
from finetune.engine.scoring import Scorer
from finetune.monitoring.high_loss_rows import HighLossTracker
from finetune.monitoring.probe.capture import Probe
from finetune.monitoring.recorder import MetricsRecorder
from finetune.training.batch_source import BatchSource, DatasetBatchSource
from finetune.training.callbacks import CallbackRunner
from finetune.training.loss_scaling import LossScaler
from finetune.training.memory_plan import MemoryPlan
from finetune.training.objectives.base import Objective
from finetune.training.objectives.custom import CustomObjective
from finetune.training.objectives.distillation import DistillationObjective
from finetune.training.objectives.sft import SFTObjective
from finetune.training.preflight import PreflightResult
from finetune.training.python_inputs import PythonInputs
from finetune.training.signals import SignalHandler
from finetune.training.stop_token import fit_stop_rows, select_fitting_samples
from finetune.training.trainer import Trainer


def build_trainer(
    preflight: PreflightResult,
    args: TrainArgs,
    memory_plan: MemoryPlan,
    distributed: DistributedContext,
    retention: RetentionManager,
    console: Console,
    on_saved: Callable[[Path], None],
    python_inputs: PythonInputs,
    sample_fields: SampleFields | None,
    block_cache: dict[str, Tensor] | None,
) -> Trainer:
    """Build the trainer at the starting step. Collective operation.

    `args` has no `auto`. A loss function needs `sample_fields`. `block_cache` is as in
    `build_model`.
    """
    run_dir, state, base = retention.run_dir, preflight.state, preflight.base
    parallel_config = memory_plan.parallel_config
    weights = distributed.run_on_all_ranks(lambda: preflight.load_weights(parallel_config.dtype))
    hardware.release_freed_memory()
    parallel_model = build_model(
        base.config,
        weights,
        distributed,
        parallel_config,
        preflight.lora,
        True,
        preflight.pruned_layers,
        block_cache,
    )
    if preflight.fits_stop_rows:
        preflight = _fit_stop_rows(preflight, parallel_model, memory_plan.max_microbatch_tokens)
    if args.compile is True:
        enable_compilation(
            parallel_model, preflight.dataset.max_sample_length, memory_plan.max_graph_tokens
        )
    optimizer = _build_optimizer(preflight, parallel_model)
    signals = SignalHandler(distributed, run_dir)
    objective: Objective
    if python_inputs.loss_function and sample_fields:
        guard = UserCodeGuard(distributed)
        objective = CustomObjective(python_inputs.loss_function, sample_fields, guard)
    else:
        objective = build_objective(preflight, memory_plan, parallel_model, signals)
    distributed.run_on_all_ranks(lambda: None)  # a barrier without a timeout: load times vary
    if not parallel_config.trades_speed_for_memory(distributed.world_size):
        hardware.retain_freed_memory()
    dependencies = [*base.checkpoints, *(preflight.teacher or base).checkpoints]
    writer = build_weights_writer(preflight, args)
    checkpointer = Checkpointer(retention, writer, parallel_model, args, dependencies, on_saved)
    if preflight.resumes_in_place:
        checkpointer.last_saved_step = state.step
    probe = None
    if preflight.probe:
        scorer = Scorer(parallel_model, memory_plan.max_microbatch_tokens, signals.raise_if_stopped)
        probe = Probe(preflight.probe, scorer, preflight.tokenizer, run_dir)
    dataset = preflight.dataset
    return Trainer(
        args=args,
        distributed=distributed,
        run_dir=run_dir,
        console=console,
        schedule=preflight.schedule,
        state=state,
        batch_source=build_batch_source(preflight),
        objective=objective,
        parallel_model=parallel_model,
        optimizer=optimizer,
        loss_scaler=LossScaler(state, enabled=args.dtype == "float16"),
        evaluator=preflight.evaluator,
        probe=probe,
        high_loss_rows=HighLossTracker(
            run_dir.high_loss_rows_path if distributed.is_rank_zero else None,
            preflight.tokenizer.decode,
            state.step if preflight.resumes_in_place else 0,
        ),
        checkpointer=checkpointer,
        metrics=MetricsRecorder(run_dir, console, distributed.is_rank_zero),
        signals=signals,
        callbacks=CallbackRunner(
            python_inputs.callbacks, distributed, run_dir.path, state.total_steps
        ),
        mixed_source_names=dataset.source_names if len(dataset.source_sampling) > 1 else [],
        max_microbatch_tokens=memory_plan.max_microbatch_tokens,
        peak_flops=hardware.measure_peak_flops(distributed.device, parallel_model.model.dtype),
    )


def build_objective(
    preflight: PreflightResult,
    memory_plan: MemoryPlan,
    student: ParallelModel,
    signals: SignalHandler,
) -> Objective:
    """Return the loss that the config asks for, loading any teacher. Collective operation."""
    source = preflight.teacher
    if source is None:
        return SFTObjective()
    teacher = student
    if not preflight.teacher_is_base:
        config = replace(memory_plan.parallel_config, recomputed_block_count=0)
        weights = student.distributed.run_on_all_ranks(lambda: source.load_weights(config.dtype))
        teacher = build_model(source.config, weights, student.distributed, config)
    return DistillationObjective(
        preflight.args.knowledge_distillation,
        teacher,
        memory_plan.max_cached_teacher_outputs,
        signals.raise_if_stopped,
    )


def build_batch_source(preflight: PreflightResult) -> BatchSource:
    """Return what supplies each step's samples."""
    return DatasetBatchSource(preflight.schedule.sampler)


def build_weights_writer(preflight: PreflightResult, args: TrainArgs) -> WeightsWriter:
    """Return the writer of a checkpoint's inference weights. `args.dtype` is not `auto`."""
    masked_layers = frozenset(preflight.pruned_layers)
    # No other program can apply a masked adapter, so that is saved merged.
    saves_adapter = args.save_adapters and not masked_layers
    return WeightsWriter(
        preflight.base,
        preflight.tokenizer,
        args.data,
        preflight.lora,
        saves_adapter,
        args.dtype,
        masked_layers,
        preflight.output_rows,
    )


def _fit_stop_rows(
    preflight: PreflightResult, parallel_model: ParallelModel, max_microbatch_tokens: int
) -> PreflightResult:
    """Return `preflight` with the fitted rows, unless they are trained and saved as weights."""
    scorer = Scorer(parallel_model, max_microbatch_tokens, lambda: None)
    samples = select_fitting_samples(preflight.dataset.train, preflight.args.seed)
    rows = fit_stop_rows(scorer, samples, preflight.untrained_stop_ids)
    if parallel_model.model.output_weight.requires_grad:
        return preflight
    return replace(preflight, output_rows=preflight.output_rows | rows)


def _build_optimizer(preflight: PreflightResult, parallel_model: ParallelModel) -> Optimizer:
    args, state = preflight.args, preflight.state
    optimizer = Optimizer(
        parallel_model, args.optim, args.max_norm, preflight.pruned_layers, state.decay_vectors
    )
    if preflight.checkpoint:
        stored = StoredOptimizerState(preflight.checkpoint)
        optimizer.load_state(stored.read_rows, state.update_count)
    return optimizer
