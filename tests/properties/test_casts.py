"""What `mxgpu.quantize` and `mxgpu.dequantize` promise."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxgpu
import mxref
from conformance import assert_conforms
from mxgpu._arguments import SPELLED
from tests.properties.support import assert_identical, cases, dtypes, tried, views

every_format = pytest.mark.parametrize("format", [*mxref.FORMATS, *SPELLED])
every_mx_format = pytest.mark.parametrize("format", [name for name in mxref.FORMATS if name.startswith("mx")])


def quantize(format, x, tensor_scale=None, scale_rule="floor"):
    return mxgpu.quantize(x, format, scale_rule=scale_rule, tensor_scale=tensor_scale)


def dequantize(format, data, scales, tensor_scale=None, dtype=torch.float32):
    return mxgpu.dequantize(mxgpu.MXTensor(data, scales, format, tensor_scale=tensor_scale), dtype)


@every_format
@tried
@given(data=st.data())
def test_quantize_equals_the_reference(format, data):
    inputs = data.draw(cases("quantize", format, k_multiple=1))
    has_rule = mxref.get_format(format).scaling == "power_of_two"
    rule = {"scale_rule": data.draw(st.sampled_from(mxref.SCALE_RULES))} if has_rule else {}
    mx = quantize(format, *inputs, **rule)
    assert_conforms("quantize", format, inputs=inputs, result=(mx.data, mx.scales), exact=True, **rule)


@every_format
@tried
@given(data=st.data(), dtype=dtypes)
def test_dequantize_equals_the_reference(format, data, dtype):
    inputs = data.draw(cases("dequantize", format, k_multiple=1))
    assert_conforms("dequantize", format, inputs=inputs, result=dequantize(format, *inputs, dtype=dtype), exact=True)


@every_mx_format
@tried
@given(data=st.data())
def test_values_of_the_format_survive_a_round_trip(format, data):
    codes, scales = data.draw(cases("dequantize", format, classes=["normal", "sparse", "one_sign"]))
    if format == "mxint8":
        # Quantizing is symmetric, so it never makes -128.
        codes[codes == 0x80] = 0
    values = dequantize(format, codes, scales)
    # Of the rules, only this one is sure to choose a scale under which the largest value fits.
    assert_identical(mxgpu.dequantize(quantize(format, values, scale_rule="round_up")), values)


@every_mx_format
@tried
@given(data=st.data())
def test_quantizing_twice_changes_nothing(format, data):
    once = quantize(format, *data.draw(cases("quantize", format, k_multiple=1)))
    twice = quantize(format, mxgpu.dequantize(once))
    assert_identical(twice.data, once.data)
    assert_identical(twice.scales, once.scales)


@every_mx_format
@tried
@given(data=st.data(), power=st.integers(-40, 40))
def test_a_power_of_two_moves_only_the_scale(format, data, power):
    (x,) = data.draw(cases("quantize", format, dtypes="float32", classes=["normal", "ties", "near_ties"]))
    plain, moved = quantize(format, x), quantize(format, x * 2.0**power)
    assert_identical(moved.data, plain.data)
    assert torch.equal(moved.scales.int(), plain.scales.int() + power)


@pytest.mark.parametrize("format", [*mxref.FORMATS, "e4m3:1x128:float32", "e4m3:row:float32"])
@tried
@given(data=st.data())
def test_rows_are_independent(format, data):
    x, *tensor_scale = data.draw(cases("quantize", format, k_multiple=1))
    rows = data.draw(st.lists(st.integers(0, len(x) - 1), min_size=1, max_size=5))
    whole, some = quantize(format, x, *tensor_scale), quantize(format, x[rows], *tensor_scale)
    assert_identical(some.data, whole.data[rows])
    assert_identical(some.scales, whole.scales[rows])
    assert_identical(mxgpu.dequantize(some), mxgpu.dequantize(whole)[rows])


@pytest.mark.parametrize("format", [*mxref.FORMATS, "e4m3:128x128:float32"])
@tried
@given(data=st.data(), view=views)
def test_a_view_equals_its_copy(format, data, view):
    x, *tensor_scale = data.draw(cases("quantize", format))
    copied, viewed = quantize(format, x, *tensor_scale), quantize(format, view(x), *tensor_scale)
    assert_identical(viewed.data, copied.data)
    assert_identical(viewed.scales, copied.scales)
    values = dequantize(format, view(copied.data), view(copied.scales), *tensor_scale)
    assert_identical(values, mxgpu.dequantize(copied))
