"""Says which output of a formula is wrong, where and by how much, and what a script should expect."""

from collections.abc import Mapping, Sequence

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.judgement import Evidence, Expected
from conformance._core.numbers import FLOATS, quietly, widen
from conformance._core.parameter import Parameter
from conformance._core.results import Cell, Picture, Table
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._core.text import number_text
from conformance._diagnosis.evidence import confined, map_picture, periodic, row, table, value_cell
from conformance._diagnosis.formulas.outputs import Examined, Held, as_cast
from conformance._diagnosis.judge import Diagnosis
from conformance._intervals import Bounds

_MOST_ROWS = 16


@quietly
def describe(signature: Signature, examined: Examined, of_casts: Sequence[Evidence | None]) -> Evidence:
    """`of_casts` has, for each output, what the diagnosis of its cast shows."""
    tables: list[Table] = []
    pictures: list[Picture] = []
    pattern: list[str] = []
    for held, of_cast in zip(examined.held, of_casts, strict=True):
        name = held.parameter.name
        if not held.wrong:
            pattern.append(f"Output {name} is right.")
            continue
        wrong, shape = held.wrong_places(), held.bounds.low.shape
        actual = held.values()
        tables += [_table(signature, examined.case, held, wrong, actual), *(of_cast.tables[:1] if of_cast else ())]
        pattern.append(_how_much(held, wrong, actual))
        if of_cast and of_cast.pattern:
            pictures += of_cast.pictures
            pattern += of_cast.pattern[1:]
            continue
        pattern += _where(held.parameter, wrong)
        if wrong.size > 1:
            labels = (" and ".join((held.parameter.dims or ())[:-1]) or "row", (held.parameter.dims or ())[-1])
            pictures.append(map_picture(f"Wrong values of {name}", wrong.reshape(-1, shape[-1]), *labels))
    return Evidence(tables, pictures, sorted(pattern, key=lambda sentence: sentence.endswith(" is right.")))


def _how_much(held: Held, wrong: Array, actual: Array) -> str:
    right = held.bounds.middle
    error = np.where(wrong, np.nan_to_num(np.abs(actual - right), nan=np.inf), -1.0)
    at = np.unravel_index(error.argmax(), error.shape)
    share = error[at] / abs(right[at])
    off = f", off by {number_text(float(f'{100 * share:.3g}'))}%" if np.isfinite(share) else ""
    verb = "decodes to" if held.call else "is"
    return (
        f"Output {held.parameter.name}: {np.count_nonzero(wrong):,} of {wrong.size:,} values are wrong. The worst, at "
        f"{list(map(int, at))}, {verb} {_short(actual[at])} where the reference gives {_short(right[at])}{off}."
    )


def _short(value: float) -> str:
    return number_text(float(f"{value:.7g}"))


def _where(parameter: Parameter, wrong: Array) -> list[str]:
    sentences = []
    for axis, name in enumerate(parameter.dims or ()):
        positions = np.arange(wrong.shape[axis]).reshape(-1, *[1] * (wrong.ndim - axis - 1))
        label = "row" if name == "rows" else f"{name} position"
        hit = np.unique(np.nonzero(wrong)[axis])
        if np.count_nonzero(wrong) >= 4:
            sentences += confined(wrong, {label: positions}) or periodic(label, hit)
    return sentences


def _table(signature: Signature, case: Case, held: Held, wrong: Array, actual: Array) -> Table:
    """The wrong values, each beside the inputs that lie at its own place."""
    dims = held.parameter.dims or ()
    beside = [each for each in signature.inputs if set(each.dims or ()) <= set(dims) and each.kind is None]
    rows = []
    # A wrong scale makes its whole block wrong, even the zeros, which show nothing.
    is_telling = wrong & (actual != held.bounds.middle)
    for at in np.argwhere(is_telling if is_telling.any() else wrong)[:_MOST_ROWS]:
        place = dict(zip(dims, at, strict=True))
        inputs = [value_cell(case.arrays[each.key], tuple(place[name] for name in each.dims or ())) for each in beside]
        ends = (np.asarray(values[tuple(at)], np.float32) for values in (held.bounds.low, held.bounds.high, actual))
        cells = (Cell(cell.value) for cell in (*inputs, *map(value_cell, ends)))
        rows.append(row(str(at.tolist()), True, *cells))
    columns = (*(each.name for each in beside), "lawful from", "to", "actual, decoded" if held.call else "actual")
    return table(f"Wrong values of {held.parameter.name}", rows, columns)


@quietly
def expected_of(
    signature: Signature,
    case: Case,
    bounds: Sequence[Bounds],
    results: Sequence[Tensor] | None,
    casts: Mapping[str, Diagnosis],
) -> list[Expected | None]:
    expected: list[Expected | None] = []
    for index, (parameter, lawful) in enumerate(zip(signature.outputs, bounds, strict=True)):
        if parameter.kind is None:
            names = [name for name in (signature.dtype(case), *parameter.dtypes) if name in parameter.dtypes]
            lawful = lawful.rounded(results[index].kind.dtype if results else FLOATS[str(names[0])])
            tolerance = np.nan_to_num(lawful.high - lawful.low, posinf=0.0) / 2
            expected.append(Expected(lawful.middle, ~lawful.is_free, tolerance))
            continue
        # The cast's results for the least magnitudes and for the greatest. What they share is forced.
        is_negative = np.abs(lawful.low) > np.abs(lawful.high)
        ends = np.where(is_negative, lawful.high, lawful.low), np.where(is_negative, lawful.low, lawful.high)
        ends = np.where(lawful.is_free, 0.0, ends[0]), np.where(lawful.is_free, 2.0**100, ends[1])
        plain = (as_cast(parameter, Bounds(end, end), case, ())[0] for end in ends)
        least, most = (casts[parameter.name].evidence(each, None, None, None).expected for each in plain)
        expected += map(_shared, least, most)
    return expected


def _shared(first: Expected | None, second: Expected | None) -> Expected | None:
    if first is None or second is None:
        return None
    checked = np.broadcast_to(True, first.values.shape)
    for each in (first, second):
        checked = checked if each.checked is None else checked & each.checked
    if first.values.itemsize == 1:
        return Expected(first.values, checked & (first.values == second.values))
    a, b = widen(first.values), widen(second.values)
    slack = 0.0 if first.tolerance is None else first.tolerance
    return Expected((a + b) / 2, checked, np.nan_to_num(np.abs(a - b) / 2) + slack)
