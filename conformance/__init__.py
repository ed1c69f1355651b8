"""Check any kernel against the reference."""

from conformance._asserting import assert_conforms
from conformance._compile.custom import compile_kernel
from conformance._core.results import Compilation
from conformance._pytest import as_tests
from conformance._subject import subject

__all__ = ["Compilation", "as_tests", "assert_conforms", "compile_kernel", "subject"]
