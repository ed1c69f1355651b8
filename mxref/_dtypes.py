"""Codes as ml_dtypes arrays, and back. Only the dtype changes: nothing is rounded."""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from mxref._arguments import Array, Codes, as_codes
from mxref.formats import ALL_ELEMENTS, Element, get_element

_DTYPES: dict[str, np.dtype[Any]] = {
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "int8": np.dtype(np.int8),
    "int4": np.dtype(ml_dtypes.int4),
    "uint4": np.dtype(ml_dtypes.uint4),
    "e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
}


def to_ml_dtypes(codes: ArrayLike, element: str | Element) -> Array:
    """A view of `codes` in the element's ml_dtypes type."""
    kind = get_element(element)
    for name, dtype in _DTYPES.items():
        if replace(kind, name=name) == ALL_ELEMENTS[name]:
            return as_codes(codes, kind).view(dtype)
    raise ValueError(f"element: ml_dtypes has no type with the fields of {kind.name}")


def from_ml_dtypes(array: ArrayLike) -> Codes:
    """The codes of an array whose dtype is one of the elements."""
    values = np.asarray(array)
    for name, dtype in _DTYPES.items():
        if values.dtype == dtype:
            # ml_dtypes leaves the spare bits of a narrow integer undefined.
            return np.asarray(values.view(np.uint8) & np.uint8((1 << ALL_ELEMENTS[name].bits) - 1))
    raise TypeError(f"array: expected one of {', '.join(map(str, _DTYPES.values()))}; got {values.dtype}")
