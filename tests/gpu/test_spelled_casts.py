"""The casts of float scales, tiles, rows and tensors, the NVFP4 orders, and `out`."""

import ml_dtypes
import numpy as np
import pytest
import torch

import mxgpu
import mxref
from mxgpu._arguments import SPELLED
from tests.gpu.bridge import FLOATS, NUMPY, assert_quantized, assert_same_bits, to_kernels, to_numpy, to_torch
from tests.gpu.test_casts import VIEWS, check_both_casts, every_pattern, noise

GROUPS, TILES, ROW, TENSOR = SPELLED[:4]
NVFP4_TILES = SPELLED[-1]
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def blocks_of_every_size(format, dtype, length):
    """A stack whose matrices go from subnormal to nearly the largest, with one of zeros, an Inf and a NaN."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(NUMPY[dtype])
    rows = {1: 2, 16: 19, 128: 130}.get(mxref.get_format(format).block_rows, 3)
    exponents = np.linspace(info.minexp - info.nmant, info.maxexp - 3, 7).round()
    x = (rng.standard_normal((7, rows, length)) * np.exp2(exponents)[:, None, None]).astype(NUMPY[dtype])
    x[2], x[4, -1, -1], x[5, 0, 0] = -0.0, np.inf, np.nan
    return x


@pytest.mark.parametrize("format", SPELLED)
@pytest.mark.parametrize(
    ("dtype", "length", "axis"),
    [(torch.bfloat16, 256, -1), (torch.float16, 144, -1), (torch.float32, 131, -1), (torch.bfloat16, 144, -2)],
    ids=str,
)
def test_both_casts(format, dtype, length, axis, device):
    x = np.moveaxis(blocks_of_every_size(format, dtype, length), -1, axis)
    check_both_casts(to_torch(x, device), format, axis)


@pytest.mark.parametrize("format", [ROW, TENSOR])
@pytest.mark.parametrize("length", [2304, 32768, 32784])
def test_long_lines(format, length, device):
    x = noise((3, length), device)
    x[1, -1] = 999
    check_both_casts(x, format, -1)


@pytest.mark.parametrize("format", [GROUPS, TILES, ROW, "e4m3:tensor:e8m0", NVFP4_TILES])
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (5,), (2, 2, 3, 40)], ids=str)
def test_any_rank(format, shape, device):
    for axis in range(len(shape))[-2:]:
        check_both_casts(noise(shape, device), format, axis)


@pytest.mark.slow
@pytest.mark.parametrize("format", [GROUPS, TENSOR, NVFP4_TILES])
@pytest.mark.parametrize("view", ["left half", "stride a multiple of 2", "misaligned", "transposed", "every other"])
def test_views(format, view, device):
    check_both_casts(VIEWS[view](noise((2, 48, 128), device)), format, -1)


@pytest.mark.parametrize("format", ["e4m3:1x128:e8m0", "e4m3:tensor:e8m0"])
def test_a_scale_rule(format, device):
    x = noise((9, 4, 256), device)
    assert_quantized(mxgpu.quantize(x, format, -1, "round_up"), mxref.quantize(to_numpy(x), format, -1, "round_up"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("order", mxref.NVFP4_ORDERS)
@pytest.mark.parametrize(
    ("format", "given"),
    [(GROUPS, {}), (NVFP4_TILES, {}), ("nvfp4", {"tensor_scale": 3e-41}), ("nvfp4", {"tensor_divisor": 2.7})],
)
def test_every_pattern_in_each_order(format, given, order, dtype, device):
    x = every_pattern(dtype)[:: 1 if device == "cuda" else 3]
    actual = mxgpu.quantize(to_torch(x, device), format, nvfp4_order=order, **given)
    expected = mxref.quantize(x, format, nvfp4_order=order, **given)
    assert_quantized(actual, expected)
    assert (actual.tensor_divisor is None) == (expected.tensor_divisor is None)
    if expected.tensor_divisor is not None:
        assert_same_bits(actual.tensor_divisor, np.asarray(expected.tensor_divisor))


def test_quotients_beside_every_tie(device):
    """Each row has its own scale, and elements within two float32 steps of a tie times that scale."""
    count, rng = (1 << 16 if device == "cuda" else 64), np.random.default_rng(0)
    amax = rng.integers(1, 0x7F000000, (count, 1), np.int32).view(np.float32)
    values = mxref.decode(np.arange(127), "e4m3")
    ties = rng.choice((values[1:] + values[:-1]) / 2, (count, 127)) * (amax / np.float32(448))
    beside = np.maximum(ties.view(np.int32) + rng.integers(-2, 3, ties.shape, np.int32), 0).view(np.float32)
    check_both_casts(to_torch(np.concatenate([amax, -beside], axis=1), device), GROUPS, -1)


@pytest.mark.parametrize("binade", [0, *(pytest.param(each, marks=pytest.mark.gpu) for each in (-130, -120, 126))])
def test_every_bfloat16_quotient(binade, device):
    """Every significand of amax, with every significand in each binade that does not round to zero."""
    tops = mxref.round_to(np.ldexp(np.arange(128, 256), binade - 7), ml_dtypes.bfloat16).view(np.int16)
    below = np.maximum(tops[:, None] - np.arange(20 * 128, dtype=np.int16), 0)
    check_both_casts(to_torch(-below.view(ml_dtypes.bfloat16), device), ROW, -1)


@every_dtype
def test_dequantize_every_code(dtype, device):
    scales = np.array([[1.0], [0.3], [-7e-41], [3e36], [0.0], [np.inf], [(1 + 2**-8) / 3]], np.float32)
    mx = mxref.MXArray(np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1)), scales, ROW)
    assert_same_bits(mxgpu.dequantize(to_kernels(mx, device), dtype), mxref.dequantize(mx, NUMPY[dtype]))


def turned(like):
    """A tensor of that shape, with its axes in memory in the opposite order."""
    backwards = list(range(like.ndim))[::-1]
    return torch.full_like(like.permute(backwards), 77, memory_format=torch.contiguous_format).permute(backwards)


@pytest.mark.parametrize("shape", [(24, 256), (2, 3, 4, 160)], ids=str)
@pytest.mark.parametrize(("format", "layout"), [(GROUPS, None), ("nvfp4", None), ("mxfp4", "hopper_scale_w4")])
def test_out_with_any_strides(format, layout, shape, device):
    x = noise(shape, device)
    expected = mxgpu.quantize(x, format, scale_layout=layout)
    data, scales, values = turned(expected.data), turned(expected.scales), turned(x)
    actual = mxgpu.quantize(x, format, scale_layout=layout, out=(data, scales))
    assert torch.equal(data, expected.data)
    assert torch.equal(scales, expected.scales)
    assert mxgpu.dequantize(actual, out=values) is values
    assert torch.equal(values, mxgpu.dequantize(expected, x.dtype))
    assert mxgpu.quantize(-x, format, scale_layout=layout, out=expected) is expected
    assert torch.equal(-values, mxgpu.dequantize(expected, x.dtype))


BAD = {
    "no kernels for e4m3:1x64:float32; expected one of .*1x128": lambda x, mx: mxgpu.quantize(x, "e4m3:1x64:float32"),
    "a: mxgpu has no GEMM for e4m3:1x128:float32": lambda x, mx: mxgpu.gemm(mx, x),
    "axis: the tiles of": lambda x, mx: mxgpu.quantize(x[None], TILES, 0),
    "nvfp4_order: unknown name 'te'": lambda x, mx: mxgpu.quantize(x, "nvfp4", nvfp4_order="te"),
    "either it or tensor_scale": lambda x, mx: mxgpu.quantize(x, "nvfp4", tensor_scale=1, tensor_divisor=1),
    "out: expected e4m3:row:float32 of shape": lambda x, mx: mxgpu.quantize(x, ROW, out=mx),
    "out: scales: expected shape": lambda x, mx: mxgpu.quantize(x, ROW, out=(mx.data, mx.scales)),
    "out: expected an MXTensor, or a pair": lambda x, mx: mxgpu.quantize(x, GROUPS, out=x),
    "out: expected torch.float16": lambda x, mx: mxgpu.dequantize(mx, torch.float16, out=x),
    "out: expected memory of its own": lambda x, mx: mxgpu.dequantize(mx, out=x[0].expand(2, -1)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message, device):
    x = noise((2, 256), device)
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](x, mxgpu.quantize(x, GROUPS))
