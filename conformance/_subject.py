"""The `subject` decorator."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from conformance._core.case import VIEWS
from conformance._core.definition import Definition
from conformance._core.keywords import flag, positive
from conformance._core.subject import ARRAYS, DTYPES, Described, Subject, dtype_name
from conformance._core.variants import labelled
from conformance._operations import operation_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Registration:
    """A decorated function, and the modules whose top-level code was running when it was decorated, innermost first."""

    subject: Subject
    function: Callable[..., Any]
    instrumented: Callable[..., Any]
    modules: tuple[str, ...]
    variants: Mapping[str, Mapping[str, Any]]


_collectors: list[list[Registration]] = []


@contextlib.contextmanager
def collecting() -> Iterator[list[Registration]]:
    """Gather the subjects that are declared inside the block."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def is_collecting() -> bool:
    return bool(_collectors)


def subject(
    op: str | Definition,
    *formats: Described,
    name: str | None = None,
    device: object = None,
    dtypes: object = DTYPES,
    k_multiple: int | None = None,
    strided: bool | Iterable[str] = True,
    finite: bool = False,
    library: str | None = None,
    timeout: float | None = None,
    arrays: str = "torch",
    variants: Mapping[str, Iterable[Any]] | None = None,
    **options: Any,
) -> Callable[[_Function], _Function]:
    """Mark a function as an implementation of `op` on `formats`, for `mxcheck run`. The function is returned unchanged.

    Args:
        op: The name of a built-in operation, such as quantize or gemm, or what `operation` has made.
        formats: The element, format or layout, by its name or as a value from `mxref`; two formats for a GEMM.
        name: The name in results. The default is the function's.
        device: Where the operands live. The default is CUDA if present, else the CPU.
        dtypes: The floating-point dtypes that the function takes or returns, as names or torch dtypes.
        k_multiple: The last axis is a multiple of this. The default is the block size.
        strided: Whether views are passed too, or the names of the views to pass.
        finite: True leaves out NaN and Inf.
        library: The distribution under test, whose version goes into the result.
        timeout: The seconds that one call may take.
        arrays: What the function takes and returns: "torch", "numpy" or "jax".
        variants: Keyword arguments of the function and their values, as in {"tactic": range(8)}. Each is checked.
        options: The operation's own keywords, such as `scale_rule`, `accumulator` or `sizes`.
    """
    if callable(op) and not isinstance(op, Definition):
        raise TypeError(
            'subject needs arguments, as in @conformance.subject("quantize", "mxfp4"); '
            "a reference of your own needs @conformance.operation"
        )
    for keyword, text in (("name", name), ("library", library)):
        if text is not None and not (isinstance(text, str) and text):
            raise ValueError(f"{keyword}: expected a non-empty string, got {text!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e6):
        raise ValueError(f"timeout: expected a positive number of seconds, got {timeout!r}")
    arrays = _arrays(arrays, _device(device))
    values = labelled({} if variants is None else variants)
    operation = operation_of(
        Subject(
            op.name if isinstance(op, Definition) else op,
            formats,
            device=_device(device),
            dtypes=_dtypes(dtypes),
            k_multiple=0 if k_multiple is None else positive("k_multiple", k_multiple),
            # A JAX array has no strides.
            views=_views(strided) if arrays != "jax" else (),
            finite=flag("finite", finite),
            library=library,
            timeout=timeout,
            options=options,
            arrays=arrays,
            variants={keyword: list(by_label) for keyword, by_label in values.items()},
            definition=op if isinstance(op, Definition) else None,
        )
    )

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"subject: expected a function to decorate, got {function!r}")
        named = replace(operation.subject, name=name or getattr(function, "__name__", type(function).__name__))
        if _collectors:
            _collectors[-1].append(Registration(named, function, operation.wrap(function), _running_modules(), values))
        return function

    return register


def declare(op: str | Definition, formats: Sequence[Described], keywords: Mapping[str, Any]) -> Subject:
    """What the decorator makes of these arguments."""
    with collecting() as registrations:
        subject(op, *formats, **keywords)(declare)
    return registrations[0].subject


def _running_modules() -> tuple[str, ...]:
    frame: Any = sys._getframe()
    names = []
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            names.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return tuple(names)


def _device(device: object) -> str | None:
    if device is None:
        return None
    text = str(device).strip().lower()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ValueError(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return text


def _arrays(arrays: object, device: str | None) -> str:
    name = str(arrays).strip().lower()
    if name not in ARRAYS:
        raise ValueError(f"arrays: expected one of {', '.join(ARRAYS)}, got {arrays!r}")
    if name == "numpy" and device not in (None, "cpu"):
        raise ValueError(f"device: NumPy's arrays live on the CPU, got {device!r}")
    return name


def _dtypes(dtypes: object) -> tuple[str, ...]:
    listed = list(dtypes) if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    if not listed:
        raise ValueError(f"dtypes: expected at least one of {', '.join(DTYPES)}")
    names = {dtype_name(dtype) for dtype in listed}
    return tuple(name for name in DTYPES if name in names)


def _views(strided: object) -> tuple[str, ...]:
    if isinstance(strided, bool):
        return tuple(VIEWS) if strided else ()
    names = list(strided) if isinstance(strided, Iterable) and not isinstance(strided, str) else [strided]
    for name in names:
        if not isinstance(name, str) or name not in VIEWS:
            raise ValueError(f"strided: expected True, False or some of {', '.join(VIEWS)}, got {name!r}")
    return tuple(name for name in VIEWS if name in names)
