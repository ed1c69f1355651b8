"""Sound fused kernels pass with their roundings named, and approximate ones are caught."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import conformance
import mxref
from conformance import may_round, strategies
from conformance._core.case import Case
from tests.fused.kernels import add_rms_norm, rms_norm, silu_mul, to_format, to_fp8, to_static_fp8
from tests.harness import Engine, directed, referee_for

pytestmark = pytest.mark.slow

GROUPS, ROWS, LEAST = "e4m3:1x128:float32", "e4m3:row:float32", 1 / (448 * 512)


def run(op, formats, kernel, **keywords):
    engine = Engine(referee_for(op, *formats, level="quick", **{"dtypes": "bfloat16", **keywords}), kernel)
    engine.schedule.start()
    return engine.check(directed(engine.referee, "quick")), engine.referee.describe()


@pytest.mark.parametrize(
    ("op", "format", "kernel", "rounds", "dtypes"),
    [
        ("silu_mul", "nvfp4", silu_mul("divides", to_format("nvfp4"), "result"), "result", "bfloat16"),
        ("silu_mul", GROUPS, silu_mul("multiplies", to_fp8(128, least_scale=LEAST)), "none", ("float32", "bfloat16")),
        ("silu_mul", GROUPS, silu_mul("divides", to_fp8(128, 1e-10), "silu", "result"), "silu, result", "float16"),
        ("rms_norm", ROWS, rms_norm(to_fp8(None, 0, LEAST), "normalized", "result"), "normalized, result", "bfloat16"),
        ("rms_norm", "nvfp4", rms_norm(to_format("nvfp4"), "x·weight"), "x·weight", "float16"),
        ("add_rms_norm", GROUPS, add_rms_norm(to_fp8(128, 0, LEAST), "sum", "result"), "sum, result", "float16"),
        ("add_rms_norm", "mxfp8", add_rms_norm(to_format("mxfp8"), "stored sum"), "stored sum", "bfloat16"),
        ("add_rms_norm", "mxfp4", add_rms_norm(to_format("mxfp4", scale_rule="even")), "none", "bfloat16"),
    ],
)
@pytest.mark.thorough(sample=2)
def test_a_shipped_kernel_passes_with_its_roundings_named(op, format, kernel, rounds, dtypes):
    found, dialect = run(f"{op}_quantize", [format], kernel, dtypes=dtypes, finite=True)
    assert (found, dialect["rounds"]) == (set(), rounds)


@conformance.operation(
    inputs={"gate": "float[rows, k]", "up": "float[rows, k]", "scale": "float32[]"}, outputs={"y": "e4m3[rows, k]"}
)
def static_silu_mul(gate, up, scale):
    return may_round(may_round(gate / (1 + np.exp(-gate)), "silu") * up, "product") / scale


@conformance.operation(
    inputs={"x": "float[rows, k]", "weight": "float[k]", "eps": "float", "scale": "float32[]"},
    outputs={"y": "e4m3[rows, k]"},
)
def static_rms_norm(x, weight, eps, scale):
    return may_round(may_round(x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), "norm") * weight, "product") / scale


@pytest.mark.parametrize(
    ("op", "kernel", "rounds"),
    [
        (static_silu_mul, silu_mul("divides", to_static_fp8, "silu", "result"), "silu, product"),
        (static_rms_norm, rms_norm(to_static_fp8, "normalized", "result"), "norm, product"),
        (static_rms_norm, rms_norm(to_static_fp8), "none"),
    ],
)
def test_a_kernel_with_a_given_scale_passes_as_an_operation_of_the_users(op, kernel, rounds):
    found, dialect = run(op, [], kernel)
    assert (found, dialect["rounds"]) == (set(), rounds)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.thorough(sample=2)
def test_an_approximate_tanh_is_caught_and_can_be_allowed(format):
    kernel = silu_mul("tanh.approx", to_format(format), "silu", "result")
    assert run("silu_mul_quantize", [format], kernel)[0] == {"approximate-activation"}
    assert run("silu_mul_quantize", [format], kernel, allow="approximate-activation")[0] == set()


def test_allowing_it_does_not_hide_ties_away():
    kernel = silu_mul("tanh.approx", to_format("mxfp4", rounding="nearest_away"))
    assert run("silu_mul_quantize", ["mxfp4"], kernel, allow="approximate-activation")[0] == {"ties-away"}


def test_a_printed_dialect_can_be_declared_and_is_then_enforced():
    kernel = silu_mul("divides", to_format("mxfp8"), "silu")
    _, dialect = run("silu_mul_quantize", ["mxfp8"], kernel)
    assert run("silu_mul_quantize", ["mxfp8"], kernel, **dialect)[0] == set()
    assert run("silu_mul_quantize", ["mxfp8"], kernel, rounds="none")[0] == {"dialect-differs"}


def test_ties_reach_a_norm_whose_rows_are_no_power_of_two_long():
    kernel = rms_norm(to_format("mxfp4", rounding="nearest_away"))
    assert run("rms_norm_quantize", ["mxfp4"], kernel, sizes={"k": [96]})[0] == {"ties-away"}


def test_a_guard_that_no_probe_reached_is_inferred_when_an_output_is_that_small():
    x, weight = np.ones((1, 128), np.float32), np.full(128, 2.0**-50, np.float32)
    referee = referee_for("rms_norm_quantize", GROUPS)
    case = Case({"x": x, "weight": weight, "eps": np.array(3, np.float32)})
    assert referee.judge(case, rms_norm(to_fp8(128, 1e-10))(x, weight, 3)).mismatch is None
    assert referee.describe()["least_amax"] == "1e-10"


def round_trip(format, **keywords):
    return lambda x, **factor: mxref.dequantize(mxref.quantize(x, format, **keywords, **factor), x.dtype)


@pytest.mark.parametrize("format", ["mxint8", "nvfp4", GROUPS, "uint4:1x128:float16:zero_point"])
def test_a_sound_fake_quantizer_passes(format):
    assert run("fake_quantize", [format], round_trip(format), dtypes=("float32", "bfloat16"))[0] == set()


def test_a_fake_quantizer_has_its_scale_rule_named():
    assert run("fake_quantize", ["mxfp4"], round_trip("mxfp4", scale_rule="even"))[1]["scale_rule"] == "even"


@pytest.mark.parametrize("format", ["mxfp8", GROUPS])
@pytest.mark.thorough(sample=2)
def test_a_fake_quantizer_that_changes_nothing_fails(format):
    x = np.random.default_rng(0).standard_normal((1, 128)).astype(ml_dtypes.bfloat16)
    with pytest.raises(AssertionError, match="values are wrong"):
        conformance.assert_conforms("fake_quantize", format, inputs=x, result=x)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(strategies.cases("add_rms_norm_quantize", "mxfp8", max_rows=8, max_k=128))
def test_drawn_inputs_go_straight_into_assert_conforms(inputs):
    with np.errstate(all="ignore"):
        result = add_rms_norm(to_format("mxfp8"), "normalized")(*inputs)
    conformance.assert_conforms("add_rms_norm_quantize", "mxfp8", inputs=inputs, result=result)


def test_assert_conforms_names_a_fused_cause_and_takes_leading_axes():
    gate, up = np.random.default_rng(0).standard_normal((2, 2, 3, 64)).astype(np.float32)
    kernel = silu_mul("divides", to_format("mxfp8"))
    conformance.assert_conforms("silu_mul_quantize", "mxfp8", inputs=(gate, up), result=kernel(gate, up))
    with pytest.raises(AssertionError, match="gate-up-swapped"):
        conformance.assert_conforms("silu_mul_quantize", "mxfp8", inputs=(gate, up), result=kernel(up, gate))


@pytest.mark.parametrize(("share", "is_lawful"), [(1 + 2.0**-17, True), (1 + 2.0**-9, False)])
def test_a_returned_amax_is_held_to_the_formulas_bounds(share, is_lawful):
    x, weight = np.random.default_rng(0).standard_normal((2, 4096)).astype(np.float32)

    def cast(y):
        y = y * np.float32(share)
        return *to_format("nvfp4")(y, tensor_scale=np.abs(y).max() / 2688), np.abs(y).max()

    referee = referee_for("rms_norm_quantize", "nvfp4", tensor_scale="returned_amax")
    case = Case({"x": x[None], "weight": weight, "eps": np.array(1e-6, np.float32)})
    mismatch = referee.judge(case, tuple(map(np.asarray, rms_norm(cast)(x[None], weight, 1e-6)))).mismatch
    assert [each.slug for each in (mismatch.plain if mismatch else ())] == (
        [] if is_lawful else ["tensor-scale-choice"]
    )
