"""Operands for the GEMM tests, and the one judge that they share."""

import numpy as np
import pytest
import torch

import mxgpu
import mxref
from tests.gpu.bridge import NUMPY, assert_same_bits, to_kernels, to_numpy, to_reference

UNSCALED = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "uint8": torch.uint8,
}
ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU, and this machine has none")


def operand(kind, shape, device, seed=0):
    """Random values whose magnitudes differ from block to block, so that a misplaced scale shows."""
    rng = np.random.default_rng([seed, *shape])
    if kind in ("int8", "uint8"):
        return to_kernels(rng.integers(0, 256, shape, np.uint8).view(kind), device)
    spread = np.exp2(rng.integers(-2, 3, (*shape[:-1], shape[-1] // 16 + 1))).repeat(16, axis=-1)[..., : shape[-1]]
    values = (rng.standard_normal(shape) * spread).astype(np.float32)
    return to_kernels(
        values.astype(NUMPY[UNSCALED[kind]]) if kind in UNSCALED else mxref.quantize(values, kind), device
    )


def assert_product(actual, a, b, accumulator):
    """Every bit on Hopper and for integers; elsewhere the accumulator's derived bound."""
    a, b = (each if isinstance(each, np.ndarray | mxref.MXArray) else to_reference(each) for each in (a, b))
    dtype = NUMPY[actual.dtype]
    if ON_HOPPER or accumulator == "exact":
        assert_same_bits(actual, mxref.gemm(a, b, dtype, accumulator))
    else:
        exact, bound = mxref.gemm(a, b, np.float64), mxref.error_bound(a, b, dtype, accumulator)
        assert actual.shape == exact.shape
        assert np.isfinite(bound).all()
        np.testing.assert_array_compare(np.less_equal, np.abs(to_numpy(actual).astype(np.float64) - exact), bound)


def check_gemm(a, b, out_dtype=None, out=None, **how):
    assert_product(mxgpu.gemm(a, b, out_dtype, out=out, **how), a, b, mxgpu.gemm_accumulator(a, b, **how))


def _part(array, index):
    if not isinstance(array, mxref.MXArray):
        return array[index]
    scale = array.tensor_scale
    return mxref.MXArray(
        array.codes[index], array.scales[index], array.format, tensor_scale=scale[index] if np.ndim(scale) else scale
    )


def check_grouped(a, b, sizes, out_dtype=None, **how):
    edges = np.cumsum([0, *sizes])
    result = mxgpu.grouped_gemm(a, b, torch.tensor(edges, dtype=torch.int32, device=a.device), out_dtype, **how)
    accumulator, left, right = mxgpu.gemm_accumulator(a, b, **how), to_reference(a), to_reference(b)
    for group in np.flatnonzero(sizes):
        rows = slice(edges[group], edges[group + 1])
        assert_product(result[rows], _part(left, rows), _part(right, group), accumulator)
