"""Runs all evaluations of a config: the eval loss, the task metrics and the in-context tasks."""

from collections.abc import Callable
from dataclasses import dataclass

from finetune.data.dataset import Dataset
from finetune.engine.parallel import ParallelModel
from finetune.engine.scoring import Scorer
from finetune.evaluation.icl_tasks import IclTask
from finetune.evaluation.loss import compute_eval_loss
from finetune.evaluation.metric_plan import MetricPlan
from finetune.evaluation.metric_summary import summarize_predictions
from finetune.evaluation.task_metrics import TaskMetrics
from model.formats.json_file import Json
from model.records import to_record


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a model on `dataset.eval` and `tasks`. It is falsy if both are empty."""

    dataset: Dataset
    tasks: list[IclTask]
    task_metrics: TaskMetrics | None = None
    plan: MetricPlan | None = None
    last_step: int = 0

    def __bool__(self) -> bool:
        return bool(len(self.dataset.eval) or self.tasks)

    @property
    def max_sample_length(self) -> int:
        """The token count of the longest sample in the dataset and the tasks."""
        task_lengths = [task.max_sample_length for task in self.tasks]
        return max([self.dataset.max_sample_length, *task_lengths])

    @property
    def token_count(self) -> int:
        """The number of tokens that the loss and the in-context tasks are computed on."""
        task_token_count = sum(len(sample.tokens) for task in self.tasks for sample in task.samples)
        return int(self.dataset.eval.lengths.sum()) + task_token_count

    @property
    def metric_plan(self) -> Json | None:
        """The serialized `plan`."""
        return to_record(self.plan) if self.plan else None

    def list_score_names(self) -> list[str]:
        """Return the valid values of `best_metric`."""
        return [
            *(["eval_loss"] if len(self.dataset.eval) else []),
            *(self.task_metrics.names if self.task_metrics else []),
            *(task.name for task in self.tasks),
        ]

    def describe_metrics(self) -> str | None:
        """Describe the task metrics, or why `auto` computes none. None if none were requested."""
        if self.plan is None:
            return None
        if self.task_metrics is None:
            return (
                "none, because generating answers would take over a tenth of the run's time. "
                f"Set eval_metrics=[{','.join(self.plan.auto_names)}] to compute them anyway"
            )
        count = len(self.task_metrics.turns)
        steps = (
            "each evaluation" if self.plan.scores_every_evaluation else "the first and last step"
        )
        answers = "answer" if count == 1 else "answers"
        return f"{', '.join(self.task_metrics.names)} on {count:,} generated {answers}, at {steps}"

    def evaluate_with_answers(
        self,
        parallel_model: ParallelModel,
        max_microbatch_tokens: int,
        before_microbatch: Callable[[], None],
        step: int,
        ends_run: Callable[[Json], bool] = lambda _: False,
    ) -> tuple[Json, list[Json]]:
        """Return the record of `metrics.eval.jsonl`, and the lines of the predictions file.

        Collective operation. Every rank gets the same result. `ends_run` receives the record
        without its task metrics, and returns whether the run stops before `last_step`.
        """
        record: Json = {"step": step}
        record |= self.evaluate(parallel_model, max_microbatch_tokens, before_microbatch)
        metrics, plan = self.task_metrics, self.plan
        if metrics is None or plan is None:
            return record, []
        if not (plan.scores_every_evaluation or step in (0, self.last_step) or ends_run(record)):
            return record, []
        scorer = Scorer(parallel_model, max_microbatch_tokens, before_microbatch)
        completions = metrics.generate_answers(scorer)
        distributed = parallel_model.distributed
        predictions = metrics.score_answers(completions, distributed, before_microbatch)
        return record | summarize_predictions(predictions, metrics.names), predictions

    def evaluate(
        self,
        parallel_model: ParallelModel,
        max_microbatch_tokens: int,
        before_microbatch: Callable[[], None],
    ) -> Json:
        """Return the eval loss and the accuracy of each in-context task. Collective operation.

        `eval_loss` and `perplexity` are None if there is no eval data.
        """
        scorer = Scorer(parallel_model, max_microbatch_tokens, before_microbatch)
        result: Json = {"eval_loss": None, "perplexity": None}
        with scorer.eval_mode():
            if len(self.dataset.eval):
                result |= compute_eval_loss(scorer, self.dataset.eval, self.dataset.source_names)
            result["icl"] = {task.name: task.compute_accuracy(scorer) for task in self.tasks}
        return result
