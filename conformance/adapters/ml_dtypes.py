"""ml_dtypes: `astype` to and from each small float type."""

import ml_dtypes
import numpy as np
import torch

import conformance

_FLOATS = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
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
        values = x.view(torch.int32 if x.itemsize == 4 else torch.int16).numpy().view(_FLOATS[x.dtype])
        with np.errstate(all="ignore"):
            return torch.from_numpy(values.astype(small).view(np.uint8))

    @conformance.subject("decode", element, name=f"from_{element}", device="cpu", library="ml_dtypes")
    def decode(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with np.errstate(all="ignore"):
            values = codes.numpy().view(small).astype(_FLOATS[dtype])
        return torch.from_numpy(values.view(f"i{values.itemsize}")).view(dtype)


for _element, _small in _ELEMENTS.items():
    _declare(_element, _small)
