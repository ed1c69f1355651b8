"""Every cause that a cast or a swizzle can be given: its slug, and the rule that it breaks."""

from collections.abc import Mapping

from conformance._core.operation import Cause

_NEAREST = "Elements round once, to nearest with ties to even, unless the subject declares another rounding."
_SCALE = "The scale byte is clamp(E - emax + bump, -127, 127) + 127, for a largest magnitude of f·2^E."
_AMAX = "A block's scale comes from the exact largest magnitude of its own elements."
_QUOTIENT = "Elements are the input divided by the scale that is stored."
_PRODUCT = "Dequantizing forms the exact product and rounds it once, to nearest with ties to even."
_TENSOR_SCALE = "An nvfp4 value is element × block scale × tensor scale."
_CODES = "Each code has the value that its element defines."
_EVERYWHERE = "Every value of the result follows the same rule, wherever it lies."
_LAYOUT = "Each byte goes where the layout's formula puts it."

RULES: Mapping[str, str] = {
    # Wiring
    "wrong-count": "A subject returns the tensors that its operation lists, in that order.",
    "outputs-swapped": "A quantizer returns (data, scales).",
    "wrong-dtype": "Codes, scales and swizzled bytes have a one-byte dtype; values have the dtype that was asked for.",
    "wrong-shape": "Results are matrices with blocks along the last axis, and 4-bit data holds two codes a byte.",
    "nibbles-swapped": "The element with the even index is in the low nibble.",
    # Rounding
    "ties-away": _NEAREST,
    "ties-toward-zero": _NEAREST,
    "ties-up": _NEAREST,
    "ties-down": _NEAREST,
    "ties-to-odd": _NEAREST,
    "truncation": _NEAREST,
    "directed-rounding": _NEAREST,
    "carry-lost": "A mantissa that rounds up past its largest value carries into the exponent.",
    "double-rounding": _NEAREST,
    "sticky-bits-lost": "Every bit of the input takes part in rounding.",
    "threshold-misplaced": "The code changes halfway between two neighbouring values.",
    "reciprocal": "The quotient is formed as the subject's nvfp4 order says.",
    "subnormals-flushed": "Subnormal elements are kept.",
    "subnormal-rounding": _NEAREST,
    "input-flushed": "Subnormal inputs are numbers like any other.",
    "saturation-missing": "A value beyond the element's range becomes the largest code of its sign.",
    "clamp-too-low": "Saturation begins at the element's largest value.",
    "wrong-code": "A value gets the code of the nearest element.",
    "spare-bits-set": "The bits of a byte above the code's own are zero.",
    # NaN, Inf and zero
    "nan-lost": "NaN stays NaN. A block that holds one gets the NaN scale.",
    "inf-lost": "Inf stays Inf, saturates, or makes its block NaN. It never comes out small.",
    "zero-block-nan": "An all-zero block has a scale that is not NaN, and zero elements.",
    # Choosing the scale
    "scale-rule": "A declared scale rule holds for every block.",
    "scale-rule-mixed": "One threshold on the largest magnitude decides the scale of every block.",
    "scale-floor-of-ratio": _SCALE,
    "scale-offset": _SCALE,
    "scale-float-log2": _SCALE,
    "scale-wraps": "A scale beyond the range clamps to byte 0 or 254.",
    "scale-clamped": "Every scale byte from 0 to 254 is in use.",
    "scale-rounding": "An nvfp4 block scale is rounded to nearest e4m3 with ties to even, and saturates.",
    "amax-rounded": _AMAX,
    "amax-lane-skipped": _AMAX,
    "amax-without-abs": _AMAX,
    "amax-epsilon": _AMAX,
    "amax-overflows": _AMAX,
    "amax-includes-padding": _AMAX,
    "amax-wrong-block": _AMAX,
    # Applying the scale
    "scale-zero-as-zero": "Scale byte 0 is 2^-127.",
    "scale-zero-misread": "Scale byte 0 is 2^-127.",
    "scale-nan-as-number": "A NaN scale makes its whole block NaN.",
    "scale-byte-misread": "Each scale byte has the value that its element defines: 2^(byte - 127) for e8m0.",
    "scale-approximate": "An e8m0 scale is an exact power of two.",
    "scale-bias": "Scale byte 127 is 1.",
    "scale-misapplied": "A value is its element times its block's scale.",
    "scale-unrounded": _QUOTIENT,
    "narrow-scale": "A scale is applied exactly, whatever the range and precision of the input or output dtype.",
    "narrow-intermediate": "No step is narrower than the input and the result need.",
    "tensor-scale-ignored": _TENSOR_SCALE,
    "tensor-scale-twice": _TENSOR_SCALE,
    "tensor-scale-inverted": _TENSOR_SCALE,
    "tensor-scale-choice": "A returned tensor scale is the tensor's largest magnitude divided by 2688.",
    # Decoding
    "subnormal-misread": "A subnormal has no hidden bit, and the exponent of the least normal value.",
    "nan-as-number": _CODES,
    "inf-as-number": _CODES,
    "wrong-element": _CODES,
    "code-misread": _CODES,
    "output-truncated": _PRODUCT,
    "output-rounding": _PRODUCT,
    "output-overflow": "A value beyond the output dtype becomes Inf, or saturates.",
    "output-flushed": "Subnormal results are kept.",
    # Places
    "sign-lost": "A value keeps its sign.",
    "sign-flipped": "A value keeps its sign.",
    "zeroed": _EVERYWHERE,
    "tail-dropped": "A last, partial tile is computed like the others.",
    "lanes-permuted": "Elements keep their order within a block.",
    "blocks-misplaced": "Each value of the result comes from the same place in the input.",
    "scales-misplaced": "Scale (r, b) belongs to block b of row r.",
    "scale-layout": "Scales are plain rows, unless the subject declares a scale_layout.",
    "dialect-differs": "A dialect holds for the whole subject, and a declared one is enforced.",
    # Layouts
    "padding-nonzero": "Padding is zero.",
    "not-swizzled": _LAYOUT,
    "wrong-layout": _LAYOUT,
    "tile-order": _LAYOUT,
    "index-bits-permuted": _LAYOUT,
    "word-bits": "The Hopper value layouts also rearrange the bits of each 32-bit word.",
    "batch-padding": "Each matrix of a batch is padded on its own.",
    "bytes-changed": "A layout moves bytes and changes none.",
}


def cause(slug: str, summary: str) -> Cause:
    return Cause(slug, summary, RULES[slug])
