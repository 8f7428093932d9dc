"""The storage formats of a linear layer's weight.

A quantized row is its codes followed by its scales, as bytes, so a weight is one uint8 parameter
that FSDP shards by rows. The parameter is never viewed as floating point for a collective: some
elements would be NaNs, and CUDA's `_foreach_copy_`, which FSDP's all-gather uses, does not
preserve the bits of a NaN.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_NF4_BLOCK_SIZE = 64
_NF4_ZERO_CODE = 7
_ALIGNMENT_BYTES = 16
_CACHE_LINE_BYTES = 128
# Unsigned codes range from 0 to twice this value. AVX2 saturates the sum of two products at 16
# bits, and with a wider range saturation would add more error than the finer steps remove.
UINT8_ZERO_POINT = 84
_MAX_INTEGER_CODES = {torch.int8: 127, torch.uint8: UINT8_ZERO_POINT}
# Elements that are converted at a time, which limits the size of the temporaries.
_CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return (value + multiple - 1) // multiple * multiple


@dataclass(frozen=True)
class WeightQuantizer:
    """The unquantized format, and the base class of the quantized formats."""

    in_features: int
    # Whether a matmul with 8-bit codes may also round its other operand to 8 bits.
    round_activations: bool = False

    @property
    def is_quantized(self) -> bool:
        """Whether the stored tensor holds codes and scales rather than the weight."""
        return type(self) is not WeightQuantizer

    def quantize(self, weight: Tensor, dtype: torch.dtype, keep_nonzero: bool = False) -> Tensor:
        """Return the stored form of `weight` (out_features, in_features), row for row.

        With `keep_nonzero`, no nonzero element gets the zero code, which preserves the sparsity
        mask of a pruned layer.
        """
        return weight.to(dtype)

    def dequantize(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the rows of the weight that `stored` encodes, in `dtype`."""
        return stored.to(dtype)

    def split_stored(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the codes, (rows, code bytes), and of the scales, (rows, scales)."""
        return stored, stored[:, :0]

    def decode_fusably(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Dequantize the result of `split_stored`, in a form that compiles to one kernel."""
        return codes.to(dtype)

    def count_row_bytes(self, itemsize: int) -> int:
        """Return the size of a stored row. `itemsize` is that of an unquantized element."""
        return self.in_features * itemsize


@dataclass(frozen=True)
class _ScaledCodeQuantizer(WeightQuantizer):
    """A format whose rows consist of codes and float32 scales."""

    def _get_row_layout(self) -> tuple[int, int]:
        """Return the number of code bytes in a row, and the number of scales after them."""
        raise NotImplementedError

    def _encode(self, weight: Tensor, keep_nonzero: bool) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def count_row_bytes(self, itemsize: int) -> int:
        code_bytes, scale_count = self._get_row_layout()
        return round_up(code_bytes + 4 * scale_count, _ALIGNMENT_BYTES)

    def split_stored(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        code_bytes, scale_count = self._get_row_layout()
        scales = stored[:, code_bytes : code_bytes + 4 * scale_count].view(torch.float32)
        return stored[:, :code_bytes], scales

    def _iterate_chunks(self, weight: Tensor, stored: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield views of the same rows of `weight`, of the codes and of the scales."""
        row_count = max(_CHUNK_ELEMENTS[weight.device.type] // self.in_features, 1)
        tensors = (weight, *self.split_stored(stored))
        return zip(*(tensor.split(row_count) for tensor in tensors), strict=True)

    def quantize(self, weight: Tensor, dtype: torch.dtype, keep_nonzero: bool = False) -> Tensor:
        stored = weight.new_zeros(len(weight), self.count_row_bytes(0), dtype=torch.uint8)
        for chunk, codes, scales in self._iterate_chunks(weight, stored):
            chunk_codes, chunk_scales = self._encode(chunk.float(), keep_nonzero)
            codes[:, : chunk_codes.shape[1]] = chunk_codes.view(torch.uint8)
            scales[:] = chunk_scales
        return stored

    def dequantize(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        weight = stored.new_empty(len(stored), self.in_features, dtype=dtype)
        for chunk, codes, scales in self._iterate_chunks(weight, stored):
            chunk.copy_(self._decode(codes, scales, dtype)[:, : self.in_features])
        return weight


def _compute_nf4_levels() -> tuple[float, ...]:
    """Return 16 normal quantiles, with an exact zero (Dettmers et al., QLoRA, 2023)."""
    negative = -torch.special.ndtri(torch.linspace(0.5, 0.9677083, 8))[1:].flip(0)
    non_negative = torch.special.ndtri(torch.linspace(0.5, 0.9677083, 9))
    return tuple((torch.cat([negative, non_negative]) / non_negative[-1]).tolist())


_NF4_LEVELS = _compute_nf4_levels()


@cache
def _get_nf4_levels(device: torch.device) -> Tensor:
    return torch.tensor(_NF4_LEVELS, device=device)


@cache
def _get_nf4_byte_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return both levels of each byte as one integer, so that one lookup decodes two weights."""
    levels = _get_nf4_levels(device)
    pairs = torch.cartesian_prod(levels, levels).to(dtype)
    return pairs.view(torch.int64 if dtype.itemsize == 4 else torch.int32).flatten()


class NF4(_ScaledCodeQuantizer):
    """4-bit NormalFloat codes, with one scale per block of 64 elements."""

    def _get_row_layout(self) -> tuple[int, int]:
        padded_width = round_up(self.in_features, _NF4_BLOCK_SIZE)
        return padded_width // 2, padded_width // _NF4_BLOCK_SIZE

    def _encode(self, weight: Tensor, keep_nonzero: bool) -> tuple[Tensor, Tensor]:
        padded = functional.pad(weight, (0, -self.in_features % _NF4_BLOCK_SIZE))
        blocks = padded.unflatten(1, (-1, _NF4_BLOCK_SIZE))
        scales = blocks.abs().amax(2, keepdim=True)
        levels = _get_nf4_levels(weight.device)
        normalized = blocks / scales.clamp(min=1e-30)
        codes = torch.bucketize(normalized, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        if keep_nonzero:
            codes += (codes == _NF4_ZERO_CODE) * blocks.sign().int()
        codes = codes.flatten(1).to(torch.uint8)
        return codes[:, ::2] * 16 + codes[:, 1::2], scales[..., 0]

    def _decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        table = _get_nf4_byte_table(codes.device, dtype)
        values = table.index_select(0, codes.int().flatten()).view(dtype)
        blocks = values.view(len(codes), -1, _NF4_BLOCK_SIZE)
        return blocks.mul_(scales[..., None].to(dtype)).flatten(1)

    def decode_fusably(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        levels = torch.tensor(_NF4_LEVELS, device=codes.device)
        shifts = 4 - 4 * torch.arange(2, dtype=torch.int32, device=codes.device)
        nibbles = (codes[..., None].int() >> shifts) & 15
        blocks = levels[nibbles].view(len(codes), -1, _NF4_BLOCK_SIZE) * scales[..., None]
        return blocks.flatten(1)[:, : self.in_features].to(dtype)


def quantize_rows(
    x: Tensor, code_dtype: torch.dtype, column_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `x × column_scales` as 8-bit codes, and the float32 scale of each row, (rows, 1).

    uint8 codes, which the AVX2 kernel needs, are offset by `UINT8_ZERO_POINT`.
    """
    values = x.to(torch.float32, copy=True) if column_scales is None else x * column_scales
    if torch.compiler.is_compiling():
        abs_max = values.abs().amax(1, keepdim=True)
    else:  # This needs no temporary.
        abs_max = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
    max_code = _MAX_INTEGER_CODES.get(code_dtype) or torch.finfo(code_dtype).max
    scales = abs_max.clamp(min=1e-30) / max_code
    values.mul_(scales.reciprocal())
    if code_dtype == torch.int8:
        values.round_()
    elif code_dtype == torch.uint8:
        values.add_(UINT8_ZERO_POINT + 0.5)  # The cast truncates.
    return values.to(code_dtype), scales


class Int8(_ScaledCodeQuantizer):
    """Signed 8-bit codes, with one scale per row."""

    code_dtype = torch.int8
    min_positive_code = 1.0

    def _get_row_layout(self) -> tuple[int, int]:
        return round_up(self.in_features, _ALIGNMENT_BYTES), 1

    def _encode(self, weight: Tensor, keep_nonzero: bool) -> tuple[Tensor, Tensor]:
        codes, scales = quantize_rows(weight, self.code_dtype, None)
        if keep_nonzero:
            values = codes.float()
            values = torch.where(values == 0, weight.sign() * self.min_positive_code, values)
            codes = values.to(self.code_dtype)
        return codes, scales

    def _decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.view(self.code_dtype).float().mul_(scales)

    def decode_fusably(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return self._decode(codes[:, : self.in_features], scales, dtype).to(dtype)

    def count_row_bytes(self, itemsize: int) -> int:
        row_bytes = super().count_row_bytes(itemsize)
        # A matmul reads the codes in place, so long rows are aligned to cache lines.
        is_long = self.in_features >= 16 * _CACHE_LINE_BYTES
        return round_up(row_bytes, _CACHE_LINE_BYTES) if is_long else row_bytes


class FP8(Int8):
    """E4M3 floating-point codes, with one scale per row."""

    code_dtype = torch.float8_e4m3fn
    min_positive_code = 2.0**-9


QUANTIZERS: dict[str, type[WeightQuantizer]] = {
    "none": WeightQuantizer,
    "int8": Int8,
    "fp8": FP8,
    "nf4": NF4,
}
