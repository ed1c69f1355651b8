"""Broken dequantizers and swizzles."""

import random

import torch

from conformance import subject
from tests.catalogue import steps
from tests.catalogue.steps import apply, dequantize, elements, scale_value

WIDE = ("float32", "bfloat16")


@subject("dequantize", "mxfp8_e4m3")
def dequantize_takes_exp2_of_255(data, scales, dtype):
    return apply(elements(data, "e4m3"), torch.exp2(scales.float() - 127)).to(dtype)


@subject("dequantize", "mxfp4", dtypes=WIDE)
def dequantize_divides_by_a_flushed_reciprocal(data, scales, dtype):
    reciprocal = 1 / scale_value(scales)
    return apply(elements(data, "e2m1"), 1 / reciprocal.masked_fill(reciprocal < 2.0**-126, 0)).to(dtype)


@subject("dequantize", "mxfp8_e5m2")
def dequantize_casts_the_scale_first(data, scales, dtype):
    return apply(elements(data, "e5m2").to(dtype), scale_value(scales).to(dtype))


@subject("dequantize", "nvfp4")
def dequantize_truncates_to_bfloat16(data, scales, dtype, tensor_scale):
    values = steps.nvfp4_blocks(data, scales).float() * tensor_scale
    return steps.truncate_to_bfloat16(values) if dtype == torch.bfloat16 else values.to(dtype)


@subject("dequantize", "mxfp4")
def dequantize_reads_nibbles_like_gguf(data, scales, dtype):
    pairs = steps.blocks(data, 16)
    codes = torch.cat([pairs & 15, pairs >> 4], -1).flatten(-2)
    return apply(steps.decode(codes, "e2m1"), scale_value(scales)).to(dtype)


@subject("dequantize", "mxfp8_e4m3", scale_layout="blackwell_scale")
def dequantize_reads_swizzled_scales_as_rows(data, scales, dtype):
    rows, columns = data.shape[0], data.shape[1] // 32
    return dequantize(data, scales.reshape(-1, columns + -columns % 4)[:rows, :columns], "e4m3").to(dtype)


@subject("dequantize", "nvfp4", dtypes="float32")
def dequantize_applies_the_tensor_scale_twice(data, scales, dtype, tensor_scale):
    return steps.nvfp4_blocks(data, scales).float() * tensor_scale * tensor_scale


@subject("dequantize", "nvfp4", dtypes="float32")
def dequantize_divides_by_the_tensor_scale(data, scales, dtype, tensor_scale):
    return steps.nvfp4_blocks(data, scales).float() / tensor_scale


@subject("dequantize", "mxfp6_e3m2")
def dequantize_assumes_contiguous_scales(data, scales, dtype):
    return dequantize(data, steps.as_if_contiguous(scales), "e3m2").to(dtype)


@subject("dequantize", "mxfp4")
def dequantize_wraps_row_offsets(data, scales, dtype):
    return dequantize(steps.with_31_bit_offsets(data), scales, "e2m1").to(dtype)


@subject("dequantize", "mxfp6_e2m3")
def dequantize_skips_a_lone_last_row(data, scales, dtype):
    out = torch.empty(data.shape, dtype=dtype, device=data.device)
    rows = data.shape[0] - (data.shape[0] > 8 and data.shape[0] % 8 == 1)
    out[:rows] = dequantize(data[:rows], scales[:rows], "e2m3")
    return out


@subject("dequantize", "mxint8", dtypes=WIDE)
def dequantize_reads_integers_unsigned(data, scales, dtype):
    return apply(data.double() / 64, scale_value(scales)).to(dtype)


@subject("dequantize", "mxfp8_e4m3", dtypes=WIDE)
def dequantize_misreads_nan_and_byte_zero(data, scales, dtype):
    values = torch.where(data & 0x7F == 0x7F, torch.where(data > 127, -480, 480), elements(data, "e4m3"))
    return apply(values, scale_value(scales).masked_fill(scales == 0, 0)).to(dtype)


_timing = random.Random(0)


@subject("dequantize", "mxfp4")
def dequantize_sometimes_stores_a_row_early(data, scales, dtype):
    out = dequantize(data, scales, "e2m1").to(dtype)
    if _timing.random() < 0.05 and len(out) > 1:
        out[-1] = out[-2]
    return out


@subject("swizzle", "blackwell_scale")
def swizzle_pads_with_unit_scales(data):
    return steps.blackwell(steps.pad_to(data, 128, 4, value=127))


@subject("swizzle", "blackwell_scale")
def swizzle_orders_tiles_by_column(data):
    return steps.blackwell_tiles(steps.pad_to(data, 128, 4)).permute(3, 0, 2, 1, 4).flatten()


@subject("swizzle", "blackwell_scale", batched=True)
def swizzle_pads_the_batch_as_one(data):
    batch = data.shape[:-2].numel()
    padded = steps.pad_to(data.flatten(0, -2), 128, 4)
    missing = batch * (data.shape[-2] + -data.shape[-2] % 128) - padded.shape[0]
    return steps.blackwell(torch.nn.functional.pad(padded, (0, 0, 0, missing)))


@subject("swizzle", "cdna4_scale")
def swizzle_only_pads(data):
    return steps.pad_to(data, 32, 8)
