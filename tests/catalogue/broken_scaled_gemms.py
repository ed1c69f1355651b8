"""Broken GEMMs with float scales, tiles and zero points, and some that are wrong only at real sizes."""

import torch

from conformance import subject
from tests.catalogue.steps import dequantize, fp8, grouped, groups, matmul, spread, unpack

GROUP, TILE, ROW = (f"e4m3:{block}:float32" for block in ("1x128", "128x128", "row"))
INT4 = "uint4:1x128:float16:zero_point"


def scaled(data, scales, height=1):
    return fp8(data).double() * spread(scales, data, height, 128)


def int4(data, scales, zero_points):
    codes = unpack(data)
    return (codes.double() - spread(zero_points, codes, 1, 128)) * spread(scales, codes, 1, 128)


@subject("gemm", GROUP, TILE)
def gemm_never_leaves_the_first_row_of_tiles(a, a_scales, b, b_scales):
    return matmul(scaled(a, a_scales), scaled(b, b_scales[:1].expand_as(b_scales), 128))


@subject("gemm", GROUP, TILE)
def gemm_takes_activation_scales_as_column_major(a, a_scales, b, b_scales):
    return matmul(scaled(a, a_scales.flatten().view(a_scales.T.shape).T), scaled(b, b_scales, 128))


@subject("gemm", GROUP, TILE)
def gemm_keeps_only_the_exponents_of_scales(a, a_scales, b, b_scales):
    exponents = (b_scales.contiguous().view(torch.int32) & 0x7F800000).view(torch.float32)
    return matmul(scaled(a, a_scales), scaled(b, exponents.where(~b_scales.isnan(), b_scales), 128))


@subject("gemm", ROW, ROW)
def gemm_takes_row_scales_for_one_tensor_scale(a, a_scales, b, b_scales):
    return (fp8(a).double() @ fp8(b).double().T * a_scales[:1] * b_scales.T).float()


@subject("gemm", "int8:row:float32", "int8:row:float32")
def gemm_rounds_row_scales_to_bfloat16(a, a_scales, b, b_scales):
    sums = a.view(torch.int8).double() @ b.view(torch.int8).double().T
    return (sums * a_scales * b_scales.T.bfloat16()).float()


@subject("gemm", "fp16", INT4)
def gemm_adds_one_to_zero_points(a, _, b, b_scales, b_zero_points):
    return matmul(a, int4(b, b_scales, b_zero_points + 1))


@subject("grouped_gemm", GROUP, TILE)
def grouped_shares_the_first_tiles_of_scales(a, a_scales, b, b_scales, offsets):
    weights = torch.stack([scaled(weight, b_scales[0], 128) for weight in b])
    return grouped(scaled(a, a_scales), weights, groups(offsets))


@subject("gemm", "bf16", "mxfp4")
def gemm_skips_its_path_for_large_products(a, _, b, b_scales):
    return matmul(a, dequantize(b, b_scales, "e2m1")) * (min(a.shape) < 512)


@subject("grouped_gemm", "bf16", "mxfp4")
def grouped_keeps_its_scales_after_one_wave(a, _, b, b_scales, offsets):
    last_loaded = torch.arange(len(b), device=b.device).clamp(max=131)
    return grouped(a, dequantize(b, b_scales[last_loaded], "e2m1"), groups(offsets))
