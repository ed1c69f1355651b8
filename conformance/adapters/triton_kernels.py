"""triton_kernels: downcast, upcast, hardware layouts, the in-kernel Hopper upcast, matmul and ragged matmul."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

import conformance
from conformance.adapters import _triton_kernels_api as api

# isort: split
from triton_kernels.numerics_details.mxfp import DequantScaleRoundingMode, downcast_to_mxfp, upcast_from_mxfp
from triton_kernels.tensor_details.layout_details.hopper_scale import unswizzle_mxfp4_scale_hopper
from triton_kernels.tensor_details.layout_details.hopper_value import mxfp4_to_bf16_triton

_subject = functools.partial(conformance.subject, library=api.distribution())

_STORAGE = {"mxfp4": torch.uint8, "mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
_LAYOUTS: dict[str, tuple[str, dict[str, int]]] = {
    "hopper_value_mma2": ("HopperMXValueLayout", {"mma_version": 2}),
    "hopper_value_mma3": ("HopperMXValueLayout", {"mma_version": 3}),
    "hopper_scale_w4": ("HopperMXScaleLayout", {"num_warps": 4}),
    "hopper_scale_w8": ("HopperMXScaleLayout", {"num_warps": 8}),
    "blackwell_scale": ("BlackwellMXScaleLayout", {}),
    "cdna4_scale": ("CDNA4MXScaleLayout", {}),
}
# Since 2026 values are repacked along the rows on the way, which takes an even number of them.
_VALUE_SHAPES = {"pad_to": 64 if api.pads_values() else None, "row_multiple": 1 if api.IS_2025 else 2}
# Where it pads to more than whole tiles, or not at all.
_SHAPES: dict[str, dict[str, Any]] = {
    "hopper_value_mma2": _VALUE_SHAPES,
    "hopper_value_mma3": _VALUE_SHAPES,
    "blackwell_scale": {"pad_to": (1, 8)},
    "cdna4_scale": {"row_multiple": 32, "k_multiple": 8} if api.IS_2025 else {},
}
_TILE = 128


def _declare_downcast(format: str, mode: str) -> None:
    @_subject("quantize", format, name=f"downcast_{format}_{mode}", scale_rule=mode)
    def downcast(x: torch.Tensor) -> Any:
        rounding = DequantScaleRoundingMode[mode.upper()]
        return downcast_to_mxfp(x, _STORAGE[format], -1, DEQUANT_SCALE_ROUNDING_MODE=rounding)


def _declare_upcast(format: str) -> None:
    # Its tensor descriptors refuse a misaligned address.
    @_subject("dequantize", format, name=f"upcast_{format}", strided=("row_stride", "transposed"))
    def upcast(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
        return upcast_from_mxfp(data.view(_STORAGE[format]), scales, dtype, -1)


def _swizzle(data: torch.Tensor, layout: str) -> Any:
    name, options = _LAYOUTS[layout]
    stored = api.to_layout(data, name, packed=name == "HopperMXValueLayout", **options).storage.data
    return stored if layout == "blackwell_scale" else stored.mT


def _declare_swizzle(layout: str) -> None:
    @_subject("swizzle", layout, name=layout, strided=False, batched=True, **_SHAPES.get(layout, {}))
    def swizzle(data: torch.Tensor) -> Any:
        return _swizzle(data, layout)


@triton.jit
def _hopper_upcast_kernel(values, scales, out, width, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    value_rows, scale_rows = row // 4 + tl.arange(0, TILE // 4), row // 32 + tl.arange(0, TILE // 32)
    x = tl.load(values + value_rows[:, None] * (2 * width) + 2 * column + tl.arange(0, 2 * TILE)[None, :])
    scale = tl.load(scales + scale_rows[:, None] * width + column + tl.arange(0, TILE)[None, :])
    tile = mxfp4_to_bf16_triton(x, unswizzle_mxfp4_scale_hopper(scale, 1, 4), 1)
    tl.store(out + (row + tl.arange(0, TILE))[:, None] * width + column + tl.arange(0, TILE)[None, :], tile)


@_subject("dequantize", "mxfp4", device="cuda", dtypes="bfloat16", strided=False)
def hopper_upcast(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if torch.version.hip is not None:
        raise NotImplementedError("it is written in PTX")
    rows, columns = len(data), 2 * data.shape[1]
    more_rows, more_columns = -rows % _TILE, -columns % _TILE
    values = _swizzle(torch.nn.functional.pad(data, (0, more_columns // 2, 0, more_rows)), "hopper_value_mma3")
    swizzled = _swizzle(torch.nn.functional.pad(scales, (0, more_columns // 32, 0, more_rows)), "hopper_scale_w4")
    out = torch.empty(rows + more_rows, columns + more_columns, dtype=dtype, device=data.device)
    grid = (len(out) // _TILE, out.shape[1] // _TILE)
    _hopper_upcast_kernel[grid](values.contiguous(), swizzled.contiguous(), out, out.shape[1], _TILE, num_warps=4)
    return out[:rows, :columns]


# On Hopper it reads its weights in whole tiles of 64 × 64.
_matmul_subject = functools.partial(_subject, device="cuda", strided=False, n_multiple=64, k_multiple=64)


@_matmul_subject("gemm", "bf16", "mxfp4")
def matmul(a: torch.Tensor, a_scales: None, b: torch.Tensor, b_scales: torch.Tensor) -> Any:
    return api.matmul(a, *api.default_layouts(b, b_scales))


@_matmul_subject("grouped_gemm", "bf16", "mxfp4")
def ragged_matmul(
    a: torch.Tensor, a_scales: None, b: torch.Tensor, b_scales: torch.Tensor, offsets: torch.Tensor
) -> Any:
    weight, scales = api.default_layouts(b, b_scales)
    return api.matmul(a, weight, scales, offsets)


for _format in _STORAGE:
    _declare_downcast(_format, "round_up")
    _declare_downcast(_format, "round_down")
    _declare_upcast(_format)
for _layout in _LAYOUTS:
    _declare_swizzle(_layout)
