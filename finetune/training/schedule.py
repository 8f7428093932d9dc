"""A run's length, and the steps at which it logs, evaluates, probes and saves."""

import math
from dataclasses import dataclass
from functools import cached_property

from finetune.core.config.train_args import TrainArgs
from finetune.data.batch_sampler import BatchSampler

_DEFAULT_SAVE_MINUTES = 15
# Epochs are planned exactly up to about a second of work, counted in samples.
_PLANNED_SAMPLES = 10**6
_EPOCH_OVERHEAD_SAMPLES = 300
_SAMPLED_EPOCHS = 20
# For `eval_freq: auto`, the evaluation counts to try, each with the most eval tokens in total that
# it allows per training token. An eval token takes at most half the time of a training token.
_AUTO_EVALUATION_COUNTS = ((10, 0.25), (5, 2.0))
_MIN_AUTO_EVAL_INTERVAL = 5


def count_total_steps(args: TrainArgs, sampler: BatchSampler) -> int:
    """Return the run's length in steps, from `max_steps` and `epochs`."""
    if args.max_steps and not args.epochs:
        return args.max_steps
    epochs, limit = args.epochs or 1, args.max_steps or math.inf
    exact_epochs = max(
        _PLANNED_SAMPLES // (int(sampler.samples_per_epoch.sum()) + _EPOCH_OVERHEAD_SAMPLES), 100
    )
    if epochs <= exact_epochs:
        return sampler.count_steps(epochs, limit)
    # Packing makes epochs differ by a step or so, and planning millions would take hours.
    steps = sampler.count_steps(_SAMPLED_EPOCHS, limit)
    return int(min(math.ceil(steps * epochs / _SAMPLED_EPOCHS), limit))


@dataclass(frozen=True)
class Schedule:
    """Every answer depends only on the config and the step, so all ranks agree."""

    args: TrainArgs
    sampler: BatchSampler
    total_steps: int
    has_eval: bool
    # The number of tokens in one evaluation.
    eval_token_count: int = 0

    @property
    def epochs(self) -> float:
        """The run's length in epochs. A large count is estimated from the first epoch."""
        estimate = self.total_steps / self.sampler.count_steps(1)
        return self.sampler.count_epochs(self.total_steps) if estimate < 20 else estimate

    @property
    def sample_count(self) -> float:
        """An estimate of the number of samples that the run trains on, with repeats."""
        return self.epochs * int(self.sampler.samples_per_epoch.sum())

    @property
    def saves_best(self) -> bool:
        """Whether each evaluation that is the best so far also saves a checkpoint."""
        args = self.args
        selects_checkpoint = bool(args.early_stopping_evals) or args.best_metric != "eval_loss"
        return selects_checkpoint and args.keep_best and not args.no_ckpt

    @property
    def save_interval_seconds(self) -> float:
        """The longest time between two saves. It may be infinite."""
        default = _DEFAULT_SAVE_MINUTES if self.args.ckpt_freq is None else math.inf
        return 60 * (self.args.ckpt_minutes or default)

    def count_saves_after(self, step: int) -> int:
        """Estimate the number of scheduled saves after `step`."""
        interval = (
            self.sampler.count_steps(1) if self.args.ckpt_freq is None else self.args.ckpt_freq
        )
        return math.ceil((self.total_steps - step) / (interval or self.total_steps))

    def should_save(self, step: int) -> bool:
        """Whether a checkpoint is scheduled at `step`."""
        if self.args.no_ckpt or step == self.total_steps:
            return not self.args.no_ckpt
        if self.args.ckpt_freq is None:
            return self.sampler.count_epochs(step).is_integer()
        return _is_multiple(self.args.ckpt_freq, step)

    @cached_property
    def _eval_interval(self) -> int:
        if self.args.eval_freq != "auto":
            return self.args.eval_freq
        training_tokens = self.total_steps * self.sampler.rows_per_step * self.sampler.seq_len
        for count, max_ratio in _AUTO_EVALUATION_COUNTS:
            is_affordable = count * self.eval_token_count <= max_ratio * training_tokens
            if is_affordable or self.args.early_stopping_evals:
                return max(math.ceil(self.total_steps / count), _MIN_AUTO_EVAL_INTERVAL)
        return 0

    def count_evaluations(self) -> int:
        """Estimate the number of evaluations in the whole run, including the one at step 0."""
        periodic_count = (self.total_steps - 1) // (self._eval_interval or self.total_steps)
        save_count = 1 if self.args.no_ckpt else self.count_saves_after(0)
        return 1 + min(periodic_count + save_count, self.total_steps)

    def should_evaluate(self, step: int) -> bool:
        """Whether an evaluation is scheduled at `step`."""
        is_periodic = _is_multiple(self._eval_interval, step) or self.should_save(step)
        return self.has_eval and (step in (0, self.total_steps) or is_periodic)

    @property
    def _probe_interval(self) -> int:
        return (
            self.args.learning_dynamics.freq
            or self.args.ckpt_freq
            or math.ceil(self.total_steps / 10)
        )

    def should_probe(self, step: int) -> bool:
        """Whether a probe is scheduled at `step`."""
        is_due = step == self.total_steps or _is_multiple(self._probe_interval, step)
        return self.args.learning_dynamics.enable and is_due

    def count_probes_after(self, step: int) -> int:
        """Return the number of probes after `step`, including the one at step 0 if `step` is 0."""
        interval = self._probe_interval
        return math.ceil(self.total_steps / interval) - step // interval + (step == 0)

    def should_log(self, step: int) -> bool:
        """Whether `step` goes to the terminal and the loggers."""
        return step == self.total_steps or _is_multiple(self.args.log_freq, step)


def _is_multiple(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
