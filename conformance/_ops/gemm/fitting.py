"""Mistakes whose details are read off a wrong result: which outputs, which terms, which code, which scale byte."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._case import Array
from conformance._evidence import number_text, runs_text
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.judges import Mistake, Verdict
from conformance._ops.gemm.mistakes import byte_as, weighted_terms
from conformance._ops.gemm.operands import Matrix
from conformance._ops.gemm.problem import SIDES, Problem, Side, Window

_OUTPUTS = 24
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)


def by_position(verdict: Verdict, wrong: Array) -> Iterator[Mistake]:
    """Guesses for a fault that does not depend on the values."""
    actual, expected = verdict.actual[wrong], verdict.lawful.expected[wrong]
    for slug, word, factor in (("zeroed", "zero", 0.0), ("sign-flipped", "negated", -1.0)):
        if np.array_equal(actual, factor * expected):
            # An output that should be zero is right either way, and must not leave a hole in the region.
            fits = (verdict.actual == factor * verdict.lawful.expected) | ~verdict.checked
            columns = np.flatnonzero(fits[wrong.any(axis=1)].all(axis=0))
            rows = np.flatnonzero(fits[:, columns].all(axis=1))
            if rows.size and columns.size:
                where = f"{_span('row', rows, wrong.shape[0])}, {_span('column', columns, wrong.shape[1])}"
                summary = "Outputs are {}: {} of a {} × {} result.".format(word, where, *wrong.shape)
                yield Mistake(cause(slug, summary), "placement", partial(_region, rows, columns, factor), local=True)
    if len(verdict.problem.group_sizes) > 1:
        yield from _other_weights(verdict, wrong)
    with np.errstate(all="ignore"):
        ratio = float(np.median(actual / expected))
    if math.isfinite(ratio) and ratio > 0 and (shift := round(math.log2(ratio))) and abs(shift) < 200:
        summary = f"Every result is 2^{shift} times the right one, as from a wrong exponent bias."
        yield Mistake(cause("scale-bias", summary), "placement", lambda _: np.array(2.0**shift))
    yield from _terms(_Residuals(verdict, wrong))


def by_value(verdict: Verdict, wrong: Array) -> Iterator[Mistake]:
    """Guesses for a fault in one code or one scale byte."""
    residuals = _Residuals(verdict, wrong)
    for side in SIDES:
        own = residuals.rows[side]
        if own and own[0].kind.scaled:
            yield from _scale_byte(residuals, side)
            yield from _scale_range(verdict, wrong, side)
        if own and own[0].kind.bits <= 8:
            yield from _code(residuals, side)


def _span(name: str, indices: Array, size: int) -> str:
    if len(indices) == size:
        return f"every {name}"
    text = runs_text(indices)
    return (
        f"{name}{'s' * (len(indices) > 1)} {text}" if len(text) < 40 else f"{len(indices)} {name}s from {indices[0]} on"
    )


def _region(rows: Array, columns: Array, factor: float, window: Window) -> Array:
    return np.where(np.isin(window.rows, rows)[:, None] & np.isin(window.columns, columns), factor, 1.0)


def _other_weights(verdict: Verdict, wrong: Array) -> Iterator[Mistake]:
    """For each wrong group, the weight that comes closest to one of its rows."""
    problem = verdict.problem
    sizes, used = problem.group_sizes, np.arange(len(problem.group_sizes))
    rows = np.flatnonzero(wrong.any(axis=1))
    groups, first = np.unique(problem.group_of_row[rows], return_index=True)
    with np.errstate(all="ignore"):
        products = problem.b.rows(slice(8)).scaled_values() @ problem.a.rows(rows[first]).scaled_values().T
        used[groups] = np.abs(products - verdict.actual[rows[first], :8].T).sum(axis=1).argmin(axis=0)
    group = int(groups[0])
    # Only where the weight that it took is an empty group's, or lies beyond one.
    low, high = sorted((group, int(used[group])))
    shifted = not sizes[low : high + 1].all() and np.count_nonzero(sizes[low : high + 1]) <= 2
    slug = "empty-group-shifts" if shifted else "group-weight-wrong"
    summary = f"Group {group} uses weight {used[group]}{', beside an empty group' * shifted}."

    def apply(other: Problem) -> Problem | None:
        return replace(other, b=other.b.group(used)) if len(other.group_sizes) == len(used) else None

    yield Mistake(cause(slug, summary), "problem", apply, local=True)


class _Residuals:
    """For a few wrong, finite outputs: their rows of a and b, their products, and by how much they are off."""

    def __init__(self, verdict: Verdict, wrong: Array) -> None:
        problem, expected = verdict.problem, verdict.lawful.expected
        places = np.argwhere(wrong & np.isfinite(verdict.actual) & np.isfinite(expected))
        places = places[np.random.default_rng(0).permutation(len(places))[:_OUTPUTS]]
        pairs = [next(problem.parts(Window(place[:1], place[1:])))[1:] for place in places]
        self.rows: dict[Side, list[Matrix]] = {"a": [a for a, _ in pairs], "b": [b for _, b in pairs]}
        self.values = {side: np.array([row.scaled_values()[0] for row in rows]) for side, rows in self.rows.items()}
        self.products = self.values["a"] * self.values["b"]
        self.errors = verdict.actual[*places.T] - expected[*places.T]

    def best(self, labels: Array, terms: Array) -> tuple[int, float, float]:
        """The label whose terms, times one factor, come closest to the errors; that factor; and the share left over."""
        labels = np.broadcast_to(labels, terms.shape)
        count = int(labels.max()) + 1
        shares = np.array([np.bincount(*row, minlength=count) for row in zip(labels, terms, strict=True)])
        with np.errstate(all="ignore"):
            shares /= self.errors[:, None]
            factors = shares.sum(axis=0) / (shares * shares).sum(axis=0)
            left = np.nan_to_num(((shares * factors - 1) ** 2).mean(axis=0), nan=np.inf)
        label = int(left.argmin())
        return label, float(factors[label]), float(left[label])


def _terms(residuals: _Residuals) -> Iterator[Mistake]:
    if not residuals.errors.size:
        return
    k = residuals.products.shape[1]
    for length in (size for size in (32, 16, 64, 128) if size <= k):
        summary = f"The last {length} products along K are left out."
        yield weighted_terms("k-tail-dropped", summary, lambda k, length=length: np.arange(k) < k - length)  # type: ignore[misc]
    for run, period in (
        *((1, period) for period in _PERIODS if period < k),
        *((run, k) for run in (1, 16, 32, 64, 128)),
    ):
        label, factor, left = residuals.best(np.arange(k) % period // run, residuals.products)
        if left < 0.3 and (weight := round(1 + factor)) in (0, -1, 2):
            which = (
                f"k % {period} = {label}"
                if period < k
                else f"k = {runs_text(range(label * run, min(k, label * run + run)))}"
            )
            what = {0: "left out", -1: "subtracted", 2: "added twice"}[weight]
            weights = partial(_weights, run, period if period < k else 1 << 40, label, weight)
            yield weighted_terms(
                "terms-miscounted" if weight else "terms-dropped", f"The products at {which} are {what}.", weights
            )


def _weights(run: int, period: int, label: int, weight: int, k: int) -> Array:
    return np.where(np.arange(k) % period // run == label, float(weight), 1.0)


def _scale_byte(residuals: _Residuals, side: Side) -> Iterator[Mistake]:
    kind, k = residuals.rows[side][0].kind, residuals.products.shape[1]
    labels = np.concatenate([kind.per_element(row.scales, k) for row in residuals.rows[side]])
    byte, factor, left = residuals.best(labels, residuals.products)
    if left < 0.3:
        value = _nearest(kind.scale_table, kind.scale_table[byte] * (1 + factor) * (abs(1 + factor) > 2**-7))
        summary = (
            f"It reads scale byte {byte} of {side} as {_scale_text(value)}, not {_scale_text(kind.scale_table[byte])}."
        )
        yield Mistake(cause("scale-byte-misread", summary), "factors", byte_as(byte, value), (side,))


def _scale_range(verdict: Verdict, wrong: Array, side: Side) -> Iterator[Mistake]:
    """Bytes beyond the last one that a right row has are clamped to it, or read as zero or Inf."""
    _, right = verdict.scale_bytes_by_row(side, wrong)
    kind = verdict.problem.side(side).kind
    fine = np.flatnonzero(right[:, : kind.nan_scale].any(axis=0))
    for words, end, extreme in (("below", 0, 0.0), ("above", -1, np.inf)) if fine.size else ():
        for value in (kind.scale_table[fine[end]], extreme):
            summary = f"It reads every scale byte of {side} {words} {fine[end]} as {_scale_text(value)}."
            bend = partial(_beyond, np.greater if end else np.less, kind.scale_table[fine[end]], value)
            yield Mistake(cause("scale-clamped", summary), "factors", bend, (side,))


def _beyond(compare: np.ufunc, limit: float, value: float, _: Matrix, factors: Array) -> Array:
    return np.where(compare(factors, limit), value, factors)


def _code(residuals: _Residuals, side: Side) -> Iterator[Mistake]:
    rows = residuals.rows[side]
    kind, other = rows[0].kind, residuals.values["b" if side == "a" else "a"]
    ones = kind.encode(np.ones((1, rows[0].k)))
    factors = np.concatenate([row.with_codes(ones).scaled_values() for row in rows])
    code, change, left = residuals.best(np.concatenate([row.codes for row in rows]), factors * other)
    if left < 0.3:
        near = kind.table[code] + change
        grid = 2.0 ** (math.frexp(near)[1] - 5)
        for value in dict.fromkeys((_nearest(kind.table, near), round(near / grid) * grid)):
            summary = (
                f"It reads code 0x{code:02X} of {side} as {number_text(value)}, not {number_text(kind.table[code])}."
            )
            bend = partial(lambda value, matrix, x: np.where(matrix.codes == code, value, x), value)
            yield Mistake(cause("code-misread", summary), "elements", bend, (side,))


def _scale_text(value: float) -> str:
    fraction, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if fraction == 0.5 and abs(exponent) > 8 else number_text(value)


def _nearest(table: Array, value: float) -> float:
    choices = np.append(table[np.isfinite(table)], 0.0)
    return float(choices[np.abs(choices - value).argmin()])
