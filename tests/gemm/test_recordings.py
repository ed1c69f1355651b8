"""The models against outputs recorded from a GPU by record.py."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import mxref
from tests.gemm import record
from tests.gemm.operands import assert_same

RECORDED = np.load(Path(__file__).parents[1] / "data" / "accumulators.npz")
INPUTS = {
    f"{side} {name}": RECORDED[f"{side} {name}"].view(dtype)
    for name, (dtype, *_) in record.OPERANDS.items()
    for side in "ab"
}


def as_given(x):
    return x


def rounded_to_tf32(x):
    """cuBLAS rounds before the tensor core can truncate."""
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


UNITS = ("wgmma", "mma.sync", "cuBLAS")
MODELS = {
    **{f"{unit} {name}": ("hopper_16bit", as_given) for unit in UNITS for name in ("bf16", "fp16")},
    **{f"{unit} fp16 into fp16": ("hopper_fp16", as_given) for unit in UNITS},
    **{f"{unit} tf32": ("hopper_tf32,operands=tf32", as_given) for unit in UNITS[:2]},
    "cuBLAS tf32": ("hopper_tf32", rounded_to_tf32),
    **dict.fromkeys(("wgmma e4m3", "wgmma e5m2", "wgmma e4m3 e5m2", "cuBLAS e4m3 fast"), ("hopper_fp8", as_given)),
    **{f"wgmma e4m3 promoted at {n}": (f"hopper_fp8,promote={n}", as_given) for n in (32, 128)},
    "cuBLAS e4m3": ("hopper_fp8,promote=128", as_given),
    "mma.sync e4m3": ("hopper_16bit,lanes=pairs", as_given),
}


def predicted(name, model=None):
    own, prepare = MODELS[name]
    left, right, _ = record.PRODUCTS[name]
    return mxref.gemm(prepare(INPUTS[f"a {left}"]), prepare(INPUTS[f"b {right}"]), accumulator=model or own)


def test_every_recording_has_a_model_and_every_measured_model_a_recording():
    about = json.loads(str(RECORDED["about"]))
    assert about["version"] == 1
    assert set(about["operands"]) == set(MODELS) == set(record.PRODUCTS)
    measured = {name for name, model in mxref.ACCUMULATORS.items() if model.measured}
    assert measured == {model.partition(",")[0] for model, _ in MODELS.values()}


@pytest.mark.parametrize("name", MODELS)
def test_the_model_gives_every_recorded_bit_and_the_exact_product_does_not(name):
    assert_same(predicted(name), RECORDED[name])
    assert (predicted(name, "exact") != RECORDED[name]).mean() > 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("cuBLAS")])
def test_this_gpu_gives_the_recorded_bits(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the recordings are Hopper's")
    assert_same(record.product(name, INPUTS), RECORDED[name])
