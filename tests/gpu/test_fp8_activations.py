"""`e4m3:row:float32`: its products on the FP8 tensor core and off it."""

import numpy as np
import pytest
import torch

import mxgpu
import mxref
from mxgpu._folding import fold
from tests.gpu.bridge import to_kernels, to_reference
from tests.gpu.products import check_gemm, check_grouped, needs_hopper, operand

ROW = "e4m3:row:float32"


def weights_with_scales(bytes_of_a_row, device="cpu"):
    codes = np.tile(np.arange(16, dtype=np.uint8), (3, 2 * len(bytes_of_a_row)))
    codes[:, -32:] &= 8
    scales = np.array([[127] * len(bytes_of_a_row), bytes_of_a_row, [90] * len(bytes_of_a_row)], np.uint8)
    return to_kernels(mxref.MXArray(codes, scales, "mxfp4"), device)


@pytest.mark.parametrize(
    ("scales", "folds"),
    [([130, 119, 0], True), ([130, 119, 254], True), ([130, 118, 125], False), ([130, 130, 255], False),
     ([190, 190, 0], True), ([191, 191, 0], False), ([53, 53, 0], True), ([52, 52, 0], False)],
)  # fmt: skip
def test_a_weight_folds_only_if_it_loses_nothing(scales, folds, device):
    """The last block is all zeros, so its scale matters only if it is NaN."""
    weight = weights_with_scales(scales, device)
    folding = fold(weight.data, weight.scales)
    assert (folding is not None) == folds
    if folds:
        shifts = mxgpu.unswizzle(folding.shifts, "hopper_scale_w4", weight.scales.shape)
        shifted = mxgpu.dequantize(mxgpu.MXTensor(weight.data, shifts + (127 - 5), "mxfp4"))
        assert ((shifted == 0) | (shifted.abs() >= 2.0**-6)).all()
        narrowed = shifted.to(torch.float8_e4m3fn).float()
        assert torch.equal(narrowed * folding.row_scales[:, None], mxgpu.dequantize(weight))


def test_a_weight_that_does_not_fold_takes_the_exact_path(device):
    a, b = operand(ROW, (5, 96), device), mxgpu.prepare(weights_with_scales([130, 118, 0], device), accumulate="fp8")
    assert "operands=bf16" in mxgpu.gemm_accumulator(a, b, accumulate="fp8")
    check_gemm(a, b, torch.float32, accumulate="fp8")


@pytest.mark.parametrize("b", ["mxfp4", "nvfp4", "e4m3"])
def test_row_scales_multiply_the_sums_in_every_kernel(b, device):
    a, dense, stack = operand(ROW, (21, 160), device), operand(b, (70, 160), device), operand(b, (3, 70, 160), device)
    for config in [*mxgpu.gemm_configs(a, dense)[::8], mxgpu.GemmConfig(split=2)]:
        check_gemm(a, dense, torch.float32, config=config)
    check_grouped(a, mxgpu.prepare(stack), [4, 0, 17], torch.float32)


@needs_hopper
@pytest.mark.parametrize("share", range(6))
def test_every_configuration_on_the_fp8_tensor_core_equals_its_model(share, device):
    for k in (1280, 350):
        a, weight = operand(ROW, (264, k), device), operand("mxfp4", (200, k), device)
        b = mxgpu.prepare(weight, accumulate="fp8")
        for config in mxgpu.gemm_configs(a, b, accumulate="fp8")[share :: 6 if k == 1280 else 18]:
            assert config.kernel == "hopper_fp8"
            check_gemm(a, b, torch.float32, accumulate="fp8", config=config)
    a, b = operand(ROW, (136, 256), device), mxgpu.prepare(operand("mxfp4", (4, 136, 256), device), accumulate="fp8")
    for config in mxgpu.gemm_configs(a, b, accumulate="fp8")[share::12]:
        check_grouped(a, b, [5, 0, 130, 1], accumulate="fp8", config=config)


@needs_hopper
def test_every_code_with_every_shift_and_every_activation(device):
    """Subnormal activations and weights of 0.5 decide the alignment of some sums."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (64, 384), np.uint8) & np.repeat([15, 9], 32)[:, None].astype(np.uint8)
    scales = (rng.integers(64, 180, (64, 1)) + rng.permuted(np.tile(np.arange(12), (64, 1)), axis=1)).astype(np.uint8)
    b = mxgpu.prepare(to_kernels(mxref.MXArray(codes, scales, "mxfp4"), device), accumulate="fp8")
    codes = rng.integers(0, 256, (48, 384), np.uint8) & np.repeat([0xFE, 0xF7, 0x8F, 0x87], 12)[:, None].astype(
        np.uint8
    )
    codes[0, 7] = 0x7F
    a = to_kernels(mxref.MXArray(codes, rng.uniform(0.1, 9, (48, 1)).astype(np.float32), ROW), device)
    assert mxgpu.gemm_accumulator(a, b, accumulate="fp8").startswith("hopper_fp8")
    check_gemm(a, b, torch.float32, accumulate="fp8")


@needs_hopper
def test_a_folded_weight_is_still_an_mxfp4_weight(device):
    weight = operand("mxfp4", (70, 160), device)
    b = mxgpu.prepare(weight, accumulate="fp8").to("cpu").to(device).contiguous()
    np.testing.assert_array_equal(mxref.dequantize(to_reference(b)), mxref.dequantize(to_reference(weight)))
    a = operand(ROW, (5, 160), device)
    assert mxgpu.gemm_configs(a, b, accumulate="fp8")[0].kernel == "hopper_fp8"
    check_gemm(a, b)
    check_gemm(operand("bf16", (5, 160), device), b)


BAD = {
    "b: e4m3:row:float32 is taken only as a": lambda a, b: mxgpu.gemm(a, a),
    r"a\[0\]: .* not in a list": lambda a, b: mxgpu.grouped_gemm([a], [b]),
    "accumulate: 'fp8' needs": lambda a, b: mxgpu.gemm(mxgpu.dequantize(a, torch.bfloat16), b, accumulate="fp8"),
    "scales: expected torch.float32": lambda a, b: mxgpu.MXTensor(a.data, a.scales.half(), ROW),
    "scale_layout: expected None": lambda a, b: mxgpu.quantize(mxgpu.dequantize(a), ROW, scale_layout="cdna4_scale"),
    "scale_rule: expected 'floor'": lambda a, b: mxgpu.quantize(mxgpu.dequantize(a), ROW, scale_rule="ceil"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_argument(message, device):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](operand(ROW, (2, 64), device), operand("mxfp4", (3, 64), device))
