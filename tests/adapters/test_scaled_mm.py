"""How the torch adapter calls `scaled_mm`, which only a Blackwell or gfx950 GPU can run, on tensors with no data."""

import runpy

import numpy as np
import pytest
import torch
from torch.nn.functional import SwizzleType

import mxref
from conformance._core.case import Operand
from conformance._diagnosis.referee import Referee
from conformance._subject import collecting
from conformance._worker.tensors import torch_dtype


def calls_of(name):
    """The shape of a few of the subject's cases, each with what it returns."""
    with collecting() as found:
        runpy.run_module("conformance.adapters.torch")
    (entry,) = (entry for entry in found if entry.subject.name == name)
    entry.function.__globals__["_require_hardware"] = lambda device, grouped: None
    referee, rng = Referee(entry.subject), np.random.default_rng(0)
    for case in (referee.cases.ordinary(rng) for _ in range(4)):
        call = referee.signature.call(case)
        keywords = {keyword: without_data(value) for keyword, value in call.kwargs.items()}
        yield case.arrays, entry.function(*map(without_data, call.args), **keywords)


def without_data(operand: Operand):
    return torch.empty(operand.array.shape, dtype=torch_dtype(operand.array), device="meta")


def padded(size, multiple):
    return size + -size % multiple


@pytest.fixture
def recorded(monkeypatch):
    for name in ("scaled_mm", "scaled_grouped_mm"):
        monkeypatch.setattr(torch.nn.functional, name, lambda a, b, **keywords: keywords)


# For mxfp4 and for ROCm, torch's checks of such tensors differ from those of its kernels.
@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
def test_torch_accepts_the_operands(format):
    for arrays, result in calls_of(f"scaled_mm_{format}"):
        assert result.shape == (len(arrays["a"]), len(arrays["b"]))


@pytest.mark.parametrize("hip", [None, "7.0"], ids=["cuda", "rocm"])
@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4"])
def test_cuda_gets_blocked_scales_and_rocm_plain_ones(format, hip, recorded, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    for arrays, keywords in calls_of(f"scaled_mm_{format}"):
        for side in "ab":
            rows, k = arrays[side].shape
            size = rows * k // 32 if hip else padded(rows, 128) * padded(k // 32, 4)
            assert [scale.numel() for scale in keywords[f"scale_{side}"]] == [size]
            assert keywords[f"swizzle_{side}"] == [SwizzleType.NO_SWIZZLE if hip else SwizzleType.SWIZZLE_32_4_4]


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4", "nvfp4"])
def test_each_group_has_its_own_tiles_of_scales(format, recorded):
    for arrays, keywords in calls_of(f"scaled_grouped_mm_{format}"):
        groups, n, k = arrays["b"].shape
        columns = padded(k // mxref.get_format(format).block_size, 4)
        assert keywords["scale_a"][0].shape == (padded(np.diff(arrays["offsets"]), 128).sum(), columns)
        assert keywords["scale_b"][0].shape == (groups, padded(n, 128) * columns)
        assert [scale.shape for scale in keywords["scale_a"][1:]] == [(groups,)] * (format == "nvfp4")
        assert keywords["offs"].shape == (groups,)
