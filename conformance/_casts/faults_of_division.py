"""Ways for a quantizer to go wrong in dividing by the scale that it chose."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from conformance._casts import nvfp4
from conformance._casts.kinds import FLOAT32_NORMAL, Kind, flushed, through, values_of
from conformance._casts.model import (
    Bend,
    Fault,
    Run,
    Trial,
    Verdict,
    bending,
    fitted,
    loosely,
    stored_in,
)
from conformance._core.case import Array
from conformance._core.text import number_text


def candidates(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    yield from _fixed_uses(trial.kind)
    yield from _misread_bytes(trial, verdict)


@cache
def _fixed_uses(kind: Kind) -> tuple[Fault, ...]:
    return (*(_mx_uses(kind) if kind.is_mx else _nvfp4_uses()), *_common_uses(kind))


def _common_uses(kind: Kind) -> Iterator[Fault]:
    for power in dict.fromkeys((1, -1, 2, -2, kind.emax, -kind.emax, 6, -6)):
        summary = f"Elements are divided by {number_text(2.0**power)} times the scale that is stored."
        yield bending("scale-misapplied", summary, divisor=partial(lambda d, _, by: d * by, by=2.0**power))
    if kind.element.is_integer:
        summary = "Elements are multiplied by 127/128, as in an int8 scheme whose top code means 2."
        yield bending("scale-misapplied", summary, divisor=lambda d, _: d * 128 / 127)
    yield bending("scale-misapplied", "Elements are not divided by their scale.", divisor=lambda d, _: d * 0 + 1)
    yield bending(
        "scale-misapplied", "Elements are multiplied by their scale, not divided.", divisor=lambda d, _: 1 / d
    )
    unrounded = "wanted" if kind.is_nvfp4 else "amax"
    summary = "Elements are divided by the scale as it was before rounding, not by the one that is stored."
    yield bending(
        "scale-unrounded", summary, divisor=lambda _, run: run[unrounded] / np.float64(1 if kind.is_nvfp4 else kind.max)
    )

    def is_empty(trial: Trial) -> Array:
        return np.asarray(~trial.given.any(axis=-1, keepdims=True))

    def not_zeros(trial: Trial) -> Array:
        values = values_of(kind.element)[trial.actual] * values_of(kind.scale)[trial.scales]
        return np.asarray(values.any(axis=-1, keepdims=True))

    summary = "An all-zero block comes out as NaN or as other numbers, as 0/0 would make it."
    yield loosely("zero-block-nan", summary, is_empty, not_zeros, "scale", "codes")


def _mx_uses(kind: Kind) -> Iterator[Fault]:
    yield bending("scale-zero-as-zero", "Under scale byte 0 the elements are divided by zero.", divisor=_reading(0, 0))
    yield bending("scale-zero-as-zero", "Under scale byte 0 the elements all become zero.", divisor=_reading(0, np.inf))
    summary = "Under scale byte 0 the elements are divided by 2^-126, so they come out half as large."
    yield bending("scale-zero-misread", summary, divisor=_reading(0, FLOAT32_NORMAL))
    summary = "Under scale byte 254 the elements become zero: its reciprocal, 2^-127, is flushed."
    yield bending("scale-byte-misread", summary, divisor=lambda d, _: 1 / flushed(1 / d, FLOAT32_NORMAL))
    for dtype in ("float16", "bfloat16"):
        yield bending("narrow-scale", f"The scale passes through {dtype}.", divisor=stored_in(dtype))
        inverse = partial(lambda d, _, dtype: 1 / through(1 / d, dtype), dtype=dtype)
        yield bending("narrow-scale", f"The scale's reciprocal passes through {dtype}.", divisor=inverse)


def _nvfp4_uses() -> Iterator[Fault]:
    def dividing(step: Callable[[Array, Array, nvfp4.Factors], Array]) -> Bend:
        def bend(quotient: Array, run: Run) -> Array:
            x, s = run["input"], run["divisor"].astype(np.float32)
            return np.where((x == 0) | (s == 0), quotient, step(x, s, nvfp4.factors(run.trial)))

        return bend

    one = np.float32(1)
    summary = "Elements are multiplied by a rounded reciprocal of the scale, which moves values across ties."
    for step in (
        lambda x, s, f: x * (one / (s * f.g)),
        lambda x, s, f: x * (one / (s / f.G)),
        lambda x, s, f: x * (one / s) * f.G,
    ):
        yield bending("reciprocal", summary, quotient=dividing(step))
    for dtype in ("bfloat16", "float16"):
        narrow = partial(lambda x, s, f, dtype: x / through(s * f.g, dtype), dtype=dtype)
        yield bending("narrow-scale", f"Block scale × tensor scale passes through {dtype}.", quotient=dividing(narrow))
        narrow = partial(lambda x, s, f, dtype: x * through(one / (s * f.g), dtype), dtype=dtype)
        yield bending("narrow-scale", f"The reciprocal of the scale passes through {dtype}.", quotient=dividing(narrow))
    summary = "The tensor scale is in the block scales but is left out when the elements are divided."
    yield bending("tensor-scale-ignored", summary, quotient=dividing(lambda x, s, f: x / s))
    summary = "The tensor scale is applied twice when the elements are divided."
    yield bending("tensor-scale-twice", summary, quotient=lambda q, run: q / nvfp4.factors(run.trial).g)
    summary = "Elements are multiplied by the tensor scale where they should be divided by it."
    yield bending("tensor-scale-inverted", summary, quotient=dividing(lambda x, s, f: x * f.g / s))


def _misread_bytes(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    kind, wrong = trial.kind, verdict.wrong & ~verdict.wrong_scales
    bytes_ = np.unique(verdict.scales[wrong.any(axis=-1)])
    for byte in bytes_.tolist() if len(bytes_) <= 3 else ():
        value = values_of(kind.scale)[byte]
        for misread in (2 * value, value / 2, 4 * value, value / 4, 1.0, 0.0, np.inf):
            slug = "scale-zero-misread" if kind.is_mx and byte == 0 else "scale-byte-misread"
            summary = (
                f"Under scale byte {byte} the elements are divided by {number_text(misread)}, not {number_text(value)}."
            )
            yield fitted(bending(slug, summary, divisor=_reading(byte, misread)))


def _reading(byte: int, value: float) -> Bend:
    return lambda divisor, run: np.where(run["scale"] == byte, value, divisor)
