"""Faults that are not in the catalogue: each must be caught, named once, and shrunk."""

import numpy as np
import pytest

import mxref
from tests.gemm.harness import changed, check, engine_for, plain, values
from tests.gemm.operands import BF16
from tests.harness import directed

DENSE = {"exact random data", "all ones"}
SCALES = {"every scale byte", "scale byte 0 under a large sum", "subnormal values"}
SPECIALS = {f"{what} {where}" for what in ("NaN scale", "NaN", "Inf") for where in ("among ones", "beside clean rows")}
GROUPS = {"an empty group", "empty groups first", "one-row groups", "mixed groups"}
FAULTS = []


def fault(causes, labels, *formats, **keywords):
    """`causes` maps each slug to words of its summary and the shape that it shrinks to."""
    formats = formats or ("bf16", "mxfp4")
    return lambda function: FAULTS.append(
        pytest.param(function, formats, keywords, labels, causes, id=function.__name__)
    )


def rescaled(x, scale_of):
    """The values of `x` for a kernel that reads scale bytes in its own way."""
    return mxref.decode(x.codes, mxref.get_format(x.format).element) * np.repeat(scale_of(x.scales), 32, axis=-1)


def truncated(x):
    return (x.view(np.int32) & -0x10000).view(np.float32).astype(BF16)


def grouped(a, b, offsets, weight_of=lambda group: group):
    parts = np.split(values(a), offsets[1:-1])
    return np.concatenate([plain(rows, values(b)[weight_of(group)]) for group, rows in enumerate(parts)])


@fault({"terms-dropped": ("k % 32 = 13", [1, 1, 32])}, DENSE)
def one_lane(a, b):
    return plain(a, values(b) * (np.arange(b.shape[1]) % 32 != 13)).astype(BF16)


@fault({"terms-miscounted": ("k = 32 to 63 are added twice", [1, 1, 64])}, DENSE)
def one_block_twice(a, b):
    return plain(a, values(b) * (1 + (np.arange(b.shape[1]) // 32 == 1)))


@fault({"code-misread": ("b: Code 0x09 is read as 0.5, not -0.5 where k % 32 = 21", [1, 1, 32])}, DENSE)
def one_code_in_one_lane(a, b):
    return plain(a, changed(b, codes=np.where((b.codes == 9) & (np.arange(b.shape[1]) % 32 == 21), 1, b.codes)))


@fault({"sign-flipped": ("rows 112 to 127, columns 176 to", [113, 177, 32])}, {"sizes around tile edges"})
def one_tile(a, b):
    out = plain(a, b)
    out[112:128, 176:192] *= -1
    return out.astype(BF16)


@fault({"zeroed": ("row 76", [77, 1, 32])}, {"every small size"})
def one_residue_of_m(a, b):
    out = plain(a, b)
    out[-1] *= len(out) % 128 != 77
    return out


@fault({"k-tail-dropped": ("left out", [1, 1, 352])}, {"every small size"})
def one_residue_of_k(a, b):
    k = a.shape[1] - 32 * (a.shape[1] % 1024 == 352)
    return plain(a[:, :k], values(b)[:, :k]).astype(BF16)


@fault({"outputs-misplaced": ("Column 18 of 19 holds the results of column 17", [1, 19, 32])}, {"every small size"})
def one_residue_of_n(a, b):
    out = plain(a, b)
    out[:, -1] = out[:, -1 - (out.shape[1] % 128 == 19)]
    return out.astype(BF16)


@fault({"k-tail-dropped": ("from k = 1024 on", [1, 1, 1056])}, {"the largest elements"})
def stops_at_a_fixed_k(a, b):
    return plain(a[:, :1024], values(b)[:, :1024])


@fault({"narrow-sum": ("truncated to 17 fraction bits every 32", None)}, DENSE, "mxfp8", "mxfp8")
def keeps_17_bits(a, b):
    total = np.float32(0)
    for k in range(0, a.shape[1], 32):
        total = total + plain(values(a)[:, k : k + 32], values(b)[:, k : k + 32])
        total = (total.view(np.int32) & -64).view(np.float32)
    return total


@fault({"scale-byte-misread": ("a: Scale byte 200 is read as 2^74, not 2^73", [1, 1, 32])}, SCALES, "mxfp8", "mxfp8")
def one_scale_byte(a, b):
    return plain(changed(a, scales=a.scales + (a.scales == 200)), b).astype(BF16)


@fault({"scales-ignored": ("b: The block scales are ignored", [1, 1, 32])}, DENSE)
def scales_never_loaded(a, b):
    return plain(a, changed(b, scales=np.full_like(b.scales, 127)))


@fault({"scale-misapplied": ("a and b: The block scale is applied twice", [1, 1, 32])}, DENSE, "mxfp8", "mxfp4")
def a_bug_of_dequantizing_in_both_operands(a, b):
    return plain(*(rescaled(x, lambda byte: 4.0 ** (byte - 127.0)) for x in (a, b)))


@fault({"scale-clamped": ("below 10", [1, 1, 32])}, SCALES)
def low_scales_clamped(a, b):
    return plain(a, changed(b, scales=np.maximum(b.scales, 10)))


@fault(
    {"scale-zero-as-zero": ("b: Scale byte 0", [1, 1, 32]), "scale-nan-as-number": ("as Inf", [1, 1, 32])},
    SCALES | SPECIALS,
    "mxfp8",
    "mxfp4",
)
def scale_shifted_into_an_exponent(a, b):
    return plain(a, rescaled(b, lambda byte: (byte.astype(np.int32) << 23).view(np.float32).astype(np.float64)))


@fault({"subnormals-flushed": ("b: Values that are subnormal", [1, 1, 32])}, SCALES, "bf16", "mxfp8")
def flushes_after_dequantizing(a, b):
    return plain(a, values(b) * ~(np.abs(values(b)) < 2.0**-126))


@fault({"inf-as-number": ("a: The Inf codes", [1, 1, 1])}, SPECIALS, "e5m2", "e5m2")
def inf_as_65536(a, b):
    return plain(np.clip(values(a), -65536, 65536), b)


@fault({"wrong-element": ("a: The codes are read as two's", [1, 1, 1])}, DENSE, "uint8", "int8")
def unsigned_as_signed(a, b):
    return a.view(np.int8).astype(np.int32) @ b.astype(np.int32).T


@fault({"tensor-scale-inverted": ("b: The tensor scale", [1, 1, 16])}, DENSE, "nvfp4", "nvfp4")
def divides_by_the_tensor_scale(a, b):
    return plain(a, changed(b, tensor_scale=1 / b.tensor_scale)).astype(BF16)


@fault({"scale-layout": ("as plain rows", None)}, DENSE, "mxfp8", "mxfp8", b_scale_layout="blackwell_scale")
def reads_swizzled_scales_as_rows(a, b):
    stored = mxref.swizzle(b.scales, "blackwell_scale")
    return plain(a, changed(b, scales=stored[: b.scales.size].reshape(b.scales.shape)))


@fault({"narrow-intermediate": ("float16", [1, 1, 32])}, SCALES)
def dequantizes_to_float16(a, b):
    return plain(a, values(b).astype(np.float16)).astype(BF16)


@fault({"narrow-intermediate": ("a: The values pass through bfloat16", [1, 1, 32])}, DENSE, "fp16", "mxfp4")
def rounds_fp16_activations_to_bfloat16(a, b):
    return plain(a.astype(BF16), b).astype(np.float16)


@fault({"narrow-sum": ("added in bfloat16", [1, 1, 1024])}, {"sizes around tile edges"})
def long_sums_are_split_in_bfloat16(a, b):
    half = a.shape[1] // 64 * 32 * (a.shape[1] >= 1024)
    parts = [plain(a[:, part], values(b)[:, part]).astype(BF16) for part in (slice(half), slice(half, None))]
    return (values(parts[0]) + values(parts[1])).astype(BF16)


@fault({"output-rounding": ("ties away", None)}, DENSE)
def output_ties_away(a, b):
    return truncated((plain(a, b).view(np.int32) + 0x8000).view(np.float32))


@fault({"output-truncated": ("bfloat16", [1, 1, 32]), "k-tail-dropped": ("tile of 64", [1, 1, 96])}, DENSE)
def two_faults_in_the_same_outputs(a, b):
    k = max(a.shape[1] // 64 * 64, 32)
    return truncated(plain(a[:, :k], values(b)[:, :k]))


@fault({"rows-interfere": ("other rows", [2, 1, 32])}, {"NaN beside clean rows"})
def nan_reaches_other_rows(a, b):
    out = plain(a, b)
    return out + 0 * out.max(axis=0)


@fault({"empty-group-shifts": ("empty group", [2, 1, 1, 32])}, GROUPS, op="grouped_gemm")
def searches_for_the_first_equal_offset(a, b, offsets):
    return grouped(a, b, offsets, lambda group: np.searchsorted(offsets, offsets[group]))


@fault({"group-weight-wrong": ("Group 32 uses weight 0", [33, 1, 1, 32])}, {"many groups"}, op="grouped_gemm")
def group_index_has_five_bits(a, b, offsets):
    return grouped(a, b, offsets, lambda group: group % 32)


@fault({"group-boundary": ("tile of 16", [2, 2, 1, 32])}, GROUPS, op="grouped_gemm")
def tiles_cross_groups(a, b, offsets):
    return grouped(a, b, np.minimum(offsets + -offsets % 16, len(a)))


@fault({"unexplained": ("", [1, 8, 32])}, DENSE | {"every pair of codes"})
def one_lane_of_one_column(a, b):
    weights = values(b)
    weights[7::16, 13::64] = 0
    return plain(a, weights)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "formats", "keywords", "labels", "causes"), FAULTS)
@pytest.mark.thorough(sample=3)
def test_a_fault_is_caught_named_and_shrunk(function, formats, keywords, labels, causes):
    found = engine_for(function, *formats, identify=False, **keywords)
    assert check(found, labels, most_elements=100_000) == set(causes)
    for slug, (words, shape) in causes.items():
        assert words in found.found[slug].cause.summary
        assert shape is None or found.found[slug].shape == shape


def zero_for_byte_zero(a, b):
    return plain(a, values(b) * np.repeat(b.scales != 0, 32, axis=1))


def test_byte_zero_shrinks_to_one_product_of_ordinary_size():
    found = engine_for(zero_for_byte_zero, "mxfp8", "mxfp8", identify=False)
    check(found, SCALES)
    small = found.found["scale-zero-as-zero"]
    evidence = small.small
    assert found.caller.probe(small.case)[0].item() == 0
    assert 2.0**-20 < abs(evidence.expected[0].values.item()) < 2.0**20
    (term,) = evidence.tables[1].rows
    assert term.cells[3].value == "2^-127"


def test_far_apart_terms_shrink_to_their_own_blocks():
    def bfloat16_total(a, b):
        total = np.zeros((len(a), b.shape[0]), BF16)
        for k in range(0, a.shape[1], 32):
            total = (total + plain(a[:, k : k + 32], values(b)[:, k : k + 32])).astype(BF16)
        return total

    found = engine_for(bfloat16_total, "bf16", "mxfp4", identify=False)
    cases = directed(found.referee, "standard")
    case = next(case for case in cases if case.label == "large terms that cancel" and case.arrays["a"].shape[1] > 2000)
    compact = next(iter(found.referee.cases.simpler(case)))
    assert found.referee.signature.shape(compact) == [16, 16, 96]
    assert found.mismatch(compact).wrong == found.mismatch(case).wrong


def test_a_declared_fault_passes_and_hides_no_other():
    keywords = {"identify": False, "allow": "scale-zero-as-zero"}
    assert not check(engine_for(zero_for_byte_zero, "bf16", "mxfp4", **keywords), SCALES)
    both = engine_for(lambda a, b: truncated(zero_for_byte_zero(a, b)), "bf16", "mxfp4", **keywords)
    assert check(both, DENSE) == {"output-truncated"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("garbage", [0, 1, np.nan, np.inf])
@pytest.mark.parametrize("op", ["gemm", "grouped_gemm"])
@pytest.mark.thorough(sample=3)
def test_any_result_gets_a_diagnosis_and_evidence(op, garbage):
    def constant(a, b, offsets=None):
        return np.full((a.shape[0], b.shape[-2]), garbage, np.float16)

    found = engine_for(constant, "e5m2", "nvfp4", identify=False, op=op, level="quick", empty=True, max_m=3, max_k=32)
    assert check(found)
    assert all(each.large.tables for each in found.found.values())


def test_an_unexplained_finding_has_a_map_and_a_pattern():
    def one_unit_off(a, b):
        out = plain(a, b)
        out[16:32, 3::8] = np.nextafter(out[16:32, 3::8], np.float32(np.inf))
        return out

    found = engine_for(one_unit_off, "bf16", "mxfp4", identify=False)
    assert check(found, DENSE) == {"unexplained"}
    evidence = found.found["unexplained"].large
    assert {"Only rows 16 to 31.", "Only columns that leave 3 when divided by 8."} <= set(evidence.pattern)
    assert evidence.pictures[0].cells[15:17] == ["." * 48, "...X...." * 6]
