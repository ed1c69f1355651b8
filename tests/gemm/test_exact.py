import itertools

import numpy as np
import pytest

import mxref
from tests.gemm.operands import BF16, assert_same, fraction_product, random_mx, round_fraction, spread

OUTPUTS = [np.float32, BF16, np.float16, np.float64]


def assert_exact(a, b):
    exact = fraction_product(a, b)
    for dtype in OUTPUTS:
        result = mxref.gemm(a, b, dtype)
        assert result.dtype == dtype
        assert_same(result, [[round_fraction(x, dtype) for x in row] for row in exact])


@pytest.mark.parametrize("format", mxref.FORMATS)
@pytest.mark.parametrize("scales", [(125, 129), (100, 140), (0, 255), (40, 75)])
def test_block_formats_equal_rational_arithmetic(format, scales):
    rng = np.random.default_rng(scales)
    tensor_scale = 0.0123 if format == "nvfp4" else None
    assert_exact(*(random_mx(rng, format, (rows, 77), scales, tensor_scale) for rows in (4, 5)))


@pytest.mark.parametrize(("dtype", "reach"), [(BF16, 60), (np.float16, 14), (np.float32, 60), (np.float64, 300)])
def test_arrays_equal_rational_arithmetic(dtype, reach):
    rng = np.random.default_rng(0)
    assert_exact(spread(rng, (5, 40), dtype, -reach, reach), spread(rng, (6, 40), dtype, -reach, 3))


def test_huge_terms_cancel_and_leave_a_small_one():
    codes = np.zeros((2, 1, 96), np.uint8)
    codes[0, 0, ::32], codes[1, 0, ::32] = [7, 3, 7], [7, 2, 15]
    a, b = (
        mxref.MXArray(c, np.array([[254, s, 254]], np.uint8), "mxfp4") for c, s in zip(codes, (0, 127), strict=True)
    )
    assert mxref.gemm(a, b)[0, 0] == 1.5 * 2.0**-127


@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, 23), (BF16, 7), (np.float16, 10), (np.float64, 52)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_far_away_term_breaks_a_tie(dtype, bits, sign):
    a = sign * np.array([[1, 2.0 ** -(bits + 1), tail] for tail in (2.0**-120, 0, -(2.0**-120))], np.float32)
    b = np.array([[1, 1, 2.0**-100]], np.float32)
    assert_same(mxref.gemm(a, b, dtype)[:, 0], sign * np.array([1 + 2.0**-bits, 1, 1]))


@pytest.mark.parametrize("accumulator", mxref.ACCUMULATORS)
def test_nan_and_inf_follow_ieee(accumulator):
    rows = np.array(list(itertools.product([0, 1, -2, np.inf, -np.inf, np.nan], repeat=2)))
    with np.errstate(invalid="ignore"):
        expected = (rows[:, None] * rows[None]).sum(axis=-1)
    for gap in (0, 40):
        x = np.hstack([rows[:, :1], np.zeros((36, gap)), rows[:, 1:]]).astype(np.float16)
        assert_same(mxref.gemm(x, x, accumulator=accumulator), expected)


def test_a_nan_scale_spoils_its_row_even_over_zero_codes():
    a = mxref.MXArray(np.zeros((2, 32), np.uint8), np.array([[255], [127]], np.uint8), "mxfp4")
    assert_same(mxref.gemm(a, np.ones((1, 32), BF16)), [[np.nan], [0]])


def test_integers():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (5, 3000), np.int8), rng.integers(0, 256, (7, 3000), np.uint8)
    np.testing.assert_array_equal(mxref.gemm(a, b, np.int32), a.astype(np.int32) @ b.T.astype(np.int32), strict=True)


@pytest.mark.parametrize("accumulator", ["exact", "float32", "hopper_16bit,split=32"])
@pytest.mark.parametrize("shape", [(0, 3, 32), (3, 0, 32), (2, 3, 0)])
def test_empty_products_are_zeros(shape, accumulator):
    m, n, k = shape
    a, b = np.ones((m, k), BF16), random_mx(np.random.default_rng(0), "mxfp4", (n, k))
    np.testing.assert_array_equal(mxref.gemm(a, b, accumulator=accumulator), np.zeros((m, n), np.float32), strict=True)
    assert not mxref.error_bound(a, b, accumulator=accumulator).any()


def test_batches_broadcast():
    rng = np.random.default_rng(0)
    a, b = spread(rng, (2, 1, 3, 64), BF16, -3, 3), random_mx(rng, "mxfp4", (4, 5, 64))
    assert_same(mxref.gemm(a, b, np.float64), a.astype(np.float64) @ mxref.dequantize(b, np.float64).mT)


def test_groups_skip_an_empty_one_and_have_their_own_tensor_scales():
    ones = np.full((3, 1, 16), 2, np.uint8), np.full((3, 1, 1), 0x38, np.uint8)
    b = mxref.MXArray(*ones, "nvfp4", tensor_scale=np.array([1, 2, 4], np.float32))
    assert_same(mxref.grouped_gemm(np.ones((5, 16), BF16), b, [0, 3, 3, 5])[:, 0], [16, 16, 16, 64, 64])


ONES = np.ones((4, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxref.gemm(ONES, ONES.T), "b: expected shape"),
        (lambda: mxref.gemm(ONES[0], ONES), "a: expected a matrix"),
        (lambda: mxref.gemm(ONES, "x"), "b: expected an MXArray"),
        (lambda: mxref.gemm(ONES * 1j, ONES), "a: expected floats"),
        (lambda: mxref.gemm(ONES, mxref.quantize(ONES, "mxfp4", axis=0)), "b: expected blocks along K"),
        (lambda: mxref.gemm([ONES] * 2, [ONES] * 3), "do not broadcast"),
        (lambda: mxref.gemm(ONES, ONES, np.int8), "out_dtype: expected"),
        (lambda: mxref.gemm(ONES * 1e9, ONES, np.int32), "range of int32"),
        (lambda: mxref.gemm(np.full((1, 32), 0.1), ONES, accumulator="float32"), "a: holds float64"),
        (lambda: mxref.grouped_gemm(ONES, ONES, [0, 4]), "b: expected shape"),
        (lambda: mxref.grouped_gemm(ONES, [ONES], [0, 3]), "from 0 to the 4 rows"),
        (lambda: mxref.grouped_gemm(ONES, [ONES], [0, 2, 4]), "offsets: expected shape"),
        (lambda: mxref.grouped_gemm(ONES, [ONES], [0.0, 4.0]), "offsets: expected integers"),
        (lambda: mxref.grouped_gemm(ONES, [ONES] * 2, [0, 5, 4]), "never to decrease"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
