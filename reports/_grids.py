"""The two overviews: formats against operations, and compiled kernels against targets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from conformance._core.results import Compilation, SubjectRecord

from . import _wording

_T = TypeVar("_T")

# Operations that take the same kind of format share a grid; one grid for all would be mostly empty.
_FAMILIES = {
    "Element": ("encode", "decode"),
    "Block format": ("quantize", "dequantize"),
    "Layout": ("swizzle",),
    "Operands": ("gemm", "grouped_gemm"),
}


@dataclass(frozen=True)
class Grid(Generic[_T]):
    corner: str
    columns: list[str]
    rows: dict[str, list[list[_T]]]


def _grid(corner: str, columns: list[str], items: Iterable[_T], key: Callable[[_T], tuple[str, str]]) -> Grid[_T]:
    rows: dict[str, list[list[_T]]] = {}
    for item in items:
        row, column = key(item)
        if column in columns:
            rows.setdefault(row, [[] for _ in columns])[columns.index(column)].append(item)
    return Grid(corner, columns, rows)


def subject_grids(subjects: Sequence[SubjectRecord]) -> list[Grid[SubjectRecord]]:
    present = dict.fromkeys(subject.op for subject in subjects)
    families = {corner: [op for op in ops if op in present] for corner, ops in _FAMILIES.items()}
    families["Format"] = [op for op in present if not any(op in ops for ops in _FAMILIES.values())]
    ordered = sorted(subjects, key=lambda subject: subject.formats)
    return [
        _grid(corner, ops, ordered, lambda subject: (_wording.times(subject.formats) or "any", subject.op))
        for corner, ops in families.items()
        if ops
    ]


def compile_grid(entries: Sequence[Compilation]) -> Grid[Compilation]:
    targets = list(dict.fromkeys(entry.target for entry in entries))
    return _grid("Kernel", targets, entries, lambda entry: (entry.kernel, entry.target))
