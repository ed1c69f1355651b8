"""Ways for a quantizer to go wrong with a scale that is a float."""

from collections.abc import Callable, Iterator
from functools import partial

import ml_dtypes
import numpy as np

from conformance._core.bug import Bend, Bug, bending, fitted, stored_in
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS, power_above, rounded, through
from conformance._stages.cast.trial import CastSteps, Comparison, Trial
from conformance._stages.scalings import floors

_NARROW = ("bfloat16", "float16")
EPSILONS = (1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12, 1e-20, 1e-30, 2.0**-9, 2.0**-23, 2.0**-126)


def _stored_as(change: Callable[[Array], Array]) -> Bend:
    """The elements were divided by the right scale, and another is stored."""

    def bend(scales: Array, steps: CastSteps) -> Array:
        kind, values = steps.kind, steps.kind.scale_values(scales)
        is_free = (steps["amax"] == 0) | ~np.isfinite(values)
        return np.where(is_free, scales, kind.scale_codes(change(values)))

    return bend


def _likeliest(scales: Array, steps: CastSteps) -> Array:
    """A stored power of two may lie within the bound, and yet not be what the elements were divided by."""
    return np.where((steps["amax"] > 0) & np.isfinite(steps["amax"]), steps.kind.scale_codes(steps["wanted"]), scales)


def of_storing(kind: Kind) -> Iterator[Bug]:
    scale = kind.scale

    def cut(values: Array, bits: int, to_integer: Callable[[Array], Array] = np.trunc) -> Array:
        return rounded(values, bits, scale.emin, to_integer)

    down, nearest = partial(cut, bits=0), partial(cut, bits=0, to_integer=np.rint)
    for words, power in (("cut down", down), ("rounded", nearest), ("rounded", lambda s: np.exp2(np.rint(np.log2(s))))):
        summary = f"The scale loses its mantissa: it is {words} to a power of two, so the largest values saturate."
        yield bending("scale-mantissa-lost", summary, wanted=partial(lambda s, _, power: power(s), power=power))
    for power in (down, nearest):
        summary = "The stored scale has lost its mantissa, which the elements were still divided by."
        yield bending("scale-mantissa-lost", summary, scale=_likeliest, stored=_stored_as(power))
    summary = "The scale is rounded up to a power of two after the elements were divided by it."
    yield bending("scale-unrounded", summary, stored=_stored_as(power_above))
    summary = "The stored scale is the inverse of the right one: it has to multiply the elements."
    yield bending("scale-misapplied", summary, stored=_stored_as(lambda s: 1 / s))
    for dtype in _NARROW:
        bits = ml_dtypes.finfo(FLOATS[dtype]).nmant
        if dtype != scale.name:
            yield bending("narrow-scale", f"The scale passes through {dtype}.", wanted=stored_in(dtype))
            summary = f"The scale is rounded to {dtype} after the elements were divided by it."
            yield bending("scale-unrounded", summary, stored=_stored_as(partial(through, dtype=dtype)))
        if bits <= scale.mantissa_bits:
            truncated = partial(lambda s, _, bits: cut(s, bits), bits=bits)
            yield bending("scale-rounding", f"The scale is truncated to {dtype}.", wanted=truncated)
    if kind.has_wide_scales:
        sign = kind.scale_code_dtype.type(1 << scale.bits - 1)
        summary = "Some scales are negative, and the elements follow them."
        summary += ' For integers, scale_rule="any" declares that.' if kind.has_signed_scales else ""
        yield bending("scale-rule", summary, scale=lambda codes, steps: codes | steps.trial.scales & sign)
    summary, least = "Subnormal scales become zero.", kind.power_scales(scale.emin)
    yield bending(
        "scale-rounding", summary, scale=lambda codes, steps: codes * ((codes >= least) | (steps["amax"] == 0))
    )
    for epsilon in EPSILONS:
        summary = f"The scale has {epsilon:g} added to it."
        yield fitted(bending("amax-epsilon", summary, wanted=partial(lambda s, _, by: s + by, by=epsilon)))


def of_factors(trial: Trial, comparison: Comparison, top: float) -> Iterator[Bug]:
    """Scales that are a constant factor off, which the elements may follow or not."""
    wrong = comparison.wrong_scales
    ratios = trial.kind.scale_values(trial.scales[wrong]) / trial.kind.scale_values(comparison.scales[wrong])
    ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
    if not ratios.size:
        return
    seen = top / np.median(ratios)
    for other in {float(f"{seen:.{digits}g}") for digits in (2, 3, 5)} - {top}:
        summary = f"A scale takes the largest magnitude to {other:g}, not to {top:g}."
        # The factor may have hidden a lawful guard from the inference.
        for guard in ({}, *floors.guesses([trial], other)):
            yield fitted(Bug(cause("scale-offset", summary), choices={"scale_to": other, **guard}))
        summary = f"The stored scale is {top / other:.6g} times the one that the elements were divided by."
        yield fitted(bending("scale-bias", summary, stored=_stored_as(partial(np.multiply, top / other))))


def of_dividing() -> Iterator[Bug]:
    for dtype in _NARROW:
        yield bending("narrow-scale", f"The elements are divided by the scale in {dtype}.", divisor=stored_in(dtype))
        inverse = partial(lambda d, _, dtype: 1 / through(1 / d, dtype), dtype=dtype)
        yield bending("narrow-scale", f"The scale's reciprocal passes through {dtype}.", divisor=inverse)
    for epsilon in EPSILONS:
        summary = f"The elements are divided by the scale plus {epsilon:g}."
        yield fitted(bending("amax-epsilon", summary, divisor=partial(lambda s, _, by: s + by, by=epsilon)))
