"""`f(x) -> (data, scales)`: floats to a block format."""

from conformance._casts.checker import CastChecker
from conformance._casts.options import KEYWORDS


class QuantizeChecker(CastChecker):
    keywords = KEYWORDS["quantize"]
