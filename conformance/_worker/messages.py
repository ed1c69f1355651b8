"""What passes between the engine and a worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from conformance._core.case import Case, Outputs
from conformance._core.subject import Subject
from conformance._core.variants import Tuning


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
    # How many workers like this one the machine's memory and the GPU's can hold.
    room: int = 1


@dataclass(frozen=True, eq=False)
class Reply:
    """How one call ended. "skipped" means that the operands could not be built here, for want of memory."""

    kind: Literal["returned", "unsupported", "skipped", "exception", "wrong-return", "crash", "timeout"]
    outputs: Outputs = ()
    message: str = ""
    log: str = ""
    changed: tuple[str, ...] = ()
    overrun: tuple[str, ...] = ()
    # The call changed what the one before it returned.
    overwrote: bool = False
    ran_on: Mapping[str, str] | None = None
    notes: tuple[str, ...] = ()
    tunings: tuple[Tuning, ...] = ()
    # The process is fit for no further call, through no fault of the subject's.
    spoilt: bool = False
    # From a sweep: how many inputs it compared, and the suspect ones.
    compared: int = 0
    suspects: tuple[Case, ...] = ()

    @property
    def did_damage(self) -> bool:
        return bool(self.changed or self.overrun or self.overwrote)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Inputs too many to send, which the worker makes and compares on the device, one chunk a request.

    `function` is "module:name". The worker imports it and calls `function(subject_function, device, params, chunk)` for
    each chunk in `range(chunks)` that falls to this shard. It returns the number of inputs it compared and a few small
    `Case`s that hold the suspect ones; those are then judged, shrunk and diagnosed like any other case.
    """

    label: str
    function: str
    params: Mapping[str, Any]
    chunks: int
