"""Encoding and decoding single elements: the plain definitions, and the tables built from them."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mxref._arguments import Array, Codes, as_codes, as_floats
from mxref._rounding import round_to_integer, spacing_exponent
from mxref._tiles import map_elements
from mxref.formats import ROUNDINGS, Element, _look_up, _named, get_element

# Beyond every element's range, and far inside float64's.
_HUGE = 2.0**200
# The widest mantissa whose rounding the top half of a float32 decides.
TABLE_MANTISSA_BITS = 5


def encode(x: ArrayLike, element: str | Element, *, rounding: str = "nearest_even", saturate: bool = True) -> Codes:
    """Round each value once to `element` and return the codes, one per byte.

    With `saturate`, values beyond the range, Inf included, take the largest code of their sign. Without it they
    become Inf, or NaN where there is no Inf. NaN raises `ValueError` if the element has no code for it.
    """
    kind, values, mode = get_element(element), as_floats(x), get_rounding(rounding)
    if not saturate and kind.nan_code is None:
        raise ValueError(f"saturate: {kind.name} has neither Inf nor NaN to overflow to, so it always saturates")

    def encode_checked(piece: Array) -> Codes:
        if kind.nan_code is None and np.isnan(piece).any():
            raise ValueError(f"x: holds NaN, which has no code in {kind.name}")
        return encode_piece(widen(piece), kind, mode, saturate)

    with np.errstate(all="ignore"):
        return map_elements(encode_checked, values, np.uint8)


def decode(codes: ArrayLike, element: str | Element) -> NDArray[np.float32]:
    """The value of each code. Every one is exact in float32."""
    kind = get_element(element)
    return map_elements(value_table(kind).take, as_codes(codes, kind), np.float32)


def get_rounding(rounding: str) -> str:
    return _look_up(rounding, {**_named(ROUNDINGS), "nearest": "nearest_even"}, "rounding")


def widen(piece: Array) -> Array:
    """The same values as contiguous float32, or float64 if that is what they are."""
    return np.ascontiguousarray(piece, np.float64 if piece.dtype.itemsize == 8 else np.float32)


@cache
def value_table(element: Element) -> NDArray[np.float32]:
    """The value of every code, in code order."""
    codes = np.arange(1 << element.bits)
    sign_bit = element.signed << (element.bits - 1)
    if element.is_integer:
        values = codes - 2 * (codes & sign_bit)
    else:
        magnitude = codes & ~sign_bit
        field, fraction = np.divmod(magnitude, 1 << element.mantissa_bits)
        normal = field - element.bias >= element.emin
        significand = normal + fraction / (1 << element.mantissa_bits)
        values = np.ldexp(significand, np.maximum(field - element.bias, element.emin))
        values[magnitude > element.max_code] = np.nan
        if element.nonfinite == "ieee":
            values[magnitude == element.max_code + 1] = np.inf
        values = np.where(codes & sign_bit, -values, values)
        if element.nonfinite == "fnuz":
            values[sign_bit] = np.nan
    table: NDArray[np.float32] = values.astype(np.float32)
    table.flags.writeable = False
    return table


def encode_piece(x: Array, element: Element, rounding: str = "nearest_even", saturate: bool = True) -> Codes:
    """Encode a small float32 or float64 array. NaN gives 0 where it has no code."""
    if element.is_integer:
        return _encode_integer(x, element, rounding)
    if x.dtype == np.float32 and element.mantissa_bits <= TABLE_MANTISSA_BITS:
        return _code_table(element, rounding, saturate).take(_table_index(x), mode="wrap")
    return _encode_float(x.astype(np.float64, copy=False), element, rounding, saturate)


def _encode_integer(x: Array, element: Element, rounding: str) -> Codes:
    clamped = np.clip(x, element.min, element.max)
    clamped[np.isnan(clamped)] = 0
    codes: Codes = round_to_integer(clamped, rounding).astype(np.int16).astype(np.uint8)
    return codes & np.uint8((1 << element.bits) - 1)


def _encode_float(x: Array, element: Element, rounding: str, saturate: bool) -> Codes:
    """The definition. Codes count the values upward, so a rounding that carries lands in the next binade."""
    negative, nan = np.signbit(x), np.isnan(x)
    bounded = np.clip(np.where(nan, 0, x), -_HUGE, _HUGE)
    exponent = spacing_exponent(bounded, element.mantissa_bits, element.emin)
    steps = np.abs(round_to_integer(np.ldexp(bounded, -exponent), rounding)).astype(np.int32)
    binade = exponent + element.mantissa_bits - element.emin
    codes = (binade << element.mantissa_bits) + steps
    if not element.has_zero:
        codes = np.maximum(codes - 1, 0)
        nan |= (x == 0) & (not saturate)
    if not element.signed:
        nan |= x < 0
        codes[nan] = 0

    # As in IEEE 754, a finite value rounded toward zero never overflows.
    inward = {"toward_zero": True, "up": negative, "down": ~negative}.get(rounding, False)
    codes = np.minimum(codes, element.max_code + np.where(saturate | (inward & np.isfinite(x)), 0, 1))
    if element.nan_code is None:
        negative &= ~nan
    else:
        codes[nan] = element.nan_code
    if element.nonfinite == "fnuz":
        negative &= (codes != 0) & (codes != element.nan_code)
    if element.signed:
        codes += negative << (element.bits - 1)
    return np.asarray(codes, np.uint8)


def _table_index(x: NDArray[np.float32]) -> NDArray[np.uint32]:
    """The top 16 bits, the last of them set if any lower bit is. That keeps six fraction bits and a sticky bit."""
    bits = x.view(np.uint32)
    index = bits & np.uint32(0xFFFF)
    index += np.uint32(0xFFFF)
    index |= bits
    index >>= np.uint32(16)
    return index


def every_top_half() -> NDArray[np.float64]:
    """The float32 values whose low 16 bits are zero, in the order of their high 16 bits."""
    with np.errstate(invalid="ignore"):
        return (np.arange(1 << 16, dtype=np.uint32) << np.uint32(16)).view(np.float32).astype(np.float64)


@cache
def _code_table(element: Element, rounding: str, saturate: bool) -> Codes:
    return _encode_float(every_top_half(), element, rounding, saturate)
