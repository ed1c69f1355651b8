"""The exact matrix product of float64 operands, whatever their range.

Each row is cut into slices of small integers, narrow enough that a float64 matrix product of two slices cannot
round. The partial products are added as the digits of long integers.
"""

import numpy as np
from numpy.typing import NDArray

from mxref._tiles import tiles

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# Outputs per pass, which bounds the memory that the digits take.
_CHUNK = 1 << 17
_IN_CACHE = 1 << 14


def exact_product(a: Floats, b: Floats, *, final: bool = False) -> Floats:
    """`a @ b.T`, rounded to odd so that a narrower type gets it rounded once; to nearest if `final`."""
    special = nonfinite_sums(a, b)
    if special is not None:
        return np.where(special == 0, exact_product(finite_part(a), finite_part(b), final=final), special)
    (a_top, a_width), (b_top, b_width) = bit_span(a), bit_span(b)
    room = 53 - (a.shape[1] - 1).bit_length()
    with np.errstate(over="ignore", under="ignore"):
        if a_width + b_width <= room:
            sums = np.ldexp(a, a_width - a_top) @ np.ldexp(b, b_width - b_top).T
            return np.asarray(np.ldexp(sums + 0.0, a_top + b_top.T - a_width - b_width))
        width = room // 2
        b_slices = _slices(b, b_top, width)
        result = np.empty((len(a), len(b)))
        rows = max(1, _CHUNK // len(b))
        for start in range(0, len(a), rows):
            part = slice(start, start + rows)
            digits = _digits(_slices(a[part], a_top[part], width), b_slices)
            head, exponent = _leading_bits(digits, width, 62 if final else 53)
            result[part] = np.ldexp(head.astype(np.float64), exponent + a_top[part] + b_top.T - 2 * width)
        return result


def finite_part(x: Floats) -> Floats:
    return np.where(np.isfinite(x), x, 0.0)


def nonfinite_sums(a: Floats, b: Floats) -> Floats | None:
    """NaN or ±Inf where a non-finite operand decides the sum and 0 elsewhere; None when all operands are finite."""
    columns = ~(np.isfinite(a).all(axis=0) & np.isfinite(b).all(axis=0))
    if not columns.any():
        return None
    a, b = (np.where(np.isfinite(x), np.sign(x), x) for x in (a[:, columns], b[:, columns]))
    with np.errstate(invalid="ignore"):
        # Not BLAS, which is free to skip a zero that meets an infinity.
        sums = np.einsum("mk,nk->mn", a, b)
    return np.where(np.isfinite(sums), 0.0, sums)


def bit_span(x: Floats) -> tuple[NDArray[np.int32], int]:
    """Per row, the exponent just above its highest bit; and the most bits any row spans down to its lowest one."""
    top = np.frexp(np.abs(x).max(axis=1, keepdims=True, initial=0.0))[1]
    return top, max((_widest(x[index], top[index[0]]) for index in tiles(x.shape, _IN_CACHE)), default=0)


def _widest(x: Floats, top: NDArray[np.int32]) -> int:
    fraction, exponent = np.frexp(x)
    significand = (fraction * 2.0**53).astype(np.int64)
    lowest = exponent + np.frexp((significand & -significand).astype(np.float64))[1] - 54
    return int(np.where(x != 0, top - lowest, 0).max())


def _slices(x: Floats, top: NDArray[np.int32], width: int) -> list[Floats]:
    slices: list[Floats] = []
    while not slices or x.any():
        shift = width * (len(slices) + 1) - top
        slices.append(np.trunc(np.ldexp(x, shift)))
        x = x - np.ldexp(slices[-1], -shift)
    return slices


def _digits(a_slices: list[Floats], b_slices: list[Floats]) -> Integers:
    """Most significant first, and not yet carried."""
    digits = np.zeros((len(a_slices) + len(b_slices) - 1, len(a_slices[0]), len(b_slices[0])), np.int64)
    a_used, b_used = ([(i, x) for i, x in enumerate(slices) if x.any()] for slices in (a_slices, b_slices))
    for i, a in a_used:
        for j, b in b_used:
            digits[i + j] += (a @ b.T).astype(np.int64)
    return digits


def _carry(digits: Integers, width: int) -> None:
    """Bring all digits but the first into [0, 2^width), which leaves the sign in the first."""
    for i in range(len(digits) - 1, 0, -1):
        digits[i - 1] += digits[i] >> width
        digits[i] &= (1 << width) - 1


def _leading_bits(digits: Integers, width: int, bits: int) -> tuple[Integers, Integers]:
    """The number's first `bits` bits, the last of them sticky, and their exponent relative to the first digit."""
    digits = np.concatenate([np.zeros_like(digits[:1]), digits])
    _carry(digits, width)
    sign = np.where(digits[0] < 0, -1, 1)
    digits *= sign
    _carry(digits, width)
    head, exponent = digits[0], np.full_like(sign, width)
    full, sticky = np.zeros(head.shape, bool), np.zeros(head.shape, bool)
    for digit in digits[1:]:
        taken = np.where(full, 0, np.clip(bits - np.frexp(head.astype(np.float64))[1], 0, width)).astype(np.int64)
        dropped = width - taken
        head = head << taken | digit >> dropped
        sticky |= digit >> dropped << dropped != digit
        exponent -= taken
        full |= dropped > 0
    return sign * (head | sticky), exponent
