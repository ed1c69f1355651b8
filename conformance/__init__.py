"""Check any kernel against the reference."""

from conformance._asserting import assert_conforms
from conformance._compile.custom import compile_kernel
from conformance._core.results import Compilation
from conformance._intervals import erf
from conformance._operation import operation
from conformance._pytest import as_tests
from conformance._stages.formula.evaluation import may_round
from conformance._subject import subject

__all__ = ["Compilation", "as_tests", "assert_conforms", "compile_kernel", "erf", "may_round", "operation", "subject"]
