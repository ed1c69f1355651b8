"""The sizes worth trying for any named dimensions."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from conformance._core.operation import Level
from conformance._core.signature import Dimension, Signature
from conformance._stages.formula.values import shape_of

Sizes: TypeAlias = Mapping[str, int]

_TILE_EDGES = (31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257, 513)
# The rows of real models, and longer ones than any kernel's tile.
_LONG_ROWS = (1024, 1056, 2048, 2880, 4096, 4128, 5120, 7168, 8192, 12288, 16416, 32800, 65568)
_LONG_TABLES = (4099, 65539)
# What one case may cost the reference: elements in all its tensors, and steps of its nested loops.
_MOST_ELEMENTS, _MOST_WORK = 1 << 20, 1 << 26
# A case of real size repeats a pattern, which may cost the reference so many times as much.
_LARGE_BUDGET, _MOST_LARGE_ELEMENTS = 5, 1 << 26
_FEW = 3


def summed_dimensions(signature: Signature) -> list[str]:
    """Those that two inputs have and no output has, as K in a GEMM."""
    kept = {name for each in signature.outputs for name in each.dims or ()}
    names = (dimension.name for dimension in signature.dimensions if dimension.name not in kept)
    return [name for name in names if sum(1 for each in signature.inputs if each.axis(name) and not each.indexes) > 1]


class Shapes:
    """A dimension is *long* if it is the last of the first input or holds blocks. *Few* are the things that an index
    chooses among, and the choices made for one row. Any other counts *rows*.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature, self._tensors = signature, (*signature.inputs, *signature.outputs)
        indices = [each for each in signature.inputs if each.indexes]
        self._few = {name for each in indices for name in (each.indexes, *(each.dims or ())[1:])}
        # An index into a stack of matrices picks an expert, and one into anything less may pick a word.
        stacks = {name for each in self._tensors if len(each.dims or ()) > 2 for name in each.dims or ()}
        self._tables = {each.indexes for each in indices} - stacks
        blocked = [each for each in self._tensors if each.kind and each.kind.scaled]
        self._long = {(each.dims or ("",))[-1] for each in (signature.inputs[0], *blocked)} - self._few

    def fit(self, sizes: Sizes) -> dict[str, int]:
        return {each.name: each.fit(sizes[each.name]) for each in self._signature.dimensions}

    def matrix(self, rows: int, length: int) -> dict[str, int]:
        """So many rows of that length. Two dimensions of one sort differ, so that a mix-up of them shows."""
        sizes: dict[str, int] = {}
        for index, name in enumerate(each.name for each in self._signature.dimensions):
            is_first_long = name in self._long and self._long.isdisjoint(sizes)
            if name in self._few:
                sizes[name] = _FEW + index % 3
            else:
                sizes[name] = length if is_first_long else min(length // 2, 64) if name in self._long else rows + index
        return self._halved(sizes, (), self._cost)

    def most(self, dimension: Dimension) -> int:
        return 9 if dimension.name in self._few else 1100 if dimension.name in self._long else 70

    def ordinary(self, rng: np.random.Generator) -> dict[str, int]:
        return self.matrix(int(rng.choice([3, 5, 7, 13, 34])), 32 * int(rng.choice([3, 5, 9, 17])))

    def directed(self, level: Level, rng: np.random.Generator) -> list[dict[str, int]]:
        """Each dimension by itself through small sizes, the edges of tiles and some large ones; the small first."""
        found = [self.fit(dict.fromkeys((each.name for each in self._signature.dimensions), 1))]
        for dimension in self._signature.dimensions:
            for size in self._sizes_of(dimension, level):
                others = self.matrix(int(rng.integers(2, 6)), 32 * int(rng.integers(1, 5)))
                found.append(self._halved({**others, dimension.name: size}, [dimension.name], self._cost))
        distinct = {tuple(sizes.values()): sizes for sizes in found if self._cost(sizes) <= 8}
        return sorted(distinct.values(), key=self._cost)

    def _sizes_of(self, dimension: Dimension, level: Level) -> Iterator[int]:
        step, is_quick = self._signature.steps[dimension.name], level == "quick"
        if dimension.name in self._few:
            yield from (1, 9) if is_quick else (*range(1, 10), 16, 17, 33, 64, 65, 128, 257, 384)
            yield from _LONG_TABLES if dimension.name in self._tables and not is_quick else ()
        elif dimension.name in self._long:
            yield from (2880 + dimension.multiple, 8192) if is_quick else _LONG_ROWS
            yield from (
                ()
                if is_quick
                else (max(step, 8) * count + count % 3 * (dimension.multiple < 8) for count in range(1, 35))
            )
            yield from () if is_quick or dimension.multiple >= 16 else range(1, 35)
        else:
            yield from (1, 131) if is_quick else (*range(1, 18), *_TILE_EDGES, 4099)
            # Rows that are reduced cannot be repeated to make a case of real size.
            yield from _LONG_TABLES[1:] if not (is_quick or self._repeating) else ()

    def large(self, level: Level) -> list[dict[str, int]]:
        """Like real layers. The rows and their length stand, and any other size gives way."""

        def cost(sizes: Sizes) -> float:
            of_pattern = self._cost(self.shortened(sizes)) / (1 if level == "quick" else _LARGE_BUDGET)
            return max(of_pattern, self._elements(sizes) / _MOST_LARGE_ELEMENTS)

        wanted = [(528, 1056)] if level == "quick" else [(528, 1056), (73451, 64), (1024, 4096), (2053, 7168)]
        kept = [*self._repeating, *(self._signature.inputs[0].dims or ())[-1:]] if self._repeating else []
        found = []
        for rows, length in wanted:
            sizes = {name: 4 if name in self._few else length for name in self.matrix(1, 1)}
            found.append(self._halved({**sizes, **dict.fromkeys(self._repeating, rows)}, kept, cost))
        return found

    def shortened(self, sizes: Sizes) -> dict[str, int]:
        return self.fit({**sizes, **{name: min(sizes[name], 32) for name in self._repeating}})

    @property
    def _repeating(self) -> list[str]:
        """The first dimension of the first input, if it counts the rows of every output."""
        first = (self._signature.inputs[0].dims or ())[:1]
        is_plain = self._long.isdisjoint(first) and self._few.isdisjoint(first)
        return list(first) if is_plain and all(each.axis(first[0]) for each in self._signature.outputs) else []

    def _elements(self, sizes: Sizes) -> int:
        return sum(math.prod(shape_of(each, sizes)) for each in self._tensors)

    def _cost(self, sizes: Sizes) -> float:
        return max(self._elements(sizes) / _MOST_ELEMENTS, math.prod(sizes.values()) / _MOST_WORK)

    def _halved(self, wanted: Sizes, kept: Container[str], cost: Callable[[Sizes], float]) -> dict[str, int]:
        """Admitted sizes, the largest halved while they cost more than 1 and can be."""
        sizes = self.fit(wanted)
        while cost(sizes) > 1:
            halved = self.fit({name: size if name in kept else size // 2 for name, size in sizes.items()})
            smaller = [name for name in sizes if halved[name] < sizes[name]]
            if not smaller:
                break
            name = max(smaller, key=sizes.__getitem__)
            sizes[name] = halved[name]
        return sizes
