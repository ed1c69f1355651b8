"""One small input for each way MX kernels go wrong, with its right value.

The reference and our kernels must give that value, and the catalogue's member of the class must not.
"""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import mxgpu
import mxref
from tests.catalogue import broken_codecs, broken_dequantizers, broken_gemms, broken_quantizers, kernels

E4M3, FP4 = "mxfp8_e4m3", "mxfp4"
ONE = {FP4: 2, E4M3: 0x38}


def block(values):
    return np.pad(np.float32(values), (0, 32 - len(values)))[None]


def filled(shape, code, byte, format, tensor_scale=None):
    scales = np.full((*shape[:-1], shape[-1] // mxref.get_format(format).block_size), byte, np.uint8)
    return mxref.MXArray(np.full(shape, code, np.uint8), scales, format, tensor_scale=tensor_scale)


def packed(mx, device="cpu"):
    data = mxref.pack(mx.codes, mxref.get_format(mx.format).element.name)
    return torch.tensor(data, device=device), torch.tensor(mx.scales, device=device)


def on_device(mx, device):
    scale = None if mx.tensor_scale is None else torch.tensor(float(mx.tensor_scale), device=device)
    return mxgpu.MXTensor(*packed(mx, device), mx.format, tensor_scale=scale)


def same(got, want):
    return all(torch.equal(left.cpu(), right.cpu()) for left, right in zip(got, want, strict=True))


@pytest.mark.parametrize(
    ("format", "values", "byte", "elements", "broken"),
    [
        (FP4, [4], 127, [4], broken_quantizers.quantize_floors_amax_over_six),
        (E4M3, [2 - 2**-23], 119, [448], broken_quantizers.quantize_keeps_amax_in_bfloat16),
        (FP4, [6, 0.25, 1.25, 2.5, 5], 127, [6, 0, 1, 2, 4], broken_quantizers.quantize_rounds_away_and_drops_nan),
        (E4M3, [2**-120], 0, [128], None),
        (E4M3, [500], 127, [448], broken_quantizers.quantize_casts_without_a_clamp),
        (FP4, [math.nan, 1], 255, [0, 0], broken_quantizers.quantize_rounds_away_and_drops_nan),
    ],
)
def test_quantizing(format, values, byte, elements, broken, device):
    x = block(values)
    mx = mxref.quantize(x, format)
    assert mx.scales.tolist() == [[byte]]
    assert np.array_equal(mxref.decode(mx.codes, mxref.get_format(format).element.name), block(elements))
    ours = mxgpu.quantize(torch.tensor(x, device=device), format)
    assert same((ours.data, ours.scales), packed(mx))
    assert broken is None or not same(broken(torch.tensor(x)), packed(mx))


@pytest.mark.parametrize(
    ("element", "value", "rounded", "broken"),
    [
        ("e2m1", 0.25000006, 0.5, None),
        ("e4m3", 1.0625001, 1.125, broken_codecs.encode_through_bfloat16),
        ("e4m3", 126.24, 128, broken_codecs.encode_drops_the_carry),
    ],
)
def test_element_rounding(element, value, rounded, broken, device):
    code = mxref.encode(np.float32([value]), element)
    assert mxref.decode(code, element) == rounded
    # The format's largest value beside it makes the scale 1.
    format = FP4 if element == "e2m1" else E4M3
    x = torch.tensor(block([value, mxref.get_format(format).max]), device=device)
    assert mxgpu.dequantize(mxgpu.quantize(x, format))[0, 0] == rounded
    assert broken is None or broken(torch.tensor([value])).item() != code.item()


@pytest.mark.parametrize(
    ("format", "code", "byte", "tensor_scale", "value"),
    [
        (FP4, 0, 127, None, 0.0),
        (FP4, 1, 127, None, 0.5),
        (FP4, 8, 127, None, -0.0),
        (FP4, 9, 127, None, -0.5),
        ("mxfp8_e5m2", 0x7C, 127, None, math.inf),
        (FP4, ONE[FP4], 0, None, 2.0**-127),
        ("nvfp4", 7, 0x7E, 2.0**-10, 2.625),
    ],
)
def test_dequantizing(format, code, byte, tensor_scale, value, device):
    mx, want = filled((1, 32), code, byte, format, tensor_scale), np.full((1, 32), value, np.float32)
    assert mxref.dequantize(mx).tobytes() == want.tobytes()
    assert mxgpu.dequantize(on_device(mx, device)).cpu().numpy().tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("activation", "weight", "value"),
    [
        pytest.param(2.0**112, filled((1, 128), 0x78, 0, E4M3), 1, id="scale byte 0"),
        pytest.param(64, filled((1, 32), 7, 0x7E, "nvfp4", 2.0**-10), 5376, id="narrow intermediates"),
    ],
)
def test_gemm(activation, weight, value, device):
    a = np.full(weight.shape, activation, np.float32)
    assert mxref.gemm(a.astype(ml_dtypes.bfloat16), weight).item() == value
    ours = mxgpu.gemm(torch.tensor(a, device=device).bfloat16(), on_device(weight, device), out_dtype=torch.float32)
    assert ours.item() == value


@pytest.mark.parametrize("after", [0x00, 0xFE, 0xFF])
def test_only_0xff_shows_a_read_past_the_scales(after, device):
    weight = filled((1, 160), ONE[FP4], 127, FP4)
    assert mxref.gemm(np.ones((1, 160), ml_dtypes.bfloat16), weight).item() == 160
    a, data = torch.ones(1, 160, dtype=torch.bfloat16, device=device), packed(weight, device)[0]
    scales = torch.tensor([[127] * 5 + [after] * 59], dtype=torch.uint8, device=device)[:, :5]
    assert mxgpu.gemm(a, mxgpu.MXTensor(data, scales, FP4)).item() == 160
    assert (kernels.gemm(a, data, scales, "unmasked scales").item() == 160) == (after != 0xFF)


def test_the_even_element_is_the_low_nibble():
    assert mxref.pack(mxref.encode(np.float32([0.5, 1]), "e2m1"), "e2m1").tolist() == [0x21]


@pytest.mark.parametrize(("source", "offset"), [((1, 0), 16), ((32, 0), 4)])
def test_blackwell_scale_offsets(source, offset, device):
    scales = np.zeros((128, 4), np.uint8)
    scales[source] = 1
    assert mxref.swizzle(scales, "blackwell_scale").argmax() == offset
    assert mxgpu.swizzle(torch.tensor(scales, device=device), "blackwell_scale").argmax() == offset


def test_rows_after_an_empty_group_use_their_own_weight(device):
    weights = mxref.quantize(np.float32([1, 2, 4]).repeat(32).reshape(3, 1, 32), FP4)
    offsets, want = np.int32([0, 3, 3, 5]), [[32], [32], [32], [128], [128]]
    assert mxref.grouped_gemm(np.ones((5, 32), ml_dtypes.bfloat16), weights, offsets).tolist() == want
    a, offsets = torch.ones(5, 32, dtype=torch.bfloat16), torch.tensor(offsets)
    assert mxgpu.grouped_gemm(a.to(device), on_device(weights, device), offsets.to(device)).tolist() == want
    assert broken_gemms.grouped_counts_only_filled_groups(a, None, *packed(weights), offsets).tolist() != want


def test_a_row_stride_of_2_to_the_30(device):
    # Only three pages of the 2 GiB are ever touched.
    view = torch.empty(2**31 + 32, dtype=torch.uint8, device=device).as_strided((3, 32), (2**30, 1))
    view.copy_(torch.arange(96).view(3, 32))
    scales = torch.full((3, 2), 127, dtype=torch.uint8, device=device)
    want = mxgpu.dequantize(mxgpu.MXTensor(view.contiguous(), scales, FP4))
    assert torch.equal(mxgpu.dequantize(mxgpu.MXTensor(view, scales, FP4)), want)
    assert not torch.equal(broken_dequantizers.dequantize_wraps_row_offsets(view, scales, torch.float32), want)


def test_the_left_half_of_a_tensor(device):
    whole = torch.tensor([[1.0] * 32 + [6.0] * 32] * 2)
    mx = mxref.quantize(whole.numpy()[:, :32], FP4)
    assert (mxref.dequantize(mx) == 1).all()
    assert (mxgpu.dequantize(mxgpu.quantize(whole.to(device)[:, :32], FP4)) == 1).all()
    assert not same(broken_quantizers.quantize_assumes_contiguous_rows(whole[:, :32]), packed(mx))


def test_the_same_call_gives_the_same_bits(device):
    x = block([1]).repeat(2, 0) * np.float32([[1], [64]])
    want = packed(mxref.quantize(x, FP4))
    for _ in range(20):
        ours = mxgpu.quantize(torch.tensor(x, device=device), FP4)
        assert same((ours.data, ours.scales), want)
    racing = [broken_quantizers.quantize_races_on_one_call_in_twenty(torch.tensor(x)) for _ in range(20)]
    assert sum(not same(result, want) for result in racing) == 1
