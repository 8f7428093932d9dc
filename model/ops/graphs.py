"""CUDA graphs: kernel launches that are recorded once, and replayed without running Python."""

from collections.abc import Callable

import torch


class GraphPool:
    """Captures graphs that share their temporary memory, so only one may be in use at a time.

    A captured function must not wait for the device or copy from the host, and every tensor that
    it reads must keep its address. The memory is freed with the pool and its graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def warm_up[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the capturing stream, so that it compiles and creates workspaces."""
        current_stream = torch.cuda.current_stream()
        self._stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            current_stream.wait_stream(self._stream)

    def capture[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record `function` without running its kernels. Return its replay and its result.

        Each replay overwrites the tensors of the result.
        """
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream if the capture fails. With "thread_local", the
        # checkpoint writer's thread may call CUDA meanwhile.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            result = function()
        return graph.replay, result


def create_pool(device: torch.device) -> GraphPool | None:
    """Return a new pool, or None if `device` has no graphs."""
    return GraphPool(device) if device.type == "cuda" else None
