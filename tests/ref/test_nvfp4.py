from fractions import Fraction

import numpy as np
import pytest
import torch

import mxref
from tests.ref import oracle
from tests.ref.inputs import DTYPES, assert_same_values, cast, ties


def blocks(magnitude):
    """Ordinary, tiny, zero and non-finite blocks, and quotients near every tie."""
    rng = np.random.default_rng(0)
    spread = rng.uniform(-1, 1, (12, 16)) * 2.0 ** -np.arange(0, 24, 2)[:, None]
    near = ties("e2m1", np.float32)
    near = np.insert(np.resize(near[np.abs(near) <= 6], (7, 15)), 0, 6, axis=1) / 6
    x = np.concatenate([spread, near, np.zeros((3, 16))])
    x[:, 5], x[-1, 0], x[-2, 0] = -0.0, np.nan, -np.inf
    return cast(x * magnitude, np.float32)


@pytest.mark.parametrize("order", mxref.NVFP4_ORDERS)
@pytest.mark.parametrize("magnitude", [0.0, 1e-44, 1e-40, 1e-36, 0.37, 2688, 3.4e38])
@pytest.mark.parametrize("given", [None, 1e-45, 0.003, 3e38])
@pytest.mark.filterwarnings("ignore:invalid value encountered in multiply")
def test_every_step_matches_the_oracle(order, magnitude, given):
    x = blocks(magnitude)
    factor = oracle.nvfp4_factor(x.ravel().tolist(), order) if given is None else float(np.float32(given))
    field = "tensor_divisor" if order == "compressed_tensors" else "tensor_scale"
    mx = mxref.quantize(x, "nvfp4", nvfp4_order=order, **{field: given})
    expected = [oracle.quantize_nvfp4_block(block, factor, order) for block in x.tolist()]
    assert getattr(mx, field) == factor
    np.testing.assert_array_equal(mx.scales[:, 0], [byte for byte, _ in expected])
    np.testing.assert_array_equal(mx.codes, [codes for _, codes in expected])


def every_code_and_scale(**keywords):
    return mxref.MXArray(np.tile(np.arange(16), (256, 1)), np.arange(256)[:, None], "nvfp4", **keywords)


# With the third and fourth, 3·g is a float32 tie of bfloat16 or float16, but only after rounding.
@pytest.mark.parametrize("g", [1, 1e-42, (1 + 3 / 256) / 3, (1 + 3 / 2048) / 3, 1e37])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_with_every_scale(dtype, g):
    g = float(np.float32(g))
    expected = [
        [oracle.product(oracle.decode(code, "e2m1") * oracle.decode(byte, "e4m3"), g, dtype) for code in range(16)]
        for byte in range(256)
    ]
    assert_same_values(mxref.dequantize(every_code_and_scale(tensor_scale=g), DTYPES[dtype]), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_divisor_divides(dtype):
    divisor = np.float32(1234.567)
    plain = mxref.dequantize(every_code_and_scale())[1:127, 1:8]
    expected = [
        [oracle.round_fraction(Fraction(x) / Fraction(float(divisor)), dtype) for x in row] for row in plain.tolist()
    ]
    assert_same_values(
        mxref.dequantize(every_code_and_scale(tensor_divisor=divisor), DTYPES[dtype])[1:127, 1:8], expected
    )


def test_known_values():
    assert mxref.dequantize(mxref.MXArray([7], [0x7E], "nvfp4", tensor_scale=2**-10)).tolist() == [2.625]
    zeros = [mxref.quantize(np.zeros(16), "nvfp4", nvfp4_order=order) for order in mxref.NVFP4_ORDERS]
    assert [(mx.scales[0], mx.tensor_scale) for mx in zeros] == [(0x38, 1), (0x08, 1), (0x20, 1)]


def test_each_group_has_its_own_tensor_scale():
    x, factors = np.random.default_rng(1).standard_normal((3, 2, 40), np.float32), np.float32([0.01, 0.3, 0.002])
    stacked = mxref.quantize(x, "nvfp4", tensor_scale=factors)
    apart = [mxref.dequantize(mxref.quantize(one, "nvfp4", tensor_scale=g)) for one, g in zip(x, factors, strict=True)]
    assert_same_values(mxref.dequantize(stacked), apart)


def test_the_torchao_order_is_torchaos():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    x = np.concatenate([blocks(0.37)[:-2], np.random.default_rng(2).standard_normal((4096, 16), np.float32) / 16])
    mx = mxref.quantize(x, "nvfp4", nvfp4_order="torchao")
    scales, data = nvfp4_quantize(torch.from_numpy(x), per_tensor_scale=torch.tensor(mx.tensor_scale))
    np.testing.assert_array_equal(mx.scales, scales.view(torch.uint8).numpy())
    np.testing.assert_array_equal(mxref.pack(mx.codes, "e2m1"), data.view(torch.uint8).numpy())
