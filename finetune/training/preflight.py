"""Everything that is validated before weights load. `check` and `train` share it."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from finetune.checkpointing import resume
from finetune.checkpointing.output_rows import replace_output_rows
from finetune.checkpointing.state import StoredOptimizerState, TrainerState
from finetune.core.config.loader import flatten_config
from finetune.core.config.train_args import TrainArgs
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory
from finetune.core.threads import run_after_delay
from finetune.data.batch_sampler import BatchSampler
from finetune.data.dataset import Dataset
from finetune.data.prompt_config import remove_unused_mapping
from finetune.engine.source_resolution import get_lora_config
from finetune.engine.sparsity_masks import find_pruned_layers
from finetune.engine.teacher import validate_teacher
from finetune.evaluation.evaluator import Evaluator
from finetune.evaluation.icl_tasks import load_tasks
from finetune.monitoring.loggers import select_loggers
from finetune.monitoring.probe.plan import ProbePlan, plan_probe
from finetune.training.evaluation_plan import plan_evaluation
from finetune.training.schedule import Schedule, count_total_steps
from finetune.training.starting_point import StartingPoint, open_starting_point
from finetune.training.stop_token import find_untrained_stop_ids, select_fitting_samples
from model.config import LoraConfig
from model.formats.json_file import Json
from model.formats.lazy_tensors import Tensors
from model.initialization import initialize_weights
from model.records import to_record

_QUICK_DATA_SECONDS = 1.0


@dataclass(frozen=True)
class RunInputs(StartingPoint):
    """What a config names, read and validated. It needs no download of weights."""

    dataset: Dataset
    evaluator: Evaluator
    schedule: Schedule
    probe: ProbePlan | None
    # Each pruned layer's fraction of zeros. Empty if the weights are not on this machine.
    pruned_layers: dict[str, float]
    # The tokens that end answers, and that the model seems never to have been trained on.
    untrained_stop_ids: list[int]

    @property
    def lora(self) -> LoraConfig | None:
        """The adapters to train, or None for full training."""
        return get_lora_config(self.args)

    @property
    def fits_stop_rows(self) -> bool:
        """Whether output rows are fitted before the first step. A resumed run keeps its own."""
        return bool(self.untrained_stop_ids) and self.args.fit_stop_token and not self.checkpoint

    @property
    def tokens_per_epoch(self) -> int:
        """An estimate, from the mean sample length."""
        sample_count = self.schedule.sampler.samples_per_epoch.sum()
        return int(self.dataset.train.lengths.mean() * sample_count)

    @property
    def teacher_is_base(self) -> bool:
        """Whether the student, with its adapters disabled, is the teacher."""
        base, teacher = self.base, self.teacher
        if teacher is None or self.lora is None or self.lora.train_embeddings:
            return False
        if base.has_local_weights() and teacher.has_local_weights():
            return teacher.fingerprint == base.fingerprint
        return (teacher.name, teacher.commit, None) == (base.name, base.commit, base.random_seed)


@dataclass(frozen=True)
class PreflightResult(RunInputs):
    """The inputs with their weights downloaded, and the state at the starting step."""

    state: TrainerState

    def load_weights(self, dtype: torch.dtype | None = None) -> Tensors:
        """Return the weights to start from. `dtype` is as in `ModelSource.load_weights`."""
        if self.checkpoint:
            resume.require_optimizer_state(self.checkpoint)
            trained = StoredOptimizerState(self.checkpoint).get_unsharded("weights")
            return self._load_base_weights(dtype) | trained if self.lora else trained
        shapes = self.lora.get_adapter_shapes(self.base.config) if self.lora else {}
        adapter = initialize_weights(shapes, self.args.seed) | self.initial_adapter
        return self._load_base_weights(dtype) | adapter

    def _load_base_weights(self, dtype: torch.dtype | None) -> Tensors:
        return replace_output_rows(
            self.base.load_weights(dtype), self.base.config, self.output_rows
        )


def run_preflight(
    args: TrainArgs,
    world_size: int,
    checkpoint: Path | None,
    pin: bool = False,
    metric_plan: Json | None = None,
) -> PreflightResult:
    """Run the whole preflight. `pin` is as in `open_starting_point`.

    `metric_plan` is that of another run, whose scores a new run's must be comparable with.
    """
    start = open_starting_point(args, checkpoint, pin)

    def fetch_weights() -> list[str]:
        return [source.fingerprint for source in (start.base, start.teacher) if source]

    # A small file's errors are reported before any download starts.
    with run_after_delay(fetch_weights, _QUICK_DATA_SECONDS):
        dataset = read_dataset(start, world_size)
        dataset.raise_on_errors()
    fetch_weights()
    inputs = read_inputs(start, dataset, metric_plan)
    return PreflightResult(**vars(inputs), state=build_trainer_state(inputs, world_size))


def read_dataset(start: StartingPoint, world_size: int) -> Dataset:
    """Tokenize the data. A resumed run keeps its rows per step on any number of ranks."""
    args = start.args
    rows_per_step = (
        start.stored_state.rows_per_step
        if start.stored_state
        else args.batch_size * args.num_microbatches * world_size
    )
    dataset = Dataset(
        args, start.tokenizer, start.base.config, rows_per_step, start.has_own_mapping
    )
    start.tokenizer.adopt_template_arguments(dataset.train_counts)
    return dataset


def read_inputs(
    start: StartingPoint, dataset: Dataset, metric_plan: Json | None = None
) -> RunInputs:
    """Validate the rest of the config against `dataset`, and plan the steps."""
    data_args = dataset.get_absolute_args()
    if not start.has_own_mapping:
        data_args = remove_unused_mapping(data_args, dataset.counts)
    args = replace(start.args, data=data_args)
    base, tokenizer, stored = start.base, start.tokenizer, start.stored_state
    select_loggers(args)
    if start.teacher:
        validate_teacher(args.knowledge_distillation, start.teacher, base, tokenizer)
    evaluator = Evaluator(dataset, load_tasks(args, tokenizer, base.config.max_positions))
    sampler = BatchSampler(
        dataset.train, dataset.source_sampling, dataset.seq_len, dataset.rows_per_step, args.seed
    )
    length = {"epochs": args.epochs, "max_steps": args.max_steps}
    if stored and length.items() <= stored.config.items():
        step_count = stored.total_steps
    else:
        step_count = count_total_steps(args, sampler)
    schedule = Schedule(args, sampler, step_count, bool(evaluator), evaluator.token_count)
    metric_plan = stored.metric_plan if stored else metric_plan
    evaluator = plan_evaluation(evaluator, schedule, base.config, tokenizer, metric_plan)
    probe = plan_probe(args, base.config, tokenizer, dataset, stored is not None)
    stored_masks = stored.resume_invariants["sparsity.keep"] if stored else None
    pruned = (
        find_pruned_layers(base, args.sparsity, stored_masks) if base.has_local_weights() else {}
    )
    samples = select_fitting_samples(dataset.train, args.seed)
    stop_ids = find_untrained_stop_ids(base, tokenizer, samples)
    return RunInputs(
        **vars(replace(start, args=args)),
        dataset=dataset,
        evaluator=evaluator,
        schedule=schedule,
        probe=probe,
        pruned_layers=pruned,
        untrained_stop_ids=[index for index in stop_ids if index not in start.output_rows],
    )


def build_trainer_state(inputs: RunInputs, world_size: int) -> TrainerState:
    """Return the state at the starting step. Raises `ResumeError` if this is another run."""
    args, dataset, stored = inputs.args, inputs.dataset, inputs.stored_state
    state = TrainerState(
        run_id=uuid.uuid4().hex,
        total_steps=inputs.schedule.total_steps,
        rows_per_step=dataset.rows_per_step,
        world_size=world_size,
        seq_len=dataset.seq_len,
        config=flatten_config(args),
        resume_invariants=resume.compute_resume_invariants(
            args, inputs.base.fingerprint, dataset, list(inputs.pruned_layers)
        ),
        eval_fingerprint=dataset.compute_eval_fingerprint(),
        decay_vectors=False,
        teacher=to_record(inputs.teacher.to_base_record()) if inputs.teacher else None,
        metric_plan=inputs.evaluator.metric_plan,
    )
    if not (inputs.checkpoint and stored):
        return state
    resume.validate_resume(stored, state, inputs.checkpoint, dataset)
    if not inputs.resumes_in_place:
        return state.resume_from(stored, is_same_run=False, has_eval=True)
    run_dir = RunDirectory(Path(args.run_dir))
    for line in read_metrics(run_dir.get_metrics_path("eval")):
        # A stop can defer an evaluator until after its step was saved.
        if line["step"] == stored.step and stored.step not in {
            *stored.eval_losses,
            *stored.eval_scores,
        }:
            stored.record_evaluation(line)
    state = state.resume_from(stored, is_same_run=True, has_eval=len(dataset.eval) > 0)
    best_step = stored.find_best_step(run_dir.list_checkpoint_steps())
    if not state.has_same_ranking(stored) and best_step is not None:
        state.earlier_best_steps = [*state.earlier_best_steps, best_step]
    return state
