"""NVIDIA's Model Optimizer: the quantized tensors from which it exports MXFP4, MXFP8 and NVFP4 checkpoints."""

import functools
from typing import Any

import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

import conformance

# It reshapes with `view`, which refuses most strides.
_subject = functools.partial(conformance.subject, library="nvidia-modelopt", strided=["misaligned"])


@_subject("quantize", "mxfp4")
def quantize_mxfp4(x: torch.Tensor) -> Any:
    quantized, scales = MXFP4QTensor.quantize(x, 32)
    return quantized._quantized_data, scales.view(len(x), -1)


@_subject("quantize", "mxfp8_e4m3")
def quantize_mxfp8(x: torch.Tensor) -> Any:
    quantized, scales = MXFP8QTensor.quantize(x)
    return quantized._quantized_data, scales


@_subject("quantize", "nvfp4")
def quantize_nvfp4(x: torch.Tensor, tensor_scale: torch.Tensor) -> Any:
    quantized, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=tensor_scale)
    return quantized._quantized_data, scales


@_subject("quantize", "nvfp4", tensor_scale="returned")
def quantize_nvfp4_own_tensor_scale(x: torch.Tensor) -> Any:
    quantized, scales, tensor_scale = NVFP4QTensor.quantize(x, 16)
    return quantized._quantized_data, scales, tensor_scale


@_subject("dequantize", "mxfp4")
def dequantize_mxfp4(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
    return MXFP4QTensor(_unpacked(data), dtype, data).dequantize(scale=scales, block_sizes={-1: 32})


@_subject("dequantize", "mxfp8_e4m3")
def dequantize_mxfp8(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
    return MXFP8QTensor(data.shape, dtype, data.view(torch.float8_e4m3fn)).dequantize(scale=scales)


@_subject("dequantize", "nvfp4")
def dequantize_nvfp4(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, tensor_scale: torch.Tensor) -> Any:
    quantized = NVFP4QTensor(_unpacked(data), dtype, data)
    return quantized.dequantize(scale=scales.view(torch.float8_e4m3fn), double_scale=tensor_scale, block_sizes={-1: 16})


def _unpacked(data: torch.Tensor) -> torch.Size:
    return torch.Size((len(data), 2 * data.shape[1]))
