"""Calls users' callbacks, and reduces their requests and exceptions over the ranks."""

import copy
from collections.abc import Sequence
from pathlib import Path

from finetune.core.callback import Callback, CallbackEvent
from finetune.core.distributed import DistributedContext
from finetune.core.user_code import UserCodeGuard
from model.formats.json_file import Json

_METHOD_NAMES = ("on_step_end", "on_evaluate", "on_save")


class CallbackRunner:
    """Ranks may have different callbacks. The constructor and `call` are collective operations.

    Attributes:
        is_stop_requested: Whether a callback on any rank has requested a stop.
        requested_save_step: The last step of which a callback on any rank requested a checkpoint.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback],
        distributed: DistributedContext,
        run_directory: Path,
        total_steps: int,
    ) -> None:
        self._callbacks = callbacks
        self._distributed = distributed
        self._run_directory = run_directory
        self._total_steps = total_steps
        flags = distributed.all_reduce_max(
            *(any(_overrides(callback, name) for callback in callbacks) for name in _METHOD_NAMES)
        )
        self._has_method = dict(zip(_METHOD_NAMES, map(bool, flags), strict=True))
        self.is_stop_requested = False
        self.requested_save_step: int | None = None

    def has_method(self, method_name: str) -> bool:
        """Return whether a callback on any rank overrides `method_name`."""
        return self._has_method[method_name]

    def call(
        self, method_name: str, step: int, metrics: Json, checkpoint: Path | None = None
    ) -> None:
        """Call `method_name` of each callback. Raises `UserCodeError` if one raises on any rank."""
        if not self.has_method(method_name):
            return
        distributed = self._distributed
        event = CallbackEvent(
            step,
            self._total_steps,
            copy.deepcopy(metrics),
            self._run_directory,
            distributed.rank,
            checkpoint,
        )
        guard = UserCodeGuard(distributed)
        for callback in self._callbacks:
            with guard.defer_errors(f"{type(callback).__name__}.{method_name}"):
                getattr(callback, method_name)(event)
        guard.raise_if_failed()
        stops, saves = distributed.all_reduce_max(event.is_stop_requested, event.is_save_requested)
        self.is_stop_requested |= bool(stops)
        if saves:
            self.requested_save_step = step


def _overrides(callback: Callback, method_name: str) -> bool:
    method = getattr(callback, method_name)
    return getattr(method, "__func__", method) is not getattr(Callback, method_name)
