"""Triton kernels for microscaling formats, equal to `mxref` bit for bit."""

from mxgpu._casts import dequantize, quantize
from mxgpu._fused import add_rms_norm_quantize, rms_norm_quantize, silu_mul_quantize
from mxgpu._gemm.api import gemm, gemm_accumulator, gemm_configs, grouped_gemm, prepare
from mxgpu._gemm.config import GemmConfig
from mxgpu._swizzle import swizzle, unswizzle
from mxgpu._tensor import MXTensor

__all__ = [
    "GemmConfig",
    "MXTensor",
    "add_rms_norm_quantize",
    "dequantize",
    "gemm",
    "gemm_accumulator",
    "gemm_configs",
    "grouped_gemm",
    "prepare",
    "quantize",
    "rms_norm_quantize",
    "silu_mul_quantize",
    "swizzle",
    "unswizzle",
]
