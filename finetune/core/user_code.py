"""Exceptions from users' functions, which may be raised on one rank and not on the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserCodeError, UserError


class UserCodeGuard:
    """Defers an exception until every rank can raise, so that none waits in a collective."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._error: BaseException | None = None
        self._function_name = ""

    @property
    def has_failed(self) -> bool:
        """Whether this rank has a deferred exception."""
        return self._error is not None

    @contextmanager
    def defer_errors(self, function_name: str) -> Iterator[None]:
        """Suppress an exception in the block, which runs no collective. The first one is kept."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._error is None:
                self._error, self._function_name = error, function_name

    def raise_if_failed(self) -> None:
        """Raise `UserCodeError` on all ranks if any has an exception. Collective operation."""
        distributed, error = self._distributed, self._error
        if not distributed.all_reduce_max(self.has_failed)[0]:
            return
        self._error = None
        message = None
        if error is not None:
            message = f"{self._function_name} raised {error!r} on rank {distributed.rank}."
        first_message = next(filter(None, distributed.all_gather_json(message)))
        raise UserCodeError(UserError(first_message) if error is None else error)
