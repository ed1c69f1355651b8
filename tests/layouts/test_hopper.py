"""Kernels built from the Hopper device functions equal the reference for every code and scale byte."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import mxref
from conformance.adapters._mxgpu_hopper import hopper_dequantize
from mxgpu import hopper
from mxgpu._launch import launch
from tests.layouts.test_reference import nonzero_bytes, same


def every_code_and_scale():
    """Each column of blocks has all 256 scale bytes, and each block has all 16 codes."""
    codes = np.random.default_rng(0).permuted(np.tile(np.arange(32, dtype=np.uint8) % 16, (256, 4, 1)), axis=2)
    scales = (np.arange(256)[:, None] + 67 * np.arange(4)).astype(np.uint8)
    return mxref.MXArray(codes.reshape(256, 128), scales, "mxfp4")


def check(dequantize, device):
    mx = every_code_and_scale()
    data, scales = (torch.from_numpy(array).to(device) for array in (mxref.pack(mx.codes, "e2m1"), mx.scales))
    actual = dequantize(data, scales, torch.bfloat16).cpu()
    expected = mxref.dequantize(mx, ml_dtypes.bfloat16)
    nan = np.isnan(expected.astype(np.float32))
    same(actual.isnan().numpy(), nan)
    same(actual.view(torch.int16).numpy()[~nan], expected.view(np.int16)[~nan])


@pytest.mark.parametrize("mma", [2, 3])
@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("axis", [-1, 0])
def test_every_code_with_every_scale(mma, warps, axis, device):
    check(lambda *operands: hopper_dequantize(*operands, mma=mma, warps=warps, axis=axis), device)


def test_the_example(device):
    check(runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hopper_kernel.py"))["upcast"], device)


@triton.jit
def _whole(array, rows: tl.constexpr, columns: tl.constexpr):
    return array + tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@triton.jit
def _first_axis_scales_kernel(swizzled, out, WARPS: tl.constexpr):
    tl.store(_whole(out, 4, 512), hopper.unswizzle_scales(tl.load(_whole(swizzled, 128, 16)), WARPS, axis=0))


@pytest.mark.parametrize("warps", [4, 8])
def test_scales_along_the_first_axis(warps, device):
    plain = nonzero_bytes(4, 512)
    swizzled = torch.from_numpy(mxref.swizzle(plain, f"hopper_scale_w{warps}", axis=0)).to(device)
    out = swizzled.new_zeros(4, 512)
    launch(_first_axis_scales_kernel, (1,), swizzled, out, WARPS=warps)
    same(out.cpu().numpy(), plain)


@triton.jit
def _times_identity_kernel(data, scales, identity, out):
    weight = hopper.dequantize(tl.load(_whole(data, 16, 128)), tl.load(_whole(scales, 64, 2)), 3, None)
    tl.store(_whole(out, 64, 64), tl.dot(weight, tl.load(_whole(identity, 64, 64))))


@pytest.mark.gpu
def test_the_result_feeds_the_tensor_core():
    mx = mxref.quantize(np.random.default_rng(0).standard_normal((64, 64), np.float32), "mxfp4")
    data = torch.from_numpy(mxref.swizzle(mxref.pack(mx.codes, "e2m1"), "hopper_value_mma3")).cuda()
    identity, out = torch.eye(64, dtype=torch.bfloat16, device="cuda"), torch.empty(64, 64, device="cuda")
    _times_identity_kernel[(1,)](data, torch.from_numpy(mx.scales).cuda(), identity, out)
    same(out.cpu().numpy(), mxref.dequantize(mx))
