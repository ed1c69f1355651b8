"""What the scales of a kind can hold, and operands under other scales."""

import math

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor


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


def has_fine_bytes(kind: Kind) -> bool:
    return has_fine_scales(kind) and not kind.has_wide_scales


def span_of(*kinds: Kind) -> int:
    """A run along K that holds whole blocks of each."""
    return math.lcm(32, *(kind.block for kind in kinds))


def shifted(matrix: Tensor, exponents: Array) -> Tensor:
    """Times a power of two for each row or each run, as far as it can be held. A block takes its first run's."""
    kind = matrix.kind
    if not kind.scaled:
        return Tensor.of_values(kind, matrix.elements(), exponents)
    return matrix.with_scales(kind.scale_codes(kind.per_block(matrix.factors() * np.exp2(exponents))))


def in_unlike_groups(matrix: Tensor, count: int) -> Tensor:
    """The rows cut into a stack. Neighbours get other scales, where they would share a tile's or the tensor's.

    The periods are odd, so that a group's number that loses its high bits leads to another scale.
    """
    stack, groups = matrix.stacked(count), np.arange(count)
    if stack.tensor_scale is not None:
        stack = stack.with_tensor_scale(np.ldexp(stack.tensor_scale, -(groups % 3)))
    return shifted(stack, -(groups % 5)[:, None, None]) if stack.kind.block_shape[0] > 1 else stack


def with_mantissas(matrix: Tensor, rng: np.random.Generator) -> Tensor:
    """Each scale with random bits after its first, if it has any."""
    if not has_fine_scales(matrix.kind):
        return matrix
    scales, count = matrix.scales, 1 << matrix.kind.scale.mantissa_bits
    return matrix.with_scales(scales | rng.integers(matrix.kind.has_wide_scales, count, scales.shape, scales.dtype))


def with_zero_points(matrix: Tensor, rng: np.random.Generator, bits: int | None = None) -> Tensor:
    """Random ones of up to so many bits, if it has any."""
    if not matrix.kind.has_zero_point:
        return matrix
    choices = matrix.kind.codes_where(np.abs(matrix.kind.table) < matrix.kind.least * 2.0 ** (bits or 9))
    return matrix.with_zero_points(rng.choice(choices, matrix.scales.shape))
