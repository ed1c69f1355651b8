"""The one table of causes: each slug, and the rule that it breaks. A slug never changes, because users store it."""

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

_OF_WIRING = {
    "wrong-count": "A subject returns the tensors that its operation lists, in that order.",
    "outputs-swapped": "A quantizer returns (data, scales).",
    "wrong-dtype": (
        "Codes, scales and swizzled bytes have a one-byte dtype, and values the dtype that was asked for. "
        "A GEMM returns floats, or int32 for integer operands, in one dtype for every shape."
    ),
    "wrong-shape": "Results are matrices with blocks along the last axis, and 4-bit data holds two codes a byte.",
    "output-transposed": "A GEMM returns one tensor of shape (M, N).",
    "nibbles-swapped": "The element with the even index is in the low nibble.",
}

# These strike certain values wherever they lie.
OF_VALUES: Mapping[str, str] = {
    # Rounding to an element
    "ties-away": _NEAREST,
    "ties-toward-zero": _NEAREST,
    "ties-up": _NEAREST,
    "ties-down": _NEAREST,
    "ties-to-odd": _NEAREST,
    "truncation": _NEAREST,
    "directed-rounding": _NEAREST,
    "rounding-biased": "Stochastic rounding gives each neighbour with the chance that makes the mean exact.",
    "rounding-strays": "Stochastic rounding keeps an exact value, and gives any other one of its two neighbours.",
    "carry-lost": "A mantissa that rounds up past its largest value carries into the exponent.",
    "double-rounding": _NEAREST,
    "sticky-bits-lost": "Every bit of the input takes part in rounding.",
    "threshold-misplaced": "The code changes halfway between two neighbouring values.",
    "reciprocal": "The quotient is formed as the nvfp4 order that the subject declares says.",
    "subnormals-flushed": "Subnormal elements, values and results are numbers like any other.",
    "subnormal-rounding": _NEAREST,
    "input-flushed": "Subnormal inputs are numbers like any other.",
    "saturation-missing": "A value beyond the element's range becomes the largest code of its sign.",
    "clamp-too-low": "Saturation begins at the element's largest value.",
    "wrong-code": "A value gets the code of the nearest element.",
    "spare-bits-set": "The bits of a byte above the code's own are zero.",
    # NaN, Inf and zero
    "nan-lost": "NaN stays NaN, in its element or in its block's scale, and a sum that it takes part in is NaN.",
    "nan-spoils-block": "A NaN makes its whole block NaN, or leaves the block's other values as they would be.",
    "inf-lost": "Inf stays Inf, saturates, or makes its block NaN. It never comes out small.",
    "zero-block-nan": "An all-zero block has a scale that is not NaN, and zero elements.",
    # Choosing the scale
    "scale-rule": "A declared scale rule holds for every block.",
    "scale-rule-mixed": "One threshold on the largest magnitude decides the scale of every block.",
    "scale-floor-of-ratio": _SCALE,
    "scale-offset": _SCALE,
    "scale-float-log2": _SCALE,
    "scale-flushed": _SCALE,
    "scale-wraps": "A scale beyond the range clamps to byte 0 or 254.",
    "scale-clamped": "Every scale byte from 0 to 254 is in use.",
    "range-without-zero": "With a zero point, a block's range runs from its least value or 0 to its largest or 0.",
    "scale-rounding": "An nvfp4 block scale is rounded to nearest e4m3 with ties to even, and saturates.",
    "amax-rounded": _AMAX,
    "amax-lane-skipped": _AMAX,
    "amax-without-abs": _AMAX,
    "amax-epsilon": _AMAX,
    "amax-overflows": _AMAX,
    # Applying the scale
    "scale-zero-as-zero": "Scale byte 0 is 2^-127.",
    "scale-zero-misread": "Scale byte 0 is 2^-127.",
    "scale-nan-as-number": "A NaN scale makes its whole block NaN.",
    "scale-byte-misread": "Each scale byte has the value that its element defines: 2^(byte - 127) for e8m0.",
    "scale-approximate": "An e8m0 scale is an exact power of two.",
    "scale-mantissa-lost": "A float scale keeps every bit of its mantissa, unless a quantizer rounds it up before use.",
    "zero-point-off-by-one": _ZERO_POINT,
    "zero-point-misapplied": _ZERO_POINT,
    "scale-unrounded": "Elements are the input divided by the scale that is stored.",
    "narrow-scale": "A scale is applied exactly, whatever the range and precision of the input or output dtype.",
    "narrow-intermediate": (
        "No step is narrower than the input and the result need. Only a GEMM may dequantize its operands to bfloat16."
    ),
    "tensor-scale-ignored": _TENSOR_SCALE,
    "tensor-scale-twice": _TENSOR_SCALE,
    "tensor-scale-inverted": _TENSOR_SCALE,
    "tensor-scale-choice": "A returned tensor scale is the tensor's largest magnitude over the format's range.",
    # Decoding
    "subnormal-misread": "A subnormal has no hidden bit, and the exponent of the least normal value.",
    "nan-as-number": _CODES,
    "inf-as-number": _CODES,
    "wrong-element": _CODES,
    "code-misread": _CODES,
    # Fused steps
    "wrong-activation": _FORMULA,
    "approximate-activation": "An activation is as accurate as float32 and the GPU's exp and division make it.",
    "eps-misplaced": "A norm divides by the square root of the mean of the squares plus eps.",
    "mean-count": "A mean over a row divides by the length of that row.",
    # Summing, and rounding to the output
    "narrow-sum": "The accumulator is as good as the declared one: by default, float32 or a 16-bit tensor core.",
    "accumulator-differs": "Where the accumulator is known, the result has all of its model's bits.",
    "output-truncated": _ONCE,
    "output-rounding": _ONCE,
    "output-overflow": "A value beyond the output dtype becomes Inf, or saturates.",
    "output-flushed": "Subnormal results are kept.",
    "dialect-differs": "A dialect holds for the whole subject, and a declared one is enforced.",
}

# These come of reading or writing the wrong thing, whatever the values are.
_OF_PLACES = {
    "sign-lost": "A value keeps its sign.",
    "sign-flipped": "A value keeps its sign.",
    "zeroed": "Every value of the result follows the same rule, wherever it lies.",
    "tail-dropped": "A last, partial tile is computed like the others.",
    "lanes-permuted": "Elements keep their order within a block.",
    "blocks-misplaced": "Each value of the result comes from the same place in the input.",
    "amax-includes-padding": _AMAX,
    "amax-wrong-block": _AMAX,
    "scales-misplaced": "Scale (r, b) belongs to block b of row r, or of row r of tiles.",
    "zero-points-misplaced": "Each block has its own zero point, in the same place as its scale.",
    "scale-layout": "Scales are plain rows, unless the subject declares a layout for them.",
    "scale-bias": "Scale byte 127 is 1.",
    "scale-misapplied": _TIMES_SCALE,
    "scales-ignored": _TIMES_SCALE,
    # Products
    "k-tail-dropped": _EVERY_TERM,
    "terms-dropped": _EVERY_TERM,
    "terms-miscounted": _EVERY_TERM,
    "outputs-misplaced": "Output (i, j) is row i of a times row j of b.",
    "rows-interfere": "An output depends on one row of a and one row of b, and on nothing else.",
    "empty-group-shifts": _GROUP,
    "group-boundary": _GROUP,
    "group-weight-wrong": _GROUP,
    "group-scales-shared": _GROUP,
    "tensor-scale-shared": "Each group's weight has a tensor scale of its own.",
    # Fused steps
    "gate-up-swapped": "The activation is applied to the first input, gate.",
    "inputs-swapped": "A subject gets its inputs in the order of the operation's signature.",
    "weight-misapplied": _FORMULA,
    "residual-not-added": "The norm is taken of x plus the residual.",
    "residual-not-written": "An output that has an input's name holds the new values, in place or not.",
    "bias-before-scale": _BIAS,
    "bias-twice": _BIAS,
    "bias-dropped": _BIAS,
    "bias-misplaced": _BIAS,
    "wrong-expert": "Each row uses the weights that its indices name.",
    # Layouts
    "padding-nonzero": "Padding is zero.",
    "padding-read": 'With padding="any", the result does not depend on the padding of an operand.',
    "not-swizzled": _LAYOUT,
    "wrong-layout": _LAYOUT,
    "tile-order": _LAYOUT,
    "index-bits-permuted": _LAYOUT,
    "word-bits": "The Hopper value layouts also rearrange the bits of each 32-bit word.",
    "batch-padding": "Each matrix of a batch is padded on its own.",
    "bytes-changed": "A layout moves bytes and changes none.",
}

# The engine finds these by itself, whatever the operation.
OF_CALLS: Mapping[str, str] = {
    "crash": _RETURNS,
    "timeout": _RETURNS,
    "exception": _RETURNS,
    "wrong-return": _RETURNS,
    "strides-ignored": ANY_VIEW,
    "misaligned": ANY_VIEW,
    "offset-overflow": ANY_VIEW,
    "input-changed": "Inputs come back unchanged.",
    "result-overwritten": "A result stays as it is, whatever is called afterwards.",
    "out-of-bounds-write": "A kernel writes only inside its own outputs.",
    "out-of-bounds-read": "The result depends on the operands alone.",
    "unwritten-output": "Every output byte is written, padding included.",
    "nondeterministic": "The same call gives the same bits.",
    "wrong-stream": "All of a call's work is ordered on the caller's current stream.",
    "graph-replay": "A call that can be captured in a CUDA graph replays as it runs.",
}

RULES: Mapping[str, str] = {
    **_OF_WIRING,
    **OF_VALUES,
    **_OF_PLACES,
    **OF_CALLS,
    "unexplained": "The result equals the reference's, in the subject's dialect.",
}


@dataclass(frozen=True)
class Cause:
    """An explanation: a slug of the table, one sentence on what the subject does, and the rule that this breaks."""

    slug: str
    summary: str
    rule: str = field(default="", compare=False)


def cause(slug: str, summary: str) -> Cause:
    return Cause(slug, summary, RULES[slug])


UNEXPLAINED = cause("unexplained", "The result differs from the reference, and no known explanation reproduces it.")
