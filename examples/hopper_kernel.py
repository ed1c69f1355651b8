"""Your own kernel reading Hopper-swizzled mxfp4: one block of the weight, as bf16, straight from its layout.

Check it with `mxcheck run examples/hopper_kernel.py`.
"""

import torch
import triton
import triton.language as tl

import conformance
import mxgpu
from mxgpu import hopper

ROWS, K = tl.constexpr(128), tl.constexpr(128)


@triton.jit
def block(array, pitch, height: tl.constexpr, width: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    column = tl.program_id(1) * width + tl.arange(0, width)
    return array + row[:, None] * pitch + column[None, :]


@triton.jit
def upcast_kernel(data, scales, out, k):
    packed = tl.load(block(data, 2 * k, ROWS // 4, 2 * K))
    packed_scales = tl.load(block(scales, k, ROWS // 32, K))
    weight = hopper.dequantize(packed, packed_scales, mma=3, warps=4)  # (ROWS, K) bf16: ready for tl.dot
    tl.store(block(out, k, ROWS, K), weight)


@conformance.subject("dequantize", "mxfp4", dtypes="bfloat16")
def upcast(data, scales, dtype):
    rows, k = data.shape[0], 2 * data.shape[1]
    # Padding to whole blocks of the kernel leaves it nothing to mask.
    data = mxgpu.swizzle(data, "hopper_value_mma3", pad_to=(128, 64))
    scales = mxgpu.swizzle(scales, "hopper_scale_w4", pad_to=(128, 4))
    out = torch.empty(4 * data.shape[0], data.shape[1] // 2, dtype=dtype, device=data.device)
    upcast_kernel[out.shape[0] // 128, out.shape[1] // 128](data, scales, out, out.shape[1], num_warps=4)
    return out[:rows, :k]
