"""compressed-tensors: its weight presets, from min-max scales through `compress`, and back through `decompress`."""

import functools
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

import conformance

# format -> its preset, its compressor, the key of its elements, their dtype, and the dtype of its scales.
_PRESETS = {
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", "weight_packed", torch.uint8, torch.uint8),
    "mxfp8_e4m3": ("MXFP8A16", "mxfp8-quantized", "weight", torch.float8_e4m3fn, torch.uint8),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", "weight_packed", torch.uint8, torch.float8_e4m3fn),
}


def _divisor(tensor_scale: torch.Tensor | None) -> dict[str, torch.Tensor]:
    return {} if tensor_scale is None else {"weight_global_scale": tensor_scale.reshape(1)}


def _declare(format: str, preset: str, compression: str, key: str, element: torch.dtype, scale: torch.dtype) -> None:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(compression)
    subject = functools.partial(conformance.subject, library="compressed-tensors")
    if format == "nvfp4":
        subject = functools.partial(subject, tensor_scale="divisor")

    @subject("quantize", format, name=f"compress_{format}")
    def compress(x: torch.Tensor, tensor_scale: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        state = _divisor(tensor_scale)
        scales, _ = compute_dynamic_scales_and_zp(x, scheme.weights, None, state.get("weight_global_scale"))
        state = compressor.compress({**state, "weight": x, "weight_scale": scales}, scheme)
        return state[key], state["weight_scale"]

    @subject("dequantize", format, name=f"decompress_{format}", dtypes="bfloat16")
    def decompress(
        data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, tensor_scale: torch.Tensor | None = None
    ) -> Any:
        state = {**_divisor(tensor_scale), key: data.view(element), "weight_scale": scales.view(scale)}
        return compressor.decompress(state, scheme)["weight"]


for _format, _preset in _PRESETS.items():
    _declare(_format, *_preset)
