"""`assert_conforms`: one result against the reference, with the diagnosis as the assertion's message."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance._core.arguments import case_of
from conformance._core.case import Array
from conformance._core.definition import Definition
from conformance._core.results import Cell
from conformance._core.subject import Described
from conformance._diagnosis.at_hand import Discrepancy, verify
from conformance._diagnosis.referee import Referee
from conformance._subject import declare

_MOST_ROWS = 8


def assert_conforms(
    op: str | Definition, *formats: Described, inputs: object, result: object, **keywords: Any
) -> Mapping[str, str]:
    """Raise AssertionError, naming the cause, unless `result` is lawful for `inputs`. Return the dialect that it shows.

    Args:
        op: The operation, as for `subject`.
        formats: Its element, format or layout; two formats for a GEMM.
        inputs: The tensors or arrays that a subject would get, in that order, then any bias, and then any tensor
            scales and zero points. One that has a declared layout is taken as swizzled, unless only plain rows have its
            shape. The output dtype is the result's. The first input may have any number of leading axes.
        result: What the kernel returned.
        keywords: The dialect, as for `subject`. What is not declared is inferred from this one result.
    """
    __tracebackhide__ = True
    referee = Referee(subject := declare(op, formats, keywords))
    operands, outputs = _arrays(inputs, "inputs"), _arrays(result, "result")
    if any(output is None for output in outputs):
        raise TypeError("result: expected tensors or arrays, got None")
    made = tuple(output for output in outputs if output is not None)
    case, made = case_of(referee.signature, operands, made)
    if any(not array.size for array in case.arrays.values()):
        raise ValueError("inputs: they are empty, so there is nothing to compare")
    referee.signature.call(case)
    if found := verify(referee, [(case, made)]):
        dialect = ", ".join(f"{name}={value}" for name, value in referee.describe().items())
        wrong, compared = found[0].mismatch.wrong, found[0].mismatch.compared
        title = f"{subject.op} {' × '.join(subject.format_names)}".strip()
        heading = f"{title}: {wrong:,} of {compared:,} values are wrong"
        raise AssertionError("\n\n".join([f"{heading} ({dialect})" if dialect else heading, *map(_described, found)]))
    return referee.describe()


def _arrays(values: object, argument: str) -> list[Array | None]:
    def converted(value: object) -> Array | None:
        # Whoever has a tensor has imported torch already.
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from conformance._worker.tensors import to_array

            return to_array(value)
        if isinstance(value, float | int) and not isinstance(value, bool):
            return np.array(value, np.float32)
        if value is None or isinstance(value, np.ndarray | np.generic):
            return value if value is None else np.asarray(value)
        # JAX's arrays, among others.
        if hasattr(value, "__array__"):
            return np.asarray(value)
        raise TypeError(f"{argument}: expected tensors or arrays, got a {type(value).__name__}")

    return [converted(value) for value in (values if isinstance(values, tuple | list) else [values])]


def _described(found: Discrepancy) -> str:
    lines = [f"{found.cause.slug}: {found.cause.summary}", f"  Rule: {found.cause.rule}"]
    lines += [f"  {sentence}" for sentence in found.evidence.pattern]
    for table in found.evidence.tables[:1]:
        # Scales explain the elements, so they stay even when they are right.
        rows = [row for row in table.rows if row.wrong or not row.label.startswith("[")][:_MOST_ROWS]
        grid = [["", *table.columns], *([row.label, *map(_cell, row.cells)] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines += [f"  {table.title}:", *("    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in grid)]
    return "\n".join(lines)


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return ""
    bits = cell.bits
    return f"{cell.value} (0x{int(bits, 2):0{-(-len(bits) // 4)}x})" if bits else cell.value
