"""Formats with float scales, tiles, whole rows and tensors, zero points and fnuz elements."""

import numpy as np
import pytest
from hypothesis import given, settings

import conformance
import mxref
from conformance import strategies
from conformance._core.arguments import inputs_of
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor
from conformance._files.saved import SavedCase, load_case
from tests.harness import examine, referee_for

FORMATS = (
    "e4m3:1x128:float32", "e4m3:128x128:float32", "e4m3:128x128:e8m0", "e4m3:row:float32", "e5m2:tensor:float32",
    "int8:row:bfloat16", "uint4:1x128:float16:zero_point", "int8:4x24:float32:zero_point", "e2m1:1x16:e4m3",
    "e2m1:16x16:e4m3:tensor_scale", "e5m2:64x64:bfloat16", "e4m3fnuz:1x128:float32", "e2m3:1x512:float16:tensor_scale",
    "int4:3x5:e8m0:zero_point", "uint4:1x32:float16",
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
    case = referee.cases.random(referee.cases.sizes.fit(5, 256), "float32", ["normal"], np.random.default_rng(0))
    loaded = load_case(SavedCase(case, referee.subject, "", "", "unexplained").save(tmp_path))
    assert loaded.subject.formats == (name,)
    inputs = inputs_of(referee.signature, loaded.case)
    values = mxref.dequantize(referee.signature.inputs[0].tensor(case).for_reference())
    conformance.assert_conforms("dequantize", name, inputs=inputs, result=values)
    values[-1, -1] += np.abs(values).max()
    with pytest.raises(AssertionError, match=r" 1 of [\d,]+ values are wrong"):
        conformance.assert_conforms("dequantize", name, inputs=inputs, result=values)


GROUP, TILE, ROW, GPTQ = "e4m3:1x128:float32", "e4m3:32x32:float32", "e4m3:row:float32", "uint4:1x32:float16:zero_point"
WIDE_ZEROS = "int8:1x32:float32:zero_point"


def fma(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "combine", "order"),
    [
        (GROUP, lambda e, z, s: e * s, "float32"),
        (WIDE_ZEROS, lambda e, z, s: e * s - z * s, "e·s - z·s"),
        (WIDE_ZEROS, lambda e, z, s: fma(e, s, -z * s), "fma(e, s, -z·s)"),
        (WIDE_ZEROS, lambda e, z, s: fma(-z, s, e * s), "fma(-z, s, e·s)"),
        (GPTQ, lambda e, z, s: (z - e) * -s, None),
    ],
)
def test_each_order_of_float32_steps_is_lawful_and_named(name, combine, order):
    engine = examine("dequantize", name, dequantizer(name, combine=combine))
    assert not engine.findings
    assert order in (None, engine.referee.describe().get("product"))


def test_floating_point_elements_get_no_negative_scale():
    assert not examine("dequantize", GROUP, dequantizer(GROUP, scale=np.abs), dtypes="float32").findings


def test_a_product_in_the_scales_own_dtype_is_lawful_for_that_dtype():
    in_halves = dequantizer(GPTQ, combine=lambda e, z, s: (e - z).astype(np.float16) * s.astype(np.float16))
    assert not examine("dequantize", GPTQ, in_halves, dtypes="float16").findings


def halves(values):
    return values.astype(np.float16)


def by_row(data, scales, dtype):
    rows = scales[np.minimum(np.arange(len(data)), len(scales) - 1)]
    return dequantizer("e4m3:1x32:float32")(data, rows, dtype)


def by_column(data, scales, dtype):
    return (mxref.decode(data, "e4m3") * np.resize(scales, data.shape[1])).astype(dtype)


def words(data, scales, dtype, zero_points):
    codes = mxref.unpack(data, "uint4").reshape(len(data), -1, 8)[..., [0, 4, 1, 5, 2, 6, 3, 7]]
    return dequantizer(GPTQ)(mxref.pack(codes.reshape(len(data), -1), "uint4"), scales, dtype, zero_points)


def first_group(part):
    return part[:, :1].repeat(part.shape[1], 1)


def shuffled(scales):
    return np.random.default_rng(0).permutation(scales.ravel()).reshape(scales.shape)


def bent(name, slug, words="", **steps):
    return name, dequantizer(name, **steps), slug, words


BROKEN = [
    bent(TILE, "scales-misplaced", "column by column", stored=lambda s: s.reshape(s.shape[::-1]).T),
    bent(TILE, "scales-misplaced", "first row", stored=lambda s: s[[0] * len(s)]),
    bent(TILE, "scales-misplaced", "previous row", stored=lambda s: s[np.maximum(np.arange(len(s)) - 1, 0)]),
    bent(GROUP, "scales-misplaced", "previous block", stored=lambda s: np.roll(s, 1, 1)),
    bent(GROUP, "scales-misplaced", "other places", stored=shuffled),
    bent(ROW, "scales-misplaced", "next row", stored=lambda s: np.roll(s, -1, 0)),
    (TILE, by_row, "scales-misplaced", "as if a tile were 1 high"),
    (ROW, by_column, "scales-misplaced", ""),
    bent(GROUP, "scale-mantissa-lost", stored=lambda s: (s.view(np.uint32) >> 23 << 23).view(np.float32)),
    bent(TILE, "scale-mantissa-lost", "up", scale=lambda s: np.exp2(np.ceil(np.log2(s.astype(float)))).astype("f4")),
    bent(ROW, "narrow-scale", "bfloat16", scale=lambda s: mxref.round_to(s, "bfloat16").astype(np.float32)),
    bent("e4m3:tensor:float32", "scale-misapplied", "divided", scale=lambda s: 1 / s.astype(float)),
    bent("e4m3:tensor:float32", "scale-misapplied", "1.87 times", element=lambda e: e.astype(float) * 448 / 240),
    (GROUP, dequantizer("e4m3fnuz:1x128:float32"), "wrong-element", "e4m3fnuz"),
    ("e4m3fnuz:row:float32", dequantizer(ROW), "wrong-element", "as e4m3."),
    ("int4:1x32:float16", dequantizer("uint4:1x32:float16"), "wrong-element", "unsigned"),
    bent(GPTQ, "zero-point-off-by-one", "too high", zero=lambda z: z + 1),
    bent(GPTQ, "zero-point-off-by-one", "too low", zero=lambda z: (z - 1) % 16),
    bent(GPTQ, "zero-point-off-by-one", "read as 16", zero=lambda z: (z - 1) % 16 + 1),
    bent(GPTQ, "zero-point-misapplied", "taken to be 8", zero=lambda z: z * 0 + 8),
    bent(GPTQ, "zero-point-misapplied", "after the scale", combine=lambda e, z, s: e * s - z),
    bent(GPTQ, "zero-point-misapplied", "modulo 16", combine=lambda e, z, s: (e - z) % 16 * s),
    bent(GPTQ, "zero-point-misapplied", "modulo 256", combine=lambda e, z, s: (e - z) % 256 * s),
    bent(GPTQ, "zero-point-misapplied", "overflows", combine=lambda e, z, s: ((e - z + 8) % 16 - 8) * s),
    bent(GPTQ, "scale-sign-lost", "loses its sign", scale=np.abs),
    bent("int8:tensor:float32", "scale-sign-lost", "for zero", scale=lambda s: np.maximum(s, 0)),
    bent(WIDE_ZEROS, "zero-point-misapplied", "unsigned", zero=lambda z: z % 256),
    bent(GPTQ, "zero-points-misplaced", "first block", zero=first_group),
    bent(GPTQ, "scales-misplaced", "So it is with the zero points", zero=first_group, scale=first_group),
    bent(GPTQ, "sign-flipped", combine=lambda e, z, s: (z - e) * s),
    bent(GPTQ, "narrow-intermediate", "Zero point", combine=lambda e, z, s: halves(e * s) - halves(z * s)),
    (GPTQ, words, "lanes-permuted", "AWQ"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "function", "slug", "words"), BROKEN)
@pytest.mark.thorough(sample=2)
def test_a_broken_dequantizer_gets_its_cause_and_no_other(name, function, slug, words):
    found = examine("dequantize", name, function, dtypes=("float32", "bfloat16")).found
    assert list(found) == [slug]
    assert words in found[slug].cause.summary


@pytest.mark.parametrize("name", ["e4m3:128x128:float32", "uint4:row:bfloat16:zero_point"])
def test_the_strategies_give_several_blocks_of_a_spelled_format(name):
    shapes = []

    @settings(max_examples=15, derandomize=True, database=None, deadline=None)
    @given(strategies.quantized(name))
    def conforms(inputs):
        data, scales, *zero_points = inputs
        with np.errstate(all="ignore"):
            result = dequantizer(name)(data, scales, np.float32, *zero_points)
        conformance.assert_conforms("dequantize", name, inputs=inputs, result=result)
        shapes.append(scales.shape)

    conforms()
    assert max(shapes)[0] > 1
