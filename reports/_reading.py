"""Turns parsed JSON into the typed records. Every view reads through here, so none meets a control character."""

import contextlib
from collections.abc import Mapping
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from conformance._core.results import SCHEMA, Compilation, Results

_LONGEST_LINE = 4000
# The keys whose text keeps its line breaks and tabs. Any other text is one line.
_PARAGRAPHS = ("script", "log", "reason")
_UNFIT = object()


def read_results(raw: Mapping[str, Any], argument: str = "results") -> Results:
    if not isinstance(raw, Mapping):
        raise TypeError(f"{argument}: expected the parsed results.json (a dict), got {type(raw).__name__}")
    if raw.get("schema") != SCHEMA:
        raise ValueError(f"{argument}: expected schema {SCHEMA}, got {raw.get('schema')!r}")
    results: Results = _salvage(_harmless(raw), Results)
    return results


def _harmless(value: Any, key: object = None) -> Any:
    if isinstance(value, str):
        if key in _PARAGRAPHS:
            return _printable(value.replace("\r\n", "\n"), keep="\n\t")
        return _printable(value if len(value) <= _LONGEST_LINE else value[:_LONGEST_LINE] + "…")
    if isinstance(value, list | tuple):
        return [_harmless(item) for item in value]
    if isinstance(value, Mapping):
        return {_harmless(name): _harmless(item, name) for name, item in value.items() if item is not None}
    return value


def _printable(text: str, keep: str = "") -> str:
    """Spell out what would act on a terminal, reorder a line or break XML, such as ESC as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def _salvage(value: Any, hint: Any) -> Any:
    """As much of the value as fits the type, so that the views show whatever a file does hold."""
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(value, hint)
    if NoneType in get_args(hint):
        return _salvage(value, get_args(hint)[0])
    if hint is str and isinstance(value, int | float):
        return str(value)
    if get_origin(hint) is list and isinstance(value, list):
        items = (_salvage(item, get_args(hint)[0]) for item in value)
        return [item for item in items if item is not _UNFIT]
    is_record = hint is Compilation or isinstance(hint, msgspec.StructMeta)
    if is_record and isinstance(value, dict):
        hints = get_type_hints(hint, include_extras=True)
        fields = {name: _salvage(value[name], hints[name]) for name in value.keys() & hints.keys()}
        return hint(**{name: item for name, item in fields.items() if item is not _UNFIT})
    return _UNFIT
