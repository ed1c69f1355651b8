"""What depends on how a format's scales are made: choosing one, dividing by it, multiplying by it, and their bugs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.bug import Bend, Bug
from conformance._core.case import Array
from conformance._core.keywords import Keywords
from conformance._core.kind import Kind
from conformance._core.numbers import grid_of, through
from conformance._core.signature import Parameter
from conformance._stages.cast.trial import Answer, CastSteps, Choices, Comparison, Questions, Trial


class Scaling:
    """This base class is the scaling of a bare element, which has no scale."""

    # Whether dividing by a scale is exact in float32, so that a tie stays a tie in any order of steps.
    is_exact = True
    # The scale byte that stands in for an all-zero block's.
    zero_block_scale = 0

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    @property
    def pin(self) -> float:
        """A largest magnitude for which every lawful choice gives the scale 1."""
        return 2.0**self.kind.emax

    @property
    def range(self) -> float:
        """The largest magnitude of a tensor whose tensor scale is 1."""
        return self.kind.max * min(self.kind.scale.max, 448) if self.kind.scaled else self.kind.max

    @property
    def least_inf_scale(self) -> int:
        """The least scale byte under which a saturated element may stand for Inf."""
        return self.kind.scale.max_code

    # The model

    def choose(self, steps: CastSteps, amax: Array) -> tuple[Array, Array]:
        """The scale bytes of finite blocks, and which blocks count as empty."""
        raise NotImplementedError

    def unrounded(self, steps: CastSteps) -> Array:
        """The scales before they were rounded."""
        return steps["amax"] / np.float64(self.kind.max)

    def divide(self, steps: CastSteps, x: Array, divisor: Array) -> list[Array]:
        """The quotients; or, where the order of steps is unknown, the least and the most that they can be."""
        quotient = x / (divisor * self.kind.unit)
        # Exact in float32 but for an underflow, which only the directed roundings notice.
        return [quotient.astype(np.float32) if steps.choices.rounding.startswith("nearest") else quotient]

    def multiply(self, steps: CastSteps, element: Array, factor: Array) -> list[Array]:
        """The same for products."""
        return [element * factor]

    def unbounded(self, steps: CastSteps) -> Array | None:
        """The blocks of a quantizer on which a step may leave float32's normal range, so that anything is lawful."""
        return None

    def reference_keywords(self, choices: Choices, multiplier: float) -> dict[str, Any]:
        """For `mxref.quantize`."""
        return {}

    # Lawful choices

    def keywords(self, narrows: bool) -> Keywords:
        """Those by which a subject declares its choices."""
        return {}

    def questions(self, narrows: bool) -> Questions:
        return {}

    def habits(self, narrows: bool) -> Mapping[str, Sequence[Any]]:
        """The known orders of its steps, by the field of `Choices`. A subject need follow none."""
        return {}

    def shown(self, trials: Sequence[Trial]) -> Answer:
        """What a quantizer's results prove of its steps."""
        return {}

    def presets(self, divides: bool) -> Mapping[str, Answer]:
        """A quantizer's answers that go together in some library, by its name. The likeliest comes first."""
        return {}

    def declared_choices(self, options: Mapping[str, Any], parameter: Parameter, narrows: bool) -> Answer:
        """A tuple stands for any one of its values."""
        return {}

    def described(self, choices: Choices, narrows: bool) -> dict[str, str]:
        """The answers to its questions, as the decorator would take them."""
        return {}

    # Inputs

    def ordinary_scales(self, rng: np.random.Generator, count: int) -> Array:
        """A column of scales far from every limit."""
        return np.ones((count, 1))

    def ordinary_bytes(self, rng: np.random.Generator, count: int) -> Array:
        """Scale bytes under which no dtype overflows."""
        top = rng.integers(-3 if self.kind.emax < 15 else 5, 14, count)
        return (top + 127 - self.kind.emax).astype(np.uint8)

    @cached_property
    def thresholds(self) -> Array:
        """The largest magnitudes, under the scale 1, at which something changes."""
        grid = grid_of(self.kind.element)
        return np.array([self.kind.max, (grid[-2] + grid[-1]) / 2])

    # Bugs

    def fitted_causes(self, narrows: bool) -> Iterable[str]:
        """Those of its bugs that a cast tries only once it has a result."""
        bugs = (*self.fixed_choosing_bugs, *self.dividing_bugs()) if narrows else self.multiplying_bugs()
        return [bug.cause.slug for bug in bugs]

    @cached_property
    def fixed_choosing_bugs(self) -> list[Bug]:
        return []

    def choosing_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterable[Bug]:
        return ()

    def dividing_bugs(self) -> Iterable[Bug]:
        return ()

    def reading_bugs(self) -> Iterable[Bug]:
        return ()

    def multiplying_bugs(self) -> Iterable[Bug]:
        """Those of a dequantizer that need a look at its result."""
        return ()

    def misread_slug(self, byte: int) -> str:
        return "scale-byte-misread"


def dividing_by(byte: int, value: float) -> Bend:
    return lambda divisor, steps: np.where(steps["scale"] == byte, value, divisor)


def byte_as(byte: int, value: float) -> Bend:
    return lambda factor, steps: np.where(steps["byte"] == byte, value, factor)


def zero_times_inf(result: Array, steps: CastSteps) -> Array:
    """What a clamp or a select makes of 0 × Inf is a detail of the bug that made the Inf."""
    element, factor = steps["element"], steps["factor"]
    return np.where(np.isinf(factor) & (element == 0) | (factor == 0) & np.isinf(element), steps.trial.actual, result)


def if_adjacent(result: Array, steps: CastSteps) -> Array:
    """The subject's value where that is the rounding of a product within four float32 steps of the model's."""
    low, high = (through(steps["product"] * (1 + side * 2.0**-21), steps.dtype) for side in (-1, 1))
    actual = steps.trial.actual
    return np.where((np.minimum(low, high) <= actual) & (actual <= np.maximum(low, high)), actual, result)
