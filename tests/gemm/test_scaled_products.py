"""Products of operands with float scales, tiles and zero points: exact, as each model scales them, and the bound."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import mxref
from mxref import _gemm
from tests.gemm.operands import BF16, assert_same, fraction_product, round_fraction, spread

PAIRS = [
    ("e4m3:1x32:float32", "e4m3:4x32:float32"),
    ("e4m3:row:float32", "e5m2fnuz:tensor:float32"),
    ("e4m3:row:float32", "mxfp4"),
    ("int8:row:float32", "uint4:1x24:float16:zero_point"),
    ("e5m2:3x20:bfloat16", "e4m3fnuz:4x48:e8m0"),
    ("e2m1:4x16:e4m3:tensor_scale", "e4m3:1x32:float32:tensor_scale"),
    (None, "int4:1x32:bfloat16"),
    (mxref.Format("mxfp4", *map(mxref.get_element, ("e2m1", "e8m0")), 64), "e2m1:1x32:e4m3:tensor_scale"),
]
MODELS = [
    "float32", "exact,scales=last", "exact,scales=fma", "hopper_fp8", "hopper_fp8,promote=16,scale_order=a_first",
    "hopper_fp8,scales=add,scale_order=b_first,split=40", "hopper_16bit,operands=bf16", "float32,scales=operands",
    "hopper_16bit,operands=bf16,scales=last", "hopper_fp16,scales=fma", "b200_fp8",
]  # fmt: skip


def operands(formats, shape=(5, 7, 77), exponents=(0, 0)):
    rng, (m, n, k) = np.random.default_rng(0), shape
    values = (spread(rng, (rows, k), np.float32, e - 5, e) for rows, e in zip((m, n), exponents, strict=True))
    return [mxref.quantize(x, name) if name else x.astype(BF16) for x, name in zip(values, formats, strict=True)]


def bare(mx):
    return mxref.to_ml_dtypes(mx.codes, mx.description.element)


@np.vectorize(otypes=[np.float32])
def fma(x, y, z):
    return round_fraction(Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)), np.float32)


@pytest.mark.parametrize("formats", PAIRS)
@pytest.mark.parametrize("exponents", [(0, 0), (-130, 10), (100, 10)])
def test_the_exact_product_equals_rational_arithmetic(formats, exponents):
    a, b = operands(formats, exponents=exponents)
    exact = fraction_product(a, b)
    for dtype in (np.float32, BF16, np.float64):
        assert_same(mxref.gemm(a, b, dtype), [[round_fraction(x, dtype) for x in row] for row in exact])


BLOCK_STEPS = {
    "scales=fma": lambda p, sa, sb, total: fma(p, sa * sb, total),
    "scales=fma,scale_order=a_first": lambda p, sa, sb, total: fma(p * sa, sb, total),
    "scales=fma,scale_order=b_first": lambda p, sa, sb, total: fma(p * sb, sa, total),
    "scales=add": lambda p, sa, sb, total: total + p * (sa * sb),
    "scales=add,scale_order=a_first": lambda p, sa, sb, total: total + p * sa * sb,
}


@pytest.mark.parametrize(("b_rows", "promote"), [(1, 128), (4, 128), (4, 64)])
def test_each_blocks_sum_is_scaled_as_the_model_says(b_rows, promote):
    a, b = operands(("e4m3:1x128:float32", f"e4m3:{b_rows}x128:float32"), (6, 10, 300))
    results = set()
    for text, step in BLOCK_STEPS.items():
        total = np.zeros((6, 10), np.float32)
        for k in range(0, 300, promote):
            p = mxref.gemm(bare(a)[:, k : k + promote], bare(b)[:, k : k + promote], accumulator="hopper_fp8")
            total = step(p, a.scales[:, k // 128, None], b.scales[np.arange(10) // b_rows, k // 128], total)
        assert_same(mxref.gemm(a, b, accumulator=f"hopper_fp8,promote={promote},{text}"), total)
        results.add(total.tobytes())
    assert len(results) == len(BLOCK_STEPS)


@pytest.mark.parametrize("block", ["row", "tensor"])
def test_a_rows_or_a_tensors_scale_multiplies_the_finished_sum(block):
    a, b = operands([f"e4m3:{block}:float32"] * 2, (6, 10, 300))
    t, sa, sb = mxref.gemm(bare(a), bare(b), accumulator="hopper_fp8,promote=128"), a.scales, b.scales.T
    for order, expected in {"product": t * (sa * sb), "a_first": t * sa * sb, "b_first": t * sb * sa}.items():
        for scales in ("none", "last", "fma"):
            model = f"hopper_fp8,promote=128,scales={scales},scale_order={order}"
            assert_same(mxref.gemm(a, b, accumulator=model), expected)


def test_scales_that_go_into_the_operands():
    a, b = operands(("e4m3:row:float32", "uint4:1x32:float16:zero_point"))
    for dtype, model in ((np.float32, "float32,scales=operands"), (BF16, "hopper_16bit,operands=bf16")):
        expected = mxref.gemm(mxref.dequantize(a, dtype), mxref.dequantize(b, dtype), accumulator=model)
        assert_same(mxref.gemm(a, b, accumulator=model), expected)
    expected = mxref.gemm(bare(a), mxref.dequantize(b, BF16), accumulator="hopper_16bit") * a.scales
    assert_same(mxref.gemm(a, b, accumulator="hopper_16bit,operands=bf16,scales=last"), expected)


def test_byte_scales_stay_in_the_operands_unless_the_model_says_otherwise():
    a, b = operands(("e4m3:row:float32", "mxfp8"))
    assert_same(mxref.gemm(a, b, accumulator="hopper_fp8"), mxref.gemm(bare(a), b, accumulator="hopper_fp8") * a.scales)
    parts = [mxref.gemm(bare(a)[:, k : k + 32], bare(b)[:, k : k + 32], accumulator="hopper_fp8") for k in (0, 32, 64)]
    total = sum(p * scales for p, scales in zip(parts, mxref.decode_scales(b.scales, "mxfp8").T, strict=True))
    assert_same(mxref.gemm(a, b, accumulator="hopper_fp8,scales=add"), total * a.scales)


@pytest.mark.parametrize("formats", PAIRS)
def test_every_model_stays_within_its_bound(formats):
    for exponents in ((0, 0), (-68, -68), (-135, 100), (100, -135), (60, 62)):
        a, b = operands(formats, exponents=exponents)
        exact = mxref.gemm(a, b, np.float64)
        for model in MODELS:
            bound = mxref.error_bound(a, b, accumulator=model)
            assert ((np.abs(mxref.gemm(a, b, accumulator=model) - exact) <= bound) | np.isinf(bound)).all(), model


@pytest.mark.parametrize("formats", PAIRS)
def test_the_default_bound_is_small_and_holds_wherever_the_scales_enter(formats):
    a, b = operands(formats)
    exact, bound = mxref.gemm(a, b, np.float64), mxref.error_bound(a, b)
    x, y = (mxref.dequantize(side) if isinstance(side, mxref.MXArray) else side.astype(np.float32) for side in (a, b))
    assert (bound < 100 * 2.0**-24 * (np.abs(x) @ np.abs(y).T)).all()
    assert (np.abs(x @ y.T - exact) <= bound).all()
    for scales, order in itertools.product(("operands", "last", "fma", "add"), ("product", "a_first", "b_first")):
        result = mxref.gemm(a, b, accumulator=f"float32,scales={scales},scale_order={order}")
        assert (np.abs(result - exact) <= bound).all()


@pytest.mark.parametrize("block", ["row", "1x2"])
def test_the_bound_allows_for_a_product_of_scales_that_leaves_float32(block):
    codes, format, model = np.full((1, 4), 0x7E, np.uint8), f"e4m3:{block}:float32", "hopper_fp8,scales=fma"
    shape = mxref.get_format(format).scales_shape(codes.shape)
    tiny = mxref.MXArray(codes, np.full(shape, 2.0**-76, np.float32), format)
    assert mxref.gemm(tiny, tiny, accumulator=model) == 0
    assert 0 < mxref.gemm(tiny, tiny, np.float64) <= mxref.error_bound(tiny, tiny, accumulator=model) < 1e-38
    huge = mxref.MXArray(codes & 1 | 1, np.full(shape, 2.0**65, np.float32), format)
    assert np.isfinite(mxref.gemm(huge, huge))
    assert mxref.gemm(huge, huge, accumulator=model) == mxref.error_bound(huge, huge, accumulator=model) == np.inf


@pytest.mark.parametrize("model", ["exact", "hopper_fp8"])
def test_a_nan_scale_spoils_the_rows_of_its_tile(model):
    a, b = operands(PAIRS[0])
    b.scales[1, 2] = np.nan
    spoiled = np.broadcast_to(np.arange(7) >= 4, (5, 7))
    assert_same(np.isnan(mxref.gemm(a, b, accumulator=model)), spoiled)
    assert_same(np.isinf(mxref.error_bound(a, b, accumulator=model)), spoiled)


@pytest.mark.parametrize("formats", PAIRS)
@pytest.mark.parametrize("shape", [(0, 3, 8), (3, 0, 8), (2, 3, 0)])
def test_empty_products_are_zeros(formats, shape):
    a, b = operands(formats, shape)
    for function in (mxref.gemm, mxref.error_bound):
        assert_same(function(a, b, accumulator="hopper_fp8"), np.zeros(shape[:2]))


@pytest.mark.parametrize("model", ["exact", "hopper_fp8"])
def test_neither_groups_nor_the_tiles_of_the_work_need_line_up_with_those_of_the_scales(model, monkeypatch):
    rng = np.random.default_rng(0)
    a = mxref.quantize(spread(rng, (11, 40), np.float32, -9, 9), "e4m3:4x16:float32")
    b = mxref.quantize(spread(rng, (3, 10, 40), np.float32, -9, 9), "uint4:4x16:float16:zero_point")
    whole, bound = mxref.gemm(a, b, accumulator=model), mxref.error_bound(a, b, accumulator=model)
    monkeypatch.setattr(_gemm, "_TILE_VALUES", 120)
    assert_same(mxref.gemm(a, b, accumulator=model), whole)
    np.testing.assert_allclose(mxref.error_bound(a, b, accumulator=model), bound, rtol=1e-12)
    expected = np.concatenate([whole[0, :5], whole[2, 5:]])
    assert_same(mxref.grouped_gemm(a, b, [0, 5, 5, 11], accumulator=model), expected)


def test_a_tensor_scale_for_each_row_is_refused():
    a = mxref.quantize(np.ones((2, 16)), "nvfp4", tensor_scale=[1, 2])
    with pytest.raises(ValueError, match="a: expected one tensor scale for each matrix"):
        mxref.gemm(a, a)


def test_a_widened_half_aligns_one_bit_lower_than_a_stored_one():
    # 256 × 0.5 has exponent 7, or 8 where 0.5 is a subnormal. Only 7 keeps a product of 2^-6 within 13 bits.
    a, codes = np.zeros((1, 32), ml_dtypes.float8_e4m3fn), np.zeros((1, 32), np.uint8)
    a[0, :2], codes[0, :2] = [256, 2.0**-6], [1, 2]
    b = mxref.MXArray(codes, np.full((1, 1), 127, np.uint8), "mxfp4")
    assert mxref.gemm(a, b, np.float32, "hopper_fp8").item() == 128
    assert mxref.gemm(a, b, np.float32, "hopper_fp8,fp4=widened").item() == 128 + 2.0**-6
