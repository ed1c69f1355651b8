"""Block quantization."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mxref._arguments import Array, Codes, as_axis, as_floats
from mxref._array import MXArray, TensorScale, as_scales, as_tensor_factors, as_zero_points, per_block
from mxref._blocking import BlockIndex, Blocking
from mxref._elements import get_rounding, widen
from mxref._scales import scale_dtype
from mxref._scaling import ONE, PowerOfTwo, Scaling, default_factor, scaling_for
from mxref._shortcut import Shortcut
from mxref._tiles import Index, store_groups, tiles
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
    zero_points: ArrayLike | None = None,
) -> MXArray:
    """Quantize `x` in blocks along `axis`. A block that holds NaN or Inf gets the NaN scale and codes 0.

    `scale_rule` is a name, or the significand in (1, 2] from which a power-of-two scale doubles. `scales`, with
    `zero_points` if the format has them, gives the stored scales outright. `rounding` applies to the elements. Without
    `symmetric`, signed integers also use their lowest value.

    Other scales have `nvfp4_order` in place of a scale rule. A tensor scale comes from the largest finite magnitude,
    unless `tensor_scale` or its inverse `tensor_divisor` is given.
    """
    kind, values = get_format(format), as_floats(x)
    axis = as_axis(axis, values, "x")
    order = _look_up(nvfp4_order, _named(NVFP4_ORDERS), "nvfp4_order")
    scaling = scaling_for(kind, get_rounding(rounding), symmetric, scale_rule, order)
    multiplier, divisor = as_tensor_factors(tensor_scale, tensor_divisor, kind, values.shape, axis)
    stored, zeros = _scale_arrays(scales, zero_points, kind, values.shape, axis)
    codes = np.empty(values.shape, np.uint8)

    with np.errstate(all="ignore"):
        _check_sign(values, kind)
        factors = None
        if kind.has_tensor_scale:
            factor = _tensor_factor(values, kind, order, multiplier, divisor)
            multiplier, divisor = (None, factor) if order == "compressed_tensors" else (factor, None)
            factors = per_block(factor, stored.shape)
        blocking = Blocking(kind, values.shape, axis)
        quantizer = _Quantizer(values, scaling, blocking, factors, stored, zeros)
        if scales is None and not blocking.runs_are_blocks:
            quantizer.choose_all()
        for elements, piece in quantizer.pieces(choosing=scales is None and blocking.runs_are_blocks):
            store_groups(codes[elements], axis, piece)
    return MXArray(codes, stored, kind, axis=axis, tensor_scale=multiplier, tensor_divisor=divisor, zero_points=zeros)


@dataclass
class _Quantizer:
    """Fills in `scales` and `zero_points` unless they were given, and encodes `x` under them."""

    x: Array
    scaling: Scaling
    blocking: Blocking
    factors: Array | None
    scales: Array
    zero_points: Codes | None

    def choose_all(self) -> None:
        """A pass of its own, for blocks that reach across pieces."""
        nothing = self.scaling.measure(widen(np.zeros((1, 1, 1), self.x.dtype)))
        measures = np.zeros((len(nothing), *self.scales.shape), nothing.dtype)
        for elements, index in self.blocking:
            parts = self.scaling.measure(widen(self.blocking.runs(self.x[elements])))
            for whole, part in zip(measures, parts, strict=True):
                np.maximum.at(whole, index, part.reshape(whole[index].shape))
        for index in tiles(self.scales.shape):
            factors = ONE if self.factors is None else self.factors[index]
            self._store(index, *self.scaling.choose(measures[:, *index], factors))

    def pieces(self, choosing: bool) -> Iterator[tuple[Index, Codes]]:
        scaling, blocking = self.scaling, self.blocking
        shortcut = self._shortcut() if choosing else None
        for elements, index in blocking:
            runs = blocking.runs(self.x[elements])
            if shortcut and (found := shortcut.quantize(runs)):
                self._store(index, found[1], None)
                yield elements, found[0]
                continue
            runs = widen(runs)
            factors = ONE if self.factors is None else blocking.per_run(self.factors, index)
            if choosing:
                self._store(index, *scaling.choose(scaling.measure(runs), factors))
            zero_points = None if self.zero_points is None else blocking.per_run(self.zero_points, index)
            yield elements, scaling.encode(runs, blocking.per_run(self.scales, index), zero_points, factors)

    def _shortcut(self) -> Shortcut | None:
        scaling = self.scaling
        if isinstance(scaling, PowerOfTwo) and Shortcut.applies(self.x, scaling):
            return Shortcut(scaling.format, scaling.threshold, self.blocking.largest_piece)
        return None

    def _store(self, index: BlockIndex, scales: Array, zero_points: Codes | None) -> None:
        shape = self.scales[index].shape
        self.scales[index] = scales.reshape(shape)
        if self.zero_points is not None and zero_points is not None:
            self.zero_points[index] = zero_points.reshape(shape)


def _scale_arrays(
    scales: ArrayLike | None, zero_points: ArrayLike | None, format: Format, shape: tuple[int, ...], axis: int
) -> tuple[Array, Codes | None]:
    """Copies of what was given, or room for what will be chosen."""
    if scales is not None:
        given = as_zero_points(zero_points, format, shape, axis)
        return as_scales(scales, format, shape, axis).copy(), None if given is None else given.copy()
    if zero_points is not None:
        raise ValueError("zero_points: expected them together with scales")
    room = np.empty(format.scales_shape(shape, axis), scale_dtype(format.scale))
    return room, np.empty(room.shape, np.uint8) if format.has_zero_point else None


def _check_sign(x: Array, format: Format) -> None:
    holds_negatives = format.element.signed or format.has_zero_point
    if not holds_negatives and any((x[index] < 0).any() for index in tiles(x.shape)):
        raise ValueError(f"x: has negative values, which {format.name} cannot hold without a zero point")


def _tensor_factor(
    x: Array, format: Format, order: str, multiplier: TensorScale | None, divisor: TensorScale | None
) -> TensorScale:
    if multiplier is None:
        return default_factor(x, format, order)
    factor = multiplier
    if order == "compressed_tensors":
        factor = np.minimum(np.float32(1) / multiplier, np.finfo(np.float32).max) if divisor is None else divisor
    argument, given = ("tensor_scale", multiplier) if divisor is None else ("tensor_divisor", divisor)
    if not np.all((given > 0) & np.isfinite(given) & np.isfinite(factor)):
        raise ValueError(f"{argument}: expected a positive, finite float32; got {given!s}")
    return factor
