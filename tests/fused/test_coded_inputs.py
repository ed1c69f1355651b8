"""A block-scaled input of a formula gets the scales and codes that a dequantizer is tested on."""

import numpy as np
import pytest

import conformance
import mxref
from tests.harness import Engine, directed, referee_for

pytestmark = pytest.mark.slow

F32 = np.float32


def found_in(format, kernel):
    inputs = {"q": f"{format}[rows, k]", "x": "float32[rows, k]"}
    dot = conformance.operation(inputs=inputs, outputs={"y": "float32[rows]"})(lambda q, x: (q * x).sum(-1))
    engine = Engine(referee_for(dot, level="quick", max_k=256), kernel)
    engine.schedule.start()
    return engine.check(directed(engine.referee, "quick"))


def e8m0(scales):
    return mxref.decode(scales, "e8m0").astype(F32)


@pytest.mark.parametrize(
    ("read_scales", "found"),
    [
        (e8m0, set()),
        (lambda scales: np.nan_to_num(e8m0(scales)), {"scale-nan-as-number"}),
        (lambda scales: e8m0(scales) * (scales > 0), {"scale-zero-as-zero"}),
        (lambda scales: e8m0(scales).astype(np.float16).astype(F32), {"narrow-intermediate"}),
    ],
)
def test_scales_of_any_size(read_scales, found):
    def kernel(data, scales, x):
        return (mxref.decode(data, "e4m3").astype(F32) * read_scales(scales).repeat(32, 1) * x).sum(-1)

    assert found_in("mxfp8", kernel) == found


def test_a_nan_code_read_as_a_number():
    def kernel(data, scales, x):
        elements = np.where(data & 127 == 127, F32(480), mxref.decode(data, "e4m3").astype(F32))
        return (elements * e8m0(scales).repeat(32, 1) * x).sum(-1)

    assert found_in("mxfp8", kernel) == {"nan-as-number"}


def test_subnormal_scales_read_as_zero():
    def kernel(data, scales, x, q_tensor_scale):
        factors = (mxref.decode(scales, "e4m3") * (scales >= 8)).astype(F32) * q_tensor_scale
        return (mxref.decode(mxref.unpack(data, "e2m1"), "e2m1").astype(F32) * factors.repeat(16, 1) * x).sum(-1)

    assert found_in("nvfp4", kernel) == {"subnormals-flushed"}


@pytest.mark.parametrize(("error", "found"), [(0, set()), (1, {"zero-point-off-by-one"})])
def test_a_zero_point_may_be_taken_from_the_sum(error, found):
    def kernel(data, scales, x, q_zero_points):
        codes, x = (each.reshape(*scales.shape, 64).astype(F32) for each in (mxref.unpack(data, "e2m1"), x))
        return (((codes * x).sum(-1) - (q_zero_points + F32(error)) * x.sum(-1)) * scales).sum(-1)

    assert found_in("uint4:1x64:float16:zero_point", kernel) == found


@pytest.mark.parametrize(
    ("lowest", "read_scales", "found"),
    [(-128, np.copy, set()), (-128, np.abs, {"scale-sign-lost"}), (-127, np.copy, {"unexplained"})],
)
def test_integers_that_a_symmetric_quantizer_never_writes(lowest, read_scales, found):
    def kernel(data, scales, x):
        return (np.maximum(data.view(np.int8), lowest) * read_scales(scales) * x).sum(-1)

    assert found_in("int8:row:float32", kernel) == found
