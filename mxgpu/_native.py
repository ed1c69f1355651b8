"""PTX twins of the hottest conversions in `codecs`, for sm90 and later. They give the same bits."""

import triton
import triton.language as tl


@triton.constexpr_function
def _fp8_program(element: str) -> str:
    convert = f"cvt.rn.satfinite.{element}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@triton.jit
def encode_fp8(x: tl.tensor, element: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_fp8_program(element), "=r,r,r,r,r", [x], tl.uint8, True, 4)


@triton.constexpr_function
def _maximum_program(is_bf16: bool) -> str:
    return f"max.NaN.xorsign.abs.{'bf16x2' if is_bf16 else 'f16x2'} $0, $1, $2;"


@triton.jit
def larger_magnitude(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of 16-bit floats, two at a time. NaN wins, and the sign means nothing."""
    return tl.inline_asm_elementwise(_maximum_program(a.dtype == tl.bfloat16), "=r,r,r", [a, b], a.dtype, True, 2)


@triton.constexpr_function
def _e2m1_program(is_bf16: bool) -> str:
    """The code of y is min(2y, y + 2, y/2 + 4, 7) rounded to even, which a sum with unit spacing does."""
    kind = "bf16x2" if is_bf16 else "f16x2"
    half, one, two, origin = (0x3F00, 0x3F80, 0x4000, 0x4300) if is_bf16 else (0x3800, 0x3C00, 0x4000, 0x6400)
    constants = {"half": half, "one": one, "two": two} | {f"at{n}": origin + n for n in (0, 2, 4, 7)}
    lines = [f".reg .b32 {name}; mov.b32 {name}, {bits * 0x10001};" for name, bits in constants.items()]
    lines.append(".reg .b32 y, t, u, c1, c2, c3, c4;")
    for source in (1, 2, 3, 4):
        lane = (source - 1) % 2
        lines += [
            f"abs.{kind} y, ${source}; mul.rn.{kind} y, y, ${5 + lane};",
            "" if is_bf16 else f"mul.rn.{kind} y, y, ${7 + lane};",
            f"fma.rn.{kind} t, y, two, at0; min.{kind} t, t, at7;",
            f"fma.rn.{kind} u, y, one, at2; min.{kind} t, t, u;",
            f"fma.rn.{kind} u, y, half, at4; min.{kind} t, t, u;",
            f"shr.b32 u, ${source}, 12; lop3.b32 c{source}, u, 0x80008, t, 0xEA;",
        ]
    lines.append("mad.lo.u32 c1, c3, 16, c1; mad.lo.u32 c2, c4, 16, c2; prmt.b32 t, c1, c2, 0x6420; and.b32 $0, t, $9;")
    return "{" + "\n".join(lines) + "}"


@triton.jit
def quantize_e2m1(even: tl.tensor, odd: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Packed bytes from 16-bit floats and their int32 scale bytes, in arithmetic on pairs."""
    if even.dtype == tl.bfloat16:
        first = ((254 - scales) << 7).to(tl.int16)
        second = first
    else:
        # The reciprocal reaches 2^26, so it comes as two float16 factors.
        exponent = tl.minimum(127 - scales, 28)
        first = (((exponent >> 1) + 15) << 10).to(tl.int16)
        second = ((exponent - (exponent >> 1) + 15) << 10).to(tl.int16)
    keep = tl.where(scales == 255, 0, 255).to(tl.uint8)
    program: tl.constexpr = _e2m1_program(even.dtype == tl.bfloat16)
    operands = [even, odd, first, second, keep]
    return tl.inline_asm_elementwise(program, "=r,r,r,r,r,r,r,r,r,r", operands, tl.uint8, True, 4)
