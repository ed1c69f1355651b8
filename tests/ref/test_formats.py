"""Spelled formats and a user's own, against the oracle."""

import pickle
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import mxref
from mxref import Element, Format
from tests.ref import format_oracle, oracle
from tests.ref.format_oracle import Spec
from tests.ref.inputs import DTYPES, assert_same_values, cast, ties

E2M1, E4M3, E8M0, INT8 = map(mxref.get_element, ("e2m1", "e4m3", "e8m0", "int8"))
FLOAT32 = mxref.SCALES["float32"]
SPELLED = [
    "e4m3:1x16:float32", "e4m3:4x8:float32", "e4m3:row:float32", "e4m3:tensor:float32", "e4m3:4x16:e8m0",
    "e5m2:3x5:bfloat16", "e4m3fnuz:1x16:float32", "e5m2fnuz:1x8:e8m0", "e4m3fnuz:row:e8m0", "e3m2:5x1:float16",
    "int8:row:float32", "int4:1x7:bfloat16", "int8:1x32:e8m0", "e2m1:1x16:e4m3", "e2m1:1x64:e8m0", "e2m3:1x7:e8m0",
    "e2m1:4x4:e4m3:tensor_scale", "e2m1:1x32:e4m3:tensor_scale", "e4m3:1x8:float32:tensor_scale",
    "e2m1:1x32:e8m0:tensor_scale", "uint4:1x16:float16:zero_point", "uint4:2x8:float32:zero_point",
    "int8:row:float32:zero_point", "int4:1x8:e8m0:zero_point", "uint4:tensor:bfloat16:zero_point",
]  # fmt: skip
UINT8 = Element("uint8", 8, 0, 8, 0, signed=False)
# Some borrow a built-in name, which must count for nothing.
OWN = [
    (Format("mxfp4", E2M1, E8M0, 12), Spec("e2m1", 1, 12, "e8m0")),
    (Format("nvfp4", E4M3, E4M3, 8, has_tensor_scale=True), Spec("e4m3", 1, 8, "e4m3", "tensor_scale")),
    (Format("f", E4M3, E8M0, 8, -3), Spec("e4m3", 1, 8, "e8m0", unit=1 / 8)),
    (Format("f", INT8, FLOAT32, 8, -6), Spec("int8", 1, 8, "float32", unit=1 / 64)),
    (Format("f", Element("e4m3", 8, 1, 6, 0), E8M0, 8), Spec("e1m6", 1, 8, "e8m0")),
    (Format("f", Element("e2m2", 5, 2, 2, 1), E8M0, 8), Spec("e2m2", 1, 8, "e8m0")),
    (Format("f", UINT8, FLOAT32, 8, has_zero_point=True), Spec("uint8", 1, 8, "float32", "zero_point")),
]
FORMATS = [
    *(pytest.param(mxref.get_format(text), format_oracle.read(text), id=text) for text in SPELLED),
    *(pytest.param(*pair, id=f"own{index}") for index, pair in enumerate(OWN)),
]


def assert_matches_oracle(x, format, spec):
    mx, wide = mxref.quantize(x, format), cast(x, np.float64)
    g = format_oracle.tensor_scale(wide.ravel().tolist(), spec) if spec.extra == "tensor_scale" else 1.0
    assert mx.tensor_scale == (g if spec.extra == "tensor_scale" else None)
    blocks = defaultdict(list)
    for place in np.ndindex(x.shape):
        blocks[format_oracle.block_of(spec, *place)].append(place)
    assert set(np.ndindex(mx.scales.shape)) == set(blocks)
    scales, zero_points, codes = np.zeros(mx.scales.shape), np.zeros(mx.scales.shape, int), np.zeros(x.shape, int)
    for block, places in blocks.items():
        index = tuple(zip(*places, strict=True))
        scales[block], zero_points[block], codes[index] = format_oracle.quantize_block(wide[index].tolist(), spec, g)
    assert_same_values(mxref.decode_scales(mx.scales, format), scales)
    np.testing.assert_array_equal(mx.codes, codes)
    if spec.extra == "zero_point":
        np.testing.assert_array_equal(mx.zero_points, zero_points)


@pytest.mark.parametrize(("format", "spec"), FORMATS)
def test_quantize_equals_the_oracle(format, spec):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((9, 37)) * 2.0 ** rng.integers(-6, 6, (9, 1))
    for dtype in ("float32", "bfloat16", "float16"):
        assert_matches_oracle(cast(x, DTYPES[dtype]), format, spec)
    x[:4, :16], x[4], x[5] = -0.0, np.abs(x[4]), -np.abs(x[5])
    for largest in (1e-44, 1e-39, 1e-5, 1e7, 3.4e38):
        assert_matches_oracle(cast(x / np.abs(x).max() * largest, np.float32), format, spec)
    assert_matches_oracle(np.float32([[3.4e38, -3.3e38, 1e38]]), format, spec)
    assert_matches_oracle(np.float32([[0, -0.0]]), format, spec)
    x[0, 3], x[6, 20], x[8, 36] = np.nan, np.inf, -np.inf
    assert_matches_oracle(cast(x, np.float32), format, spec)


@pytest.mark.parametrize("element", ["e4m3", "e4m3fnuz", "e2m1", "int4"])
@pytest.mark.parametrize("scale", [3, 0.7])
def test_ties_under_a_scale_that_is_no_power_of_two(element, scale):
    quotients, top = ties(element, np.float32), format_oracle.top_of(element)
    text = f"{element}:row:float32"
    assert_matches_oracle(quotients[None, np.abs(quotients) <= top] * np.float32(scale), text, format_oracle.read(text))


@pytest.mark.parametrize(("format", "spec"), FORMATS)
def test_dequantize_equals_the_oracle(format, spec):
    rng, count = np.random.default_rng(0), oracle.CODE_COUNTS[spec.element]
    codes, shape = np.resize(rng.permutation(count), (7, 37)), format.scales_shape((7, 37))
    g = float(np.float32(0.3)) if spec.extra == "tensor_scale" else 1.0
    zero_points = rng.integers(0, count, shape)
    extra = {"tensor_scale": {"tensor_scale": g}, "zero_point": {"zero_points": zero_points}}.get(spec.extra, {})
    # FP8 without NaN and under small scales takes a quicker way.
    finite = np.where(np.isfinite(mxref.decode(codes, format.element)), codes, 1)
    for used, low, high in ((finite, -12, 4), (finite, -149, -120), (codes, -30, 127)):
        scales = mxref.encode_scales(2.0 ** rng.uniform(low, high, shape), format)
        mx, values = mxref.MXArray(used, scales, format, **extra), mxref.decode_scales(scales, format)
        blocks = [format_oracle.block_of(spec, *place) for place in np.ndindex(codes.shape)]
        parts = list(zip(used.ravel().tolist(), blocks, strict=True))
        for name, dtype in DTYPES.items():
            expected = [format_oracle.value(c, zero_points[b], float(values[b]), spec, g, name) for c, b in parts]
            assert_same_values(mxref.dequantize(mx, dtype).ravel(), expected)


def test_a_value_is_rounded_to_16_bits_once():
    # Many of these products are beside a bfloat16 tie, and become the tie itself in float32.
    midpoints = 1 + np.arange(1, 256, 2) / 256
    scales = np.float32(midpoints / 1.125)[:, None]
    mx = mxref.MXArray(np.full(scales.shape, 0x39), scales, "e4m3:row:float32")
    once = mxref.round_to(1.125 * scales.astype(np.float64), DTYPES["bfloat16"])
    assert (once != mxref.dequantize(mx).astype(DTYPES["bfloat16"])).any()
    assert_same_values(mxref.dequantize(mx, DTYPES["bfloat16"]), once)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("e4m3:128x128:float32", (2, 300, 700)),
        ("e4m3:tensor:e8m0", (2, 300, 700)),
        ("uint4:100x48:float16:zero_point", (2, 300, 700)),
        ("int8:row:float32", (1, 2, 140_001)),
        ("e2m1:1x140000:e4m3:tensor_scale", (1, 2, 290_000)),
    ],
)
def test_large_blocks_on_either_axis_equal_each_block_alone(text, shape):
    rng, format = np.random.default_rng(0), mxref.get_format(text)
    x = rng.standard_normal(shape, np.float32)
    given = {"tensor_scale": 0.01} if format.has_tensor_scale else {}
    mx, turned = mxref.quantize(x, format, **given), mxref.quantize(x.mT, format, -2, **given)
    values = mxref.dequantize(mx)
    for ours, theirs in ((mx.codes, turned.codes), (mx.scales, turned.scales), (values, mxref.dequantize(turned))):
        np.testing.assert_array_equal(ours, theirs.mT, strict=True)
    for block in np.ndindex(mx.scales.shape):
        box = tuple(slice(i * size, (i + 1) * size) for i, size in zip(block, format.block_shape(3), strict=True))
        flat = replace(format, block_rows=1, block_size=mxref.WHOLE)
        ends = mxref.quantize(np.float32([x[box].min(), x[box].max()]), flat, **given)
        assert ends.scales == mx.scales[block]
        alone = mxref.quantize(x[box].ravel(), flat, scales=ends.scales, zero_points=ends.zero_points, **given)
        np.testing.assert_array_equal(alone.codes, mx.codes[box].ravel())
        np.testing.assert_array_equal(mxref.dequantize(alone), values[box].ravel())


@pytest.mark.parametrize(
    ("block", "shape", "expected"),
    [
        ("128x128", (3, 129, 128), (3, 2, 1)),
        ("row", (5, 0), (5, 1)),
        ("row", (0, 5), (0, 1)),
        ("tensor", (0, 0), (1, 1)),
        ("tensor", (4, 5, 6), (4, 1, 1)),
        ("tensor", (7,), (1,)),
        ("16x16", (0, 20), (0, 2)),
    ],
)
def test_the_shape_of_the_scales(block, shape, expected):
    mx = mxref.quantize(np.zeros(shape, np.float32), f"e4m3:{block}:float32")
    np.testing.assert_array_equal(mx.scales, np.ones(expected, np.float32), strict=True)
    assert mxref.dequantize(mx).shape == shape


@pytest.mark.parametrize("order", mxref.NVFP4_ORDERS)
def test_nvfp4_without_a_tensor_scale_is_nvfp4_with_one_of_1(order):
    x = np.random.default_rng(0).standard_normal((30, 40)) * 2.0 ** np.arange(-16, 14)[:, None]
    ours = mxref.quantize(x, "e2m1:1x16:e4m3", nvfp4_order=order)
    theirs = mxref.quantize(x, "nvfp4", tensor_scale=1, nvfp4_order=order)
    np.testing.assert_array_equal(ours.scales, theirs.scales, strict=True)
    np.testing.assert_array_equal(ours.codes, theirs.codes, strict=True)


def test_a_spelling_has_one_name_and_a_format_is_a_plain_value():
    assert mxref.get_format("e2m1:1x32:e8m0") is mxref.FORMATS["mxfp4"]
    assert mxref.get_operand("FP4:1x16:fp8:tensor_scale") == "nvfp4"
    format = mxref.get_format("U4: 1×0128 :half:Zero-Point")
    assert format.name == "uint4:1x128:float16:zero_point"
    assert {format: 1}[pickle.loads(pickle.dumps(format))]
    names = ("mxint8", "e4m3:row:e8m0", "nvfp4", "e2m1:1x16:e4m3", "int4:1x8:e8m0:zero_point")
    assert [mxref.get_format(name).scaling for name in names] == ["power_of_two"] * 2 + ["two_level"] + ["float"] * 2


@pytest.mark.parametrize("bits", [2, 3, 5, 7])
def test_codes_of_any_width_pack_as_a_stream_of_bits(bits):
    element = Element("mine", bits, 0, bits - 1, 0)
    codes = np.random.default_rng(0).integers(0, 1 << bits, 19, np.uint8)
    stream = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
    np.testing.assert_array_equal(mxref.pack(codes, element), np.packbits(stream, bitorder="little"))
    np.testing.assert_array_equal(mxref.unpack(mxref.pack(codes, element), element, length=19), codes)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("e4m3:1x128", "ELEMENT:BLOCK:SCALE"),
        ("e9m9:row:float32", "the element of .*e4m3fnuz"),
        ("e4m3:128:float32", "the block of"),
        ("e4m3:0x128:float32", "positive integer sizes"),
        ("e4m3:row:float64", "the scale of .*bfloat16"),
        ("e4m3:row:float32:bias", "the extra of .*zero_point"),
        ("e4m3:row:float32:zero_point", "needs an integer element"),
        ("e8m0:row:float32", "cannot be the element"),
        ("int8:1x32:float32:tensor_scale", "53 bits"),
        ("uint4:1x32:float16", "x: has negative values.*zero point"),
        (Format("f", E4M3, E2M1), "no NaN"),
        (Format("f", "e2m1", "e8m0"), "Element records"),
        (Format("f", FLOAT32, E8M0), "2 to 8 bits"),
        (Format("f", E2M1, replace(E8M0, bias=120)), "only e8m0"),
        (Format("f", E2M1, E8M0, 32, 40), "within 2"),
        (Format("f", INT8, E4M3, has_tensor_scale=True, has_zero_point=True), "not both"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(format, message):
    with pytest.raises(ValueError, match=message):
        mxref.quantize(-np.ones((2, 32)), format)


X, CODES, ZERO_POINTS = np.ones((2, 8)), np.ones((2, 8), np.uint8), "uint4:row:float16:zero_point"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxref.quantize(np.ones((2, 2, 2)), "e4m3:2x2:float32", 0), "axis: the tiles"),
        (lambda: mxref.quantize(X, "e4m3:row:float32", scale_rule="ceil"), "scale_rule: e4m3:row"),
        (lambda: mxref.quantize(X, "e2m1:2x2:e4m3:tensor_scale", tensor_scale=[1, 2]), "tensor_scale: expected one"),
        (lambda: mxref.quantize(X, ZERO_POINTS, zero_points=[[1], [1]]), "zero_points: .*with scales"),
        (lambda: mxref.MXArray(CODES, [[1], [1]], ZERO_POINTS), "zero_points: .*needs one"),
        (lambda: mxref.MXArray(CODES, [[1], [1]], ZERO_POINTS, zero_points=[1, 1]), "zero_points: expected shape"),
        (lambda: mxref.MXArray(CODES, [[1], [1]], ZERO_POINTS, zero_points=[[1], [16]]), "zero_points: .*0 to 15"),
        (lambda: mxref.MXArray(CODES, [[1], [1]], "mxfp4", zero_points=[[1], [1]]), "zero_points: mxfp4 has none"),
        (lambda: mxref.MXArray(CODES, CODES[:, :1], "e4m3:row:float32"), "scales: expected float"),
        (lambda: mxref.MXArray(CODES, X[:, :1] / 3, "e4m3:row:float16"), "scales: expected float16"),
        (lambda: mxref.to_ml_dtypes(CODES, replace(E4M3, bias=5)), "element: ml_dtypes has no type"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
