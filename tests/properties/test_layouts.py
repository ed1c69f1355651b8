"""What `mxgpu.swizzle` and `mxgpu.unswizzle` promise."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxgpu
import mxref
from conformance import assert_conforms
from tests.properties.support import assert_identical, cases, tried, views

pytestmark = pytest.mark.parametrize("layout", mxref.LAYOUTS)


@tried
@given(data=st.data())
def test_swizzle_equals_the_reference(layout, data):
    inputs = data.draw(cases("swizzle", layout, batched=True))
    assert_conforms("swizzle", layout, inputs=inputs, result=mxgpu.swizzle(*inputs, layout))


@tried
@given(data=st.data())
def test_bytes_survive_a_round_trip(layout, data):
    (plain,) = data.draw(cases("swizzle", layout, batched=True))
    assert_identical(mxgpu.unswizzle(mxgpu.swizzle(plain, layout), layout, plain.shape), plain)


@tried
@given(data=st.data(), view=views)
def test_a_view_equals_its_copy(layout, data, view):
    (plain,) = data.draw(cases("swizzle", layout))
    assert_identical(mxgpu.swizzle(view(plain), layout), mxgpu.swizzle(plain, layout))
