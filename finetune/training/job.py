"""A training job from config to report, in the order that finds an error soonest."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from finetune.checkpointing.hub_restore import HubRestorer
from finetune.checkpointing.hub_upload import HubUploader
from finetune.checkpointing.resume import find_checkpoint
from finetune.checkpointing.retention import RetentionManager
from finetune.checkpointing.state import TrainerState
from finetune.core import hardware
from finetune.core.config.loader import format_config_yaml
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import Console
from finetune.core.distributed import DistributedContext, initialize_distributed
from finetune.core.errors import Stopped, UserError
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory
from finetune.data.sample_fields import SampleFields
from finetune.monitoring.report import write_report
from finetune.training import summary
from finetune.training.auto_settings import RESOLVED_KEYS, resolve_auto_settings
from finetune.training.builder import build_trainer, build_weights_writer
from finetune.training.disk_space import validate_disk_space
from finetune.training.preflight import PreflightResult, run_preflight
from finetune.training.python_inputs import PythonInputs, remove_unused_rows
from finetune.training.rank_checks import require_same_inputs, require_shared_directory
from finetune.training.result import TrainingResult, read_result
from finetune.training.shared_base import SharedBase
from finetune.training.trainer import Event
from model.formats.json_file import Json

# What is left of torchrun's default shutdown timeout, 30 seconds, after a save.
_UPLOAD_TIMEOUT_WHEN_STOPPING = 15


def run_training(
    args: TrainArgs, inputs: PythonInputs | None = None, shared_base: SharedBase | None = None
) -> TrainingResult:
    """Train or resume the run in `args.run_dir`. Every rank calls it."""
    if args.sweep:
        raise UserError(
            f"the config has `sweep`, over {', '.join(args.sweep)}. Run it with `finetune sweep` "
            "(in Python, finetune.sweep), or set sweep=null to train one run."
        )
    inputs = inputs or PythonInputs()
    inputs.validate(args)
    with open_job(args) as (run_dir, distributed):
        args = inputs.write_rows(run_dir.path, distributed).apply(args)
        return _Job(args, run_dir, distributed, inputs, shared_base).run()


@contextmanager
def open_job(args: TrainArgs) -> Iterator[tuple[RunDirectory, DistributedContext]]:
    """Join the other ranks, and hold the lock on `args.run_dir`. Collective operation."""
    run_dir = RunDirectory(Path(args.run_dir).expanduser().resolve())
    device_type = hardware.choose_device(args.device)
    with (
        initialize_distributed(device_type, args.dist_timeout, args.cpu_offload) as distributed,
        hardware.preserve_process_state(distributed.device),
        ExitStack() as stack,
    ):
        hardware.reset_peak_memory(distributed.device)
        hardware.set_thread_count(distributed.local_world_size)
        distributed.run_on_rank_zero(lambda: stack.enter_context(run_dir.acquire_lock()))
        require_shared_directory(run_dir, distributed)
        yield run_dir, distributed


def read_preflight(
    args: TrainArgs,
    inputs: PythonInputs,
    world_size: int,
    checkpoint: Path | None,
    metric_plan: Json | None = None,
) -> tuple[PreflightResult, SampleFields | None]:
    """Run the preflight with the checks of `inputs`, and read the fields for its loss function."""
    if checkpoint:
        inputs.validate_resume(args, TrainerState.read(checkpoint), checkpoint)
    preflight = run_preflight(args, world_size, checkpoint, pin=True, metric_plan=metric_plan)
    fields = SampleFields(preflight.dataset, preflight.args.data) if inputs.loss_function else None
    fingerprint = fields.fingerprint if fields else None
    inputs.record_invariants(preflight.state, preflight.stored_state, fingerprint)
    return preflight, fields


class _Job:
    """One rank's part of a job that holds the lock on its run directory."""

    def __init__(
        self,
        args: TrainArgs,
        run_dir: RunDirectory,
        distributed: DistributedContext,
        inputs: PythonInputs,
        shared_base: SharedBase | None,
    ) -> None:
        self._args = args
        self._run_dir = run_dir
        self._distributed = distributed
        self._inputs = inputs
        self._shared_base = shared_base
        self._sample_fields: SampleFields | None = None
        log_path = run_dir.logs_directory / "train.log"
        self._console = Console(log_path if distributed.is_rank_zero else None)
        self._retention = RetentionManager(run_dir, args, self._console.log_info)
        self._uploader: HubUploader | None = None
        if args.hub.repo_id and distributed.is_rank_zero:
            self._uploader = HubUploader(args, self._retention, self._console.log_info)

    def run(self) -> TrainingResult:
        with self._console.log_warnings():
            return self._run()

    def _run(self) -> TrainingResult:
        args, distributed, uploader = self._args, self._distributed, self._uploader
        found = distributed.run_on_rank_zero(self._find_starting_checkpoint)
        checkpoint = Path(found) if found else None
        preflight = distributed.run_on_all_ranks(lambda: self._run_preflight(checkpoint))
        state = preflight.state
        require_same_inputs(state, distributed)
        distributed.run_on_rank_zero(lambda: self._retention.update_links(state))
        with self._upload_in_background(state.run_id):
            is_stop_requested = self._train(preflight)
        result = read_result(self._run_dir, state.step)
        report = distributed.run_on_rank_zero(self._try_write_report)
        has_chats = bool(args.data.instruct_data)
        heading = f"Finished at step {state.step}."
        if state.has_stopped_early:
            heading = state.describe_early_stop()
        elif is_stop_requested and state.step < state.total_steps:
            heading = f"Stopped on request at step {state.step} of {state.total_steps}."
        if distributed.is_rank_zero:
            closing_lines = summary.format_end_summary(self._run_dir, result, has_chats, report)
            self._console.log_info(f"{heading}\n{closing_lines}")
        distributed.run_on_rank_zero(lambda: uploader.require_all_uploaded() if uploader else None)
        return result

    def _run_preflight(self, checkpoint: Path | None) -> PreflightResult:
        shared_base = self._shared_base
        preflight, self._sample_fields = read_preflight(
            self._args,
            self._inputs,
            self._distributed.world_size,
            checkpoint,
            shared_base.metric_plan if shared_base else None,
        )
        if shared_base and not shared_base.metric_plan:
            shared_base.metric_plan = preflight.evaluator.metric_plan
        return preflight

    def _train(self, preflight: PreflightResult) -> bool:
        """Return whether a callback requested a stop."""
        distributed, console, shared_base = self._distributed, self._console, self._shared_base
        state, total_steps = preflight.state, preflight.schedule.total_steps
        pending_events = distributed.run_on_rank_zero(lambda: self._list_pending_events(preflight))
        if state.step >= total_steps:
            if not preflight.resumes_in_place:
                raise UserError(
                    f"resume_from is at step {state.step}, and this run ends at step "
                    f"{total_steps}. Increase max_steps or epochs."
                )
            if not pending_events:
                console.log_info(
                    "This run has already finished. Increase max_steps or epochs to extend it."
                )
                return False
        if state.has_stopped_early and preflight.resumes_in_place and not pending_events:
            return False
        budget = shared_base.memory_budget if shared_base else None
        args, memory_plan = resolve_auto_settings(preflight, distributed, budget)
        console.log_info(summary.format_start_summary(preflight, args, memory_plan))
        if change := self._inputs.describe_change(preflight.stored_state):
            console.log_info(summary.format_table([("changed", change)]))
        block_cache = None
        if shared_base:
            config = memory_plan.parallel_config
            block_cache = shared_base.get_block_cache(preflight, config, console.log_info)
        distributed.run_on_rank_zero(lambda: self._prepare_run_directory(preflight, args))
        first_step = state.step + 1 if preflight.resumes_in_place else state.step
        with memory_plan.configure_allocator(), memory_plan.translate_out_of_memory():
            trainer = build_trainer(
                preflight,
                args,
                memory_plan,
                distributed,
                self._retention,
                console,
                self._on_saved,
                self._inputs,
                self._sample_fields,
                block_cache,
            )
            with (
                trainer.signals.install(trainer.parallel_model.model),
                trainer.metrics.connect_loggers(args, state.run_id, state.config, first_step),
                console.show_progress(state.step, total_steps),
            ):
                trainer.train(pending_events)
        distributed.run_on_rank_zero(lambda: self._retention.update_links(state))
        return trainer.callbacks.is_stop_requested

    def _find_starting_checkpoint(self) -> str | None:
        args, world_size = self._args, self._distributed.world_size
        self._retention.remove_incomplete_writes()
        if args.hub.repo_id:
            restorer = HubRestorer(args, self._run_dir, self._console.log_info)
            restorer.restore(lambda checkpoint: run_preflight(args, world_size, checkpoint))
        checkpoint = find_checkpoint(self._run_dir, args, self._console.log_info)
        return str(checkpoint) if checkpoint else None

    def _list_pending_events(self, preflight: PreflightResult) -> list[Event]:
        """Return what is due at the starting step and not done. A stop may have interrupted it."""
        step, schedule = preflight.state.step, preflight.schedule
        evaluated_steps: list[int] = []
        probed_steps: list[int] = []
        if preflight.resumes_in_place:
            eval_lines = read_metrics(self._run_dir.get_metrics_path("eval"))
            evaluated_steps = [line["step"] for line in eval_lines]
            probed_steps = list(self._run_dir.list_probes())
        events: list[Event] = []
        if schedule.should_evaluate(step) and step not in evaluated_steps:
            events.append("evaluation")
        if schedule.should_probe(step) and step not in probed_steps:
            events.append("probe")
        return events

    def _prepare_run_directory(self, preflight: PreflightResult, resolved: TrainArgs) -> None:
        step = preflight.state.step
        writer = build_weights_writer(preflight, resolved)
        weights_size = writer.estimate_size(will_replace_rows=preflight.fits_stop_rows)
        validate_disk_space(preflight, step, self._run_dir, weights_size)
        choices = {key: getattr(resolved, key) for key in RESOLVED_KEYS}
        self._run_dir.write_args(format_config_yaml(preflight.args), choices)
        remove_unused_rows(preflight, self._run_dir.path, self._console.log_to_file)
        for issue in preflight.dataset.issues:
            self._console.log_to_file(
                f"{issue.action}: {issue.format_message(len(issue.row_issues))}"
            )
        self._retention.remove_results_after(step if preflight.resumes_in_place else None)

    def _on_saved(self, checkpoint: Path) -> None:
        self._console.log_info(f"saved {checkpoint.relative_to(self._run_dir.path)}")
        if self._uploader:
            self._uploader.wake_upload_thread()

    @contextmanager
    def _upload_in_background(self, run_id: str) -> Iterator[None]:
        def finish_uploads(timeout: float | None) -> None:
            if self._uploader:
                self._uploader.finish(timeout)

        if self._uploader:
            self._uploader.start(run_id)
        try:
            yield
        except Stopped:
            self._distributed.run_on_rank_zero(
                lambda: finish_uploads(_UPLOAD_TIMEOUT_WHEN_STOPPING)
            )
            raise
        except Exception:
            finish_uploads(_UPLOAD_TIMEOUT_WHEN_STOPPING)  # the other ranks may have exited
            raise
        self._distributed.run_on_rank_zero(lambda: finish_uploads(None))

    def _try_write_report(self) -> str:
        """Return the report's path, or why it is missing. The run is complete either way."""
        try:
            return str(write_report([self._run_dir]))
        except OSError as error:
            command = shlex.join(["finetune", "report", str(self._run_dir.path)])
            return f"not written ({error.strerror}). To write it later: {command}"
