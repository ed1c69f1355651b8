"""Small facts about floats and codes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

import mxref
from conformance._core.case import Array, bits_of

FLOAT32, BFLOAT16, FLOAT16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
FLOATS: dict[str, np.dtype[Any]] = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16)}

# Element times scale from here on is beyond float32, where any result is lawful.
BEYOND_FLOAT32 = 2.0**128
FLOAT32_NORMAL = 2.0**-126
# What a byte that is no code decodes to: neither zero nor NaN, so that no freedom covers it.
_NO_CODE = 2.0**-140

# NaN and overflow are inputs like any other here.
quietly = np.errstate(all="ignore")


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


@quietly
def widen(values: Array) -> Array:
    return values.astype(np.float64)


@quietly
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


@quietly
def through(values: Array, dtype: DTypeLike) -> Array:
    """The values after being stored in `dtype`."""
    return np.rint(values) if np.dtype(dtype).kind == "i" else mxref.round_to(values, dtype).astype(values.dtype)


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


def is_power_of_two(values: Array | float) -> Array:
    return np.asarray(np.frexp(values)[0] == 0.5)


def power_above(values: Array) -> Array:
    """The least power of two that is no less than each positive value."""
    half, exponent = np.frexp(widen(values))
    return np.where(half > 0.5, np.ldexp(1.0, exponent), values)


def finite_amax(values: Array) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))


def commonest(values: Array) -> Any:
    """None if there are no values."""
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()].item() if distinct.size else None


def in_blocks(matrix: Array, size: int) -> Array:
    """(rows, k) as (rows, blocks, size), a short last block filled with zeros."""
    rows, k = matrix.shape
    if k % size:
        matrix = np.concatenate([matrix, np.zeros((rows, -k % size), matrix.dtype)], axis=1)
    return matrix.reshape(rows, -(-k // size), size)


def in_rows(blocks: Array, k: int) -> Array:
    """The inverse of `in_blocks`."""
    rows, count, size = blocks.shape
    return blocks.reshape(rows, count * size)[:, :k]
