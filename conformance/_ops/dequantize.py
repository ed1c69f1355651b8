"""`f(data, scales, dtype) -> values`: a block format to floats."""

from conformance._casts.checker import CastChecker
from conformance._casts.options import KEYWORDS


class DequantizeChecker(CastChecker):
    keywords = KEYWORDS["dequantize"]
