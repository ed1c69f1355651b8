import numpy as np
import pytest

import mxref


def test_known_bytes():
    assert mxref.pack(mxref.encode([0.5, 1], "e2m1"), "e2m1").tolist() == [0x21]
    assert mxref.pack([1, 2, 3, 4], "e3m2").tolist() == [0x81, 0x30, 0x10]
    assert mxref.unpack([0x81, 0x30, 0x10], "e2m3").tolist() == [1, 2, 3, 4]
    assert mxref.unpack([0x21, 0x03], "int4").tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("element", mxref.ELEMENTS)
@pytest.mark.parametrize("shape", [(0, 4), (1, 2, 3), (5, 6, 7), (3, 70001)])
def test_packing_is_a_little_endian_bit_stream(element, shape):
    bits = mxref.get_element(element).bits
    codes = np.random.default_rng(0).integers(0, 1 << bits, shape, np.uint8)
    for axis, length in enumerate(shape):
        rows = np.moveaxis(codes, axis, -1)
        stream = np.unpackbits(rows[..., None], axis=-1, count=bits, bitorder="little")
        expected = np.packbits(stream.reshape(*rows.shape[:-1], length * bits), axis=-1, bitorder="little")
        data = mxref.pack(codes, element, axis=axis)
        assert np.array_equal(np.moveaxis(data, axis, -1), expected)
        assert np.array_equal(mxref.unpack(data, element, axis=axis, length=length), codes)
