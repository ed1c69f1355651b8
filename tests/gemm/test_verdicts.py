"""No order of sums fails, what is printed can be declared, and a story is told only if it holds."""

from dataclasses import replace

import numpy as np
import pytest

import conformance
import mxref
from tests.gemm.harness import changed, check, engine_for, plain, values
from tests.gemm.operands import BF16
from tests.gemm.sums import F32, Order

DENSE = {"exact random data"}
ROUNDED = {"any codes", "rounding errors alone", "large terms that cancel", "all bits of the identified accumulator"}
PAIRS = [
    ("bf16", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
    ("e4m3:1x128:float32", "e4m3:128x128:float32"),
    ("int8:row:float32", "int8:tensor:float32"),
    ("bf16", "uint4:1x64:bfloat16:zero_point"),
    ("e5m2fnuz:32x32:e8m0", "e4m3:row:float16"),
]


def without_last_term(order, a, b):
    codes = b.codes.copy()
    codes[:, -1] = 0 if b.zero_points is None else b.zero_points[:, -1]
    return order(a, changed(b, codes=codes))


def without_last_row(order, a, b):
    out = order(a, b)
    out[16:][-1:] = 0
    return out


PLANTED = [
    without_last_term,
    without_last_row,
    lambda order, a, b: order(a, b, kept=lambda total: total.astype(BF16).astype(F32) * F32(1 + 2**-7)),
    lambda order, a, b: order(a, changed(b, codes=b.codes[:, ::-1])),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(PAIRS)))
@pytest.mark.thorough(sample=2)
def test_any_order_of_sums_passes_and_fails_with_one_fault(seed):
    rng, formats = np.random.default_rng(seed), PAIRS[seed % len(PAIRS)]
    for identify, order in ((True, Order.random(rng)), (False, Order.random(rng))):
        assert not check(engine_for(order, *formats, identify=identify, level="quick")), order
        assert not check(engine_for(order, *formats, identify=False), ROUNDED), order
        for fault in PLANTED:
            broken = engine_for(lambda a, b, f=fault, o=order: f(o, a, b), *formats, identify=False, level="quick")
            assert any(map(broken.mismatch, broken.referee.cases.directed(rng))), (order, fault)


@pytest.mark.slow
def test_the_textbook_block_by_block_product_passes_whatever_is_guessed():
    found = engine_for(Order(), "mxfp8", "mxfp8")
    assert not check(found, ROUNDED, 10**6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "formats"),
    [
        (lambda a, b: plain(a, b).astype(np.float16), ("fp16", "fp16")),
        (Order(totals=3, tile=16), ("bf16", "mxfp4")),
        (lambda a, b: plain(mxref.dequantize(a, BF16), mxref.dequantize(b, BF16)), ("nvfp4", "nvfp4")),
        (lambda a, b: mxref.gemm(a, b, BF16, "hopper_fp8,promote=128,scales=last"), ("e4m3:row:float32",) * 2),
    ],
)
def test_a_printed_dialect_can_be_declared(function, formats):
    printed = engine_for(function, *formats, level="quick").referee.describe()
    declared = engine_for(function, *formats, identify=False, **printed)
    assert not check(declared, DENSE | ROUNDED | {"random data under scales from the data"})


def test_a_declared_output_is_enforced():
    found = engine_for(plain, "bf16", "mxfp4", identify=False, output="bfloat16")
    assert check(found, DENSE) == {"wrong-dtype"}


@pytest.mark.parametrize(
    ("slug", "function"),
    [
        ("scales-ignored", lambda a, b: plain(a, changed(b, scales=np.full_like(b.scales, 127)))),
        ("scale-bias", lambda a, b: plain(a, b) * 2),
        ("code-misread", lambda a, b: plain(a, changed(b, codes=np.where(b.codes == 9, 1, b.codes)))),
        ("nibbles-swapped", lambda a, b: plain(a, values(b)[:, np.arange(a.shape[1]) ^ 1])),
    ],
)
def test_allow_takes_any_cause_with_a_model_and_excuses_no_other(slug, function):
    allowed = engine_for(function, "bf16", "mxfp4", identify=False, allow=slug)
    wiring = allowed.referee.cases.wiring()
    assert allowed.referee.miswired(wiring, allowed.caller.probe(wiring)) is None
    assert not check(allowed, DENSE)
    other = engine_for(function, "bf16", "mxfp4", identify=False, allow="zeroed")
    assert other.mismatch(other.referee.cases.ordinary(np.random.default_rng(0)))


def as_rows(x):
    stored = mxref.swizzle(x.scales, "blackwell_scale").ravel()
    return changed(x, scales=stored[: x.scales.size].reshape(x.scales.shape))


def by_a_wrong_formula(x):
    stored, (rows, columns) = mxref.swizzle(x.scales, "blackwell_scale").ravel(), x.scales.shape
    r, c = np.ogrid[:rows, :columns]
    return changed(x, scales=stored[(r // 128 * -(-columns // 4) + c // 4) * 512 + r % 128 * 4 + (c + r) % 4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a, b: plain(as_rows(a), as_rows(b)), "Operands a and b: The scales are read as plain rows"),
        (lambda a, b: plain(a, by_a_wrong_formula(b)), "Operand b: Blocks get other blocks' scales"),
    ],
)
def test_a_misread_layout_is_named(function, words):
    layouts = {"a_scale_layout": "blackwell_scale", "b_scale_layout": "blackwell_scale"}
    found = engine_for(function, "mxfp8", "mxfp4", identify=False, **layouts)
    assert check(found, DENSE | {"all ones"}) == {"scale-layout"}
    assert words in found.found["scale-layout"].cause.summary


@pytest.mark.slow
@pytest.mark.parametrize("order", [Order(totals=2), Order(totals=3, tile=16, backwards=True)])
def test_parts_in_bfloat16_are_a_narrow_sum_and_no_other_story(order):
    def split(a, b):
        lanes = np.arange(a.shape[1]) // order.tile % order.totals
        parts = (replace(order, dtype=BF16)(a[:, lanes == n], b[:, lanes == n]) for n in range(order.totals))
        return sum(part.astype(F32) for part in parts)

    assert check(engine_for(split, "e4m3", "e4m3", level="quick"), most_elements=60_000) == {"narrow-sum"}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("slug", "function"),
    [
        ("nibbles-swapped", lambda a, b: plain(a, values(b)[:, np.arange(160) ^ 1])),
        ("k-tail-dropped", lambda a, b: plain(a[:, :128], values(b)[:, :128])),
        ("scale-bias", lambda a, b: 2 * plain(a, b)),
    ],
)
def test_a_result_at_hand_gets_its_cause(slug, function, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((8, 160)).astype(BF16), mxref.quantize(rng.standard_normal((24, 160), F32), "mxfp4")
    inputs = a, None, mxref.pack(b.codes, "e2m1"), b.scales
    with pytest.raises(AssertionError, match=slug):
        conformance.assert_conforms("gemm", "bf16", "mxfp4", inputs=inputs, result=function(a, b).astype(dtype))
