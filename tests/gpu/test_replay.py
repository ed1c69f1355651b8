"""A call with the geometry of an earlier one skips the planning, and must still follow its own tensors."""

import weakref

import pytest
import torch

import mxgpu
import mxref
from mxgpu import _cast_launches
from tests.gpu.bridge import assert_quantized, to_numpy
from tests.gpu.products import check_gemm, operand

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("config", [None, mxgpu.GemmConfig(split=2)])
@pytest.mark.parametrize("b", ["nvfp4", "bf16"])
def test_products_on_new_tensors_and_new_alignments(b, config, device):
    for seed, shift in enumerate([0, 0, 1, 1, 8, 0]):
        a = torch.empty(5 * 128 + 8, dtype=torch.bfloat16, device=device)[shift : shift + 5 * 128].view(5, 128)
        a.copy_(operand("bf16", (5, 128), device, seed))
        check_gemm(a, mxgpu.prepare(operand(b, (24, 128), device, seed)), config=config)


def test_one_tensor_as_both_operands_and_then_two(device):
    a, b = operand("bf16", (7, 192), device), operand("bf16", (7, 192), device, 1)
    for left, right in [(a, a), (a, b), (b, b), (b, a)]:
        check_gemm(left, right)


def test_a_cast_is_planned_once_and_keeps_no_tensor_alive(device, monkeypatch):
    first = operand("bf16", (11, 224), device)
    storage = weakref.ref(first.untyped_storage())
    mxgpu.quantize(first, "nvfp4")
    del first
    assert storage() is None
    monkeypatch.setattr(_cast_launches, "launch", None)
    x = operand("bf16", (11, 224), device, 1)
    assert_quantized(mxgpu.quantize(x, "nvfp4"), mxref.quantize(to_numpy(x), "nvfp4"))


def test_a_cast_that_must_copy_its_input_copies_it_every_time(device):
    for seed in range(3):
        x = operand("bf16", (3, 2, 5, 64), device, seed).transpose(0, 1)
        assert_quantized(mxgpu.quantize(x, "mxfp4"), mxref.quantize(to_numpy(x.contiguous()), "mxfp4"))
