"""Block dequantization."""

from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from mxref._arguments import Array, as_float_dtype
from mxref._array import MXArray, per_block
from mxref._blocking import Blocking
from mxref._elements import value_table
from mxref._rounding import round_to
from mxref._scales import scale_values
from mxref._tiles import per_element, store_groups
from mxref.formats import Element, Format


def dequantize(mx: MXArray, dtype: DTypeLike = np.float32) -> Array:
    """(Element - zero point) times scale times tensor scale, exact and then rounded once to `dtype`.

    Overflow gives Inf, and a NaN scale makes its whole block NaN. In float64 every product is exact.
    """
    if not isinstance(mx, MXArray):
        raise TypeError(f"mx: expected an MXArray; got {type(mx).__name__}")
    kind, target = mx.description, as_float_dtype(dtype)
    result, blocking = np.empty(mx.shape, target), Blocking(kind, mx.shape, mx.axis)
    # Element times a power of two is exact in float32 too, unless it overflows, and then every narrower type does.
    one_rounding = kind.scaling == "power_of_two" or (kind.scaling == "float" and target == np.float32)
    needs_float64 = target == np.float64 or not one_rounding
    buffer = np.empty(blocking.largest_piece, np.float32)
    with np.errstate(all="ignore"):
        for elements, index in blocking:
            codes, tile = np.ascontiguousarray(blocking.runs(mx.codes[elements])), result[elements]
            in_place = (
                target == np.float32 and not needs_float64 and tile.flags.c_contiguous and tile.size == codes.size
            )
            flat = tile.reshape(-1) if in_place else buffer[: codes.size]
            scales = scale_values(blocking.per_run(mx.scales, index), kind.scale)
            if not needs_float64 and _fp8_widens_by_shift(kind, codes, scales):
                scales *= _widen_by_shift(kind.element, codes, flat.view(np.int32))
            else:
                _widen_by_table(kind, codes.reshape(-1), flat)
            blocks: Array = flat.reshape(codes.shape)
            if mx.zero_points is not None:
                blocks -= counted_values(kind).take(blocking.per_run(mx.zero_points, index))
            if needs_float64:
                blocks = blocks.astype(np.float64)
            blocks *= per_element(scales, blocking.run)
            if mx.tensor_divisor is not None:
                blocks /= blocking.per_run(per_block(mx.tensor_divisor, mx.scales.shape), index)
            elif mx.tensor_scale is not None:
                blocks *= blocking.per_run(per_block(mx.tensor_scale, mx.scales.shape), index)
            if not in_place:
                narrows = needs_float64 and target.itemsize == 2
                store_groups(tile, mx.axis, round_to(blocks, target) if narrows else blocks)
    return result


def counted_values(format: Format) -> Array:
    """What each code counts in `format`, before any scale."""
    return np.asarray(np.ldexp(value_table(format.element), format.element_exponent))


def _fp8_widens_by_shift(format: Format, codes: Array, scales: Array) -> bool:
    """Whether every code is a number, and every scale has room for the factor that `_widen_by_shift` leaves."""
    element = format.element
    is_fp8 = element.bits == 8 and element.signed and element.nonfinite in ("nan", "ieee") and element.bias > 0
    return bool(
        is_fp8
        and format.element_exponent == 0
        and np.abs(scales).max() <= 2.0**element.bias
        and codes.view(np.int8).max() <= element.max_code
        and codes.max() <= 0x80 | element.max_code
    )


def _widen_by_shift(element: Element, codes: Array, bits: Array) -> np.float32:
    """Move each field to its place in a float32, and return the power of two by which the results fall short.

    FP8's table of pairs is too large for the cache.
    """
    shift = 23 - element.mantissa_bits
    bits[:] = codes.reshape(-1).view(np.int8)
    bits <<= shift
    bits &= -(1 << 31) | 0x7F << shift
    return np.float32(2.0 ** (127 - element.bias))


def _widen_by_table(format: Format, codes: Array, values: Array) -> None:
    if codes.size % 2:
        counted_values(format).take(codes, mode="wrap", out=values)
    else:
        _pair_table(format).take(codes.view(np.uint16), mode="wrap", out=values.view(np.uint64))


@lru_cache(maxsize=32)
def _pair_table(format: Format) -> Array:
    """The float32 values of every two neighbouring codes as one item, which halves the number of look-ups."""
    return counted_values(format).take(np.arange(1 << 16, dtype=np.uint16).view(np.uint8), mode="wrap").view(np.uint64)
