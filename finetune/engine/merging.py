"""Merges adapters into their base, in a dtype whose rounding preserves the update."""

import torch

from finetune.core.hardware import DTYPES
from finetune.engine.model_source import ModelSource
from model.formats.lazy_tensors import Tensors, get_dtype_name
from model.rounding import MAX_LOST_FRACTION


def get_default_dtype(source: ModelSource) -> torch.dtype:
    """Return the dtype of the run that saved `source`, or else of its stored weights."""
    return DTYPES[source.dtype] if source.dtype else source.load_weights()["norm.weight"].dtype


def choose_merge_dtype(source: ModelSource) -> torch.dtype:
    """Return the default dtype, or float32 if rounding to it exceeds `MAX_LOST_FRACTION`."""
    dtype = get_default_dtype(source)
    return torch.float32 if source.measure_lost_update(dtype) > MAX_LOST_FRACTION else dtype


def merge_weights(source: ModelSource, dtype: torch.dtype) -> Tensors:
    """Return all weights in `dtype`. Adapters are merged in float32, and rounded once."""
    return {name: weight.to(dtype) for name, weight in source.load_weights().items()}


def describe_merge(source: ModelSource, dtype: torch.dtype, is_explicit: bool) -> str | None:
    """Return a message for the user if rounding would lose a significant part of the update.

    If the user requested `dtype` (`is_explicit`), the message reports the loss. Otherwise it
    explains why float32 was chosen.
    """
    measured_dtype = dtype if is_explicit else get_default_dtype(source)
    lost_fraction = source.measure_lost_update(measured_dtype)
    if lost_fraction <= MAX_LOST_FRACTION:
        return None
    dtype_name = get_dtype_name(measured_dtype)
    if is_explicit:
        return (
            f"Rounding to {dtype_name} loses {lost_fraction:.0%} of the update. "
            "--dtype float32 preserves it."
        )
    return (
        f"Merged in float32, since rounding to {dtype_name} would lose {lost_fraction:.0%} of the "
        "update. Load it in float32."
    )
