"""Keeps tensors in host memory between the forward and the backward pass.

Copies run on one side stream, under three rules:

- The side stream waits for the compute stream before a copy, so the source is complete and the
  destination's previous user has finished.
- A device tensor is allocated on the compute stream, and stays referenced until that stream has
  waited for the copy. The caching allocator therefore needs no `record_stream`, which would delay
  the reuse of the memory for as long as the host runs ahead of the device.
- Only the side stream accesses the host buffers, so its order protects their reuse.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

# torch's pinned allocator rounds each size up to a power of two, which can waste almost half of it.
# A tensor is therefore stored in several buffers of this size.
HOST_BUFFER_BYTES = 2**26


@dataclass
class OffloadedTensor:
    """The result of `TensorOffloader.offload`. `tensor` is None while the data is on the host."""

    shape: torch.Size
    dtype: torch.dtype
    host_buffers: list[Tensor]
    tensor: Tensor | None = None


class TensorOffloader:
    """Copies tensors between `device` and the host while the body of a `with` statement computes.

    Attributes:
        latest: The result of the most recent `offload`, until `pop_latest` is called.
    """

    def __init__(self, device: torch.device) -> None:
        self.latest: OffloadedTensor | None = None
        self._device = device
        self._device_module = torch.get_device_module(device)
        self._stream = self._device_module.Stream()
        # torch's allocator reuses a pinned buffer only after the device has finished its copies, so
        # a host that runs a microbatch ahead would allocate all buffers a second time.
        self._free_buffers: list[Tensor] = []

    @contextmanager
    def offload(self, tensor: Tensor) -> Iterator[OffloadedTensor]:
        """Copy `tensor` to the host. The body may read `tensor`, but must not modify it."""
        parts = _split_bytes(tensor.detach().contiguous())
        offloaded = OffloadedTensor(tensor.shape, tensor.dtype, [self._get_buffer() for _ in parts])
        self.latest = offloaded
        pairs = zip(offloaded.host_buffers, parts, strict=True)
        with self._overlap_copies([(buffer[: len(part)], part) for buffer, part in pairs]):
            yield offloaded

    @contextmanager
    def prefetch(self, offloaded: OffloadedTensor | None) -> Iterator[None]:
        """Copy `offloaded` to the device, if it is on the host. It is valid after the body."""
        if offloaded is None or not offloaded.host_buffers:
            yield
            return
        offloaded.tensor = torch.empty(offloaded.shape, dtype=offloaded.dtype, device=self._device)
        buffers, offloaded.host_buffers = offloaded.host_buffers, []
        pairs = zip(_split_bytes(offloaded.tensor), buffers, strict=True)
        with self._overlap_copies([(part, buffer[: len(part)]) for part, buffer in pairs]):
            self._free_buffers += buffers
            yield

    def restore(self, offloaded: OffloadedTensor) -> Tensor:
        """Return the tensor on the device, and release `offloaded`. Each is restored only once."""
        with self.prefetch(offloaded):
            tensor, offloaded.tensor = offloaded.tensor, None
        if tensor is None:
            raise RuntimeError("an offloaded tensor supports only one backward pass")
        return tensor

    def pop_latest(self) -> OffloadedTensor | None:
        """Return `latest`, and reset it."""
        latest, self.latest = self.latest, None
        return latest

    def _get_buffer(self) -> Tensor:
        if self._free_buffers:
            return self._free_buffers.pop()
        is_pinned = self._device.type == "cuda"
        return torch.empty(HOST_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)

    @contextmanager
    def _overlap_copies(self, copies: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
        """Run each (destination, source) copy on the side stream, and wait after the body."""
        compute_stream = self._device_module.current_stream()
        self._stream.wait_stream(compute_stream)
        try:
            with self._device_module.stream(self._stream):
                for destination, source in copies:
                    destination.copy_(source, non_blocking=True)
            yield
        finally:
            compute_stream.wait_stream(self._stream)


def _split_bytes(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return views of the contiguous `tensor`, each of which fits one host buffer."""
    return tensor.view(-1).view(torch.uint8).split(HOST_BUFFER_BYTES)
