"""The least and the greatest value of each element, and how one float32 step widens them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from conformance._core.case import Array
from conformance._core.numbers import FLOAT32, FLOAT32_NORMAL, largest, quietly, through

# Neighbouring float32 numbers are at most this share of either apart.
ULP = 2.0**-23
_FLOAT32_MAX = largest(FLOAT32)


class Terms(NamedTuple):
    """Of a sum: how many terms it has, their magnitudes added up, and a power of two that divides them all."""

    number: int
    gross: Array
    # Zero if a term is not exact.
    quantum: Array


@dataclass(frozen=True, eq=False)
class Bounds:
    """In float64. Equal ends are an exact value, NaN is NaN for certain, and -Inf to Inf is anything, NaN included."""

    low: Array
    high: Array
    # If this is a sum, its terms. A kernel may put a further term anywhere among them.
    as_sum: Callable[[], Terms] | None = None

    @staticmethod
    @quietly
    def of(values: ArrayLike) -> "Bounds":
        """Real numbers, as float32 holds them. A subnormal may be flushed."""
        wide = np.array(values, np.float64)
        exact = (wide.astype(np.float32) == wide) & ((np.abs(wide) >= FLOAT32_NORMAL) | (wide == 0))
        error = np.where(exact | np.isnan(wide), 0.0, np.abs(wide) * ULP + FLOAT32_NORMAL)
        return Bounds(np.asarray(wide - error), np.asarray(wide + error))

    @cached_property
    def magnitude(self) -> Array:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def least_magnitude(self) -> Array:
        return np.maximum(np.maximum(self.low, -self.high), 0.0)

    @property
    def is_exact(self) -> Array:
        return np.asarray(self.low == self.high)

    @property
    def is_free(self) -> Array:
        return np.asarray((self.low == -np.inf) & (self.high == np.inf))

    @property
    @quietly
    def middle(self) -> Array:
        """Zero where anything is lawful."""
        return np.where(self.is_free, 0.0, (self.low + self.high) / 2)

    @property
    @quietly
    def quantum(self) -> Array:
        """The value of the lowest set bit: Inf for zero, and zero where the value is not exact."""
        bits = np.asarray(self.magnitude).view(np.int64)
        rest = np.where(bits & (1 << 52) - 1, bits & bits - 1, 0).view(np.float64)
        return np.where(self.is_exact, np.where(bits > 0, self.magnitude - rest, np.inf), 0.0)

    def terms(self) -> Terms:
        return self.as_sum() if self.as_sum else Terms(1, self.magnitude, self.quantum)

    def moved(self, move: Callable[[Array], Array]) -> "Bounds":
        return Bounds(np.asarray(move(self.low)), np.asarray(move(self.high)))

    def freed(self, where: Array) -> "Bounds":
        """With anything lawful in these places."""
        if not where.any():
            return self
        return Bounds(np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high))

    @quietly
    def rounded(self, dtype: DTypeLike) -> "Bounds":
        """Rounding never changes the order of two numbers. A value that overflows may become anything."""
        result = self.moved(lambda end: through(end, dtype))
        return result.freed(np.isinf(result.magnitude) & np.isfinite(self.magnitude))


@quietly
def after_step(low: Array, high: Array, error: Array | float, operands: Sequence[Bounds] = ()) -> Bounds:
    """A true result from `low` to `high`, once a float32 step has missed it by up to `error`.

    A subnormal may be flushed. An overflow, or an operand that may be Inf, can give anything. NaN gives NaN.
    """
    result = Bounds(np.asarray(low - error), np.asarray(high + error))
    is_tiny = (result.least_magnitude < FLOAT32_NORMAL) & (result.magnitude > 0)
    if is_tiny.any():
        slack = is_tiny * FLOAT32_NORMAL
        result = Bounds(np.asarray(result.low - slack), np.asarray(result.high + slack))
    is_beyond = ~(reduce(np.maximum, (each.magnitude for each in operands), result.magnitude) <= _FLOAT32_MAX)
    if not is_beyond.any():
        return result
    is_nan = np.isnan(sum(each.magnitude for each in operands))
    return result.freed(is_beyond).moved(lambda end: np.where(is_nan, np.nan, end))


def error_of(low: Array, high: Array, ulps: Array | float, may_be_exact: Array | bool = True) -> Array:
    """So many float32 steps of the result, or nothing where it is one float32 number."""
    is_exact = (low == high) & (low.astype(np.float32) == low) & may_be_exact
    return np.where(is_exact, 0.0, np.maximum(np.abs(low), np.abs(high)) * (ulps * ULP))
