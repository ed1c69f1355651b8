"""The test that stochastic rounding has no bias, and its one bug that single codes show."""

import math
from collections.abc import Iterator

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.causes import Cause, cause
from conformance._core.numbers import quietly, values_of
from conformance._stages.cast.trial import Trial, loosely, quotients

BIASED = "rounding-biased"
# The chance that one group of a sound result fails. A run of 100,000 cases stays under 10^-6.
_FALSE_ALARM = 1e-13
# So many values may share their random bits, as in `cvt.rs`. Eight such bits leave a bias of this many steps.
_MOST_SHARING, _COARSENESS = 4, 2.0**-8
# So many values show a bias of about 1% of a step.
_ENOUGH = 1 << 20


@quietly
def bias(trial: Trial) -> Iterator[Cause]:
    """A value goes outward with the chance of its way there. Hoeffding's bound limits the error of the count."""
    element = trial.kind.element
    if (step := trial.given.size // _ENOUGH) > 1:
        trial = trial.sample(*np.unravel_index(np.arange(0, trial.scales.size, step | 1), trial.scales.shape[:2]))
    exact, table = quotients(trial, trial.scales), values_of(element)
    is_judged = (np.abs(exact) < element.max) & (trial.amax > 2.0**-100) & (trial.amax < 2.0**100)
    exact, actual = exact[is_judged], table[trial.actual[is_judged]]
    inner, outer = (table[mxref.encode(exact, element, rounding=mode)] for mode in ("toward_zero", "away"))
    # A code that is neither neighbour is another fault.
    is_choice = (inner != outer) & ((actual == inner) | (actual == outer))
    exact, actual, inner, outer = (values[is_choice] for values in (exact, actual, inner, outer))
    chance, went_out = (exact - inner) / (outer - inner), actual == outer
    for words, group in _groups(exact, chance, trial.kind.least_normal):
        count, wanted, seen = np.count_nonzero(group), chance[group].sum(), np.count_nonzero(went_out & group)
        if abs(seen - wanted) > count * _COARSENESS + math.sqrt(_MOST_SHARING * count * math.log(2 / _FALSE_ALARM) / 2):
            shares = f"{seen / count:.1%} of the time, where {wanted / count:.1%} is right"
            yield cause(BIASED, f"{words} go to their neighbour of larger magnitude {shares}.")
            return


def _groups(exact: Array, chance: Array, least_normal: float) -> Iterator[tuple[str, Array]]:
    yield "Values", np.ones(exact.shape, bool)
    yield "Positive values", exact > 0
    yield "Negative values", exact < 0
    yield "Subnormal elements", np.abs(exact) < least_normal
    yield "Values in the lower half of a step", chance < 0.5
    yield "Values in the upper half of a step", chance >= 0.5
    for quarter, words in enumerate(("first", "second", "third", "last")):
        yield f"Values in the {words} quarter of a step", np.floor(4 * chance) == quarter


def _is_near(trial: Trial) -> Array:
    element = trial.kind.element
    widest_step = 2.0 ** (element.emax - element.fraction_bits)
    return np.asarray(np.abs(values_of(element)[trial.actual] - quotients(trial, trial.scales)) <= widest_step)


STRAYING = loosely(
    "rounding-strays",
    "Exact values move, or others go past their two neighbours, as when the noise does not have the size of a step.",
    lambda trial: np.isfinite(trial.given),
    _is_near,
    "codes",
)
