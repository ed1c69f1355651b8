"""Which cases a subject gets: their order, their shapes, and for a grouped GEMM their groups."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.operation import Level
from conformance._ops.gemm.declaration import Sizes
from conformance._ops.gemm.inputs import BAND, Inputs
from conformance._ops.gemm.problem import SIDES, Problem, Shape, Side, offsets_of

Make = Callable[[Shape], Problem]

TILE_EDGES = (63, 64, 65, 95, 97, 127, 128, 129, 191, 192, 193, 255, 256, 257, 300, 383, 385, 511, 513)
_GROUPS: Sequence[tuple[str, list[int]]] = (
    ("one group", [19]),
    ("mixed groups", [5, 17, 2, 40]),
    ("an empty group", [3, 0, 2]),
    ("empty groups first", [0, 0, 7, 18]),
    ("empty groups last", [9, 20, 0, 0]),
    ("one filled group", [0, 0, 0, 33, 0]),
    ("one-row groups", [1] * 9),
    ("one-row and empty groups", [1, 0, 1, 0, 0, 1, 17, 1]),
    ("whole tiles", [16, 32, 64, 128, 0, 64]),
    ("groups around tile edges", [15, 17, 31, 33, 63, 65, 127, 129]),
    ("a large group among small ones", [2, 300, 0, 1, 257]),
)


@dataclass(frozen=True)
class Cases:
    """Cases about values have sizes that are multiples of `grain`, so that a subject that refuses others gets them."""

    inputs: Inputs
    sizes: Sizes
    grouped: bool
    finite: bool
    grain: int = 16

    @property
    def _rng(self) -> np.random.Generator:
        return self.inputs.rng

    @property
    def k_step(self) -> int:
        """Whole blocks that the subject admits."""
        blocks = [kind.block for kind in (self.inputs.a, self.inputs.b) if kind.scaled]
        return math.lcm(self.sizes.k_multiple, *blocks or [16])

    def round_shape(self, m: int, n: int, k: int) -> Shape:
        return self.sizes.fit(*(size + -size % self.grain for size in (m, n, k)))

    def _split(self, m: int, groups: int) -> Array:
        """Group sizes that add up to m, none of them empty."""
        step = math.lcm(self.sizes.m_multiple, self.grain if self.grain > 16 and m % self.grain == 0 else 1)
        cuts = self._rng.permutation(np.arange(step, m, step))[: min(groups, self.sizes.max_groups) - 1]
        return np.diff([0, *np.sort(cuts), m])

    def repeated(self, problem: Problem, groups: int = 3) -> Problem:
        """For a grouped subject, each group's weight is the same rows in another order."""
        if not self.grouped:
            return problem
        sizes, n = self._split(problem.shape.m, groups), problem.shape.n
        order = (np.arange(n) + np.arange(len(sizes))[:, None]).ravel() % n
        return Problem(problem.a, problem.b.rows(order).stacked(len(sizes)), offsets_of(sizes))

    def fresh(self, make: Make, shape: Shape, groups: Array | None = None) -> Problem:
        """For a grouped subject, each group has a weight and a tensor scale of its own."""
        if not self.grouped:
            return make(shape)
        sizes = self._split(shape.m, int(self._rng.integers(2, 4))) if groups is None else groups
        problem = make(Shape(int(sizes.sum()), shape.n * len(sizes), shape.k))
        b = problem.b.stacked(len(sizes))
        if b.tensor_scale is not None:
            b = b.with_tensor_scale(np.ldexp(b.tensor_scale, -(np.arange(len(sizes)) % 3)))
        return Problem(problem.a, b, offsets_of(sizes))

    def exact(self, m: int, n: int, k: int) -> Problem:
        return self.fresh(self.inputs.dense, self.sizes.fit(m, n, k))

    def in_groups(self, sizes: Array | list[int], n: int, k: int) -> Problem:
        return self.fresh(self.inputs.dense, self.sizes.fit(1, n, k), self.sizes.fit_groups(sizes))

    def wiring(self) -> Case:
        shape = self.round_shape(16, 32, 64)
        return self.repeated(self.inputs.dense(shape, unit_scales=True), groups=1).case("the wiring case")

    def ordinary(self, level: Level) -> Case:
        most = 46 if level == "quick" or self._rng.random() < 0.8 else 140
        m, n = (int(size) | 1 for size in self._rng.integers(17, most, 2))
        k = 32 * int(self._rng.choice([3, 5] if level == "quick" else [3, 5, 7, 9, 11]))
        if self.grain > 16 or (self.sizes.k_multiple < 16 and level != "quick" and self._rng.random() < 0.3):
            m, n, k = self.round_shape(m, n, k) if self.grain > 16 else (m, n, k + 7)
        return self.exact(m, n, k).case()

    def directed(self, level: Level, modelled: Sequence[Shape], empty: bool) -> Iterator[Case]:
        if level == "quick":
            problems = self._quick()
        else:
            problems = (
                entry
                for _ in range(3 if level == "exhaustive" else 1)
                for part in (
                    self._plain(),
                    self._groups(),
                    self._values(),
                    self._shapes(level),
                    self._rounded(modelled),
                )
                for entry in part
            )
        yield from (problem.case(label) for label, problem in problems)
        if empty:
            m, n, k = self.round_shape(16, 32, 64)
            for shape in (Shape(0, n, k), Shape(m, 0, k), Shape(m, n, 0)):
                yield self.fresh(self.inputs.dense, shape, np.array([0, shape.m])).case("an empty axis")

    def _quick(self) -> Iterator[tuple[str, Problem]]:
        """Sizes are all multiples of 16, or M and N are both odd, or M is 1: three variants of a Triton kernel."""
        inputs, block = self.inputs, self.round_shape(32, 32, 96)
        yield "sizes around tile edges", self.exact(131, 133, 160 + (self.sizes.k_multiple < 16))
        yield "one row", self.exact(1, 48, 35 * 32)
        if self.grouped:
            yield "empty and one-row groups", self.in_groups([0, 3, 0, 0, 1, 17, 0], 21, 96)
        ends = np.array([0, 1, 2, 30, 254, 253, 224, 126, 127])
        for side in self._scaled_sides():
            kind = inputs.kind(side)
            sweep = inputs.scale_sweep(side, block, ends if kind.is_mx else np.array([0, 1, 7, 8, 0x39, 0x7E]))
            yield "scale bytes", self.repeated(sweep)
        problem = self.fresh(inputs.gaussian, block)
        for side in () if self.finite else SIDES:
            for what in inputs.specials(side)[:1]:
                problem = inputs.spoiled(problem, side, what)
        yield "random data under scales from the data", problem

    def _scaled_sides(self) -> list[Side]:
        return [side for side in SIDES if self.inputs.kind(side).scaled]

    def _plain(self) -> Iterator[tuple[str, Problem]]:
        inputs, block = self.inputs, self.round_shape(32, 48, 128)
        # First, because it is the case in which a fault is hardest to mistake for another.
        yield "exact random data", self.fresh(inputs.dense, block)
        yield "exact random data", self.exact(19, 21, 5 * self.k_step)
        yield "exact random data under unit scales", self.fresh(partial(inputs.dense, unit_scales=True), block)
        yield "identity × identity", self.repeated(inputs.identity(self.round_shape(128, 128, 128)))
        yield "all ones", self.repeated(inputs.ones(block))
        yield "all ones", self.repeated(inputs.ones(self.round_shape(16, 16, 160)))
        for side in SIDES:
            for place in (0, self._rng.random(), 1):
                yield "one changed element", self.repeated(inputs.changed_element(side, block, place))
                if inputs.kind(side).scaled:
                    yield "one changed scale", self.repeated(inputs.changed_scale(side, block, place))

    def _groups(self) -> Iterator[tuple[str, Problem]]:
        if not self.grouped:
            return
        for label, sizes in _GROUPS:
            yield label, self.in_groups(sizes, int(self._rng.choice([16, 48, 21])), 3 * self.k_step)
        yield "whole tiles", self.in_groups([128, 0, 256, 128], 128, 128)
        for count in (2, 7, 8, 15, 16, 17, 31, 32, 33, 64, 65, 128, 129, 255, 256):
            sizes = self._rng.choice([0, 0, 1, 2, 3] if count > 33 else [0, 1, 2, 5, 16, 17], count).tolist()
            yield "many groups", self.in_groups([*sizes[:-1], 2], 16, 2 * self.k_step)

    def _values(self) -> Iterator[tuple[str, Problem]]:
        inputs, block = self.inputs, self.round_shape(32, 48, 128)
        for side in SIDES:
            kind = inputs.kind(side)
            count, k = min(len(kind.table), 256), 256 if kind.bits > 8 else 64
            shape = self.round_shape(count, k, k) if side == "a" else self.round_shape(k, count, k)
            for start in range(0, count, shape[SIDES.index(side)])[:16]:
                yield "every code", self.repeated(inputs.every_code(side, shape, start))
        m, n = (min(len(kind.table), 256) for kind in (inputs.a, inputs.b))
        yield "every pair of codes", self.repeated(inputs.every_pair(self.round_shape(m, n, 32)))
        for k in (32, 2880):
            yield "the largest elements", self.repeated(inputs.largest(self.round_shape(16, 16, k)))
        for k, places in ((96, (0, 0.5, 1)), (512, (0.3, 0, 0.6)), (2880, (0, 0.02, 1)), (2880, (0.1, 1, 0.9))):
            yield "large terms that cancel", self.repeated(inputs.cancelling(self.round_shape(16, 16, k), places))
        for side in self._scaled_sides():
            yield from self._scales(side)
        if inputs.a.is_wide and inputs.b.is_wide and not inputs.narrow:
            yield "subnormal results", self.repeated(inputs.subnormal_results(block))
        yield "huge, tiny and zero rows", self.fresh(inputs.uneven_rows, block)
        for side in () if self.finite else SIDES:
            for what in inputs.specials(side):
                # Among ones an infinity stays one, where mixed signs would turn it into the NaN that is wanted.
                yield f"{what} among ones", inputs.spoiled(self.repeated(inputs.ones(block)), side, what)
                for problem in (self.fresh(inputs.dense, block), self.exact(19, 21, 5 * self.k_step)):
                    yield f"{what} beside clean rows", inputs.spoiled(problem, side, what)

    def _scales(self, side: Side) -> Iterator[tuple[str, Problem]]:
        inputs, kind = self.inputs, self.inputs.kind(side)
        every = np.arange(kind.nan_scale)
        room = self.round_shape(128, 128, 128)
        step = min(room.m, room.n, BAND * -(-room.k // 32))
        for start in range(0, len(every), step):
            yield "every scale byte", self.repeated(inputs.scale_sweep(side, room, every[start : start + step]))
        block = self.round_shape(16, 16, 128)
        if kind.is_mx:
            yield "scale byte 0 under a large sum", self.repeated(inputs.lowest_scale(side, block))
            yield "subnormal values", self.repeated(inputs.scale_sweep(side, block, np.array([1, 0, 1, 2]), small=True))
            return
        for exponent in (-26, 18):
            yield "a far tensor scale", self.repeated(inputs.far_tensor_scale(side, block, exponent))
        picked = inputs.every_code(side, self.round_shape(64, 64, 32))
        uneven = picked.side(side).with_tensor_scale(self._rng.uniform(0.26, 0.49))
        yield "a tensor scale with all its bits", self.repeated(picked.with_side(side, uneven))

    def _shapes(self, level: Level) -> Iterator[tuple[str, Problem]]:
        rng, step = self._rng, self.k_step
        m_step, n_step = self.sizes.m_multiple, self.sizes.n_multiple

        def few(most: int = 6) -> int:
            return int(rng.integers(2, most))

        # Each small size is every remainder of every tile up to that size.
        count = 67 if max(m_step, n_step) < 8 else 17
        columns, blocks = rng.permutation(count) + 1, rng.permutation(count) % (35 if step <= 32 else 9) + 1
        small = [((i + 1) * m_step, columns[i] * n_step, blocks[i] * step) for i in range(count)]
        if count > 17:
            small += [(68 + i, 68 + j, (1 + i % 2) * step) for i, j in enumerate(rng.permutation(61).tolist())]
        small += [(1, 1, 1), (1, 1, 9 * step), (1, 48, 4 * step), (48, 1, 4 * step)]
        small += [(m, 16 * few(), 64 * few()) for m in (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48)]
        small += [(16, 16, blocks * step) for blocks in range(1, 35 if step <= 32 else 9)]
        if self.sizes.k_multiple < step:
            small += [(few(40), few(40), k) for k in range(1, 67)]
        edges = [(edge, 16 * few(), few() * step) for edge in TILE_EDGES]
        edges += [(few(40), edge, few() * step) for edge in TILE_EDGES]
        edges += [(m, n, few() * step) for m, n in zip(TILE_EDGES[:15], rng.permutation(TILE_EDGES[:15]), strict=True)]
        edges += [(size, size, 5 * step) for size in (129, 256, 257)]
        long_k = (1024, 1056, 2048 - 32, 2048, 2880, 4096, 4096 + 32, 8192 + 96)
        edges += [(few(20), 16 * few(4), k) for k in long_k] + [(1, 128, 2880), (16, 16, 16384 + 32)]
        large = [(4099, 16, step), (3, 4112, 2 * step), (1031, 1160, 3 * step), (304, 304, 2880)]
        if level == "exhaustive":
            large += [(65539, 16, step), (1, 65552, step), (2, 16, 131072 + step), (2053, 2064, 1056)]
            edges += [(m, n, few(12) * step) for m in TILE_EDGES[2::3] for n in TILE_EDGES[1::3]]
        for label, shapes in (("every small size", small), ("sizes around tile edges", edges), ("large sizes", large)):
            for shape in sorted({self.sizes.fit(*shape) for shape in shapes}, key=lambda s: (math.prod(s), s)):
                yield label, self.exact(*shape)

    def _rounded(self, modelled: Sequence[Shape]) -> Iterator[tuple[str, Problem]]:
        inputs = self.inputs
        for shape in (self.round_shape(64, 64, 256), self.sizes.fit(37, 75, 2880), self.round_shape(144, 144, 512)):
            yield "random data under unit scales", self.fresh(partial(inputs.gaussian, unit_scales=True), shape)
            yield "random data under scales from the data", self.fresh(inputs.gaussian, shape)
        yield "rounding errors alone", self.fresh(inputs.fingerprint, self.round_shape(48, 64, 512))
        for classes in (("subnormals",), ("spread", "zeros"), ("far scales",)):
            yield "any codes", self.fresh(partial(inputs.wild, classes=classes), self.round_shape(48, 64, 256))
        for shape in modelled:
            for problem in (
                inputs.gaussian(shape),
                inputs.wild(shape, ("subnormals", "zeros")),
                inputs.fingerprint(shape),
            ):
                plain = replace(problem, a=problem.a.with_tensor_scale(1), b=problem.b.with_tensor_scale(2.0**-10))
                yield "all bits of the identified accumulator", self.repeated(plain, groups=1)

    def from_data(self, tensor: Array, level: Level) -> Iterator[Case]:
        """The matrix as the weight under random activations, and times its own rows."""
        data = np.nan_to_num(tensor.astype(np.float32), nan=0.0, posinf=0.0, neginf=0.0)
        data = data.reshape(-1, data.shape[-1]) if data.ndim else data.reshape(1, 1)
        side = 48 if level == "quick" else 256
        shape = self.sizes.fit(side // 4, min(len(data), side), min(data.shape[1], 16 * side))
        columns = np.arange(shape.k) % max(data.shape[1], 1)
        for _ in range({"quick": 1, "standard": 2, "exhaustive": 8}[level] if data.size else 0):
            a, b = (data[self._rng.integers(0, len(data), rows)][:, columns] for rows in shape[:2])
            weight = self.inputs.b.quantized(b)
            yield self.repeated(replace(self.inputs.gaussian(shape), b=weight)).case()
            if level != "quick":
                yield self.repeated(Problem(self.inputs.a.quantized(a), weight)).case()
