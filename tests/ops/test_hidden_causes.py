"""Known causes are named beside an unknown corner, and wherever they can apply."""

import numpy as np
import pytest

import mxref
from tests.harness import examine
from tests.ops.kernels import BF16, F32, blocks_of, dequantizer, nvfp4_quantizer, quantizer, rounding, via

ONE_DTYPE = {"dtypes": ["float32"]}


def reaches(engine):
    engine.collector.reconsider()
    return {slug: finding.rank.reach for slug, finding in engine.findings.items()}


def with_three_faults(x):
    """Ties toward zero and a least scale. Inf gets a finite scale and the code of -0."""
    blocks = blocks_of(x.astype(np.float64), 32)
    exponent = np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / 6))
    scales = np.where(np.isnan(exponent), 255, np.clip(exponent + 127, 97, 254))
    codes = rounding("nearest_toward_zero")(np.nan_to_num(blocks / 2.0 ** (scales - 127), posinf=0, neginf=0), "e2m1")
    codes = np.where(np.isinf(blocks), np.uint8(8), codes)
    return mxref.pack(codes.reshape(len(x), -1), "e2m1"), scales[..., 0].astype(np.uint8)


def with_a_corner(where):
    """Ties toward zero and a least scale, and scrambled codes in the blocks where `where(amax)` holds."""
    sound = quantizer(
        "mxfp4", encode=rounding("nearest_toward_zero"), byte=lambda s, *_: np.where(s < 255, np.maximum(s, 27), s)
    )

    def quantize(x):
        data, scales = sound(x)
        hit = where(np.abs(blocks_of(x, 32)).max(-1))
        return np.where(hit.repeat(16, axis=1), data * 37 + 11, data), np.where(hit, scales // 3 + 9, scales)

    return quantize


def with_bad_codes(mode, low, high):
    def quantize(x):
        data, scales = quantizer("mxfp4", encode=rounding(mode))(x)
        amax = np.abs(blocks_of(x, 32)).max(-1)
        return np.where(((amax > low) & (amax < high)).repeat(16, axis=1), data * 37 + 11, data), scales

    return quantize


def top_binade_to_448(wanted, element):
    """With ties away from zero, and no carry out of the subnormals."""
    codes = mxref.encode(wanted, element, rounding="nearest_away")
    codes = np.where(wanted < 2.0**-6, np.minimum(codes, 7), codes)
    return np.where(codes >= 0x78, np.uint8(0x7E), codes)


def with_toward_zero_ties(x, s, g, _):
    return mxref.decode(rounding("nearest_toward_zero")(np.nan_to_num(x / (s * g)), "e2m1"), "e2m1")


def log2_in_bfloat16(amax):
    return np.nan_to_num(np.ceil(via(BF16)(np.log2(via(BF16)(amax / 6)))), posinf=200, neginf=-200)


def flushed_ratio(amax):
    ratio = amax.astype(F32) / F32(448)
    return np.where(ratio < 2.0**-126, -127, np.nan_to_num(np.ceil(np.log2(ratio.astype(np.float64))), posinf=200))


def stand_in_overflows(x, tensor_scale):
    data, scales = nvfp4_quantizer()(x, tensor_scale)
    stand_in = mxref.encode(np.array([1 / tensor_scale]), "e4m3", saturate=False)
    return data, np.where(blocks_of(x, 16).any(-1), scales, stand_in)


def wrong_places(shape):
    """Where a wrong formula puts each scale of a 128 × 4 tile: the two parts of the row number change places."""
    r, c = np.indices(shape)
    return (r // 128 * -(-shape[1] // 4) + c // 4) * 512 + r % 128 // 4 * 16 + r % 4 * 4 + c % 4


def writes_wrong_places(x):
    data, scales = quantizer("mxfp4")(x)
    stored = np.zeros(mxref.swizzled_shape("blackwell_scale", scales.shape), np.uint8)
    stored.flat[wrong_places(scales.shape)] = scales
    return data, stored


def reads_wrong_places(data, scales, dtype):
    return dequantizer("mxfp4")(data, scales.ravel()[wrong_places((len(data), data.shape[1] // 16))], dtype)


def clamped(q, *_):
    return np.clip(q, -448, 448)


def decodes_clamped(codes, dtype):
    values = mxref.decode(codes, "e5m2")
    return np.where(np.isfinite(values), clamped(values), values).astype(dtype)


def strikes_one_block(x):
    """Four elements of one block are a code too large, which on the first case looks like a way to break ties."""
    data, scales = quantizer("mxfp4")(x)
    codes = mxref.unpack(data, "e2m1")
    if len(x) > 3:
        codes[0, 65:69] += codes[0, 65:69] % 8 < 7
    return mxref.pack(codes, "e2m1"), scales


SUBJECTS = {}


def add(name, declared, function, wanted, **keywords):
    """`wanted` holds each cause, and after a colon any reach but ordinary."""
    found = {slug: reach or "ordinary" for slug, _, reach in (word.partition(":") for word in wanted.split())}
    SUBJECTS[name] = (*declared.split(), function, keywords, found)


FP4, SWIZZLED = "quantize mxfp4", {"scale_layout": "blackwell_scale"}
KNOWN = "ties-toward-zero scale-clamped:extreme"
add("a code for Inf", FP4, with_three_faults, f"{KNOWN} inf-lost:non-finite")
add("a non-finite corner", FP4, with_a_corner(np.isinf), f"{KNOWN} inf-lost:non-finite")
add("an ordinary corner", FP4, with_bad_codes("nearest_away", 1000, 4000), "ties-away unexplained")
add(
    "a corner of the scales",
    "quantize nvfp4",
    nvfp4_quantizer(scale=top_binade_to_448, element=with_toward_zero_ties),
    "ties-toward-zero unexplained",
)
add("codes that are right by chance", FP4, with_bad_codes("toward_zero", 0, 1e-20), "truncation unexplained:extreme")
add("a story that fits by chance", FP4, strikes_one_block, "unexplained")
add("log2 in bfloat16", FP4, quantizer("mxfp4", exponent=log2_in_bfloat16), "scale-float-log2", dtypes=["bfloat16"])
add("a flushed ratio", "quantize mxfp8_e4m3", quantizer("mxfp8_e4m3", exponent=flushed_ratio), "scale-flushed:extreme")
add("e5m2 encoded up to 448", "encode e5m2", lambda x: mxref.encode(clamped(x), "e5m2"), "clamp-too-low")
add("e5m2 blocks up to 448", "quantize mxfp8_e5m2", quantizer("mxfp8_e5m2", quotient=clamped), "clamp-too-low")
add("e5m2 decoded up to 448", "decode e5m2", decodes_clamped, "clamp-too-low")
add("a stand-in scale", "quantize nvfp4", stand_in_overflows, "zero-block-nan")
add("scales written wrongly", FP4, writes_wrong_places, "scale-layout padding-nonzero", **SWIZZLED)
add("scales read wrongly", "dequantize mxfp4", reads_wrong_places, "scale-layout", **SWIZZLED)


@pytest.mark.slow
@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.thorough(sample=2)
def test_each_cause_is_named_with_its_reach(name):
    op, format, function, keywords, wanted = SUBJECTS[name]
    assert reaches(examine(op, format, function, **ONE_DTYPE | keywords)) == wanted
