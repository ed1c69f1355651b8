"""Every cause that a GEMM can be given: its slug, and the rule that it breaks."""

from collections.abc import Mapping

from conformance._core.operation import Cause

_RESULT = "A GEMM returns one tensor of shape (M, N): float32, bfloat16 or float16, or int32 for integer operands."
_EVERY_TERM = "Each output is the sum of all K products, each taken once."
_EVERY_OUTPUT = "Every output follows the same rule, wherever it lies."
_TENSOR_SCALE = "An nvfp4 value is element × block scale × tensor scale."
_CODES = "Each code has the value that its element defines."
_ONCE = "The sum is rounded to the output once, to nearest with ties to even."
_GROUP = (
    "Rows offsets[g] to offsets[g + 1] use the elements and scales of weight g, whether or not other groups are empty."
)

_OF_PLACES = {
    # Wiring
    "wrong-count": _RESULT,
    "wrong-dtype": _RESULT,
    "wrong-shape": _RESULT,
    "output-transposed": _RESULT,
    "nibbles-swapped": "The element with the even index is in the low nibble.",
    # Indexing
    "lanes-permuted": "Elements keep their order within a block.",
    "k-tail-dropped": _EVERY_TERM,
    "terms-dropped": _EVERY_TERM,
    "terms-miscounted": _EVERY_TERM,
    "zeroed": _EVERY_OUTPUT,
    "sign-flipped": _EVERY_OUTPUT,
    "outputs-misplaced": "Output (i, j) is row i of a times row j of b.",
    "rows-interfere": "An output depends on one row of a and one row of b, and on nothing else.",
    "empty-group-shifts": _GROUP,
    "group-boundary": _GROUP,
    "group-weight-wrong": _GROUP,
    "group-scales-shared": _GROUP,
    # Scales
    "scales-misplaced": "Scale (r, b) belongs to block b of row r.",
    "scale-layout": "Scales are plain rows, unless the subject declares a layout for them.",
    "scales-ignored": "A value is its element times its block's scale.",
    "scale-bias": "Scale byte 127 is 1.",
    "tensor-scale-shared": "Each group's weight has a tensor scale of its own.",
}
OF_VALUES = {
    # Scales
    "scale-zero-as-zero": "Scale byte 0 is 2^-127.",
    "scale-byte-misread": "Each scale byte has the value that its element defines: 2^(byte - 127) for e8m0.",
    "scale-clamped": "Every scale byte from 0 to 254 is in use.",
    "scale-nan-as-number": "A NaN scale makes its whole block NaN.",
    "tensor-scale-ignored": _TENSOR_SCALE,
    "tensor-scale-twice": _TENSOR_SCALE,
    "tensor-scale-inverted": _TENSOR_SCALE,
    # Elements
    "subnormal-misread": _CODES,
    "wrong-element": _CODES,
    "code-misread": _CODES,
    "nan-as-number": _CODES,
    "inf-as-number": _CODES,
    "nan-lost": "A NaN operand makes every output NaN that it takes part in.",
    "subnormals-flushed": "Subnormal elements, values and results are numbers like any other.",
    # Precision
    "narrow-intermediate": "Operands are multiplied exactly, or after dequantizing them to bfloat16.",
    "narrow-sum": "The accumulator is as good as the declared one: by default, float32 or a 16-bit tensor core.",
    "accumulator-differs": "Where the accumulator is known, the result has all of its model's bits.",
    "output-truncated": _ONCE,
    "output-rounding": _ONCE,
}

RULES: Mapping[str, str] = {**_OF_PLACES, **OF_VALUES}

# What `allow=` takes.
DECLARABLE = (
    "subnormals-flushed", "scale-zero-as-zero", "scale-nan-as-number", "nan-as-number", "inf-as-number", "nan-lost",
    "narrow-intermediate", "narrow-sum", "output-truncated", "output-rounding",
)  # fmt: skip


def cause(slug: str, summary: str) -> Cause:
    way_out = f' To accept this as a convention, declare allow=["{slug}"].' * (slug in DECLARABLE)
    return Cause(slug, summary, RULES[slug] + way_out)
