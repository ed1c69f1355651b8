"""Passing tensors to and from libraries that work on NumPy arrays, without touching a bit."""

import ml_dtypes
import numpy as np
import torch

from conformance._core.case import Array

DTYPES: dict[torch.dtype, type] = {
    torch.float32: np.float32,
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float16: np.float16,
}


def to_array(x: torch.Tensor) -> Array:
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def to_tensor(x: Array) -> torch.Tensor:
    return (
        torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype == ml_dtypes.bfloat16
        else torch.from_numpy(x)
    )
