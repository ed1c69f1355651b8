"""The shapes that a subject admits, and the shapes worth trying."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.operation import Level
from conformance._core.signature import Dimension

Shape = tuple[int, int]

_TILE_EDGES = (127, 128, 129, 255, 256, 257, 511, 513, 1023, 1025)
# Each size up to here is tried, which is every remainder of every tile size up to 64.
_EVERY_SIZE = 67
# The same for tiles of 128 rows, with short rows.
_EVERY_ROW_COUNT = 131
# Tight size limits cut a sweep into many cases; beyond this many, a sample of it runs.
_MOST_PIECES = 48
# Large tiles would make the series of sizes cost more than all other cases together.
_LARGEST_OF_A_SERIES = 1 << 20
_LARGEST = 9 << 20
_MOST_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Sizes:
    rows: Dimension
    k: Dimension
    # The largest tile of a declared layout, in rows and elements.
    tile: Shape = (1, 1)

    def fit(self, rows: int, k: int) -> Shape:
        return self.rows.fit(rows), self.k.fit(k)

    def arrangements(self, count: int, width: int) -> Iterator[Array]:
        """For `count` blocks of `width`, matrices of block numbers. The last is filled up with repeats."""
        step = math.lcm(width, self.k.multiple)
        across = -(-replace(self.k, multiple=step).fit(256) // width)
        rows = self.fit(-(-count // (32 * across)) * 32, 1)[0]
        pieces = -(-count // (rows * across))
        order = np.random.default_rng(0).permutation(count) if pieces > _MOST_PIECES else np.arange(count)
        yield from np.resize(order, (min(pieces, _MOST_PIECES), rows, across))

    def of_blocks(self, block: Shape, count: int) -> Shape:
        """A small admitted shape with up to `count` of these blocks, each with 256 elements if it can hold them."""
        height, length = block
        if length == mxref.WHOLE:
            return self.fit(count, 256) if height == 1 else self.fit(2, 128)
        rows = self.rows.fit(min(height, -(-256 // length)))
        down = -(-rows // height)
        return self.fit(rows, max(min(-(-count // down), _MOST_ELEMENTS // (rows * length)), 1) * length)

    def shapes(self, level: Level, block: int, height: int, rng: np.random.Generator) -> list[Shape]:
        """Every small size of each axis, sizes around tile edges, and a few large ones; the small first.

        `block` and `height` are the extent of one scale, or of a run where it has no bound.
        """
        row, step = self.rows.multiple, math.lcm(block, self.k.multiple)
        # A square of tiles and an oblong, both ragged where they may be. A transpose passes the one, a pitch the other.
        ragged = [(down * height - 1, across * step - 1) for down, across in ((3, 3), (2, 3), (3, 2), (5, 4))]
        tiled = [*ragged, (height, step), (height + 1, step + 1), (2 * height, 2 * step)] if height > 1 else []
        if level == "quick":
            tiles = max(131, 2 * self.tile[0] + 3), max(3, 2 * self.tile[1] // step + 1) * step
            wanted = [(1, 1), tiles, (5, 34 * step + self.k.multiple)]
            return sorted(self._affordable([*wanted, *tiled[:2]]), key=math.prod)

        def few() -> int:
            return int(rng.integers(2, 6))

        counts = range(1, _EVERY_SIZE)
        wanted = [(1, 1), (1, 9 * step), (9 * row, step)]
        if max(row, step) <= 32:
            wanted += [(n * row, int(m) * step) for n, m in zip(counts, rng.permutation(counts), strict=True)]
            wanted += [(n, max(step, 2 * block, 32)) for n in range(_EVERY_SIZE, _EVERY_ROW_COUNT)]
        else:
            wanted += [(n * row, few() * step) for n in counts[:17]] + [(few() * row, n * step) for n in counts[:17]]
        if self.k.multiple < step:
            wanted += [(few(), k + step * (k % 3)) for k in range(1, step)]
        wanted += [(edge, few() * step) for edge in _TILE_EDGES] + [(few(), edge * block) for edge in _TILE_EDGES]
        wanted = [shape for shape in wanted if math.prod(self.fit(*shape)) <= _LARGEST_OF_A_SERIES]
        wanted += [(4099, 2 * block), (2, 65536 + 33 * block), (65539, block), (259, 2080)]
        if level == "exhaustive":
            wanted += [(n * row, m * step) for n in range(1, 18) for m in range(1, 18)]
        return sorted(self._affordable(wanted + tiled), key=lambda shape: (shape[0] * shape[1], shape))

    def _affordable(self, wanted: list[Shape]) -> list[Shape]:
        """Admitted and distinct. Those that huge blocks make too large are left out."""
        shapes = list(dict.fromkeys(self.fit(*shape) for shape in wanted))
        return [shape for shape in shapes if shape[0] * shape[1] <= _LARGEST] or shapes[:1]

    def large(self, level: Level, block: int) -> list[dict[str, int]]:
        """Large on both axes: more than 2^24 elements at the default level, and many more tiles than processors."""
        wanted = [(528, 33 * block)]
        if level != "quick":
            wanted += [(33, 73728), (73451, 2 * block), (1024, 4096), (2053, 8192 + 3 * block)]
        if level == "exhaustive":
            wanted += [(8192, 8192), (131075, 512), (515, 131072 + block)]
        return [{self.rows.name: rows, self.k.name: k} for rows, k in dict.fromkeys(self.fit(*each) for each in wanted)]

    def cropped(self, tensor: Array, most: int) -> Array:
        """A real matrix in an admitted shape of about `most` elements: cropped, or filled up with zeros."""
        rows, k = tensor.shape
        k = self.k.fit(max(min(k, most // 2) // self.k.multiple, 1) * self.k.multiple)
        rows = self.rows.fit(max(min(rows, most // k), 1))
        result = np.zeros((rows, k), tensor.dtype)
        result[: len(tensor), : tensor.shape[1]] = tensor[:rows, :k]
        return result
