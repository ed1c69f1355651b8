"""The cases of a subject that takes only listed sizes. They are made small, and then grown into those sizes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.operation import Cases, Level, Operation
from conformance._core.picking import Pick, pick_generator
from conformance._core.signature import Dimension, Signature

# A size for each dimension that has a list.
Point = Mapping[str, int]

# At how many points the level's own directed cases run, and at how many at least the quick ones do.
_THOROUGH_POINTS = {"quick": (1, 3), "standard": (1, 6), "exhaustive": (6, 32)}
_MOST_COMBINATIONS = {"quick": 0, "standard": 16, "exhaustive": 256}
# The first case of each kind runs. The others share this many input elements for each that is due.
_ELEMENTS_A_CASE = {"quick": 1 << 18, "standard": 1 << 16, "exhaustive": 1 << 19}
_MOST_IN_LARGE = {"quick": 1 << 22, "standard": 1 << 25, "exhaustive": 1 << 28}
_MOST_ELEMENTS, _LEAST_ROWS = 1 << 21, 260


def cases_of(operation: Operation, dialect: Any, level: Level) -> Cases:
    is_sized = any(dimension.sizes for dimension in operation.signature.dimensions)
    return SizedCases(operation, dialect, level) if is_sized else operation.cases(dialect, level)


class SizedCases(Cases):
    """Rows are repeated to fill a size. A row's length bears on its result, so it is made at full length."""

    def __init__(self, operation: Operation, dialect: Any, level: Level) -> None:
        self._operation, self._signature, self._dialect, self._level = operation, operation.signature, dialect, level
        self._whole = operation.cases(dialect, level)
        self._small = cache(self._small_cases)
        lists = {dimension.name: dimension.sizes for dimension in self._signature.dimensions if dimension.sizes}
        # Each listed size comes up once, and then other combinations do.
        turns = range(max(map(len, lists.values())))
        each = [tuple(sizes[turn % len(sizes)] for sizes in lists.values()) for turn in turns]
        others = itertools.islice(itertools.product(*lists.values()), _MOST_COMBINATIONS[level])
        self._points = [dict(zip(lists, sizes, strict=True)) for sizes in dict.fromkeys((*each, *others))]
        self._listed = len(each)
        self.classes, self.shrinks_to_zeros = self._whole.classes, self._whole.shrinks_to_zeros
        share = min(1, _ELEMENTS_A_CASE[level] / self._signature.input_size(self._points[0]))
        self.draws = {name: max(min(count, 3), int(share * count)) for name, count in self._whole.draws.items()}

    def wiring(self) -> Case:
        return self._grown(self._small(0, self._level).wiring(), 0, np.random.default_rng(0))

    def directed(self, rng: np.random.Generator) -> Iterator[Case]:
        whole, some = _THOROUGH_POINTS[self._level]
        thorough = np.unique(np.linspace(0, self._listed - 1, some).round().astype(int)).tolist()
        for turn, index in enumerate(thorough):
            cases = self._small(index, self._level if turn < whole else "quick")
            yield from self._thinned(cases.directed(rng), index, rng)
        for index in range(len(self._points)):
            if index not in thorough:
                yield replace(self._grown(self._small(index, self._level).ordinary(rng), index, rng), label="sizes")

    def ordinary(self, rng: np.random.Generator) -> Case:
        index = int(rng.integers(self._listed))
        return self._grown(self._small(index, self._level).ordinary(rng), index, rng)

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        index = pick(range(len(self._points)))
        case = self._small(index, self._level).drawn(pick, classes, up_to_limits)
        return self._grown(case, index, pick_generator(pick))

    def from_data(self, tensor: Array, rng: np.random.Generator) -> Iterator[Case]:
        """At the listed length that is nearest to its rows', which repeat if they are shorter."""
        last, width = self._signature.dimensions[-1].name, int(tensor.shape[1])
        index = min(range(self._listed), key=lambda index: abs(self._points[index].get(last, width) - width))
        filled = tensor[:, np.arange(max(self._points[index].get(last, width), width)) % width]
        return (self._grown(case, index, rng) for case in self._small(index, self._level).from_data(filled, rng))

    def large_sizes(self) -> Iterable[Mapping[str, int]]:
        """A listed size may be far above the one that was wanted, and the rows then give way."""
        signature, found = self._signature, []
        free = [each for each in map(signature.dimension, signature.row_dimensions) if not each.sizes]
        for sizes in map(dict, self._whole.large_sizes()):
            while signature.input_size(sizes) > _MOST_IN_LARGE[self._level] and free:
                longest = max(free, key=lambda dimension: sizes[dimension.name])
                if sizes[longest.name] <= 2 * max(_LEAST_ROWS, longest.multiple):
                    break
                sizes[longest.name] = longest.fit(sizes[longest.name] // 2)
            if sizes not in found:
                found.append(sizes)
        return found

    def pattern(self, sizes: Mapping[str, int], rng: np.random.Generator) -> Case:
        return self._whole.pattern(sizes, rng)

    def huge(self, rng: np.random.Generator) -> Iterable[Case]:
        return self._whole.huge(rng)

    def simpler(self, case: Case) -> Iterable[Case]:
        return self._whole.simpler(case)

    def _small_cases(self, index: int, level: Level) -> Cases:
        point, rows = self._points[index], self._signature.row_dimensions
        row_size = math.prod(size for name, size in point.items() if name not in rows)
        most_rows = max(_MOST_ELEMENTS // row_size, _LEAST_ROWS)

        def eased(dimension: Dimension) -> Dimension:
            if dimension.name in rows:
                limit = min(point.get(dimension.name, dimension.limit), max(most_rows, dimension.multiple))
                return replace(dimension, limit=limit, sizes=())
            return dimension.only([point[dimension.name]]) if dimension.sizes else dimension

        signature = replace(self._signature, dimensions=tuple(map(eased, self._signature.dimensions)))
        return replace(self._operation, signature=signature).cases(self._dialect, level)

    def _thinned(self, cases: Iterable[Case], index: int, rng: np.random.Generator) -> Iterator[Case]:
        credit: Counter[tuple[str, str | None]] = Counter()
        for case in cases:
            sizes, kind = self._signature.sizes(case), (case.label, self._signature.dtype(case))
            is_first, cost = kind not in credit, self._signature.input_size({**sizes, **self._points[index]})
            credit[kind] += _ELEMENTS_A_CASE[self._level]
            if all(sizes.values()) and (is_first or credit[kind] >= cost):
                credit[kind] = max(credit[kind] - cost, 0)
                yield self._grown(case, index, rng)
            elif not all(sizes.values()) and self._signature.admits(case):
                yield case

    def _grown(self, case: Case, index: int, rng: np.random.Generator) -> Case:
        return grown(self._signature, case, self._points[index], rng)


def grown(signature: Signature, case: Case, sizes: Point, rng: np.random.Generator) -> Case:
    """Cut to these sizes, or filled up with its own parts, in an order without a period that a tile could share."""
    free = replace(signature, dimensions=tuple(Dimension(dimension.name) for dimension in signature.dimensions))
    for name, size in sizes.items():
        have = signature.sizes(case).get(name, size)
        if have != size:
            step = math.gcd(have, signature.steps[name])
            starts = rng.permutation(-(-size // step)) % (have // step) * step
            positions = np.concatenate([np.arange(have), (starts[:, None] + np.arange(step)).ravel()])
            case = free.take(case, name, positions[:size]) or case
    return case
