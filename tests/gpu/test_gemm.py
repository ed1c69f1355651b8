import itertools

import numpy as np
import pytest
import torch

import mxgpu
import mxref
from mxgpu._gemm import hopper
from mxgpu._launch import Target, recording
from tests.gpu.bridge import FLOATS, assert_same_bits, to_kernels
from tests.gpu.products import ON_HOPPER, assert_product, check_gemm, needs_hopper, operand

MX = [name for name in mxref.FORMATS if name != "nvfp4"]
PAIRS = [
    *itertools.product(MX, MX),
    ("nvfp4", "nvfp4"),
    ("nvfp4", "bf16"),
    *itertools.product(["bf16", "fp16"], mxref.FORMATS),
    *itertools.product(["bf16", "fp16", "e4m3", "e5m2"], repeat=2),
    *itertools.product(["int8", "uint8"], repeat=2),
]


def wide(kind):
    return torch.int32 if kind in ("int8", "uint8") else torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_every_pair_of_formats(a, b, device):
    check_gemm(operand(a, (37, 352), device), operand(b, (72, 352), device, 1), wide(a))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_output_dtype(dtype, device):
    check_gemm(operand("bf16", (5, 64), device), operand("nvfp4", (9, 64), device), dtype)


def test_the_default_output_dtype(device):
    assert mxgpu.gemm(operand("fp16", (1, 16), device), operand("fp16", (1, 16), device)).dtype == torch.bfloat16
    assert mxgpu.gemm(operand("int8", (1, 16), device), operand("int8", (1, 16), device)).dtype == torch.int32


CONFIGURED = [
    ("bf16", "mxfp4", "float32"),
    ("mxfp8_e4m3", "mxfp8_e4m3", "float32"),
    ("nvfp4", "nvfp4", "float32"),
    ("fp16", "mxfp4", "float32"),
    ("bf16", "bf16", "float32"),
    ("fp16", "fp16", "float32"),
    ("fp16", "fp16", "float16"),
    ("e4m3", "e5m2", "float32"),
    ("e4m3", "e5m2", "fp8"),
    ("uint8", "int8", "float32"),
]


@pytest.mark.slow
@pytest.mark.parametrize("share", range(3))
@pytest.mark.parametrize(("a", "b", "accumulate"), CONFIGURED)
@pytest.mark.thorough(sample=2)
def test_every_configuration_equals_its_model(a, b, accumulate, share, device):
    m, n, k = (264, 520, 1312) if ON_HOPPER else (20, 72, 288)
    left, right = operand(a, (m, k), device), operand(b, (n, k), device, 1)
    configs = mxgpu.gemm_configs(left, right, accumulate=accumulate)[share::3]
    assert configs
    for config in configs:
        check_gemm(left, right, wide(a), accumulate=accumulate, config=config)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 32), (3, 0, 32), (3, 5, 0), (1, 1, 1), (1, 1, 33), (17, 65, 95)])
@pytest.mark.parametrize(("a", "b"), [("bf16", "mxfp4"), ("nvfp4", "nvfp4"), ("uint8", "uint8")])
def test_empty_and_ragged_sizes(a, b, m, n, k, device):
    check_gemm(operand(a, (m, k), device), operand(b, (n, k), device, 1), wide(a))


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("b", ["mxfp4", "bf16"])
def test_every_configuration_on_ragged_sizes(b, share, device):
    left, right = operand("bf16", (19, 158), device), operand(b, (67, 158), device, 1)
    for config in mxgpu.gemm_configs(left, right)[share::4]:
        check_gemm(left, right, config=config)


@pytest.mark.parametrize("flipped", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize(("a", "b"), [("bf16", "mxfp4"), ("e4m3", "e4m3")])
def test_either_major_order(a, b, flipped, device):
    matrices = operand(a, (48, 96), device), operand(b, (80, 96), device, 1), torch.empty(48, 80, device=device)
    left, right, out = (each.mT.contiguous().mT if flip else each for each, flip in zip(matrices, flipped, strict=True))
    check_gemm(left, right, out=out, accumulate="fp8" if a == "e4m3" else "float32")


def test_a_weight_quantized_along_its_first_axis(device):
    weight = mxgpu.quantize(operand("bf16", (64, 24), device), "mxfp4", axis=0)
    a = operand("bf16", (3, 64), device)
    check_gemm(a, weight.mT)
    check_gemm(a, weight.to_layout("hopper_value_mma3", "blackwell_scale").mT)


@pytest.mark.parametrize(
    "layouts",
    [("hopper_value_mma2", "hopper_scale_w8"), ("hopper_value_mma3", "hopper_scale_w4"), (None, "cdna4_scale")],
)
def test_swizzled_operands(layouts, device):
    a, b = operand("mxfp4", (37, 160), device), operand("mxfp4", (70, 160), device, 1)
    check_gemm(a.to_layout(None, "blackwell_scale"), b.to_layout(*layouts), torch.float32)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3"])
def test_prepare_keeps_the_numbers(format, device):
    weight = operand(format, (70, 160), device)
    assert torch.equal(mxgpu.dequantize(mxgpu.prepare(weight)), mxgpu.dequantize(weight))


def test_a_strided_result_leaves_its_gaps_alone(device):
    a, b = operand("bf16", (9, 64), device), operand("mxfp4", (11, 64), device)
    for config in mxgpu.gemm_configs(a, b)[::3]:
        frame = torch.full((11, 24), 7.0, device=device)
        check_gemm(a, b, out=frame[1:10, 1:23:2], config=config)
        frame[1:10, 1:23:2] = 7.0
        assert (frame == 7.0).all()


def test_the_spare_nibble_of_an_odd_k_is_ignored(device):
    data = torch.tensor([[0x72]], dtype=torch.uint8, device=device)
    weight = mxgpu.MXTensor(data, torch.full_like(data, 254), "mxfp4", shape=(1, 1))
    a = torch.full((1, 1), 2.0**-127, dtype=torch.bfloat16, device=device)
    assert mxgpu.gemm(a, mxgpu.prepare(weight)).item() == 1


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("other", [5, 255])
def test_every_code_with_every_scale_byte(other, share, device):
    """Row i of the result picks column i of the weights."""
    codes = np.broadcast_to(np.arange(64, dtype=np.uint8) % 16, (256, 64)).copy()
    # Rows with only small bytes beside them take a shorter way through the Hopper kernel.
    scales = np.stack([np.arange(256), (np.arange(256) ^ other) % 253], axis=1).astype(np.uint8)
    codes[253:255, :32] &= 9  # larger codes overflow bfloat16 at these scales
    weights = mxref.MXArray(codes, scales, "mxfp4")
    a = to_kernels(np.eye(64, dtype=np.float32), device).bfloat16()
    b = mxgpu.prepare(to_kernels(weights, device))
    expected = mxref.dequantize(weights).T + np.float32(0)
    expected[:, 255] = np.nan
    for config in mxgpu.gemm_configs(a, b)[share::4]:
        assert_same_bits(mxgpu.gemm(a, b, torch.float32, config=config), expected)


def test_on_hopper_the_tile_follows_the_rows_and_the_model_states_the_split():
    chosen = set()
    with recording(Target("cuda", 90)):
        for kind, m, n, k in itertools.product(
            ["mxfp4", "bf16"], [1, 16, 32, 64, 80, 256, 384, 1024], [1024, 4096, 8192, 14336], [2880, 8192]
        ):
            a, b = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
            b = b if kind == "bf16" else mxgpu.prepare(mxgpu.quantize(b, kind))
            config = mxgpu.gemm_configs(a, b)[0]
            split = mxref.get_accumulator(mxgpu.gemm_accumulator(a, b)).split
            assert split is None if config.split == 1 else split % config.block_k == 0 and split * config.split >= k
            chosen.add((config.kernel, config.block_m))
    assert {("hopper_mxfp4", rows) for rows in (8, 16, 32, 64, 80, 128, 192, 256)} <= chosen


@needs_hopper
@pytest.mark.parametrize(("m", "n", "k"), [(3, 4096, 2880), (300, 1000, 4224), (2100, 4500, 192)])
def test_prepared_weights_at_size_give_the_same_bits_on_every_call(m, n, k, device):
    a, b = operand("bf16", (m, k), device), mxgpu.prepare(operand("mxfp4", (n, k), device))
    first = mxgpu.gemm(a, b)
    assert all(torch.equal(mxgpu.gemm(a, b), first) for _ in range(200))
    rows = torch.arange(0, m, 61, device=device)
    assert_product(first[rows], a[rows], b, mxgpu.gemm_accumulator(a, b))


@needs_hopper
@pytest.mark.parametrize("kernel", ["hopper_mxfp4", "hopper_bf16"])
def test_operands_larger_than_the_workspace_go_in_panels(kernel, device, monkeypatch):
    monkeypatch.setattr(hopper, "PANEL_BYTES", 1)
    a, b = operand("nvfp4", (520, 128), device), operand("mxfp4", (600, 128), device)
    check_gemm(a, b, torch.float32, config=next(each for each in mxgpu.gemm_configs(a, b) if each.kernel == kernel))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    b = operand("mxfp4", (8, 64), device)
    a = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((3, 64), (2**30, 1))
    a.copy_(operand("bf16", (3, 64), device))
    out = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=device).as_strided((3, 8), (2**30, 1))
    for config in mxgpu.gemm_configs(a, b)[::3]:
        check_gemm(a, b, out=out.fill_(0), config=config)


BAD = {
    "a: expected an MXTensor or one of": lambda a, b: mxgpu.gemm(a.float(), b),
    r"a: expected shape \(M, K\)": lambda a, b: mxgpu.gemm(a[0], b),
    "b: expected a torch.Tensor or an MXTensor": lambda a, b: mxgpu.gemm(a, (b.data, b.scales)),
    "b: expected shape .* with K = 32": lambda a, b: mxgpu.gemm(a[:, :32], b),
    "b: expected blocks along K": lambda a, b: mxgpu.gemm(a, b.mT),
    "b: expected the device of a": lambda a, b: mxgpu.gemm(a, b.to("meta")),
    "b: expected integers on both sides": lambda a, b: mxgpu.gemm(a.to(torch.int8), b),
    "out_dtype: expected torch.float32": lambda a, b: mxgpu.gemm(a, b, torch.int32),
    r"out: expected shape \(2, 3\)": lambda a, b: mxgpu.gemm(a, b, out=a),
    "out: expected memory of its own": lambda a, b: mxgpu.gemm(a, b, out=a[:1, :3].expand(2, 3)),
    "accumulate: 'float16' needs": lambda a, b: mxgpu.gemm(a, b, accumulate=torch.float16),
    "accumulate: expected": lambda a, b: mxgpu.gemm(a, b, accumulate="double"),
    "config: expected a GemmConfig": lambda a, b: mxgpu.gemm(a, b, config="fast"),
    "config: .* unscaled operands": lambda a, b: mxgpu.gemm(a, b, config=mxgpu.GemmConfig(descriptors="host")),
    "block_n: expected one of": lambda a, b: mxgpu.GemmConfig(block_n=48),
    "config: hopper_bf16 needs warps": lambda a, b: mxgpu.GemmConfig("hopper_bf16"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_argument(message, device):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](operand("bf16", (2, 64), device), operand("mxfp4", (3, 64), device))
