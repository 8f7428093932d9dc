"""Connects the ranks of a job: a store without stale keys, and gloo's network interface."""

import ipaddress
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from finetune.core.errors import UserError

_POLL_INTERVAL_SECONDS = 0.02


def connect_store(rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """Block until all ranks have started, and return their store. Collective operation.

    The store has a key prefix that no earlier set of workers has used.
    """
    try:
        store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout))
        generation = _agree_on_generation(store, world_size, timeout)
    except dist.DistError as error:
        raise UserError(
            f"rank {rank} failed to rendezvous at MASTER_ADDR={os.environ['MASTER_ADDR']}, "
            f"MASTER_PORT={os.environ['MASTER_PORT']}. Check that every node is running and can "
            f"reach that address. Cause: {str(error)[:200]}"
        ) from None
    return dist.PrefixStore(f"finetune/generation_{generation}", store)


def _agree_on_generation(store: dist.Store, world_size: int, timeout: timedelta) -> int:
    """Wait for all ranks, and return a generation number that changes after each restart.

    torchrun's store outlives the workers and keeps their gloo addresses. Each agent has its own
    TORCHELASTIC_RESTART_COUNT, so that cannot be the key prefix. Instead, each starting worker
    increments the generation, and each waiting worker registers again in the new generation.
    A worker that died before the latest one started is therefore never counted.
    """
    deadline = time.monotonic() + timeout.total_seconds()
    generation = store.add("finetune/generation", 1)
    increment = 1
    while (rank_count := store.add(f"finetune/rank_count_{generation}", increment)) < world_size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"{rank_count} of {world_size} ranks started within {timeout.total_seconds():g} s."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
        latest_generation = store.add("finetune/generation", 0)
        increment = 0 if latest_generation == generation else 1
        generation = latest_generation
    return generation


def set_default_gloo_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME if it is unset and gloo would listen on loopback.

    gloo listens on the address of the host name, which many distributions map to 127.0.1.1.
    Collective operation.
    """
    address = _find_source_address(os.environ["MASTER_ADDR"])
    store.set(f"source_address_{rank}", address or "")
    if os.environ.get("GLOO_SOCKET_IFNAME") or not _is_hostname_loopback():
        return
    # On the master node MASTER_ADDR may be loopback too, so use the route to another node.
    for peer_rank in range(world_size):
        if address:
            break
        peer_address = store.get(f"source_address_{peer_rank}").decode()
        if peer_address:
            address = _find_source_address(peer_address)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return


def _is_hostname_loopback() -> bool:
    try:
        entries = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError:
        return True  # gloo falls back to loopback.
    _, _, _, _, socket_address = entries[0]
    return ipaddress.ip_address(socket_address[0]).is_loopback


def _find_source_address(host: str) -> str | None:
    """Return the local address of the route to `host`, or None if there is only loopback."""
    try:
        # Sorted so that IPv4 comes first. The port is arbitrary: a UDP connect sends no packet.
        entries = sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    except OSError:
        return None
    for family, socket_type, _, _, destination in entries:
        with suppress(OSError), socket.socket(family, socket_type) as udp_socket:
            udp_socket.connect(destination)
            address: str = udp_socket.getsockname()[0]
            if not ipaddress.ip_address(address).is_loopback:
                return address
    return None
