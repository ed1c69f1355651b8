"""The terms of the cast models: the lawful choices, a trial, one pass through the steps, and its comparison."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.bug import Bend, Bug, Steps
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.errors import InputError
from conformance._core.kind import Kind
from conformance._core.numbers import in_blocks, in_rows, quietly, values_of
from conformance._core.parameter import Parameter
from conformance._core.tensor import Tensor

# In place of a step: some order of float32 steps, which is held to a bound.
ANY = "any"
STOCHASTIC = "stochastic"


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
    # A float scale is amax over `scale_to`, or over the largest element if that is None, and may be rounded up.
    # Under the rule `ANY`, a scale of any type may have been searched for.
    scale_rule: str = "ratio"
    scale_to: float | None = None
    least_amax: float = 0.0
    least_scale_value: float = 0.0
    zero_point_added: str = "after"
    # The dtype to which every step is rounded. A 16-bit one is never inferred: it has to be declared.
    arithmetic: str = "float32"
    # The float32 steps, as keys of the scaling's tables.
    scale_step: str = ANY
    least_scale: str = "may be 0"
    element_step: str = ANY
    product_step: str = ANY
    # Which further ties are exact for this subject, as `scalings.ties` has found.
    exact_scale_ties: bool = False
    exact_tensor_scale: bool = True
    exact_element_ties: bool = True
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
    # Where a narrowing cast's input is known only to lie between these. If an end is infinite, anything is lawful.
    bounds: tuple[Array, Array] | None = None
    # What a fake quantizer returned. Its codes and scales are read off these.
    floats: Array | None = None
    # For a sample of runs from larger blocks: the `extremes` and `keeps_nan` that they had there.
    picked: tuple[Sequence[Array], Array] | None = None

    @staticmethod
    def of(parameter: Parameter, coded: Tensor, floats: Array, narrows: bool) -> "Trial":
        """`coded` is the result of a cast that `narrows` the floats, and otherwise its input."""
        kind, factor = coded.kind, 1.0 if coded.tensor_scale is None else float(coded.tensor_scale)
        if parameter.from_amax:
            if parameter.given_tensor_scale and factor < 0:
                raise InputError(f"tensor_scale: expected a largest magnitude, got {factor}")
            factor /= kind.range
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

    @cached_property
    def extremes(self) -> Sequence[Array]:
        return self.picked[0] if self.picked else extremes_of(self.kind, self.bounds or (self.given,))

    @property
    def block_values(self) -> Array:
        """For each run of a narrowing cast, some values that have the extremes of its whole block, and any NaN."""
        return self.given if self.kind.runs_are_blocks else self.extremes[-1]

    @property
    def amax(self) -> Array:
        return np.asarray(np.abs(self.block_values).max(axis=-1, keepdims=True))

    @cached_property
    def keeps_nan(self) -> Array:
        """The blocks that hold NaN and keep each one in its element, under a scale that is a number."""
        if self.picked:
            return self.picked[1]
        is_lost = np.isnan(self.given) & ~np.isnan(values_of(self.kind.element))[self.actual]
        is_kept = np.isnan(self.amax) & ~over_blocks(self.kind, is_lost.any(axis=-1, keepdims=True))
        return np.asarray(is_kept & np.isfinite(self.kind.scale_values(self.scales)))

    def returned(self) -> Array:
        """The values that a narrowing cast's result stands for, without the tensor scale."""
        elements = values_of(self.kind.element)
        zero_points = 0 if self.zero_points is None else elements[self.zero_points]
        return np.asarray((elements[self.actual] - zero_points) * self.kind.unit * self.kind.scale_values(self.scales))

    def right_values(self, comparison: "Comparison") -> Array:
        """What a narrowing cast's result should stand for, with the tensor scale."""
        zero_points = self.zero_points if comparison.zero_points is None else comparison.zero_points
        right = replace(self, actual=comparison.values, scales=comparison.scales, zero_points=zero_points)
        return np.asarray(right.returned() * self.multiplier)

    def matrix(self, blocks: Array) -> Array:
        """A value for each element or each block, as (rows, columns)."""
        return in_rows(np.broadcast_to(blocks, self.given.shape), self.length)

    def sample(self, rows: Array, blocks: Array) -> "Trial":
        def taken(array: Array) -> Array:
            return np.asarray(array[rows, blocks][:, None])

        is_cut_off = self.narrows and not self.kind.runs_are_blocks
        return replace(
            self,
            given=taken(self.given),
            scales=taken(self.scales),
            actual=taken(self.actual),
            zero_points=None if self.zero_points is None else taken(self.zero_points),
            floats=None if self.floats is None else taken(self.floats),
            bounds=self.bounds and (taken(self.bounds[0]), taken(self.bounds[1])),
            picked=([*map(taken, self.extremes)], taken(self.keeps_nan)) if is_cut_off else None,
            length=self.kind.width,
            is_sample=True,
        )


def over_blocks(kind: Kind, per_run: Any) -> Array:
    """Each entry raised to the largest of its block."""
    return kind.per_run(kind.per_block(per_run[..., 0], np.maximum), *per_run.shape[:2])[..., None]


@quietly
def extremes_of(kind: Kind, inputs: Sequence[Array]) -> Sequence[Array]:
    """The values from which each run's scale is chosen. Bounds give two such sets: the narrowest and the widest."""
    if len(inputs) == 2:
        inputs = np.clip(np.float32(0), *inputs), np.concatenate(inputs, axis=-1)
    if kind.runs_are_blocks:
        return inputs

    def extremes(x: Array) -> Array:
        above, below = (over_blocks(kind, np.fmax.reduce(side, -1, keepdims=True, initial=0)) for side in (x, -x))
        has_nan = over_blocks(kind, np.isnan(x).any(axis=-1, keepdims=True))
        return np.concatenate([above, -below, np.where(has_nan, np.nan, 0)], axis=-1, dtype=x.dtype)

    return [extremes(x) for x in inputs]


@dataclass(frozen=True, eq=False)
class Comparison:
    """The output nearest to the actual one that the model admits. A wrong scale makes its whole block `wrong`."""

    values: Array
    scales: Array
    wrong: Array
    wrong_scales: Array
    # For some fields of `Choices`, where their lawful values may give different results.
    telling: Mapping[str, Array] = field(default_factory=dict)
    # A wrong one counts among the `wrong_scales`.
    zero_points: Array | None = None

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

    def keep(self, name: str, value: Array) -> Array:
        """A step that no bug bends."""
        self._values[name] = value
        return value

    def unconfined(self) -> "CastSteps":
        """Another pass, under only those bugs that act everywhere."""
        return CastSteps(self.trial, self.choices, [bug for bug in self._bugs if not bug.region])

    def comparison(self, values: Array, scales: Array, wrong: Array, zero_points: Array | None = None) -> Comparison:
        wrong_scales = scales != self.trial.scales
        if zero_points is not None:
            wrong_scales |= zero_points != self.trial.zero_points
        wrong = wrong | wrong_scales
        if self.trial.length % self.kind.width:
            wrong[:, -1, self.trial.length % self.kind.width :] = False
        return Comparison(values, scales, wrong, wrong_scales, self.telling, zero_points)


def between(ends: Sequence[Array], actual: Array, table: Array | None = None) -> Array:
    """The subject's code where it is one of `ends` or lies between them, and elsewhere the first of them.

    Codes are ordered by their values in `table`, or else as they stand.
    """
    is_lawful = np.logical_or.reduce([end == actual for end in ends])
    sizes, size = (ends, actual) if table is None else ([table[end] for end in ends], table[actual])
    is_lawful |= (np.minimum.reduce(sizes) < size) & (size < np.maximum.reduce(sizes))
    return np.where(is_lawful, actual, ends[0])


@quietly
def quotients(trial: Trial, scales: Array) -> Array:
    """A narrowing cast's inputs in units of the bare element under these scales, with any zero point, in float64."""
    kind = trial.kind
    exact: Array = trial.given / (kind.scale_values(scales) * kind.unit * trial.multiplier)
    return exact if trial.zero_points is None else exact + values_of(kind.element)[trial.zero_points]


# Values for some fields of `Choices`, and the lawful ones for each question that a subject may answer its own way.
Answer = Mapping[str, Any]
Questions = dict[str, list[Answer]]


def question(name: str, values: Iterable[Any]) -> Questions:
    return {name: [{name: value} for value in values]}
