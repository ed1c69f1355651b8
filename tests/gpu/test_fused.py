"""The fused quantizers, and the GEMMs' bias."""

import numpy as np
import pytest
import torch

import mxgpu
import mxref
from tests.gpu.bridge import NUMPY, assert_quantized, assert_same_bits, to_numpy
from tests.gpu.products import operand
from tests.gpu.test_casts import noise

CASES = [
    ("mxfp4", torch.bfloat16, (5, 4096)), ("mxfp4", torch.float32, (2, 3, 77)), ("mxfp8", torch.float16, (5, 2880)),
    ("nvfp4", torch.bfloat16, (19, 80)), ("e4m3:1x128:float32", torch.bfloat16, (2, 32896)),
    ("e4m3:128x128:e8m0", torch.bfloat16, (130, 272)), ("e4m3:row:float32", torch.bfloat16, (3, 5120)),
    ("e4m3:tensor:float32", torch.float16, (2, 3, 400)), ("e2m1:16x16:e4m3:tensor_scale", torch.bfloat16, (17, 528)),
    ("mxfp4", torch.bfloat16, (2, 12288)), ("e4m3:1x128:float32", torch.bfloat16, (3, 8320)),
    ("nvfp4", torch.float16, (2, 2, 8192)), ("e4m3:row:float32", torch.bfloat16, (2, 16384)),
    ("nvfp4", torch.bfloat16, (3, 7168)), ("mxfp4", torch.float32, (2, 5120)), ("mxfp4", torch.float16, (3, 2563)),
    ("e4m3:row:e8m0", torch.float32, (2, 3001)), ("e4m3:1x128:float32", torch.float32, (2, 32768)),
]  # fmt: skip
every_case = pytest.mark.parametrize(("format", "dtype", "shape"), CASES, ids=str)


def rounded(values, dtype):
    return mxref.round_to(values, NUMPY[dtype])


def wide(tensor):
    return to_numpy(tensor).astype(np.float64)


@every_case
def test_silu_of_gates_for_which_it_is_exact(format, dtype, shape, device):
    both = noise((*shape[:-1], 2 * shape[-1]), device, dtype)
    gate, up = both.chunk(2, dim=-1)
    gate.copy_(32 + gate.abs().round())
    expected = mxref.quantize(rounded(wide(gate) * wide(up), dtype), format)
    assert_quantized(mxgpu.silu_mul_quantize(gate, up, format), expected)


def check_norm(format, dtype, shape, adds, device, **options):
    """With an eps of 15, rows of ±1 and of ±7 have roots of 4 and 8."""
    rng = np.random.default_rng(0)
    sizes = np.resize([1, 7], (*shape[:-1], 1))
    sums = sizes * rng.choice([-1, 1], shape)
    x, weight = torch.tensor(sums, dtype=dtype, device=device), noise(shape[-1:], device)
    if adds:
        residual = torch.tensor(rng.integers(-9, 9, shape), dtype=dtype, device=device)
        actual = mxgpu.add_rms_norm_quantize(x - residual, residual, weight, 15, format, **options)
        assert torch.equal(residual, x)
    else:
        actual = mxgpu.rms_norm_quantize(x, weight, 15, format, **options)
    normed = rounded(sums / np.sqrt(sizes**2 + 15) * wide(weight), dtype)
    expected = mxref.quantize(normed, format)
    assert_quantized(actual.to_layout(), expected)
    if "scale_layout" in options:
        assert_same_bits(actual.scales, mxref.swizzle(expected.scales, options["scale_layout"]))


@every_case
@pytest.mark.parametrize("adds", [False, True])
def test_norm_of_rows_for_which_it_is_exact(format, dtype, shape, adds, device):
    check_norm(format, dtype, shape, adds, device)


@pytest.mark.parametrize("length", [513, 1026, 1540, 2568, 3584, 6160])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "e4m3:1x128:float32", "e4m3:row:float32"])
@pytest.mark.thorough(sample=13)
def test_norm_at_every_width_of_access(format, dtype, adds, length, device):
    """The compiler arranges the threads anew for each alignment, and each length has its own number of pieces."""
    check_norm(format, dtype, (5, length), adds, device)


@pytest.mark.parametrize(("format", "layout"), [("nvfp4", "blackwell_scale"), ("mxfp4", "hopper_scale_w8")])
def test_a_norm_in_pieces_pads_its_swizzled_scales(format, layout, device):
    check_norm(format, torch.bfloat16, (5, 1312), True, device, scale_layout=layout)


def test_a_norm_of_transposed_rows_with_swizzled_scales(device):
    x, weight = noise((96, 40), device).sign().T, noise((192,), device, torch.float32)[::2]
    residual = x.clone()
    actual = mxgpu.add_rms_norm_quantize(x, residual, weight, 0, "mxfp4", scale_layout="blackwell_scale")
    assert torch.equal(residual, 2 * x)
    assert_quantized(actual.to_layout(), mxref.quantize(rounded(wide(x) * wide(weight), x.dtype), "mxfp4"))


@pytest.mark.parametrize(
    ("a", "b", "sums"),
    [("bf16", "nvfp4", "float32"), ("bf16", "bf16", "float32"), ("e4m3:row:float32", "mxfp4", "fp8")],
)
def test_the_bias_is_added_to_the_scaled_float32_sums(a, b, sums, device):
    left, bias = operand(a, (21, 160), device), noise((70, 3), device, torch.float32).T
    dense, stack = (mxgpu.prepare(operand(b, (*lead, 70, 160), device), accumulate=sums) for lead in ((), (3,)))
    for config in mxgpu.gemm_configs(left, dense, accumulate=sums)[::8] + [mxgpu.GemmConfig(split=2)] * (sums != "fp8"):
        how = {"accumulate": sums, "config": config}
        plain = mxgpu.gemm(left, dense, torch.float32, **how)
        assert_same_bits(mxgpu.gemm(left, dense, torch.float32, bias=bias[1], **how), to_numpy(plain + bias[1]))
    offsets = torch.tensor([0, 4, 4, 21], device=device)
    plain = mxgpu.grouped_gemm(left, stack, offsets, torch.float32, accumulate=sums)
    actual = mxgpu.grouped_gemm(left, stack, offsets, accumulate=sums, bias=bias)
    assert_same_bits(actual, to_numpy((plain + bias[[0] * 4 + [2] * 17]).bfloat16()))


def test_a_product_without_terms_is_its_bias(device):
    a, b, bias = noise((3, 0), device), noise((3, 5, 0), device), noise((3, 5), device, torch.float32)
    assert torch.equal(mxgpu.gemm(a, b[0], torch.float32, bias=bias[1]), bias[[1, 1, 1]])
    offsets = torch.tensor([0, 1, 1, 3], device=device)
    assert torch.equal(mxgpu.grouped_gemm(a, b, offsets, torch.float32, bias=bias), bias[[0, 2, 2]])


BAD = {
    r"up: expected shape \(2, 32\)": lambda x: mxgpu.silu_mul_quantize(x, x[:1], "mxfp4"),
    "up: expected torch.bfloat16": lambda x: mxgpu.silu_mul_quantize(x, x.float(), "mxfp4"),
    r"weight: expected shape \(32,\)": lambda x: mxgpu.rms_norm_quantize(x, x, 1e-6, "mxfp4"),
    "eps: expected a finite number": lambda x: mxgpu.rms_norm_quantize(x, x[0], -1, "mxfp4"),
    "residual: expected memory": lambda x: mxgpu.add_rms_norm_quantize(x, x[0].expand(2, -1), x[0], 0, "mxfp4"),
    "bias: expected torch.float32": lambda x: mxgpu.gemm(x, x, bias=x[:, 0]),
    r"bias: expected shape \(2,\)": lambda x: mxgpu.gemm(x, x, bias=x[0].float()),
    "bias: expected None, because a product of": lambda x: mxgpu.gemm(x.char(), x.char(), bias=x[:, 0].float()),
    "bias: expected None, because a is a list": lambda x: mxgpu.grouped_gemm([x], [x], bias=x[:, 0].float()),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message, device):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](noise((2, 32), device))
