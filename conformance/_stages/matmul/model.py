"""Which results are lawful: exact where no order of summation can round, a model's bits, or within the bound.

The steps that a bug can bend: problem; for each operand, those of the dequantize stage and then terms; sums; those of
the rounding stage; and placement, a factor for each output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, Steps
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT32_NORMAL,
    in_blocks,
    in_rows,
    largest,
    quietly,
    rounded,
    through,
    widen,
)
from conformance._core.tensor import Tensor
from conformance._stages.dequantize.model import decode, fetch
from conformance._stages.matmul.accumulators import exact_bits
from conformance._stages.matmul.problem import LEAST_TILE, Problem, Side, Window, covering, distinct_rows
from conformance._stages.rounding import to_output

# A model costs a step per few products, so beyond this many it runs on a sample.
_MODELLED_PRODUCTS = 1 << 25
_PRODUCTS_AT_ONCE = 1 << 19
# From so many values and outputs on, it pays to look for rows that repeat.
_MANY_VALUES = 1 << 18

UNCHECKED, BOUNDED, MODELLED, EXACT = range(4)


@dataclass(frozen=True)
class Rules:
    """`envelope` is the weakest lawful accumulator. `model` gives all bits: on any input if `declared`, else where no
    choice that probes cannot see has a say. `folds`: tensor scales are rounded into bf16 operands.
    """

    dtype: np.dtype[Any]
    envelope: mxref.Accumulator
    model: mxref.Accumulator | None = None
    declared: bool = False
    folds: bool = False
    flushes: bool = False


@dataclass(frozen=True, eq=False)
class Lawful:
    """Per output, as float64: the exact result rounded once or a model's, the least and most allowed, and the judge."""

    expected: Array
    low: Array
    high: Array
    judge: Array

    def refuses(self, actual: Array) -> Array:
        fits = np.where(np.isnan(self.expected), np.isnan(actual), (self.low <= actual) & (actual <= self.high))
        return np.asarray(~fits & (self.judge != UNCHECKED))


@quietly
def lawful(problem: Problem, window: Window, rules: Rules, bugs: Sequence[Bug] = ()) -> Lawful:
    """What a sound kernel may return in the window, or one that has these bugs."""
    steps = Steps(problem.a.kind, rules.dtype, bugs)
    problem, window = steps.step("problem", problem), steps.step("window", window)
    shape = len(window.rows), len(window.columns)
    whole = Lawful(np.empty(shape), np.empty(shape), np.empty(shape), np.empty(shape, np.uint8))
    a = _fetched(problem.a, "a", rules, bugs)
    for group, rows in problem.groups_in(window):
        b = _fetched(problem.b.group(group), "b", rules, bugs)
        part = _lawful_once(a.rows(window.rows[rows]), b.rows(window.columns), rules, bugs)
        for each in fields(Lawful):
            getattr(whole, each.name)[rows] = getattr(part, each.name)
    if not steps.bends("placement"):
        return whole
    factor = steps.step("placement", np.ones(shape))
    expected, *ends = (np.where(factor == 0, 0.0, x * factor) for x in (whole.expected, whole.low, whole.high))
    return Lawful(expected, np.minimum(*ends), np.maximum(*ends), whole.judge)


def _in_blocks(tensor: Tensor) -> tuple[Array, Array]:
    codes = in_blocks(tensor.codes, tensor.kind.width)
    return codes, (tensor.scales if tensor.kind.scaled else np.zeros(codes.shape[:2], np.uint8))[..., None]


def _fetched(tensor: Tensor, side: Side, rules: Rules, bugs: Sequence[Bug]) -> Tensor:
    """The operand that a kernel with these bugs works on."""
    steps = Steps(tensor.kind, rules.dtype, bugs, side)
    if steps.bends("fetched", "scale_bytes"):
        codes, scales = fetch(steps, *_in_blocks(tensor))
        tensor = tensor.with_codes(in_rows(codes, tensor.k)).with_scales(scales[..., 0])
    if tensor.tensor_scale is not None and steps.bends("tensor_scale"):
        tensor = tensor.with_tensor_scale(steps.step("tensor_scale", tensor.tensor_scale))
    return tensor


class _Terms:
    """An operand's values, and what decides how a sum of their products may round."""

    def __init__(self, matrix: Tensor, side: Side, rules: Rules, bugs: Sequence[Bug]) -> None:
        kind, steps = matrix.kind, Steps(matrix.kind, rules.dtype, bugs, side)
        element, factor = decode(steps, *_in_blocks(matrix))
        factors = factor[..., 0]
        self.values = steps.step("terms", in_rows(steps.step("product", element * factor), matrix.k))
        self.tensor_scale = 1.0 if matrix.tensor_scale is None else float(matrix.tensor_scale)
        size = np.abs(self.values)
        self.finite = bool(np.isfinite(size.max(initial=0.0)))
        size = size if self.finite else np.where(np.isfinite(size), size, 0.0)
        self.beyond = size.max(axis=1, initial=0.0) >= 2.0**128
        self.quantum = _lowest_bits(size)
        self.least_quantum = self.quantum.min(axis=1, initial=np.inf)
        self.slack = _operand_slack(size, self.least_quantum, factors, kind, rules)
        # Hardware aligns a subnormal as if it were the least normal number.
        floor = np.fmax(np.where(np.isfinite(factors), np.abs(factors), 0.0) * kind.least_normal, FLOAT32_NORMAL)
        self.nominal = np.where(size > 0, np.maximum(size, kind.per_element(floor, matrix.k)), 0.0)
        if self.slack is not None:
            self.beyond |= np.isinf(self.slack).any(axis=1)
            self.slack[np.isinf(self.slack)] = 0
            self.nominal += self.slack
        if bugs:
            # The bound takes float32's precision and a little more than its range, which a bug may exceed.
            self.nominal = np.minimum(rounded(self.nominal, 23, to_integer=np.ceil), 2.0**190)


def _lowest_bits(size: Array) -> Array:
    """The value of each number's lowest set bit, and Inf for zero."""
    bits = size.view(np.int64)
    rest = np.where(bits & (1 << 52) - 1, bits & bits - 1, 0).view(np.float64)
    return np.where(size > 0, size - rest, np.inf)


def _operand_slack(size: Array, least_quantum: Array, factors: Array, kind: Kind, rules: Rules) -> Array | None:
    """By how much each value may lawfully change before it is multiplied. None: not at all."""
    rounded_to = rules.envelope.operands
    slack = np.zeros(())
    if rounded_to == "fp16" or (rounded_to == "bf16" and kind.precision > 8):
        slack = np.abs(through(size, FLOAT16 if rounded_to == "fp16" else BFLOAT16) - size)
    if least_quantum.min(initial=np.inf) < 2.0**-133:
        slack = np.maximum(slack, np.where(size % 2.0**-133 != 0, 2.0**-133, 0.0))
    if rules.flushes:
        tiny_scale = kind.per_element(factors < FLOAT32_NORMAL, size.shape[1])
        slack = np.maximum(slack, np.where((size < FLOAT32_NORMAL) | tiny_scale, size, 0.0))
    return slack if slack.any() else None


def _product_quantum(a: _Terms, b: _Terms, enough: Array) -> Array:
    """A power of two that divides all of an output's products: the greatest, unless a lesser exceeds `enough`."""
    quantum: Array = a.least_quantum[:, None] * b.least_quantum
    if (quantum > enough).all():
        return quantum
    left, right = ((terms.quantum.view(np.int64) >> 52).astype(np.int16) - np.int16(1023) for terms in (a, b))
    rows = max(1, _PRODUCTS_AT_ONCE // right.size)
    least = np.concatenate([(left[i : i + rows, None] + right).min(axis=2) for i in range(0, len(left), rows)])
    # A zero's quantum is Inf, whose exponent is too large for any other to bring back into range.
    return np.ldexp(1.0, np.where(least > 600, 1024, least))


def _lawful_once(a: Tensor, b: Tensor, rules: Rules, bugs: Sequence[Bug]) -> Lawful:
    """A large case repeats a few rows, whose products are worked out once."""
    if a.codes.size + b.codes.size + len(a.codes) * len(b.codes) < _MANY_VALUES:
        return _lawful_part(a, b, rules, bugs)
    (a_first, a_sets), (b_first, b_sets) = distinct_rows(a), distinct_rows(b)
    part = _lawful_part(a.rows(a_first), b.rows(b_first), rules, bugs)
    return Lawful(*(getattr(part, each.name).take(b_sets, 1).take(a_sets, 0) for each in fields(Lawful)))


def _lawful_part(left: Tensor, right: Tensor, rules: Rules, bugs: Sequence[Bug]) -> Lawful:
    a, b = _Terms(left, "a", rules, bugs), _Terms(right, "b", rules, bugs)
    envelope, factor = rules.envelope, a.tensor_scale * b.tensor_scale
    total = a.nominal @ b.nominal.T
    quantum = _product_quantum(a, b, total * 2.0 ** -exact_bits(envelope))
    steps = Steps(left.kind, rules.dtype, bugs)
    if steps.bends("sums"):
        sums = steps.step("sums", lambda a, b: mxref.gemm(a, b, np.float64))(a.values, b.values)
    elif a.finite and b.finite and (total < quantum * 2.0**53).all():
        sums = a.values @ b.values.T  # no partial sum can round
    else:
        sums = mxref.gemm(a.values, b.values, np.float64)
    plain_factor = math.frexp(a.tensor_scale)[0] == math.frexp(b.tensor_scale)[0] == 0.5
    finest = FLOAT32_NORMAL if rules.flushes else _finest_unit(envelope)
    exact = (total < quantum * 2.0 ** exact_bits(envelope)) & (quantum * min(1.0, factor) >= finest) & plain_factor

    error = np.zeros(total.shape)
    if not exact.all():
        bound = mxref.error_bound(a.nominal, b.nominal, np.float64, replace(envelope, operands=None))
        error = np.where(exact, 0.0, bound + (2 * left.k * FLOAT32_NORMAL / min(1.0, factor) if rules.flushes else 0.0))
    slack = np.zeros(total.shape)
    if a.slack is not None:
        slack += a.slack @ b.nominal.T
    if b.slack is not None:
        slack += a.nominal @ b.slack.T
    if slack.any():
        # Rounded operands have other low bits, so their sum need not be exact.
        slack = np.where(slack > 0, slack + total * (left.k + 2) * 2.0 ** (2 - exact_bits(envelope)), 0.0)
    if not plain_factor:
        scaled = (a.tensor_scale != 1) + (b.tensor_scale != 1)
        error += (total + error) * ((1 + (2.0**-8 if rules.folds else 2.0**-24)) ** (2 * scaled + 1) - 1)
    error = (error + slack) * abs(factor) + np.where(exact | (total == 0), 0.0, left.k * 2.0**-149 * (factor != 1))

    centre = sums * factor
    in_range = total * max(1.0, factor) < (65504 if envelope.sum_type == "float16" else 2.0**127 * 1.99)
    checked = in_range & np.isfinite(error) & ~a.beyond[:, None] & ~b.beyond & (np.isfinite(centre) | (slack == 0))
    error = np.where(checked & np.isfinite(centre), error, 0.0)
    judge = np.where(checked, np.where(error == 0, EXACT, BOUNDED), UNCHECKED).astype(np.uint8)
    result = _rounded(centre, error, judge, steps)
    if rules.model is not None and not bugs:
        wanted = judge == BOUNDED
        if not rules.declared:
            wanted &= plain_factor & (slack == 0) & (quantum * min(1.0, factor) >= FLOAT32_NORMAL)
            wanted &= (a.least_quantum[:, None] >= FLOAT32_NORMAL) & (b.least_quantum >= FLOAT32_NORMAL)
            # Probes cannot tell an exact sum from one in float64.
            wanted &= (rules.model.terms is not None) | (total < quantum * 2.0**53)
        _apply_model(result, wanted, left, right, rules)
    return result


def _finest_unit(model: mxref.Accumulator) -> float:
    least = -14 if model.sum_type == "float16" else -126
    return 2.0 ** max(least - model.sum_bits, max(least, model.zero_exponent) - (model.alignment_bits or 53))


def _rounded(centre: Array, error: Array, judge: Array, steps: Steps) -> Lawful:
    """Rounding never changes the order of two numbers, so it takes the ends of an interval to those of its image."""
    dtype, expected = steps.dtype, to_output(steps, centre)
    low, high = (to_output(steps, centre + sign * error) if error.any() else expected.copy() for sign in (-1, 1))
    if dtype.kind == "i":
        judge[~(np.abs(centre) + error < 2**31)] = UNCHECKED
    else:
        # A finite result that overflows the output may saturate.
        top, finite = largest(dtype), np.isfinite(centre)
        low, high = np.where(finite, np.minimum(low, top), low), np.where(finite, np.maximum(high, -top), high)
    return Lawful(expected, low, high, judge)


def _apply_model(result: Lawful, wanted: Array, a: Tensor, b: Tensor, rules: Rules) -> None:
    model, stride, (m, n) = rules.model, 1, wanted.shape
    if model is None or not wanted.any():
        return
    most = _MODELLED_PRODUCTS // (4 if model.terms == 1 else 1)
    while stride < LEAST_TILE and -(-m // stride) * -(-n // stride) * a.k > most:
        stride *= 2
    sample = Window(covering(m, stride), covering(n, stride))
    a, b = a.rows(sample.rows), b.rows(sample.columns)
    bits = also = modelled(a, b, model, rules.dtype)
    if model.terms is None and not rules.declared:
        # Rounding an exact sum to float32 on its way to the output changes too few results for a probe to see.
        also = through(modelled(a, b, model, FLOAT32), rules.dtype)
    chosen = sample.of(wanted) & np.isfinite(bits)
    places = tuple(index[place] for index, place in zip(sample, np.nonzero(chosen), strict=True))
    result.expected[places], result.judge[places] = bits[chosen], MODELLED
    result.low[places], result.high[places] = np.minimum(bits, also)[chosen], np.maximum(bits, also)[chosen]


def modelled(a: Tensor, b: Tensor, model: mxref.Accumulator, dtype: np.dtype[Any]) -> Array:
    return widen(mxref.gemm(a.for_reference(), b.for_reference(), np.float64 if dtype.kind == "i" else dtype, model))


@dataclass(frozen=True, eq=False)
class Judged:
    """A whole result and its judgement. Outputs outside the sample are `UNCHECKED`."""

    problem: Problem
    rules: Rules
    actual: Array
    lawful: Lawful
    wrong: Array

    @classmethod
    def on(cls, problem: Problem, rules: Rules, actual: Array, bugs: Sequence[Bug] = ()) -> "Judged":
        whole = expectation(problem, rules, bugs)
        return cls(problem, rules, actual, whole, whole.refuses(actual))

    @property
    def checked(self) -> Array:
        return np.asarray(self.lawful.judge != UNCHECKED)

    def scale_bytes_by_row(self, side: Side, wrong: Array) -> tuple[Array, Array]:
        """Which bytes lie over an element other than zero, in the wrong rows of `side` and in the right ones."""
        problem, matrix = self.problem, self.problem.side(side)
        hit, used = np.asarray(wrong.any(axis=1)), np.ones(len(wrong), bool)
        if side == "b":
            hit = np.concatenate([part.any(axis=0) for part in np.split(wrong, np.cumsum(problem.group_sizes)[:-1])])
            used = np.repeat(problem.group_sizes > 0, problem.shape.n)
        live = np.logical_or.reduceat(matrix.elements() != 0, np.arange(0, matrix.k, matrix.kind.width), axis=-1)
        holds = np.zeros((len(hit), 257), bool)
        holds[np.arange(len(hit))[:, None], np.where(live, matrix.scales, np.int16(256)).reshape(len(hit), -1)] = True
        return holds[hit, :256], holds[used & ~hit, :256]

    def under(self, bugs: Sequence[Bug]) -> "Judged":
        return Judged.on(self.problem, self.rules, self.actual, bugs)


def expectation(problem: Problem, rules: Rules, bugs: Sequence[Bug] = ()) -> Lawful:
    shape, windows = problem.shape[:2], problem.windows()
    if len(windows) == 1:
        return lawful(problem, windows[0], rules, bugs)
    whole = Lawful(np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros(shape, np.uint8))
    for window in windows:
        part = lawful(problem, window, rules, bugs)
        for each in fields(Lawful):
            getattr(whole, each.name)[np.ix_(*window)] = getattr(part, each.name)
    return whole
