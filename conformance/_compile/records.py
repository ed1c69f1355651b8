"""What is asked of one compilation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
