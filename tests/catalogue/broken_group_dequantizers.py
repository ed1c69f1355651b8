"""Broken dequantizers for float scales, tiles and integer groups, and a broken packing."""

import torch

from conformance import subject
from tests.catalogue.steps import fp8, nibbles, spread, unpack

GPTQ = "uint4:1x128:float16:zero_point"


@subject("dequantize", "e4m3:128x128:float32")
def dequantize_reads_tile_scales_transposed(data, scales, dtype):
    return (fp8(data) * spread(scales.reshape(scales.shape[::-1]).T, data, 128, 128)).to(dtype)


@subject("dequantize", "e5m2:64x64:bfloat16")
def dequantize_forgets_a_ragged_last_tile(data, scales, dtype):
    whole = max(len(data) // 64, 1)
    rows = torch.arange(len(scales), device=data.device).clamp(max=whole - 1)
    return (data.view(torch.float8_e5m2).float() * spread(scales[rows], data, 64, 64)).to(dtype)


@subject("dequantize", "e4m3:1x128:float32")
def dequantize_packs_float_scales_as_e8m0(data, scales, dtype):
    powers = (scales.contiguous().view(torch.int32) >> 23 << 23).view(torch.float32)
    return (fp8(data) * spread(powers, data, 1, 128)).to(dtype)


@subject("dequantize", "e4m3:row:float32")
def dequantize_reads_fn_as_fnuz(data, scales, dtype):
    return (data.view(torch.float8_e4m3fnuz).float() * scales).to(dtype)


@subject("dequantize", GPTQ)
def dequantize_adds_one_to_zero_points(data, scales, dtype, zero_points):
    codes = unpack(data).float()
    return ((codes - spread(zero_points + 1, codes, 1, 128)) * spread(scales, codes, 1, 128)).to(dtype)


@subject("dequantize", "int4:1x128:bfloat16")
def dequantize_takes_int4_as_offset_binary(data, scales, dtype):
    codes = unpack(data).float()
    return ((codes - 8) * spread(scales, codes, 1, 128)).to(dtype)


@subject("swizzle", "awq_zeros", row_multiple=8)
def swizzle_packs_awq_words_in_order(data):
    return nibbles(data.T.reshape(data.shape[1], -1, 8))
