"""The interval arithmetic holds what float32 and float64 compute, and is no wider than it says."""

import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from conformance._intervals import Bounds, Interval, UnsupportedError

erf = np.frompyfunc(math.erf, 1, 1)

# Each is written for NumPy, and again for torch, whose float32 functions and orders of summation are other ones.
STEPS = {
    "add": (lambda a, b: a + b,) * 2,
    "subtract": (lambda a, b: a - b,) * 2,
    "multiply": (lambda a, b: a * b,) * 2,
    "divide": (lambda a, b: a / b, lambda a, b: a * (1 / b)),
    "constant": (lambda a, b: a * 0.7978845608 + 1e-3,) * 2,
    "three terms": (lambda a, b: a + b + 1000, lambda a, b: a + (b + 1000)),
    "square": (lambda a, b: a**2, lambda a, b: a * a),
    "cube": (lambda a, b: a**3,) * 2,
    "power": (lambda a, b: abs(a) ** 1.7,) * 2,
    "rsqrt": (lambda a, b: abs(a) ** -0.5, lambda a, b: a.abs().rsqrt()),
    "sqrt": (lambda a, b: np.sqrt(a), lambda a, b: a.sqrt()),
    "exp": (lambda a, b: np.exp(a), lambda a, b: (a * math.log2(math.e)).exp2()),
    "log": (lambda a, b: np.log(a), lambda a, b: a.log2() * math.log(2)),
    "log1p": (lambda a, b: np.log1p(a), lambda a, b: a.log1p()),
    "tanh": (lambda a, b: np.tanh(a), lambda a, b: 2 * (2 * a).sigmoid() - 1),
    "erf": (lambda a, b: erf(a), lambda a, b: a.erf()),
    "silu": (lambda a, b: a / (1 + np.exp(-a)), lambda a, b: a * a.sigmoid()),
    "minimum": (np.minimum, torch.minimum),
    "clip": (lambda a, b: np.clip(a, -1.5, 0.3), lambda a, b: a.clamp(-1.5, 0.3)),
    "where": (lambda a, b: np.where((a > b) | (a < -1), a, -b), lambda a, b: torch.where((a > b) | (a < -1), a, -b)),
    "sum": (lambda a, b: a - b.sum(-1, keepdims=True), lambda a, b: a - b.flip(-1).cumsum(-1)[:, -1:]),
    "mean": (lambda a, b: a * b.mean(0), lambda a, b: a * (b * (1 / len(b))).sum(0)),
    "var": (lambda a, b: a * b.var(-1, keepdims=True), lambda a, b: a * b.var(-1, correction=0, keepdim=True)),
    "max": (lambda a, b: a - b.max(-1, keepdims=True), lambda a, b: a - b.amax(-1, keepdim=True)),
    "matmul": (lambda a, b: a @ b.T,) * 2,
    "biased matmul": (lambda a, b: np.einsum("mk,nk->mn", a, b) + b, lambda a, b: torch.addmm(b, a, b.T)),
    "scaled matmul": (lambda a, b: (a @ b.T) * 0.3, lambda a, b: a @ (b * 0.3).T),
    "join": (lambda a, b: np.concatenate([a[::2], b.T[1::2]]), lambda a, b: torch.cat([a[::2], b.T[1::2]])),
}  # fmt: skip


def interval(values):
    return Interval(Bounds.of(values))


def holds(bounds, values):
    inside = (bounds.low <= values) & (values <= bounds.high)
    return bool((inside | bounds.is_free | (np.isnan(bounds.low) & np.isnan(values))).all())


def absorbed(bounds, wide):
    """Float64 keeps a term of 2^-40 of a sum, which every float32 evaluation loses. The interval is exact there."""
    low = torch.from_numpy(np.array(bounds.low))
    return torch.where(torch.from_numpy(bounds.is_exact) & ((wide - low).abs() <= low.abs() * 2.0**-40), low, wide)


@settings(max_examples=300, derandomize=True, deadline=None, phases=[Phase.explicit, Phase.generate])
@example([("exp", 8, 3), ("add", 8, 6), ("add", 8, 6), ("constant", 8, 8), ("add", 8, 6)], 5, True, 44)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=6),
    st.sampled_from([0, -130, -20, 5, 62]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_chain_of_steps_holds_its_float32_and_float64_results(chain, exponent, few_bits, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.integers(-8, 9, (2, 12, 12)) / 4 if few_bits else rng.standard_normal((2, 12, 12))
    inputs = np.ldexp(inputs, exponent * rng.integers(0, 2, (2, 12, 1))).astype(np.float32)
    intervals, narrow = [*map(interval, inputs)], [*torch.from_numpy(inputs)]
    wide = [each.double() for each in narrow]
    for name, i, j in chain:
        for values, step in zip((intervals, narrow, wide), STEPS[name] + STEPS[name][1:], strict=True):
            values.append(step(values[-1 - i % len(values)], values[-1 - j % len(values)]))
        assert holds(intervals[-1].bounds, narrow[-1].numpy()), name
        wide[-1] = absorbed(intervals[-1].bounds, wide[-1])
        assert holds(intervals[-1].bounds, wide[-1].numpy()), name


@pytest.mark.parametrize("name", [name for name in STEPS if name not in ("sqrt", "log", "log1p")])
def test_one_step_on_ordinary_values_stays_narrow(name):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32)).astype(np.float32)
    bounds = STEPS[name][0](interval(a), interval(b)).bounds
    assert np.median((bounds.high - bounds.low) / bounds.magnitude) < 2.0**-12


def test_there_is_no_width_where_every_step_is_exact():
    up, signs = interval([0.25, -2.5, 5.0, 0.0]), interval([2.0**20, -(2.0**20)] * 2)
    gate = interval([64.0] * 4)
    for result in (gate / (1 + np.exp(-gate)) * up / 64, abs(signs) / np.sqrt((signs * signs).mean() + 1e-6) * up):
        assert result.bounds.low.tolist() == result.bounds.high.tolist() == [0.25, -2.5, 5.0, 0.0]


def test_a_quotient_that_a_reciprocal_would_miss_has_width():
    assert not (interval(21.0) / 7).bounds.is_exact


def test_overflow_frees_a_value_and_nan_stays_nan():
    bounds = (1 / (1 + np.exp(interval([100.0, np.nan, np.inf, 0.0])))).bounds
    assert bounds.is_free.tolist() == [True, False, True, False]
    assert np.isnan(bounds.low).tolist() == [False, True, False, False]


def test_a_change_in_place_reaches_the_array_that_was_indexed():
    total = np.zeros_like(interval([[1.0]]), shape=(3, 2))
    total[[0, 2]] += interval([1.0, 2.0])
    row = total[1]
    row -= 4
    assert total.bounds.low.tolist() == total.bounds.high.tolist() == [[1, 2], [-4, -4], [1, 2]]


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (np.sin, "has no sin"),
        (np.cumsum, "has no numpy.cumsum"),
        (np.linalg.norm, "has no numpy.linalg.norm"),
        (np.add.reduce, "has no add.reduce"),
        (lambda x: x.astype(np.int32), r"has no astype\(int32\)"),
        (np.asarray, "plain array"),
        (lambda x: math.exp(x[0]), "NumPy's function"),
        (lambda x: 1 if x[0] > 0 else 0, "np.where"),
    ],
)
def test_what_it_lacks_is_named(use, words):
    with pytest.raises(UnsupportedError, match=words):
        use(interval([1.0, 2.0]))
