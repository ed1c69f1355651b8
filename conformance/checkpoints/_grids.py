"""Reads some rows and columns of a stored array, whichever layout it is in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import mxref
from conformance._core.case import Array
from conformance.checkpoints._stored import Stored

BYTE = np.dtype(np.uint8)
# Rows that are at most this far apart are read in one go.
_NEAR = 8


@dataclass(frozen=True, slots=True)
class Grid:
    """A stack of matrices of `height` rows and `width` items, each in `layout`. Rows count through the stack."""

    stored: Stored
    height: int
    width: int
    dtype: np.dtype[Any] = BYTE
    layout: mxref.Layout | None = None

    def read(self, rows: Array, columns: range) -> Array:
        if not (len(rows) and columns):
            return np.zeros((len(rows), len(columns)), self.dtype)
        if self.layout is None and (np.diff(rows) == 1).all():
            return self._run(range(rows[0], rows[-1] + 1), columns)
        wanted, places = np.unique(rows, return_inverse=True)
        ends = np.diff(wanted) > _NEAR
        if self.layout:
            ends |= np.diff(wanted // self.height) > 0
        runs = np.split(wanted, np.flatnonzero(ends) + 1)
        parts = [self._run(range(run[0], run[-1] + 1), columns)[run - run[0]] for run in runs]
        return np.asarray(np.concatenate(parts)[places])

    def _run(self, rows: range, columns: range) -> Array:
        if (layout := self.layout) is None:
            return self._box(self.width, rows, columns)
        matrix, top = divmod(rows.start, self.height)
        tall, wide = layout.tile
        down, across = span(range(top, top + len(rows)), tall, 1), span(columns, wide, 1)
        axes = [(down, -(-self.height // tall)), (across, -(-self.width // wide))]
        (outer, outer_count), (inner, inner_count) = reversed(axes) if layout.by_columns else axes
        bands = span(range(matrix * outer_count + outer.start, matrix * outer_count + outer.stop), 1, layout.bands)
        tiles = self._box(inner_count * layout.run, bands, span(inner, 1, layout.run))
        plain = mxref.unswizzle(tiles.reshape(-1), layout, (len(down) * tall, len(across) * wide))
        return plain[top % tall :, columns.start % wide :][: len(rows), : len(columns)]

    def _box(self, width: int, rows: range, columns: range) -> Array:
        size = self.dtype.itemsize
        return self.stored.read(width * size, rows, span(columns, 1, size)).view(self.dtype)


def span(items: range, count: int, size: int) -> range:
    """Where `items` lie, if every `count` of them take `size` places."""
    return range(items.start * size // count, -(-items.stop * size // count))
