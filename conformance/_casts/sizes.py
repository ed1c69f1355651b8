"""The shapes that a subject admits, and the shapes worth trying."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformance._core.case import Array
from conformance._core.operation import Level
from conformance._subject import Subject

Shape = tuple[int, int]

_UNLIMITED = 1 << 40
_TILE_EDGES = (127, 128, 129, 255, 256, 257, 511, 513, 1023, 1025)
# Each size up to here is tried, which is every remainder of every tile size up to 64.
_EVERY_SIZE = 67
# The same for tiles of 128 rows, with short rows.
_EVERY_ROW_COUNT = 131
# Tight size limits cut a sweep into many cases; beyond this many, a sample of it runs.
_MOST_PIECES = 48


@dataclass(frozen=True)
class Sizes:
    k_multiple: int = 1
    row_multiple: int = 1
    max_rows: int = _UNLIMITED
    max_k: int = _UNLIMITED

    def __post_init__(self) -> None:
        for name in ("k_multiple", "row_multiple", "max_rows", "max_k"):
            if type(getattr(self, name)) is not int or getattr(self, name) < 1:
                raise ValueError(f"{name}: expected a positive integer, got {getattr(self, name)!r}")
        if self.max_rows < self.row_multiple:
            raise ValueError(f"max_rows: expected at least row_multiple, {self.row_multiple}; got {self.max_rows}")
        if self.max_k < self.k_multiple:
            raise ValueError(f"max_k: expected at least k_multiple, {self.k_multiple}; got {self.max_k}")

    @classmethod
    def of(cls, subject: Subject) -> "Sizes":
        limits = {key: subject.options[key] for key in ("row_multiple", "max_rows", "max_k") if key in subject.options}
        return cls(subject.k_multiple, **limits)

    def fit(self, rows: int, k: int) -> Shape:
        """The nearest admitted shape: rounded up, within the limits."""
        return _fit(rows, self.row_multiple, self.max_rows), _fit(k, self.k_multiple, self.max_k)

    def admits(self, rows: int, k: int) -> bool:
        return self.fit(rows, k) == (rows, k)

    def arrangements(self, count: int, width: int) -> Iterator[Array]:
        """For `count` blocks of `width`, matrices of block numbers. The last is filled up with repeats."""
        step = math.lcm(width, self.k_multiple)
        across = max(1, _fit(256, step, self.max_k) // width)
        rows = self.fit(_fit(-(-count // across), 32, _UNLIMITED), 1)[0]
        pieces = -(-count // (rows * across))
        order = np.random.default_rng(0).permutation(count) if pieces > _MOST_PIECES else np.arange(count)
        yield from np.resize(order, (min(pieces, _MOST_PIECES), rows, across))

    def shapes(self, level: Level, block: int, rng: np.random.Generator) -> list[Shape]:
        """Every small size of each axis, sizes around tile edges, and a few large ones; the small first."""
        row, step = self.row_multiple, math.lcm(block, self.k_multiple)
        if level == "quick":
            wanted = [(1, 1), (131, 3 * step), (5, 35 * step + self.k_multiple)]
            return list(dict.fromkeys(self.fit(*shape) for shape in wanted))

        def few() -> int:
            return int(rng.integers(2, 6))

        counts = range(1, _EVERY_SIZE)
        wanted = [(1, 1), (1, 9 * step), (9 * row, step)]
        if max(row, step) <= 32:
            wanted += [(n * row, int(m) * step) for n, m in zip(counts, rng.permutation(counts), strict=True)]
            wanted += [(n, max(step, 2 * block, 32)) for n in range(_EVERY_SIZE, _EVERY_ROW_COUNT)]
        else:
            wanted += [(n * row, few() * step) for n in counts[:17]] + [(few() * row, n * step) for n in counts[:17]]
        if self.k_multiple < step:
            wanted += [(few(), k + step * (k % 3)) for k in range(1, step)]
        wanted += [(edge, few() * step) for edge in _TILE_EDGES] + [(few(), edge * block) for edge in _TILE_EDGES]
        wanted += [(4099, 2 * block), (2, 65536 + 33 * block), (65539, block), (128, 4096), (259, 2080)]
        if level == "exhaustive":
            wanted += [(n * row, m * step) for n in range(1, 18) for m in range(1, 18)] + [(2053, 4128)]
        return sorted({self.fit(*shape) for shape in wanted}, key=lambda shape: (shape[0] * shape[1], shape))


def _fit(size: int, multiple: int, limit: int) -> int:
    return max(1, min(-(-size // multiple), limit // multiple)) * multiple
