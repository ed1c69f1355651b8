"""Lawful functions pass, whichever way they differ from the reference, and their dialect is named."""

import ml_dtypes
import numpy as np
import pytest

import mxref
from conformance._core.errors import InputError
from conformance._operations import operation_of
from tests.harness import Engine, examine, referee_for
from tests.ops.kernels import BF16, F16, F32, dequantizer, keeping_nan, nvfp4_quantizer, quantizer, rounding, via

MX = [name for name in mxref.FORMATS if name != "nvfp4"]


def reference_quantizer(format, **keywords):
    def quantize(x, **tensor_scale):
        mx = mxref.quantize(x, format, **keywords, **tensor_scale)
        return mxref.pack(mx.codes, "e2m1") if format.endswith("fp4") else mx.codes, mx.scales

    return quantize


def reference_dequantizer(format):
    def dequantize(data, scales, dtype, **tensor_scale):
        codes = mxref.unpack(data, "e2m1") if format.endswith("fp4") else data
        return mxref.dequantize(mxref.MXArray(codes, scales, format, **tensor_scale), dtype)

    return dequantize


def dialect_of(op, format, function, **keywords):
    examined = examine(op, format, function, **keywords)
    assert {slug: found.cause.summary for slug, found in examined.found.items()} == {}
    return examined.referee.describe()


@pytest.mark.parametrize("format", mxref.FORMATS)
def test_the_reference_is_exact(format):
    assert dialect_of("quantize", format, reference_quantizer(format), exact=True, k_multiple=1)["exact"] == "true"
    assert dialect_of("dequantize", format, reference_dequantizer(format), exact=True, k_multiple=1)["exact"] == "true"


@pytest.mark.parametrize("element", mxref.ELEMENTS)
def test_the_reference_codecs_are_exact(element):
    def decode(codes, dtype):
        return mxref.round_to(mxref.decode(codes, element), dtype)

    assert dialect_of("encode", element, lambda x: mxref.encode(x, element), exact=True)["exact"] == "true"
    assert dialect_of("decode", element, decode, exact=True)["exact"] == "true"


@pytest.mark.parametrize("rule", mxref.SCALE_RULES)
@pytest.mark.parametrize("format", MX)
def test_a_named_scale_rule_is_inferred(format, rule):
    assert dialect_of("quantize", format, reference_quantizer(format, scale_rule=rule))["scale_rule"] == rule


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16", "float16"), ("bfloat16", "float16"), "bfloat16"])
@pytest.mark.parametrize("threshold", [1.75, 2**0.5, 1.0000003, 1.3, 2 - 2**-22])
def test_any_one_threshold_is_lawful(threshold, dtypes):
    function = quantizer("mxfp8_e4m3", threshold=threshold)
    engine = examine("quantize", "mxfp8_e4m3", function, dtypes=dtypes)
    referee, inferred = engine.referee, engine.referee.state()["threshold"]
    for dtype in referee.subject.dtypes:
        step = float(ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype)).eps)
        near = np.round(threshold / step) * step + step * np.arange(-3, 4)
        assert np.array_equal(
            (near >= threshold)[(near >= 1) & (near < 2)], (near >= inferred)[(near >= 1) & (near < 2)]
        )
        case = referee.cases.holding(np.repeat(near[:, None], 32, 1).astype(getattr(ml_dtypes, dtype, dtype)))
        assert engine.mismatch(case) is None


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", mxref.NVFP4_ORDERS)
def test_an_nvfp4_order_is_inferred(order, dtypes):
    function = reference_quantizer("nvfp4", nvfp4_order=order)
    level = "standard" if dtypes == "bfloat16" else "quick"
    assert dialect_of("quantize", "nvfp4", function, dtypes=dtypes, level=level, max_rows=64)["nvfp4_order"] == order
    dialect_of("quantize", "nvfp4", function, dtypes=dtypes, nvfp4_order=order, exact=True)


def own_tensor_scale(order):
    def quantize(x):
        mx = mxref.quantize(x, "nvfp4", nvfp4_order=order)
        factor = mx.tensor_scale if mx.tensor_divisor is None else mx.tensor_divisor
        return mxref.pack(mx.codes, "e2m1"), mx.scales, factor

    return quantize


def saturating_inf(byte):
    return quantizer("mxfp4", byte=lambda scales, amax, _: np.where(np.isinf(amax), byte, scales))


def noise_under_nan(x):
    data, scales = quantizer("mxfp8_e4m3")(x)
    return np.where(np.repeat(scales, 32, 1) == 255, np.uint8(0x55), data), scales


def clamped(product, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(product, -top, top)


def swizzled_scales(x):
    data, scales = quantizer("mxfp4")(x)
    return mxref.swizzle(data, "hopper_value_mma3"), mxref.swizzle(scales, "blackwell_scale")


def from_swizzled_scales(data, scales, dtype, rows, k):
    plain = mxref.unswizzle(scales, "cdna4_scale", (rows, -(-k // 32)))
    return dequantizer("mxfp4")(data, plain, dtype)[:, :k]


def keeping_inf(x):
    return np.where(np.isinf(x), mxref.encode(x, "e5m2", saturate=False), mxref.encode(x, "e5m2"))


LAWFUL = [
    ("quantize", "mxfp4", saturating_inf(254), {}, {"inf_blocks": "saturate"}),
    ("quantize", "mxfp4", saturating_inf(252), {}, {"inf_blocks": "saturate"}),
    ("quantize", "mxfp8_e4m3", noise_under_nan, {}, {"inf_blocks": "nan"}),
    ("quantize", "mxfp4", quantizer("mxfp4", codes=lambda codes: codes * (codes != 8)), {}, {"signed_zero": "false"}),
    (
        "quantize",
        "mxfp4",
        quantizer("mxfp4", byte=lambda s, a, _: np.where(a == 0, 127, s)),
        {},
        {"zero_block_scale": "127"},
    ),
    ("quantize", "mxfp8_e4m3", keeping_nan(), {}, {}),
    ("quantize", "mxfp8_e4m3", keeping_nan(others=lambda q: q * np.nan), {}, {}),
    ("quantize", "mxfp4", quantizer("mxfp4", codes=lambda codes: codes | (codes == 0) * np.uint8(8)), {}, {}),
    ("quantize", "mxint8", quantizer("mxint8"), {}, {"symmetric": "false"}),
    ("quantize", "mxint8", reference_quantizer("mxint8"), {}, {"symmetric": "true"}),
    (
        "quantize",
        "mxfp4",
        quantizer("mxfp4", amax=lambda x: np.minimum(via(BF16)(np.abs(x).max(-1)), 3.4e38 + np.abs(x).max(-1))),
        {"finite": True},
        {"scale_rule": "threshold 1.99609375"},
    ),
    ("quantize", "mxfp4", swizzled_scales, {"scale_layout": "blackwell_scale", "data_layout": "hopper_value_mma3"}, {}),
    ("quantize", "nvfp4", nvfp4_quantizer(element=lambda x, s, g, w: x / g / s), {}, {"inf_blocks": "nan"}),
    ("quantize", "nvfp4", own_tensor_scale("torchao"), {"tensor_scale": "returned"}, {"nvfp4_order": "torchao"}),
    ("quantize", "nvfp4", own_tensor_scale("modelopt"), {"tensor_scale": "returned", "exact": True}, {}),
    (
        "quantize",
        "nvfp4",
        own_tensor_scale("compressed_tensors"),
        {"tensor_scale": "returned_divisor"},
        {"nvfp4_order": "compressed_tensors"},
    ),
    ("dequantize", "mxfp8_e5m2", dequantizer("mxfp8_e5m2", product=clamped), {}, {"overflow": "saturate"}),
    (
        "dequantize",
        "mxfp4",
        dequantizer("mxfp4", product=lambda p, _: np.where(np.abs(p) >= 2.0**128, 7, p)),
        {},
        {"overflow": "inf"},
    ),
    (
        "dequantize",
        "mxfp4",
        from_swizzled_scales,
        {"scale_layout": "cdna4_scale", "pass_shape": True, "k_multiple": 1},
        {},
    ),
    (
        "dequantize",
        "nvfp4",
        dequantizer("nvfp4", times=lambda e, s, g: e.astype(F32) * (s.astype(F32) * g)),
        {},
        {"nvfp4_order": "e·(s·g)"},
    ),
    (
        "dequantize",
        "nvfp4",
        dequantizer("nvfp4", times=lambda e, s, g: e.astype(F32) * (s.astype(F32) / g)),
        {"tensor_scale": "divisor"},
        {"nvfp4_order": "e·(s/G)"},
    ),
    ("encode", "e4m3", lambda x: x.astype(ml_dtypes.float8_e4m3fn), {}, {"saturate": "false"}),
    ("encode", "e5m2", keeping_inf, {}, {"saturate": "true", "keeps_inf": "true"}),
    ("encode", "e8m0", lambda x: mxref.encode(np.abs(x), "e8m0", rounding="up"), {}, {"rounding": "up"}),
    ("encode", "int4", lambda x: np.clip(np.rint(x.astype(F32)), -8, 7).astype(np.int8), {}, {"symmetric": "false"}),
    # Faults, unless they are declared.
    (
        "quantize",
        "mxfp4",
        quantizer("mxfp4", encode=rounding("nearest_away")),
        {"rounding": "nearest_away"},
        {"rounding": "nearest_away"},
    ),
    (
        "quantize",
        "mxfp4",
        quantizer("mxfp4", load=lambda x: np.where(np.isfinite(x), x, 0)),
        {"allow": ["nan-lost", "inf-lost"]},
        {},
    ),
    (
        "dequantize",
        "mxfp4",
        dequantizer("mxfp4", scale=lambda s, b: np.where(b == 0, 0, s)),
        {"allow": "scale-zero-as-zero"},
        {"allow": "scale-zero-as-zero"},
    ),
]


@pytest.mark.parametrize(("op", "format", "function", "keywords", "named"), LAWFUL)
def test_a_lawful_dialect_passes_and_can_be_declared_as_printed(op, format, function, keywords, named):
    printed = dialect_of(op, format, function, **keywords)
    assert named.items() <= printed.items()
    dialect_of(op, format, function, **keywords | printed)


def test_a_declared_fault_excuses_no_other():
    function = dequantizer("mxfp4", scale=lambda s, byte: np.where(byte == 0, 0, 2.0 ** (byte - 127.0)))
    assert list(examine("dequantize", "mxfp4", function, allow="scale-zero-as-zero").found) == ["scale-nan-as-number"]


@pytest.mark.parametrize(
    ("op", "format", "function"),
    [
        ("quantize", "mxfp8_e4m3", noise_under_nan),
        ("quantize", "mxfp4", saturating_inf(254)),
        ("quantize", "mxfp4", reference_quantizer("mxfp4", scale_rule="even")),
        ("quantize", "nvfp4", reference_quantizer("nvfp4", nvfp4_order="torchao")),
        ("dequantize", "mxfp4", dequantizer("mxfp4", product=clamped)),
        ("dequantize", "mxfp4", dequantizer("mxfp4", product=lambda product, _: product + 0.0)),
        ("dequantize", "mxfp4", dequantizer("mxfp4", product=lambda p, _: np.where(np.abs(p) >= 2.0**128, 7, p))),
    ],
)
def test_exact_leaves_no_freedom(op, format, function):
    assert set(examine(op, format, function, exact=True).found) in ({"dialect-differs"}, {"scale-rule"})


def test_a_saved_dialect_is_enforced_and_junk_in_it_ignored():
    even = examine("quantize", "mxfp4", quantizer("mxfp4", threshold=1.75)).referee
    for state, verdict in ((even.state(), "passes"), ({"threshold": 2.0, "inf_blocks": [], "exact": 3}, "fails")):
        referee = referee_for("quantize", "mxfp4")
        referee.restore(state)
        case = referee.cases.holding(np.full((1, 32), 7, F16))
        mismatch = Engine(referee, quantizer("mxfp4", threshold=1.75)).mismatch(case)
        assert ("fails" if mismatch else "passes") == verdict


@pytest.mark.parametrize(
    ("op", "format", "keywords", "message"),
    [
        ("quantize", "e4m3", {}, "format: unknown name 'e4m3'; expected one of mxfp4"),
        ("encode", "mxfp4", {}, "element: unknown name"),
        ("quantize", "mxfp4", {"scale_rule": "best"}, "scale_rule: unknown name 'best'; expected one of floor"),
        ("quantize", "mxfp4", {"scale_rule": 3}, "scale_rule: a threshold lies"),
        ("quantize", "nvfp4", {"scale_rule": "even"}, "scale_rule: nvfp4 has no such choice"),
        ("quantize", "mxfp4", {"exact": "yes"}, "exact: expected True or False"),
        ("quantize", "mxfp4", {"allow": ["everything"]}, "allow: unknown name 'everything'; expected one of .*ties"),
        ("quantize", "mxfp4", {"zero_block_scale": 255}, "zero_block_scale: expected a byte from 0 to 254"),
        ("quantize", "mxfp4", {"scale_layout": "hopper_value_mma2"}, "scale_layout: hopper_value_mma2 holds e2m1"),
        ("quantize", "mxfp4", {"max_k": 16}, "max_k: expected at least k_multiple, 32"),
        ("dequantize", "nvfp4", {"tensor_scale": "returned"}, "tensor_scale: unknown name"),
        ("encode", "e2m1", {"saturate": False}, "saturate: e2m1 has neither Inf nor NaN"),
        ("swizzle", "blackwell_scale", {"pad_to": 0}, "pad_to: expected a positive integer"),
    ],
)
def test_a_bad_keyword_is_named(op, format, keywords, message):
    with pytest.raises(ValueError, match=message):
        referee_for(op, format, **keywords)


def test_spellings_become_canonical_and_stay_so():
    subject = referee_for(
        "quantize", "MXFP8", scale_rule="RCEIL", scale_layout="Blackwell-Scale", allow={"NaN_lost"}
    ).subject
    assert subject.formats == ("mxfp8_e4m3",)
    assert subject.options == {"scale_rule": "round_up", "scale_layout": "blackwell_scale", "allow": ["nan-lost"]}
    assert operation_of(subject).subject == subject


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"codes": np.zeros((2, 32), np.int32)}, "codes: expected uint8"),
        ({"codes": np.full((3, 64), 16, np.uint8)}, "codes: expected e2m1 codes"),
        ({"scales": np.zeros((3, 3), np.uint8)}, r"scales: expected shape \(3, 2\)"),
    ],
)
def test_an_edited_case_is_refused(arrays, message):
    referee = referee_for("dequantize", "mxfp4")
    with pytest.raises(InputError, match=message):
        referee.signature.call(referee.cases.wiring().with_arrays(**arrays))
