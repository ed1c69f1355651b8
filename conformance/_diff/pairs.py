"""Two subjects of one operation: the cases that both take, and where their results differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.causes import Cause
from conformance._core.errors import InputError
from conformance._core.parameter import Parameter
from conformance._core.subject import Subject
from conformance._core.tensor import Tensor
from conformance._engine.caller import Attempt, Caller
from conformance._operations import operation_of


@dataclass(frozen=True, eq=False)
class Pair:
    """Both subjects' calls on one case."""

    case: Case
    attempts: tuple[Attempt, ...]

    @cached_property
    def results(self) -> list[list[Tensor]]:
        """Each subject's, in plain rows. Empty unless both gave results that can be read."""
        read = [call.referee.read(call.case, call.reply.outputs) for call in self.attempts if call.returned]
        readable = [tensors for tensors in read if not isinstance(tensors, Cause)]
        return readable if len(readable) == 2 else []

    @cached_property
    def places(self) -> list[Array]:
        """For each output, where the bits differ. Another scale counts for its whole block."""
        return [_places(*tensors) for tensors in zip(*self.results, strict=True)]

    @cached_property
    def differs(self) -> bool:
        first, second = self.attempts
        if not self.results:
            return first.reply.kind != second.reply.kind or first.differs(second)
        outputs = zip(first.referee.signature.outputs, second.referee.signature.outputs, *self.results, strict=True)
        return any(places.any() for places in self.places) or any(
            ours.returns_tensor_scale
            and _form(ours) == _form(theirs)
            and theirs.returns_tensor_scale
            and not np.array_equal(mine.tensor_scale, yours.tensor_scale, equal_nan=True)
            for ours, theirs, mine, yours in outputs
        )

    @property
    def share(self) -> float:
        return float(self.places[0].mean()) if self.results else float(self.differs)


def call_both(callers: tuple[Caller, ...], case: Case) -> Pair | None:
    """The case is in the form that `leader` takes. None if either subject refuses it."""
    first = leader(*(caller.referee.subject for caller in callers))
    led = callers[first].run(case)
    other = _translated(led, callers[1 - first]) if led.ran else None
    if other is None or not (followed := callers[1 - first].run(other)).ran:
        return None
    return Pair(case, (followed, led) if first else (led, followed))


def leader(*subjects: Subject) -> int:
    """One that picks its own tensor scale goes first, so that the other can be given the same."""
    picks = [any(output.returns_tensor_scale for output in operation_of(each).signature.outputs) for each in subjects]
    return int(np.argmax(picks))


def common_subject(*subjects: Subject) -> Subject:
    """The leader, within the limits of both."""
    first, second = subjects if leader(*subjects) == 0 else subjects[::-1]
    if (first.op, first.formats) != (second.op, second.formats) or _terms(first) != _terms(second):
        what = (f"{each.name} is {each.op} {' '.join(each.format_names)}" for each in subjects)
        raise InputError(f"{', and '.join(what)}; expected the same operation, with the same inputs and outputs")
    if not (dtypes := tuple(dtype for dtype in first.dtypes if dtype in second.dtypes)):
        raise InputError(f"{first.name} and {second.name} have no dtype in common")
    options = dict(first.options)
    for keyword, value in second.options.items():
        if keyword.endswith("_multiple"):
            options[keyword] = math.lcm(value, options.get(keyword, 1))
        elif keyword.startswith("max_"):
            options[keyword] = min(value, options.get(keyword, value))
    options |= {flag: False for flag in ("batched", "empty") if flag in options and not second.options.get(flag)}
    options["sizes"] = {
        ours.name: [size for size in ours.sizes or theirs.sizes if ours.fit(size) == theirs.fit(size) == size]
        for ours, theirs in zip(*(operation_of(each).signature.dimensions for each in subjects), strict=True)
        if ours.sizes or theirs.sizes
    }
    common = replace(
        first,
        dtypes=dtypes,
        k_multiple=math.lcm(first.k_multiple, second.k_multiple),
        views=tuple(view for view in first.views if view in second.views),
        finite=first.finite or second.finite,
        options=options,
    )
    try:
        return operation_of(common).subject
    except ValueError as error:
        raise InputError(f"{first.name} and {second.name} have no size in common: {error}") from None


def _terms(subject: Subject) -> list[object]:
    signature = operation_of(subject).signature
    return [(each.name, each.dims, each.kind) for each in (*signature.inputs, *signature.outputs)]


def _translated(led: Attempt, caller: Caller) -> Case | None:
    """With each tensor scale in the form that the other subject takes."""
    case = led.case
    for ours, theirs, factor in _tensor_scales(led, caller):
        if factor is None or (ours.returns_tensor_scale and not 0 < factor < np.inf):
            return None
        if _form(ours) != _form(theirs):
            multiplier = _multiplier(ours, factor.astype(np.float64))
            factor = 1 / multiplier if theirs.divides else multiplier / _multiplier(theirs, np.ones(()))
            if not np.all((factor > 2.0**-126) & (factor < 2.0**127)):
                return None
        case = case.with_arrays(**{str(theirs.given_tensor_scale): np.asarray(factor, np.float32)})
    return case


def _tensor_scales(led: Attempt, caller: Caller) -> Iterator[tuple[Parameter, Parameter, Array | None]]:
    signature, other = led.referee.signature, caller.referee.signature
    for ours, theirs in zip((*signature.inputs, *signature.outputs), (*other.inputs, *other.outputs), strict=True):
        if theirs.given_tensor_scale and ours.given_tensor_scale:
            yield ours, theirs, led.case.arrays[ours.given_tensor_scale]
        elif theirs.given_tensor_scale:
            read = led.referee.read(led.case, led.reply.outputs)
            yield ours, theirs, None if isinstance(read, Cause) else read[signature.outputs.index(ours)].tensor_scale


def _form(parameter: Parameter) -> tuple[bool, bool]:
    return parameter.divides, parameter.from_amax


def _multiplier(parameter: Parameter, factor: Array) -> Array:
    assert parameter.kind is not None
    if parameter.from_amax:
        return factor / (parameter.kind.max * parameter.kind.scale.max)
    return 1 / factor if parameter.divides else factor


def _places(first: Tensor, second: Tensor) -> Array:
    if first.kind != second.kind:
        ours, theirs = first.array.astype(np.float64), second.array.astype(np.float64)
        return np.asarray((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
    if first.codes.size != second.codes.size:
        return np.ones(1, bool)
    places = first.codes != second.codes.reshape(first.codes.shape)
    for mine, yours in ((first.scale_codes, second.scale_codes), (first.zero_points, second.zero_points)):
        if mine is not None:
            places |= first.kind.per_element(first.per_run(mine != yours), first.k)
    return np.asarray(places)
