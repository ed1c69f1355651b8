"""Operands for a dense product of any shape, each kind built to show one sort of fault."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor
from conformance._stages.matmul.accumulators import chain_length
from conformance._stages.matmul.problem import SIDES, Problem, Shape, Side
from conformance._stages.matmul.scales import (
    exponent_range,
    has_fine_bytes,
    is_wide,
    shifted,
    span_of,
    with_mantissas,
    with_zero_points,
)

# Scale bytes per block of a sweep: few enough that each of them, met by any other's opposite, stays normal.
BAND = 32
_SHARP_K = 768


@dataclass(frozen=True)
class Inputs:
    """`bits` is what an exact sum may span, and `bare_bits` what one of elements under the same scales may.

    With `narrow`, results must lie in the range of float16.
    """

    a: Kind
    b: Kind
    bits: int
    bare_bits: int
    narrow: bool
    rng: np.random.Generator

    @property
    def span(self) -> int:
        return span_of(self.a, self.b)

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

    def signs(self, kind: Kind, shape: tuple[int, ...]) -> Array:
        return self.rng.integers(0, 2, shape) * 2.0 - 1 if kind.element.signed else np.ones(shape)

    # Exact in any order

    def dense(self, shape: Shape, unit_scales: bool = False, powers: bool = False) -> Problem:
        """Random integers under random scales, as wide as keeps every partial sum exact.

        While the bound is sharp, wide scales have all their bits, unless they must be `powers` of two.
        """
        kinds = self.a, self.b
        # Per side: bits of the integers, of the scales' spread, and of the scales' mantissas.
        spent = [[2, int(kind.scaled and not unit_scales), 0] for kind in kinds]
        most = [
            [_widest(kind), 3 * use[1], 4 * use[1] * has_fine_bytes(kind)]
            for kind, use in zip(kinds, spent, strict=True)
        ]
        # The bits left in the whole sum, and in that of the bare elements between one scale and the next.
        used = sum(2 * kind.has_zero_point for kind in kinds)
        spare = _room(self.bits, shape.k) - used - sum(map(sum, spent))
        bare = _room(self.bare_bits, min(shape.k, chain_length(*kinds))) - used - sum(use[0] for use in spent)
        for _, (what, side) in zip(range(60), cycle([(0, 1), (0, 0), (0, 1), (0, 0), (2, 1), (2, 0), (1, 1), (1, 0)])):
            cost = 4 if what == 2 else 1
            if spare >= cost and (what or bare >= cost) and spent[side][what] < most[side][what]:
                spent[side][what] += cost
                spare, bare = spare - cost, bare - (0 if what else cost)
        # Scales that rise along K on one side and fall on the other cost nothing.
        reach = 0 if unit_scales else min(map(_drift_reach, kinds))
        drift = self.rng.integers(-reach, reach + 1, -(-shape.k // self.span))
        a = self._integers(self.a, shape.m, shape.k, spent[0], None if unit_scales else drift)
        b = self._integers(self.b, shape.n, shape.k, spent[1], None if unit_scales else -drift)
        if (lacking := min(spare, bare)) < 0:
            a = a.zeroed(self.rng.random(a.codes.shape) >= 2.0**lacking)
        if unit_scales:
            return Problem(a, b)
        if shape.k <= _SHARP_K and not powers:
            a, b = (with_mantissas(each, self.rng) if each.kind.has_wide_scales else each for each in (a, b))
        return Problem(a.with_tensor_scale(4), b.with_tensor_scale(1 / 8))

    def dense_at_any_size(self, shape: Shape, powers: bool = False) -> Problem:
        """A large one repeats a few rows, so that it is as cheap to make and to judge."""
        if (shape.m + shape.n) * shape.k + shape.m * shape.n < 1 << 18:
            return self.dense(shape, powers=powers)
        rows = [self._few(size, kind.height) for size, kind in ((shape.m, self.a), (shape.n, self.b))]
        few = self.dense(Shape(int(rows[0].max()) + 1, int(rows[1].max()) + 1, shape.k), powers=powers)
        return Problem(few.a.rows(rows[0]), few.b.rows(rows[1]))

    def _few(self, size: int, height: int) -> Array:
        """For each row, which of a few it repeats. Those of one tile come from one tile."""
        if height == 1:
            return self.rng.permutation(size) % 32
        tiles = self.rng.permutation(-(-size // height)) % 3
        return np.asarray(tiles.repeat(height)[:size] * height + self.rng.integers(0, min(height, 10), size))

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
            return with_zero_points(Tensor.of_codes(kind, codes, 0), self.rng, width)
        exponents = self.rng.integers(-spread, 1, (rows, kind.blocks(k))) + self.rng.integers(-1, 1, (rows, 1))
        exponents += self._per_block(drift, kind, k)
        if not kind.scaled:
            return Tensor.of_values(kind, kind.table.take(codes), exponents)
        exponents += (3 if has_fine_bytes(kind) else 2) - width - int(math.log2(unit))
        matrix = with_zero_points(Tensor.of_codes(kind, codes, exponents), self.rng, width)
        return with_mantissas(matrix, self.rng) if mantissa_bits else matrix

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
        return self._paired(
            side, with_zero_points(own, self.rng), Tensor.of_values(other, _one_hot(other_rows, shape.k))
        )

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
        own = Tensor.of_values(kind, sizes * self.signs(kind, sizes.shape) * inside)
        own = own.with_scales(np.where(inside[:, :: kind.width], own_bytes, kind.unit_scale))

        exponents = np.frexp(kind.scale_table[np.resize(scale_bytes, other_rows)])[1] - 1
        lanes = np.minimum(np.resize(bands, other_rows) * self.span + self.rng.integers(0, 32, other_rows), shape.k - 1)
        picks = np.arange(shape.k) == lanes[:, None]
        picked_block = np.arange(other.blocks(shape.k)) == lanes[:, None] // other.width
        opposite = np.clip(-exponents, *exponent_range(other))[:, None] * picked_block
        return self._paired(side, own, Tensor.of_values(other, picks * 1.0, opposite))

    def scales_near(self, side: Side, shape: Shape, exponent: int, zeros: bool = False) -> Problem:
        """Any elements under any scales close to 2^exponent, some of which may be zero. Each output has one product."""
        kind, rows, other, other_rows = self._roles(side, shape)
        codes = self.rng.choice(kind.codes_where(np.isfinite(kind.table)), (rows, shape.k))
        own = with_zero_points(with_mantissas(Tensor.of_codes(kind, codes), self.rng), self.rng)
        own = shifted(own, exponent - self.rng.integers(0, 4, (rows, kind.blocks(shape.k))))
        if zeros:
            own = own.with_scales(own.scales * (np.arange(own.scales.size).reshape(own.scales.shape) % 3 > 0))
        picks = np.arange(shape.k) == self.rng.integers(0, shape.k, (other_rows, 1))
        opposite = np.clip(-exponent - kind.emax, *exponent_range(other))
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
            matrix = Tensor.of_values(
                kind, sizes, -math.floor(math.log2(top)) if kind.scaled and not has_fine_bytes(kind) else 0
            )
            if kind.has_tensor_scale:
                matrix = matrix.with_scales(np.full_like(matrix.scales, kind.scale_codes(448.0))).with_tensor_scale(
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
        other = shifted(other, np.array(-exponent)) if is_wide(other.kind) else other
        return self._paired(side, own.with_tensor_scale(2.0**exponent), other.with_tensor_scale(2.0 ** (-exponent - 2)))

    def uneven_rows(self, shape: Shape) -> Problem:
        """Neighbouring rows that are huge, tiny and zero."""
        problem = self.dense(shape)
        for side in SIDES:
            matrix = problem.side(side)
            if is_wide(matrix.kind):
                matrix = shifted(matrix, self.rng.choice([-40, 0, 0, 40], (len(matrix.codes), 1)))
            problem = problem.with_side(side, matrix.zero(-2, self.rng.random(len(matrix.codes)) < 0.1))
        return problem

    def spoiled(self, problem: Problem, side: Side, what: str) -> Problem:
        """With a NaN scale, NaN or Inf in a few rows. The last stays clean, so that a read past it still shows."""
        matrix = problem.side(side)
        kind = matrix.kind
        if what == "NaN scale":
            array, choices = matrix.scales.copy(), np.array([kind.nan_scale])
        else:
            array = matrix.codes.copy()
            choices = kind.codes_where(np.isnan(kind.table) if what == "NaN" else np.isinf(kind.table))
        rows = array.shape[-2]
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
        reach = 40 if self.a.has_wide_scales or self.b.has_wide_scales else 70
        drift = self.rng.integers(-reach, reach + 1, -(-shape.k // self.span)) * (both_wide and "far scales" in classes)
        if not min(map(_drift_reach, (self.a, self.b))):
            drift[:] = drift[:1]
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
            if has_fine_bytes(kind):
                least_byte = 0 if "subnormals" in classes else 8
                matrix = matrix.with_scales(self.rng.integers(least_byte, 0x7F, matrix.scales.shape))
                matrix = matrix.with_tensor_scale(self.rng.uniform(1, 2) * 2.0**-10)
            elif kind.has_wide_scales:
                matrix = with_mantissas(matrix, self.rng)
            matrix = with_zero_points(matrix, self.rng)
            matrices.append(shifted(matrix, sign * self._per_block(drift, kind, shape.k)) if both_wide else matrix)
        problem = Problem(matrices[0], matrices[1])
        for side in SIDES:
            for what in self.specials(side):
                problem = self.spoiled(problem, side, what) if what in classes else problem
        return problem


def _room(bits: int, terms: int) -> int:
    """The bits that each of so many random products may have."""
    return bits - (max(terms, 1) - 1).bit_length() + (terms >= 64)


def _drift_reach(kind: Kind) -> int:
    """By how many binades it can move from one block to the next."""
    if kind.block_shape[1] == mxref.WHOLE:
        return 0
    return 4 if is_wide(kind) else int(kind.scaled or not kind.element.is_integer)


def _widest(kind: Kind) -> int:
    """The most bits that its integers may have: the precision, and a little of the exponent range."""
    if kind.element.is_integer or kind.element.bits > 8:
        return kind.precision
    return min(6, math.floor(math.log2(kind.max / kind.least)) + 1)


def _one_hot(rows: int, k: int) -> Array:
    return np.asarray(np.arange(k) == (np.arange(rows) % k)[:, None], np.float64)
