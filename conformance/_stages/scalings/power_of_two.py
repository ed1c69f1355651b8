"""Scales that are powers of two, as in the MX formats."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from conformance._core.bug import Bug, bending, fitted, stored_in
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import FLOAT32_NORMAL, FLOATS, commonest, flushed, largest, through
from conformance._core.parameter import Parameter
from conformance._core.text import number_text
from conformance._stages.cast.trial import (
    ANY,
    Answer,
    CastSteps,
    Choices,
    Comparison,
    Questions,
    Trial,
    loosely,
    question,
)
from conformance._stages.scalings.base import Scaling, byte_as, dividing_by, if_adjacent, zero_times_inf
from conformance._stages.scalings.thresholds import best_threshold, bumps_of, named_thresholds, rule_text, significands

# A float32 logarithm of a number near 2^±127 cannot tell significands this close apart.
_LOG2_BLUR = 2.0**-15
_ZERO_AS_ZERO = bending("scale-zero-as-zero", "Scale byte 0 is read as zero, not 2^-127.", factor=byte_as(0, 0.0))


class PowerOfTwo(Scaling):
    @property
    def least_inf_scale(self) -> int:
        return self.kind.scale.max_code - self.kind.emax

    @property
    def has_floors(self) -> bool:
        return self.kind.block_shape != (1, 32)

    def choose(self, steps: CastSteps, amax: Array) -> tuple[Array, Array]:
        significand, exponent = significands(self.kind, amax)
        exponent = steps.step("exponent", exponent + (significand >= steps.choices.threshold))
        least = self.kind.scale_codes(floor) if (floor := steps.choices.least_scale_value) else 0
        return np.clip(exponent, least, self.kind.scale.max_code).astype(np.uint8), amax == 0

    def reference_keywords(self, choices: Choices, multiplier: float) -> dict[str, Any]:
        return {"scale_rule": choices.threshold}

    def questions(self, narrows: bool) -> Questions:
        return question("threshold", named_thresholds(self.kind)) if narrows else {}

    def declared_choices(self, options: Mapping[str, Any], parameter: Parameter, narrows: bool) -> Answer:
        assert self.kind.format is not None
        if options.get("scale_rule") == ANY:
            return {"threshold": 2.0}
        return {"threshold": self.kind.format.threshold(options["scale_rule"])} if "scale_rule" in options else {}

    def described(self, choices: Choices, narrows: bool) -> dict[str, str]:
        return {"scale_rule": rule_text(self.kind, choices.threshold)} if narrows else {}

    def ordinary_scales(self, rng: np.random.Generator, count: int) -> Array:
        return np.ldexp(1.0, rng.integers(max(-4, self.kind.emax - 10), 13, (count, 1)) - self.kind.emax)

    @cached_property
    def thresholds(self) -> Array:
        named = {float(np.float32(threshold)) for threshold in named_thresholds(self.kind)}
        return np.array([self.pin * point for point in sorted((named - {2.0}) | {1.5, 1.75, 1.875, 2**0.5})])

    def fitted_causes(self, narrows: bool) -> Iterable[str]:
        return *super().fitted_causes(narrows), *(("scale-rule", "scale-rule-mixed") if narrows else ())

    def choosing_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterable[Bug]:
        if choices.scale_rule == ANY:
            return ()
        return *_rules(trial, choices, "threshold" in declared), *self.fixed_choosing_bugs

    @cached_property
    def fixed_choosing_bugs(self) -> list[Bug]:
        return [*_exponents(self.kind), *_dtype_ends(self.kind)]

    def dividing_bugs(self) -> Iterator[Bug]:
        yield bending(
            "scale-zero-as-zero", "Under scale byte 0 the elements are divided by zero.", divisor=dividing_by(0, 0)
        )
        yield bending(
            "scale-zero-as-zero", "Under scale byte 0 the elements all become zero.", divisor=dividing_by(0, np.inf)
        )
        summary = "Under scale byte 0 the elements are divided by 2^-126, so they come out half as large."
        yield bending("scale-zero-misread", summary, divisor=dividing_by(0, FLOAT32_NORMAL))
        summary = "Under scale byte 254 the elements become zero: its reciprocal, 2^-127, is flushed."
        yield bending("scale-byte-misread", summary, divisor=lambda d, _: 1 / flushed(1 / d, FLOAT32_NORMAL))
        for dtype in ("float16", "bfloat16"):
            yield bending("narrow-scale", f"The scale passes through {dtype}.", divisor=stored_in(dtype))
            inverse = partial(lambda d, _, dtype: 1 / through(1 / d, dtype), dtype=dtype)
            yield bending("narrow-scale", f"The scale's reciprocal passes through {dtype}.", divisor=inverse)

    def reading_bugs(self) -> Iterator[Bug]:
        yield _ZERO_AS_ZERO
        summary = "Scale byte 0 is read as 2^-126, not 2^-127."
        yield bending("scale-zero-misread", summary, factor=byte_as(0, FLOAT32_NORMAL))
        for value, words in ((np.inf, "Inf"), (2.0**128, "2^128"), (2.0**127, "2^127"), (0.0, "zero"), (1.0, "1")):
            summary = f"Scale byte 0xFF is read as {words}, not NaN."
            yield bending("scale-nan-as-number", summary, factor=byte_as(255, value))
        summary = "Scale byte 254 is read as Inf, as when its reciprocal, 2^-127, is flushed."
        yield bending("scale-byte-misread", summary, factor=byte_as(254, np.inf))
        summary = "Scale bytes are read as signed, so those from 128 wrap round."
        yield bending(
            "scale-byte-misread", summary, factor=lambda _, steps: 2.0 ** (steps["byte"].view(np.int8) - 127.0)
        )

    def multiplying_bugs(self) -> Iterator[Bug]:
        yield replace(_ZERO_AS_ZERO, bends={**_ZERO_AS_ZERO.bends, "result": zero_times_inf})
        summary = "Results are a few float32 steps off, as when the scale comes from an approximate pow or exp2."
        yield replace(bending("scale-approximate", summary, result=if_adjacent), loose=True)

    def misread_slug(self, byte: int) -> str:
        return "scale-byte-misread" if byte else "scale-zero-misread"


def _by_threshold(exponent: Array, steps: CastSteps, threshold: float, offset: int = 0) -> Array:
    f, floor = significands(steps.kind, steps["amax"])
    return np.asarray(floor + (f >= threshold) + offset)


def _either_neighbour(exponent: Array, steps: CastSteps, within: float) -> Array:
    """The subject's own scale, where that is one step off and the largest magnitude is `within` a threshold."""
    f, floor = significands(steps.kind, steps["amax"])
    threshold, actual = steps.choices.threshold, steps.trial.scales.astype(np.int64)
    if within >= 1:
        return np.where((actual == floor) | ((actual == floor + 1) & (f > 1)), actual, exponent)
    distance = np.minimum(np.abs(f - threshold), np.abs(2 * f - threshold))
    distance = np.minimum(distance, np.abs(f / 2 - threshold))
    return np.where((distance < within) & (np.abs(actual - exponent) == 1), actual, exponent)


def _rules(trial: Trial, choices: Choices, declared: bool) -> Iterator[Bug]:
    kind = trial.kind
    slug, source = ("scale-rule", "it declares") if declared else ("scale-rule-mixed", "other blocks follow")
    usual = rule_text(kind, choices.threshold)
    f, bumps = bumps_of([trial])
    offset = commonest(bumps[f == f.min()]) if f.size else None
    thresholds = list(named_thresholds(kind))
    for threshold in thresholds:
        summary = f"Scales follow the rule {rule_text(kind, threshold)}, and {source} {usual}."
        bug = bending(slug, summary, exponent=partial(_by_threshold, threshold=threshold))
        yield replace(bug, answer={"threshold": threshold})
    for step, side in ((1, "above"), (-1, "below")):
        bend = partial(_by_threshold, threshold=choices.threshold, offset=step)
        yield bending("scale-offset", f"The scale is 1 {side} the byte that {usual} gives.", exponent=bend)
    if offset is not None:
        own = best_threshold(f, bumps > offset)[1]
        for threshold in (choices.threshold, *thresholds, own) if offset else (own,):
            bend, rule = partial(_by_threshold, threshold=threshold, offset=offset), rule_text(kind, threshold)
            if offset:
                hint = {-kind.emax: " That is emax taken twice.", kind.emax: " That is emax left out."}.get(offset, "")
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


def _exponents(kind: Kind) -> Iterator[Bug]:
    def by_log2(
        exponent: Array,
        steps: CastSteps,
        over: float,
        whole: Callable[[Array], Array],
        less: int,
        dtypes: tuple[str, str] = ("float32", "float32"),
    ) -> Array:
        """`dtypes` are those of the ratio and of its logarithm."""
        ratio = through(steps["amax"] / np.float32(over), dtypes[0])
        logarithm = whole(through(np.log2(ratio.astype(np.float64)).astype(np.float32), dtypes[1]))
        return np.where(np.isfinite(logarithm), logarithm - less + kind.scale.bias, exponent).astype(np.int64)

    top, harm = number_text(kind.max), "whose rounding puts the scale one step off near a threshold"
    for formula, bend in (
        ("floor(log2(amax))", partial(by_log2, over=1, whole=np.floor, less=kind.emax)),
        ("ceil(log2(amax))", partial(by_log2, over=1, whole=np.ceil, less=kind.emax)),
        (f"ceil(log2(amax / {top}))", partial(by_log2, over=kind.max, whole=np.ceil, less=0)),
        (f"floor(log2(amax / 2^{kind.emax}))", partial(by_log2, over=2.0**kind.emax, whole=np.floor, less=0)),
    ):
        for dtype in FLOATS:
            summary = f"The exponent is {formula} in {dtype}, {harm}."
            for of_ratio in dict.fromkeys((dtype, "float32")):
                yield bending("scale-float-log2", summary, exponent=partial(bend, dtypes=(of_ratio, dtype)))
    summary = f"The scale is floor(log2(amax / {top})), which is one too small for most blocks, so that they saturate."
    for ratio in (
        partial(_by_threshold, threshold=kind.max / 2.0**kind.emax, offset=-1),
        partial(by_log2, over=kind.max, whole=np.floor, less=0),
    ):
        yield bending("scale-floor-of-ratio", summary, exponent=ratio)

    def by_bits(exponent: Array, steps: CastSteps) -> Array:
        ratio = steps["amax"] / np.float32(kind.max)
        return np.where((ratio > 0) & (ratio < FLOAT32_NORMAL), 1, exponent)

    summary = f"The scale never goes below byte 1: amax / {top} is rounded up on its float32 bits, even when subnormal."
    yield bending("scale-clamped", summary, exponent=by_bits)

    def flushing(exponent: Array, steps: CastSteps, over: float) -> Array:
        return np.where(steps["amax"] / np.float32(over) < FLOAT32_NORMAL, np.minimum(exponent, 0), exponent)

    for over in dict.fromkeys((kind.max, 2.0**kind.emax)):
        summary = f"amax / {number_text(over)} is flushed to zero where it is subnormal, so the scale is byte 0, not 1."
        yield bending("scale-flushed", summary, exponent=partial(flushing, over=over))

    def outside(steps: CastSteps) -> Array:
        return np.asarray(((steps["exponent"] < 0) | (steps["exponent"] > 254)) & np.isfinite(steps["amax"]))

    def wrapped(scales: Array, steps: CastSteps) -> Array:
        return np.where(outside(steps), steps["exponent"] & 0xFF, scales).astype(np.uint8)

    summary = "A scale beyond the range wraps round modulo 256, where it should clamp."
    yield bending("scale-wraps", summary, scale=wrapped)
    # What the elements become under a scale that is not stored is beside the point.
    yield bending(
        "scale-wraps", summary, scale=wrapped, codes=lambda c, steps: np.where(outside(steps), steps.trial.actual, c)
    )


def _dtype_ends(kind: Kind) -> Iterator[Bug]:
    def in_top_binade(trial: Trial) -> Array:
        return np.asarray(np.isfinite(trial.amax) & (trial.amax > largest(trial.dtype) * 0.75))

    def is_far_off(trial: Trial) -> Array:
        return np.asarray(np.abs(trial.scales - significands(kind, trial.amax)[1] - 0.5) > 1)

    summary = (
        "A block near the top of the input dtype gets a scale that is far off, as when its rounded amax overflows."
    )
    yield loosely("amax-overflows", summary, in_top_binade, is_far_off, "scale", "codes")

    def is_subnormal(trial: Trial) -> Array:
        return np.asarray((trial.amax > 0) & (trial.amax < 2.0**-14) & (trial.dtype == np.float16))

    def is_not_floor(trial: Trial) -> Array:
        return np.asarray(trial.scales != significands(kind, trial.amax)[1])

    summary = "A block whose largest magnitude is a float16 subnormal gets the wrong scale."
    yield loosely("subnormal-misread", summary, is_subnormal, is_not_floor, "scale", "codes")
