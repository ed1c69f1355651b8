"""The TOML file in which a user accepts findings."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance._core.errors import InputError
from conformance._core.subject import Subject
from conformance._files.io import read_text
from conformance._files.saved import SavedCase, load_case

DEFAULT_FILE = "mxcheck-known.toml"
SCHEMA = 1
_MOST_BYTES = 2**22
_KEYS = ("case", "reason", "subject", "cause")


@dataclass(frozen=True, eq=False)
class Known:
    subject: str
    cause: str
    reason: str
    saved: SavedCase

    def covers(self, subject: Subject) -> bool:
        ours = self.saved.subject
        return (self.subject.casefold(), ours.op, ours.formats) == (
            subject.name.casefold(),
            subject.op,
            subject.formats,
        )


def load_known(path: Path | None, folder: Path = Path()) -> tuple[Known, ...]:
    """The entries of `path`, or else of the default file in `folder` if there is one."""
    if path is None:
        path = folder / DEFAULT_FILE
        if not path.exists():
            return ()
    try:
        document = _folded(tomllib.loads(read_text(path, _MOST_BYTES)), ("schema", "known"), path)
    except tomllib.TOMLDecodeError as error:
        hint = "; write paths with / or in 'single quotes'" if "\\" in str(error) or "hex" in str(error) else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    if (schema := document.get("schema", SCHEMA)) not in (SCHEMA, str(SCHEMA)):
        raise InputError(f"{path} has schema {schema!r}, and this version of mxcheck reads schema {SCHEMA}")
    entries = document.get("known", [])
    entries = [entries] if isinstance(entries, dict) else entries
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: each entry should be a [[known]] table")
    return tuple(_entry(entry, f"{path}, entry {number}", path.parent) for number, entry in enumerate(entries, 1))


def _folded(table: Mapping[str, Any], keys: tuple[str, ...], where: object) -> dict[str, Any]:
    """The table with its keys in lower case. A misspelt key must not pass in silence."""
    folded: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower()
        if key not in keys:
            raise InputError(f"{where}: unknown key {written!r}; expected one of {', '.join(keys)}")
        if key == "known" and isinstance(value, list) and isinstance(folded.get(key), list):
            value = folded[key] + value
        elif key in folded:
            raise InputError(f"{where}: {key} is given twice")
        folded[key] = value
    return folded


def _entry(table: Mapping[str, Any], where: str, folder: Path) -> Known:
    fields = _folded(table, _KEYS, where)
    for key in dict.fromkeys(("case", "reason", *fields)):
        if not (isinstance(fields.get(key), str) and fields[key].strip()):
            raise InputError(f'{where}: {key} needs some text, as in {key} = "..."')
    try:
        saved = load_case(folder / fields["case"].strip().replace("\\", "/"))
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    cause = fields.get("cause", saved.cause).strip().lower().replace("_", "-")
    if cause != saved.cause.replace("_", "-"):
        raise InputError(f"{where}: cause is {cause!r}, but the case was saved for {saved.cause!r}")
    return Known(fields.get("subject", saved.subject.name).strip(), saved.cause, fields["reason"].strip(), saved)
