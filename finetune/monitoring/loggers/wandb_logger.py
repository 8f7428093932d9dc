"""Weights & Biases. After `wandb.init`, the wandb-core process buffers and retries uploads."""

import os
import re
from contextlib import suppress

from finetune.core.errors import UserError
from finetune.monitoring.loggers.base import Logger, MetricPoint

# Interpreter exit waits for a pending `init` or `finish`. By default these take up to 90 seconds
# and unlimited time during an outage.
_TIMEOUT_SECONDS = 15
# wandb-core reports failures only as text. It retries connection errors and HTTP 429 and 5xx
# until the timeout, and returns any other status at once.
_OUTAGE_PATTERN = re.compile(
    r"deadline exceeded|timed out|giving up after|returned error (408|429|5\d\d)", re.IGNORECASE
)
_API_KEY_REMEDY = "Set WANDB_API_KEY or run `wandb login`, or set wandb.offline=true."


class WeightsAndBiases(Logger):
    """W&B stores one immutable row per step, so the points of a step are merged before logging."""

    display_name = "Weights & Biases"

    def connect(self) -> None:
        import wandb
        from wandb.sdk.lib import wbauth

        args = self.args.wandb
        session = wandb.setup()
        self._online = not args.offline and session.settings.mode in ("online", "run", "shared")
        # `wandb.init` would prompt for a missing key. `wandb.login(prompt=False)` cannot detect
        # one while the user's script has a run open.
        if self._online and not wbauth.authenticate_session(
            host=session.settings.base_url, source="finetune", prompt=False
        ):
            raise UserError(f"No API key is configured. {_API_KEY_REMEDY}")
        try:
            self._run = wandb.init(
                project=args.project,
                name=args.run_name or self.run_dir.name,
                id=self.run_id,
                # The default would log to, and then finish, a run that the user's script has open.
                reinit="create_new",
                resume="allow" if self._online else None,
                mode="offline" if args.offline else None,
                dir=self.run_dir,
                config=self.config,
                settings=wandb.Settings(
                    console="off",
                    silent=True,
                    init_timeout=float(os.getenv("WANDB_INIT_TIMEOUT", _TIMEOUT_SECONDS)),
                    finish_timeout=float(os.getenv("WANDB_FINISH_TIMEOUT", _TIMEOUT_SECONDS)),
                    finish_timeout_raises=True,
                ),
            )
        except Exception as error:
            # A failed `init` leaves the ID registered, and retries fail with "run ID is in use".
            with suppress(Exception):
                session.assert_service().inform_finish(run_id=self.run_id)
            if "returned error 401" in str(error):
                raise UserError(
                    f"The server rejected the API key (HTTP 401). {_API_KEY_REMEDY}"
                ) from error
            raise
        self._pending_step = 0
        self._pending_row: dict[str, float] = {}
        # `Run.step` is 0 until the first `log` call, even on resume. The summary gives a lower
        # bound, which `_commit_row` corrects.
        self._next_step = self._run.summary.get("_step", -1) + 1 if self._run.resumed else 0
        self._next_step_confirmed = not self._run.resumed

    def is_logged(self, point: MetricPoint) -> bool:
        return point.step < self._next_step if self._online else point.from_history

    def send(self, points: list[MetricPoint]) -> None:
        for point in points:
            if point.step != self._pending_step:
                self._commit_row()
            self._pending_step = point.step
            self._pending_row |= point.values
            if point.split == "eval":
                self._commit_row()

    def _commit_row(self) -> None:
        if self._pending_row and self._pending_step >= self._next_step:
            self._run.log(self._pending_row, step=self._pending_step, commit=True)
            if not self._next_step_confirmed:
                self._next_step = self._run.step
                self._next_step_confirmed = True
        self._pending_row = {}

    def close(self, finished: bool) -> None:
        # An interrupted run may still evaluate the pending step, and a committed row cannot be
        # extended. The resumed process logs that step instead.
        if finished or not self._online:
            self._commit_row()
        self._run.finish(exit_code=0 if finished else 1)

    def is_outage(self, error: Exception) -> bool:
        from wandb.errors import CommError

        if isinstance(error, CommError):
            message = str(error)
            return bool(_OUTAGE_PATTERN.search(message)) and "x509:" not in message
        return isinstance(error, TimeoutError)
