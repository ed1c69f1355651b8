"""A known way to go wrong: a cause, and how it bends some steps of a stage's model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

import mxref
from conformance._core.case import Array
from conformance._core.causes import Cause, cause
from conformance._core.kind import Kind
from conformance._core.numbers import through

_Value = TypeVar("_Value")
# From a step's right value, and the `Steps` that hold the earlier ones, to the wrong value.
Bend = Callable[[Any, Any], Any]


@dataclass(frozen=True, eq=False)
class Bug:
    cause: Cause
    # By the name of the step.
    bends: Mapping[str, Bend] = field(default_factory=dict)
    # Lawful choices that it overrides.
    choices: Mapping[str, Any] = field(default_factory=dict)
    # The lawful choice that it amounts to, if it were the subject's dialect.
    answer: Mapping[str, Any] = field(default_factory=dict)
    # It bends a step after the bugs that are not late, whichever was found first.
    late: bool = False
    # Whether each block can be judged alone.
    local: bool = True
    # Its parameters were read off the output, so a few values that agree prove nothing.
    fitted: bool = False
    # It describes one case only, as a list of wrong rows does.
    one_case: bool = False
    # It says only that a kind of input gives a kind of output, such as a number for NaN, and takes any such output.
    loose: bool = False
    # Masks of a cast's values: where it acts, if not everywhere, and the inputs that a loose bug is about.
    region: Callable[[Any], Array] | None = None
    domain: Callable[[Any], Array] | None = None
    # An accumulator whose error bound holds for this bug on any data.
    envelope: mxref.Accumulator | None = None


class Steps:
    """One pass through a model under some bugs. `steps[name]` is the value of an earlier step.

    `kind` is that of the tensor that the pass reads or writes, `name` its parameter's, and `dtype` that of its floats.
    """

    def __init__(self, kind: Kind, dtype: np.dtype[Any], bugs: Sequence[Bug], name: str = "") -> None:
        self.kind, self.dtype, self.name = kind, dtype, name
        self._bugs = sorted(bugs, key=lambda bug: (bug.loose, bug.late or bug.fitted))
        self._values: dict[str, Any] = {}

    def step(self, name: str, value: _Value) -> _Value:
        for bug in self._bugs:
            if name in bug.bends:
                value = self._bent(bug, value, bug.bends[name](value, self))
        self._values[name] = value
        return value

    def bends(self, *names: str) -> bool:
        return any(name in bug.bends for bug in self._bugs for name in names)

    def __getitem__(self, name: str) -> Array:
        value: Array = self._values[name]
        return value

    def _bent(self, bug: Bug, right: Any, wrong: Any) -> Any:
        return wrong


def bending(slug: str, summary: str, **bends: Bend) -> Bug:
    return Bug(cause(slug, summary), bends)


def stored_in(dtype: DTypeLike) -> Bend:
    return lambda values, _: through(values, dtype)


def fitted(bug: Bug) -> Bug:
    return replace(bug, fitted=True)


def late(bug: Bug) -> Bug:
    return replace(bug, late=True)


def across_blocks(bug: Bug) -> Bug:
    return replace(bug, local=False)
