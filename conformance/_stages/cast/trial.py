"""The terms of the cast models: the lawful choices, a trial, one pass through the steps, and its comparison."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance._core.bug import Bend, Bug, Steps
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.errors import InputError
from conformance._core.kind import Kind
from conformance._core.numbers import in_blocks, in_rows, quietly
from conformance._core.signature import Parameter
from conformance._core.tensor import Tensor

# In place of a step: some order of float32 steps, which is held to a bound.
ANY = "any"


@dataclass(frozen=True)
class Choices:
    """The lawful choices. The defaults are the reference's; None leaves the subject free."""

    rounding: str = "nearest_even"
    saturate: bool = True
    # A saturating encoder may still pass Inf on, as Inf or NaN.
    keeps_inf: bool = False
    symmetric: bool = True
    # A bare cast to e8m0 has no one rule, and torch's takes every float32 subnormal above 2^-127 up.
    subnormals_up: bool = False
    threshold: float = 2.0
    inf_blocks: str = "nan"
    overflow: str = "inf"
    # The float32 steps of NVFP4, as keys of the tables in `scalings.orders`.
    scale_step: str = ANY
    least_scale: str = "may be 0"
    element_step: str = ANY
    product_step: str = ANY
    # Which further ties are exact for this subject, as `scalings.ties` has found.
    exact_scale_ties: bool = False
    exact_tensor_scale: bool = True
    signed_zero: bool | None = None
    zero_block_scale: int | None = None
    # What the subject was seen to give such blocks. It binds only where a bug makes a block look empty.
    seen_zero_block_scale: int | None = None
    # No freedom under a NaN scale, beyond float32 and so on: only NaN payloads may differ from the reference.
    exact: bool = False


@dataclass(frozen=True, eq=False)
class Trial:
    """What went into a cast and what came out, as (rows, blocks, width); `scales` is (rows, blocks, 1).

    A narrowing cast is `given` float32 values and returns codes and the scales. A widening cast is given codes and the
    scales, and returns values, here in float32. `length` is the number of real columns. A bare element's
    scales are zero. Where a block has several runs, as a tile has, each of them holds its scale.
    """

    kind: Kind
    dtype: np.dtype[Any]
    given: Array
    scales: Array
    actual: Array
    length: int
    # NVFP4's tensor scale as it was passed: the multiplier g, or the divisor G if `divides`.
    factor: float = 1.0
    divides: bool = False
    # Its blocks were picked from a larger tensor, and have left their neighbours behind.
    is_sample: bool = False
    # In the shape of `scales`.
    zero_points: Array | None = None
    # The subject had the tensor's largest magnitude, and `factor` is the exact multiplier that this stands for.
    from_amax: bool = False

    @staticmethod
    def of(parameter: Parameter, coded: Tensor, floats: Array, narrows: bool) -> "Trial":
        """`coded` is the result of a cast that `narrows` the floats, and otherwise its input."""
        kind, factor = coded.kind, 1.0 if coded.tensor_scale is None else float(coded.tensor_scale)
        if parameter.from_amax:
            if parameter.given_tensor_scale and factor < 0:
                raise InputError(f"tensor_scale: expected a largest magnitude, got {factor}")
            factor /= kind.max * kind.scale.max
        elif parameter.given_tensor_scale and not 0 < factor < np.inf:
            raise InputError(f"tensor_scale: expected a positive, finite number, got {factor}")
        with np.errstate(invalid="ignore"):
            values = in_blocks(floats.astype(np.float32, copy=False), kind.width)
        codes = in_blocks(coded.codes, kind.width)
        scales = coded.per_run(coded.scales) if kind.scaled else np.zeros(codes.shape[:2], np.uint8)
        zero_points = None if coded.zero_points is None else coded.per_run(coded.zero_points)[..., None]
        given, actual = (values, codes) if narrows else (codes, values)
        parts = given, scales[..., None], actual
        trial = Trial(kind, floats.dtype, *parts, coded.k, factor, parameter.divides, zero_points=zero_points)
        return replace(trial, from_amax=parameter.from_amax)

    @property
    def narrows(self) -> bool:
        return bool(self.given.dtype != np.uint8)

    @property
    def multiplier(self) -> np.float64:
        with np.errstate(all="ignore"):
            return 1 / np.float64(self.factor) if self.divides else np.float64(self.factor)

    def matrix(self, blocks: Array) -> Array:
        """A value for each element or each block, as (rows, columns)."""
        return in_rows(np.broadcast_to(blocks, self.given.shape), self.length)

    def sample(self, rows: Array, blocks: Array) -> "Trial":
        given, scales, actual = (array[rows, blocks][:, None] for array in (self.given, self.scales, self.actual))
        zero_points = None if self.zero_points is None else self.zero_points[rows, blocks][:, None]
        picked = replace(self, given=given, scales=scales, actual=actual, zero_points=zero_points)
        return replace(picked, length=self.kind.width, is_sample=True)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The output nearest to the actual one that the model admits. A wrong scale makes its whole block `wrong`."""

    values: Array
    scales: Array
    wrong: Array
    wrong_scales: Array
    # For some fields of `Choices`, where their lawful values may give different results.
    telling: Mapping[str, Array] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.wrong))


def loosely(
    slug: str, summary: str, domain: Callable[[Trial], Array], holds: Callable[[Trial], Array], *steps: str
) -> Bug:
    """In `steps`, take whatever the subject gave for the inputs in `domain`, wherever the summary `holds` of it."""

    def taking(step: str) -> Bend:
        def take(value: Array, steps: "CastSteps") -> Array:
            trial = steps.trial
            return np.where(domain(trial) & holds(trial), trial.scales if step == "scale" else trial.actual, value)

        return take

    return Bug(cause(slug, summary), {step: taking(step) for step in steps}, loose=True, domain=domain)


class CastSteps(Steps):
    """One pass of a trial through a cast's model."""

    def __init__(self, trial: Trial, choices: Choices, bugs: Sequence[Bug]) -> None:
        super().__init__(trial.kind, trial.dtype, bugs)
        self.trial, self.choices = trial, choices
        self.telling: dict[str, Array] = {}
        for bug in bugs:
            self.choices = replace(self.choices, **bug.choices) if bug.choices else self.choices
        if self.bends("tensor_scale"):
            self.trial = replace(trial, factor=float(self.step("tensor_scale", np.array(trial.factor, np.float32))))

    def _bent(self, bug: Bug, right: Any, wrong: Any) -> Any:
        return np.where(bug.region(self.trial), wrong, right) if bug.region else wrong

    def nearest(self, name: str, ends: Sequence[Array], actual: Array) -> Array:
        """Of the codes at the two ends of the bound on a step, the one that the subject gave. One end is no bound."""
        if len(ends) == 1:
            return ends[0]
        self.telling[name] = ends[0] != ends[1]
        return np.where(ends[1] == actual, actual, ends[0])

    def comparison(self, values: Array, scales: Array, wrong: Array) -> Comparison:
        wrong_scales = scales != self.trial.scales
        wrong = wrong | wrong_scales
        if self.trial.length % self.kind.width:
            wrong[:, -1, self.trial.length % self.kind.width :] = False
        return Comparison(values, scales, wrong, wrong_scales, self.telling)


@quietly
def quotients(trial: Trial, scales: Array) -> Array:
    """A narrowing cast's inputs in units of the bare element under these scale bytes, in float64."""
    kind = trial.kind
    return np.asarray(trial.given / (kind.scale_values(scales) * kind.unit * trial.multiplier))


# Values for some fields of `Choices`, and the lawful ones for each question that a subject may answer its own way.
Answer = Mapping[str, Any]
Questions = dict[str, list[Answer]]


def question(name: str, values: Iterable[Any]) -> Questions:
    return {name: [{name: value} for value in values]}
