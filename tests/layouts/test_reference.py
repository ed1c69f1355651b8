"""The reference layouts against other libraries' bytes, and against formulas written out independently."""

import pickle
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


def kept(plain, layout):
    """Marlin's encoding of NVFP4 scales has no place for those that are subnormal or negative."""
    if layout != "marlin_nvfp4_scale":
        return plain
    return np.where(plain == 0xFF, 0x7F, plain * ((plain >= 8) & (plain < 128)))


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("sample", SAMPLE_NAMES)
def test_equals_the_output_of_its_library(sample):
    layout, plain, swizzled = sample.split("/")[0], SAMPLES[f"{sample}/plain"], SAMPLES[f"{sample}/swizzled"]
    same(mxref.swizzle(plain, layout), swizzled)
    same(mxref.unswizzle(swizzled, layout, plain.shape), kept(plain, layout))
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


@pytest.mark.parametrize("layout", mxref.ALL_LAYOUTS)
def test_batches_and_the_other_axis(layout):
    plain = kept(nonzero_bytes(2, 3, 37, 9) & (15 if layout.endswith("zeros") else 255), layout)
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


@pytest.mark.parametrize("layout", mxref.ALL_LAYOUTS)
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
        (lambda: Layout("f", "scales", (), (Digit("k", 1, 2),)), "axis of a digit"),
        (lambda: Layout("f", "4bit", (), (Digit("r", 1, 2),), item_bits=4), "whole bytes"),
        (lambda: Layout("f", "scales", (), (), padding=256), "padding is from 0 to 255"),
        (lambda: Layout("f", "scales", (), (), item_bits=None, padding=1), "known size"),
        (lambda: Layout("f", "scales", (), (), addend=1), "only nibbles"),
        (lambda: mxref.swizzle(np.zeros((4, 4), np.float32), "cdna4_scale"), "data: .*float32"),
        (lambda: mxref.swizzle(np.full((4, 4), 16, np.uint8), "awq_zeros"), "data: .*0 to 15"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def trtllm_row(r, block):
    return r // block * block + r % (block // 8) * 8 + r % block // (block // 8)


def marlin_scale(n, j, height, _):
    return j * height + n // 64 * 64 + n % 8 * 8 + n // 8 % 8


def low_bits_exchanged(offset):
    return offset & ~3 | offset >> 1 & 1 | offset << 1 & 2


def marlin_value(n, k, height, _):
    word = (k // 16 * (height // 64) + n // 64) * 128 + n % 8 * 16 + k % 8 // 2 * 4 + n // 16 % 4
    return word * 8 + k % 2 * 4 + n // 8 % 2 * 2 + k // 8 % 2


def awq(n, k, height, _):
    return k * height + n // 8 * 8 + np.argsort([0, 2, 4, 6, 1, 3, 5, 7])[n % 8]


BLACKWELL = OFFSET_OF["blackwell_scale"]
# The multiples that rows and columns are padded to, and the offset of item (r, c) in an array padded to h × w.
LIBRARIES = {
    "flashinfer_8x4_scale": (8, 4, lambda r, c, h, w: (r // 8 * (w // 4) + c // 4) * 32 + r % 8 * 4 + c % 4),
    "deepgemm_ue8m0_scale": (4, 4, lambda r, c, h, w: (c // 4 * h + r) * 4 + c % 4),
    "column_major_scale": (1, 1, lambda r, c, h, w: c * h + r),
    "deepgemm_float_scale": (4, 1, lambda r, c, h, w: c * h + r),
    "scaled_mm_tile_scale": (1, 4, lambda r, c, h, w: r * w + c),
    "aiter_value": (16, 16, lambda r, c, h, w: (r // 16 * (w // 16) + c // 16) * 256 + r % 16 * 16 + c % 16),
    "aiter_scale": (256, 8, lambda r, c, h, w: OFFSET_OF["cdna4_scale"](r, c, w)),
    "aiter_gfx1250_scale": (32, 4, lambda r, c, h, w: (r // 32 * (w // 4) + c // 4) * 128 + r % 32 * 4 + c % 4),
    "trtllm_value_16": (16, 1, lambda r, c, h, w: trtllm_row(r, 16) * w + c),
    "trtllm_value_32": (32, 1, lambda r, c, h, w: trtllm_row(r, 32) * w + c),
    "trtllm_scale_16": (128, 4, lambda r, c, h, w: BLACKWELL(trtllm_row(r, 16), c, w)),
    "trtllm_scale_32": (128, 4, lambda r, c, h, w: BLACKWELL(trtllm_row(r, 32), c, w)),
    "marlin_scale": (64, 1, marlin_scale),
    "marlin_fp4_scale": (64, 1, lambda *place: low_bits_exchanged(marlin_scale(*place))),
}
# The same in nibbles, and the shape in 32-bit words that the library gives a 128 × 32 array of them.
NIBBLES = {
    "gptq_value": (1, 8, lambda n, k, h, w: (k // 8 * h + n) * 8 + k % 8, (4, 128)),
    "gptq_v1_zeros": (8, 1, lambda n, j, h, w: j * h + n, (32, 16)),
    "gptq_v2_zeros": (8, 1, lambda n, j, h, w: j * h + n, (32, 16)),
    "awq_value": (8, 2, awq, (32, 16)),
    "awq_zeros": (8, 1, awq, (32, 16)),
    "marlin_value": (64, 16, marlin_value, (2, 256)),
}


def placed(plain, rows, columns, offset, padding=0):
    height, width = -(-plain.shape[0] // rows) * rows, -(-plain.shape[1] // columns) * columns
    expected = np.full(height * width, padding, plain.dtype)
    expected[offset(*np.indices(plain.shape), height, width)] = plain
    return expected


def test_every_layout_has_a_formula_or_a_sample():
    assert set(mxref.ALL_LAYOUTS) == {*OFFSET_OF, *LIBRARIES, *NIBBLES, *(name.split("/")[0] for name in SAMPLE_NAMES)}


def test_each_group_of_a_gated_layout_has_its_own_halves():
    plain = np.arange(1, 8, dtype=np.uint8)[:, None]
    swizzled = mxref.swizzle(plain, Layout("mine", "data", (), (), gated=True), offsets=[0, 4, 7])
    assert swizzled.ravel().tolist() == [1, 3, 2, 4, 5, 7, 6]


@pytest.mark.parametrize("layout", LIBRARIES)
def test_other_libraries_bytes_and_scales_go_where_their_formulas_say(layout):
    takes_floats = mxref.get_layout(layout).item_bits is None
    for dtype in (np.uint8, np.float32, ml_dtypes.bfloat16, np.float16) if takes_floats else (np.uint8,):
        plain = nonzero_bytes(301, 37).astype(dtype)
        swizzled = mxref.swizzle(plain, layout)
        same(swizzled.ravel(), placed(plain, *LIBRARIES[layout], padding=0x7F if "gfx1250" in layout else 0))
        same(mxref.unswizzle(swizzled, layout, plain.shape), plain)
        same(mxref.padding_mask(layout, plain.shape).ravel(), placed(plain, *LIBRARIES[layout]) == 0)


@pytest.mark.parametrize("layout", NIBBLES)
@pytest.mark.parametrize("shape", [(128, 32), (133, 38)])
def test_nibbles_go_where_their_formulas_say(layout, shape):
    *formula, words = NIBBLES[layout]
    codes = nonzero_bytes(*shape) & 15
    plain = codes if layout.endswith("zeros") else codes[:, ::2] | codes[:, 1::2] << 4
    expected = (placed(codes, *formula) - np.uint8(layout == "gptq_v1_zeros")) & 15
    swizzled = mxref.swizzle(plain, layout)
    same(swizzled.ravel(), expected[::2] | expected[1::2] << 4)
    same(mxref.unswizzle(swizzled, layout, plain.shape), plain)
    used = placed(np.ones(shape, bool), *formula).reshape(-1, 2).any(axis=1)
    same(mxref.padding_mask(layout, plain.shape).ravel(), ~used)
    if shape == (128, 32):
        assert swizzled.view("<i4").shape == words


def test_groups_in_column_order_are_padded_within_each_column():
    plain = np.float32([[1, 2], [3, 4], [5, 6]])
    swizzled = mxref.swizzle(plain, "deepgemm_float_scale", offsets=[0, 1, 3])
    assert swizzled.tolist() == [[1, 0, 0, 0, 3, 5, 0, 0], [2, 0, 0, 0, 4, 6, 0, 0]]
    same(mxref.unswizzle(swizzled, "deepgemm_float_scale", (3, 2), offsets=[0, 1, 3]), plain)


def test_a_users_layout_is_a_value_whatever_its_name():
    layout = Layout("blackwell_scale", "scales", [], [("c", 1, 2), ("r", 1, 2)])
    assert {layout: 1}[pickle.loads(pickle.dumps(layout))]
    assert mxref.swizzle(np.uint8([[1, 2], [3, 4]]), layout).tolist() == [[1, 3, 2, 4]]


@pytest.mark.parametrize(
    ("layout", "takes", "lacks"),
    [
        ("blackwell_scale", "nvfp4", "e4m3:1x128:float32"),
        ("hopper_value_mma3", "nvfp4", "int4:1x32:float16"),
        ("marlin_value", "mxfp4", "mxfp8"),
        ("awq_zeros", "uint4:1x128:float16:zero_point", "int4:1x128:float16"),
        ("awq_zeros", "int4:1x128:float16:zero_point", "int8:row:float32:zero_point"),
    ],
)
def test_a_layout_says_which_formats_it_takes(layout, takes, lacks):
    assert [mxref.get_layout(layout).takes(mxref.get_format(name)) for name in (takes, lacks)] == [True, False]
