"""Elements of 6 and 8 bits in PTX, for sm90 and later, with the bits of `codecs`."""

import triton
import triton.language as tl

from mxgpu._describe import element_fact


@triton.constexpr_function
def _program(name: str) -> str:
    """Four float32, $1 to $4, as a byte each. $5 has the bits to keep."""
    from mxgpu._arguments import as_element

    def on_each(instruction: str, constant: float) -> str:
        return " ".join(f"{instruction}.f32 v{i}, v{i}, {float(constant)};" for i in range(4))

    element = as_element(name)
    fp8 = as_element("e5m2" if element.mantissa_bits == 2 else "e4m3")
    convert = f"cvt.rn.satfinite.{fp8.name}x2.f32"
    to_fp8 = f"{convert} low, v1, v0; {convert} high, v3, v2; mov.b32 codes, {{low, high}};"
    saturate = on_each("min.xorsign.abs", element.max)
    if element.is_integer:
        # The sum does the rounding, and has the integer in its low byte.
        pack = "prmt.b32 t, v0, v1, 0x40; prmt.b32 codes, v2, v3, 0x40; prmt.b32 codes, t, codes, 0x5410;"
        steps = [saturate, on_each("add.rn", 1.5 * 2**23), pack]
    elif element.bits == 6:
        # These are the lowest binades of an FP8, but for the place of the sign.
        move_sign = "shr.b32 t, codes, 2; lop3.b32 codes, 0x1F1F1F1F, codes, t, 0xCA;"
        steps = [saturate, on_each("mul.rn", 2.0 ** (fp8.emin - element.emin)), to_fp8, move_sign]
    else:
        steps = [to_fp8]
    start = [".reg .b16 low, high; .reg .b32 v<4>, t, codes;", *(f"mov.b32 v{i}, ${i + 1};" for i in range(4))]
    return "{" + "\n".join([*start, *steps, "and.b32 $0, codes, $5;"]) + "}"


@triton.jit
def encode(x: tl.tensor, is_nan_scale: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Integers saturate at the same magnitude on both sides, as mxint8's do."""
    keep = tl.where(is_nan_scale, 0, 2 ** element_fact(element, "bits") - 1).to(tl.uint8)
    return tl.inline_asm_elementwise(_program(element), "=r,r,r,r,r,r", [x, keep], tl.uint8, True, 4)
