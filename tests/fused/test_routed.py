"""Each expert has scales of its own, and a routing weight may enter anywhere."""

from dataclasses import replace

import numpy as np
import pytest

import mxref
from tests.harness import Engine, directed, referee_for

pytestmark = pytest.mark.slow


def routed(format, spoil=lambda b: b, weighs_terms=False):
    def kernel(a, _, data, scales, experts, weights, b_tensor_scale=None):
        codes = mxref.unpack(data, "e2m1") if format == "nvfp4" else data
        b = mxref.dequantize(spoil(mxref.MXArray(codes, scales, format, axis=-1, tensor_scale=b_tensor_scale)))
        a, weights = a.astype(np.float32)[:, None], weights[..., None]
        if weighs_terms:
            return np.einsum("mjk,mjnk->mn", a * weights, b[experts])
        return (np.einsum("mjk,mjnk->mjn", a, b[experts]) * weights).sum(1)

    return kernel


def of_the_first(part):
    return lambda b: replace(b, **{part: getattr(b, part)[[0] * len(b.codes)]})


@pytest.mark.parametrize(
    ("format", "keywords", "found"),
    [
        ("nvfp4", {}, set()),
        ("mxfp8", {"weighs_terms": True}, set()),
        ("nvfp4", {"spoil": of_the_first("tensor_scale")}, {"tensor-scale-shared"}),
        ("e4m3:tensor:float32", {"spoil": of_the_first("scales")}, {"group-scales-shared"}),
    ],
)
def test_the_verdict(format, keywords, found):
    referee = referee_for("routed_gemm", "bf16", format, level="quick", finite=True, max_k=128, max_n=32)
    engine = Engine(referee, routed(format, **keywords))
    engine.schedule.start()
    assert engine.check(directed(referee, "quick")) == found


@pytest.mark.parametrize(("op", "keywords"), [("routed_gemm", {}), ("gemm", {"output": "mxfp8"})])
def test_some_cases_are_large_on_all_axes(op, keywords):
    large = [*referee_for(op, "bf16", "mxfp4", **keywords).cases.large_sizes()]
    for m, n, k in (512, 512, 512), (64, 128, 4096), (65536, 1, 1):
        assert any(sizes["m"] >= m and sizes["n"] >= n and sizes["k"] >= k for sizes in large)


def test_exact_values_have_other_scales_in_each_tile():
    cases = referee_for("routed_gemm", "bf16", "e4m3:128x128:float32").cases
    sizes = {"m": 1, "k": 256, "groups": 1, "n": 1024, "top_k": 1}
    scales = cases.of_classes(sizes, "bfloat16", np.random.default_rng(0), "coarse").arrays["b_scales"][0]
    assert (scales != scales[:1]).any()
    assert (scales != scales[:, :1]).any()
