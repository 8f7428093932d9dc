"""Detects whether a run left one of its fast paths."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness.trial import REPOSITORY

_PRODUCT_DIRECTORIES = (str(REPOSITORY / "finetune"), str(REPOSITORY / "model"))


@contextmanager
def record_fallbacks() -> Iterator[list[str]]:
    """Yield a list that receives the product's warnings, with which it leaves a fast path."""
    messages: list[str] = []
    with warnings.catch_warnings():
        show_warning = warnings.showwarning

        def record(message: object, category: type, filename: str, *details: object) -> None:
            if filename.startswith(_PRODUCT_DIRECTORIES):
                messages.append(str(message))
            show_warning(message, category, filename, *details)  # type: ignore[arg-type]

        warnings.showwarning = record  # type: ignore[assignment]
        yield messages


def format_fallbacks(messages: list[str]) -> str:
    """Describe the result of `record_fallbacks`."""
    return f"FALLBACK: {' | '.join(messages)}" if messages else "no fallback"
