"""Mistakes whose details are read off a wrong result: which outputs, which terms, which code, which scale byte."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._core.case import Array
from conformance._core.text import number_text, runs_text
from conformance._ops.gemm.arithmetic import byte_as, short_sums
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.identification import fraction_bits
from conformance._ops.gemm.indexing import weighted_terms
from conformance._ops.gemm.judges import Mistake, Verdict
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
    for side in SIDES:
        yield from _other_lines(verdict, wrong, side)
    if len(verdict.problem.group_sizes) > 1:
        yield from _other_weights(verdict, wrong)
    with np.errstate(all="ignore"):
        ratio = float(np.median(actual / expected))
    if math.isfinite(ratio) and ratio > 0 and (shift := round(math.log2(ratio))) and abs(shift) < 200:
        summary = f"Every result is 2^{shift} times the right one, as from a wrong exponent bias."
        yield Mistake(cause("scale-bias", summary), "placement", lambda _: np.array(2.0**shift))
    yield from _terms(_Residuals(verdict, wrong))


def by_value(verdict: Verdict, wrong: Array) -> Iterator[Mistake]:
    """Guesses for a fault in one code, in some scale bytes, or in the width of the sum."""
    if (bits := fraction_bits(verdict.actual)) < 23:
        yield from short_sums(bits)
    residuals = _Residuals(verdict, wrong)
    for side in SIDES:
        own = residuals.rows[side]
        if own and own[0].kind.scaled:
            yield from _scale_byte(residuals, side)
            yield from _scale_range(verdict, wrong, side, residuals)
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


def _other_lines(verdict: Verdict, wrong: Array, side: Side) -> Iterator[Mistake]:
    """Each wrong row, or each wrong column, holds what belongs in another."""
    name = "row" if side == "a" else "column"
    arrays = verdict.actual, verdict.lawful.expected, wrong
    actual, expected, wrong = arrays if side == "a" else (array.T for array in arrays)
    belongs_in = {(line + 0.0).tobytes(): index for index, line in enumerate(expected)}
    lines, source = np.flatnonzero(wrong.any(axis=1)), np.arange(len(actual))
    source[lines] = [belongs_in.get((actual[line] + 0.0).tobytes(), -1) for line in lines]

    def apply(other: Problem) -> Problem | None:
        return other.with_side(side, other.side(side).rows(source)) if other.shape == verdict.problem.shape else None

    if source.min() >= 0:
        more = f", and {len(lines) - 1} more are misplaced" * (len(lines) > 1)
        summary = f"{name.title()} {lines[0]} of {len(actual)} holds the results of {name} {source[lines[0]]}{more}."
        yield Mistake(cause("outputs-misplaced", summary), "problem", apply, local=True)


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
    summary = f"Group {group} uses weight {used[group]}"

    def apply(other: Problem) -> Problem | None:
        return replace(other, b=other.b.group(used)) if len(other.group_sizes) == len(used) else None

    low, high = sorted((group, int(used[group])))
    between = sizes[low : high + 1]
    if not between.all() and np.count_nonzero(between) <= 2:
        yield Mistake(cause("empty-group-shifts", f"{summary}, across empty groups."), "problem", apply, local=True)
    yield Mistake(cause("group-weight-wrong", f"{summary}."), "problem", apply, local=True)


class _Residuals:
    """For a few wrong, finite outputs: their rows of a and b, their products, and by how much they are off."""

    def __init__(self, verdict: Verdict, wrong: Array) -> None:
        problem, expected = verdict.problem, verdict.lawful.expected
        places = np.argwhere(wrong & np.isfinite(verdict.actual) & np.isfinite(expected) & (problem.shape.k > 0))
        places = places[np.random.default_rng(0).permutation(len(places))[:_OUTPUTS]]
        pairs = [next(problem.parts(Window(place[:1], place[1:])))[1:] for place in places]
        self.rows: dict[Side, list[Matrix]] = {"a": [a for a, _ in pairs], "b": [b for _, b in pairs]}
        self.values = {side: np.array([row.scaled_values()[0] for row in rows]) for side, rows in self.rows.items()}
        self.products = self.values["a"] * self.values["b"]
        self.actual = verdict.actual[*places.T]
        self.errors = self.actual - expected[*places.T]

    def best(self, labels: Array, terms: Array) -> tuple[int, float, float]:
        """The label whose terms, times one factor, come closest to the errors; that factor; and the share left over."""
        labels = np.broadcast_to(labels, terms.shape)
        count = int(labels.max()) + 1
        shares = np.array([np.bincount(*row, minlength=count) for row in zip(labels, terms, strict=True)])
        with np.errstate(all="ignore"):
            shares = shares / self.errors[:, None]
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
        yield weighted_terms("k-tail-dropped", summary, partial(_without_last, length))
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


def _without_last(length: int, k: int) -> Array:
    return np.arange(k) < k - length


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


def _scale_range(verdict: Verdict, wrong: Array, side: Side, residuals: _Residuals) -> Iterator[Mistake]:
    """Bytes beyond some limit are clamped to it, or read as zero or Inf."""
    _, right = verdict.scale_bytes_by_row(side, wrong)
    kind = verdict.problem.side(side).kind
    fine = np.flatnonzero(right[:, : kind.nan_scale].any(axis=0))
    limits = [(False, int(fine[0])), (True, int(fine[-1]))] if fine.size else []
    # An output with one product says outright what its scale was taken for.
    for row, products, actual in zip(residuals.rows[side], residuals.products, residuals.actual, strict=True):
        if np.count_nonzero(products) == 1 and len(limits) < 8:
            ratio = actual / products.sum()
            taken_for = row.factors()[0, np.flatnonzero(products)[0] // kind.block] * ratio
            limits += [(ratio < 1, int(byte)) for byte in np.flatnonzero(kind.scale_table == taken_for)[:1]]
    for above, byte in dict.fromkeys(limits):
        for value in (kind.scale_table[byte], np.inf if above else 0.0):
            summary = (
                f"It reads every scale byte of {side} {'above' if above else 'below'} {byte} as {_scale_text(value)}."
            )
            bend = partial(_beyond, np.greater if above else np.less, kind.scale_table[byte], value)
            yield Mistake(cause("scale-clamped", summary), "factors", bend, (side,))


def _beyond(compare: np.ufunc, limit: float, value: float, _: Matrix, factors: Array) -> Array:
    return np.where(compare(factors, limit), value, factors)


def _code(residuals: _Residuals, side: Side) -> Iterator[Mistake]:
    rows = residuals.rows[side]
    kind, other = rows[0].kind, residuals.values["b" if side == "a" else "a"]
    ones = kind.encode(np.ones((1, rows[0].k)))
    factors = np.concatenate([row.with_codes(ones).scaled_values() for row in rows])
    codes, lanes = np.concatenate([row.codes for row in rows]).astype(np.int64), np.arange(rows[0].k)
    for period in (1, 2, 32):
        label, change, left = residuals.best(codes * period + lanes % period, factors * other)
        code, lane = divmod(label, period)
        near = kind.table[code] + change
        if left < 0.3 and math.isfinite(near):
            grid = 2.0 ** (math.frexp(near)[1] - 5)
            where = f" where k % {period} = {lane}" * (period > 1)
            for value in dict.fromkeys((_nearest(kind.table, near), round(near / grid) * grid)):
                values = f"as {number_text(value)}, not {number_text(kind.table[code])}"
                summary = f"It reads code 0x{code:02X} of {side} {values}{where}."
                bend = partial(_code_as, code, period, lane, value)
                yield Mistake(cause("code-misread", summary), "elements", bend, (side,))


def _code_as(code: int, period: int, lane: int, value: float, matrix: Matrix, elements: Array) -> Array:
    return np.where((matrix.codes == code) & (np.arange(matrix.k) % period == lane), value, elements)


def _scale_text(value: float) -> str:
    fraction, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if fraction == 0.5 and abs(exponent) > 8 else number_text(value)


def _nearest(table: Array, value: float) -> float:
    choices = np.append(table[np.isfinite(table)], 0.0)
    return float(choices[np.abs(choices - value).argmin()])
