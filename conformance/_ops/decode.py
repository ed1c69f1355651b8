"""`f(codes, dtype) -> values`: the codes of a bare element to floats."""

from conformance._casts.checker import CastChecker
from conformance._casts.options import KEYWORDS


class DecodeChecker(CastChecker):
    keywords = KEYWORDS["decode"]
