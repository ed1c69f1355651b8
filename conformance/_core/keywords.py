"""Checks of the decorator's keywords. Each gives the canonical value, or raises an error that names the keyword."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

Check: TypeAlias = Callable[[str, Any], Any]
Keywords: TypeAlias = Mapping[str, Check]

# Each of them gets a case.
_MOST_SIZES = 256

VARIES = "varies"


def from_text(text: str) -> Any:
    """A keyword's value from its text: a flag, a number or a name."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text):
        return float(text) if "." in text else int(text)
    return text


def flag(keyword: str, value: object) -> bool:
    """A bool, or its text as a dialect prints it."""
    if isinstance(value, str) and value in ("true", "false"):
        return value == "true"
    if not isinstance(value, bool):
        raise ValueError(f"{keyword}: expected True or False, got {value!r}")
    return value


def positive(keyword: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{keyword}: expected a positive integer, got {value!r}")
    return value


def listed_sizes(keyword: str, value: object) -> dict[str, list[int]] | None:
    """For each dimension, one size or several, as a rising list."""
    if not isinstance(value, Mapping):
        raise TypeError(f'{keyword}: expected a dict such as {{"k": [2880, 4096]}}, got {value!r}')
    lists = {}
    for name, given in value.items():
        sizes = list(islice(given, _MOST_SIZES + 1)) if isinstance(given, Iterable) else [given]
        if not sizes or not all(np.issubdtype(type(size), np.integer) and size > 0 for size in sizes):
            raise ValueError(f"{keyword}: expected positive integers for {name}, got {given!r}")
        if len(sizes) > _MOST_SIZES:
            raise ValueError(f"{keyword}: {name} has over {_MOST_SIZES} sizes; declare its multiple and limit instead")
        lists[str(name)] = sorted(set(map(int, sizes)))
    return lists or None


def number(keyword: str, value: object) -> float:
    """A finite number from zero up, or its text as a dialect prints it."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str | Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"{keyword}: expected a finite number that is not negative, got {value!r}")


def one_of(keyword: str, value: object, known: Iterable[str]) -> str:
    """One of the names, whatever its case and punctuation."""

    def letters(name: object) -> str:
        return str(name).strip().lower().replace("-", "").replace("_", "")

    names = {letters(name): name for name in known}
    if not isinstance(value, str) or letters(value) not in names:
        raise ValueError(f"{keyword}: unknown name {value!r}; expected one of {', '.join(names.values())}")
    return names[letters(value)]


def named(*known: str) -> Check:
    return lambda keyword, value: one_of(keyword, value, known)


def some_of(*known: str) -> Check:
    """One name or several, as a sorted list. A text may hold several, between commas."""

    def check(keyword: str, value: object) -> list[str]:
        listed = value if isinstance(value, list | tuple | set | frozenset) else str(value).split(",")
        return sorted({one_of(keyword, name, known) for name in listed})

    return check


def or_varies(check: Check) -> Check:
    """`check`, or the word that a dialect prints where the subject keeps to no one choice. That leaves it free."""
    return lambda keyword, value: None if isinstance(value, str) and value == VARIES else check(keyword, value)


def only_if(applies: bool, check: Check, name: str, meant_for: str) -> Check:
    """`check`, or a refusal if the format called `name` has no such choice."""

    def refuse(keyword: str, value: object) -> None:
        raise ValueError(f"{keyword}: {name} has no such choice; it is for {meant_for}")

    return check if applies else refuse
