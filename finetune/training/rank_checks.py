"""Checks that all ranks see the same run directory and the same inputs."""

import time
import uuid

from finetune.checkpointing.resume import list_changed_keys
from finetune.checkpointing.state import TrainerState
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.core.run_directory import RunDirectory

# A network file system may take this long to show another machine's new file.
_VISIBILITY_TIMEOUT_SECONDS = 10


def require_shared_directory(run_dir: RunDirectory, distributed: DistributedContext) -> None:
    """Raise unless every node sees a file that rank 0 creates. Collective operation."""
    if distributed.world_size == distributed.local_world_size:
        return
    marker = run_dir.path / f".shared-{distributed.all_gather_json(uuid.uuid4().hex)[0]}"
    distributed.run_on_rank_zero(marker.touch)

    def wait_for_marker() -> None:
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
        while marker not in run_dir.path.glob(".shared-*"):
            if time.monotonic() > deadline:
                raise UserError(
                    f"run_dir {run_dir.path} is not shared: rank {distributed.rank} cannot see "
                    "what rank 0 wrote there. Put it on a file system that every node mounts."
                )
            time.sleep(0.2)

    try:
        distributed.run_on_all_ranks(wait_for_marker)
    finally:
        if distributed.is_rank_zero:
            marker.unlink()


def require_same_inputs(state: TrainerState, distributed: DistributedContext) -> None:
    """Raise unless all ranks read the same data and base weights. Collective operation."""
    invariants = distributed.all_gather_json(state.resume_invariants)
    for rank, rank_invariants in enumerate(invariants):
        if keys := list_changed_keys(invariants[0], rank_invariants):
            raise UserError(
                f"rank {rank} read another `{keys[0]}` than rank 0. Give every node the same "
                "files, or run the command again if they changed while the job was starting."
            )
