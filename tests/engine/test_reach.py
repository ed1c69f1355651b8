"""A finding's reach is settled by trying, and an ordinary one says how much it changes."""

import itertools

import numpy as np
import pytest

import mxref
from conformance._core.case import Case
from conformance._core.errors import InputError
from conformance._core.picking import seeded
from conformance._core.reach import Rank, parse_reaches, rank_of, tamed
from conformance._engine.impact import measure_impacts
from tests.harness import Engine, directed, examine, referee_for
from tests.ops.kernels import BF16, F32, dequantizer, quantizer, rounding

ONE_DTYPE = {"dtypes": ["float32"]}


def block(*values):
    return Case({"x": np.array([[*values, *[0] * (32 - len(values))]], F32)})


def reaches(engine):
    return {slug: finding.rank.reach for slug, finding in engine.findings.items()}


@pytest.mark.parametrize(
    ("case", "reach"),
    [
        (block(0, -(2.0**-24), 2.0**15), "ordinary"),
        (block(1).with_views({"x": "misaligned"}), "view"),
        (block(1, 2.0**-25), "extreme"),
        (block(-32769).with_views({"x": "transposed"}), "extreme"),
        (block(1e30, np.inf), "non-finite"),
        (block(np.nan), "non-finite"),
    ],
)
def test_the_reach_of_floats(case, reach):
    assert rank_of(referee_for("quantize", "mxfp4").signature, case).reach == reach


@pytest.mark.parametrize(
    ("code", "scale", "reach"),
    [(2, 103, "ordinary"), (2, 102, "extreme"), (0, 0, "ordinary"), (0, 254, "extreme"), (0, 255, "non-finite")],
)
def test_codes_count_by_their_values(code, scale, reach):
    case = Case({"codes": np.full((1, 32), code, np.uint8), "scales": np.full((1, 1), scale, np.uint8)})
    assert rank_of(referee_for("dequantize", "mxfp4").signature, case).reach == reach


@pytest.mark.parametrize(
    ("declared", "keywords"),
    [
        (("encode", "e8m0"), {}),
        (("decode", "e8m0"), {}),
        (("decode", "e5m2"), {}),
        (("quantize", "nvfp4"), {"k_multiple": 1}),
        (("dequantize", "nvfp4"), {"tensor_scale": "divisor"}),
        (("dequantize", "mxfp8_e5m2"), {}),
        (("gemm", "bf16", "mxfp4"), {}),
        (("grouped_gemm", "e4m3", "nvfp4"), {}),
        (("swizzle", "blackwell_scale"), {}),
    ],
)
def test_any_case_can_be_made_ordinary(declared, keywords):
    referee, pick = referee_for(*declared, level="quick", **keywords), seeded(np.random.default_rng(0))
    signature, cases = referee.signature, referee.cases
    assert rank_of(signature, cases.wiring()) == Rank.ORDINARY
    drawn = (cases.drawn(pick, cases.classes) for _ in range(20))
    for case in itertools.chain(directed(referee, "quick"), drawn):
        other = tamed(signature, case)
        assert rank_of(signature, other) == Rank.ORDINARY
        assert signature.call(other) and signature.shape(other) == signature.shape(case)
        if rank_of(signature, case) == Rank.ORDINARY:
            assert all(other.arrays[name].tobytes() == array.tobytes() for name, array in case.arrays.items())


def scrambling(where):
    """A fault that has no model: some blocks' codes are scrambled."""

    def quantize(x):
        data, scales = quantizer("mxfp8_e4m3")(x)
        hit = where(np.abs(x.astype(F32)).reshape(len(x), -1, 32).max(-1)).repeat(32, axis=1)
        return np.where(hit, data ^ (data >> 3 & 7), data), scales

    return quantize


@pytest.mark.parametrize(
    ("where", "reach"),
    [
        (lambda amax: amax > 2.0**14, "ordinary"),
        (lambda amax: amax > 2.0**16, "extreme"),
        (lambda amax: amax < 2.0**-22, "ordinary"),
        (lambda amax: amax < 2.0**-30, "extreme"),
    ],
)
@pytest.mark.thorough(sample=2)
def test_the_first_failing_case_does_not_settle_the_reach(where, reach):
    engine = Engine(referee_for("quantize", "mxfp8_e4m3", level="quick", **ONE_DTYPE), scrambling(where))
    engine.check([block(3e38, 2e38), block(3e-35, 2e-35)])
    assert set(reaches(engine).values()) == {reach}


def test_a_later_case_makes_a_finding_more_ordinary():
    function = scrambling(lambda amax: (amax > 1e30) | (amax == 97))
    engine = Engine(referee_for("quantize", "mxfp8_e4m3", level="quick", **ONE_DTYPE), function)
    engine.check([block(3e38, 2e38)])
    assert reaches(engine) == {"unexplained": "extreme"}
    engine.check([block(97, 50), block(np.nan), block(3e38, 2e38)])
    assert reaches(engine) == {"unexplained": "ordinary"}
    assert np.abs(engine.found["unexplained"].case.arrays["x"]).max() == 97


def test_one_cause_has_the_reach_that_it_has_in_this_subject():
    def flushing(limit):
        return quantizer("mxfp4", load=lambda x: np.where(np.abs(x) < limit(x), 0, x))

    of_float32 = examine("quantize", "mxfp4", flushing(lambda x: 2.0**-126), **ONE_DTYPE)
    of_float16 = examine("quantize", "mxfp4", flushing(lambda x: 2.0**-14), dtypes=["float16"])
    assert (reaches(of_float32), reaches(of_float16)) == ({"input-flushed": "extreme"}, {"input-flushed": "ordinary"})


def test_a_dequantizer_has_a_reach_for_each_fault():
    function = dequantizer("mxfp4", scale=lambda s, byte: np.where(byte == 0, 0, np.where(byte == 255, 1, s)))
    engine = examine("dequantize", "mxfp4", function, **ONE_DTYPE)
    assert reaches(engine) == {"scale-zero-as-zero": "extreme", "scale-nan-as-number": "non-finite"}


def test_an_ordinary_finding_says_what_it_changes():
    engine = examine("quantize", "mxfp4", quantizer("mxfp4", encode=rounding("nearest_away")), dtypes=["bfloat16"])
    # Of 4, 5, 0 and 0 the tie becomes 6 in place of 4. The right values have a root mean square of √8.
    measure_impacts(engine.collector, {"weight": np.tile(np.array([4, 5, 0, 0], BF16), (4, 16))}, 60)
    model_like, own = engine.findings["ties-away"].impacts
    x = np.random.default_rng(5).standard_normal((64, 1024)).astype(BF16)
    share = (mxref.quantize(x, "mxfp4").codes != mxref.quantize(x, "mxfp4", rounding="nearest_away").codes).mean()
    assert model_like.share == pytest.approx(share, rel=0.3)
    assert (own.on, own.changed, own.compared) == ("data", 64, 256)
    assert own.mean == own.largest == pytest.approx(2 / 8**0.5)


def test_a_gemm_says_what_it_changes():
    def gemm(a, _, b, __):
        result = (a.astype(np.float64) @ b.astype(np.float64).T).astype(F32)
        result[::2] = 0
        return result

    engine = Engine(referee_for("gemm", "bf16", "bf16", level="quick"), gemm)
    engine.check(directed(engine.referee, "quick"))
    measure_impacts(engine.collector, {}, 60)
    (finding,) = engine.findings.values()
    assert (finding.rank, finding.impacts[0].share) == (Rank.ORDINARY, pytest.approx(0.5, abs=0.02))
    assert 0.3 < finding.impacts[0].mean < 1


def test_reaches_are_named_in_any_order():
    assert (
        parse_reaches("--fail-on", "View, ordinary") == parse_reaches("x", ["ordinary", "view"]) == ("ordinary", "view")
    )
    for text in ("", "ordinary,", "nan"):
        with pytest.raises(InputError, match="--fail-on: expected one or more of ordinary, view, extreme, non-finite"):
            parse_reaches("--fail-on", text)


@pytest.mark.slow
def test_a_run_records_each_reach(check):
    source = """
@subject()
def rare(x):
    if not x.isfinite().all():
        raise ValueError("not finite")
    return quantize(x.as_strided(x.shape, (x.shape[1], 1)))
"""
    (subject,) = check(source)["subjects"]
    found = {finding["cause"]: finding["reach"] for finding in subject["findings"]}
    assert (found, subject["finished"]) == ({"exception": "non-finite", "strides-ignored": "view"}, True)
