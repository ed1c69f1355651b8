"""Declaring a GEMM subject, its wiring, and the cases that it gets."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import conformance
import mxref
from conformance._core.causes import RULES
from conformance._core.errors import InputError
from conformance._core.judgement import Coverage
from conformance._core.picking import seeded
from conformance._diagnosis.referee import Referee
from conformance._engine.sources import drawn_case
from conformance._operations import operation_of
from conformance._subject import collecting
from tests.gemm.harness import check, engine_for, gemm_referee, plain, values
from tests.gemm.operands import BF16
from tests.harness import directed


@pytest.mark.parametrize(
    ("formats", "keywords", "message"),
    [
        (("bf16",), {}, "formats: gemm takes one for a and one for b"),
        (("bf16", "fp5"), {}, "unknown name 'fp5'"),
        (("bf16", "mxfp4"), {"accumulator": "volta"}, "accumulator: unknown name"),
        (("bf16", "mxfp4"), {"bit_exact": True}, "bit_exact: needs accumulator"),
        (("bf16", "mxfp4"), {"pass_shape": 1}, "pass_shape: expected True or False"),
        (("bf16", "mxfp4"), {"a_scale_layout": "blackwell_scale"}, "a_scale_layout: bf16 has no scales"),
        (("bf16", "mxfp4"), {"b_layout": "blackwell_scale"}, "b_layout: blackwell_scale holds scales"),
        (("bf16", "mxfp4"), {"b_scale_layout": "diagonal"}, "b_scale_layout: unknown name"),
        (("bf16", "mxfp4"), {"max_k": 16}, "max_k: expected at least k_multiple"),
        (("bf16", "mxfp4"), {"n_multiple": 0}, "n_multiple: expected a positive integer"),
        (("bf16", "mxfp4"), {"allow": "crash"}, "allow: unknown name 'crash'"),
        (("bf16", "mxfp4"), {"max_groups": 4}, "max_groups: not a keyword"),
    ],
)
def test_bad_declarations_are_named(formats, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conformance.subject("gemm", *formats, **keywords)


def test_a_declaration_is_canonical_and_accepts_itself():
    referee = gemm_referee("BFloat16", "NVFP4", accumulator="Hopper_FP8, promote=128", allow="narrow-sum")
    subject = referee.subject
    assert (subject.formats, subject.k_multiple) == (("bf16", "nvfp4"), 16)
    assert subject.options == {"accumulator": "hopper_fp8,promote=128", "allow": ["narrow-sum"]}
    assert operation_of(subject).subject == subject
    assert set(referee.operation.allowable) <= set(RULES)


def test_the_call_has_packed_data_layouts_tensor_scales_and_the_shape():
    layouts = {"a_scale_layout": "blackwell_scale", "b_layout": "hopper_value_mma3"}
    referee = gemm_referee("nvfp4", "nvfp4", op="grouped_gemm", pass_shape=True, **layouts)
    case = referee.cases.ordinary(np.random.default_rng(0))
    call, arrays, (groups, m, n, k) = referee.signature.call(case), case.arrays, referee.signature.shape(case)
    expected = (
        mxref.pack(arrays["a"], "e2m1"),
        mxref.swizzle(arrays["a_scales"], "blackwell_scale", offsets=arrays["offsets"]),
        mxref.swizzle(mxref.pack(arrays["b"], "e2m1"), "hopper_value_mma3"),
        arrays["b_scales"],
        arrays["offsets"],
    )
    for operand, array in zip(call.args, expected, strict=True):
        np.testing.assert_array_equal(operand.array, array, strict=True)
    assert [operand.viewable for operand in call.args] == [True, False, False, True, False]
    assert [call.kwargs[name] for name in "mnk"] == [m, n, k]
    assert [call.kwargs[f"{side}_tensor_scale"].array.shape for side in "ab"] == [(), (groups,)]


def test_an_accumulator_may_depend_on_the_shape():
    def model(m, n, k):
        return f"hopper_16bit,split={32 * m}"

    def judged(summed_as):
        with collecting() as found:
            conformance.subject("gemm", "bf16", "bf16", accumulator=model, bit_exact=True)(
                lambda a, _, b, __: mxref.gemm(a, b, accumulator=summed_as(len(a), len(b), a.shape[1]))
            )
        referee = Referee(found[0].subject, "quick")
        tensor = np.random.default_rng(0).standard_normal((12, 400)).astype(np.float32)
        case = next(iter(referee.cases.from_data(tensor, np.random.default_rng(0))))
        call = referee.signature.call(case)
        return referee.judge(case, found[0].instrumented(*(x and x.array for x in call.args), **call.kwargs)).mismatch

    assert judged(model) is None
    assert judged(lambda m, n, k: "hopper_16bit") is not None


@pytest.mark.parametrize("left_alone", [False, True])
def test_narrow_reductions_in_cublas_are_off_during_a_call(left_alone):
    def granted():
        matmul = torch.backends.cuda.matmul
        return [matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction]

    with collecting() as found:
        conformance.subject("gemm", "bf16", "bf16", torch_reductions=left_alone)(granted)
    assert found[0].instrumented() == [left_alone] * 2
    assert granted() == [True, True]


@pytest.mark.parametrize(
    ("function", "slug"),
    [
        (plain, None),
        (lambda a, b: plain(a, b) * 2, None),
        (lambda a, b: plain(b, a), "output-transposed"),
        (lambda a, b: plain(a, b).ravel(), "wrong-shape"),
        (lambda a, b: plain(a, b).astype(np.int32), "wrong-dtype"),
        (lambda a, b: plain(a, values(b)[:, np.arange(64) ^ 1]), "nibbles-swapped"),
        (lambda a, b: plain(a, values(b).reshape(-1, 2, 16, 2).mT.reshape(-1, 64)), "lanes-permuted"),
    ],
)
def test_wiring_hints(function, slug):
    engine = engine_for(function, "bf16", "mxfp4", identify=False)
    referee, case = engine.referee, engine.referee.cases.wiring()
    outputs = engine.caller.probe(case)
    assert getattr(referee.miswired(case, outputs), "slug", None) == slug
    assert referee.miswired(case, outputs * 2).slug == "wrong-count"
    assert engine.mismatch(case, ()).wrong == 16 * 32


def test_the_directed_cases_hold_what_the_manual_lists():
    referee = engine_for(plain, "mxfp8", "mxfp4", identify=False).referee
    cases, coverage = list(directed(referee)), Coverage()
    m, n, k = (set(sizes) for sizes in zip(*(referee.signature.shape(case) for case in cases), strict=True))
    assert {*range(1, 130), 255, 256, 257, 300, 513} <= m & n
    assert {*range(32, 1100, 32), 2880} <= k
    assert {"identity × identity", "all ones", "one changed element", "one changed scale"} <= {c.label for c in cases}
    for side in "ab":
        swept = [case.arrays[f"{side}_scales"] for case in cases if case.label == "every scale byte"]
        assert set(np.concatenate(swept, axis=None)) == set(range(255))
    for case in cases[:60]:
        referee.cover(case, coverage)
    assert coverage.scale_bytes.all()
    assert coverage.codes.all()
    assert coverage.value_classes.keys() >= {"subnormal", "NaN", "zero"}


def test_groups_are_mixed_empty_single_rows_and_many():
    referee = gemm_referee("bf16", "mxfp4", op="grouped_gemm")
    cases = itertools.takewhile(lambda case: case.label != "every code", directed(referee, "standard"))
    sizes = [np.diff(case.arrays["offsets"]).tolist() for case in cases]
    assert {1, 2, 33, 256} <= {len(each) for each in sizes}
    assert [3, 0, 2] in sizes
    assert [1] * 9 in sizes


@pytest.mark.parametrize("op", ["gemm", "grouped_gemm"])
@pytest.mark.parametrize("level", ["quick", "standard"])
def test_declared_sizes_are_respected(op, level):
    limits = {"m_multiple": 8, "n_multiple": 24, "k_multiple": 48, "max_m": 40, "max_n": 50, "max_k": 100}
    referee = gemm_referee(
        "fp16", "nvfp4", op=op, level=level, finite=True, **limits, **({"max_groups": 3} if op != "gemm" else {})
    )
    rng = np.random.default_rng(0)
    cases = [
        referee.cases.wiring(),
        *directed(referee, level),
        referee.cases.ordinary(rng),
        *(drawn_case(referee, seeded(rng)) for _ in range(9)),
    ]
    for case in [*cases, *referee.cases.from_data(rng.standard_normal((7, 5)).astype(BF16), rng)]:
        *groups, m, n, k = referee.signature.shape(case)
        assert (m in (8, 16, 24, 32, 40), n in (24, 48), k in (48, 96), groups <= [3]) == (True,) * 4, case.label
        assert not np.any(case.arrays.get("offsets", 0) % 8)
        assert np.isfinite(case.arrays["a"]).all()
        assert (case.arrays["b_scales"] < 0x7F).all()


def test_quick_asks_for_few_variants_of_a_triton_kernel():
    referee, rng = gemm_referee("bf16", "mxfp4", level="quick"), np.random.default_rng(0)
    ordinary = [referee.cases.ordinary(rng) for _ in range(20)]
    cases = [
        referee.cases.wiring(),
        *directed(referee, "quick"),
        *ordinary,
        *(drawn_case(referee, seeded(rng)) for _ in range(20)),
    ]
    assert len({tuple((size == 1, size % 16 == 0) for size in referee.signature.shape(case)) for case in cases}) == 3


def test_a_subject_that_refuses_small_tiles_still_gets_the_value_cases():
    def only_whole_tiles(a, b):
        if a.shape[0] % 128 or b.shape[0] % 128:
            raise NotImplementedError
        return plain(a, values(b) * np.repeat(b.scales != 0, 32, axis=1))

    assert check(engine_for(only_whole_tiles, "bf16", "mxfp4", level="quick")) == {"scale-zero-as-zero"}


def test_empty_axes_are_opt_in():
    sizes = {
        empty: {
            referee.signature.shape(case).index(0)
            for case in directed(referee, "quick")
            if 0 in referee.signature.shape(case)
        }
        for empty in (False, True)
        for referee in [gemm_referee("bf16", "mxfp4", empty=empty)]
    }
    assert sizes == {False: set(), True: {0, 1, 2}}


@pytest.mark.parametrize(
    "arrays",
    [
        {"a": np.zeros((3, 32), np.float32)},
        {"b": np.full((1, 32, 64), 16, np.uint8)},
        {"b_scales": np.zeros((1, 32, 3), np.uint8)},
        {"b_tensor_scale": np.float32(1).reshape(())},
        {"offsets": np.int32([0, 15])},
    ],
)
def test_an_edited_case_is_refused(arrays):
    referee = gemm_referee("bf16", "nvfp4", op="grouped_gemm")
    case = referee.cases.wiring()
    with pytest.raises(InputError, match=f"{next(iter(arrays))}: expected"):
        referee.signature.call(replace(case, arrays={**case.arrays, **arrays}))
    with pytest.raises(InputError, match="the case's state"):
        referee.restore({"models": [[1, "exact"]]})
