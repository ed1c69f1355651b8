"""`f(x) -> codes`: floats to the codes of a bare element, one per byte."""

from conformance._casts.checker import CastChecker
from conformance._casts.options import KEYWORDS


class EncodeChecker(CastChecker):
    keywords = KEYWORDS["encode"]
