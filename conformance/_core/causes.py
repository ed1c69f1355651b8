"""The one table of causes: each slug, what a subject with that cause does, and the rule that this breaks.

A slug never changes, because users store it. `python -m tools.causes` writes docs/causes.md from this table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

_NEAREST = "Elements round once, to nearest with ties to even, unless the subject declares another rounding."
_SCALE = "The scale byte is clamp(E - emax + bump, -127, 127) + 127, for a largest magnitude of f·2^E."
_AMAX = "A block's scale comes from the exact largest magnitude of its own elements."
_ONCE = "A product or a sum is rounded to the output once, to nearest with ties to even."
_TENSOR_SCALE = "A value is element × block scale × tensor scale."
_TIMES_SCALE = "A value is its element times its block's scale."
_ZERO_POINT = "A value is (element - zero point) × scale."
_CODES = "Each code has the value that its element defines."
_LAYOUT = "Each byte goes where the layout's formula puts it."
_EVERY_TERM = "Each output is the sum of all K products, each taken once."
_GROUP = "Rows offsets[g] to offsets[g + 1] use the elements and scales of weight g, even if other groups are empty."
_FORMULA = "Each output is what some float32 evaluation of the operation's formula gives."
_BIAS = "Each column's own bias is added once, after every scale."
_RETURNS = "A subject returns a result for every case it admits, or raises NotImplementedError."
ANY_VIEW = "A view gives the result of its contiguous copy, unless the subject declares strided=False."

# By topic and then by slug: the end of a sentence that starts with "The subject", and the rule.
_Topics = Mapping[str, Mapping[str, tuple[str, str]]]

_OF_WIRING: _Topics = {
    "Wiring": {
        "wrong-count": ("returns too few or too many tensors",
            "A subject returns the tensors that its operation lists, in that order."),
        "outputs-swapped": ("returns (scales, data)", "A quantizer returns (data, scales)."),
        "wrong-dtype": ("returns codes wider than a byte, or values in the wrong dtype",
            "Codes, scales and swizzled bytes have a one-byte dtype, and values the dtype that was asked for. "
            "A GEMM returns floats, or int32 for integer operands, in one dtype for every shape."),
        "wrong-shape": ("returns a transposed, flat, unpacked, swizzled or unpadded result",
            "Results are matrices with blocks along the last axis, and 4-bit data holds two codes a byte."),
        "output-transposed": ("returns (N, M)", "A GEMM returns one tensor of shape (M, N)."),
        "nibbles-swapped": ("has the even element in the high nibble",
            "The element with the even index is in the low nibble."),
    },
}  # fmt: skip

# These strike certain values wherever they lie.
_OF_VALUES: _Topics = {
    "Rounding to an element": {
        "ties-away": ("breaks ties away from zero", _NEAREST),
        "ties-toward-zero": ("breaks ties toward zero", _NEAREST),
        "ties-up": ("breaks ties upward", _NEAREST),
        "ties-down": ("breaks ties downward", _NEAREST),
        "ties-to-odd": ("breaks ties to the odd code", _NEAREST),
        "truncation": ("rounds toward zero", _NEAREST),
        "directed-rounding": ("rounds up, down or away from zero", _NEAREST),
        "rounding-biased": ("rounds stochastically with the wrong chances",
            "Stochastic rounding gives each neighbour with the chance that makes the mean exact."),
        "rounding-strays": ("moves exact values, or rounds past a neighbour",
            "Stochastic rounding keeps an exact value, and gives any other one of its two neighbours."),
        "carry-lost": ("loses the carry into the exponent: e4m3 of 1.97 is 1",
            "A mantissa that rounds up past its largest value carries into the exponent."),
        "double-rounding": ("rounds twice: e4m3 of 1.0625001 is 1", _NEAREST),
        "sticky-bits-lost": ("drops low bits before rounding: e2m1 of 0.25000006 is 0",
            "Every bit of the input takes part in rounding."),
        "threshold-misplaced": ("changes code away from the midpoint",
            "The code changes halfway between two neighbouring values."),
        "reciprocal": ("multiplies by a rounded reciprocal, but declares a division",
            "The quotient is formed as the nvfp4 order that the subject declares says."),
        "subnormals-flushed": ("takes subnormal elements, scales or results for zero",
            "Subnormal elements, values and results are numbers like any other."),
        "subnormal-rounding": ("rounds subnormal elements differently from normal ones", _NEAREST),
        "input-flushed": ("takes subnormal inputs for zero", "Subnormal inputs are numbers like any other."),
        "saturation-missing": ("lets a value past the range wrap, or become NaN or Inf",
            "A value beyond the element's range becomes the largest code of its sign."),
        "clamp-too-low": ("saturates early, such as at 240 for e4m3",
            "Saturation begins at the element's largest value."),
        "wrong-code": ("always gives one code in place of another", "A value gets the code of the nearest element."),
        "spare-bits-set": ("sets bits above a 4-bit or 6-bit code",
            "The bits of a byte above the code's own are zero."),
    },
    "NaN, Inf and zero": {
        "nan-lost": ("turns NaN into a number",
            "NaN stays NaN, in its element or in its block's scale, and a sum that it takes part in is NaN."),
        "nan-spoils-block": ("keeps a NaN, but gives its block's other values wrong numbers",
            "A NaN makes its whole block NaN, or leaves the block's other values as they would be."),
        "inf-lost": ("makes Inf small", "Inf stays Inf, saturates, or makes its block NaN. It never comes out small."),
        "zero-block-nan": ("turns a zero or tiny block into NaN or other numbers",
            "An all-zero block has a scale that is not NaN, and zero elements."),
    },
    "Choosing the scale": {
        "scale-rule": ("follows another rule than it declares, or searches too far",
            "A declared scale rule holds for every block."),
        "scale-rule-mixed": ("changes its rule with the dtype, sign, magnitude or place",
            "One threshold on the largest magnitude decides the scale of every block."),
        "scale-floor-of-ratio": ("takes floor(log2(amax / max)), so that most blocks saturate", _SCALE),
        "scale-offset": ("is off by a constant, as when emax is left out", _SCALE),
        "scale-float-log2": ("uses a rounded logarithm: 7.9999995 gets the scale of 8", _SCALE),
        "scale-flushed": ("flushes a subnormal amax / max, and gives byte 0 for 1", _SCALE),
        "scale-wraps": ("wraps round at the ends of the scale's range",
            "A scale beyond the range clamps to byte 0 or 254."),
        "scale-clamped": ("stops short of the ends of the scale's range", "Every scale byte from 0 to 254 is in use."),
        "range-without-zero": ("does not widen a block's range to include 0",
            "With a zero point, a block's range runs from its least value or 0 to its largest or 0."),
        "scale-rounding": ("rounds, flushes or overflows a float scale wrongly",
            "An nvfp4 block scale is rounded to nearest e4m3 with ties to even, and saturates."),
        "amax-rounded": ("rounds amax to a narrower type", _AMAX),
        "amax-lane-skipped": ("leaves some lanes, or part of a tile, out of amax", _AMAX),
        "amax-without-abs": ("leaves negative values out of amax", _AMAX),
        "amax-epsilon": ("adds a small constant to amax", _AMAX),
        "amax-overflows": ("lets amax overflow", _AMAX),
    },
    "Applying the scale": {
        "scale-zero-as-zero": ("takes scale byte 0 for zero", "Scale byte 0 is 2^-127."),
        "scale-zero-misread": ("takes scale byte 0 for another wrong number", "Scale byte 0 is 2^-127."),
        "scale-nan-as-number": ("reads the NaN scale as a number or Inf", "A NaN scale makes its whole block NaN."),
        "scale-byte-misread": ("misreads some other scale byte",
            "Each scale byte has the value that its element defines: 2^(byte - 127) for e8m0."),
        "scale-approximate": ("is up to four float32 steps off, as with an approximate exp2",
            "An e8m0 scale is an exact power of two."),
        "scale-mantissa-lost": ("keeps only the exponent of a float scale",
            "A float scale keeps every bit of its mantissa, unless a quantizer rounds it up before use."),
        "scale-sign-lost": ("drops the sign of a negative scale, or takes it for zero",
            "An integer format's 16-bit or 32-bit scale may be negative."),
        "zero-point-off-by-one": ("has each zero point off by 1, as between GPTQ's versions", _ZERO_POINT),
        "zero-point-misapplied": ("ignores or adds the zero point, misreads its sign, or subtracts it after scaling",
            _ZERO_POINT),
        "scale-unrounded": ("divides by the scale as it was before rounding",
            "Elements are the input divided by the scale that is stored."),
        "narrow-scale": ("passes the scale through a 16-bit dtype",
            "A scale is applied exactly, whatever the range and precision of the input or output dtype."),
        "narrow-intermediate": ("passes an input or a product through a 16-bit dtype",
            "No step is narrower than the input and the result need. "
            "Only a GEMM may dequantize its operands to bfloat16."),
        "tensor-scale-ignored": ("ignores the tensor scale", _TENSOR_SCALE),
        "tensor-scale-twice": ("applies the tensor scale twice", _TENSOR_SCALE),
        "tensor-scale-inverted": ("inverts the tensor scale", _TENSOR_SCALE),
        "tensor-scale-choice": ("returns a tensor scale that does not fit the tensor's amax",
            "A returned tensor scale is the tensor's largest magnitude over the format's range."),
    },
    "Decoding": {
        "subnormal-misread": ("gives a subnormal a hidden bit or the wrong exponent",
            "A subnormal has no hidden bit, and the exponent of the least normal value."),
        "nan-as-number": ("decodes a NaN code as a number, such as 480", _CODES),
        "inf-as-number": ("decodes an Inf code as a number, such as 65536", _CODES),
        "wrong-element": ("takes the codes for another element, such as e5m2", _CODES),
        "code-misread": ("has a wrong value for one code", _CODES),
    },
    "Arithmetic of fused kernels": {
        "wrong-activation": ("applies another function than SiLU", _FORMULA),
        "approximate-activation": ("computes the activation to about 11 bits",
            "An activation is as accurate as float32 and the GPU's exp and division make it."),
        "eps-misplaced": ("has the epsilon of a norm wrong",
            "A norm divides by the square root of the mean of the squares plus eps."),
        "mean-count": ("divides a mean by the wrong count", "A mean over a row divides by the length of that row."),
    },
    "Summing, and rounding to the output": {
        "narrow-sum": ("keeps products or sums in too few bits",
            "The accumulator is as good as the declared one: by default, float32 or a 16-bit tensor core."),
        "accumulator-differs": ("follows another accumulator than it declares with `bit_exact`",
            "Where the accumulator is known, the result has all of its model's bits."),
        "output-truncated": ("truncates to the output dtype", _ONCE),
        "output-rounding": ("breaks the output's ties away from zero", _ONCE),
        "output-overflow": ("makes a value beyond the output dtype NaN or small",
            "A value beyond the output dtype becomes Inf, or saturates."),
        "output-flushed": ("turns subnormal results into zero", "Subnormal results are kept."),
        "dialect-differs": ("makes a lawful choice, but not the one that it declares or makes elsewhere",
            "A dialect holds for the whole subject, and a declared one is enforced."),
    },
}  # fmt: skip

# These come of reading or writing the wrong thing, whatever the values are.
_OF_PLACES: _Topics = {
    "Signs and places": {
        "sign-lost": ("drops signs", "A value keeps its sign."),
        "sign-flipped": ("inverts signs", "A value keeps its sign."),
        "zeroed": ("gives zeros in some lanes, rows, columns or tiles",
            "Every value of the result follows the same rule, wherever it lies."),
        "tail-dropped": ("gives zeros after the last whole tile", "A last, partial tile is computed like the others."),
        "lanes-permuted": ("has a block's elements in another order, such as GGUF's",
            "Elements keep their order within a block."),
        "blocks-misplaced": ("takes values from another block or row",
            "Each value of the result comes from the same place in the input."),
        "amax-includes-padding": ("takes what lies past a short block into amax", _AMAX),
        "amax-wrong-block": ("takes other blocks into amax", _AMAX),
        "scales-misplaced": ("uses the scale of another block or row",
            "Scale (r, b) belongs to block b of row r, or of row r of tiles."),
        "zero-points-misplaced": ("uses the zero point of another block or row",
            "Each block has its own zero point, in the same place as its scale."),
        "scale-layout": ("mixes up plain and swizzled scales, or gets their layout wrong",
            "Scales are plain rows, unless the subject declares a layout for them."),
        "scale-bias": ("has every scale off by one power of two", "Scale byte 127 is 1."),
        "scale-misapplied": ("ignores, inverts or repeats the scale, or adds a constant factor", _TIMES_SCALE),
        "scales-ignored": ("leaves a GEMM's scales out", _TIMES_SCALE),
    },
    "Products": {
        "k-tail-dropped": ("leaves out the end of K", _EVERY_TERM),
        "terms-dropped": ("leaves a lane or a block out of the sum", _EVERY_TERM),
        "terms-miscounted": ("subtracts a lane or a block, or adds it twice", _EVERY_TERM),
        "outputs-misplaced": ("stores outputs in the wrong place", "Output (i, j) is row i of a times row j of b."),
        "rows-interfere": ("lets one row or group change another's result",
            "An output depends on one row of a and one row of b, and on nothing else."),
        "empty-group-shifts": ("uses the wrong weights after an empty group", _GROUP),
        "group-boundary": ("gives rows beside a boundary to the wrong group", _GROUP),
        "group-weight-wrong": ("uses another group's weight", _GROUP),
        "group-scales-shared": ("uses another group's scales", _GROUP),
        "tensor-scale-shared": ("uses another group's tensor scale",
            "Each group's weight has a tensor scale of its own."),
    },
    "Inputs of fused kernels": {
        "gate-up-swapped": ("takes gate and up for each other", "The activation is applied to the first input, gate."),
        "inputs-swapped": ("takes two inputs for each other",
            "A subject gets its inputs in the order of the operation's signature."),
        "weight-misapplied": ("applies a weight wrongly", _FORMULA),
        "residual-not-added": ("leaves the residual out of the norm", "The norm is taken of x plus the residual."),
        "residual-not-written": ("returns the residual unchanged",
            "An output that has an input's name holds the new values, in place or not."),
        "bias-before-scale": ("adds the bias before scaling", _BIAS),
        "bias-twice": ("adds the bias twice", _BIAS),
        "bias-dropped": ("leaves the bias out", _BIAS),
        "bias-misplaced": ("adds the bias in the wrong place", _BIAS),
        "wrong-expert": ("follows another index than it was given", "Each row uses the weights that its indices name."),
    },
    "Layouts": {
        "padding-nonzero": ("pads with something other than zero", "Padding is zero."),
        "padding-read": ("depends on an operand's padding",
            'With padding="any", the result does not depend on the padding of an operand.'),
        "not-swizzled": ("only pads", _LAYOUT),
        "wrong-layout": ("gives another layout", _LAYOUT),
        "tile-order": ("orders whole tiles by column", _LAYOUT),
        "index-bits-permuted": ("has a wrong reshape or permute", _LAYOUT),
        "word-bits": ("moves a Hopper value layout's bytes, but not their bits",
            "The Hopper value layouts also rearrange the bits of each 32-bit word."),
        "batch-padding": ("pads a batch as one tall matrix", "Each matrix of a batch is padded on its own."),
        "bytes-changed": ("puts each byte in its place, but changes some", "A layout moves bytes and changes none."),
    },
}  # fmt: skip

# The engine finds these by itself, whatever the operation.
_OF_CALLS: _Topics = {
    "Calls and memory": {
        "crash": ("kills its worker, or leaves the GPU unusable", _RETURNS),
        "timeout": ("does not return", _RETURNS),
        "exception": ("raises an exception", _RETURNS),
        "wrong-return": ("returns something other than tensors", _RETURNS),
        "strides-ignored": ("fails on a strided view only", ANY_VIEW),
        "misaligned": ("fails on a misaligned view only", ANY_VIEW),
        "offset-overflow": ("fails at offsets past 2^31 elements", ANY_VIEW),
        "input-changed": ("changes an operand's values, shape or strides", "Inputs come back unchanged."),
        "result-overwritten": ("changes what an earlier call returned",
            "A result stays as it is, whatever is called afterwards."),
        "out-of-bounds-write": ("writes into a guard zone", "A kernel writes only inside its own outputs."),
        "out-of-bounds-read": ("depends on the bytes round its operands", "The result depends on the operands alone."),
        "unwritten-output": ("depends on what fresh memory held", "Every output byte is written, padding included."),
        "nondeterministic": ("gives different results for the same input", "The same call gives the same bits."),
        "wrong-stream": ("gives other bits on a side stream",
            "All of a call's work is ordered on the caller's current stream."),
        "graph-replay": ("gives other bits in a CUDA graph",
            "A call that can be captured in a CUDA graph replays as it runs."),
    },
}  # fmt: skip

TOPICS: _Topics = {
    **_OF_WIRING,
    **_OF_VALUES,
    **_OF_PLACES,
    **_OF_CALLS,
    "Anything else": {
        "unexplained": ("gives wrong values that no known fault reproduces",
            "The result equals the reference's, in the subject's dialect."),
    },
}  # fmt: skip


def _rules(topics: _Topics) -> Mapping[str, str]:
    return {slug: rule for causes in topics.values() for slug, (_, rule) in causes.items()}


RULES = _rules(TOPICS)
OF_VALUES = _rules(_OF_VALUES)
OF_PLACES = _rules(_OF_PLACES)
OF_CALLS = _rules(_OF_CALLS)


@dataclass(frozen=True)
class Cause:
    """An explanation: a slug of the table, one sentence on what the subject does, and the rule that this breaks."""

    slug: str
    summary: str
    rule: str = field(default="", compare=False)


def cause(slug: str, summary: str) -> Cause:
    return Cause(slug, summary, RULES[slug])


UNEXPLAINED = cause("unexplained", "The result differs from the reference, and no known explanation reproduces it.")
