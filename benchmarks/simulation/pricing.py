"""Estimates the time of a sequence of kernels on an H100, from published rates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_BYTES_PER_SECOND = 2.8e12
_MATMUL_FLOPS = 700e12
FLOPS_BY_ITEM_SIZE = {1: 1.7 * _MATMUL_FLOPS, 2: _MATMUL_FLOPS, 4: 50e12, 8: 50e12}
ATTENTION_FLOPS = {"cudnn": 550e12, "flash": 330e12, "flex": 330e12}
_MIN_KERNEL_SECONDS = 2e-6
# The host's time to dispatch an operator or to replay a graph, and for each further launch in it.
_HOST_SECONDS_PER_CALL = 15e-6
_HOST_SECONDS_PER_EXTRA_LAUNCH = 4e-6
_FLEX_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Kernel:
    """One operator's work on the device.

    Attributes:
        category: `matmul`, `thin matmul`, `attention` or `elementwise`.
        matmul_seconds: The time of its arithmetic. For attention this is per query-key pair.
        bytes_per_pair: What decoding reads of the cache, in addition to `byte_count`.
    """

    name: str
    shapes: str
    category: str
    byte_count: int
    launch_count: int = 1
    matmul_seconds: float = 0.0
    bytes_per_pair: int = 0

    def count_bytes(self, pairs: "AttentionPairs") -> int:
        """Return the bytes that the kernel reads and writes."""
        return self.byte_count + self.bytes_per_pair * pairs.exact


class Call(NamedTuple):
    """What the host enqueues at once: one operator, or all the kernels of a CUDA graph."""

    kernels: list[Kernel]
    is_graph: bool = False
    # Whether the host then waits for the device.
    synchronizes: bool = False


class AttentionPairs(NamedTuple):
    """The number of query-key pairs in a microbatch, exactly and in whole FlexAttention blocks."""

    exact: int = 0
    in_blocks: int = 0

    @classmethod
    def from_mask(cls, visible_until: np.ndarray, window: int | None) -> "AttentionPairs":
        """Count the pairs of a `PackedBatch` with this `visible_until`."""
        if window:
            visible_until = np.minimum(visible_until, np.arange(len(visible_until)) + window)
        starts = np.arange(0, len(visible_until), _FLEX_BLOCK_SIZE)
        extents = np.maximum.reduceat(visible_until, starts) - starts
        block_count = sum(math.ceil(extent / _FLEX_BLOCK_SIZE) for extent in extents)
        exact = int((visible_until - np.arange(len(visible_until))).sum())
        return cls(exact, block_count * _FLEX_BLOCK_SIZE**2)


def estimate_kernel_seconds(kernel: Kernel, pairs: AttentionPairs) -> float:
    """Return the largest of the kernel's arithmetic time, memory time and minimum time."""
    arithmetic_seconds = kernel.matmul_seconds
    if kernel.category == "attention":
        arithmetic_seconds *= pairs.in_blocks if "triton" in kernel.name else pairs.exact
    memory_seconds = kernel.count_bytes(pairs) / _BYTES_PER_SECOND
    return max(arithmetic_seconds, memory_seconds, kernel.launch_count * _MIN_KERNEL_SECONDS)


def estimate_elapsed_seconds(calls: Iterable[tuple[Call, AttentionPairs]]) -> float:
    """Return the time until the device finishes, if it starts no call before the host issues it."""
    host_time = device_time = 0.0
    for call, pairs in calls:
        host_time += _HOST_SECONDS_PER_CALL
        if call.kernels and not call.is_graph:
            host_time += (call.kernels[0].launch_count - 1) * _HOST_SECONDS_PER_EXTRA_LAUNCH
        device_time = max(device_time, host_time)
        device_time += sum(estimate_kernel_seconds(kernel, pairs) for kernel in call.kernels)
        if call.synchronizes:
            host_time = device_time
    return device_time
