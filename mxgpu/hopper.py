"""Device functions that read mxfp4 straight from the Hopper layouts, for use inside any Triton kernel.

Each takes a two-dimensional piece of a swizzled array that covers whole tiles. With `axis=-1` (or 1) blocks run along
the columns; with `axis=0` (or -2) every argument and result is transposed.
"""

import triton
import triton.language as tl

from mxgpu import codecs

__all__ = ["dequantize", "unswizzle_scales"]

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# In both halves of a word: bfloat16's sign, its two lowest exponent bits and its top mantissa bit.
_E2M1_FIELDS = tl.constexpr(0x81C081C0)
# Adding -0 keeps the sign of a zero. Plain `mul` on bfloat16 would need sm90.
_SCALE_PAIR = tl.constexpr("""{
    .reg .b32 zero, unit, value;
    mov.b32 zero, 0x80008000;
    mov.b32 unit, 0x7E807E80;
    fma.rn.bf16x2 value, $2, unit, zero;
    fma.rn.bf16x2 value, value, $3, zero;
    mov.b32 {$0, $1}, value;
}""")


@triton.jit
def _blocks_along_columns(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    tl.static_assert(len(tile.shape) == 2, "expected a tile with two axes")
    tl.static_assert(axis >= -2 and axis <= 1, "axis: expected -1, 1, 0 or -2")
    return tl.trans(tile) if axis == 0 or axis == -2 else tile


@triton.jit
def unswizzle_scales(scales: tl.tensor, warps: tl.constexpr, axis: tl.constexpr = -1) -> tl.tensor:
    """(rows / 32, 32 blocks) bytes of `hopper_scale_w4` or `_w8`, as (rows, blocks)."""
    tl.static_assert(warps == 4 or warps == 8, "warps: expected 4 or 8")
    scales = _blocks_along_columns(scales, axis)
    rows: tl.constexpr = 32 * scales.shape[0]
    blocks: tl.constexpr = scales.shape[1] // 32
    tl.static_assert(rows >= 32 * warps and blocks >= 2, "scales: expected whole tiles, each of (warps, 64) bytes")
    digits = tl.reshape(scales, (rows // (32 * warps), warps, blocks // 2, 2, 8, 2, 2))
    return _blocks_along_columns(tl.reshape(tl.permute(digits, (0, 3, 1, 6, 4, 2, 5)), (rows, blocks)), axis)


@triton.jit
def _pairs(data: tl.tensor) -> tl.tensor:
    """Each byte's two elements, times 2^-126, as the bfloat16 halves of a word. The order is still swizzled."""
    even, odd = tl.split(tl.reshape(data.to(tl.uint8, bitcast=True), (data.shape[0], data.shape[1] // 4, 2, 2)))
    low, high = tl.split(even.to(tl.uint32) | odd.to(tl.uint32) << 8)
    word = low | high << 16
    last = (word << 1) & 0x80008000 | (word >> 3) & 0x01800180 | (word >> 7) & 0x00400040
    return tl.join(tl.join(word & _E2M1_FIELDS, (word << 6) & _E2M1_FIELDS), tl.join((word << 3) & _E2M1_FIELDS, last))


@triton.jit
def _scale(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Both products are exact or overflow: the least, 2^-128, is a bfloat16 subnormal."""
    factor = codecs.decode_scale(scales)
    if not _INTERPRETED and tl.target_info.cuda_capability_geq(8):
        factors = (factor.to(tl.uint32, bitcast=True) >> 16) * 0x10001
        even, odd = tl.inline_asm_elementwise(
            _SCALE_PAIR, "=h,=h,r,r", [pairs, factors], (tl.uint16, tl.uint16), is_pure=True, pack=1
        )
    else:
        even = _scale_upper_half(pairs << 16, factor)
        odd = _scale_upper_half(pairs >> 16 << 16, factor)
    return tl.join(even, odd).to(tl.bfloat16, bitcast=True)


@triton.jit
def _scale_upper_half(bits: tl.tensor, factor: tl.tensor) -> tl.tensor:
    product = bits.to(tl.float32, bitcast=True) * 2.0**126 * factor
    return (product.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)


@triton.jit
def dequantize(
    data: tl.tensor, scales: tl.tensor, mma: tl.constexpr, warps: tl.constexpr, axis: tl.constexpr = -1
) -> tl.tensor:
    """(rows / 4, 2 k) bytes of `hopper_value_mma2` or `_mma3`, with their scales, as (rows, k) bfloat16.

    `scales` is in `hopper_scale_w4` or `_w8`, as `warps` says; with `warps=None` it is plain, (rows, k / 32).
    The result is exact. Scale byte 0 is 2^-127, byte 255 gives NaN, and overflow gives Inf.
    """
    tl.static_assert(mma == 2 or mma == 3, "mma: expected 2 or 3")
    data = _blocks_along_columns(data, axis)
    scales = _blocks_along_columns(scales, axis)
    if warps is not None:
        scales = unswizzle_scales(scales, warps)
    rows: tl.constexpr = 4 * data.shape[0]
    k: tl.constexpr = data.shape[1] // 2
    tl.static_assert(rows >= 16 and k >= 64, "data: expected whole tiles, each of (4, 128) bytes")
    tl.static_assert(scales.shape[0] == rows and scales.shape[1] == k // 32, "scales: expected one for each block")
    together: tl.constexpr = 4 if mma == 2 else 1
    digits = tl.reshape(_pairs(data), (rows // 16, 4, k // 64, 2, 4, 8 // together, 2, together))
    pairs = tl.reshape(tl.permute(digits, (0, 6, 1, 3, 2, 5, 4, 7)), (rows, k // 32, 16))
    values = _scale(pairs, scales.to(tl.uint8, bitcast=True)[:, :, None])
    return _blocks_along_columns(tl.reshape(values, (rows, k)), axis)
