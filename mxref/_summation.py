"""Sums of products as an accumulator model forms them, one step at a time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxref._exact import Floats, bit_span, exact_product, finite_part, nonfinite_sums
from mxref._operands import EXPONENT_RANGE, Operand, round_float
from mxref.accumulators import Accumulator
from mxref.formats import WHOLE

# Products per step and tile: few enough to stay in the cache.
_TILE_PRODUCTS = 1 << 17
# The exponent of a zero operand: any sum with it is below every real exponent, and two of them fit int16.
_ABSENT = -8000
LANE_GROUP = 32

_Float32s = NDArray[np.float32]


def model_product(a: Operand, b: Operand, model: Accumulator) -> Floats:
    """The sums of two matrices' products before tensor scales and the rounding to the output."""

    def chain(start: int, stop: int) -> Floats:
        left, right = a.columns(slice(start, stop)), b.columns(slice(start, stop))
        if model.lanes == "pairs":
            left, right = _pairs_first(left), _pairs_first(right)
        if model.terms is None:
            return exact_product(left.values, right.values)
        if model.alignment_bits is None:
            return _fused_multiply_adds(left.values, right.values, model)
        return _aligned_steps(left, right, model, model.terms, model.alignment_bits)

    def promoted(start: int, stop: int) -> Floats:
        if not scales_each_block(a, b):
            return _in_slices(chain, start, stop, model.promote)
        total = np.zeros((len(a.values), len(b.values)), np.float32)
        for first, last in scaled_chains(a, b, start, stop, model):
            x, y = _last_factors(chain(first, last), a.block_scales(first), b.block_scales(first), model)
            if model.scales == "add":
                total += x * y
            else:
                total = _add_to_odd(total.astype(np.float64), x.astype(np.float64) * y).astype(np.float32)
        return total.astype(np.float64)

    with np.errstate(all="ignore"):
        sums = _in_slices(promoted, 0, a.values.shape[1], model.split)
        if scales_last(a, b):
            x, y = _last_factors(sums, a.row_scales(), b.row_scales(), model)
            sums = (x * y).astype(np.float64)
        return sums


def scales_each_block(a: Operand, b: Operand) -> bool:
    return a.block_size != WHOLE or b.block_size != WHOLE


def scales_last(a: Operand, b: Operand) -> bool:
    return any(side.scales is not None and side.block_size == WHOLE for side in (a, b))


def scaled_chains(a: Operand, b: Operand, start: int, stop: int, model: Accumulator) -> list[tuple[int, int]]:
    """A chain ends where either operand's scale changes, and where the model promotes."""
    edges = {stop, *range(start, stop, model.promote or WHOLE)}
    for size in (a.block_size, b.block_size):
        edges.update(range(start + -start % size, stop, size))
    return list(pairwise(sorted(edges)))


def _last_factors(sums: Floats, a: _Float32s, b: _Float32s, model: Accumulator) -> tuple[_Float32s, _Float32s]:
    """The two sides of the second multiplication that scales `sums`."""
    narrow = sums.astype(np.float32)
    if model.scale_order == "product":
        return narrow, a * b.T
    return (narrow * a, b.T) if model.scale_order == "a_first" else (narrow * b.T, a)


def _pairs_first(operand: Operand) -> Operand:
    """Filled with zeros to whole groups, and each group's lanes in the order 0, 1, 4, 5, ..., 2, 3, 6, 7, ..."""
    padding = ((0, 0), (0, -operand.values.shape[1] % LANE_GROUP))
    values, least = np.pad(operand.values, padding), np.pad(operand.least_exponents, padding)
    order = np.arange(values.shape[1]).reshape(-1, LANE_GROUP // 4, 2, 2).swapaxes(1, 2).ravel()
    return Operand(values[:, order], least[:, order])


def _in_slices(partial: Callable[[int, int], Floats], start: int, stop: int, length: int | None) -> Floats:
    if length is None:
        return partial(start, stop)
    total = partial(start, min(start + length, stop)).astype(np.float32)
    for first in range(start + length, stop, length):
        total += partial(first, min(first + length, stop)).astype(np.float32)
    return total.astype(np.float64)


def _round_sum(sums: Floats, model: Accumulator) -> Floats:
    return round_float(sums, model.sum_bits, EXPONENT_RANGE[model.sum_type], model.rounding)


def _fused_multiply_adds(a: Floats, b: Floats, model: Accumulator) -> Floats:
    sums = np.zeros((len(a), len(b)))
    for left, right in zip(a.T, b.T, strict=True):
        sums = _round_sum(_add_to_odd(sums, left[:, None] * right), model)
    return sums


def _add_to_odd(x: Floats, y: Floats) -> Floats:
    """Knuth's two-sum gives what float64 drops; rounding to odd keeps it for the rounding that follows."""
    total = x + y
    part = total - x
    dropped = (x - (total - part)) + (y - part)
    even = (np.abs(dropped) > 0) & (total.view(np.int64) & 1 == 0)
    if even.any():
        total[even] = np.nextafter(total[even], dropped[even] * np.inf)
    return total


class _Factors:
    """One operand, K first, with each row scaled so that its largest magnitude is just below 1."""

    def __init__(self, operand: Operand) -> None:
        self.raw = operand.values
        finite = finite_part(self.raw)
        top, self.width = bit_span(finite)
        self.top = top[:, 0]
        self.scaled = np.ascontiguousarray(np.ldexp(finite, -top).T)
        self.exponents = np.ascontiguousarray(np.where(finite != 0, operand.exponents(), _ABSENT).T, np.int16)
        self.is_short = not (finite.view(np.int64) & ((1 << 41) - 1)).any()  # at most 12 significant bits
        self.nonfinite = np.asarray(~np.isfinite(self.raw).all(axis=0))


def _aligned_steps(left: Operand, right: Operand, model: Accumulator, terms: int, kept: int) -> Floats:
    if len(left.values) > len(right.values):
        # NumPy is quickest when the last axis is the long one.
        return _aligned_steps(right, left, model, terms, kept).T
    a, b = _Factors(left), _Factors(right)
    # float32 is twice as quick, and exact when products fit its significand and stay normal once aligned.
    fits = a.is_short and b.is_short and a.width + b.width + kept < 120
    dtype: type[np.floating[Any]] = np.float32 if fits else np.float64
    integer = np.int32 if terms << (kept + 2) <= 1 << 31 else np.int64
    a_scaled, b_scaled = a.scaled.astype(dtype), b.scaled.astype(dtype)
    nonfinite = a.nonfinite | b.nonfinite
    least = EXPONENT_RANGE[model.sum_type][0]

    def tile(rows: slice, columns: slice) -> Floats:
        unscale = np.ldexp(1.0, a.top[rows, None] + b.top[columns])
        sums = np.zeros(unscale.shape)
        for start in range(0, len(a_scaled), terms):
            step = slice(start, start + terms)
            largest = (a.exponents[step, rows, None] + b.exponents[step, None, columns]).max(axis=0)
            own = np.where(sums == 0, model.zero_exponent, np.clip(_exponent(sums), least, 128))
            per_unit = _power_of_two(kept - np.maximum(largest, own))
            products = a_scaled[step, rows, None] * b_scaled[step, None, columns]
            # Beyond these limits the products are all zero, or all truncated to zero.
            products *= np.clip(per_unit * unscale, 1.0, 2.0**126 if fits else None).astype(dtype)
            units = products.astype(integer).sum(axis=0, dtype=integer) + np.trunc(sums * per_unit)
            sums = _round_sum(units / per_unit, model)
            if nonfinite[step].any():
                special = nonfinite_sums(a.raw[rows, step], b.raw[columns, step])
                if special is not None:
                    # Products have no range of their own: only an earlier overflow can meet an infinite operand.
                    sums = np.where(special == 0, sums, special + np.where(np.isfinite(units), 0.0, units))
        return sums + 0.0

    result = np.zeros((len(a.raw), len(b.raw)))
    width = max(1, min(len(b.raw), 1024))
    height = max(1, _TILE_PRODUCTS // (terms * width))
    for row in range(0, len(a.raw), height):
        for column in range(0, len(b.raw), width):
            where = slice(row, row + height), slice(column, column + width)
            result[where] = tile(*where)
    return result


def _exponent(x: Floats) -> NDArray[np.int64]:
    return (x.view(np.int64) >> 52 & 0x7FF) - 1023


def _power_of_two(exponent: NDArray[np.int64]) -> Floats:
    return (exponent + 1023 << 52).view(np.float64)
