"""Runs a reference on intervals, in the process that has it."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance._intervals import Bounds, Interval, Precision, bounds_of, using


@dataclass(frozen=True)
class Rounding:
    """Which of the values that may be rounded are, and to what. `sites` holds their names."""

    dtype: str = "float32"
    sites: frozenset[str] = frozenset()

    def apply(self, site: str, bounds: Bounds) -> Bounds:
        return bounds.rounded(self.dtype) if site in self.sites else bounds


@dataclass(frozen=True)
class Request:
    """`inputs` are in order, with integers as plain arrays. `choices` are keyword arguments of the reference."""

    inputs: Sequence[Bounds | Array]
    rounding: Rounding
    precision: Precision
    choices: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """`sites` names each `may_round` that was met."""

    outputs: Sequence[Bounds]
    sites: tuple[str, ...]


@dataclass
class _Pass:
    rounding: Rounding
    # The name of each site, by the calls that lead to it.
    sites: dict[object, str] = field(default_factory=dict)


_pass: ContextVar[_Pass | None] = ContextVar("pass", default=None)


def may_round(value: Any, name: str | None = None) -> Any:
    """Mark a value in an operation's reference that a kernel may round to its 16-bit dtype.

    Whether the kernel does is inferred, and printed under `name`, or else under the line's number. Called outside a
    check, it returns the value as it is.
    """
    if (current := _pass.get()) is None:
        return value
    site = name or _place(sys._getframe(1), current)
    current.sites.setdefault(name or site, site)
    return Interval(current.rounding.apply(site, bounds_of(value)))


def is_rounded(name: str) -> bool:
    """For a reference whose steps come in another order if the kernel rounds this value."""
    current = _pass.get()
    return current is not None and current.sites.setdefault(name, name) in current.rounding.sites


def _place(frame: FrameType, current: _Pass) -> str:
    """A helper that is called from two places has two sites, and a loop has one."""
    calls = []
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code is evaluate.__code__:
            break
        calls.append((outer.f_code, outer.f_lasti))
    if (key := tuple(calls)) not in current.sites:
        name, count = f"line {frame.f_lineno}", 1
        while name in current.sites.values():
            count += 1
            name = f"line {frame.f_lineno} #{count}"
        current.sites[key] = name
    return current.sites[key]


def evaluate(reference: Callable[..., Any], request: Request) -> Evaluation:
    """Whatever goes wrong in the reference becomes an InputError of one line that points at it."""
    arguments = [Interval(each.moved(np.copy)) if isinstance(each, Bounds) else each.copy() for each in request.inputs]
    token = _pass.set(current := _Pass(request.rounding))
    try:
        with using(request.precision), np.errstate(all="ignore"):
            result = reference(*arguments, **request.choices)
        results = result if isinstance(result, tuple | list) else [result]
        if any(each is None for each in results):
            raise TypeError("it returns None")
        outputs = [bounds_of(each).moved(np.asarray) for each in results]
    except Exception as error:
        shapes = ", ".join(str(each.shape) for each in arguments)
        problem = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"the reference fails{_where(reference, error)}, on shapes {shapes}: {problem}") from None
    finally:
        _pass.reset(token)
    return Evaluation(outputs, tuple(dict.fromkeys(current.sites.values())))


def _where(reference: Callable[..., Any], error: Exception) -> str:
    if (code := getattr(reference, "__code__", None)) is None:
        return ""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [code.co_firstlineno, *(frame.lineno for frame in frames if frame.filename == code.co_filename)]
    return f" at {Path(code.co_filename).name}, line {lines[-1]}"
