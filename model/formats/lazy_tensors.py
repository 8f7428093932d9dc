"""Lazy tensors, with which safetensors files are read and written one tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import ModelError

_DTYPES_BY_CODE = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F64": torch.float64,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_CODES_BY_DTYPE = {dtype: code for code, dtype in _DTYPES_BY_CODE.items()}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that uses no memory until it is read. `read` does not cache its result."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    # Reads a range of rows without loading the others. It is set for a tensor in a file.
    read_rows: Callable[[slice], Tensor] | None = None

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "LazyTensor":
        """Wrap a tensor that is already in memory, without copying it."""
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def slice_rows(self, start: int, stop: int) -> "LazyTensor":
        """Return `self[start:stop]`. Requires `0 <= start <= stop <= shape[0]`."""
        read_rows = self.read_rows or (lambda rows: self.read()[rows])
        shape = (stop - start, *self.shape[1:])
        return LazyTensor(shape, self.dtype, partial(read_rows, slice(start, stop)))

    def __getitem__(self, index: int) -> "LazyTensor":
        return LazyTensor(
            self.shape[1:], self.dtype, lambda: self.slice_rows(index, index + 1).read()[0]
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Apply `function` on each read. It must preserve the shape and the dtype."""
        return LazyTensor(self.shape, self.dtype, lambda: function(self.read()))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        """Cast to `dtype` on each read."""
        return LazyTensor(self.shape, dtype, lambda: self.read().to(dtype))


# Tensors by parameter name.
Tensors = dict[str, LazyTensor]


def get_dtype_name(dtype: torch.dtype) -> str:
    """Return the name that configs and flags use for `dtype`, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def view_as_bytes(tensor: Tensor) -> memoryview:
    """Return the row-major bytes of `tensor`. A contiguous CPU tensor is not copied."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def concatenate_rows(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Concatenate `parts` lazily along dimension 0."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return LazyTensor(shape, parts[0].dtype, lambda: torch.cat([part.read() for part in parts]))


def open_tensors(path: Path) -> Tensors:
    """Return the tensors of a safetensors file in file order. Only the header is read."""
    try:
        # With mmap, the pages would count toward this process's memory while the file is open.
        file = safe_open(path, "pt", backend="pread")
    except (SafetensorError, FileNotFoundError) as error:
        raise ModelError(
            f"{path} is missing, truncated or not a safetensors file ({error})."
        ) from None
    tensors = {}
    for name in file.offset_keys():
        stored = file.get_slice(name)
        dtype = _DTYPES_BY_CODE.get(stored.get_dtype())
        if dtype is None:
            raise ModelError(
                f"{path}: {name} has the unsupported dtype {stored.get_dtype()}. "
                "Use unquantized weights."
            )
        read = partial(file.get_tensor, name)
        tensors[name] = LazyTensor(tuple(stored.get_shape()), dtype, read, stored.__getitem__)
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Write a safetensors file, reading one tensor at a time.

    The writer of the safetensors library needs all tensors in memory at once. Here, tensors with
    the same element size are read in the order of `tensors`.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # Sorting by descending element size aligns every tensor to its element size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    offset = 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": _CODES_BY_DTYPE[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    with path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(8, "little") + encoded_header)
        for _, tensor in ordered:
            if tensor.nbytes:
                file.write(view_as_bytes(tensor.read()))


def validate_shapes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]], path: Path) -> Tensors:
    """Check that `tensors` has exactly the names and shapes in `shapes`; return it in that order.

    An extra tensor is an error, because ignoring it would change the model's outputs. `path` is
    used in error messages.
    """
    for name, shape in shapes.items():
        if name not in tensors:
            raise ModelError(f"{path} is missing the tensor {name}.")
        if tensors[name].shape != shape:
            raise ModelError(
                f"{path}: {name} has shape {tensors[name].shape}, but the model expects {shape}."
            )
    if unexpected := sorted(tensors.keys() - shapes.keys()):
        raise ModelError(f"{path} contains unsupported tensors, such as {unexpected[0]}.")
    return {name: tensors[name] for name in shapes}
