"""torch's tensors and dtypes as NumPy's. Whoever has one has imported torch already, so this never does."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_tensor(tensor: Any, as_bytes: bool) -> NDArray[Any]:
    """Packed FP4 gives two values for each byte of its last axis, unless its bytes are wanted."""
    torch, name = sys.modules["torch"], numpy_name(tensor.dtype)
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if name == "float4_e2m1fn_x2":
        data = tensor.view(torch.uint8).numpy()
        if as_bytes:
            return np.asarray(data)
        codes = np.stack([data & 15, data >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn)
        return np.asarray(codes.reshape(*data.shape[:-1], 2 * (data.shape or (1,))[-1]))
    if hasattr(ml_dtypes, name):
        return np.asarray(tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy().view(name))
    return np.asarray(tensor.numpy())


def numpy_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def from_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    return np.dtype(numpy_name(dtype) if type(dtype).__module__ == "torch" else dtype)
