"""`assert_conforms`: one result against the reference, with the diagnosis as the assertion's message."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import mxref
from conformance._casts import options
from conformance._casts.kinds import FLOATS
from conformance._core.case import Array, Case, Outputs
from conformance._core.results import Cell
from conformance._diagnosis.at_hand import Discrepancy, declare, verify
from conformance._subject import Subject

_MOST_ROWS = 8


def assert_conforms(op: str, *formats: str, inputs: object, result: object, **keywords: Any) -> Mapping[str, str]:
    """Raise AssertionError, naming the cause, unless `result` is lawful for `inputs`. Return the dialect that it shows.

    Args:
        op: The operation, as for `subject`.
        formats: Its element, format or layout; two formats for a GEMM.
        inputs: The tensors or arrays that a subject would get, in that order and not swizzled, and then any tensor
            scales. The output dtype is the result's. A cast's operands may have any number of leading axes.
        result: What the kernel returned.
        keywords: The dialect, as for `subject`. What is not declared is inferred from this one result.
    """
    __tracebackhide__ = True
    subject = declare(op, formats, keywords)
    operands, outputs = _arrays(inputs, "inputs"), _arrays(result, "result")
    if any(output is None for output in outputs):
        raise TypeError("result: expected tensors or arrays, got None")
    case, made = _case(subject, operands, tuple(output for output in outputs if output is not None))
    if not case.size or any(not array.size for array in case.arrays.values()):
        raise ValueError("inputs: they are empty, so there is nothing to compare")
    checker = subject.checker()
    checker.call(case)
    if found := verify(checker, [(case, made)]):
        dialect = ", ".join(f"{name}={value}" for name, value in checker.dialect().items())
        wrong, compared = found[0].mismatch.wrong, found[0].mismatch.compared
        heading = f"{subject.op} {' × '.join(subject.formats)}: {wrong:,} of {compared:,} values are wrong"
        raise AssertionError("\n\n".join([heading + f" ({dialect})" * bool(dialect), *map(_described, found)]))
    return checker.dialect()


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
        raise TypeError(f"{argument}: expected tensors or arrays, got a {type(value).__name__}")

    return [converted(value) for value in (values if isinstance(values, tuple | list) else [values])]


def _named(operands: Sequence[Array | None], names: Sequence[str]) -> dict[str, Array]:
    if len(operands) != len(names):
        raise TypeError(f"inputs: expected ({', '.join(names)}), got {len(operands)}")
    named = {name: operand for name, operand in zip(names, operands, strict=True) if operand is not None}
    if missing := [name for name in names if name not in named and not name.endswith("_scales")]:
        raise TypeError(f"{missing[0]}: expected a tensor or an array, got None")
    return named


def _bytes(array: Array, name: str) -> Array:
    if array.dtype.itemsize != 1:
        raise TypeError(f"{name}: expected a one-byte dtype, got {array.dtype}")
    return array.view(np.uint8)


def _matrix(array: Array) -> Array:
    return array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1]) if array.ndim else array.reshape(1, 1)


def _case(subject: Subject, operands: Sequence[Array | None], outputs: Outputs) -> tuple[Case, Outputs]:
    if subject.op == "swizzle":
        data = _bytes(_named(operands, ["data"])["data"], "data")
        return Case({"data": data.reshape(-1, *data.shape[-2:]) if data.ndim > 3 else data}), outputs
    if subject.op.endswith("gemm"):
        return _product(subject, operands), outputs
    kind, narrows = options.kind_of(subject.op, subject.formats), options.narrows(subject.op)
    names = ["x"] if narrows else ["data", "scales"] if kind.format else ["codes"]
    takes_factor = kind.is_nvfp4 and not options.returns_tensor_scale(subject.options)
    named = _named(operands, names + ["tensor_scale"] * takes_factor)
    leading = named[names[0]].shape[:-1]
    outputs = tuple(_matrix(output) if output.shape[:-1] == leading else output for output in outputs)
    arrays = {name: _matrix(named[name] if narrows else _bytes(named[name], name)) for name in names}
    if takes_factor:
        arrays["tensor_scale"] = _scalar(named["tensor_scale"])
    if narrows:
        return Case(arrays), outputs
    if kind.format:
        codes = kind.unpack(arrays.pop("data"))
        is_odd = kind.is_packed and bool(outputs) and outputs[0].shape == (len(codes), codes.shape[1] - 1)
        arrays["codes"] = codes[:, :-1] if is_odd else codes
    dtype = outputs[0].dtype.name if outputs and outputs[0].dtype.name in FLOATS else "float32"
    return Case(arrays, {"dtype": dtype}), outputs


def _scalar(factor: Array) -> Array:
    return factor.astype(np.float32).reshape(() if factor.size == 1 else factor.shape)


def _product(subject: Subject, operands: Sequence[Array | None]) -> Case:
    sides = dict(zip("ab", subject.formats, strict=True))
    names = ["a", "a_scales", "b", "b_scales", *["offsets"] * (subject.op == "grouped_gemm")]
    factors = [f"{side}_tensor_scale" for side, format in sides.items() if format == "nvfp4"]
    arrays = _named(operands, names + factors)
    for side, name in sides.items():
        if format := mxref.FORMATS.get(name):
            data = _bytes(arrays[side], side)
            arrays[side] = mxref.unpack(data, format.element) if format.element.bits == 4 else data
            if f"{side}_scales" in arrays:
                arrays[f"{side}_scales"] = _bytes(arrays[f"{side}_scales"], f"{side}_scales")
    for name in factors:
        groups = arrays[name[0]].shape[:-2]
        factor = _scalar(arrays[name])
        arrays[name] = np.full(groups, factor) if factor.ndim == 0 else factor
    return Case(arrays)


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
