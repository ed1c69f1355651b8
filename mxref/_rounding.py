"""Rounding a float64 to a narrower binary format, once."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mxref._arguments import Array, as_float_dtype, as_floats
from mxref._tiles import map_elements


def spacing_exponent(x: Array, fraction_bits: int, emin: int) -> Array:
    """log2 of the distance between the two values of a format that enclose `x`."""
    exponent: Array = np.frexp(np.maximum(np.abs(x), 2.0**emin))[1] - 1
    return exponent - fraction_bits


def round_to_integer(x: Array, rounding: str) -> Array:
    rounded: Array
    if rounding == "nearest_even":
        rounded = np.rint(x)
    elif rounding in ("up", "down"):
        rounded = np.ceil(x) if rounding == "up" else np.floor(x)
    else:
        rounded = np.trunc(x)
        rest = np.abs(x - rounded)
        if rounding != "toward_zero":
            grows = rest >= 0.5 if rounding == "nearest_away" else rest > (0 if rounding == "away" else 0.5)
            rounded = np.copysign(np.abs(rounded) + grows, x)
    return rounded


def round_to(x: ArrayLike, dtype: DTypeLike) -> Array:
    """Round to the nearest `dtype` value, ties to even, in one step. Overflow gives Inf.

    `astype` is no substitute: it takes float64 to bfloat16 through float32, which rounds twice.
    """
    array, target = as_floats(x), as_float_dtype(dtype)
    limits = ml_dtypes.finfo(target)

    def narrow(piece: Array) -> Array:
        wide = piece.astype(np.float64, copy=False)
        if target.itemsize == 2:
            exponent = spacing_exponent(wide, limits.nmant, limits.minexp)
            wide = np.ldexp(np.rint(np.ldexp(wide, -exponent)), exponent)
        return wide.astype(target)

    with np.errstate(all="ignore"):
        return map_elements(narrow, array, target)
