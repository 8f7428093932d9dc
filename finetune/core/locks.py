"""Inter-process locks that are released when their holder crashes, on any file system."""

import errno
from collections.abc import Callable
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, LeaseCompromise, SoftFileLease

# Without flock, a lock is a lease file. It expires this long after its holder's last heartbeat.
LEASE_SECONDS = 20.0
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_lock(
    path: Path,
    timeout: float = -1,
    on_takeover: Callable[[], None] = lambda: None,
) -> AcquireReturnProxy:
    """Acquire the lock at `path` and return a context manager that releases it.

    `timeout` is in seconds, and a negative value waits forever. If the file system has no flock,
    a positive `timeout` is extended by `LEASE_SECONDS`, so that a crashed holder's lease can
    expire, and `on_takeover` is called if another process takes over this process's expired lease.
    Raises `filelock.Timeout`.
    """
    try:
        return FileLock(path, thread_local=False, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise

    def handle_compromise(compromise: LeaseCompromise) -> None:
        if compromise.reason == "owner-changed":
            on_takeover()

    lease = SoftFileLease(
        path.with_suffix(".lease"),
        lease_duration=LEASE_SECONDS,
        on_compromise=handle_compromise,
        thread_local=False,
    )
    if timeout > 0:
        timeout += LEASE_SECONDS
    return lease.acquire(timeout)
