"""The tables, pictures and sentences that show a cast's failing case."""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.causes import OF_VALUES, UNEXPLAINED, Cause
from conformance._core.judgement import Changes, Evidence
from conformance._core.kind import Kind
from conformance._core.numbers import grid_of, quietly, values_of, widen
from conformance._core.results import Cell, NumberLinePicture, Picture, Table
from conformance._core.text import number_text
from conformance._diagnosis.evidence import (
    MAX_TABLE_ROWS,
    code_cell,
    confined,
    map_picture,
    periodic,
    row,
    scale_cell,
    table,
    value_cell,
)
from conformance._stages.cast.trial import Comparison, Trial, quotients

_MOST_TABLES = 2
_FEW_WRONG = 4


@quietly
def describe(
    trial: Trial,
    comparison: Comparison,
    blamed: Array | None,
    others: Sequence[tuple[Trial, Array]],
    locate: bool,
    cause: Cause | None = None,
) -> Evidence:
    """`blamed` marks the wrong values to show, and is None if there was no result. `others` are surveys, so marked.

    Without `locate` nothing is said of rows and scale bytes, which would only tell where the cases put such values.
    """
    wrong = np.zeros(trial.given.shape, bool) if blamed is None else blamed
    blocks = np.argwhere(wrong.any(axis=-1))[:_MOST_TABLES].tolist() or [[0, 0]]
    tables = [_table(trial, comparison, r, b, blamed is not None) for r, b in blocks]
    if not wrong.any():
        return Evidence(tables)
    marked = [(trial, wrong), *others]
    if cause is None or cause.slug == UNEXPLAINED.slug:
        # A code that is right under a scale in one place and wrong in another is not to blame.
        blames_values = trial.narrows or not np.logical_and(*_codes_by_scale(marked)).any()
    else:
        blames_values = cause.slug in OF_VALUES
    pictures: list[Picture] = []
    if blames_values:
        pictures = _number_line(trial, comparison, wrong) if trial.narrows else _code_map(marked)
    if wrong.shape[0] * wrong.shape[1] > 1:
        tile = trial.kind.block_shape if 1 < trial.kind.block_shape[0] < mxref.WHOLE else None
        pictures.append(map_picture("Wrong values", trial.matrix(wrong), tile=tile))
    return Evidence(tables, pictures, _pattern(trial, comparison, wrong, locate, blames_values))


def changes(trial: Trial, comparison: Comparison, blamed: Array) -> Changes:
    """Codes are measured by the values that they stand for."""
    actual, right = widen(trial.actual), widen(comparison.values)
    if trial.narrows:
        actual = trial.returned() * trial.multiplier if trial.floats is None else trial.floats
        right = trial.right_values(comparison)
    return Changes.between(*map(trial.matrix, (actual, right, blamed)))


def _table(trial: Trial, comparison: Comparison, r: int, b: int, returned: bool) -> Table:
    kind, rows = trial.kind, []

    def value(array: Array, lane: int) -> Cell:
        return value_cell(array[r, b].astype(trial.dtype), lane)

    def code(array: Array, lane: int) -> Cell:
        return code_cell(array[r, b, lane], kind.element)

    if kind.has_tensor_scale:
        name = "tensor divisor" if trial.divides else "tensor scale"
        rows.append(row(name, False, value_cell(np.array(trial.factor, np.float32)), None, None))
    if kind.format:
        stored, right = (scale_cell(scales[r, b, 0], kind) for scales in (trial.scales, comparison.scales))
        cells = (None, right, stored if returned else None) if trial.narrows else (stored, None, None)
        rows.append(row("scale", returned and comparison.scales[r, b, 0] != trial.scales[r, b, 0], *cells))
    if trial.zero_points is not None:
        cell = code_cell(trial.zero_points[r, b, 0], kind.element)
        if comparison.zero_points is None:
            rows.append(row("zero point", False, cell, None, None))
        else:
            right = code_cell(comparison.zero_points[r, b, 0], kind.element)
            rows.append(row("zero point", returned and right != cell, None, right, cell if returned else None))
    if trial.narrows and not kind.runs_are_blocks:
        rows.append(row("largest magnitude of the whole block", False, value(trial.amax, 0), None, None))
    source, result = (value, code) if trial.narrows else (code, value)
    expected, actual = comparison.values, trial.actual
    if trial.floats is not None:
        # A fake quantizer's value may be wrong and still be nearest to the right code.
        result, expected, actual = value, trial.right_values(comparison), trial.floats
    # A table has no room for a long block. Its wrong values come first, and then its largest.
    count = min(kind.width, trial.length - b * kind.width)
    is_wrong = comparison.wrong[r, b, :count] & ~comparison.wrong_scales[r, b]
    sizes = np.abs(trial.given[r, b, :count]) if trial.narrows else np.zeros(count)
    ranked = np.lexsort((-np.nan_to_num(sizes, nan=np.inf), ~is_wrong))
    for lane in np.sort(ranked[: MAX_TABLE_ROWS - len(rows)]).tolist():
        differs = not trial.narrows or expected[r, b, lane] != actual[r, b, lane]
        rows.append(
            row(
                f"[{r}, {b * kind.width + lane}]",
                returned and comparison.wrong[r, b, lane] and differs,
                source(trial.given, lane),
                result(expected, lane),
                result(actual, lane) if returned else None,
            )
        )
    down, across = r // kind.block_shape[0], b * kind.width // kind.block_shape[1]
    if kind.height > 1:
        return table(f"Tile ({down}, {across}), at row {r}", rows)
    return table(
        f"Block {across} of row {r}" if kind.format and kind.block_shape[1] < mxref.WHOLE else f"Row {r}", rows
    )


def _number_line(trial: Trial, comparison: Comparison, wrong: Array) -> list[Picture]:
    element = trial.kind.element
    grid, scaled = grid_of(element)[:-1], quotients(trial, comparison.scales)
    inside = wrong & ~comparison.wrong_scales & (np.abs(scaled) > grid[0]) & (np.abs(scaled) < grid[-1])
    if not inside.any():
        return []
    at = tuple(np.argwhere(inside)[0])
    quotient = scaled[at]
    index = np.searchsorted(grid, abs(quotient), side="right")
    below, above = sorted(np.copysign(grid[index - 1 : index + 1], quotient))
    expected, actual = (number_text(values_of(element)[codes[at]]) for codes in (comparison.values, trial.actual))
    return [
        NumberLinePicture(
            title="The scaled input between its two neighbouring codes",
            input=number_text(float(np.float32(quotient))),
            below=number_text(below),
            above=number_text(above),
            position=float((quotient - below) / (above - below)),
            expected=expected,
            actual=actual,
        )
    ]


def _codes_by_scale(marked: Sequence[tuple[Trial, Array]]) -> tuple[Array, Array]:
    """Which codes were right somewhere under each scale byte, and which were wrong."""
    kind = marked[0][0].kind
    shape = (1 << kind.element.bits, 256 if kind.format else 1)
    good, bad = np.zeros(shape, bool), np.zeros(shape, bool)
    for trial, wrong in marked:
        codes, scales, wrong = (
            trial.matrix(trial.given),
            trial.matrix(kind.scale_bytes(trial.scales)),
            trial.matrix(wrong),
        )
        good[codes[~wrong], scales[~wrong]] = True
        bad[codes[wrong], scales[wrong]] = True
    return good, bad


def _code_map(marked: Sequence[tuple[Trial, Array]]) -> list[Picture]:
    kind, (good, bad) = marked[0][0].kind, _codes_by_scale(marked)
    seen = good | bad
    if not kind.format:
        return [map_picture("Wrong codes", bad.reshape(-1, 16), "code / 16", "code % 16", checked=seen.reshape(-1, 16))]
    return [map_picture("Every code with every scale", bad, "code", _scale_byte(kind), checked=seen)]


def _pattern(trial: Trial, comparison: Comparison, blocks: Array, locate: bool, blames_values: bool) -> list[str]:
    kind, wrong = trial.kind, trial.matrix(blocks)
    rows, columns = wrong.shape
    count = int(np.count_nonzero(wrong))
    sentences = [f"{count:,} of {wrong.size:,} values are wrong, in a {rows} × {columns} {trial.dtype.name} case."]
    inputs = trial.given if trial.narrows else values_of(kind.element)[trial.given]
    errors = _kinds_of_error(trial, comparison, blocks) if trial.narrows else []
    if not locate:
        return sentences + errors if count >= _FEW_WRONG else sentences
    if count < _FEW_WRONG:
        return sentences + [_spot(trial, comparison, tuple(at)) for at in np.argwhere(blocks)]
    features = {"row": np.arange(rows)[:, None], "lane": np.arange(columns) % kind.width}
    if kind.format:
        features["block column"] = np.arange(columns) // kind.block_shape[1]
        features[_scale_byte(kind)] = trial.matrix(kind.scale_bytes(comparison.scales))
    else:
        features["column"] = np.arange(columns)
    features["expected code" if trial.narrows else "code"] = trial.matrix(
        comparison.values if trial.narrows else trial.given
    )
    by_value = {name: features.pop(name) for name in list(features) if name.endswith(("byte", "field", "code"))}
    by_lane = confined(wrong, {"lane": features.pop("lane")}) + periodic(
        "lane", np.flatnonzero(blocks.any(axis=(0, 1)))
    )
    # The cases keep like values together, so either the place or the values tell, whichever is the tighter fit.
    box = np.count_nonzero(wrong.any(axis=1)) * np.count_nonzero(wrong.any(axis=0))
    alike = min(np.count_nonzero(np.isin(feature, feature[wrong])) for feature in by_value.values())
    if not blames_values or (2 * box < alike and count > box // 3):
        told = confined(wrong, features) + periodic("row", np.flatnonzero(wrong.any(axis=1)))
    else:
        told = confined(wrong, by_value)
    # Within some lanes, the values may matter as well as the place.
    by_input = _kinds_of_input(inputs, blocks) if blames_values or by_lane else []
    return sentences + told + by_lane + by_input + errors


def _scale_byte(kind: Kind) -> str:
    return "scale exponent field" if kind.has_wide_scales else "scale byte"


def _spot(trial: Trial, comparison: Comparison, at: tuple[int, ...]) -> str:
    code = f"expected code {comparison.values[at]:#04x}" if trial.narrows else f"code {trial.given[at]:#04x}"
    scale = f" under scale byte {comparison.scales[at[:2]][0]}" if trial.kind.format else ""
    if trial.kind.has_wide_scales:
        scale = f" under the scale {scale_cell(comparison.scales[at[:2]][0], trial.kind).value}"
    return f"Row {at[0]}, block {at[1]}, lane {at[2]}: {code}{scale}."


def _kinds_of_input(inputs: Array, wrong: Array) -> list[str]:
    kinds = {
        "negative inputs": inputs < 0,
        "positive inputs": inputs > 0,
        "zeros": inputs == 0,
        "blocks that hold NaN": np.isnan(inputs).any(axis=-1, keepdims=True),
        "blocks that hold Inf": np.isinf(inputs).any(axis=-1, keepdims=True),
    }
    return [f"Only {name}." for name, mask in kinds.items() if not (wrong & ~mask).any() and mask.mean() < 0.7]


def _kinds_of_error(trial: Trial, comparison: Comparison, wrong: Array) -> list[str]:
    scales = wrong.any(axis=-1, keepdims=True) & comparison.wrong_scales
    if scales.any() and (trial.kind.has_wide_scales or trial.kind.has_zero_point):
        count = np.count_nonzero(trial.kind.per_block(scales[..., 0], np.maximum))
        return [f"The scale{' or zero point' if trial.kind.has_zero_point else ''} is wrong in {count:,} blocks."]
    if scales.any():
        steps = np.unique(trial.scales[scales].astype(np.int64) - comparison.scales[scales])
        by = f", by {' or '.join(f'{step:+}' for step in steps)}" if len(steps) <= 3 else ""
        count = np.count_nonzero(trial.kind.per_block(scales[..., 0], np.maximum))
        return [f"{count:,} scale byte{' is' if count == 1 else 's are'} wrong{by}."]
    sentences = ["The scales are right."] if trial.kind.scaled and trial.floats is None else []
    grid = grid_of(trial.kind.element)
    if np.isin(np.abs(quotients(trial, comparison.scales)[wrong]), (grid[1:] + grid[:-1]) / 2).all():
        sentences.append("Only exact ties.")
    if (np.abs(trial.actual[wrong].astype(np.int64) - comparison.values[wrong]) == 1).all():
        sentences.append("Each wrong code is next to the right one.")
    return sentences
