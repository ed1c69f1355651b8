"""What the fused quantizers promise."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mxgpu
from conformance import assert_conforms
from tests.properties.support import cases, tried

ROUNDS = {
    "silu_mul_quantize": "result",
    "rms_norm_quantize": "normalized, result",
    "add_rms_norm_quantize": "sum, normalized, result",
}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp4", "e4m3:row:float32"])
@pytest.mark.parametrize("op", ROUNDS)
@tried
@given(data=st.data())
def test_every_code_is_one_that_the_intervals_allow(op, format, data):
    inputs = data.draw(cases(op, format))
    given_away = [each if isinstance(each, float) else each.clone() for each in inputs]
    mx = getattr(mxgpu, op)(*given_away, format)
    residual = given_away[1:2] if op == "add_rms_norm_quantize" else []
    assert_conforms(op, format, inputs=inputs, result=(mx.data, mx.scales, *residual), rounds=ROUNDS[op], exact=True)


def test_the_sign_of_an_exact_zero_is_no_finding(device):
    gate, up = torch.full((1, 32), 64.0, device=device), torch.tensor([[-0.0, 0.0, -1.0, 3.0] * 8], device=device)
    mx = mxgpu.silu_mul_quantize(gate, up, "mxfp4")
    assert_conforms("silu_mul_quantize", "mxfp4", inputs=(gate, up), result=(mx.data, mx.scales), exact=True)


def test_a_scale_on_a_tie_of_float32_is_no_finding(device):
    """3 / (6 × 0.01) is 50 in float32, halfway between two e4m3, and a little more in float64."""
    gate, up = torch.full((1, 16), 64.0, device=device), torch.full((1, 16), 3 / 64, device=device)
    gate[0, 1] = 0.3
    mx = mxgpu.silu_mul_quantize(gate, up, "nvfp4", tensor_scale=0.01)
    assert_conforms("silu_mul_quantize", "nvfp4", inputs=(gate, up, 0.01), result=(mx.data, mx.scales), exact=True)
