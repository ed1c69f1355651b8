"""mxfp4 in PTX, for sm90 and later, with the bits of `codecs`.

The code of y is min(2y, y + 2, y/2 + 4, 7), rounded to even. A sum beside a large power of two does that rounding, and
leaves the code in its low byte. So all of it is arithmetic on pairs.
"""

import triton
import triton.language as tl

from mxgpu._native_eights import pairs

_PAIR_TO_ODD = tl.constexpr("""{
    .reg .b32 kept, lost, ones;
    prmt.b32 kept, $1, $2, 0x7632; prmt.b32 lost, $1, $2, 0x5410;
    mov.b32 ones, 0x00010001; min.u16x2 lost, lost, ones; or.b32 $0, kept, lost;
}""")


@triton.constexpr_function
def _program(is_bf16: bool, are_neighbours: bool) -> str:
    """Four pairs, $1 to $4, as a word of codes: eight neighbours, or else four even elements and then four odd ones.

    Each pair has two factors, in $5 and $7 or in $6 and $8, and $9 has the bytes to keep.
    """
    kind = "bf16x2" if is_bf16 else "f16x2"
    # The last place of bfloat16's origin is worth a quarter, so that no slope overflows. That of float16's is worth 1.
    origin, slopes = (0x4200, (0x3F00, 0x3E80, 0x3E00)) if is_bf16 else (0x6400, (0x4000, 0x3C00, 0x3800))
    lines = [".reg .b32 x, k, t, u, v, c<5>, even, odd;"]
    for source in (1, 2, 3, 4):
        lane = (source - 1) % 2
        lines.append(f"abs.{kind} x, ${source};" + ("" if is_bf16 else f" mul.rn.{kind} x, x, ${7 + lane};"))
        for term, slope, start in zip("tuv", slopes, (0, 2, 4), strict=True):
            lines += [
                f"mov.b32 k, {slope * 0x10001}; mul.rn.{kind} {term}, ${5 + lane}, k;",
                f"mov.b32 k, {(origin + start) * 0x10001}; fma.rn.{kind} {term}, x, {term}, k;",
            ]
        lines += [
            f"min.{kind} t, t, u; min.{kind} t, t, v;",
            f"mov.b32 k, {(origin + 7) * 0x10001}; min.{kind} c{source}, t, k;",
        ]
    # A selector with its top bit set fills the byte with the sign.
    for name, first in (("even", 1), ("odd", 3)):
        lines += [
            f"prmt.b32 t, c{first}, c{first + 1}, 0x6420; prmt.b32 u, ${first}, ${first + 1}, 0xFDB9;",
            f"lop3.b32 {name}, u, 0x08080808, t, 0xEA;",
        ]
    if are_neighbours:
        lines.append("prmt.b32 t, even, odd, 0x6420; prmt.b32 odd, even, odd, 0x7531; mov.b32 even, t;")
    lines.append("mad.lo.u32 t, odd, 16, even; and.b32 $0, t, $9;")
    return "{" + "\n".join(lines) + "}"


@triton.jit
def _reciprocal(scales: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bits of two factors, of which bfloat16 needs one.

    Even under scale 255 they must not be negative: a code beyond 15 would carry into its neighbour's byte.
    """
    if dtype == tl.bfloat16:
        whole = tl.maximum(254 - scales, 0) << 7
        return whole, whole
    else:
        exponent = tl.maximum(tl.minimum(127 - scales, 28), -28)
        return ((exponent >> 1) + 15) << 10, (exponent - (exponent >> 1) + 15) << 10


@triton.jit
def _to_16_bits(x: tl.tensor) -> tl.tensor:
    """float32 becomes bfloat16, rounded to odd. That has bits to spare under every scale, so no code changes."""
    if x.dtype == tl.float32:
        x = tl.inline_asm_elementwise(_PAIR_TO_ODD, "=r,r,r", [x], tl.bfloat16, True, 2)
    return x


@triton.jit
def quantize(even: tl.tensor, odd: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Packed bytes, from the elements and their int32 scale bytes."""
    even, odd = _to_16_bits(even), _to_16_bits(odd)
    first, second = _reciprocal(scales, even.dtype)
    operands = [even, odd, first.to(tl.int16), second.to(tl.int16), tl.where(scales == 255, 0, 255).to(tl.uint8)]
    program: tl.constexpr = _program(even.dtype == tl.bfloat16, False)
    return tl.inline_asm_elementwise(program, "=r,r,r,r,r,r,r,r,r,r", operands, tl.uint8, True, 4)


@triton.jit
def quantize_eights(x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """A word for each eight neighbours, which are in one thread."""
    first, second = _reciprocal(scales, x.dtype)
    first, second, keep = first * 0x10001, second * 0x10001, tl.where(scales == 255, 0, -1)
    operands = pairs(x) + (first, first, second, second, keep)  # noqa: RUF005
    program: tl.constexpr = _program(x.dtype == tl.bfloat16, True)
    return tl.inline_asm_elementwise(program, "=r,r,r,r,r,r,r,r,r,r", operands, tl.uint32, True, 1)
