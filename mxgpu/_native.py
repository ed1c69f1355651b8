"""PTX twins of the hottest conversions in `codecs`, for sm90 and later. They give the same bits."""

import triton
import triton.language as tl

from mxgpu import codecs

_NVFP4_CONSTRAINTS = tl.constexpr("=r" + ",r" * 21)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd entries along the last axis."""
    even, odd = tl.split(tl.reshape(x, x.shape[:-1] + [x.shape[-1] // 2, 2]))  # noqa: RUF005
    return even, odd


@triton.jit
def interleaved(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), even.shape[:-1] + [2 * even.shape[-1]])  # noqa: RUF005


@triton.jit
def to_words(parts: tl.tensor) -> tl.tensor:
    """(..., 2n) integers of 8 or 16 bits as (..., n) of twice the width."""
    low, high = halves(parts)
    wide: tl.constexpr = tl.uint16 if parts.dtype == tl.uint8 else tl.uint32
    return low.to(wide) | high.to(wide) << parts.dtype.primitive_bitwidth


@triton.jit
def from_words(words: tl.tensor) -> tl.tensor:
    narrow: tl.constexpr = tl.uint8 if words.dtype == tl.uint16 else tl.uint16
    return interleaved(words.to(narrow), (words >> narrow.primitive_bitwidth).to(narrow))


@triton.jit
def side_by_side(first: tl.tensor, second: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Runs from each in turn, along the last axis."""
    runs = tl.reshape(tl.join(first, second), (first.numel // RUN, RUN, 2))
    return tl.reshape(tl.permute(runs, (0, 2, 1)), first.shape[:-1] + [2 * first.shape[-1]])  # noqa: RUF005


@triton.constexpr_function
def _maximum_program(is_bf16: bool, suffix: str) -> str:
    return f"max.NaN.xorsign.abs.{'bf16' if is_bf16 else 'f16'}{suffix} $0, $1, $2;"


@triton.jit
def larger_magnitude(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of 16-bit floats, two at a time. NaN wins, and the sign means nothing."""
    program: tl.constexpr = _maximum_program(a.dtype == tl.bfloat16, "x2")
    return tl.inline_asm_elementwise(program, "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def _larger_of_two(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_maximum_program(a.dtype == tl.bfloat16, ""), "=h,h,h", [a, b], a.dtype, True, 1)


@triton.jit
def amax_bits(x: tl.tensor) -> tl.tensor:
    """Of 16-bit floats, without widening each."""
    return codecs._magnitude_bits(tl.reduce(x, -1, _larger_of_two, keep_dims=True))


@triton.constexpr_function
def widening(pair: str, low: str, high: str, is_bf16: bool) -> str:
    """PTX that turns a pair of 16-bit floats into two float32."""
    if is_bf16:
        return f"shl.b32 {low}, {pair}, 16; and.b32 {high}, {pair}, 0xFFFF0000;"
    return f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, {pair}; cvt.f32.f16 {low}, a; cvt.f32.f16 {high}, b; }}"


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """One instruction each. Left to itself the compiler may first take the pairs apart."""
    if x.dtype != tl.float32:
        program: tl.constexpr = widening("$2", "$0", "$1", x.dtype == tl.bfloat16)
        x = tl.inline_asm_elementwise(program, "=&r,=&r,r", [x], tl.float32, True, 2)
    return x


@triton.constexpr_function
def _narrow_program(is_bf16: bool) -> str:
    return f"cvt.rn.{'bf16x2' if is_bf16 else 'f16x2'}.f32 $0, $2, $1;"


@triton.jit
def narrow(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Two at a time. Left to itself the compiler may convert singly, at an eighth of the rate."""
    return tl.inline_asm_elementwise(_narrow_program(like.dtype == tl.bfloat16), "=r,r,r", [x], like.dtype, True, 2)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """16-bit floats, two at a time."""
    program: tl.constexpr = "mul.rn.bf16x2 $0, $1, $2;" if a.dtype == tl.bfloat16 else "mul.rn.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(program, "=r,r,r", [a, b], a.dtype, True, 2)


# The reciprocal is of a quarter of 1 + e^-x, so that it is never a subnormal, which would be flushed.
_SIGMOID = tl.constexpr("""{
    .reg .f32 t;
    mul.rn.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; fma.rn.f32 t, t, 0f3E800000, 0f3E800000;
    rcp.approx.ftz.f32 t, t; mul.rn.f32 $0, t, 0f3E800000;
}""")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """The one function here that is approximate, to a few float32 steps."""
    return tl.inline_asm_elementwise(_SIGMOID, "=r,r", [x], tl.float32, True, 1)


_PREFETCH = tl.constexpr("""{
    .reg .pred first; .reg .b64 start;
    mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; setp.ne.and.u32 first, $2, 0, first; and.b64 start, $1, -16;
    @first cp.async.bulk.prefetch.L2.global [start], $2;
}""")


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor) -> None:
    """Asks for `count` elements to be brought into L2."""
    size = count * (start.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
    tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [start, size.to(tl.int32)], tl.int32, False, 1)


@triton.constexpr_function
def _nvfp4_program() -> str:
    """Eight quotients, coded as `_native_mxfp4` does but beside 2^23. An overflow gives NaN, which saturates too."""
    origin = 0x4B000000
    lines = [".reg .b32 x, y, t, u, codes, signs; mov.b32 codes, 0; mov.b32 signs, 0;"]
    for nibble in reversed(range(8)):
        source, unit, divisor, reciprocal = (first + nibble // 2 for first in (1 + nibble % 2 * 4, 9, 13, 17))
        lines += [
            f"abs.f32 x, ${source}; mul.rn.f32 x, x, ${unit}; mul.rn.f32 y, x, ${reciprocal};",
            f"neg.f32 t, y; fma.rn.f32 t, t, ${divisor}, x; fma.rn.f32 y, t, ${reciprocal}, y;",
            f"fma.rn.f32 t, y, 0f40000000, 0f{origin:X}; add.rn.f32 u, y, 0f{origin + 2:X}; min.u32 t, t, u;",
            f"fma.rn.f32 u, y, 0f3F000000, 0f{origin + 4:X}; min.u32 t, t, u; min.u32 t, t, {origin + 7};",
            f"mad.lo.u32 codes, codes, 16, t; shf.l.clamp.b32 signs, ${source}, signs, 4;",
        ]
    lines.append(f"sub.u32 codes, codes, {origin * 0x11111111 % 2**32};")
    lines.append("lop3.b32 codes, signs, 0x88888888, codes, 0xEA; and.b32 $0, codes, $21;")
    return "{" + "\n".join(lines) + "}"


@triton.jit
def inverse_binade(x: tl.tensor) -> tl.tensor:
    """The normal power of two that brings a float32 nearest to [1, 2)."""
    bits = tl.maximum((254 << 23) - (x.to(tl.int32, bitcast=True) & codecs._INF), 1 << 23)
    return bits.to(tl.float32, bitcast=True)


# The steps of `div.rn`, without its branch for operands near the ends of the range, which would split the kernel.
_RECIPROCAL = tl.constexpr("""{
    .reg .f32 r, t, minus;
    rcp.approx.ftz.f32 r, $1; neg.f32 minus, $1;
    fma.rn.f32 t, minus, r, 0f3F800000; fma.rn.f32 r, r, t, r;
    fma.rn.f32 t, minus, r, 0f3F800000; fma.rn.f32 $0, r, t, r;
}""")


@triton.jit
def for_dividing(divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A power of two, the divisor times that, and its reciprocal. A divisor that is of no use gives quotients of zero.

    A product with the correctly rounded reciprocal, corrected once by its exact remainder, is the correctly rounded
    quotient. Both sides are first multiplied by the power of two, which keeps every step a normal number.
    """
    usable = (divisor > 0) & (divisor < float("inf"))
    unit = tl.where(usable, inverse_binade(divisor), 0.0)
    divisor = tl.where(usable, divisor * unit, 1.0)
    return unit, divisor, tl.inline_asm_elementwise(_RECIPROCAL, "=r,r", [divisor], tl.float32, True, 1)


# The excess is subtracted, so that -0 stays -0.
_QUOTIENT = tl.constexpr("""{
    .reg .f32 x, y, t;
    mul.rn.f32 x, $1, $2; mul.rn.f32 y, x, $4;
    neg.f32 x, x; fma.rn.f32 t, y, $3, x; neg.f32 t, t; fma.rn.f32 $0, t, $4, y;
}""")


@triton.jit
def divide_for_e4m3(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """What rounds to the same e4m3 as the float32 quotient does."""
    unit, divisor, reciprocal = for_dividing(divisor)
    if x.dtype == tl.bfloat16:
        # With so few bits in x, a reciprocal in two terms is enough: a test tries every such quotient.
        # Both terms are positive, so that -0 stays -0.
        high = (reciprocal.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
        low = tl.fma(-divisor, high, 1.0) * reciprocal
        wide = widen(multiply(x, (unit.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)))
        return tl.fma(wide, tl.broadcast_to(high, x.shape), wide * low)
    else:
        operands = [widen(x), unit, divisor, reciprocal]
        return tl.inline_asm_elementwise(_QUOTIENT, "=r,r,r,r,r", operands, tl.float32, True, 1)


@triton.jit
def quantize_nvfp4(even: tl.tensor, odd: tl.tensor, scales: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Packed bytes, with one division a block."""
    unit, divisor, reciprocal = for_dividing(divisor)
    keep = tl.where(scales == 0x7F, 0, 255).to(tl.uint8)
    operands = [even.to(tl.float32), odd.to(tl.float32), unit, divisor, reciprocal, keep]
    return tl.inline_asm_elementwise(_nvfp4_program(), _NVFP4_CONSTRAINTS, operands, tl.uint8, True, 4)


_PRODUCT_TO_ODD = tl.constexpr("""{
    .reg .b32 down, up, last; .reg .pred odd;
    mul.rm.f32 down, $1, $2; mul.rp.f32 up, $1, $2;
    and.b32 last, down, 1; setp.ne.u32 odd, last, 0; selp.b32 $0, down, up, odd;
}""")


@triton.jit
def product_to_odd(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The float32 product rounded to odd, so that narrowing it gives the exact product rounded once."""
    return tl.inline_asm_elementwise(_PRODUCT_TO_ODD, "=r,r,r", [x, y], tl.float32, True, 1)
