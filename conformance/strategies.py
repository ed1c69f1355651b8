"""Hypothesis strategies for your own property tests: the generators that `mxcheck run` draws from.

Each gives NumPy arrays, or torch tensors if `device` is set. Use `conformance.assert_conforms` on the result.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

import mxref
from conformance._core.arguments import inputs_of
from conformance._core.case import Array
from conformance._core.definition import Definition
from conformance._core.keywords import one_of
from conformance._core.kind import Kind
from conformance._core.picking import Pick, pick_size, strategy
from conformance._core.subject import DTYPES, Described
from conformance._diagnosis.referee import Referee
from conformance._operations import operation_of
from conformance._stages.dequantize import codes as _codes
from conformance._stages.quantize import floats as _floats
from conformance._subject import declare

__all__ = ["CODE_CLASSES", "FLOAT_CLASSES", "cases", "codes", "floats", "quantized", "shapes"]

FLOAT_CLASSES: tuple[str, ...] = _floats.VALUE_CLASSES
CODE_CLASSES: tuple[str, ...] = _codes.VALUE_CLASSES


class _Usual(int):
    """A limit that the caller left alone. It grows to three blocks, or no case would have a second tile."""


_ROWS, _K = _Usual(64), _Usual(512)


def cases(
    op: str | Definition,
    *formats: Described,
    classes: Iterable[str] | None = None,
    max_rows: int = _ROWS,
    max_k: int = _K,
    device: object = None,
    **keywords: Any,
) -> st.SearchStrategy[tuple[Any, ...]]:
    """The `inputs` of `assert_conforms` for any operation: what a subject gets, then any tensor scales and zero points.

    Args:
        op: The operation, as for `subject`.
        formats: Its element, format or layout; two formats for a GEMM.
        classes: The classes of values to draw from, a few at a time. The default is all that the operation has.
        max_rows: The most rows, which for a GEMM limits M and N. The default is 64, or three rows of tiles.
        max_k: The longest row. The default is 512, or three blocks.
        device: Where to make torch tensors. Without it, they are NumPy arrays.
        keywords: As for `subject`, such as `dtypes`, `finite`, `k_multiple` or a layout.
    """
    signature = operation_of(declare(op, formats, keywords)).signature
    kinds = [parameter.kind for parameter in (*signature.inputs, *signature.outputs) if parameter.kind]
    if isinstance(max_rows, _Usual):
        max_rows = max([int(max_rows), *(3 * kind.height for kind in kinds)])
    if isinstance(max_k, _Usual):
        max_k = max([int(max_k), *(3 * kind.block for kind in kinds)])
    most = {"rows": max_rows, "m": max_rows, "n": max_rows, "k": max_k, "columns": max_k}
    free = [each for each in signature.dimensions if each.name in most and not each.sizes]
    limits = {each.keywords[1]: most[each.name] for each in free}
    referee = Referee(declare(op, formats, {**limits, **keywords}))
    names, convert = _class_names(classes, referee.cases.classes), _converter(device)

    def inputs(pick: Pick) -> tuple[Any, ...]:
        case = referee.cases.drawn(pick, names, up_to_limits=True)
        return tuple(
            convert(each) if isinstance(each, np.ndarray) else each for each in inputs_of(referee.signature, case)
        )

    return strategy(inputs)


def shapes(*, k_multiple: int = 32, max_rows: int = 64, max_k: int = 512) -> st.SearchStrategy[tuple[int, int]]:
    """(rows, k), with many sizes at and beside the powers of two where tiles end."""
    declare("encode", ["e4m3"], {"k_multiple": k_multiple, "max_rows": max_rows, "max_k": max_k})
    return strategy(lambda pick: (pick_size(pick, max_rows), pick_size(pick, max_k // k_multiple) * k_multiple))


def floats(
    format: str | mxref.Format | mxref.Element,
    *,
    dtypes: object = DTYPES,
    classes: Iterable[str] | None = None,
    finite: bool = False,
    k_multiple: int | None = None,
    max_rows: int = _ROWS,
    max_k: int = _K,
    device: object = None,
) -> st.SearchStrategy[Any]:
    """Matrices to quantize to a block format or to encode as an element, from a few of `FLOAT_CLASSES` at a time.

    For nvfp4 it gives (x, tensor_scale), since ties lie where they do only under that scale.
    """
    op = "quantize" if Kind.named(format).scaled else "encode"
    sizes: dict[str, Any] = {"k_multiple": k_multiple, "max_rows": max_rows, "max_k": max_k}
    return cases(op, format, classes=classes, device=device, dtypes=dtypes, finite=finite, **sizes).map(_lone_or_all)


def quantized(
    format: str | mxref.Format,
    *,
    classes: Iterable[str] | None = None,
    finite: bool = False,
    k_multiple: int | None = None,
    max_rows: int = _ROWS,
    max_k: int = _K,
    device: object = None,
) -> st.SearchStrategy[tuple[Any, ...]]:
    """(data, scales) of a block format, packed as a subject gets them, from a few of `CODE_CLASSES` at a time.

    A tensor scale, as nvfp4 has, or zero points come third.
    """
    sizes: dict[str, Any] = {"k_multiple": k_multiple, "max_rows": max_rows, "max_k": max_k}
    return cases("dequantize", format, classes=classes, device=device, finite=finite, **sizes)


def codes(
    element: str | mxref.Element, *, finite: bool = False, max_rows: int = 64, max_k: int = 512, device: object = None
) -> st.SearchStrategy[Any]:
    """Matrices of an element's codes, one per byte."""
    return cases("decode", element, max_rows=max_rows, max_k=max_k, device=device, finite=finite).map(_lone_or_all)


def _lone_or_all(inputs: tuple[Any, ...]) -> Any:
    return inputs[0] if len(inputs) == 1 else inputs


def _class_names(classes: Iterable[str] | None, known: tuple[str, ...]) -> Sequence[str]:
    if classes is None:
        return known
    names = [one_of("classes", name, known) for name in ([classes] if isinstance(classes, str) else classes)]
    if not names:
        raise ValueError(f"classes: expected at least one of {', '.join(known)}")
    return list(dict.fromkeys(names))


def _converter(device: Any) -> Callable[[Array], Any]:
    if device is None:
        return lambda array: array
    import torch

    def tensor(array: Array) -> Any:
        bits = torch.from_numpy(array.copy().view(np.dtype(f"i{array.itemsize}")))
        return bits.view(getattr(torch, array.dtype.name)).to(device)

    return tensor
