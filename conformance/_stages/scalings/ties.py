"""Two kinds of tie that are exact in nearly every order of steps, and how a subject shows whether they are in its own.

An approximate 1/6, or an approximate amax / 2688, moves every tie the same way, just as a wrong tie rule does. But it
also moves the float32 values next to the ties, and a tie rule does not.
"""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.numbers import FLOAT32, is_power_of_two, quietly, widen
from conformance._stages.cast.trial import Answer, Trial, quotients
from conformance._stages.scalings import orders

_LEAST_WITNESSES = 32


@quietly
def shown(trials: Sequence[Trial]) -> Answer:
    if not (plain := [trial for trial in trials if is_power_of_two(trial.multiplier)]):
        return {}
    return {
        "exact_scale_ties": _breaks_scale_ties_by_rule(plain),
        "exact_tensor_scale": not (plain[0].from_amax and _is_shifted(plain)),
    }


def _at_and_beside_ties(values: Array, element: mxref.Element, within: float) -> tuple[Array, Array]:
    away, inward = (mxref.encode(values, element, rounding=mode) for mode in ("nearest_away", "nearest_toward_zero"))
    low, high = (mxref.encode(values * (1 + side * within), element) for side in (-1, 1))
    return away != inward, (low != high) & (away == inward)


def _normal_scales(trials: Sequence[Trial]) -> tuple[Array, Array]:
    """The largest magnitudes over the tensor scale, and the stored bytes, where no least scale has a say."""
    amax = np.concatenate([np.abs(trial.given).max(axis=-1).ravel() / trial.multiplier for trial in trials])
    stored, kind = np.concatenate([trial.scales.ravel() for trial in trials]), trials[0].kind
    is_normal = np.isfinite(amax) & (amax >= kind.max * kind.scale_table[orders.LEAST_NORMAL_BYTE])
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
    exact = [np.where(is_power_of_two(kind.scale_table[t.scales]), quotients(t, t.scales), 0) for t in trials]
    values = np.nan_to_num(np.concatenate([each.ravel() for each in exact]))
    _, beside = _at_and_beside_ties(values, kind.element, 2.0**-23)
    if np.count_nonzero(beside) >= _LEAST_WITNESSES:
        actual = np.concatenate([trial.actual.ravel() for trial in trials])
        return not np.array_equal(kind.table[mxref.encode(values[beside], kind.element)], kind.table[actual[beside]])
    # No 16-bit value lies that near a tie, but the shift moves the ties of the scales too.
    amax, stored = _normal_scales(trials)
    ties, _ = _at_and_beside_ties(wanted := widen(amax) / kind.max, kind.scale, 0)
    return not np.array_equal(mxref.encode(wanted[ties], kind.scale), stored[ties])
