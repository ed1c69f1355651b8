"""Check any kernel against the reference."""

from conformance._compile.custom import compile_kernel
from conformance._compile.records import Compilation
from conformance._subject import subject

__all__ = ["Compilation", "compile_kernel", "subject"]
