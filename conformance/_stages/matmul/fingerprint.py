"""Data whose result depends on every detail of the accumulator."""

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor
from conformance._stages.matmul.inputs import Inputs
from conformance._stages.matmul.problem import Problem, Shape
from conformance._stages.matmul.scales import has_fine_bytes, shifted, with_mantissas, with_zero_points


def fingerprint(inputs: Inputs, shape: Shape, scaled: bool = True) -> Problem:
    """The second half of K undoes the first, so what comes out is the rounding error alone, and shows in an output of
    any precision. In every other column small terms replace some pairs of blocks, so that the halves do not round
    alike, and every eighth undoes nothing. Rows differ in their spread of exponents, and the last are subnormal.

    Unless it is `scaled`, wide scales are 1 and their zero points 0.
    """
    span = inputs.span if scaled or not any(kind.has_wide_scales for kind in (inputs.a, inputs.b)) else 32
    half = shape.k // (2 * span) * span
    mirror = np.arange(shape.k)
    mirror[half : 2 * half] = np.arange(half).reshape(-1, span)[inputs.rng.permutation(half // span)].ravel()
    is_mirrored = mirror != np.arange(shape.k)
    a = _spread_rows(inputs, inputs.a, shape.m, shape.k, 0, scaled).take(-1, mirror)
    b, plain, small = (_spread_rows(inputs, inputs.b, shape.n, shape.k, lower, scaled) for lower in (0, 0, 14))
    b = b.take(-1, mirror)
    if inputs.b.element.signed and not inputs.b.has_zero_point:
        b = b.negated(is_mirrored)
    elif inputs.a.element.signed and not inputs.a.has_zero_point:
        a = a.negated(is_mirrored)
    column = np.arange(shape.n)[:, None]
    b = _mixed(b, small, (column % 2 == 1) & ((mirror // span + column // 2) % 2 == 0))
    return Problem(a, _mixed(b, plain, np.broadcast_to(column % 8 == 2, b.codes.shape)))


def _spread_rows(inputs: Inputs, kind: Kind, rows: int, k: int, lower: int, scaled: bool) -> Tensor:
    rng, spread = inputs.rng, np.resize([8, 4, 12, 8, 1, 24, 6], rows)[:, None]
    by_scales = _spreads_by_scales(kind)
    top = min(kind.max, 4.0 if kind.element.bits > 8 or by_scales else 16.0 if inputs.narrow else np.inf)
    if kind.element.is_integer and kind.scaled and not by_scales:
        top, spread, lower = kind.max, np.ones_like(spread) * 3, 0
    sizes = top * np.exp2(-spread * rng.random((rows, k)) - (0 if by_scales else lower))
    sizes = np.maximum(sizes, kind.least_normal * rng.uniform(1, 1.9, (rows, k)))
    if rows >= 16 and kind.least_normal > 2.0**-20:
        sizes[-4:] = kind.least_normal * rng.uniform(0.1, 0.7, (4, k))
    exponents = rng.integers(-spread, 1, (rows, kind.blocks(k))) - lower if by_scales else 0
    matrix = Tensor.of_values(kind, sizes * inputs.signs(kind, (rows, k)), exponents)
    if has_fine_bytes(kind):
        highest = 0x10 if lower else 0x40 if inputs.narrow else 0x7F
        matrix = matrix.with_scales(rng.integers(0x08, highest, matrix.scales.shape))
    elif kind.scaled and not by_scales and (scaled or not kind.has_wide_scales):
        matrix = with_mantissas(shifted(matrix, rng.integers(-6, -2, (rows, kind.blocks(k)))), rng)
    return with_zero_points(matrix, rng) if scaled else matrix


def _spreads_by_scales(kind: Kind) -> bool:
    """Whether its blocks are so short that a tensor core adds up terms of different scales."""
    return kind.scaled and not kind.has_wide_scales and kind.runs_are_blocks and kind.width <= 32


def _mixed(matrix: Tensor, other: Tensor, where: Array) -> Tensor:
    """With the blocks of `other` in some places."""
    mixed = matrix.with_codes(np.where(where, other.codes, matrix.codes))
    if not _spreads_by_scales(matrix.kind):
        return mixed
    return mixed.with_scales(np.where(where[:, :: matrix.kind.width], other.scales, matrix.scales))
