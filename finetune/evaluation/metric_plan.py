"""Resolves `eval_metrics`: which metrics, on which turns, and at which evaluations."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from finetune.core.cache import hash_json
from finetune.core.config.functions import get_function_name
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.function_loader import load_functions
from finetune.data.dataset import Dataset
from finetune.data.tokenization import Tokenizer
from finetune.evaluation.builtin_metrics import SCORE_FUNCTIONS, select_metrics
from finetune.evaluation.eval_turns import (
    EvalTurn,
    attach_rows,
    extract_turns,
    shuffle_chat_samples,
)
from finetune.evaluation.metric_functions import MetricFunction
from finetune.evaluation.task_metrics import TaskMetrics
from finetune.evaluation.time_estimate import TimeEstimator
from model.formats.json_file import Json
from model.records import from_record, stored_as

# A tenth of the run, less a margin for the estimate's error.
_BUDGET_FRACTION = 0.08
# A tenth of a short run buys no usable score. It gets the budget of a run of this length, but only
# for `_SHORT_RUN_SAMPLES`.
_SHORT_RUN_SECONDS = 600
_SHORT_RUN_SAMPLES = 64
_MAX_AUTO_SAMPLES = 512
# Fewer samples are too noisy for a curve, and for any score.
_MIN_CURVE_SAMPLES = 32
_MIN_SAMPLES = 8
_TRAINING_SAMPLES = 256
# An answer may be this much longer than its expected answer, or than most expected answers.
_LENGTH_FACTOR = 1.5
_EXTRA_TOKENS = 16


@dataclass(frozen=True)
class MetricPlan:
    """The choices that a run keeps when it resumes, so that its scores remain comparable."""

    # A hash of the eval samples and of the settings that the choices depend on.
    inputs_hash: str = stored_as("inputs_hash")
    # The metrics that `auto` selected.
    auto_names: list[str] = stored_as("auto_names")
    # The number of eval samples to score. With 0, there are no task metrics.
    sample_count: int = stored_as("sample_count")
    # If false, only step 0 and the last step are scored.
    scores_every_evaluation: bool = stored_as("scores_every_evaluation")


class RunSize(NamedTuple):
    """The number of samples that a run trains on, with repeats, and of its evaluations."""

    sample_count: float
    evaluation_count: int


def plan_task_metrics(
    args: TrainArgs,
    dataset: Dataset,
    tokenizer: Tokenizer,
    estimator: TimeEstimator,
    run_size: RunSize,
    stored_plan: Json | None = None,
) -> tuple[TaskMetrics | None, MetricPlan | None]:
    """Return the task metrics, if any, and their plan. `stored_plan` is reused if it applies."""
    references = ["auto"] if args.eval_metrics == "auto" else list(args.eval_metrics)
    if args.no_eval or not references:
        return None, None
    is_auto = "auto" in references
    if is_auto and args.best_metric in SCORE_FUNCTIONS and args.best_metric not in references:
        references.insert(0, args.best_metric)
    required_names = [get_function_name(item) for item in references if item != "auto"]
    samples = shuffle_chat_samples(dataset.eval, args.seed)
    if is_auto:
        samples = samples.select(np.arange(min(len(samples), _MAX_AUTO_SAMPLES)))
    turns = extract_turns(samples, tokenizer)
    if not turns:
        if required_names:
            raise UserError(
                f"the metric `{required_names[0]}` scores the answers of eval chats, and there are "
                "none. Set data.eval_instruct_data or data.eval_fraction."
            )
        return None, None
    typical_length = np.quantile([len(turn.target) for turn in turns], 0.9)

    def get_token_limit(turn: EvalTurn) -> int:
        length = max(len(turn.target), typical_length)
        return args.eval_max_tokens or math.ceil(_LENGTH_FACTOR * length) + _EXTRA_TOKENS

    inputs_hash = hash_json(
        dataset.compute_eval_fingerprint(), is_auto, required_names, args.eval_max_tokens
    )
    if stored_plan and stored_plan["inputs_hash"] == inputs_hash:
        plan = from_record(MetricPlan, stored_plan)
    elif is_auto:
        token_limits = [get_token_limit(turn) for turn in turns]
        budget = _Budget(estimator, dataset, turns, token_limits, run_size)
        sample_count, is_every = budget.choose_size(
            len(samples), bool(required_names), args.best_metric in required_names
        )
        auto_names = _select_auto_names(dataset, turns, tokenizer, args.seed)
        plan = MetricPlan(inputs_hash, auto_names, sample_count, is_every)
    else:
        plan = MetricPlan(inputs_hash, [], len(samples), True)
    turns = [turn for turn in turns if turn.sample_index < plan.sample_count]
    if not turns:
        return None, plan
    turns = attach_rows(turns, samples, tokenizer, args.data)
    functions = _load_metric_functions(references, plan.auto_names, turns)
    return TaskMetrics(turns, list(map(get_token_limit, turns)), functions, tokenizer), plan


def _select_auto_names(
    dataset: Dataset, turns: list[EvalTurn], tokenizer: Tokenizer, seed: int
) -> list[str]:
    samples = dataset.train.select_at_most(_TRAINING_SAMPLES, seed)
    training_turns = extract_turns(samples.select(~samples.index["document"]), tokenizer)
    return select_metrics(
        [turn.expected for turn in turns], [turn.expected for turn in training_turns]
    )


def _load_metric_functions(
    references: list[str], auto_names: list[str], turns: list[EvalTurn]
) -> list[MetricFunction]:
    user_references = [item for item in references if ":" in item]
    user_functions = load_functions(user_references, "eval_metrics")
    names: list[str] = []
    for reference in references:
        names += auto_names if reference == "auto" else [get_function_name(reference)]
        score = SCORE_FUNCTIONS.get(reference)
        if score and all(score(turn.expected, turn.expected) is None for turn in turns):
            raise UserError(
                f"the metric `{reference}` applies to none of the {len(turns):,} expected answers, "
                f"such as {turns[0].expected[:60]!r} in {turns[0].file} row {turns[0].row}. Choose "
                "another in eval_metrics and best_metric."
            )
    functions = SCORE_FUNCTIONS | user_functions
    return [MetricFunction(name, functions[name], turns) for name in dict.fromkeys(names)]


class _Budget:
    """Decides how many samples `auto` can score. `turns` are in the order of their samples."""

    def __init__(
        self,
        estimator: TimeEstimator,
        dataset: Dataset,
        turns: list[EvalTurn],
        token_limits: list[int],
        run_size: RunSize,
    ) -> None:
        self._estimator = estimator
        self._evaluation_count = run_size.evaluation_count
        self._sample_indices = np.array([turn.sample_index for turn in turns])
        # Training and generation both compute a shared prefix, such as a system prompt, once.
        shared_length = len(commonprefix([turn.prompt.tolist() for turn in turns]))  # noqa: RUF071
        self._prompt_lengths = np.array([len(turn.prompt) for turn in turns]) - shared_length
        self._prompt_lengths[0] += shared_length
        self._token_limits = np.array(token_limits)
        self._target_lengths = np.minimum([len(turn.target) for turn in turns], token_limits)
        self._run_seconds = 0.0
        if run_size.sample_count:
            target_count = dataset.train.index["targets"].mean()
            token_count = max(dataset.train.lengths.mean() - shared_length, target_count)
            sample_seconds = estimator.estimate_training(token_count, target_count)
            self._run_seconds = run_size.sample_count * sample_seconds

    def choose_size(
        self, available_count: int, is_required: bool, needs_curve: bool
    ) -> tuple[int, bool]:
        """Return the sample count, and whether every evaluation is scored.

        With `is_required` or `needs_curve`, a minimum is scored even if it exceeds the budget.
        """
        curve_minimum = min(available_count, _MIN_CURVE_SAMPLES)
        count = self._count_affordable_samples(available_count, self._evaluation_count)
        if count >= curve_minimum or needs_curve:
            return max(count, curve_minimum), True
        count = self._count_affordable_samples(available_count, min(self._evaluation_count, 2))
        if is_required:
            return max(count, curve_minimum), False
        return count if count >= min(available_count, _MIN_SAMPLES) else 0, False

    def _count_affordable_samples(self, available_count: int, evaluation_count: int) -> int:
        def exceeds_budget(count: int) -> bool:
            run_seconds = self._run_seconds
            if count <= _SHORT_RUN_SAMPLES or not run_seconds:
                run_seconds = max(run_seconds, _SHORT_RUN_SECONDS)
            return self._estimate_seconds(count, evaluation_count) > _BUDGET_FRACTION * run_seconds

        return bisect_left(range(1, available_count + 1), True, key=exceeds_budget)

    def _estimate_seconds(self, sample_count: int, evaluation_count: int) -> float:
        """The base model's answers may reach their limits. Later ones approach the expected."""
        end = max(int(np.searchsorted(self._sample_indices, sample_count)), 1)
        prompt_lengths, limits = self._prompt_lengths[:end], self._token_limits[:end]
        later_lengths = (limits + self._target_lengths[:end]) / 2
        first_seconds = self._estimator.estimate_generation(prompt_lengths, limits)
        later_seconds = self._estimator.estimate_generation(prompt_lengths, later_lengths)
        return first_seconds + (evaluation_count - 1) * later_seconds
