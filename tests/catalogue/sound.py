"""Sound subjects. They differ from the reference in every way that is lawful, and most declare nothing."""

import math

import torch

from conformance import subject
from tests.catalogue import kernels, steps
from tests.catalogue.steps import amax, blocks, dequantize, k_tiles, matmul, quantize


@subject("encode", "e4m3")
def encode_with_torch(x):
    return x.float().clamp(-448, 448).to(torch.float8_e4m3fn)


@subject("decode", "e2m1")
def decode_without_negative_zero(codes, dtype):
    return (steps.decode(codes, "e2m1") + 0.0).to(dtype)


@subject("quantize", "mxfp4")
def quantize_even(x):
    return quantize(x, "e2m1", threshold=1.75)


@subject("quantize", "mxfp8_e4m3")
def quantize_round_up(x):
    return quantize(x, "e4m3", threshold=math.nextafter(1.75, 2))


@subject("quantize", "mxfp6_e2m3")
def quantize_ceil_with_unit_zero_blocks(x):
    data, scales = quantize(x, "e2m3", threshold=math.nextafter(1, 2))
    return data, scales.masked_fill(amax(blocks(x)) == 0, 127)


@subject("quantize", "mxfp8_e5m2", k_multiple=1)
def quantize_own_threshold_and_short_blocks(x):
    data, scales = quantize(steps.pad_to(x, 1, 32), "e5m2", threshold=1.625)
    return data[:, : x.shape[1]], scales


@subject("quantize", "mxfp4")
def quantize_saturates_infinite_blocks(x):
    largest = amax(blocks(x))
    return quantize(x, "e2m1", steps.scale_byte(largest, "e2m1").masked_fill(largest.isinf(), 254))


@subject("quantize", "nvfp4", finite=True)
def quantize_in_modelopt_order(x, tensor_scale):
    return steps.nvfp4_quantize(x, tensor_scale)


@subject("quantize", "nvfp4", finite=True)
def quantize_in_torchao_order(x, tensor_scale):
    values = blocks(x.float(), 16)
    # A tensor divisor, because CUDA multiplies by the reciprocal of a Python number.
    scales = steps.encode((amax(values) / values.new_tensor(6) / tensor_scale).clamp(2**-6, 448), "e4m3")
    factors = 1 / tensor_scale / steps.decode(scales, "e4m3").float()
    return steps.pack(steps.encode(values * factors[..., None], "e2m1").flatten(-2)), scales


@subject("dequantize", "mxfp6_e3m2")
def dequantize_saturates(data, scales, dtype):
    limit = torch.finfo(dtype).max
    return dequantize(data, scales, "e3m2").clamp(-limit, limit).to(dtype)


@subject("dequantize", "nvfp4")
def dequantize_in_float32(data, scales, dtype, tensor_scale):
    return (steps.nvfp4_blocks(data, scales).float() * tensor_scale).to(dtype)


@subject("swizzle", "blackwell_scale")
def swizzle_by_permute(data):
    return steps.blackwell(steps.pad_to(data, 128, 4))


@subject("gemm", "bf16", "mxfp4")
def gemm_dequantizes_to_bfloat16(a, _, b, b_scales):
    return (a.float() @ dequantize(b, b_scales, "e2m1").bfloat16().float().T).bfloat16()


@subject("gemm", "mxfp8_e4m3", "mxfp8_e4m3")
def gemm_sums_tiles_backwards(a, a_scales, b, b_scales):
    out = torch.zeros(len(a), len(b), device=a.device)
    for tiles in reversed(k_tiles(dequantize(a, a_scales, "e4m3"), dequantize(b, b_scales, "e4m3"), 64)):
        out += matmul(*tiles)
    return out


@subject("gemm", "fp16", "nvfp4")
def gemm_splits_k_four_ways(a, _, b, b_scales, b_tensor_scale):
    weights = steps.nvfp4_blocks(b, b_scales).float()
    parts = [a[:, lane::4].float() @ weights[:, lane::4].T for lane in range(4)]
    return ((parts[0] + parts[1] + (parts[2] + parts[3])) * b_tensor_scale).half()


@subject("grouped_gemm", "bf16", "mxfp4")
def grouped_in_float64(a, _, b, b_scales, offsets):
    return steps.grouped(a, dequantize(b, b_scales, "e2m1"), steps.groups(offsets))


@subject("quantize", "mxfp4", dtypes="float32")
def triton_quantize(x):
    return kernels.quantize(x)


@subject("dequantize", "mxfp4", dtypes="float32")
def triton_dequantize(data, scales, dtype):
    return kernels.dequantize(data, scales)


@subject("gemm", "bf16", "mxfp4")
def triton_gemm(a, _, b, b_scales):
    return kernels.gemm(a, b, b_scales)


@subject("dequantize", "e5m2:64x64:bfloat16", k_multiple=1)
def dequantize_ragged_tiles(data, scales, dtype):
    return (data.view(torch.float8_e5m2).float() * steps.spread(scales, data, 64, 64)).to(dtype)


@subject("dequantize", "uint4:1x128:float32:zero_point")
def dequantize_scales_the_zero_point_apart(data, scales, dtype, zero_points):
    codes = steps.unpack(data).float()
    return (codes * steps.spread(scales, codes, 1, 128) - steps.spread(zero_points * scales, codes, 1, 128)).to(dtype)


@subject("swizzle", "awq_zeros", row_multiple=8)
def swizzle_into_awq_words(data):
    return steps.nibbles(data.T.reshape(data.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]])


@subject("quantize", "e4m3:128x128:float32")
def quantize_tiles_by_a_reciprocal(x):
    scales = steps.reduced(x.abs(), 128, 128).clamp(min=1e-4) / 448
    return steps.to_fp8(x * steps.spread(1 / scales, x, 128, 128)), scales


@subject("quantize", "int8:row:float32")
def quantize_rows_to_int8(x):
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10)
    return (x * (127 / largest)).nan_to_num(0).round().clamp(-128, 127).to(torch.int8), largest / 127


@subject("quantize", "uint4:1x128:float16:zero_point")
def quantize_with_zero_points(x):
    return steps.asymmetric(x)


@subject("quantize", "mxfp4", rounding="stochastic")
def quantize_draws_eight_random_bits(x):
    return quantize(x, "e2m1", encode=steps.drawing(8))


@subject("gemm", "e4m3:1x128:float32", "e4m3:128x128:float32")
def gemm_scales_the_sum_of_each_tile(a, a_scales, b, b_scales):
    out = torch.zeros(len(a), len(b), device=a.device)
    b_scales = b_scales.repeat_interleave(128, 0)[: len(b)]
    for index, tiles in enumerate(k_tiles(steps.fp8(a), steps.fp8(b), 128)):
        out += matmul(*tiles) * a_scales[:, index, None] * b_scales[:, index]
    return out.bfloat16()


@subject("gemm", "int8:row:float32", "int8:row:float32")
def gemm_scales_integer_sums(a, a_scales, b, b_scales):
    return matmul(a.view(torch.int8), b.view(torch.int8)) * a_scales * b_scales.T


@subject("gemm", "fp16", "uint4:1x128:float16:zero_point")
def gemm_dequantizes_int4_to_float16(a, _, b, b_scales, b_zero_points):
    codes = steps.unpack(b).half()
    zeros, scales = (steps.spread(part, codes, 1, 128).half() for part in (b_zero_points, b_scales))
    return matmul(a, (codes - zeros) * scales).half()
