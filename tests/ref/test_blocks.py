import gfloat
import numpy as np
import pytest
from gfloat import formats as gformats

import mxref
from tests.ref import oracle
from tests.ref.inputs import DTYPES, assert_same_values, cast, every_16_bit, ties, with_neighbours


def assert_matches_oracle(x, format, rule="floor", rounding="nearest_even"):
    mx = mxref.quantize(x, format, scale_rule=rule, rounding=rounding)
    expected = [oracle.quantize_block(block, format, rule, rounding) for block in cast(x, np.float64).tolist()]
    np.testing.assert_array_equal(mx.scales[:, 0], [byte for byte, _ in expected])
    np.testing.assert_array_equal(mx.codes, [codes for _, codes in expected])


def assert_same_bytes(actual, expected):
    np.testing.assert_array_equal(actual.scales, expected.scales, strict=True)
    np.testing.assert_array_equal(actual.codes, expected.codes, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("format", oracle.MX)
def test_every_code_with_every_scale(format):
    element, unit = oracle.MX[format][:2]
    count = oracle.CODE_COUNTS[element]
    codes = np.tile(np.arange(count, dtype=np.uint8), (256, 1))
    mx = mxref.MXArray(codes, np.arange(256).repeat(-(-count // 32)).reshape(256, -1), format)
    values = [oracle.decode(code, element) * float(unit) for code in range(count)]
    for name, dtype in DTYPES.items():
        expected = [[oracle.product(x, oracle.decode(byte, "e8m0"), name) for x in values] for byte in range(256)]
        actual = mxref.dequantize(mx, dtype)
        assert actual.dtype == dtype
        assert_same_values(actual, expected)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp8_e5m2"])
def test_fp8s_quick_widening_equals_the_table(format):
    # One call for each scale and each code that is no number, since either sends a whole tile to the table.
    every = np.arange(256, dtype=np.uint8)
    finite = np.isfinite(mxref.decode(every, oracle.MX[format][0]))
    cases = [(every[finite], byte) for byte in range(256)] + [([code], 127) for code in every[~finite]]
    for codes, byte in cases:
        mx = mxref.MXArray(codes, [byte] * -(-len(codes) // 32), format)
        assert_same_values(mxref.dequantize(mx), cast(mxref.dequantize(mx, np.float64), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*mxref.SCALE_RULES, 1.75, 1.3])
@pytest.mark.parametrize("format", oracle.MX)
def test_scale_on_each_side_of_each_threshold(format, rule):
    significands = np.array([1, 1.3, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 255 / 128])
    for exponents, dtype in (
        ([-100, 0, 90], np.float32),
        ([-149, -128, -127, -126, -125, -119, -112, 126, 127], np.float32),
        ([-1074, -127, 0, 128, 142, 1023], np.float64),
    ):
        amax = with_neighbours(np.ldexp(significands[:, None], exponents).ravel(), dtype)
        assert_matches_oracle(amax[:, None], format, rule)


@pytest.mark.slow
@pytest.mark.parametrize("rounding", mxref.ROUNDINGS)
@pytest.mark.parametrize("format", oracle.MX)
def test_ties_under_small_ordinary_and_large_scales(format, rounding):
    element, unit, emax = oracle.MX[format][:3]
    quotients = ties(element, np.float32).astype(np.float64) * float(unit)
    quotients = quotients[np.abs(quotients) < 2 ** (emax + 1)]
    if rounding != "nearest_even":
        quotients = quotients[::7]
    blocks = np.insert(np.resize(quotients, (-(-quotients.size // 30), 30)), 0, 2.0**emax, axis=1)
    for exponent in (-127, 0, 127 - emax):
        assert_matches_oracle(
            cast(np.insert(np.ldexp(blocks, exponent), 0, -1e-45, axis=1), np.float32), format, rounding=rounding
        )
    assert_matches_oracle(np.array([[1e300, 5e-324, -5e-324, -0.0], [1, 1e-300, 0, -1]]), format, rounding=rounding)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", oracle.MX)
def test_every_16_bit_input(format, dtype):
    element, unit = oracle.MX[format][:2]
    x = every_16_bit(dtype).reshape(-1, 32)
    wide = cast(x, np.float64)
    scales = np.uint8([[oracle.scale_byte(amax, format, "floor")] for amax in np.abs(wide).max(axis=1).tolist()])
    quotients = np.where(scales == 255, 0, wide) / np.ldexp(float(unit), scales.astype(int) - 127)
    codes = mxref.encode(np.maximum(quotients, -127) if element == "int8" else quotients, element)
    assert_same_bytes(mxref.quantize(x, format), mxref.MXArray(codes, scales, format))


@pytest.mark.parametrize("format", [name for name in oracle.MX if name != "mxint8"])
def test_the_shortcut_equals_the_definition_at_every_scale(format):
    # One call for each exponent, since a single extreme block sends a whole tile past the shortcut.
    rng = np.random.default_rng(0)
    for field in range(255):
        tops = rng.integers(0, field + 1, (16, 32)) << 7 | rng.integers(0, 128, (16, 32))
        tops[:, :16] = np.maximum((field << 7) + 127 - rng.integers(0, 2500, (16, 16)), 0)
        tops[np.arange(16), rng.integers(0, 32, 16)] = field << 7 | rng.integers(0, 16, 16) << 3
        bits = tops << 16 | rng.choice([0, 0, 1, 0x8000, 0xFFFF], tops.shape)
        bits[0], bits[1, 1:] = 0, 0
        x = (bits | rng.integers(0, 2, tops.shape) << 31).astype(np.uint32).view(np.float32)
        rule = (*mxref.SCALE_RULES, 1 + rng.integers(1, 64) / 64)[field % 5]
        for narrow in (x, (x.view(np.uint32) >> 16).astype(np.uint16).view(DTYPES["bfloat16"])):
            assert_same_bytes(
                mxref.quantize(narrow, format, -1, rule), mxref.quantize(cast(narrow, np.float64), format, -1, rule)
            )


@pytest.mark.parametrize("format", oracle.MX)
def test_blocks_agree_with_gfloat(format):
    info = getattr(gformats, "format_info_" + format.replace("mxfp4", "mxfp4_e2m1"))
    x = (
        np.random.default_rng(1).standard_normal((12, 32), np.float32)
        * np.float32(8) ** np.arange(-6, 6, dtype="f4")[:, None]
    )
    expected = [gfloat.quantize_block(info, row.astype(np.float64), gfloat.compute_scale_amax) for row in x]
    np.testing.assert_array_equal(mxref.dequantize(mxref.quantize(x, format, symmetric=False)), expected)


@pytest.mark.parametrize("format", mxref.FORMATS)
@pytest.mark.parametrize("shape", [(0,), (3, 0, 2), (1,), (33, 5), (2, 70, 3, 1), (40, 4200)])
def test_any_axis_rank_and_strides_equal_whole_blocks_in_a_row(format, shape):
    size = mxref.get_format(format).block_size
    base = np.random.default_rng(2).standard_normal((*shape[::-1], 2), np.float32)
    x = base[..., 0].T[::-1]
    for axis in range(-1, len(shape) - 1):
        rows = np.moveaxis(x, axis, -1)
        length = rows.shape[-1]
        padded = np.zeros((*rows.shape[:-1], length + -length % size), np.float32)
        padded[..., :length] = rows
        flat, mx = mxref.quantize(padded.ravel(), format), mxref.quantize(x, format, axis)
        assert (mx.shape, mx.format, mx.axis) == (shape, format, axis % len(shape))
        np.testing.assert_array_equal(np.moveaxis(mx.scales, axis, -1).ravel(), flat.scales)
        for ours, theirs in ((mx.codes, flat.codes), (mxref.dequantize(mx), mxref.dequantize(flat))):
            assert np.array_equal(np.moveaxis(ours, axis, -1), theirs.reshape(padded.shape)[..., :length])
        turned = mxref.MXArray(mx.codes.T, mx.scales.T, format, axis=-1 - mx.axis, tensor_scale=mx.tensor_scale)
        assert np.array_equal(mxref.dequantize(turned).T, mxref.dequantize(mx))


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("format", mxref.FORMATS)
def test_nan_or_inf_in_any_lane_spoils_its_block_only(format, dtype):
    size = mxref.get_format(format).block_size
    x = np.ones((3, size, 2 * size), dtype)
    x[:, np.arange(size), np.arange(size)] = np.array([[np.nan], [np.inf], [-np.inf]])
    mx = mxref.quantize(x, format)
    assert (mx.scales[..., 0] == (0x7F if format == "nvfp4" else 0xFF)).all()
    assert not mx.codes[..., :size].any()
    values = mxref.dequantize(mx, np.float16)
    assert np.isnan(values[..., :size]).all()
    assert (values[..., size:] == 1).all()


@pytest.mark.parametrize(
    ("format", "rule", "block", "byte", "elements"),
    [
        ("mxfp4", "floor", [4], 127, [4]),
        ("mxfp4", "floor", [6, 0.25, 1.25, 2.5, 5], 127, [6, 0, 1, 2, 4]),
        ("mxfp4", "floor", [6, 0.75, 1.75, 3.5], 127, [6, 1, 2, 4]),
        ("mxfp4", "floor", [2**-125], 0, [4]),
        ("mxfp4", "floor", [2**-126], 0, [2]),
        ("mxfp4", "floor", [7.99999952], 127, [6]),
        ("mxfp4", "floor", [0, -0.0], 0, [0, -0.0]),
        ("mxfp4", "floor", [np.nan, 1, -3], 255, [0, 0, 0]),
        ("mxfp4", "RCEIL", [96.0000076], 132, [3]),
        ("MXFP8", "floor", [2 - 2**-23], 119, [448]),
        ("mxfp8", "floor", [2**-120], 0, [128]),
        ("mxfp8", "floor", [500], 127, [448]),
        ("mxint8", "floor", [-1.999, 1], 127, [-127, 64]),
    ],
)
def test_known_blocks(format, rule, block, byte, elements):
    mx = mxref.quantize(np.float32(block), format, scale_rule=rule)
    assert mx.scales.tolist() == [byte]
    assert_same_values(mxref.decode(mx.codes, mxref.get_format(format).element), elements)


def test_the_scale_rules_differ_as_documented():
    found = [mxref.quantize([[5], [6.5], [7]], "mxfp4", -1, rule).scales.ravel().tolist() for rule in mxref.SCALE_RULES]
    assert found == [[127, 127, 127], [127, 127, 128], [127, 128, 128], [128, 128, 128]]


def test_given_scales_are_used():
    x = np.float32([[1, np.inf, np.nan], [1, 2, 3]])
    assert mxref.quantize(x, "mxfp4", scales=[[126], [255]]).codes.tolist() == [[4, 7, 0], [0, 0, 0]]
    assert mxref.quantize(x, "mxfp8", scales=[[126], [255]]).codes[0].tolist() == [0x40, 0x7E, 0x7F]


def test_mxint8_uses_minus_128_only_when_asked():
    assert mxref.dequantize(mxref.quantize([-1.999], "mxint8", symmetric=False)).tolist() == [-2]
