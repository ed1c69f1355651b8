"""Checks that turn a caller's arguments into arrays, or say what is wrong with them."""

import operator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from mxref._tensors import from_dtype, from_tensor, is_tensor
from mxref.formats import Element

Array = NDArray[Any]
Codes = NDArray[np.uint8]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32), BFLOAT16, np.dtype(np.float16))
_EXPECTED_FLOATS = "expected float64, float32, bfloat16 or float16"
ELEMENT_DTYPES: dict[str, np.dtype[Any]] = {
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


def as_array(value: ArrayLike, argument: str, as_bytes: bool = False) -> Array:
    try:
        return from_tensor(value, as_bytes) if is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{argument}: expected a NumPy array, a tensor or a list of numbers ({error})") from error


def as_floats(x: ArrayLike, argument: str = "x") -> Array:
    """A float array, never a copy of one. Python's numbers count as float64, and one-byte floats as float32."""
    array = as_array(x, argument)
    if array.dtype.kind in "iu" and not hasattr(x, "dtype"):
        return array.astype(np.float64)
    if array.itemsize == 1 and array.dtype.name.startswith("float"):
        return array.astype(np.float32)
    if array.dtype not in _FLOAT_DTYPES and array.dtype.newbyteorder() not in _FLOAT_DTYPES:
        raise TypeError(f"{argument}: {_EXPECTED_FLOATS}; got {array.dtype}")
    return array


def as_float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = from_dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype: {_EXPECTED_FLOATS}; got {dtype!r}") from None
    if found not in _FLOAT_DTYPES:
        raise TypeError(f"dtype: {_EXPECTED_FLOATS}; got {found}")
    return found


def as_codes(codes: ArrayLike, element: Element | None, argument: str = "codes") -> Codes:
    """Integers that fit `element`, or a byte if there is none, as uint8. The element's own dtype will do too."""
    array = as_array(codes, argument, as_bytes=element is None)
    if element and (own := own_codes(array, element)) is not None:
        return own
    if array.dtype.kind not in "iu" and (array.size or hasattr(codes, "dtype")):
        raise TypeError(f"{argument}: expected uint8; got {array.dtype}")
    if array.dtype == np.int8 and (element is None or element.bits == 8):
        return array.view(np.uint8)
    top = (1 << element.bits) - 1 if element else 255
    if array.size and (array.dtype != np.uint8 or top < 255):
        lowest, highest = 0 if array.dtype.kind == "u" else array.min(), array.max()
        if lowest < 0 or highest > top:
            what = f"{element.name} codes, one per byte," if element else "bytes"
            raise ValueError(f"{argument}: expected {what} from 0 to {top}; got {lowest if lowest < 0 else highest}")
    return array.astype(np.uint8, copy=False)


def own_codes(array: Array, element: Element) -> Codes | None:
    """The codes of a float array whose dtype is the element's."""
    is_own = array.dtype.name.startswith("float") and ELEMENT_DTYPES.get(element.name, np.void) == array.dtype
    return array.view(np.uint8) if is_own else None


def as_axis(axis: int, array: Array, argument: str) -> int:
    """`axis` counted from the front."""
    if array.ndim == 0:
        raise ValueError(f"{argument}: expected at least one axis; got a scalar")
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"axis: expected an integer; got {axis!r}") from None
    if not -array.ndim <= index < array.ndim:
        raise ValueError(f"axis: expected {-array.ndim} to {array.ndim - 1} for shape {array.shape}; got {axis}")
    return index % array.ndim
