import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as gformats

import mxref
from tests.ref import oracle
from tests.ref.inputs import DTYPES, assert_same_values, cast, every_16_bit, ties, with_neighbours

MODES = [(element, True) for element in mxref.ALL_ELEMENTS] + [(element, False) for element in oracle.NAN_CODES]
GFLOAT_ROUNDINGS = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def every_code(element):
    return np.arange(oracle.CODE_COUNTS[element], dtype=np.uint8)


def numbers(element):
    """Every 16-bit input and every float32 tie with its neighbours, without NaN."""
    x = np.concatenate([cast(every_16_bit(name), np.float32) for name in ("bfloat16", "float16")])
    return np.concatenate([x[~np.isnan(x)], ties(element, np.float32)])


@pytest.mark.parametrize("element", mxref.ALL_ELEMENTS)
def test_every_code_decodes_and_encodes_back(element):
    codes = every_code(element)
    values = mxref.decode(codes, element)
    assert values.dtype == np.float32
    assert_same_values(values, [oracle.decode(code, element) for code in codes.tolist()])
    assert_same_values(values, mxref.to_ml_dtypes(codes, element))
    np.testing.assert_array_equal(mxref.from_ml_dtypes(mxref.to_ml_dtypes(codes, element)), codes, strict=True)
    finite = np.isfinite(values)
    np.testing.assert_array_equal(mxref.encode(values[finite], element), codes[finite], strict=True)
    record = mxref.get_element(element)
    assert (record.max, record.least) == (values[finite].max(), values[values > 0].min())


@pytest.mark.parametrize("element", [*oracle.FLOATS, "e8m0"])
def test_every_code_decodes_as_in_gfloat(element):
    info = getattr(gformats, f"format_info_ocp_{element}")
    codes = every_code(element)
    assert_same_values(mxref.decode(codes, element), [gfloat.decode_float(info, code).fval for code in codes.tolist()])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("element", "saturate"), MODES)
def test_every_16_bit_input(element, saturate, dtype):
    x = every_16_bit(dtype)
    if element not in oracle.NAN_CODES:
        x = x[~np.isnan(cast(x, np.float32))]
    expected = [oracle.encode(value, element, saturate=saturate) for value in cast(x, np.float64).tolist()]
    np.testing.assert_array_equal(mxref.encode(x, element, saturate=saturate), expected)


@pytest.mark.parametrize("rounding", mxref.ROUNDINGS)
@pytest.mark.parametrize(("element", "saturate"), MODES)
def test_every_tie_with_its_neighbours(element, saturate, rounding):
    for dtype in (np.float16, np.float32, np.float64):
        x = ties(element, dtype)
        expected = [oracle.encode(value, element, rounding, saturate) for value in x.tolist()]
        np.testing.assert_array_equal(mxref.encode(x, element, rounding=rounding, saturate=saturate), expected)


@pytest.mark.parametrize("element", oracle.FLOATS)
def test_each_low_bit_breaks_a_tie(element):
    midpoints = np.float32(oracle.ladder(element)[1])
    x = (midpoints.view(np.uint32)[:, None] | (np.uint32(1) << np.arange(17, dtype=np.uint32))).view(np.float32).ravel()
    np.testing.assert_array_equal(mxref.encode(x, element), [oracle.encode(value, element) for value in x.tolist()])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rounding", GFLOAT_ROUNDINGS)
@pytest.mark.parametrize(("element", "saturate"), [mode for mode in MODES if mode[0] in oracle.FLOATS])
def test_encoding_agrees_with_gfloat(element, saturate, rounding):
    x, info = numbers(element), getattr(gformats, f"format_info_ocp_{element}")
    expected = gfloat.round_ndarray(info, x.astype(np.float64), GFLOAT_ROUNDINGS[rounding], saturate)
    assert_same_values(mxref.decode(mxref.encode(x, element, rounding=rounding, saturate=saturate), element), expected)


@pytest.mark.parametrize("element", [*oracle.FLOATS, *oracle.FNUZ, "e8m0"])
def test_encoding_agrees_with_ml_dtypes(element):
    x = numbers(element)
    if element == "e8m0":
        # ml_dtypes rounds float32's subnormals up, not to nearest.
        x = x[(x <= 0) | (x >= 2.0**-126)]
    expected = mxref.from_ml_dtypes(cast(x, mxref.to_ml_dtypes([0], element).dtype))
    np.testing.assert_array_equal(mxref.encode(x, element, saturate=element not in oracle.NAN_CODES), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_round_to_rounds_once(dtype):
    fraction_bits, emin, emax = oracle.IEEE[dtype]
    halves = np.array([0.5, 1.5, 2.5, 2**fraction_bits + 0.5, 2**fraction_bits + 1.5, 2 ** (fraction_bits + 1) - 0.5])
    x = with_neighbours(np.ldexp(halves[:, None], np.arange(emin - 2, emax + 2) - fraction_bits).ravel(), np.float64)
    x = np.concatenate([x, [0.0, -0.0, np.inf, -np.inf, np.nan, 1e300, -1e-300]])
    rounded = mxref.round_to(x, DTYPES[dtype])
    assert rounded.dtype == DTYPES[dtype]
    assert_same_values(rounded, [oracle.product(1.0, value, dtype) for value in x.tolist()])


@pytest.mark.parametrize(
    ("element", "x", "keywords", "expected"),
    [
        ("e2m1", 0.25000006, {}, 0.5),
        ("e2m1", 0.25 + 2**-50, {}, 0.5),
        ("e4m3", 1.0625001, {}, 1.125),
        ("e4m3", 126.24, {}, 128),
        ("e4m3", 1.97, {}, 2),
        ("e4m3", 464, {"saturate": False}, 448),
        ("e4m3", 464.001, {"saturate": False}, np.nan),
        ("e5m2", 61439, {"saturate": False}, 57344),
        ("e5m2", 61440, {"saturate": False}, np.inf),
        ("e5m2", -np.inf, {}, -57344),
        ("e8m0", 3, {"rounding": "nearest"}, 4),
        ("e8m0", 0, {}, 2**-127),
        ("int8", -1000, {}, -128),
    ],
)
def test_known_values(element, x, keywords, expected):
    assert_same_values(mxref.decode(mxref.encode(x, element, **keywords), element), expected)


def test_shape_byte_order_and_input_survive():
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    x.flags.writeable = False
    for view in (x.T, x[:, ::-2], x.astype(">f4"), x[:0], x[0, 0], x.astype(ml_dtypes.bfloat16)):
        assert_same_values(mxref.decode(mxref.encode(view, "int4"), "int4"), view)
