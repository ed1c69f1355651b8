"""The rules for any block format, one scalar at a time, on top of the oracle. Imports nothing from mxref."""

import math
from fractions import Fraction
from typing import NamedTuple

from tests.ref import oracle

LARGEST = {"float32": 2.0**128 - 2.0**104, "bfloat16": 2.0**128 - 2.0**120, "float16": 65504.0, "e4m3": 448.0}


class Spec(NamedTuple):
    element: str
    rows: float
    length: float
    scale: str
    extra: str = ""
    unit: float = 1.0


def read(text):
    element, block, *rest = text.split(":")
    sizes = {"row": (1, math.inf), "tensor": (math.inf, math.inf)}.get(block) or map(int, block.split("x"))
    return Spec(element, *sizes, *rest)


def top_of(element):
    return oracle.INTEGERS[element][1] if element in oracle.INTEGERS else oracle.EVERY_FLOAT[element][3]


def block_of(spec, row, column):
    return int(row // spec.rows), int(column // spec.length)


def tensor_scale(values, spec):
    amax = max((abs(x) for x in values if math.isfinite(x)), default=0.0)
    return max(oracle.quotient(amax, top_of(spec.element) * spec.unit * 448), 2.0**-149) if amax else 1.0


def stored_value(wanted, scale):
    if scale in ("e4m3", "e8m0"):
        return oracle.decode(oracle.encode(wanted, scale, "up" if scale == "e8m0" else "nearest_even"), scale)
    return oracle.product(1.0, min(wanted, LARGEST[scale]), scale)


def quantize_block(block, spec, g=1.0):
    """The scale's value, the zero point's code, and the elements' codes."""
    if not all(map(math.isfinite, block)):
        return math.nan, 0, [0] * len(block)
    if spec.extra == "zero_point":
        return _with_zero_point(block, spec)
    amax, top = max(map(abs, block)), top_of(spec.element) * spec.unit
    if spec.scale == "e8m0" and not spec.extra:
        exponent = oracle.binade(Fraction(amax)) - oracle.binade(Fraction(top)) if amax else -127
        scale = 2.0 ** min(max(exponent, -127), 127)
        quotients = [x / scale for x in block]
    else:
        scale = stored_value(oracle.quotient(amax, oracle.product(top, g, "float32")) if amax else 1.0, spec.scale)
        divisor = oracle.product(scale, g, "float32")
        quotients = [oracle.quotient(x, divisor) if divisor else x * 0 for x in block]
    return scale, 0, [oracle.encode(max(q, -top) / spec.unit, spec.element) for q in quotients]


def _with_zero_point(block, spec):
    lowest, highest = oracle.INTEGERS[spec.element]
    low, high = min(*block, 0.0), max(*block, 0.0)
    wanted = 1.0
    if low < high:
        # Rounded to 24 bits, with no limit on the exponent.
        shift = 4 if high - low > 1 else 1
        span = oracle.round_fraction((Fraction(high) - Fraction(low)) / shift, "float32") * shift
        wanted = oracle.quotient(span, highest - lowest)
    scale = stored_value(wanted, spec.scale)

    def steps(x):
        return round(min(max(oracle.quotient(x, scale), -1000), 1000)) if scale else 0

    zero = min(lowest - steps(low), highest)
    codes = [oracle.encode(float(steps(x) + zero), spec.element) for x in block]
    return scale, oracle.encode(float(zero), spec.element), codes


def value(code, zero_point, scale, spec, g=1.0, dtype="float64"):
    element = oracle.decode(code, spec.element)
    if spec.extra == "zero_point":
        element -= oracle.decode(zero_point, spec.element)
    if not element or not scale or not math.isfinite(element + scale):
        return element * scale
    return oracle.round_fraction(Fraction(element) * Fraction(spec.unit) * Fraction(scale) * Fraction(g), dtype)
