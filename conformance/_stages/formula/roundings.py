"""Which roundings a kernel may have, and the keyword `rounds`, which declares them."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from conformance._core.errors import InputError
from conformance._core.keywords import VARIES
from conformance._core.subject import dtype_name
from conformance._stages.formula.evaluation import Rounding

NONE = "none"


def rounds_keyword(keyword: str, value: object) -> str | None:
    """A list of names, or the printed text: "silu, result", "none" or "bfloat16: silu; float16: none"."""
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        value = ", ".join(value) or NONE
    if not isinstance(value, str):
        raise ValueError(f"{keyword}: expected the names of the values that the kernel rounds, got {value!r}")
    _parsed(value)
    return None if value == VARIES else value


def _parsed(text: str) -> dict[str, frozenset[str]]:
    """The sites by dtype, or under "" for any."""
    parsed = {}
    for part in text.split(";"):
        dtype, _, names = part.rpartition(":")
        parsed[dtype and dtype_name(dtype, "rounds")] = frozenset(map(str.strip, names.split(","))) - {NONE, ""}
    return parsed


def roundings(sites: Sequence[str], dtypes: Iterable[str], declared: str | None = None) -> list[Rounding]:
    """Those with the fewest steps first."""
    found = [Rounding()]
    for count in range(1, len(sites) + 1):
        found += [Rounding(dtype, frozenset(some)) for some in combinations(sites, count) for dtype in dtypes]
    wanted = _parsed(declared) if declared else {}
    for name in sorted(frozenset().union(*wanted.values()).difference(sites)):
        raise InputError(f"rounds: no value is called {name!r}; expected some of {', '.join((*sites, NONE))}")
    chosen = [(dtype, wanted[key]) for dtype in dtypes for key in (dtype, "") if key in wanted]
    return [Rounding(dtype, names) if names else Rounding() for dtype, names in chosen] or found
