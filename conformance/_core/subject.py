"""The record of what a subject declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import mxref
from conformance._core.case import VIEWS
from conformance._core.definition import Definition
from conformance._core.numbers import FLOATS

DTYPES = tuple(FLOATS)
ARRAYS = ("torch", "numpy", "jax")
_DTYPE_SPELLINGS = {
    "fp32": "float32", "f32": "float32", "float": "float32", "bf16": "bfloat16",
    "fp16": "float16", "f16": "float16", "half": "float16",
}  # fmt: skip

# A built-in element, format or layout goes by its name, and one of the user's own by its value.
Described: TypeAlias = str | mxref.Element | mxref.Format | mxref.Layout


@dataclass(frozen=True)
class Subject:
    """Everything declared about a function, as plain data. The function itself stays in the worker."""

    op: str
    formats: tuple[Described, ...]
    name: str = ""
    device: str | None = None
    dtypes: tuple[str, ...] = DTYPES
    k_multiple: int = 0
    views: tuple[str, ...] = tuple(VIEWS)
    finite: bool = False
    library: str | None = None
    timeout: float | None = None
    # The operation's own keywords: dialect choices, accumulator, layouts, size limits. Absent means undeclared.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Set if `op` is the name of a user's own operation.
    definition: Definition | None = None
    arrays: str = "torch"
    # For each keyword of its variants, the labels of its values.
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def is_random(self) -> bool:
        """Whether two calls on one input may lawfully differ."""
        return self.options.get("rounding") == "stochastic"

    @property
    def format_names(self) -> tuple[str, ...]:
        return tuple(format if isinstance(format, str) else format.name for format in self.formats)


def dtype_name(dtype: object, argument: str = "dtypes") -> str:
    """The canonical name of float32, bfloat16 or float16, given as text or as a torch or NumPy dtype."""
    text = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    text = _DTYPE_SPELLINGS.get(text, text)
    if text not in DTYPES:
        raise ValueError(f"{argument}: unknown dtype {dtype!r}; expected one of {', '.join(DTYPES)}")
    return text
