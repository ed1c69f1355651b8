"""The stage that moves plain bytes into a hardware layout. Its result may have any shape, and is compared flat."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array, Case
from conformance._core.judgement import Coverage
from conformance._core.operation import Cases, Level, Operation, Stage
from conformance._core.picking import Pick, pick_generator, pick_size
from conformance._stages.cast.sizes import Sizes


@dataclass(frozen=True)
class Rearrange(Stage):
    layout: mxref.Layout
    pad_to: tuple[int, ...]

    def expected(self, data: Array, layout: mxref.Layout | None = None) -> Array:
        return mxref.swizzle(data, layout or self.layout, pad_to=self.pad_to).ravel()

    def padding(self, data: Array) -> Array:
        return mxref.padding_mask(self.layout, data.shape, pad_to=self.pad_to).ravel()

    def cases(self, operation: Operation, dialect: None, level: Level) -> "ByteCases":
        return ByteCases(self.layout, operation, level)

    def cover(self, operation: Operation, case: Case, dialect: None, coverage: Coverage) -> None:
        data = case.arrays["data"]
        if self.layout.holds == "scales":
            coverage.add_scale_bytes(data)
        else:
            coverage.add_codes(np.bincount(mxref.unpack(data, "e2m1").ravel(), minlength=16))
        whole = all(size % tile == 0 for size, tile in zip(data.shape[-2:], self.layout.tile, strict=True))
        coverage.value_classes["whole tiles" if whole else "partial tiles"] += 1
        coverage.dtypes["uint8"] += 1


class ByteCases(Cases):
    shrinks_to_zeros = False

    def __init__(self, layout: mxref.Layout, operation: Operation, level: Level) -> None:
        self._layout, self._level = layout, level
        self._sizes = Sizes(*operation.signature.dimensions[1:])
        self._batched = bool(operation.subject.options.get("batched"))

    def wiring(self) -> Case:
        return self._random(*self._layout.tile, np.random.default_rng(0))

    def directed(self, rng: np.random.Generator) -> Iterator[Case]:
        (height, width), level = self._layout.tile, self._level
        yield replace(self._random(2 * height, 3 * width, rng), label="whole tiles")
        yield replace(self._every_byte(1 if level == "quick" else 4, rng), label="every byte")
        shapes = [(1, 1), (height + 3, 2 * width + 1)]
        if level != "quick":
            shapes += [(rows, rows * 7 % (3 * width) + 1) for rows in range(1, 2 * height + 2, 1 + 2 * (height > 128))]
            shapes += [(int(rng.integers(1, 2 * height)), columns) for columns in range(1, max(2 * width, 66) + 2)]
            edges = [n * tile + step for tile in (height, width) for n in (1, 2, 4, 8) for step in (-1, 0, 1)]
            shapes += [(rows, columns) for rows in edges[:12] for columns in (width, 2 * width + 1)]
            shapes += [(height, columns) for columns in edges[12:]] + [(1031, 1029), (65539, 3), (3, 16389)]
        for shape in sorted({self._sizes.fit(*shape) for shape in shapes}, key=lambda shape: (math.prod(shape), shape)):
            yield replace(self._random(*shape, rng), label="sizes")
        batches = [
            (3, height + 5, width + 1),
            (2, 1, 1),
            (1, height, width),
            (5, 2 * height, width),
            (17, 3, 2 * width),
        ]
        if self._batched:
            for batch, rows, columns in batches[:1] if level == "quick" else batches:
                yield replace(self._random(rows, columns, rng, batch), label="batches")

    def ordinary(self, rng: np.random.Generator) -> Case:
        height, width = self._layout.tile
        return self._random(height + int(rng.integers(1, 9)), width + int(rng.integers(1, 2 * width)), rng)

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        (height, width), tiles = self._layout.tile, 2 if self._level == "quick" else 5
        most = (self._sizes.rows.limit, self._sizes.k.limit) if up_to_limits else (tiles * height, 2 * tiles * width)
        rows, columns = (pick_size(pick, size) for size in most)
        batch = pick(range(5)) if self._batched else 0
        return self._random(rows, columns, pick_generator(pick), batch)

    def from_data(self, tensor: Array, rng: np.random.Generator) -> Iterator[Case]:
        mx = mxref.quantize(tensor, "mxfp4")
        data = mx.scales if self._layout.holds == "scales" else mxref.pack(mx.codes, "e2m1")
        rows, columns = self._sizes.fit(*data.shape)
        yield Case({"data": data[np.ix_(np.arange(rows) % data.shape[0], np.arange(columns) % data.shape[1])]})

    def _random(self, rows: int, columns: int, rng: np.random.Generator, batch: int = 0) -> Case:
        """No byte is zero, so none passes for padding. Up to 255 of them are all different."""
        shape = (batch, *self._sizes.fit(rows, columns)) if batch else self._sizes.fit(rows, columns)
        size = math.prod(shape)
        values = rng.permutation(255)[:size] + 1 if size <= 255 else rng.integers(1, 256, size, np.uint8)
        return Case({"data": values.astype(np.uint8).reshape(shape)})

    def _every_byte(self, turns: int, rng: np.random.Generator) -> Case:
        shape = self._sizes.fit(256, turns * self._layout.tile[1])
        return Case({"data": ((np.arange(shape[0])[:, None] + rng.integers(0, 256, shape[1])) % 256).astype(np.uint8)})
