"""Checks that exported files read back as the tensors that were written."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.core import atomic
from finetune.core.errors import UserError
from finetune.core.threads import run_in_background
from model.formats.adapter import Adapter
from model.formats.lazy_tensors import Tensors, view_as_bytes
from model.formats.model_directory import ModelDirectory

_TEST_INPUT_COUNT = 4


class VerificationError(UserError):
    """A tensor that was read from an export differs from the one that was written."""

    def __init__(self, directory: Path, tensor_name: str) -> None:
        super().__init__(
            f"{directory}: {tensor_name} did not read back as it was written. Check the disk."
        )


def write_and_verify_weights(
    weights: Tensors, directory: Path, write_weights: Callable[[Tensors], None]
) -> None:
    """Call `write_weights`, then load the model in `directory` and compare checksums.

    The checksums are computed during the write, so each of `weights` is read only once.
    """
    checksums: dict[str, int] = {}

    def record_checksum(name: str, tensor: Tensor) -> Tensor:
        checksums[name] = zlib.crc32(view_as_bytes(tensor))
        return tensor

    def sync_files() -> None:
        for path in directory.iterdir():
            atomic.sync_to_disk(path)

    write_weights(
        {name: weight.map(partial(record_checksum, name)) for name, weight in weights.items()}
    )
    # Flushing to disk overlaps with reading the files back.
    sync_future = run_in_background(sync_files)
    for name, weight in ModelDirectory(directory).load_weights().items():
        if zlib.crc32(view_as_bytes(weight.read())) != checksums[name]:
            raise VerificationError(directory, name)
    sync_future.result()


def verify_adapter(original: Adapter, reloaded: Adapter, directory: Path) -> None:
    """Check that `reloaded` computes the same update as `original`, up to rounding.

    The matrices cannot be compared directly, because a format may change the rank or the scaling.
    """
    for name in original.tensors:
        if ".lora_B." in name:
            continue  # It is checked together with its A matrix.
        expected = _compute_test_output(original, name)
        actual = _compute_test_output(reloaded, name)
        tolerance = 4 * max(torch.finfo(reloaded.tensors[name].dtype).eps, 1e-6)
        # The negated comparison also rejects NaN.
        if not (actual - expected).norm() <= tolerance * expected.norm():
            raise VerificationError(directory, name)


def _compute_test_output(adapter: Adapter, name: str) -> Tensor:
    """Apply the update of the A matrix `name` to fixed inputs. Other tensors are only read."""
    tensor = adapter.tensors[name].read().float()
    if ".lora_A." not in name:
        return tensor
    in_features = tensor.shape[1]
    indices = torch.arange(in_features * _TEST_INPUT_COUNT, dtype=torch.float32)
    inputs = indices.sin().view(in_features, _TEST_INPUT_COUNT)
    lora_b = adapter.tensors[name.replace("lora_A", "lora_B")].read().float()
    return adapter.config.scaling * lora_b @ (tensor @ inputs)
