"""The model of encode and quantize.

Its steps, in order: input, amax, those of the scaling, scale, divisor, quotient, codes, placed, stored.
"""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.numbers import BEYOND_FLOAT32, commonest, quietly, values_of
from conformance._stages.cast.trial import CastSteps, Choices, Comparison, Trial
from conformance._stages.scalings import scaling_of


@quietly
def narrow(trial: Trial, choices: Choices, bugs: Sequence[Bug] = ()) -> Comparison:
    steps = CastSteps(trial, choices, bugs)
    trial = steps.trial
    x = steps.step("input", trial.given)
    scales, ends = trial.scales, [x]
    if steps.kind.format:
        steps.step("amax", _amax(steps, x))
        scales = steps.step("scale", _scales(steps))
        divisor = steps.step("divisor", steps.kind.scale_table[scales])
        ends = scaling_of(steps.kind).divide(steps, x, divisor)
    codes = steps.nearest("element_step", [_codes(steps, quotient) for quotient in ends], trial.actual)
    if steps.kind.format:
        codes, scales = _lawful_blocks(steps, codes, scales)
    scales = steps.step("stored", scales)
    return steps.comparison(codes, scales, codes != trial.actual)


def encoded(steps: CastSteps, quotient: Array, rounding: str | None = None) -> Array:
    """The reference's codes in the run's choices. NaN gives 0 where it has no code."""
    element, choices = steps.kind.element, steps.choices
    if element.nan_code is None:
        quotient = np.where(np.isnan(quotient), 0, quotient)
    if element.is_integer and choices.symmetric:
        quotient = np.maximum(quotient, -element.max)
    codes = mxref.encode(quotient, element, rounding=rounding or choices.rounding, saturate=choices.saturate)
    if choices.subnormals_up:
        codes[(quotient > element.least) & (quotient < 2 * element.least)] = 1
    if choices.keeps_inf:
        infinite = np.isinf(quotient)
        codes[infinite] = mxref.encode(quotient[infinite], element, saturate=False)
    return codes


def _codes(steps: CastSteps, quotient: Array) -> Array:
    codes = steps.step("codes", encoded(steps, steps.step("quotient", quotient)))
    return _lawful_codes(steps, steps.step("placed", codes))


def keeps_nan(trial: Trial) -> Array:
    """The blocks that hold NaN and keep each one in its element, under a scale that is a number."""
    was_nan, is_nan = np.isnan(trial.given), np.isnan(values_of(trial.kind.element))[trial.actual]
    is_kept = was_nan.any(axis=-1, keepdims=True) & (is_nan | ~was_nan).all(axis=-1, keepdims=True)
    return np.asarray(is_kept & ~np.isnan(trial.kind.scale_table[trial.scales]))


def _may_keep_nan(steps: CastSteps) -> bool:
    return steps.kind.element.nan_code is not None and not steps.choices.exact


def _amax(steps: CastSteps, x: Array) -> Array:
    """A block that keeps its NaN in an element takes its scale from the other values."""
    amax: Array = np.abs(x).max(axis=-1, keepdims=True)
    if _may_keep_nan(steps) and np.isnan(amax).any():
        others = np.abs(x).max(axis=-1, keepdims=True, where=~np.isnan(x), initial=0)
        return np.where(keeps_nan(steps.trial), others, amax)
    return amax


def _scales(steps: CastSteps) -> Array:
    kind, choices, amax, actual = steps.kind, steps.choices, steps["amax"], steps.trial.scales
    scaling = scaling_of(kind)
    scales, empty = scaling.choose(steps, amax)
    actual_is_nan = np.isnan(kind.scale_table[actual])
    scales = np.where(np.isfinite(amax), scales, np.where(actual_is_nan, actual, np.uint8(kind.nan_scale)))
    if choices.inf_blocks == "saturate":
        scales = np.where(np.isinf(amax), np.clip(actual, scaling.least_inf_scale, kind.scale.max_code), scales)
    if choices.zero_block_scale is not None:
        is_zero = (amax == 0) | (empty & (actual == choices.zero_block_scale))
        return np.where(is_zero, np.uint8(choices.zero_block_scale), scales)

    chosen = np.where(actual_is_nan, np.uint8(scaling.zero_block_scale), actual)
    if choices.seen_zero_block_scale is not None and (amax == 0).any():
        only_looks_empty = (amax == 0) & steps.trial.given.any(axis=-1, keepdims=True)
        chosen = np.where(only_looks_empty, np.uint8(choices.seen_zero_block_scale), chosen)
    return np.where(empty, chosen, scales)


def _lawful_codes(steps: CastSteps, codes: Array) -> Array:
    """Take the actual code wherever it differs only in a way that the subject is free to."""
    kind, choices, actual = steps.kind, steps.choices, steps.trial.actual
    table = values_of(kind.element)
    if choices.signed_zero is False and kind.sign_bit:
        codes = np.where(codes == kind.sign_bit, np.uint8(0), codes)
    free = np.zeros(codes.shape, bool)
    if choices.signed_zero is None and kind.sign_bit:
        free |= ((codes | actual) | kind.sign_bit) == kind.sign_bit
    if kind.element.nan_code is not None:
        is_nan = np.isnan(table)
        free |= is_nan[codes] & is_nan[actual]
    if not kind.element.has_zero and not choices.exact:
        free |= steps.trial.given <= 0
    return np.where(free, actual, codes)


def _lawful_blocks(steps: CastSteps, codes: Array, scales: Array) -> tuple[Array, Array]:
    """The same for what depends on the scale."""
    kind, trial = steps.kind, steps.trial
    table, scale = values_of(kind.element) * kind.unit, kind.scale_table[scales]
    # Under a finite scale only a bug makes NaN. It may then become any one code, with either sign.
    if (made_nan := np.isnan(steps["quotient"]) & ~np.isnan(scale)).any():
        magnitudes = trial.actual & ~np.uint8(kind.sign_bit)
        codes = np.where(made_nan & (magnitudes == commonest(magnitudes[made_nan])), trial.actual, codes)
    if steps.choices.exact:
        return np.where(np.isnan(scale), np.uint8(0), codes), scales
    codes = np.where(np.isnan(scale) | (scale == 0) | (trial.factor == 0), trial.actual, codes)
    if (scale * kind.max >= BEYOND_FLOAT32).any():
        beyond = (np.abs(table[codes] * scale) >= BEYOND_FLOAT32).any(axis=-1, keepdims=True) & np.isfinite(
            steps["amax"]
        )
        codes, scales = np.where(beyond, trial.actual, codes), np.where(beyond, trial.scales, scales)
    if np.isinf(steps["amax"]).any():
        returned = table[trial.actual] * scale * np.sign(steps["input"])
        still_large = np.isinf(steps["input"]) & ~(returned < BEYOND_FLOAT32)
        codes = np.where(still_large, trial.actual, codes)
    for free in (_all_nan(steps), scaling_of(kind).unbounded(steps)):
        if free is not None:
            codes, scales = np.where(free, trial.actual, codes), np.where(free, trial.scales, scales)
    return codes, scales


def _all_nan(steps: CastSteps) -> Array | None:
    """The blocks with a NaN or an Inf whose elements are all NaN. They decode as they would under the NaN scale."""
    trial = steps.trial
    if not _may_keep_nan(steps) or np.isfinite(trial.given).all():
        return None
    is_nan = np.isnan(values_of(trial.kind.element))[trial.actual]
    if short := trial.length % trial.kind.width:
        is_nan[:, -1, short:] = True
    return np.asarray(is_nan.all(axis=-1, keepdims=True) & ~np.isfinite(trial.given).all(axis=-1, keepdims=True))
