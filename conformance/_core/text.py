"""Numbers, users' text and tables as plain text."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

# One very long cell must not push every other line's columns out as far.
_WIDEST = 80


def printable(text: object) -> str:
    """One line of text that cannot move the cursor or change a terminal's colours."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def number_text(value: float) -> str:
    """The shortest text that identifies a float32, or a float64 if it is none."""
    value = float(value)
    if not math.isfinite(value):
        return {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}[str(value)]
    with np.errstate(over="ignore"):
        single = np.float32(value)
    exact = repr(value)
    return (str(single) if float(single) == value and len(exact) > 12 else exact).removesuffix(".0")


def runs_text(values: Iterable[int]) -> str:
    """Sorted integers as runs, such as "0 to 3, 7"."""
    ordered = np.asarray(list(values))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def numbered(noun: str, values: Collection[int]) -> str:
    """Such as "lane 3" or "lanes 0 to 3"."""
    return f"{noun if len(values) == 1 else noun + 's'} {runs_text(values)}"


def first_few(items: Sequence[str], most: int = 4) -> str:
    return ", ".join([*items[:most], "and so on"] if len(items) > most else items)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Aligned lines that are never wrapped or cut, so that they can be searched and copied."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
