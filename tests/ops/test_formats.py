"""Formats with float scales, tiles, whole rows and tensors, zero points and fnuz elements."""

import numpy as np
import pytest

import conformance
import mxref
from conformance._core.arguments import inputs_of
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor
from conformance._files.saved import SavedCase, load_case
from tests.harness import examine, referee_for

FORMATS = (
    "e4m3:1x128:float32", "e4m3:128x128:float32", "e4m3:128x128:e8m0", "e4m3:row:float32", "e5m2:tensor:float32",
    "int8:row:bfloat16", "uint4:1x128:float16:zero_point", "int8:4x24:float32:zero_point", "e2m1:1x16:e4m3",
    "e2m1:16x16:e4m3:tensor_scale", "e5m2:64x64:bfloat16", "e4m3fnuz:1x128:float32", "e2m3:1x512:float16:tensor_scale",
    "int4:3x5:e8m0:zero_point",
)  # fmt: skip


def same(value):
    return value


def dequantizer(name, *, element=same, scale=same, zero=same, stored=same, combine=lambda e, z, s: (e - z) * s):
    """In float32, by indexing. Each keyword bends one step."""
    format = mxref.get_format(name)

    def dequantize(data, scales, dtype, zero_points=None, tensor_scale=1, **shape):
        codes = mxref.unpack(data, format.element) if format.element.bits == 4 else data
        codes = codes[:, : shape.get("k")]
        at = np.ix_(np.arange(len(codes)) // format.block_rows, np.arange(codes.shape[1]) // format.block_size)
        z = np.float32(0) if zero_points is None else zero(mxref.decode(zero_points, format.element))[at]
        s = scale(mxref.decode_scales(stored(scales), format))[at]
        return (combine(element(mxref.decode(codes, format.element)), z, s) * tensor_scale).astype(dtype)

    return dequantize


def tensor_of(name, shape=(37, 150)):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) * np.exp2(rng.uniform(-3, 3, (shape[0], 1))) + 0.3
    return Tensor.quantized(Kind.named(name), x)


@pytest.mark.parametrize("name", FORMATS)
def test_a_tensor_has_the_values_of_the_reference(name):
    tensor = tensor_of(name)
    values = mxref.dequantize(tensor.for_reference(), np.float64)
    assert np.array_equal(tensor.values(), values)
    rows = np.array([36, 0, 17])
    assert np.array_equal(tensor.untiled().rows(rows).values(), values[rows])
    assert np.array_equal(tensor.take(-2, np.arange(19)).take(-1, np.arange(131)).values(), values[:19, :131])
    for axis in (-2, -1):
        where = np.arange(values.shape[axis]) >= 16
        assert np.array_equal(tensor.zero(axis, where).values(), values * ~np.expand_dims(where, -1 - (axis == -1)))
    stack = tensor.rows(np.arange(36)).stacked(3)
    assert np.array_equal(stack.values(), mxref.dequantize(stack.for_reference(), np.float64))
    assert np.array_equal(stack.group(0).values(), values[:12])


@pytest.mark.parametrize("name", FORMATS)
def test_a_sound_dequantizer_passes(name):
    assert not examine("dequantize", name, dequantizer(name), k_multiple=1, pass_shape=True).findings


@pytest.mark.parametrize("name", FORMATS)
def test_a_case_survives_saving_and_asserting(name, tmp_path):
    referee = referee_for("dequantize", name)
    case = referee.cases.ordinary(np.random.default_rng(0))
    loaded = load_case(SavedCase(case, referee.subject, "", "", "unexplained").save(tmp_path))
    assert loaded.subject.formats == (name,)
    inputs = inputs_of(referee.signature, loaded.case)
    values = mxref.dequantize(referee.signature.inputs[0].tensor(case).for_reference())
    conformance.assert_conforms("dequantize", name, inputs=inputs, result=values)
    values[-1, -1] += np.abs(values).max()
    with pytest.raises(AssertionError, match=r" 1 of [\d,]+ values are wrong"):
        conformance.assert_conforms("dequantize", name, inputs=inputs, result=values)
