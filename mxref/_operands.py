"""GEMM operands as exact float64 values, with what a tensor core needs to know about their type."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mxref._arguments import as_array
from mxref._array import MXArray, per_block
from mxref._dequantize import dequantize
from mxref._exact import Floats, finite_part
from mxref._scales import scale_values
from mxref._tensors import is_tensor
from mxref.accumulators import Accumulator
from mxref.formats import SCALES, WHOLE

EXPONENT_RANGE = {"float32": (-126, 127), "float16": (-14, 15)}
# Fraction bits, exponent range and rounding. A tensor core makes tf32 by ignoring the low bits of a float32.
_OPERAND_TYPES = {
    "bf16": (7, EXPONENT_RANGE["float32"], "nearest_even"),
    "fp16": (10, EXPONENT_RANGE["float16"], "nearest_even"),
    "tf32": (10, EXPONENT_RANGE["float32"], "toward_zero"),
    "float32": (23, EXPONENT_RANGE["float32"], "nearest_even"),
}


def round_float(x: Floats, bits: int, exponent_range: tuple[int, int], rounding: str) -> Floats:
    """Round to a binary type with `bits` fraction bits and subnormals. Past its range lies Inf, in either mode."""
    least, most = exponent_range
    biased = np.maximum(x.view(np.int64) >> 52 & 0x7FF, least + 1023)
    ulp = (biased - bits << 52).view(np.float64)
    rounded: Floats = (np.trunc if rounding == "toward_zero" else np.rint)(x / ulp) * ulp
    beyond = np.abs(rounded) >= 2.0 ** (most + 1)
    if beyond.any():
        rounded[beyond] *= np.inf
    return rounded


@dataclass(frozen=True)
class Operand:
    """One (rows, K) matrix."""

    values: Floats
    """What is multiplied: without the tensor scale, and without `scales`."""
    least_exponents: NDArray[np.int16]
    """Per value, the exponent at which it counts if it is subnormal."""
    rounds_to: str | None = None
    tensor_scale: float = 1.0
    scales: NDArray[np.float32] | None = None
    """(rows, blocks), if the scales multiply sums and not values."""
    block_size: int = WHOLE
    """How many values each of `scales` is for."""

    def columns(self, which: slice) -> "Operand":
        """These values alone, with no scales."""
        return Operand(self.values[:, which], self.least_exponents[:, which])

    def block_scales(self, column: int) -> NDArray[np.float32]:
        """(rows, 1): what multiplies the sum of the block that holds `column`."""
        if self.scales is None or self.block_size == WHOLE:
            return np.ones((len(self.values), 1), np.float32)
        return self.scales[:, column // self.block_size, None]

    def row_scales(self) -> NDArray[np.float32]:
        """(rows, 1): what multiplies the finished sum."""
        if self.scales is None or self.block_size != WHOLE:
            return np.ones((len(self.values), 1), np.float32)
        return self.scales

    def scaled_values(self) -> Floats:
        if self.scales is None:
            return self.values
        with np.errstate(invalid="ignore"):
            return np.asarray(self.values * self.scales[:, np.arange(self.values.shape[1]) // self.block_size])

    def exponents(self) -> NDArray[np.int32]:
        own: NDArray[np.int32] = np.frexp(finite_part(self.values))[1] - 1
        return np.asarray(np.maximum(own, self.least_exponents))

    def rounded(self) -> "Operand":
        if self.rounds_to is None:
            return self
        bits, exponent_range, rounding = _OPERAND_TYPES[self.rounds_to]
        least = np.broadcast_to(np.int16(exponent_range[0]), self.values.shape)
        with np.errstate(all="ignore"):
            return replace(self, values=round_float(self.values, bits, exponent_range, rounding), least_exponents=least)


class Stack:
    """A checked argument of shape (..., rows, K), widened some rows of one matrix at a time."""

    def __init__(self, operand: MXArray | NDArray[Any], argument: str, model: Accumulator) -> None:
        self.argument, self.model = argument, model
        self.operand = operand if isinstance(operand, MXArray) else _numeric(operand, argument)
        self.shape: tuple[int, ...] = tuple(self.operand.shape)
        if len(self.shape) < 2:
            raise ValueError(f"{argument}: expected a matrix or a stack of matrices, got shape {self.shape}")
        self.scales_enter = "operands"
        if isinstance(operand, MXArray):
            if operand.axis != len(self.shape) - 1:
                raise ValueError(f"{argument}: expected blocks along K, the last axis, got axis {operand.axis}")
            if operand.tensor_scale is not None and operand.tensor_scale.shape[len(self.shape) - 2 :] not in ((), (1,)):
                raise ValueError(f"{argument}: expected one tensor scale for each matrix, got one for each row")
            self.scales_enter = model.scales_enter(operand.description)

    def matrix(self, index: tuple[int, ...], rows: slice) -> Operand:
        """The matrix at `index`, a position in a batch shape to which this stack broadcasts."""
        batch = self.shape[:-2]
        index = tuple(i if size > 1 else 0 for i, size in zip(index[len(index) - len(batch) :], batch, strict=True))
        if isinstance(self.operand, MXArray):
            return self._block_scaled(self.operand, index, rows)
        return self._unscaled(self.operand[index][rows])

    def _unscaled(self, x: NDArray[Any]) -> Operand:
        with np.errstate(invalid="ignore"):
            values = x.astype(np.float64)
        least = -126
        if x.dtype.itemsize * 8 >= self.model.input_bits and x.dtype.itemsize <= 2 and not _is_integer(x.dtype):
            least = int(ml_dtypes.finfo(x.dtype).minexp)
        if self.model.terms is not None and self.model.operands is None and x.dtype.itemsize > 2:
            fraction, exponent = np.frexp(finite_part(values))
            if (fraction * 2**24 % 1).any() or (np.abs(exponent) > 200).any():
                raise ValueError(
                    f"{self.argument}: holds {x.dtype} values that {self.model} cannot multiply; "
                    "convert it to float32 or narrower, or use the exact accumulator"
                )
        return Operand(values, np.broadcast_to(np.int16(least), values.shape), self.model.operands)

    def _block_scaled(self, mx: MXArray, index: tuple[int, ...], rows: slice) -> Operand:
        format, model, codes = mx.description, self.model, mx.codes[index][rows]
        blocks = np.arange(*rows.indices(self.shape[-2])) // format.block_rows
        scales, zero_points = (
            mx.scales[index][blocks],
            None if mx.zero_points is None else mx.zero_points[index][blocks],
        )
        by_row = format if format.block_rows == 1 else replace(format, block_rows=1)
        is_inside = self.scales_enter == "operands"
        if is_inside:
            part = MXArray(codes, scales, by_row, zero_points=zero_points)
        else:
            ones = np.ones(scales.shape, np.float32)
            bare = replace(by_row, scale=SCALES["float32"], has_tensor_scale=False)
            part = MXArray(codes, ones, bare, zero_points=zero_points)

        least = np.broadcast_to(np.int16(-126), codes.shape)
        is_widened = model.fp4 == "widened" and format.element.bits == 4
        if model.input_bits == 8 and not format.element.is_integer and not is_widened:
            # The element goes in as it is, and a power of two only moves its exponent.
            emin = format.element.emin + format.element_exponent
            if not is_inside:
                least = np.broadcast_to(np.int16(emin), codes.shape)
            elif not format.scale.has_zero:
                moved = scales.astype(np.int16) + np.int16(emin - format.scale.bias)
                least = moved.repeat(min(format.block_size, codes.shape[1]), axis=1)[:, : codes.shape[1]]

        # No multiplier takes more than a float32, which an element times a wide scale does not fit.
        is_too_wide = is_inside and format.scale.bits > 8 and not model.is_exact
        rounds_to = model.operands or ("float32" if is_too_wide else None)
        operand = Operand(dequantize(part, np.float64), least, rounds_to, self._tensor_scale(mx, index))
        if is_inside:
            return operand
        return replace(operand, scales=scale_values(scales, format.scale), block_size=format.block_size)

    def _tensor_scale(self, mx: MXArray, index: tuple[int, ...]) -> float:
        if mx.tensor_scale is None:
            return 1.0
        return float(per_block(mx.tensor_scale, (*self.shape[:-2], 1))[index][0])


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.name.removeprefix("u").startswith("int")


def _numeric(operand: Any, argument: str) -> NDArray[Any]:
    if not (isinstance(operand, np.ndarray | list | tuple) or is_tensor(operand)):
        raise TypeError(f"{argument}: expected an MXArray or a NumPy array, got {type(operand).__name__}")
    x = as_array(operand, argument)
    if x.dtype.itemsize > 8 or not (_is_integer(x.dtype) or "float" in x.dtype.name):
        raise TypeError(f"{argument}: expected floats or integers of at most 64 bits, got {x.dtype}")
    if x.dtype.itemsize == 8 and _is_integer(x.dtype) and x.size and max(int(x.max()), -int(x.min())) > 2**53:
        raise ValueError(f"{argument}: holds integers beyond 2^53")
    return x
