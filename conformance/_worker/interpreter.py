"""Triton's interpreter around one call: it is repaired and watched, and its own limits are told from the kernel's."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

INTERPRETER_LIMIT = "Triton's interpreter cannot run"
_MODULE = "triton.runtime.interpreter"
_REPAIRS = "conformance._worker.repairs"
_TESTED_VERSIONS = ("3.6.", "3.7.", "3.8.")
# These only pass a kernel's call on, so an error in them is one in its arguments.
_CALLERS = ("InterpretedFunction.__call__", "_AsCompiled.call")
_FEATURES = {"create_inline_asm": "inline assembly", "create_extern_elementwise": "external functions"}


class InterpreterLimitError(Exception):
    """The call says nothing about the kernel, for better or worse."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{INTERPRETER_LIMIT} {what}; check this subject on a GPU")


def is_interpreting() -> bool:
    return _MODULE in sys.modules and bool(sys.modules["triton"].knobs.runtime.interpret)


class Interpretation:
    """What the interpreter did during one call."""

    def __init__(self) -> None:
        self.launched = False
        self.notes: list[str] = []

    @contextlib.contextmanager
    def running(self, as_it_is: bool) -> Iterator[None]:
        """With `as_it_is`, the interpreter is itself under test, and is only watched."""
        if not is_interpreting():
            yield
        elif as_it_is:
            with self._watched():
                yield
        else:
            with self._repaired(), self._watched():
                yield

    @contextlib.contextmanager
    def _repaired(self) -> Iterator[None]:
        version, repairs = sys.modules["triton"].__version__, None
        with contextlib.suppress(AttributeError):
            repairs = importlib.import_module(_REPAIRS).repair()
        try:
            with repairs or contextlib.nullcontext():
                yield
        except Exception as error:
            if what := _unrunnable(error):
                raise InterpreterLimitError(what) from error
            if repairs or not self.launched:
                raise
        if self.launched and not repairs:
            raise InterpreterLimitError(f"a kernel faithfully, as mxcheck's repairs do not fit Triton {version}")
        if self.launched and not version.startswith(_TESTED_VERSIONS):
            self.notes.append(f"mxcheck's repairs to the interpreter have not been tested with Triton {version}.")

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        function = sys.modules[_MODULE].InterpretedFunction
        launch = function.run

        def launching(*args: Any, **kwargs: Any) -> Any:
            self.launched = True
            return launch(*args, **kwargs)

        with mock.patch.object(function, "run", launching):
            yield


def _unrunnable(error: BaseException) -> str | None:
    """What the interpreter lacks, if the error comes from that and a compiled kernel would not have met it."""
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
    frames = [(frame.f_globals.get("__name__", ""), frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    # What NumPy raises belongs to whoever called it.
    module, frame = next(entry for entry in reversed(frames) if not entry[0].startswith("numpy."))
    if isinstance(error, AssertionError):
        return None
    if module == "triton.runtime.driver":
        is_gluon = any("Gluon" in type(each.f_locals.get("self")).__name__ for _, each in frames)
        return "Gluon" if is_gluon else "code that asks for the GPU's driver"
    if module == _REPAIRS and isinstance(error, NotImplementedError):
        return str(error)
    is_inside = module in (_MODULE, _REPAIRS) and frame.f_code.co_qualname not in _CALLERS
    if is_inside or _is_for_a_stand_in(error, module):
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"
        return _FEATURES.get(frame.f_code.co_name, f"this kernel ({type(error).__name__} in {place}: {error})")
    return None


def _is_for_a_stand_in(error: BaseException, module: str) -> bool:
    """The interpreter's objects have fewer attributes than the compiler's, and its constexpr is a bare value."""
    if not isinstance(error, AttributeError):
        return False
    is_constexpr = isinstance(error.obj, int | float | str) and error.name == "value"
    return is_constexpr or type(error.obj).__module__ == _MODULE or module.startswith("triton.language.")
