"""Fake quantization: a cast to a block format and back, whose codes and scales show only through the values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from conformance._core.bug import Bug, Steps
from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import Cause
from conformance._core.judgement import Expected
from conformance._core.numbers import BEYOND_FLOAT32, FLOAT32_NORMAL, in_blocks, largest, quietly, widen
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._stages.cast.trial import STOCHASTIC, Choices, Comparison, Trial, over_blocks
from conformance._stages.quantize import stochastic
from conformance._stages.quantize.model import narrow
from conformance._stages.quantize.stage import Quantize
from conformance._stages.rounding import to_output
from conformance._stages.scalings import scaling_of

# How far a few float32 steps may move a quotient or a product, where a scale is no power of two.
_RADIUS = 2.0**-21
# A least amax or least scale cannot be read off the values, so below this they need only stay finite and small.
_UNSEEN_FLOOR = 2.0**-8


@quietly
def round_trip(trial: Trial, choices: Choices, bugs: Sequence[Bug] = ()) -> Comparison:
    """The quantizer's model, with a code or a scale wrong only if the value that it stands for is."""
    best = first = _under(trial, trial.scales, choices, bugs)
    # Where several scales are lawful, the values may not say which one the kernel took.
    for step in (-1, 1) if best.count and trial.kind.scale.mantissa_bits and trial.kind.scale.bits < 32 else ():
        moved = np.clip(first.scales.astype(np.int64) + step, 0, trial.kind.scale.max_code).astype(trial.scales.dtype)
        other = _under(trial, moved, choices, bugs)
        is_right = ~over_blocks(trial.kind, other.wrong.any(axis=-1, keepdims=True))
        parts = ("values", "scales", "wrong", "wrong_scales")
        best = replace(best, **{name: np.where(is_right, getattr(other, name), getattr(best, name)) for name in parts})
    return best


def _under(trial: Trial, guess: Array, choices: Choices, bugs: Sequence[Bug]) -> Comparison:
    """Under the lawful scales that are nearest to a guess."""
    assert trial.floats is not None
    kind, floats = trial.kind, trial.floats
    if kind.scale.bits == 32:
        # The scale's last bits are not seen, so only one that is a power of two makes a tie certain.
        slack = np.where(np.frexp(trial.amax / kind.max)[0] == 0.5, 0, np.nan_to_num(np.abs(trial.given)) * _RADIUS)
        slack = np.where(np.isfinite(trial.given), slack, 0).astype(np.float32)
        trial = replace(trial, bounds=(trial.given - slack, trial.given + slack))
    found = narrow(replace(trial, scales=guess), choices, bugs)
    if found.wrong_scales.any() or guess is not trial.scales:
        found = narrow(_read_under(trial, found.scales, found.zero_points), choices, bugs)
    low, high = _decoded(trial, found, bugs)
    is_right = ((low <= floats) & (floats <= high)) | (np.isnan(low) & np.isnan(floats))
    if scaling_of(kind).has_floors and not (choices.exact or choices.least_amax or choices.least_scale_value):
        is_right |= (trial.amax < _UNSEEN_FLOOR) & (np.abs(floats) <= 2 * _UNSEEN_FLOOR)
    is_right |= np.isfinite(trial.amax) & (trial.amax >= BEYOND_FLOAT32 / 2)
    wrong = ~is_right & ~np.isinf(high - low)
    wrong[:, -1, (trial.length - 1) % kind.width + 1 :] = False
    wrong_scales = (found.scales != trial.scales) & wrong.any(axis=-1, keepdims=True) & _is_far(trial, found.scales)
    return replace(found, wrong=wrong | wrong_scales, wrong_scales=wrong_scales, telling={})


def _is_far(trial: Trial, scales: Array) -> Array:
    """Whether the scale that the values suggest is another, beyond what their own rounding explains."""
    ratio = trial.kind.scale_values(scales) / trial.kind.scale_values(trial.scales)
    return np.asarray(~(np.abs(ratio - 1) <= 2.0**-7))


def _decoded(trial: Trial, found: Comparison, bugs: Sequence[Bug]) -> tuple[Array, Array]:
    """The least and the greatest result that these codes may be returned as."""
    exact, is_plain = trial.right_values(found), not trial.kind.scale.mantissa_bits and trial.factor == 1
    error = 0.0 if is_plain else np.where(np.isfinite(exact), np.abs(exact) * _RADIUS + FLOAT32_NORMAL * 2.0**-22, 0)
    steps, top = Steps(trial.kind, trial.dtype, bugs), largest(trial.dtype)
    low, high = (to_output(steps, exact + sign * error) for sign in (-1, 1))
    # A finite value that overflows the dtype may saturate.
    low, high = np.where(np.isfinite(exact), (np.minimum(low, top), np.maximum(high, -top)), (low, high))
    is_beyond = np.abs(exact) >= BEYOND_FLOAT32
    return np.where(is_beyond, -np.inf, low), np.where(is_beyond, np.inf, high)


def _before_overflow(trial: Trial) -> Array:
    """The returned values, with the input in place of one that rounded up past its dtype."""
    assert trial.floats is not None
    return np.where(np.isinf(trial.floats) & np.isfinite(trial.given), trial.given, trial.floats)


def _read_under(trial: Trial, scales: Array, zero_points: Array | None) -> Trial:
    """With the codes that are nearest to the returned values under these scales."""
    assert trial.floats is not None
    kind = trial.kind
    elements = _before_overflow(trial) / (kind.scale_values(scales) * trial.multiplier)
    elements = elements + (0 if zero_points is None else kind.table[zero_points])
    codes = kind.encode(np.nan_to_num(elements, nan=0.0, posinf=kind.max, neginf=-kind.max))
    if kind.element.nan_code is not None:
        codes = np.where(np.isnan(trial.floats), np.uint8(kind.element.nan_code), codes)
    return replace(trial, scales=scales, zero_points=zero_points, actual=codes)


class FakeQuantize(Quantize):
    model = staticmethod(round_trip)
    stores_scales = False

    def habits(self) -> dict[str, Sequence[Any]]:
        return {}

    @quietly
    def trial(self, signature: Signature, case: Case, result: Tensor | None) -> Trial:
        """Its scales are the least that hold the returned values."""
        trial, kind = super().trial(signature, case, None), self.kind
        floats = trial.given if result is None else in_blocks(widen(result.array), kind.width)
        trial = replace(trial, floats=floats)
        numbers = np.where(np.isnan(floats), 0.0, _before_overflow(trial))
        above, below = (over_blocks(kind, (sign * numbers).max(-1, keepdims=True, initial=0)) for sign in (1, -1))
        span, steps = np.maximum(above, below), kind.max
        if kind.has_zero_point:
            span, steps = above + below, float(np.ptp(kind.table))
        scales = kind.scale_codes(np.minimum(np.abs(span) / steps / trial.multiplier, kind.scale.max))
        zero_points = None
        if kind.has_zero_point:
            zero_points = kind.encode(np.nan_to_num(below / kind.scale_values(scales)) + kind.table.min())
        has_number = ~np.isnan(floats)
        has_number[:, -1, (trial.length - 1) % kind.width + 1 :] = False
        scales = np.where(over_blocks(kind, has_number.any(-1, keepdims=True)), scales, kind.nan_scale)
        return _read_under(trial, scales.astype(kind.scale_code_dtype), zero_points)

    @quietly
    def admitted(self, trial: Trial, outputs: Outputs, choices: Choices) -> tuple[Trial, list[Cause]]:
        if choices.rounding != STOCHASTIC:
            return trial, []
        found = round_trip(trial, choices)
        is_clear = (trial.amax >= _UNSEEN_FLOOR) & ~over_blocks(self.kind, found.wrong.any(axis=-1, keepdims=True))
        # Near the ends of the dtype, a returned value no longer tells which code it came from.
        is_clear &= trial.amax <= largest(trial.dtype) / 2
        is_told = is_clear & (np.abs(trial.given) >= 2 * ml_dtypes.finfo(trial.dtype).smallest_normal)
        coded = _read_under(trial, found.scales, found.zero_points)
        return trial, [*stochastic.bias(replace(coded, given=np.where(is_told, trial.given, 0)))]

    def bugs(self) -> Sequence[Bug]:
        """Packing cannot show."""
        return [bug for bug in super().bugs() if bug.cause.slug != "nibbles-swapped"]

    @quietly
    def expected(self, trial: Trial, comparison: Comparison, choices: Choices) -> list[Expected | None]:
        """Where another order of steps may give other values, only those that were wrong are checked."""
        low, high = (trial.matrix(end) for end in _decoded(trial, comparison, ()))
        is_certain = np.isfinite(trial.amax) & scaling_of(self.kind).is_exact & (not scaling_of(self.kind).has_floors)
        checked = trial.matrix(is_certain | comparison.wrong) & ~np.isinf(high - low)
        return [Expected((low + high) / 2, checked, np.nan_to_num(high - low, posinf=0.0) / 2)]
