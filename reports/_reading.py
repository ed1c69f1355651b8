"""Turns parsed JSON into typed records. Every view reads through here, so none meets a control character."""

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NewType, TypeVar

Lines = NewType("Lines", str)
"""Text that keeps its line breaks and tabs. A plain `str` field is one line."""

_T = TypeVar("_T")
_LONGEST_LINE = 4000
_UNFIT = object()


def printable(text: str, keep: str = "") -> str:
    """Spell out what would act on a terminal, reorder a line or break XML, such as ESC as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def read(record: type[_T], raw: Mapping[str, Any]) -> _T:
    """Build a dataclass. Unknown keys are ignored; a missing key or a value of the wrong type leaves the default."""
    values = {name: convert(raw[name]) for name, convert in _fields(record).items() if raw.get(name) is not None}  # type: ignore[arg-type]
    return record(**{name: value for name, value in values.items() if value is not _UNFIT})


@cache
def _fields(record: type) -> dict[str, Callable[[Any], Any]]:
    return {name: _converter(hint) for name, hint in typing.get_type_hints(record).items()}


def _converter(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        present = _converter(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _converter(arguments[0])
        return lambda value: (
            [x for x in map(item, value) if x is not _UNFIT] if isinstance(value, list | tuple) else _UNFIT
        )
    if origin is dict:
        entry = _converter(arguments[1])
        return lambda value: (
            {_line(key): x for key, raw in value.items() if (x := entry(raw)) is not _UNFIT}
            if isinstance(value, Mapping)
            else _UNFIT
        )
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return lambda value: read(hint, value) if isinstance(value, Mapping) else _UNFIT
    return _SCALARS[hint]


def _line(value: Any) -> Any:
    if value is None:
        return _UNFIT
    text = str(value)
    return printable(text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "…")


_SCALARS: dict[Any, Callable[[Any], Any]] = {
    str: _line,
    Lines: lambda value: printable(str(value).replace("\r\n", "\n"), keep="\n\t"),
    bool: lambda value: value if isinstance(value, bool) else _UNFIT,
    int: lambda value: value if isinstance(value, int) and abs(value) < 2**128 else _UNFIT,
    float: lambda value: float(value) if isinstance(value, int | float) and abs(value) < 2**128 else _UNFIT,
}
