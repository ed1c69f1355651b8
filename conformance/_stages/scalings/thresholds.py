"""A rule for power-of-two scales is a threshold on the significand of a block's largest magnitude."""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import quietly
from conformance._stages.cast.trial import Trial
from conformance._stages.scalings.floors import MOST_AMAX, MOST_SCALE


def significands(kind: Kind, amax: Array) -> tuple[Array, Array]:
    """The significand of each largest magnitude, and its scale byte by the floor rule before any clamp."""
    half, exponent = np.frexp(amax.astype(np.float64))
    return 2 * half, np.where(amax == 0, 0, exponent - 1 - kind.emax + kind.scale.bias)


def named_thresholds(kind: Kind) -> dict[float, str]:
    assert kind.format is not None
    return {kind.format.threshold(rule): rule for rule in mxref.SCALE_RULES}


def rule_text(kind: Kind, threshold: float) -> str:
    return named_thresholds(kind).get(threshold) or f"threshold {float(threshold)!r}"


@quietly
def bumps_of(trials: Sequence[Trial]) -> tuple[Array, Array]:
    """For blocks away from the ends of the range: the significand of amax, and the scale byte less the floor rule's."""
    amax = np.concatenate([trial.amax.ravel() for trial in trials])
    scales = np.concatenate([trial.scales.ravel() for trial in trials])
    f, floor = significands(trials[0].kind, amax)
    middle = np.isfinite(amax) & (floor > 40) & (amax < 2.0**100)
    if trials[0].kind.block_shape != (1, 32):
        middle &= (amax > MOST_AMAX) & (np.ldexp(1.0, floor - trials[0].kind.scale.bias) > MOST_SCALE)
    return f[middle], scales[middle].astype(np.int64) - floor[middle]


def best_threshold(f: Array, bumped: Array) -> tuple[float, float, int]:
    """The two significands between which a threshold makes the fewest errors, and that number."""
    points, index = np.unique(f, return_inverse=True)
    yes, no = (np.bincount(index[chosen], minlength=len(points)) for chosen in (bumped, ~bumped))
    errors = np.concatenate([[0], np.cumsum(yes)]) + np.concatenate([np.cumsum(no[::-1])[::-1], [0]])
    cut = int(errors.argmin())
    edges = [1.0, *points.tolist(), 2.0]
    return edges[cut], edges[cut + 1], int(errors[cut])
