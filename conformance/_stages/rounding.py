"""The stage that rounds an exact product or sum to the output's dtype. Its steps: unrounded, result."""

from collections.abc import Callable, Sequence
from functools import cache

import ml_dtypes
import numpy as np

from conformance._core.bug import Bend, Bug, Steps, bending
from conformance._core.case import Array
from conformance._core.numbers import flushed, half_away, least_normal, rounded, through
from conformance._core.operation import Stage


class Round(Stage):
    def bugs(self) -> Sequence[Bug]:
        return _bugs()


def to_output(steps: Steps, exact: Array) -> Array:
    return steps.step("result", through(steps.step("unrounded", exact), steps.dtype))


def _rounding(to_integer: Callable[[Array], Array], via_float32: bool = False) -> Bend:
    def bend(exact: Array, steps: Steps) -> Array:
        limits = ml_dtypes.finfo(steps.dtype)
        return rounded(through(exact, "float32") if via_float32 else exact, limits.nmant, limits.minexp, to_integer)

    return bend


def _flush(values: Array, steps: Steps) -> Array:
    return flushed(values, least_normal(steps.dtype))


@cache
def _bugs() -> list[Bug]:
    summary = "The result is truncated to the output dtype, not rounded."
    bugs = [bending("output-truncated", summary, unrounded=_rounding(np.trunc, via)) for via in (False, True)]
    for words, bend in (
        ("to nearest with ties away from zero", _rounding(half_away)),
        ("to nearest with ties away from zero", _rounding(half_away, via_float32=True)),
        ("to nearest with ties toward zero", _rounding(lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x))),
        ("away from zero", _rounding(lambda x: np.copysign(np.ceil(np.abs(x)), x))),
        ("down", _rounding(np.floor)),
        ("up", _rounding(np.ceil)),
    ):
        bugs.append(bending("output-rounding", f"The result is rounded to the output dtype {words}.", unrounded=bend))
    summary = "Results that are subnormal in the output dtype become zero."
    return [*bugs, *(bending("output-flushed", summary, **{step: _flush}) for step in ("result", "unrounded"))]
