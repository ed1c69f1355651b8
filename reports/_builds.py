"""Compilations summed up: there may be thousands, and most say the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance._core.results import Compilation

from . import _wording

_WORDS = {"fail": "failed", "ok": "compiled", "unsupported": "unsupported"}


def status(entries: Sequence[Compilation]) -> tuple[str, str]:
    """The worst status among one kernel's configurations on one target, and a few words for it."""
    for worst in ("fail", "ok"):
        if number := sum(entry.status == worst for entry in entries):
            return worst, _WORDS[worst] if len(entries) == 1 else f"{number}/{len(entries)} {_WORDS[worst]}"
    return "unsupported", "unsupported" if entries else ""


def resources(entry: Compilation) -> str:
    limit = f" of {entry.shared_limit:,}" if entry.shared_limit else ""
    stated = [
        entry.registers is not None and _wording.count(entry.registers, "register"),
        entry.spills and f"{entry.spills:,} B spilled",
        entry.shared and f"{entry.shared:,}{limit} B shared",
        entry.load_bits and f"{entry.load_bits}-bit loads",
        entry.store_bits and f"{entry.store_bits}-bit stores",
        entry.matrix,
    ]
    return ", ".join(str(part) for part in stated if part)


def peak(entries: Sequence[Compilation]) -> Compilation:
    """The most registers, spills and shared memory that any of the builds takes, and all their matrix instructions."""

    def most(name: str) -> int | None:
        return max((value for entry in entries if (value := getattr(entry, name)) is not None), default=None)

    matrix = ", ".join(dict.fromkeys(entry.matrix for entry in entries if entry.matrix))
    return Compilation(registers=most("registers"), spills=most("spills"), shared=most("shared"), matrix=matrix)


@dataclass(frozen=True)
class Refusal:
    """The builds that one reason stopped."""

    reason: str
    entries: list[Compilation]

    @property
    def where(self) -> str:
        kernels = ", ".join(dict.fromkeys(entry.kernel for entry in self.entries))
        return f"{kernels} for {', '.join(dict.fromkeys(entry.target for entry in self.entries))}"

    @property
    def configs(self) -> str:
        configs = list(dict.fromkeys(entry.config for entry in self.entries if entry.config))
        return "; ".join(configs[:3]) + (f"; and {len(configs) - 3:,} more" if len(configs) > 3 else "")


def refusals(entries: Sequence[Compilation], status: str) -> list[Refusal]:
    grouped: dict[str, list[Compilation]] = {}
    for entry in entries:
        if entry.status == status:
            grouped.setdefault(entry.reason or "", []).append(entry)
    return [Refusal(reason, group) for reason, group in grouped.items()]
