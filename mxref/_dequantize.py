"""Block dequantization."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from mxref._arguments import Array, as_float_dtype
from mxref._array import MXArray, per_block
from mxref._elements import value_table
from mxref._rounding import round_to
from mxref._tiles import TILE_ELEMENTS, group_tiles, per_element, store_groups, to_groups
from mxref.formats import Element, Format, get_format


def dequantize(mx: MXArray, dtype: DTypeLike = np.float32) -> Array:
    """Element times scale (times tensor scale), exact and then rounded once to `dtype`.

    Overflow gives Inf, and a NaN scale makes its whole block NaN. In float64 every product is exact.
    """
    if not isinstance(mx, MXArray):
        raise TypeError(f"mx: expected an MXArray; got {type(mx).__name__}")
    kind, target, axis = get_format(mx.format), as_float_dtype(dtype), mx.axis
    result = np.empty(mx.shape, target)
    pair_values, scale_values = _pair_table(kind), value_table(kind.scale)
    # Element times block scale is exact in float32 too, unless it overflows, and then every narrower type does.
    needs_float64 = target == np.float64 or kind.has_tensor_scale
    buffer = np.empty(min(TILE_ELEMENTS, mx.scales.size * kind.block_size) // 2, pair_values.dtype)
    with np.errstate(all="ignore"):
        for elements, per_scale in group_tiles(mx.scales.shape, axis, kind.block_size, 1):
            codes, tile = np.ascontiguousarray(to_groups(mx.codes[elements], axis, kind.block_size)), result[elements]
            in_place = (
                target == np.float32 and not needs_float64 and tile.flags.c_contiguous and tile.size == codes.size
            )
            pairs = tile.reshape(-1).view(buffer.dtype) if in_place else buffer[: codes.size // 2]
            scales = scale_values.take(to_groups(mx.scales[per_scale], axis, 1))
            if not needs_float64 and _fp8_widens_by_shift(kind, codes, scales):
                scales *= _widen_by_shift(kind.element, codes, pairs.view(np.int32))
            else:
                pair_values.take(codes.reshape(-1).view(np.uint16), mode="wrap", out=pairs)
            blocks: Array = pairs.view(np.float32).reshape(codes.shape)
            if needs_float64:
                blocks = blocks.astype(np.float64)
            blocks *= per_element(scales, kind.block_size)
            if mx.tensor_divisor is not None:
                blocks /= to_groups(per_block(mx.tensor_divisor, mx.scales.shape)[per_scale], axis, 1)
            elif mx.tensor_scale is not None:
                blocks *= to_groups(per_block(mx.tensor_scale, mx.scales.shape)[per_scale], axis, 1)
            if not in_place:
                store_groups(tile, axis, round_to(blocks, target) if needs_float64 and target.itemsize == 2 else blocks)
    return result


def _fp8_widens_by_shift(format: Format, codes: Array, scales: Array) -> bool:
    """Whether every code is a number, and every scale has room for the factor that `_widen_by_shift` leaves."""
    element = format.element
    return bool(
        element.nan_code is not None
        and scales.max() <= 2.0**element.bias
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


@cache
def _pair_table(format: Format) -> Array:
    """The float32 values of every two neighbouring codes as one item, which halves the number of look-ups."""
    values = np.ldexp(value_table(format.element), format.element_exponent)
    return values.take(np.arange(1 << 16, dtype=np.uint16).view(np.uint8), mode="wrap").view(np.uint64)
