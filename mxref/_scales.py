"""Scales as they are stored: codes if they take one byte, and otherwise numbers of their own dtype."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mxref._arguments import BFLOAT16, Array, as_array, as_codes, as_floats, own_codes
from mxref._elements import encode_piece, value_table, widen
from mxref._rounding import round_to
from mxref._tiles import map_elements
from mxref.formats import SCALES, Element, Format, get_format

_WIDE_DTYPES: dict[Element, np.dtype[Any]] = {
    SCALES["float32"]: np.dtype(np.float32),
    SCALES["bfloat16"]: BFLOAT16,
    SCALES["float16"]: np.dtype(np.float16),
}


def decode_scales(scales: ArrayLike, format: str | Format) -> NDArray[np.float32]:
    """The value of each stored scale of `format`. Every one is exact in float32."""
    scale = get_format(format).scale
    return map_elements(lambda piece: scale_values(piece, scale), as_stored_scales(scales, scale), np.float32)


def encode_scales(x: ArrayLike, format: str | Format) -> Array:
    """Each value as a stored scale of `format`: saturating, and rounded once to nearest even, but up for e8m0."""
    scale = get_format(format).scale
    with np.errstate(all="ignore"):
        return map_elements(lambda piece: store_scales(widen(piece), scale), as_floats(x), scale_dtype(scale))


def scale_dtype(scale: Element) -> np.dtype[Any]:
    return _WIDE_DTYPES.get(scale, np.dtype(np.uint8))


def scale_values(scales: Array, scale: Element) -> NDArray[np.float32]:
    return scales.astype(np.float32) if scale in _WIDE_DTYPES else value_table(scale).take(scales)


def store_scales(values: Array, scale: Element) -> Array:
    if scale in _WIDE_DTYPES:
        return round_to(np.clip(values, -scale.max, scale.max), _WIDE_DTYPES[scale])
    if scale.has_zero:
        return encode_piece(values, scale)
    return encode_piece(values.astype(np.float64), scale, "up")


def as_stored_scales(scales: ArrayLike, scale: Element) -> Array:
    """Python's numbers are rounded to a wide scale's dtype. An array of another dtype must fit it exactly."""
    if scale not in _WIDE_DTYPES:
        own = own_codes(as_array(scales, "scales"), scale)
        return own if own is not None else as_codes(scales, scale if scale.bits < 8 else None, "scales")
    given, dtype = as_floats(scales, "scales"), _WIDE_DTYPES[scale]
    if given.dtype == dtype:
        return given
    stored = round_to(given, dtype)
    if hasattr(scales, "dtype") and not np.array_equal(widen(stored), widen(given), equal_nan=True):
        raise TypeError(f"scales: expected {dtype}; got {given.dtype} values that it cannot hold")
    return stored
