"""The elementwise functions, each with the error that float32 and a GPU's approximate instructions can give it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from conformance._core.case import Array
from conformance._intervals.bounds import ULP, Bounds, Terms, after_step, error_of
from conformance._intervals.precision import precision

# `div.full` and `div.approx` err by 2 steps, and a reciprocal and a product by no more than that.
_DIVIDING_ULPS = 2.5
# A term this much smaller than a float32 number is lost in adding, and by far.
_ABSORBED = 2.0**-40
# Above this `div.approx` gives zero.
_MOST_DIVISOR = 2.0**126
# From here on tanh and erf are 1 in any precision up to float64.
_SATURATED = 20.0
_MOST_WHOLE_POWER = 8

_ONE = Bounds.of(1)
exact_erf = np.vectorize(math.erf, otypes=[np.float64])


def add(a: Bounds, b: Bounds) -> Bounds:
    def terms() -> Terms:
        left, right = a.terms(), b.terms()
        return Terms(left.number + right.number, left.gross + right.gross, np.minimum(left.quantum, right.quantum))

    low, high = np.asarray(a.low + b.low), np.asarray(a.high + b.high)
    nearest = low.astype(np.float32).astype(np.float64)
    is_absorbed = (high - low) + np.abs(low - nearest) <= _ABSORBED * np.abs(nearest)
    low, high = np.where(is_absorbed, nearest, low), np.where(is_absorbed, nearest, high)
    error = error_of(low, high, 1)
    if a.as_sum or b.as_sum:
        # The term may come first, as a bias does that an accumulator starts from.
        left, right, both = a.terms(), b.terms(), terms()
        reordered = (left.number * right.gross + right.number * left.gross) * ULP
        error = error + np.where(both.gross < both.quantum * 2.0**24, 0.0, reordered)
    return replace(after_step(low, high, error, (a, b)), as_sum=terms)


def negative(a: Bounds) -> Bounds:
    return Bounds(np.asarray(-a.high), np.asarray(-a.low), a.as_sum)


def subtract(a: Bounds, b: Bounds) -> Bounds:
    return add(a, negative(b))


def _corners(function: Callable[[Array, Array], Array], a: Bounds, b: Bounds) -> tuple[Array, Array]:
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return np.asarray(reduce(np.minimum, corners)), np.asarray(reduce(np.maximum, corners))


def multiply(a: Bounds, b: Bounds) -> Bounds:
    if a is b:
        low, high = a.least_magnitude**2, a.magnitude**2
        return after_step(low, high, error_of(low, high, 1), (a,))
    low, high = _corners(np.multiply, a, b)
    return after_step(low, high, error_of(low, high, 1) + _distributing(a, b) + _distributing(b, a), (a, b))


def _distributing(summed: Bounds, factor: Bounds) -> Array | float:
    """A kernel may multiply each term of a long sum, as when it folds a scale into the weights. Then the sum rounds."""
    if summed.as_sum is None or not summed.is_exact.any() or (terms := summed.terms()).number <= 2:
        return 0.0
    gross = terms.gross * factor.magnitude
    stays_exact = gross < terms.quantum * factor.quantum * 2.0**24
    return np.where(summed.is_exact & ~stays_exact, terms.number * ULP * gross, 0.0)


def divide(a: Bounds, b: Bounds) -> Bounds:
    """Only a division by a power of two is exact, since a kernel may multiply by the reciprocal."""
    low, high = _corners(np.divide, a, b)
    result = after_step(low, high, error_of(low, high, _DIVIDING_ULPS, _is_power_of_two(b.low) | (low == 0)), (a, b))
    return result.freed(((b.least_magnitude == 0) | (b.magnitude > _MOST_DIVISOR)) & ~np.isnan(result.low))


def _is_power_of_two(values: Array) -> Array:
    return np.asarray(np.abs(np.frexp(values)[0]) == 0.5)


def sqrt(a: Bounds) -> Bounds:
    low, high = np.sqrt(a.low), np.sqrt(a.high)
    result = after_step(low, high, error_of(low, high, 2, _is_power_of_two(low)), (a,))
    return result.moved(lambda end: np.where(a.high < 0, np.nan, end))


def exp(a: Bounds) -> Bounds:
    """`ex2.approx` errs by 2.5 steps, and its argument is a product with a rounded constant."""
    low, high = np.exp(a.low), np.exp(a.high)
    error = error_of(low, high, 2.5 + a.magnitude, a.magnitude == 0)
    # Float64 may underflow too, and that is no exact zero.
    return after_step(low, high, np.where(high == 0, 2.0**-200, error), (a,))


def log(a: Bounds) -> Bounds:
    """Near 1 the error of `lg2.approx` is absolute."""
    low, high = np.log(a.low), np.log(a.high)
    result = after_step(low, high, error_of(low, high, 3.5) + 2 * ULP, (a,))
    return result.moved(lambda end: np.where(a.high < 0, np.nan, end))


def _saturating(function: Callable[[Array], Array], a: Bounds, absolute_error: float) -> Bounds:
    """Kernels build these from exp, so near zero their error is absolute."""
    low, high = function(a.low), function(a.high)
    is_exact = (a.least_magnitude >= _SATURATED) | (a.magnitude == 0)
    return after_step(low, high, np.where(is_exact, 0.0, absolute_error), (a,))


def tanh(a: Bounds) -> Bounds:
    return _saturating(np.tanh, a, 2.0**-10 if precision().rough_tanh else 8 * ULP)


def erf(a: Bounds) -> Bounds:
    return _saturating(exact_erf, a, 8 * ULP)


def power(a: Bounds, b: Bounds) -> Bounds:
    exponent = float(b.low) if not b.low.ndim and b.is_exact else math.nan
    if abs(exponent) == 0.5:
        result = sqrt(a)
    elif exponent.is_integer() and 0 < abs(exponent) <= _MOST_WHOLE_POWER:
        result = reduce(multiply, [a] * int(abs(exponent)))
    else:
        return exp(multiply(b, log(a))).freed(np.asarray(a.low <= 0) & ~np.isnan(b.low))
    return result if exponent > 0 else divide(_ONE, result)


def absolute(a: Bounds) -> Bounds:
    return Bounds(np.asarray(a.least_magnitude), np.asarray(a.magnitude)).freed(a.is_free)


def is_unordered(a: Bounds) -> Array:
    """Where it may be NaN, which one kernel's maximum passes on and another's drops."""
    return np.asarray(np.isnan(a.low) | a.is_free)


def _rising(function: Callable[..., Array]) -> Callable[..., Bounds]:
    """For a function that never falls and never rounds."""

    def bounded(*operands: Bounds) -> Bounds:
        low, high = function(*(each.low for each in operands)), function(*(each.high for each in operands))
        return Bounds(np.asarray(low), np.asarray(high)).freed(reduce(np.logical_or, map(is_unordered, operands)))

    return bounded


maximum, minimum = _rising(np.maximum), _rising(np.minimum)


# A condition is a number from 0 to 1, and spans both where a kernel could find either.


def _condition(surely: Array, perhaps: Array, a: Bounds, b: Bounds) -> Bounds:
    unknown = is_unordered(a) | is_unordered(b)
    return Bounds(np.asarray(surely & ~unknown, np.float64), np.asarray(perhaps | unknown, np.float64))


def less(a: Bounds, b: Bounds) -> Bounds:
    return _condition(a.high < b.low, a.low < b.high, a, b)


def less_equal(a: Bounds, b: Bounds) -> Bounds:
    return _condition(a.high <= b.low, a.low <= b.high, a, b)


def equal(a: Bounds, b: Bounds) -> Bounds:
    return minimum(less_equal(a, b), less_equal(b, a))


def logical_not(a: Bounds) -> Bounds:
    return Bounds(np.asarray(1 - a.high), np.asarray(1 - a.low))


def where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    is_true, is_false = condition.least_magnitude > 0, condition.magnitude == 0
    low = np.where(is_true, a.low, np.where(is_false, b.low, np.minimum(a.low, b.low)))
    high = np.where(is_true, a.high, np.where(is_false, b.high, np.maximum(a.high, b.high)))
    return Bounds(low, high).freed(np.isnan(low) & ~is_true & ~is_false)


# By the name of NumPy's ufunc.
ELEMENTWISE: Mapping[str, Callable[..., Bounds]] = {
    "add": add,
    "subtract": subtract,
    "negative": negative,
    "positive": lambda a: a,
    "multiply": multiply,
    "square": lambda a: multiply(a, a),
    "divide": divide,
    "reciprocal": lambda a: divide(_ONE, a),
    "sqrt": sqrt,
    "power": power,
    "exp": exp,
    "exp2": lambda a: exp(multiply(a, Bounds.of(math.log(2)))),
    "expm1": lambda a: subtract(exp(a), _ONE),
    "expit": lambda a: divide(_ONE, add(_ONE, exp(negative(a)))),
    "log": log,
    "log2": lambda a: divide(log(a), Bounds.of(math.log(2))),
    "log1p": lambda a: log(add(_ONE, a)),
    "tanh": tanh,
    "erf": erf,
    "absolute": absolute,
    "fabs": absolute,
    "maximum": maximum,
    "minimum": minimum,
    **{function.__name__: _rising(function) for function in (np.sign, np.floor, np.ceil, np.trunc, np.rint)},
    "less": less,
    "less_equal": less_equal,
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: less_equal(b, a),
    "equal": equal,
    "not_equal": lambda a, b: logical_not(equal(a, b)),
    **dict.fromkeys(("logical_and", "bitwise_and"), minimum),
    **dict.fromkeys(("logical_or", "bitwise_or"), maximum),
    **dict.fromkeys(("logical_not", "invert"), logical_not),
}
