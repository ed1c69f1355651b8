"""Ways for a quantizer to go wrong in storing a scale and in dividing by it, however it is chosen."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from conformance._core.bug import Bug, across_blocks, bending, fitted
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import commonest
from conformance._core.text import number_text
from conformance._stages.cast.trial import CastSteps, Comparison, Trial, loosely
from conformance._stages.scalings import scaling_of
from conformance._stages.scalings.base import dividing_by

SEARCHED_TOO_FAR = replace(
    bending(
        "scale-rule",
        "Some scales lie outside a third to four times the largest magnitude over the largest element.",
        scale=lambda scales, steps: np.where(np.isfinite(steps["amax"]), steps.trial.scales, scales),
    ),
    loose=True,
)


def observed(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    if comparison.wrong_scales.any():
        yield from _stored_bytes(trial, comparison)
    yield from _fixed(trial.kind)
    yield from _misread_bytes(trial, comparison)


@cache
def _fixed(kind: Kind) -> tuple[Bug, ...]:
    return (*scaling_of(kind).dividing_bugs(), *_uses(kind))


def _uses(kind: Kind) -> Iterator[Bug]:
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

    def neighbours(divisor: Array, steps: CastSteps, by: int, axis: int) -> Array:
        moved = np.roll(kind.per_block(divisor[..., 0]), -by, axis)
        return kind.per_run(moved, *divisor.shape[:2])[..., None]

    for (by, side), (axis, noun) in itertools.product(((-1, "previous"), (1, "next")), enumerate(("row", "block"))):
        summary = f"The stored scales are right, but a block's elements are divided by the scale of the {side} {noun}."
        yield across_blocks(bending("scales-misplaced", summary, divisor=partial(neighbours, by=by, axis=axis)))

    summary = "Elements are divided by the scale as it was before rounding, not by the one that is stored."
    yield bending("scale-unrounded", summary, divisor=lambda _, steps: scaling_of(kind).unrounded(steps))

    def is_empty(trial: Trial) -> Array:
        """Or too small for any scale but zero."""
        is_tiny = trial.amax < kind.max * kind.scale.least * trial.multiplier
        return np.asarray((trial.amax == 0) | (is_tiny & (kind.scale_values(trial.scales) == 0)))

    def not_zeros(trial: Trial) -> Array:
        return np.asarray(trial.returned().any(axis=-1, keepdims=True))

    summary = "An all-zero block comes out as NaN or as other numbers, as 0/0 would make it."
    yield loosely("zero-block-nan", summary, is_empty, not_zeros, "scale", "codes")


def _misread_bytes(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    kind, wrong = trial.kind, comparison.wrong & ~comparison.wrong_scales
    bytes_ = np.unique(comparison.scales[wrong.any(axis=-1)])
    for byte in bytes_.tolist() if len(bytes_) <= 3 and not kind.has_wide_scales else ():
        value = kind.scale_table[byte]
        for misread in (2 * value, value / 2, 4 * value, value / 4, 1.0, 0.0, np.inf):
            summary = (
                f"Under scale byte {byte} the elements are divided by {number_text(misread)}, not {number_text(value)}."
            )
            yield fitted(bending(scaling_of(kind).misread_slug(byte), summary, divisor=dividing_by(byte, misread)))


def _stored_bytes(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    kind, wrong = trial.kind, comparison.wrong_scales[..., 0]
    actual, right = trial.scales[wrong][:, 0], comparison.scales[wrong][:, 0]
    for side, limit, clamp in (
        ("below", commonest(actual[actual > right]), np.maximum),
        ("above", commonest(actual[actual < right]), np.minimum),
    ):
        if limit is not None and limit <= kind.scale.max_code:
            summary = f"The scale never goes {side} {_scale_text(kind, limit)}."
            bend = partial(_clamped, clamp=clamp, limit=limit)
            yield fitted(bending("scale-clamped", summary, scale=bend))
            yield fitted(
                bending("scale-clamped", f"{summary[:-1]}, though the elements assume that it does.", stored=bend)
            )

    shift = commonest(actual.astype(np.int64) - right) or 0
    if not kind.has_wide_scales and (abs(shift) <= 16 or abs(shift) - kind.scale.bias in (0, 1)):
        summary = f"The elements are right, but the stored scale byte is off by {shift:+}."
        yield fitted(bending("scale-bias", summary, stored=partial(_shifted, by=shift)))


def _scale_text(kind: Kind, code: int) -> str:
    return f"{float(kind.scale_values(code)):.6g}" if kind.has_wide_scales else f"byte {code}"


def _clamped(scales: Array, steps: CastSteps, clamp: Callable[..., Array], limit: int) -> Array:
    return np.where(np.isfinite(steps["amax"]) & (steps["amax"] > 0), clamp(scales, scales.dtype.type(limit)), scales)


def _shifted(scales: Array, steps: CastSteps, by: int) -> Array:
    moved, actual = scales.astype(np.int64) + by, steps.trial.scales
    # At the ends of the range the byte may clamp or wrap, and NaN and empty blocks may be set apart.
    top = steps.kind.scale.max_code
    is_end = (np.minimum(moved, scales) <= 0) | (np.maximum(moved, scales) >= top) | (steps["amax"] == 0)
    plausible = (actual == scales) | (actual == np.clip(moved, 0, top)) | (actual == np.clip(moved, 0, top + 1))
    return np.where(is_end & plausible, actual, moved & 0xFF).astype(np.uint8)
