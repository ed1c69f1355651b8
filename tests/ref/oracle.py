"""The number rules once more, one scalar at a time, in exact fractions. Imports nothing from mxref.

Rounding here searches a sorted list of an element's values; the reference works on exponents and tables.
"""

import math
from bisect import bisect_right
from fractions import Fraction
from functools import cache
from itertools import pairwise

# element: exponent bits, mantissa bits, bias, largest finite value
FLOATS = {
    "e2m1": (2, 1, 1, 6),
    "e2m3": (2, 3, 1, 7.5),
    "e3m2": (3, 2, 3, 28),
    "e4m3": (4, 3, 7, 448),
    "e5m2": (5, 2, 15, 57344),
}
# These have one zero, and NaN where -0 would be.
FNUZ = {"e4m3fnuz": (4, 3, 8, 240), "e5m2fnuz": (5, 2, 16, 57344)}
# Not built in: the tests describe them to mxref by their fields.
OWN = {"e1m6": (1, 6, 0, 127 / 32), "e2m2": (2, 2, 1, 7)}
EVERY_FLOAT = FLOATS | FNUZ | OWN
INTEGERS = {"int8": (-128, 127), "int4": (-8, 7), "uint4": (0, 15), "uint8": (0, 255)}
CODE_COUNTS = {
    "e2m1": 16,
    "e2m3": 64,
    "e3m2": 64,
    "e4m3": 256,
    "e5m2": 256,
    "e8m0": 256,
    "int8": 256,
    "int4": 16,
    "uint4": 16,
    "e4m3fnuz": 256,
    "e5m2fnuz": 256,
    "e1m6": 256,
    "e2m2": 32,
    "uint8": 256,
}
NAN_CODES = {"e4m3": 0x7F, "e5m2": 0x7E, "e8m0": 0xFF, "e4m3fnuz": 0x80, "e5m2fnuz": 0x80}
# format: element, what one unit of it counts, emax, fraction bits and significand of the largest value
MX = {
    "mxfp4": ("e2m1", 1, 2, 1, Fraction(3, 2)),
    "mxfp6_e2m3": ("e2m3", 1, 2, 3, Fraction(15, 8)),
    "mxfp6_e3m2": ("e3m2", 1, 4, 2, Fraction(7, 4)),
    "mxfp8_e4m3": ("e4m3", 1, 8, 3, Fraction(7, 4)),
    "mxfp8_e5m2": ("e5m2", 1, 15, 2, Fraction(7, 4)),
    "mxint8": ("int8", Fraction(1, 64), 0, 6, Fraction(127, 64)),
}
# dtype: fraction bits, least and largest normal exponent
IEEE = {"float64": (52, -1022, 1023), "float32": (23, -126, 127), "bfloat16": (7, -126, 127), "float16": (10, -14, 15)}


@cache
def power(exponent):
    return Fraction(2) ** exponent


def binade(magnitude):
    guess = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    return guess if power(guess) <= magnitude else guess - 1


def unbounded(code, element):
    """The magnitude a float code would have if no code were set aside for Inf and NaN."""
    if element == "e8m0":
        return power(code - 127)
    _, mantissa_bits, bias, _ = EVERY_FLOAT[element]
    field, mantissa = divmod(code, 2**mantissa_bits)
    fraction = Fraction(mantissa, 2**mantissa_bits)
    return (1 + fraction) * power(field - bias) if field else fraction * power(1 - bias)


@cache
def decode(code, element):
    if element in INTEGERS:
        return float(code if code <= INTEGERS[element][1] else code - CODE_COUNTS[element])
    if element == "e8m0":
        return math.nan if code == 255 else float(unbounded(code, element))
    if element in FNUZ and code == 0x80:
        return math.nan
    negative, rest = divmod(code, CODE_COUNTS[element] // 2)
    magnitude = unbounded(rest, element)
    if magnitude > EVERY_FLOAT[element][3]:
        magnitude = math.inf if (element, rest) == ("e5m2", 0x7C) else math.nan
    return -float(magnitude) if negative else float(magnitude)


@cache
def ladder(element):
    """Every magnitude and the first one out of range, then the midpoints. All are exact as floats."""
    if element in INTEGERS:
        rungs = [Fraction(n) for n in range(258)]
    else:
        largest = EVERY_FLOAT[element][3] if element in EVERY_FLOAT else power(127)
        rungs = [unbounded(0, element)]
        while rungs[-1] <= largest:
            rungs.append(unbounded(len(rungs), element))
    return [float(rung) for rung in rungs], [float((low + high) / 2) for low, high in pairwise(rungs)]


def goes_outward(rounding, negative):
    return rounding == "away" or rounding == ("down" if negative else "up")


def climb(magnitude, negative, element, rounding):
    rungs, midpoints = ladder(element)
    below = bisect_right(rungs, magnitude) - 1
    if below < 0 or below == len(midpoints) or rungs[below] == magnitude:
        return max(below, 0)
    if not rounding.startswith("nearest"):
        return below + goes_outward(rounding, negative)
    if magnitude != midpoints[below]:
        return below + (magnitude > midpoints[below])
    if rounding == "nearest_even":
        return below + (1 if element == "e8m0" else below % 2)
    return below + (rounding == "nearest_away")


def encode(x, element, rounding="nearest_even", saturate=True):
    """`x` is a float, or a Fraction other than zero."""
    negative = math.copysign(1, x) < 0 if isinstance(x, float) else x < 0
    sign = CODE_COUNTS[element] // 2 if negative and element in EVERY_FLOAT else 0
    if x != x or (element == "e8m0" and (x < 0 or (x == 0 and not saturate))):
        return NAN_CODES[element] | sign
    rung = climb(abs(x), negative, element, rounding)
    if element in INTEGERS:
        lowest, highest = INTEGERS[element]
        return min(max(-rung if negative else rung, lowest), highest) % CODE_COUNTS[element]
    top = len(ladder(element)[0]) - 2
    overflows = abs(x) == math.inf or rounding.startswith("nearest") or goes_outward(rounding, negative)
    code = rung if overflows and not saturate else min(rung, top)
    return 0 if code == 0 and element in FNUZ else code | sign


def round_fraction(exact, dtype):
    fraction_bits, emin, emax = IEEE[dtype]
    spacing = power(max(binade(abs(exact)), emin) - fraction_bits)
    magnitude = round(abs(exact) / spacing) * spacing
    rounded = math.inf if magnitude >= power(emax + 1) else float(magnitude)
    return -rounded if exact < 0 else rounded


@cache
def _rounded_product(x, y, dtype):
    return round_fraction(Fraction(x) * Fraction(y), dtype)


def product(x, y, dtype):
    """The product of two floats, rounded once."""
    if x == 0 or y == 0 or not math.isfinite(x + y):
        return x * y
    # Moving x's exponent over to y lets equal products share one cached answer.
    significand, exponent = math.frexp(abs(x))
    return math.copysign(_rounded_product(significand, math.ldexp(abs(y), exponent), dtype), x * y)


def quotient(x, y):
    """The float32 quotient of finite floats."""
    return x / y if x == 0 else round_fraction(Fraction(x) / Fraction(y), "float32")


def scale_byte(amax, format, rule):
    if not math.isfinite(amax) or amax == 0:
        return 0 if amax == 0 else 255
    _, _, emax, fraction_bits, top = MX[format]
    exponent = binade(Fraction(amax))
    f = Fraction(amax) / power(exponent)
    bumps = {"floor": False, "even": f >= 2 - power(-fraction_bits - 1), "round_up": f > top, "ceil": f > 1}
    bump = bumps[rule] if rule in bumps else f >= Fraction(rule)
    return min(max(exponent - emax + bump, -127), 127) + 127


def quantize_block(block, format, rule="floor", rounding="nearest_even"):
    if not all(map(math.isfinite, block)):
        return 255, [0] * len(block)
    element, unit = MX[format][:2]
    byte = scale_byte(max(map(abs, block)), format, rule)
    codes = [encode(Fraction(x) / (unit * power(byte - 127)) if x else x, element, rounding) for x in block]
    return byte, [129 if element == "int8" and code == 128 else code for code in codes]


def nvfp4_factor(values, order):
    amax = max((abs(x) for x in values if math.isfinite(x)), default=0.0)
    if amax == 0:
        return 1.0
    if order == "compressed_tensors":
        return min(product(quotient(1.0, amax), 2688.0, "float32"), float(power(128) - power(104)))
    return max(quotient(amax, 2688.0), 2.0**-149)


def quantize_nvfp4_block(block, factor, order):
    if not all(map(math.isfinite, block)):
        return 0x7F, [0] * len(block)
    amax = max(map(abs, block))
    if order == "torchao":
        byte = encode(max(quotient(quotient(amax, 6.0), factor), 2.0**-6), "e4m3")
        inverse = quotient(1.0, factor)
        multiplier = inverse if inverse == math.inf else quotient(inverse, decode(byte, "e4m3"))
        return byte, [encode(product(x, multiplier, "float32") if x else x, "e2m1") for x in block]
    if order == "modelopt":
        top = product(6.0, factor, "float32")
        byte = encode(0.0 if top == math.inf else quotient(amax, top), "e4m3") if amax else 0x38
        divisor = product(decode(byte, "e4m3"), factor, "float32")
    else:
        byte = encode(product(factor, quotient(amax, 6.0), "float32"), "e4m3") or 0x20
        divisor = quotient(decode(byte, "e4m3"), factor)
    return byte, [encode(quotient(x, divisor) if 0 < divisor < math.inf else x * 0, "e2m1") for x in block]
