"""Quantization of ordinary data on 16-bit integers, through tables built from the definitions.

A float32 shrinks to its top half with a sticky last bit, and dividing by the scale is a subtraction from the exponent
field. Blocks near either end of float32's range, where that would not hold, are left to the definitions.
"""

from functools import lru_cache

import numpy as np

from mxref._arguments import BFLOAT16, Array, Codes
from mxref._elements import TABLE_MANTISSA_BITS, encode_piece, every_top_half
from mxref._scaling import PowerOfTwo, power_of_two_scales
from mxref._tiles import per_element
from mxref.formats import SCALE_RULES, Format

_FRACTION_BITS = 7
# Quotients are kept times 2^100, so that up to this scale byte a subtraction never borrows from the sign.
_HEADROOM = 100
_HIGHEST_SCALE = 127 + _HEADROOM
# From this scale byte on, zeros and subnormals round to zero even though they are read as normal numbers.
_LOWEST_SCALE = 24


class Shortcut:
    """Holds the buffers between tiles: fresh ones would cost more in page faults than the arithmetic does."""

    def __init__(self, format: Format, threshold: float, size: int) -> None:
        self._scale_table, self._shift_table = _block_tables(format, threshold)
        self._code_table = _code_table(format)
        self._halves = np.empty((3, size), np.uint16)
        self._wide = np.empty(size, np.intp)
        self._codes = np.empty(size, np.uint8)

    @staticmethod
    def applies(x: Array, scaling: PowerOfTwo) -> bool:
        """Whether six fraction bits and a sticky bit decide both the scale and the elements."""
        format, threshold = scaling.format, scaling.threshold
        return (
            x.itemsize <= 4
            and not format.element.is_integer
            and format.element.mantissa_bits <= TABLE_MANTISSA_BITS
            and scaling.rounding == "nearest_even"
            and (threshold * 64 % 1 == 0 or any(threshold == format.threshold(rule) for rule in SCALE_RULES))
        )

    def quantize(self, blocks: Array) -> tuple[Codes, Codes] | None:
        """Codes, valid until the next call, and scales; None if some block is out of reach."""
        halves, first, second = (buffer[: blocks.size] for buffer in self._halves)
        wide = self._wide[: blocks.size]
        if blocks.dtype == BFLOAT16:
            halves.reshape(blocks.shape)[...] = blocks.view(np.uint16)
        else:
            _top_halves(np.ascontiguousarray(blocks, "<f4").reshape(-1), halves, first)

        amax = _block_max(np.bitwise_and(halves, 0x7FFF, out=first).reshape(blocks.shape), second).astype(np.intp)
        shifts = self._shift_table.take(amax)
        if shifts.min() < 0:
            return None
        quotients = halves.reshape(blocks.shape)
        quotients += per_element(shifts.view(np.uint16), blocks.shape[1])
        wide[:] = halves
        codes = self._code_table.take(wide, mode="wrap", out=self._codes[: blocks.size])
        return codes.reshape(blocks.shape), self._scale_table.take(amax)


def _top_halves(x: Array, halves: Array, spare: Array) -> None:
    """Fill `halves` with the high 16 bits of little-endian float32, the last one set if any low bit is."""
    # A narrowing copy is vectorised and a strided one is not, so read whole words from two bytes further on.
    pairs = x.view("<u2")
    np.copyto(halves[:-1], pairs[1:-1].view("<u4"), casting="unsafe")
    halves[-1] = pairs[-1]
    np.copyto(spare, x.view("<u4"), casting="unsafe")
    halves |= np.sign(spare, out=spare)


def _block_max(blocks: Array, spare: Array) -> Array:
    """The maximum along axis 1. Overwrites both arguments."""
    count, size, inner = blocks.shape
    if inner > 1:
        return np.asarray(blocks.max(axis=1, keepdims=True))
    # NumPy is slow on short rows. Windows that double in width over the flat array stay vectorised.
    windows, width = blocks.reshape(-1), 1
    while width < size:
        step = min(width, size - width)
        windows, spare = np.maximum(windows[:-step], windows[step:], out=spare[: windows.size - step]), windows
        width += step
    return windows[::size].reshape(count, 1, 1)


@lru_cache(maxsize=64)
def _block_tables(format: Format, threshold: float) -> tuple[Codes, Array]:
    """By the top half of a block's amax: its scale, and what to add to its elements (negative: out of reach)."""
    amax = every_top_half()[: 1 << 15]
    scales = power_of_two_scales(amax, format, threshold)
    shifts = (_HIGHEST_SCALE - scales.astype(np.int16)) << _FRACTION_BITS
    shifts[scales < _LOWEST_SCALE] = -1
    shifts[amax == 0] = 0
    return scales, shifts


@lru_cache(maxsize=32)
def _code_table(format: Format) -> Codes:
    return encode_piece(np.ldexp(every_top_half(), -_HEADROOM - format.element_exponent), format.element)
