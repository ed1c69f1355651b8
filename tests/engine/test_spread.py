"""A known finding accepts what it was seen to be."""

from dataclasses import replace

import pytest

from conformance._engine.spread import REMARK
from conformance._files.known import Known
from conformance._files.saved import load_case
from tests.engine.driving import exit_code

pytestmark = pytest.mark.slow

LANES = """
@subject(strided=False, dtypes="float16", finite=True)
def mine(x):
    (even, scales), (away, _) = quantize(x), quantize(x, ties_away=True)
    even[:, {0}] = away[:, {0}]
    return even, scales
"""
RAISES = """
@subject(strided=False, dtypes="float16", finite=True)
def mine(x):
    assert x.shape[1] <= {}
    return quantize(x)
"""
K_TAIL = """
import conformance
@conformance.subject("gemm", "fp16", "fp16", strided=False, k_multiple=32, finite=True, max_m=8, max_n=8)
def mine(a, a_scales, b, b_scales):
    k = a.shape[1]
    k -= k % 64 * (k > {})
    return (a[:, :k].double() @ b[:, :k].double().T).float()
"""


def accepted(results, tmp_path, **changes):
    cases = [load_case(tmp_path / "out" / finding["case"]) for finding in results["subjects"][0]["findings"]]
    assert cases
    return tuple(Known("mine", saved.cause, "later", replace(saved, **changes)) for saved in cases)


def has_spread(results):
    new = [finding for finding in results["subjects"][0]["findings"] if finding["known"] is None]
    return exit_code(results) == 1 and any(REMARK in finding["pattern"] for finding in new)


@pytest.mark.parametrize(
    ("source", "then", "now"),
    [(LANES, "3::16", ":"), (RAISES, 256, 64), (RAISES, 256, 0), (K_TAIL, 200, 64)],
    ids=["lanes", "exception", "every-call", "k-tail"],
)
@pytest.mark.thorough(sample=3)
def test_a_fault_that_spreads_is_new_under_any_seed(check, tmp_path, source, then, now):
    known = accepted(check(source.format(then)), tmp_path)
    assert exit_code(check(source.format(then), known=known, seed=1)) == 0
    assert has_spread(check(source.format(now), known=known, seed=1))


def test_a_case_without_a_footprint_still_tells_by_its_size_and_a_second_entry_accepts_the_rest(check, tmp_path):
    known = accepted(check(RAISES.format(256)), tmp_path, footprint={})
    assert exit_code(check(RAISES.format(256), known=known)) == 0
    assert has_spread(results := check(RAISES.format(64), known=known))
    assert exit_code(check(RAISES.format(64), known=known + accepted(results, tmp_path))) == 0


def test_a_case_without_a_footprint_still_tells_by_its_lanes(check, tmp_path):
    known = accepted(check(LANES.format("3::16")), tmp_path, footprint={})
    assert exit_code(check(LANES.format("3::16"), known=known)) == 0
    assert has_spread(check(LANES.format(":"), known=known))


def test_an_accepted_fault_of_the_wiring_is_inconclusive(check, tmp_path):
    source = "@subject()\ndef mine(x):\n    data, scales = quantize(x)\n    return data >> 4 | data << 4, scales\n"
    results = check(source, known=accepted(check(source), tmp_path))
    assert (results["subjects"][0]["verdict"], exit_code(results)) == ("inconclusive", 2)
