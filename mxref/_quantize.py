"""Block quantization."""

import numpy as np
from numpy.typing import ArrayLike

from mxref import _nvfp4
from mxref._arguments import Array, Codes, as_axis, as_floats
from mxref._array import MXArray, TensorScale, as_scales, as_tensor_factors, per_block
from mxref._elements import encode_piece, get_rounding, value_table, widen
from mxref._scales import TINY, block_amax, power_of_two_scales
from mxref._shortcut import Shortcut
from mxref._tiles import TILE_ELEMENTS, group_tiles, store_groups, to_groups
from mxref.formats import NVFP4_ORDERS, Format, _look_up, _named, get_format


def quantize(
    x: ArrayLike,
    format: str | Format,
    axis: int = -1,
    scale_rule: str | float = "floor",
    *,
    rounding: str = "nearest_even",
    scales: ArrayLike | None = None,
    symmetric: bool = True,
    tensor_scale: ArrayLike | None = None,
    tensor_divisor: ArrayLike | None = None,
    nvfp4_order: str = "modelopt",
) -> MXArray:
    """Quantize `x` in blocks along `axis`. A block that holds NaN or Inf gets the NaN scale and codes 0.

    `scale_rule` is a name, or the significand in (1, 2] from which the scale doubles. `scales` gives the scale bytes
    outright. `rounding` applies to the elements. Without `symmetric`, mxint8 also uses -128.

    nvfp4 has `nvfp4_order` in place of a scale rule. Its tensor scale comes from the largest finite magnitude,
    unless `tensor_scale` or its inverse `tensor_divisor` is given.
    """
    kind, values, mode = get_format(format), as_floats(x), get_rounding(rounding)
    axis = as_axis(axis, values, "x")
    threshold = kind.threshold(scale_rule)
    order = _look_up(nvfp4_order, _named(NVFP4_ORDERS), "nvfp4_order")
    multiplier, divisor = as_tensor_factors(tensor_scale, tensor_divisor, kind, values.shape[:axis])
    if scales is None:
        scale_bytes = np.empty(kind.scales_shape(values.shape, axis), np.uint8)
    else:
        scale_bytes = as_scales(scales, kind, values.shape, axis).copy()
    codes = np.empty(values.shape, np.uint8)

    with np.errstate(all="ignore"):
        if kind.has_tensor_scale:
            if threshold != 2:
                raise ValueError(f"scale_rule: nvfp4 has none, it takes nvfp4_order; got {scale_rule!r}")
            factor = _nvfp4_factor(values, order, multiplier, divisor)
            multiplier, divisor = (None, factor) if order == "compressed_tensors" else (factor, None)
            factors = per_block(factor, scale_bytes.shape)

        shortcut = None
        if scales is None and Shortcut.applies(values, kind, threshold, mode):
            shortcut = Shortcut(kind, threshold, min(TILE_ELEMENTS, scale_bytes.size * kind.block_size))

        for elements, per_scale in group_tiles(scale_bytes.shape, axis, kind.block_size, 1):
            blocks = to_groups(values[elements], axis, kind.block_size)
            if shortcut and (found := shortcut.quantize(blocks)):
                tile_codes, tile_scales = found
            else:
                blocks, tile_scales = widen(blocks), to_groups(scale_bytes[per_scale], axis, 1)
                if kind.has_tensor_scale:
                    blocks, tile_factors = blocks.astype(np.float32, copy=False), to_groups(factors[per_scale], axis, 1)
                    if scales is None:
                        tile_scales = _nvfp4.block_scales(block_amax(blocks), tile_factors, order)
                    quotients = _nvfp4.quotients(blocks, tile_scales, tile_factors, order)
                else:
                    if scales is None:
                        tile_scales = power_of_two_scales(block_amax(blocks), kind, threshold)
                    quotients = _exact_quotients(blocks, tile_scales, kind, mode)
                tile_codes = _encode_blocks(quotients, tile_scales, kind, mode, symmetric)
            store_groups(scale_bytes[per_scale], axis, tile_scales)
            store_groups(codes[elements], axis, tile_codes)
    return MXArray(codes, scale_bytes, kind, axis=axis, tensor_scale=multiplier, tensor_divisor=divisor)


def _nvfp4_factor(x: Array, order: str, multiplier: TensorScale | None, divisor: TensorScale | None) -> TensorScale:
    if multiplier is None:
        return _nvfp4.default_factor(x, order)
    factor = multiplier
    if order == "compressed_tensors":
        factor = np.minimum(np.float32(1) / multiplier, np.finfo(np.float32).max) if divisor is None else divisor
    argument, given = ("tensor_scale", multiplier) if divisor is None else ("tensor_divisor", divisor)
    if not np.all((given > 0) & np.isfinite(given) & np.isfinite(factor)):
        raise ValueError(f"{argument}: expected a positive, finite float32; got {given!s}")
    return factor


def _exact_quotients(blocks: Array, scales: Codes, format: Format, rounding: str) -> Array:
    """Dividing by a power of two is exact until it underflows, which only the directed roundings notice."""
    if not rounding.startswith("nearest"):
        wide = blocks.astype(np.float64)
        blocks = np.where(wide == 0, wide, np.copysign(np.maximum(np.abs(wide), TINY), wide))
    quotients: Array = blocks * (np.float32(1) / value_table(format.scale).take(scales))
    if format.element_exponent:
        quotients *= 2.0**-format.element_exponent
    return quotients


def _encode_blocks(quotients: Array, scales: Codes, format: Format, rounding: str, symmetric: bool) -> Codes:
    if format.element.is_integer and symmetric:
        quotients = np.maximum(quotients, -format.element.max)
    codes = encode_piece(quotients, format.element, rounding)
    nan_scales = np.isnan(value_table(format.scale).take(scales))
    if nan_scales.any():
        np.copyto(codes, 0, where=nan_scales)
    return codes
