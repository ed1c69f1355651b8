"""Ties that are exact in nearly every order of steps, and how a subject shows whether they are in its own.

An approximate 1/6, or an approximate amax / 2688, moves every tie the same way, just as a wrong tie rule does. But it
also moves the float32 values next to the ties, and a tie rule does not.
"""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.numbers import FLOAT32, is_power_of_two, quietly, values_of, widen
from conformance._stages.cast.trial import Answer, Trial, quotients
from conformance._stages.scalings.floors import MOST_AMAX

_LEAST_WITNESSES = 32


@quietly
def shown(trials: Sequence[Trial]) -> Answer:
    if not (plain := [trial for trial in trials if is_power_of_two(trial.multiplier)]):
        return {}
    return {
        "exact_scale_ties": plain[0].kind.scale.name == "e4m3" and _breaks_scale_ties_by_rule(plain),
        "exact_tensor_scale": not (plain[0].from_amax and _is_shifted(plain)),
    }


@quietly
def has_exact_element_ties(trials: Sequence[Trial]) -> bool:
    """False for a subject that multiplies by an approximate max / amax, which misses the inverse of a power of two.

    All the ties under such scales then go one way, and yet some block under another scale has all of them even.
    """
    ways, is_proven = set(), False
    for trial in trials:
        kind = trial.kind
        exact = np.nan_to_num(widen(trial.given) * kind.element.max / trial.amax)
        even, away, inward = (mxref.encode(exact, kind.element, rounding=mode) for mode in mxref.ROUNDINGS[:3])
        is_tie, is_plain = away != inward, is_power_of_two(kind.scale_values(trial.scales))
        is_forced = is_tie & is_plain & (trial.amax == kind.max * kind.scale_values(trial.scales))
        is_forced &= (trial.amax > MOST_AMAX) & (trial.amax < 2.0**100)
        ways |= set((trial.actual == away)[is_forced].tolist())
        has_both = np.minimum(*(np.count_nonzero(is_tie & (even == way), axis=-1) for way in (away, inward))) >= 3
        is_even = (~is_tie | (kind.table[even] == values_of(kind.element)[trial.actual] * kind.unit)).all(axis=-1)
        is_proven |= bool((has_both & is_even & ~is_plain[..., 0]).any())
    return not (is_proven and len(ways) == 1)


def _at_and_beside_ties(values: Array, element: mxref.Element, within: float) -> tuple[Array, Array]:
    away, inward = (mxref.encode(values, element, rounding=mode) for mode in ("nearest_away", "nearest_toward_zero"))
    low, high = (mxref.encode(values * (1 + side * within), element) for side in (-1, 1))
    return away != inward, (low != high) & (away == inward)


def _normal_scales(trials: Sequence[Trial]) -> tuple[Array, Array]:
    """The largest magnitudes over the tensor scale, and the stored bytes, where no least scale has a say."""
    amax = np.concatenate([trial.amax.ravel() / trial.multiplier for trial in trials])
    stored, kind = np.concatenate([trial.scales.ravel() for trial in trials]), trials[0].kind
    is_normal = np.isfinite(amax) & (amax >= kind.max * 2.0**kind.scale.emin)
    return amax[is_normal].astype(FLOAT32), stored[is_normal]


def _breaks_scale_ties_by_rule(trials: Sequence[Trial]) -> bool:
    """Whether a correctly rounded step with another tie rule gives every scale, at the ties and on both sides."""
    kind, (amax, stored) = trials[0].kind, _normal_scales(trials)
    ties, beside = _at_and_beside_ties(widen(amax) / kind.max, kind.scale, 2.0**-23)
    if min(np.count_nonzero(ties), np.count_nonzero(beside)) < 2 * _LEAST_WITNESSES:
        return False
    top = np.float32(kind.max)
    return any(
        np.array_equal(mxref.encode(wanted, kind.scale, rounding=mode), stored)
        for wanted in (amax / top, amax * (1 / top))
        for mode in ("nearest_away", "nearest_toward_zero")
    )


def _is_shifted(trials: Sequence[Trial]) -> bool:
    """Whether the subject's tensor scale is a little off the power of two that its amax stands for."""
    kind = trials[0].kind
    exact = [np.where(is_power_of_two(kind.scale_values(t.scales)), quotients(t, t.scales), 0) for t in trials]
    values = np.nan_to_num(np.concatenate([each.ravel() for each in exact]))
    _, beside = _at_and_beside_ties(values, kind.element, 2.0**-23)
    if np.count_nonzero(beside) >= _LEAST_WITNESSES:
        actual = np.concatenate([trial.actual.ravel() for trial in trials])
        return not np.array_equal(kind.table[mxref.encode(values[beside], kind.element)], kind.table[actual[beside]])
    # No 16-bit value lies that near a tie, but the shift moves the ties of the scales too.
    if kind.scale.name != "e4m3":
        return True
    amax, stored = _normal_scales(trials)
    ties, _ = _at_and_beside_ties(wanted := widen(amax) / kind.max, kind.scale, 0)
    return not np.array_equal(mxref.encode(wanted[ties], kind.scale), stored[ties])
