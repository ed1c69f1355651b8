"""A finding's tables and pictures, and sentences on where wrong values lie."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.results import Cell, MapPicture, Row, Table
from conformance._core.text import number_text, runs_text

MAX_TABLE_ROWS = 64
_MAX_MAP_CELLS = 256
_MAX_SPANS = 4096


def value_cell(array: Array, index: Any = ()) -> Cell:
    """One element of a floating-point or integer array."""
    element = np.asarray(array[index])
    width = 8 * element.dtype.itemsize
    fields = None
    if element.dtype.kind not in "iu":
        limits = ml_dtypes.finfo(element.dtype)
        fields = [width - limits.nexp - limits.nmant, limits.nexp, limits.nmant]
    with np.errstate(invalid="ignore"):
        text = number_text(float(element))
    return Cell(text, element.dtype.name, f"{int(bits_of(element)):0{width}b}", fields)


def code_cell(code: int, element: str | mxref.Element) -> Cell:
    """One code of an element. A byte with bits beyond the element's is shown as a plain byte."""
    kind, code = mxref.get_element(element), int(code)
    if code >> kind.bits:
        return value_cell(np.array(code, np.uint8))
    value = float(mxref.decode(np.array([code], np.uint8), kind)[0])
    text = number_text(value) if kind.has_zero or math.isnan(value) else f"2^{code - kind.bias}"
    fields = None if kind.is_integer else [int(kind.signed), kind.exponent_bits, kind.mantissa_bits]
    return Cell(text, kind.name, f"{code:0{kind.bits}b}", fields)


def scale_cell(code: int, kind: Kind) -> Cell:
    if kind.has_wide_scales:
        return value_cell(np.array(code, kind.scale_code_dtype).view(kind.scale_dtype))
    return code_cell(code, kind.scale)


def row(label: str, wrong: object, *cells: Cell | None) -> Row:
    return Row(label, bool(wrong), list(cells))


def table(title: str, rows: Sequence[Row], columns: Sequence[str] = ("input", "expected", "actual")) -> Table:
    return Table(title, list(columns), list(rows[:MAX_TABLE_ROWS]))


def map_picture(
    title: str,
    wrong: Array,
    row_label: str = "row",
    column_label: str = "column",
    *,
    checked: Array | None = None,
    tile: tuple[int, int] | None = None,
) -> MapPicture:
    """A matrix of wrong values, each cell of the picture standing for as many of them as it must."""
    rows, columns = wrong.shape
    height, width = (1 << (max(-(-size // _MAX_MAP_CELLS), 1) - 1).bit_length() for size in wrong.shape)

    def per_cell(mask: Array) -> Array:
        padded = np.pad(mask, ((0, -rows % height), (0, -columns % width)))
        return np.asarray(padded.reshape(-1, height, padded.shape[1] // width, width).sum((1, 3)))

    bad, seen = per_cell(wrong), per_cell(np.ones_like(wrong) if checked is None else checked)
    marks = np.select([seen == 0, bad == 0, bad < seen], [" ", ".", "x"], "X")
    cells = ["".join(line) for line in marks]
    picture = MapPicture(title, row_label, column_label, rows, columns, [height, width], cells)
    picture.tile = list(tile) if tile else None
    picture.wrong_rows = _spans(wrong.any(axis=1)) if height > 1 else []
    picture.wrong_columns = _spans(wrong.any(axis=0)) if width > 1 else []
    return picture


def _spans(hit: Array | np.bool) -> list[list[int]]:
    spans = np.flatnonzero(np.diff(hit, prepend=False, append=False)).reshape(-1, 2) - (0, 1)
    return list(spans.tolist()) if len(spans) <= _MAX_SPANS else []


def confined(wrong: Array, features: Mapping[str, Array]) -> list[str]:
    """A sentence for each feature, such as the lane, of which only a few values go wrong.

    A feature is a non-negative integer for every position; it broadcasts against `wrong`.
    """
    sentences = []
    for name, feature in features.items():
        spread = np.broadcast_to(feature, wrong.shape)
        present, hit = np.bincount(spread.ravel()), np.unique(spread[wrong])
        few_runs = np.count_nonzero(np.diff(hit) != 1) < 4
        if hit.size and few_runs and present[hit].sum() <= 0.6 * wrong.size:
            sentences.append(f"Only {name}{'s' if hit.size > 1 else ''} {runs_text(hit)}.")
    return sentences


def periodic(name: str, indices: Array) -> list[str]:
    """A sentence if the distinct `indices` all leave one remainder."""
    period = int(np.gcd.reduce(np.diff(indices))) if len(indices) >= 4 else 1
    return [f"Only {name}s that leave {indices[0] % period} when divided by {period}."] if period > 1 else []
