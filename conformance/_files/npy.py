"""One .npy array, read without trusting its header: nothing is unpickled, and nothing is allocated on its word."""

import io
import math
import mmap
import tokenize
import warnings
from typing import Any

import numpy as np

from conformance._core.case import Array

HEADER_BYTES = 2**17


def npy_header(start: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether it is column-major, the dtype, and where the values begin."""
    stream = io.BytesIO(start)
    try:
        with warnings.catch_warnings(action="ignore"):
            first = np.lib.format.read_magic(stream) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            return *read_header(stream), stream.tell()
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise ValueError("an array has no valid .npy header") from error


def view_npy(content: bytes | mmap.mmap | memoryview) -> Array:
    """The array, on the memory of `content`. Raises ValueError with the reason."""
    shape, column_major, dtype, offset = npy_header(bytes(content[:HEADER_BYTES]))
    if dtype.hasobject:
        raise ValueError("an array holds pickled objects, which are never loaded")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > len(content) - offset:
        raise ValueError(f"an array of shape {shape} is cut short")
    return np.ndarray(shape, dtype, content, offset, order="F" if column_major else "C")


def read_npy(content: bytes) -> Array:
    """A row-major copy in this machine's byte order."""
    array = view_npy(content)
    return array.astype(array.dtype.newbyteorder("="), order="C")
