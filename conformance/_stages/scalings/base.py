"""What depends on how a format's scales are made: choosing one, dividing by it, multiplying by it, and their bugs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.bug import Bend, Bug
from conformance._core.case import Array
from conformance._core.keywords import Keywords
from conformance._core.kind import Kind
from conformance._core.numbers import FLOAT32_NORMAL, grid_of, through
from conformance._core.parameter import Parameter
from conformance._stages.cast.trial import Answer, CastSteps, Choices, Comparison, Questions, Trial, between


class Scaling:
    """This base class is the scaling of a bare element, which has no scale."""

    # Whether dividing by a scale is exact in float32, so that a tie stays a tie in any order of steps.
    is_exact = True

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    @property
    def pin(self) -> float:
        """A largest magnitude for which every lawful choice gives the scale 1."""
        return 2.0**self.kind.emax

    @property
    def zero_block_scale(self) -> int:
        """The scale that the reference gives an all-zero block."""
        return 0 if self.is_exact else self.kind.unit_scale

    @property
    def has_floors(self) -> bool:
        """Whether a least amax or a least scale is a dialect. For MX and NVFP4 the least scales are laid down."""
        return False

    @property
    def least_inf_scale(self) -> int:
        """The least scale byte under which a saturated element may stand for Inf."""
        return self.kind.scale.max_code

    # The model

    def top(self, choices: Choices) -> np.float32:
        """What the scale takes a block's `measure` to."""
        return np.float32(self.kind.max)

    def measure(self, values: Array) -> Array:
        """What a block's scale is chosen from."""
        return np.asarray(np.abs(values).max(axis=-1, keepdims=True))

    def choose(self, steps: CastSteps, amax: Array) -> tuple[Array, Array]:
        """The scale codes of finite blocks, and which blocks count as empty."""
        raise NotImplementedError

    def zero_points(self, steps: CastSteps, scales: Array, extremes: Sequence[Array]) -> Array:
        """The values of the zero points under these scales."""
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


def around(exact: Array, radius: Array | float) -> list[Array]:
    return [exact * (1 - radius), exact * (1 + radius)]


def bounded_scales(steps: CastSteps, wanted: Sequence[Array], store: Callable[[Array], Array]) -> Array:
    """The subject's scale if it lies among those of the `wanted` values. The first of them is the likeliest."""
    kind, actual, least = steps.kind, steps.trial.scales, np.float32(steps.choices.least_scale_value)
    ends = [store(steps.step("wanted", np.maximum(end, least))) for end in reversed(wanted)][::-1]
    if len(ends) > 1:
        steps.telling["scale_step"] = ends[1] != ends[-1]
    # A 16-bit scale that cannot hold its value may as well say so.
    overflows = (steps["wanted"] > kind.scale.max) & (kind.scale_values(actual) == np.inf) & (not steps.choices.exact)
    return np.where(overflows, actual, between(ends, actual))


def bounded_quotients(steps: CastSteps, x: Array, divisor: Array, radius: Array) -> list[Array]:
    ends = around(x / (divisor * steps.trial.multiplier), radius)
    if steps.choices.rounding.startswith("nearest"):
        return [end.astype(np.float32) for end in ends]
    # Only the other roundings notice that a step has underflowed.
    least = np.abs(x) / np.maximum(divisor, 1) / max(float(steps.trial.multiplier), 1)
    return [np.where(least < FLOAT32_NORMAL, np.copysign(0, x), ends[0]), ends[1]]


def without_zero_divisions(ends: Sequence[Array], x: Array, divisor: Array) -> list[Array]:
    """Zeros stay zeros, and so does everything under a zero scale."""
    is_zero = (x == 0) | (divisor == 0)
    return [np.where(is_zero, np.copysign(0, x), end) for end in ends]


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
