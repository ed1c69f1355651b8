"""torchao: its MX and NVFP4 casts and blocked scales, eager and compiled, and its float8 and int4 tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torchao.kernel import blockwise_quantization as blockwise
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3, DTYPE_FP6_E3M2
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor, MappingType, PerBlock, PerRow, PerTensor

import conformance

_Pair = tuple[torch.Tensor, torch.Tensor]

# It asserts that inputs are contiguous, and for MX and NVFP4 that they are float32 or bfloat16.
_any_dtype = functools.partial(conformance.subject, library="torchao", strided=False)
_subject = functools.partial(_any_dtype, dtypes=("float32", "bfloat16"))

_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6_e2m3": DTYPE_FP6_E2M3,
    "mxfp6_e3m2": DTYPE_FP6_E3M2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}
_E4M3 = torch.float8_e4m3fn
_GRANULARITIES = {"tensor": PerTensor(), "row": PerRow(), "1x128": PerBlock([1, 128]), "128x128": PerBlock([128, 128])}
_GROUP = 32
_INT4 = torch.int4  # type: ignore[attr-defined]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on the first call. Past its recompile limit torch would run eagerly in silence, so that is lifted."""
    compile_once = functools.cache(lambda: torch.compile(function, dynamic=True, fullgraph=True))

    def call(*args: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            return compile_once()(*args)

    return call


def _variant(name: str, function: Callable[..., Any], compiled: bool) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and its subject's keywords. Inductor's CPU back end has no e8m0."""
    return (
        (_compiled(function), {"name": f"{name}_compiled", "device": "cuda"})
        if compiled
        else (function, {"name": name})
    )


def _declare_quantize(format: str, mode: str, compiled: bool = False) -> None:
    cast, keywords = _variant(f"to_mx_{format}_{mode}", to_mx, compiled)

    @_subject("quantize", format, scale_rule=mode, **keywords)
    def quantize(x: torch.Tensor) -> _Pair:
        scales, data = cast(x, _ELEMENTS[format], 32, ScaleCalculationMode(mode))
        return data, scales


def _declare_dequantize(format: str, compiled: bool = False) -> None:
    cast, keywords = _variant(f"to_dtype_{format}", to_dtype, compiled)
    element = _ELEMENTS[format]

    @_subject("dequantize", format, **keywords)
    def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
        return cast(data.view(element) if format.startswith("mxfp8") else data, scales, element, 32, dtype)


def _declare_nvfp4(compiled: bool = False) -> None:
    cast, keywords = _variant("nvfp4_quantize", nvfp4_quantize, compiled)

    @_subject("quantize", "nvfp4", **keywords)
    def quantize(x: torch.Tensor, tensor_scale: torch.Tensor) -> _Pair:
        scales, data = cast(x, 16, tensor_scale)
        return data, scales


def _declare_blocked(compiled: bool = False) -> None:
    swizzle, keywords = _variant("to_blocked", to_blocked, compiled)
    _subject("swizzle", "blackwell_scale", **keywords)(swizzle)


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


@_subject("swizzle", "blackwell_scale", device="cuda")
def to_blocked_triton(data: torch.Tensor) -> Any:
    return to_blocked(data, use_triton_kernel=True)


_declare_blocked()

# torchao says that EVEN does not compile yet.
for _format in ("mxfp4", "mxfp8_e4m3"):
    for _rule in ("floor", "rceil", "ceil"):
        _declare_quantize(_format, _rule, compiled=True)
    _declare_dequantize(_format, compiled=True)
_declare_nvfp4(compiled=True)
_declare_blocked(compiled=True)


def _declare_float8(block: str) -> None:
    format, rows = f"e4m3:{block}:float32", 128 if block == "128x128" else 1

    @_any_dtype("quantize", format, name=f"float8_from_hp_{block}", row_multiple=rows)
    def quantize(x: torch.Tensor) -> Any:
        made = Float8Tensor.from_hp(x, _E4M3, _GRANULARITIES[block])
        return made.qdata, made.scale

    @_any_dtype("dequantize", format, name=f"float8_dequantize_{block}", row_multiple=rows)
    def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
        return Float8Tensor(data.view(_E4M3), scales, dtype=dtype).dequantize()


def _declare_int4(mapping: MappingType, dtype: str) -> None:
    """Its scales have the dtype of the values, and its codes and zero points are signed bytes."""
    is_symmetric = mapping is MappingType.SYMMETRIC
    format = f"int4:1x{_GROUP}:{dtype}" if is_symmetric else f"int4:1x{_GROUP}:{dtype}:zero_point"
    name = f"{mapping.name.lower()}_{dtype}"

    @_any_dtype("quantize", format, name=f"int4_from_hp_{name}", dtypes=dtype)
    def quantize(x: torch.Tensor) -> Any:
        made = IntxUnpackedToInt8Tensor.from_hp(x, (1, _GROUP), _INT4, mapping_type=mapping)
        nibbles = made.qdata.view(torch.uint8) & 15
        data = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        return (data, made.scale) if is_symmetric else (data, made.scale, made.zero_point)

    @_any_dtype("dequantize", format, name=f"int4_dequantize_{name}", dtypes=dtype)
    def dequantize(
        data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, zero_points: torch.Tensor | None = None
    ) -> Any:
        codes = torch.stack([data << 4, data], -1).flatten(-2).view(torch.int8) >> 4
        zeros = torch.zeros_like(scales, dtype=torch.uint8) if zero_points is None else zero_points
        signed_zeros = (zeros << 4).view(torch.int8) >> 4
        return IntxUnpackedToInt8Tensor(codes, scales, signed_zeros, _INT4, (1, _GROUP), dtype, None).dequantize()


for _block in _GRANULARITIES:
    _declare_float8(_block)
for _mapping in (MappingType.SYMMETRIC, MappingType.ASYMMETRIC):
    for _dtype in ("float32", "bfloat16"):
        _declare_int4(_mapping, _dtype)


# It has these kernels only where torch finds a device for Triton.
@_any_dtype("quantize", "e4m3:1x128:float32", device="cuda")
def fp8_blockwise_act_quant(x: torch.Tensor) -> Any:
    return blockwise.fp8_blockwise_act_quant(x)


@_any_dtype("quantize", "e4m3:128x128:float32", device="cuda", row_multiple=128)
def fp8_blockwise_weight_quant(x: torch.Tensor) -> Any:
    return blockwise.fp8_blockwise_weight_quant(x)


@_any_dtype("dequantize", "e4m3:128x128:float32", device="cuda", k_multiple=1, dtypes="float32")
def fp8_blockwise_weight_dequant(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
    return blockwise.fp8_blockwise_weight_dequant(data.view(_E4M3), scales)
