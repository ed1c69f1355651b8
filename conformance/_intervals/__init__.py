"""Interval arithmetic: NumPy code, run on `Interval`s, gives all that a float32 kernel may lawfully compute."""

from conformance._intervals.array import Interval, UnsupportedError, bounds_of, erf
from conformance._intervals.bounds import Bounds
from conformance._intervals.precision import Precision, using

__all__ = ["Bounds", "Interval", "Precision", "UnsupportedError", "bounds_of", "erf", "using"]
