"""Keeps NumPy's BLAS on one thread while judging.

The products are small, and OpenBLAS's other threads spin after each one, on cores that the subject needs. On a busy
machine that doubled the CPU time of a run.
"""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from functools import cache
from typing import Any

_SYMBOLS = ("scipy_openblas_{}_num_threads64_", "scipy_openblas_{}_num_threads", "openblas_{}_num_threads")


@cache
def _controls() -> tuple[Any, Any] | None:
    """OpenBLAS's getter and setter, found through the extension that links it. None with any other BLAS."""
    with contextlib.suppress(ImportError, OSError):
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        for symbol in _SYMBOLS:
            with contextlib.suppress(AttributeError):
                return getattr(library, symbol.format("get")), getattr(library, symbol.format("set"))
    return None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    if (controls := _controls()) is None:
        yield
        return
    get_count, set_count = controls
    before = get_count()
    set_count(1)
    try:
        yield
    finally:
        set_count(before)
