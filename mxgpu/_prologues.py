"""How the quantizing kernels get their values: by loading them, or by working them out from what they load.

A prologue computes in float32 and ends in the input's dtype, so what follows it is the plain cast.
A source is (values, their strides, other, its strides, weight, factors, eps). `other` is the residual if there is a
weight, and otherwise the factor of a SiLU. A place is (batch, line, lines, length), as `locate` takes them.
"""

import triton
import triton.language as tl

from mxgpu import _native, _native_eights, codecs
from mxgpu._tiling import UNSPECIALIZED, locate


@triton.jit
def _widen(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return _native.widen(x) if NATIVE else codecs.widen(x)


@triton.jit
def _narrow(x: tl.tensor, like: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return _native.narrow(x, like) if NATIVE and like.dtype != tl.float32 else codecs.narrow(x, like.dtype)


@triton.jit
def _silu(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    return x * _native.sigmoid(x) if NATIVE else x / (1.0 + tl.exp(-x))


@triton.jit
def _read(source: tl.tuple, at: tl.tuple, index: tl.tensor, ALIGN: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """All but the norm."""
    values, strides, other, other_strides, weight, _, _ = source
    batch, line, lines, length = at
    x = tl.load(*locate(values, strides, batch, line, index, lines, length, ALIGN), other=0.0)
    if other is not None:
        y = tl.load(*locate(other, other_strides, batch, line, index, lines, length, ALIGN), other=0.0)
        wide, y = _widen(x, NATIVE), _widen(y, NATIVE)
        x = _narrow(_silu(wide, NATIVE) * y if weight is None else wide + y, x, NATIVE)
    return x


@triton.jit
def _squares(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    wide = _widen(x, NATIVE)
    return wide * wide


@triton.jit
def _partial_squares(tiles: tl.tuple, ALIGN: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """They have yet to be added along each line."""
    step: tl.constexpr = 2 if NATIVE and ALIGN == 8 and len(tiles) % 2 == 0 else 1
    total = None
    for first in tl.static_range(0, len(tiles), step):
        if step == 2:
            squares = _native_eights.sums_of_squares(tiles[first], tiles[first + 1])
        else:
            squares = _squares(tiles[first], NATIVE)
        total = squares if total is None else total + squares
    return total


@triton.jit
def _norm_factors(squares: tl.tensor, length: tl.tensor, eps: tl.tensor) -> tl.tensor:
    mean = tl.div_rn(tl.sum(squares, axis=1, keep_dims=True), length.to(tl.float32))
    return tl.math.rsqrt(mean + tl.cast(eps, tl.float32))


@triton.jit
def _weights(source: tl.tuple, at: tl.tuple, index: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    values, strides, _, _, weight, _, _ = source
    batch, line, lines, length = at
    _, inside = locate(values, strides, batch, line, index, lines, length, ALIGN)
    return tl.load(tl.broadcast_to(weight + index[None, :], inside.shape), inside, 0.0, eviction_policy="evict_last")


@triton.jit
def _normed(x: tl.tensor, factor: tl.tensor, weights: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    normed = _narrow(_widen(x, NATIVE) * factor, x, NATIVE)
    if NATIVE and weights.dtype == x.dtype and x.dtype != tl.float32:
        return _native.multiply(normed, weights)
    else:
        return _narrow(_widen(normed, NATIVE) * _widen(weights, NATIVE), x, NATIVE)


@triton.jit
def prefetch(source: tl.tuple, at: tl.tuple, AHEAD: tl.constexpr) -> None:
    """Asks for the line of a program that starts later, so that memory is not idle while the few that fit compute."""
    values, strides = source[0], source[1]
    batch, line, lines, length = at
    later = tl.min(line) + AHEAD
    count = tl.where(later < lines, length, 0)
    if strides[2] is None:
        _native.prefetch(values + batch * strides[0] + later * strides[1], count)


@triton.jit
def load(
    source: tl.tuple, at: tl.tuple, indices: tl.tuple, ALIGN: tl.constexpr, NATIVE: tl.constexpr, WRITES: tl.constexpr
) -> tl.tuple:
    """A tile for each of the indices, with zeros outside the tensor. The pass that WRITES updates the residual.

    A norm that is given no `factors` needs whole lines among the tiles.
    """
    _, _, other, other_strides, weight, factors, eps = source
    batch, line, lines, length = at
    tiles = [_read(source, at, index, ALIGN, NATIVE) for index in indices]
    if weight is not None:
        if other is not None and WRITES:
            for piece in tl.static_range(len(indices)):
                where, within = locate(other, other_strides, batch, line, indices[piece], lines, length, ALIGN)
                tl.store(where, tiles[piece], within)
        inside = line[:, None] < lines
        if factors is not None:
            factor = tl.load(factors + batch * lines + line[:, None], inside, other=0.0)
        else:
            factor = tl.where(inside, _norm_factors(_partial_squares(tiles, ALIGN, NATIVE), length, eps), 0.0)
        # Only now, as they would otherwise hold the registers that let more programs share a processor.
        weights = [_weights(source, at, index, ALIGN) for index in indices]
        normed: tl.tuple = ()
        for piece in tl.static_range(len(indices)):
            normed += (_normed(tiles[piece], factor, weights[piece], NATIVE),)
        return normed
    else:
        return tiles


@triton.jit(do_not_specialize=UNSPECIALIZED)
def norm_factors_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    other: tl.tensor, other_batch: tl.tensor, other_line: tl.tensor, other_step: tl.tensor,
    weight: tl.tensor, factors: tl.tensor, eps: tl.tensor, lines: tl.tensor, length: tl.tensor,
    BLOCK: tl.constexpr, VALUES_ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """Fills in `factors`, for a cast whose programs hold no whole lines. A program takes one line."""
    strides, other_strides = (values_batch, values_line, values_step), (other_batch, other_line, other_step)
    source = (values, strides, other, other_strides, weight, factors, eps)
    program, one = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    at = (program // lines, program % lines + one, lines, length)
    squares, first = tl.zeros((1, BLOCK), tl.float32), tl.cast(0, tl.int64)
    while first < length:
        index = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        squares += _squares(_read(source, at, index, VALUES_ALIGN, False), False)
        first += BLOCK
    tl.store(factors + program + one[:, None], _norm_factors(squares, length, eps))
