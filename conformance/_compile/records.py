"""What is asked of one compilation, and what came of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from conformance._compile.chips import Chip


@dataclass(frozen=True)
class Demands:
    """The least width of global loads and stores, and whether matrix instructions are due (None: if it has a dot).

    An alignment, in bits, is that of a misaligned operand. A wider access would fault, which no interpreter shows.
    """

    load_bits: int = 128
    store_bits: int = 128
    matrix: bool | None = None
    load_alignment: int | None = None
    store_alignment: int | None = None


@dataclass(frozen=True)
class Job:
    """One launch to compile. `selected`: its owner chose it for this chip, so a missing feature is a failure."""

    kernel: Any
    args: tuple[Any, ...]
    constants: Mapping[str, Any]
    config: str
    chip: Chip
    demands: Demands
    selected: bool = False

    @property
    def name(self) -> str:
        return str(self.kernel.__name__).strip("_").removesuffix("_kernel")


@dataclass(frozen=True)
class Compilation:
    """One kernel in one configuration, compiled for one target and not run. `spills` and `shared` are bytes."""

    kernel: str
    config: str
    target: str
    status: Literal["ok", "fail", "unsupported"]
    reason: str | None = None
    registers: int | None = None
    spills: int | None = None
    shared: int | None = None
    shared_limit: int | None = None
    load_bits: int | None = None
    store_bits: int | None = None
    matrix: str | None = None

    def __str__(self) -> str:
        facts = [
            self.registers is not None
            and f"{self.registers} registers, {self.spills} B spilled, {self.shared} B shared",
            self.load_bits and f"{self.load_bits}-bit loads",
            self.store_bits and f"{self.store_bits}-bit stores",
            self.matrix,
        ]
        verdict = "compiled, not run" if self.status == "ok" else f"{self.status}: {self.reason}"
        name, details = f"{self.kernel}({self.config})", ", ".join(str(fact) for fact in facts if fact)
        return f"{name} for {self.target}: {verdict}" + f" [{details}]" * bool(details)
