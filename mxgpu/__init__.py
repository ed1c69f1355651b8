"""Triton kernels for microscaling formats, equal to `mxref` bit for bit."""

from mxgpu._casts import dequantize, quantize
from mxgpu._swizzle import swizzle, unswizzle
from mxgpu._tensor import MXTensor

__all__ = ["MXTensor", "dequantize", "quantize", "swizzle", "unswizzle"]
