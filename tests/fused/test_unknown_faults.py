"""A fault of a formula is not told as one of its cast, and a sound kernel in another style is no fault."""

import numpy as np
import pytest
import torch

import conformance
import mxref
from tests.fused.kernels import SILUS, rms_norm, to_format
from tests.harness import Engine, directed, examine, referee_for

pytestmark = pytest.mark.slow

MATRIX, ONLY_FLOAT32 = "float[rows, k]", {"dtypes": "float32", "finite": True}
cast = to_format("mxfp4")


def run(op, kernel, level="quick", **keywords):
    engine = Engine(referee_for(op, level=level, **{**ONLY_FLOAT32, **keywords}), kernel)
    engine.schedule.start()
    engine.check(directed(engine.referee, level))
    return engine


def test_a_fixed_epsilon_is_named_and_leaves_the_scale_rule_alone():
    engine = examine("rms_norm_quantize", "mxfp4", lambda x, w, eps: rms_norm(cast)(x, w, 1e-6), **ONLY_FLOAT32)
    assert [found.cause.summary for found in engine.found.values()] == ["The epsilon is 1e-6, whatever is passed."]
    assert engine.referee.describe()["scale_rule"] == "floor"


@pytest.mark.thorough
def test_a_clamped_gate_is_shown_on_a_gate_that_it_changes():
    def kernel(gate, up):
        return to_format("mxfp8")(SILUS["divides"](np.minimum(gate, 7)) * up)

    engine = examine("silu_mul_quantize", "mxfp8", kernel, **ONLY_FLOAT32)
    assert list(engine.found) == ["unexplained"]
    assert engine.found["unexplained"].case.arrays["gate"].max() > 7
    assert engine.referee.describe()["scale_rule"] == "floor"


@conformance.operation(inputs={"x": MATRIX, "weight": "float[k]", "eps": "float"}, outputs={"y": "mxfp4[rows, k]"})
def own_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


@pytest.mark.thorough
def test_a_factor_on_exact_inputs_is_not_blamed_on_the_cast():
    engine = run(own_norm, lambda x, weight, eps: rms_norm(cast)(x, weight, 1e-6))
    assert list(engine.findings) == ["unexplained"]
    assert list(engine.referee.cases.notes()) == []


@conformance.operation(inputs={"gate": MATRIX, "up": MATRIX}, outputs={"y": "mxfp4[rows, k]"})
def limited_swiglu(gate, up):
    gate = np.minimum(gate, 7.0)
    return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -7, 7) + 1)


def test_rows_that_a_fault_makes_alike_are_not_called_misplaced():
    def kernel(gate, up):
        gate = np.clip(gate, -7, 7)
        return cast(gate / (1 + np.exp(np.float32(-1.702) * gate)) * (np.clip(up, -7, 7) + 1))

    assert list(run(limited_swiglu, kernel).findings) == ["unexplained"]


@conformance.operation(inputs={"x": MATRIX, "weight": "float[k]"}, outputs={"y": "mxfp4[rows, k]"})
def gemma_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + weight)


@pytest.mark.parametrize(("rounding", "found"), [("nearest_even", []), ("nearest_away", ["ties-away"])])
def test_a_weight_that_has_one_added_carries_the_ties(rounding, found):
    def kernel(x, weight):
        return rms_norm(to_format("mxfp4", rounding=rounding))(x, 1 + weight.astype(np.float32), 1e-6)

    engine = run(gemma_norm, kernel, dtypes="bfloat16")
    assert list(engine.findings) == found
    assert engine.referee.describe()["scale_rule"] == "floor"


def test_a_norm_may_take_the_root_of_the_sum_first():
    def kernel(x, weight, eps):
        rms = np.linalg.norm(x, axis=-1, keepdims=True) / np.float32(np.sqrt(x.shape[1]))
        return cast(x / np.sqrt(rms * rms + np.float32(eps)) * weight)

    assert examine("rms_norm_quantize", "mxfp4", kernel, **ONLY_FLOAT32).found == {}


@pytest.mark.thorough
def test_a_bug_that_overflows_explains_nothing():
    groups = "e4m3:1x128:float32"
    both = conformance.operation(inputs=dict.fromkeys("ab", f"{groups}[rows, k]"), outputs={"y": "mxfp8[rows, k]"})
    a, b = (mxref.quantize(np.random.default_rng(seed).standard_normal((3, 128)) * seed, groups) for seed in (1, 2))
    wrong = to_format("mxfp8")(mxref.dequantize(a) + mxref.dequantize(b) * a.scales / b.scales)
    with pytest.raises(AssertionError, match="unexplained") as raised:
        conformance.assert_conforms(
            both(lambda a, b: a + b), inputs=(a.codes, a.scales, b.codes, b.scales), result=wrong
        )
    assert "wrong-element" not in str(raised.value)


def test_ties_that_no_input_can_reach_get_a_note():
    (note,) = referee_for(limited_swiglu).cases.notes()
    assert "make y exact" in note
    assert list(referee_for("gemm", "bf16", "mxfp4", output="mxfp8").cases.notes()) == []


@conformance.operation(inputs={"x": MATRIX}, outputs={"y": "float32[rows, k]"})
def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(("eps", "found"), [(1e-5, []), (1e-6, ["unexplained"])])
def test_a_running_mean_is_lawful_where_the_sum_is_exact(eps, found):
    def kernel(x):
        return torch.nn.functional.layer_norm(torch.from_numpy(x.astype(np.float32)), x.shape[1:], eps=eps).numpy()

    assert list(run(layer_norm, kernel, dtypes="bfloat16").findings) == found


@conformance.operation(inputs={"table": "float[words, k]", "at": "index(words)[rows]"}, outputs={"y": MATRIX})
def embedding(table, at):
    return table[at]


@pytest.mark.parametrize(("index_dtype", "fails"), [(np.int32, False), (np.uint16, True)])
def test_an_index_of_16_bits_is_caught(index_dtype, fails):
    engine = run(embedding, lambda table, at: table[at.astype(index_dtype)], "standard", max_k=32)
    assert bool(engine.findings) == fails


def test_a_fake_quantizer_is_shown_by_its_values():
    x = np.zeros((1, 128), np.float32)
    x[0, :2] = 448, 17
    with pytest.raises(AssertionError, match=r"\[0, 1\] +17 \(.*\) +16 \(.*\) +17 \("):
        conformance.assert_conforms("fake_quantize", "e4m3:1x128:float32", inputs=x, result=x)
