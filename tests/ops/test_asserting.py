"""The public strategies and `assert_conforms`, used as in a user's own property tests."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import mxref
from conformance import assert_conforms, strategies
from conformance._core.arguments import inputs_of
from conformance._core.picking import strategy
from conformance._files.saved import SavedCase, load_case
from mxref.layouts import Digit
from tests.gemm.harness import plain, values
from tests.harness import Engine, directed, examine, referee_for
from tests.ops.kernels import BF16, F32, dequantizer, quantizer, rounding
from tests.ops.test_dialects import reference_dequantizer, reference_quantizer

SEEDED = settings(
    max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
SMALL = {"max_rows": 9, "max_k": 160}


@pytest.mark.slow
@pytest.mark.parametrize("format", mxref.FORMATS)
@SEEDED
@given(data=st.data())
def test_the_reference_conforms(format, data):
    drawn = data.draw(strategies.floats(format, k_multiple=1, **SMALL))
    x, *factor = drawn if format == "nvfp4" else [drawn]
    made = reference_quantizer(format)(x, **dict(zip(["tensor_scale"], factor, strict=False)))
    assert assert_conforms("quantize", format, inputs=drawn, result=made, exact=True)["exact"] == "true"
    blocks = data.draw(strategies.quantized(format, **SMALL))
    values = reference_dequantizer(format)(*blocks[:2], BF16, **dict(zip(["tensor_scale"], blocks[2:], strict=False)))
    assert_conforms("dequantize", format, inputs=blocks, result=values, exact=True)


@SEEDED
@given(x=strategies.floats("mxfp8_e4m3", **SMALL), rule=st.sampled_from([*mxref.SCALE_RULES, 1.3]))
def test_an_undeclared_rule_passes_on_any_one_result(x, rule):
    assert_conforms("quantize", "mxfp8_e4m3", inputs=x, result=reference_quantizer("mxfp8_e4m3", scale_rule=rule)(x))


@SEEDED
@given(x=strategies.floats("e4m3", device="cpu", **SMALL), codes=strategies.codes("e5m2", device="cpu", **SMALL))
def test_torch_tensors(x, codes):
    assert_conforms("encode", "e4m3", inputs=x, result=x.to(torch.float8_e4m3fn))
    assert_conforms("decode", "e5m2", inputs=codes, result=codes.view(torch.float8_e5m2).bfloat16())


@SEEDED
@given(
    x=strategies.floats("mxfp4", dtypes="bf16", finite=True, k_multiple=64, max_rows=5, max_k=200),
    zeros=strategies.floats("mxfp4", classes="zeros", **SMALL),
    shape=strategies.shapes(k_multiple=16, max_rows=7, max_k=100),
)
def test_keywords_bound_what_is_drawn(x, zeros, shape):
    assert x.dtype == BF16 and np.isfinite(x).all() and len(x) <= 5 and x.shape[1] in (64, 128, 192)
    assert not zeros.astype(F32).any()
    assert 1 <= shape[0] <= 7 and shape[1] in range(16, 100, 16)


def test_a_property_test_finds_and_names_a_fault():
    @settings(SEEDED, max_examples=100, phases=[Phase.generate])
    @given(strategies.floats("mxfp4", classes=["ties"], **SMALL))
    def check(x):
        assert_conforms("quantize", "mxfp4", inputs=x, result=quantizer("mxfp4", encode=rounding("nearest_away"))(x))

    with pytest.raises(AssertionError, match="ties-away: Ties round away from zero"):
        check()


def test_the_message_shows_the_block():
    x = np.zeros((2, 3, 32), F32)
    x[1, 2, :2] = 6, 2.5
    data, scales = quantizer("mxfp4", encode=rounding("nearest_away"))(x.reshape(6, 32))
    with pytest.raises(AssertionError) as caught:
        assert_conforms("quantize", "mxfp4", inputs=x, result=(data.reshape(2, 3, 16), scales.reshape(2, 3, 1)))
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines[0].startswith("quantize mxfp4: 1 of 192 values are wrong")
    assert {"ties-away: Ties round away from zero.", "[5, 1] 2.5 (0x40200000) 2 (0x4) 3 (0x5)"} <= set(lines)


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/strategies.md").read_text(encoding="utf-8")
    names = {"settings": lambda **_: SEEDED, "given": given}
    exec(page.split("```python\n")[1].split("```")[0].replace("from hypothesis import given, settings", ""), names)
    assert names["test_cast"]() is None


def test_a_declared_rule_is_enforced():
    x = np.full((1, 32), 7, F32)
    result = quantizer("mxfp4", threshold=1.75)(x)
    assert_conforms("quantize", "mxfp4", inputs=x, result=result)
    with pytest.raises(AssertionError, match="scale-rule: Scales follow the rule even, and it declares floor"):
        assert_conforms("quantize", "mxfp4", inputs=x, result=result, scale_rule="floor")


def test_swizzles_and_products():
    rng = np.random.default_rng(0)
    scales = rng.integers(120, 130, (24, 2), np.uint8)
    assert_conforms("swizzle", "cdna4_scale", inputs=scales, result=mxref.swizzle(scales, "cdna4_scale"))
    with pytest.raises(AssertionError, match="not-swizzled"):
        assert_conforms("swizzle", "cdna4_scale", inputs=scales, result=np.pad(scales, ((0, 8), (0, 6))))
    a, data = rng.standard_normal((5, 64)).astype(BF16), rng.integers(0, 256, (24, 32), np.uint8)
    product = a.astype(F32) @ dequantizer("mxfp4")(data, scales, F32).T
    assert_conforms("gemm", "bf16", "mxfp4", inputs=(a, None, data, scales), result=product)
    with pytest.raises(AssertionError, match="gemm bf16 × mxfp4: 120 of 120 values are wrong"):
        assert_conforms("gemm", "bf16", "mxfp4", inputs=(a, None, data, scales), result=-product)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: strategies.floats("mxfp5"), ValueError, "format: unknown name 'mxfp5'"),
        (lambda: strategies.floats("mxfp4", classes=["nan"], finite=True), ValueError, "classes: unknown name 'nan'"),
        (lambda: strategies.floats("mxfp4", classes=[]), ValueError, "classes: expected at least one"),
        (lambda: strategies.shapes(max_k=8), ValueError, "max_k: expected at least k_multiple"),
        (
            lambda: assert_conforms("encode", "e2m1", inputs=np.zeros(4), result=np.zeros(4, np.uint8)),
            ValueError,
            "x: expected float32",
        ),
        (
            lambda: assert_conforms("encode", "e2m1", inputs=np.zeros(0, F32), result=np.zeros(0, np.uint8)),
            ValueError,
            "empty",
        ),
        (lambda: assert_conforms("encode", "e2m1", inputs="x", result=None), TypeError, "inputs: expected tensors"),
        (
            lambda: assert_conforms("quantize", "nvfp4", inputs=np.zeros((1, 16), F32), result=()),
            TypeError,
            r"\(x, tensor_scale\)",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def multiply(format, a, a_scales, b, b_scales, bend=lambda b: b):
    return plain(a, bend(values(mxref.MXArray(mxref.unpack(b, "e2m1"), b_scales, format))))


@pytest.mark.parametrize(
    ("bend", "slug"),
    [
        (lambda b: b[:, np.arange(b.shape[1]) ^ 1], "nibbles-swapped"),
        (lambda b: b * (np.arange(b.shape[1]) < 128), "k-tail-dropped"),
        (lambda b: 2 * b, "scale-bias"),
        (lambda b: -b, "sign-flipped"),
        (lambda b: b * (np.arange(len(b)) < 16)[:, None], "zeroed"),
        (lambda b: b * (np.arange(b.shape[1]) % 32 != 5), "terms-dropped"),
        (lambda b: b[np.arange(len(b)) ^ 1], "outputs-misplaced"),
    ],
)
def test_a_gemm_fault_is_named_from_one_result_on_gaussian_data(bend, slug):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((9, 160)).astype(BF16), mxref.quantize(rng.standard_normal((20, 160)), "mxfp4")
    inputs = a, None, mxref.pack(b.codes, "e2m1"), b.scales
    assert_conforms("gemm", "bf16", "mxfp4", inputs=inputs, result=multiply("mxfp4", *inputs))
    with pytest.raises(AssertionError, match=f"\n{slug}: ") as raised:
        assert_conforms("gemm", "bf16", "mxfp4", inputs=inputs, result=multiply("mxfp4", *inputs, bend))
    assert "unexplained" not in str(raised.value)


OWN_FORMAT = mxref.Format("fp4_by_64", mxref.ELEMENTS["e2m1"], mxref.ELEMENTS["e8m0"], 64)
OWN_TWO_LEVEL = mxref.Format("nv_by_32", mxref.ELEMENTS["e2m1"], mxref.ELEMENTS["e4m3"], 32, has_tensor_scale=True)
OWN_LAYOUT = mxref.Layout("mine", "scales", (), (Digit("r", 1, 8), Digit("c", 1, 4)), flat=True)
SWIZZLED = {"a_layout": "hopper_value_mma2", "b_layout": "hopper_value_mma3", "a_scale_layout": "blackwell_scale"}


@pytest.mark.parametrize(
    ("op", "formats", "keywords"),
    [
        ("dequantize", ["mxfp4"], {"data_layout": "hopper_value_mma3", "scale_layout": OWN_LAYOUT}),
        ("dequantize", [OWN_TWO_LEVEL], {"pass_shape": True, "k_multiple": 1}),
        ("gemm", ["e4m3", OWN_FORMAT], {"b_scale_layout": "cdna4_scale", "k_multiple": 1}),
        ("gemm", ["mxfp4", "nvfp4"], SWIZZLED),
        ("grouped_gemm", ["nvfp4", "nvfp4"], {**SWIZZLED, "b_scale_layout": OWN_LAYOUT}),
    ],
)
@SEEDED
@given(data=st.data())
@pytest.mark.thorough(sample=3)
def test_swizzled_inputs_are_judged_as_their_plain_form(op, formats, keywords, data):
    referee = referee_for(op, *formats, finite=True, dtypes="float32", level="quick", **keywords)
    case = data.draw(strategy(lambda pick: referee.cases.drawn(pick, ["zeros"])))
    first, *others = (parameter.tensor(case).for_reference() for parameter in referee.signature.inputs)
    if op == "dequantize":
        right = mxref.dequantize(first)
    else:
        right = (
            mxref.grouped_gemm(first, *others, case.arrays["offsets"])
            if "grouped" in op
            else mxref.gemm(first, *others)
        )
    arguments = {"inputs": inputs_of(referee.signature, case), **keywords}
    assert_conforms(op, *formats, result=right, **arguments)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_conforms(op, *formats, result=np.full_like(right, np.nan), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("format", [OWN_FORMAT, OWN_TWO_LEVEL])
def test_a_format_and_a_layout_of_the_users_own_are_checked_and_saved(format, tmp_path):
    def quantize(x, tensor_scale=None, rounding="nearest_even"):
        mx = mxref.quantize(x, format, tensor_scale=tensor_scale, rounding=rounding)
        return mxref.pack(mx.codes, "e2m1"), mxref.swizzle(mx.scales, OWN_LAYOUT)

    assert examine("quantize", format, quantize, scale_layout=OWN_LAYOUT).found == {}
    engine = examine("quantize", format, partial(quantize, rounding="nearest_away"), scale_layout=OWN_LAYOUT)
    assert list(engine.found) == ["ties-away"]
    saved = SavedCase(engine.found["ties-away"].case, engine.referee.subject, "a.py", "a.py", "ties-away")
    assert load_case(saved.save(tmp_path)).subject == engine.referee.subject
    gemm = Engine(referee_for("gemm", "bf16", format, level="quick"), partial(multiply_with, format))
    gemm.schedule.start()
    assert gemm.check(directed(gemm.referee, "quick")) == set()


def multiply_with(format, a, _, b, b_scales, b_tensor_scale=None):
    return mxref.gemm(a, mxref.MXArray(mxref.unpack(b, "e2m1"), b_scales, format, tensor_scale=b_tensor_scale))
