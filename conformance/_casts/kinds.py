"""What a cast converts to or from, and small facts about floats and codes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array, bits_of

FLOATS: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}

# Element times scale from here on is beyond float32, where any result is lawful.
BEYOND_FLOAT32 = 2.0**128

FLOAT32_NORMAL = 2.0**-126

# What a byte that is no code decodes to: neither zero nor NaN, so that no freedom covers it.
_NO_CODE = 2.0**-140


@dataclass(frozen=True)
class Kind:
    """An element, bare or in a block format. A bare element counts as blocks of one, without scales."""

    element: mxref.Element
    format: mxref.Format | None = None

    @classmethod
    def named(cls, name: str) -> "Kind":
        """The kind of a block format's or an element's name."""
        try:
            format = mxref.get_format(name)
        except ValueError:
            try:
                return cls(mxref.get_element(name))
            except ValueError:
                known = ", ".join((*mxref.FORMATS, *mxref.ELEMENTS))
                raise ValueError(f"format: unknown name {name!r}; expected one of {known}") from None
        return cls(format.element, format)

    @property
    def name(self) -> str:
        return (self.format or self.element).name

    @property
    def block(self) -> int:
        return self.format.block_size if self.format else 1

    @property
    def width(self) -> int:
        """How many values are made and judged as one group: a block, or as many bare elements."""
        return self.format.block_size if self.format else 32

    @property
    def is_nvfp4(self) -> bool:
        return self.format is not None and self.format.has_tensor_scale

    @property
    def is_mx(self) -> bool:
        return self.format is not None and not self.format.has_tensor_scale

    @property
    def is_packed(self) -> bool:
        return self.format is not None and self.element.bits == 4

    @property
    def scale(self) -> mxref.Element:
        assert self.format is not None
        return self.format.scale

    @property
    def unit(self) -> float:
        """What an element of bare value 1 counts."""
        return 2.0**self.format.element_exponent if self.format else 1.0

    @property
    def emax(self) -> int:
        return (self.format or self.element).emax

    @property
    def max(self) -> float:
        return (self.format or self.element).max

    @property
    def sign_bit(self) -> int:
        """The bit of a floating-point element that holds its sign alone; 0 if there is none."""
        return 0 if self.element.is_integer else self.element.signed << (self.element.bits - 1)

    def pack(self, codes: Array) -> Array:
        return mxref.pack(codes, self.element) if self.is_packed else codes

    def unpack(self, data: Array) -> Array:
        return mxref.unpack(data, self.element) if self.is_packed else data

    def data_shape(self, rows: int, k: int) -> tuple[int, int]:
        return rows, (k + 1) // 2 if self.is_packed else k

    def scales_shape(self, rows: int, k: int) -> tuple[int, int]:
        return rows, -(-k // self.block)


@cache
def values_of(element: mxref.Element) -> Array:
    """The value of each of the 256 bytes, in float64."""
    table = np.full(256, _NO_CODE)
    table[: 1 << element.bits] = mxref.decode(np.arange(1 << element.bits, dtype=np.uint8), element)
    return table


@cache
def grid_of(element: mxref.Element) -> Array:
    """The finite values from zero up, and then the one that would come next."""
    values = values_of(element)[: element.max_code + 1]
    return np.append(values, element.max + 2.0 ** (element.emax - element.fraction_bits))


def largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def least_normal(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


@np.errstate(all="ignore")
def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Nearby values of `dtype`. Finite ones stay finite."""
    top = largest(dtype)
    return np.where(np.isfinite(values), np.clip(values, -top, top), values).astype(np.float32).astype(dtype)


def nudge(values: Array, ulps: Array | int) -> Array:
    """Finite values moved so many representable steps away from zero, staying finite and keeping their sign."""
    bits = bits_of(values)
    sign = 1 << (8 * values.itemsize - 1)
    top = int(bits_of(np.array(largest(values.dtype), values.dtype)))
    moved = np.clip((bits & (sign - 1)).astype(np.int64) + ulps, 0, top)
    return np.asarray((moved | (bits & sign)).astype(bits.dtype).view(values.dtype))


def through(values: Array, dtype: str) -> Array:
    """The values after being stored in `dtype`."""
    return mxref.round_to(values, FLOATS[dtype]).astype(values.dtype)


def rounded(
    values: Array, fraction_bits: int, emin: int = -1000, to_integer: Callable[[Array], Array] = np.rint
) -> Array:
    """Values in a format with so many fraction bits, whose least normal exponent is `emin`."""
    spacing = np.maximum(np.frexp(values)[1] - 1, emin) - fraction_bits
    return np.asarray(np.ldexp(to_integer(np.ldexp(values, -spacing)), spacing))


def half_away(values: Array) -> Array:
    return np.asarray(np.copysign(np.floor(np.abs(values.astype(np.float64)) + 0.5), values).astype(values.dtype))


def flushed(values: Array, limit: float) -> Array:
    """Magnitudes below `limit` made zero."""
    return np.where(np.abs(values) < limit, np.copysign(0, values), values).astype(values.dtype, copy=False)


def in_blocks(matrix: Array, size: int) -> Array:
    """(rows, k) as (rows, blocks, size), a short last block filled with zeros."""
    rows, k = matrix.shape
    if k % size:
        matrix = np.concatenate([matrix, np.zeros((rows, -k % size), matrix.dtype)], axis=1)
    return matrix.reshape(rows, -(-k // size), size)
