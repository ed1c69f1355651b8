"""Triton kernels for microscaling formats, equal to `mxref` bit for bit."""

from mxgpu._casts import dequantize, quantize
from mxgpu._gemm.api import gemm, gemm_accumulator, gemm_configs, grouped_gemm, prepare
from mxgpu._gemm.config import GemmConfig
from mxgpu._swizzle import swizzle, unswizzle
from mxgpu._tensor import MXTensor

__all__ = [
    "GemmConfig",
    "MXTensor",
    "dequantize",
    "gemm",
    "gemm_accumulator",
    "gemm_configs",
    "grouped_gemm",
    "prepare",
    "quantize",
    "swizzle",
    "unswizzle",
]
