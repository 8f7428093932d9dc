"""Adds the task metrics to a run's evaluator, and validates the settings that depend on them."""

from dataclasses import replace

from finetune.core.errors import UserError
from finetune.data.tokenization import Tokenizer
from finetune.evaluation.evaluator import Evaluator
from finetune.evaluation.metric_plan import RunSize, plan_task_metrics
from finetune.evaluation.time_estimate import TimeEstimator
from finetune.training.schedule import Schedule
from model.config import ModelConfig
from model.formats.json_file import Json


def plan_evaluation(
    evaluator: Evaluator,
    schedule: Schedule,
    config: ModelConfig,
    tokenizer: Tokenizer,
    stored_plan: Json | None,
) -> Evaluator:
    """Return `evaluator` with task metrics. `stored_plan` is an earlier `Evaluator.metric_plan`."""
    args, dataset = schedule.args, evaluator.dataset
    world_size = max(dataset.rows_per_step // (args.batch_size * args.num_microbatches), 1)
    task_metrics, plan = plan_task_metrics(
        args,
        dataset,
        tokenizer,
        TimeEstimator(args, config, world_size),
        RunSize(schedule.sample_count, schedule.count_evaluations()),
        stored_plan,
    )
    evaluator = replace(
        evaluator, task_metrics=task_metrics, plan=plan, last_step=schedule.total_steps
    )
    names = evaluator.list_score_names()
    is_used = args.early_stopping_evals or args.best_metric != "eval_loss"
    if is_used and not args.no_eval and args.best_metric not in names:
        if not names:
            key = "early_stopping_evals" if args.early_stopping_evals else "best_metric"
            raise UserError(
                f"{key}={getattr(args, key)} needs evaluations, and this run has no eval data. Set "
                "data.eval_instruct_data, data.eval_data or data.eval_fraction."
            )
        raise UserError(
            f"best_metric={args.best_metric} is not computed by this run. Choose from "
            f"{', '.join(names)}, or add it to eval_metrics."
        )
    return evaluator
