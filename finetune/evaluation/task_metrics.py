"""Generates an answer for each eval turn, divided among ranks, and scores the answers."""

from collections.abc import Callable
from dataclasses import dataclass

from finetune.core.distributed import DistributedContext
from finetune.core.user_code import UserCodeGuard
from finetune.data.tokenization import Tokenizer
from finetune.engine.generation import Completion, GenerationEngine, Request
from finetune.engine.scoring import Scorer
from finetune.evaluation.answer_decoding import decode_answer
from finetune.evaluation.eval_turns import EvalTurn
from finetune.evaluation.metric_functions import MetricFunction
from model.formats.json_file import Json

_MAX_PREFILL_TOKENS = 2048
# A user's function may be slow, so the ranks check for a stop after this many answers each.
_ANSWERS_PER_POLL = 4


@dataclass(frozen=True)
class TaskMetrics:
    """The turns to generate, each with its token limit, and the functions that score them."""

    turns: list[EvalTurn]
    token_limits: list[int]
    functions: list[MetricFunction]
    tokenizer: Tokenizer

    @property
    def names(self) -> list[str]:
        """The name of each metric."""
        return [function.name for function in self.functions]

    def generate_answers(self, scorer: Scorer) -> list[Completion]:
        """Decode every `world_size`-th turn greedily. Collective operation."""
        distributed, stop_ids = scorer.parallel_model.distributed, self.tokenizer.stop_ids
        requests = [
            Request(self.turns[index].prompt.tolist(), self.token_limits[index])
            for index in range(distributed.rank, len(self.turns), distributed.world_size)
        ]
        engine = GenerationEngine(
            scorer.parallel_model,
            max_prefill_tokens=min(scorer.max_microbatch_tokens, _MAX_PREFILL_TOKENS),
            compile=False,
        )
        with scorer.eval_mode():
            return engine.generate(
                requests,
                has_ended=lambda completion: completion.tokens[-1] in stop_ids,
                poll=scorer.before_microbatch,
            )

    def score_answers(
        self,
        completions: list[Completion],
        distributed: DistributedContext,
        poll: Callable[[], None],
    ) -> list[Json]:
        """Return all lines of the predictions file, on every rank. Collective operation.

        Raises `UserCodeError` on all ranks if a function raises on any.
        """
        world_size = distributed.world_size
        answers = list(zip(self.turns[distributed.rank :: world_size], completions, strict=True))
        guard = UserCodeGuard(distributed)
        lines = []
        for start in range(0, -(-len(self.turns) // world_size), _ANSWERS_PER_POLL):
            for turn, completion in answers[start : start + _ANSWERS_PER_POLL]:
                lines.append(self._score_answer(turn, completion, guard))
            guard.raise_if_failed()
            poll()
        rank_lines = distributed.all_gather_json(lines)
        predictions = [rank_lines[i % world_size][i // world_size] for i in range(len(self.turns))]
        if "macro_f1" in self.names:
            labels = {turn.expected for turn in self.turns}
            for line in predictions:
                line["expected_label"] = line["expected"]
                line["predicted_label"] = line["predicted"] if line["predicted"] in labels else None
        return predictions

    def _score_answer(self, turn: EvalTurn, completion: Completion, guard: UserCodeGuard) -> Json:
        is_complete = completion.finish_reason == "stop"
        tokens = completion.tokens[:-1] if is_complete else completion.tokens
        answer = decode_answer(self.tokenizer, turn.prompt.tolist(), tokens)
        line: Json = {
            "row": turn.row,
            "file": str(turn.file),
            "turn": turn.number,
            "prompt": turn.prompt_text,
            "expected": turn.expected,
            "predicted": answer.text,
            "truncated": not is_complete,
        }
        if answer.reasoning:
            line["reasoning"] = answer.reasoning
        for function in self.functions:
            if guard.has_failed:
                break
            with guard.defer_errors(f"the metric `{function.name}`"):
                try:
                    line[function.name] = function.score_answer(answer.text, turn)
                except Exception as error:
                    error.add_note(f"while scoring the answer to {turn.file} row {turn.row}")
                    raise
        return line
