"""Checks of the decorator's keywords. Each gives the canonical value, or raises an error that names the keyword."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Check: TypeAlias = Callable[[str, Any], Any]
Keywords: TypeAlias = Mapping[str, Check]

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
