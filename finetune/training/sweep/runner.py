"""Runs a sweep's trials one after another, and reports the winner."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from finetune.checkpointing.resume import find_checkpoint_read_only, list_changed_keys
from finetune.checkpointing.state import TrainerState, read_score
from finetune.core.callback import Callback, CallbackEvent
from finetune.core.config.loader import flatten_config
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import Console, format_generate_command
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory
from finetune.data.dataset import EVAL_KEYS, TRAIN_KEYS
from finetune.monitoring.report import write_report
from finetune.training.job import open_job, read_preflight, run_training
from finetune.training.python_inputs import PythonInputs
from finetune.training.shared_base import SharedBase
from finetune.training.sweep.elimination import LearningCurve, is_losing
from finetune.training.sweep.results import SweepResult, TrialResult
from finetune.training.sweep.trials import Trial, format_overrides
from finetune.training.trainer import DivergenceError
from model.formats.json_file import Json

_REPORT_FILE = "comparison.html"
# These may change when a sweep resumes, because they do not affect which trial is best. The data
# and the model are compared by content.
_RESUMABLE_KEY_PREFIXES = (
    *("run_dir", "device", "sharding", "checkpoint", "compile", "cpu_offload", "memory_gib"),
    *("dist_timeout", "log_freq", "ckpt_minutes", "num_ckpt_keep", "num_state_keep"),
    *("hub.", "wandb.", "mlflow.", "tensorboard", "profile_steps", "model_id_or_path"),
    *(f"data.{key}" for key in (*TRAIN_KEYS, *EVAL_KEYS)),
)


def run_sweep(trials: list[Trial], inputs: PythonInputs, stop_early: bool) -> SweepResult:
    """Run or resume the sweep of `trials`. Every rank calls it."""
    args = trials[0].args
    for trial in trials:
        inputs.validate(trial.args)
    has_eval_data = inputs.eval_data is not None or any(getattr(args.data, k) for k in EVAL_KEYS)
    if args.no_eval or not (has_eval_data or args.data.eval_fraction or args.icl_tasks):
        remedy = "Set no_eval=false" if args.no_eval else "Set data.eval_fraction=0.1, or eval data"
        raise UserError(f"a sweep compares trials by evaluation, and this has none. {remedy}.")
    sweep_args = replace(args, run_dir=str(Path(args.run_dir).parent))
    with open_job(sweep_args) as (run_dir, distributed):
        # A single run in the same run_dir deletes the rows in its own `data/` that it does not use.
        rows_files = inputs.write_rows(run_dir.path / "shared", distributed)
        trials = [replace(trial, args=rows_files.apply(trial.args)) for trial in trials]
        inputs = replace(inputs, train_data=None, eval_data=None)
        return _Sweep(trials, inputs, stop_early, run_dir.path, distributed).run()


class _EvaluationCallback(Callback):
    def __init__(self, function: Callable[[CallbackEvent], None]) -> None:
        self._function = function

    def on_evaluate(self, event: CallbackEvent) -> None:
        self._function(event)


class _Sweep:
    """One rank's part of a sweep. Only rank 0 reads results and updates `_result`."""

    def __init__(
        self,
        trials: list[Trial],
        inputs: PythonInputs,
        stop_early: bool,
        directory: Path,
        distributed: DistributedContext,
    ) -> None:
        self._trials = sorted(trials, key=lambda trial: trial.priority)
        self._inputs = inputs
        self._stop_early = stop_early
        self._distributed = distributed
        log_path = directory / "logs" / "sweep.log"
        self._console = Console(log_path if distributed.is_rank_zero else None)
        self._shared_base = SharedBase(distributed)
        outcomes = [TrialResult(Path(trial.args.run_dir), trial.overrides) for trial in trials]
        config = flatten_config(trials[0].args)
        config = {key: value for key, value in config.items() if key not in trials[0].overrides}
        self._result = SweepResult(directory, trials[0].args.best_metric, outcomes, config)

    def run(self) -> SweepResult:
        distributed = self._distributed
        pending_names = distributed.run_on_rank_zero(self._load_outcomes)
        self._shared_base.metric_plan = distributed.run_on_rank_zero(self._validate_ended_trials)
        distributed.run_on_rank_zero(self._result.write)
        for number, trial in enumerate(self._trials, 1):
            if trial.name in pending_names:
                overrides = format_overrides(trial.overrides)
                self._console.log_info(f"\nTrial {number} of {len(self._trials)}: {overrides}")
                self._run_trial(trial)
        record = distributed.run_on_rank_zero(self._report_winner)
        return SweepResult.from_json(record, self._result.run_dir)

    def _get_outcome(self, trial: Trial) -> TrialResult:
        return next(item for item in self._result.trials if item.run_dir.name == trial.name)

    def _load_outcomes(self) -> list[str]:
        """Adopt the outcomes in `sweep.json`, and return the names of the trials to run."""
        result = self._result
        stored = SweepResult.read(result.run_dir)
        ended = {
            format_overrides(item.overrides): item
            for item in (stored.trials if stored else [])
            if item.status != "pending" and item.run_dir.is_dir()
        }
        # A losing trial resumes once early stops are turned off.
        if not self._stop_early:
            ended = {key: item for key, item in ended.items() if item.status != "stopped"}
        result.trials = [
            ended.get(format_overrides(item.overrides), item) for item in result.trials
        ]
        if stored and any(item.status != "pending" for item in result.trials):
            for key in list_changed_keys(stored.config, result.config):
                if not key.startswith(_RESUMABLE_KEY_PREFIXES):
                    raise UserError(
                        f"`{key}` was {stored.config[key]} and is now {result.config[key]}, so new "
                        f"trials cannot be compared with those in {result.run_dir}. Revert the "
                        "change, or choose another run_dir."
                    )
        return [item.run_dir.name for item in result.trials if item.status == "pending"]

    def _validate_ended_trials(self) -> Json | None:
        """Raise if the model or the data differ from an ended trial's. Return its metric plan."""
        for trial in self._trials:
            outcome = self._get_outcome(trial)
            checkpoint = find_checkpoint_read_only(RunDirectory(outcome.run_dir), trial.args)
            if outcome.status != "finished" or checkpoint is None:
                continue
            world_size = self._distributed.world_size
            preflight, _ = read_preflight(trial.args, self._inputs, world_size, checkpoint)
            stored = TrainerState.read(checkpoint)
            if preflight.dataset.compute_eval_fingerprint() != stored.eval_fingerprint:
                raise UserError(
                    f"the eval data has changed since the trial {outcome.run_dir} ran, so scores "
                    "cannot be compared. Revert the change, or choose another run_dir."
                )
            return stored.metric_plan
        return None

    def _run_trial(self, trial: Trial) -> None:
        callbacks = list(self._inputs.callbacks)
        if self._distributed.is_rank_zero:
            callbacks.append(_EvaluationCallback(partial(self._stop_if_losing, trial)))
        has_diverged = False
        try:
            run_training(trial.args, replace(self._inputs, callbacks=callbacks), self._shared_base)
        except DivergenceError as error:
            self._console.log_info(f"This trial diverged at step {error.step}.")
            has_diverged = True
        # The model has reference cycles, and the next trial needs its memory.
        gc.collect()
        torch.cuda.empty_cache()
        self._distributed.run_on_rank_zero(lambda: self._record_end(trial, has_diverged))

    def _stop_if_losing(self, trial: Trial, event: CallbackEvent) -> None:
        outcome, leader = self._get_outcome(trial), self._result.find_winner()
        outcome.total_steps = event.total_steps
        if not (self._stop_early and leader and leader.total_steps):
            return
        if event.step == event.total_steps:
            return
        leader_args = next(item.args for item in self._trials if item.name == leader.run_dir.name)
        # A task score can stay flat while the model learns, so the loss must agree.
        metrics = {self._result.best_metric}
        if event.metrics["eval_loss"] is not None:
            metrics.add("eval_loss")
        if all(
            is_losing(
                _read_curve(outcome, trial.args, name), _read_curve(leader, leader_args, name)
            )
            for name in metrics
        ):
            self._console.log_info(f"Stopping this trial: it cannot reach {leader.run_dir.name}.")
            event.request_stop()
            # This precedes the save, so that a resumed sweep cannot train past the decision.
            outcome.status = "stopped"
            self._record_score(outcome, event.step)

    def _record_end(self, trial: Trial, has_diverged: bool) -> None:
        outcome = self._get_outcome(trial)
        run_dir = RunDirectory(outcome.run_dir)
        if has_diverged:
            outcome.status = "diverged"
            self._result.write()
            return
        if outcome.status == "pending":
            outcome.status = "finished"
        step = None
        if checkpoint := find_checkpoint_read_only(run_dir, trial.args):
            state = TrainerState.read(checkpoint)
            outcome.total_steps = state.total_steps
            step = state.find_best_step(run_dir.list_checkpoint_steps())
        self._record_score(outcome, step)

    def _record_score(self, outcome: TrialResult, step: int | None) -> None:
        """Record the evaluation of `step`, or else the last one, and write `sweep.json`."""
        records = _read_evaluations(outcome)
        record = next((item for item in records if item["step"] == step), records[-1])
        outcome.step = record["step"]
        outcome.score = read_score(record, self._result.best_metric)
        outcome.eval_loss = read_score(record, "eval_loss")
        if record["eval_loss"] is not None and outcome.eval_loss is None:
            outcome.status, outcome.score = "diverged", None
        self._result.write()

    def _report_winner(self) -> Json:
        result, log = self._result, self._console.log_info
        log(f"\n{result.format_table()}")
        winner = result.find_winner()
        if winner is None:
            raise UserError(
                f"no trial in {result.run_dir} has a finite {result.best_metric}. If they "
                "diverged, sweep lower values of optim.lr."
            )
        log(f"Best: {format_overrides(winner.overrides)}, in {winner.run_dir}")
        first_score = read_score(_read_evaluations(winner)[0], result.best_metric)
        for warning in result.list_warnings(first_score):
            log(warning)
        run_dirs = [RunDirectory(item.run_dir) for item in result.rank_trials()]
        log(f"Report: {write_report(run_dirs, result.run_dir / _REPORT_FILE)}")
        checkpoint = run_dirs[0].get_checkpoint_path(winner.step or 0)
        if checkpoint.is_dir():
            has_chats = bool(self._trials[0].args.data.instruct_data)
            log(f"Try it:\n  {format_generate_command(checkpoint, has_chats)}")
        return result.to_json()


def _read_evaluations(outcome: TrialResult) -> list[Json]:
    return read_metrics(RunDirectory(outcome.run_dir).get_metrics_path("eval"))


def _read_curve(outcome: TrialResult, args: TrainArgs, metric: str) -> LearningCurve:
    """Return a trial's curve, which ends at the step of its score if it has one."""
    total_steps = outcome.total_steps or 1
    last_step = outcome.step or total_steps
    records = [record for record in _read_evaluations(outcome) if record["step"] <= last_step]
    return LearningCurve.from_records(records, metric, args.optim, total_steps)
