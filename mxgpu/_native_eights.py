"""PTX for 16-bit floats of which a thread has 16 neighbours: the first eight in one tensor, and the second in another.

They stay in pairs, as they were loaded. Left to itself the compiler takes them apart and puts them together again.
"""

import triton
import triton.language as tl

from mxgpu._native import halves, to_words, widening

_EIGHT_WORDS = tl.constexpr("=r" + ",r" * 8)


@triton.jit
def pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each eight along the last axis as four words, one in each result."""
    even, odd = halves(to_words(x.to(tl.uint16, bitcast=True)))
    first, third = halves(even)
    second, fourth = halves(odd)
    return first, second, third, fourth


@triton.constexpr_function
def _amax_program(is_bf16: bool) -> str:
    larger = f"max.NaN.xorsign.abs.{'bf16x2' if is_bf16 else 'f16x2'}"
    lines = [".reg .b32 t, u, top; .reg .b16 low, high; mov.b32 top, $1;"]
    lines += [f"{larger} top, top, ${word};" for word in range(2, 9)]
    lines += [f"mov.b32 {{low, high}}, top; mov.b32 u, {{high, low}}; {larger} top, top, u;"]
    lines.append(widening("top", "t", "u", is_bf16))
    return "{" + "\n".join(lines) + "and.b32 $0, u, 0x7FFFFFFF; }"


@triton.jit
def amax_bits(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """As `codecs._amax_bits` of both."""
    program: tl.constexpr = _amax_program(first.dtype == tl.bfloat16)
    each = tl.inline_asm_elementwise(program, _EIGHT_WORDS, pairs(first) + pairs(second), tl.int32, True, 1)
    return tl.max(each, axis=-1, keep_dims=True)


@triton.constexpr_function
def _squares_program(is_bf16: bool) -> str:
    lines = [".reg .b32 t, u, total; mov.b32 total, 0;"]
    for word in range(1, 9):
        lines.append(widening(f"${word}", "t", "u", is_bf16))
        lines.append("fma.rn.f32 total, t, t, total; fma.rn.f32 total, u, u, total;")
    return "{" + "\n".join(lines) + "mov.b32 $0, total; }"


@triton.jit
def sums_of_squares(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """One for each 16, as a chain of fused steps. A tree would take half as many steps again."""
    program: tl.constexpr = _squares_program(first.dtype == tl.bfloat16)
    return tl.inline_asm_elementwise(program, _EIGHT_WORDS, pairs(first) + pairs(second), tl.float32, True, 1)
