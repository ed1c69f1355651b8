"""Aligned text that is never wrapped or cut, so that a line can be searched and copied."""

from collections.abc import Sequence

from conformance._io import printable

# One very long cell must not push every other line's columns out as far.
_WIDEST = 80


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
