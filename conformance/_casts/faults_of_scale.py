"""Ways for a quantizer to go wrong in choosing a block's scale."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

import mxref
from conformance._casts import faults_of_amax, faults_of_division, nvfp4
from conformance._casts.dialects import best_threshold, bumps_of, named_thresholds, rule_text
from conformance._casts.kinds import FLOAT32_NORMAL, Kind, flushed, through, values_of
from conformance._casts.model import (
    Dialect,
    Fault,
    Run,
    Trial,
    Verdict,
    bending,
    commonest,
    fitted,
    stored_in,
)
from conformance._casts.narrowing import significands
from conformance._core.case import Array
from conformance._core.text import number_text

# A float32 logarithm of a number near 2^±127 cannot tell significands this close apart.
_LOG2_BLUR = 2.0**-15


def candidates(trial: Trial, verdict: Verdict, dialect: Dialect, declared: bool) -> Iterator[Fault]:
    kind = trial.kind
    if not kind.format:
        return
    if verdict.wrong_scales.any():
        if kind.is_mx:
            yield from _rules(trial, dialect, declared)
        yield from _fixed_choices(kind)
        yield from faults_of_amax.candidates(trial, verdict)
        yield from _fitted_choices(trial, verdict)
    yield from faults_of_division.candidates(trial, verdict)


@cache
def _fixed_choices(kind: Kind) -> tuple[Fault, ...]:
    return tuple(_exponents(kind) if kind.is_mx else _e4m3_scales(kind))


def _by_threshold(exponent: Array, run: Run, threshold: float, offset: int = 0) -> Array:
    f, floor = significands(run.kind, run["amax"])
    return np.asarray(floor + (f >= threshold) + offset)


def _either_neighbour(exponent: Array, run: Run, within: float) -> Array:
    """The subject's own scale, where that is one step off and the largest magnitude is `within` a threshold."""
    f, floor = significands(run.kind, run["amax"])
    threshold, actual = run.dialect.threshold, run.trial.scales.astype(np.int64)
    if within >= 1:
        return np.where((actual == floor) | ((actual == floor + 1) & (f > 1)), actual, exponent)
    distance = np.minimum(np.abs(f - threshold), np.abs(2 * f - threshold))
    distance = np.minimum(distance, np.abs(f / 2 - threshold))
    return np.where((distance < within) & (np.abs(actual - exponent) == 1), actual, exponent)


def _rules(trial: Trial, dialect: Dialect, declared: bool) -> Iterator[Fault]:
    kind = trial.kind
    slug, source = ("scale-rule", "it declares") if declared else ("scale-rule-mixed", "other blocks follow")
    usual = rule_text(kind, dialect.threshold)
    f, bumps = bumps_of([trial])
    offset = commonest(bumps[f == f.min()]) if f.size else None
    thresholds = list(named_thresholds(kind))
    for threshold in thresholds:
        summary = f"Scales follow the rule {rule_text(kind, threshold)}, and {source} {usual}."
        fault = bending(slug, summary, exponent=partial(_by_threshold, threshold=threshold))
        yield replace(fault, answer={"threshold": threshold})
    for step, side in ((1, "above"), (-1, "below")):
        bend = partial(_by_threshold, threshold=dialect.threshold, offset=step)
        yield bending("scale-offset", f"The scale is 1 {side} the byte that {usual} gives.", exponent=bend)
    if offset is not None:
        own = best_threshold(f, bumps > offset)[1]
        for threshold in (dialect.threshold, *thresholds, own) if offset else (own,):
            bend, rule = partial(_by_threshold, threshold=threshold, offset=offset), rule_text(kind, threshold)
            if offset:
                hint = " That is emax left out." * (offset == kind.emax) + " That is emax taken twice." * (
                    offset == -kind.emax
                )
                summary = (
                    f"The scale is {abs(offset)} {'above' if offset > 0 else 'below'} the byte that {rule} gives.{hint}"
                )
                yield replace(bending("scale-offset", summary, exponent=bend), fitted=threshold not in thresholds)
            else:
                yield fitted(bending(slug, f"The scale doubles from a {rule}, and {source} {usual}.", exponent=bend))
    summary = "The scale is one step off beside its threshold, as when an exponent comes from a float32 logarithm."
    yield replace(
        bending("scale-float-log2", summary, exponent=partial(_either_neighbour, within=_LOG2_BLUR)), loose=True
    )
    summary = f"Some blocks take the scale that {usual} gives and others its neighbour, by no one threshold."
    yield replace(bending(slug, summary, exponent=partial(_either_neighbour, within=1)), loose=True)


def _exponents(kind: Kind) -> Iterator[Fault]:
    def by_log2(exponent: Array, run: Run, over: float, whole: Callable[[Array], Array], less: int) -> Array:
        ratio = run["amax"] / np.float32(over)
        logarithm = whole(np.log2(ratio.astype(np.float64)).astype(np.float32))
        return np.where(np.isfinite(logarithm), logarithm - less + kind.scale.bias, exponent).astype(np.int64)

    top = number_text(kind.max)
    for formula, bend in (
        ("floor(log2(amax))", partial(by_log2, over=1, whole=np.floor, less=kind.emax)),
        ("ceil(log2(amax))", partial(by_log2, over=1, whole=np.ceil, less=kind.emax)),
        (f"ceil(log2(amax / {top}))", partial(by_log2, over=kind.max, whole=np.ceil, less=0)),
        (f"floor(log2(amax / 2^{kind.emax}))", partial(by_log2, over=2.0**kind.emax, whole=np.floor, less=0)),
    ):
        summary = f"The exponent is {formula} in float32, whose rounding puts the scale one step off near a threshold."
        yield bending("scale-float-log2", summary, exponent=bend)
    summary = f"The scale is floor(log2(amax / {top})), which is one too small for most blocks, so that they saturate."
    for ratio in (
        partial(_by_threshold, threshold=kind.max / 2.0**kind.emax, offset=-1),
        partial(by_log2, over=kind.max, whole=np.floor, less=0),
    ):
        yield bending("scale-floor-of-ratio", summary, exponent=ratio)

    def by_bits(exponent: Array, run: Run) -> Array:
        ratio = run["amax"] / np.float32(kind.max)
        return np.where((ratio > 0) & (ratio < FLOAT32_NORMAL), 1, exponent)

    summary = f"The scale never goes below byte 1: amax / {top} is rounded up on its float32 bits, even when subnormal."
    yield bending("scale-clamped", summary, exponent=by_bits)

    def outside(run: Run) -> Array:
        return np.asarray(((run["exponent"] < 0) | (run["exponent"] > 254)) & np.isfinite(run["amax"]))

    def wrapped(scales: Array, run: Run) -> Array:
        return np.where(outside(run), run["exponent"] & 0xFF, scales).astype(np.uint8)

    summary = "A scale beyond the range wraps round modulo 256, where it should clamp."
    yield bending("scale-wraps", summary, scale=wrapped)
    # What the elements become under a scale that is not stored is beside the point.
    yield bending(
        "scale-wraps", summary, scale=wrapped, codes=lambda c, run: np.where(outside(run), run.trial.actual, c)
    )


def _e4m3_scales(kind: Kind) -> Iterator[Fault]:
    def rounding(wanted: Array, run: Run, mode: str) -> Array:
        return values_of(kind.scale)[mxref.encode(wanted, kind.scale, rounding=mode)]

    for mode, words in (
        ("toward_zero", "are truncated to e4m3"),
        ("away", "are rounded up to e4m3"),
        ("nearest_away", "round to e4m3 with ties away from zero"),
        ("nearest_toward_zero", "round to e4m3 with ties toward zero"),
    ):
        yield bending("scale-rounding", f"Block scales {words}.", wanted=partial(rounding, mode=mode))
    summary = "A block scale past 448 becomes NaN: there is no clamp before the cast to e4m3."
    yield bending("scale-rounding", summary, wanted=lambda wanted, _: np.where(wanted > 464, np.nan, wanted))
    yield bending(
        "scale-rounding", "Subnormal block scales become zero.", wanted=lambda wanted, _: flushed(wanted, 2.0**-6)
    )
    for dtype in ("bfloat16", "float16"):
        summary = f"A block scale is rounded to {dtype} and then to e4m3."
        yield bending("scale-rounding", summary, wanted=stored_in(dtype))
        summary = f"A block's largest magnitude over 6 is rounded to {dtype} before the tensor scale is applied."
        yield bending("narrow-intermediate", summary, wanted=partial(_narrow_sixth, dtype=dtype))
    summary = "The tensor scale is left out of the block scales."
    yield bending("tensor-scale-ignored", summary, wanted=lambda _, run: run["amax"] / np.float32(6))
    summary = "The tensor scale is applied twice in the block scales."
    yield bending("tensor-scale-twice", summary, wanted=lambda wanted, run: wanted / nvfp4.factors(run.trial).g)


def _narrow_sixth(wanted: Array, run: Run, dtype: str) -> Array:
    return np.asarray(through(run["amax"] / np.float32(6), dtype) * nvfp4.factors(run.trial).G)


def _fitted_choices(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    kind, wrong = trial.kind, verdict.wrong_scales[..., 0]
    actual, right = trial.scales[wrong][:, 0], verdict.scales[wrong][:, 0]
    for side, limit, clamp in (
        ("below", commonest(actual[actual > right]), np.maximum),
        ("above", commonest(actual[actual < right]), np.minimum),
    ):
        if limit is not None and limit <= kind.scale.max_code:
            summary = f"The scale never goes {side} byte {limit}."
            bend = partial(_clamped, clamp=clamp, limit=limit)
            yield fitted(bending("scale-clamped", summary, scale=bend))
            yield fitted(
                bending("scale-clamped", f"{summary[:-1]}, though the elements assume that it does.", stored=bend)
            )

    if kind.is_nvfp4:
        reached = np.abs(trial.given[wrong]).max(axis=-1) / (values_of(kind.scale)[actual] * trial.multiplier)
        top = np.float32(np.round(np.median(np.nan_to_num(reached))))
        if 0 < top < 1e4 and top != kind.max:
            summary = f"A block scale takes the largest magnitude to {number_text(float(top))}, not to 6."
            for step in (lambda a, g: a / (top * g), lambda a, g: a / top / g):
                bend = partial(lambda _, run, step: step(run["amax"], nvfp4.factors(run.trial).g), step=step)
                yield fitted(bending("scale-offset", summary, wanted=bend))

    shift = commonest(actual.astype(np.int64) - right) or 0
    if abs(shift) <= 16 or (kind.is_mx and abs(shift) in (127, 128)):
        summary = f"The elements are right, but the stored scale byte is off by {shift:+}."
        yield fitted(bending("scale-bias", summary, stored=partial(_shifted, by=shift)))


def _clamped(scales: Array, run: Run, clamp: Callable[..., Array], limit: int) -> Array:
    return np.where(np.isfinite(run["amax"]) & (run["amax"] > 0), clamp(scales, np.uint8(limit)), scales)


def _shifted(scales: Array, run: Run, by: int) -> Array:
    moved, actual = scales.astype(np.int64) + by, run.trial.scales
    # At the ends of the range the byte may clamp or wrap, and NaN and empty blocks may be set apart.
    top = run.kind.scale.max_code
    is_end = (np.minimum(moved, scales) <= 0) | (np.maximum(moved, scales) >= top) | (run["amax"] == 0)
    plausible = (actual == scales) | (actual == np.clip(moved, 0, top)) | (actual == np.clip(moved, 0, top + 1))
    return np.where(is_end & plausible, actual, moved & 0xFF).astype(np.uint8)
