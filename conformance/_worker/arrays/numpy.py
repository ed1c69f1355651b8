"""NumPy arrays over the operands' own memory, so that views and guard zones work as they do for torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conformance._worker.arrays import Adapted, converting
from conformance._worker.tensors import numpy_dtype, shared_array

_NOTE = (
    "The arrays that a NumPy subject makes have no guard zones, and those under 1 KiB are not poisoned, so a store"
    " outside them or a small result left unwritten may be missed."
)


def adapt(function: Callable[..., Any], device: str | None) -> Adapted:
    return Adapted(converting(function, as_numpy, lambda result: result), _NOTE)


def as_numpy(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return shared_array(argument)
    return np.dtype(numpy_dtype(argument)) if isinstance(argument, torch.dtype) else argument
