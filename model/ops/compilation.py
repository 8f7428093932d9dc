"""Wrappers of `torch.compile`, for a block and for the pointwise functions of the losses."""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from model.ops import private_torch

# Either `run_eagerly` or `compile_pointwise`.
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
# Fewer rows gain nothing, and the compiler would specialize on the sizes 0 and 1.
_MIN_COMPILED_ROWS = 2
# Each kind of block of each model in this process needs its own specialization.
_MIN_RECOMPILE_LIMIT = 256
# The name of the backend that generates code.
BACKEND = "inductor"


class TrackedFunction:
    """Compiles `function` as one graph. Sizes are static, unless `mark_dynamic` marked them.

    Attributes:
        last_graph: Identifies the specialization that the latest call ran.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.last_graph: object = None
        self._function = function
        self._compiled_by_backend: dict[str, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if BACKEND not in self._compiled_by_backend:
            private_torch.configure_compiler(_MIN_RECOMPILE_LIMIT)
            backend = partial(self._compile_graph, BACKEND)
            self._compiled_by_backend[BACKEND] = torch.compile(
                self._function, backend=backend, dynamic=False, fullgraph=True
            )
        return self._compiled_by_backend[BACKEND](*arguments)

    def _compile_graph(self, backend: str, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        compiled_graph = private_torch.compile_graph(backend, graph, inputs)
        identity = object()

        def run_graph(*arguments: Any) -> Any:
            self.last_graph = identity
            return compiled_graph(*arguments)

        return run_graph


def run_eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` unchanged."""
    return function


@cache
def compile_pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with a dynamic row count, which is the length of its first argument.

    All other sizes are static, because that produces much faster kernels. If the compiler fails,
    the result warns once and runs `function` eagerly.
    """
    compiled_function: Callable[..., Any] = TrackedFunction(function)
    compiler_error = private_torch.get_compiler_error_type()

    @wraps(function)
    def call_compiled(*arguments: Any) -> Any:
        nonlocal compiled_function
        row_count = len(arguments[0])
        if row_count < _MIN_COMPILED_ROWS:
            return function(*arguments)
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.ndim > 1 and len(argument) == row_count:
                private_torch.mark_dynamic(argument)
        try:
            return compiled_function(*arguments)
        except compiler_error as error:
            # An installed but broken compiler must not abort the run.
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"compilation failed, so {function.__name__} runs uncompiled: {reason}",
                stacklevel=1,
            )
            compiled_function = function
            return function(*arguments)

    return call_compiled
