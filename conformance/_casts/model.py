"""The terms of the cast models: a dialect, a trial, a fault, and one run through the steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance._casts.causes import cause
from conformance._casts.kinds import Kind, through
from conformance._core.case import Array
from conformance._core.operation import Cause


@dataclass(frozen=True)
class Dialect:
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
    # The float32 steps of NVFP4, as keys of the tables in `nvfp4`.
    scale_step: str = "a/(6·g)"
    least_scale: str = "may be 0"
    element_step: str = "x/(s·g)"
    product_step: str = "exact"
    signed_zero: bool | None = None
    zero_block_scale: int | None = None
    # What the subject was seen to give such blocks. It binds only where a fault makes a block look empty.
    seen_zero_block_scale: int | None = None
    # No freedom under a NaN scale, beyond float32 and so on: only NaN payloads may differ from the reference.
    exact: bool = False


@dataclass(frozen=True, eq=False)
class Trial:
    """What went into a cast and what came out, as (rows, blocks, width); `scales` is (rows, blocks, 1).

    A narrowing cast is `given` float32 values and returns codes and the scales. A widening cast is given codes and the
    scales, and returns values, here in float32. `length` is the number of real columns. A bare element's
    scales are zero.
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

    @property
    def multiplier(self) -> np.float64:
        with np.errstate(all="ignore"):
            return 1 / np.float64(self.factor) if self.divides else np.float64(self.factor)

    def matrix(self, blocks: Array) -> Array:
        """A value for each element or each block, as (rows, columns)."""
        return np.broadcast_to(blocks, self.given.shape).reshape(len(self.given), -1)[:, : self.length]

    def sample(self, rows: Array, blocks: Array) -> "Trial":
        given, scales, actual = (array[rows, blocks][:, None] for array in (self.given, self.scales, self.actual))
        return replace(self, given=given, scales=scales, actual=actual, length=self.kind.width)


@dataclass(frozen=True, eq=False)
class Verdict:
    """The output nearest to the actual one that the model admits. A wrong scale makes its whole block `wrong`."""

    values: Array
    scales: Array
    wrong: Array
    wrong_scales: Array

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.wrong))


Bend = Callable[[Array, "Run"], Array]


@dataclass(frozen=True, eq=False)
class Fault:
    """One way to go wrong: it bends the values of some steps, changes the dialect, or changes the tensor scale."""

    cause: Cause
    bends: Mapping[str, Bend] = field(default_factory=dict)
    choices: Mapping[str, Any] = field(default_factory=dict)
    rescale: Callable[[float], float] | None = None
    # It bends a step after the faults that are not late, whichever was found first.
    late: bool = False
    # The lawful choice that it amounts to, if it were the subject's dialect.
    answer: Mapping[str, Any] = field(default_factory=dict)
    # Where it acts, if not everywhere.
    region: Callable[[Trial], Array] | None = None
    # Whether each block can be judged alone.
    local: bool = True
    # Its parameters were read off the output, so a few values that agree prove nothing.
    fitted: bool = False
    # It says only that a kind of input gives a kind of output, such as a number for NaN, and takes any such output.
    loose: bool = False
    # The inputs that a loose fault is about.
    domain: Callable[[Trial], Array] | None = None


def bending(slug: str, summary: str, **bends: Bend) -> Fault:
    return Fault(cause(slug, summary), bends)


def stored_in(dtype: str) -> Bend:
    return lambda values, _: through(values, dtype)


def fitted(fault: Fault) -> Fault:
    return replace(fault, fitted=True)


def late(fault: Fault) -> Fault:
    return replace(fault, late=True)


def across_blocks(fault: Fault) -> Fault:
    return replace(fault, local=False)


def loosely(
    slug: str, summary: str, domain: Callable[[Trial], Array], holds: Callable[[Trial], Array], *steps: str
) -> Fault:
    """In `steps`, take whatever the subject gave for the inputs in `domain`, wherever the summary `holds` of it."""

    def taking(step: str) -> Bend:
        def take(value: Array, run: "Run") -> Array:
            trial = run.trial
            return np.where(domain(trial) & holds(trial), trial.scales if step == "scale" else trial.actual, value)

        return take

    return Fault(cause(slug, summary), {step: taking(step) for step in steps}, loose=True, domain=domain)


class Run:
    """One pass of a trial through a model. `run[name]` is the value of an earlier step."""

    def __init__(self, trial: Trial, dialect: Dialect, faults: Sequence[Fault]) -> None:
        for fault in faults:
            trial = replace(trial, factor=fault.rescale(trial.factor)) if fault.rescale else trial
            dialect = replace(dialect, **fault.choices) if fault.choices else dialect
        self.trial, self.dialect, self.kind = trial, dialect, trial.kind
        self._faults = sorted(faults, key=lambda fault: (fault.loose, fault.late or fault.fitted))
        self._values: dict[str, Array] = {}

    def step(self, name: str, value: Array) -> Array:
        for fault in self._faults:
            if name in fault.bends:
                bent = fault.bends[name](value, self)
                value = np.where(fault.region(self.trial), bent, value) if fault.region else bent
        self._values[name] = value
        return value

    def __getitem__(self, name: str) -> Array:
        return self._values[name]

    def verdict(self, values: Array, scales: Array, wrong: Array) -> Verdict:
        wrong_scales = scales != self.trial.scales
        wrong = wrong | wrong_scales
        if self.trial.length % self.kind.width:
            wrong[:, -1, self.trial.length % self.kind.width :] = False
        return Verdict(values, scales, wrong, wrong_scales)


def commonest(values: Array) -> int | None:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]) if distinct.size else None


Model = Callable[[Trial, Dialect, Sequence[Fault]], Verdict]
