"""The `subject` decorator and the record of what it declares."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from conformance._core.case import VIEWS
from conformance._core.operation import Checker
from conformance._ops import canonical_operation, checker_class

_Function = TypeVar("_Function", bound=Callable[..., Any])

DTYPES = ("float32", "bfloat16", "float16")
_DTYPE_SPELLINGS = {
    "fp32": "float32", "f32": "float32", "float": "float32", "bf16": "bfloat16",
    "fp16": "float16", "f16": "float16", "half": "float16",
}  # fmt: skip
_COMMON_KEYWORDS = ("name", "device", "dtypes", "k_multiple", "strided", "finite", "library", "timeout")


@dataclass(frozen=True)
class Subject:
    """Everything declared about a function, as plain data. The function itself stays in the worker."""

    op: str
    formats: tuple[str, ...]
    name: str = ""
    device: str | None = None
    dtypes: tuple[str, ...] = DTYPES
    k_multiple: int = 0
    views: tuple[str, ...] = tuple(VIEWS)
    finite: bool = False
    library: str | None = None
    timeout: float | None = None
    # The operation's own keywords: dialect choices, accumulator, layouts, size limits. Absent means undeclared.
    options: Mapping[str, Any] = field(default_factory=dict)

    def checker(self) -> Checker:
        return checker_class(self.op)(self)


@dataclass(frozen=True)
class Registration:
    """A decorated function, and the modules whose top-level code was running when it was decorated, innermost first."""

    subject: Subject
    function: Callable[..., Any]
    instrumented: Callable[..., Any]
    modules: tuple[str, ...]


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
    op: str,
    *formats: str,
    name: str | None = None,
    device: object = None,
    dtypes: object = DTYPES,
    k_multiple: int | None = None,
    strided: bool | Iterable[str] = True,
    finite: bool = False,
    library: str | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Callable[[_Function], _Function]:
    """Mark a function as an implementation of `op` on `formats`, for `mxcheck run`. The function is returned unchanged.

    Args:
        op: encode, decode, quantize, dequantize, swizzle, gemm or grouped_gemm.
        formats: The element, format or layout; two formats for a GEMM.
        name: The name in results. The default is the function's.
        device: Where the operands live. The default is CUDA if present, else the CPU.
        dtypes: The floating-point dtypes that the function takes or returns, as names or torch dtypes.
        k_multiple: The last axis is a multiple of this. The default is the block size.
        strided: Whether views are passed too, or the names of the views to pass.
        finite: True leaves out NaN and Inf.
        library: The distribution under test, whose version goes into the result.
        timeout: The seconds that one call may take.
        options: The operation's own keywords, such as `scale_rule` or `accumulator`.
    """
    if callable(op):
        raise TypeError('subject needs arguments, as in @conformance.subject("quantize", "mxfp4")')
    op = canonical_operation(op)
    checker = checker_class(op)
    for keyword in options:
        if keyword not in checker.keywords:
            known = ", ".join((*_COMMON_KEYWORDS, *checker.keywords))
            raise TypeError(f"{keyword}: not a keyword of {op} subjects; expected one of {known}")
    for keyword, text in (("name", name), ("library", library)):
        if text is not None and not (isinstance(text, str) and text):
            raise ValueError(f"{keyword}: expected a non-empty string, got {text!r}")
    if k_multiple is not None and (type(k_multiple) is not int or k_multiple < 1):
        raise ValueError(f"k_multiple: expected a positive integer, got {k_multiple!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e6):
        raise ValueError(f"timeout: expected a positive number of seconds, got {timeout!r}")
    if not isinstance(finite, bool):
        raise ValueError(f"finite: expected True or False, got {finite!r}")
    declared = checker.declare(
        Subject(
            op,
            formats,
            device=_device(device),
            dtypes=_dtypes(dtypes),
            k_multiple=k_multiple or 0,
            views=_views(strided),
            finite=finite,
            library=library,
            timeout=timeout,
            options={keyword: value for keyword, value in options.items() if value is not None},
        )
    )

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"subject: expected a function to decorate, got {function!r}")
        named = replace(declared, name=name or getattr(function, "__name__", type(function).__name__))
        if _collectors:
            _collectors[-1].append(
                Registration(named, function, checker.instrument(function, options), _running_modules())
            )
        return function

    return register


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


def dtype_name(dtype: object, argument: str = "dtypes") -> str:
    """The canonical name of float32, bfloat16 or float16, given as text or as a torch or NumPy dtype."""
    text = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    text = _DTYPE_SPELLINGS.get(text, text)
    if text not in DTYPES:
        raise ValueError(f"{argument}: unknown dtype {dtype!r}; expected one of {', '.join(DTYPES)}")
    return text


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
