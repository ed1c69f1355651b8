import tracemalloc

import numpy as np
import pytest

import mxref

# The promise is 64 MiB at any size. Half a byte per element of these inputs would already break this limit.
LIMIT = 10 << 20
SIZE = 20 << 20


def assert_bounded(call):
    tracemalloc.start()
    try:
        result = call()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < LIMIT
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
