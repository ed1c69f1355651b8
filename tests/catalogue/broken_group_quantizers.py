"""Broken quantizers for float scales, tiles and integer groups, and for training."""

import torch

from conformance import subject
from tests.catalogue import steps
from tests.catalogue.steps import pack, reduced, spread, to_fp8

GPTQ = "uint4:1x128:float16:zero_point"
PLAIN = {"dtypes": "bfloat16", "finite": True}


@subject("quantize", "e4m3:1x128:float32", **PLAIN)
def quantize_groups_without_a_guard(x):
    scales = reduced(x.abs(), 1, 128) / 448
    return to_fp8(x / spread(scales, x, 1, 128)), scales


@subject("quantize", "e4m3:128x128:e8m0", **PLAIN)
def quantize_tiles_by_their_upper_half(x):
    is_upper = torch.arange(len(x), device=x.device)[:, None] % 128 < 64
    scales = steps.scale_byte(reduced(x.abs() * is_upper, 128, 128), "e4m3")
    return to_fp8(x / spread(steps.scale_value(scales), x, 128, 128)), scales


@subject("quantize", "e4m3:row:bfloat16", **PLAIN)
def quantize_rows_and_then_rounds_the_scale(x):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-4) / 448
    return to_fp8(x / scales), scales.bfloat16()


@subject("quantize", "e4m3fnuz:tensor:float32", **PLAIN)
def quantize_a_tensor_to_fn_for_fnuz(x):
    scale = x.float().abs().amax((0, 1), keepdim=True).clamp(min=1e-4) / 448
    return to_fp8(x / scale), scale


@subject("quantize", GPTQ, **PLAIN)
def quantize_stores_zero_points_less_one(x):
    data, scales, zero_points = steps.asymmetric(x)
    return data, scales, zero_points - 1 & 15


@subject("quantize", "e2m1:16x16:e4m3:tensor_scale", **PLAIN)
def quantize_nvfp4_tiles_with_ties_away(x, tensor_scale):
    scales = steps.encode(reduced(x.abs(), 16, 16) / (6 * tensor_scale), "e4m3")
    quotients = (x / (spread(steps.decode(scales, "e4m3"), x, 16, 16) * tensor_scale)).nan_to_num(0)
    return pack(steps.encode(quotients, "e2m1", steps.half_away)), scales


@subject("quantize", "mxfp4", rounding="stochastic", **PLAIN)
def quantize_draws_two_random_bits(x):
    return steps.quantize(x, "e2m1", encode=steps.drawing(2))
