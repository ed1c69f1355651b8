"""torchao: its MX casts in every scale mode, NVFP4 and the blocked scale layout, eager and under `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3, DTYPE_FP6_E3M2
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

import conformance

_Pair = tuple[torch.Tensor, torch.Tensor]

# It asserts that inputs are contiguous, and float32 or bfloat16.
_subject = functools.partial(conformance.subject, library="torchao", strided=False, dtypes=("float32", "bfloat16"))

_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6_e2m3": DTYPE_FP6_E2M3,
    "mxfp6_e3m2": DTYPE_FP6_E3M2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on the first call. Past its recompile limit torch would run eagerly in silence, so that is lifted."""
    compile_once = functools.cache(lambda: torch.compile(function, dynamic=True, fullgraph=True))

    def call(*args: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            return compile_once()(*args)

    return call


def _declare_quantize(format: str, mode: str, cast: Callable[..., Any] = to_mx, suffix: str = "") -> None:
    @_subject("quantize", format, name=f"to_mx_{format}_{mode}{suffix}", scale_rule=mode)
    def quantize(x: torch.Tensor) -> _Pair:
        scales, data = cast(x, _ELEMENTS[format], 32, ScaleCalculationMode(mode))
        return data, scales


def _declare_dequantize(format: str, cast: Callable[..., Any] = to_dtype, suffix: str = "") -> None:
    element = _ELEMENTS[format]

    @_subject("dequantize", format, name=f"to_dtype_{format}{suffix}")
    def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
        return cast(data.view(element) if format.startswith("mxfp8") else data, scales, element, 32, dtype)


def _declare_nvfp4(cast: Callable[..., Any] = nvfp4_quantize, suffix: str = "") -> None:
    @_subject("quantize", "nvfp4", name=f"nvfp4_quantize{suffix}")
    def quantize(x: torch.Tensor, tensor_scale: torch.Tensor) -> _Pair:
        scales, data = cast(x, 16, tensor_scale)
        return data, scales


def _declare_blocked(name: str, swizzle: Callable[..., Any], device: str | None = None) -> None:
    _subject("swizzle", "blackwell_scale", name=name, device=device)(swizzle)


for _format in _ELEMENTS:
    for _mode in ScaleCalculationMode:
        _declare_quantize(_format, _mode.value)
    _declare_dequantize(_format)
_declare_nvfp4()


@_subject("quantize", "nvfp4", tensor_scale="returned")
def nvfp4_quantize_own_tensor_scale(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    scales, data = nvfp4_quantize(x, 16, tensor_scale)
    return data, scales, tensor_scale


@_subject("dequantize", "nvfp4")
def nvfp4_dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, tensor_scale: torch.Tensor) -> Any:
    return NVFP4Tensor(data, scales.view(torch.float8_e4m3fn), 16, dtype, tensor_scale).dequantize(dtype)


_declare_blocked("to_blocked", to_blocked)
_declare_blocked("to_blocked_triton", functools.partial(to_blocked, use_triton_kernel=True), "cuda")

# torchao says that EVEN does not compile yet.
for _format in ("mxfp4", "mxfp8_e4m3"):
    for _rule in ("floor", "rceil", "ceil"):
        _declare_quantize(_format, _rule, _compiled(to_mx), "_compiled")
    _declare_dequantize(_format, _compiled(to_dtype), "_compiled")
_declare_nvfp4(_compiled(nvfp4_quantize), "_compiled")
_declare_blocked("to_blocked_compiled", _compiled(to_blocked))
