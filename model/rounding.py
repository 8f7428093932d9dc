"""Measures and avoids the loss of small weight updates to rounding.

A published weight is exactly representable in bfloat16. After an update of less than half a unit in
the last place, round-to-nearest returns the original weight, so the error is not zero-mean.
"""

import math

import numpy as np
import torch
from torch import Tensor

from model.formats.lazy_tensors import LazyTensor, Tensors
from model.initialization import derive_seed

# A merge is written in float32 if a 16-bit dtype loses more than this fraction of the update.
MAX_LOST_FRACTION = 0.01
_MEASURED_TENSOR_COUNT = 16
_MEASURED_ROW_COUNT = 256


def round_stochastically(name: str, weight: LazyTensor) -> LazyTensor:
    """Round a float32 matrix to bfloat16 without bias. The result depends only on the arguments."""

    def read_rounded() -> Tensor:
        # A row term plus a column term is uniform and pairwise independent, and costs no generator
        # call per element. RandomState's sequence is frozen across NumPy versions.
        rng = np.random.RandomState(derive_seed(name) % 2**32)
        row_count, column_count = weight.shape
        row_noise = torch.from_numpy(rng.randint(2**16, size=row_count, dtype=np.int32))
        column_noise = torch.from_numpy(rng.randint(2**16, size=column_count, dtype=np.int32))
        bits = (row_noise[:, None] + column_noise).bitwise_and_(0xFFFF)
        bits.add_(weight.read().view(torch.int32)).bitwise_right_shift_(16)
        return bits.to(torch.int16).view(torch.bfloat16)

    return LazyTensor(weight.shape, torch.bfloat16, read_rounded)


def measure_lost_fraction(original: Tensors, merged: Tensors, dtype: torch.dtype) -> float:
    """Return the fraction of `merged - original` that rounding to `dtype` removes.

    It is one minus the projection of the rounded update on the exact one, over a sample of the
    tensors that differ. Zero-mean rounding noise does not count.
    """
    if dtype == torch.float32:
        return 0.0
    names = [
        name
        for name, weight in original.items()
        if merged[name] is not weight and merged[name].dtype == torch.float32
    ]
    # A block has seven projections. A stride coprime to 7 samples every projection type.
    stride = max(len(names) // _MEASURED_TENSOR_COUNT, 1)
    while math.gcd(stride, 7) > 1:
        stride += 1
    retained = total = 0.0
    for name in names[::stride]:
        row_count = min(original[name].shape[0], _MEASURED_ROW_COUNT)
        before = original[name].slice_rows(0, row_count).read().float()
        after = merged[name].slice_rows(0, row_count).read().float()
        update = after - before
        rounded_update = after.to(dtype).float() - before.to(dtype).float()
        retained += float((rounded_update * update).sum())
        total += float(update.square().sum())
    return max(1 - retained / total, 0.0) if total else 0.0
