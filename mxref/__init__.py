"""A bit-exact NumPy reference for microscaling formats."""

from mxref._array import MXArray
from mxref._dequantize import dequantize
from mxref._dtypes import from_ml_dtypes, to_ml_dtypes
from mxref._elements import decode, encode
from mxref._gemm import error_bound, gemm, grouped_gemm
from mxref._packing import pack, unpack
from mxref._quantize import quantize
from mxref._rounding import round_to
from mxref._scales import decode_scales, encode_scales
from mxref._swizzle import padding_mask, swizzle, unswizzle
from mxref.accumulators import ACCUMULATORS, Accumulator, get_accumulator
from mxref.formats import (
    ALL_ELEMENTS,
    ELEMENTS,
    FORMATS,
    NVFP4_ORDERS,
    OPERANDS,
    ROUNDINGS,
    SCALE_RULES,
    SCALES,
    WHOLE,
    Element,
    Format,
    get_element,
    get_format,
    get_operand,
    get_scale_rule,
)
from mxref.layouts import ALL_LAYOUTS, LAYOUTS, Layout, get_layout, swizzled_shape

__all__ = [
    "ACCUMULATORS",
    "ALL_ELEMENTS",
    "ALL_LAYOUTS",
    "ELEMENTS",
    "FORMATS",
    "LAYOUTS",
    "NVFP4_ORDERS",
    "OPERANDS",
    "ROUNDINGS",
    "SCALES",
    "SCALE_RULES",
    "WHOLE",
    "Accumulator",
    "Element",
    "Format",
    "Layout",
    "MXArray",
    "decode",
    "decode_scales",
    "dequantize",
    "encode",
    "encode_scales",
    "error_bound",
    "from_ml_dtypes",
    "gemm",
    "get_accumulator",
    "get_element",
    "get_format",
    "get_layout",
    "get_operand",
    "get_scale_rule",
    "grouped_gemm",
    "pack",
    "padding_mask",
    "quantize",
    "round_to",
    "swizzle",
    "swizzled_shape",
    "to_ml_dtypes",
    "unpack",
    "unswizzle",
]
