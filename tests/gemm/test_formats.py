"""GEMMs with float scales, tiles and zero points: where the scales enter, and what goes wrong with them."""

import numpy as np
import pytest

import mxref
from tests.gemm.harness import changed, check, engine_for, plain, values
from tests.gemm.operands import BF16
from tests.gemm.sums import F32, parts
from tests.harness import Engine, directed, referee_for

GROUP, TILE, ROW, TENSOR = (f"e4m3:{block}:float32" for block in ("1x128", "128x128", "row", "tensor"))
INT4 = "uint4:1x128:float16:zero_point"
DENSE = {"exact random data", "exact random data under powers of two", "several tiles of scales"}
SCALES = {"any scales", "zero scales"}
PROMOTED = "hopper_fp8,promote=128"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formats", "model", "dtype"),
    [
        ((GROUP, TILE), f"{PROMOTED},scales=fma", F32),
        ((GROUP, GROUP), f"{PROMOTED},scales=fma,scale_order=a_first", F32),
        ((ROW, ROW), f"{PROMOTED},scales=last,scale_order=b_first", F32),
        ((TENSOR, TENSOR), f"{PROMOTED},scales=last", F32),
        ((GROUP, TILE), f"{PROMOTED},scales=add", BF16),
        (("fp16", INT4), "hopper_16bit,operands=fp16", np.float16),
        (("int8:row:float32",) * 2, "exact,scales=last,scale_order=a_first", F32),
    ],
)
def test_where_the_scales_enter_is_identified(formats, model, dtype):
    found = engine_for(lambda a, b: mxref.gemm(a, b, dtype, model), *formats, level="quick")
    assert not check(found, most_elements=200_000)
    assert found.referee.describe()["accumulator"] == model


def by_ratios(a, b):
    """The total is kept in units of the current block's scales."""
    (ea, _, sa, _), (eb, _, sb, _) = (parts(x, a.shape[1]) for x in (a, b))
    total, scale = F32(0), F32(1)
    for k in range(0, a.shape[1], 128):
        scale, before = sa[:, k, None] * sb[:, k], scale
        total = total * (before / scale) + ea[:, k : k + 128] @ eb[:, k : k + 128].T
    return total * scale


def in_16_bits(formula):
    def product(a, b):
        codes, zeros, scales = (part.astype(a.dtype) for part in parts(b, a.shape[1])[:3])
        return plain(a, formula(codes, zeros, scales)).astype(a.dtype)

    return product


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "formats", "labels"),
    [
        (by_ratios, (GROUP, TILE), DENSE | {"any scales", "random data under scales from the data"}),
        (in_16_bits(lambda q, z, s: (q - z) * s), ("bf16", INT4), DENSE | SCALES),
        (in_16_bits(lambda q, z, s: q * s - z * s), ("fp16", INT4), DENSE | SCALES | {"every code", "any codes"}),
        (in_16_bits(lambda q, z, s: (q - 8) * s.astype(F32) + (8 - z) * s), ("fp16", INT4), SCALES),
        (lambda a, b: plain(values(a).astype(BF16), values(b).astype(BF16)), (GROUP, TILE), DENSE | SCALES),
    ],
)
def test_other_lawful_ways_to_scale_pass(function, formats, labels):
    assert not check(engine_for(function, *formats, identify=False), labels, 150_000)


def with_scales(x, change):
    return changed(x, scales=np.ascontiguousarray(change(x.scales)).astype(x.scales.dtype))


def in_b(change):
    return lambda a, b: plain(a, with_scales(b, change))


def as_fnuz(x):
    return mxref.MXArray(x.codes, x.scales, x.format.replace("e4m3", "e4m3fnuz"))


def scrambled(scales):
    return scales.ravel()[(np.arange(scales.size) * 5 + 3) % scales.size].reshape(scales.shape)


def with_scales_multiplied_in_bfloat16(a, b):
    (ea, _, sa, _), (eb, _, sb, _) = (parts(x, a.shape[1]) for x in (a, b))
    return ea @ eb.T * (sa[:, :1] * sb[:, 0]).astype(BF16).astype(F32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slug", "function", "formats"),
    [
        ("scales-misplaced", in_b(lambda s: s[:1].repeat(len(s), 0)), (GROUP, TILE)),
        ("scales-misplaced", in_b(lambda s: s.T.reshape(s.shape)), (GROUP, TILE)),
        ("scales-misplaced", in_b(lambda s: np.roll(s, 1, 0)), (ROW, ROW)),
        ("scales-misplaced", in_b(scrambled), ("bf16", "int4:1x32:bfloat16")),
        ("scale-mantissa-lost", in_b(lambda s: (s.view(np.int32) & -(1 << 23)).view(F32)), (GROUP, TILE)),
        ("narrow-intermediate", in_b(lambda s: s.astype(BF16)), (GROUP, GROUP)),
        ("narrow-intermediate", with_scales_multiplied_in_bfloat16, (ROW, ROW)),
        ("k-tail-dropped", lambda a, b: plain(a[:, :-32], values(b)[:, :-32]), ("fp16", INT4)),
        ("scale-bias", in_b(lambda s: s / 2), (GROUP, GROUP)),
        ("scales-ignored", in_b(np.ones_like), (TENSOR, TENSOR)),
        ("wrong-element", lambda a, b: plain(a, as_fnuz(b)), (GROUP, GROUP)),
        (
            "zero-point-off-by-one",
            lambda a, b: plain(a, changed(b, zero_points=b.zero_points + 1 & 15)),
            ("fp16", INT4),
        ),
        (
            "zero-points-misplaced",
            lambda a, b: plain(a, changed(b, zero_points=scrambled(b.zero_points))),
            ("fp16", INT4),
        ),
    ],
)
@pytest.mark.thorough(sample=3)
def test_a_fault_is_named(slug, function, formats):
    assert check(engine_for(function, *formats, identify=False), DENSE | {"any scales"}, 120_000) == {slug}


@pytest.mark.parametrize(
    ("formats", "change", "found"),
    [
        (("bf16", "int4:1x32:float16"), np.abs, {"scale-sign-lost"}),
        (("int8:row:float32",) * 2, lambda scales: np.maximum(scales, 0), {"scale-sign-lost"}),
        (("fp16", INT4), np.copy, set()),
        ((GROUP, TILE), np.abs, set()),
    ],
)
def test_only_integers_have_negative_scales(formats, change, found):
    engine = engine_for(in_b(change), *formats, identify=False, level="quick")
    assert check(engine, {"negative scales", "any scales"}) == found
    assert all(finding.rank.reach == "ordinary" for finding in engine.findings.values())


def test_scales_with_all_their_bits_hide_no_bits_of_the_bias():
    def kernel(a, a_scales, b, b_scales, bias):
        return a.view(np.int8).astype(F32) @ b.view(np.int8).T * a_scales * b_scales.T + bias.astype(BF16).astype(F32)

    engine = Engine(referee_for("gemm", *["int8:row:float32"] * 2, level="quick", bias=True), kernel)
    engine.schedule.start()
    assert check(engine, {"a bias with all its bits"}) == {"narrow-intermediate"}


@pytest.mark.parametrize(("format", "period"), [(TILE, 1), (TENSOR, 1), ("e4m3:128x128:e8m0", 1), (TENSOR, 4)])
@pytest.mark.thorough(sample=2)
def test_each_group_has_scales_of_its_own(format, period):
    def first_scales(a, b, offsets):
        weights = values(changed(b, scales=b.scales[np.arange(len(b.scales)) % period]))
        return np.concatenate(list(map(plain, np.split(values(a), offsets[1:-1]), weights)))

    found = engine_for(first_scales, GROUP, format, op="grouped_gemm", identify=False)
    assert check(found, {"mixed groups" if period == 1 else "one-row groups"}, 200_000) == {"group-scales-shared"}


@pytest.mark.slow
def test_one_output_just_past_its_bound_is_no_misread_code():
    found = engine_for(plain, ROW, "e4m3:row:bfloat16", identify=False)
    case = found.referee.cases.using(np.random.default_rng(0)).exact(19, 21, 512).case()
    (out,) = found.caller.probe(case)
    out[3, 4] += 1.01 * (found.mismatch(case, (out + 1e6,)).detail.lawful.high[3, 4] - out[3, 4])
    causes = found.referee.causes(case, found.mismatch(case, (out,)), found.caller.probe)
    assert {cause.slug for cause in causes} <= {"unexplained", "narrow-sum", "narrow-intermediate", "rows-interfere"}


@pytest.mark.slow
@pytest.mark.thorough
def test_a_rows_scale_that_is_applied_after_the_output_is_rounded():
    def gemm(a, a_scales, b, b_scales):
        sums = mxref.decode(a, "e4m3") @ mxref.decode(b, "e4m3").T
        return (sums * a_scales).astype(b_scales.dtype) * b_scales.T

    sizes = {"n_multiple": 256, "max_n": 256, "k_multiple": 512, "max_k": 1024}
    engine = Engine(referee_for("gemm", ROW, "e4m3:row:bfloat16", level="quick", **sizes), gemm)
    engine.schedule.start()
    # The bound excuses nearly every such output. One of these cases has one that it does not.
    assert engine.check(directed(engine.referee, "quick")) == {"narrow-intermediate"}
    assert "before the last scale" in engine.findings["narrow-intermediate"].failure.cause.summary
