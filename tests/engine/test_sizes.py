"""`sizes=` and `--shape`."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import mxref
from conformance import strategies
from conformance._core.errors import InputError
from conformance._engine.shapes import parse_shape, require_takers
from conformance._files.saved import load_case
from tests.engine.driving import causes
from tests.harness import Engine, referee_for
from tests.ops.kernels import changed, dequantizer, quantizer, rounding

HIDDEN = {"k": [2880, 4096, 7168]}
SOUND = quantizer("mxfp4")


def run(declared, function, shapes=(), **keywords):
    """The whole quick level. Every call must be in the declared sizes."""
    engine = Engine(referee_for(*declared.split(), level="quick", dtypes=["bfloat16"], **keywords), function)
    signature, call, engine.sizes = engine.referee.signature, engine.caller.run, []

    def watched(case, *args, **kwargs):
        engine.sizes.append(sizes := signature.sizes(case))
        assert all(sizes[name] in listed for name, listed in keywords.get("sizes", {}).items()), case.label
        return call(case, *args, **kwargs)

    engine.caller.run = watched
    with np.errstate(all="ignore"):
        engine.schedule.run()
        for shape in shapes:
            engine.schedule.check_shape(parse_shape(shape))
    return engine


def gemm(a, _, b, b_scales, offsets=None):
    a, weights = a.astype(np.float32), mxref.dequantize(mxref.MXArray(mxref.unpack(b, "e2m1"), b_scales, "mxfp4"))
    if offsets is None:
        return a @ weights.T
    return np.concatenate([part @ weight.T for part, weight in zip(np.split(a, offsets[1:-1]), weights, strict=True)])


def norm(x, weight, eps, tile=1):
    x = x.astype(np.float32)
    mean = (x * x).sum(-1, keepdims=True) / np.float32(x.shape[1] + -x.shape[1] % tile)
    return SOUND(x / np.sqrt(mean + np.float32(eps)) * weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declared", "function", "sizes"),
    [
        ("quantize mxfp4", SOUND, {"rows": [1, 8], "k": [1000]}),
        ("dequantize mxfp4", dequantizer("mxfp4"), {"rows": [300], "k": [64, 96]}),
        ("encode e4m3", lambda x: mxref.encode(x, "e4m3"), {"rows": list(range(1, 40, 3)), "k": [7, 300]}),
        ("swizzle blackwell_scale", lambda data: mxref.swizzle(data, "blackwell_scale"), {"columns": [90, 224]}),
        ("rms_norm_quantize mxfp4", norm, {"rows": [5, 20], "k": [96, 320]}),
        ("gemm bf16 mxfp4", gemm, {"m": [1, 200], "n": [72], "k": [288, 352]}),
        ("grouped_gemm bf16 mxfp4", gemm, {"groups": [2, 8], "m": [16, 64], "n": [40], "k": [96]}),
    ],
)
def test_a_sound_subject_passes_in_every_listed_size(declared, function, sizes):
    engine = run(declared, function, sizes=sizes)
    assert (engine.findings, engine.schedule.gaps) == ({}, [])
    assert {name: sorted({each[name] for each in engine.sizes}) for name in sizes} == sizes


@pytest.mark.parametrize("level", ["standard", "exhaustive"])
def test_the_directed_cases_of_every_level_are_admitted(level):
    sizes = {"groups": [3], "m": [5], "k": [32]}
    referee = referee_for("grouped_gemm", "mxfp8_e4m3", "nvfp4", level=level, sizes=sizes, max_n=4)
    assert set(map(referee.signature.admits, referee.cases.directed(np.random.default_rng(0)))) == {True}


def at(k, faulty):
    return lambda x: (faulty if x.shape[1] == k else SOUND)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cause", "k"),
    [
        (quantizer("mxfp4", encode=rounding("nearest_away")), "ties-away", 2880),
        (at(4096, quantizer("mxfp4", encode=rounding("nearest_away"))), "ties-away", 4096),
        (at(7168, quantizer("mxfp4", load=lambda x: np.where(np.isnan(x), 0, x))), "nan-lost", 7168),
    ],
)
def test_a_fault_in_the_values_is_named_and_shrunk_within_the_sizes(function, cause, k):
    found = run("quantize mxfp4", function, sizes=HIDDEN).found
    assert {slug: each.shape for slug, each in found.items()} == {cause: [1, k]}
    assert np.count_nonzero(found[cause].case.arrays["x"]) <= 2


@pytest.mark.slow
def test_the_impact_is_measured_at_the_size_that_fails():
    ties_away = quantizer("mxfp4", encode=rounding("nearest_away"))
    engine = run("quantize mxfp4", at(2048, ties_away), sizes={"k": [64, 2048]}, finite=True)
    engine.schedule.confirm()
    (impact,) = engine.findings["ties-away"].impacts
    assert 0.005 < impact.share < 0.01


@pytest.mark.slow
def test_a_norm_that_counts_whole_tiles():
    found = run("rms_norm_quantize mxfp4", partial(norm, tile=128), sizes={"k": [256, 320]}, finite=True).found
    assert {slug: each.shape for slug, each in found.items()} == {"mean-count": [1, 320]}


@pytest.mark.slow
def test_a_gemm_that_drops_the_tail_of_one_listed_size():
    def whole_tiles(a, _, b, b_scales):
        return gemm(changed(a, np.s_[:, a.shape[1] // 128 * 128 :], 0), None, b, b_scales)

    found = run("gemm bf16 mxfp4", whole_tiles, sizes={"n": [48], "k": [256, 320]}, finite=True, max_m=64).found
    assert {slug: each.shape for slug, each in found.items()} == {"k-tail-dropped": [1, 48, 320]}


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "wanted"), [("rows=77,k=1248", (77, 1248)), (" K = 8224, rows=515,", (515, 8224))])
def test_a_fault_at_one_shape_needs_that_shape(shape, wanted):
    def quantize(x):
        if x.shape == wanted:
            raise MemoryError
        mx = mxref.quantize(x, "mxfp4")
        return mxref.pack(mx.codes, "e2m1"), mx.scales

    assert not run("quantize mxfp4", quantize).findings
    assert run("quantize mxfp4", quantize, [shape]).findings["exception"].first.attempt.case.arrays["x"].shape == wanted


def test_a_refused_shape_is_no_pass():
    def quantize(x):
        if len(x) == 77:
            raise NotImplementedError
        return SOUND(x)

    schedule = run("quantize mxfp4", quantize, ["rows=77", "m=3"], max_k=64).schedule
    assert schedule.gaps == ["It refused a case at --shape rows=77."]
    assert "--shape m=3 was not tried: the dimensions are rows, k." in schedule.notes


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ("64x64", "as in m=64"),
        ("k=0", "positive"),
        ("k=32,k=64", "once"),
        ("m=64", "the dimensions are rows, k"),
        ("k=33", "the nearest is 64"),
        ("rows=1000000,k=1048576", "limit"),
    ],
)
def test_bad_shapes(shape, words):
    with pytest.raises(InputError, match=words):
        require_takers([parse_shape(shape)], [referee_for("quantize", "mxfp4").subject])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"sizes": [2880]}, "expected a dict"),
        ({"sizes": {"n": [64]}}, "unknown dimension 'n'; expected one of rows, k"),
        ({"sizes": {"k": []}}, "positive integers"),
        ({"sizes": {"k": "2880"}}, "positive integers"),
        ({"sizes": {"k": [0]}}, "positive integers"),
        ({"sizes": {"rows": range(1, 10**12)}}, "over 256 sizes"),
        ({"sizes": {"k": [96]}, "k_multiple": 64}, "a multiple of 64"),
        ({"sizes": {"k": 96}, "max_k": 64}, "at most 64"),
        ({"sizes": {"k": 2**40}}, "limit"),
    ],
)
def test_bad_sizes(keywords, words):
    with pytest.raises((TypeError, ValueError), match=f"sizes: .*{words}"):
        referee_for("quantize", "mxfp4", **keywords)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(strategies.cases("quantize", "mxfp4", sizes=HIDDEN, max_rows=4))
def test_strategies_keep_to_the_sizes(inputs):
    assert inputs[0].shape[1] in HIDDEN["k"]


@pytest.mark.slow
def test_views_and_saved_cases_keep_to_the_sizes(check, replay, tmp_path):
    [record] = check("""
import conformance, mxref

SIZES = {"rows": [3], "k": [40, 72]}

@conformance.subject("encode", "e4m3", sizes=SIZES, dtypes="float32", device="cpu", strided=["row_stride"])
def flat(x):
    assert x.shape in ((3, 40), (3, 72))
    return torch.from_numpy(mxref.encode(x.as_strided(x.shape, (x.shape[1], 1)).numpy(), "e4m3"))
""")["subjects"]
    [finding] = record["findings"]
    assert (finding["cause"], finding["shape"]) == ("strides-ignored", [3, 40])
    saved = load_case(tmp_path / "out" / finding["case"])
    assert causes(replay(saved, tmp_path / "mine.py", "flat")) == ["strides-ignored"]
