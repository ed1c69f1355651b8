"""Hypothesis strategies for your own property tests: the generators that `mxcheck run` draws from.

Each gives NumPy arrays, or torch tensors if `device` is set. Use `conformance.assert_conforms` on the result.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from hypothesis import strategies as st

from conformance._casts import codes as _codes
from conformance._casts import floats as _floats
from conformance._casts import options, recipes
from conformance._casts.checker import CastChecker
from conformance._casts.kinds import Kind
from conformance._core.case import Array, Case
from conformance._diagnosis.at_hand import declare
from conformance._subject import DTYPES

__all__ = ["CODE_CLASSES", "FLOAT_CLASSES", "codes", "floats", "quantized", "shapes"]

FLOAT_CLASSES: tuple[str, ...] = _floats.VALUE_CLASSES
CODE_CLASSES: tuple[str, ...] = _codes.VALUE_CLASSES


def shapes(*, k_multiple: int = 32, max_rows: int = 64, max_k: int = 512) -> st.SearchStrategy[tuple[int, int]]:
    """(rows, k), with many sizes at and beside the powers of two where tiles end."""
    declare("encode", ["e4m3"], {"k_multiple": k_multiple, "max_rows": max_rows, "max_k": max_k})
    return st.tuples(recipes.sizes(max_rows), recipes.sizes(max_k // k_multiple).map(lambda n: n * k_multiple))


def floats(
    format: str,
    *,
    dtypes: object = DTYPES,
    classes: Iterable[str] | None = None,
    finite: bool = False,
    k_multiple: int | None = None,
    max_rows: int = 64,
    max_k: int = 512,
    device: object = None,
) -> st.SearchStrategy[Any]:
    """Matrices to quantize to a block format or to encode as an element, from a few of `FLOAT_CLASSES` at a time.

    For nvfp4 it gives (x, tensor_scale), since ties lie where they do only under that scale.
    """
    kind = Kind.named(format)
    keywords = {"dtypes": dtypes, "finite": finite, "k_multiple": k_multiple}
    drawn = _cases("quantize" if kind.format else "encode", kind.name, classes, max_rows, max_k, keywords)
    convert = _converter(device)

    def operands(case: Case) -> Any:
        return tuple(map(convert, case.arrays.values())) if kind.is_nvfp4 else convert(case.arrays["x"])

    return drawn.map(operands)


def quantized(
    format: str,
    *,
    classes: Iterable[str] | None = None,
    finite: bool = False,
    k_multiple: int | None = None,
    max_rows: int = 64,
    max_k: int = 512,
    device: object = None,
) -> st.SearchStrategy[tuple[Any, ...]]:
    """(data, scales) of a block format, packed as a subject gets them, from a few of `CODE_CLASSES` at a time.

    For nvfp4 it gives (data, scales, tensor_scale).
    """
    drawn = _cases("dequantize", format, classes, max_rows, max_k, {"finite": finite, "k_multiple": k_multiple})
    kind, convert = Kind.named(format), _converter(device)

    def operands(case: Case) -> tuple[Any, ...]:
        return tuple(convert(kind.pack(array) if name == "codes" else array) for name, array in case.arrays.items())

    return drawn.map(operands)


def codes(
    element: str, *, finite: bool = False, max_rows: int = 64, max_k: int = 512, device: object = None
) -> st.SearchStrategy[Any]:
    """Matrices of an element's codes, one per byte."""
    convert = _converter(device)
    drawn = _cases("decode", element, None, max_rows, max_k, {"finite": finite})
    return drawn.map(lambda case: convert(case.arrays["codes"]))


def _cases(
    op: str, format: str, classes: Iterable[str] | None, max_rows: int, max_k: int, keywords: dict[str, Any]
) -> st.SearchStrategy[Case]:
    checker = declare(op, [format], {**keywords, "max_rows": max_rows, "max_k": max_k}).checker()
    assert isinstance(checker, CastChecker)
    names = checker.cases.classes
    if classes is not None:
        names = tuple(
            options.one_of("classes", name, names) for name in ([classes] if isinstance(classes, str) else classes)
        )
        if not names:
            raise ValueError(f"classes: expected at least one of {', '.join(checker.cases.classes)}")
    return recipes.drawn_cases(checker.cases, list(dict.fromkeys(names)), max_rows, max_k)


def _converter(device: Any) -> Callable[[Array], Any]:
    if device is None:
        return lambda array: array
    import torch

    def tensor(array: Array) -> Any:
        bits = torch.from_numpy(array.copy().view(np.dtype(f"i{array.itemsize}")))
        return bits.view(getattr(torch, array.dtype.name)).to(device)

    return tensor
