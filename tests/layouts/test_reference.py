"""The reference layouts against other libraries' bytes, and against formulas written out independently."""

from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mxref
from mxref.layouts import Digit, Layout

SAMPLES = np.load(Path(__file__).parents[1] / "data" / "layouts.npz")
SAMPLE_NAMES = sorted({key.rpartition("/")[0] for key in SAMPLES})


def hopper_scale(w):
    return lambda r, c, n: (
        (r // (32 * w) * w + r // 16 % w) * 32 * n
        + (c // 2 * 64 + r // (16 * w) % 2 * 32 + r % 8 * 4 + c % 2 * 2 + r // 8 % 2)
    )


def hopper_value(u):
    return lambda r, c, n: (
        (r // 16 * 4 + r // 2 % 4) * 4 * n
        + (c // 32 * 128 + r % 2 * 64 + c // u % 4 * 16 + c % 32 // (4 * u) * 2 * u + r // 8 % 2 * u + c % u)
    )


OFFSET_OF = {
    "blackwell_scale": lambda r, c, n: r // 128 * 128 * n + c // 4 * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4,
    "cdna4_scale": lambda r, c, n: (
        r // 32 * 32 * n + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2
    ),
    "hopper_scale_w4": hopper_scale(4),
    "hopper_scale_w8": hopper_scale(8),
    "hopper_value_mma2": hopper_value(4),
    "hopper_value_mma3": hopper_value(1),
}


def nonzero_bytes(*shape):
    return np.random.default_rng(0).integers(1, 256, shape, dtype=np.uint8)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("sample", SAMPLE_NAMES)
def test_equals_triton_kernels_and_torchao(sample):
    layout, plain, swizzled = sample.split("/")[0], SAMPLES[f"{sample}/plain"], SAMPLES[f"{sample}/swizzled"]
    same(mxref.swizzle(plain, layout), swizzled)
    same(mxref.unswizzle(swizzled, layout, plain.shape), plain)
    assert mxref.swizzled_shape(layout, plain.shape) == swizzled.shape


@pytest.mark.parametrize("layout", OFFSET_OF)
def test_every_bit_goes_where_the_formula_says(layout):
    plain = nonzero_bytes(530, 70)
    height, width = mxref.get_layout(layout).tile
    n = -(-70 // width) * width
    expected = np.zeros(-(-530 // height) * height * n, np.uint8)
    expected[OFFSET_OF[layout](*np.indices(plain.shape), n)] = plain
    if "value" in layout:
        bits = np.unpackbits(expected, bitorder="little").reshape(-1, 4, 2, 4)
        halves = np.zeros((len(bits), 2, 16), np.uint8)
        for byte, places in enumerate([[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [13, 10, 11, 14]]):
            halves[:, :, places] = bits[:, byte]
        expected = np.packbits(halves, bitorder="little")
    same(mxref.swizzle(plain, layout).ravel(), expected)


@pytest.mark.parametrize("layout", mxref.LAYOUTS)
def test_batches_and_the_other_axis(layout):
    plain = nonzero_bytes(2, 3, 37, 9)
    each = np.array([[mxref.swizzle(matrix, layout) for matrix in batch] for batch in plain])
    same(mxref.swizzle(plain, layout), each)
    across = mxref.swizzle(plain.mT, layout, axis=2)
    same(across, each if mxref.get_layout(layout).flat else each.mT)
    same(mxref.unswizzle(across, layout, plain.mT.shape, axis=-2), plain.mT)
    same(mxref.unswizzle(each.ravel(), layout, plain.shape), plain)


def test_further_padding():
    plain = nonzero_bytes(20, 70)
    swizzled = mxref.swizzle(plain, "hopper_value_mma3", pad_to=64)
    same(swizzled, mxref.swizzle(np.pad(plain, [(0, 44), (0, 58)]), "hopper_value_mma3"))
    same(mxref.unswizzle(swizzled, "hopper_value_mma3", (20, 70), pad_to=(64, 64)), plain)


@pytest.mark.parametrize("layout", mxref.LAYOUTS)
@pytest.mark.parametrize("offsets", [[0, 300], [0, 0, 1, 129, 129, 300], [0, 1, 2, 3, 300, 300]])
def test_each_group_is_padded_on_its_own(layout, offsets):
    plain = nonzero_bytes(300, 5)
    groups = np.concatenate([mxref.swizzle(plain[start:end], layout).ravel() for start, end in pairwise(offsets)])
    swizzled = mxref.swizzle(plain, layout, offsets=offsets)
    assert swizzled.shape == mxref.swizzled_shape(layout, plain.shape, groups=len(offsets) - 1)
    same(swizzled.ravel(), np.pad(groups, (0, swizzled.size - groups.size)))
    same(mxref.unswizzle(swizzled, layout, plain.shape, offsets=offsets), plain)


def test_padding_mask():
    assert np.flatnonzero(~mxref.padding_mask("blackwell_scale", (2, 3))).tolist() == [0, 1, 2, 16, 17, 18]
    # One plain byte has bits in all four bytes of its word.
    assert np.flatnonzero(~mxref.padding_mask("hopper_value_mma3", (1, 1))).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("layout", mxref.LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 4, 4)])
def test_empty(layout, shape):
    swizzled = mxref.swizzle(np.zeros(shape, np.uint8), layout)
    assert swizzled.size == 0
    assert mxref.unswizzle(swizzled, layout, shape).shape == shape


def test_any_one_byte_dtype_is_moved_as_bytes():
    plain = nonzero_bytes(5, 3)
    same(mxref.swizzle(plain.view(ml_dtypes.float8_e8m0fnu), "CDNA4-scale"), mxref.swizzle(plain, "cdna4_scale"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxref.swizzle(nonzero_bytes(4, 4), "volta"), "layout: .*blackwell_scale"),
        (lambda: mxref.swizzle(np.zeros((4, 4)), "cdna4_scale"), "data: .*float64"),
        (lambda: mxref.swizzle(nonzero_bytes(4), "cdna4_scale"), "two axes"),
        (lambda: mxref.swizzle(nonzero_bytes(2, 4, 4), "cdna4_scale", axis=0), "axis:"),
        (lambda: mxref.swizzle(nonzero_bytes(4, 4), "cdna4_scale", pad_to=0), "pad_to:"),
        (lambda: mxref.swizzle(nonzero_bytes(4, 4), "cdna4_scale", offsets=[0, 3, 2, 4]), "offsets:"),
        (lambda: mxref.swizzle(nonzero_bytes(4, 4), "cdna4_scale", offsets=[0, 3]), "offsets:"),
        (lambda: mxref.swizzle(nonzero_bytes(2, 4, 4), "cdna4_scale", offsets=[0, 4]), "offsets:"),
        (lambda: mxref.unswizzle(nonzero_bytes(256, 1), "cdna4_scale", (4, 4)), r"data: expected shape \(1, 256\)"),
        (lambda: mxref.padding_mask("cdna4_scale", (4, -1)), "shape:"),
        (lambda: Layout("gap", "scales", (), (Digit("r", 2, 2),)), "adjoining"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
