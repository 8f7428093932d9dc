"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from dataclasses import dataclass

from finetune.checkpointing.state import TrainerState

# The scale doubles after this many updates without an overflow.
_GROWTH_INTERVAL = 200
_MAX_SCALE = 2.0**24


@dataclass(frozen=True)
class LossScaler:
    """Keeps its scale in `state`, so that checkpoints hold it. If disabled, the scale is 1."""

    state: TrainerState
    enabled: bool

    @property
    def scale(self) -> float:
        """What the loss is multiplied by before the backward pass."""
        return self.state.loss_scale if self.enabled else 1.0

    def record_overflow(self) -> None:
        """Halve the scale."""
        self._set_scale(self.scale / 2)

    def record_update(self) -> None:
        """Double the scale if it has not overflowed for long enough."""
        updates_since_change = self.state.update_count - self.state.last_rescale_update
        if self.enabled and updates_since_change >= _GROWTH_INTERVAL:
            self._set_scale(min(2 * self.scale, _MAX_SCALE))

    def _set_scale(self, scale: float) -> None:
        self.state.loss_scale = scale
        self.state.last_rescale_update = self.state.update_count
