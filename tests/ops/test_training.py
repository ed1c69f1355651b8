"""Stochastic rounding and searched scales."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mxref
from conformance._core.case import Case
from tests.harness import Engine, examine, referee_for
from tests.ops.kernels import F32, blocks_of, exponent_of, nvfp4_quantizer, quantizer, rounding
from tests.ops.test_dialects import dialect_of
from tests.ops.test_float_scales import UINT4
from tests.ops.test_float_scales import quantizer as float_quantizer


def drawing(noise=lambda rng, shape: rng.random(shape), goes_out=np.less):
    rng = np.random.default_rng(0)

    def encode(q, element):
        inner, outer = (rounding(mode)(q, element) for mode in ("toward_zero", "away"))
        low, high = (mxref.decode(codes, element) for codes in (inner, outer))
        return np.where(goes_out(noise(rng, q.shape), (q - low) / (high - low)), outer, inner)

    return encode


def of_bits(bits, sharing=1):
    """A carry out of the sum with so many random bits, which neighbours may share."""
    return drawing(
        lambda rng, shape: 1 - (rng.integers(0, 1 << bits, shape) / (1 << bits))[..., np.arange(shape[-1]) // sharing],
        np.less_equal,
    )


def stochastic(format, function, **keywords):
    return examine("quantize", format, function, rounding="stochastic", dtypes="bfloat16", **keywords)


RNG = np.random.default_rng(1)


@pytest.mark.parametrize(
    ("format", "function"),
    [
        ("mxfp4", quantizer("mxfp4", encode=of_bits(8, sharing=4))),
        ("mxfp8_e4m3", quantizer("mxfp8_e4m3", encode=drawing(), threshold=1.75)),
        ("e2m1:1x16:e4m3", float_quantizer("e2m1:1x16:e4m3", encode=drawing())),
        ("int8:row:float32", float_quantizer("int8:row:float32", encode=drawing())),
        (UINT4, float_quantizer(UINT4, added=lambda q, z: np.floor(q + RNG.random(q.shape)) + z)),
    ],
)
def test_sound_stochastic_rounding_passes(format, function):
    assert not stochastic(format, function).found


@pytest.mark.slow
@pytest.mark.parametrize(
    "encode",
    [mxref.encode, of_bits(3), drawing(lambda rng, shape: rng.random(shape) / 2 + 0.25), drawing(goes_out=np.greater)],
    ids=["nearest", "three bits", "narrow noise", "backwards"],
)
def test_a_bias_is_found(encode):
    engine = Engine(referee_for("quantize", "mxfp4", rounding="stochastic"), quantizer("mxfp4", encode=encode))
    large = engine.referee.cases.holding(np.random.default_rng(0).standard_normal((256, 1024), F32))
    assert [cause.slug for cause in engine.mismatch(large).plain] == ["rounding-biased"]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("format", ["mxfp4", "e4m3:1x128:float32", "int8:row:float32"])
@pytest.mark.parametrize(("encode", "found"), [(drawing(), []), (of_bits(2), ["rounding-biased"])])
def test_a_fake_quantizer_is_tested_for_bias_too(dtype, format, encode, found):
    rng = np.random.default_rng(1)
    x = np.ldexp(rng.standard_normal((256, 512)), rng.integers(-20, 8, (256, 1))).astype(dtype)
    mx = mxref.quantize(x, format)
    scales = mxref.decode_scales(mx.scales, format).repeat(512 // mx.scales.shape[1], 1)
    with np.errstate(all="ignore"):
        codes = encode(np.nan_to_num(x.astype(np.float64) / scales), mxref.get_format(format).element)
    result = mxref.dequantize(replace(mx, codes=codes), dtype)
    referee = referee_for("fake_quantize", format, rounding="stochastic")
    mismatch = referee.judge(Case({"x": x}), (result,)).mismatch
    assert ([cause.slug for cause in mismatch.plain] if mismatch else []) == found
    assert not (mismatch and mismatch.detail)


@pytest.mark.slow
@pytest.mark.thorough
def test_noise_of_a_fixed_size_moves_exact_values():
    function = quantizer("mxfp4", quotient=lambda q, _: q + np.random.default_rng(0).uniform(-0.5, 0.5, q.shape))
    assert "rounding-strays" in stochastic("mxfp4", function, finite=True).found


def test_undeclared_stochastic_rounding_fails():
    assert examine("quantize", "mxfp4", quantizer("mxfp4", encode=drawing()), dtypes="float16").found


def four_over_six(x, tensor_scale, **steps):
    def error(data, scales):
        mx = mxref.MXArray(mxref.unpack(data, "e2m1"), scales, "nvfp4", tensor_scale=tensor_scale)
        return blocks_of(np.abs(mxref.dequantize(mx) - x.astype(F32)), 16).sum(-1)

    six, four = (
        nvfp4_quantizer(wanted=lambda a, g, by=by: by * (a / 6 / g), **steps)(x, tensor_scale) for by in (1, 1.5)
    )
    is_better = error(*four) < error(*six)
    return np.where(is_better.repeat(8, 1), four[0], six[0]), np.where(is_better, four[1], six[1])


def wandering(*steps):
    return quantizer("mxfp4", exponent=lambda a: exponent_of(a) - 2 + np.take(steps, exponent_of(a * 1.3), mode="wrap"))


@pytest.mark.slow
@pytest.mark.parametrize(("format", "function"), [("nvfp4", four_over_six), ("mxfp4", wandering(0, 1, -1))])
def test_a_searched_scale_passes_only_if_declared(format, function):
    assert dialect_of("quantize", format, function, scale_rule="any")["scale_rule"] == "any"
    engine = Engine(referee_for("quantize", format, level="quick"), function)
    engine.referee.calibrate(engine.caller.probe)
    assert engine.mismatch(engine.referee.cases.survey("float16")[0])


def test_a_search_may_give_the_scale_of_integers_a_sign():
    def as_q4_0(x):
        blocks = x.astype(F32).reshape(len(x), -1, 32)
        scales = (np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -8).astype(np.float16)
        codes = mxref.encode(np.nan_to_num(blocks / scales, posinf=0, neginf=0), "int4")
        return mxref.pack(codes.reshape(x.shape), "int4"), scales[..., 0]

    printed = dialect_of("quantize", "int4:1x32:float16", as_q4_0, scale_rule="any", dtypes="bfloat16", finite=True)
    assert printed["symmetric"] == "false"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "function", "slug"),
    [
        ("mxfp4", wandering(0, 3), "scale-rule"),
        ("mxfp4", wandering(0, -2), "scale-rule"),
        ("mxfp4", quantizer("mxfp4", threshold=1.3, encode=rounding("nearest_away")), "ties-away"),
    ],
)
def test_a_search_excuses_nothing_else(format, function, slug):
    assert list(examine("quantize", format, function, scale_rule="any", dtypes="float16", finite=True).found) == [slug]
