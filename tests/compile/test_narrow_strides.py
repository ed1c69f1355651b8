"""Strides that are only a multiple of 2 or 1: `mxcheck compile` checks their widths, and here they run."""

import numpy as np
import pytest
import torch

import mxgpu
import mxref
from tests.layouts.test_reference import nonzero_bytes, same

pytestmark = pytest.mark.parametrize("multiple", [2, 1])
either_axis = pytest.mark.parametrize("axis", [-1, -2])


def with_stride(tensor, multiple):
    """The same values in rows that are `multiple` elements further apart, with all bits set between them."""
    rows, columns = tensor.shape
    assert columns % 16 == 0
    wide = tensor.new_full((rows, (columns + multiple) * tensor.itemsize), 0xFF, dtype=torch.uint8).view(tensor.dtype)
    return wide[:, :columns].copy_(tensor)


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", torch.bfloat16), ("mxfp8_e4m3", torch.float32)])
@either_axis
def test_casts(format, dtype, axis, multiple, device):
    x = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = mxref.quantize(x.float().numpy(), format, axis)
    mx = mxgpu.quantize(with_stride(x.to(device), multiple), format, axis)
    codes = expected.codes.swapaxes(axis, -1)
    same(mx.data.cpu().numpy(), (mxref.pack(codes, "e2m1") if format == "mxfp4" else codes).swapaxes(axis, -1))
    same(mx.scales.cpu().numpy(), expected.scales)
    values = mxgpu.dequantize(mxgpu.MXTensor(with_stride(mx.data, multiple), mx.scales, format, axis=axis))
    same(values.cpu().numpy().view(np.uint32), mxref.dequantize(expected).view(np.uint32))


@pytest.mark.parametrize("layout", mxref.LAYOUTS)
@either_axis
def test_layouts(layout, axis, multiple, device):
    plain = nonzero_bytes(144, 80 + multiple)
    swizzled = mxgpu.swizzle(torch.from_numpy(plain).to(device), layout, axis=axis)
    same(swizzled.cpu().numpy(), mxref.swizzle(plain, layout, axis=axis))
    same(mxgpu.unswizzle(swizzled, layout, plain.shape, axis=axis).cpu().numpy(), plain)


def test_gemm(multiple, device):
    # Small integers are exact in mxfp4 and in every partial sum.
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, (rows, 160), generator=generator).bfloat16() for rows in (20, 80))
    mx = mxgpu.quantize(b.to(device), "mxfp4")
    weight = mxgpu.MXTensor(with_stride(mx.data, multiple), mx.scales, "mxfp4")
    out = with_stride(torch.zeros(20, 80, device=device), multiple)
    mxgpu.gemm(with_stride(a.to(device), multiple), weight, out=out)
    same(out.cpu().numpy(), (a.long() @ b.long().T).float().numpy())
