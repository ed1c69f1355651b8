"""Each broken function gets exactly its causes, shrunk to the smallest shape."""

import json

import ml_dtypes
import msgspec
import numpy as np
import pytest

import mxref
from tests.harness import examine, referee_for
from tests.ops.kernels import (
    BF16,
    F16,
    F32,
    changed,
    dequantizer,
    exponent_of,
    keeping_nan,
    nvfp4_quantizer,
    only,
    quantizer,
    rounding,
    top_bits,
    via,
)  # fmt: skip

FP4, FP6, E4M3, E5M2, INT8 = "mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8"
LANE = np.arange(32)
STANDARD = {"level": "standard"}
BROKEN = []


def add(op, format, causes, function, words="", shape=None, **keywords):
    """`words` are in the first cause's summary. The default shape is one block, or one element."""
    one = [1, mxref.get_format(format).block_size if "quantize" in op else 1]
    name = f"{op}-{format}-{causes.replace(' ', '+')}-{len(BROKEN)}"
    BROKEN.append(pytest.param(op, format, function, keywords, causes.split(), words, shape or one, id=name))


def quantize(format, causes, words="", shape=None, declare=None, **steps):
    function = nvfp4_quantizer(**steps) if format == "nvfp4" else quantizer(format, **steps)
    add("quantize", format, causes, function, words, shape, **declare or {})


def dequantize(format, causes, words="", shape=None, declare=None, **steps):
    add("dequantize", format, causes, dequantizer(format, **steps), words, shape, **declare or {})


def by_sign(negative, positive):
    return lambda q, element: np.where(q < 0, rounding(negative)(q, element), rounding(positive)(q, element))


def to_odd(q, element):
    away = rounding("nearest_away")(q, element)
    return np.where(away % 2, away, rounding("nearest_toward_zero")(q, element))


def by_comparisons(*midpoints):
    def encode(q, _):
        return sum((np.abs(q) >= at) if odd % 2 else (np.abs(q) > at) for odd, at in enumerate(midpoints)).astype(
            np.uint8
        ) | np.signbit(q) * np.uint8(8)

    return encode


def without_carry(x):
    below, nearest = (rounding(mode)(x, "e4m3") for mode in ("toward_zero", "nearest_even"))
    return np.where((below & 7 == 7) & (nearest == below + 1), below & 0xF8 | 8, nearest)


def without_the_last_vector(x):
    return changed(mxref.encode(x, "e2m1").ravel(), np.s_[x.size // 8 * 8 :], 0).reshape(x.shape)


def float32_log2(amax):
    return np.log2(np.clip(np.nan_to_num(amax), 2.0**-149, 3e38).astype(F32))


def last_rows(tile, value):
    return lambda array: changed(array, np.s_[len(array) // tile * tile or len(array) :], value)


# Rounding
quantize(FP4, "ties-away", encode=rounding("nearest_away"))
quantize(INT8, "ties-away", encode=rounding("nearest_away"))
quantize(FP6, "ties-toward-zero", encode=rounding("nearest_toward_zero"))
quantize(E4M3, "ties-up", encode=by_sign("nearest_toward_zero", "nearest_away"))
quantize(E5M2, "ties-down", encode=by_sign("nearest_away", "nearest_toward_zero"))
quantize(FP4, "ties-to-odd", encode=to_odd)
quantize(E4M3, "truncation", encode=rounding("toward_zero"))
quantize(INT8, "directed-rounding", "down", encode=rounding("down"))
quantize(FP4, "double-rounding", "bfloat16", quotient=via(BF16))
quantize(FP4, "double-rounding", quotient=lambda q, _: mxref.decode(mxref.encode(q, "e4m3"), "e4m3").astype(float))
quantize(E5M2, "narrow-intermediate", "bfloat16", load=lambda x: x.astype(BF16), declare={"scale_rule": "floor"})
quantize(E4M3, "narrow-intermediate", "float16", load=lambda x: x.astype(F16))
quantize(FP4, "sticky-bits-lost", "22", quotient=lambda q, _: top_bits(q, 1))
quantize(E4M3, "sticky-bits-lost", "10", quotient=lambda q, _: top_bits(q, 13))
quantize(FP4, "threshold-misplaced", "from 2 to 3", encode=by_comparisons(0.25, 0.75, 1.25, 1.75, 2.4, 3.5, 5))
quantize(FP4, "ties-away", "only at -5 and 5", encode=only(lambda q: np.abs(q) == 5, "nearest_away"))
quantize(E4M3, "subnormals-flushed", quotient=lambda q, _: np.where(np.abs(q) < 2**-6, 0, q))
quantize(FP6, "subnormal-rounding", encode=only(lambda q: np.abs(q) < 1, "toward_zero"))
quantize(FP4, "input-flushed", load=lambda x: np.where(np.abs(x.astype(F32)) < 2.0**-126, 0, x))
quantize(E5M2, "saturation-missing", "Inf", encode=lambda q, element: mxref.encode(q, element, saturate=False))
quantize(INT8, "saturation-missing", encode=lambda q, _: np.rint(q).astype(np.int64).astype(np.uint8))
quantize(E4M3, "clamp-too-low", "240", quotient=lambda q, _: np.clip(q, -240, 240))
quantize(FP6, "spare-bits-set", codes=lambda codes: np.where(codes & 32, codes | 0xC0, codes))
add("encode", "e4m3", "carry-lost", without_carry, "ORed")
add("encode", "e4m3", "nan-lost", lambda x: mxref.encode(np.where(np.isnan(x), 0, x), "e4m3"))
add("encode", "e2m1", "inf-lost", lambda x: mxref.encode(np.where(np.isinf(x), 0, x), "e2m1"))
add("encode", "e4m3", "dialect-differs", lambda x: mxref.encode(x, "e4m3", saturate=False), "declares", saturate=True)
add("encode", "e5m2", "dialect-differs", lambda x: mxref.encode(x, "e5m2", saturate=x.dtype == F32), "other results")
add("encode", "e2m1", "dialect-differs", lambda x: mxref.encode(x, "e2m1"), "rounding", rounding="nearest_away")

# One lane, one sign, one dtype, one scale byte
quantize(FP4, "ties-away", "lane 7", encode=only(lambda q: LANE == 7, "nearest_away"), declare=STANDARD)
quantize(E4M3, "truncation", "lanes 1, 3, 5", encode=only(lambda q: LANE % 2 == 1, "toward_zero"))
quantize(FP6, "ties-away", "negative", encode=only(lambda q: q < 0, "nearest_away"))
quantize(E4M3, "sign-lost", "lane 19", quotient=lambda q, _: np.where(LANE == 19, np.abs(q), q))
quantize(FP4, "zeroed", "lane 31", codes=lambda codes: changed(codes, np.s_[..., 31], 0))
quantize(FP4, "scale-byte-misread", "byte 200", divisor=lambda d, byte: np.where(byte == 200, d * 2, d))
quantize(E4M3, "scale-offset", "77", byte=lambda byte, *_: np.where(byte == 77, 78, byte))
quantize(FP4, "lanes-permuted", "lane 4 holds lane 6", codes=lambda codes: codes[..., changed(LANE, [4, 6], [6, 4])])
dequantize(FP4, "sign-flipped", "lane 13", element=lambda e, _: np.where(LANE == 13, -e, e))
dequantize(E4M3, "scale-byte-misread", "byte 131", scale=lambda s, byte: np.where(byte == 131, s * 2, s))
dequantize(FP4, "scale-byte-misread", "byte 9 ", scale=lambda s, byte: np.where(byte == 9, 0, s))
dequantize(FP6, "code-misread", "0x15", element=lambda e, code: np.where(code == 21, 3.5, e))
dequantize(FP4, "lanes-permuted", "lane 31 holds lane 30", codes=lambda codes: codes[..., np.minimum(LANE, 30)])
dequantize(E4M3, "scale-bias", "lane 0", product=lambda p, _: np.where(LANE == 0, 2 * p, p))

quantize(FP4, "ties-away", "only at -2.5", encode=only(lambda q: q == -2.5, "nearest_away"))
quantize(FP4, "amax-lane-skipped", "13, where negative", amax=lambda x: np.where(LANE == 13, x, np.abs(x)).max(-1))

# Choosing the scale
quantize(FP4, "scale-rule", "round_up", threshold=np.nextafter(1.5, 2), declare={"scale_rule": "floor"})
quantize(E4M3, "scale-rule", "1.75", threshold=1.75, declare={"scale_rule": "round_up"})
quantize(FP4, "scale-rule-mixed", "even", threshold=lambda x, _: 1.75 if x.dtype == BF16 else 2)
quantize(FP4, "scale-rule-mixed", threshold=lambda x, amax: np.where(amax < 1, 1.75, 2))
quantize(
    E4M3, "scale-rule-mixed", shape=[2, 32], threshold=lambda x, _: np.where(np.arange(len(x))[:, None] % 2, 1.875, 2)
)
quantize(E4M3, "scale-floor-of-ratio", exponent=lambda amax: exponent_of(amax / 448))
quantize(FP4, "scale-offset", "emax left out", exponent=exponent_of)
quantize(E5M2, "scale-offset", "1 above", exponent=lambda amax: exponent_of(amax) - 14)
quantize(FP4, "scale-float-log2", exponent=lambda amax: np.floor(float32_log2(amax)) - 2)
quantize(FP4, "scale-float-log2", exponent=lambda amax: np.ceil(float32_log2(amax.astype(F32) / F32(6))))
quantize(FP4, "scale-wraps", byte=lambda byte, amax, biased: np.where(np.isfinite(amax), biased % 256, byte))
quantize(FP4, "scale-clamped", "below byte 1", byte=lambda byte, *_: np.maximum(byte, 1))
quantize(
    E4M3, "scale-clamped", "above byte 200", byte=lambda byte, *_: np.where(byte < 255, np.minimum(byte, 200), byte)
)
quantize(FP4, "scale-bias", "+1", stored=lambda byte: np.minimum(byte + 1, 255))
quantize(FP4, "amax-rounded", amax=lambda x: via(BF16)(np.abs(x).max(-1)), declare={"scale_rule": "floor"})
quantize(E4M3, "amax-lane-skipped", "lane 0", amax=lambda x: np.abs(x[..., 1:]).max(-1))
quantize(FP4, "amax-lane-skipped", "16 to 31", amax=lambda x: np.abs(x[..., :16]).max(-1))
quantize(FP4, "amax-without-abs", amax=lambda x: np.abs(x.max(-1)))
quantize(FP4, "amax-epsilon", amax=lambda x: np.abs(x).max(-1).astype(F32) + F32(1e-6))
quantize(FP4, "amax-wrong-block", "row", [1, 64], amax=lambda x: np.abs(x).max((1, 2))[:, None] + 0 * x[..., 0])
quantize(E4M3, "amax-includes-padding", shape=[1, 1], fill=1, declare={"k_multiple": 1})
quantize(E4M3, "amax-includes-padding", shape=[1, 1], fill=100, declare={"k_multiple": 1})
quantize(FP4, "scale-zero-misread", divisor=lambda d, _: np.maximum(d, 2.0**-126))
quantize(E4M3, "scale-zero-as-zero", divisor=lambda d, byte: np.where(byte == 0, 0, d))
quantize(FP4, "amax-overflows", byte=lambda byte, amax, _: np.where((amax > 1.75 * 2.0**127) & (byte < 255), 127, byte))
quantize(FP4, "scale-misapplied", divisor=lambda d, _: d * 4)
quantize(FP4, "scale-unrounded", quotient=lambda q, x: x / (np.abs(x).max(-1, keepdims=True) / 6))
quantize(FP4, "narrow-scale", divisor=via(F16))
quantize(FP4, "scales-misplaced", "previous block", [1, 64], stored=lambda scales: np.roll(scales, 1, 1))

# NaN, Inf and zeros
quantize(FP4, "nan-lost", amax=lambda x: np.nan_to_num(np.abs(x), posinf=np.inf).max(-1))
add("quantize", E4M3, "nan-spoils-block", keeping_nan(lambda largest: largest * 0 + 2.0**127))
quantize(E4M3, "nan-lost inf-lost", load=lambda x: np.where(np.isfinite(x), x, 0))
quantize(FP4, "inf-lost", load=lambda x: np.clip(x, -60000, 60000).astype(x.dtype), declare={"dtypes": "float16"})
quantize(FP4, "nan-lost", load=lambda x: np.where(np.isnan(x) & np.signbit(x), 0, x))
quantize(FP4, "zero-block-nan", byte=lambda byte, amax, _: np.where(amax == 0, 255, byte))
quantize(
    FP4, "dialect-differs", "byte 0", byte=lambda byte, amax, _: np.where(amax == 0, 127, byte), declare={"exact": True}
)
quantize(FP4, "dialect-differs", "sign", codes=lambda codes: codes * (codes != 8), declare={"signed_zero": True})
quantize(
    FP4,
    "dialect-differs",
    "inf_blocks",
    byte=lambda byte, amax, _: np.where(np.isinf(amax), 254, byte),
    declare={"inf_blocks": "nan"},
)

# NVFP4
quantize("nvfp4", "tensor-scale-ignored", factor=lambda g: F32(1))
quantize("nvfp4", "tensor-scale-ignored", element=lambda x, s, g, w: x / s)
quantize("nvfp4", "tensor-scale-twice", element=lambda x, s, g, w: x / (s * g) / g)
quantize("nvfp4", "tensor-scale-inverted", factor=lambda g: 1 / g)
quantize("nvfp4", "reciprocal", element=lambda x, s, g, w: x * (1 / (s * g)), declare={"nvfp4_order": "modelopt"})
quantize("nvfp4", "scale-unrounded", element=lambda x, s, g, w: x / (w * g))
quantize("nvfp4", "scale-rounding", scale=rounding("toward_zero"))
quantize("nvfp4", "scale-rounding", "448", scale=lambda w, element: mxref.encode(w, element, saturate=False))
quantize("nvfp4", "dialect-differs", wanted=lambda a, g: a / 6 / g, declare={"nvfp4_order": "modelopt", **STANDARD})
dequantize("nvfp4", "tensor-scale-ignored", times=lambda e, s, g: e * s)
dequantize("nvfp4", "tensor-scale-inverted", times=lambda e, s, g: (e * s).astype(F32) / g)
dequantize("nvfp4", "tensor-scale-twice", times=lambda e, s, g: e * (s.astype(F32) * g * g))
dequantize("nvfp4", "narrow-scale", times=lambda e, s, g: e * via(BF16)(s * g))
dequantize("nvfp4", "narrow-intermediate", product=via(BF16))
dequantize("nvfp4", "output-truncated", product=lambda p, dtype: top_bits(p, 16) if dtype == BF16 else p)
dequantize("nvfp4", "wrong-element", scale=lambda s, byte: mxref.decode(byte, "e5m2").astype(float))

# Decoding and applying the scale
dequantize(FP4, "scale-zero-as-zero", scale=lambda s, byte: np.where(byte == 0, 0, s))
dequantize(FP4, "scale-nan-as-number", scale=lambda s, byte: 2.0 ** (byte - 127.0))
dequantize(
    FP4, "scale-zero-as-zero scale-nan-as-number", scale=lambda s, byte: (byte.astype(np.uint32) << 23).view(F32)
)
dequantize(FP4, "scale-approximate", scale=lambda s, byte: np.where(byte % 7, s, s * (1 - 2.0**-24)))
dequantize(FP4, "scale-bias", scale=lambda s, _: s / 2)
dequantize(E4M3, "scale-misapplied", scale=lambda s, _: 1 / s)
dequantize(FP4, "scale-clamped", scale=lambda s, _: np.maximum(s, 2.0**-24))
dequantize(
    E5M2, "narrow-scale", scale=via(F16), product=lambda p, _: np.clip(p, -65504, 65504), declare={"dtypes": F16}
)
dequantize(E4M3, "narrow-intermediate", product=via(F16))
dequantize(FP4, "output-flushed", product=lambda p, _: np.where(np.abs(p) < 2.0**-126, 0, p))
dequantize(E4M3, "output-rounding", product=lambda p, _: p * (1 + 2.0**-40))
dequantize(FP4, "subnormal-misread", element=lambda e, code: np.where(code & 7 == 1, 1.5 * e, e))
dequantize(E4M3, "subnormals-flushed", element=lambda e, code: np.where(code & 0x78, e, 0))
dequantize(E4M3, "nan-as-number", element=lambda e, _: np.nan_to_num(e))
dequantize(E5M2, "inf-as-number", element=lambda e, _: np.where(np.isinf(e), np.sign(e) * 65536, e))
dequantize(E4M3, "wrong-element", "e5m2", element=lambda e, code: mxref.decode(code, "e5m2").astype(float))
dequantize(
    FP4, "dialect-differs", product=lambda p, _: np.clip(p, -65504, 65504), declare={"dtypes": F16, "overflow": "inf"}
)
dequantize(FP4, "scales-misplaced", "first row", [2, 32], scale_bytes=lambda scales: scales[[0] * len(scales)])
dequantize(
    FP4,
    "scale-layout",
    shape=[2, 32],
    scale_bytes=lambda s: mxref.swizzle(s, "blackwell_scale")[: s.size].reshape(s.shape),
)
add("decode", "int4", "wrong-element", lambda codes, dtype: codes.astype(dtype), "unsigned")

dequantize(FP4, "output-overflow", result=lambda y: np.where(np.isinf(y), 0, y).astype(y.dtype))
quantize(FP4, "wrong-code", "0x0f comes out as 0x0e", codes=lambda codes: np.where(codes == 15, np.uint8(14), codes))
quantize("nvfp4", "scale-rounding", "ties away", scale=rounding("nearest_away"))
quantize("nvfp4", "scale-offset", "to 7", wanted=lambda a, g: a / (7 * g))
quantize("nvfp4", "tensor-scale-ignored", "block scales", wanted=lambda a, g: a / 6)
add("encode", "e4m3", "wrong-element", lambda x: x.astype(F32).astype(ml_dtypes.float8_e4m3fnuz), "fnuz")

# Tails and sizes
add("encode", "e2m1", "tail-dropped", without_the_last_vector)
dequantize(FP4, "blocks-misplaced", "modulo 64", [65, 32], result=lambda y: y[np.arange(len(y)) % 64])
dequantize(FP4, "tail-dropped", shape=[9, 32], result=last_rows(8, 0))
dequantize(
    E4M3,
    "tail-dropped",
    "last block",
    [1, 160],
    STANDARD,
    result=lambda y: changed(y, np.s_[:, -32:], 0) if y.shape[1] % 128 == 32 and y.shape[1] > 32 else y,
)
dequantize(FP4, "tail-dropped", "last row", [1025, 32], STANDARD, result=lambda y: changed(y, np.s_[1024:], 0))
quantize(FP4, "tail-dropped", shape=[17, 32], codes=last_rows(16, 0), stored=last_rows(16, 0))
quantize(
    E4M3,
    "scales-misplaced",
    "last block",
    [1, 96],
    stored=lambda s: changed(s, np.s_[:, -1], s[:, -2]) if s.shape[1] % 4 == 3 else s,
)

quantize(FP4, "unexplained", amax=lambda x: np.abs(x).max(-1) * np.where((x < 0).all(-1), 32, 1))

# Two faults, and one that nothing explains
quantize(FP4, "ties-away scale-clamped", encode=rounding("nearest_away"), byte=lambda byte, *_: np.maximum(byte, 1))
quantize(
    E4M3, "amax-lane-skipped truncation", amax=lambda x: np.abs(x[..., :31]).max(-1), encode=rounding("toward_zero")
)
quantize(FP4, "scale-offset ties-away", exponent=lambda amax: exponent_of(amax) - 1, encode=rounding("nearest_away"))
dequantize(
    FP4,
    "scale-zero-as-zero sign-lost",
    scale=lambda s, byte: np.where(byte == 0, 0, s),
    element=lambda e, _: np.where(LANE == 3, np.abs(e), e),
)
dequantize(E4M3, "unexplained", product=lambda p, _: np.where(LANE == 5, p * 1.3, p))
quantize(FP4, "unexplained", quotient=lambda q, _: q * 1.01)
dequantize(FP4, "unexplained", scale_bytes=lambda scales: np.where(scales < 255, scales & 0xFE, scales))
quantize(E4M3, "unexplained", codes=lambda codes: codes ^ (codes >> 3 & 1))
quantize(E4M3, "unexplained", codes=lambda codes: np.where(LANE == 9, codes * np.uint8(37), codes))
quantize(
    FP4,
    "ties-away unexplained",
    encode=rounding("nearest_away"),
    stored=lambda s: np.where(s == 40, 99, s) ^ np.where(s == 90, 5, 0),
)


def test_allow_takes_every_cause_that_has_a_model():
    for op, format, _, _, causes, _, _ in (entry.values for entry in BROKEN):
        assert set(causes) - set(referee_for(op, format).operation.allowable) <= {"unexplained"}, (op, format)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "format", "function", "keywords", "causes", "words", "shape"), BROKEN)
@pytest.mark.thorough(sample=4)
def test_a_broken_cast(op, format, function, keywords, causes, words, shape):
    found = examine(op, format, function, **keywords).found
    assert sorted(found) == sorted(causes), [entry.cause.summary for entry in found.values()]
    assert words in found[causes[0]].cause.summary
    for entry in found.values():
        assert entry.shape == shape
        assert any(row.wrong for table in entry.small.tables for row in table.rows)
        shown = [entry.large.pictures, entry.large.pattern, entry.small.tables]
        json.dumps(msgspec.to_builtins(shown), allow_nan=False)
