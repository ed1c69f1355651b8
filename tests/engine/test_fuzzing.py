"""What guides the search of `mxcheck fuzz`."""

import math

import hypothesis
import numpy as np
import pytest

import mxref
from conformance._core.case import NAN_POISON
from conformance._engine.fuzzing import search
from conformance._files.saved import digest
from tests.gemm.harness import engine_for
from tests.harness import Engine, referee_for
from tests.ops.kernels import quantizer


def sound_quantizer():
    return Engine(referee_for("quantize", "mxfp4", level="quick", dtypes="float32"), quantizer("mxfp4"))


def pressure(engine, case):
    return engine.collector.check(case, NAN_POISON).judgement.pressure()


def test_values_beside_ties_press_hardest():
    engine, rng = sound_quantizer(), np.random.default_rng(0)
    exact, normal, ties = (
        pressure(engine, engine.referee.cases.random((8, 64), "float32", [name], rng))
        for name in ("representable", "normal", "ties")
    )
    assert exact == 0 < normal < 0.2 < 0.7 < ties <= 1


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_product_presses_by_the_share_of_the_bound_that_it_uses(share):
    def pushed(a, b):
        bound = mxref.error_bound(a, b, np.float64, "ampere_16bit,terms=4")
        return (mxref.gemm(a, b, np.float64) + share * bound).astype(np.float32)

    engine, rng = engine_for(pushed, "bf16", "bf16", identify=False, level="quick"), np.random.default_rng(0)
    (case,) = engine.referee.cases.from_data(rng.standard_normal((32, 512)), rng)
    assert pressure(engine, case) == pytest.approx(share, abs=0.05)


@pytest.mark.slow
def test_hypothesis_is_told_the_pressure_and_a_seed_repeats_the_search(monkeypatch, tmp_path):
    def searched(seed):
        def check(case):
            seen.append(digest(case))
            return engine.collector.check(case, NAN_POISON)

        engine, seen = sound_quantizer(), []
        search(engine.referee, check, seed, until=math.inf)
        return seen

    told, target = [], hypothesis.target
    monkeypatch.setattr(hypothesis, "target", lambda score: told.append(target(score)))
    monkeypatch.chdir(tmp_path)
    assert searched(1) == searched(1) != searched(2)
    assert max(told) > 0.7
    assert list(tmp_path.iterdir()) == []
