"""Scales that are misplaced by an index formula that is on no list."""

from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np

from conformance._core.bug import Bug, bending
from conformance._core.case import Array
from conformance._core.numbers import largest, least_normal
from conformance._core.parameter import Parameter
from conformance._stages.cast.trial import Answer, CastSteps, Comparison, Trial
from conformance._stages.scalings import scaling_of

# A fault in a scale's value moves it by a few amounts, and another block's scale differs by any.
_LEAST_DIFFERENCES = 5
_LEAST_SHARED = 0.75
_LEAST_VALUES = 16


def observed(parameter: Parameter, trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    """Only where the scales in use look like the right ones in another order."""
    if not trial.kind.scaled or trial.is_sample:
        return
    layout = parameter.layouts[1]
    slug, how = ("scale-layout", f"the {layout.name} layout") if layout else ("scales-misplaced", "plain rows")
    summary = f"The scales are {'written to' if trial.narrows else 'read from'} other places than {how} would have."
    if trial.kind.has_wide_scales or trial.kind.has_zero_point:
        if not trial.narrows and _has_other_scales(trial, comparison):
            yield replace(bending(slug, summary, factor=_any_of_its_own, result=_unclear), local=False, loose=True)
        return
    used = trial.scales if trial.narrows else _scales_read(trial)[0]
    differences = np.unique(used.astype(np.int64) - comparison.scales)
    codes = np.union1d(used, comparison.scales)
    places = (np.searchsorted(codes, scales.ravel()) for scales in (used, comparison.scales))
    # Code 0 is also what padding holds.
    of_used, of_right = (np.bincount(at, minlength=len(codes))[codes > 0] for at in places)
    shared = np.minimum(of_used, of_right) if trial.narrows else of_used[of_right > 0]
    if len(differences) < _LEAST_DIFFERENCES or shared.sum() <= _LEAST_SHARED * of_used.sum():
        return
    if not trial.narrows:
        yield replace(bending(slug, summary, scale_bytes=_read, result=_unreadable), local=False, loose=True)
        return
    # Such scales do not tell which rule chose them. The elements do.
    rules: list[Answer] = [{}, *scaling_of(trial.kind).questions(narrows=True).get("threshold", ())]
    for choices in rules:
        bug = bending(slug, summary, placed=_under_open_scales, stored=lambda _, steps: steps.trial.scales)
        yield replace(bug, choices=choices, local=False, loose=True)


def _under_open_scales(codes: Array, steps: CastSteps) -> Array:
    """Where either of two scales is lawful, nothing tells any more which of them the elements are under."""
    is_open = steps.telling.get("scale_step", False) | steps.telling.get("least_scale", False)
    return np.where(is_open, steps.trial.actual, codes)


def _factors_shown(trial: Trial) -> tuple[Array, Array]:
    """The scale that each value of a result shows, or NaN if it shows none, and the nearest that the tensor has."""
    kind, sizes = trial.kind, np.abs(trial.actual)
    elements = kind.table[trial.given] - (0 if trial.zero_points is None else kind.table[trial.zero_points])
    is_clear = (sizes >= least_normal(trial.dtype)) & (sizes < largest(trial.dtype))
    shown = np.where(is_clear, trial.actual / (elements * trial.multiplier), np.nan)
    own = kind.scale_values(np.unique(trial.scales))
    ladder = np.unique(np.append(own[np.isfinite(own)], 0))
    return shown, ladder[np.searchsorted((ladder[1:] + ladder[:-1]) / 2, shown)]


def _has_other_scales(trial: Trial, comparison: Comparison) -> bool:
    """Whether the wrong values have scales of the tensor that are far from their own."""
    shown, nearest = _factors_shown(trial)
    at = comparison.wrong & np.isfinite(shown)
    ratios = (nearest / trial.kind.scale_values(trial.scales))[at]
    is_near = np.abs(shown[at] / nearest[at] - 1) <= ml_dtypes.finfo(trial.dtype).eps
    is_other = is_near & (np.abs(ratios - 1) > 2**-5)
    return bool(np.count_nonzero(is_other) > max(_LEAST_SHARED * len(ratios), _LEAST_VALUES))


def _any_of_its_own(factor: Array, steps: CastSteps) -> Array:
    shown, nearest = _factors_shown(steps.trial)
    return np.where(np.isfinite(shown), nearest, factor)


def _unclear(result: Array, steps: CastSteps) -> Array:
    return np.where(np.isfinite(_factors_shown(steps.trial)[0]), result, steps.trial.actual)


def _scales_read(trial: Trial) -> tuple[Array, Array]:
    """The scale that each block's result shows, and whether it shows one. If not, the right one stands."""
    kind, sizes = trial.kind, np.abs(trial.actual)
    sizes = np.where((sizes >= least_normal(trial.dtype)) & (sizes < largest(trial.dtype)), sizes, 0)
    lane = sizes.argmax(axis=-1, keepdims=True)
    elements = np.abs(kind.table[np.take_along_axis(trial.given, lane, -1)])
    factors = np.take_along_axis(sizes, lane, -1) / (elements * trial.multiplier)
    ladder = kind.scale_table[: kind.scale.max_code + 1]
    is_shown = factors > 0
    nearest = np.searchsorted((ladder[1:] + ladder[:-1]) / 2, factors).astype(np.uint8)
    return np.where(is_shown, nearest, trial.scales), is_shown


def _read(scales: Array, steps: CastSteps) -> Array:
    used = _scales_read(steps.trial)[0]
    return np.where(np.isin(used, scales) | (used == 0), used, scales)


def _unreadable(result: Array, steps: CastSteps) -> Array:
    return np.where(_scales_read(steps.trial)[1], result, steps.trial.actual)
