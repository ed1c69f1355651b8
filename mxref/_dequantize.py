"""Block dequantization."""

import numpy as np
from numpy.typing import DTypeLike

from mxref._arguments import Array, as_float_dtype
from mxref._array import MXArray, per_block
from mxref._elements import value_table
from mxref._rounding import round_to
from mxref._tiles import group_tiles, store_groups, to_groups
from mxref.formats import get_format


def dequantize(mx: MXArray, dtype: DTypeLike = np.float32) -> Array:
    """Element times scale (times tensor scale), exact and then rounded once to `dtype`.

    Overflow gives Inf, and a NaN scale makes its whole block NaN. In float64 every product is exact.
    """
    if not isinstance(mx, MXArray):
        raise TypeError(f"mx: expected an MXArray; got {type(mx).__name__}")
    kind, target, axis = get_format(mx.format), as_float_dtype(dtype), mx.axis
    # Element times block scale is exact in float32 too, unless it overflows, and then every narrower type does.
    exact = np.float64 if target == np.float64 or kind.has_tensor_scale else np.float32
    element_values = np.ldexp(value_table(kind.element), kind.element_exponent).astype(exact)
    scale_values = value_table(kind.scale).astype(exact)
    result = np.empty(mx.shape, target)
    with np.errstate(all="ignore"):
        for elements, per_scale in group_tiles(mx.scales.shape, axis, kind.block_size, 1):
            blocks = element_values.take(to_groups(mx.codes[elements], axis, kind.block_size), mode="wrap")
            blocks *= scale_values.take(to_groups(mx.scales[per_scale], axis, 1))
            if mx.tensor_divisor is not None:
                blocks /= to_groups(per_block(mx.tensor_divisor, mx.scales.shape)[per_scale], axis, 1)
            elif mx.tensor_scale is not None:
                blocks *= to_groups(per_block(mx.tensor_scale, mx.scales.shape)[per_scale], axis, 1)
            if kind.has_tensor_scale and target.itemsize == 2:
                blocks = round_to(blocks, target)
            store_groups(result[elements], axis, blocks)
    return result
