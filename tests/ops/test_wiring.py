"""Results that are hooked up wrongly get one plain hint, and swizzles get their causes."""

from dataclasses import replace

import numpy as np
import pytest

import mxref
from conformance._core.results import Move
from tests.harness import examine
from tests.ops.kernels import F32, changed, dequantizer, nvfp4_quantizer, quantizer

FP4, BLACKWELL, HOPPER = "mxfp4", "blackwell_scale", "hopper_value_mma3"


def returning(change):
    return lambda x: change(*quantizer(FP4)(x))


def with_tensor_scale(factor):
    return lambda x: (*nvfp4_quantizer()(x, F32(factor)), F32(factor))


def with_padding(data, scales):
    padding = mxref.padding_mask(BLACKWELL, scales.shape)
    return data, np.where(padding, np.uint8(127), mxref.swizzle(scales, BLACKWELL))


def padded(data, value=0):
    return np.pad(data, ((0, -len(data) % 128), (0, -data.shape[1] % 4)), constant_values=value)


def tiles(data):
    """Axes: row tile, row / 32, row % 32, column tile, column % 4."""
    return padded(data).reshape(-1, 4, 32, -(-data.shape[1] // 4), 4)


def swizzle(layout, before=lambda data: data):
    return lambda data: mxref.swizzle(before(data), layout)


def batch_as_one(data):
    merged = mxref.swizzle(data.reshape(-1, data.shape[-1]), BLACKWELL)
    return np.pad(merged, (0, mxref.swizzle(data, BLACKWELL).size - merged.size))


def bytes_only(data):
    return mxref.swizzle(data, replace(mxref.get_layout(HOPPER), word_bits=None))


HINTS = [
    ("quantize", FP4, returning(lambda d, s: (s, d)), {}, "outputs-swapped", "(scales, data)"),
    ("quantize", FP4, returning(lambda d, s: d), {}, "wrong-count", "one tensor where (data, scales)"),
    ("quantize", FP4, returning(lambda d, s: (d, s, s)), {}, "wrong-count", "3 tensors"),
    ("quantize", FP4, returning(lambda d, s: (d << 4 | d >> 4, s)), {}, "nibbles-swapped", "low nibble"),
    ("quantize", FP4, returning(lambda d, s: (mxref.unpack(d, "e2m1"), s)), {}, "wrong-shape", "Pack two codes"),
    ("quantize", FP4, returning(lambda d, s: (d, s.T)), {}, "wrong-shape", "transpose"),
    ("quantize", FP4, returning(lambda d, s: (d, s.ravel())), {}, "wrong-shape", "reshape"),
    ("quantize", FP4, returning(lambda d, s: (d, mxref.swizzle(s, BLACKWELL))), {}, "wrong-shape", BLACKWELL),
    ("quantize", FP4, returning(lambda d, s: (d, s.astype(F32))), {}, "wrong-dtype", "scales as float32"),
    ("quantize", FP4, returning(lambda d, s: (d, s.squeeze())), {}, "wrong-shape", "scales of shape ()"),
    ("quantize", FP4, returning(with_padding), {"scale_layout": BLACKWELL}, "padding-nonzero", "scales"),
    ("quantize", "nvfp4", with_tensor_scale(3), {"tensor_scale": "returned"}, "tensor-scale-choice", "scale 3,"),
    ("dequantize", FP4, lambda d, s, dtype: dequantizer(FP4)(d << 4 | d >> 4, s, dtype), {}, "nibbles-swapped", "low"),
    ("dequantize", FP4, lambda d, s, dtype: dequantizer(FP4)(d, s, F32), {}, "wrong-dtype", "asked for bfloat16"),
    ("decode", "e4m3", lambda codes, dtype: codes.T.astype(dtype), {}, "wrong-shape", "transpose"),
    ("swizzle", BLACKWELL, lambda data: data, {}, "not-swizzled wrong-shape", "row-major"),
    ("swizzle", BLACKWELL, lambda data: padded(data), {}, "not-swizzled", "row-major"),
    ("swizzle", BLACKWELL, swizzle(BLACKWELL, lambda data: padded(data, 0xFF)), {}, "padding-nonzero", "0xFF"),
    ("swizzle", BLACKWELL, lambda data: tiles(data).transpose(3, 0, 2, 1, 4), {}, "tile-order", "by column"),
    (
        "swizzle",
        BLACKWELL,
        lambda data: tiles(data).transpose(0, 3, 2, 4, 1),
        {},
        "index-bits-permuted",
        "row 32 is at",
    ),
    ("swizzle", BLACKWELL, batch_as_one, {"batched": True}, "batch-padding", "one tall matrix"),
    ("swizzle", BLACKWELL, swizzle(BLACKWELL, lambda data: np.minimum(data, 254)), {}, "bytes-changed", "0xFF becomes"),
    (
        "swizzle",
        BLACKWELL,
        swizzle(BLACKWELL, lambda d: changed(d, np.s_[len(d) // 128 * 128 :], 0)),
        {},
        "tail-dropped",
        "zero",
    ),
    (
        "swizzle",
        BLACKWELL,
        swizzle(BLACKWELL, lambda d: changed(d, np.s_[5:6], d[:1] ^ 3)),
        {},
        "unexplained",
        "differs",
    ),
    ("swizzle", "hopper_value_mma2", swizzle(HOPPER), {}, "wrong-layout", HOPPER),
    ("swizzle", "hopper_scale_w4", swizzle("hopper_scale_w8"), {}, "wrong-layout", "w8"),
    ("swizzle", HOPPER, bytes_only, {}, "word-bits", "not rearranged"),
    ("swizzle", HOPPER, swizzle(HOPPER, lambda data: data << 4 | data >> 4), {}, "nibbles-swapped", "nibbles"),
]


@pytest.mark.parametrize(("op", "format", "function", "keywords", "causes", "words"), HINTS)
def test_a_hint(op, format, function, keywords, causes, words):
    found = examine(op, format, function, **keywords).found
    assert sorted(found) == causes.split(), [entry.cause.summary for entry in found.values()]
    assert words in found[causes.split()[0]].cause.summary


@pytest.mark.parametrize("layout", mxref.LAYOUTS)
def test_a_sound_swizzle_passes(layout):
    assert examine("swizzle", layout, swizzle(layout), batched=True).found == {}
    assert examine("swizzle", layout, lambda data: mxref.swizzle(data, layout, pad_to=64), pad_to=64).found == {}


def test_bytes_of_equal_value_are_traced():
    (found,) = examine("swizzle", BLACKWELL, lambda data: tiles(data).transpose(3, 0, 2, 1, 4)).found.values()
    assert {move.actual - move.expected for move in found.small.pictures[0].moves} == {-512, 0, 512}


def test_a_swizzle_picture_says_where_bytes_went():
    (found,) = examine("swizzle", BLACKWELL, padded).found.values()
    assert found.shape == [2, 1]
    assert found.small.pictures[0].moves[1] == Move([1, 0], expected=16, actual=4)


@pytest.mark.parametrize(
    "outputs", [(), (np.zeros(()),), (np.zeros((0, 3), np.uint8),) * 2, (np.ones((3, 32), bool),) * 4]
)
@pytest.mark.parametrize(
    ("op", "format"), [("quantize", FP4), ("encode", "e2m1"), ("dequantize", "nvfp4"), ("swizzle", HOPPER)]
)
def test_any_outputs_get_an_answer(op, format, outputs):
    (found,) = examine(op, format, lambda *_, **__: outputs).found.values()
    assert found.cause.slug in ("wrong-count", "wrong-dtype", "wrong-shape")
