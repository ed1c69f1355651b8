"""Apple's MLX: `quantize` and `dequantize` in its mxfp4, mxfp8 and nvfp4 modes, on its default device."""

import functools
from typing import Any

import mlx.core as mx
import numpy as np

import conformance

Array = np.ndarray[Any, Any]

# An MLX array is made from a contiguous copy, so views would test nothing.
_subject = functools.partial(conformance.subject, library="mlx", arrays="numpy", strided=False)


def _to_mlx(array: Array | None) -> Any:
    """By its bits, because MLX does not take ml_dtypes' bfloat16."""
    return None if array is None else mx.array(array.view(f"u{array.itemsize}")).view(getattr(mx, array.dtype.name))


def _declare(name: str, format: str, mode: str, **keywords: Any) -> None:
    @_subject("quantize", format, name=f"quantize_{name}", **keywords)
    def quantize(x: Array, tensor_scale: Array | None = None) -> tuple[Array, Array]:
        words, scales, *_ = mx.quantize(_to_mlx(x), mode=mode, global_scale=_to_mlx(tensor_scale))
        return np.array(words).view(np.uint8), np.array(scales)

    @_subject("dequantize", format, name=f"dequantize_{name}", **keywords)
    def dequantize(data: Array, scales: Array, dtype: np.dtype[Any], tensor_scale: Array | None = None) -> Array:
        words, to = _to_mlx(data.view(np.uint32)), getattr(mx, dtype.name)
        values = mx.dequantize(words, _to_mlx(scales), mode=mode, global_scale=_to_mlx(tensor_scale), dtype=to)
        return np.array(values.view(mx.uint8)).view(str(values.dtype).rpartition(".")[2])


_declare("mxfp4", "mxfp4", "mxfp4")
_declare("mxfp8", "mxfp8_e4m3", "mxfp8")
_declare("nvfp4", "nvfp4", "nvfp4", tensor_scale="amax")
_declare("nvfp4_without_tensor_scale", "e2m1:1x16:e4m3", "nvfp4")
