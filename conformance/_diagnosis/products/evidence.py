"""What a report shows of a GEMM case: the wrong outputs, the terms of one of them, a map and a pattern."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance._core.case import Array
from conformance._core.causes import OF_VALUES, Cause
from conformance._core.judgement import Evidence, Expected
from conformance._core.numbers import quietly
from conformance._core.results import Cell, Table
from conformance._core.tensor import Tensor
from conformance._core.text import first_few, number_text, numbered
from conformance._diagnosis import evidence as show
from conformance._stages.matmul.model import BOUNDED, EXACT, MODELLED, UNCHECKED, Judged, Lawful
from conformance._stages.matmul.problem import LEAST_TILE, SIDES, Window

JUDGES = {EXACT: "exact", MODELLED: "model", BOUNDED: "bound"}
_SHOWN_OUTPUTS = 8
_SHOWN_TERMS = 32


def expected_of(lawful: Lawful, dtype: np.dtype[Any]) -> Expected:
    checked = lawful.judge != UNCHECKED
    with np.errstate(all="ignore"):
        reach = np.fmax(lawful.high - lawful.expected, lawful.expected - lawful.low)
        values = np.where(checked, lawful.expected, 0).astype(dtype)
    return Expected(values, checked, np.where(checked & (lawful.low != lawful.high) & ~np.isnan(reach), reach, 0.0))


@quietly
def evidence_of(judged: Judged, cause: Cause | None) -> Evidence:
    expected = [expected_of(judged.lawful, judged.rules.dtype)]
    if not judged.wrong.any():
        return Evidence(expected=expected)
    places = np.argwhere(judged.wrong)
    picture = show.map_picture("Wrong outputs", judged.wrong, checked=judged.checked, tile=_tile(judged.wrong))
    tables = [_outputs_table(judged, places[:_SHOWN_OUTPUTS]), _terms_table(judged, places[0])]
    return Evidence(tables, [picture] if judged.wrong.size > 1 else [], list(_pattern(judged, cause)), expected)


def _outputs_table(judged: Judged, places: Array) -> Table:
    def cell(values: Array, place: Array) -> Cell:
        return show.value_cell(np.asarray(values[*place]).astype(judged.rules.dtype))

    lawful, rows = judged.lawful, []
    bounded = bool((lawful.judge[*places.T] == BOUNDED).any())
    for place in places:
        shown = (lawful.expected, judged.actual, *((lawful.low, lawful.high) if bounded else ()))
        label = f"({place[0]}, {place[1]}), {JUDGES[lawful.judge[*place]]}"
        rows.append(show.row(label, True, *(cell(values, place) for values in shown)))
    columns = ("expected", "actual", *(("least allowed", "most allowed") if bounded else ()))
    return show.table("Wrong outputs, and the judge of each", rows, columns)


def _terms_table(judged: Judged, place: Array) -> Table:
    _, a, b = judged.problem.first_part(Window(place[:1], place[1:]))
    with np.errstate(invalid="ignore"):
        live = np.flatnonzero(a.values()[0] * b.values()[0] != 0)
    ks = live if live.size else np.flatnonzero(a.codes[0] | b.codes[0].astype(np.uint16))
    rows = [show.row(f"k = {k}", False, *_cells(a, k), *_cells(b, k)) for k in ks[:_SHOWN_TERMS]]
    columns = [
        name
        for side, x in zip(SIDES, (a, b), strict=True)
        for name in (side, f"{side} scale", f"{side} zero point")[: len(x.kind.part_dtypes)]
    ]
    scales = [
        f"{side}_tensor_scale {number_text(float(x.tensor_scale))}"
        for side, x in zip(SIDES, (a, b), strict=True)
        if x.tensor_scale is not None
    ]
    terms = "first terms" if len(ks) > _SHOWN_TERMS else "terms"
    title = f"The {terms} of output ({place[0]}, {place[1]}) that are not zero"
    return show.table(", ".join([title, *scales]), rows, columns)


def _cells(row: Tensor, k: int) -> list[Cell]:
    kind = row.kind
    if kind.format is None:
        return [show.value_cell(row.array, (0, k))]
    cells = [
        show.code_cell(row.codes[0, k], kind.element),
        show.scale_cell(row.per_run(row.scales)[0, k // kind.width], kind),
    ]
    if row.zero_points is not None:
        cells.append(show.code_cell(row.per_run(row.zero_points)[0, k // kind.width], kind.element))
    return cells


def _tile(wrong: Array) -> tuple[int, int]:
    """The largest aligned tile on whose edges the wrong region begins and ends, or else the least."""
    sizes = []
    for hit in (wrong.any(axis=1), wrong.any(axis=0)):
        edges = np.flatnonzero(np.diff(hit)) + 1
        common = int(np.gcd.reduce(edges)) if edges.size else 0
        sizes.append(common & -common)
    known = [size for size in sizes if size]
    return (sizes[0] or known[0], sizes[1] or known[0]) if known and min(known) >= 8 else (LEAST_TILE, LEAST_TILE)


def _pattern(judged: Judged, cause: Cause | None) -> Iterator[str]:
    problem, wrong = judged.problem, judged.wrong
    m, n, k = problem.shape
    yield f"{wrong.sum():,} of {judged.checked.sum():,} judged outputs are wrong at M = {m}, N = {n}, K = {k}."
    if cause is not None and cause.slug in OF_VALUES:
        # Where such a fault shows is an accident of the data.
        return
    features = {"row": np.arange(m)[:, None], "column": np.arange(n)}
    if len(problem.group_sizes) > 1:
        features["group"] = problem.group_of_row[:, None]
        yield f"The {len(problem.group_sizes)} groups have {first_few(list(map(str, problem.group_sizes)), 16)} rows."
    yield from show.confined(wrong, features)
    yield from show.periodic("row", np.flatnonzero(wrong.any(axis=1)))
    yield from show.periodic("column", np.flatnonzero(wrong.any(axis=0)))
    yield from _sizes_of_errors(judged)
    yield from _common_bytes(judged)


def _sizes_of_errors(judged: Judged) -> Iterator[str]:
    actual, expected = judged.actual[judged.wrong], judged.lawful.expected[judged.wrong]
    for words, holds in (("zero", actual == 0), ("NaN", np.isnan(actual)), ("infinite", np.isinf(actual))):
        if holds.all():
            yield f"Every wrong output is {words}."
            return
    if not np.isfinite(expected).any():
        yield "Every wrong output should be NaN or infinite."
    elif np.isfinite(expected).all() and np.isfinite(actual).all() and expected.all():
        yield f"The largest relative error is {np.abs(actual / expected - 1).max():.2g}."
        for words, holds in (
            ("should be negative", expected < 0),
            ("should be positive", expected > 0),
            ("is too small in magnitude", np.abs(actual) < np.abs(expected)),
            ("is too large in magnitude", np.abs(actual) > np.abs(expected)),
        ):
            if len(actual) >= 12 and holds.all():
                yield f"Every wrong output {words}."
    if (judged.lawful.judge[judged.wrong] == MODELLED).all():
        yield f"They were held to all bits of {judged.rules.model}."


def _common_bytes(judged: Judged) -> Iterator[str]:
    """Scale bytes of which every wrong row has one, and no right row has any."""
    for side in SIDES if judged.problem.shape.k else ():
        if not (kind := judged.problem.side(side).kind).scaled or kind.has_wide_scales:
            continue
        wrong, right = judged.scale_bytes_by_row(side, judged.wrong)
        only = np.flatnonzero(wrong.any(axis=0) & ~right.any(axis=0))
        if len(right) >= 8 and wrong[:, only].any(axis=1).all() and len(text := numbered("scale byte", only)) < 52:
            yield f"Only rows of {side} with {text}."
