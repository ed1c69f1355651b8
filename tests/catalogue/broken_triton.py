"""Real Triton kernels with one mistake each."""

from conformance import subject
from tests.catalogue import kernels


@subject("quantize", "mxfp4", dtypes="float32")
def triton_quantize_compares_inclusively(x):
    return kernels.quantize(x, "ties")


@subject("quantize", "mxfp4", dtypes="float32")
def triton_quantize_takes_a_float_max(x):
    return kernels.quantize(x, "float max")


@subject("quantize", "mxfp4", dtypes="float32")
def triton_quantize_has_32_bit_offsets(x):
    return kernels.quantize(x, "int32 offsets")


@subject("dequantize", "mxfp4", dtypes="float32")
def triton_dequantize_shifts_the_scale(data, scales, dtype):
    return kernels.dequantize(data, scales, "shifted scale")


@subject("dequantize", "mxfp4", dtypes="float32")
def triton_dequantize_stores_one_too_many(data, scales, dtype):
    return kernels.dequantize(data, scales, "inclusive bound")


@subject("swizzle", "blackwell_scale")
def triton_swizzle_never_writes_padding(data):
    return kernels.swizzle(data, "one mask")


@subject("gemm", "bf16", "mxfp4")
def triton_gemm_masks_data_but_not_scales(a, _, b, b_scales):
    return kernels.gemm(a, b, b_scales, "unmasked scales")
