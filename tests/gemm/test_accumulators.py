from fractions import Fraction

import numpy as np
import pytest
import torch
from mmasim.nv_ptx import sim

import mxref
from tests.gemm.operands import (
    BF16,
    E4M3,
    E5M2,
    assert_same,
    fraction_product,
    random_mx,
    round_fraction,
    spread,
    to_torch,
)

INSTRUCTIONS = [
    ("hopper_16bit", BF16, sim.WGMMA, "Hopper", "m64n8k16.f32.bf16.bf16"),
    ("hopper_16bit", np.float16, sim.MMA, "Hopper", "m16n8k16.f32.f16.f16.f32"),
    ("hopper_fp16", np.float16, sim.WGMMA, "Hopper", "m64n8k16.f16.f16.f16"),
    ("hopper_tf32,operands=tf32", np.float32, sim.WGMMA, "Hopper", "m64n8k8.f32.tf32.tf32"),
    ("hopper_fp8", E4M3, sim.WGMMA, "Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("hopper_fp8", E5M2, sim.WGMMA, "Hopper", "m64n8k32.f32.e5m2.e5m2"),
    ("ampere_16bit", BF16, sim.MMA, "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("ampere_fp16", np.float16, sim.MMA, "Ampere", "m16n8k16.f16.f16.f16.f16"),
    ("ampere_tf32,operands=tf32", np.float32, sim.MMA, "Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    ("ada_16bit", np.float16, sim.MMA, "Ada Lovelace", "m16n8k16.f32.f16.f16.f32"),
    ("ada_fp8", E4M3, sim.MMA, "Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"),
    ("blackwell_16bit", BF16, sim.MMA, "Blackwell", "m16n8k16.f32.bf16.bf16.f32"),
    ("blackwell_fp8", E4M3, sim.MMA, "RTX Blackwell", "m16n8k32.f32.e4m3.e4m3.f32"),
]
# Exponents of a and b: ordinary data, the whole range, subnormal operands, subnormal sums, overflow.
WIDE = [
    ((-3, 3), (-3, 3)),
    ((-133, 60), (-133, 60)),
    ((-135, -120), (100, 120)),
    ((-80, -68), (-80, -68)),
    ((60, 64),) * 2,
]
RANGES = {
    BF16: WIDE,
    np.float32: WIDE,
    np.float16: [((-3, 3), (-3, 3)), ((-25, -12), (0, 15)), ((-16, -9), (-16, -9)), ((4, 8), (4, 8))],
    E4M3: [((-10, 8), (-10, 8)), ((-10, -6), (-3, 3))],
    E5M2: [((-17, 15), (-17, 15)), ((-17, -13), (-3, 3))],
}


@pytest.mark.parametrize(("model", "dtype", "family", "architecture", "name"), INSTRUCTIONS)
def test_models_equal_mmasim(model, dtype, family, architecture, name):
    instruction, rng = family(architecture, name), np.random.default_rng(0)
    for a_range, b_range in RANGES[dtype]:
        a, b = spread(rng, (24, 96), dtype, *a_range), spread(rng, (20, 96), dtype, *b_range)
        if dtype != E4M3:
            a[0, 70], a[1, 3], b[0, 40], b[1, 5] = np.inf, -np.inf, np.inf, np.nan
        expected = instruction(to_torch(a), to_torch(b).T, torch.zeros(24, 20, dtype=instruction.d_type))
        assert_same(mxref.gemm(a, b, accumulator=model), expected.float())


def test_block_scaled_operands_equal_mmasim():
    rng = np.random.default_rng(0)
    a, b = (random_mx(rng, "mxfp8_e4m3", (16, 128), (115, 140)) for _ in "ab")
    a.codes[:8] &= 0x87
    name = "m16n8k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.f32.ue8m0"
    instruction, sums = sim.MMABlockScale("RTX Blackwell", name), torch.zeros(16, 16)
    for block in range(4):
        x, y = (torch.from_numpy(m.codes[:, 32 * block :][:, :32].copy()).view(torch.float8_e4m3fn) for m in (a, b))
        s, t = (torch.from_numpy(m.scales[:, [block]].copy()).view(torch.float8_e8m0fnu) for m in (a, b))
        sums = instruction(x, y.T, sums, s, t.T)
    assert_same(mxref.gemm(a, b, accumulator="blackwell_fp8"), sums)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_b200_fp8_is_two_fp16_instructions_from_zero_and_a_float32_addition(dtype):
    rng, instruction = np.random.default_rng(0), sim.MMA("Blackwell", "m16n8k16.f32.f16.f16.f32")
    a, b = (spread(rng, (rows, 80), dtype, *RANGES[dtype][0][0]) for rows in (24, 20))
    x, y = (torch.nn.functional.pad(to_torch(side).half(), (0, 16)) for side in (a, b))
    total = torch.zeros(24, 20)
    for start in range(0, 96, 32):
        part = torch.zeros(24, 20)
        for lanes in ((0, 1), (2, 3)):
            step = [k for k in range(start, start + 32) if k % 4 in lanes]
            part = instruction(x[:, step], y[:, step].T, part)
        total += part
    assert_same(mxref.gemm(a, b, accumulator="b200_fp8"), total)
    assert (mxref.gemm(a, b, accumulator="b200_fp8,lanes=in_order") != total.numpy()).any()


def test_float32_is_a_chain_of_fused_multiply_adds():
    rng = np.random.default_rng(0)
    a, b = spread(rng, (6, 20), np.float32, -20, 20), spread(rng, (6, 20), np.float32, -20, 20)
    # 1 + 2^-23 + (2^-24 - 2^-64) rounds up if it is first rounded to float64.
    a[0], b[0] = 0, 0
    a[0, :2], b[0, :2] = [1 + 2.0**-23, 1 + 2.0**-20], [1, 2.0**-24 - 2.0**-44]
    sums = np.full((6, 6), Fraction(0))
    for k in range(20):
        sums += fraction_product(a[:, [k]], b[:, [k]])
        sums = np.vectorize(lambda x: Fraction(round_fraction(x, np.float32)))(sums)
    assert sums[0, 0] == 1 + 2.0**-23
    assert_same(mxref.gemm(a, b, accumulator="float32"), sums)


def test_slices_start_from_zero_and_add_left_to_right():
    rng = np.random.default_rng(0)
    a, b = (spread(rng, (8, 300), E4M3, -6, 6) for _ in "ab")
    part = [mxref.gemm(a[:, k : k + 64], b[:, k : k + 64], accumulator="hopper_fp8") for k in range(0, 300, 64)]
    assert_same(mxref.gemm(a, b, accumulator="hopper_fp8,promote=64"), sum(part))
    assert_same(mxref.gemm(a, b, accumulator="hopper_fp8,split=64"), sum(part))
    assert_same(mxref.gemm(a, b, accumulator="hopper_fp8,promote=64,split=192"), sum(part[:3]) + sum(part[3:]))


@pytest.mark.parametrize("scales", [(0, 8), (120, 135), (250, 255)])
def test_operands_modifier_is_dequantizing_first(scales):
    rng = np.random.default_rng(0)
    b = random_mx(rng, "mxfp8_e4m3", (9, 64), scales)
    a = spread(rng, (7, 64), BF16, 110 - scales[0] * 9 // 10, 115 - scales[0] * 9 // 10)
    expected = mxref.gemm(a, mxref.dequantize(b, BF16), accumulator="hopper_16bit")
    assert_same(mxref.gemm(a, b, accumulator="hopper_16bit,operands=bf16"), expected)


def test_tensor_scales_come_last():
    rng = np.random.default_rng(0)
    a, b = (random_mx(rng, "nvfp4", (8, 64), tensor_scale=scale) for scale in (0.3, 0.007))
    bare = [mxref.MXArray(x.codes, x.scales, "nvfp4") for x in (a, b)]
    expected = mxref.gemm(*bare, accumulator="hopper_16bit") * (np.float32(0.3) * np.float32(0.007))
    assert_same(mxref.gemm(a, b, BF16, "hopper_16bit"), expected.astype(BF16))


def test_tiles_of_a_wide_product_agree_with_narrow_ones():
    rng = np.random.default_rng(0)
    a, b = spread(rng, (20, 40), BF16, -9, 9), spread(rng, (1100, 40), BF16, -9, 9)
    whole = mxref.gemm(a, b, accumulator="hopper_16bit")
    assert_same(whole[5:, 1020:1030], mxref.gemm(a[5:], b[1020:1030], accumulator="hopper_16bit"))


@pytest.mark.parametrize(
    "text",
    [
        "exact",
        "hopper_fp8,promote=128",
        "hopper_16bit,terms=4,operands=bf16,split=64",
        "hopper_fp8,promote=128,scales=fma,scale_order=a_first",
        "b200_fp8,promote=none,lanes=in_order",
    ],
)
def test_text_round_trips(text):
    assert str(mxref.get_accumulator(text.upper().replace(",", ", "))) == text


@pytest.mark.parametrize(
    "text",
    ["volta", "float32,split", "float32,split=0", "float32,split=x", "float32,colour=1", "float32,terms=4",
     "exact,operands=e4m3", "hopper_fp16,sum_bits=20", "float32,split=1,split=2", "exact,scales=first", None],
)  # fmt: skip
def test_bad_accumulators_are_refused(text):
    with pytest.raises(ValueError, match=r"^accumulator: "):
        mxref.get_accumulator(text)
