"""What the command line names: a file, a module or an adapter, and which of its subjects."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance._core.errors import InputError
from conformance.adapters import ADAPTERS, get_adapter

DEFAULT_TARGET = "mxgpu"


@dataclass(frozen=True)
class Target:
    """`text` is what the user wrote, less `:pick`. `location` is a file's absolute path or a module's name."""

    text: str
    location: str
    is_file: bool
    pick: str | None = None

    @property
    def is_triton(self) -> bool:
        """Whether Triton itself is under test, so that its interpreter's faults are findings."""
        return self.location == ADAPTERS["triton"].module


def parse_target(text: str) -> Target:
    """Read `FILE.py`, `MODULE` or `ADAPTER`, each with an optional `:SUBJECT`."""
    where, pick = _split(text)
    if adapter := get_adapter(where):
        if missing := adapter.missing():
            raise InputError(f"the {adapter.name} adapter needs {', '.join(missing)}: {adapter.install}")
        return Target(adapter.name, adapter.module, False, pick)
    path = Path(where).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".py":
            raise InputError(f"{where} is not a Python file")
        return Target(where, str(path.resolve()), True, pick)
    if not where.endswith(".py") and all(part.isidentifier() for part in where.split(".")):
        return Target(where, where, False, pick)
    if where and path.is_dir():
        raise InputError(f"{where} is a folder; name the Python files in it that hold subjects")
    raise InputError(f"no such file: {where!r}; a target is a file, a module or one of {', '.join(ADAPTERS)}")


def _split(text: str) -> tuple[str, str | None]:
    if Path(text).is_file():
        return text, None
    where, colon, pick = text.partition(".py:")
    if colon:
        return f"{where}.py", pick.lstrip(":") or None
    where, _, pick = text.partition(":")
    return where, pick or None


def importable_name(path: Path) -> tuple[Path, str]:
    """The folder from which a file can be imported, and its module's name from there."""
    root, package = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, package = root.parent, [root.name, *package]
    return root, ".".join([*package, path.stem.replace(".", "_")])


def picked(names: Sequence[str], pick: str | None) -> list[str]:
    """The names that `TARGET:pick` means: that very name, or else those that match it as a glob."""
    if pick is None:
        return list(names)
    return [pick] if pick in names else [name for name in names if fnmatch.fnmatchcase(name, pick)]


def selected(name: str, expressions: Sequence[str]) -> bool:
    """Whether any `-k` expression holds. Terms are substrings or globs, joined by `and`, `or` and `not`."""
    return not expressions or any(
        all(_holds(name.lower(), term.strip()) for term in alternative.split(" and "))
        for expression in expressions
        for alternative in expression.lower().split(" or ")
    )


def _holds(name: str, term: str) -> bool:
    if term.startswith("not "):
        return not _holds(name, term[4:].strip())
    return term in name or fnmatch.fnmatchcase(name, term)
