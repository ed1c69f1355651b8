"""Between NumPy arrays and torch tensors, bit for bit."""

import ml_dtypes
import numpy as np
import torch

from conformance._core.case import Array, Outputs

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(array: Array) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    return dtype


def to_array(tensor: torch.Tensor) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    bits = tensor.detach().resolve_neg().view(_INTEGERS[tensor.element_size()]).cpu().numpy().copy()
    known = getattr(np, name, None) or getattr(ml_dtypes, name, None)
    return bits if known is None else bits.view(known)


def to_outputs(result: object) -> Outputs:
    """Copies of what a subject returned. Raises TypeError, saying what it was, unless it is tensors or arrays."""
    outputs = []
    for part in result if isinstance(result, tuple | list) and result else (result,):
        if isinstance(part, torch.Tensor) and part.element_size() in _INTEGERS and not part.is_meta:
            outputs.append(to_array(part))
        elif isinstance(part, np.ndarray) and part.dtype.kind in "biufV":
            outputs.append(part.copy())
        else:
            what = "None" if part is None else f"an object of type {type(part).__name__}"
            raise TypeError(what if part is result else f"a {type(result).__name__} that holds {what}")
    return tuple(outputs)
