"""A finding's table of values, made short enough to read: repeats folded, wrong rows first in line."""

import re
from dataclasses import dataclass
from itertools import groupby

from conformance._core.results import Cell, Row, Table


@dataclass(frozen=True)
class Line:
    """A row, standing also for the `repeats` equal rows after it. An `extra` one is shown only on request."""

    row: Row
    repeats: int
    last_label: str
    extra: bool

    @property
    def label(self) -> str:
        return f"{self.row.label} … {self.last_label}" if self.repeats else self.row.label


def lines(table: Table, most: int) -> list[Line]:
    """Every row, folded, with all but the `most` telling ones marked as extra."""
    runs: list[list[Row]] = []
    for _, equal in groupby(table.rows, key=lambda row: (row.wrong, row.cells, _is_element(row) or row.label)):
        run = list(equal)
        runs += [run] if len(run) > 2 else [[row] for row in run]
    ranked = sorted(range(len(runs)), key=lambda i: _rank(runs[i][0]))
    kept = set(ranked[:most])
    first_wrong = next((i for i, run in enumerate(runs) if run[0].wrong), None)
    if first_wrong is not None:
        kept.add(first_wrong)
    return [Line(run[0], len(run) - 1, run[-1].label, i not in kept) for i, run in enumerate(runs)]


def _rank(row: Row) -> int:
    """Scales explain the elements, so a right scale counts as much as a wrong element."""
    if _is_element(row):
        return 1 if row.wrong else 2
    return 0 if row.wrong else 1


def _is_element(row: Row) -> bool:
    return row.label.startswith("[")


def cells(table: Table, row: Row) -> list[tuple[str, Cell | None]]:
    """One cell for each column, even if the row is short."""
    return [(column, row.cells[i] if i < len(row.cells) else None) for i, column in enumerate(table.columns)]


def fields(cell: Cell) -> list[tuple[str, int, int]]:
    """Where the sign (s), exponent (e) and mantissa (m) bits start and stop; one plain field (p) for an integer."""
    if not cell.fields or len(cell.fields) != 3 or sum(cell.fields) != len(cell.bits):
        return [("p", 0, len(cell.bits))] if cell.bits else []
    sign, exponent, _ = cell.fields
    edges = (0, sign, sign + exponent, len(cell.bits))
    return [(name, edges[i], edges[i + 1]) for i, name in enumerate("sem") if edges[i] < edges[i + 1]]


def has_fields(table: Table) -> bool:
    return any(cell and cell.fields for row in table.rows for cell in row.cells)


def kind(cell: Cell) -> str:
    """People speak of e8m0 scales by their byte."""
    return f"byte {int(cell.bits, 2)}" if cell.type == "e8m0" and re.fullmatch("[01]{8}", cell.bits) else cell.type


def plain(cell: Cell | None) -> str:
    """A cell without colour: "0.5 (0 00 1)"."""
    if cell is None:
        return ""
    bits = " ".join(cell.bits[start:stop] for _, start, stop in fields(cell))
    return f"{cell.value} ({bits})" if bits else cell.value


def text_table(table: Table, most: int) -> str:
    """The table in aligned columns, for views that have only a fixed-width font."""
    folded = lines(table, most)
    grid = [["", *table.columns, ""]] + [
        [line.label, *(plain(cell) for _, cell in cells(table, line.row)), "<- wrong" if line.row.wrong else ""]
        for line in folded
        if not line.extra
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    text = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
    if hidden := sum(line.repeats + 1 for line in folded if line.extra):
        text.append(f"and {hidden} more")
    return "\n".join(text)
