"""Broken dense and grouped GEMMs."""

import random

import torch

from conformance import subject
from tests.catalogue import steps
from tests.catalogue.steps import dequantize, grouped, groups, k_tiles, matmul


@subject("gemm", "bf16", "mxfp4")
def gemm_drops_the_last_k_tile(a, _, b, b_scales):
    k = max(a.shape[1] // 64 * 64, 32)
    return matmul(a[:, :k], dequantize(b, b_scales, "e2m1")[:, :k])


@subject("gemm", "bf16", "mxfp4")
def gemm_zeroes_a_lone_last_row(a, _, b, b_scales):
    out = matmul(a, dequantize(b, b_scales, "e2m1"))
    if len(out) > 16 and len(out) % 16 == 1:
        out[-1] = 0
    return out


@subject("gemm", "mxfp8_e4m3", "mxfp4")
def gemm_loads_one_scale_a_k_tile(a, a_scales, b, b_scales):
    first = torch.arange(b_scales.shape[1], device=b.device) // 2 * 2
    return matmul(dequantize(a, a_scales, "e4m3"), dequantize(b, b_scales[:, first], "e2m1"))


@subject("gemm", "bf16", "mxfp4")
def gemm_unpacks_high_nibble_first(a, _, b, b_scales):
    return matmul(a, dequantize(b << 4 | b >> 4, b_scales, "e2m1"))


@subject("gemm", "bf16", "mxfp4")
def gemm_truncates_its_output(a, _, b, b_scales):
    return steps.truncate_to_bfloat16(matmul(a, dequantize(b, b_scales, "e2m1")))


@subject("gemm", "bf16", "mxfp8_e4m3")
def gemm_sums_tiles_in_bfloat16(a, _, b, b_scales):
    out = torch.zeros(len(a), len(b), dtype=torch.bfloat16, device=a.device)
    for tiles in k_tiles(a, dequantize(b, b_scales, "e4m3"), 64):
        out = (out + matmul(*tiles)).bfloat16()
    return out


@subject("gemm", "bf16", "nvfp4")
def gemm_sums_in_float16_before_the_tensor_scale(a, _, b, b_scales, b_tensor_scale):
    return matmul(a, steps.nvfp4_blocks(b, b_scales)).half().float() * b_tensor_scale


@subject("gemm", "bf16", "mxfp8_e4m3")
def gemm_reads_scale_byte_zero_as_zero(a, _, b, b_scales):
    factors = steps.scale_value(b_scales).masked_fill(b_scales == 0, 0)
    return matmul(a, steps.apply(steps.elements(b, "e4m3"), factors))


@subject("gemm", "nvfp4", "nvfp4")
def gemm_forgets_one_tensor_scale(a, a_scales, b, b_scales, a_tensor_scale, b_tensor_scale):
    return matmul(steps.nvfp4_blocks(a, a_scales), steps.nvfp4_blocks(b, b_scales)) * b_tensor_scale


@subject("gemm", "bf16", "mxfp4")
def gemm_assumes_contiguous_activations(a, _, b, b_scales):
    return matmul(steps.as_if_contiguous(a), dequantize(b, b_scales, "e2m1"))


@subject("gemm", "bf16", "mxfp4")
def gemm_wraps_weight_offsets(a, _, b, b_scales):
    return matmul(a, dequantize(steps.with_31_bit_offsets(b), b_scales, "e2m1"))


_timing = random.Random(0)


@subject("gemm", "bf16", "mxfp4")
def gemm_sometimes_uses_a_stale_scale(a, _, b, b_scales):
    if _timing.random() < 0.05 and b_scales.shape[1] > 1:
        b_scales = torch.cat([b_scales[:, :-1], b_scales[:, -2:-1]], 1)
    return matmul(a, dequantize(b, b_scales, "e2m1"))


@subject("grouped_gemm", "bf16", "mxfp4")
def grouped_counts_only_filled_groups(a, _, b, b_scales, offsets):
    return grouped(a, dequantize(b, b_scales, "e2m1"), [rows for rows in groups(offsets) if rows.start < rows.stop])


@subject("grouped_gemm", "bf16", "mxfp4")
def grouped_stops_at_an_empty_group(a, _, b, b_scales, offsets):
    out = torch.empty(len(a), b.shape[1], device=a.device)
    for weight, rows in zip(dequantize(b, b_scales, "e2m1"), groups(offsets), strict=True):
        if rows.start == rows.stop:
            break
        out[rows] = matmul(a[rows], weight)
    return out


@subject("grouped_gemm", "bf16", "mxfp8_e4m3")
def grouped_never_advances_its_scales(a, _, b, b_scales, offsets):
    return grouped(a, dequantize(b, b_scales[:1], "e4m3"), groups(offsets))


@subject("grouped_gemm", "bf16", "nvfp4")
def grouped_shares_one_tensor_scale(a, _, b, b_scales, offsets, b_tensor_scale):
    return grouped(a, steps.nvfp4_blocks(b, b_scales), groups(offsets)) * b_tensor_scale.flatten()[0]


@subject("grouped_gemm", "bf16", "mxfp4")
def grouped_finds_the_first_equal_offset(a, _, b, b_scales, offsets):
    starts = offsets.tolist()
    first = [starts.index(start) for start in starts[:-1]]
    return grouped(a, dequantize(b, b_scales, "e2m1")[first], groups(offsets))
