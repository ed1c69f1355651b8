"""Which cases a subject gets: their order, their shapes, and for a grouped GEMM their groups."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.case import HUGE, Array, Case
from conformance._core.operation import Cases, Level, Operation
from conformance._core.picking import Pick, pick_generator, pick_size, pick_some
from conformance._core.signature import offsets_of
from conformance._core.tensor import Tensor
from conformance._stages.matmul import shapes
from conformance._stages.matmul.fingerprint import fingerprint
from conformance._stages.matmul.inputs import BAND, Inputs
from conformance._stages.matmul.problem import SIDES, Problem, Shape, Side
from conformance._stages.matmul.scales import exponent_range, in_unlike_groups, is_wide
from conformance._stages.matmul.simplifying import plainer_cases

Make = Callable[[Shape], Problem]

_FINITE_CLASSES = ("subnormals", "zeros", "spread", "far scales")
_NONFINITE_CLASSES = ("NaN scale", "NaN", "Inf")
_MOST_DRAWN_PRODUCTS = 1 << 24


class ProductCases(Cases):
    """Cases about values have sizes that are multiples of `grain`, so that a subject that refuses others gets them.

    `modelled` are the shapes at which the subject is held to all bits of an identified accumulator.
    """

    draws: Mapping[Level, int] = {"quick": 1, "standard": 60, "exhaustive": 500}

    def __init__(
        self, operation: Operation, inputs: Inputs, level: Level, grain: int, modelled: Sequence[Shape]
    ) -> None:
        self.inputs, self.level, self.grain, self._modelled = inputs, level, grain, modelled
        self._subject, self._signature = operation.subject, operation.signature
        self._m, self._n, self._k = map(self._signature.dimension, "mnk")
        self.grouped = self._signature.offsets is not None
        self.classes = _FINITE_CLASSES + (() if self._subject.finite else _NONFINITE_CLASSES)

    def using(self, rng: np.random.Generator, **changes: Any) -> "ProductCases":
        other = copy.copy(self)
        other.inputs = replace(self.inputs, rng=rng, **changes)
        return other

    def fit(self, m: int, n: int, k: int) -> Shape:
        return Shape(self._m.fit(m), self._n.fit(n), self._k.fit(k))

    def _fit_groups(self, sizes: Sequence[int]) -> Array:
        """Each group is a multiple of what M must be, and together they keep to its limit."""
        step = self._m.multiple
        rounded = -(-np.asarray(sizes)[: self._signature.dimension("groups").limit] // step) * step
        ends = np.minimum(np.cumsum(rounded), self._m.limit // step * step)
        ends[-1] = max(ends[-1], step)
        return np.asarray(np.diff(ends, prepend=0))

    @property
    def _rng(self) -> np.random.Generator:
        return self.inputs.rng

    @property
    def k_step(self) -> int:
        """Whole blocks that the subject admits."""
        blocks = [math.lcm(kind.width, kind.block) for kind in (self.inputs.a, self.inputs.b) if kind.scaled]
        return math.lcm(self._k.multiple, *blocks or [16])

    def round_shape(self, m: int, n: int, k: int) -> Shape:
        return self.fit(*(size + -size % self.grain for size in (m, n, k)))

    def _split(self, m: int, groups: int) -> Array:
        """Group sizes that add up to m, none of them empty."""
        step = math.lcm(self._m.multiple, self.grain if self.grain > 16 and m % self.grain == 0 else 1)
        cuts = self._rng.permutation(np.arange(step, m, step))[
            : min(groups, self._signature.dimension("groups").limit) - 1
        ]
        return np.diff([0, *np.sort(cuts), m])

    def _in_listed_sizes(self, sizes: Array) -> Array:
        """With more rows in the largest group, and with empty groups, where only some sizes are admitted."""
        sizes = np.array(sizes)
        if self._m.sizes and sizes.any():
            sizes[sizes.argmax()] += self._m.fit(sizes.sum()) - sizes.sum()
        if not (empty := self._signature.dimension("groups").fit(len(sizes)) - len(sizes)):
            return sizes
        return np.insert(sizes, self._rng.integers(len(sizes) == 1, len(sizes) + 1, empty), 0)

    def repeated(self, problem: Problem, groups: int = 3) -> Problem:
        """For a grouped subject, each group's weight is the same rows in another order."""
        if not self.grouped:
            return problem
        sizes, n = self._in_listed_sizes(self._split(problem.shape.m, groups)), problem.shape.n
        order = (np.arange(n) + np.arange(len(sizes))[:, None]).ravel() % n
        return Problem(problem.a, problem.b.rows(order).stacked(len(sizes)), offsets_of(sizes))

    def fresh(self, make: Make, shape: Shape, groups: Array | None = None) -> Problem:
        """For a grouped subject, each group has a weight and a tensor scale of its own."""
        if not self.grouped:
            return make(shape)
        sizes = self._split(shape.m, int(self._rng.integers(2, 4))) if groups is None else groups
        sizes = self._in_listed_sizes(sizes)
        problem = make(Shape(int(sizes.sum()), shape.n * len(sizes), shape.k))
        return Problem(problem.a, in_unlike_groups(problem.b, len(sizes)), offsets_of(sizes))

    def exact(self, m: int, n: int, k: int) -> Problem:
        return self.fresh(self.inputs.dense, self.fit(m, n, k))

    @property
    def has_layouts(self) -> bool:
        return any(map(self.has_scale_layout, SIDES))

    def has_scale_layout(self, side: Side) -> bool:
        return self._signature.inputs[SIDES.index(side)].layouts[1] is not None

    def in_whole_tiles(self) -> Problem:
        """Dense data that no layout pads."""
        a, b = self._signature.inputs[:2]
        shape = self.fit(a.whole_rows, b.whole_rows, 2 * math.lcm(a.tile[1], b.tile[1], self.k_step))
        return self.fresh(self.inputs.dense, shape, np.array([shape.m]))

    def in_groups(self, sizes: Sequence[int], n: int, k: int) -> Problem:
        return self.fresh(self.inputs.dense, self.fit(1, n, k), self._fit_groups(sizes))

    def wiring(self) -> Case:
        """The same before and after calibration, and exact in the narrowest accumulator."""
        cases = self.using(np.random.default_rng(0), bits=11, bare_bits=11, narrow=True)
        problem = cases.inputs.dense(self.round_shape(16, 32, 64), unit_scales=True)
        return cases.repeated(problem, groups=1).case("the wiring case")

    def ordinary(self, rng: np.random.Generator) -> Case:
        level = self.level
        most = 46 if level == "quick" or rng.random() < 0.8 else 140
        m, n = (int(size) | 1 for size in rng.integers(17, most, 2))
        k = 32 * int(rng.choice([3, 5] if level == "quick" else [3, 5, 7, 9, 11]))
        if self.grain > 16 or (self._k.multiple < 16 and level != "quick" and rng.random() < 0.3):
            m, n, k = self.round_shape(m, n, k) if self.grain > 16 else (m, n, k + 7)
        # Past the first tile of scales.
        m, n = (size + kind.height // 2 * 2 for size, kind in ((m, self.inputs.a), (n, self.inputs.b)))
        return self.using(rng).exact(m, n, k).case()

    def directed(self, rng: np.random.Generator) -> Iterator[Case]:
        return (problem.case(label) for label, problem in self.using(rng)._directed())

    def large_sizes(self) -> list[dict[str, int]]:
        fit, most = self.round_shape if self.grain > 16 else self.fit, self._signature.dimensions[0].limit
        found = {(min(groups, most), *fit(*shape)): None for groups, *shape in shapes.large(self.level, self.grouped)}
        names = [dimension.name for dimension in self._signature.dimensions]
        return [dict(zip(names, sizes[-len(names) :], strict=True)) for sizes in found]

    def pattern(self, sizes: Mapping[str, int], rng: np.random.Generator) -> Case:
        cases, groups = self.using(rng), sizes.get("groups", 1)
        rows = 32 if sizes["k"] < 1 << 13 and groups < 16 else 16 if sizes["k"] < 1 << 15 else 3
        fit = self.round_shape if self.grain > 16 else self.fit
        m, n = (max(rows, min(3, rows // 8) * kind.height) for kind in (self.inputs.a, self.inputs.b))
        shape = fit(min(sizes["m"], max(m, 2 * groups * self._m.multiple)), min(sizes["n"], n), sizes["k"])
        make = cases.inputs.dense_at_any_size if m + n > 2 * rows else cases.inputs.dense
        return cases.fresh(make, shape, cases._split(shape.m, groups) if self.grouped else None).case()

    def huge(self, rng: np.random.Generator) -> Iterator[Case]:
        """First a and the result pass 2^31 elements together, and then b does. One group has all the rows."""
        cases, (a, b) = self.using(rng), self._signature.inputs[:2]
        for name, sizes in (("a", (3 * a.whole_rows, 1024, 1024)), ("b", (16, 3 * b.whole_rows, 8192))):
            shape = self.round_shape(*sizes)
            problem = cases.fresh(
                cases.inputs.dense_at_any_size, shape, self._fit_groups([0, shape.m]) if self.grouped else None
            )
            yield problem.case().with_views({name: HUGE})

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        (m, n, k), groups = self._drawn_sizes(pick, up_to_limits)
        cases = self.using(pick_generator(pick))
        inputs = cases.inputs
        wild = partial(inputs.wild, classes=pick_some(pick, classes, range(4)))
        makers: list[Make] = [inputs.dense, wild, inputs.dense, inputs.gaussian, inputs.uneven_rows]
        sizes = self._fit_groups(groups) if self.grouped else None
        m = m if sizes is None else int(sizes.sum())
        k = min(k, _MOST_DRAWN_PRODUCTS // (max(m, 16 * len(groups)) * n))
        fit = self.round_shape if self.grain > 16 else self.fit
        return cases.fresh(pick(makers), fit(m, n, k), sizes).case()

    def _drawn_sizes(self, pick: Pick, up_to_limits: bool) -> tuple[Shape, list[int]]:
        counts = range(1, 10) if self.grouped else [0]
        if up_to_limits:
            shape = Shape(*(pick_size(pick, dimension.limit) for dimension in (self._m, self._n, self._k)))
            return shape, [pick_size(pick, shape.m + 1) - 1 for _ in range(pick(counts))]
        if self.level == "quick":
            groups = [*(pick([0, 2, 4, 18]) for _ in range(pick(counts[:3]))), 3]
            return Shape(pick(range(3, 62, 2)), pick(range(3, 62, 2)), 32 * pick(range(2, 8))), groups
        m, n = (pick(pick([range(1, 49), shapes.TILE_EDGES[:15], range(16, 320, 16)])) for _ in "mn")
        blocks = 25 if self.k_step <= 32 else 7
        k = pick(pick([range(self.k_step, blocks * self.k_step, self.k_step), range(1, 3001)]))
        return Shape(m, n, k), [pick(pick([[0], range(1, 21), shapes.TILE_EDGES[:8]])) for _ in range(pick(counts))]

    def simpler(self, case: Case) -> Iterator[Case]:
        return plainer_cases(self._signature, case, self.inputs.span)

    def _directed(self) -> Iterator[tuple[str, Problem]]:
        if self.level == "quick":
            yield from self._quick()
        for _ in range({"quick": 0, "standard": 1, "exhaustive": 3}[self.level]):
            for part in (self._plain, self._tiles, self._groups, self._values, self._shapes, self._rounded):
                yield from part()
        for side in (side for side in SIDES if self.inputs.kind(side).has_signed_scales):
            problem = self.fresh(self.inputs.dense, self.round_shape(32, 32, 96))
            yield "negative scales", problem.with_side(side, problem.side(side).with_negative_scales())
        if self._subject.options.get("empty"):
            m, n, k = self.round_shape(16, 32, 64)
            for shape in (Shape(0, n, k), Shape(m, 0, k), Shape(m, n, 0)):
                yield "an empty axis", self.fresh(self.inputs.dense, shape, np.array([0, shape.m]))

    def _quick(self) -> Iterator[tuple[str, Problem]]:
        """Sizes are all multiples of 16, or M and N are both odd, or M is 1: three variants of a Triton kernel."""
        inputs, block = self.inputs, self.round_shape(32, 32, 96)
        step, (a_tile, b_tile) = self.k_step, (operand.tile for operand in self._signature.inputs[:2])
        # An odd number of blocks, which reaches into the third tile of any layout.
        k = (max(160, 2 * a_tile[1], 2 * b_tile[1]) // step | 1) * step + (self._k.multiple < 16)
        yield "sizes around tile edges", self.exact(max(131, 2 * a_tile[0] + 3), max(133, 2 * b_tile[0] + 5), k)
        yield "one row", self.exact(1, 48, (1120 // step | 1) * step)
        yield "a long sum", self.exact(*self.round_shape(48, 128, 1)[:2], (1024 // step | 1) * step)
        if self.grouped:
            yield "empty and one-row groups", self.in_groups([0, 3, 0, 0, 1, 17, 0], 21, 96)
            # Each group is at least one tile, and these are more than a GPU has processors.
            yield "many groups", self.in_groups([1] * 160, 16, 32)
        ends = np.array([0, 1, 2, 30, 254, 253, 224, 126, 127])
        for side in self._scaled_sides():
            if not self._sweeps_bytes(side):
                yield "any scales", self.repeated(inputs.scales_near(side, block, -6))
                continue
            scale_bytes = ends if is_wide(inputs.kind(side)) else np.array([0, 1, 7, 8, 0x39, 0x7E])
            yield "scale bytes", self.repeated(inputs.scale_sweep(side, block, scale_bytes))
        yield from itertools.islice(self._tiles(), 2)
        problem = self.fresh(inputs.gaussian, block)
        for side in () if self._subject.finite else SIDES:
            for what in inputs.specials(side)[:1]:
                problem = inputs.spoiled(problem, side, what)
        yield "random data under scales from the data", problem

    def _sweeps_bytes(self, side: Side) -> bool:
        """Whether each row can have a scale byte of its own, and meet its opposite."""
        inputs = self.inputs
        return not inputs.kind(side).has_wide_scales and inputs.a.runs_are_blocks and inputs.b.runs_are_blocks

    def _tiles(self) -> Iterator[tuple[str, Problem]]:
        """Squares and oblongs of tiles, since a transpose passes the one and a wrong pitch the other."""
        heights = self.inputs.a.height, self.inputs.b.height
        for down, across in ((3, 3), (2, 3), (3, 2), (5, 4)) if max(heights) > 1 else ():
            m, n = (down * height - 1 if height > 1 else 19 for height in heights)
            yield (
                "several tiles of scales",
                self.exact(*(self.round_shape if self.grain > 16 else Shape)(m, n, across * self.k_step)),
            )

    def _scaled_sides(self) -> list[Side]:
        return [side for side in SIDES if self.inputs.kind(side).scaled]

    def _plain(self) -> Iterator[tuple[str, Problem]]:
        inputs, block = self.inputs, self.round_shape(32, 48, max(128, 2 * self.k_step))
        # First, because it is the case in which a fault is hardest to bug for another.
        yield "exact random data", self.fresh(inputs.dense, block)
        yield "exact random data", self.exact(19, 21, 5 * self.k_step)
        yield "exact random data under unit scales", self.fresh(partial(inputs.dense, unit_scales=True), block)
        if inputs.a.has_wide_scales or inputs.b.has_wide_scales:
            yield "exact random data under powers of two", self.fresh(partial(inputs.dense, powers=True), block)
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
        for label, sizes in shapes.GROUPS:
            yield label, self.in_groups(sizes, int(self._rng.choice([16, 48, 21])), 3 * self.k_step)
        yield "whole tiles", self.in_groups([128, 0, 256, 128], 128, 128)
        for count in (2, 7, 8, 15, 16, 17, 31, 32, 33, 64, 65, 128, 129, 255, 256):
            sizes = self._rng.choice([0, 0, 1, 2, 3] if count > 33 else [0, 1, 2, 5, 16, 17], count).tolist()
            yield "many groups", self.in_groups([*sizes[:-1], 2], 16, 2 * self.k_step)

    def _values(self) -> Iterator[tuple[str, Problem]]:
        inputs, block = self.inputs, self.round_shape(32, 48, 128)
        for side in SIDES:
            kind = inputs.kind(side)
            count, k = min(len(kind.table), 256), 256 if kind.element.bits > 8 else 64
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
        if is_wide(inputs.a) and is_wide(inputs.b) and not inputs.narrow:
            yield "subnormal results", self.repeated(inputs.subnormal_results(block))
        yield "huge, tiny and zero rows", self.fresh(inputs.uneven_rows, block)
        for side in () if self._subject.finite else SIDES:
            for what in inputs.specials(side):
                # Among ones an infinity stays one, where mixed signs would turn it into the NaN that is wanted.
                yield f"{what} among ones", inputs.spoiled(self.repeated(inputs.ones(block)), side, what)
                for problem in (self.fresh(inputs.dense, block), self.exact(19, 21, 5 * self.k_step)):
                    yield f"{what} beside clean rows", inputs.spoiled(problem, side, what)

    def _scales(self, side: Side) -> Iterator[tuple[str, Problem]]:
        inputs, kind, block = self.inputs, self.inputs.kind(side), self.round_shape(16, 16, 128)
        if self._sweeps_bytes(side):
            every, room = np.arange(kind.nan_scale), self.round_shape(128, 128, 128)
            step = min(room.m, room.n, BAND * -(-room.k // inputs.span))
            for start in range(0, len(every), step):
                yield "every scale byte", self.repeated(inputs.scale_sweep(side, room, every[start : start + step]))
        else:
            room, (least, most) = self.round_shape(48, 48, 4 * self.k_step), exponent_range(kind)
            for exponent in dict.fromkeys(np.clip([-6, -12, 0, -20, 12, -45, 40, -100, 100], least, most).tolist()):
                yield "any scales", self.repeated(inputs.scales_near(side, room, exponent))
            yield "zero scales", self.repeated(inputs.scales_near(side, room, -3, zeros=True))
        if not kind.scale.has_zero:
            yield "scale byte 0 under a large sum", self.repeated(inputs.lowest_scale(side, block))
            if self._sweeps_bytes(side):
                sweep = inputs.scale_sweep(side, block, np.array([1, 0, 1, 2]), small=True)
                yield "subnormal values", self.repeated(sweep)
        if not kind.has_tensor_scale:
            return
        for exponent in (-26, 18):
            yield "a far tensor scale", self.repeated(inputs.far_tensor_scale(side, block, exponent))
        picked = inputs.every_code(side, self.round_shape(64, 64, 32))
        uneven = picked.side(side).with_tensor_scale(self._rng.uniform(0.26, 0.49))
        yield "a tensor scale with all its bits", self.repeated(picked.with_side(side, uneven))

    def _shapes(self) -> Iterator[tuple[str, Problem]]:
        multiples = Shape(self._m.multiple, self._n.multiple, self._k.multiple)
        for label, wanted in shapes.directed(self.level, multiples, self.k_step, self._rng).items():
            for shape in sorted({self.fit(*shape) for shape in wanted}, key=lambda s: (math.prod(s), s)):
                yield label, self.exact(*shape)

    def _rounded(self) -> Iterator[tuple[str, Problem]]:
        inputs = self.inputs
        for shape in (self.round_shape(64, 64, 256), self.fit(37, 75, 2880), self.round_shape(144, 144, 512)):
            yield "random data under unit scales", self.fresh(partial(inputs.gaussian, unit_scales=True), shape)
            yield "random data under scales from the data", self.fresh(inputs.gaussian, shape)
        yield "rounding errors alone", self.fresh(partial(fingerprint, inputs), self.round_shape(48, 64, 512))
        for classes in (("subnormals",), ("spread", "zeros"), ("far scales",)):
            yield "any codes", self.fresh(partial(inputs.wild, classes=classes), self.round_shape(48, 64, 256))
        for shape in self._modelled:
            for problem in (
                inputs.gaussian(shape),
                inputs.wild(shape, ("subnormals", "zeros")),
                fingerprint(inputs, shape),
            ):
                plain = replace(problem, a=problem.a.with_tensor_scale(1), b=problem.b.with_tensor_scale(2.0**-10))
                yield "all bits of the identified accumulator", self.repeated(plain, groups=1)

    def from_data(self, tensor: Array, rng: np.random.Generator) -> Iterator[Case]:
        """The matrix as the weight under random activations, and times its own rows."""
        cases, data = self.using(rng), np.nan_to_num(tensor.astype(np.float32), nan=0.0, posinf=0.0, neginf=0.0)
        side = 48 if self.level == "quick" else 256
        shape = self.fit(side // 4, min(len(data), side), min(data.shape[1], 16 * side))
        columns = np.arange(shape.k) % data.shape[1]
        for _ in range({"quick": 1, "standard": 2, "exhaustive": 8}[self.level]):
            a, b = (data[rng.integers(0, len(data), rows)][:, columns] for rows in shape[:2])
            weight = Tensor.quantized(self.inputs.b, b)
            yield cases.repeated(replace(cases.inputs.gaussian(shape), b=weight)).case()
            if self.level != "quick":
                yield cases.repeated(Problem(Tensor.quantized(self.inputs.a, a), weight)).case()
