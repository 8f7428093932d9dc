"""Calls a metric function with the keyword arguments that it accepts, and validates its result."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from finetune.core.errors import UserError
from finetune.evaluation.eval_turns import EvalTurn

_ANSWER_ARGUMENTS = ("predicted", "expected")


class MetricFunction:
    """A built-in or a user's function. The constructor validates its signature against `turns`."""

    def __init__(self, name: str, function: Callable[..., Any], turns: list[EvalTurn]) -> None:
        self.name = name
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._takes_all_fields = any(item.kind == item.VAR_KEYWORD for item in parameters)
        self._parameters = [
            item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
        ]
        field_names = dict.fromkeys(field for turn in turns for field in turn.fields)
        available = dict.fromkeys([*_ANSWER_ARGUMENTS, "prompt", *field_names])
        for parameter in self._parameters:
            is_available = parameter.name in available or parameter.name.lower() in available
            is_passed = is_available and parameter.kind != parameter.POSITIONAL_ONLY
            if parameter.default is parameter.empty and not is_passed:
                raise UserError(
                    f"eval_metrics: `{name}` requires the argument `{parameter.name}`, but it is "
                    f"called with these keywords: {', '.join(available)[:300]}. Rename the "
                    "parameter, or give it a default."
                )

    def score_answer(self, predicted: str, turn: EvalTurn) -> float | None:
        """Return the score, or None if the metric does not apply to `turn`."""
        values = {"prompt": turn.prompt_text, **turn.fields}
        values |= {"predicted": predicted, "expected": turn.expected}
        arguments = values if self._takes_all_fields else {}
        for parameter in self._parameters:
            # A table's column names are read in lowercase.
            key = parameter.name if parameter.name in values else parameter.name.lower()
            if key in values or parameter.default is parameter.empty:
                arguments[parameter.name] = values.get(key)
        # A function that modifies a field must not affect later evaluations.
        score = self._function(**copy.deepcopy(arguments))
        if score is None:
            return None
        with suppress(TypeError, ValueError):
            if not isinstance(score, str) and math.isfinite(float(score)):
                return float(score)
        raise UserError(
            f"eval_metrics: `{self.name}` returned {repr(score)[:80]} for {turn.file} row "
            f"{turn.row}. Return a finite number, or None to skip the row."
        )
