"""Between NumPy arrays and torch tensors, bit for bit."""

import ml_dtypes
import numpy as np
import torch
from numpy.typing import DTypeLike

from conformance._core.case import Array, Outputs

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(array: Array) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return dtype


def numpy_dtype(dtype: torch.dtype) -> DTypeLike:
    """A type that NumPy lacks, such as packed FP4, is its bytes."""
    name = str(dtype).removeprefix("torch.")
    return getattr(np, name, None) or getattr(ml_dtypes, name, None) or f"u{dtype.itemsize}"


def shared_array(tensor: torch.Tensor) -> Array:
    """Over the same memory and with the same strides, if the tensor is on the CPU."""
    bits = tensor.detach().resolve_neg().view(_INTEGERS[tensor.element_size()]).cpu().numpy()
    return bits.view(numpy_dtype(tensor.dtype))


def to_array(tensor: torch.Tensor) -> Array:
    return shared_array(tensor).copy()


def to_outputs(result: object) -> Outputs:
    """Copies of what a subject returned. Raises TypeError, saying what it was, unless it is tensors or arrays."""
    outputs = []
    for part in result if isinstance(result, tuple | list) and result else (result,):
        if isinstance(part, torch.Tensor) and part.element_size() in _INTEGERS and not part.is_meta:
            outputs.append(to_array(part))
        elif isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "biufV":
            outputs.append(np.array(part, order="C"))
        else:
            what = "None" if part is None else f"an object of type {type(part).__name__}"
            raise TypeError(what if part is result else f"a {type(result).__name__} that holds {what}")
    return tuple(outputs)
