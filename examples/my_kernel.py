"""A sound MXFP4 quantizer and dequantizer in Triton, each wrapped as a subject.

mxcheck run examples/my_kernel.py
"""

import torch
import triton
import triton.language as tl

import conformance

# Blocks per program. Triton's interpreter is quickest with few, large programs.
BLOCKS = 32 if torch.cuda.is_available() else 1024


@triton.jit
def _e2m1(scaled):
    """The nearest code for a magnitude. `>` and `>=` take turns, which sends each tie to the even code."""
    code = (scaled > 0.25).to(tl.int32) + (scaled >= 0.75) + (scaled > 1.25) + (scaled >= 1.75)
    return code + (scaled > 2.5) + (scaled >= 3.5) + (scaled > 5.0)


@triton.jit
def _quantize(x, data, scales, count, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    bits = tl.load(x + block * 32 + tl.arange(0, 32), block < count, 0.0).to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    # On the bits, because a floating-point maximum drops NaN.
    exponent = tl.max(magnitude, 1, keep_dims=True) >> 23
    scale = tl.maximum(exponent - 2, 0)
    inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
    codes = _e2m1(magnitude.to(tl.float32, bitcast=True) * inverse) | ((bits >> 28) & 8)
    low, high = tl.split(tl.where(exponent == 255, 0, codes).reshape(BLOCKS, 16, 2))
    tl.store(data + block * 16 + tl.arange(0, 16), (low | (high << 4)).to(tl.uint8), block < count)
    tl.store(scales + block, tl.where(exponent == 255, 255, scale).to(tl.uint8), block < count)


@triton.jit
def _dequantize(data, scales, out, count, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    packed = tl.load(data + block * 16 + tl.arange(0, 16), block < count, 0).to(tl.int32)
    scale = tl.load(scales + block, block < count, 0).to(tl.int32)
    codes = tl.interleave(packed & 15, packed >> 4)
    magnitude = tl.where((codes & 7) < 2, (codes & 1) * (126 << 23), ((codes & 7) + 252) << 22)
    element = (magnitude | ((codes & 8) << 28)).to(tl.float32, bitcast=True)
    # Byte 0 is the subnormal 2^-127, and byte 255 is NaN: both need the top mantissa bit.
    factor = ((scale << 23) | tl.where((scale == 0) | (scale == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    tl.store(out + block * 32 + tl.arange(0, 32), element * factor, block < count)


@conformance.subject("quantize", "mxfp4", scale_rule="floor")
def quantize(x):
    rows, k = x.shape
    data = torch.empty((rows, k // 2), dtype=torch.uint8, device=x.device)
    scales = torch.empty((rows, k // 32), dtype=torch.uint8, device=x.device)
    _quantize[(triton.cdiv(scales.numel(), BLOCKS),)](x.float().contiguous(), data, scales, scales.numel(), BLOCKS)
    return data, scales


@conformance.subject("dequantize", "mxfp4")
def dequantize(data, scales, dtype):
    out = torch.empty((data.shape[0], data.shape[1] * 2), dtype=torch.float32, device=data.device)
    grid = (triton.cdiv(scales.numel(), BLOCKS),)
    _dequantize[grid](data.contiguous(), scales.contiguous(), out, scales.numel(), BLOCKS)
    return out.to(dtype)
