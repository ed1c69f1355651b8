"""GEMM operands as exact float64 values, with what a tensor core needs to know about their type."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mxref._array import MXArray
from mxref._dequantize import dequantize
from mxref._exact import Floats, finite_part
from mxref.accumulators import Accumulator
from mxref.formats import get_format

EXPONENT_RANGE = {"float32": (-126, 127), "float16": (-14, 15)}
# Fraction bits, exponent range and rounding. A tensor core makes tf32 by ignoring the low bits of a float32.
_OPERAND_TYPES = {
    "bf16": (7, EXPONENT_RANGE["float32"], "nearest_even"),
    "fp16": (10, EXPONENT_RANGE["float16"], "nearest_even"),
    "tf32": (10, EXPONENT_RANGE["float32"], "toward_zero"),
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
    """Without the tensor scale."""
    least_exponents: NDArray[np.int16]
    """Per value, the exponent at which it counts if it is subnormal."""
    tensor_scale: float = 1.0

    def columns(self, start: int, stop: int) -> "Operand":
        return replace(self, values=self.values[:, start:stop], least_exponents=self.least_exponents[:, start:stop])

    def exponents(self) -> NDArray[np.int32]:
        own: NDArray[np.int32] = np.frexp(finite_part(self.values))[1] - 1
        return np.asarray(np.maximum(own, self.least_exponents))

    def rounded_for(self, model: Accumulator) -> "Operand":
        if model.operands is None:
            return self
        bits, exponent_range, rounding = _OPERAND_TYPES[model.operands]
        least = np.broadcast_to(np.int16(exponent_range[0]), self.values.shape)
        with np.errstate(all="ignore"):
            return replace(self, values=round_float(self.values, bits, exponent_range, rounding), least_exponents=least)


class Stack:
    """A checked argument of shape (..., rows, K), widened one matrix at a time."""

    def __init__(self, operand: MXArray | NDArray[Any], argument: str, model: Accumulator) -> None:
        self.argument, self.model = argument, model
        self.operand = operand if isinstance(operand, MXArray) else _numeric(operand, argument)
        self.shape: tuple[int, ...] = tuple(self.operand.shape)
        if len(self.shape) < 2:
            raise ValueError(f"{argument}: expected a matrix or a stack of matrices, got shape {self.shape}")
        if isinstance(operand, MXArray) and operand.axis % len(self.shape) != len(self.shape) - 1:
            raise ValueError(f"{argument}: expected blocks along K, the last axis, got axis {operand.axis}")

    def matrix(self, index: tuple[int, ...] = (), rows: slice = slice(None)) -> Operand:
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
        return Operand(values, np.broadcast_to(np.int16(least), values.shape))

    def _block_scaled(self, mx: MXArray, index: tuple[int, ...], rows: slice) -> Operand:
        format = get_format(mx.format)
        codes, scales = mx.codes[index][rows], mx.scales[index][rows]
        values = dequantize(MXArray(codes, scales, format.name), np.float64)
        least = np.broadcast_to(np.int16(-126), values.shape)
        if self.model.input_bits == 8 and format.scale.name == "e8m0" and not format.element.is_integer:
            # The element goes in as it is, and the scale only moves its exponent.
            per_block = scales.astype(np.int16) + np.int16(1 - format.element.bias - format.scale.bias)
            least = np.repeat(per_block, format.block_size, axis=1)[:, : values.shape[1]]
        if mx.tensor_scale is None:
            return Operand(values, least)
        per_matrix = np.asarray(mx.tensor_scale)
        per_matrix = per_matrix.reshape(per_matrix.shape[: len(index)])
        return Operand(values, least, float(np.broadcast_to(per_matrix, self.shape[:-2])[index]))


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.name.removeprefix("u").startswith("int")


def _numeric(operand: object, argument: str) -> NDArray[Any]:
    if not isinstance(operand, np.ndarray | list | tuple):
        raise TypeError(f"{argument}: expected an MXArray or a NumPy array, got {type(operand).__name__}")
    x = np.asarray(operand)
    if x.dtype.itemsize > 8 or not (_is_integer(x.dtype) or "float" in x.dtype.name):
        raise TypeError(f"{argument}: expected floats or integers of at most 64 bits, got {x.dtype}")
    if x.dtype.itemsize == 8 and _is_integer(x.dtype) and x.size and max(int(x.max()), -int(x.min())) > 2**53:
        raise ValueError(f"{argument}: holds integers beyond 2^53")
    return x
