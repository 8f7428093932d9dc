"""Process group setup, and the collective operations that ranks use. Nothing is pickled."""

import atexit
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.core.errors import UserError, translate_user_errors
from finetune.core.rendezvous import connect_store, set_default_gloo_interface
from finetune.core.threads import run_in_background

# Rank startup times vary, so a shorter `dist_timeout` does not apply to the rendezvous.
_MIN_RENDEZVOUS_TIMEOUT = timedelta(minutes=2)
_HEARTBEAT_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank, and the collective operations of its process group.

    Every rank must call the same collective operations in the same order. With `world_size` 1
    they need no process group. `local_world_size` is the number of ranks on this node, and
    `group=None` selects the default group.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    group: dist.ProcessGroup | None = None

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process has global rank 0."""
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks in place, and return it. Collective operation."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each value over all ranks. Collective operation."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's `tensor`, in rank order. Collective operation.

        The tensors may differ in the size of dimension 0 only.
        """
        if self.world_size == 1:
            return [tensor]
        local_lengths = [0] * self.world_size
        local_lengths[self.rank] = len(tensor)
        lengths = self.all_reduce_max(*local_lengths)
        padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        gathered = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(gathered, padded, group=self.group)
        return [part[:length] for part, length in zip(gathered, lengths, strict=True)]

    def all_gather_json[T](self, value: T) -> list[T]:
        """Return every rank's `value` after a JSON round trip. Collective operation."""
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self.all_gather(encoded)]

    def wait_on_all_ranks(self, future: Future[Any]) -> None:
        """Block until the `future` of every rank is done. Collective operation.

        The ranks poll each other while they wait, so a slow future does not cause a timeout.
        """
        while True:
            is_pending = not wait([future], timeout=_HEARTBEAT_INTERVAL_SECONDS).done
            [is_any_pending] = self.all_reduce_max(is_pending)
            if not is_any_pending:
                return

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> T:
        """Call `function` on every rank, and return this rank's result. Collective operation.

        `function` may take longer than the process group's timeout. With several ranks it runs on
        a background thread, so it must not use this group. A UserError on any rank is raised on
        all ranks; any other exception is raised only on its own rank.
        """

        def call_function() -> T:
            with translate_user_errors():
                return function()

        if self.world_size == 1:
            return call_function()
        future = run_in_background(call_function)
        self.wait_on_all_ranks(future)
        error = future.exception()
        if error and not isinstance(error, UserError):
            raise error
        for message in self.all_gather_json(str(error) if error else None):
            if message is not None:
                raise UserError(message)
        return future.result()

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on all ranks. Collective operation.

        The result must be JSON-serializable. Errors propagate as in `run_on_all_ranks`.
        """
        result = self.run_on_all_ranks(lambda: function() if self.is_rank_zero else None)
        return cast(T, self.all_gather_json(result)[0])

    def with_new_group(self) -> "DistributedContext":
        """Return a copy with its own gloo group, for use on another thread. Collective operation.

        Two threads cannot share a group, because the order of their collectives is undefined.
        """
        if self.world_size == 1:
            return self
        group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        return replace(self, group=cast(dist.ProcessGroup, group))


@contextmanager
def initialize_distributed(
    device_type: str, timeout: float, needs_group: bool = False
) -> Iterator[DistributedContext]:
    """Join the job that torchrun's environment variables describe. Collective operation.

    Without those variables the world size is 1, and a process group is created only if
    `needs_group` is set. `timeout` is the limit for each collective operation, in seconds. A
    connection error inside the block is re-raised as UserError.
    """
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    device = torch.device(device_type)
    if device_type == "cuda":
        if local_world_size > torch.cuda.device_count():
            raise UserError(
                f"{local_world_size} ranks need one GPU each, but this node has "
                f"{torch.cuda.device_count()}. Start fewer ranks, or set device=cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    distributed = DistributedContext(device, rank, world_size, local_world_size)
    if world_size == 1:
        if needs_group and not dist.is_initialized():
            _create_process_group(distributed, dist.HashStore(), timedelta(seconds=timeout))
        yield distributed
        return
    with _translate_connection_errors(timeout):
        # A program may call `finetune.train` several times, but can rendezvous only once.
        if not dist.is_initialized():
            _connect_ranks(distributed, timedelta(seconds=timeout))
        yield distributed


def _connect_ranks(distributed: DistributedContext, timeout: timedelta) -> None:
    rendezvous_timeout = max(timeout, _MIN_RENDEZVOUS_TIMEOUT)
    store = connect_store(distributed.rank, distributed.world_size, rendezvous_timeout)
    set_default_gloo_interface(store, distributed.rank, distributed.world_size)
    try:
        _create_process_group(distributed, store, timeout)
    except RuntimeError as error:
        if not _is_connection_error(error):
            raise
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or "unset"
        raise UserError(
            f"rank {distributed.rank} failed to connect to the other ranks. If they are running, "
            f"set GLOO_SOCKET_IFNAME (currently {interface}) on each node to a network interface "
            f"that the other nodes can reach; `ip address` lists them. Cause: {str(error)[:400]}"
        ) from None


def _create_process_group(
    distributed: DistributedContext, store: dist.Store, timeout: timedelta
) -> None:
    backend = "cpu:gloo,cuda:nccl" if distributed.device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend,
        store=store,
        rank=distributed.rank,
        world_size=distributed.world_size,
        timeout=timeout,
    )
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _is_connection_error(error: RuntimeError) -> bool:
    # gloo raises a plain RuntimeError, whose message names the source file of its transport.
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


@contextmanager
def _translate_connection_errors(timeout: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_connection_error(error):
            raise
        raise UserError(
            f"another rank exited, or was silent for dist_timeout={timeout:g} seconds. "
            f"Run the same command again to resume. Cause: {str(error)[:200]}"
        ) from None
