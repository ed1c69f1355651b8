"""mxref takes torch's tensors and dtypes wherever it takes NumPy's."""

import ml_dtypes
import numpy as np
import pytest
import torch

import mxref

ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "e8m0": torch.float8_e8m0fnu,
}
X = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, *ELEMENTS.values()])
def test_a_tensor_of_any_float_dtype_is_its_values(dtype, device):
    x = (X.abs() if dtype == torch.float8_e8m0fnu else X).to(dtype).to(device).T
    values = x.double().cpu().numpy()
    ours, theirs = mxref.quantize(x, "mxfp4"), mxref.quantize(values, "mxfp4")
    assert np.array_equal(ours.codes, theirs.codes) and np.array_equal(ours.scales, theirs.scales)
    assert np.array_equal(mxref.encode(x, "e3m2"), mxref.encode(values, "e3m2"))
    assert np.array_equal(mxref.gemm(x, x, out_dtype=torch.float64), mxref.gemm(values, values, out_dtype=np.float64))


@pytest.mark.parametrize("element", ELEMENTS)
def test_a_tensor_in_an_elements_dtype_is_its_codes(element):
    codes = torch.arange(256, dtype=torch.uint8).view(ELEMENTS[element])
    np.testing.assert_array_equal(mxref.decode(codes, element), codes.float().numpy())
    assert mxref.from_ml_dtypes(codes).tolist() == mxref.unpack(codes, element).tolist() == list(range(256))
    with pytest.raises(TypeError, match="codes: expected uint8; got float8"):
        mxref.decode(codes, "e5m2" if element == "e4m3" else "e4m3")


@pytest.mark.parametrize(("format", "scale"), [("mxfp4", torch.float8_e8m0fnu), ("nvfp4", torch.float8_e4m3fn)])
def test_packed_fp4_and_typed_scales_make_an_array(format, scale):
    mx = mxref.quantize(X, format)
    packed = mxref.pack(mx.codes, "e2m1")
    data, scales = torch.from_numpy(packed).view(torch.float4_e2m1fn_x2), torch.from_numpy(mx.scales).view(scale)
    again = mxref.MXArray(data, scales, format, tensor_scale=mx.tensor_scale and torch.tensor(mx.tensor_scale))
    values = mxref.dequantize(again, torch.bfloat16)
    assert values.dtype == ml_dtypes.bfloat16 and np.array_equal(values, mxref.dequantize(mx, ml_dtypes.bfloat16))
    assert np.array_equal(mxref.unpack(data, "e2m1"), mx.codes)
    assert np.array_equal(mxref.swizzle(scales, "blackwell_scale"), mxref.swizzle(mx.scales, "blackwell_scale"))


def test_a_parameter_and_a_lazily_negated_view_are_read_as_they_print():
    assert np.array_equal(mxref.round_to(torch.nn.Parameter(X.bfloat16()), torch.float32), X.bfloat16().float())
    assert np.array_equal(mxref.round_to(torch.complex(X, X).conj().imag, np.float32), -X)


@pytest.mark.parametrize("x", [X.int(), X.to_sparse(), X.to("meta"), torch.complex(X, X)])
def test_a_tensor_without_plain_floats_is_refused_by_name(x):
    with pytest.raises(TypeError, match=r"^x: expected"):
        mxref.quantize(x, "mxfp4")
