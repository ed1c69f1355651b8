"""What the accumulator models of `mxref` mean for a judge."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

import mxref
from conformance._core.kind import Kind

# Its bound contains those of IEEE float32 and of every 16-bit and tf32 tensor core.
_DEFAULT = mxref.get_accumulator("ampere_16bit,terms=4")
# Two FP8 operands without MX's short blocks exist to be given to an FP8 tensor core, of which this is the weakest.
_DEFAULT_FP8 = mxref.get_accumulator("ada_fp8")
_MX_BLOCK = 32
_PLACES = {
    "operands": "the scales multiply the elements",
    "last": "the finished sum p becomes {}",
    "fma": "each block's sum p joins the total as {}, in a fused multiply-add",
    "add": "each block's sum p joins the total as {}",
}
_ORDERS = {"product": "p·(sa·sb)", "a_first": "(p·sa)·sb", "b_first": "(p·sb)·sa"}


def default_envelope(a: Kind, b: Kind, dtype: np.dtype[Any] | None) -> mxref.Accumulator:
    if dtype == np.int32:
        return mxref.ACCUMULATORS["exact"]
    if not all(kind.element.bits == 8 and not kind.element.is_integer for kind in (a, b)):
        return _DEFAULT
    scaled = [kind for kind in (a, b) if kind.scaled]
    if not all(kind.has_wide_scales or kind.block_shape[1] > _MX_BLOCK for kind in scaled):
        return _DEFAULT
    return replace(_DEFAULT_FP8, scales="add") if scaled else _DEFAULT_FP8


def scales_sums(kind: Kind, model: mxref.Accumulator) -> bool:
    """Whether the model multiplies sums by this kind's scales, and not its elements."""
    return kind.format is not None and model.scales_enter(kind.format) != "operands"


def chain_length(a: Kind, b: Kind) -> int:
    """How many terms follow one another under the same two scales."""
    return math.gcd(*(kind.block for kind in (a, b) if kind.block > 1)) or mxref.WHOLE


def of_scaled_sums(a: Kind, b: Kind, model: mxref.Accumulator) -> mxref.Accumulator:
    """What adds up scaled terms. A short accumulator that sees only bare elements leaves that to float32."""
    is_short = exact_bits(model) < exact_bits(_DEFAULT)
    return _DEFAULT if is_short and {scales_sums(kind, model) for kind in (a, b) if kind.scaled} == {True} else model


def exact_bits(model: mxref.Accumulator) -> int:
    """Sums of integers stay exact in `model` while their magnitudes add up to less than 2 to this power."""
    if model.terms is None:
        return 53 if model.is_exact else 24
    return 1 + min(model.sum_bits, model.alignment_bits or model.sum_bits)


def is_weaker(model: mxref.Accumulator, envelope: mxref.Accumulator) -> bool:
    def kept(accumulator: mxref.Accumulator) -> int:
        return min(accumulator.alignment_bits or 24, 24)

    return model.terms is not None and (exact_bits(model) < exact_bits(envelope) or kept(model) < kept(envelope))


def in_words(model: mxref.Accumulator) -> str:
    if model.terms is None:
        words = "sums are exact, or formed in float64"
    else:
        rounding = "toward zero" if model.rounding == "toward_zero" else "to nearest"
        kept = f"{model.alignment_bits} fraction bits kept of each" if model.alignment_bits else "not truncated"
        count = "1 term" if model.terms == 1 else f"{model.terms} terms"
        words = f"{count} per step, {kept}, the sum rounded {rounding} to {model.sum_bits} fraction bits"
    words += f", promoted to float32 every {model.promote} terms" if model.promote else ", no promotion"
    if model.operands:
        words += f"; operands are rounded to {model.operands} first"
    if model.scales:
        words += f"; {_PLACES[model.scales].format(_ORDERS[model.scale_order])}"
    return words
