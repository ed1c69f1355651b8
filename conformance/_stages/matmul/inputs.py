"""Operands for a dense product of any shape, each kind built to show one sort of fault."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor
from conformance._stages.matmul.problem import SIDES, Problem, Shape, Side

# Scale bytes per block of a sweep: few enough that each of them, met by any other's opposite, stays normal.
BAND = 32


@dataclass(frozen=True)
class Inputs:
    """`bits` is what an exact sum may span. With `narrow`, results must lie in the range of float16."""

    a: Kind
    b: Kind
    bits: int
    narrow: bool
    rng: np.random.Generator

    @property
    def span(self) -> int:
        """A run along K that holds whole blocks of both sides."""
        return math.lcm(32, self.a.width, self.b.width)

    def _per_block(self, per_span: Array, kind: Kind, k: int) -> Array:
        return np.repeat(per_span, self.span // kind.width)[: kind.blocks(k)]

    def kind(self, side: Side) -> Kind:
        return self.a if side == "a" else self.b

    def _roles(self, side: Side, shape: Shape) -> tuple[Kind, int, Kind, int]:
        """The kind and the rows of `side`, then those of the other side."""
        return (self.a, shape.m, self.b, shape.n) if side == "a" else (self.b, shape.n, self.a, shape.m)

    @staticmethod
    def _paired(side: Side, own: Tensor, other: Tensor) -> Problem:
        return Problem(own, other) if side == "a" else Problem(other, own)

    def _signs(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        return self.rng.integers(0, 2, shape) * 2.0 - 1 if kind.element.signed else np.ones(shape)

    # Exact in any order

    def dense(self, shape: Shape, unit_scales: bool = False) -> Problem:
        """Random integers under random scales, as wide as keeps every partial sum exact."""
        kinds = self.a, self.b
        # Per side: bits of the integers, of the scales' spread, and of the scales' mantissas.
        spent = [[2, int(kind.scaled and not unit_scales), 0] for kind in kinds]
        most = [
            [_widest(kind), 3 * use[1], 4 * use[1] * has_fine_scales(kind)]
            for kind, use in zip(kinds, spent, strict=True)
        ]
        spare = self.bits - (max(shape.k, 1) - 1).bit_length() + (shape.k >= 64) - sum(map(sum, spent))
        for _, (what, side) in zip(range(60), cycle([(0, 1), (0, 0), (0, 1), (0, 0), (2, 1), (2, 0), (1, 1), (1, 0)])):
            cost = 4 if what == 2 else 1
            if spare >= cost and spent[side][what] < most[side][what]:
                spent[side][what] += cost
                spare -= cost
        # Scales that rise along K on one side and fall on the other cost nothing.
        reach = (
            0
            if unit_scales
            else min(4 if is_wide(kind) else int(kind.scaled or not kind.element.is_integer) for kind in kinds)
        )
        drift = self.rng.integers(-reach, reach + 1, -(-shape.k // self.span))
        a = self._integers(self.a, shape.m, shape.k, spent[0], None if unit_scales else drift)
        b = self._integers(self.b, shape.n, shape.k, spent[1], None if unit_scales else -drift)
        if spare < 0:
            a = a.with_codes(a.codes * (self.rng.random(a.codes.shape) < 2.0**spare))
        return Problem(a, b) if unit_scales else Problem(a.with_tensor_scale(4), b.with_tensor_scale(1 / 8))

    def dense_at_any_size(self, shape: Shape) -> Problem:
        """A large one repeats a few rows, so that it is as cheap to make and to judge."""
        if (shape.m + shape.n) * shape.k + shape.m * shape.n < 1 << 18:
            return self.dense(shape)
        few = self.dense(Shape(min(shape.m, 32), min(shape.n, 32), shape.k))
        return Problem(few.a.rows(self.rng.permutation(shape.m) % 32), few.b.rows(self.rng.permutation(shape.n) % 32))

    def _integers(self, kind: Kind, rows: int, k: int, spent: list[int], drift: Array | None) -> Tensor:
        width, spread, mantissa_bits = spent
        top = math.floor(math.log2(kind.max)) + 1
        if kind.element.is_integer and not kind.scaled:
            unit = 1.0
        elif kind.scaled and drift is not None:
            unit = 2.0 ** min(0, top - width)
        else:
            unit = max(2.0 ** (min(2, top) - width), kind.least)
        integers = self.rng.integers(1 - (1 << width) if kind.element.signed else 0, 1 << width, (rows, k), np.int16)
        codes = kind.encode(np.arange(-(1 << width), 1 << width) * unit).take(integers + (1 << width))
        if drift is None or (kind.element.is_integer and not kind.scaled):
            return Tensor.of_codes(kind, codes, 0)
        exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(k))) + self.rng.integers(-1, 1, (rows, 1))
        exponents += self._per_block(drift, kind, k)
        if not kind.scaled:
            return Tensor.of_values(kind, kind.table.take(codes), exponents)
        exponents += (3 if has_fine_scales(kind) else 2) - width - int(math.log2(unit))
        matrix = Tensor.of_codes(kind, codes, exponents)
        if mantissa_bits:
            matrix = matrix.with_scales(matrix.scales | self.rng.integers(0, 8, exponents.shape, np.uint8))
        return matrix

    def ones(self, shape: Shape) -> Problem:
        return Problem(
            Tensor.of_values(self.a, np.ones((shape.m, shape.k))), Tensor.of_values(self.b, np.ones((shape.n, shape.k)))
        )

    def identity(self, shape: Shape) -> Problem:
        return Problem(
            Tensor.of_values(self.a, _one_hot(shape.m, shape.k)), Tensor.of_values(self.b, _one_hot(shape.n, shape.k))
        )

    def changed_element(self, side: Side, shape: Shape, place: float) -> Problem:
        """Ones, but for a zero at the share `place` of the way through the operand."""
        problem = self.ones(shape)
        codes = problem.side(side).codes
        codes.flat[round(place * (codes.size - 1))] = 0
        return problem

    def changed_scale(self, side: Side, shape: Shape, place: float, byte: int | None = None) -> Problem:
        problem = self.ones(shape)
        matrix = problem.side(side)
        doubled = matrix.kind.power_scales(1)
        matrix.scales.flat[round(place * (matrix.scales.size - 1))] = doubled if byte is None else byte
        return problem

    def every_code(self, side: Side, shape: Shape, start: int = 0) -> Problem:
        """The other side picks one element for each output. Down a lane, codes follow each other from `start`."""
        kind, rows, other, other_rows = self._roles(side, shape)
        finite = kind.codes_where(np.isfinite(kind.table))
        lanes = np.arange(shape.k) * (rows if kind.element.bits > 8 else 7)
        codes = finite[(start + np.arange(rows)[:, None] + lanes) % len(finite)]
        own = Tensor.of_codes(kind, codes, self.rng.integers(-2, 1, (rows, kind.blocks(shape.k))))
        return self._paired(side, own, Tensor.of_values(other, _one_hot(other_rows, shape.k)))

    def every_pair(self, shape: Shape) -> Problem:
        """One product for each output, of any two codes."""
        lane = self.rng.integers(shape.k)
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            finite = kind.codes_where(np.abs(kind.table) < 2**16)
            if kind.element.bits > 8:
                finite = self.rng.choice(
                    kind.codes_where((np.abs(kind.table) < 16) & (np.abs(kind.table) > 2**-8)), rows
                )
            codes = np.zeros((rows, shape.k), finite.dtype)
            codes[:, lane] = np.resize(finite, rows)
            matrices.append(Tensor.of_codes(kind, codes, 0))
        return Problem(matrices[0], matrices[1])

    def scale_sweep(self, side: Side, shape: Shape, scale_bytes: Array, small: bool = False) -> Problem:
        """A byte for each row of `side`, and its opposite in that row of the other side. Each band has its own block.

        An output has one product, so it does not matter when a kernel applies the scales. `small` elements make the
        values under the lowest bytes subnormal.
        """
        kind, rows, other, other_rows = self._roles(side, shape)
        bands = np.unique(scale_bytes // BAND, return_inverse=True)[1]
        scale_bytes, bands = scale_bytes[self.span * bands < shape.k], bands[self.span * bands < shape.k]
        own_bytes, own_block = np.resize(scale_bytes, rows)[:, None], np.resize(bands, rows)[:, None]
        sizes = self.rng.choice([0.5, 1, 1.5] if small else [2, 3, 4, 6], (rows, shape.k))
        if is_wide(kind):
            sizes = np.where((own_bytes > 250) | (kind.max < 2), self.rng.choice([1, 1.5], sizes.shape), sizes)
        inside = np.arange(shape.k) // self.span == own_block
        own = Tensor.of_values(kind, sizes * self._signs(kind, sizes.shape) * inside)
        own = own.with_scales(np.where(inside[:, :: kind.width], own_bytes, kind.unit_scale))

        exponents = np.frexp(kind.scale_table[np.resize(scale_bytes, other_rows)])[1] - 1
        lanes = np.minimum(np.resize(bands, other_rows) * self.span + self.rng.integers(0, 32, other_rows), shape.k - 1)
        picks = np.arange(shape.k) == lanes[:, None]
        picked_block = np.arange(other.blocks(shape.k)) == lanes[:, None] // other.width
        opposite = np.clip(-exponents, *exponent_range(other))[:, None] * picked_block
        return self._paired(side, own, Tensor.of_values(other, picks * 1.0, opposite))

    def lowest_scale(self, side: Side, shape: Shape) -> Problem:
        """Large elements under byte 0, times values so large that only the finished sum is of ordinary size."""
        kind, rows, other, other_rows = self._roles(side, shape)
        top = math.floor(math.log2(kind.max))
        exponent = min(127 - (shape.k - 1).bit_length() - top, exponent_range(other)[1])
        own = Tensor.of_values(kind, np.full((rows, shape.k), 2.0**top), -127)
        return self._paired(side, own, Tensor.of_values(other, np.ones((other_rows, shape.k)), exponent))

    def subnormal_results(self, shape: Shape) -> Problem:
        a = Tensor.of_values(self.a, _one_hot(shape.m, shape.k), self.rng.integers(-66, -60, (shape.m, 1)))
        return Problem(a, Tensor.of_values(self.b, self.rng.choice([1, 1.5], (shape.n, shape.k)), -65))

    def largest(self, shape: Shape) -> Problem:
        """Large positive elements, and for nvfp4 the largest scale, so that sums are large before they are scaled."""
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            top = 64.0 if kind.element.bits > 8 else kind.max
            sizes = top - self.rng.integers(0, 2, (rows, shape.k)) * (
                kind.least if kind.element.is_integer else top / 2
            )
            sizes[:1] = top
            matrix = Tensor.of_values(kind, sizes, -math.floor(math.log2(top)) if kind.scaled and is_wide(kind) else 0)
            if kind.has_tensor_scale:
                matrix = matrix.with_scales(np.full_like(matrix.scales, kind.scale.max_code)).with_tensor_scale(
                    2.0**-10
                )
            matrices.append(matrix)
        return Problem(matrices[0], matrices[1])

    def cancelling(self, shape: Shape, places: tuple[float, float, float]) -> Problem:
        """A large term, a small one and the large one's negative, at these shares of K. The small one must survive."""
        large, small, negative = (round(place * (shape.k - 1)) for place in places)
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            top = min(8 if self.bits > 11 else 4, exponent_range(kind)[1])
            elements, exponents = np.zeros((rows, shape.k)), np.full((rows, kind.blocks(shape.k)), top)
            elements[:, [large, small, negative]] = 1
            exponents[:, small // kind.width] -= (self.bits - 2) // 2 - np.arange(rows) % (self.bits // 2)
            matrices.append(Tensor.of_values(kind, elements, exponents))
        side = int(not self.a.element.signed)
        if matrices[side].kind.element.signed:
            matrices[side] = matrices[side].negated(np.arange(shape.k) == negative)
        return Problem(matrices[0], matrices[1])

    def far_tensor_scale(self, side: Side, shape: Shape, exponent: int) -> Problem:
        """A tensor scale beyond the range of float16, made up for by the other side where that can be done."""
        problem = self.dense(shape)
        own, other = (problem.side(name) for name in (SIDES if side == "a" else SIDES[::-1]))
        other = _shifted(other, np.array(-exponent)) if is_wide(other.kind) else other
        return self._paired(side, own.with_tensor_scale(2.0**exponent), other.with_tensor_scale(2.0 ** (-exponent - 2)))

    def uneven_rows(self, shape: Shape) -> Problem:
        """Neighbouring rows that are huge, tiny and zero."""
        problem = self.dense(shape)
        for side in SIDES:
            matrix = problem.side(side)
            if is_wide(matrix.kind):
                matrix = _shifted(matrix, self.rng.choice([-40, 0, 0, 40], (len(matrix.codes), 1)))
            problem = problem.with_side(side, matrix.zero(-2, self.rng.random(len(matrix.codes)) < 0.1))
        return problem

    def spoiled(self, problem: Problem, side: Side, what: str) -> Problem:
        """With a NaN scale, NaN or Inf in a few rows. The last stays clean, so that a read past it still shows."""
        matrix = problem.side(side)
        kind, rows = matrix.kind, matrix.codes.shape[-2]
        if what == "NaN scale":
            array, choices = matrix.scales.copy(), np.array([kind.nan_scale])
        else:
            array = matrix.codes.copy()
            choices = kind.codes_where(np.isnan(kind.table) if what == "NaN" else np.isinf(kind.table))
        chosen = self.rng.permutation(max(rows - 1, 1))[: 1 + rows // 6]
        places = self.rng.integers(0, array.shape[-1], len(chosen))
        places[:2] = (0, array.shape[-1] - 1)[: len(chosen)]
        (array if array.ndim == 2 else array[len(array) // 2])[chosen, places] = self.rng.choice(choices, len(chosen))
        return problem.with_side(side, matrix.with_scales(array) if what == "NaN scale" else matrix.with_codes(array))

    def specials(self, side: Side) -> list[str]:
        kind = self.kind(side)
        present = {"NaN scale": kind.scaled, "NaN": np.isnan(kind.table).any(), "Inf": np.isinf(kind.table).any()}
        return [what for what, has in present.items() if has]

    # Rounded, and so judged by a model or the bound

    def gaussian(self, shape: Shape, unit_scales: bool = False) -> Problem:
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            x = self.rng.standard_normal((rows, shape.k), np.float32)
            if unit_scales and kind.scaled:
                matrices.append(Tensor.of_values(kind, x))
            else:
                sizes = np.exp2(self.rng.uniform(-3, 1, (rows, kind.blocks(shape.k))), dtype=np.float32)
                matrices.append(Tensor.quantized(kind, x * kind.per_element(sizes, shape.k)))
        return Problem(matrices[0], matrices[1])

    def wild(self, shape: Shape, classes: Collection[str]) -> Problem:
        """Any finite codes, with the named classes of values and scales."""
        both_wide = is_wide(self.a) and is_wide(self.b)
        drift = self.rng.integers(-70, 71, -(-shape.k // self.span)) * (both_wide and "far scales" in classes)
        matrices = []
        for kind, rows, sign in ((self.a, shape.m, 1), (self.b, shape.n, -1)):
            sizes = np.abs(kind.table)
            top = (
                kind.max
                if kind.element.is_integer or (kind.element.bits <= 8 and (kind.scaled or not self.narrow))
                else 8.0
            )
            least = 0.0 if "subnormals" in classes else kind.least_normal
            pool = kind.codes_where((sizes <= top) & (sizes >= max(least, 2.0**-24 * (kind.element.bits > 8))))
            codes = self.rng.choice(pool, (rows, shape.k))
            if "zeros" in classes:
                codes *= kind.per_element(self.rng.random((rows, kind.blocks(shape.k))) < 0.6, shape.k)
                codes *= self.rng.random(codes.shape) < 0.5
            spread = 20 if "spread" in classes else 2
            exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(shape.k))) + 2 - math.floor(math.log2(top))
            matrix = Tensor.of_codes(kind, codes, exponents)
            if has_fine_scales(kind):
                matrix = matrix.with_scales(
                    self.rng.integers(0 if "subnormals" in classes else 8, 0x7F, exponents.shape)
                )
                matrix = matrix.with_tensor_scale(self.rng.uniform(1, 2) * 2.0**-10)
            matrices.append(_shifted(matrix, sign * self._per_block(drift, kind, shape.k)) if both_wide else matrix)
        problem = Problem(matrices[0], matrices[1])
        for side in SIDES:
            for what in self.specials(side):
                problem = self.spoiled(problem, side, what) if what in classes else problem
        return problem

    def fingerprint(self, shape: Shape) -> Problem:
        """Data whose result depends on every detail of the accumulator.

        The second half of K undoes the first, so what comes out is the rounding error alone, and shows in an output of
        any precision. In every other column small terms replace some pairs of blocks, so that the halves do not round
        alike, and every eighth undoes nothing. Rows differ in their spread of exponents, and the last are subnormal.
        """
        half = shape.k // (2 * self.span) * self.span
        mirror = np.arange(shape.k)
        mirror[half : 2 * half] = (
            np.arange(half).reshape(-1, self.span)[self.rng.permutation(half // self.span)].ravel()
        )
        a = self._spread_rows(self.a, shape.m, shape.k).take(-1, mirror)
        b, plain, small = (self._spread_rows(self.b, shape.n, shape.k, lower) for lower in (0, 0, 14))
        if not self.b.element.signed:
            return Problem(a, b)
        column = np.arange(shape.n)[:, None]
        b = b.take(-1, mirror).negated(mirror != np.arange(shape.k))
        b = _mixed(b, small, (column % 2 == 1) & ((mirror // self.span + column // 2) % 2 == 0))
        return Problem(a, _mixed(b, plain, np.broadcast_to(column % 8 == 2, b.codes.shape)))

    def _spread_rows(self, kind: Kind, rows: int, k: int, lower: int = 0) -> Tensor:
        spread = np.resize([8, 4, 12, 8, 1, 24, 6], rows)[:, None]
        top = min(kind.max, 4.0 if kind.element.bits > 8 or kind.scaled else 16.0 if self.narrow else np.inf)
        sizes = top * np.exp2(-spread * self.rng.random((rows, k)) - (0 if kind.scaled else lower))
        sizes = np.maximum(sizes, kind.least_normal * self.rng.uniform(1, 1.9, (rows, k)))
        if rows >= 16 and kind.least_normal > 2.0**-20:
            sizes[-4:] = kind.least_normal * self.rng.uniform(0.1, 0.7, (4, k))
        exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(k))) - lower if kind.scaled else 0
        matrix = Tensor.of_values(kind, sizes * self._signs(kind, (rows, k)), exponents)
        if has_fine_scales(kind):
            highest = 0x10 if lower else 0x40 if self.narrow else 0x7F
            matrix = matrix.with_scales(self.rng.integers(0x08, highest, matrix.scales.shape))
        return matrix


def exponent_range(kind: Kind) -> tuple[int, int]:
    """The least and the greatest power of two that it holds as a normal number, short of float32's own ends."""
    element = kind.scale if kind.scaled else kind.element
    return 0 if element.is_integer else max(element.emin, -120), min(element.emax, 120)


def is_wide(kind: Kind) -> bool:
    """Whether it has the range of float32."""
    return exponent_range(kind)[1] > 100


def has_fine_scales(kind: Kind) -> bool:
    """Whether its scales lie between the powers of two as well."""
    return kind.scaled and kind.scale.mantissa_bits > 0


def _mixed(matrix: Tensor, other: Tensor, where: Array) -> Tensor:
    """With the blocks of `other` in some places."""
    mixed = matrix.with_codes(np.where(where, other.codes, matrix.codes))
    if not matrix.kind.scaled:
        return mixed
    return mixed.with_scales(np.where(where[:, :: matrix.kind.width], other.scales, matrix.scales))


def _widest(kind: Kind) -> int:
    """The most bits that its integers may have: the precision, and a little of the exponent range."""
    if kind.element.is_integer or kind.element.bits > 8:
        return kind.precision
    return min(6, math.floor(math.log2(kind.max / kind.least)) + 1)


def _one_hot(rows: int, k: int) -> Array:
    return np.asarray(np.arange(k) == (np.arange(rows) % k)[:, None], np.float64)


def _shifted(matrix: Tensor, exponents: Array) -> Tensor:
    """Times a power of two, per row or per block, for a kind with float32's range."""
    if matrix.kind.scaled:
        return matrix.with_scales(np.clip(matrix.scales + exponents.astype(np.int64), 0, 254))
    return Tensor.of_values(matrix.kind, matrix.elements(), exponents)
