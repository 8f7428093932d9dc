"""Records what a process on the simulated GPU enqueues: operators, Triton kernels and graphs."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.simulation.operators import describe_operator
from benchmarks.simulation.pricing import AttentionPairs, Call, Kernel

_CUDA_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(name: str) -> bool:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(_COMPOSITE_KEY)
        and not has_kernel("CUDA")
    )


class _OperatorMode(TorchDispatchMode):
    """Reports each operator that launches a kernel, by the counters in `cuda_stub.c`."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder
        process = ctypes.CDLL(None)
        self._launch_count = ctypes.c_long.in_dll(process, "launch_count")
        self._synchronization_count = ctypes.c_long.in_dll(process, "synchronization_count")

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep `torch.compile` enabled under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "finetune":
            with self:  # The operators inside a custom operator are recorded.
                return func.redispatch(_CUDA_KEYS, *args, **kwargs)
        # Below autograd, composite operators such as `linear` arrive undecomposed.
        if _is_composite(func.name()):
            with self:
                return func._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        launches_before = self._launch_count.value
        synchronizations_before = self._synchronization_count.value
        result = func(*args, **kwargs)
        if launch_count := self._launch_count.value - launches_before:
            inputs = (args, {key: value for key, value in kwargs.items() if key != "out"})
            kernel = describe_operator(func.overloadpacket.__name__, inputs, result, launch_count)
            synchronizes = self._synchronization_count.value > synchronizations_before
            self._recorder.add_kernel(kernel, synchronizes)
        return result


class Recorder:
    """Collects calls inside `record`. It patches `torch.cuda` for the rest of the process.

    Attributes:
        pairs: The size of the current microbatch's attention, which the caller keeps up to date.
    """

    def __init__(self) -> None:
        self.pairs = AttentionPairs()
        self._calls: list[tuple[Call, AttentionPairs]] | None = None
        self._captured_kernels: list[Kernel] | None = None
        self._patch_graphs()
        for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
            self._patch_synchronize(owner)

    @contextmanager
    def record(self) -> Iterator[list[tuple[Call, AttentionPairs]]]:
        """Yield a list that receives the calls of the block."""
        self._calls = []
        try:
            with _OperatorMode(self):
                yield self._calls
        finally:
            self._calls = None

    def add_kernel(self, kernel: Kernel, synchronizes: bool = False) -> None:
        """Add `kernel` to the graph that is being captured, or else to the recording."""
        if self._captured_kernels is not None:
            self._captured_kernels.append(kernel)
        else:
            self._add_call(Call([kernel], synchronizes=synchronizes))

    def _add_call(self, call: Call) -> None:
        if self._calls is not None:
            self._calls.append((call, self.pairs))

    def _patch_synchronize(self, owner: Any) -> None:
        original = owner.synchronize

        def synchronize(*arguments: Any, **keywords: Any) -> None:
            original(*arguments, **keywords)
            self._add_call(Call([], synchronizes=True))

        owner.synchronize = synchronize

    def _patch_graphs(self) -> None:
        graph_class: Any = torch.cuda.CUDAGraph
        original_begin, original_end = graph_class.capture_begin, graph_class.capture_end
        original_replay = graph_class.replay
        modes = ExitStack()

        def capture_begin(graph: Any, *arguments: Any, **keywords: Any) -> None:
            original_begin(graph, *arguments, **keywords)
            graph.kernels = self._captured_kernels = []
            if self._calls is None:
                modes.enter_context(_OperatorMode(self))

        def capture_end(graph: Any) -> None:
            modes.close()
            self._captured_kernels = None
            original_end(graph)

        def replay(graph: Any) -> None:
            original_replay(graph)
            self._add_call(Call(graph.kernels, is_graph=True))

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
        graph_class.replay = replay
