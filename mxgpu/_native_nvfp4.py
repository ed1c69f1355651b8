"""nvfp4 to and from 16-bit floats in PTX, for sm90 and later, with the bits of `codecs`.

Its scales are not powers of two, so a cast that treats each element alone is bound by arithmetic. These work out a
small table for each block, and then only compare or look up.
"""

import triton
import triton.language as tl

from mxgpu import codecs
from mxgpu._native import divide_for_e4m3, from_words, interleaved, inverse_binade, to_words
from mxgpu._native_eights import pairs


@triton.jit
def scales_for(amax: tl.tensor, tensor_scale: tl.tensor) -> tl.tensor:
    """ModelOpt's scale bytes as int32, with no branch and one reciprocal for all the blocks."""
    quotient = divide_for_e4m3(amax.to(tl.float32, bitcast=True), 6.0 * tensor_scale)
    # A quotient that overflowed is NaN, which the minimum drops.
    wanted = tl.where(amax == 0, 1.0, tl.minimum(quotient, 448.0))
    program: tl.constexpr = "{ .reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, 0f00000000, $1; cvt.u32.u16 $0, t; }"
    return tl.where(amax < codecs._INF, tl.inline_asm_elementwise(program, "=r,r", [wanted], tl.int32, True, 1), 0x7F)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    program: tl.constexpr = """{
        .reg .b16 low, high; .reg .b32 both;
        cvt.u16.u32 low, $1; cvt.rn.f16x2.e4m3x2 both, low; mov.b32 {low, high}, both; cvt.f32.f16 $0, low;
    }"""
    return tl.inline_asm_elementwise(program, "=r,r", [scales], tl.float32, True, 1)


@triton.constexpr_function
def _encode_program(kind: str) -> str:
    """Eight pairs, $2 to $9, as two words of codes, by counting the magnitudes at which the code steps up.

    A float32 quotient passes the midpoint b of two codes where the exact one passes b ± h. Here h is half a unit in
    b's last place, and its sign follows the tie. A 16-bit float never equals the divisor times that, so it is above the
    product exactly if it is above the truncated product. $10 is the divisor, once the power of two $11 has brought it
    and the elements among the normal numbers. There the midpoints 2.5, 3.5 and 5 are 1.25 and 1.75 in higher binades,
    so that the difference of the bits counts them.
    """
    import math
    import struct

    def literal(value: float) -> str:
        return "0f" + struct.pack(">f", value).hex()

    binade, both = 128 if kind == "bf16" else 1024, 0x10001
    lines = [".reg .b32 step<4>, pair<8>, unit, two, three, up, x, t, u, low, high;"]
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75)):
        half_unit = (-1) ** code * 2.0 ** (math.floor(math.log2(midpoint)) - 24)
        lines += [
            f"mul.rn.f32 t, $10, {literal(half_unit)}; fma.rz.f32 t, $10, {literal(midpoint)}, t;",
            f"cvt.rz.{kind}x2.f32 step{code}, t, t;",
        ]
    # Each half becomes binade - 1 - step. The lower one always borrows from the upper.
    lines += [f"sub.u32 step{code}, {binade * both - 1}, step{code};" for code in (2, 3)]
    lines.append(f"mov.b32 two, {2 * binade * both}; mov.b32 three, {3 * binade * both};")
    # The divisor's sign is 0, but hides the constant from ptxas, which would shift on the busiest unit, not multiply.
    lines.append(f"cvt.rz.{kind}x2.f32 unit, $11, $11; shr.u32 up, $10, 31; add.u32 up, up, {0x1000 // binade};")
    # The counts add up in the three lowest bits of the exponent, where a comparison's 1.0 is -1.
    for pair in range(8):
        lines += [
            f"abs.{kind}x2 x, ${2 + pair}; mul.rn.{kind}x2 x, x, unit;",
            f"set.le.{kind}x2.{kind}x2 low, x, step0; set.le.{kind}x2.{kind}x2 high, x, step1;",
            "add.s16x2 t, x, step2; min.relu.s16x2 t, t, three; add.s16x2 u, x, step3; min.relu.s16x2 u, u, two;",
            "lop3.b32 t, t, three, low, 0xEA; add.u32 t, t, u; add.u32 t, t, high;",
            f"mad.lo.u32 t, t, up, 0x20002000; lop3.b32 pair{pair}, 0x70007000, t, ${2 + pair}, 0xCA;",
        ]
    for word in range(2):
        a, b, c, d = (f"pair{4 * word + i}" for i in range(4))
        lines += [
            f"prmt.b32 t, {a}, {b}, 0x7351; prmt.b32 u, {c}, {d}, 0x7351;",
            "prmt.b32 low, t, u, 0x5410; prmt.b32 high, t, u, 0x7632;",
            f"shr.b32 low, low, 4; lop3.b32 ${word}, 0x0F0F0F0F, low, high, 0xCA;",
        ]
    return "{" + "\n".join(lines) + "}"


@triton.jit
def quantize(first: tl.tensor, second: tl.tensor, scales: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The halves of runs of 16, each run in one thread, as words of codes."""
    kind: tl.constexpr = "bf16" if first.dtype == tl.bfloat16 else "f16"
    unit = inverse_binade(divisor)
    if kind == "f16":
        unit = tl.clamp(unit, 2.0**-14, 2.0**15)
    # Below this range every element but zero saturates, and above it every one rounds to zero.
    near_one = tl.minimum(tl.maximum(divisor * unit, 2.0**-22 if kind == "bf16" else 2.0**-13), 64.0)
    # A divisor that underflowed leaves zeros with their signs.
    operands = pairs(first) + pairs(second) + (near_one, tl.where(divisor > 0, unit, 0.0))
    types: tl.constexpr = (tl.uint32, tl.uint32)
    low, high = tl.inline_asm_elementwise(
        _encode_program(kind), "=&r,=&r,r,r,r,r,r,r,r,r,r,r", operands, types, True, 1
    )
    return tl.where(scales == 0x7F, 0, interleaved(low, high))


@triton.constexpr_function
def _decode_program(kind: str) -> str:
    """A word of codes, $4, as four pairs, by looking up their bytes. $5 is the scale and $6 the tensor scale.

    Every magnitude is 0.5 or 1.5 times a power of two. Those two products are rounded to odd, so that narrowing them
    and their doubles gives the exact products rounded once.
    """
    lines = [".reg .b32 v<8>, pair<4>, low<2>, high<2>, t, u, up, signs, lows, highs; .reg .pred odd;"]
    for code, value in ((1, "0f3F000000"), (3, "0f3FC00000")):
        lines += [
            f"mul.rn.f32 u, $5, {value}; mul.rm.f32 t, u, $6; mul.rp.f32 up, u, $6;",
            f"and.b32 u, t, 1; setp.ne.u32 odd, u, 0; selp.b32 v{code}, t, up, odd;",
        ]
    lines.append("mul.rn.f32 v0, v1, 0f00000000;")
    lines += [f"add.rn.f32 v{code}, v{half}, v{half};" for code, half in ((2, 1), (4, 2), (6, 4), (5, 3), (7, 5))]
    lines += [f"cvt.rn.{kind}x2.f32 pair{i}, v{2 * i + 1}, v{2 * i};" for i in range(4)]
    for i in range(2):
        lines += [
            f"prmt.b32 {name}{i}, pair{2 * i}, pair{2 * i + 1}, {which};"
            for name, which in (("low", 0x6420), ("high", 0x7531))
        ]
    lines.append("and.b32 t, $4, 0x77777777; shl.b32 u, $4, 4;")
    for i, sign_bytes in enumerate((0x5140, 0x7362)):
        lines += [
            "prmt.b32 lows, low0, low1, t; prmt.b32 highs, high0, high1, t; shr.b32 t, t, 16;",
            f"prmt.b32 signs, u, $4, {sign_bytes}; lop3.b32 highs, signs, 0x80808080, highs, 0x6A;",
            f"prmt.b32 ${2 * i}, lows, highs, 0x5140; prmt.b32 ${2 * i + 1}, lows, highs, 0x7362;",
        ]
    return "{" + "\n".join(lines) + "}"


@triton.jit
def dequantize(data: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """One block a row, from its packed bytes and a column of scales."""
    program: tl.constexpr = _decode_program("bf16" if dtype == tl.bfloat16 else "f16")
    operands = [to_words(to_words(data)), codecs.decode(scales, "e4m3"), tensor_scale]
    types: tl.constexpr = (tl.uint32, tl.uint32, tl.uint32, tl.uint32)
    a, b, c, d = tl.inline_asm_elementwise(program, "=&r,=&r,=&r,=&r,r,r,r", operands, types, True, 1)
    return from_words(tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (data.shape[0], 8))).to(dtype, bitcast=True)
