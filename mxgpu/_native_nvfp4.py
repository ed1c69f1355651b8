"""nvfp4 to and from 16-bit floats in PTX, for sm90 and later, with the bits of `codecs`.

Its scales are not powers of two, so a cast that treats each element alone is bound by arithmetic. These work out a
small table for each block, and then only compare or look up.
"""

import triton
import triton.language as tl

from mxgpu import codecs
from mxgpu._native import from_words, halves, interleaved, to_words


@triton.jit
def _pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Rows of eight 16-bit floats as four columns of words."""
    even, odd = halves(to_words(x.to(tl.uint16, bitcast=True)))
    first, third = halves(even)
    second, fourth = halves(odd)
    return first, second, third, fourth


@triton.constexpr_function
def _encode_program(kind: str) -> str:
    """Eight pairs, $2 to $9, as two words of codes, by a search among the seven magnitudes at which the code steps up.

    A float32 quotient passes the midpoint b of two codes where the exact one passes b ± h. Here h is half a unit in
    b's last place, and its sign follows the tie. A 16-bit float never equals the divisor times that, so it is above the
    product exactly if it is above the truncated product. The divisor is $10 × $11, so that $10 × h is exact.
    """
    import math
    import struct

    def literal(value: float) -> str:
        return "0f" + struct.pack(">f", value).hex()

    lines = [".reg .b32 step<7>, pair<8>, x, t, u, low, middle, high;"]
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        half_unit = (-1) ** code * 2.0 ** (math.floor(math.log2(midpoint)) - 24)
        lines += [
            f"mul.rn.f32 t, $10, {literal(half_unit)}; fma.rz.f32 t, $10, {literal(midpoint)}, t;",
            f"mul.rz.f32 t, t, $11; cvt.rz.{kind}x2.f32 step{code}, t, t;",
        ]
    # lop3 with 0xCA takes its second operand where the first has ones, and its third elsewhere.
    for pair in range(8):
        lines += [
            f"abs.{kind}x2 x, ${2 + pair}; set.gt.u32.{kind}x2 high, x, step3;",
            f"lop3.b32 t, high, step5, step1, 0xCA; set.gt.u32.{kind}x2 middle, x, t;",
            "lop3.b32 t, high, step6, step2, 0xCA; lop3.b32 u, high, step4, step0, 0xCA;",
            f"lop3.b32 t, middle, t, u, 0xCA; set.gt.u32.{kind}x2 low, x, t;",
            "lop3.b32 t, 0x10001000, low, middle, 0xCA; lop3.b32 t, 0x30003000, t, high, 0xCA;",
            f"lop3.b32 pair{pair}, 0x70007000, t, ${2 + pair}, 0xCA;",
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
    """The halves of runs of 16, each run in one thread, as packed bytes."""
    kind: tl.constexpr = "bf16" if first.dtype == tl.bfloat16 else "f16"
    pairs = _pairs(first) + _pairs(second)
    is_tiny = divisor < 2.0**-64
    # A divisor that underflowed leaves zeros with their signs.
    raised = tl.where(divisor > 0, divisor * tl.where(is_tiny, 2.0**64, 1.0), float("inf"))
    operands = pairs + (raised, tl.where(is_tiny, 2.0**-64, 1.0))  # noqa: RUF005
    types: tl.constexpr = (tl.uint32, tl.uint32)
    low, high = tl.inline_asm_elementwise(
        _encode_program(kind), "=&r,=&r,r,r,r,r,r,r,r,r,r,r", operands, types, True, 1
    )
    words = tl.where(scales == 0x7F, 0, interleaved(low, high))
    return from_words(from_words(words))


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
