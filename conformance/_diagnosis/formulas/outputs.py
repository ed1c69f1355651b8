"""Holds one output to its bounds: floats directly, and codes through the judge of their cast."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from conformance._core.bug import Bug, Steps
from conformance._core.case import Array, Case, Outputs
from conformance._core.judgement import Judgement, Mismatch, Probe
from conformance._core.numbers import quietly, widen
from conformance._core.operation import Operation
from conformance._core.parameter import Parameter
from conformance._core.tensor import Tensor
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.casts.judge import CastJudge
from conformance._diagnosis.judge import Calls
from conformance._intervals import Bounds
from conformance._stages.cast.trial import Trial
from conformance._stages.formula.evaluation import Rounding
from conformance._stages.quantize.model import narrow
from conformance._stages.rounding import to_output

# A call whose outputs can be read, with their tensors.
Read: TypeAlias = tuple[Case, Outputs, Sequence[Tensor]]

# A float counts as forced if it is held to within one step of bfloat16.
_FORCED_WIDTH = 2.0**-7


class OutputCastJudge(CastJudge):
    """`carry` makes the fused subject answer cases of the cast, as nearly as it can."""

    def __init__(self, operation: Operation, carry: Callable[[Iterable[Case], Probe], Calls]) -> None:
        super().__init__(operation)
        self._carry = carry

    def probed(self, cases: Iterable[Case], probe: Probe) -> list[Trial]:
        return self.trials(self._carry(cases, probe))

    def compare(
        self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: CastDialect
    ) -> Judgement[CastDialect]:
        """No probe may have reached an output as small as the kernel's guard, so that is inferred when one comes."""
        judgement, choices = super().compare(case, outputs, results, dialect), dialect.choices
        trial = judgement.mismatch.detail if judgement.mismatch else None
        if trial is None or not self.stage.scaling.has_floors or choices.least_amax or choices.least_scale_value:
            return judgement
        if guard := self.inference.floor([trial], choices):
            guarded = super().compare(case, outputs, results, dialect.answered(guard))
            return judgement if guarded.mismatch else guarded
        return judgement


@dataclass(frozen=True, eq=False)
class Held:
    """One output beside its bounds: for floats rounded to their dtype, and for codes those of the cast's input."""

    parameter: Parameter
    bounds: Bounds
    result: Tensor
    mismatch: Mismatch | None
    # For codes: the call of a plain cast that this output amounts to, and that cast's dialect after it.
    call: tuple[Case, Outputs] | None = None
    dialect: CastDialect | None = None

    @property
    def wrong(self) -> int:
        """Not counting what is wrong beside the values, such as padding."""
        return self.mismatch.wrong if self.mismatch and self.mismatch.detail is not None else 0

    @quietly
    def wrong_places(self) -> Array:
        assert self.mismatch is not None
        found = self.mismatch.detail
        if self.dialect is not None:
            found = found.matrix(narrow(found, self.dialect.choices, self.dialect.conventions).wrong)
        return np.reshape(found, self.bounds.low.shape)

    @property
    def multiplier(self) -> float:
        """The tensor scale, in whichever form the subject has it."""
        factor = 1.0 if self.result.tensor_scale is None else np.float64(self.result.tensor_scale)
        if self.parameter.from_amax:
            return float(factor / self.result.kind.range)
        return float(1 / factor if self.parameter.divides else factor)

    def values(self) -> Array:
        """What the result stands for."""
        values = replace(self.result, tensor_scale=None).values() if self.call else widen(self.result.array)
        return np.asarray(values * self.multiplier).reshape(self.bounds.low.shape)

    def free(self) -> Array:
        """Where any result is lawful, which for codes is the whole block of such a value."""
        kind = self.result.kind
        if not (kind.scaled and self.bounds.is_free.any()):
            return self.bounds.is_free
        k = self.result.k
        runs = np.logical_or.reduceat(self.bounds.is_free.reshape(-1, k), np.arange(0, k, kind.width), axis=-1)
        blocks = self.result.per_run(kind.per_block(runs, np.logical_or))
        return kind.per_element(blocks, k).reshape(self.bounds.low.shape)

    @quietly
    def forced(self) -> Array:
        """Where the bounds leave one code under the stored scale, or a float as good as none."""
        low, high, kind = self.bounds.low, self.bounds.high, self.result.kind
        if self.call is None:
            return np.asarray(~(high - low > self.bounds.magnitude * _FORCED_WIDTH))
        scales = kind.per_element(self.result.factors(), self.result.k).reshape(low.shape)
        scales = scales * self.multiplier
        ends = [kind.table[kind.encode(np.nan_to_num(end / scales))] for end in (low, high)]
        return np.asarray(ends[0] == ends[1])


@quietly
def hold_floats(parameter: Parameter, bounds: Bounds, result: Tensor, bugs: Sequence[Bug]) -> Held:
    steps = Steps(result.kind, result.kind.dtype, bugs)
    lawful = bounds.moved(lambda end: to_output(steps, end))
    lawful = lawful.freed(np.isinf(lawful.magnitude) & np.isfinite(bounds.magnitude))
    wrong = outside(lawful, widen(result.array))
    count = int(np.count_nonzero(wrong))
    return Held(parameter, lawful, result, Mismatch(count, wrong.size, wrong) if count else None)


def outside(lawful: Bounds, actual: Array) -> Array:
    is_inside = np.where(np.isnan(lawful.low), np.isnan(actual), (lawful.low <= actual) & (actual <= lawful.high))
    return np.asarray(~is_inside & ~lawful.is_free)


@quietly
def with_zeros_of(result: Tensor, bounds: Bounds) -> Bounds:
    """Intervals do not follow the sign of an exact zero, so it is whichever the result has."""
    if not (is_zero := bounds.magnitude == 0).any():
        return bounds
    zeros = np.copysign(0.0, replace(result, tensor_scale=None).values()).reshape(is_zero.shape)
    return bounds.moved(lambda end: np.where(is_zero, zeros, end))


@quietly
def as_cast(parameter: Parameter, bounds: Bounds, case: Case, parts: Outputs) -> tuple[Case, Outputs]:
    """The call of a plain cast whose input lies within the bounds. Leading axes are folded into rows."""

    def matrix(array: Array) -> Array:
        return array.reshape(-1, array.shape[-1]) if array.ndim else array

    # The cast's input is a float32, so rounding the ends loses none of its values.
    ends = {"x": bounds.low}
    if not np.array_equal(bounds.low, bounds.high, equal_nan=True):
        # A block that is free must not pass for an empty one.
        ends = {"x": np.where(bounds.is_free, 1.0, bounds.middle), "low": bounds.low, "high": bounds.high}
    arrays = {name: matrix(values).astype(np.float32) for name, values in ends.items()}
    if name := parameter.given_tensor_scale:
        arrays["tensor_scale"] = case.arrays[name]
    return Case(arrays, label=case.label), parts if bounds.low.ndim == 2 else tuple(map(matrix, parts))


@dataclass(frozen=True, eq=False)
class Examined:
    """How each output of a call fares under one rounding and some bugs."""

    call: Read
    rounding: Rounding
    bugs: tuple[Bug, ...]
    held: Sequence[Held]

    @property
    def case(self) -> Case:
        return self.call[0]

    @property
    def wrong(self) -> int:
        return sum(each.wrong for each in self.held)

    @property
    def excused(self) -> int:
        """How many finite results pass only because the reference overflows there."""
        return sum(int(np.count_nonzero(each.free() & np.isfinite(each.values()))) for each in self.held)
