"""A walk over an array in pieces that fit the cache, whatever the shape of its blocks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mxref._arguments import Array
from mxref._tiles import TILE_ELEMENTS, Index, group_tiles, to_groups
from mxref.formats import Format

# Slices, or arrays of indices.
BlockIndex = tuple[Any, ...]


class Blocking:
    """Cuts the blocks' axis into runs, each within one block. A tile's or a long row's block has many."""

    def __init__(self, format: Format, shape: tuple[int, ...], axis: int) -> None:
        self.axis = axis
        length = max(1, shape[axis])
        self.run = min(format.block_size, length)
        if self.run > TILE_ELEMENTS:
            self.run = TILE_ELEMENTS if self.run == length else math.gcd(self.run, TILE_ELEMENTS)
        self._runs_shape = (*shape[:axis], -(-shape[axis] // self.run), *shape[axis + 1 :])
        self._runs_per_block = list(format.block_shape(len(shape), axis))
        self._runs_per_block[axis] = -(-format.block_size // self.run)
        self.runs_are_blocks = self._runs_shape == format.scales_shape(shape, axis)
        self.largest_piece = min(TILE_ELEMENTS, math.prod(self._runs_shape) * self.run)

    def __iter__(self) -> Iterator[tuple[Index, BlockIndex]]:
        """For each piece, the index of its elements, and that of each run's block in an array of scales."""
        for elements, runs in group_tiles(self._runs_shape, self.axis, self.run, 1):
            if self.runs_are_blocks:
                yield elements, runs
            else:
                axes = zip(runs, self._runs_shape, self._runs_per_block, strict=True)
                yield elements, np.ix_(*(np.arange(*part.indices(size)) // count for part, size, count in axes))

    def runs(self, piece: Array) -> Array:
        return to_groups(piece, self.axis, self.run)

    def per_run(self, per_block: Array, index: BlockIndex) -> Array:
        return to_groups(per_block[index], self.axis, 1)
