"""One `Scaling` for each way to choose a block's scale and to divide by it.

Blocks are float32 or float64, shaped (count, size, inner). What there is one of for each block has size 1.
"""

from abc import ABC, abstractmethod

import numpy as np

from mxref._arguments import Array, Codes
from mxref._elements import encode_piece, value_table, widen
from mxref._rounding import round_to_integer
from mxref._scales import scale_values, store_scales
from mxref._tiles import tiles
from mxref.formats import Format

# Rounds as any smaller non-zero magnitude does, and no scale makes it underflow.
_TINY = 2.0**-500
ONE = np.float32(1)
# Under a default tensor scale the block scales reach e4m3's top. A wider type's own top would leave float32's range.
_LARGEST_SECOND_LEVEL = 448
_FLOAT32 = np.finfo(np.float32)

Factors = Array | np.float32


class Scaling(ABC):
    def __init__(self, format: Format, rounding: str, symmetric: bool) -> None:
        self.format, self.rounding, self.symmetric = format, rounding, symmetric

    def measure(self, blocks: Array) -> Array:
        """What the choice depends on, stacked. The measure of a large block is the maximum of its parts' measures."""
        return block_amax(blocks)[None]

    @abstractmethod
    def choose(self, measures: Array, factors: Factors) -> tuple[Array, Codes | None]:
        """The stored scales, and the zero points. `factors` is the tensor's scale in the order's own terms, or 1."""

    @abstractmethod
    def divide(self, blocks: Array, scales: Array, factors: Factors) -> Array:
        """The quotients by these scales' values."""

    def value(self, scales: Array) -> Array:
        return scale_values(scales, self.format.scale)

    def encode(self, blocks: Array, scales: Array, zero_points: Codes | None, factors: Factors) -> Codes:
        element, values = self.format.element, self.value(scales)
        quotients = self.divide(blocks, values, factors)
        if self.format.element_exponent:
            quotients *= 2.0**-self.format.element_exponent
        if zero_points is not None:
            quotients = round_to_integer(quotients, self.rounding) + value_table(element).take(zero_points)
        elif element.is_integer and self.symmetric:
            quotients = np.maximum(quotients, -element.max)
        codes = encode_piece(quotients, element, self.rounding)
        if (nan_scales := np.isnan(values)).any():
            np.copyto(codes, 0, where=nan_scales)
        return codes


class PowerOfTwo(Scaling):
    """The scale follows from the exponent of the largest magnitude, and every quotient is exact."""

    def __init__(self, format: Format, rounding: str, symmetric: bool, threshold: float) -> None:
        super().__init__(format, rounding, symmetric)
        self.threshold = threshold

    def choose(self, measures: Array, factors: Factors) -> tuple[Array, Codes | None]:
        return power_of_two_scales(measures[0], self.format, self.threshold), None

    def divide(self, blocks: Array, scales: Array, factors: Factors) -> Array:
        # Dividing by a power of two is exact until it underflows, which only the directed roundings notice.
        if not self.rounding.startswith("nearest"):
            wide = blocks.astype(np.float64)
            blocks = np.where(wide == 0, wide, np.copysign(np.maximum(np.abs(wide), _TINY), wide))
        return np.asarray(blocks * (ONE / scales))


class Float(Scaling):
    """The scale takes the largest magnitude to the largest element, by float32 steps in one library's order.

    It serves one level of scales and two: without a tensor scale the factor is 1, and its steps change nothing.
    The factor is the divisor G in the order of compressed-tensors, and the multiplier g in the others.
    """

    def __init__(self, format: Format, rounding: str, symmetric: bool, order: str) -> None:
        super().__init__(format, rounding, symmetric)
        self.order = order

    def measure(self, blocks: Array) -> Array:
        return super().measure(blocks.astype(np.float32, copy=False))

    def choose(self, measures: Array, factors: Factors) -> tuple[Array, Codes | None]:
        return self._scales(measures[0], np.float32(self.format.max), factors), None

    def divide(self, blocks: Array, scales: Array, factors: Factors) -> Array:
        """Zeros stay zeros, and a block whose divisor is zero becomes zeros, signs kept."""
        blocks = blocks.astype(np.float32, copy=False)
        if self.order == "torchao":
            multiplier = ONE / factors / scales
            result = blocks * np.where(scales == 0, np.float32(0), multiplier)
            if np.isinf(multiplier).any():
                result = np.where(blocks == 0, blocks, result)
        else:
            divisor = scales * factors if self.order == "modelopt" else scales / factors
            result = blocks / np.where(divisor == 0, np.float32(np.inf), divisor)
        return np.asarray(result)

    def _scales(self, span: Array, top: Factors, factors: Factors) -> Array:
        """The scales under which `span` comes to `top`."""
        scale = self.format.scale
        if self.order == "modelopt":
            wanted = np.where(span == 0, ONE, span / (top * factors))
        elif self.order == "torchao":
            wanted = np.maximum(span / top / factors, np.float32(2.0**scale.emin))
        else:
            wanted = factors * (span / top)
            # A scale that would round to zero becomes its type's epsilon.
            wanted[self.value(store_scales(wanted, scale)) == 0] = 2.0**-scale.mantissa_bits
        wanted[~np.isfinite(span)] = np.nan
        return store_scales(wanted, scale)


class ZeroPoint(Float):
    """A float scale that spreads a block's range, with zero included, over every integer."""

    def measure(self, blocks: Array) -> Array:
        blocks = blocks.astype(np.float32, copy=False)
        return np.stack([block_amax(np.maximum(side, 0)) for side in (blocks, -blocks)])

    def choose(self, measures: Array, factors: Factors) -> tuple[Array, Codes | None]:
        element, (above, below) = self.format.element, measures
        unit = np.float32(2.0**self.format.element_exponent)
        # Halving both sides keeps a range within float32 that would pass it.
        share = np.where(np.isinf(above + below), np.float32(0.5), ONE)
        top = np.float32(element.max - element.min) * unit
        scales = self._scales(above * share + below * share, top * share, factors)
        steps_to_zero = np.rint(self.divide(below, self.value(scales), factors) / unit)
        return scales, encode_piece(element.min + steps_to_zero, element)


def scaling_for(format: Format, rounding: str, symmetric: bool, scale_rule: str | float, order: str) -> Scaling:
    threshold = format.threshold(scale_rule)
    if format.scaling == "power_of_two":
        return PowerOfTwo(format, rounding, symmetric, threshold)
    if threshold != 2:
        raise ValueError(f"scale_rule: {format.name} has none, it takes nvfp4_order; got {scale_rule!r}")
    return (ZeroPoint if format.has_zero_point else Float)(format, rounding, symmetric, order)


def block_amax(blocks: Array) -> Array:
    """The largest magnitude along axis 1. It is taken on the bits, where NaN ranks above Inf and every number."""
    integer = np.dtype(f"i{blocks.itemsize}")
    magnitudes = blocks.view(integer) & np.iinfo(integer).max
    count, size, inner = blocks.shape
    if inner == 1:
        largest = np.maximum.reduceat(magnitudes.reshape(-1), np.arange(0, count * size, size))
    else:
        largest = magnitudes.max(axis=1)
    return np.asarray(largest).reshape(count, 1, inner).view(blocks.dtype)


def power_of_two_scales(amax: Array, format: Format, threshold: float) -> Codes:
    half_significand, next_exponent = np.frexp(np.maximum(amax.astype(np.float64), _TINY))
    exponent = next_exponent - 1 - format.emax + (half_significand >= threshold / 2)
    scales: Codes = np.clip(exponent + format.scale.bias, 0, format.scale.max_code).astype(np.uint8)
    scales[~np.isfinite(amax)] = format.scale.max_code + 1
    return scales


def default_factor(x: Array, format: Format, order: str) -> np.float32:
    """The factor that takes the largest finite magnitude to the top of the range; never zero or Inf."""
    amax = np.float32(0)
    for index in tiles(x.shape):
        magnitude = np.abs(widen(x[index]).astype(np.float32, copy=False))
        largest = magnitude.max()
        amax = max(amax, largest if np.isfinite(largest) else magnitude.max(where=np.isfinite(magnitude), initial=0))
    if amax == 0:
        return ONE
    top = np.float32(format.max * min(format.scale.max, _LARGEST_SECOND_LEVEL))
    factor = ONE / amax * top if order == "compressed_tensors" else amax / top
    return np.float32(np.clip(factor, _FLOAT32.smallest_subnormal, _FLOAT32.max))
