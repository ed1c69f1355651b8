"""Codes as ml_dtypes arrays, and back. Only the dtype changes: nothing is rounded."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mxref._arguments import ELEMENT_DTYPES, Array, Codes, as_array, as_codes
from mxref.formats import ALL_ELEMENTS, Element, get_element


def to_ml_dtypes(codes: ArrayLike, element: str | Element) -> Array:
    """A view of `codes` in the element's ml_dtypes type."""
    kind = get_element(element)
    for name, dtype in ELEMENT_DTYPES.items():
        if replace(kind, name=name) == ALL_ELEMENTS[name]:
            return as_codes(codes, kind).view(dtype)
    raise ValueError(f"element: ml_dtypes has no type with the fields of {kind.name}")


def from_ml_dtypes(array: ArrayLike) -> Codes:
    """The codes of an array whose dtype is one of the elements."""
    values = as_array(array, "array")
    for name, dtype in ELEMENT_DTYPES.items():
        if values.dtype == dtype:
            # ml_dtypes leaves the spare bits of a narrow integer undefined.
            return np.asarray(values.view(np.uint8) & np.uint8((1 << ALL_ELEMENTS[name].bits) - 1))
    raise TypeError(f"array: expected one of {', '.join(map(str, ELEMENT_DTYPES.values()))}; got {values.dtype}")
