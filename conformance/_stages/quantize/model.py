"""The model of encode and quantize.

Its steps, in order: input, measured, extremes, amax, those of the scaling, scale, zero_point, divisor, quotient, codes,
placed, stored. Rounding is monotonic, so where a step is known only within bounds, the model follows both ends and
takes the subject's result if that lies between them. The elements are then judged under the scale that it stored.
"""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.numbers import BEYOND_FLOAT32, commonest, quietly, through, values_of, widen
from conformance._stages.cast.trial import (
    ANY,
    STOCHASTIC,
    CastSteps,
    Choices,
    Comparison,
    Trial,
    between,
    extremes_of,
    over_blocks,
)
from conformance._stages.scalings import scaling_of

# How many codes apart two orders of steps can put a float32 scale.
SCALE_SLACK = 32
# How far a searched scale may lie from the one that takes the largest magnitude to the largest element.
SEARCH_RANGE = (1 / 3, 4)


@quietly
def narrow(trial: Trial, choices: Choices, bugs: Sequence[Bug] = ()) -> Comparison:
    """Could this result have come from the trial's inputs, or from any within its `bounds`?"""
    steps = CastSteps(trial, choices, bugs)
    trial, kind, scaling = steps.trial, steps.kind, scaling_of(steps.kind)
    ends = [steps.step("input", x) for x in trial.bounds or (trial.given,)]
    scales, zero_points = trial.scales, None
    if kind.scaled:
        extremes = _extremes(steps, ends)
        scales = steps.step("scale", between([_scales(steps, values) for values in extremes], trial.scales))
        zero_points = _zero_points(steps, scales, extremes)
        divisor = steps.step("divisor", kind.scale_values(scales))
        ends = [quotient for x in ends for quotient in scaling.divide(steps, x, divisor)]
    roundings = ("down", "up") if steps.choices.rounding == STOCHASTIC else (None,)
    codes = _nearest_codes(steps, [_codes(steps, quotient, rounding) for quotient in ends for rounding in roundings])
    if kind.scaled:
        codes, scales = _lawful_blocks(steps, codes, scales), _stored(steps, scales)
    if (free := _unbounded(steps)) is not None:
        codes, scales = np.where(free, trial.actual, codes), np.where(free[..., :1], trial.scales, scales)
        if zero_points is not None and trial.zero_points is not None:
            zero_points = np.where(free, trial.zero_points, zero_points)
    return steps.comparison(codes, scales, codes != trial.actual, zero_points)


def encoded(steps: CastSteps, quotient: Array, rounding: str | None = None) -> Array:
    """The reference's codes in the run's choices. NaN gives 0 where it has no code."""
    element, choices = steps.kind.element, steps.choices
    rounding = rounding or ("nearest_even" if choices.rounding == STOCHASTIC else choices.rounding)
    if element.nan_code is None:
        quotient = np.where(np.isnan(quotient), 0, quotient)
    if steps.kind.has_zero_point:
        is_after = choices.zero_point_added == "after"
        quotient = (_whole(quotient, rounding) if is_after else quotient) + steps["zero_point"]
    elif element.is_integer and choices.symmetric:
        quotient = np.maximum(quotient, -element.max)
    codes = mxref.encode(quotient, element, rounding=rounding, saturate=choices.saturate)
    if choices.subnormals_up:
        codes[(quotient > element.least) & (quotient < 2 * element.least)] = 1
    if choices.keeps_inf:
        infinite = np.isinf(quotient)
        codes[infinite] = mxref.encode(quotient[infinite], element, saturate=False)
    return codes


def _whole(values: Array, rounding: str) -> Array:
    """Rounded to integers. Taking out an even number keeps the sign and the parity, and what is left fits int8."""
    if rounding == "nearest_even":
        return np.asarray(np.rint(values))
    even = 2 * np.trunc(np.nan_to_num(values) / 2)
    return np.asarray(even + mxref.encode(values - even, "int8", rounding=rounding).view(np.int8))


def _codes(steps: CastSteps, quotient: Array, rounding: str | None) -> Array:
    codes = steps.step("codes", encoded(steps, steps.step("quotient", quotient), rounding))
    return _lawful_codes(steps, steps.step("placed", codes))


def _nearest_codes(steps: CastSteps, ends: Sequence[Array]) -> Array:
    trial, element = steps.trial, steps.kind.element
    if trial.bounds or steps.choices.rounding == STOCHASTIC:
        # A byte that is no code lies between none.
        table = np.where(np.arange(256) >> element.bits, np.nan, values_of(element))
        return between(ends, trial.actual, table)
    if len(ends) == 1:
        return ends[0]
    steps.telling["element_step"] = ends[0] != ends[1]
    return np.where(ends[1] == trial.actual, trial.actual, ends[0])


def _may_keep_nan(steps: CastSteps) -> bool:
    return steps.kind.element.nan_code is not None and not steps.choices.exact


def _extremes(steps: CastSteps, inputs: Sequence[Array]) -> Sequence[Array]:
    trial = steps.trial
    if not steps.bends("input", "measured"):
        return trial.extremes
    if trial.picked:
        return [steps.unconfined().step("input", values) for values in trial.extremes]
    return extremes_of(trial.kind, [steps.step("measured", x) for x in inputs])


def _amax(steps: CastSteps, values: Array) -> Array:
    """A block that keeps its NaN in an element takes its scale from the other values."""
    measure = scaling_of(steps.kind).measure
    amax = measure(steps.step("extremes", values))
    if _may_keep_nan(steps) and np.isnan(amax).any():
        amax = np.where(steps.trial.keeps_nan, measure(np.where(np.isnan(values), 0, values)), amax)
    return steps.step("amax", amax)


def _chosen(steps: CastSteps, amax: Array) -> tuple[Array, Array]:
    choose, actual = scaling_of(steps.kind).choose, steps.trial.scales
    least = np.array(steps.choices.least_amax, np.float32)
    if not (amax < 2 * least).any():
        return choose(steps, amax)
    # The guard may come before the input is widened, and so be rounded to its dtype.
    guarded = (np.where(amax > 0, np.maximum(amax, guard), amax) for guard in (through(least, steps.dtype), least))
    (rough, _), (scales, empty) = (choose(steps, steps.keep("amax", each)) for each in guarded)
    return np.where(rough == actual, actual, scales), empty


def _scales(steps: CastSteps, values: Array) -> Array:
    kind, choices, actual = steps.kind, steps.choices, steps.trial.scales
    scaling, code = scaling_of(kind), kind.scale_code_dtype.type
    scales, empty = _chosen(steps, _amax(steps, values))
    amax = steps["amax"]
    if choices.scale_rule == ANY:
        least, most = (
            widen(amax) * factor / (scaling.top(choices) * steps.trial.multiplier) for factor in SEARCH_RANGE
        )
        size = np.abs(kind.scale_values(actual)) if kind.has_signed_scales else kind.scale_values(actual)
        is_near = (least <= size) & ((size <= most) | (most > kind.scale.max))
        scales = np.where(is_near | (size == kind.scale_values(kind.scale_codes(least))), actual, scales)
    is_number = np.isfinite(kind.scale_values(actual))
    scales = np.where(np.isfinite(amax), scales, np.where(is_number, code(kind.nan_scale), actual))
    if choices.inf_blocks == "saturate":
        scales = np.where(np.isinf(amax), np.clip(actual, scaling.least_inf_scale, kind.scale.max_code), scales)
    if choices.zero_block_scale is not None:
        is_zero = (amax == 0) | (empty & (actual == choices.zero_block_scale))
        return np.where(is_zero, code(choices.zero_block_scale), scales)

    chosen = np.where(is_number, actual, code(scaling.zero_block_scale))
    if choices.seen_zero_block_scale is not None and (amax == 0).any():
        only_looks_empty = (amax == 0) & (steps.trial.amax != 0)
        chosen = np.where(only_looks_empty, code(choices.seen_zero_block_scale), chosen)
    return np.where(empty, chosen, scales)


def _zero_points(steps: CastSteps, scales: Array, extremes: Sequence[Array]) -> Array | None:
    kind, actual = steps.kind, steps.trial.zero_points
    if actual is None:
        return None
    lawful = steps.keep("lawful_zero_point", scaling_of(kind).zero_points(steps, scales, extremes))
    stored = mxref.encode(steps.step("stored_zero_point", steps.step("zero_point", lawful)), kind.element)
    scale = kind.scale_values(scales)
    return np.where((scale == 0) | ~np.isfinite(scale), actual, stored)


def _stored(steps: CastSteps, scales: Array) -> Array:
    stored, actual = steps.step("stored", scales), steps.trial.scales
    if steps.bends("stored") and steps.kind.scale.bits == 32:
        # The subject's own rounding of a scale is lost once that is changed or moved.
        return np.where(np.abs(stored.astype(np.int64) - actual) <= SCALE_SLACK, actual, stored)
    return stored


def _lawful_codes(steps: CastSteps, codes: Array) -> Array:
    """Take the actual code wherever it differs only in a way that the subject is free to."""
    kind, choices, actual = steps.kind, steps.choices, steps.trial.actual
    table = values_of(kind.element)
    if choices.signed_zero is False and kind.has_negative_zero:
        codes = np.where(codes == kind.sign_bit, np.uint8(0), codes)
    free = np.zeros(codes.shape, bool)
    if choices.signed_zero is None and kind.has_negative_zero:
        free |= ((codes | actual) | kind.sign_bit) == kind.sign_bit
    if kind.element.nan_code is not None:
        is_nan = np.isnan(table)
        free |= is_nan[codes] & is_nan[actual]
    if not kind.element.has_zero and not choices.exact:
        free |= steps.trial.given <= 0
    return np.where(free, actual, codes)


def _lawful_blocks(steps: CastSteps, codes: Array, scales: Array) -> Array:
    """The same for what depends on the scale."""
    kind, trial = steps.kind, steps.trial
    table, scale = values_of(kind.element) * kind.unit, kind.scale_values(scales)
    # Under a finite scale only a bug makes NaN. It may then become any one code, with either sign.
    if (made_nan := np.isnan(steps["quotient"]) & np.isfinite(scale)).any():
        magnitudes = trial.actual & ~np.uint8(kind.sign_bit)
        codes = np.where(made_nan & (magnitudes == commonest(magnitudes[made_nan])), trial.actual, codes)
    if steps.choices.exact:
        return np.where(np.isnan(scale), np.uint8(0), codes)
    codes = np.where(np.isfinite(scale), codes, trial.actual)
    if (is_zero := (scale == 0) | (trial.factor == 0)).any():
        codes = np.where(is_zero & np.isfinite(table)[trial.actual] & ~np.isnan(steps["input"]), trial.actual, codes)
    if np.isinf(steps["amax"]).any():
        still_large = np.isinf(steps["input"]) & ~(trial.returned() * np.sign(steps["input"]) < BEYOND_FLOAT32)
        codes = np.where(still_large, trial.actual, codes)
    return codes


def _unbounded(steps: CastSteps) -> Array | None:
    """The blocks, or the bare elements, for which any result is lawful."""
    kind, trial = steps.kind, steps.trial
    free: list[Array | None] = []
    if trial.bounds:
        low, high = trial.bounds
        is_open = (low < high) & (np.isinf(low) | np.isinf(high))
        free.append(over_blocks(kind, is_open.any(axis=-1, keepdims=True)) if kind.scaled else is_open)
    if kind.scaled and not steps.choices.exact:
        free += [_beyond_float32(steps), _all_nan(steps), scaling_of(kind).unbounded(steps)]
    elif kind.has_zero_point:
        # The range is longer than float32 holds.
        free.append(np.isinf(steps["amax"]) & np.isfinite(trial.amax))
    masks = [mask for mask in free if mask is not None]
    return np.logical_or.reduce(masks) if masks else None


def _beyond_float32(steps: CastSteps) -> Array | None:
    kind = steps.kind
    scale = kind.scale_values(steps["scale"]) * kind.unit
    if not (scale * kind.element.max >= BEYOND_FLOAT32).any():
        return None
    # The block's own largest magnitude, where a bug may have given it another's.
    amax = np.fmax.reduce(np.abs(steps["extremes"]), axis=-1, keepdims=True)
    largest = values_of(kind.element)[encoded(steps, amax / scale)] * scale
    return np.asarray((largest >= BEYOND_FLOAT32) & np.isfinite(amax) & np.isfinite(scale))


def _all_nan(steps: CastSteps) -> Array | None:
    """The blocks with a NaN or an Inf whose elements are all NaN. They decode as they would under the NaN scale."""
    trial = steps.trial
    if not _may_keep_nan(steps) or np.isfinite(trial.block_values).all():
        return None
    is_nan = np.isnan(values_of(trial.kind.element))[trial.actual]
    if short := trial.length % trial.kind.width:
        is_nan[:, -1, short:] = True
    return np.asarray(is_nan.all(axis=-1, keepdims=True) & ~np.isfinite(trial.amax))
