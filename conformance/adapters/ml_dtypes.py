"""ml_dtypes: `astype` to and from each small float type."""

import ml_dtypes
import numpy as np
import torch

import conformance
from conformance._core.numbers import FLOATS
from conformance._core.subject import dtype_name
from conformance._worker.tensors import to_array

_ELEMENTS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


def _declare(element: str, small: type) -> None:
    @conformance.subject("encode", element, name=f"to_{element}", device="cpu", library="ml_dtypes")
    def encode(x: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            return torch.from_numpy(to_array(x).astype(small).view(np.uint8))

    @conformance.subject("decode", element, name=f"from_{element}", device="cpu", library="ml_dtypes")
    def decode(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with np.errstate(all="ignore"):
            values = codes.numpy().view(small).astype(FLOATS[dtype_name(dtype, "dtype")])
        return torch.from_numpy(values.view(f"i{values.itemsize}")).view(dtype)


for _element, _small in _ELEMENTS.items():
    _declare(_element, _small)
