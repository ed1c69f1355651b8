"""Operands for a dense product of any shape, each kind built to show one sort of fault."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from conformance._core.case import Array
from conformance._ops.gemm.operands import Kind, Matrix
from conformance._ops.gemm.problem import SIDES, Problem, Shape, Side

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

    def kind(self, side: Side) -> Kind:
        return self.a if side == "a" else self.b

    def _roles(self, side: Side, shape: Shape) -> tuple[Kind, int, Kind, int]:
        """The kind and the rows of `side`, then those of the other side."""
        return (self.a, shape.m, self.b, shape.n) if side == "a" else (self.b, shape.n, self.a, shape.m)

    @staticmethod
    def _paired(side: Side, own: Matrix, other: Matrix) -> Problem:
        return Problem(own, other) if side == "a" else Problem(other, own)

    def _signs(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        return self.rng.integers(0, 2, shape) * 2.0 - 1 if kind.signed else np.ones(shape)

    # Exact in any order

    def dense(self, shape: Shape, unit_scales: bool = False) -> Problem:
        """Random integers under random scales, as wide as keeps every partial sum exact."""
        kinds = self.a, self.b
        # Per side: bits of the integers, of the scales' spread, and of the scales' mantissas.
        spent = [[2, int(kind.scaled and not unit_scales), 0] for kind in kinds]
        most = [
            [_widest(kind), 3 * use[1], 4 * (kind.is_nvfp4 and use[1])] for kind, use in zip(kinds, spent, strict=True)
        ]
        spare = self.bits - (max(shape.k, 1) - 1).bit_length() + (shape.k >= 64) - sum(map(sum, spent))
        for _, (what, side) in zip(range(60), cycle([(0, 1), (0, 0), (0, 1), (0, 0), (2, 1), (2, 0), (1, 1), (1, 0)])):
            cost = 4 if what == 2 else 1
            if spare >= cost and spent[side][what] < most[side][what]:
                spent[side][what] += cost
                spare -= cost
        # Scales that rise along K on one side and fall on the other cost nothing.
        reach = (
            0 if unit_scales else min(4 if kind.is_wide else int(kind.scaled or not kind.is_integer) for kind in kinds)
        )
        drift = self.rng.integers(-reach, reach + 1, -(-shape.k // 32))
        a = self._integers(self.a, shape.m, shape.k, spent[0], None if unit_scales else drift)
        b = self._integers(self.b, shape.n, shape.k, spent[1], None if unit_scales else -drift)
        if spare < 0:
            a = a.with_codes(a.codes * (self.rng.random(a.codes.shape) < 2.0**spare))
        return Problem(a, b) if unit_scales else Problem(a.with_tensor_scale(4), b.with_tensor_scale(1 / 8))

    def _integers(self, kind: Kind, rows: int, k: int, spent: list[int], drift: Array | None) -> Matrix:
        width, spread, mantissa_bits = spent
        top = math.floor(math.log2(kind.max)) + 1
        if kind.is_integer and not kind.scaled:
            unit = 1.0
        elif kind.scaled and drift is not None:
            unit = 2.0 ** min(0, top - width)
        else:
            unit = max(2.0 ** (min(2, top) - width), kind.least)
        integers = self.rng.integers(1 - (1 << width) if kind.signed else 0, 1 << width, (rows, k), np.int16)
        codes = kind.encode(np.arange(-(1 << width), 1 << width) * unit).take(integers + (1 << width))
        if drift is None or (kind.is_integer and not kind.scaled):
            return kind.scaled_codes(codes, 0)
        exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(k))) + self.rng.integers(-1, 1, (rows, 1))
        exponents += np.repeat(drift, 32 // kind.block)[: kind.blocks(k)]
        if not kind.scaled:
            return kind.matrix(kind.table.take(codes), exponents)
        exponents += (2 if kind.is_mx else 3) - width - int(math.log2(unit))
        matrix = kind.scaled_codes(codes, exponents)
        if mantissa_bits:
            matrix = matrix.with_scales(matrix.scales | self.rng.integers(0, 8, exponents.shape, np.uint8))
        return matrix

    def ones(self, shape: Shape) -> Problem:
        return Problem(self.a.matrix(np.ones((shape.m, shape.k))), self.b.matrix(np.ones((shape.n, shape.k))))

    def identity(self, shape: Shape) -> Problem:
        return Problem(self.a.matrix(_one_hot(shape.m, shape.k)), self.b.matrix(_one_hot(shape.n, shape.k)))

    def changed_element(self, side: Side, shape: Shape, place: float) -> Problem:
        """Ones, but for a zero at the share `place` of the way through the operand."""
        problem = self.ones(shape)
        codes = problem.side(side).codes
        codes.flat[round(place * (codes.size - 1))] = 0
        return problem

    def changed_scale(self, side: Side, shape: Shape, place: float, byte: int | None = None) -> Problem:
        problem = self.ones(shape)
        matrix = problem.side(side)
        doubled = matrix.kind.unit_scale + (8 if matrix.kind.is_nvfp4 else 1)
        matrix.scales.flat[round(place * (matrix.scales.size - 1))] = doubled if byte is None else byte
        return problem

    def every_code(self, side: Side, shape: Shape, start: int = 0) -> Problem:
        """The other side picks one element for each output. Down a lane, codes follow each other from `start`."""
        kind, rows, other, other_rows = self._roles(side, shape)
        finite = kind.codes_where(np.isfinite(kind.table))
        lanes = np.arange(shape.k) * (rows if kind.bits > 8 else 7)
        codes = finite[(start + np.arange(rows)[:, None] + lanes) % len(finite)]
        own = kind.scaled_codes(codes, self.rng.integers(-2, 1, (rows, kind.blocks(shape.k))))
        return self._paired(side, own, other.matrix(_one_hot(other_rows, shape.k)))

    def every_pair(self, shape: Shape) -> Problem:
        """One product for each output, of any two codes."""
        lane = self.rng.integers(shape.k)
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            finite = kind.codes_where(np.abs(kind.table) < 2**16)
            if kind.bits > 8:
                finite = self.rng.choice(
                    kind.codes_where((np.abs(kind.table) < 16) & (np.abs(kind.table) > 2**-8)), rows
                )
            codes = np.zeros((rows, shape.k), finite.dtype)
            codes[:, lane] = np.resize(finite, rows)
            matrices.append(kind.scaled_codes(codes, 0))
        return Problem(matrices[0], matrices[1])

    def scale_sweep(self, side: Side, shape: Shape, scale_bytes: Array, small: bool = False) -> Problem:
        """A byte for each row of `side`, and its opposite in that row of the other side. Each band has its own block.

        An output has one product, so it does not matter when a kernel applies the scales. `small` elements make the
        values under the lowest bytes subnormal.
        """
        kind, rows, other, other_rows = self._roles(side, shape)
        bands = np.unique(scale_bytes // BAND, return_inverse=True)[1]
        scale_bytes, bands = scale_bytes[32 * bands < shape.k], bands[32 * bands < shape.k]
        own_bytes, own_block = np.resize(scale_bytes, rows)[:, None], np.resize(bands, rows)[:, None]
        sizes = self.rng.choice([0.5, 1, 1.5] if small else [2, 3, 4, 6], (rows, shape.k))
        if kind.is_mx:
            sizes = np.where((own_bytes > 250) | (kind.max < 2), self.rng.choice([1, 1.5], sizes.shape), sizes)
        inside = np.arange(shape.k) // 32 == own_block
        own = kind.matrix(sizes * self._signs(kind, sizes.shape) * inside)
        own = own.with_scales(np.where(inside[:, :: kind.block], own_bytes, kind.unit_scale))

        exponents = np.frexp(kind.scale_table[np.resize(scale_bytes, other_rows)])[1] - 1
        lanes = np.minimum(np.resize(bands, other_rows) * 32 + self.rng.integers(0, 32, other_rows), shape.k - 1)
        picks = np.arange(shape.k) == lanes[:, None]
        picked_block = np.arange(other.blocks(shape.k)) == lanes[:, None] // other.block
        opposite = np.clip(-exponents, *other.exponents)[:, None] * picked_block
        return self._paired(side, own, other.matrix(picks * 1.0, opposite))

    def lowest_scale(self, side: Side, shape: Shape) -> Problem:
        """Large elements under byte 0, times values so large that only the finished sum is of ordinary size."""
        kind, rows, other, other_rows = self._roles(side, shape)
        top = math.floor(math.log2(kind.max))
        exponent = min(127 - (shape.k - 1).bit_length() - top, other.exponents[1])
        own = kind.matrix(np.full((rows, shape.k), 2.0**top), -127)
        return self._paired(side, own, other.matrix(np.ones((other_rows, shape.k)), exponent))

    def subnormal_results(self, shape: Shape) -> Problem:
        a = self.a.matrix(_one_hot(shape.m, shape.k), self.rng.integers(-66, -60, (shape.m, 1)))
        return Problem(a, self.b.matrix(self.rng.choice([1, 1.5], (shape.n, shape.k)), -65))

    def largest(self, shape: Shape) -> Problem:
        """Large positive elements, and for nvfp4 the largest scale, so that sums are large before they are scaled."""
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            top = 64.0 if kind.bits > 8 else kind.max
            sizes = top - self.rng.integers(0, 2, (rows, shape.k)) * (kind.least if kind.is_integer else top / 2)
            sizes[:1] = top
            matrix = kind.matrix(sizes, -math.floor(math.log2(top)) if kind.is_mx else 0)
            if kind.is_nvfp4:
                matrix = matrix.with_scales(np.full_like(matrix.scales, 0x7E)).with_tensor_scale(2.0**-10)
            matrices.append(matrix)
        return Problem(matrices[0], matrices[1])

    def cancelling(self, shape: Shape, places: tuple[float, float, float]) -> Problem:
        """A large term, a small one and the large one's negative, at these shares of K. The small one must survive."""
        large, small, negative = (round(place * (shape.k - 1)) for place in places)
        matrices = []
        for kind, rows in ((self.a, shape.m), (self.b, shape.n)):
            top = min(8 if self.bits > 11 else 4, kind.exponents[1])
            elements, exponents = np.zeros((rows, shape.k)), np.full((rows, kind.blocks(shape.k)), top)
            elements[:, [large, small, negative]] = 1
            exponents[:, small // kind.block] -= (self.bits - 2) // 2 - np.arange(rows) % (self.bits // 2)
            matrices.append(kind.matrix(elements, exponents))
        side = int(not self.a.signed)
        if matrices[side].kind.signed:
            matrices[side] = matrices[side].negated(np.arange(shape.k) == negative)
        return Problem(matrices[0], matrices[1])

    def far_tensor_scale(self, side: Side, shape: Shape, exponent: int) -> Problem:
        """A tensor scale beyond the range of float16, made up for by the other side where that can be done."""
        problem = self.dense(shape)
        own, other = (problem.side(name) for name in (SIDES if side == "a" else SIDES[::-1]))
        other = _shifted(other, np.array(-exponent)) if other.kind.is_wide else other
        return self._paired(side, own.with_tensor_scale(2.0**exponent), other.with_tensor_scale(2.0 ** (-exponent - 2)))

    def uneven_rows(self, shape: Shape) -> Problem:
        """Neighbouring rows that are huge, tiny and zero."""
        problem = self.dense(shape)
        for side in SIDES:
            matrix = problem.side(side)
            if matrix.kind.is_wide:
                matrix = _shifted(matrix, self.rng.choice([-40, 0, 0, 40], (len(matrix.codes), 1)))
            problem = problem.with_side(side, matrix.cleared(self.rng.random(len(matrix.codes)) < 0.1))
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
                matrices.append(kind.matrix(x))
            else:
                sizes = np.exp2(self.rng.uniform(-3, 1, (rows, kind.blocks(shape.k))), dtype=np.float32)
                matrices.append(kind.quantized(x * kind.per_element(sizes, shape.k)))
        return Problem(matrices[0], matrices[1])

    def wild(self, shape: Shape, classes: Collection[str]) -> Problem:
        """Any finite codes, with the named classes of values and scales."""
        both_wide = self.a.is_wide and self.b.is_wide
        drift = self.rng.integers(-70, 71, -(-shape.k // 32)) * (both_wide and "far scales" in classes)
        matrices = []
        for kind, rows, sign in ((self.a, shape.m, 1), (self.b, shape.n, -1)):
            sizes = np.abs(kind.table)
            top = kind.max if kind.is_integer or (kind.bits <= 8 and (kind.scaled or not self.narrow)) else 8.0
            least = 0.0 if "subnormals" in classes else kind.least_normal
            pool = kind.codes_where((sizes <= top) & (sizes >= max(least, 2.0**-24 * (kind.bits > 8))))
            codes = self.rng.choice(pool, (rows, shape.k))
            if "zeros" in classes:
                codes *= kind.per_element(self.rng.random((rows, kind.blocks(shape.k))) < 0.6, shape.k)
                codes *= self.rng.random(codes.shape) < 0.5
            spread = 20 if "spread" in classes else 2
            exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(shape.k))) + 2 - math.floor(math.log2(top))
            matrix = kind.scaled_codes(codes, exponents)
            if kind.is_nvfp4:
                matrix = matrix.with_scales(
                    self.rng.integers(0 if "subnormals" in classes else 8, 0x7F, exponents.shape)
                )
                matrix = matrix.with_tensor_scale(self.rng.uniform(1, 2) * 2.0**-10)
            matrices.append(_shifted(matrix, sign * drift) if both_wide else matrix)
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
        half = shape.k // 64 * 32
        mirror = np.arange(shape.k)
        mirror[half : 2 * half] = np.arange(half).reshape(-1, 32)[self.rng.permutation(half // 32)].ravel()
        a = self._spread_rows(self.a, shape.m, shape.k).along_k(mirror)
        b, plain, small = (self._spread_rows(self.b, shape.n, shape.k, lower) for lower in (0, 0, 14))
        if not self.b.signed:
            return Problem(a, b)
        column = np.arange(shape.n)[:, None]
        b = b.along_k(mirror).negated(mirror != np.arange(shape.k))
        b = _mixed(b, small, (column % 2 == 1) & ((mirror // 32 + column // 2) % 2 == 0))
        return Problem(a, _mixed(b, plain, np.broadcast_to(column % 8 == 2, b.codes.shape)))

    def _spread_rows(self, kind: Kind, rows: int, k: int, lower: int = 0) -> Matrix:
        spread = np.resize([8, 4, 12, 8, 1, 24, 6], rows)[:, None]
        top = min(kind.max, 4.0 if kind.bits > 8 or kind.scaled else 16.0 if self.narrow else np.inf)
        sizes = top * np.exp2(-spread * self.rng.random((rows, k)) - (0 if kind.scaled else lower))
        sizes = np.maximum(sizes, kind.least_normal * self.rng.uniform(1, 1.9, (rows, k)))
        if rows >= 16 and kind.least_normal > 2.0**-20:
            sizes[-4:] = kind.least_normal * self.rng.uniform(0.1, 0.7, (4, k))
        exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(k))) - lower if kind.scaled else 0
        matrix = kind.matrix(sizes * self._signs(kind, (rows, k)), exponents)
        if kind.is_nvfp4:
            highest = 0x10 if lower else 0x40 if self.narrow else 0x7F
            matrix = matrix.with_scales(self.rng.integers(0x08, highest, matrix.scales.shape))
        return matrix


def _mixed(matrix: Matrix, other: Matrix, where: Array) -> Matrix:
    """With the blocks of `other` in some places."""
    mixed = matrix.with_codes(np.where(where, other.codes, matrix.codes))
    if not matrix.kind.scaled:
        return mixed
    return mixed.with_scales(np.where(where[:, :: matrix.kind.block], other.scales, matrix.scales))


def _widest(kind: Kind) -> int:
    """The most bits that its integers may have: the precision, and a little of the exponent range."""
    if kind.is_integer or kind.bits > 8:
        return kind.precision
    return min(6, math.floor(math.log2(kind.max / kind.least)) + 1)


def _one_hot(rows: int, k: int) -> Array:
    return np.asarray(np.arange(k) == (np.arange(rows) % k)[:, None], np.float64)


def _shifted(matrix: Matrix, exponents: Array) -> Matrix:
    """Times a power of two, per row or per block, for a kind with float32's range."""
    if matrix.kind.scaled:
        return matrix.with_scales(np.clip(matrix.scales + exponents.astype(np.int64), 0, 254))
    return matrix.kind.matrix(matrix.elements(), exponents)
