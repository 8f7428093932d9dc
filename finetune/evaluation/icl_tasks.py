"""Builds the few-shot prompts of in-context tasks, and computes a model's accuracy on them."""

from dataclasses import replace

import numpy as np

from finetune.core.config.sections import TaskArgs
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.data.messages import read_chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.samples import Sample, select_seeded_subset
from finetune.data.tokenization import Tokenizer
from finetune.data.tokenization.text_chunks import encode_with_context
from finetune.engine.generation import Completion, GenerationEngine, Request
from finetune.engine.scoring import Scorer
from finetune.evaluation.answer_decoding import decode_answer
from finetune.evaluation.icl_answers import extract_answer, matches_answer
from finetune.evaluation.icl_questions import Question, read_questions
from model.formats.json_file import Json

# Generation may exceed the length of the longest reference continuation by this many tokens.
_EXTRA_GENERATION_TOKENS = 10
# A continuation is tokenized after this many trailing characters of its prompt.
_TOKENIZATION_CONTEXT_CHARACTERS = 32


def load_tasks(args: TrainArgs, tokenizer: Tokenizer, max_positions: int) -> list["IclTask"]:
    """Return one task per entry of `icl_tasks` and value of `num_fewshot`, or none if `no_eval`."""
    if args.no_eval:
        return []
    tasks: dict[str, IclTask] = {}
    for task_args in args.icl_tasks:
        questions = read_questions(task_args)
        for shot_count in task_args.num_fewshot:
            task = IclTask(task_args, shot_count, questions, tokenizer, args, max_positions)
            if task.name in tasks:
                raise UserError(
                    f"icl_tasks defines {task.name} twice. Give each entry a unique label."
                )
            tasks[task.name] = task
    return list(tasks.values())


def _resolve_chat_template(
    task_args: TaskArgs, is_generative: bool, tokenizer: Tokenizer, args: TrainArgs
) -> bool:
    if task_args.use_chat_template == "auto":
        return is_generative and bool(args.data.instruct_data) and tokenizer.has_chat_format
    if task_args.use_chat_template and not tokenizer.has_chat_format:
        raise UserError(
            f"icl_tasks entry {task_args.label}: use_chat_template is true, but the model has no "
            "chat template. Set data.chat_template, or remove use_chat_template."
        )
    return task_args.use_chat_template


class IclTask:
    """An in-context task with a fixed number of few-shot examples.

    Attributes:
        name: The task's key in the metrics, such as "piqa/5-shot".
        questions: The questions to evaluate: a seeded subset of at most `eval_max_samples`.
        samples: One sample per option of each question, in order. Its targets are the continuation.
        max_sample_length: The token count of the longest sample.
    """

    def __init__(
        self,
        task_args: TaskArgs,
        shot_count: int,
        questions: list[Question],
        tokenizer: Tokenizer,
        args: TrainArgs,
        max_positions: int,
    ) -> None:
        self.name = f"{task_args.label}/{shot_count}-shot"
        self._args = task_args
        self._tokenizer = tokenizer
        self._max_tokens = args.eval_max_tokens
        self._system = args.data.system
        is_generative = bool(questions[0].answers)
        self._is_chat = _resolve_chat_template(task_args, is_generative, tokenizer, args)
        question_indices = select_seeded_subset(len(questions), args.eval_max_samples, args.seed)
        self.questions = [questions[index] for index in question_indices]
        # All questions use the same examples, so prefix sharing computes them once. The one extra
        # example is the replacement for a question that is itself among the examples.
        permutation = np.random.RandomState(args.seed).permutation(len(questions))
        example_indices = permutation[: shot_count + 1]
        self.samples: list[Sample] = []
        for question_index, question in zip(question_indices, self.questions, strict=True):
            examples = [questions[index] for index in example_indices if index != question_index]
            pairs = [example.options[example.gold_index] for example in examples[:shot_count]]
            for option in question.options:
                if self._is_chat:
                    sample = self._build_chat_sample([*pairs, option], question.location)
                else:
                    sample = self._build_text_sample(pairs, *option)
                self._validate_sample(sample, question.location, max_positions)
                self.samples.append(sample)
        self.max_sample_length = max(len(sample.tokens) for sample in self.samples)

    def compute_accuracy(self, scorer: Scorer) -> Json:
        """Return the `accuracy` and the `count` of questions. Collective operation."""
        if self.questions[0].answers:
            correct_count = self._count_correct_by_generation(scorer)
        else:
            correct_count = self._count_correct_by_likelihood(scorer)
        return {"accuracy": correct_count / len(self.questions), "count": len(self.questions)}

    def score_samples(self, scorer: Scorer) -> np.ndarray:
        """Return each sample's summed loss and count of mispredicted targets, shape (samples, 2).

        Collective operation.
        """
        lengths = np.array([len(sample.tokens) for sample in self.samples])
        return scorer.score_samples(self.samples, lengths)

    def is_correct(self, question_index: int, generated_text: str) -> bool:
        """Whether `generated_text` gives an accepted answer to `questions[question_index]`."""
        return matches_answer(generated_text, self.questions[question_index].answers, self._args)

    def _format_option(self, context: str, continuation: str) -> tuple[str, str]:
        """Return `(prompt, continuation)` with the task's delimiters applied.

        A space between the two moves to the continuation, because tokenizers attach a space to the
        word that follows it.
        """
        prompt = self._args.question_prelimiter + context + self._args.continuation_delimiter
        if prompt.endswith(" ") and not continuation.startswith(" "):
            continuation = " " + continuation
        return prompt.rstrip(" "), continuation

    def _build_chat_sample(self, pairs: list[tuple[str, str]], location: str) -> Sample:
        """Each pair is a user turn and an assistant turn. The last turn is the target."""
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for index, pair in enumerate(pairs):
            prompt, continuation = self._format_option(*pair)
            instruction = "" if index else self._args.prompt_string
            messages.append({"role": "user", "content": instruction + prompt.rstrip()})
            # A task may have a blank answer, but a chat may not.
            messages.append({"role": "assistant", "content": continuation.lstrip() or "-"})
        try:
            chat = replace(read_chat(messages), trained_indices=[len(messages) - 1])
            [(tokens, [span])] = self._tokenizer.encode_chat(chat)
        except InvalidRowError as error:
            raise UserError(
                f"{location}: {error}. Correct the row, or set the task's use_chat_template=false."
            ) from None
        return Sample.from_continuation(list(tokens[: span.start]), list(tokens[span]))

    def _build_text_sample(
        self, examples: list[tuple[str, str]], context: str, continuation: str
    ) -> Sample:
        tokenizer = self._tokenizer
        prefix = self._args.prompt_string + "".join(
            "".join(self._format_option(*example)) + self._args.example_delimiter
            for example in examples
        )
        prompt, continuation = self._format_option(context, continuation)
        prompt_ids = tokenizer.bos_ids + tokenizer.encode(prefix + prompt)
        if not prompt_ids:
            prompt_ids = [tokenizer.eos_id]  # The first target needs a preceding token.
        prompt_tail = prompt[-_TOKENIZATION_CONTEXT_CHARACTERS:]
        continuation_ids = encode_with_context(tokenizer.encode, prompt_tail, continuation)
        return Sample.from_continuation(prompt_ids, continuation_ids)

    def _validate_sample(self, sample: Sample, location: str, max_positions: int) -> None:
        if not sample.mask.any():
            raise UserError(f"{location}: a continuation is empty. Add text or remove the row.")
        if len(sample.tokens) > max_positions:
            raise UserError(
                f"{location}: the sample for {self.name} has {len(sample.tokens):,} tokens, but "
                f"the model's context length is {max_positions:,}. Decrease num_fewshot."
            )

    def _count_correct_by_likelihood(self, scorer: Scorer) -> int:
        losses, misprediction_counts = self.score_samples(scorer).T
        if self._args.icl_task_type == "language_modeling":
            return int((misprediction_counts == 0).sum())
        # The predicted option is the one with the lowest loss per target token.
        mean_losses = losses / [sample.mask.sum() for sample in self.samples]
        end_offsets = np.cumsum([len(question.options) for question in self.questions])
        losses_by_question = np.split(mean_losses, end_offsets[:-1])
        return sum(
            int(option_losses.argmin()) == question.gold_index
            for option_losses, question in zip(losses_by_question, self.questions, strict=True)
        )

    def _count_correct_by_generation(self, scorer: Scorer) -> int:
        parallel_model = scorer.parallel_model
        distributed = parallel_model.distributed
        max_target_count = max(int(sample.mask.sum()) for sample in self.samples)
        max_tokens = self._max_tokens or max_target_count + _EXTRA_GENERATION_TOKENS
        indices = range(distributed.rank, len(self.samples), distributed.world_size)
        samples = [self.samples[index] for index in indices]
        requests = [Request(sample.tokens[~sample.mask].tolist(), max_tokens) for sample in samples]

        def decode(completion: Completion) -> str:
            if not self._is_chat:
                return self._tokenizer.decode(completion.tokens)
            tokens = [token for token in completion.tokens if token not in self._tokenizer.stop_ids]
            return decode_answer(self._tokenizer, requests[completion.index].prompt, tokens).text

        def has_ended(completion: Completion) -> bool:
            if completion.tokens[-1] in self._tokenizer.stop_ids:
                return True
            _, is_final = extract_answer(decode(completion), self._args)
            return is_final

        completions = GenerationEngine(parallel_model).generate(
            requests, has_ended=has_ended, poll=scorer.before_microbatch
        )
        correct_count = sum(
            self.is_correct(index, decode(completion))
            for index, completion in zip(indices, completions, strict=True)
        )
        return sum(distributed.all_gather_json(correct_count))
