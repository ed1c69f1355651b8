"""Moving arrays between the reference and the kernels, and comparing their bits."""

import ml_dtypes
import numpy as np
import torch

import mxgpu
import mxref

NUMPY = {
    torch.float32: np.float32,
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float16: np.float16,
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
    torch.int32: np.int32,
    torch.int8: np.int8,
    torch.uint8: np.uint8,
}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def to_numpy(tensor):
    return tensor.cpu().view(_SAME_SIZE[tensor.element_size()]).numpy().view(NUMPY[tensor.dtype])


def to_torch(array, device):
    dtype = next(key for key, value in NUMPY.items() if array.dtype == value)
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(dtype).to(device)


def to_reference(operand):
    if not isinstance(operand, mxgpu.MXTensor):
        return to_numpy(operand)
    mx = operand.to_layout()
    codes = to_numpy(mx.data)
    if mxref.get_format(mx.format).element.bits == 4:
        codes = mxref.unpack(codes, "e2m1", axis=mx.axis, length=mx.shape[mx.axis])
    tensor_scale = None if mx.tensor_scale is None else to_numpy(mx.tensor_scale)
    return mxref.MXArray(codes, to_numpy(mx.scales), mx.format, axis=mx.axis, tensor_scale=tensor_scale)


def packed(mx):
    return mxref.pack(mx.codes, "e2m1", axis=mx.axis) if mxref.get_format(mx.format).element.bits == 4 else mx.codes


def to_kernels(operand, device):
    if not isinstance(operand, mxref.MXArray):
        return to_torch(operand, device)
    scale = None if operand.tensor_scale is None else to_torch(np.asarray(operand.tensor_scale), device)
    data, scales = to_torch(packed(operand), device), to_torch(operand.scales, device)
    return mxgpu.MXTensor(data, scales, operand.format, axis=operand.axis, shape=operand.shape, tensor_scale=scale)


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    actual = to_numpy(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    np.testing.assert_array_equal(np.where(both_nan, 0, actual.view(bits)), np.where(both_nan, 0, expected.view(bits)))


def assert_quantized(actual, expected):
    assert (actual.shape, actual.axis, actual.format) == (expected.shape, expected.axis, expected.format)
    assert_same_bits(actual.scales, expected.scales)
    assert_same_bits(actual.data, packed(expected))
    if expected.tensor_scale is not None:
        assert_same_bits(actual.tensor_scale, np.asarray(expected.tensor_scale))
