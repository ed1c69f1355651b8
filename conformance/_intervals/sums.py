"""Reductions and matrix products, in any order of summation."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from conformance._core.case import Array
from conformance._core.numbers import FLOAT32_NORMAL
from conformance._intervals.arithmetic import divide, is_unordered, multiply, subtract
from conformance._intervals.bounds import ULP, Bounds, Terms, after_step
from conformance._intervals.precision import precision

Axes: TypeAlias = int | tuple[int, ...] | None

# A tensor core aligns a subnormal element as if it were normal, which costs an FP8 one up to so many bits.
_ALIGNMENT_BITS = 3


def total(a: Bounds, axis: Axes = None, keepdims: bool = False) -> Bounds:
    """Each addition errs by half a step of a partial sum."""
    low, high, gross = (np.asarray(each.sum(axis, keepdims=keepdims)) for each in (a.low, a.high, a.magnitude))
    terms = Terms(a.low.size // low.size, gross, a.quantum.min(axis, keepdims=keepdims))
    error = np.where(gross < terms.quantum * 2.0**24, 0.0, np.expm1((terms.number + 4) * ULP / 2) * gross)
    result = after_step(low, high, error, (Bounds(gross, gross),))
    return replace(result, as_sum=lambda: terms)


def mean(a: Bounds, axis: Axes = None, keepdims: bool = False) -> Bounds:
    """A kernel may divide each term, or keep a running mean. Either can round even where the sum is exact."""
    summed = total(a, axis, keepdims)
    number, gross, _ = summed.terms()
    varies = a.low.min(axis, keepdims=keepdims) != a.high.max(axis, keepdims=keepdims)
    if (rounds := summed.is_exact & (varies | (number.bit_count() > 1))).any():
        summed = after_step(summed.low, summed.high, np.where(rounds, gross * (number + 4) * ULP / 2, 0.0), (summed,))
    return divide(summed, Bounds.of(number))


def variance(a: Bounds, axis: Axes = None, keepdims: bool = False) -> Bounds:
    centred = subtract(a, mean(a, axis, keepdims=True))
    return mean(multiply(centred, centred), axis, keepdims)


def extreme(function: Callable[..., Array], a: Bounds, axis: Axes = None, keepdims: bool = False) -> Bounds:
    result = a.moved(lambda end: function(end, axis, keepdims=keepdims))
    return result.freed(np.asarray(is_unordered(a).any(axis, keepdims=keepdims)))


def _finite(a: Bounds) -> Bounds:
    return a.moved(lambda end: np.where(np.isfinite(a.magnitude), end, 0.0))


def contraction(product: Callable[[Array, Array], Array], a: Bounds, b: Bounds) -> Bounds:
    """For a sum of products, such as `np.matmul`, on tensor cores that truncate or in float32."""

    def touching(left: Array, right: Array) -> Array:
        """The outputs in which a marked element of either operand takes part."""
        if not (left.any() or right.any()):
            return np.zeros(centre.shape, bool)
        return np.asarray(product(left * 1.0, np.ones(right.shape)) + product(np.ones(left.shape), right * 1.0) > 0)

    x, y = _finite(a), _finite(b)
    centre, gross = np.asarray(product(x.middle, y.middle)), np.asarray(product(x.magnitude, y.magnitude))
    radius: Array | float = 0.0
    if not (x.is_exact.all() and y.is_exact.all()):
        radius = product((x.high - x.low) / 2, y.magnitude) + product(x.magnitude, (y.high - y.low) / 2)
    number = int(np.max(product(np.ones(a.low.shape), np.ones(b.low.shape))))
    quantum = np.asarray(x.quantum.min() * y.quantum.min() if gross.any() else np.inf)
    bits, chain = precision().sum_bits, min(number, precision().chain or number)
    share = (chain + 2) * 2.0 ** (2 - bits) + (number - chain) * ULP
    is_exact = (gross < quantum * 2.0 ** (bits - _ALIGNMENT_BITS)) & (quantum >= FLOAT32_NORMAL)
    error = np.where(is_exact | (gross == 0), 0.0, share * gross + number * FLOAT32_NORMAL)
    result = after_step(centre - radius, centre + radius, error, (Bounds(gross, gross),))
    result = result.freed(touching(np.isinf(a.magnitude), np.isinf(b.magnitude)))
    is_nan = touching(np.isnan(a.low), np.isnan(b.low))
    result = result.moved(lambda end: np.where(is_nan, np.nan, end))
    # A further term is aligned and truncated with the products, so it counts for as many float32 steps as they do.
    steps = int(share / ULP)
    return replace(result, as_sum=lambda: Terms(steps, gross, quantum * 2.0 ** (bits - _ALIGNMENT_BITS - 24)))
