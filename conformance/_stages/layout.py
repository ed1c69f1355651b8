"""The stage that moves plain items into a hardware layout. Its result may have any shape, and is compared flat.

An item is what the layout's digits count: a byte, a nibble or a whole float scale. Here each is an unsigned integer.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np

import mxref
from conformance._core.case import HUGE, Array, Case, bits_of
from conformance._core.judgement import Coverage
from conformance._core.kind import part_held
from conformance._core.numbers import FLOATS, cast
from conformance._core.operation import Cases, Level, Operation, Stage
from conformance._core.picking import Pick, pick_generator, pick_size
from conformance._stages.cast.sizes import Sizes


@dataclass(frozen=True)
class Rearrange(Stage):
    layout: mxref.Layout
    pad_to: tuple[int, ...]

    @property
    def noun(self) -> str:
        return {4: "nibble", 8: "byte", None: "scale"}[self.layout.item_bits]

    @property
    def tile(self) -> tuple[int, int]:
        """In items."""
        height, width = self.layout.tile
        return height, 2 * width if self.layout.splits_bytes else width

    def items(self, data: Array) -> Array:
        return mxref.unpack(data, "uint4") if self.layout.splits_bytes else bits_of(data)

    def data(self, items: Array, dtype: np.dtype[Any] | None = None) -> Array:
        """The inverse of `items`. Any float of the right size will do to move them."""
        if self.layout.splits_bytes:
            return mxref.pack(items, "uint4")
        return items.view(dtype or {1: np.uint8, 2: np.float16, 4: np.float32}[items.itemsize])

    def result_items(self, result: Array) -> Array:
        flat = bits_of(result).ravel()
        return mxref.unpack(flat, "uint4") if self.layout.item_bits == 4 else flat

    def all_ones(self, items: Array) -> int:
        return 15 if self.layout.item_bits == 4 else int(np.iinfo(items.dtype).max)

    def expected(self, data: Array, layout: mxref.Layout | None = None) -> Array:
        return mxref.swizzle(data, layout or self.layout, pad_to=self.pad_to).ravel()

    def arranged(self, items: Array, layout: mxref.Layout | None = None) -> Array:
        return self.result_items(self.expected(self.data(items), layout))

    def padding(self, data: Array) -> Array:
        return mxref.padding_mask(self.layout, data.shape, pad_to=self.pad_to).ravel()

    def rivals(self, data: Array) -> Iterator[mxref.Layout]:
        """The built-in layouts that it could be mistaken for."""
        is_float, part = self.layout.item_bits is None, part_held(self.layout)
        for other in mxref.ALL_LAYOUTS.values():
            if other == self.layout or (is_float and other.item_bits):
                continue
            # Some layouts leave a thin matrix as it is, which tells nothing.
            if other.name in mxref.LAYOUTS or (
                part_held(other) == part and not np.array_equal(self.expected(data, other), data.ravel())
            ):
                yield other

    def cases(self, operation: Operation, dialect: None, level: Level) -> "ByteCases":
        return ByteCases(self.layout, operation, level)

    def cover(self, operation: Operation, case: Case, dialect: None, coverage: Coverage) -> None:
        data = case.arrays["data"]
        if self.layout.item_bits == 8 and self.layout.holds == "scales":
            coverage.add_scale_bytes(data)
        elif self.layout.item_bits:
            coverage.add_codes(np.bincount(mxref.unpack(data, "e2m1").ravel(), minlength=16))
        whole = all(size % tile == 0 for size, tile in zip(data.shape[-2:], self.layout.tile, strict=True))
        coverage.value_classes["whole tiles" if whole else "partial tiles"] += 1
        if self.layout.item_bits:
            coverage.dtypes["uint8"] += 1


class ByteCases(Cases):
    shrinks_to_zeros = False

    def __init__(self, layout: mxref.Layout, operation: Operation, level: Level) -> None:
        self._layout, self._level, self._signature = layout, level, operation.signature
        self._sizes = Sizes(operation.signature.dimensions[1], operation.signature.dimensions[2])
        self._batched = bool(operation.subject.options.get("batched"))
        self._floats = cycle(FLOATS[name] for name in operation.subject.dtypes)
        self._top = 15 if layout.holds == "zero_points" and layout.item_bits == 4 else 255
        # A kernel has tiles of its own, even where the layout's are tiny.
        self._tile = layout.tile if layout.name in mxref.LAYOUTS else (max(layout.tile[0], 16), max(layout.tile[1], 4))

    def wiring(self) -> Case:
        height, width = self._layout.tile
        # One small tile can look the same in many layouts.
        tiles = 1 if self._layout.name in mxref.LAYOUTS else 2
        return self._random(tiles * height, tiles * width, np.random.default_rng(0))

    def directed(self, rng: np.random.Generator) -> Iterator[Case]:
        (height, width), level = self._tile, self._level
        yield replace(self._random(2 * height, 3 * width, rng), label="whole tiles")
        if self._layout.item_bits:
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
        height, width = self._tile
        return self._random(height + int(rng.integers(1, 9)), width + int(rng.integers(1, 2 * width)), rng)

    def large_sizes(self) -> list[dict[str, int]]:
        wanted = [(1, 1031, 132)]
        if self._level != "quick":
            wanted += [(1, 73451, 19), (1, 19, 73451), (1, 4096, 512), (1, 2053, 4112), (137, 259, 68)]
        batch, rows, k = self._signature.dimensions
        return [
            {batch.name: count, rows.name: rows.fit(height), k.name: k.fit(width)}
            for count, height, width in wanted
            if count == 1 or self._batched
        ]

    def pattern(self, sizes: Mapping[str, int], rng: np.random.Generator) -> Case:
        """Bytes are cheap to judge, so this is the whole case."""
        batch, rows, columns = sizes.values()
        return self._random(rows, columns, rng, batch if batch > 1 else 0)

    def huge(self, rng: np.random.Generator) -> Iterator[Case]:
        yield self._random(3 * math.lcm(256, self._layout.tile[0]), 2048, rng).with_views({"data": HUGE})

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        (height, width), tiles = self._tile, 2 if self._level == "quick" else 5
        most = (self._sizes.rows.limit, self._sizes.k.limit) if up_to_limits else (tiles * height, 2 * tiles * width)
        rows, columns = (pick_size(pick, size) for size in most)
        batch = pick(range(5)) if self._batched else 0
        return self._random(rows, columns, pick_generator(pick), batch)

    def from_data(self, tensor: Array, rng: np.random.Generator) -> Iterator[Case]:
        mx = mxref.quantize(tensor, "mxfp4")
        data = mx.scales if self._layout.holds == "scales" else mxref.pack(mx.codes, "e2m1") & self._top
        if not self._layout.item_bits:
            data = cast(mxref.quantize(tensor, "e4m3:1x32:float32").scales, next(self._floats))
        rows, columns = self._sizes.fit(*data.shape)
        yield Case({"data": data[np.ix_(np.arange(rows) % data.shape[0], np.arange(columns) % data.shape[1])]})

    def _random(self, rows: int, columns: int, rng: np.random.Generator, batch: int = 0) -> Case:
        """No item is zero, so none passes for padding. As far as they can be, bytes are all different."""
        shape = (batch, *self._sizes.fit(rows, columns)) if batch else self._sizes.fit(rows, columns)
        size = math.prod(shape)
        if not self._layout.item_bits:
            return Case({"data": cast(np.exp2(rng.uniform(-12, 12, shape)), next(self._floats))})
        top = self._top
        values = rng.permutation(top)[:size] + 1 if size <= top else rng.integers(1, top + 1, size, np.uint8)
        return Case({"data": values.astype(np.uint8).reshape(shape)})

    def _every_byte(self, turns: int, rng: np.random.Generator) -> Case:
        shape = self._sizes.fit(256, turns * self._layout.tile[1])
        values = np.arange(shape[0])[:, None] + rng.integers(0, 256, shape[1])
        return Case({"data": (values & self._top).astype(np.uint8)})
