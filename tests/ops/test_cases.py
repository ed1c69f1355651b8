"""The directed cases hold what they claim to, and the evidence shows what went wrong."""

import re

import numpy as np
import pytest

import mxref
from conformance._core.case import bits_of
from conformance._core.causes import OF_CALLS, RULES
from conformance._core.judgement import Coverage
from tests.catalogue.answers import ANSWERS
from tests.fused import test_fused_causes
from tests.gemm import test_diagnosis
from tests.harness import directed, examine, referee_for
from tests.ops import test_causes, test_float_scales, test_formats, test_hidden_causes, test_wiring
from tests.ops.kernels import BF16, F16, dequantizer, quantizer, rounding


def cases_of(op, format, seed=0, **keywords):
    return list(directed(referee_for(op, format, **keywords), seed=seed))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("op", "format"), [("encode", "e4m3"), ("quantize", "mxfp4")])
def test_every_finite_16_bit_input_is_tried(op, format, dtype):
    seen = np.zeros(1 << 16, bool)
    for case in cases_of(op, format, dtypes=dtype):
        seen[bits_of(case.arrays["x"])] = True
    with np.errstate(invalid="ignore"):
        assert seen[~np.isnan(np.arange(1 << 16, dtype=np.uint16).view(BF16 if dtype == "bfloat16" else F16))].all()


@pytest.mark.parametrize(("format", "scales"), [("mxfp4", 256), ("mxfp8_e5m2", 256), ("nvfp4", 128)])
def test_every_code_meets_every_scale_and_every_lane(format, scales):
    kind = mxref.get_format(format)
    pairs, lanes = np.zeros((1 << kind.element.bits, 256), bool), np.zeros((1 << kind.element.bits, 16), bool)
    for case in cases_of("dequantize", format, dtypes="float16"):
        codes = case.arrays["codes"]
        pairs[codes, np.repeat(case.arrays["scales"], kind.block_size, 1)] = True
        lanes[codes, np.arange(codes.shape[1]) % 16] = True
    assert pairs[:, :scales].all() and lanes.all()


def test_every_tie_meets_every_lane_and_sign():
    seen = np.zeros((2, 7, 32), bool)
    for case in cases_of("quantize", "mxfp4", dtypes="float32", finite=True):
        x = case.arrays["x"].astype(np.float64)
        scaled = x / np.repeat(mxref.decode(mxref.quantize(x, "mxfp4").scales, "e8m0"), 32, 1)
        for index, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
            for sign in (0, 1):
                seen[sign, index, np.nonzero(scaled == tie * (1 - 2 * sign))[1] % 32] = True
    assert seen.all()


def test_sizes_meet_every_remainder():
    shapes = np.array([case.arrays["x"].shape for case in cases_of("quantize", "mxfp8_e4m3", k_multiple=1)])
    for sizes, modulus in ((shapes[:, 0], 128), (shapes[:, 1], 32), (-(-shapes[:, 1] // 32), 64)):
        assert len(np.unique(sizes % modulus)) == modulus
    assert shapes.max(axis=0).min() > 65535


@pytest.mark.parametrize(
    ("op", "format"),
    [("quantize", "nvfp4"), ("dequantize", "mxfp8_e4m3"), ("encode", "e5m2"), ("swizzle", "cdna4_scale")],
)
def test_declared_limits_hold(op, format):
    limits = {"k_multiple": 48, "row_multiple": 3, "max_rows": 40, "max_k": 200}
    referee, rng = referee_for(op, format, finite=True, dtypes="float16", **limits), np.random.default_rng(1)
    data = referee.cases.from_data(np.full((7, 1000), np.nan, np.float32), rng)
    coverage = Coverage()
    for case in (referee.cases.wiring(), *directed(referee, "standard"), referee.cases.ordinary(rng), *data):
        rows, k = (axis.size for axis in referee.signature.axes(case))
        assert rows % 3 == 0 and 0 < rows <= 40 and k % 48 == 0 and 0 < k <= 200
        referee.signature.call(case)
        referee.cover(case, coverage)
    assert not {"NaN", "Inf"} & coverage.value_classes.keys()
    assert list(coverage.dtypes) == ["uint8" if op == "swizzle" else "float16"]


def test_a_seed_fixes_the_cases():
    def contents(seed):
        return [case.arrays["x"].tobytes() for case in cases_of("encode", "e2m1", seed, max_rows=32, max_k=512)]

    assert contents(3) == contents(3) != contents(4)


def test_real_data_arrives_unchanged():
    weights = np.random.default_rng(0).standard_normal((50, 100)).astype(BF16)
    referee = referee_for("quantize", "mxfp4")
    cases = list(referee.cases.from_data(weights, np.random.default_rng(0)))
    assert [case.arrays["x"].dtype.name for case in cases] == ["bfloat16", "float32", "float16"]
    assert cases[0].arrays["x"].tobytes() == weights[:, :96].tobytes()


def test_coverage_counts_every_code_and_reachable_scale():
    coverage = examine("quantize", "mxfp4", quantizer("mxfp4")).collector.tally.coverage()
    assert np.flatnonzero(np.array(coverage.scale_bytes) == 0).tolist() == [253, 254]
    assert all(coverage.codes)
    assert {"tie", "subnormal", "zero", "normal", "beyond the range", "NaN", "Inf"} == set(coverage.value_classes)


def test_the_evidence_of_a_tie():
    (found,) = examine("quantize", "mxfp4", quantizer("mxfp4", encode=rounding("nearest_away"))).found.values()
    (wrong,) = (row for row in found.small.tables[0].rows if row.wrong)
    line = found.small.pictures[0]
    assert [cell.value for cell in wrong.cells] == [line.input, line.below, line.above]
    assert line.position == 0.5 and "Only exact ties." in found.large.pattern
    assert np.count_nonzero(found.case.arrays["x"]) <= 2
    right = quantizer("mxfp4")(found.case.arrays["x"])
    assert all(
        np.array_equal(expected.values, array) for expected, array in zip(found.small.expected, right, strict=True)
    )


def test_each_cause_has_its_own_map():
    function = dequantizer("mxfp4", scale=lambda s, byte: np.where(byte == 0, 0, 2.0 ** (byte - 127.0)))
    found = examine("dequantize", "mxfp4", function, dtypes="float32").found
    for slug, byte in (("scale-zero-as-zero", 0), ("scale-nan-as-number", 255)):
        cells = found[slug].large.pictures[0].cells
        assert {match.start() for line in cells for match in re.finditer("[xX]", line)} == {byte}


def test_an_unexplained_fault_is_located():
    function = dequantizer(
        "mxfp4", product=lambda p, dtype: np.where((np.arange(32) == 5) & (p < 0) & (dtype == F16), p * 1.3, p)
    )
    pattern = examine("dequantize", "mxfp4", function).found["unexplained"].large.pattern
    assert {"Only lane 5.", "Only negative inputs."} <= set(pattern)
    assert pattern[-1] == "Only float16: every case in float32 and bfloat16 passed."


def test_every_cause_has_a_broken_subject():
    tested = {slug for entry in test_causes.BROKEN for slug in entry.values[4]}
    tested |= {slug for _, slug, _ in test_float_scales.BROKEN}
    tested |= {slug for hint in test_wiring.HINTS for slug in hint[4].split()}
    tested |= {slug for entry in test_diagnosis.FAULTS for slug in entry.values[4]}
    tested |= {slug for entry in test_hidden_causes.SUBJECTS.values() for slug in entry[4]}
    tested |= {slug for _, _, slug, _ in test_formats.BROKEN}
    tested |= {slug for slug, *_ in test_fused_causes.BROKEN}
    tested |= set(re.findall(r"[a-z0-9-]+", " ".join(ANSWERS.values())))
    # These have tests of their own elsewhere.
    assert set(RULES) - tested - set(OF_CALLS) == {
        "output-transposed",
        "accumulator-differs",
        "padding-read",
        "rounding-strays",
    }
