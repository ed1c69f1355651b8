import numpy as np
import pytest
import torch

import mxgpu
from mxgpu._launch import Target, recording, target_of
from tests.gpu.products import assert_product, check_grouped, operand

PAIRS = [("bf16", "mxfp4"), ("mxfp8_e4m3", "mxfp8_e5m2"), ("nvfp4", "nvfp4"), ("fp16", "fp16"), ("int8", "uint8")]


@pytest.mark.slow
@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_mixed_empty_and_one_row_groups(a, b, device):
    sizes = [0, 3, 0, 0, 70, 1, 16, 0]
    check_grouped(operand(a, (sum(sizes), 96), device), operand(b, (len(sizes), 72, 96), device, 1), sizes)


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
def test_every_configuration_equals_its_model(share, device):
    sizes = [5, 0, 130, 1]
    a, b = operand("bf16", (sum(sizes), 160), device), mxgpu.prepare(operand("mxfp4", (4, 136, 160), device))
    for config in mxgpu.gemm_configs(a, b)[share::4]:
        check_grouped(a, b, sizes, torch.float32, config=config)


@pytest.mark.parametrize("groups", [1, 256, 300])
def test_few_and_many_groups(groups, device):
    sizes = np.zeros(groups, int)
    sizes[:: 1 if device == "cuda" else 51] = 2
    sizes[-1] = 3
    b = mxgpu.prepare(operand("mxfp4", (groups, 8, 64), device))
    check_grouped(operand("bf16", (sizes.sum(), 64), device), b, sizes)


def test_each_group_has_its_own_tensor_scale(device):
    a, b = operand("nvfp4", (5, 64), device), operand("nvfp4", (3, 8, 64), device)
    b = mxgpu.MXTensor(b.data, b.scales, "nvfp4", tensor_scale=torch.tensor([0.3, 5.0, 0.007], device=device))
    for config in mxgpu.gemm_configs(a, b)[::-3]:
        check_grouped(a, b, [2, 1, 2], torch.float32, config=config)


@pytest.mark.parametrize(("edges", "message"), [([0, 2, 5], "to the 6 rows"), ([0, 7, 6], "never to decrease")])
def test_offsets_on_the_cpu_are_checked(edges, message):
    a, b = operand("bf16", (6, 32), "cpu"), operand("bf16", (2, 8, 32), "cpu")
    with recording(Target("interpreter", 0)), pytest.raises(ValueError, match=f"offsets: .*{message}"):
        mxgpu.grouped_gemm(a, b, torch.tensor(edges))


@pytest.mark.gpu
def test_offsets_outside_the_rows_touch_nothing_outside_the_result(device):
    a, b = operand("bf16", (6, 64), device), mxgpu.prepare(operand("mxfp4", (3, 8, 64), device))
    frame = torch.full((30, 8), 7.0, device=device)
    mxgpu.grouped_gemm(a, b, torch.tensor([-5, 4, 2, 1000], device=device), out=frame[12:18])
    assert (frame[:12] == 7).all() and (frame[18:] == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_a_list_of_problems(a, b, aligned, device):
    shapes = [(0, 8, 32), (70, 136, 96), (3, 0, 64), (1, 8, 320)] + ([] if aligned else [(2, 3, 0), (5, 67, 33)])
    left = [operand(a, (m, k), device) for m, _, k in shapes]
    right = [operand(b, (n, k), device, 1) for _, n, k in shapes]
    results = mxgpu.grouped_gemm(left, right)
    for result, one, other in zip(results, left, right, strict=True):
        assert_product(result, one, other, mxgpu.gemm_accumulator(left, right))


def test_a_list_of_256_problems(device):
    left = [operand("int8", (int(i % 51 == 0 or device == "cuda"), 1 + i), device) for i in range(256)]
    right = [operand("int8", (1 + i % 5, 1 + i), device, 1) for i in range(256)]
    for result, one, other in zip(mxgpu.grouped_gemm(left, right), left, right, strict=True):
        assert_product(result, one, other, "exact")


def test_either_form_is_one_launch(device):
    a, b = operand("bf16", (6, 64), device), operand("mxfp4", (2, 8, 64), device)
    offsets, prepared = torch.tensor([0, 2, 6], device=device), mxgpu.prepare(b)
    for arguments in [(a, b, offsets), (a, prepared, offsets), ([a, a], [operand("mxfp4", (8, 64), device)] * 2)]:
        with recording(target_of(a)) as launches:
            mxgpu.grouped_gemm(*arguments)
        assert len(launches) == 1


BAD = {
    r"b: expected shape \(groups, N, K\)": lambda a, b, offsets: mxgpu.grouped_gemm(a, b[0], offsets),
    "offsets: expected a torch.Tensor": lambda a, b, offsets: mxgpu.grouped_gemm(a, b, [0, 1, 2]),
    "offsets: expected torch.int32": lambda a, b, offsets: mxgpu.grouped_gemm(a, b, offsets.float()),
    r"offsets: expected shape \(3,\)": lambda a, b, offsets: mxgpu.grouped_gemm(a, b, offsets[1:]),
    "offsets: expected None": lambda a, b, offsets: mxgpu.grouped_gemm([a], [b[0]], offsets),
    "b: expected a list as long as a": lambda a, b, offsets: mxgpu.grouped_gemm([a], list(b)),
    r"b\[1\]: expected bf16": lambda a, b, offsets: mxgpu.grouped_gemm([a, a], [b[0], b[1].half()]),
    "it splits K": lambda a, b, offsets: mxgpu.grouped_gemm(a, b, offsets, config=mxgpu.GemmConfig(split=2)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_argument(message, device):
    a, b = operand("bf16", (2, 32), device), operand("bf16", (2, 3, 32), device)
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](a, b, torch.tensor([0, 1, 2], device=device))
