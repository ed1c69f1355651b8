"""Which results are lawful: exact where no order of summation can round, a model's bits, or within the bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.operation import Cause
from conformance._ops.gemm.blas import one_thread
from conformance._ops.gemm.operands import BFLOAT16, FLOAT16, FLOAT32, LEAST_NORMAL, Kind, Matrix, through, widen
from conformance._ops.gemm.problem import LEAST_TILE, SIDES, Problem, Side, Window, covering

# Its bound contains those of IEEE float32 and of every 16-bit and tf32 tensor core.
_DEFAULT = mxref.get_accumulator("ampere_16bit,terms=4")
# Two unscaled FP8 operands exist to be given to an FP8 tensor core, of which this is the weakest.
_DEFAULT_FP8 = mxref.get_accumulator("ada_fp8")
# A model costs a step per few products, so beyond this many it runs on a sample.
_MODELLED_PRODUCTS = 1 << 25
_PRODUCTS_AT_ONCE = 1 << 19

UNCHECKED, BOUNDED, MODELLED, EXACT = range(4)

Stage: TypeAlias = Literal["problem", "elements", "factors", "values", "sums", "rounding", "placement"]


@dataclass(frozen=True, eq=False)
class Mistake:
    """A change to one stage of a sound GEMM. By stage, `apply` takes and gives:

    problem: a Problem, to one or None if nothing changes. elements, factors, values: a Matrix and those of it, to
    others. sums: both operands' values, to their product. rounding: float64 results and the output's dtype, to rounded
    ones. placement: a Window, to a factor for each of its outputs.
    """

    cause: Cause
    stage: Stage
    apply: Callable[..., Any]
    sides: tuple[Side, ...] = SIDES
    # An accumulator whose bound holds for this mistake on any data.
    envelope: mxref.Accumulator | None = None
    # Whether it describes one case only, as a list of wrong rows does.
    local: bool = False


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


def default_envelope(a: Kind, b: Kind, dtype: np.dtype[Any] | None) -> mxref.Accumulator:
    if dtype == np.int32:
        return mxref.ACCUMULATORS["exact"]
    return _DEFAULT_FP8 if {a.name, b.name} <= {"e4m3", "e5m2"} else _DEFAULT


def exact_bits(model: mxref.Accumulator) -> int:
    """Sums of integers stay exact in `model` while their magnitudes add up to less than 2 to this power."""
    if model.terms is None:
        return 24 if model.promote or model.split else 53
    return 1 + min(model.sum_bits, model.alignment_bits or model.sum_bits)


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


@one_thread()
def lawful(problem: Problem, window: Window, rules: Rules, mistakes: Sequence[Mistake] = ()) -> Lawful:
    """What a sound kernel may return in the window, or one that makes these mistakes."""
    for mistake in _at(mistakes, "problem"):
        problem = mistake.apply(problem) or problem
    shape = len(window.rows), len(window.columns)
    whole = Lawful(np.empty(shape), np.empty(shape), np.empty(shape), np.empty(shape, np.uint8))
    with np.errstate(all="ignore"):
        for rows, a, b in problem.parts(window):
            part = _lawful_part(a, b, rules, mistakes)
            for field in fields(Lawful):
                getattr(whole, field.name)[rows] = getattr(part, field.name)
        for mistake in _at(mistakes, "placement"):
            factor = mistake.apply(window)
            expected, *ends = (np.where(factor == 0, 0.0, x * factor) for x in (whole.expected, whole.low, whole.high))
            whole = Lawful(expected, np.minimum(*ends), np.maximum(*ends), whole.judge)
    return whole


def _at(mistakes: Sequence[Mistake], stage: Stage, side: Side | None = None) -> list[Mistake]:
    return [mistake for mistake in mistakes if mistake.stage == stage and side in (None, *mistake.sides)]


class _Terms:
    """An operand's values, and what decides how a sum of their products may round."""

    def __init__(self, matrix: Matrix, side: Side, rules: Rules, mistakes: Sequence[Mistake]) -> None:
        def bent(stage: Stage, values: Array) -> Array:
            for mistake in _at(mistakes, stage, side):
                values = mistake.apply(matrix, values)
            return values

        kind = matrix.kind
        factors = bent("factors", matrix.factors())
        self.values = bent("values", bent("elements", matrix.elements()) * kind.per_element(factors, matrix.k))
        self.tensor_scale = 1.0 if matrix.tensor_scale is None else float(matrix.tensor_scale)
        size = np.abs(self.values)
        self.finite = bool(np.isfinite(size.max(initial=0.0)))
        size = size if self.finite else np.where(np.isfinite(size), size, 0.0)
        self.beyond = size.max(axis=1, initial=0.0) >= 2.0**128
        self.quantum = _lowest_bits(size)
        self.least_quantum = self.quantum.min(axis=1, initial=np.inf)
        self.slack = _operand_slack(size, self.least_quantum, factors, kind, rules)
        # Hardware aligns a subnormal as if it were the least normal number.
        floor = np.fmax(np.where(np.isfinite(factors), np.abs(factors), 0.0) * kind.least_normal, LEAST_NORMAL)
        self.nominal = np.where(size > 0, np.maximum(size, kind.per_element(floor, matrix.k)), 0.0)
        if self.slack is not None:
            self.beyond |= np.isinf(self.slack).any(axis=1)
            self.slack[np.isinf(self.slack)] = 0
            self.nominal += self.slack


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
        tiny_scale = kind.per_element(factors < LEAST_NORMAL, size.shape[1])
        slack = np.maximum(slack, np.where((size < LEAST_NORMAL) | tiny_scale, size, 0.0))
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


def _lawful_part(left: Matrix, right: Matrix, rules: Rules, mistakes: Sequence[Mistake]) -> Lawful:
    a, b = _Terms(left, "a", rules, mistakes), _Terms(right, "b", rules, mistakes)
    envelope, factor = rules.envelope, a.tensor_scale * b.tensor_scale
    total = a.nominal @ b.nominal.T
    quantum = _product_quantum(a, b, total * 2.0 ** -exact_bits(envelope))
    if bent := _at(mistakes, "sums"):
        sums = bent[-1].apply(a.values, b.values)
    elif a.finite and b.finite and (total < quantum * 2.0**53).all():
        sums = a.values @ b.values.T  # no partial sum can round
    else:
        sums = mxref.gemm(a.values, b.values, np.float64)
    plain_factor = math.frexp(a.tensor_scale)[0] == math.frexp(b.tensor_scale)[0] == 0.5
    finest = LEAST_NORMAL if rules.flushes else _finest_unit(envelope)
    exact = (total < quantum * 2.0 ** exact_bits(envelope)) & (quantum * min(1.0, factor) >= finest) & plain_factor

    error = np.zeros(total.shape)
    if not exact.all():
        bound = mxref.error_bound(a.nominal, b.nominal, np.float64, replace(envelope, operands=None))
        error = np.where(exact, 0.0, bound + (2 * left.k * LEAST_NORMAL / min(1.0, factor) if rules.flushes else 0.0))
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
    result = _rounded(centre, error, judge, rules.dtype, mistakes)
    if rules.model is not None and not mistakes:
        wanted = judge == BOUNDED
        if not rules.declared:
            wanted &= plain_factor & (slack == 0) & (quantum * min(1.0, factor) >= LEAST_NORMAL)
            wanted &= (a.least_quantum[:, None] >= LEAST_NORMAL) & (b.least_quantum >= LEAST_NORMAL)
            # Probes cannot tell an exact sum from one in float64.
            wanted &= (rules.model.terms is not None) | (total < quantum * 2.0**53)
        _apply_model(result, wanted, left, right, rules)
    return result


def _finest_unit(model: mxref.Accumulator) -> float:
    least = -14 if model.sum_type == "float16" else -126
    return 2.0 ** max(least - model.sum_bits, max(least, model.zero_exponent) - (model.alignment_bits or 53))


def _rounded(centre: Array, error: Array, judge: Array, dtype: np.dtype[Any], mistakes: Sequence[Mistake]) -> Lawful:
    """Rounding never changes the order of two numbers, so it takes the ends of an interval to those of its image."""
    narrow = next((mistake.apply for mistake in _at(mistakes, "rounding")), through)
    expected = narrow(centre, dtype)
    low, high = (narrow(centre + sign * error, dtype) if error.any() else expected.copy() for sign in (-1, 1))
    if dtype.kind == "i":
        judge[~(np.abs(centre) + error < 2**31)] = UNCHECKED
    else:
        # A finite result that overflows the output may saturate.
        largest, finite = float(ml_dtypes.finfo(dtype).max), np.isfinite(centre)
        low, high = np.where(finite, np.minimum(low, largest), low), np.where(finite, np.maximum(high, -largest), high)
    return Lawful(expected, low, high, judge)


def _apply_model(result: Lawful, wanted: Array, a: Matrix, b: Matrix, rules: Rules) -> None:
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


def modelled(a: Matrix, b: Matrix, model: mxref.Accumulator, dtype: np.dtype[Any]) -> Array:
    return widen(mxref.gemm(a.for_reference(), b.for_reference(), np.float64 if dtype.kind == "i" else dtype, model))


@dataclass(frozen=True, eq=False)
class Verdict:
    """A whole result and its judgement. Outputs outside the sample are `UNCHECKED`."""

    problem: Problem
    rules: Rules
    actual: Array
    lawful: Lawful
    wrong: Array

    @classmethod
    def on(cls, problem: Problem, rules: Rules, actual: Array, mistakes: Sequence[Mistake] = ()) -> "Verdict":
        whole = expectation(problem, rules, mistakes)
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
        live = np.logical_or.reduceat(matrix.elements() != 0, np.arange(0, matrix.k, matrix.kind.block), axis=-1)
        holds = np.zeros((len(hit), 257), bool)
        holds[np.arange(len(hit))[:, None], np.where(live, matrix.scales, np.int16(256)).reshape(len(hit), -1)] = True
        return holds[hit, :256], holds[used & ~hit, :256]

    def under(self, mistakes: Sequence[Mistake]) -> "Verdict":
        return Verdict.on(self.problem, self.rules, self.actual, mistakes)


def expectation(problem: Problem, rules: Rules, mistakes: Sequence[Mistake] = ()) -> Lawful:
    shape, windows = problem.shape[:2], problem.windows()
    if len(windows) == 1:
        return lawful(problem, windows[0], rules, mistakes)
    whole = Lawful(np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros(shape, np.uint8))
    for window in windows:
        part = lawful(problem, window, rules, mistakes)
        for field in fields(Lawful):
            getattr(whole, field.name)[np.ix_(*window)] = getattr(part, field.name)
    return whole
