"""Sound kernels pass in every lawful form, and the judges are as sharp as they claim."""

import numpy as np
import pytest

import mxref
from conformance._core.picking import seeded
from conformance._engine.sources import drawn_case
from tests.gemm.harness import check, engine_for, plain, values
from tests.gemm.operands import BF16
from tests.harness import directed

LONG = {"every small size", "sizes around tile edges", "large sizes"}


def dequantized(x, dtype):
    return (mxref.dequantize(x, dtype) if isinstance(x, mxref.MXArray) else x).astype(np.float32)


def float32_matmul(a, b):
    return dequantized(a, np.float32) @ dequantized(b, np.float32).T


def bfloat16_first(a, b):
    return dequantized(a, BF16) @ dequantized(b, BF16).T


def scales_last(a, b):
    """Bare elements are multiplied, and the scales go on each block's float32 sum, one after the other."""
    total = np.zeros((a.shape[0], b.shape[0]), np.float32)
    formats = [mxref.get_format(x.format) if isinstance(x, mxref.MXArray) else None for x in (a, b)]
    left, right = (
        np.ldexp(mxref.decode(x.codes, format.element), format.element_exponent) if format else x.astype(np.float32)
        for x, format in zip((a, b), formats, strict=True)
    )
    for k in range(0, a.shape[1], 16):
        part = left[:, k : k + 16] @ right[:, k : k + 16].T
        for x, format, axis in zip((a, b), formats, (1, 0), strict=True):
            if format:
                part *= np.expand_dims(mxref.decode(x.scales[:, k // format.block_size], format.scale), axis)
        total += part
    for x in (a, b):
        total *= getattr(x, "tensor_scale", None) or np.float32(1)
    return total


def ampere(a, b):
    return mxref.gemm(a, b, accumulator="ampere_16bit,split=96")


SOUND = [
    (float32_matmul, "bf16", "mxfp4", np.float32),
    (float32_matmul, "nvfp4", "nvfp4", np.float32),
    (float32_matmul, "e4m3", "e5m2", BF16),
    (bfloat16_first, "mxfp8_e5m2", "mxfp8_e4m3", np.float32),
    (bfloat16_first, "nvfp4", "nvfp4", BF16),
    (scales_last, "mxfp8_e4m3", "mxfp4", np.float32),
    (scales_last, "bf16", "mxint8", BF16),
    (scales_last, "fp16", "nvfp4", np.float16),
    (ampere, "mxfp6_e2m3", "mxfp6_e3m2", np.float16),
    (plain, "fp16", "fp16", np.float16),
    (plain, "uint8", "bf16", np.float64),
]


@pytest.mark.slow
@pytest.mark.parametrize(("function", "a_format", "b_format", "dtype"), SOUND)
@pytest.mark.thorough(sample=2)
def test_sound_kernels_pass(function, a_format, b_format, dtype):
    found = engine_for(lambda a, b: function(a, b).astype(dtype), a_format, b_format, k_multiple=1, max_k=1024)
    rng = np.random.default_rng(0)
    cases = [
        case for i, case in enumerate(directed(found.referee, "standard")) if case.label not in LONG or i % 16 == 0
    ]
    for case in [
        *cases,
        *directed(found.referee, "quick"),
        *(drawn_case(found.referee, seeded(rng)) for _ in range(6)),
    ]:
        assert found.mismatch(case) is None, case.label
    folds = function is bfloat16_first and a_format == "nvfp4"
    assert ("tensor_scale" in found.referee.describe()) == folds


def judged_outputs(found, case):
    judgement = found.referee.judge(case, found.caller.probe(case))
    assert judgement.mismatch is None
    return judgement.judged_by


@pytest.mark.parametrize(
    ("formats", "accumulator", "dtype"),
    [
        (("bf16", "mxfp4"), "ampere_16bit", np.float32),
        (("nvfp4", "nvfp4"), "hopper_16bit", BF16),
        (("mxfp8", "mxfp8_e5m2"), "hopper_fp8", np.float32),
        (("e4m3", "e5m2"), "ada_fp8", np.float16),
        (("fp16", "fp16"), "hopper_fp16", np.float16),
        (("int8", "uint8"), "exact", np.int32),
    ],
)
def test_exact_cases_are_exact_in_the_declared_accumulator(formats, accumulator, dtype):
    found = engine_for(
        lambda a, b: mxref.gemm(a, b, dtype, accumulator),
        *formats,
        identify=False,
        accumulator=accumulator,
        max_m=20,
        max_n=20,
    )
    cases = [case for case in directed(found.referee, "standard") if case.label in LONG]
    counts = [judged_outputs(found, case) for case in cases[::-12]]
    assert sum(each["bound"] for each in counts) < 0.02 * sum(each["exact"] for each in counts)


def test_every_scale_byte_gives_a_normal_result():
    found = engine_for(plain, "mxfp4", "mxfp8", identify=False)
    for case in directed(found.referee, "standard"):
        if case.label == "every scale byte":
            assert (np.abs(np.log2(np.abs(found.caller.probe(case)[0].diagonal()))) < 12).all()
            assert judged_outputs(found, case)["exact"] == 128 * 128
        elif case.label in LONG:
            break


@pytest.mark.parametrize(("share", "wrong"), [(0.95, 0), (-0.95, 0), (1.1, 1), (-1.1, 1)])
def test_rounded_data_is_held_to_the_bound(share, wrong):
    def pushed(a, b):
        bound = mxref.error_bound(a, b, np.float64, "ampere_16bit,terms=4")
        return (mxref.gemm(a, b, np.float64) + share * bound).astype(np.float32)

    found, rng = engine_for(pushed, "bf16", "bf16", identify=False, level="quick"), np.random.default_rng(0)
    case = next(iter(found.referee.cases.from_data(rng.standard_normal((32, 512)), rng)))
    assert getattr(found.mismatch(case), "wrong", 0) == wrong * 12 * 32


def test_a_sample_of_a_large_product_meets_every_tile_row_and_column():
    found = engine_for(plain, "bf16", "mxfp4", identify=False)
    case = next(c for c in directed(found.referee, "standard") if len(c.arrays["a"]) == 1031)
    (right,) = found.caller.probe(case)
    mismatch = found.mismatch(case, (right + 1,))
    seen = mismatch.detail.wrong
    assert mismatch.wrong == mismatch.compared < right.size / 6
    assert seen.any(axis=0).all()
    assert seen.any(axis=1).all()
    edges = [np.arange(0, size, 16) for size in seen.shape]
    assert np.logical_or.reduceat(np.logical_or.reduceat(seen, edges[0]), edges[1], axis=1).all()


def test_values_beyond_float32_are_not_judged():
    found = engine_for(plain, "bf16", "mxfp4", identify=False)
    case = found.referee.cases.wiring()
    scales = case.arrays["b_scales"].copy()
    scales[0] = 254
    case = case.with_arrays(b_scales=scales)
    (out,) = found.caller.probe(case)
    out[:, 0] = 7
    assert found.mismatch(case, (out,)) is None
    out[0, 1] += 1
    assert found.mismatch(case, (out,)).wrong == 1


def test_a_declared_flush_is_lawful():
    def flushing(a, b):
        left, right, least = values(a), values(b), 2.0**-126
        out = plain(left * ~(np.abs(left) < least), right * ~(np.abs(right) < least))
        return out * ~(np.abs(out) < least)

    labels = {"every code", "subnormal values", "subnormal results", "every scale byte"}
    assert check(engine_for(flushing, "bf16", "mxfp4", identify=False), labels) == {"subnormals-flushed"}
    assert not check(engine_for(flushing, "bf16", "mxfp4", identify=False, allow="subnormals-flushed"), labels, 10**6)
