"""What passes between the engine and a worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from conformance._core.case import Case, Outputs
from conformance._subject import Subject


class Poison(NamedTuple):
    """The byte that surrounds the operands, and the byte that fresh allocations hold."""

    guard: int
    fill: int


# 0xFF is NaN in every type that has one. A maximum can drop NaN, so the other byte is huge and finite in all of them.
NAN_POISON = Poison(0xFF, 0xFF)
HUGE_POISON = Poison(0x7B, 0x7B)
# For a sanitizer, which guard zones would blind: every tensor is an allocation of exactly its own size.
NO_POISON = Poison(-1, -1)


@dataclass(frozen=True)
class Listed:
    """A subject that a target offers. `device` is None if the one it asks for is absent.

    `declared_name` and `occurrence` find it again among subjects that were given the same name.
    """

    subject: Subject
    declared_name: str
    occurrence: int
    device: str | None
    library_version: str | None


@dataclass(frozen=True)
class Listing:
    subjects: tuple[Listed, ...]
    environment: Mapping[str, Any]
    # Modules that the fork server may import once, to spare each later worker the time.
    preload: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Reply:
    """How one call ended. "skipped" means that the operands could not be built here, for want of memory."""

    kind: Literal["returned", "unsupported", "skipped", "exception", "wrong-return", "crash", "timeout"]
    outputs: Outputs = ()
    message: str = ""
    log: str = ""
    changed: tuple[str, ...] = ()
    overrun: tuple[str, ...] = ()
    ran_on: Mapping[str, str] | None = None
    # From a sweep: how many inputs it compared, and the suspect ones.
    compared: int = 0
    suspects: tuple[Case, ...] = ()
