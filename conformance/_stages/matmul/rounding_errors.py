"""How far a sound kernel's sums may be from the exact ones. docs/gemm.md and docs/accumulators.md give the reasons."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.numbers import FLOAT32_NORMAL
from conformance._stages.matmul.accumulators import chain_length, exact_bits, of_scaled_sums
from conformance._stages.matmul.terms import Rules, Terms

_PRODUCTS_AT_ONCE = 1 << 19
_FLOAT32_LIMIT = 2.0**127 * 1.99


class Sums(NamedTuple):
    """For each output: the sum of its products' magnitudes, a power of two that divides them, and what may happen."""

    total: Array
    quantum: Array
    error: Array
    in_range: Array


def sums_of(a: Terms, b: Terms, rules: Rules, factor: float) -> Sums:
    """Before the tensor scales, whose product is `factor`."""
    k, envelope = a.values.shape[1], of_scaled_sums(a.kind, b.kind, rules.envelope)
    total = a.nominal @ b.nominal.T
    quantum = _product_quantum(a, b, total * 2.0 ** -exact_bits(envelope))
    finest = FLOAT32_NORMAL if rules.flushes else _finest_unit(envelope)
    exact = (total < quantum * 2.0 ** exact_bits(envelope)) & (quantum * min(1.0, factor) >= finest)
    # A kernel may go from one block's scale to the next by their ratio, which only powers of two leave exact.
    exact &= ~(a.is_fine[:, None] | b.is_fine) | (total == 0)
    error = np.zeros(total.shape)
    if not exact.all():
        error = _bound(a.nominal, b.nominal, envelope)
        error += 2 * k * FLOAT32_NORMAL / min(1.0, factor) if rules.flushes else 0.0
        if envelope.terms is None and not rules.declared:
            error += total * k * 2.0**-52  # a sum in float64
        if a.is_apart or b.is_apart:
            # Two multiplications, a division and an addition for each block, and two multiplications at the end.
            error += (total + error) * (4 * -(-k // chain_length(a.kind, b.kind)) + 4) * 2.0**-24
        error[exact] = 0
    if envelope != rules.envelope:
        error += _of_bare_sums(a, b, rules.envelope)
    in_range = total * max(1.0, factor) < _limit(envelope)
    if a.is_apart or b.is_apart:
        in_range &= _scaling_is_in_range(a, b, rules.envelope)
    return Sums(total, quantum, error + _of_slack(a, b, total, envelope), in_range & ~a.beyond[:, None] & ~b.beyond)


def _limit(model: mxref.Accumulator) -> float:
    return 65504 if model.sum_type == "float16" else _FLOAT32_LIMIT


def _bound(a: Array, b: Array, model: mxref.Accumulator) -> Array:
    return mxref.error_bound(a, b, np.float64, replace(model, operands=None))


def _finest_unit(model: mxref.Accumulator) -> float:
    least = -14 if model.sum_type == "float16" else -126
    return 2.0 ** max(least - model.sum_bits, max(least, model.zero_exponent) - (model.alignment_bits or 53))


def _product_quantum(a: Terms, b: Terms, enough: Array) -> Array:
    """A power of two that divides all of an output's products: the greatest, unless a lesser exceeds `enough`."""
    quantum: Array = a.least_quantum[:, None] * b.least_quantum
    if ((quantum > enough) | a.is_fine[:, None] | b.is_fine).all():
        return quantum
    left, right = ((terms.quantum.view(np.int64) >> 52).astype(np.int16) - np.int16(1023) for terms in (a, b))
    rows = max(1, _PRODUCTS_AT_ONCE // right.size)
    least = np.concatenate([(left[i : i + rows, None] + right).min(axis=2) for i in range(0, len(left), rows)])
    # A zero's quantum is Inf, whose exponent is too large for any other to bring back into range.
    return np.ldexp(1.0, np.where(least > 600, 1024, least))


def _of_bare_sums(a: Terms, b: Terms, model: mxref.Accumulator) -> Array:
    """What a short accumulator loses of the elements' own products, between one scale and the next."""
    (left, left_quantum), (right, right_quantum) = a.bare, b.bare
    length, exact = chain_length(a.kind, b.kind), np.ones((len(left), len(right)), bool)
    for start in range(0, left.shape[1], length):
        chain = slice(start, start + length)
        quantum = left_quantum[:, chain].min(axis=1)[:, None] * right_quantum[:, chain].min(axis=1)
        exact &= left[:, chain] @ right[:, chain].T < quantum * 2.0 ** exact_bits(model)
        exact &= quantum >= _finest_unit(model)
    if exact.all():
        return np.zeros(exact.shape)
    # Its error is in proportion to each chain's sum of magnitudes, so the scales may as well be inside.
    chained = replace(model, promote=min(model.promote or length, length), sum_type="float32")
    error = _bound(a.nominal, b.nominal, chained)
    if model.sum_type == "float16":
        error += left.shape[1] * 2.0**-23 * a.scale_range()[1][:, None] * b.scale_range()[1]
    return np.where(exact, 0.0, error * (1 + 2.0**-20))


def _scaling_is_in_range(a: Terms, b: Terms, model: mxref.Accumulator) -> Array:
    """Whether a bare sum, either scale and every product of them is a normal float32."""
    (a_least, a_most), (b_least, b_most) = a.scale_range(), b.scale_range()
    (left, left_quantum), (right, right_quantum) = a.bare, b.bare
    total = left @ right.T
    quantum = left_quantum.min(axis=1, initial=np.inf)[:, None] * right_quantum.min(axis=1, initial=np.inf)
    fits = (np.maximum(total, 1) * a_most[:, None] * b_most < _FLOAT32_LIMIT) & (total < _limit(model))
    return np.asarray(fits & (np.minimum(quantum, 1) * a_least[:, None] * b_least >= FLOAT32_NORMAL))


def _of_slack(a: Terms, b: Terms, total: Array, model: mxref.Accumulator) -> Array:
    slack = np.zeros(total.shape)
    if a.slack is not None:
        slack += a.slack @ b.nominal.T
    if b.slack is not None:
        slack += a.nominal @ b.slack.T
    # Rounded operands have other low bits, so their sum need not be exact.
    inexact = total * (a.values.shape[1] + 2) * 2.0 ** (2 - exact_bits(model))
    return np.where(slack > 0, slack + inexact, 0.0)
