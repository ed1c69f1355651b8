"""`mxcheck diff`: which of two subjects is wrong, or which lawful choice they make differently."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import mxref
from conformance._core.errors import InputError
from conformance._diff.search import Comparison
from conformance._diff.text import described
from conformance._engine.settings import Settings
from tests.harness import caller_for, referee_for
from tests.ops.kernels import BF16, dequantizer, nvfp4_quantizer, quantizer, rounding, via

pytestmark = pytest.mark.slow

FP4, SOUND = "quantize mxfp4", quantizer("mxfp4")
TIES_AWAY = quantizer("mxfp4", encode=rounding("nearest_away"))


def compare(declared, *subjects):
    """Each subject is a function, or one with its keywords. Gives the comparison, its titles and its text."""
    callers = []
    for subject in subjects:
        function, keywords = subject if isinstance(subject, tuple) else (subject, {})
        keywords = {"dtypes": ["bfloat16"], "strided": False, **keywords}
        callers.append(caller_for(referee_for(*declared.split(), level="quick", **keywords), function))
    comparison = Comparison(tuple(callers), Settings(Path(), "quick"))
    with np.errstate(all="ignore"):
        comparison.run()
    lines = list(described(comparison, "AB", defaultdict(str)))
    return comparison, [line for line in lines if line.endswith(")") and line[0] != " "], "\n".join(lines)


def test_layouts_limits_and_a_shared_fault_are_no_difference():
    def swizzled(x):
        assert len(x) % 4 == 0
        assert x.shape[1] <= 2048
        data, scales = TIES_AWAY(x)
        return data, mxref.swizzle(scales, "blackwell_scale")

    keywords = {"scale_layout": "blackwell_scale", "row_multiple": 4, "max_k": 2048}
    comparison, titles, text = compare(FP4, TIES_AWAY, (swizzled, keywords))
    assert (titles, comparison.left_out) == ([], 0)
    assert "gave the same bits" in text


def test_the_wrong_one_is_named_with_the_smallest_input():
    comparison, titles, text = compare(FP4, SOUND, TIES_AWAY)
    assert titles == ["B is wrong: ties-away (ordinary)"]
    x = comparison.differences[0].pair.case.arrays["x"]
    assert x.shape == (1, 32)
    assert np.count_nonzero(x) <= 2
    usual = comparison.usual[0].case.arrays["x"]
    share = np.mean(mxref.unpack(SOUND(usual)[0], "e2m1") != mxref.unpack(TIES_AWAY(usual)[0], "e2m1"))
    assert f"it changes: {100 * share:.3g}% in bfloat16" in text


def test_two_subjects_that_both_pass_differ_in_their_choices():
    other = quantizer("mxfp4", threshold=1.75, byte=lambda scales, largest, _: np.where(largest == 0, 127, scales))
    _, titles, text = compare(FP4, SOUND, other)
    assert titles == [f"A lawful choice differs: {name} (ordinary)" for name in ("scale_rule", "zero_block_scale")]
    assert "A has scale_rule=floor, and B has scale_rule=even." in text


def test_a_choice_does_not_hide_a_fault():
    loses_nan = quantizer("mxfp4", threshold=1.75, load=lambda x: np.where(np.isnan(x), 0, x))
    titles = compare(FP4, loses_nan, SOUND)[1]
    assert titles[:2] == ["A lawful choice differs: scale_rule (ordinary)", "A is wrong: nan-lost (non-finite)"]


def test_a_freedom_without_a_name_is_still_a_difference():
    def fills_nan_blocks(x):
        data, scales = SOUND(x)
        return np.where((scales == 255).repeat(16, axis=1), np.uint8(0x11), data), scales

    assert compare(FP4, SOUND, fills_nan_blocks)[1] == ["Both are lawful, in a choice that has no name (non-finite)"]


def test_one_that_raises_is_the_wrong_one():
    def raises(data, scales, dtype):
        if len(data) > 8:
            raise MemoryError
        return dequantizer("mxfp4")(data, scales, dtype)

    comparison, titles, _ = compare("dequantize mxfp4", raises, dequantizer("mxfp4"))
    assert titles == ["A is wrong: exception (ordinary)"]
    assert comparison.differences[0].pair.case.arrays["codes"].shape == (9, 32)


def test_a_returned_tensor_scale_is_given_to_the_other():
    def picks(x):
        sizes = np.abs(x.astype(np.float32))
        scale = np.float32(max(sizes[np.isfinite(sizes)].max(initial=0), 1e-9)) / np.float32(2688)
        return *nvfp4_quantizer()(x, scale), scale

    comparison, titles, _ = compare("quantize nvfp4", nvfp4_quantizer(), (picks, {"tensor_scale": "returned"}))
    assert (titles, comparison.left_out) == ([], 0)


def test_orders_of_float32_steps_are_a_choice():
    reciprocal = nvfp4_quantizer(element=lambda x, s, g, _: x * (1 / (s * g)))
    titles = compare("quantize nvfp4", nvfp4_quantizer(), reciprocal)[1]
    assert titles[0] == "A lawful choice differs: nvfp4_order (ordinary)"


def gemm(dtype=np.float32, dropped=0):
    def multiply(a, _, b, b_scales):
        weight, k = dequantizer("mxfp4")(b, b_scales, np.float32).astype(np.float64), max(a.shape[1] - dropped, 32)
        return (a.astype(np.float64)[:, :k] @ weight[:, :k].T).astype(np.float32).astype(dtype)

    return multiply, {"finite": True}


def test_gemms():
    comparison, titles, _ = compare("gemm bf16 mxfp4", gemm(), gemm(dropped=32))
    assert titles[0] == "B is wrong: k-tail-dropped (ordinary)"
    assert math.prod(comparison.referee.signature.shape(comparison.differences[0].pair.case)) == 64
    assert "output=bfloat16" in compare("gemm bf16 mxfp4", gemm(), gemm(BF16))[2]


def norm(round=lambda value: value, eps_outside=False):
    def quantize(x, weight, eps):
        x, eps = x.astype(np.float32), np.float32(eps)
        mean = (x * x).mean(-1, keepdims=True)
        return SOUND(round(x / (np.sqrt(mean) + eps if eps_outside else np.sqrt(mean + eps)) * weight))

    return quantize, {"finite": True, "max_rows": 16, "max_k": 128}


def test_fused_kernels():
    _, titles, text = compare("rms_norm_quantize mxfp4", norm(), norm(via(BF16)))
    assert titles == ["A lawful choice differs: rounds (ordinary)"]
    assert "eps: " in text
    titles = compare("rms_norm_quantize mxfp4", norm(), norm(eps_outside=True))[1]
    assert titles[0] == "B is wrong: eps-misplaced (ordinary)"


def test_listed_sizes_are_those_that_both_take():
    first, second = (SOUND, {"sizes": {"k": [64, 96, 128]}}), (TIES_AWAY, {"sizes": {"k": [96, 128]}})
    comparison, titles, _ = compare(FP4, first, second)
    assert titles == ["B is wrong: ties-away (ordinary)"]
    assert comparison.differences[0].pair.case.arrays["x"].shape == (1, 96)


def test_subjects_that_have_nothing_in_common():
    with pytest.raises(InputError, match="no dtype in common"):
        compare(FP4, SOUND, (SOUND, {"dtypes": ["float32"]}))
    with pytest.raises(InputError, match="no size in common"):
        compare(FP4, (SOUND, {"k_multiple": 128}), (SOUND, {"max_k": 64}))


def test_the_command(tmp_path, warm_mxcheck):
    (tmp_path / "two.py").write_text("""
import conformance, mxref, torch

def declare(name, **keywords):
    @conformance.subject("encode", "e4m3", name=name, dtypes="float32", finite=True, device="cpu", strided=False)
    def encode(x):
        return torch.from_numpy(mxref.encode(x.numpy(), "e4m3", **keywords))

declare("training")
declare("serving", rounding="nearest_away")
""")
    done = warm_mxcheck("diff", "two.py:training", "two.py:serving", "--level", "quick", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "serving is wrong: ties-away" in done.stdout
    (case,) = (tmp_path / "mxcheck-out" / "diff" / "cases").iterdir()
    assert f"mxcheck replay {case.relative_to(tmp_path)}" in done.stdout
