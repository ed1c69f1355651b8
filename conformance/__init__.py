"""Check any kernel against the reference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance._asserting import assert_conforms
    from conformance._compile.custom import compile_kernel
    from conformance._core.results import Compilation
    from conformance._intervals import erf
    from conformance._operation import operation
    from conformance._pytest import as_tests
    from conformance._stages.formula.evaluation import may_round
    from conformance._subject import subject

__all__ = ["Compilation", "as_tests", "assert_conforms", "compile_kernel", "erf", "may_round", "operation", "subject"]

# Each is imported on first use, so that the command can start its worker before it spends seconds on imports.
_HOMES = {
    "Compilation": "_core.results",
    "as_tests": "_pytest",
    "assert_conforms": "_asserting",
    "compile_kernel": "_compile.custom",
    "erf": "_intervals",
    "may_round": "_stages.formula.evaluation",
    "operation": "_operation",
    "subject": "_subject",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
