"""Integers with zero points: a scale spreads a block's range, with zero included, over every code."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from conformance._core.bug import Bug, bending
from conformance._core.case import Array
from conformance._core.keywords import Keywords, named
from conformance._core.numbers import through, values_of, widen
from conformance._core.parameter import Parameter
from conformance._stages.cast.trial import Answer, CastSteps, Choices, Questions, Trial, question
from conformance._stages.scalings.float_scales import FloatScales, in_arithmetic
from conformance._stages.scalings.orders import RADIUS

_ADDED = ("after", "before")


class ZeroPoints(FloatScales):
    """The step `amax` is the length of the range here."""

    @property
    def tops(self) -> Sequence[float]:
        return ((self.kind.element.max - self.kind.element.min) * self.kind.unit,)

    def measure(self, values: Array) -> Array:
        return np.asarray(values.max(-1, keepdims=True, initial=0) - values.min(-1, keepdims=True, initial=0))

    def zero_points(self, steps: CastSteps, scales: Array, extremes: Sequence[Array]) -> Array:
        """Any rounding of -min / scale, where the scale may be the one from before it was stored in 16 bits."""
        kind, trial, element = self.kind, steps.trial, self.kind.element
        assert trial.zero_points is not None
        actual = steps.step("meant_zero_point", values_of(element)[trial.zero_points])
        stored = kind.scale_values(scales)
        is_strict = steps.choices.exact
        is_near = kind.has_wide_scales and steps.choices.scale_rule == "ratio" and not is_strict
        divisors = [np.where(stored == 0, np.inf, stored), *([widen(steps["wanted"])] if is_near else [])]
        counts = [-values.min(-1, keepdims=True, initial=0) / (s * kind.unit) for values in extremes for s in divisors]
        if steps.choices.arithmetic != "float32":
            counts += [
                in_arithmetic(steps, element.min + in_arithmetic(steps, count)) - element.min for count in counts
            ]
        slack = RADIUS * self.tops[0] / kind.unit
        ends = (
            np.rint(counts[0].astype(np.float32)),
            *(np.rint(count + side) for count in counts for side in (-slack, slack)),
        )
        usual, *others = (np.clip(np.nan_to_num(end) + element.min, element.min, element.max) for end in ends)
        is_between = (np.minimum.reduce(others) <= actual) & (actual <= np.maximum.reduce(others))
        is_free = (steps["amax"] == 0) | ~np.isfinite(steps["amax"])
        is_code = trial.zero_points >> element.bits == 0
        return np.where((is_between | is_free) & is_code & (not is_strict), actual, usual)

    def divide(self, steps: CastSteps, x: Array, divisor: Array) -> list[Array]:
        ends = super().divide(steps, x, divisor)
        if steps.choices.zero_point_added == "after":
            return ends
        if steps.choices.arithmetic != "float32":
            return [in_arithmetic(steps, end + steps["zero_point"]) - steps["zero_point"] for end in ends]
        # The sum with the zero point is rounded to float32, in which the zero point may count from either end.
        low, high = np.minimum(ends[0], ends[-1]), np.maximum(ends[0], ends[-1])
        slack = np.where((low == high) & (2 * low % 1 == 0), 0, 2.0**-23 * self.tops[0] / self.kind.unit)
        return [low - slack, high + slack]

    def keywords(self, narrows: bool) -> Keywords:
        return {**super().keywords(narrows), **({"zero_point_added": named(*_ADDED)} if narrows else {})}

    def questions(self, narrows: bool) -> Questions:
        return super().questions(narrows) | (question("zero_point_added", _ADDED) if narrows else {})

    def shown(self, trials: Sequence[Trial]) -> Answer:
        return {}

    def declared_choices(self, options: Mapping[str, Any], parameter: Parameter, narrows: bool) -> Answer:
        added = {name: options[name] for name in ("zero_point_added",) if name in options}
        return {**super().declared_choices(options, parameter, narrows), **added}

    def described(self, choices: Choices, narrows: bool) -> dict[str, str]:
        return super().described(choices, narrows) | ({"zero_point_added": choices.zero_point_added} if narrows else {})

    @cached_property
    def fixed_choosing_bugs(self) -> list[Bug]:
        summary = "A block's range is not widened to include zero, so values of one sign saturate."
        bug = bending("range-without-zero", summary, amax=lambda _, steps: np.ptp(steps["extremes"], -1, keepdims=True))
        return [*super().fixed_choosing_bugs, bug]

    def dividing_bugs(self) -> Iterator[Bug]:
        yield from super().dividing_bugs()
        element, slug = self.kind.element, "zero-point-off-by-one"

        def moved(z: Array, steps: CastSteps, by: int, wraps: bool) -> Array:
            if wraps:
                return np.asarray((z + by - element.min) % (1 << element.bits) + element.min)
            return np.asarray(np.clip(z + by, element.min, element.max))

        for by, wraps in itertools.product((-1, 1), (True, False)):
            there, back = partial(moved, by=by, wraps=wraps), partial(moved, by=-by, wraps=wraps)
            summary = f"The stored zero point is off by {by:+} from the one that the elements were given."
            yield bending(slug, summary, meant_zero_point=back, stored_zero_point=there)
            summary = f"The zero point is off by {by:+}, and the elements follow it."
            yield bending(slug, summary, meant_zero_point=back, zero_point=there)
            summary = f"The elements are given a zero point that is off by {by:+} from the one that is stored."
            yield bending(slug, summary, zero_point=there, stored_zero_point=_lawful)

        for words, used in (("is not added to", np.zeros_like), ("is subtracted from", np.negative)):
            bend = partial(lambda z, _, used: used(z), used=used)
            yield bending(
                "zero-point-misapplied",
                f"The zero point {words} the elements.",
                zero_point=bend,
                stored_zero_point=_lawful,
            )

        def truncated(z: Array, steps: CastSteps) -> Array:
            return np.where(z - steps["meant_zero_point"] == 1, z - 1, z)

        yield replace(bending(slug, "The zero point is truncated, not rounded.", zero_point=truncated), loose=True)

        def narrowly(z: Array, steps: CastSteps) -> Array:
            scales = self.kind.scale_values(steps["scale"]) * self.kind.unit
            count = through(-steps["extremes"].min(-1, keepdims=True, initial=0) / scales, steps.dtype)
            return np.where(np.isfinite(count), np.clip(np.rint(count) + element.min, element.min, element.max), z)

        summary = "The zero point is rounded to the input's dtype and then to an integer."
        yield bending("double-rounding", summary, zero_point=narrowly)


def _lawful(zero_points: Array, steps: CastSteps) -> Array:
    return steps["lawful_zero_point"]
