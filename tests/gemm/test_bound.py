import numpy as np
import pytest

import mxref
from tests.gemm.operands import BF16, E4M3, random_mx, spread

MODELS = [
    *mxref.ACCUMULATORS, "hopper_fp8,promote=64", "hopper_16bit,operands=bf16,split=48", "hopper_16bit,operands=fp16",
    "exact,split=32", "float32,sum_bits=7",
]  # fmt: skip


def problems():
    rng = np.random.default_rng(0)
    yield [spread(rng, (12, 200), BF16, -4, 1) for _ in "ab"]
    yield [np.abs(spread(rng, (12, 200), np.float16, -2, 0)) for _ in "ab"]
    yield [spread(rng, (12, 70), BF16, -78, -66) for _ in "ab"]
    yield [spread(rng, (12, 70), np.float16, -24, -8) for _ in "ab"]
    yield spread(rng, (12, 70), E4M3, -9, -6), spread(rng, (12, 70), E4M3, -9, 8)
    yield spread(rng, (12, 64), BF16, 110, 118), random_mx(rng, "mxfp8", (12, 64), (0, 3))
    yield [random_mx(rng, "nvfp4", (12, 64), tensor_scale=scale) for scale in (0.003, 1e-5)]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_stays_within_its_bound(model):
    for a, b in problems():
        exact = mxref.gemm(a, b, np.float64)
        for dtype in (np.float32, BF16, np.float16):
            bound = mxref.error_bound(a, b, dtype, model)
            error = np.abs(mxref.gemm(a, b, dtype, model).astype(np.float64) - exact)
            assert ((error <= bound) | np.isinf(bound)).all()


@pytest.mark.parametrize(
    ("model", "term"), [("float32", 2.0**-24), ("hopper_16bit", 0.99 * 2.0**-25), ("hopper_fp8", 0.99 * 2.0**-13)]
)
def test_the_worst_case_comes_close_to_the_bound(model, term):
    a, b = np.full((1, 512), term, np.float32), np.ones((1, 512), np.float32)
    a[0, 0] = 1
    error = mxref.gemm(a, b, np.float64) - mxref.gemm(a, b, np.float32, model)
    assert 0.7 < (error / mxref.error_bound(a, b, np.float32, model)).item() <= 1


def test_the_float32_bound_holds_in_any_order_and_without_fusing():
    rng = np.random.default_rng(0)
    a, b = (spread(rng, (10, 300), np.float32, -8, 8) for _ in "ab")
    products = a[:, None] * b[None]
    for result in (a @ b.T, products.sum(axis=-1), np.sort(products).cumsum(axis=-1)[..., -1]):
        assert (np.abs(result - mxref.gemm(a, b, np.float64)) <= mxref.error_bound(a, b)).all()


def test_nothing_is_promised_for_overflow_or_nonfinite_operands():
    a = np.array([[3e38, -3e38], [np.nan, 1], [1, 1], [6e4, 6e4]], np.float32)
    assert np.isinf(mxref.error_bound(a, np.ones((1, 2), np.float32), np.float16))[:, 0].tolist() == [1, 1, 0, 1]
