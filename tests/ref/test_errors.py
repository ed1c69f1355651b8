import numpy as np
import pytest

import mxref

X = np.ones((2, 40), np.float32)
CODES = np.ones((2, 40), np.uint8)
SCALES = np.ones((2, 2), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxref.encode(X, "e9m9"), "element: .*e2m1, e2m3"),
        (lambda: mxref.encode([np.nan], "e2m1"), "x: holds NaN"),
        (lambda: mxref.encode([np.nan], "int8"), "x: holds NaN"),
        (lambda: mxref.encode(X, "e2m1", saturate=False), "saturate: "),
        (lambda: mxref.encode(X, "e2m1", rounding="odd"), "rounding: .*nearest_even"),
        (lambda: mxref.decode([16], "e2m1"), "codes: .*0 to 15; got 16"),
        (lambda: mxref.decode([-1], "e4m3"), "codes: .*got -1"),
        (lambda: mxref.quantize(X, "fp3"), "format: .*mxfp4"),
        (lambda: mxref.quantize(1.0, "mxfp4"), "x: expected at least one axis"),
        (lambda: mxref.quantize(X, "mxfp4", 2), "axis: expected -2 to 1"),
        (lambda: mxref.quantize(X, "mxfp4", scale_rule="best"), "scale_rule: .*floor"),
        (lambda: mxref.quantize(X, "mxfp4", scale_rule=1), "scale_rule: a threshold"),
        (lambda: mxref.quantize(X, "mxfp4", scales=SCALES[0]), r"scales: expected shape \(2, 2\)"),
        (lambda: mxref.quantize(X, "mxfp4", tensor_scale=1), "tensor_scale: mxfp4 has none"),
        (lambda: mxref.quantize(X, "nvfp4", scale_rule="ceil"), "scale_rule: nvfp4"),
        (lambda: mxref.quantize(X, "nvfp4", nvfp4_order="mine"), "nvfp4_order: .*modelopt"),
        (lambda: mxref.quantize(X, "nvfp4", tensor_scale=0), "tensor_scale: expected a positive"),
        (lambda: mxref.quantize(X, "nvfp4", tensor_scale=1e300), "tensor_scale: expected a positive"),
        (lambda: mxref.quantize(X, "nvfp4", tensor_divisor=np.nan), "tensor_divisor: expected a positive"),
        (lambda: mxref.quantize(X, "nvfp4", tensor_scale=[1, 2, 3]), "tensor_scale: expected one number"),
        (lambda: mxref.quantize(X, "nvfp4", tensor_scale=1, tensor_divisor=1), "got both"),
        (lambda: mxref.MXArray(CODES, SCALES, "nvfp4"), r"scales: expected shape \(2, 3\)"),
        (lambda: mxref.MXArray(CODES * 0x21, SCALES, "mxfp4"), "codes: .*one per byte"),
        (lambda: mxref.pack([64], "e2m3"), "codes: .*0 to 63"),
        (lambda: mxref.unpack([1, 2], "e2m1", length=2), "length: "),
    ],
)
def test_a_wrong_value_names_its_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxref.encode(CODES, "e2m1"), "x: expected float64.*got uint8"),
        (lambda: mxref.encode("six", "e2m1"), "x: expected float64"),
        (lambda: mxref.encode([[1], [1, 2]], "e2m1"), "x: expected a NumPy array"),
        (lambda: mxref.quantize(X + 1j, "mxfp4"), "x: .*got complex64"),
        (lambda: mxref.quantize(X, "mxfp4", "floor"), "axis: expected an integer"),
        (lambda: mxref.decode(X, "e2m1"), "codes: expected uint8"),
        (lambda: mxref.MXArray(CODES, X, "mxfp4"), "scales: expected uint8"),
        (lambda: mxref.dequantize(X), "mx: expected an MXArray"),
        (lambda: mxref.dequantize(mxref.quantize(X, "mxfp4"), np.int32), "dtype: .*got int32"),
        (lambda: mxref.round_to(X, "wide"), "dtype: "),
        (lambda: mxref.from_ml_dtypes(X), "array: .*got float32"),
    ],
)
def test_a_wrong_type_names_its_argument(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_other_spellings():
    assert [mxref.get_element(name).name for name in ("UE8M0", "torch.float8_e4m3fn")] == ["e8m0", "e4m3"]
    assert (mxref.get_format("MXFP8").name, mxref.get_scale_rule("RCEIL")) == ("mxfp8_e4m3", "round_up")
