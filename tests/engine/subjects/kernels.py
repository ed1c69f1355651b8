"""Triton kernels that go outside their tensors. On a GPU the first two really fault."""

import torch
import triton
import triton.language as tl
from plain import quantize, subject


@triton.jit
def _copy(source, target, stored, source_offset, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(target + index, tl.load(source + source_offset + index, index < stored), index < stored)


@triton.jit
def _first_of_each_row(x, out, rows, stride, SIZE: tl.constexpr):
    row = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + row, tl.load(x + row * stride, row < rows), row < rows)


def copy(source, target, extra=0, source_offset=0):
    count = source.numel()
    _copy[(triton.cdiv(count + extra, 1024),)](source, target, count + extra, source_offset, 1024)
    return target


@subject(strided=False)
def illegal_address(x):
    data, scales = quantize(x)
    return data, copy(scales, torch.empty_like(scales), source_offset=2**46 if x.shape[0] > 8 else 0)


@subject(dtypes="bfloat16")
def offsets_in_32_bits(x):
    rows, first = x.contiguous().clone(), torch.empty(len(x), dtype=x.dtype, device=x.device)
    _first_of_each_row[(triton.cdiv(len(x), 64),)](
        x.view(torch.int16), first.view(torch.int16), len(x), x.stride(0), 64
    )
    rows[:, :1] = first[:, None]
    return quantize(rows)


@subject(strided=False)
def unmasked_store(x):
    data, scales = quantize(x)
    return data, copy(scales, torch.empty_like(scales), extra=-scales.numel() % 16)


@subject(strided=False)
def unwritten_in_hidden_memory(x):
    """Its output comes from the allocator by a way that cannot be watched, as in a C++ extension."""
    out = torch.ops.aten.empty.memory_format([4096 + x.numel() // 32], dtype=torch.uint8, device=x.device)[4096:]
    data, scales = quantize(x)
    return data, copy(scales, out, extra=-(scales.numel() > 4)).view(scales.shape)


@subject()
def sound(x):
    data, scales = quantize(x)
    return data, copy(scales, torch.empty_like(scales))
