"""Bugs whose details are read off a wrong result: which outputs, which terms, which code, which scale byte."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._core.bug import Bend, Bug, Steps, bending
from conformance._core.case import Array
from conformance._core.numbers import in_blocks
from conformance._core.tensor import Tensor
from conformance._core.text import numbered, runs_text
from conformance._diagnosis.products.identification import fraction_bits
from conformance._stages.dequantize.bugs import code_misread, scale_misread, scale_text
from conformance._stages.matmul.bugs_of_indexing import weighted_terms
from conformance._stages.matmul.bugs_of_sums import short_sums
from conformance._stages.matmul.model import Judged
from conformance._stages.matmul.operands import in_operands
from conformance._stages.matmul.problem import SIDES, Problem, Side, Window

_OUTPUTS = 24
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)


def by_position(judged: Judged, wrong: Array) -> Iterator[Bug]:
    """Guesses for a fault that does not depend on the values."""
    actual, expected = judged.actual[wrong], judged.lawful.expected[wrong]
    for slug, word, factor in (("zeroed", "zero", 0.0), ("sign-flipped", "negated", -1.0)):
        if np.array_equal(actual, factor * expected):
            # An output that should be zero is right either way, and must not leave a hole in the region.
            fits = (judged.actual == factor * judged.lawful.expected) | ~judged.checked
            columns = np.flatnonzero(fits[wrong.any(axis=1)].all(axis=0))
            rows = np.flatnonzero(fits[:, columns].all(axis=1))
            if np.count_nonzero(wrong) < _OUTPUTS:
                rows, columns = (np.flatnonzero(wrong.any(axis=axis)) for axis in (1, 0))
            if rows.size and columns.size:
                where = f"{_span('row', rows, wrong.shape[0])}, {_span('column', columns, wrong.shape[1])}"
                summary = "Outputs are {}: {} of a {} × {} result.".format(word, where, *wrong.shape)
                yield _of_one_case(slug, summary, placement=partial(_region, rows, columns, factor))
    for side in SIDES:
        yield from _other_lines(judged, wrong, side)
    if len(judged.problem.group_sizes) > 1:
        yield from _other_weights(judged, wrong)
    with np.errstate(all="ignore"):
        ratio = float(np.median(actual / expected))
    if math.isfinite(ratio) and ratio > 0 and (shift := round(math.log2(ratio))) and abs(shift) < 200:
        summary = f"Every result is 2^{shift} times the right one, as from a wrong exponent bias."
        yield bending("scale-bias", summary, placement=lambda factors, _: factors * 2.0**shift)
    yield from _terms(_Residuals(judged, wrong))


def by_value(judged: Judged, wrong: Array) -> Iterator[Bug]:
    """Guesses for a fault in one code, in some scale bytes, or in the width of the sum."""
    if (bits := fraction_bits(judged.actual)) < 23:
        yield from short_sums(bits)
    residuals = _Residuals(judged, wrong)
    for side in SIDES:
        own = residuals.rows[side]
        if own and own[0].kind.scaled and not own[0].kind.has_wide_scales:
            yield from _scale_byte(residuals, side)
            yield from _scale_range(judged, wrong, side, residuals)
        if own and own[0].kind.element.bits <= 8:
            yield from _code(residuals, side)


def _span(name: str, indices: Array, size: int) -> str:
    if len(indices) == size:
        return f"every {name}"
    text = numbered(name, indices)
    return text if len(text) < 48 else f"{len(indices)} {name}s from {indices[0]} on"


def _of_one_case(slug: str, summary: str, **bends: Bend) -> Bug:
    return replace(bending(slug, summary, **bends), one_case=True)


def _region(rows: Array, columns: Array, factor: float, factors: Array, steps: Steps) -> Array:
    seen_rows, seen_columns = steps["window"]
    return factors * np.where(np.isin(seen_rows, rows)[:, None] & np.isin(seen_columns, columns), factor, 1.0)


def _other_lines(judged: Judged, wrong: Array, side: Side) -> Iterator[Bug]:
    """Each wrong row, or each wrong column, holds what belongs in another."""
    name = "row" if side == "a" else "column"
    arrays = judged.actual, judged.lawful.low, judged.lawful.high, wrong
    actual, low, high, wrong = arrays if side == "a" else (array.T for array in arrays)
    lines, source = np.flatnonzero(wrong.any(axis=1)), np.arange(len(actual))
    for line in lines:
        fits = np.arange(len(actual))
        # A few outputs rule out nearly every line, at little cost.
        for part in (slice(8), slice(None)):
            fits = fits[
                ((low[fits, part] <= actual[line, part]) & (actual[line, part] <= high[fits, part])).all(axis=1)
            ]
        if not fits.size:
            return
        source[line] = fits[-1]

    def apply(other: Problem, _: Steps) -> Problem:
        return (
            other.with_side(side, other.side(side).by_row().rows(source))
            if other.shape == judged.problem.shape
            else other
        )

    more = f", and {len(lines) - 1} more are misplaced" if len(lines) > 1 else ""
    summary = f"{name.title()} {lines[0]} of {len(actual)} holds the results of {name} {source[lines[0]]}{more}."
    yield _of_one_case("outputs-misplaced", summary, problem=apply)


def _other_weights(judged: Judged, wrong: Array) -> Iterator[Bug]:
    """For each wrong group, the weight that comes closest to one of its rows."""
    problem = judged.problem
    sizes, used = problem.group_sizes, np.arange(len(problem.group_sizes))
    rows = np.flatnonzero(wrong.any(axis=1))
    groups, first = np.unique(problem.group_of_row[rows], return_index=True)
    with np.errstate(all="ignore"):
        products = (
            problem.b.rows(np.arange(min(8, problem.shape.n))).values()
            @ problem.a.by_row().rows(rows[first]).values().T
        )
        used[groups] = np.abs(products - judged.actual[rows[first], :8].T).sum(axis=1).argmin(axis=0)
    group = int(groups[0])
    summary = f"Group {group} uses weight {used[group]}"

    def apply(other: Problem, _: Steps) -> Problem:
        return replace(other, b=other.b.group(used)) if len(other.group_sizes) == len(used) else other

    low, high = sorted((group, int(used[group])))
    between = sizes[low : high + 1]
    if not between.all() and np.count_nonzero(between) <= 2:
        yield _of_one_case("empty-group-shifts", f"{summary}, across empty groups.", problem=apply)
    yield _of_one_case("group-weight-wrong", f"{summary}.", problem=apply)
    if problem.b.kind.scaled:
        yield _other_scales(judged, groups, rows[first])


def _other_scales(judged: Judged, groups: Array, rows: Array) -> Bug:
    """For each wrong group, the weight whose scales bring its own elements closest to one of its rows."""
    problem = judged.problem
    used, b = np.arange(len(problem.group_sizes)), problem.b.rows(np.arange(min(8, problem.shape.n)))
    factors, a = b.factors(), problem.a.by_row().rows(rows).values()
    for group, row, values in zip(groups, rows, a, strict=True):
        own = b.group(group)
        sums = in_blocks(own.elements() * values * (own.tensor_scale or 1), b.kind.width).sum(axis=-1)
        used[group] = np.abs((factors * sums).sum(axis=-1) - judged.actual[row, :8]).sum(axis=1).argmin()

    def apply(other: Problem, _: Steps) -> Problem:
        return replace(other, b=other.b.with_scales(other.b.scales[used])) if len(other.b.codes) == len(used) else other

    summary = f"Group {groups[0]} uses the block scales of weight {used[groups[0]]}."
    return _of_one_case("group-scales-shared", summary, problem=apply)


class _Residuals:
    """For a few wrong, finite outputs: their rows of a and b, their products, and by how much they are off."""

    def __init__(self, judged: Judged, wrong: Array) -> None:
        problem, expected = judged.problem, judged.lawful.expected
        places = np.argwhere(wrong & np.isfinite(judged.actual) & np.isfinite(expected) & (problem.shape.k > 0))
        places = places[np.random.default_rng(0).permutation(len(places))[:_OUTPUTS]]
        pairs = [problem.first_part(Window(place[:1], place[1:]))[1:] for place in places]
        self.rows: dict[Side, list[Tensor]] = {
            "a": [a.untiled() for a, _ in pairs],
            "b": [b.untiled() for _, b in pairs],
        }
        self.values = {side: np.array([row.values()[0] for row in rows]) for side, rows in self.rows.items()}
        self.products = self.values["a"] * self.values["b"]
        self.actual = judged.actual[*places.T]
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


def _terms(residuals: _Residuals) -> Iterator[Bug]:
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


def _scale_byte(residuals: _Residuals, side: Side) -> Iterator[Bug]:
    kind, k = residuals.rows[side][0].kind, residuals.products.shape[1]
    labels = np.concatenate([kind.per_element(row.scales, k) for row in residuals.rows[side]])
    byte, factor, left = residuals.best(labels, residuals.products)
    if left < 0.3:
        value = _nearest(kind.scale_table, kind.scale_table[byte] * (1 + factor) * (abs(1 + factor) > 2**-7))
        yield in_operands({side: scale_misread(kind, byte, value)})


def _scale_range(judged: Judged, wrong: Array, side: Side, residuals: _Residuals) -> Iterator[Bug]:
    """Bytes beyond some limit are clamped to it, or read as zero or Inf."""
    _, right = judged.scale_bytes_by_row(side, wrong)
    kind = judged.problem.side(side).kind
    fine = np.flatnonzero(right[:, : kind.nan_scale].any(axis=0))
    limits = [(False, int(fine[0])), (True, int(fine[-1]))] if fine.size else []
    # An output with one product says outright what its scale was taken for.
    for row, products, actual in zip(residuals.rows[side], residuals.products, residuals.actual, strict=True):
        if np.count_nonzero(products) == 1 and len(limits) < 8:
            ratio = actual / products.sum()
            taken_for = row.factors()[0, np.flatnonzero(products)[0] // kind.width] * ratio
            limits += [(ratio < 1, int(byte)) for byte in np.flatnonzero(kind.scale_table == taken_for)[:1]]
    for above, byte in dict.fromkeys(limits):
        for value in (kind.scale_table[byte], np.inf if above else 0.0):
            summary = f"Every scale byte {'above' if above else 'below'} {byte} is read as {scale_text(value)}."
            bend = partial(_beyond, np.greater if above else np.less, kind.scale_table[byte], value)
            yield in_operands({side: bending("scale-clamped", summary, factor=bend)})


def _beyond(compare: np.ufunc, limit: float, value: float, factors: Array, _: Steps) -> Array:
    return np.where(compare(factors, limit), value, factors)


def _code(residuals: _Residuals, side: Side) -> Iterator[Bug]:
    rows = residuals.rows[side]
    kind, other = rows[0].kind, residuals.values["b" if side == "a" else "a"]
    factors = np.concatenate([kind.per_element(row.factors() * (row.tensor_scale or 1), row.k) for row in rows])
    codes, lanes = np.concatenate([row.codes for row in rows]).astype(np.int64), np.arange(rows[0].k)
    for period in (1, 2, 32):
        label, change, left = residuals.best(codes * period + lanes % period, factors * other)
        code, lane = divmod(label, period)
        near = kind.table[code] + change
        if left < 0.3 and math.isfinite(near):
            grid = 2.0 ** (math.frexp(near)[1] - 5)
            for value in dict.fromkeys((_nearest(kind.table, near), round(near / grid) * grid)):
                bug = code_misread(kind, code, value)
                yield in_operands({side: _in_lanes(bug, period, lane) if period > 1 else bug})


def _in_lanes(bug: Bug, period: int, lane: int) -> Bug:
    def bend(elements: Array, steps: Steps) -> Array:
        k = np.arange(elements[0].size).reshape(elements.shape[1:])
        return np.where(k % period == lane, bug.bends["element"](elements, steps), elements)

    summary = f"{bug.cause.summary.removesuffix('.')} where k % {period} = {lane}."
    return bending(bug.cause.slug, summary, element=bend)


def _nearest(table: Array, value: float) -> float:
    choices = np.append(table[np.isfinite(table)], 0.0)
    return float(choices[np.abs(choices - value).argmin()])
