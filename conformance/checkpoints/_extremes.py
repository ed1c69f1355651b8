"""The extremes of the original in blocks that reach beyond one piece of it, as tiles and whole tensors do."""

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance.checkpoints._tensor import boxes, matrix_height, matrix_shape
from conformance.checkpoints._views import Pair

# How far beyond a tensor's own values those may lie that share its scale, in a fused layer or a stack of experts.
_SHARED_RANGE = np.float32(2**16)


class Extremes:
    def __init__(self, pair: Pair, kind: Kind) -> None:
        self._pair, self._kind = pair, kind
        self._height, self._width = max(matrix_height(pair.second.shape), 1), matrix_shape(pair.second.shape)[1]
        self._last: tuple[tuple[range, range], Array] | None = None

    @np.errstate(all="ignore")
    def of(self, rows: slice, columns: slice, x: Array) -> list[Array]:
        """As `Trial.extremes`, for each run of the piece `x`. Two sets, if the scale may also serve unseen values."""
        tall, wide = self._kind.block_shape
        down = self._block_rows(np.arange(rows.start, rows.stop))
        across = np.arange(columns.start, columns.stop, self._kind.width) // wide
        top, bottom = (self._first_row(int(block)) for block in (down[0], down[-1] + 1))
        reach = range(top, bottom), range(across[0] * wide, min((int(across[-1]) + 1) * wide, self._width))
        if self._last is None or self._last[0] != reach:
            self._last = reach, self._table(*reach, x)
        own = self._last[1][down - down[0]][:, across - across[0]]
        is_shared = self._pair.shares_scale or (tall > 1 and bool(self._pair.second.how))
        return [own, np.where(np.isfinite(own * _SHARED_RANGE), own * _SHARED_RANGE, own)] if is_shared else [own]

    def _block_rows(self, rows: Array) -> Array:
        tall = self._kind.block_shape[0]
        return np.asarray(rows // self._height * -(-self._height // tall) + rows % self._height // tall)

    def _first_row(self, block: int) -> int:
        tall = self._kind.block_shape[0]
        matrix, inside = divmod(block, -(-self._height // tall))
        return matrix * self._height + inside * tall

    def _table(self, rows: range, columns: range, x: Array) -> Array:
        """For each block: its largest value, its lowest, and NaN if it holds one."""
        wide, first = self._kind.block_shape[1], self._block_rows(np.array([rows[0], rows[-1]]))
        table = np.zeros((first[1] - first[0] + 1, -(-len(columns) // wide), 3), np.float32)
        is_at_hand = x.shape == (len(rows), len(columns))
        for down, across in [(slice(None), slice(None))] if is_at_hand else boxes((len(rows), len(columns))):
            some, within = rows[down], columns[across]
            box = slice(some.start, some.stop), slice(within.start, within.stop)
            part = np.asarray(x if is_at_hand else self._pair.first.read(*box)).astype(np.float32)
            blocks, starts = np.unique((np.array(within) - columns.start) // wide, return_index=True)
            at = (self._block_rows(np.array(some)) - first[0])[:, None], blocks
            np.fmax.at(table[..., 0], at, np.fmax.reduceat(part, starts, axis=1))
            np.fmin.at(table[..., 1], at, np.fmin.reduceat(part, starts, axis=1))
            np.add.at(table[..., 2], at, np.where(np.logical_or.reduceat(np.isnan(part), starts, axis=1), np.nan, 0))
        return table
