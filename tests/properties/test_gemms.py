"""What `mxgpu.gemm` and `mxgpu.grouped_gemm` promise."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxgpu
from conformance import assert_conforms
from tests.properties.support import ON_HOPPER, assert_identical, cases, tried, views

FORMATS = [("bf16", "mxfp4"), ("bf16", "nvfp4"), ("mxfp8_e4m3", "mxfp8_e4m3")]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("formats", FORMATS, ids=" x ".join)]
every_gemm = pytest.mark.parametrize("op", ["gemm", "grouped_gemm"])


def operands(formats, a, a_scales, b, b_scales, *rest):
    """a, b and any offsets, as `mxgpu` takes them."""
    offsets, tensor_scale = (rest[:-1], rest[-1]) if formats[1] == "nvfp4" else (rest, None)
    left = a if a_scales is None else mxgpu.MXTensor(a, a_scales, formats[0])
    return left, mxgpu.MXTensor(b, b_scales, formats[1], tensor_scale=tensor_scale), *offsets


def multiply(op, formats, inputs):
    return getattr(mxgpu, op)(*operands(formats, *inputs), out_dtype=torch.float32)


@every_gemm
@tried
@given(data=st.data(), prepared=st.booleans())
def test_a_product_equals_the_reference(op, formats, data, prepared):
    """On Hopper in every bit of the model that it names, and elsewhere within that model's bound."""
    inputs = data.draw(cases(op, *formats))
    a, b, *offsets = operands(formats, *inputs)
    b = mxgpu.prepare(b) if prepared else b
    result, model = getattr(mxgpu, op)(a, b, *offsets, out_dtype=torch.float32), mxgpu.gemm_accumulator(a, b)
    assert_conforms(op, *formats, inputs=inputs, result=result, accumulator=model, bit_exact=ON_HOPPER)


@tried
@given(data=st.data())
def test_rows_are_independent(formats, data):
    a, *others = data.draw(cases("gemm", *formats))
    row = data.draw(st.integers(0, len(a) - 1))
    # These bytes are NaN in either format.
    spoiled = torch.full_like(a.view(torch.uint8), 0xFF).view(a.dtype)
    spoiled[row] = a[row]
    among_nans, among_others = (multiply("gemm", formats, (left, *others)) for left in (spoiled, a))
    assert_identical(among_nans[row], among_others[row])


@tried
@given(data=st.data())
def test_groups_are_independent(formats, data):
    a, a_scales, b, b_scales, offsets, *rest = inputs = data.draw(cases("grouped_gemm", *formats))
    group = data.draw(st.sampled_from(offsets.diff().nonzero().flatten().tolist()))
    nan_scales = torch.full_like(b_scales, 0xFF)
    nan_scales[group] = b_scales[group]
    rows = slice(*offsets[group : group + 2].tolist())
    among_nans = multiply("grouped_gemm", formats, (a, a_scales, b, nan_scales, offsets, *rest))
    assert_identical(among_nans[rows], multiply("grouped_gemm", formats, inputs)[rows])


@every_gemm
@tried
@given(data=st.data(), view=views)
def test_a_view_equals_its_copy(op, formats, data, view):
    inputs = data.draw(cases(op, *formats))
    viewed = [tensor if tensor is None or tensor.ndim < 2 else view(tensor) for tensor in inputs]
    assert_identical(multiply(op, formats, viewed), multiply(op, formats, inputs))
