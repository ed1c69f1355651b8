"""`padding="any"`: a layout's padding is not judged in a result, and is poisoned in an operand."""

import numpy as np
import pytest

import mxref
from conformance import assert_conforms
from tests.harness import Engine, examine, referee_for
from tests.ops.kernels import F32, quantizer

LAYOUT = "blackwell_scale"


def with_noise(plain, seeds=np.random.default_rng(0)):  # noqa: B008
    swizzled = mxref.swizzle(plain, LAYOUT)
    return np.where(mxref.padding_mask(LAYOUT, plain.shape), seeds.integers(0, 256, swizzled.shape, np.uint8), swizzled)


def quantize(x, **steps):
    data, scales = quantizer("mxfp4", **steps)(x)
    return data, with_noise(scales)


@pytest.mark.parametrize(
    ("op", "format", "function", "keywords"),
    [("quantize", "mxfp4", quantize, {"scale_layout": LAYOUT}), ("swizzle", LAYOUT, with_noise, {})],
)
def test_unwritten_padding_passes_only_if_declared(op, format, function, keywords):
    assert not examine(op, format, function, padding="any", **keywords).found
    assert examine(op, format, function, **keywords).found


def test_free_padding_excuses_nothing_else_and_stays_out_of_the_script():
    def bends_a_scale(x):
        return quantize(x, stored=lambda scales: scales + 1)

    keywords = {"scale_layout": LAYOUT, "padding": "any", "finite": True, "dtypes": "float16"}
    (found,) = examine("quantize", "mxfp4", bends_a_scale, **keywords).found.values()
    assert found.cause.slug == "scale-bias"
    assert np.count_nonzero(found.small.expected[1].checked) == 1


def test_a_result_at_hand_may_have_any_padding():
    x = np.ones((3, 64), F32)
    assert_conforms("quantize", "mxfp4", inputs=x, result=quantize(x), scale_layout=LAYOUT, padding="any")
    with pytest.raises(AssertionError, match="padding-nonzero"):
        assert_conforms("quantize", "mxfp4", inputs=x, result=quantize(x), scale_layout=LAYOUT)


def gemm_over(tile):
    """It takes whole tiles of K, and counts on zero elements to cancel the scales past the end."""

    def gemm(a, _, b, b_scales, b_tensor_scale):
        a, codes = (np.pad(part, ((0, 0), (0, -a.shape[1] % tile))) for part in (a, mxref.unpack(b, "e2m1")))
        shape = len(b), codes.shape[1] // 16
        weights = mxref.MXArray(codes, mxref.unswizzle(b_scales, LAYOUT, shape), "nvfp4", tensor_scale=b_tensor_scale)
        return (a.astype(float) @ mxref.dequantize(weights, np.float64).T).astype(F32)

    return gemm


@pytest.mark.parametrize(
    ("tile", "padding", "causes"), [(64, "any", {"padding-read"}), (64, "zero", set()), (16, "any", set())]
)
def test_an_operand_s_padding_is_poisoned(tile, padding, causes):
    referee = referee_for("gemm", "bf16", "nvfp4", level="quick", b_scale_layout=LAYOUT, padding=padding)
    rng = np.random.default_rng(0)
    assert Engine(referee, gemm_over(tile)).check(referee.cases.ordinary(rng) for _ in range(4)) == causes
