"""Which results are lawful: exact where no order of summation can round, a model's bits, or within the bound.

The steps that a bug can bend: problem; for each operand, those of the dequantize stage and then terms; sums; unbiased
and bias; those of the rounding stage; and placement, a factor for each output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, Steps
from conformance._core.case import Array
from conformance._core.numbers import FLOAT32, FLOAT32_NORMAL, largest, quietly, through, widen
from conformance._core.tensor import Tensor
from conformance._stages.matmul.problem import LEAST_TILE, Problem, Side, Window, covering, distinct_rows
from conformance._stages.matmul.rounding_errors import sums_of
from conformance._stages.matmul.terms import Rules, Terms, fetched
from conformance._stages.rounding import to_output

# A model costs a step per few products, so beyond this many it runs on a sample.
_MODELLED_PRODUCTS = 1 << 25
# From so many values and outputs on, it pays to look for rows that repeat.
_MANY_VALUES = 1 << 18

UNCHECKED, BOUNDED, MODELLED, EXACT = range(4)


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
    a = fetched(problem.a, "a", rules, bugs)
    for group, rows in problem.groups_in(window):
        b = fetched(problem.b.group(group), "b", rules, bugs)
        bias = None if problem.bias is None else widen(np.atleast_2d(problem.bias)[group, window.columns])
        part = _lawful_once(a.rows(window.rows[rows]), b.rows(window.columns), bias, rules, bugs)
        for each in fields(Lawful):
            getattr(whole, each.name)[rows] = getattr(part, each.name)
    if not steps.bends("placement"):
        return whole
    factor = steps.step("placement", np.ones(shape))
    expected, *ends = (np.where(factor == 0, 0.0, x * factor) for x in (whole.expected, whole.low, whole.high))
    return Lawful(expected, np.minimum(*ends), np.maximum(*ends), whole.judge)


def _lawful_once(a: Tensor, b: Tensor, bias: Array | None, rules: Rules, bugs: Sequence[Bug]) -> Lawful:
    """A large case repeats a few rows, whose products are worked out once."""
    bias = bias if bias is not None and bias.any() else None
    if a.codes.size + b.codes.size + len(a.codes) * len(b.codes) < _MANY_VALUES:
        return _lawful_part(a, b, bias, rules, bugs)
    (a_first, a_sets), (b_first, b_sets) = distinct_rows(a), distinct_rows(b)
    if bias is not None:
        _, b_first, b_sets = np.unique(b_sets + 1j * bias, return_index=True, return_inverse=True)
    part = _lawful_part(a.rows(a_first), b.rows(b_first), None if bias is None else bias[b_first], rules, bugs)
    return Lawful(*(getattr(part, each.name).take(b_sets, 1).take(a_sets, 0) for each in fields(Lawful)))


def _lawful_part(left: Tensor, right: Tensor, bias: Array | None, rules: Rules, bugs: Sequence[Bug]) -> Lawful:
    a, b = Terms(left, right.kind, "a", rules, bugs), Terms(right, left.kind, "b", rules, bugs)
    factor = a.tensor_scale * b.tensor_scale
    total, quantum, error, in_range = sums_of(a, b, rules, factor)
    steps = Steps(left.kind, rules.dtype, bugs)
    if steps.bends("sums"):
        sums = steps.step("sums", lambda a, b: mxref.gemm(a, b, np.float64))(a.values, b.values)
    elif a.finite and b.finite and ((total < quantum * 2.0**53) | a.is_fine[:, None] | b.is_fine).all():
        sums = a.values @ b.values.T  # no partial sum can round, or the bound allows for far more
    else:
        sums = mxref.gemm(a.values, b.values, np.float64)
    plain_factor = math.frexp(a.tensor_scale)[0] == math.frexp(b.tensor_scale)[0] == 0.5
    if not plain_factor:
        scaled = (a.tensor_scale != 1) + (b.tensor_scale != 1)
        error += (total + error) * ((1 + (2.0**-8 if rules.folds else 2.0**-24)) ** (2 * scaled + 1) - 1)
    error = error * abs(factor) + np.where(error == 0, 0.0, left.k * 2.0**-149 * (factor != 1))

    centre = sums * factor
    if bias is not None or steps.bends("a_scale", "b_scale"):
        steps.step("a_scale", _late_scale(left, a.tensor_scale))
        steps.step("b_scale", _late_scale(right, b.tensor_scale).T)
    if bias is not None:
        added = steps.step("bias", bias)
        centre = steps.step("unbiased", centre) + added
        error = _with_bias(error, total * abs(factor), quantum * abs(factor), added, left.k)
    # Inf times a value that may become zero, or that a zero point's share cancels, may be NaN.
    may_vanish = a.slack is not None or b.slack is not None or left.kind.has_zero_point or right.kind.has_zero_point
    checked = in_range & np.isfinite(error) & ~(np.isinf(centre) & may_vanish)
    error = np.where(checked & np.isfinite(centre), error, 0.0)
    judge = np.where(checked, np.where(error == 0, EXACT, BOUNDED), UNCHECKED).astype(np.uint8)
    result = _rounded(centre, error, judge, steps)
    if rules.envelope.is_exact and not rules.declared:
        result = _also_through_float32(result, centre, error, steps)
    if rules.model is None or bugs or (bias is not None and not rules.declared):
        return result
    wanted = judge == BOUNDED
    if not rules.declared:
        wanted &= plain_factor & (quantum * min(1.0, factor) >= FLOAT32_NORMAL)
        wanted &= (a.least_quantum[:, None] >= FLOAT32_NORMAL) & (b.least_quantum >= FLOAT32_NORMAL)
    if rules.model.is_exact and not rules.declared:
        if rules.model.operands:
            centre = modelled(left, right, rules.model, np.dtype(np.float64))
        # Probes cannot tell an exact sum from one in float64.
        error = np.where(total < quantum * 2.0**53, 0.0, total * factor * left.k * 2.0**-52)
        close = _also_through_float32(_rounded(centre, error, judge, steps), centre, error, steps)
        result.low[wanted], result.high[wanted], judge[wanted] = close.low[wanted], close.high[wanted], MODELLED
    else:
        _apply_model(result, wanted, left, right, bias, rules)
    return result


def _late_scale(operand: Tensor, tensor_scale: float) -> Array:
    """For each row, what a kernel applies to the finished sum."""
    factors = operand.factors()
    is_late = not operand.kind.has_tensor_scale and (factors == factors[:, :1]).all()
    return np.where(is_late, factors[:, :1], 1.0) * tensor_scale


def _with_bias(error: Array, total: Array, quantum: Array, bias: Array, k: int) -> Array:
    """The bias may be added last, or be what a float32 sum starts from."""
    fraction, exponent = np.frexp(bias)
    whole = np.ldexp(fraction, 53).astype(np.int64)
    quantum = np.minimum(quantum, np.where(bias == 0, np.inf, np.ldexp(whole & -whole, exponent - 53)))
    is_exact = (error == 0) & (total + np.abs(bias) < quantum * 2.0**23)
    return np.where(is_exact, 0.0, error + (total + error + (k + 1) * np.abs(bias)) * 2.0**-23)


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


def _also_through_float32(result: Lawful, centre: Array, error: Array, steps: Steps) -> Lawful:
    """An exact sum may be rounded to float32 on its way to the output."""
    if steps.dtype.itemsize > 2:
        return result
    low, high = (to_output(steps, through(centre + sign * error, FLOAT32)) for sign in (-1, 1))
    return replace(result, low=np.fmin(result.low, low), high=np.fmax(result.high, high))


def _apply_model(result: Lawful, wanted: Array, a: Tensor, b: Tensor, bias: Array | None, rules: Rules) -> None:
    model, stride, (m, n) = rules.model, 1, wanted.shape
    if model is None or not wanted.any():
        return
    most = _MODELLED_PRODUCTS // (4 if model.terms == 1 else 1)
    while stride < LEAST_TILE and -(-m // stride) * -(-n // stride) * a.k > most:
        stride *= 2
    sample = Window(covering(m, stride), covering(n, stride))
    a, b = a.rows(sample.rows), b.rows(sample.columns)
    bits = modelled(a, b, model, rules.dtype if bias is None else FLOAT32)
    if bias is not None:
        bits = through(through(bits + bias[sample.columns], FLOAT32), rules.dtype)
    chosen = sample.of(wanted) & np.isfinite(bits)
    places = tuple(index[place] for index, place in zip(sample, np.nonzero(chosen), strict=True))
    result.expected[places], result.judge[places] = bits[chosen], MODELLED
    result.low[places], result.high[places] = bits[chosen], bits[chosen]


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
        problem, matrix = self.problem, self.problem.side(side).untiled()
        hit, used = np.asarray(wrong.any(axis=1)), np.ones(len(wrong), bool)
        if side == "b":
            hit = np.concatenate([part.any(axis=0) for part in np.split(wrong, np.cumsum(problem.group_sizes)[:-1])])
            used = np.repeat(problem.group_sizes > 0, problem.shape.n)
        live = np.logical_or.reduceat(matrix.elements() != 0, np.arange(0, matrix.k, matrix.kind.width), axis=-1)
        holds = np.zeros((len(hit), 257), bool)
        holds[np.arange(len(hit))[:, None], np.where(live, matrix.scales, np.int16(256)).reshape(len(hit), -1)] = True
        return holds[hit, :256], holds[used & ~hit, :256]

    def bounded(self) -> "Judged":
        """Without any model."""
        if self.rules.model is None:
            return self
        return Judged.on(self.problem, replace(self.rules, model=None), self.actual)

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
