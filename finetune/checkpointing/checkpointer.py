"""Writes checkpoints on a background thread, from a host copy of the optimizer state."""

import copy
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from torch import Tensor

from finetune.checkpointing.retention import RetentionManager, rename_with_prefix
from finetune.checkpointing.state import StoredOptimizerState, TrainerState, get_shard_path
from finetune.checkpointing.weights_writer import WeightsWriter
from finetune.core import atomic
from finetune.core.config.train_args import TrainArgs
from finetune.core.dependencies import link_dependencies
from finetune.core.errors import UserError
from finetune.core.manifest import STATE_DIRECTORY, Manifest, hash_files
from finetune.core.threads import run_in_background
from finetune.engine.optimizer import Optimizer
from finetune.engine.parallel import ParallelModel
from model.formats.lazy_tensors import LazyTensor, write_tensors

# Maps a path relative to the checkpoint to the file's size and checksum.
type _ManifestEntries = dict[str, dict[str, int | str]]


class Checkpointer:
    """Saves checkpoints, one at a time.

    Each rank writes its own shard. Rank 0 then reads unsharded tensors from those files, one at a
    time, so that saving runs no collective on the model and no rank holds the complete model.

    The constructor is a collective operation. `dependencies` are the checkpoints of other runs to
    link into each checkpoint. Rank 0 calls `on_saved` with each durable checkpoint's path.
    """

    def __init__(
        self,
        retention: RetentionManager,
        weights_writer: WeightsWriter,
        parallel_model: ParallelModel,
        args: TrainArgs,
        dependencies: list[Path],
        on_saved: Callable[[Path], None],
    ) -> None:
        self.retention = retention
        self.last_saved_step = 0
        self.last_save_time = time.monotonic()
        self._weights_writer = weights_writer
        self._dependencies = dependencies
        self._on_saved = on_saved
        self._distributed = parallel_model.distributed
        self._background_distributed = self._distributed.with_new_group()
        # Under hybrid sharding, the ranks of the other nodes hold replicas.
        self._writes_shard = self._distributed.rank < parallel_model.shard_count
        self._keeps_optimizer_state = args.num_state_keep != 0
        self._timeout = args.dist_timeout
        self._pending_save: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the background save has raised an error that `wait` has not yet reported."""
        future = self._pending_save
        return future is not None and future.done() and future.exception() is not None

    def save(self, optimizer: Optimizer, state: TrainerState) -> None:
        """Start saving `state.step`, and return once the state is copied. Collective operation."""
        self.wait()
        if state.step == self.last_saved_step:
            return
        self.last_saved_step = state.step
        self.last_save_time = time.monotonic()
        snapshot = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in optimizer.get_state().items()
            if self._writes_shard and (self._keeps_optimizer_state or name.startswith("weights/"))
        }
        state_copy = copy.deepcopy(state)
        self._pending_save = run_in_background(
            lambda: self._write_checkpoint(optimizer, snapshot, state_copy)
        )

    def wait(self) -> None:
        """Wait until the pending save is durable, or raise on every rank. Collective operation."""
        if future := self._pending_save:
            self._pending_save = None
            self._distributed.wait_on_all_ranks(future)
            future.result()

    def wait_after_error(self) -> None:
        """Wait up to `dist_timeout` for the pending save, which a training error leaves valid.

        This runs no collective, because the other ranks may not have had the error.
        """
        if self._pending_save:
            wait([self._pending_save], timeout=self._timeout)

    def _write_checkpoint(
        self, optimizer: Optimizer, snapshot: dict[str, Tensor], state: TrainerState
    ) -> None:
        distributed = self._background_distributed
        checkpoint = self.retention.run_dir.get_checkpoint_path(state.step)
        staging_path = atomic.get_staging_path(checkpoint)

        def write_shard() -> _ManifestEntries:
            if not self._writes_shard:
                return {}
            shard_path = get_shard_path(staging_path, distributed.rank)
            shard_path.parent.mkdir(parents=True, exist_ok=True)
            shards = optimizer.split_state(snapshot)
            write_tensors(
                shard_path, {name: LazyTensor.from_tensor(tensor) for name, _, tensor in shards}
            )
            snapshot.clear()
            atomic.sync_to_disk(shard_path)
            return hash_files(staging_path, [shard_path])

        try:
            local_entries = distributed.run_on_all_ranks(write_shard)
            shard_entries: _ManifestEntries = {}
            for rank_entries in distributed.all_gather_json(local_entries):
                shard_entries |= rank_entries
            distributed.run_on_rank_zero(
                lambda: self._commit_checkpoint(checkpoint, state, shard_entries)
            )
        except UserError as error:
            if distributed.is_rank_zero:
                shutil.rmtree(staging_path, ignore_errors=True)
            raise UserError(
                f"saving {checkpoint} failed: {error}. Earlier checkpoints are unchanged. Fix the "
                "cause, and run the same command to resume."
            ) from None

    def _commit_checkpoint(
        self, checkpoint: Path, state: TrainerState, shard_entries: _ManifestEntries
    ) -> None:
        """On rank 0, complete the staged checkpoint, rename it and apply the retention policy."""
        run_dir = self.retention.run_dir
        self._write_remaining_files(atomic.get_staging_path(checkpoint), state, shard_entries)
        # A run that resumes from this checkpoint does not write the earlier metrics again.
        for split in ("train", "eval"):
            metrics_path = run_dir.get_metrics_path(split)
            if metrics_path.exists():
                atomic.sync_to_disk(metrics_path)
        if checkpoint.exists():  # It holds a user's files from a deleted checkpoint of this step.
            rename_with_prefix(checkpoint, "files")
        atomic.commit_staged(checkpoint)
        atomic.sync_to_disk(run_dir.path)
        self._on_saved(checkpoint)
        self.retention.record_save(state)

    def _write_remaining_files(
        self, staging_path: Path, state: TrainerState, shard_entries: _ManifestEntries
    ) -> None:
        """Add the consolidated weights, the trainer state, the dependencies and the manifest."""
        dtype_name = self._weights_writer.write(
            staging_path,
            StoredOptimizerState(staging_path, sorted(shard_entries)).get_unsharded("weights"),
        )
        entries: _ManifestEntries = {}
        if self._keeps_optimizer_state:
            entries |= shard_entries
        else:
            shutil.rmtree(staging_path / STATE_DIRECTORY)
        state.write(staging_path)
        entries |= link_dependencies(self._dependencies, staging_path)
        unhashed_paths = [
            path
            for path in sorted(staging_path.rglob("*"))
            if path.is_file() and path.relative_to(staging_path).as_posix() not in entries
        ]
        entries |= hash_files(staging_path, unhashed_paths)
        base_record = self._weights_writer.base.to_base_record()
        eval_loss = state.eval_losses.get(state.step)
        Manifest(state.step, base_record, dtype_name, eval_loss, entries).write(staging_path)
