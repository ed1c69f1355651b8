"""Broken fused kernels."""

import torch

from conformance import subject
from tests.catalogue import steps
from tests.catalogue.fused import BF16, gain_and_top, linear, normalized, routed, silu, ties_away


@subject("fake_quantize", "mxfp4", **BF16)
def fake_quantize_rounds_ties_away(x):
    return steps.dequantize(*steps.quantize(x, "e2m1", encode=ties_away), "e2m1").to(x.dtype)


@subject("silu_mul_quantize", "mxfp4", **BF16)
def silu_mul_rounds_ties_away(gate, up):
    return steps.quantize(silu(gate.float()) * up, "e2m1", encode=ties_away)


@subject("silu_mul_quantize", "mxfp8", **BF16)
def silu_mul_takes_gelu(gate, up):
    return steps.quantize(torch.nn.functional.gelu(gate.float(), approximate="tanh").bfloat16() * up, "e4m3")


@subject("silu_mul_quantize", "mxfp4", **BF16)
def silu_mul_takes_a_rough_tanh(gate, up):
    half = gate.float() / 2
    return steps.quantize(half * (1 + torch.tanh(half).half().float()) * up, "e2m1")


@subject("silu_mul_quantize", "mxfp4", **BF16)
def silu_mul_gates_with_up(gate, up):
    return steps.quantize(silu(up.float()) * gate, "e2m1")


@subject("rms_norm_quantize", "mxfp4", **BF16)
def rms_norm_rounds_ties_away(x, weight, eps):
    return steps.quantize(normalized(x.float(), eps) * weight, "e2m1", encode=ties_away)


@subject("rms_norm_quantize", "mxfp4", **BF16)
def rms_norm_adds_eps_to_the_root(x, weight, eps):
    return steps.quantize(x / (x.float().square().mean(-1, keepdim=True).sqrt() + eps) * weight, "e2m1")


@subject("rms_norm_quantize", "mxfp8", **BF16)
def rms_norm_counts_its_padding(x, weight, eps):
    return steps.quantize(normalized(x.float(), eps, count=1 << (x.shape[1] - 1).bit_length()) * weight, "e4m3")


@subject("add_rms_norm_quantize", "mxfp8", **BF16)
def add_rms_norm_rounds_ties_away(x, residual, weight, eps):
    total = x.float() + residual
    return *steps.quantize(normalized(total, eps) * weight, "e4m3", encode=ties_away), total.bfloat16()


@subject("add_rms_norm_quantize", "mxfp8", **BF16)
def add_rms_norm_keeps_the_old_residual(x, residual, weight, eps):
    return *steps.quantize(normalized(x.float() + residual, eps) * weight, "e4m3"), residual


@subject("gemm", "bf16", "nvfp4", bias=True)
def gemm_scales_its_bias(a, _, b, b_scales, b_tensor_scale, bias):
    return (steps.matmul(a, steps.nvfp4_blocks(b, b_scales)) + bias) * b_tensor_scale


@subject("grouped_gemm", "bf16", "mxfp4", bias=True)
def grouped_adds_its_bias_twice(a, _, b, b_scales, offsets, bias):
    sums = steps.grouped(a, steps.dequantize(b, b_scales, "e2m1"), steps.groups(offsets))
    return sums + 2 * bias.repeat_interleave(offsets.diff(), 0)


@subject("gemm", "bf16", "mxfp4", output="mxfp4")
def gemm_quantizes_ties_away(a, _, b, b_scales):
    return steps.quantize(linear(a, b, b_scales), "e2m1", encode=ties_away)


@subject("gemm", "bf16", "mxfp4", output="mxfp8")
def gemm_quantizes_without_its_k_tail(a, _, b, b_scales):
    k = max(a.shape[1] // 64 * 64, 32)
    return steps.quantize(linear(a[:, :k], b[:, : k // 2], b_scales[:, : k // 32]), "e4m3")


@subject("routed_gemm", "bf16", "mxfp4")
def routed_gemm_keeps_the_first_expert(a, _, b, b_scales, experts, weights):
    return routed(a, b, b_scales, experts[:, :1].expand_as(experts), weights)


@subject("routed_gemm", "bf16", "mxfp4")
def routed_gemm_unpacks_high_nibble_first(a, _, b, b_scales, experts, weights):
    return routed(a, b << 4 | b >> 4, b_scales, experts, weights)


@subject(gain_and_top, **BF16)
def gain_rounds_ties_away(x, gain):
    y = x.float().relu() * gain
    return *steps.quantize(y, "e2m1", encode=ties_away), y.amax(-1).to(x.dtype)
