"""Cases of real size, and the features that the quick level must reach."""

from unittest import mock

import numpy as np
import pytest
import torch

import mxref
from conformance._core.case import Operand
from conformance._core.growth import growth_of
from conformance._engine.large import check_large
from conformance._engine.scouts import Scouts
from conformance._worker.copies import TooLargeError, in_copies
from tests.gemm.harness import engine_for, plain, values
from tests.harness import Engine, directed, referee_for


def large_shapes(*declaration, **keywords):
    return [tuple(sizes.values()) for sizes in referee_for(*declaration, **keywords).cases.large_sizes()]


def quick_shapes(*declaration, **keywords):
    referee = referee_for(*declaration, level="quick", **keywords)
    return [referee.signature.shape(case) for case in directed(referee, "quick")]


def check(engine, **sizes):
    check_large(engine.collector, sizes, np.random.default_rng(0), 600)
    return {slug: finding.shape for slug, finding in engine.found.items()}


def quantize(x):
    mx = mxref.quantize(x, "mxfp8")
    return mx.codes, mx.scales


@pytest.mark.parametrize("declaration", [("gemm", "bf16", "mxfp4"), ("grouped_gemm", "bf16", "mxfp4")])
def test_products_are_large_on_all_axes_at_once_and_very_long_on_each(declaration):
    shapes = np.array(large_shapes(*declaration))[:, -3:]
    for least in ((512, 4096, 4096), (2048, 2048, 2048), *np.eye(3) * 65536):
        assert (shapes >= least).all(axis=1).any()


@pytest.mark.parametrize("declaration", [("quantize", "nvfp4"), ("decode", "e4m3"), ("swizzle", "blackwell_scale")])
def test_casts_and_layouts_are_too(declaration):
    shapes = np.array(large_shapes(*declaration))[:, -2:]
    for least in ((2048, 4096), *np.eye(2) * 65536):
        assert (shapes >= least).all(axis=1).any()


def test_large_sizes_keep_to_what_is_declared():
    shapes = np.array(large_shapes("grouped_gemm", "bf16", "mxfp4", max_groups=4, max_m=1000, n_multiple=48))
    assert (shapes[:, :2] <= (4, 1000)).all()
    assert not (shapes[:, 2] % 48).any()


def test_the_quick_level_reaches_every_declared_feature():
    for op in ("quantize", "dequantize"):
        assert any(rows > 256 and k > 256 for rows, k in quick_shapes(op, "mxfp4", scale_layout="blackwell_scale"))
    shapes = quick_shapes("gemm", "mxfp8", "mxfp4", a_scale_layout="blackwell_scale", b_scale_layout="blackwell_scale")
    assert any(min(shape) > 256 for shape in shapes)
    assert any(m > 32 and n >= 128 and k > 1024 and k % 32 == 16 for m, n, k in quick_shapes("gemm", "bf16", "nvfp4"))
    assert any(groups > 132 and m >= groups for groups, m, _, _ in quick_shapes("grouped_gemm", "bf16", "mxfp4"))


@pytest.mark.slow
def test_a_product_that_is_wrong_only_when_large_is_named_and_shrunk():
    engine = engine_for(lambda a, b: plain(a, b) * (min(a.shape) < 512), "bf16", "mxfp4", identify=False)
    assert check(engine, m=304, n=304, k=1056) == {}
    assert check(engine, m=528, n=528, k=544) == {"zeroed": [512, 1, 512]}


@pytest.mark.slow
def test_one_wrong_output_of_a_large_product_is_found():
    def one_wrong(a, b):
        out = plain(a, b)
        out[521:522, 513:514] = 0
        return out

    assert check(engine_for(one_wrong, "bf16", "mxfp4", identify=False), m=528, n=528, k=32) == {
        "zeroed": [522, 514, 32]
    }


@pytest.mark.slow
def test_groups_keep_their_own_weights_when_they_grow():
    def grouped(a, b, offsets):
        parts = np.split(values(a), offsets[1:-1])
        return np.concatenate([plain(rows, weight) for rows, weight in zip(parts, values(b), strict=True)])

    engine = engine_for(grouped, "bf16", "nvfp4", op="grouped_gemm", identify=False, m_multiple=4)
    assert check(engine, groups=5, m=400, n=300, k=48) == {}
    assert engine.collector.tally.largest_shapes(1) == [(5, 400, 300, 48)]
    assert sum(engine.collector.tally.judged_by.values()) < 400 * 300


@pytest.mark.slow
def test_a_large_cast_is_repeated_for_races():
    calls = []

    def racing(x):
        data, scales = quantize(x)
        calls.append(len(x) > 256)
        scales[-1] += calls[-1] and sum(calls) % 4 == 0
        return data, scales

    assert check(Engine(referee_for("quantize", "mxfp8"), quantize), rows=257, k=32) == {}
    assert check(Engine(referee_for("quantize", "mxfp8"), racing), rows=257, k=32) == {"nondeterministic": [257, 32]}


def test_the_notes_say_how_large_a_subject_got():
    def small_only(x):
        if x.size > 40_000:
            raise NotImplementedError
        return quantize(x)

    engine = Engine(referee_for("quantize", "mxfp8", level="quick"), small_only)
    engine.check(directed(engine.referee, "quick"))
    engine.schedule.notes += engine.schedule.large_cases(Scouts(engine.collector, 0)).finish()
    (rows, k), (note,) = *engine.collector.tally.largest_shapes(1), engine.schedule.notes
    assert note.endswith(f"The largest shape was rows × k = {rows} × {k}.")


def huge_calls(*declaration, **keywords):
    referee = referee_for(*declaration, **keywords)
    for case in referee.cases.huge(np.random.default_rng(0)):
        yield referee.signature.call(case), growth_of(referee.signature, case)


def test_each_argument_grows_in_its_own_way():
    growths = [growth for _, growth in huge_calls("grouped_gemm", "bf16", "nvfp4", pass_shape=True)]
    assert growths == [{0: 0, 4: None, "m": None}, {2: 1, 3: 1, "n": None}]
    assert [growth for _, growth in huge_calls("dequantize", "mxfp4", scale_layout="blackwell_scale")] == [{0: 0, 1: 0}]
    assert [growth for _, growth in huge_calls("quantize", "mxfp4", max_rows=4096)] == [{}]


def test_copies_give_back_the_one_that_went_wrong():
    def product(a, _, b, __, wraps_at=None):
        assert len(b) % 48 == 0
        rows = torch.arange(len(b))
        return a.int() @ b[rows % (wraps_at or len(b))].int().T

    (_, _), (call, growth) = huge_calls("gemm", "int8", "int8")
    args = [torch.from_numpy(each.array[:, :64]) if isinstance(each, Operand) else each for each in call.args]
    enlarged = in_copies(product, growth, elements=2**16 + 2**12)
    assert torch.equal(enlarged(*args)[0], product(*args))
    assert not torch.equal(enlarged(*args, wraps_at=2**10)[0], product(*args))
    with pytest.raises(TooLargeError, match="does not repeat"):
        in_copies(lambda *args: product(*args).flatten(), growth)(*args)


@pytest.mark.parametrize("seen", [None, -1])
@pytest.mark.parametrize("op", ["quantize", "silu_mul_quantize"])
def test_a_reduction_over_the_tensor_must_reach_its_last_row(op, seen):
    def kernel(x, up=None):
        y = x if up is None else x / (1 + np.exp(-x)) * up
        scale = np.abs(y[: seen if len(y) > 64 else None]).max(keepdims=True) / np.float32(448)
        return mxref.encode(y / scale, "e4m3"), scale

    engine = Engine(referee_for(op, "e4m3:tensor:float32", dtypes="float32", finite=True), kernel)
    with mock.patch.object(engine.collector, "_triage_with_tamer_cases"):
        assert check_large(engine.collector, {"rows": 200, "k": 64}, np.random.default_rng(0), 0) == (seen is None)
