"""Sound fused kernels, each built from parts that the broken ones replace."""

from functools import partial

import numpy as np
import torch

from conformance import may_round, operation, subject
from tests.catalogue import steps

BF16 = {"dtypes": "bfloat16"}
ties_away = partial(steps.encode, round=steps.half_away)


def silu(x):
    return x / (1 + torch.exp(-x))


def normalized(x, eps, count=None):
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / (count or x.shape[1]) + eps)


def linear(a, b, b_scales):
    return steps.matmul(a, steps.dequantize(b, b_scales, "e2m1"))


def routed(a, b, b_scales, experts, weights):
    every = torch.stack([linear(a, *expert) for expert in zip(b, b_scales, strict=True)])
    return (every[experts.long(), torch.arange(len(a))[:, None]] * weights[..., None]).sum(1)


@operation(inputs={"x": "float[rows, k]", "gain": "float32[k]"}, outputs={"y": "mxfp4[rows, k]", "top": "float[rows]"})
def gain_and_top(x, gain):
    y = may_round(np.maximum(x, 0) * gain)
    return y, y.max(-1)


@subject("fake_quantize", "mxfp8", **BF16)
def fake_quantize_rounds_its_scale_up(x):
    return steps.dequantize(*steps.quantize(x, "e4m3", threshold=1.75 + 2**-23), "e4m3").to(x.dtype)


@subject("silu_mul_quantize", "mxfp4")
def silu_mul_in_the_input_dtype(gate, up):
    return steps.quantize(torch.nn.functional.silu(gate) * up, "e2m1")


@subject("rms_norm_quantize", "mxfp8")
def rms_norm_in_float32(x, weight, eps):
    return steps.quantize(normalized(x.float(), eps) * weight, "e4m3", threshold=1.75 + 2**-23)


@subject("add_rms_norm_quantize", "mxfp8", **BF16)
def add_rms_norm_in_place(x, residual, weight, eps):
    residual += x
    return *steps.quantize(normalized(residual.float(), eps).to(x.dtype) * weight, "e4m3"), residual


@subject("gemm", "bf16", "mxfp4", bias=True, output="mxfp8")
def gemm_quantizes_through_bfloat16(a, _, b, b_scales, bias):
    return steps.quantize((linear(a, b, b_scales) + bias).bfloat16(), "e4m3")


@subject("gemm", "bf16", "nvfp4", bias=True)
def gemm_adds_its_bias_last(a, _, b, b_scales, b_tensor_scale, bias):
    return (steps.matmul(a, steps.nvfp4_blocks(b, b_scales)) * b_tensor_scale + bias).bfloat16()


@subject("grouped_gemm", "bf16", "mxfp4", bias=True)
def grouped_starts_from_its_bias(a, _, b, b_scales, offsets, bias):
    out = bias.repeat_interleave(offsets.diff(), 0)
    for left, right in zip(a.split(64, -1), steps.dequantize(b, b_scales, "e2m1").split(64, -1), strict=True):
        out += steps.grouped(left, right, steps.groups(offsets))
    return out


@subject("routed_gemm", "bf16", "mxfp4")
def routed_gemm_in_float32(a, _, b, b_scales, experts, weights):
    return routed(a, b, b_scales, experts, weights)


@subject(gain_and_top, **BF16)
def gain_in_float32(x, gain):
    y = x.float().relu() * gain
    return *steps.quantize(y, "e2m1"), y.amax(-1).to(x.dtype)
