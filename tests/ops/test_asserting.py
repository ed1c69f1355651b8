"""The public strategies and `assert_conforms`, used as in a user's own property tests."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import mxref
from conformance import assert_conforms, strategies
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
