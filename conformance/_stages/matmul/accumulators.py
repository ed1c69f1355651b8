"""What the accumulator models of `mxref` mean for a judge."""

from typing import Any

import numpy as np

import mxref
from conformance._core.kind import Kind

# Its bound contains those of IEEE float32 and of every 16-bit and tf32 tensor core.
_DEFAULT = mxref.get_accumulator("ampere_16bit,terms=4")
# Two unscaled FP8 operands exist to be given to an FP8 tensor core, of which this is the weakest.
_DEFAULT_FP8 = mxref.get_accumulator("ada_fp8")


def default_envelope(a: Kind, b: Kind, dtype: np.dtype[Any] | None) -> mxref.Accumulator:
    if dtype == np.int32:
        return mxref.ACCUMULATORS["exact"]
    return _DEFAULT_FP8 if {a.name, b.name} <= {"e4m3", "e5m2"} else _DEFAULT


def exact_bits(model: mxref.Accumulator) -> int:
    """Sums of integers stay exact in `model` while their magnitudes add up to less than 2 to this power."""
    if model.terms is None:
        return 24 if model.promote or model.split else 53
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
    return f"{words}, promoted to float32 every {model.promote} terms" if model.promote else f"{words}, no promotion"
