import tracemalloc

import numpy as np
import pytest

import mxref

# The promise is 64 MiB at any size. Half a byte per element of these inputs would already break this limit.
LIMIT = 10 << 20
SIZE = 20 << 20
# Less than one float64 copy of the long operand, or of the result, below.
PRODUCT_LIMIT = 120 << 20


def assert_bounded(call, limit=LIMIT):
    tracemalloc.start()
    try:
        result = call()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < limit
    assert kept < LIMIT + (
        result.codes.nbytes + result.scales.nbytes if isinstance(result, mxref.MXArray) else result.nbytes
    )
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "dtype", "shape", "axis"),
    [
        ("mxfp4", np.float32, (SIZE,), 0),
        ("mxfp8", np.float32, (40, SIZE // 40), 0),
        ("mxint8", np.float64, (SIZE // 4000, 40, 100), 1),
        ("nvfp4", np.float32, (2, SIZE // 2 + 1), 1),
        ("e4m3:tensor:float32", np.float32, (SIZE,), 0),
        ("uint4:128x128:float16:zero_point", np.float32, (300, SIZE // 300), 0),
    ],
)
def test_blocks_need_little_memory_on_any_axis_of_a_view(format, dtype, shape, axis):
    x = np.full((*shape[:-1], shape[-1] + 1), 1.5, dtype)[..., :0:-1]
    mx = assert_bounded(lambda: mxref.quantize(x, format, axis))
    assert_bounded(lambda: mxref.dequantize(mx))


def test_elements_and_packing_need_little_memory():
    x = np.broadcast_to(np.arange(1024, dtype=np.float32), (SIZE // 1024, 1024))
    codes = assert_bounded(lambda: mxref.encode(x, "e2m3"))[:, 1:]
    assert_bounded(lambda: mxref.decode(codes, "e2m3"))
    data = assert_bounded(lambda: mxref.pack(codes, "e2m3", axis=0))
    assert_bounded(lambda: mxref.unpack(data, "e2m3", axis=0))
    assert_bounded(lambda: mxref.round_to(x, np.float64))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 40_000, 512), (40_000, 8, 512), (4000, 4000, 8)])
def test_products_need_little_memory_whichever_axis_is_long(shape):
    m, n, k = shape
    a, b = np.ones((m, k), np.float16), mxref.quantize(np.ones((1, n, k), np.float16), "mxfp4")
    assert (assert_bounded(lambda: mxref.gemm(a, b), PRODUCT_LIMIT) == k).all()
    assert (assert_bounded(lambda: mxref.grouped_gemm(a, b, [0, m]), PRODUCT_LIMIT) == k).all()
    assert (assert_bounded(lambda: mxref.error_bound(a, b), PRODUCT_LIMIT) > 0).all()
