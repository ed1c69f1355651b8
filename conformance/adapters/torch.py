"""PyTorch: FP8 and e8m0 casts, and `scaled_mm` (the public form of `_scaled_mm`), dense and grouped."""

import functools
from typing import Any

import torch
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

import conformance

_subject = functools.partial(conformance.subject, library="torch")

_ELEMENTS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e8m0": torch.float8_e8m0fnu}
# format -> the dtype of its elements, the dtype of its scales, and its recipe.
_RECIPES = {
    "mxfp8_e4m3": (torch.float8_e4m3fn, torch.float8_e8m0fnu, ScalingType.BlockWise1x32),
    "mxfp4": (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, ScalingType.BlockWise1x32),
    "nvfp4": (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, ScalingType.BlockWise1x16),
}
# The block of float32 scales -> its recipe, and the layout that torch wants, transposed.
_FP8_RECIPES = {
    "tensor": (ScalingType.TensorWise, None),
    "row": (ScalingType.RowWise, None),
    "1x128": (ScalingType.BlockWise1x128, "column_major_scale"),
    "128x128": (ScalingType.BlockWise128x128, "scaled_mm_tile_scale"),
}
_ROCM = torch.version.hip is not None
# CUDA takes blocked scales. ROCm takes plain ones, and sizes in multiples of 32.
_SWIZZLE = SwizzleType.NO_SWIZZLE if _ROCM else SwizzleType.SWIZZLE_32_4_4
_BLOCKED = {"a_scale_layout": "blackwell_scale", "b_scale_layout": "blackwell_scale"}
_OPERANDS: dict[str, Any] = {"m_multiple": 32, "n_multiple": 32} if _ROCM else {"n_multiple": 16, **_BLOCKED}


def _declare_casts(element: str, small: torch.dtype) -> None:
    @_subject("encode", element, name=f"to_{element}")
    def encode(x: torch.Tensor) -> torch.Tensor:
        return x.to(small)

    @_subject("decode", element, name=f"from_{element}")
    def decode(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return codes.view(small).to(dtype)


def _require_hardware(device: torch.device, grouped: bool) -> None:
    """Asked first, because some of torch's Blackwell kernels would start on an older GPU and abort there."""
    if device.type != "cuda":
        raise NotImplementedError("torch has block-scaled GEMMs only on GPUs")
    chip = torch.cuda.get_device_properties(device)
    if _ROCM:
        needed, able = ("CUDA", False) if grouped else ("gfx950", chip.gcnArchName.startswith("gfx950"))
    else:
        needed, able = ("sm100", chip.major == 10) if grouped else ("sm100 or later", chip.major >= 10)
    if not able:
        raise NotImplementedError(f"torch needs {needed} for this recipe, and this is {chip.name}")


def _scaling(format: str, side: str, scales: torch.Tensor, tensor_scale: torch.Tensor | None) -> dict[str, Any]:
    _, dtype, recipe = _RECIPES[format]
    levels = [(scales.view(dtype), recipe, _SWIZZLE)]
    if tensor_scale is not None:
        levels.append((tensor_scale, ScalingType.TensorWise, SwizzleType.NO_SWIZZLE))
    keywords = (f"scale_{side}", f"scale_recipe_{side}", f"swizzle_{side}")
    return {keyword: list(values) for keyword, values in zip(keywords, zip(*levels, strict=True), strict=True)}


def _declare_gemms(format: str) -> None:
    element = _RECIPES[format][0]
    gemm_subject = functools.partial(_subject, strided=False, k_multiple=64 if _ROCM else 32, **_OPERANDS)

    @gemm_subject("gemm", format, format, name=f"scaled_mm_{format}")
    def dense(
        a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, **tensor_scales: torch.Tensor
    ) -> torch.Tensor:
        _require_hardware(a.device, grouped=False)
        left = _scaling(format, "a", a_scales, tensor_scales.get("a_tensor_scale"))
        right = _scaling(format, "b", b_scales, tensor_scales.get("b_tensor_scale"))
        return functional.scaled_mm(a.view(element), b.view(element).T, **left, **right)

    @gemm_subject("grouped_gemm", format, format, name=f"scaled_grouped_mm_{format}", k_multiple=128)
    def grouped(
        a: torch.Tensor,
        a_scales: torch.Tensor,
        b: torch.Tensor,
        b_scales: torch.Tensor,
        offsets: torch.Tensor,
        **tensor_scales: torch.Tensor,
    ) -> Any:
        _require_hardware(a.device, grouped=True)
        per_group = {name: scale.expand(len(b)).contiguous() for name, scale in tensor_scales.items()}
        # Each group's rows start a new tile of scales. It wants those as a matrix, and each weight's flat.
        b_flat = b_scales.reshape(len(b), -1)
        columns = b_flat.shape[1] // (b.shape[1] + -b.shape[1] % 128)
        left = _scaling(format, "a", a_scales.reshape(-1, columns), per_group.get("a_tensor_scale"))
        right = _scaling(format, "b", b_flat, per_group.get("b_tensor_scale"))
        multiply = functional.scaled_grouped_mm  # type: ignore[attr-defined]
        return multiply(a.view(element), b.view(element).mT, **left, **right, offs=offsets[1:])


def _require_fp8(device: torch.device, hopper_only: bool) -> None:
    if device.type == "cpu" and not hopper_only and torch.__version__ >= "2.13":
        return
    if device.type != "cuda" or _ROCM:
        raise NotImplementedError("this recipe is checked only on NVIDIA's GPUs")
    chip = torch.cuda.get_device_properties(device)
    if (chip.major, chip.minor) < (8, 9) or (hopper_only and chip.major != 9):
        needed = "sm90" if hopper_only else "sm89 or later"
        raise NotImplementedError(f"torch needs {needed} for this recipe, and this is {chip.name}")


def _declare_fp8(name: str, a_block: str, b_block: str, use_fast_accum: bool = False) -> None:
    (a_recipe, a_layout), (b_recipe, b_layout) = _FP8_RECIPES[a_block], _FP8_RECIPES[b_block]
    sizes: dict[str, Any] = {"m_multiple": 4 if a_layout else 1, "n_multiple": 16, "k_multiple": 16}
    formats = (f"e4m3:{block}:float32" for block in (a_block, b_block))
    layouts: dict[str, Any] = {"a_scale_layout": a_layout, "b_scale_layout": b_layout}

    @_subject("gemm", *formats, name=f"scaled_mm_fp8_{name}", strided=False, **sizes, **layouts)
    def dense(a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor) -> torch.Tensor:
        _require_fp8(a.device, hopper_only=a_layout is not None)
        left, right = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn).T
        scales = a_scales.T if a_layout else a_scales, a_recipe, b_scales.T, b_recipe
        return functional.scaled_mm(left, right, *scales, output_dtype=torch.float32, use_fast_accum=use_fast_accum)


@_subject("grouped_gemm", *["e4m3:row:float32"] * 2, strided=False, n_multiple=16, k_multiple=16)
def scaled_grouped_mm_fp8_row(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, offsets: torch.Tensor
) -> Any:
    _require_fp8(a.device, hopper_only=True)
    left, right = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn).mT
    scales = a_scales[:, 0], ScalingType.RowWise, b_scales[..., 0], ScalingType.RowWise
    return functional.scaled_grouped_mm(left, right, *scales, offs=offsets[1:])  # type: ignore[attr-defined]


_declare_fp8("tensor", "tensor", "tensor")
_declare_fp8("tensor_fast", "tensor", "tensor", use_fast_accum=True)
_declare_fp8("row", "row", "row")
_declare_fp8("1x128", "1x128", "1x128")
_declare_fp8("128x128", "1x128", "128x128")
for _element, _small in _ELEMENTS.items():
    _declare_casts(_element, _small)
for _format in _RECIPES:
    _declare_gemms(_format)
