"""Numbers as people type and paste them."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

from conformance._core.errors import InputError

_DECIMAL = re.compile(r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,9})?f?", re.ASCII)
_HEX = re.compile(r"0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)(p[+-]?\d{1,9}f?)?", re.ASCII)
_POWER = re.compile(r"2(?:\^|\*\*)([+-]?\d{1,9})", re.ASCII)
_DOUBTFUL = re.compile(r"[+−-]?(\d+,\d+([eE][+-]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?),?", re.ASCII)
_LONGEST = 400


def words(arguments: Iterable[str]) -> list[str]:
    text = re.sub(r"(\^|\*\*)\(([^()]*)\)", r"\1\2", " ".join(arguments))
    return re.findall(r"[^\s,;\[\]()]+", text)


def with_doubtful_commas(arguments: Iterable[str]) -> list[str]:
    """What is read as a list, but may be one number with a decimal comma or with its thousands marked."""
    return [text for text in re.findall(r"[^\s;\[\]()]+", " ".join(arguments)) if _DOUBTFUL.fullmatch(text)]


def parse_number(word: str, *, narrowed_later: bool = False) -> float:
    """A decimal, a hex float, a power of two, NaN or Inf.

    If it is `narrowed_later`, an inexact decimal goes to its odd neighbour in float64, so that it is rounded only once.
    """
    text = word.lower().replace("−", "-")
    sign, text = (-1.0 if text[0] == "-" else 1.0, text[1:]) if text.startswith(("-", "+")) else (1.0, text)
    if len(text) > _LONGEST:
        raise InputError(f"a number has more than {_LONGEST} characters")
    if text in ("nan", "inf", "infinity"):
        return math.copysign(float(text), sign)
    if power := _POWER.fullmatch(text):
        text = f"0x1p{power[1]}"
    if _HEX.fullmatch(text):
        try:
            return sign * float.fromhex(text.removesuffix("f") if "p" in text else text)
        except OverflowError:
            return sign * math.inf
    if not _DECIMAL.fullmatch(text):
        raise InputError(f"{word!r} is not a number; expected one such as 1.25, -3e-5, 0x1.8p2, 2^-126, nan or inf")
    exact = Decimal(text.removesuffix("f"))
    value = float(exact)
    if narrowed_later and math.isfinite(value) and exact != Decimal(value) and value / math.ulp(value) % 2 == 0:
        value = math.nextafter(value, math.inf if exact > Decimal(value) else 0)
    return sign * value
